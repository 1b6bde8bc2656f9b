//! An occasion on which a node may have been left with an old copy, and what it means for each Pod.

use crate::model::stale::{
    chain::Stay,
    history::{Incarnation, Stored},
    holder::{Holder, NodeWas, Pinned, Trace},
};
use jiff::Timestamp;

pub struct Loss {
    pub seen: Timestamp,
    pub how: Lost,
}

pub enum Lost {
    /// The watch reported the deletion of an object that may have been immutable.
    Deleted {
        object: Incarnation,
        /// When the last API server's cache was found to have dropped it. Until then a kubelet can still read it.
        left_caches: Option<Timestamp>,
    },
    /// Nothing was watching for a while. `before` is what was stored before that, if it is known.
    InGap { before: Option<Stored>, after: Stored },
    /// The ledger had no room for every mark, so only a Pod's own record can clear its node.
    InLedger { after: Stored },
}

impl Loss {
    /// `Some` if the Pod may have kept an old copy through this, and then true if that is certain.
    pub fn left_copy_with(&self, stay: &Stay<'_>, holder: &Holder, trace: &Trace) -> Option<bool> {
        let last_chance = match &self.how {
            Lost::Deleted { left_caches, .. } => left_caches.unwrap_or(Timestamp::MAX),
            _ => self.seen,
        };
        if stay.until <= self.seen || stay.since.min(holder.bound) > last_chance {
            return None;
        }
        match &self.how {
            Lost::Deleted { .. } if self.precedes_check(holder, trace) => match trace.node_was() {
                NodeWas::Clean => None,
                NodeWas::Stale => Some(true),
                // If the news of the deletion was late, it may have met a Pod that has gone since.
                NodeWas::Unknown => (stay.since <= self.seen).then_some(false),
            },
            Lost::Deleted { .. } => Some(stay.since <= self.seen && trace.had_stopped_following(self.seen)),
            Lost::InGap { before, after } if before.as_ref().map(Stored::uid) == Some(after.uid()) => None,
            Lost::InGap { before, after } => {
                holder.suggests_old_copy(trace, before.as_ref().and_then(Stored::object), after)
            }
            Lost::InLedger { after } => (!trace.found_clean(after.uid())).then_some(false),
        }
    }

    /// Whether an object that may have been immutable is known to have gone.
    pub fn is_of_immutable(&self) -> bool {
        match &self.how {
            Lost::Deleted { .. } => true,
            Lost::InGap { before: Some(Stored::Object(before)), after } => {
                before.may_be_immutable() && Some(before.uid) != after.uid()
            }
            Lost::InGap { .. } | Lost::InLedger { .. } => false,
        }
    }

    /// Whether the Pod's record comes from a check that knew of this.
    pub fn precedes_check(&self, holder: &Holder, trace: &Trace) -> bool {
        match (&self.how, &trace.pin) {
            (_, Pinned::NotReviewed) => false,
            (Lost::Deleted { object, .. }, Pinned::Object { version, .. }) => *version > object.version,
            (Lost::Deleted { object, .. }, Pinned::Absent { .. }) => holder.created > object.created,
            (Lost::InGap { after, .. } | Lost::InLedger { after }, Pinned::Object { uid, version, .. }) => {
                holder.created > self.seen || after.object().is_some_and(|it| it.uid == *uid || it.version < *version)
            }
            (_, Pinned::Absent { .. }) => holder.created > self.seen,
        }
    }

    pub fn deleted(&self) -> Option<&Incarnation> {
        match &self.how {
            Lost::Deleted { object, .. } => Some(object),
            _ => None,
        }
    }
}
