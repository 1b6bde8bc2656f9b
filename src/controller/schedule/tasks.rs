//! Hands out the tasks that are due.

use super::{QueuedWrite, Schedule, TICK, Ticket, start_at};
use crate::controller::{
    index::{EntryKey, Turn},
    messages::{Plan, Task},
};
use std::{ops::Bound, time::Duration};
use tokio::time::Instant;

/// Between two retries of refused writes, however many there are: 5 a second.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Each resync takes the next 100 in turn, so idle traffic does not grow with what is held.
const RESYNC_SIZE: usize = 100;
/// A follower resyncs on one turn in this many.
const FOLLOWER_RESYNC: u32 = 4;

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
                Turn::Timed { due, .. } if start_at(&self.peers, entry, due) > now => self.rearm(&key),
                _ if entry.refused.is_some() => {
                    entry.state = Turn::Paced;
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
    pub(super) fn retry_one(&mut self, only: Option<&str>) {
        while let Some((_, key)) =
            self.retries.pop(|namespace| only.map_or(!self.checks.queued.has(namespace), |only| only == namespace))
        {
            if self.index.entries.get(&key).is_some_and(|entry| entry.state == Turn::Paced) {
                return self.enqueue(key);
            }
        }
    }

    fn enqueue(&mut self, key: EntryKey) {
        let Some(entry) = self.index.entries.get_mut(&key) else { return };
        entry.state = Turn::Queued;
        if entry.workload.has_marks() {
            self.checks.queued.push(&entry.workload.id.namespace, key)
        } else {
            self.writes.queued.push(&entry.workload.id.namespace, QueuedWrite::Close(key))
        }
    }

    fn next_check(&mut self, now: Instant) -> Option<(Ticket, Task)> {
        loop {
            let (slot, key) = self.checks.pop(now, |_| true)?;
            let Some(entry) = self.index.entries.get_mut(&key).filter(|entry| entry.state == Turn::Queued) else {
                self.checks.done(slot, now);
                continue;
            };
            if !entry.workload.has_marks() {
                // Something else has released it while it was queued.
                entry.state = Turn::Idle;
                self.checks.done(slot, now);
                self.wake(&key, now);
                continue;
            }
            entry.state = Turn::Busy { again: None };
            let plan = Plan {
                barrier: entry.barrier,
                earlier: entry.earlier.clone(),
                refresh: std::mem::take(&mut entry.outdated) || entry.workload.is_trimmed,
                // Only once, so as not to fight whatever removes the label.
                relabel: !entry.relabelled,
                first_seen: entry.first_seen,
                waited_for: entry.why.as_ref().map(|why| why.reason),
            };
            let task = Task::Check { workload: entry.workload.clone(), plan };
            let version = Some(entry.workload.version.clone());
            return Some((Ticket { slot, is_check: true, key, version }, task));
        }
    }

    fn next_write(&mut self, now: Instant) -> Option<(Ticket, Task)> {
        loop {
            let may_go = |namespace: &str| self.may_jump_queue || !self.checks.queued.has(namespace);
            let (slot, write) = self.writes.pop(now, may_go)?;
            self.may_jump_queue &= !self.checks.queued.has(&slot.namespace);
            let (task, key) = match write {
                QueuedWrite::Report(key) => (self.report_task(&key), key),
                QueuedWrite::Close(key) => (self.close_task(&key), key),
            };
            let version = self.index.entries.get(&key).map(|entry| entry.workload.version.clone());
            match task {
                Some(task) => return Some((Ticket { slot, is_check: false, key, version }, task)),
                None => self.writes.done(slot, now),
            }
        }
    }

    fn report_task(&mut self, key: &EntryKey) -> Option<Task> {
        let entry = self.index.entries.get_mut(key)?;
        let waiting = *entry.report.take()?;
        let why = *entry.why.clone()?;
        let again = match entry.state {
            Turn::Idle => None,
            Turn::Paced => Some(self.next_retry),
            Turn::Timed { due, timer } => {
                self.timers.remove(&(timer, key.clone()));
                Some(due)
            }
            // Its check will ask for a report again. Writing now would make its release conflict.
            Turn::Queued | Turn::Busy { .. } => return None,
        };
        entry.state = Turn::Busy { again };
        Some(Task::Report { workload: entry.workload.clone(), waiting, why })
    }

    fn close_task(&mut self, key: &EntryKey) -> Option<Task> {
        let entry = self.index.entries.get_mut(key).filter(|entry| entry.state == Turn::Queued)?;
        entry.state = Turn::Busy { again: None };
        Some(Task::Close { workload: entry.workload.clone(), ending: entry.ending.as_deref().cloned() })
    }

    fn tick(&mut self, now: Instant) {
        self.next_tick = now + TICK;
        self.may_jump_queue = true;
        if !self.resync.period.is_zero() && now >= self.resync.next {
            self.resync(now);
        }
    }

    /// The net under the watches.
    fn resync(&mut self, now: Instant) {
        self.resync.next = now + self.resync.period;
        self.resync.turns = self.resync.turns.wrapping_add(1);
        let followers_too = self.resync.turns.is_multiple_of(FOLLOWER_RESYNC);
        let entries = &self.index.entries;
        let last = &*self.resync.last;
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
