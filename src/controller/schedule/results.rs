//! Takes what came of a task, and decides when the next one is due.

use super::{PROGRESS_PAUSE, QueuedWrite, REPAIR_DELAY, Schedule, Ticket};
use crate::{
    cluster::client::barrier::ReadBarrier,
    model::{
        Version, fingerprint,
        hold::{
            ending::Ending,
            workload::{HeldKind, HeldWorkload, Waiting},
        },
        verdict::decide::Wake,
    },
};
use crate::{
    controller::{
        index::{EntryKey, Refused, Turn},
        messages::{Done, Holding, Outcome},
    },
    model::hold::workload::Why,
    telemetry::METRICS,
};
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use tokio::time::Instant;

/// Each retry that gets through lets this many more in its namespace go at once, since the refusals may be over.
const RETRIES_PER_SUCCESS: usize = 2;
/// So that the scheduler has heard of a release before the API server gets the writes that follow it.
const CLOSE_DELAY: Duration = Duration::from_millis(10);

impl Schedule {
    pub fn finish(
        &mut self,
        Ticket { slot, is_check, key, version: given }: Ticket,
        Done { outcome, current, .. }: Done,
        now: Instant,
    ) {
        if is_check {
            self.checks.done(slot, now)
        } else {
            self.writes.done(slot, now)
        }
        let Some(entry) = self.index.entries.get_mut(&key) else { return };
        let Turn::Busy { again } = entry.state else { return };
        entry.state = Turn::Idle;
        // A read gives something older than the task began with only if etcd was restored from a backup.
        let is_news = |version: &Version| *version > entry.workload.version || Some(version) < given.as_ref();
        let was_read = current.is_some();
        let newer = current.filter(|current| is_news(&current.version));
        let has_moved = newer.is_some();
        let mut has_changed = false;
        if let Some(newer) = newer {
            has_changed = entry.update(*newer);
        }
        match outcome {
            Outcome::Held(holding) => self.held(&key, *holding, now),
            Outcome::Released { version, ending } => return self.released(&key, version, ending, now),
            Outcome::Closed(version) => return self.released(&key, version, None, now),
            Outcome::Gone => return self.forget(&key),
            Outcome::Reported(waiting, version) => {
                entry.last_reported = Some(fingerprint(&waiting));
                entry.refused.take_if(|refused| *refused == Refused::Condition);
                if version > entry.workload.version {
                    entry.update(HeldWorkload { waiting: Some(waiting), version, ..(*entry.workload).clone() });
                }
            }
            Outcome::Relabelled => {
                entry.relabelled = true;
                entry.outdated = true;
                self.act_at(&key, now);
            }
            Outcome::Refused(refusal) => {
                let kind = if is_check { Refused::Release } else { entry.refused.unwrap_or(Refused::Condition) };
                let delay = entry.next_delay();
                let is_held = entry.workload.is_held();
                entry.refused = Some(kind);
                entry.barrier = ReadBarrier::now();
                if is_check && is_held {
                    entry.why = Some(Box::new(Why::of_refusal(&refusal)));
                    self.report(&key, Waiting::for_refusal(&refusal));
                }
                self.act_at(&key, now + delay);
            }
            Outcome::Outdated => {
                let delay = entry.next_delay();
                entry.outdated = entry.outdated || !was_read;
                entry.barrier = ReadBarrier::now();
                if entry.workload.has_marks() {
                    self.act_at(&key, if has_moved { now } else { now + delay });
                } else {
                    self.act_at(&key, now + if has_changed { REPAIR_DELAY } else { delay });
                }
            }
        }
        if let Some(again) = again {
            self.act_at(&key, again);
        }
    }

    fn released(&mut self, key: &EntryKey, version: Version, ending: Option<Ending>, now: Instant) {
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        if entry.refused.take().is_some() {
            let namespace = entry.workload.id.namespace.clone();
            for _ in 0..RETRIES_PER_SUCCESS {
                self.retry_one(Some(&namespace));
            }
        }
        self.finished.put(key.clone(), version.clone());
        let (Some(ending), Some(entry)) = (ending, self.index.entries.get_mut(key)) else { return self.forget(key) };
        let version = version.max(entry.workload.version.clone());
        Arc::make_mut(&mut entry.workload).note_released(version);
        entry.ending = Some(Box::new(ending));
        entry.report = None;
        entry.retry = None;
        entry.earlier = None;
        self.index.listen(key, &BTreeSet::new());
        self.act_at(key, now + CLOSE_DELAY);
    }

    fn held(&mut self, key: &EntryKey, Holding { waiting, why, wake, age, earlier }: Holding, now: Instant) {
        let was_overtaken = self.index.listen(key, &wake);
        self.report(key, waiting);
        let Some(entry) = self.index.entries.get_mut(key) else { return };
        let cache_has_advanced = entry.barrier.precedes(self.progressed);
        // A condition from before this replica's first check may have been written after the timeout.
        let was_overdue = entry.why.as_ref().map_or(entry.workload.waiting.is_some(), |before| before.is_overdue);
        if why.is_overdue && !was_overdue && self.peers.goes_first(&entry.workload.id.namespace) {
            METRICS.timeouts.get_or_create(&[("action", "held")]).inc();
        }
        entry.why = Some(Box::new(why));
        entry.earlier = earlier;
        entry.barrier = ReadBarrier::now();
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
        if let Some(due) = due.into_iter().min() {
            self.act_at(key, due);
        }
    }

    /// Queues a write of the condition, unless it says this already.
    fn report(&mut self, key: &EntryKey, waiting: Waiting) {
        let Some(entry) = self.index.entries.get_mut(key).filter(|entry| entry.workload.is_held()) else { return };
        let saying = Some(fingerprint(&waiting));
        if entry.stored_report.is_some() && (entry.stored_report == saying || entry.last_reported == saying) {
            entry.report = None;
            entry.last_reported = saying;
        } else if entry.report.replace(Box::new(waiting)).is_none() {
            self.writes.queued.push(&entry.workload.id.namespace, QueuedWrite::Report(key.clone()));
        }
    }
}
