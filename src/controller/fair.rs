//! A queue that takes turns between namespaces, and bounds the work in flight.

use std::collections::{HashMap, VecDeque};

pub struct FairQueue<T> {
    lanes: HashMap<String, Lane<T>>,
    /// The namespaces that have something queued.
    turns: VecDeque<String>,
    queued: usize,
    running: usize,
    most: usize,
    most_each: usize,
}

struct Lane<T> {
    items: VecDeque<T>,
    running: usize,
}

impl<T> FairQueue<T> {
    pub fn new(most: usize, most_each: usize) -> Self {
        Self { lanes: HashMap::new(), turns: VecDeque::new(), queued: 0, running: 0, most, most_each }
    }

    pub fn queued(&self) -> usize {
        self.queued
    }

    pub fn has_queued(&self, namespace: &str) -> bool {
        self.lanes.get(namespace).is_some_and(|lane| !lane.items.is_empty())
    }

    pub fn push(&mut self, namespace: &str, item: T) {
        let lane =
            self.lanes.entry(namespace.to_owned()).or_insert_with(|| Lane { items: VecDeque::new(), running: 0 });
        if lane.items.is_empty() {
            self.turns.push_back(namespace.to_owned());
        }
        lane.items.push_back(item);
        self.queued += 1;
    }

    /// The next item of a namespace that `may_go`. It counts as running until [`FairQueue::done`].
    pub fn pop(&mut self, may_go: impl Fn(&str) -> bool) -> Option<(String, T)> {
        if self.running >= self.most {
            return None;
        }
        let has_room = |namespace: &String| self.lanes.get(namespace).is_some_and(|lane| lane.running < self.most_each);
        let turn = self.turns.iter().position(|namespace| has_room(namespace) && may_go(namespace))?;
        let namespace = self.turns.remove(turn)?;
        let lane = self.lanes.get_mut(&namespace)?;
        let item = lane.items.pop_front()?;
        if !lane.items.is_empty() {
            self.turns.push_back(namespace.clone());
        }
        lane.running += 1;
        self.running += 1;
        self.queued -= 1;
        Some((namespace, item))
    }

    pub fn done(&mut self, namespace: &str) {
        let Some(lane) = self.lanes.get_mut(namespace) else { return };
        lane.running -= 1;
        self.running -= 1;
        if lane.running == 0 && lane.items.is_empty() {
            self.lanes.remove(namespace);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowded_namespace_leaves_room_and_takes_turns() {
        let mut queue = FairQueue::new(3, 2);
        (0..100).for_each(|item| queue.push("big", item));
        let pop = |queue: &mut FairQueue<i32>| queue.pop(|_| true).map(|(_, item)| item);
        assert_eq!([pop(&mut queue), pop(&mut queue), pop(&mut queue)], [Some(0), Some(1), None]);
        (500..502).for_each(|item| queue.push("small", item));
        assert_eq!([pop(&mut queue), pop(&mut queue)], [Some(500), None]);
        queue.done("big");
        queue.done("big");
        assert_eq!([pop(&mut queue), pop(&mut queue)], [Some(2), Some(501)]);
    }
}
