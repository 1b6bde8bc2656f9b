//! Lists the revisions and the Pods of one workload, with as little of each as it takes to tell which revision serves.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{Call, JSON, List, METADATA_LIST, Path},
            barrier::{ReadBarrier, SharedReads},
        },
    },
    model::{
        fingerprint, names,
        needs::origin::{Owner, REVISION_HASH},
        rollout::revision,
        wire::{pod::WithStatus, resource::Resource},
    },
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use std::sync::Arc;

/// A DaemonSet can have thousands of running Pods, and a few are enough to show which revisions run.
const RUNNING_SAMPLE: usize = 20;

type Listed = Result<Arc<Vec<Sibling>>, Error>;

pub struct Siblings {
    api: Api,
    lists: SharedReads<(String, &'static str, String), Listed>,
    samples: SharedReads<(String, String), Listed>,
}

/// A ReplicaSet, a ControllerRevision, a Job or a Pod that is not being deleted.
#[derive(Clone, Default)]
pub struct Sibling {
    pub name: String,
    pub uid: String,
    pub created: Timestamp,
    /// The number that its workload has given a ReplicaSet.
    pub number: Option<u64>,
    /// How many Pods a ReplicaSet is to have, and has available.
    pub wanted: u64,
    pub available: u64,
    /// Whether a Pod of a Job has succeeded, and a hash of its Pod template without the labels.
    pub has_succeeded: bool,
    pub template: u64,
    owner: String,
    revision: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    replicas: u64,
    available_replicas: u64,
    succeeded: u64,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMeta,
    spec: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMeta {
    annotations: Option<Box<RawValue>>,
}

impl Sibling {
    pub fn of(replica_set: &Resource) -> Self {
        Self {
            uid: replica_set.metadata.uid.clone(),
            created: replica_set.created(),
            wanted: replica_set.spec["replicas"].as_u64().unwrap_or_default(),
            available: replica_set.status["availableReplicas"].as_u64().unwrap_or_default(),
            ..Self::default()
        }
    }

    fn parse(WithStatus { metadata, spec, status }: WithStatus<Fields, Fields>) -> Option<Self> {
        if metadata.deletion_timestamp.is_some() {
            return None;
        }
        Some(Self {
            owner: Owner::of(metadata.owner_references.as_deref())?.uid,
            revision: names::label(&metadata, REVISION_HASH).map(Into::into),
            number: revision::number(metadata.annotations.iter().flatten().map(|(key, value)| (&**key, &**value))),
            name: metadata.name?,
            uid: metadata.uid?,
            created: metadata.creation_timestamp?.0,
            wanted: spec.replicas,
            available: status.available_replicas,
            has_succeeded: status.succeeded > 0,
            template: fingerprint(
                [spec.template.spec, spec.template.metadata.annotations].map(|part| Some(part?.get().to_owned())),
            ),
        })
    }

    /// A StatefulSet's Pod has the whole name of its ControllerRevision, and a DaemonSet's only the hash at the end.
    pub fn is_of_revision(&self, name: &str) -> bool {
        self.revision.as_deref().is_some_and(|label| name.ends_with(label))
    }
}

impl Siblings {
    pub fn new(api: Api) -> Self {
        Self { api, lists: SharedReads::new(8), samples: SharedReads::new(8) }
    }

    /// Those that belong to the `owner`, by its UID, and also match the label selector `more`.
    pub async fn all(
        &self,
        namespace: &str,
        plural: &'static str,
        workload: &Resource,
        more: &str,
        owner: &str,
        barrier: ReadBarrier,
    ) -> Result<Vec<Sibling>, Error> {
        let (api, selector) = (self.api.clone(), selector(&workload.spec, more));
        let (prefix, accept) = match plural {
            "pods" => ("/api/v1", METADATA_LIST),
            "jobs" => ("/apis/batch/v1", JSON),
            "replicasets" => ("/apis/apps/v1", JSON),
            _ => ("/apis/apps/v1", METADATA_LIST),
        };
        let path = Path::new(prefix, Some(namespace), plural).query("labelSelector", &selector);
        let list = || async move { api.list("read_owner", path, accept, Sibling::parse).await.map(Arc::new) };
        Ok(owned_by(owner, &self.lists.get((namespace.into(), plural, selector), barrier, list).await?))
    }

    pub async fn some_running(
        &self,
        namespace: &str,
        workload: &Resource,
        more: &str,
        owner: &str,
        barrier: ReadBarrier,
    ) -> Result<Vec<Sibling>, Error> {
        let (api, selector) = (self.api.clone(), selector(&workload.spec, more));
        let path = Path::core(Some(namespace), "pods").query("labelSelector", &selector);
        let path = path.query("fieldSelector", "status.phase=Running").query("limit", RUNNING_SAMPLE);
        let list = || async move {
            let page: List<_> = api.json(Call::get("read_owner", path).accept(METADATA_LIST)).await?;
            Ok(Arc::new(page.items.into_iter().flatten().filter_map(Sibling::parse).collect()))
        };
        Ok(owned_by(owner, &self.samples.get((namespace.into(), selector), barrier, list).await?))
    }
}

fn owned_by(owner: &str, listed: &[Sibling]) -> Vec<Sibling> {
    listed.iter().filter(|sibling| sibling.owner == owner).cloned().collect()
}

/// What all of a workload's revisions match. A ReplicaSet's own selector also has the hash of its template.
pub fn selector(spec: &Value, more: &str) -> String {
    let mut selector = LabelSelector::deserialize(&spec["selector"]).unwrap_or_default();
    selector.match_labels.get_or_insert_default().retain(|key, _| !key.ends_with("pod-template-hash"));
    let terms = [Selector::try_from(selector).unwrap_or_default().to_string(), more.into()];
    Vec::from_iter(terms.into_iter().filter(|term| !term.is_empty())).join(",")
}
