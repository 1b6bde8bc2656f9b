//! Decides what is done when. It is synchronous, and makes no request.

use super::{
    event_limits::{EventLimits, REPEAT_AFTER},
    fair::{FairQueue, Limits, Slot, Turns},
    index::{Entry, Index, Key, Refused, State},
    messages::{Done, Holding, Input, Occasion, Outcome, Plan, Task},
    peers::Peers,
    report,
};
use crate::{
    cluster::{
        client::{barrier::ReadBarrier, bounded_map::BoundedMap},
        scope::{WatchId, Watched},
        write::events::EventDraft,
    },
    model::{
        Version,
        check::decide::Wake,
        fingerprint,
        hold::{
            ending::Ending,
            workload::{HeldKind, HeldWorkload, Waiting},
        },
    },
};
use std::{
    collections::{BTreeSet, HashSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// Checks and releases in flight. With a dozen slow namespaces, two replicas take 48 of the 65 seats that the chart's
/// priority level has on a default API server.
const CHECKS: Limits = Limits { each: 16, quick: 64, slow: 12, total: 256 };
/// Conditions and Events in flight. They go only where no check is queued.
const WRITES: Limits = Limits { each: 4, quick: 8, slow: 2, total: 32 };
/// Two for each of 20,000 Pods released at once. Beyond this, Events are dropped.
const MOST_WRITES: usize = 40_000;
/// Between two retries of refused writes, however many there are: 5 a second.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Each retry that gets through lets this many more in its namespace go at once, since the refusals may be over.
const RETRIES_PER_SUCCESS: usize = 2;
/// So that the scheduler has heard of a release before the API server gets the writes that follow it.
const CLOSE_DELAY: Duration = Duration::from_millis(10);
/// Whoever made a release gets this long to close the condition, and can say more than this replica could.
const REPAIR_DELAY: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_secs(1);
/// Each resync takes the next 100 in turn, so idle traffic does not grow with what is held.
const RESYNC_SIZE: usize = 100;
/// A follower resyncs on one turn in this many.
const FOLLOWER_RESYNC: u32 = 4;
/// A busy cache advances all the time, and each advance wakes every Pod that waits for one.
const PROGRESS_PAUSE: Duration = Duration::from_millis(50);

const FINISHED_KEPT: usize = 1024;
/// An Event that cannot be written is tried again after 1, 2, 4 and so on up to 32 s.
const EVENT_ATTEMPTS: u32 = 7;

enum QueuedWrite {
    Report(Key),
    Close(Key),
    Event(EventDraft, u32),
}

/// Goes out with a task, and comes back with its result.
pub struct Ticket {
    slot: Slot,
    is_check: bool,
    key: Option<Key>,
    /// The version of the object that the task was given.
    version: Option<Version>,
}

pub struct Schedule {
    index: Index,
    peers: Peers,
    timers: BTreeSet<(Instant, Key)>,
    checks: FairQueue<Key>,
    writes: FairQueue<QueuedWrite>,
    retries: Turns<Key>,
    next_retry: Instant,
    /// Once in each tick a write goes ahead of the checks, so that a stream of checks cannot silence a namespace.
    may_jump_queue: bool,

    /// Those that wait for a cache, and when one last advanced.
    behind: HashSet<Key>,
    progressed: Instant,
    /// The watch may still deliver earlier versions of what this replica is done with.
    finished: BoundedMap<Key, Version>,
    event_limits: EventLimits,
    failed_events: Vec<(Instant, EventDraft, u32)>,
    /// The watches that have not finished their first list.
    unlisted: HashSet<WatchId>,
    next_tick: Instant,
    resync: Resync,
}

struct Resync {
    period: Duration,
    next: Instant,
    turns: u32,
    last: Key,
}

/// Taking inputs.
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
            finished: BoundedMap::new(FINISHED_KEPT),
            event_limits: EventLimits::default(),
            failed_events: Vec::new(),
            unlisted: lists.into_iter().collect(),
            next_tick: now,
            resync: Resync { period: resync, next: now + resync, turns: 0, last: Key::default() },
        }
    }

    pub fn has_listed(&self) -> bool {
        self.unlisted.is_empty()
    }

    pub fn workloads(&self) -> impl Iterator<Item = &HeldWorkload> {
        self.index.entries.values().map(|entry| &*entry.workload)
    }

    pub fn take(&mut self, input: Input, now: Instant) {
        let covers = |watch: &WatchId, entry: &Entry| {
            let is_its_kind = !matches!(watch.resource, Watched::Held(kind) if kind != entry.workload.id.kind);
            is_its_kind && watch.scope.contains(&entry.workload.id.namespace)
        };
        match input {
            Input::Seen(workload) => self.seen(*workload, now),
            Input::Settled(uid) => self.settled(&uid.into(), now),
            Input::Left(uid) => self.left(&uid.into(), now),
            Input::Listing(watch) => {
                let covered = self.index.entries.values_mut().filter(|entry| covers(&watch, entry));
                covered.for_each(|entry| entry.listed = false);
                // If etcd was restored from a backup, a Pod that was released can be held again, at a lower version.
                self.finished = BoundedMap::new(FINISHED_KEPT);
            }
            Input::Listed(watch) => {
                for key in self.index.keys_where(|entry| covers(&watch, entry) && !entry.listed) {
                    self.read_again(&key, now);
                }
                self.unlisted.remove(&watch);
            }
            Input::Happened { namespace, wake } => {
                self.index.happened(&namespace, &wake, now).iter().for_each(|key| self.wake(key, now))
            }
            Input::Gap(watch) => {
                self.index.keys_where(|entry| covers(&watch, entry)).iter().for_each(|key| self.wake(key, now))
            }
            Input::CacheAdvanced => {
                let due = now.max(self.progressed + PROGRESS_PAUSE);
                self.progressed = now;
                std::mem::take(&mut self.behind).iter().for_each(|key| self.act_at(key, due));
            }
            Input::Peers(ready) => {
                self.peers.set_ready(ready);
                self.timers.clone().iter().for_each(|(_, key)| self.rearm(key));
            }
            Input::Noticed(draft) if self.peers.goes_first(&draft.about.namespace) => {
                self.send(draft, Occasion::Change, now)
            }
            Input::Noticed(_) => {}
        }
    }

    fn seen(&mut self, workload: HeldWorkload, now: Instant) {
        let key = Key::from(workload.id.uid.as_str());
        if self.finished.get(&key).is_some_and(|finished| *finished >= workload.version) {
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
        let (report, had_marks) = (entry.stored_report, entry.workload.has_marks());
        let is_edited = (workload.needs_hash, workload.skipped) != (entry.workload.needs_hash, entry.workload.skipped);
        let matters = entry.update(workload);
        if (report, had_marks) != (entry.stored_report, entry.workload.has_marks())
            && !matches!(entry.state, State::Busy { .. })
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

    fn settled(&mut self, key: &Key, now: Instant) {
        let Some(entry) = self.index.entries.get(key) else { return };
        // A Pod that had no condition looks settled once it is released, but is still owed one that says how.
        if entry.ending.is_some() || matches!(entry.state, State::Busy { .. }) {
            return self.read_again(key, now);
        }
        self.peers.saw_activity(&entry.workload.id.namespace, now);
        self.forget(key);
    }

    fn left(&mut self, key: &Key, now: Instant) {
        match self.index.entries.get(key).map(|entry| &entry.workload) {
            // The watch would have shown it losing the gate before it could go to a node, so it was deleted.
            Some(workload) if workload.id.kind == HeldKind::Pod && workload.is_held() => self.forget(key),
            _ => self.read_again(key, now),
        }
    }

    fn read_again(&mut self, key: &Key, now: Instant) {
        if let Some(entry) = self.index.entries.get_mut(key).filter(|entry| entry.ending.is_none()) {
            entry.outdated = true;
            self.wake(key, now);
        }
    }

    fn forget(&mut self, key: &Key) {
        self.behind.remove(key);
        if let Some(State::Timed { timer, .. }) = self.index.remove(key).map(|entry| entry.state) {
            self.timers.remove(&(timer, key.clone()));
        }
    }

    /// Something that it depends on may have changed, so no earlier read will do.
    fn wake(&mut self, key: &Key, now: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        if !entry.workload.has_marks() {
            return self.act_at(key, now + REPAIR_DELAY);
        }
        (entry.barrier, entry.last_reported) = (ReadBarrier::now(), None);
        // A condition that cannot be written is no reason to keep a release waiting.
        entry.refused.take_if(|refused| *refused == Refused::Condition);
        self.act_at(key, now);
    }

    /// Has a task take it at `due`, unless it is due sooner already.
    fn act_at(&mut self, key: &Key, due: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        match &mut entry.state {
            State::Queued => {}
            State::Paced if entry.refused.is_some() => {}
            State::Busy { again } => *again = Some(again.map_or(due, |again| again.min(due))),
            State::Timed { due: earlier, .. } => {
                *earlier = due.min(*earlier);
                self.rearm(key);
            }
            State::Idle | State::Paced => {
                entry.state = State::Timed { due, timer: due };
                self.rearm(key);
            }
        }
    }

    fn rearm(&mut self, key: &Key) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        if let State::Timed { due, timer } = entry.state {
            self.timers.remove(&(timer, key.clone()));
            let timer = start_at(&self.peers, entry, due);
            entry.state = State::Timed { due, timer };
            self.timers.insert((timer, key.clone()));
        }
    }

    fn send(&mut self, draft: EventDraft, occasion: Occasion, now: Instant) {
        if self.writes.queued.len() + self.failed_events.len() >= MOST_WRITES {
            tracing::warn!("too many writes are queued; dropping an Event");
        } else if self.event_limits.allows(&draft, occasion, now) {
            self.writes.queued.push(&draft.about.namespace.clone(), QueuedWrite::Event(draft, 1));
        }
    }
}

/// Only the replica that made a release knows how it ended, so that one does not wait for its turn.
fn start_at(peers: &Peers, entry: &Entry, due: Instant) -> Instant {
    if entry.ending.is_some() { due } else { peers.start_at(&entry.workload.id.namespace, due) }
}

/// Handing out tasks.
impl Schedule {
    pub fn next_due(&self) -> Instant {
        let (timer, retry) =
            (self.timers.first().map(|(timer, _)| *timer), (self.retries.len() > 0).then_some(self.next_retry));
        timer.into_iter().chain(retry).fold(self.next_tick, Instant::min)
    }

    pub fn next_task(&mut self, now: Instant) -> Option<(Ticket, Task)> {
        if now >= self.next_tick {
            self.tick(now);
        }
        while self.timers.first().is_some_and(|(timer, _)| *timer <= now) {
            let (_, key) = self.timers.pop_first()?;
            let Some(entry) = self.index.entries.get_mut(&key) else { continue };
            match entry.state {
                State::Timed { due, .. } if start_at(&self.peers, entry, due) > now => self.rearm(&key),
                _ if entry.refused.is_some() => {
                    entry.state = State::Paced;
                    self.retries.push(&entry.workload.id.namespace, key);
                }
                _ => self.enqueue(key),
            }
        }
        if now >= self.next_retry && self.retries.len() > 0 {
            self.retry_one(None);
            self.next_retry = now + RETRY_PAUSE;
        }
        self.next_check(now).or_else(|| self.next_write(now))
    }

    /// Takes the next retry of `only` this namespace, or of any that has room. Where refusals are slow, retries would
    /// otherwise keep a check queued for ever, and the conditions that tell of the refusals would wait behind it.
    fn retry_one(&mut self, only: Option<&str>) {
        while let Some((_, key)) =
            self.retries.pop(|namespace| only.map_or(!self.checks.queued.has(namespace), |only| only == namespace))
        {
            if self.index.entries.get(&key).is_some_and(|entry| entry.state == State::Paced) {
                return self.enqueue(key);
            }
        }
    }

    fn enqueue(&mut self, key: Key) {
        let Some(entry) = self.index.entries.get_mut(&key) else { return };
        entry.state = State::Queued;
        match entry.workload.has_marks() {
            true => self.checks.queued.push(&entry.workload.id.namespace, key),
            false => self.writes.queued.push(&entry.workload.id.namespace, QueuedWrite::Close(key)),
        }
    }

    fn next_check(&mut self, now: Instant) -> Option<(Ticket, Task)> {
        loop {
            let (slot, key) = self.checks.pop(now, |_| true)?;
            let Some(entry) = self.index.entries.get_mut(&key).filter(|entry| entry.state == State::Queued) else {
                self.checks.done(slot, now);
                continue;
            };
            if !entry.workload.has_marks() {
                // Something else has released it while it was queued.
                entry.state = State::Idle;
                self.checks.done(slot, now);
                self.wake(&key, now);
                continue;
            }
            entry.state = State::Busy { again: None };
            let plan = Plan {
                barrier: entry.barrier,
                earlier: entry.earlier.clone(),
                refresh: std::mem::take(&mut entry.outdated) || entry.workload.is_trimmed,
                // Only once, so as not to fight whatever removes the label.
                relabel: !entry.relabelled,
                first_seen: entry.first_seen,
                waited_for: entry.reason,
            };
            let task = Task::Check { workload: entry.workload.clone(), plan };
            let version = Some(entry.workload.version.clone());
            return Some((Ticket { slot, is_check: true, key: Some(key), version }, task));
        }
    }

    fn next_write(&mut self, now: Instant) -> Option<(Ticket, Task)> {
        loop {
            let may_go = |namespace: &str| self.may_jump_queue || !self.checks.queued.has(namespace);
            let (slot, write) = self.writes.pop(now, may_go)?;
            self.may_jump_queue &= !self.checks.queued.has(&slot.namespace);
            let (key, task) = match write {
                QueuedWrite::Event(draft, attempt) => (None, Some(Task::Event { draft, attempt })),
                QueuedWrite::Report(key) => (Some(key.clone()), self.report_task(&key)),
                QueuedWrite::Close(key) => (Some(key.clone()), self.close_task(&key)),
            };
            let entry = key.as_ref().and_then(|key| self.index.entries.get(key));
            let version = entry.map(|entry| entry.workload.version.clone());
            match task {
                Some(task) => return Some((Ticket { slot, is_check: false, key, version }, task)),
                None => self.writes.done(slot, now),
            }
        }
    }

    fn report_task(&mut self, key: &Key) -> Option<Task> {
        let entry = self.index.entries.get_mut(key)?;
        let waiting = *entry.report.take()?;
        let again = match entry.state {
            State::Idle => None,
            State::Paced => Some(self.next_retry),
            State::Timed { due, timer } => {
                self.timers.remove(&(timer, key.clone()));
                Some(due)
            }
            // Its check will ask for a report again. Writing now would make its release conflict.
            State::Queued | State::Busy { .. } => return None,
        };
        entry.state = State::Busy { again };
        Some(Task::Report { workload: entry.workload.clone(), waiting })
    }

    fn close_task(&mut self, key: &Key) -> Option<Task> {
        let entry = self.index.entries.get_mut(key).filter(|entry| entry.state == State::Queued)?;
        entry.state = State::Busy { again: None };
        Some(Task::Close { workload: entry.workload.clone(), ending: entry.ending.as_deref().cloned() })
    }

    fn tick(&mut self, now: Instant) {
        (self.next_tick, self.may_jump_queue) = (now + TICK, true);
        for (_, draft, attempt) in Vec::from_iter(self.failed_events.extract_if(.., |(due, ..)| *due <= now)) {
            self.writes.queued.push(&draft.about.namespace.clone(), QueuedWrite::Event(draft, attempt + 1));
        }
        self.repeat_events(now);
        if !self.resync.period.is_zero() && now >= self.resync.next {
            self.resync(now);
        }
    }

    fn repeat_events(&mut self, now: Instant) {
        let mut events = Vec::new();
        for entry in self.index.entries.values_mut().filter(|entry| now >= entry.announced + REPEAT_AFTER) {
            entry.announced = now;
            let (workload, waiting) = (&entry.workload, entry.workload.waiting.as_ref());
            if workload.is_held() && self.peers.goes_first(&workload.id.namespace) {
                let lasting = waiting.filter(|waiting| waiting.is_warning());
                events.extend(lasting.into_iter().flat_map(|waiting| report::waiting_events(workload, waiting)));
            }
        }
        events.into_iter().for_each(|(draft, occasion)| self.send(draft, occasion, now));
    }

    /// The net under the watches.
    fn resync(&mut self, now: Instant) {
        (self.resync.next, self.resync.turns) = (now + self.resync.period, self.resync.turns.wrapping_add(1));
        let followers_too = self.resync.turns.is_multiple_of(FOLLOWER_RESYNC);
        let (entries, last) = (&self.index.entries, &*self.resync.last);
        let in_turn = entries
            .range::<str, _>((Bound::Excluded(last), Bound::Unbounded))
            .chain(entries.range::<str, _>((Bound::Unbounded, Bound::Included(last))));
        let ours = in_turn.filter(|(_, entry)| followers_too || self.peers.goes_first(&entry.workload.id.namespace));
        for key in Vec::from_iter(ours.take(RESYNC_SIZE).map(|(key, _)| key.clone())) {
            self.wake(&key, now);
            self.resync.last = key;
        }
    }
}

/// Taking their results.
impl Schedule {
    pub fn finish(
        &mut self,
        Ticket { slot, is_check, key, version: given }: Ticket,
        Done { outcome, current, events }: Done,
        now: Instant,
    ) {
        if is_check {
            self.checks.done(slot, now)
        } else {
            self.writes.done(slot, now)
        }
        events.into_iter().for_each(|(draft, occasion)| self.send(draft, occasion, now));
        if let Outcome::EventFailed { draft, attempt: attempt @ ..EVENT_ATTEMPTS } = outcome {
            return self.failed_events.push((now + TICK * (1 << (attempt - 1)), draft, attempt));
        }
        let Some(key) = key else { return };
        let Some(entry) = self.index.entries.get_mut(&key) else { return };
        let State::Busy { again } = entry.state else { return };
        entry.state = State::Idle;
        // A read gives something older than the task began with only if etcd was restored from a backup.
        let is_news = |version: &Version| *version > entry.workload.version || Some(version) < given.as_ref();
        let (was_read, newer) = (current.is_some(), current.filter(|current| is_news(&current.version)));
        let (has_moved, mut has_changed) = (newer.is_some(), false);
        if let Some(newer) = newer {
            has_changed = entry.update(*newer);
        }
        match outcome {
            Outcome::Held(holding) => self.held(&key, *holding, now),
            Outcome::Released { version, ending } => return self.released(&key, version, ending, now),
            Outcome::Closed(version) => return self.released(&key, version, None, now),
            Outcome::Gone => return self.forget(&key),
            Outcome::Reported(waiting, version) => {
                (entry.last_reported, entry.announced) = (Some(fingerprint(&waiting)), now);
                entry.refused.take_if(|refused| *refused == Refused::Condition);
                if version > entry.workload.version {
                    entry.update(HeldWorkload { waiting: Some(waiting), version, ..(*entry.workload).clone() });
                }
            }
            Outcome::Relabelled => {
                (entry.relabelled, entry.outdated) = (true, true);
                self.act_at(&key, now);
            }
            Outcome::Refused(refusal) => {
                let kind = if is_check { Refused::Release } else { entry.refused.unwrap_or(Refused::Condition) };
                let (delay, is_held) = (entry.next_delay(), entry.workload.is_held());
                (entry.refused, entry.barrier) = (Some(kind), ReadBarrier::now());
                if is_check && is_held {
                    self.report(&key, Waiting::for_refusal(&refusal));
                }
                self.act_at(&key, now + delay);
            }
            Outcome::Outdated => {
                let delay = entry.next_delay();
                (entry.outdated, entry.barrier) = (entry.outdated || !was_read, ReadBarrier::now());
                if entry.workload.has_marks() {
                    self.act_at(&key, if has_moved { now } else { now + delay });
                } else {
                    self.act_at(&key, now + if has_changed { REPAIR_DELAY } else { delay });
                }
            }
            Outcome::EventRecorded | Outcome::EventFailed { .. } => {}
        }
        if let Some(again) = again {
            self.act_at(&key, again);
        }
    }

    fn released(&mut self, key: &Key, version: Version, ending: Option<Ending>, now: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        if entry.refused.take().is_some() {
            let namespace = entry.workload.id.namespace.clone();
            (0..RETRIES_PER_SUCCESS).for_each(|_| self.retry_one(Some(&namespace)));
        }
        self.finished.insert(key.clone(), version.clone());
        let (Some(ending), Some(entry)) = (ending, self.index.entries.get_mut(key)) else { return self.forget(key) };
        let version = version.max(entry.workload.version.clone());
        Arc::make_mut(&mut entry.workload).note_released(version);
        (entry.ending, entry.report, entry.retry, entry.earlier) = (Some(Box::new(ending)), None, None, None);
        self.index.listen(key, &BTreeSet::new());
        self.act_at(key, now + CLOSE_DELAY);
    }

    fn held(&mut self, key: &Key, Holding { waiting, reason, wake, age, earlier }: Holding, now: Instant) {
        let was_overtaken = self.index.listen(key, &wake);
        self.report(key, waiting);
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        let cache_has_advanced = entry.barrier.precedes(self.progressed);
        (entry.reason, entry.earlier, entry.barrier) = (reason, earlier, ReadBarrier::now());
        // Its turn among the retries is used up by the condition, if that is what was refused.
        entry.refused.take_if(|refused| *refused == Refused::Release || entry.report.is_none());
        // A Job is watched by its label, so nothing would report a change to one that could not be given it.
        let is_unwatched = entry.workload.id.kind == HeldKind::Job && !entry.workload.is_labelled();
        entry.outdated |= is_unwatched;
        entry.relabelled &= entry.workload.id.kind == HeldKind::Pod;
        let mut due = Vec::from_iter(was_overtaken.then_some(now));
        if wake.contains(&Wake::Retry) || is_unwatched {
            due.push(now + entry.next_delay());
        } else if entry.report.is_none() {
            entry.retry = None;
        }
        for wake in wake {
            match wake {
                Wake::At(later) => due.extend(now.checked_add(later.saturating_sub(age))),
                Wake::Cache if cache_has_advanced => due.push(now + PROGRESS_PAUSE),
                Wake::Cache => drop(self.behind.insert(key.clone())),
                _ => {}
            }
        }
        due.into_iter().min().inspect(|due| self.act_at(key, *due));
    }

    /// Queues a write of the condition, unless it says this already.
    fn report(&mut self, key: &Key, waiting: Waiting) {
        let Some(entry) = self.index.entries.get_mut(key).filter(|entry| entry.workload.is_held()) else { return };
        let saying = Some(fingerprint(&waiting));
        if entry.stored_report.is_some() && (entry.stored_report == saying || entry.last_reported == saying) {
            (entry.report, entry.last_reported) = (None, saying);
        } else if entry.report.replace(Box::new(waiting)).is_none() {
            self.writes.queued.push(&entry.workload.id.namespace, QueuedWrite::Report(key.clone()));
        }
    }
}
