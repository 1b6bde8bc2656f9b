//! Finds the custom resources that own Secrets and ConfigMaps, and that refgate has no declaration for.

use crate::{
    cluster::{Api, read::served},
    model::{
        DataRef,
        needs::{catalog::Catalog, origin::Owner},
    },
};
use serde::Serialize;
use std::{collections::BTreeMap, fmt};

/// By group and kind, with one object that each owns.
#[derive(Default)]
pub struct UnfollowedOwners(BTreeMap<(String, String), String>);

/// This is JSON output, so its fields are public.
#[derive(Serialize)]
pub struct Unfollowed {
    pub resource: String,
    /// One of the objects that it owns.
    pub owns: String,
    /// The line for the chart's values.
    pub declaration: String,
}

impl UnfollowedOwners {
    pub fn add(&mut self, catalog: &Catalog, namespace: &str, object: &DataRef, owners: &[Owner]) {
        let is_custom = |owner: &&Owner| owner.group.contains('.') && !owner.group.ends_with(".k8s.io");
        for owner in owners.iter().filter(is_custom) {
            if catalog.producer(&owner.group, &owner.kind).is_none() {
                let example = format!("{object} in {namespace}");
                let known = self.0.entry((owner.group.clone(), owner.kind.clone())).or_insert(example.clone());
                *known = example.min(known.clone());
            }
        }
    }

    /// It leaves out a kind that the cluster does not serve, since nothing of that kind can write.
    pub async fn unfollowed(self, api: &Api) -> Vec<Unfollowed> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let all = served::everything(api).await.unwrap_or_default();
        let mut unfollowed = Vec::new();
        for ((group, kind), owns) in self.0 {
            if let Some(served) = all.iter().find(|served| served.of.group == group && served.kind == kind) {
                let name =
                    if served.of.namespaced { served.of.to_string() } else { format!("\"cluster:{}\"", served.of) };
                let declaration = format!("producers: {{{name}: {{}}}}");
                unfollowed.push(Unfollowed { resource: served.of.to_string(), owns, declaration });
            }
        }
        unfollowed
    }
}

impl fmt::Display for Unfollowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, owns, declaration } = self;
        write!(
            f,
            "refgate does not follow {resource}, which owns {owns}. To have Pods wait for it, add to the chart's values: {declaration}"
        )
    }
}
