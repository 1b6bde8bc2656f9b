//! Makes up for what the watches did not see, with new reads and with the ledger.

use super::{Copies, FORCE_DELETED_LINGERS, Name};
use crate::model::{
    DataRef,
    stale::{
        history::{History, Incarnation, Lingering, Mark, Stored, Uid},
        holder::{Holder, Trace},
    },
};
use jiff::Timestamp;
use std::collections::{BTreeMap, BTreeSet};

/// A mark that was found to have ended during a gap.
pub(super) struct Dropped {
    mark: Mark,
    /// When the first of the Pods that found the node clean was bound to it.
    clean_by: Timestamp,
    pub when: Timestamp,
}

impl Dropped {
    /// Whether a mark in the ledger is this one, as another replica saw it, and not one for a later deletion.
    fn covers(&self, other: &Mark) -> bool {
        // A mark that only lingering Pods caused has no time to go by.
        let is_dated = other.through != Timestamp::UNIX_EPOCH;
        other.through == self.mark.through || (is_dated && other.through < self.clean_by)
    }
}

impl Copies {
    /// Any object may have been replaced unseen.
    pub fn unsettle(&mut self) {
        self.unsettled.extend(self.users.keys().map(|data| (**data).clone()));
        self.names.values_mut().for_each(|name| name.absent_since = None);
        for (data, name) in self.names.iter_mut().filter(|(data, _)| !self.users.contains_key(*data)) {
            match name.history.lingering.is_empty() {
                true => name.history.latest = None,
                false => _ = self.unsettled.insert(data.clone()),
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
            if stored == Stored::Nothing {
                self.name(data).absent_since.get_or_insert(now);
            }
            self.observe(data, stored, now);
            self.unsettled.remove(data);
        }
    }

    pub(super) fn observe(&mut self, data: &DataRef, mut stored: Stored, now: Timestamp) {
        let before = self.name(data).history.latest.clone();
        if let (Some(Stored::Object(old)), Stored::Object(new)) = (&before, &mut stored) {
            if new.version < old.version && (new.uid == old.uid || new.created <= old.created) {
                return;
            }
            // An immutable object stays so, and one version of an object cannot be both.
            if new.uid == old.uid && (old.immutable == Some(true) || new.version == old.version) {
                new.immutable = old.immutable.or(new.immutable);
            }
        }
        if self.unsettled.remove(data) && before.as_ref().map(Stored::uid) != Some(stored.uid()) {
            let before = before.as_ref().and_then(Stored::object);
            self.mark_where(data, now, |holder, trace| holder.suggests_old_copy(trace, before, &stored));
            if before.is_some_and(Incarnation::may_be_immutable) {
                self.name(data).history.mark_lingering();
            }
        }
        let name = self.name(data);
        name.absent_since.take_if(|_| stored != Stored::Nothing);
        let uid = stored.uid();
        name.history.latest = Some(stored);
        if self.unproven.remove(data) {
            self.mark_where(data, now, |_, trace| (!trace.found_clean(uid)).then_some(false));
        }
        self.note_change(data, now);
    }

    /// Takes a history from the ledger, once the Pods have been listed.
    pub fn import(&mut self, data: &DataRef, stored: History, now: Timestamp) {
        let is_news = |(uid, lingering): &(Uid, Lingering)| lingering.until > now && !self.pods.contains_key(uid);
        let lingering: Vec<_> = stored.lingering.into_iter().filter(is_news).collect();
        // No Pod in the list tells of an object that only Pods that have gone were using.
        let has_evidence = !lingering.is_empty() || !stored.marks.is_empty();
        if has_evidence && self.names.get(data).is_none_or(|name| name.history.latest.is_none()) {
            self.unsettled.insert(data.clone());
        }
        let (is_unsettled, was_changed) = (self.unsettled.contains(data), self.changed.contains(data));
        let Name { history, lifted, dropped, .. } = self.name(data);
        history.lingering.extend(lingering);
        if is_unsettled && history.latest.is_none() {
            history.latest = stored.latest;
        }
        let mut marks = stored.marks;
        // The ledger may be a moment behind this replica.
        marks.retain(|node, mark| {
            !history.marks.contains_key(node)
                && lifted.get(node).is_none_or(|(_, when)| mark.through > *when)
                && dropped.get(node).is_none_or(|dropped| !dropped.covers(mark))
        });
        self.carry_over(data, marks, now);
        // Replicas that answered each other's writes with their own might never stop.
        if !was_changed {
            self.changed.remove(data);
        }
    }

    /// Continues marks over a time in which the Pods were not watched.
    pub(super) fn carry_over(&mut self, data: &DataRef, marks: BTreeMap<String, Mark>, now: Timestamp) {
        for (node, mut mark) in marks {
            let there: Vec<_> = self.present_on(data, &node).collect();
            let has_old_pod = there.iter().any(|(holder, _)| holder.bound <= mark.through);
            if !has_old_pod && !there.is_empty() {
                // A Pod that lingers only for seconds has gone already by the count of the replica that released these.
                let all_vouch = there.iter().all(|(holder, trace)| self.vouches(data, holder, trace));
                if all_vouch && !self.lingers_long(data, &node, now) {
                    let clean_by = there.iter().map(|(holder, _)| holder.bound).fold(now, Timestamp::min);
                    self.name(data).dropped.insert(node, Dropped { mark, clean_by, when: now });
                    continue;
                }
                mark.certain &= self.lingering(data).any(|lingering| lingering.node == node);
            }
            mark.through = there.iter().map(|(holder, _)| holder.bound).fold(mark.through, Timestamp::max);
            let is_deserted = !self.is_occupied(data, &node);
            let pods = Vec::from_iter(there.iter().map(|(holder, _)| holder.uid));
            let Name { history, ahead_of_watch, .. } = self.name(data);
            // This mark may be for a deletion that came after their checks, and that this replica has not seen yet.
            pods.iter().for_each(|uid| _ = ahead_of_watch.remove(uid));
            history.mark(&node, mark);
            if is_deserted {
                // Its Pods went unseen, perhaps only a moment ago.
                history.lingering.insert(Uid::of(&node), Lingering { node, until: now + FORCE_DELETED_LINGERS });
            }
        }
        self.note_change(data, now);
    }

    /// What the ledger has to keep about a name: whatever a new replica could not tell from the Pods alone. A replica
    /// that is `leaving` adds what would matter only if nothing watched for a while.
    pub fn export(&self, data: &DataRef, leaving: bool) -> Option<History> {
        let mut history = self.names.get(data).map(|name| name.history.clone()).unwrap_or_default();
        let latest = history.latest.take();
        let may_be_immutable = latest.as_ref().and_then(Stored::object).is_some_and(Incarnation::may_be_immutable);
        let may_go_unseen =
            leaving && latest.as_ref().and_then(Stored::object).is_none_or(Incarnation::may_be_immutable);
        for (holder, _) in self.holders(data) {
            let until = match self.departed.get(&holder.uid) {
                Some(until) => Some(*until),
                None => holder.grace_ends.map(|ends| ends + FORCE_DELETED_LINGERS),
            };
            if let Some(until) = until.filter(|_| may_go_unseen || history.marks.contains_key(&*holder.node)) {
                history.lingering.entry(holder.uid).or_insert(Lingering { node: holder.node.to_string(), until });
            }
        }
        history.latest = latest.filter(|latest| {
            let would_be_misjudged = |(holder, trace): (&Holder, &Trace)| {
                holder.suggests_old_copy(trace, None, latest).is_some()
                    || (may_be_immutable && (leaving || trace.immutable_pin() != latest.uid()))
            };
            !history.marks.is_empty()
                || (may_be_immutable && !history.lingering.is_empty())
                || self.holders(data).any(would_be_misjudged)
        });
        Some(history).filter(|history| *history != History::default())
    }

    /// Every name that there may be something to export for.
    pub fn names(&self) -> impl Iterator<Item = &DataRef> {
        self.users.keys().map(|data| &**data).chain(self.names.keys().filter(|data| !self.users.contains_key(*data)))
    }

    pub fn take_changed(&mut self) -> BTreeSet<DataRef> {
        std::mem::take(&mut self.changed)
    }
}
