//! What a watch covers. A relist, a gap and readiness each belong to one watch, and must not affect what another has
//! delivered.

use crate::model::{hold::workload::HeldKind, verdict::decide::Wake};
use std::collections::BTreeSet;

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

    /// The narrowest one that covers all of these. An object that has no namespace has the empty one.
    pub fn covering(namespaces: &[String]) -> Self {
        match namespaces {
            [name] if !name.is_empty() => Scope::Namespace(name.clone()),
            _ => Scope::Cluster,
        }
    }

    pub fn contains(&self, namespace: &str) -> bool {
        self.namespace().is_none_or(|name| name == namespace)
    }
}

/// The namespaces that refgate has to know about, and how it watches them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Followed {
    /// Those that have opted in, and those in which something is still held.
    pub namespaces: BTreeSet<String>,
    /// Whether one watch of the whole cluster stands in for the watches of each.
    pub cluster_wide: bool,
    /// Where refgate is allowed to look: the whole cluster, or each of a list of namespaces.
    pub granted: Vec<Scope>,
    /// False until the namespaces have been listed, and while access to one that has opted in is in doubt.
    pub is_complete: bool,
}

impl Followed {
    pub fn leaves_out(&self, namespace: &str) -> bool {
        self.is_complete && !self.namespaces.contains(namespace)
    }

    /// The watches that it takes to follow one resource.
    pub fn scopes(&self) -> Vec<Scope> {
        if self.cluster_wide {
            vec![Scope::Cluster]
        } else {
            self.namespaces.iter().cloned().map(Scope::Namespace).collect()
        }
    }

    /// What refgate may look at and does not follow: each scope, with the namespaces in it to leave out.
    pub fn rest(&self) -> Vec<(Scope, BTreeSet<String>)> {
        let rest = |scope: &Scope| match scope {
            Scope::Cluster => (!self.cluster_wide).then(|| (Scope::Cluster, self.namespaces.clone())),
            Scope::Namespace(name) => (!self.namespaces.contains(name)).then(|| (scope.clone(), BTreeSet::new())),
        };
        self.granted.iter().filter_map(rest).collect()
    }
}

/// What a watch tells the controller of the things that a Pod can wait for.
pub enum Notice {
    /// The namespace is empty for an object that has none.
    Changed {
        namespace: String,
        wake: Wake,
    },
    /// Anything there may have changed.
    Gap(Scope),
    CacheAdvanced,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WatchId {
    pub scope: Scope,
    pub kind: HeldKind,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_namespace_is_known_to_be_left_out_before_they_have_been_listed() {
        let listed = Followed { namespaces: ["a".into()].into(), is_complete: true, ..Followed::default() };
        assert_eq!(
            [Followed::default().leaves_out("b"), listed.leaves_out("a"), listed.leaves_out("b")],
            [false, false, true]
        );
    }
}
