//! Bytes that the namespaces share. None may grow past what it leaves free, so one alone gets half.

use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};

#[derive(Debug)]
pub struct Room {
    most: usize,
    used: usize,
    by_namespace: BTreeMap<String, usize>,
}

impl Room {
    pub fn of(most: usize) -> Self {
        Self { most, used: 0, by_namespace: BTreeMap::new() }
    }

    /// Whether something of this namespace may grow from one size to another.
    pub fn allows(&self, namespace: &str, before: usize, after: usize) -> bool {
        let own = self.by_namespace.get(namespace).copied().unwrap_or(0);
        let growth = after.saturating_sub(before);
        growth == 0 || own + growth <= self.most.saturating_sub(self.used + growth)
    }

    pub fn resize(&mut self, namespace: &str, before: usize, after: usize) {
        self.used = (self.used + after).saturating_sub(before);
        let own = self.by_namespace.remove(namespace).unwrap_or(0);
        if own + after > before {
            self.by_namespace.insert(namespace.into(), own + after - before);
        }
    }
}

/// Takes up room until it is dropped.
#[derive(Debug)]
pub struct Claim {
    room: Arc<Mutex<Room>>,
    namespace: String,
    bytes: usize,
}

impl Claim {
    pub fn new(room: &Arc<Mutex<Room>>, namespace: String, bytes: usize) -> Option<Self> {
        let mut locked = room.lock();
        if !locked.allows(&namespace, 0, bytes) {
            return None;
        }
        locked.resize(&namespace, 0, bytes);
        Some(Self { room: room.clone(), namespace, bytes })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.room.lock().resize(&self.namespace, self.bytes, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_gets_half_of_what_the_others_leave_until_its_claims_are_dropped() {
        let room = Arc::new(Mutex::new(Room::of(80)));
        let fill = |name: &str| Vec::from_iter(std::iter::from_fn(|| Claim::new(&room, name.into(), 10)));
        let (first, second) = (fill("a"), fill("b"));
        assert_eq!((first.len(), second.len()), (4, 2));
        drop((first, second));
        assert_eq!(fill("b").len(), 4);
        assert!(room.lock().by_namespace.is_empty());
    }
}
