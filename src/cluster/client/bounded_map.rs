//! A map that forgets its oldest entries, so that nothing grows with the cluster.

use std::{borrow::Borrow, collections::HashMap, hash::Hash};

/// Keeps at least the last insertions that weigh `capacity` together, and about twice that at most. Unless an insertion
/// has a weight of its own, that is 1.
pub struct BoundedMap<K, V> {
    capacity: usize,
    /// Of what has been put in `newer`.
    weight: usize,
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K: Eq + Hash, V> BoundedMap<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, weight: 0, newer: HashMap::new(), older: HashMap::new() }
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
        self.insert_weighing(1, key, value)
    }

    pub fn insert_weighing(&mut self, weight: usize, key: K, value: V) -> Option<V> {
        let previous = self.make_room(weight, &key);
        self.newer.insert(key, value);
        previous
    }

    /// Counts as an insertion.
    pub fn get_or_default(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        let value = self.make_room(1, &key).unwrap_or_default();
        self.newer.entry(key).or_insert(value)
    }

    fn make_room(&mut self, weight: usize, key: &K) -> Option<V> {
        // A key that is put in again and again must not push the others out.
        self.weight -= usize::from(self.newer.contains_key(key));
        let previous = self.remove(key);
        if self.weight >= self.capacity {
            self.older = std::mem::take(&mut self.newer);
            self.weight = 0;
        }
        self.weight += weight;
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

    #[test]
    fn fewer_are_kept_of_what_weighs_more() {
        let mut map = super::BoundedMap::new(1000);
        (0..95).for_each(|key| _ = map.insert_weighing(500, key, ()));
        assert_eq!((0..95).filter(|key| map.get(key).is_some()).count(), 3);
    }
}
