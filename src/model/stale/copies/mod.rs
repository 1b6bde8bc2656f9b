//! Which nodes of one namespace may have an old copy of an object.
//!
//! A kubelet counts the Pods on its node that name an object. Once it has read an immutable object it serves that copy
//! until the count falls to zero, whatever happens in the store. So there is one rule:
//!
//! > A node is stale if an unbroken chain of Pods that name an immutable object reaches back to its deletion.
//!
//! News comes from a watch of Pods, a watch of objects, lists and the ledger, and any of them can be late. So [`Copies`]
//! stores only facts that merge in any order: a [`Sighting`] of each Pod, and each [`Loss`] of a [`NameFacts`]. It works out
//! the chains when it is asked. [`gaps`] makes up for the times in which nothing was watching.

mod gaps;
#[cfg(test)]
mod late_replica;
mod name;

use crate::model::{
    DataRef, Version,
    stale::{
        chain::Stale,
        history::{Incarnation, Stored, Uid},
        holder::{Holder, Pinned, Trace},
        loss::{Loss, Lost},
        sighting::{Departure, FORCE_DELETED_LINGERS, Sighting},
    },
    verdict::evidence::{OldCopies, StaleNode},
};
use jiff::{SignedDuration, Timestamp};
use name::{NameFacts, Stranger};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

/// A name that no Pod on a node uses is remembered for Pods that are still on their way to one.
const UNUSED_NAME_LIFETIME: SignedDuration = SignedDuration::from_mins(30);
const MOST_UNUSED_NAMES: usize = 256;

#[derive(Default)]
pub struct Copies {
    pods: HashMap<Uid, Box<Sighting>>,
    /// The Pods that name each object, sorted.
    users: HashMap<Arc<DataRef>, Vec<Uid>>,
    /// Those of `pods` that have left the API.
    departed: BTreeSet<Uid>,
    /// The versions of the last lists of Pods, and when each came.
    lists: Vec<(Version, Timestamp)>,
    /// By this time the kubelets have let go of any Pod that was never seen.
    unseen_until: Timestamp,
    /// Only for names that something has happened to.
    names: HashMap<DataRef, NameFacts>,
    /// Names whose object has to be read, because it may have been replaced unseen.
    unsettled: BTreeSet<DataRef>,
    /// Those of `unsettled` whose marks the ledger may have had no room for.
    unproven: BTreeSet<DataRef>,
    /// Names that have changed since [`Copies::take_changed`].
    changed: BTreeSet<DataRef>,
    /// The last time of [`Copies::expire`].
    expired: Timestamp,
}

/// What the watches and lists tell.
impl Copies {
    /// A Pod is on a node, for the first time or still.
    pub fn pod_seen(&mut self, mut holder: Holder, now: Timestamp) {
        let uid = holder.uid;
        let is_terminating = holder.grace_ends > self.pods.get(&uid).and_then(|known| known.holder.grace_ends);
        for (data, trace) in &mut holder.traces {
            if let Some((shared, _)) = self.users.get_key_value(data) {
                *data = shared.clone();
            }
            // An ephemeral container can give a running Pod another name.
            let users = self.users.entry(data.clone()).or_insert_with(|| Vec::with_capacity(1));
            if let Err(index) = users.binary_search(&uid) {
                users.insert(index, uid);
                self.note_use(data, trace);
                self.note_change(data, now);
            } else if is_terminating {
                self.note_change(data, now);
            }
        }
        if let Some(known) = self.pods.get_mut(&uid) {
            known.merge(holder, now);
        } else {
            // A list that is ahead of this news did not have the Pod, or it would be known.
            let later_lists = self.lists.iter().filter(|(version, _)| *version >= holder.version);
            let missed = later_lists.map(|(_, time)| *time).min();
            self.pods.insert(uid, Box::new(Sighting::new(holder, now)));
            if let Some(missed) = missed {
                self.pod_left(uid, Departure::Unseen, missed);
            }
        }
        let pod = &self.pods[&uid];
        for (data, trace) in &pod.holder.traces {
            if let Some(name) = self.names.get_mut(&**data) {
                name.note_pod(pod, trace);
            }
        }
    }

    /// An object that may be immutable is read once, so that its deletion is noticed even if no watch sees it.
    fn note_use(&mut self, data: &DataRef, trace: &Trace) {
        let may_be_immutable = trace.immutable_pin().is_some() || matches!(trace.pin, Pinned::NotReviewed);
        match self.names.get_mut(data).and_then(|name| name.latest.as_mut()) {
            None if may_be_immutable => drop(self.unsettled.insert(data.clone())),
            Some(Stored::Object(latest)) if trace.immutable_pin() == Some(latest.uid) => latest.immutable = Some(true),
            _ => {}
        }
    }

    pub fn pod_left(&mut self, uid: Uid, how: Departure, now: Timestamp) {
        let Some(pod) = self.pods.get_mut(&uid) else { return };
        pod.leave(how, now);
        self.departed.insert(uid);
        let outstays = pod.outstays();
        for data in pod.holder.names() {
            // No list will show a new replica that this Pod still runs, so the ledger has to.
            if outstays {
                self.name(&data);
            }
            self.note_change(&data, now);
        }
    }

    /// Takes a consistent list of the Pods on nodes. `after_gap` says that the watch may have missed something.
    pub fn pods_listed(&mut self, listed: Vec<Holder>, version: Version, after_gap: bool, now: Timestamp) {
        let present: HashSet<_> = listed.iter().map(|holder| holder.uid).collect();
        let missing = self.pods.iter().filter(|(uid, pod)| !present.contains(uid) && pod.first_version <= version);
        for uid in Vec::from_iter(missing.map(|(uid, _)| *uid)) {
            self.pod_left(uid, Departure::Unseen, now);
        }
        for holder in listed {
            self.pod_seen(holder, now);
        }
        self.lists.push((version, now));
        if after_gap {
            self.unseen_until = self.unseen_until.max(now + FORCE_DELETED_LINGERS);
            let unknown =
                self.users.keys().filter(|data| self.names.get(&***data).is_none_or(|it| it.latest.is_none()));
            self.unsettled.extend(unknown.map(|data| (**data).clone()));
        }
    }

    /// The watch of objects reports that one was created or updated.
    pub fn object_seen(&mut self, data: &DataRef, object: Incarnation, now: Timestamp) {
        if object.may_be_immutable() || self.is_in_use(data) || self.names.contains_key(data) {
            self.observe(data, Stored::Object(object), now);
        }
    }

    /// Returns whether it may have been immutable. If so, [`Copies::left_caches`] has to follow.
    pub fn object_deleted(&mut self, data: &DataRef, mut object: Incarnation, now: Timestamp) -> bool {
        if !self.unsettled.contains(data) {
            object.immutable = self.was_immutable(data, object.uid).or(object.immutable);
        }
        self.object_seen(data, object.clone(), now);
        let Some(name) = self.names.get_mut(data) else { return false };
        // A read may have shown a later object already.
        if name.latest_object().is_some_and(|latest| latest.uid == object.uid) {
            name.latest = Some(Stored::Nothing);
        }
        if !object.may_be_immutable() {
            return false;
        }
        name.lose(Lost::Deleted { object, left_caches: None }, now);
        self.note_change(data, now);
        true
    }

    /// What was known of an object beyond its metadata.
    fn was_immutable(&self, data: &DataRef, object: Uid) -> Option<bool> {
        if let Some(latest) = self.latest_object(data) {
            return latest.immutable.filter(|_| latest.uid == object);
        }
        // The watch has reported no update since any Pod's check, or `latest` would be known.
        let mut pins = self.holders(data).map(|(_, trace)| &trace.pin);
        pins.any(|pin| matches!(pin, Pinned::Object { uid, immutable: false, .. } if *uid == object)).then_some(false)
    }

    /// Every API server's cache has reached the deletion at this version.
    pub fn left_caches(&mut self, data: &DataRef, version: &Version, now: Timestamp) {
        for loss in self.names.get_mut(data).into_iter().flat_map(|name| &mut name.losses) {
            if let Lost::Deleted { object, left_caches } = &mut loss.how
                && object.version == *version
            {
                *left_caches = Some(now);
            }
        }
    }
}

/// What a check asks.
impl Copies {
    /// Whether the Pods have to be listed before [`Copies::old_copies`] can be trusted. A watch has no gaps, but it
    /// can be late. That matters only after a deletion, or once a node seems to have been freed.
    pub fn needs_list(&self, data: &DataRef, last_list: Timestamp, now: Timestamp) -> bool {
        self.names.get(data).and_then(NameFacts::last_deletion).is_some_and(|deletion| deletion.seen >= last_list)
            || self.last_stale(data).values().any(|stale| (last_list..=now).contains(&stale.until))
    }

    /// Whether any node runs a Pod that names the object, as far as is known. Only such a node can have a copy.
    pub fn is_in_use(&self, data: &DataRef) -> bool {
        self.users.contains_key(data) || self.strangers(data).next().is_some()
    }

    /// `pin` is what the check read, and `watched_since` is the end of the last gap in the watch of Pods.
    pub fn old_copies(
        &self,
        data: &DataRef,
        pin: &Stored,
        watched_since: Option<Timestamp>,
        now: Timestamp,
    ) -> OldCopies {
        let awaits_deletion =
            self.is_in_use(data) && self.latest_object(data).is_some_and(Incarnation::may_be_immutable);
        if (*pin == Stored::Nothing && awaits_deletion) || self.unsettled.contains(data) {
            return OldCopies::WatchBehind;
        }
        let nodes = self.describe_stale_nodes(data, now);
        let deleted = self.names.get(data).and_then(NameFacts::last_deletion).and_then(Loss::deleted);
        let mut objects = pin.object().into_iter().chain(deleted);
        if let Some(since) = watched_since.filter(|since| now < *since + FORCE_DELETED_LINGERS)
            && objects.any(|object| object.may_be_immutable() && object.created <= since)
        {
            return OldCopies::RecentGap(nodes);
        }
        OldCopies::On(nodes)
    }

    fn describe_stale_nodes(&self, data: &DataRef, now: Timestamp) -> BTreeMap<String, StaleNode> {
        let mut nodes = BTreeMap::new();
        for (node, Stale { mark, until }) in self.stale_now(data, now) {
            let is_letting_go = until <= now + FORCE_DELETED_LINGERS;
            nodes.insert(node, StaleNode { certain: mark.certain, pods: BTreeSet::new(), is_letting_go });
        }
        if !nodes.is_empty() {
            for (pod, _) in self.holders(data).filter(|(pod, _)| pod.left.is_none()) {
                if let Some(node) = nodes.get_mut(&*pod.holder.node) {
                    node.pods.insert(pod.holder.name.to_string());
                }
            }
        }
        nodes
    }

    fn stale_now(&self, data: &DataRef, now: Timestamp) -> impl Iterator<Item = (String, Stale)> {
        self.last_stale(data).into_iter().filter(move |(_, stale)| stale.until > now)
    }

    fn last_stale(&self, data: &DataRef) -> BTreeMap<String, Stale> {
        let Some(name) = self.names.get(data) else { return BTreeMap::new() };
        if name.is_quiet {
            return name.links.iter().cloned().collect();
        }
        let strangers = self.strangers(data).map(|(_, stranger)| stranger);
        name.stale_nodes(&Vec::from_iter(self.holders(data)), &Vec::from_iter(strangers))
    }
}

/// Forgetting.
impl Copies {
    /// Forgets what no longer matters. It must not be called while a list is under way, which could bring back a Pod
    /// that has left.
    pub fn expire(&mut self, now: Timestamp) {
        if now < self.expired {
            return;
        }
        let gone = Vec::from_iter(self.departed.extract_if(.., |uid| self.pods[uid].until() <= Some(now)));
        for data in BTreeSet::from_iter(gone.iter().flat_map(|uid| self.pods[uid].holder.names())) {
            self.note_change(&data, now);
        }
        let due =
            self.names.iter().filter(|(_, name)| name.touched >= self.expired || name.has_aged(self.expired, now));
        for data in Vec::from_iter(due.map(|(data, _)| data.clone())) {
            let stale = self.last_stale(&data);
            let has_freed_a_node = stale.values().any(|stale| self.expired < stale.until && stale.until <= now);
            if has_freed_a_node || self.strangers(&data).any(|(_, stranger)| stranger.until <= now) {
                self.note_change(&data, now);
            }
            self.name(&data).fold(stale, now);
        }
        for uid in gone {
            self.forget_pod(uid);
        }
        self.forget_unused_names(now);
        self.lists.drain(..self.lists.len().saturating_sub(1));
        self.expired = now;
    }

    fn forget_pod(&mut self, uid: Uid) {
        for data in self.pods.remove(&uid).into_iter().flat_map(|pod| pod.holder.names()) {
            if let Some(name) = self.names.get_mut(&data) {
                name.strangers.remove(&uid);
            }
            let Some(users) = self.users.get_mut(&data) else { continue };
            if let Ok(index) = users.binary_search(&uid) {
                users.remove(index);
            }
            if users.is_empty() {
                self.users.remove(&data);
            }
            if !self.is_in_use(&data) {
                self.unsettled.remove(&data);
                self.unproven.remove(&data);
            }
        }
    }

    fn forget_unused_names(&mut self, now: Timestamp) {
        let is_unused = |data: &DataRef, name: &NameFacts| !self.users.contains_key(data) && name.strangers.is_empty();
        let mut unused: Vec<_> =
            self.names.iter().filter(|(data, name)| is_unused(data, name)).map(|(_, name)| name.touched).collect();
        unused.sort_unstable_by(|one, other| other.cmp(one));
        let too_old = unused.get(MOST_UNUSED_NAMES).copied().max(Some(now - UNUSED_NAME_LIFETIME));
        self.names.retain(|data, name| !is_unused(data, name) || Some(name.touched) > too_old);
    }
}

impl Copies {
    fn holders<'a>(&'a self, data: &'a DataRef) -> impl Iterator<Item = (&'a Sighting, &'a Trace)> {
        let pods = self.users.get(data).into_iter().flatten().filter_map(|uid| self.pods.get(uid));
        pods.filter_map(|pod| Some((&**pod, pod.holder.trace(data)?)))
    }

    /// The Pods of which only the ledger tells.
    fn strangers(&self, data: &DataRef) -> impl Iterator<Item = (&Uid, &Stranger)> {
        let told = self.names.get(data).into_iter().flat_map(|name| &name.strangers);
        told.filter(|(uid, _)| !self.pods.contains_key(uid))
    }

    fn latest_object(&self, data: &DataRef) -> Option<&Incarnation> {
        self.names.get(data)?.latest_object()
    }

    fn name(&mut self, data: &DataRef) -> &mut NameFacts {
        self.names.entry(data.clone()).or_default()
    }

    fn note_change(&mut self, data: &DataRef, now: Timestamp) {
        if let Some(name) = self.names.get_mut(data) {
            name.touched = name.touched.max(now);
            self.changed.insert(data.clone());
        }
    }
}
