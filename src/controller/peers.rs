//! Which replica goes first. There is no leader: the others do the same work a moment later, if it is still undone.
//!
//! Turns go by namespace, because Pods that can share a read are in one namespace.

use crate::{cluster::client::latest, model::fingerprint};
use lru::LruCache;
use std::time::Duration;
use tokio::time::Instant;

/// Many times what a release takes, and half of the 2 s within which a frozen replica must be covered for.
const FOLLOW_AFTER: Duration = Duration::from_secs(1);
/// A replica that is releasing others may still have missed this Pod.
const MOST_DEFERENCE: Duration = Duration::from_secs(60);

pub struct Peers {
    me: String,
    ready: Vec<String>,
    /// When another replica was last seen to write in each namespace.
    active: LruCache<String, Instant>,
}

impl Peers {
    pub fn new(me: String) -> Self {
        Self { me, ready: Vec::new(), active: latest(1024) }
    }

    pub fn set_ready(&mut self, ready: Vec<String>) {
        self.ready = ready;
    }

    pub fn saw_activity(&mut self, namespace: &str, now: Instant) {
        self.active.put(namespace.to_owned(), now);
    }

    pub fn goes_first(&self, namespace: &str) -> bool {
        let score = |replica: &&String| fingerprint((replica, namespace));
        self.ready.iter().max_by_key(score).is_none_or(|first| *first == self.me)
    }

    /// When to start on work that has been due since `due`. A follower keeps back while the first is getting on.
    pub fn start_at(&self, namespace: &str, due: Instant) -> Instant {
        if self.goes_first(namespace) {
            return due;
        }
        let active = self.active.peek(namespace).map_or(due, |active| due.max(*active));
        (active + FOLLOW_AFTER).min(due + MOST_DEFERENCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_replica_goes_first_and_the_turns_are_spread() {
        let replicas = ["a", "b"].map(|me| Peers { ready: vec!["a".into(), "b".into()], ..Peers::new(me.into()) });
        let firsts = |peers: &Peers| (0..100).filter(|i| peers.goes_first(&i.to_string())).collect::<Vec<_>>();
        let (a, b) = (firsts(&replicas[0]), firsts(&replicas[1]));
        assert!(a.len() + b.len() == 100 && a.iter().all(|i| !b.contains(i)) && (30..70).contains(&a.len()));
        assert!(Peers::new("alone".into()).goes_first("any"));
    }
}
