//! Queues Events, and says which to write next. They give way to their namespace's checks.

use super::{
    event_limits::EventLimits,
    fair::{FairQueue, Limits, Slot},
    messages::Occasion,
};
use crate::cluster::{Api, write::events::EventDraft};
use http::StatusCode;
use std::time::Duration;
use tokio::time::Instant;
use tracing::warn;

/// They take seats at the same priority level as the checks.
const IN_FLIGHT: Limits = Limits { each: 2, quick: 4, slow: 1, total: 16 };
/// Two for each of 20,000 Pods released at once. Beyond this, Events are dropped.
const MOST_QUEUED: usize = 40_000;
/// An Event that cannot be written is tried again after 1, 2, 4 and so on up to 32 s.
const RETRIES: u32 = 6;

pub struct Events {
    limits: EventLimits,
    queue: FairQueue<Attempt>,
    failed: Vec<(Instant, Attempt)>,
    /// Once in each tick an Event goes ahead of the checks, so that a stream of them cannot silence a namespace.
    may_jump_queue: bool,
}

pub struct Attempt {
    draft: EventDraft,
    failures: u32,
}

impl Events {
    pub fn new() -> Self {
        Self {
            limits: EventLimits::default(),
            queue: FairQueue::new(IN_FLIGHT),
            failed: Vec::new(),
            may_jump_queue: false,
        }
    }

    pub fn send(&mut self, draft: EventDraft, occasion: Occasion, now: Instant) {
        if self.queue.queued.len() + self.failed.len() >= MOST_QUEUED {
            warn!("too many Events are queued; dropping one");
        } else if self.limits.allows(&draft, occasion, now) {
            self.queue.queued.push(&draft.about.namespace.clone(), Attempt { draft, failures: 0 });
        }
    }

    pub fn next(&mut self, now: Instant, has_checks: impl Fn(&str) -> bool) -> Option<(Slot, Attempt)> {
        let (slot, attempt) = self.queue.pop(now, |namespace| self.may_jump_queue || !has_checks(namespace))?;
        self.may_jump_queue &= !has_checks(&slot.namespace);
        Some((slot, attempt))
    }

    pub fn finish(&mut self, slot: Slot, failed: Option<Attempt>, now: Instant) {
        self.queue.done(slot, now);
        if let Some(Attempt { draft, failures: failures @ ..RETRIES }) = failed {
            self.failed.push((now + Duration::from_secs(1 << failures), Attempt { draft, failures: failures + 1 }));
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.may_jump_queue = true;
        for (_, attempt) in self.failed.extract_if(.., |(due, _)| *due <= now) {
            self.queue.queued.push(&attempt.draft.about.namespace.clone(), attempt);
        }
    }
}

impl Attempt {
    /// Gives itself back if it is worth another try.
    pub async fn write(self, api: &Api) -> Option<Self> {
        let namespace = &self.draft.about.namespace;
        api.throttle.wait(namespace).await;
        let error = self.draft.record(api).await.err()?;
        warn!(namespace, %error, "cannot write an Event");
        // A namespace that is being deleted refuses new Events with 403, and always will.
        let is_final = error.is(StatusCode::FORBIDDEN) || error.is(StatusCode::UNPROCESSABLE_ENTITY);
        (!is_final).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hold::workload::{HeldKind, Identity};

    fn with_events(count: usize, now: Instant) -> Events {
        let mut events = Events::new();
        let id = Identity { kind: HeldKind::Pod, namespace: "n".into(), name: "p".into(), uid: "u".into() };
        for _ in 0..count {
            events.send(EventDraft::new(&id, false, "Held", String::new()), Occasion::Ending, now);
        }
        events
    }

    #[test]
    fn an_event_that_fails_is_tried_again_ever_later_and_then_given_up() {
        let start = Instant::now();
        let (mut events, mut tried) = (with_events(1, start), Vec::new());
        for second in 0..200 {
            let now = start + Duration::from_secs(second);
            events.tick(now);
            if let Some((slot, attempt)) = events.next(now, |_| false) {
                tried.push(second);
                events.finish(slot, Some(attempt), now);
            }
        }
        assert_eq!(tried, [0, 1, 3, 7, 15, 31, 63]);
    }

    #[test]
    fn only_one_event_in_each_tick_goes_ahead_of_the_checks() {
        let now = Instant::now();
        let mut events = with_events(3, now);
        assert!(events.next(now, |_| true).is_none());
        events.tick(now);
        assert!(events.next(now, |_| true).is_some() && events.next(now, |_| true).is_none());
        assert!(events.next(now, |_| false).is_some());
    }
}
