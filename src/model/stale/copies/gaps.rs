//! Makes up for what the watches did not see, with new reads and with the ledger.

use super::{Copies, name::Stranger};
use crate::model::{
    DataRef,
    stale::{
        chain::Stale,
        history::{History, Incarnation, Lingering, Stored},
        loss::Lost,
        sighting::FORCE_DELETED_LINGERS,
    },
};
use jiff::Timestamp;
use std::collections::{BTreeMap, BTreeSet};

impl Copies {
    /// Any object may have been replaced unseen.
    pub fn unsettle(&mut self) {
        self.unsettled.extend(self.users.keys().map(|data| (**data).clone()));
        for (data, name) in self.names.iter_mut().filter(|(data, _)| !self.users.contains_key(*data)) {
            if name.strangers.is_empty() {
                name.latest = None;
            } else {
                self.unsettled.insert(data.clone());
            }
        }
    }

    /// For a new replica, where the ledger had no room for every mark. Only a Pod's own record can then clear its node.
    pub fn distrust_ledger(&mut self) {
        self.unproven = self.unsettled.clone();
    }

    pub fn is_unsettled(&self, data: &DataRef) -> bool {
        self.unsettled.contains(data)
    }

    /// Whether the object has to be read, and given to [`Copies::object_read`].
    pub fn needs_read(&self, data: &DataRef) -> bool {
        // Metadata cannot tell `immutable: false` from `immutable: true`.
        let is_unsure = || self.latest_object(data).is_some_and(|latest| latest.immutable.is_none());
        self.unsettled.contains(data) || (self.users.contains_key(data) && is_unsure())
    }

    pub fn wanted_reads(&self) -> impl Iterator<Item = &DataRef> {
        let unsure = self.names.keys().filter(|data| !self.unsettled.contains(*data) && self.needs_read(data));
        self.unsettled.iter().chain(unsure)
    }

    /// Takes a read that began after the last gap.
    pub fn object_read(&mut self, data: &DataRef, stored: Stored, now: Timestamp) {
        // Otherwise the watch will report the change, and can tell more about the object that has gone.
        if self.unsettled.contains(data)
            || stored.uid().is_some_and(|uid| self.latest_object(data).is_some_and(|latest| latest.uid == uid))
        {
            self.observe(data, stored, now);
            self.unsettled.remove(data);
        }
    }

    pub(super) fn observe(&mut self, data: &DataRef, mut stored: Stored, now: Timestamp) {
        let before = self.name(data).latest.clone();
        if let (Some(Stored::Object(old)), Stored::Object(new)) = (&before, &mut stored) {
            if new.version < old.version && (new.uid == old.uid || new.created <= old.created) {
                return;
            }
            // An immutable object stays so, and one version of an object cannot be both.
            if new.uid == old.uid && (old.immutable == Some(true) || new.version == old.version) {
                new.immutable = old.immutable.or(new.immutable);
            }
        }
        if self.unsettled.remove(data) {
            self.name(data).lose(Lost::InGap { before, after: stored.clone() }, now);
        }
        if self.unproven.remove(data) {
            self.name(data).lose(Lost::InLedger { after: stored.clone() }, now);
        }
        self.name(data).latest = Some(stored);
        self.note_change(data, now);
    }

    /// Takes a history from the ledger, once the Pods have been listed. That counts as no change, because replicas that
    /// answered each other's writes with their own might never stop.
    pub fn import(&mut self, data: &DataRef, History { latest, marks, mut lingering }: History, now: Timestamp) {
        let name = self.names.entry(data.clone()).or_default();
        lingering.retain(|uid, lingering| lingering.until > now || name.strangers.contains_key(uid));
        name.is_quiet = false;
        // No Pod in the list tells of an object that only Pods that have gone were using.
        if name.latest.is_none() && !(lingering.is_empty() && marks.is_empty()) {
            self.unsettled.insert(data.clone());
        }
        if name.latest.is_none() && self.unsettled.contains(data) {
            name.latest = latest;
        }
        for (uid, Lingering { node, until }) in lingering {
            let since = marks.get(&node).map_or(now, |mark| mark.through);
            let known = name.strangers.entry(uid).or_insert(Stranger { node, since, until });
            known.since = known.since.min(since);
            // A Pod can end long before its grace period does.
            known.until = until;
        }
        // The Pods of a mark are known or will be, unless they went before or during a gap.
        name.links.extend(marks.into_iter().map(|(node, mark)| (node, Stale { mark, until: self.unseen_until })));
        name.touched = name.touched.max(now);
    }

    /// What the ledger has to keep about a name: whatever a new replica could not tell from the Pods alone. A replica
    /// that is `leaving` adds what would matter only if nothing watched for a while.
    pub fn export(&self, data: &DataRef, leaving: bool, now: Timestamp) -> Option<History> {
        let marks: BTreeMap<_, _> = self.stale_now(data, now).map(|(node, stale)| (node, stale.mark)).collect();
        let latest = self.names.get(data).and_then(|name| name.latest.clone());
        let object = latest.as_ref().and_then(Stored::object);
        let may_be_immutable = object.is_some_and(Incarnation::may_be_immutable);
        let may_go_unseen = leaving && object.is_none_or(Incarnation::may_be_immutable);

        let mut lingering = BTreeMap::new();
        for (uid, Stranger { node, until, .. }) in self.strangers(data) {
            lingering.insert(*uid, Lingering { node: node.clone(), until: *until });
        }
        for (pod, _) in self.holders(data) {
            let node = &*pod.holder.node;
            let until = pod.until().or(pod.holder.grace_ends.map(|ends| ends + FORCE_DELETED_LINGERS));
            if let Some(until) = until.filter(|_| may_go_unseen || pod.outstays() || marks.contains_key(node)) {
                lingering.insert(pod.holder.uid, Lingering { node: node.into(), until });
            }
        }
        let latest = latest.filter(|latest| {
            let would_be_misjudged = self.holders(data).any(|(pod, trace)| {
                pod.holder.suggests_old_copy(trace, None, latest).is_some()
                    || (may_be_immutable && (leaving || trace.immutable_pin() != latest.uid()))
            });
            would_be_misjudged || !marks.is_empty() || (may_be_immutable && !lingering.is_empty())
        });
        Some(History { latest, marks, lingering }).filter(|history| *history != History::default())
    }

    /// Every name that there may be something to export for.
    pub fn names(&self) -> impl Iterator<Item = &DataRef> {
        self.users.keys().map(|data| &**data).chain(self.names.keys().filter(|data| !self.users.contains_key(*data)))
    }

    pub fn take_changed(&mut self) -> BTreeSet<DataRef> {
        std::mem::take(&mut self.changed)
    }
}
