//! Queues that take turns between namespaces.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};
use tokio::time::Instant;

/// Work normally takes milliseconds, and a check waits for a cache for half a second at most.
const SLOW: Duration = Duration::from_secs(1);
/// What a namespace may have in flight until some of its work has finished quickly.
const FIRST_WINDOW: usize = 2;

pub struct Turns<T> {
    lanes: HashMap<String, VecDeque<T>>,
    order: VecDeque<String>,
    queued: usize,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { lanes: HashMap::new(), order: VecDeque::new(), queued: 0 }
    }
}

impl<T> Turns<T> {
    pub fn len(&self) -> usize {
        self.queued
    }

    pub fn has(&self, namespace: &str) -> bool {
        self.lanes.contains_key(namespace)
    }

    pub fn push(&mut self, namespace: &str, item: T) {
        if !self.has(namespace) {
            self.order.push_back(namespace.to_owned());
        }
        self.lanes.entry(namespace.to_owned()).or_default().push_back(item);
        self.queued += 1;
    }

    /// The next item of a namespace that `may_go`.
    pub fn pop(&mut self, may_go: impl Fn(&str) -> bool) -> Option<(String, T)> {
        let namespace = self.order.remove(self.order.iter().position(|namespace| may_go(namespace))?)?;
        let lane = self.lanes.get_mut(&namespace)?;
        let item = lane.pop_front()?;
        if lane.is_empty() {
            self.lanes.remove(&namespace);
        } else {
            self.order.push_back(namespace.clone());
        }
        self.queued -= 1;
        Some((namespace, item))
    }
}

/// How much may be in flight.
#[derive(Clone, Copy)]
pub struct Limits {
    /// In one namespace.
    pub each: usize,
    /// In all the namespaces whose work is quick.
    pub quick: usize,
    /// In all those whose work is slow, beyond the one task that each always has.
    pub slow: usize,
    /// Whatever happens.
    pub total: usize,
}

/// Bounds the work in flight, so that namespaces whose writes hang in a webhook cannot use up the room of the others.
///
/// A hanging write also takes one of refgate's seats in the API server. So a namespace starts with little room, and
/// gets more with each task that finishes quickly.
pub struct FairQueue<T> {
    pub queued: Turns<T>,
    running: HashMap<String, Running>,
    limits: Limits,
}

struct Running {
    began: Vec<Instant>,
    window: usize,
    was_slow: bool,
}

/// Stands for a task in flight, until it is given back to [`FairQueue::done`].
pub struct Slot {
    pub namespace: String,
    began: Instant,
}

impl Running {
    fn is_slow(&self, now: Instant) -> bool {
        self.was_slow || self.began.first().is_some_and(|began| *began + SLOW <= now)
    }
}

impl<T> FairQueue<T> {
    pub fn new(limits: Limits) -> Self {
        Self { queued: Turns::default(), running: HashMap::new(), limits }
    }

    pub fn pop(&mut self, now: Instant, may_go: impl Fn(&str) -> bool) -> Option<(Slot, T)> {
        if self.queued.len() == 0 {
            return None;
        }
        let mut quick = 0;
        let mut slow = 0;
        let mut total = 0;
        for running in self.running.values() {
            total += running.began.len();
            if running.is_slow(now) {
                slow += running.began.len().saturating_sub(1)
            } else {
                quick += running.began.len()
            }
        }
        let has_room = |namespace: &str| match self.running.get(namespace) {
            Some(running) if running.is_slow(now) => {
                running.began.is_empty() || (running.began.len() < self.limits.each && slow < self.limits.slow)
            }
            Some(running) => running.began.len() < running.window && quick < self.limits.quick,
            None => quick < self.limits.quick,
        };
        let (namespace, item) =
            self.queued.pop(|namespace| total < self.limits.total && has_room(namespace) && may_go(namespace))?;
        let new = Running { began: Vec::new(), window: FIRST_WINDOW, was_slow: false };
        self.running.entry(namespace.clone()).or_insert(new).began.push(now);
        Some((Slot { namespace, began: now }, item))
    }

    pub fn done(&mut self, Slot { namespace, began }: Slot, now: Instant) {
        let Some(running) = self.running.get_mut(&namespace) else { return };
        if let Some(index) = running.began.iter().position(|other| *other == began) {
            running.began.remove(index);
        }
        running.was_slow = began + SLOW <= now;
        running.window = if running.was_slow { FIRST_WINDOW } else { self.limits.each.min(running.window + 1) };
        if running.began.is_empty() && !self.queued.has(&namespace) {
            self.running.remove(&namespace);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { each: 16, quick: 64, slow: 12, total: 256 };

    fn start_all(queue: &mut FairQueue<()>, now: Instant) -> Vec<Slot> {
        std::iter::from_fn(|| queue.pop(now, |_| true)).map(|(slot, ())| slot).collect()
    }

    #[test]
    fn namespaces_take_turns() {
        let mut turns = Turns::default();
        (0..100).for_each(|item| turns.push("big", item));
        (500..502).for_each(|item| turns.push("small", item));
        assert_eq!([(); 6].map(|()| turns.pop(|_| true).unwrap().1), [0, 500, 1, 501, 2, 3]);
    }

    #[test]
    fn namespaces_that_hang_get_little_room_and_take_none_from_a_quick_one() {
        let (mut queue, start) = (FairQueue::new(LIMITS), Instant::now());
        (0..12 * 50).for_each(|item| queue.queued.push(&format!("slow-{}", item % 12), ()));
        let hanging: usize = (0..30).map(|second| start_all(&mut queue, start + SLOW * second).len()).sum();
        assert_eq!(hanging, 24);

        let now = start + SLOW * 30;
        (0..100).for_each(|_| queue.queued.push("quick", ()));
        let rounds = [(); 5].map(|()| start_all(&mut queue, now).into_iter().map(|slot| queue.done(slot, now)).count());
        assert_eq!(rounds, [2, 4, 8, 16, 16]);
    }

    #[test]
    fn one_slow_namespace_may_have_all_the_room_for_slow_ones() {
        let (mut queue, start) = (FairQueue::new(LIMITS), Instant::now());
        (0..50).for_each(|_| queue.queued.push("slow", ()));
        assert_eq!([start, start + SLOW].map(|now| start_all(&mut queue, now).len()), [2, 11]);
    }
}
