//! The resources that the cluster serves, those of them that are producers, and those that `wait-for` may name.

use crate::model::{
    ResourceType,
    rollout::declared::{Declared, ProducerKind},
    text::quote,
    wire::refs::is_object_name,
};
use std::str::FromStr;

/// Marks a resource in the list as one that has no namespace.
const CLUSTER_MARK: &str = "cluster:";

/// A resource as discovery describes it, in the version that the server prefers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Served {
    pub of: ResourceType,
    pub version: String,
    pub kind: String,
    /// The singular and the short names.
    pub aliases: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Catalog {
    /// What the administrator allows in `wait-for`. What refgate may read for other reasons does not count.
    pub listed: Vec<ResourceType>,
    pub served: Vec<Served>,
    pub producers: Declared,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Resolved<'a> {
    Served(&'a Served),
    NotServed(&'a ResourceType),
    Unlisted,
}

impl Catalog {
    /// `wait-for` may name the `listed` resources, and the producers that the administrator has declared.
    pub fn new(mut listed: Vec<ResourceType>, producers: Declared) -> Self {
        listed.extend(producers.iter().filter(|kind| !kind.is_built_in).map(|kind| kind.of.clone()));
        Self { listed, served: Vec::new(), producers }
    }

    /// The declaration of a kind, as a manifest or an owner reference names it.
    pub fn producer(&self, group: &str, kind: &str) -> Option<&'static ProducerKind> {
        match self.served.iter().find(|served| served.of.group == group && served.kind == kind) {
            Some(served) => self.producers.find(&served.of),
            None => self.producers.iter().find(|declared| declared.is(group, kind)),
        }
    }

    pub fn served(&self, of: &ResourceType) -> Option<&Served> {
        self.served.iter().find(|served| served.of == *of)
    }

    /// Takes what kubectl takes: a plural, a singular, a kind or a short name, with or without a version and a group.
    /// `typed` is in lower case.
    pub fn resolve(&self, typed: &str) -> Resolved<'_> {
        let (word, qualifier) = typed.split_once('.').unwrap_or((typed, ""));
        let is_in_group = |of: &&ResourceType| {
            let without_version = qualifier.split_once('.').map_or("", |(_, rest)| rest);
            let has_version =
                qualifier.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
            qualifier.is_empty() || of.group == qualifier || (has_version && of.group == without_version)
        };
        for of in self.listed.iter().filter(is_in_group) {
            match self.served(of) {
                Some(served) if served.answers_to(word) => return Resolved::Served(served),
                None if of.plural == word || of.plural.strip_suffix('s') == Some(word) => {
                    return Resolved::NotServed(of);
                }
                _ => {}
            }
        }
        Resolved::Unlisted
    }
}

impl Served {
    fn answers_to(&self, word: &str) -> bool {
        self.of.plural == word || self.kind.eq_ignore_ascii_case(word) || self.aliases.iter().any(|alias| alias == word)
    }
}

/// An entry of the chart's `waitFor.resources`.
impl FromStr for ResourceType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_prefix(CLUSTER_MARK).unwrap_or(text);
        if !is_object_name(name) {
            return Err(format!("{} is not a resource: write it as jobs.batch, or {CLUSTER_MARK}nodes", quote(text)));
        }
        let (plural, group) = name.split_once('.').unwrap_or((name, ""));
        Ok(Self { namespaced: name == text, ..Self::namespaced(group, plural) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_taken_as_kubectl_takes_it_and_only_if_it_is_listed() {
        let served = |name: &str, kind: &str, alias: &str| Served {
            of: name.parse().unwrap(),
            version: "v1".into(),
            kind: kind.into(),
            aliases: vec![alias.into()],
        };
        let catalog = Catalog {
            listed: ["deployments.apps", "certificates.cert-manager.io", "nodes", "cluster:namespaces"]
                .map(|name| name.parse().unwrap())
                .into(),
            served: vec![
                served("deployments.apps", "Deployment", "deploy"),
                served("replicasets.apps", "ReplicaSet", "rs"),
                served("cluster:nodes", "Node", "no"),
                served("cluster:namespaces", "Namespace", "ns"),
            ],
            ..Catalog::default()
        };
        for (typed, want) in [
            ("deploy", "Deployment"),
            ("deployment.apps", "Deployment"),
            ("deployments.v1.apps", "Deployment"),
            ("deployments.example.com", "unlisted"),
            ("rs", "unlisted"),
            ("certificate", "not served"),
            ("nodes", "not served"),
            ("ns", "Namespace"),
        ] {
            let got = match catalog.resolve(typed) {
                Resolved::Served(served) => &served.kind,
                Resolved::NotServed(_) => "not served",
                Resolved::Unlisted => "unlisted",
            };
            assert_eq!(got, want, "{typed}");
        }
    }
}
