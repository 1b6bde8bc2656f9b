//! Which nodes a Pod fits. It is asked only once a stale node has been found.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, Path},
            barrier::{ReadBarrier, SharedReads},
            watch::{self, Change},
        },
    },
    model::{
        stale::placement::{KARPENTER, NodeFacts, Placement, VolumeFacts},
        verdict::evidence::Fitting,
    },
};
use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::{NodeSpec, PersistentVolumeClaimSpec, PersistentVolumeSpec, Taint};
use serde::Deserialize;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, timeout},
};

/// A list can be tens of megabytes, so Pods that have waited for a while make do with one that is this old.
const OLDEST_LIST: Duration = Duration::from_secs(60);
/// The watch ends once no check has asked for it in this long.
const WATCH_LINGERS: Duration = Duration::from_secs(300);

/// A list, with the changes that the watch has shown since, and when it was asked for.
type Listed = (Instant, Arc<Vec<NodeFacts>>);

pub struct Nodes {
    api: Api,
    lists: SharedReads<(), Result<Arc<Vec<NodeFacts>>, Error>>,
    /// It is locked during a list, so that no change is applied to the list before.
    last: Arc<Mutex<Option<Listed>>>,
    wanted: Notify,
}

impl Nodes {
    pub fn new(api: Api) -> Self {
        Self { api, lists: SharedReads::new(1), last: Arc::default(), wanted: Notify::new() }
    }

    /// Says that a Pod waits for a node that fits.
    pub fn watch(&self) {
        self.wanted.notify_one();
    }

    /// Has an item whenever other nodes may fit a Pod. The end of a watch is one too, so that Pods that still wait ask
    /// for the next.
    pub fn changes(self: Arc<Self>) -> impl Stream<Item = ()> + Send {
        let starts = stream::unfold(self, |nodes| async move {
            nodes.wanted.notified().await;
            Some((nodes.clone(), nodes))
        });
        starts.flat_map(|nodes| {
            let asked = nodes.clone();
            let unwanted = async move { while timeout(WATCH_LINGERS, asked.wanted.notified()).await.is_ok() {} };
            let changes = watch::changes(nodes.api.clone(), Path::core(None, "nodes"), None, JSON).take_until(unwanted);
            changes.filter_map(move |change| nodes.clone().apply(change)).chain(stream::iter([()]))
        })
    }

    /// `None` for a change that has no bearing on which Pods fit, as most changes to a node's status have.
    async fn apply(self: Arc<Self>, change: Change) -> Option<()> {
        let mut last = self.last.lock().await;
        let (Change::Object(node), Some((_, list))) = (change, last.as_mut()) else {
            *last = None;
            return Some(());
        };
        let new = api::parse(&node.json).ok().and_then(facts).filter(|_| !node.deleted);
        (list.iter().find(|old| old.name == node.name) != new.as_ref()).then(|| {
            let list = Arc::make_mut(list);
            list.retain(|old| old.name != node.name);
            list.extend(new);
        })
    }

    pub async fn fitting(
        &self,
        namespace: &str,
        placement: &Placement,
        label: Option<&str>,
        barrier: ReadBarrier,
        age: Duration,
    ) -> Result<Fitting, Error> {
        let mut volumes = Vec::new();
        for claim in &placement.claims {
            volumes.extend(self.volume(namespace, claim).await?);
        }
        let nodes = self.list(barrier, age).await?;
        Ok(Fitting {
            nodes: placement.candidates(&nodes, &volumes),
            may_be_fewer: placement.competes,
            is_tied: placement.is_tied(&volumes) || label.is_some_and(|label| placement.selects_by(label)),
            labels: label.map(|label| own_values(&nodes, label)).unwrap_or_default(),
            has_karpenter: nodes.iter().any(|node| node.labels.contains_key(KARPENTER)),
        })
    }

    /// The longer a Pod has waited, the older the list may be. It is never from before the Pod.
    async fn list(&self, barrier: ReadBarrier, age: Duration) -> Result<Arc<Vec<NodeFacts>>, Error> {
        // The age can be a second too high, since it counts from a whole second.
        let oldest = OLDEST_LIST.min(age.saturating_sub(Duration::from_secs(1)) / 2);
        if let Some((_, nodes)) = self.last.lock().await.as_ref().filter(|(asked, _)| asked.elapsed() < oldest) {
            return Ok(nodes.clone());
        }
        let (api, last) = (self.api.clone(), self.last.clone());
        let list = || async move {
            let (mut last, asked) = (last.lock().await, Instant::now());
            let nodes = Arc::new(list(&api).await?);
            *last = Some((asked, nodes.clone()));
            Ok(nodes)
        };
        self.lists.get((), barrier, list).await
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

/// Each node, with its value of the label unless another node has the same.
pub fn own_values(nodes: &[NodeFacts], label: &str) -> BTreeMap<String, Option<String>> {
    let mut counts = BTreeMap::<_, usize>::new();
    for node in nodes {
        *counts.entry(node.labels.get(label)).or_default() += 1;
    }
    let own = |node: &NodeFacts| node.labels.get(label).filter(|value| counts[&Some(*value)] == 1).cloned();
    nodes.iter().map(|node| (node.name.clone(), own(node))).collect()
}

pub async fn list(api: &Api) -> Result<Vec<NodeFacts>, Error> {
    api.list("list_nodes", Path::core(None, "nodes"), JSON, facts).await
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
