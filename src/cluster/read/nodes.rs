//! Which nodes a Pod fits. It is asked only once a stale node has been found.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, Path},
            barrier::{ReadBarrier, SharedReads},
        },
    },
    model::check::{
        evidence::Fitting,
        placement::{NodeFacts, Placement, VolumeFacts},
    },
};
use k8s_openapi::api::core::v1::{NodeSpec, PersistentVolumeClaimSpec, PersistentVolumeSpec, Taint};
use serde::Deserialize;
use std::{collections::BTreeMap, sync::Arc};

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
        barrier: ReadBarrier,
    ) -> Result<Fitting, Error> {
        let mut volumes = Vec::new();
        for claim in &placement.claims {
            volumes.extend(self.volume(namespace, claim).await?);
        }
        let api = self.api.clone();
        let list = || async move { api.list("list_nodes", Path::core(None, "nodes"), JSON, facts).await.map(Arc::new) };
        let nodes = self.lists.get((), barrier, list).await?;
        Ok(Fitting { nodes: placement.candidates(&nodes, &volumes), may_be_fewer: placement.competes })
    }

    async fn volume(&self, namespace: &str, claim: &str) -> Result<Option<VolumeFacts>, Error> {
        let call = Call::get("read_volume", Path::core(Some(namespace), "persistentvolumeclaims").join(claim));
        let claim: Option<Object<PersistentVolumeClaimSpec>> = api::optional(self.api.json(call).await)?;
        let Some(Object { mut metadata, spec }) = claim else { return Ok(None) };
        let Some(name) = spec.volume_name else {
            let selected_node = metadata.annotations.remove("volume.kubernetes.io/selected-node");
            return Ok(Some(VolumeFacts { selected_node, ..VolumeFacts::default() }));
        };
        let call = Call::get("read_volume", Path::core(None, "persistentvolumes").join(&name));
        let volume: Option<Object<PersistentVolumeSpec>> = api::optional(self.api.json(call).await)?;
        Ok(volume.map(|Object { metadata, spec }| VolumeFacts {
            affinity: spec.node_affinity.and_then(|affinity| affinity.required),
            labels: metadata.labels,
            selected_node: None,
        }))
    }
}

/// An object without its status, which is most of a Node.
#[derive(Deserialize)]
struct Object<Spec> {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Deserialize)]
struct Meta {
    name: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

fn facts(Object { metadata, spec }: Object<NodeSpec>) -> Option<NodeFacts> {
    let cordon =
        || Taint { key: "node.kubernetes.io/unschedulable".into(), effect: "NoSchedule".into(), ..Taint::default() };
    let taints = spec.taints.into_iter().flatten().chain((spec.unschedulable == Some(true)).then(cordon)).collect();
    Some(NodeFacts { name: metadata.name, labels: metadata.labels, taints })
}
