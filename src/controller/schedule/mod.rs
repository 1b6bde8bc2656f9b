//! Decides what is done when. It is synchronous, and makes no request.
//!
//! This file takes the inputs. [`tasks`] hands out the work, and [`results`] takes what came of it.

mod results;
mod tasks;

use super::{
    fair::{FairQueue, Limits, Slot, Turns},
    index::{Entry, EntryKey, Index, Refused, Turn},
    messages::Input,
    peers::Peers,
};
use crate::{
    cluster::{
        client::{barrier::ReadBarrier, latest},
        scope::{Notice, WatchId},
    },
    model::{
        Version,
        hold::workload::{HeldKind, HeldWorkload, Why},
    },
};
use lru::LruCache;
use std::{
    collections::{BTreeSet, HashSet},
    time::Duration,
};
use tokio::time::Instant;

/// Checks and releases in flight. With a dozen slow namespaces, two replicas take 48 of the 65 seats that the chart's
/// priority level has on a default API server.
const CHECKS: Limits = Limits { each: 16, quick: 64, slow: 12, total: 256 };
/// Conditions in flight. They go only where no check is queued.
const WRITES: Limits = Limits { each: 4, quick: 4, slow: 1, total: 16 };
/// Whoever made a release gets this long to close the condition, and can say more than this replica could.
const REPAIR_DELAY: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_secs(1);
/// A busy cache advances all the time, and each advance wakes every Pod that waits for one.
const PROGRESS_PAUSE: Duration = Duration::from_millis(50);

const FINISHED_KEPT: usize = 1024;

enum QueuedWrite {
    Report(EntryKey),
    Close(EntryKey),
}

/// Goes out with a task, and comes back with its result.
pub struct Ticket {
    slot: Slot,
    is_check: bool,
    key: EntryKey,
    /// The version of the object that the task was given.
    version: Option<Version>,
}

impl Ticket {
    pub fn namespace(&self) -> &str {
        &self.slot.namespace
    }
}

pub struct Schedule {
    index: Index,
    peers: Peers,
    timers: BTreeSet<(Instant, EntryKey)>,
    checks: FairQueue<EntryKey>,
    writes: FairQueue<QueuedWrite>,
    retries: Turns<EntryKey>,
    next_retry: Instant,
    /// Once in each tick a write goes ahead of the checks, so that a stream of checks cannot silence a namespace.
    may_jump_queue: bool,

    /// Those that wait for a cache, and when one last advanced.
    behind: HashSet<EntryKey>,
    progressed: Instant,
    /// The watch may still deliver earlier versions of what this replica is done with.
    finished: LruCache<EntryKey, Version>,
    /// The watches that have not finished their first list.
    unlisted: HashSet<WatchId>,
    next_tick: Instant,
    resync: Resync,
}

struct Resync {
    period: Duration,
    next: Instant,
    turns: u32,
    last: EntryKey,
}

impl Schedule {
    pub fn new(replica: String, lists: impl IntoIterator<Item = WatchId>, resync: Duration, now: Instant) -> Self {
        Self {
            index: Index::default(),
            peers: Peers::new(replica),
            timers: BTreeSet::new(),
            checks: FairQueue::new(CHECKS),
            writes: FairQueue::new(WRITES),
            retries: Turns::default(),
            next_retry: now,
            may_jump_queue: false,

            behind: HashSet::new(),
            progressed: now,
            finished: latest(FINISHED_KEPT),
            unlisted: lists.into_iter().collect(),
            next_tick: now,
            resync: Resync { period: resync, next: now + resync, turns: 0, last: EntryKey::default() },
        }
    }

    pub fn has_listed(&self) -> bool {
        self.unlisted.is_empty()
    }

    pub fn goes_first(&self, namespace: &str) -> bool {
        self.peers.goes_first(namespace)
    }

    pub fn has_checks_queued(&self, namespace: &str) -> bool {
        self.checks.queued.has(namespace)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &HeldWorkload> {
        self.index.entries.values().map(|entry| &*entry.workload)
    }

    /// Those that a check of this replica has found a reason to hold.
    pub fn explained(&self) -> impl Iterator<Item = (&HeldWorkload, &Why)> {
        let held = self.index.entries.values().filter(|entry| entry.workload.is_held());
        held.filter_map(|entry| Some((&*entry.workload, entry.why.as_deref()?)))
    }

    pub fn take(&mut self, input: Input, now: Instant) {
        match input {
            Input::Seen(workload) => self.seen(*workload, now),
            Input::Settled(uid) => self.settled(&uid.into(), now),
            Input::Left(uid) => self.left(&uid.into(), now),
            Input::Listing(watch) => {
                for entry in self.index.entries.values_mut().filter(|entry| covers(&watch, entry)) {
                    entry.listed = false;
                }
                // If etcd was restored from a backup, a Pod that was released can be held again, at a lower version.
                self.finished = latest(FINISHED_KEPT);
            }
            Input::Listed(watch) => {
                for key in self.index.keys_where(|entry| covers(&watch, entry) && !entry.listed) {
                    self.read_again(&key, now);
                }
                self.unlisted.remove(&watch);
            }
            Input::Heard(Notice::Changed { namespace, wake }) => {
                for key in self.index.happened(&namespace, &wake, now) {
                    self.wake(&key, now);
                }
            }
            Input::Heard(Notice::Gap(scope)) => self
                .index
                .keys_where(|entry| scope.contains(&entry.workload.id.namespace))
                .iter()
                .for_each(|key| self.wake(key, now)),
            Input::Heard(Notice::CacheAdvanced) => {
                let due = now.max(self.progressed + PROGRESS_PAUSE);
                self.progressed = now;
                for key in std::mem::take(&mut self.behind) {
                    self.act_at(&key, due);
                }
            }
            Input::Peers(ready) => {
                self.peers.set_ready(ready);
                for (_, key) in self.timers.clone() {
                    self.rearm(&key);
                }
            }
        }
    }

    fn seen(&mut self, workload: HeldWorkload, now: Instant) {
        let key = EntryKey::from(workload.id.uid.as_str());
        if self.finished.peek(&key).is_some_and(|finished| *finished >= workload.version) {
            return;
        }
        let Some(entry) = self.index.entries.get_mut(&key) else {
            self.index.entries.insert(key.clone(), Box::new(Entry::new(workload, now)));
            return self.wake(&key, now);
        };
        entry.listed = true;
        if workload.version <= entry.workload.version {
            return;
        }
        let report = entry.stored_report;
        let had_marks = entry.workload.has_marks();
        let is_edited = (workload.needs_hash, workload.skipped) != (entry.workload.needs_hash, entry.workload.skipped);
        let matters = entry.update(workload);
        if (report, had_marks) != (entry.stored_report, entry.workload.has_marks())
            && !matches!(entry.state, Turn::Busy { .. })
        {
            self.peers.saw_activity(&entry.workload.id.namespace, now);
        }
        // Someone who acts on a Pod that is stuck should not wait behind the retries of all the others.
        if is_edited || (matters && !entry.workload.is_held()) {
            entry.refused = None;
        }
        if matters {
            self.wake(&key, now);
        }
    }

    fn settled(&mut self, key: &EntryKey, now: Instant) {
        let Some(entry) = self.index.entries.get(key) else { return };
        // A Pod that had no condition looks settled once it is released, but is still owed one that says how.
        if entry.ending.is_some() || matches!(entry.state, Turn::Busy { .. }) {
            return self.read_again(key, now);
        }
        self.peers.saw_activity(&entry.workload.id.namespace, now);
        self.forget(key);
    }

    fn left(&mut self, key: &EntryKey, now: Instant) {
        match self.index.entries.get(key).map(|entry| &entry.workload) {
            // The watch would have shown it losing the gate before it could go to a node, so it was deleted.
            Some(workload) if workload.id.kind == HeldKind::Pod && workload.is_held() => self.forget(key),
            _ => self.read_again(key, now),
        }
    }

    fn read_again(&mut self, key: &EntryKey, now: Instant) {
        if let Some(entry) = self.index.entries.get_mut(key).filter(|entry| entry.ending.is_none()) {
            entry.outdated = true;
            self.wake(key, now);
        }
    }

    fn forget(&mut self, key: &EntryKey) {
        self.behind.remove(key);
        if let Some(Turn::Timed { timer, .. }) = self.index.remove(key).map(|entry| entry.state) {
            self.timers.remove(&(timer, key.clone()));
        }
    }

    /// Something that it depends on may have changed, so no earlier read will do.
    fn wake(&mut self, key: &EntryKey, now: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        if !entry.workload.has_marks() {
            return self.act_at(key, now + REPAIR_DELAY);
        }
        entry.barrier = ReadBarrier::now();
        entry.last_reported = None;
        // A condition that cannot be written is no reason to keep a release waiting.
        entry.refused.take_if(|refused| *refused == Refused::Condition);
        self.act_at(key, now);
    }

    /// Has a task take it at `due`, unless it is due sooner already.
    fn act_at(&mut self, key: &EntryKey, due: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        match &mut entry.state {
            Turn::Queued => {}
            Turn::Paced if entry.refused.is_some() => {}
            Turn::Busy { again } => *again = Some(again.map_or(due, |again| again.min(due))),
            Turn::Timed { due: earlier, .. } => {
                *earlier = due.min(*earlier);
                self.rearm(key);
            }
            Turn::Idle | Turn::Paced => {
                entry.state = Turn::Timed { due, timer: due };
                self.rearm(key);
            }
        }
    }

    fn rearm(&mut self, key: &EntryKey) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        if let Turn::Timed { due, timer } = entry.state {
            self.timers.remove(&(timer, key.clone()));
            let timer = start_at(&self.peers, entry, due);
            entry.state = Turn::Timed { due, timer };
            self.timers.insert((timer, key.clone()));
        }
    }
}

fn covers(watch: &WatchId, entry: &Entry) -> bool {
    watch.kind == entry.workload.id.kind && watch.scope.contains(&entry.workload.id.namespace)
}

/// Only the replica that made a release knows how it ended, so that one does not wait for its turn.
fn start_at(peers: &Peers, entry: &Entry, due: Instant) -> Instant {
    if entry.ending.is_some() { due } else { peers.start_at(&entry.workload.id.namespace, due) }
}
