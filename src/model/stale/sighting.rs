//! All that has been heard of one holder. Each field only grows or only shrinks, so news merges in any order.

use crate::model::{
    Version,
    stale::{chain::Stay, holder::Holder},
};
use jiff::{SignedDuration, Timestamp};

/// A kubelet gives a force-deleted Pod 2 s to stop, and lets go of its objects only after unmounting its volumes.
pub const FORCE_DELETED_LINGERS: SignedDuration = SignedDuration::from_secs(10);
/// A Pod shows as finished before its volumes are unmounted. One that lands in that moment reads the old copy.
const FINISHED_LINGERS: SignedDuration = SignedDuration::from_secs(5);

/// How a Pod left, from the least that can be known to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Departure {
    /// A list did not have it.
    Unseen,
    /// It was deleted without waiting for its kubelet.
    Forced,
    /// Its kubelet reported that it had stopped.
    Finished,
}

pub struct Sighting {
    /// As of its latest version.
    pub holder: Holder,
    pub first_version: Version,
    /// By this time it was on its node.
    pub since: Timestamp,
    /// With the earliest time at which it was known to have gone.
    pub left: Option<(Departure, Timestamp)>,
}

/// The API's times are whole seconds, so this is the last moment that one of them may stand for.
pub fn end_of_second(time: Timestamp) -> Timestamp {
    time.saturating_add(SignedDuration::from_millis(999)).unwrap_or(time)
}

impl Sighting {
    pub fn new(holder: Holder, now: Timestamp) -> Self {
        Self { first_version: holder.version.clone(), since: end_of_second(holder.bound).min(now), left: None, holder }
    }

    pub fn merge(&mut self, mut other: Holder, now: Timestamp) {
        self.since = self.since.min(end_of_second(other.bound)).min(now);
        if other.version < self.first_version {
            self.first_version = other.version.clone();
        }
        if other.version > self.holder.version {
            std::mem::swap(&mut self.holder, &mut other);
        }
        self.holder.recall(&other);
    }

    pub fn leave(&mut self, how: Departure, now: Timestamp) {
        let (known, first_seen) = self.left.unwrap_or((how, now));
        self.left = Some((known.max(how), first_seen.min(now)));
    }

    /// When its kubelet will have let go. `None` while it is in the API.
    pub fn until(&self) -> Option<Timestamp> {
        match self.left? {
            (Departure::Finished, seen) => Some(seen + FINISHED_LINGERS),
            (_, seen) => Some(self.holder.grace_ends.unwrap_or(seen).max(seen) + FORCE_DELETED_LINGERS),
        }
    }

    /// Whether it left the API in a grace period, which its kubelet may still grant.
    pub fn outstays(&self) -> bool {
        self.left.is_some_and(|(how, seen)| how != Departure::Finished && self.holder.grace_ends > Some(seen))
    }

    pub fn stay(&self) -> Stay<'_> {
        let how = self.left.map(|(how, _)| how);
        let runs_until = match how {
            None => Timestamp::MAX,
            Some(Departure::Forced) => self.holder.grace_ends.unwrap_or_default(),
            Some(_) => Timestamp::UNIX_EPOCH,
        };
        Stay {
            since: self.since,
            until: self.until().unwrap_or(Timestamp::MAX),
            runs_until,
            was_seen_to_end: how != Some(Departure::Unseen),
            versions: Some((&self.first_version, &self.holder.version)),
            // A node's clock may have stamped it, and a time far ahead would cover Pods that are still to come.
            bound: self.holder.bound.min(self.since + FINISHED_LINGERS),
            ..Stay::default()
        }
    }
}
