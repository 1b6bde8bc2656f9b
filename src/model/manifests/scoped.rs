//! An index by key and namespace, in which a namespace that is not known (`None`) matches every other.

use std::{collections::HashMap, hash::Hash};

/// The most matches that a lookup takes from one namespace. Thousands of objects can share a name, and so can the workloads that look for
/// them, so without a bound the work would be the product of the two.
const MOST_MATCHES: usize = 64;

pub struct ByNamespace<K, V> {
    values: Vec<V>,
    /// The positions of the values, under their own namespace.
    by_namespace: HashMap<(K, Option<String>), Vec<usize>>,
    anywhere: HashMap<K, Vec<usize>>,
}

impl<K, V> Default for ByNamespace<K, V> {
    fn default() -> Self {
        Self { values: Vec::new(), by_namespace: HashMap::new(), anywhere: HashMap::new() }
    }
}

impl<K: Clone + Eq + Hash, V> ByNamespace<K, V> {
    pub fn insert(&mut self, key: K, namespace: Option<&str>, value: V) {
        self.by_namespace.entry((key.clone(), namespace.map(Into::into))).or_default().push(self.values.len());
        self.anywhere.entry(key).or_default().push(self.values.len());
        self.values.push(value);
    }

    /// The latest matches, in the order in which they were inserted.
    pub fn get<'a>(&'a self, key: &K, namespace: Option<&str>) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        let under = |namespace: Option<&str>| self.by_namespace.get(&(key.clone(), namespace.map(Into::into)));
        let lists = if namespace.is_some() { [under(namespace), under(None)] } else { [self.anywhere.get(key), None] };
        let latest = lists.into_iter().flatten().flat_map(|list| list.iter().rev().take(MOST_MATCHES));
        let mut positions: Vec<_> = latest.copied().collect();
        positions.sort_unstable();
        positions.into_iter().map(|position| &self.values[position])
    }

    pub fn has(&self, key: &K, namespace: Option<&str>) -> bool {
        self.get(key, namespace).next().is_some()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.anywhere.keys()
    }
}
