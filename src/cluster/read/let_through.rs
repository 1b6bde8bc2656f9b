//! Which revisions have had a Pod get past the gate, as far as this replica has seen.
//!
//! A revision that has no Pod left does not show whether it has ever run. That matters when its only Pod is replaced: a
//! migration that it waited for may have been pruned long ago. Where this replica cannot tell, the model guesses.

use crate::{
    cluster::{client::watch::Event, scope::Scope},
    model::{fingerprint, hold::patch::PodShape, needs::origin::Origin, wire::pod::Pod},
};
use jiff::Timestamp;
use std::collections::{HashMap, HashSet};

/// Each takes about 16 bytes. Past this, everything is forgotten.
const MOST_REVISIONS: usize = 50_000;

#[derive(Default)]
pub struct LetThrough {
    revisions: HashSet<u64>,
    /// Since when each watch of Pods has had no gap.
    watched: HashMap<Scope, Timestamp>,
}

/// A ReplicaSet is a revision by itself. A ControllerRevision's name, and its Pods' label, end with its hash.
fn key(owner_uid: &str, revision: Option<&str>) -> u64 {
    fingerprint((owner_uid, revision.and_then(|name| name.rsplit('-').next())))
}

impl LetThrough {
    /// Takes an item from a watch of the Pods that have no node, which every Pod that can be gated passes through.
    pub fn note(&mut self, scope: &Scope, event: &Event<Pod>, now: Timestamp) {
        let pod = match event {
            Event::Init => return self.forget(scope),
            Event::InitDone => {
                self.watched.insert(scope.clone(), now);
                return;
            }
            Event::InitApply(pod) | Event::Apply(pod) | Event::Delete(pod) => pod,
        };
        if PodShape::of(Some(&pod.metadata), &pod.spec).gate.is_some() {
            return;
        }
        if self.revisions.len() >= MOST_REVISIONS {
            self.revisions.clear();
            self.watched.values_mut().for_each(|since| *since = now);
        }
        match Origin::of_pod(&pod.metadata) {
            Origin::Owned { owner, .. } if owner.is("apps", "ReplicaSet") => {
                self.revisions.insert(key(&owner.uid, None))
            }
            Origin::Owned { owner, revision: Some(name), .. } => self.revisions.insert(key(&owner.uid, Some(&name))),
            _ => false,
        };
    }

    /// For a watch that has ended, or has to start afresh.
    pub fn forget(&mut self, scope: &Scope) {
        self.watched.remove(scope);
    }

    /// `None` for a revision that was made before this replica could have seen all its Pods.
    pub fn get(&self, namespace: &str, owner_uid: &str, revision: Option<&str>, made: Timestamp) -> Option<bool> {
        if self.revisions.contains(&key(owner_uid, revision)) {
            return Some(true);
        }
        let scopes = [Scope::Cluster, Scope::Namespace(namespace.into())];
        scopes.iter().filter_map(|scope| self.watched.get(scope)).any(|since| *since <= made).then_some(false)
    }
}
