//! Which nodes a Pod fits. It is asked only once a stale node has been found.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, Path},
            barrier::SharedReads,
        },
    },
    model::check::placement::{NodeFacts, Placement},
};
use k8s_openapi::api::core::v1::{NodeSelector, NodeSpec, PersistentVolumeClaimSpec, PersistentVolumeSpec, Taint};
use serde::Deserialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use tokio::time::Instant;

pub struct Nodes {
    api: Api,
    lists: SharedReads<(), Result<Arc<Vec<NodeFacts>>, Error>>,
}

impl Nodes {
    pub fn new(api: Api) -> Self {
        Self { api, lists: SharedReads::new(1) }
    }

    pub async fn fitting(
        &self,
        namespace: &str,
        placement: &Placement,
        fresh: Instant,
    ) -> Result<BTreeSet<String>, Error> {
        let mut volumes = Vec::new();
        for claim in &placement.claims {
            volumes.extend(self.volume_affinity(namespace, claim).await?);
        }
        let api = self.api.clone();
        let list = || async move { api.list("list_nodes", Path::core(None, "nodes"), JSON, facts).await.map(Arc::new) };
        let nodes = self.lists.get((), fresh, list).await?;
        Ok(placement.candidates(&nodes, &volumes))
    }

    async fn volume_affinity(&self, namespace: &str, claim: &str) -> Result<Option<NodeSelector>, Error> {
        let call = Call::get("read_volume", Path::core(Some(namespace), "persistentvolumeclaims").join(claim));
        let claim: Option<OnlySpec<PersistentVolumeClaimSpec>> = api::optional(self.api.json(call).await)?;
        let Some(name) = claim.and_then(|claim| claim.spec?.volume_name) else { return Ok(None) };
        let call = Call::get("read_volume", Path::core(None, "persistentvolumes").join(&name));
        let volume: Option<OnlySpec<PersistentVolumeSpec>> = api::optional(self.api.json(call).await)?;
        Ok(volume.and_then(|volume| volume.spec?.node_affinity?.required))
    }
}

#[derive(Deserialize)]
struct OnlySpec<S> {
    spec: Option<S>,
}

/// A Node without its status, which is most of it.
#[derive(Deserialize)]
struct Node {
    metadata: Meta,
    #[serde(default)]
    spec: NodeSpec,
}

#[derive(Deserialize)]
struct Meta {
    name: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

fn facts(Node { metadata, spec }: Node) -> Option<NodeFacts> {
    let cordon =
        || Taint { key: "node.kubernetes.io/unschedulable".into(), effect: "NoSchedule".into(), ..Taint::default() };
    let taints = spec.taints.into_iter().flatten().chain((spec.unschedulable == Some(true)).then(cordon)).collect();
    Some(NodeFacts { name: metadata.name, labels: metadata.labels, taints })
}
