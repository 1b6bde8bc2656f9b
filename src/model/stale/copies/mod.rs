//! Which nodes of one namespace may have an old copy of an object.
//!
//! A kubelet counts the Pods on its node that name an object. Once it has read an immutable object it serves that copy
//! until the count falls to zero, whatever happens in the store. So there is one rule:
//!
//! > A node is marked when an immutable object is deleted while the node has a Pod that names it. The mark stays until
//! > the node has been without any such Pod for as long as its kubelet may need to let go.
//!
//! [`Copies`] applies that rule to the events of two watches, one of Pods and one of objects. What it cannot see, it
//! makes up for in two ways. After a gap in a watch every name in use is *unsettled*, until its object has been read
//! again and compared with what each Pod tells. And the marks are kept in the ledger, from which a new replica takes them.
//! Both are in [`gaps`].

mod gaps;
#[cfg(test)]
mod late_replica;

use crate::model::{
    DataRef, Version,
    stale::{
        history::{History, Incarnation, Lingering, Mark, Stored, Uid},
        holder::{Holder, NodeWas, Pinned, Trace},
    },
    verdict::evidence::{OldCopies, StaleNode},
};
use jiff::{SignedDuration, Timestamp};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

/// A kubelet gives a force-deleted Pod 2 s to stop, and lets go of its objects only after unmounting its volumes.
pub const FORCE_DELETED_LINGERS: SignedDuration = SignedDuration::from_secs(10);
/// A Pod shows as finished before its volumes are unmounted. One that lands in that moment reads the old copy.
pub const FINISHED_LINGERS: SignedDuration = SignedDuration::from_secs(5);
/// A name that no Pod on a node uses is remembered for Pods that are still on their way to one.
const UNUSED_NAME_LIFETIME: SignedDuration = SignedDuration::from_mins(30);
const MOST_UNUSED_NAMES: usize = 256;

#[derive(Default)]
pub struct Copies {
    pods: HashMap<Uid, Box<Holder>>,
    /// The Pods that name each object, sorted.
    users: HashMap<Arc<DataRef>, Vec<Uid>>,
    /// Those of `pods` that have left the API, and when their kubelet will have let go.
    departed: BTreeMap<Uid, Timestamp>,
    /// Only for names that something has happened to.
    names: HashMap<DataRef, Name>,
    unsettled: BTreeSet<DataRef>,
    /// Those of `unsettled` whose marks the ledger may have had no room for.
    unproven: BTreeSet<DataRef>,
    /// Names whose history has changed since [`Copies::take_changed`].
    changed: BTreeSet<DataRef>,
}

#[derive(Default)]
struct Name {
    history: History,
    /// The last deletion of an object that may have been immutable.
    deletion: Option<Deletion>,
    /// Since when the name is known to have been free. A gap in the watch ends that knowledge.
    absent_since: Option<Timestamp>,
    /// Marks that were removed, and when. The watch may yet bring a Pod that was bound before that.
    lifted: BTreeMap<String, (Mark, Timestamp)>,
    /// Marks that were found to have ended during a gap. The ledger may still have them.
    dropped: BTreeMap<String, gaps::Dropped>,
    /// Pods on unmarked nodes that a list has shown and the watch has not. It may yet bring the Pods before them.
    ahead_of_watch: HashSet<Uid>,
    /// When something last happened that a late watch of Pods would have got wrong.
    needs_list_after: Option<Timestamp>,
    touched: Timestamp,
}

impl Name {
    fn lift(&mut self, node: &str, now: Timestamp) {
        if let Some((node, mark)) = self.history.marks.remove_entry(node) {
            self.lifted.insert(node, (mark, now));
            self.needs_list_after = Some(now);
        }
    }
}

struct Deletion {
    object: Incarnation,
    seen: Timestamp,
    /// When the last API server's cache was found to have dropped it. Until then a kubelet can still read it.
    left_caches: Option<Timestamp>,
}

/// How a Pod left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    /// Its kubelet reported that it had stopped.
    Finished,
    /// It was deleted without waiting for its kubelet, or nothing saw how it went.
    Forced,
}

/// What the watches tell.
impl Copies {
    /// A Pod is on a node, for the first time or still.
    pub fn pod_seen(&mut self, holder: Holder, now: Timestamp) {
        for (data, trace) in &holder.traces {
            // Late news of an old Pod can have marked the node since the list. This is the arrival that ends the mark.
            if self.is_ahead_of_watch(data, &holder) && self.vouches(data, &holder, trace) {
                self.lift_mark_early(data, &holder, now);
                self.note_change(data, now);
            }
            self.names.get_mut(&**data).map(|name| name.ahead_of_watch.remove(&holder.uid));
        }
        self.take_in(holder, now);
    }

    fn take_in(&mut self, mut holder: Holder, now: Timestamp) {
        self.expire_pods(now);
        let known = self.pods.get(&holder.uid);
        let grace_ended = known.and_then(|known| known.grace_ends);
        // A forced deletion moves the timestamp back, but does not shorten a grace period that has begun.
        holder.grace_ends = holder.grace_ends.max(grace_ended);
        self.departed.remove(&holder.uid);
        for (data, _) in &mut holder.traces {
            if let Some((shared, _)) = self.users.get_key_value(data) {
                *data = shared.clone();
            }
        }
        for (data, trace) in &holder.traces {
            // An ephemeral container can give a running Pod another name.
            let is_new = self.pods.get(&holder.uid).is_none_or(|known| known.trace(data).is_none());
            if is_new {
                self.lift_marks(data, now);
                if self.vouches(data, &holder, trace) {
                    self.lift_mark_early(data, &holder, now);
                }
                self.arrived(&holder, data, trace);
                let users = self.users.entry(data.clone()).or_insert_with(|| Vec::with_capacity(1));
                users.insert(users.partition_point(|other| *other < holder.uid), holder.uid);
            }
            if is_new || holder.grace_ends != grace_ended {
                self.note_change(data, now);
            }
        }
        self.pods.insert(holder.uid, Box::new(holder));
    }

    fn arrived(&mut self, holder: &Holder, data: &DataRef, trace: &Trace) {
        let name = self.names.get_mut(data);
        // An object that may be immutable is read once, so that its deletion is noticed even if no watch sees it.
        let may_be_immutable = trace.immutable_pin().is_some() || matches!(trace.pin, Pinned::NotReviewed);
        if may_be_immutable && name.as_ref().is_none_or(|name| name.history.latest.is_none()) {
            self.unsettled.insert(data.clone());
        }
        let Some(Name { history, deletion, lifted, .. }) = name else { return };
        if let Some(Stored::Object(latest)) = &mut history.latest
            && trace.immutable_pin() == Some(latest.uid)
        {
            latest.immutable = Some(true);
        }
        let bound_before = |time: Timestamp| holder.bound.as_second() < time.as_second();
        let inherited = history
            .marks
            .get(&*holder.node)
            .or_else(|| lifted.get(&*holder.node).filter(|(_, when)| bound_before(*when)).map(|(mark, _)| mark));
        let read_itself =
            deletion.as_ref().filter(|deletion| deletion.left_caches.is_none_or(bound_before)).and_then(|deletion| {
                holder.keeps(trace, &deletion.object).map(|certain| certain && bound_before(deletion.seen))
            });
        if let Some(certain) = inherited.map(|mark| mark.certain).max(read_itself) {
            history.mark(&holder.node, Mark { certain, through: holder.bound });
        }
    }

    pub fn pod_left(&mut self, uid: Uid, departure: Departure, now: Timestamp) {
        let Some(holder) = self.pods.get(&uid) else { return };
        let forced = departure == Departure::Forced;
        self.departed.insert(uid, now + if forced { FORCE_DELETED_LINGERS } else { FINISHED_LINGERS });
        let still_running = holder.grace_ends.filter(|ends| forced && *ends > now);
        let lingering =
            still_running.map(|ends| Lingering { node: holder.node.to_string(), until: ends + FORCE_DELETED_LINGERS });
        for data in Vec::from_iter(holder.traces.iter().map(|(data, _)| data.clone())) {
            match &lingering {
                Some(lingering) => _ = self.name(&data).history.lingering.insert(uid, lingering.clone()),
                None => _ = self.names.get_mut(&data).map(|name| name.history.lingering.remove(&uid)),
            }
            self.note_change(&data, now);
        }
    }

    /// Takes a consistent list of the Pods on nodes. The watch has newer word of those that it has `reported` since
    /// the list began. `after_gap` says that it may have missed something before that.
    pub fn pods_listed(&mut self, listed: Vec<Holder>, reported: &HashSet<Uid>, after_gap: bool, now: Timestamp) {
        let present: HashSet<_> = listed.iter().map(|holder| holder.uid).collect();
        let is_gone =
            |uid: &&Uid| !present.contains(uid) && !reported.contains(uid) && !self.departed.contains_key(uid);
        for uid in Vec::from_iter(self.pods.keys().filter(is_gone).copied()) {
            self.pod_left(uid, Departure::Forced, now);
        }
        // Whether a Pod from the gap met the Pods before it is not known, so it must not simply inherit their mark.
        let marked = self.names.iter_mut().filter(|(_, name)| after_gap && !name.history.marks.is_empty());
        let marks: Vec<_> =
            marked.map(|(data, name)| (data.clone(), std::mem::take(&mut name.history.marks))).collect();
        let mut arrivals = Vec::new();
        for holder in listed.into_iter().filter(|holder| !reported.contains(&holder.uid)) {
            arrivals.extend((!self.pods.contains_key(&holder.uid)).then_some(holder.uid));
            self.take_in(holder, now);
        }
        for (data, marks) in marks {
            self.carry_over(&data, marks, now);
        }
        for holder in arrivals.iter().filter_map(|uid| self.pods.get(uid)) {
            for (data, _) in &holder.traces {
                let name = self.names.get_mut(&**data).filter(|name| !name.history.marks.contains_key(&*holder.node));
                name.map(|name| name.ahead_of_watch.insert(holder.uid));
            }
        }
        if after_gap {
            self.unsettle();
        }
    }

    /// The watch of objects reports that one was created or updated.
    pub fn object_seen(&mut self, data: &DataRef, object: Incarnation, now: Timestamp) {
        if object.may_be_immutable() || self.users.contains_key(data) || self.names.contains_key(data) {
            self.observe(data, Stored::Object(object), now);
        }
    }

    /// Returns whether it may have been immutable. If so, [`Copies::left_caches`] has to follow.
    pub fn object_deleted(&mut self, data: &DataRef, mut object: Incarnation, now: Timestamp) -> bool {
        let latest = self.names.get(data).and_then(|name| name.history.latest_object());
        if let Some(latest) = latest.filter(|latest| latest.uid == object.uid && !self.unsettled.contains(data)) {
            object.immutable = latest.immutable.or(object.immutable);
        }
        // The watch has reported no update since that Pod's check, or `latest` would be known.
        let was_mutable = |(_, trace): (&Holder, &Trace)| matches!(trace.pin, Pinned::Object { uid, immutable: false, .. } if uid == object.uid);
        if latest.is_none() && !self.unsettled.contains(data) && self.holders(data).any(was_mutable) {
            object.immutable = Some(false);
        }
        self.object_seen(data, object.clone(), now);
        let Some(name) = self.names.get_mut(data) else { return false };
        // A read may have shown a later object already.
        if name.history.latest_object().is_some_and(|latest| latest.uid == object.uid) {
            (name.history.latest, name.absent_since) = (Some(Stored::Nothing), Some(now));
        }
        if !object.may_be_immutable() {
            return false;
        }
        name.history.mark_lingering();
        self.mark_where(data, now, |holder, trace| holder.keeps(trace, &object));
        let name = self.name(data);
        (name.deletion, name.needs_list_after) = (Some(Deletion { object, seen: now, left_caches: None }), Some(now));
        true
    }

    /// Every API server's cache has reached the deletion at this version.
    pub fn left_caches(&mut self, data: &DataRef, version: &Version, now: Timestamp) {
        let deletion = self.names.get_mut(data).and_then(|name| name.deletion.as_mut());
        if let Some(deletion) = deletion.filter(|deletion| deletion.object.version == *version) {
            deletion.left_caches = Some(now);
        }
    }
}

/// What a check asks.
impl Copies {
    /// Whether the Pods have to be listed before [`Copies::old_copies`] can be trusted. A watch has no gaps, but it
    /// can be late. That matters only after a deletion, or once a node seems to have been freed.
    pub fn needs_list(&self, data: &DataRef, last_list: Timestamp) -> bool {
        self.names.get(data).and_then(|name| name.needs_list_after).is_some_and(|after| after >= last_list)
    }

    /// Whether any node runs a Pod that names the object, as far as is known. Only such a node can have a copy.
    pub fn is_in_use(&self, data: &DataRef) -> bool {
        self.users.contains_key(data) || self.lingering(data).next().is_some()
    }

    /// `pin` is what the check read, and `watched_since` is the end of the last gap in the watch of Pods.
    pub fn old_copies(
        &self,
        data: &DataRef,
        pin: &Stored,
        watched_since: Option<Timestamp>,
        now: Timestamp,
    ) -> OldCopies {
        let name = self.names.get(data);
        let awaits_deletion =
            self.is_in_use(data) && self.latest_object(data).is_some_and(Incarnation::may_be_immutable);
        if (*pin == Stored::Nothing && awaits_deletion) || self.unsettled.contains(data) {
            return OldCopies::WatchBehind;
        }
        let marks = name.into_iter().flat_map(|name| &name.history.marks);
        let mut nodes: BTreeMap<_, _> = marks
            .map(|(node, mark)| {
                (node.clone(), StaleNode { certain: mark.certain, pods: BTreeSet::new(), is_letting_go: true })
            })
            .collect();
        if !nodes.is_empty() {
            for (holder, _) in self.holders(data).filter(|(holder, _)| !self.departed.contains_key(&holder.uid)) {
                nodes.get_mut(&*holder.node).map(|node| node.pods.insert(holder.name.to_string()));
            }
            for (name, node) in &mut nodes {
                node.is_letting_go = node.pods.is_empty() && !self.lingers_long(data, name, now);
            }
        }
        let mut objects = pin.object().into_iter().chain(name.and_then(|name| Some(&name.deletion.as_ref()?.object)));
        if let Some(since) = watched_since.filter(|since| now < *since + FORCE_DELETED_LINGERS)
            && objects.any(|object| object.may_be_immutable() && object.created <= since)
        {
            return OldCopies::RecentGap(nodes);
        }
        OldCopies::On(nodes)
    }
}

/// Letting go.
impl Copies {
    /// Forgets the Pods whose kubelets have let go, and lifts the marks that only they kept.
    pub fn expire_pods(&mut self, now: Timestamp) {
        for (uid, _) in Vec::from_iter(self.departed.extract_if(.., |_, until| *until <= now)) {
            for (data, _) in self.pods.remove(&uid).into_iter().flat_map(|holder| holder.traces) {
                self.names.get_mut(&data).map(|name| name.ahead_of_watch.remove(&uid));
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
                self.lift_marks(&data, now);
                self.note_change(&data, now);
            }
        }
    }

    /// Does all that the passing of time calls for.
    pub fn expire(&mut self, now: Timestamp) {
        self.expire_pods(now);
        let lingering = self.names.iter().filter(|(_, name)| !name.history.lingering.is_empty());
        for data in Vec::from_iter(lingering.map(|(data, _)| data.clone())) {
            self.lift_marks(&data, now);
        }
        let is_unused =
            |data: &DataRef, name: &Name| !self.users.contains_key(data) && name.history.lingering.is_empty();
        let mut unused: Vec<_> =
            self.names.iter().filter(|(data, name)| is_unused(data, name)).map(|(_, name)| name.touched).collect();
        unused.sort_unstable_by(|one, other| other.cmp(one));
        let too_old = unused.get(MOST_UNUSED_NAMES).copied().max(Some(now - UNUSED_NAME_LIFETIME));
        self.names.retain(|data, name| !is_unused(data, name) || Some(name.touched) > too_old);
    }

    fn lift_marks(&mut self, data: &DataRef, now: Timestamp) {
        let Some(name) = self.names.get_mut(data) else { return };
        let mut changed = name.history.lingering.extract_if(.., |_, lingering| lingering.until <= now).count() > 0;
        name.lifted.retain(|_, (_, when)| now < *when + UNUSED_NAME_LIFETIME);
        name.dropped.retain(|_, dropped| now < dropped.when + UNUSED_NAME_LIFETIME);
        if !name.history.marks.is_empty() {
            let holders = self.holders(data).map(|(holder, _)| &*holder.node);
            let occupied: HashSet<_> = holders.chain(self.lingering(data).map(|lingering| &*lingering.node)).collect();
            let free: Vec<_> = self.names[data]
                .history
                .marks
                .keys()
                .filter(|node| !occupied.contains(node.as_str()))
                .cloned()
                .collect();
            let name = self.name(data);
            free.iter().for_each(|node| name.lift(node, now));
            changed |= !free.is_empty();
        }
        if changed {
            self.note_change(data, now);
        }
    }

    /// For a Pod whose own check found its node clean. Each replica counts a kubelet's last seconds from when it saw
    /// the last Pod go, so the one that released this Pod may have been done before this one. If the Pod inherited
    /// the mark for that, the node would be avoided for as long as the Pod ran.
    fn lift_mark_early(&mut self, data: &DataRef, arrival: &Holder, now: Timestamp) {
        let node = &*arrival.node;
        let is_marked = self.names.get(data).is_some_and(|name| name.history.marks.contains_key(node));
        let is_in_the_way = |(holder, trace): (&Holder, &Trace)| {
            !(self.is_ahead_of_watch(data, holder) && self.vouches(data, holder, trace))
        };
        if is_marked && (self.present_on(data, node).any(is_in_the_way) || self.lingers_long(data, node, now)) {
            return;
        }
        let name = self.name(data);
        name.lift(node, now);
        if let Some((_, when)) = name.lifted.get_mut(node) {
            *when = arrival.bound.min(*when);
        }
    }
}

impl Copies {
    fn holders<'a>(&'a self, data: &'a DataRef) -> impl Iterator<Item = (&'a Holder, &'a Trace)> {
        let pods = self.users.get(data).into_iter().flatten().filter_map(|uid| self.pods.get(uid));
        pods.filter_map(|holder| Some((&**holder, holder.trace(data)?)))
    }

    /// The holders on one node that have not left the API.
    fn present_on<'a>(&'a self, data: &'a DataRef, node: &'a str) -> impl Iterator<Item = (&'a Holder, &'a Trace)> {
        self.holders(data).filter(move |(holder, _)| *holder.node == *node && !self.departed.contains_key(&holder.uid))
    }

    fn lingering(&self, data: &DataRef) -> impl Iterator<Item = &Lingering> {
        self.names.get(data).into_iter().flat_map(|name| name.history.lingering.values())
    }

    /// Whether the Pod's own check found its node to have nothing older than what is stored now.
    fn vouches(&self, data: &DataRef, holder: &Holder, trace: &Trace) -> bool {
        self.names.get(data).is_some_and(|name| match trace.pin {
            Pinned::Object { uid, node: NodeWas::Clean, .. } => {
                name.history.latest_object().is_some_and(|latest| latest.uid == uid)
            }
            Pinned::Absent { node: NodeWas::Clean } => name.absent_since.is_some_and(|since| holder.created > since),
            _ => false,
        })
    }

    fn is_ahead_of_watch(&self, data: &DataRef, holder: &Holder) -> bool {
        self.names.get(data).is_some_and(|name| name.ahead_of_watch.contains(&holder.uid))
    }

    /// Whether a Pod that has left the API may run on that node for more than a few seconds yet.
    fn lingers_long(&self, data: &DataRef, node: &str, now: Timestamp) -> bool {
        self.lingering(data).any(|lingering| lingering.node == node && lingering.until > now + FORCE_DELETED_LINGERS)
    }

    fn is_occupied(&self, data: &DataRef, node: &str) -> bool {
        self.holders(data).any(|(holder, _)| *holder.node == *node)
            || self.lingering(data).any(|lingering| lingering.node == node)
    }

    fn latest_object(&self, data: &DataRef) -> Option<&Incarnation> {
        self.names.get(data)?.history.latest_object()
    }

    fn name(&mut self, data: &DataRef) -> &mut Name {
        self.names.entry(data.clone()).or_default()
    }

    fn note_change(&mut self, data: &DataRef, now: Timestamp) {
        if let Some(name) = self.names.get_mut(data) {
            name.touched = now;
            self.changed.insert(data.clone());
        }
    }

    /// Marks the node of each Pod for which `judge` says how certain that is.
    fn mark_where(&mut self, data: &DataRef, now: Timestamp, judge: impl Fn(&Holder, &Trace) -> Option<bool>) {
        let verdicts: Vec<_> = self
            .holders(data)
            .map(|(holder, trace)| (holder.node.clone(), holder.bound, judge(holder, trace)))
            .collect();
        let history = &mut self.name(data).history;
        for (node, through, certain) in &verdicts {
            certain.inspect(|certain| history.mark(node, Mark { certain: *certain, through: *through }));
        }
        // Every other Pod on a marked node keeps the copy too.
        for (node, bound, _) in verdicts {
            history.marks.entry(node.into()).and_modify(|mark| mark.through = mark.through.max(bound));
        }
        self.note_change(data, now);
    }
}
