//! Plays seeded histories against a small model of the kubelet's reference counting, and compares [`Copies`] with it.

use crate::model::{
    stale::{
        copies::{Copies, Departure},
        history::{History, Incarnation, Stored, Uid},
        holder::{Holder, NodeWas, Pinned, Trace},
    },
    testing::{at, secret},
    verdict::evidence::OldCopies,
};
use fastrand::Rng;
use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

const NODES: [&str; 2] = ["a", "b"];

struct Pod {
    holder: Holder,
    state: PodState,
}

#[derive(Clone, Copy, PartialEq)]
enum PodState {
    Unscheduled,
    Running,
    /// It has left the API. Its kubelet lets go at this second.
    Gone(i64),
}

/// One name of a Secret, the Pods that use it, their kubelets, and refgate.
struct World {
    random: Rng,
    /// Whether kubelets take as long to let go as refgate allows for, so that it can be right to the second.
    slowest_kubelets: bool,
    second: i64,
    stored: Option<Incarnation>,
    pods: Vec<Pod>,
    /// The immutable object that each kubelet has stopped following.
    frozen: BTreeMap<&'static str, Uid>,
    /// `None` while no replica runs.
    copies: Option<Copies>,
    watched_since: i64,
    ledger: Option<String>,
    is_ledger_full: bool,
    story: Vec<String>,
}

impl World {
    fn new(seed: u64, slowest_kubelets: bool) -> Self {
        let (stored, pods, frozen, ledger, is_ledger_full, story) = Default::default();
        let (random, copies) = (Rng::with_seed(seed), Some(Copies::default()));
        Self {
            random,
            slowest_kubelets,
            second: 100,
            stored,
            pods,
            frozen,
            copies,
            watched_since: 0,
            ledger,
            is_ledger_full,
            story,
        }
    }

    fn tell(&mut self, what: String) {
        self.story.push(format!("{}: {what}", self.second));
    }

    /// Each kubelet counts its Pods, and reads the object if it has any.
    fn run_kubelets(&mut self) {
        for node in NODES {
            let counts = |pod: &Pod| match pod.state {
                PodState::Unscheduled => false,
                PodState::Running => *pod.holder.node == *node,
                PodState::Gone(until) => *pod.holder.node == *node && self.second < until,
            };
            if !self.pods.iter().any(counts) {
                self.frozen.remove(node);
            } else if let Some(object) = self.stored.as_ref().filter(|object| object.immutable == Some(true)) {
                self.frozen.entry(node).or_insert(object.uid);
            }
        }
    }

    /// Lets a second pass.
    fn tick(&mut self) {
        self.run_kubelets();
        self.second += 1;
        self.run_kubelets();
        let (data, now) = (secret("s"), at(self.second));
        if let Some(copies) = &mut self.copies {
            copies.expire(now);
            if copies.needs_read(&data) {
                copies.object_read(&data, self.stored.clone().map_or(Stored::Nothing, Stored::Object), now);
            }
            self.save(false);
        }
    }

    fn wait(&mut self, seconds: i64) {
        (0..seconds).for_each(|_| self.tick());
    }

    fn really_stale(&self) -> BTreeSet<String> {
        let current = self.stored.as_ref().map(|object| object.uid);
        self.frozen.iter().filter(|(_, uid)| Some(**uid) != current).map(|(node, _)| node.to_string()).collect()
    }

    /// `None` where refgate would have a new Pod wait until it knows.
    fn thought_stale(&self) -> Option<BTreeSet<String>> {
        let pin = self.stored.clone().map_or(Stored::Nothing, Stored::Object);
        match self.copies.as_ref()?.old_copies(&secret("s"), &pin, Some(at(self.watched_since)), at(self.second)) {
            OldCopies::On(nodes) => Some(nodes.into_keys().collect()),
            OldCopies::WatchBehind | OldCopies::RecentGap(_) => None,
        }
    }

    /// Creates the object, makes it immutable, or deletes it. The watch shows only metadata.
    fn change_object(&mut self) {
        let (data, now, version) = (secret("s"), at(self.second), self.second.to_string().parse().unwrap());
        let (object, deleted) = match self.stored.take() {
            None => (
                Incarnation {
                    uid: Uid::of(&now.to_string()),
                    version,
                    created: now,
                    immutable: Some(self.random.u8(..3) > 0),
                },
                false,
            ),
            Some(old) if old.immutable == Some(false) && self.copies.is_some() && self.random.bool() => {
                (Incarnation { version, immutable: Some(true), ..old }, false)
            }
            Some(old) => (Incarnation { version, ..old }, true),
        };
        self.tell(format!("{} {:?}", if deleted { "delete" } else { "write" }, object.immutable));
        self.stored = (!deleted).then(|| object.clone());
        let seen = Incarnation { immutable: object.immutable.filter(|immutable| !immutable), ..object };
        let Some(copies) = &mut self.copies else { return };
        if !deleted {
            copies.object_seen(&data, seen, now);
        } else if copies.object_deleted(&data, seen.clone(), now) {
            copies.left_caches(&data, &seen.version, now);
        }
    }

    /// A Pod that refgate has checked, and perhaps let onto a stale node with a warning, or one that it never saw.
    fn create_pod(&mut self) {
        let (node, now) = (NODES[self.random.usize(..NODES.len())], at(self.second));
        let found = |stale: &BTreeSet<String>| if stale.contains(node) { NodeWas::Stale } else { NodeWas::Clean };
        let pin = match (self.thought_stale().filter(|_| self.random.bool()), &self.stored) {
            (None, _) => Pinned::NotReviewed,
            (Some(stale), None) => Pinned::Absent { node: found(&stale) },
            (Some(stale), Some(Incarnation { uid, version, immutable, .. })) => Pinned::Object {
                uid: *uid,
                version: version.clone(),
                immutable: *immutable == Some(true),
                node: found(&stale),
            },
        };
        let name = format!("p{}", self.second);
        self.tell(format!("create {name} for {node} with {pin:?}"));
        let traces = Box::new([(Arc::new(secret("s")), Trace { pin, ..Trace::default() })]);
        let holder = Holder {
            uid: Uid::of(&name),
            name: name.into(),
            node: node.into(),
            created: now,
            bound: now,
            grace_ends: None,
            traces,
        };
        self.pods.push(Pod { holder, state: PodState::Unscheduled });
        if self.random.u8(..4) > 0 {
            self.advance_pod(self.pods.len() - 1);
        }
    }

    /// Binds a Pod, begins to terminate it, has it finish, or deletes it by force.
    fn advance_pod(&mut self, index: usize) {
        let (second, now, choice) = (self.second, at(self.second), self.random.u8(..3));
        let Pod { holder, state } = &mut self.pods[index];
        let mut departure = None;
        match *state {
            PodState::Gone(_) => return,
            PodState::Unscheduled => {
                (*state, holder.bound) = (PodState::Running, now);
                let trace = &mut holder.traces[0].1;
                (trace.read_by, trace.required) = (Some(now.as_second()), self.stored.is_some() && self.random.bool());
            }
            PodState::Running if choice == 0 && holder.grace_ends.is_none() && self.copies.is_some() => {
                holder.grace_ends = Some(at(second + 30))
            }
            PodState::Running => {
                let grace_left = holder.grace_ends.map_or(0, |ends| ends.duration_since(now).as_secs().max(0));
                let (how, longest) =
                    if choice == 1 { (Departure::Finished, 5) } else { (Departure::Forced, grace_left + 10) };
                *state =
                    PodState::Gone(second + if self.slowest_kubelets { longest } else { self.random.i64(0..=longest) });
                departure = Some(how);
            }
        }
        let holder = holder.clone();
        self.tell(format!(
            "{}: forced {:?}, grace ends {:?}",
            holder.name,
            departure.map(|how| how == Departure::Forced),
            holder.grace_ends
        ));
        match (&mut self.copies, departure) {
            (None, _) => {}
            (Some(copies), None) => copies.pod_seen(holder, now),
            (Some(copies), Some(how)) => copies.pod_left(holder.uid, how, now),
        }
    }

    fn change_pods(&mut self) {
        let live =
            Vec::from_iter((0..self.pods.len()).filter(|index| !matches!(self.pods[*index].state, PodState::Gone(_))));
        match self.random.choice(&live) {
            Some(index) if self.random.usize(..5) < live.len() + 1 => self.advance_pod(*index),
            _ => self.create_pod(),
        }
    }

    fn save(&mut self, leaving: bool) {
        let history = self.copies.as_ref().and_then(|copies| copies.export(&secret("s"), leaving));
        self.ledger = history.map(|history| serde_json::to_string(&history).unwrap());
    }

    fn stop_refgate(&mut self) {
        self.save(true);
        self.tell(format!("stop, with {:?}", self.ledger));
        self.copies = None;
    }

    fn start_refgate(&mut self) {
        self.tell("start".into());
        let (mut copies, now) = (Copies::default(), at(self.second));
        let running = self.pods.iter().filter(|pod| pod.state == PodState::Running).map(|pod| pod.holder.clone());
        copies.pods_listed(running.collect(), &HashSet::new(), true, now);
        if self.is_ledger_full {
            copies.distrust_ledger();
        } else if let Some(json) = &self.ledger {
            copies.import(&secret("s"), serde_json::from_str::<History>(json).unwrap(), now);
        }
        (self.copies, self.watched_since) = (Some(copies), self.second);
    }

    /// Plays a history in which `restart` is now and then called, and has `check` look at refgate after each second.
    fn play(mut self, restart: fn(&mut World), check: fn(&BTreeSet<String>, &BTreeSet<String>) -> bool) -> usize {
        let mut stale_seconds = 0;
        for _ in 0..150 {
            match self.random.u8(..20) {
                0..3 => self.change_object(),
                3..10 => self.change_pods(),
                10 => restart(&mut self),
                _ => {}
            }
            self.tick();
            if let Some(thought) = self.thought_stale() {
                let real = self.really_stale();
                assert!(
                    check(&thought, &real),
                    "marked {thought:?}, but {real:?} are stale, after\n{}",
                    self.story.join("\n")
                );
                stale_seconds += usize::from(!real.is_empty());
            }
        }
        stale_seconds
    }
}

fn play_all(slowest_kubelets: bool, restart: fn(&mut World), check: fn(&BTreeSet<String>, &BTreeSet<String>) -> bool) {
    let stale_seconds: usize = (0..200).map(|seed| World::new(seed, slowest_kubelets).play(restart, check)).sum();
    assert!(stale_seconds > 2500, "only {stale_seconds} seconds had a stale node");
}

#[test]
fn exactly_the_stale_nodes_are_marked_whoever_reviewed_their_pods() {
    play_all(true, |_| {}, |thought, real| thought == real);
}

#[test]
fn a_restart_forgets_no_stale_node_and_suspects_no_clean_one() {
    // For 10 s a new replica allows for Pods that have just gone, so these histories leave that time free.
    let restart = |world: &mut World| {
        if world.pods.iter().all(|pod| {
            pod.state != PodState::Unscheduled && (pod.holder.grace_ends.is_none() || pod.state != PodState::Running)
        }) {
            world.wait(11);
            world.stop_refgate();
            world.start_refgate();
            world.wait(11);
        }
    };
    play_all(true, restart, |thought, real| thought == real);
}

#[test]
fn no_stale_node_is_missed_over_a_restart_at_any_moment() {
    let restart = |world: &mut World| {
        world.stop_refgate();
        world.start_refgate();
    };
    play_all(false, restart, |thought, real| thought.is_superset(real));
}

#[test]
fn no_stale_node_is_missed_over_a_restart_where_the_ledger_had_no_room() {
    let restart = |world: &mut World| {
        world.stop_refgate();
        world.is_ledger_full = true;
        // Without the ledger nothing tells of a Pod that has left, so these histories let its kubelet finish.
        world.wait(40);
        world.start_refgate();
    };
    play_all(false, restart, |thought, real| thought.is_superset(real));
}

#[test]
fn no_stale_node_is_missed_where_an_object_in_use_is_replaced_while_nothing_watches() {
    let outage = |world: &mut World| {
        let is_in_use = world.pods.iter().any(|pod| pod.state == PodState::Running);
        if !is_in_use || world.stored.as_ref().is_none_or(|object| object.immutable == Some(false)) {
            return;
        }
        world.stop_refgate();
        for _ in 0..world.random.u8(1..=2) {
            world.change_object();
            world.tick();
            for _ in 0..world.random.u8(..4) {
                world.change_pods();
                world.tick();
            }
        }
        // A Pod that has left unseen is allowed for only by having new Pods wait, not by a mark.
        world.wait(40);
        world.start_refgate();
    };
    play_all(false, outage, |thought, real| thought.is_superset(real));
}

#[test]
fn a_pod_that_was_force_deleted_while_terminating_counts_for_a_replacement_that_nothing_saw() {
    let mut world = World::new(0, true);
    let (data, now) = (secret("s"), at(world.second));
    let object =
        Incarnation { uid: Uid::of("old"), version: "1".parse().unwrap(), created: now, immutable: Some(true) };
    world.stored = Some(object);
    while world.pods.iter().all(|pod| pod.state != PodState::Running) {
        world.create_pod();
    }
    let Pod { holder, state } = world.pods.last_mut().unwrap();
    (holder.grace_ends, *state) = (Some(at(700)), PodState::Gone(700));
    let copies = world.copies.as_mut().unwrap();
    copies.pod_seen(holder.clone(), now);
    copies.pod_left(holder.uid, Departure::Forced, now);
    world.wait(20);
    assert!(world.copies.as_ref().unwrap().is_in_use(&data));
    world.stop_refgate();
    (0..2).for_each(|_| world.change_object());
    world.start_refgate();
    world.wait(20);
    assert_eq!((world.really_stale().len(), world.thought_stale()), (1, Some(world.really_stale())));
}
