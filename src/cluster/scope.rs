//! What a watch covers. A relist, a gap and readiness each belong to one watch, and must not affect what another has
//! delivered.

use crate::model::{Kind, hold::workload::HeldKind};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Cluster,
    Namespace(String),
}

impl Scope {
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Scope::Cluster => None,
            Scope::Namespace(name) => Some(name),
        }
    }

    pub fn contains(&self, namespace: &str) -> bool {
        self.namespace().is_none_or(|name| name == namespace)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Watched {
    Held(HeldKind),
    Data(Kind),
    /// Producers, and any other kind that a Pod waits for.
    Resources,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WatchId {
    pub scope: Scope,
    pub resource: Watched,
}
