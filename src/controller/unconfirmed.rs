//! Counts the running Pods that are unconfirmed, for the metric.

use crate::{
    cluster::{client::watch::Event, scope::Scope},
    model::{fingerprint, wire::pod::Pod},
};
use std::collections::{HashMap, HashSet};

/// Hashes of the Pods' UIDs, for each watch.
#[derive(Default)]
pub struct UnconfirmedPods {
    known: HashMap<Scope, HashSet<u64>>,
    /// What a list that is under way has brought so far.
    listed: HashMap<Scope, HashSet<u64>>,
}

impl UnconfirmedPods {
    /// Takes an item from a watch, or `None` at its end. Returns how many there are now.
    pub fn note(&mut self, scope: Scope, event: Option<Event<Pod>>) -> usize {
        let uid = |pod: Pod| fingerprint(pod.metadata.uid);
        match event {
            None => drop(self.known.remove(&scope)),
            Some(Event::Init) => drop(self.listed.remove(&scope)),
            Some(Event::InitApply(pod)) => drop(self.listed.entry(scope).or_default().insert(uid(pod))),
            Some(Event::InitDone) => {
                drop(self.known.insert(scope.clone(), self.listed.remove(&scope).unwrap_or_default()))
            }
            Some(Event::Apply(pod)) => drop(self.known.entry(scope).or_default().insert(uid(pod))),
            Some(Event::Delete(pod)) => drop(self.known.entry(scope).or_default().remove(&uid(pod))),
        }
        self.known.values().map(HashSet::len).sum()
    }
}
