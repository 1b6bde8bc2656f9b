//! The means of calling the API, with no knowledge of what refgate uses them for. Every request goes through [`api`],
//! which bounds its time and size, and keeps Secrets' values out of its errors. Watches come from [`watch`], and
//! [`scoped`] runs them in the namespaces that are followed. A [`link`] is a connection that stays with one server. A
//! [`barrier`] says which reads a check may use, and [`clock`] tells the time as the API server does.

pub mod api;
pub mod barrier;
pub mod clock;
pub mod link;
mod plugin;
pub mod retry;
pub mod room;
pub mod scoped;
mod short_watch;
pub mod throttle;
pub mod watch;

/// A map that forgets all but its latest entries, so that nothing grows with the cluster.
pub fn latest<K: std::hash::Hash + Eq, V>(count: usize) -> lru::LruCache<K, V> {
    lru::LruCache::sparse(count.try_into().expect("the count is a constant, and not zero"))
}
