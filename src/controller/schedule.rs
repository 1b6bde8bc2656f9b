//! Decides what is done when. It is synchronous, and is told the time.

use super::{
    fair::FairQueue,
    index::{Index, Key, State},
    peers::Peers,
    tasks::{Done, Outcome, Plan, Report, StatusWrite, Task},
    watches::Input,
};
use crate::{
    cluster::client::bounded_map::BoundedMap,
    confirm::Arrival,
    model::{
        DataRef, Finding, Policy, Reason, Version,
        check::finding::leading_reason,
        fingerprint,
        hold::workload::{HeldKind, HeldWorkload},
        needs::Need,
    },
};
use std::{
    collections::{BTreeSet, HashSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// Checks and releases in flight: in all, and in one namespace.
const CHECKS: (usize, usize) = (64, 16);
/// Conditions and Events in flight. They go only where no check is queued.
const WRITES: (usize, usize) = (8, 4);
/// Two for each of 20,000 Pods released at once. Beyond this, conditions and Events are dropped.
const MOST_WRITES: usize = 40_000;
/// So that the scheduler has heard of a release before the API server gets the writes that follow it.
const WRITE_DELAY: Duration = Duration::from_millis(10);
const TICK: Duration = Duration::from_secs(1);
/// The net under the watches: every 30 s, the next 100 in turn. So idle traffic does not grow with what is held.
const RESYNC: (u32, usize) = (30, 100);
/// A follower resyncs on one turn in this many.
const FOLLOWER_RESYNC: u32 = 4;
/// A busy cache advances all the time, and each advance wakes every Pod that waits for one.
const PROGRESS_PAUSE: Duration = Duration::from_millis(50);

enum QueuedWrite {
    Report(Key),
    /// With the time at which it was queued.
    StatusWrite(StatusWrite, Instant),
}

pub struct Schedule {
    index: Index,
    peers: Peers,
    defaults: Policy,
    timers: BTreeSet<(Instant, Key)>,
    checks: FairQueue<Key>,
    writes: FairQueue<QueuedWrite>,
    /// Those that wait for a cache, and when one last advanced.
    behind: HashSet<Key>,
    progressed: Instant,
    /// The watch may still deliver earlier versions of what this replica has released.
    released: BoundedMap<Key, Version>,
    noted: BoundedMap<u64, ()>,
    listed: HashSet<HeldKind>,
    next_tick: Instant,
    ticks: u32,
    resynced: Key,
}

impl Schedule {
    pub fn new(replica: String, defaults: Policy, now: Instant) -> Self {
        Self {
            index: Index::default(),
            peers: Peers::new(replica),
            defaults,
            timers: BTreeSet::new(),
            checks: FairQueue::new(CHECKS.0, CHECKS.1),
            writes: FairQueue::new(WRITES.0, WRITES.1),
            behind: HashSet::new(),
            progressed: now,
            released: BoundedMap::new(1024),
            noted: BoundedMap::new(1024),
            listed: HashSet::new(),
            next_tick: now,
            ticks: 0,
            resynced: Key::default(),
        }
    }

    pub fn has_listed(&self) -> bool {
        self.listed.len() == 2
    }

    pub fn next_due(&self) -> Instant {
        self.timers.first().map_or(self.next_tick, |(timer, _)| self.next_tick.min(*timer))
    }

    /// Returns an object that has arrived, where it is the last that something lacked and this replica goes first.
    pub fn take(&mut self, input: Input, now: Instant) -> Option<Arrival> {
        match input {
            Input::Seen(workload) => self.seen(*workload, now),
            Input::Gone { uid, released } => self.gone(&uid, released, now),
            Input::Listing(kind) => {
                self.index
                    .entries
                    .values_mut()
                    .filter(|entry| entry.workload.id.kind == kind)
                    .for_each(|entry| entry.listed = false);
            }
            Input::Listed(kind) => {
                let unlisted =
                    self.index.entries.iter().filter(|(_, entry)| entry.workload.id.kind == kind && !entry.listed);
                for key in unlisted.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
                    self.gone(&key, false, now);
                }
                self.listed.insert(kind);
            }
            Input::Changed { namespace, object, version } => {
                let waiters = self.index.waiting_for(&namespace, &object);
                waiters.iter().for_each(|key| self.wake(key, now));
                return self.arrival(&waiters, namespace, object, version?);
            }
            Input::Gap => Vec::from_iter(self.index.entries.keys().cloned()).iter().for_each(|key| self.wake(key, now)),
            Input::Progress => {
                let due = now.max(self.progressed + PROGRESS_PAUSE);
                self.progressed = now;
                std::mem::take(&mut self.behind).iter().for_each(|key| self.check_at(key, due));
            }
            Input::Peers(ready) => {
                self.peers.set_ready(ready);
                for (_, key) in self.timers.clone() {
                    self.rearm(&key);
                }
            }
            Input::Noticed(note) if self.peers.goes_first(&note.about.namespace) => {
                self.send(StatusWrite::Event(note), now)
            }
            Input::Noticed(_) => {}
        }
        None
    }

    fn arrival(&self, waiters: &[Key], namespace: String, object: DataRef, version: Version) -> Option<Arrival> {
        let this = Some(fingerprint(&object));
        let entries = waiters.iter().filter_map(|key| self.index.entries.get(key));
        let mut completed = entries.filter(|entry| entry.lacks_only == this).map(|entry| &entry.workload).peekable();
        completed.peek().filter(|_| self.peers.goes_first(&namespace))?;
        let is_cached = |need: &Need| need.object == object && need.is_cached_by_kubelet();
        let for_a_kubelet =
            completed.any(|workload| workload.placement().is_some() && workload.needs.objects.iter().any(is_cached));
        Some(Arrival { namespace, object, version, for_a_kubelet })
    }

    fn seen(&mut self, workload: HeldWorkload, now: Instant) {
        if self.released.get(workload.id.uid.as_str()).is_some_and(|released| *released >= workload.version) {
            return;
        }
        let key = Key::from(workload.id.uid.as_str());
        let Some(entry) = self.index.entries.get_mut(&key) else {
            let key = self.index.insert(workload, now);
            return self.check_at(&key, now);
        };
        entry.listed = true;
        let old = &entry.workload;
        if workload.version <= old.version {
            return;
        }
        if workload.waiting != old.waiting && !matches!(entry.state, State::Busy { .. }) {
            self.peers.saw_activity(&workload.id.namespace, now);
        }
        entry.report.take_if(|report| workload.waiting.as_ref() == Some(&report.waiting));
        let inputs = |workload: &HeldWorkload| (workload.skipped, workload.is_held(), workload.is_labelled());
        let changed = workload.needs != old.needs || inputs(&workload) != inputs(old);
        self.index.replace(&key, workload);
        if changed {
            self.wake(&key, now);
        }
    }

    fn gone(&mut self, uid: &str, released: bool, now: Instant) {
        let Some(entry) = self.index.entries.get_mut(uid) else { return };
        if entry.workload.id.kind == HeldKind::Job && !released {
            // Jobs are watched by label, so this one may only have lost that.
            entry.outdated = true;
            return self.wake(&uid.into(), now);
        }
        if released && !matches!(entry.state, State::Busy { .. }) {
            self.peers.saw_activity(&entry.workload.id.namespace, now);
        }
        self.forget(uid);
    }

    fn forget(&mut self, uid: &str) {
        let Some((key, entry)) = self.index.remove(uid) else { return };
        self.behind.remove(&key);
        if let State::Timed { timer, .. } = entry.state {
            self.timers.remove(&(timer, key));
        }
    }

    /// Something that it depends on may have changed, so no earlier read will do.
    fn wake(&mut self, key: &Key, now: Instant) {
        if let Some(entry) = self.index.entries.get_mut(key) {
            (entry.fresh, entry.last_reported) = (now, None);
            self.check_at(key, now);
        }
    }

    /// Has it checked at `due`, unless it is due sooner already.
    fn check_at(&mut self, key: &Key, due: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        match &mut entry.state {
            State::Queued => {}
            State::Busy { again } => *again = Some(again.map_or(due, |again| again.min(due))),
            State::Timed { due: earlier, .. } => {
                *earlier = due.min(*earlier);
                self.rearm(key);
            }
            State::Idle => {
                entry.state = State::Timed { due, timer: due };
                self.rearm(key);
            }
        }
    }

    fn rearm(&mut self, key: &Key) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        if let State::Timed { due, timer } = &mut entry.state {
            self.timers.remove(&(*timer, key.clone()));
            *timer = self.peers.start_at(&entry.workload.id.namespace, *due);
            self.timers.insert((*timer, key.clone()));
        }
    }

    fn send(&mut self, write: StatusWrite, now: Instant) {
        let is_repeat =
            matches!(&write, StatusWrite::Event(note) if self.noted.insert(note.fingerprint(), ()).is_some());
        if self.writes.queued() >= MOST_WRITES {
            tracing::warn!("too many writes are queued; dropping a condition or an Event");
        } else if !is_repeat {
            let namespace = write.namespace().to_owned();
            self.writes.push(&namespace, QueuedWrite::StatusWrite(write, now));
        }
    }

    pub fn next_task(&mut self, now: Instant) -> Option<Task> {
        if now >= self.next_tick {
            self.tick(now);
        }
        while self.timers.first().is_some_and(|(timer, _)| *timer <= now) {
            let (_, key) = self.timers.pop_first()?;
            let Some(entry) = self.index.entries.get_mut(&key) else { continue };
            match entry.state {
                State::Timed { due, .. } if self.peers.start_at(&entry.workload.id.namespace, due) > now => {
                    self.rearm(&key)
                }
                _ => {
                    entry.state = State::Queued;
                    self.checks.push(&entry.workload.id.namespace, key);
                }
            }
        }
        self.next_check().or_else(|| self.next_write())
    }

    fn next_check(&mut self) -> Option<Task> {
        loop {
            let (namespace, key) = self.checks.pop(|_| true)?;
            let Some(entry) = self.index.entries.get_mut(&key).filter(|entry| entry.state == State::Queued) else {
                self.checks.done(&namespace);
                continue;
            };
            entry.state = State::Busy { again: None };
            let plan = Plan {
                fresh: entry.fresh,
                pins: entry.pins.clone(),
                refresh: std::mem::take(&mut entry.outdated),
                // Once only for a Pod, so as not to fight whatever removes it. A Job cannot be followed without it.
                relabel: !entry.relabelled || entry.workload.id.kind == HeldKind::Job,
                first_seen: entry.first_seen,
                waited_for: entry.reason,
            };
            return Some(Task::Check { key, workload: entry.workload.clone(), plan });
        }
    }

    fn next_write(&mut self) -> Option<Task> {
        loop {
            let (namespace, queued_write) = self.writes.pop(|namespace| !self.checks.has_queued(namespace))?;
            let key = match queued_write {
                QueuedWrite::StatusWrite(write, queued) => return Some(Task::StatusWrite(write, queued + WRITE_DELAY)),
                QueuedWrite::Report(key) => key,
            };
            // One that is being checked will ask again. Writing now would make its release conflict.
            if let Some(entry) = self.index.entries.get_mut(&key)
                && let Some(report) = entry.report.take()
                && let State::Idle | State::Timed { .. } = entry.state
            {
                let mut again = None;
                if let State::Timed { due, timer } = entry.state {
                    self.timers.remove(&(timer, key.clone()));
                    again = Some(due);
                }
                entry.state = State::Busy { again };
                return Some(Task::Report { key, workload: entry.workload.clone(), report });
            }
            self.writes.done(&namespace);
        }
    }

    pub fn finish(&mut self, done: Done, now: Instant) {
        if done.was_check {
            self.checks.done(&done.namespace)
        } else {
            self.writes.done(&done.namespace)
        }
        done.writes.into_iter().for_each(|write| self.send(write, now));
        let Some((key, outcome)) = done.outcome else { return };
        let Some(entry) = self.index.entries.get_mut(&key) else { return };
        let State::Busy { again } = entry.state else { return };
        entry.state = State::Idle;
        entry.fresh = now;
        match outcome {
            Outcome::Released(version) => {
                self.released.insert(key.clone(), version);
                return self.forget(&key);
            }
            Outcome::Gone => return self.forget(&key),
            Outcome::Held { findings, pins, began } => {
                // The needs may have been edited while the check ran, and the pins are for the old ones.
                entry.pins = pins.filter(|(checked, _)| checked.needs == entry.workload.needs).map(|(_, pins)| pins);
                self.held(&key, &findings, began, now);
            }
            Outcome::Reported(waiting, version) => {
                entry.last_reported = Some(fingerprint(&waiting));
                if version > entry.workload.version {
                    let workload = Arc::make_mut(&mut entry.workload);
                    (workload.waiting, workload.version) = (Some(waiting), version);
                }
            }
            Outcome::Refreshed { workload, relabelled } => {
                entry.relabelled |= relabelled;
                let delay = entry.retry.get_or_insert_default().next_delay();
                let moved = workload.version > entry.workload.version;
                self.seen(*workload, now);
                self.check_at(&key, if moved { now } else { now + delay });
            }
            Outcome::Failed => {
                entry.outdated = true;
                let delay = entry.retry.get_or_insert_default().next_delay();
                self.check_at(&key, now + delay);
            }
        }
        if let Some(again) = again {
            self.check_at(&key, again);
        }
    }

    /// `began` is when the check began, and how old the workload was then.
    fn held(&mut self, key: &Key, findings: &[Finding], (began, age): (Instant, Duration), now: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        let policy = entry.workload.needs.directives.policy(self.defaults);
        entry.reason = leading_reason(findings);
        entry.lacks_only = match findings {
            [Finding { reason: Reason::ObjectMissing, object: Some(object), .. }] => Some(fingerprint(object)),
            _ => None,
        };
        let report = Report::new(findings, &policy, age);
        let saying = Some(fingerprint(&report.waiting));
        if entry
            .workload
            .waiting
            .as_ref()
            .is_some_and(|stored| *stored == report.waiting || entry.last_reported == saying)
        {
            (entry.report, entry.last_reported) = (None, saying);
        } else if entry.report.replace(Box::new(report)).is_none() {
            self.writes.push(&entry.workload.id.namespace, QueuedWrite::Report(key.clone()));
        }
        let mut due = vec![
            policy
                .next_change(findings.iter().map(|finding| finding.hold), age)
                .and_then(|wait| began.checked_add(wait)),
        ];
        if findings.iter().any(|finding| finding.reason.needs_polling()) {
            due.push(Some(now + entry.retry.get_or_insert_default().next_delay()));
        } else if entry.report.is_none() {
            entry.retry = None;
        }
        if findings.iter().any(|finding| finding.reason == Reason::CacheBehind) {
            self.behind.insert(key.clone());
            due.push((self.progressed >= began).then_some(now + PROGRESS_PAUSE));
        }
        if let Some(due) = due.into_iter().flatten().min() {
            self.check_at(key, due);
        }
    }

    fn tick(&mut self, now: Instant) {
        self.next_tick = now + TICK;
        self.ticks = self.ticks.wrapping_add(1);
        self.index.publish();
        if !self.ticks.is_multiple_of(RESYNC.0) {
            return;
        }
        let followers_too = self.ticks.is_multiple_of(RESYNC.0 * FOLLOWER_RESYNC);
        let (entries, last) = (&self.index.entries, &*self.resynced);
        let in_turn = entries
            .range::<str, _>((Bound::Excluded(last), Bound::Unbounded))
            .chain(entries.range::<str, _>((Bound::Unbounded, Bound::Included(last))));
        let ours = in_turn.filter(|(_, entry)| followers_too || self.peers.goes_first(&entry.workload.id.namespace));
        for key in ours.take(RESYNC.1).map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.wake(&key, now);
            self.resynced = key;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Kind,
        check::data::judge,
        names,
        testing::{from, stored},
    };
    use serde_json::json;

    #[test]
    fn only_the_last_object_to_arrive_is_worth_anticipating() {
        let (now, secret) = (Instant::now(), |name| DataRef::new(Kind::Secret, name));
        let workload = HeldWorkload::from_pod(&from(json!({
            "metadata": {
                "namespace": "n", "name": "p", "uid": "u", "resourceVersion": "1",
                "creationTimestamp": "2026-01-01T00:00:00Z", "annotations": {names::WAIT_FOR: "secret/awaited"},
            },
            "spec": {"schedulingGates": [{"name": names::GATE}], "containers": [{"envFrom": [{"secretRef": {"name": "used"}}]}]},
        })))
        .unwrap();
        for (absent, changed, version, first, for_a_kubelet) in [
            ("used", "used", Some("9"), "me", Some(true)),
            ("awaited", "awaited", Some("9"), "me", Some(false)),
            ("used", "used", None, "me", None),
            ("used", "used", Some("9"), "other", None),
            ("used", "awaited", Some("9"), "me", None),
            ("used awaited", "used", Some("9"), "me", None),
        ] {
            let mut schedule = Schedule::new("me".into(), Policy::default(), now);
            schedule.take(Input::Peers(vec![first.into()]), now);
            schedule.take(Input::Seen(Box::new(workload.clone())), now);
            let observed = ["used", "awaited"]
                .map(|name| (secret(name), (!absent.contains(name)).then(|| stored(json!({}), &[]))));
            schedule.held(&"u".into(), &judge(&workload.needs, &observed.into()), (now, Duration::ZERO), now);
            let version = version.map(|version| version.parse().unwrap());
            let arrival =
                schedule.take(Input::Changed { namespace: "n".into(), object: secret(changed), version }, now);
            assert_eq!(arrival.map(|arrival| arrival.for_a_kubelet), for_a_kubelet, "{absent}; {changed}; {first}");
        }
    }
}
