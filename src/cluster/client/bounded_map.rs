//! A map that forgets its oldest entries, so that nothing grows with the cluster.

use std::{borrow::Borrow, collections::HashMap, hash::Hash};

/// Keeps at least the last `capacity` insertions, and at most twice as many.
pub struct BoundedMap<K, V> {
    capacity: usize,
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K: Eq + Hash, V> BoundedMap<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, newer: HashMap::new(), older: HashMap::new() }
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.newer.get(key).or_else(|| self.older.get(key))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.newer.remove(key).or_else(|| self.older.remove(key))
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let previous = self.make_room(&key);
        self.newer.insert(key, value);
        previous
    }

    /// Counts as an insertion.
    pub fn get_or_default(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        let value = self.make_room(&key).unwrap_or_default();
        self.newer.entry(key).or_insert(value)
    }

    fn make_room(&mut self, key: &K) -> Option<V> {
        let previous = self.remove(key);
        if self.newer.len() >= self.capacity {
            self.older = std::mem::take(&mut self.newer);
        }
        previous
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_insertions_are_kept_and_early_ones_are_not() {
        let mut map = super::BoundedMap::new(10);
        (0..95).for_each(|key| assert_eq!(map.insert(key, ()), None));
        assert!((85..95).all(|key| map.get(&key).is_some()));
        assert!((0..75).all(|key| map.get(&key).is_none()));
    }
}
