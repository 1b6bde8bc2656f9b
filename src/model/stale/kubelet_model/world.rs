//! One name of a Secret, the Pods that use it, their kubelets, and two replicas with their ledger.

use super::replica::{News, Replica};
use crate::model::{
    Version,
    stale::{
        history::{Incarnation, Stored, Uid},
        holder::{Holder, NodeWas, Pinned, Trace},
        sighting::Departure,
    },
    testing::{at, secret},
    verdict::evidence::OldCopies,
};
use fastrand::Rng;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

const NODES: [&str; 2] = ["a", "b"];

pub type Nodes = BTreeSet<String>;

pub struct Pod {
    pub holder: Holder,
    pub state: PodState,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PodState {
    Unscheduled,
    Running,
    /// It has left the API. Its kubelet lets go at this second.
    Gone(i64),
}

#[derive(Default)]
pub struct World {
    pub random: Rng,
    /// Whether kubelets take as long to let go as refgate allows for, so that it can be right to the second.
    pub has_slowest_kubelets: bool,
    /// Whether a Pod only comes through a check, to a node that the check found clean, and is bound at once.
    pub checks_every_pod: bool,
    pub second: i64,
    pub writes: u64,
    pub stored: Option<Incarnation>,
    pub pods: Vec<Pod>,
    /// The immutable object that each kubelet has stopped following.
    pub frozen: BTreeMap<&'static str, Uid>,
    /// `None` for one that does not run.
    pub replicas: [Option<Replica>; 2],
    pub ledger: Option<String>,
    pub is_ledger_full: bool,
    pub story: Vec<String>,
}

/// The cluster.
impl World {
    pub fn new(seed: u64) -> Self {
        let mut world = Self { random: Rng::with_seed(seed), second: 50, writes: 1, ..Self::default() };
        world.start_refgate();
        world.second = 100;
        world
    }

    fn tell(&mut self, what: String) {
        self.story.push(format!("{}: {what}", self.second));
    }

    fn next_version(&mut self) -> Version {
        self.writes += 1;
        self.writes.to_string().parse().unwrap()
    }

    /// Has something happen, or nothing, and lets a second pass.
    pub fn act(&mut self, upset: fn(&mut World)) {
        match self.random.u8(..20) {
            0..3 => self.change_object(),
            3..10 => self.change_pods(),
            10 => upset(self),
            _ => {}
        }
        self.tick();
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

    pub fn tick(&mut self) {
        self.run_kubelets();
        self.second += 1;
        self.run_kubelets();
        (0..2).for_each(|index| self.run_replica(index));
    }

    pub fn wait(&mut self, seconds: i64) {
        (0..seconds).for_each(|_| self.tick());
    }

    fn pin(&self) -> Stored {
        self.stored.clone().map_or(Stored::Nothing, Stored::Object)
    }

    pub fn really_stale(&self) -> Nodes {
        let current = self.pin().uid();
        self.frozen.iter().filter(|(_, uid)| Some(**uid) != current).map(|(node, _)| node.to_string()).collect()
    }

    /// Creates the object, makes it immutable, or deletes it. The watch shows only metadata.
    pub fn change_object(&mut self) {
        let (created, version) = (at(self.second), self.next_version());
        let is_watched = self.replicas.iter().any(Option::is_some);
        let (object, deleted) = match self.stored.take() {
            None => {
                let immutable = Some(self.random.u8(..3) > 0);
                (Incarnation { uid: Uid::of(&version.to_string()), version, created, immutable }, false)
            }
            Some(old) if old.immutable == Some(false) && is_watched && self.random.bool() => {
                (Incarnation { version, immutable: Some(true), ..old }, false)
            }
            Some(old) => (Incarnation { version, ..old }, true),
        };
        self.tell(format!("{} {:?}", if deleted { "delete" } else { "write" }, object.immutable));
        self.stored = (!deleted).then(|| object.clone());
        let seen = Incarnation { immutable: object.immutable.filter(|immutable| !immutable), ..object };
        self.broadcast(if deleted { News::Deleted(seen) } else { News::Written(seen) });
    }

    /// A Pod that a replica has checked, and perhaps let onto a stale node with a warning, or one that none saw.
    pub fn create_pod(&mut self) {
        let (node, now) = (NODES[self.random.usize(..NODES.len())], at(self.second));
        let checker = self.random.usize(..2);
        let stale = self.ask(checker).filter(|_| self.checks_every_pod || self.random.bool());
        let found = stale.map(|stale| if stale.contains(node) { NodeWas::Stale } else { NodeWas::Clean });
        if self.checks_every_pod && found != Some(NodeWas::Clean) {
            return;
        }
        let pin = match (found, self.stored.clone()) {
            (None, _) => Pinned::NotReviewed,
            (Some(node), None) => Pinned::Absent { node },
            (Some(node), Some(Incarnation { uid, version, immutable, .. })) => {
                Pinned::Object { uid, version, immutable: immutable == Some(true), node }
            }
        };
        let name = format!("p{}", self.second);
        self.tell(format!("create {name} for {node} with {pin:?}, by {checker}"));
        let holder = Holder {
            uid: Uid::of(&name),
            name: name.into(),
            node: node.into(),
            version: self.next_version(),
            created: now,
            bound: now,
            grace_ends: None,
            traces: Box::new([(Arc::new(secret("s")), Trace { pin, ..Trace::default() })]),
        };
        self.pods.push(Pod { holder, state: PodState::Unscheduled });
        if self.checks_every_pod || self.random.u8(..4) > 0 {
            self.advance_pod(self.pods.len() - 1);
        }
    }

    /// Binds a Pod, begins to terminate it, has it finish, or deletes it by force.
    fn advance_pod(&mut self, index: usize) {
        let (second, now, choice) = (self.second, at(self.second), self.random.u8(..3));
        let (version, is_watched) = (self.next_version(), self.replicas.iter().any(Option::is_some));
        let Pod { holder, state } = &mut self.pods[index];
        holder.version = version;
        let mut departure = None;
        match *state {
            PodState::Gone(_) => return,
            PodState::Unscheduled => {
                *state = PodState::Running;
                holder.bound = now;
                let trace = &mut holder.traces[0].1;
                trace.read_by = Some(now.as_second());
                trace.required = self.stored.is_some() && self.random.bool();
            }
            PodState::Running if choice == 0 && holder.grace_ends.is_none() && is_watched => {
                holder.grace_ends = Some(at(second + 30))
            }
            PodState::Running => {
                let grace_left = holder.grace_ends.map_or(0, |ends| ends.duration_since(now).as_secs().max(0));
                let (how, longest) =
                    if choice == 1 { (Departure::Finished, 5) } else { (Departure::Forced, grace_left + 10) };
                let takes = if self.has_slowest_kubelets { longest } else { self.random.i64(0..=longest) };
                *state = PodState::Gone(second + takes);
                departure = Some(how);
            }
        }
        let holder = holder.clone();
        self.tell(format!("{}: left {departure:?}, grace ends {:?}", holder.name, holder.grace_ends));
        self.broadcast(News::Pod(holder, departure));
    }

    pub fn change_pods(&mut self) {
        let live =
            Vec::from_iter((0..self.pods.len()).filter(|index| !matches!(self.pods[*index].state, PodState::Gone(_))));
        match self.random.choice(&live) {
            Some(index) if self.random.usize(..5) < live.len() + 1 => self.advance_pod(*index),
            _ => self.create_pod(),
        }
    }
}

/// refgate, which does here what `Holders` and `Ledger` do.
impl World {
    pub fn broadcast(&mut self, news: News) {
        for replica in self.replicas.iter_mut().flatten() {
            replica.send(news.clone(), self.second);
        }
    }

    fn run_replica(&mut self, index: usize) {
        let (second, pin) = (self.second, self.pin());
        let Some(replica) = &mut self.replicas[index] else { return };
        replica.deliver(second);
        replica.copies.expire(at(second));
        if replica.copies.needs_read(&secret("s")) && replica.objects.pending.is_empty() {
            replica.hear(News::Read(pin), second);
        }
        if !replica.copies.take_changed().is_empty() {
            self.save(index, false);
        }
    }

    fn save(&mut self, index: usize, leaving: bool) {
        let data = secret("s");
        let Some(replica) = self.replicas[index].as_ref().filter(|it| !it.copies.is_unsettled(&data)) else { return };
        let json = replica.copies.export(&data, leaving, at(self.second)).map(|it| serde_json::to_string(&it).unwrap());
        if std::mem::replace(&mut self.ledger, json.clone()) != json
            && let Some(json) = json
        {
            self.broadcast(News::Ledger(json));
        }
    }

    fn list(&mut self, index: usize, after_gap: bool) {
        let running = self.pods.iter().filter(|pod| pod.state == PodState::Running);
        let pods = running.map(|pod| pod.holder.clone()).collect();
        let version = self.writes.to_string().parse().unwrap();
        if let Some(replica) = &mut self.replicas[index] {
            replica.hear(News::Listed { pods, version, after_gap }, self.second);
        }
    }

    /// Stalls the second replica's watches, or has it list the Pods, as another check might.
    pub fn delay_or_list(&mut self) {
        let Some(replica) = &mut self.replicas[1] else { return };
        let mut stalled_until = Vec::new();
        for watch in [&mut replica.pods, &mut replica.objects, &mut replica.ledger] {
            if self.random.bool() {
                watch.stalled_until = self.second + self.random.i64(0..=20);
            }
            stalled_until.push(watch.stalled_until);
        }
        self.tell(format!("the Pods, objects and ledger of 1 stall until {stalled_until:?}"));
        if self.random.bool() {
            self.tell("1 lists".into());
            self.list(1, false);
        }
    }

    pub fn stop_refgate(&mut self) {
        for index in 0..2 {
            self.save(index, true);
            self.replicas[index] = None;
        }
        self.tell(format!("stop, with {:?}", self.ledger));
    }

    pub fn start_refgate(&mut self) {
        (0..2).for_each(|index| self.start_replica(index));
    }

    /// One that runs is told to stop first.
    pub fn start_replica(&mut self, index: usize) {
        self.save(index, true);
        self.tell(format!("start {index}, with {:?}", self.ledger));
        self.replicas[index] = Some(Replica { started: self.second, ..Replica::default() });
        self.list(index, true);
        let Some(replica) = &mut self.replicas[index] else { return };
        if self.is_ledger_full {
            replica.copies.distrust_ledger();
        } else if let Some(json) = self.ledger.clone() {
            replica.hear(News::Ledger(json), self.second);
        }
    }

    /// `None` where the replica would have a new Pod wait until it knows, or cannot know.
    fn ask(&mut self, index: usize) -> Option<Nodes> {
        let (data, now, pin) = (secret("s"), at(self.second), self.pin());
        let replica = self.replicas[index].as_ref()?;
        if !replica.objects.pending.is_empty() || replica.has_missed_a_pod() {
            return None;
        }
        if replica.copies.needs_list(&data, at(replica.listed), now) {
            self.list(index, false);
        }
        let replica = self.replicas[index].as_ref()?;
        match replica.copies.old_copies(&data, &pin, Some(at(replica.started)), now) {
            OldCopies::On(nodes) => Some(nodes.into_keys().collect()),
            OldCopies::WatchBehind | OldCopies::RecentGap(_) => None,
        }
    }

    /// Has `check` compare each replica's answer with what is so. Returns how many answered while a node was stale.
    pub fn compare(&mut self, check: fn(&Nodes, &Nodes) -> bool) -> usize {
        let real = self.really_stale();
        let mut answers = 0;
        for index in 0..2 {
            let Some(thought) = self.ask(index) else { continue };
            let (second, story) = (self.second, &self.story);
            assert!(
                check(&thought, &real),
                "at {second}, {index} marks {thought:?}, but {real:?} are stale, after\n{}",
                story.join("\n")
            );
            answers += usize::from(!real.is_empty());
        }
        answers
    }
}
