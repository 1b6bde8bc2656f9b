//! Reads a Kubernetes object of any kind, as people write it or as it is stored.

use crate::model::{
    DataRef, Kind,
    hold::job::JobView,
    manifests::fields,
    names,
    needs::{annotations::lint, origin::Origin, policy::JobHold},
    text::quote,
    wire::{
        meta::Lean,
        pod::{JobSpec, PodSpec},
    },
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

/// A kind of object that makes Pods.
#[derive(Debug)]
pub struct WorkloadKind {
    pub title: &'static str,
    pub short: &'static str,
    /// The API's path to its group.
    pub prefix: &'static str,
}

pub const WORKLOAD_KINDS: [WorkloadKind; 8] = [
    WorkloadKind { title: "Pod", short: "po", prefix: "/api/v1" },
    WorkloadKind { title: "Job", short: "job", prefix: "/apis/batch/v1" },
    WorkloadKind { title: "CronJob", short: "cj", prefix: "/apis/batch/v1" },
    WorkloadKind { title: "Deployment", short: "deploy", prefix: "/apis/apps/v1" },
    WorkloadKind { title: "StatefulSet", short: "sts", prefix: "/apis/apps/v1" },
    WorkloadKind { title: "DaemonSet", short: "ds", prefix: "/apis/apps/v1" },
    WorkloadKind { title: "ReplicaSet", short: "rs", prefix: "/apis/apps/v1" },
    WorkloadKind { title: "ReplicationController", short: "rc", prefix: "/api/v1" },
];

impl WorkloadKind {
    pub fn api_version(&self) -> &'static str {
        self.prefix.trim_start_matches("/apis/").trim_start_matches("/api/")
    }

    pub fn singular(&self) -> String {
        self.title.to_lowercase()
    }

    pub fn plural(&self) -> String {
        self.singular() + "s"
    }
}

/// What a workload's Pods will be.
pub struct Template {
    pub meta: ObjectMeta,
    pub spec: PodSpec,
    /// What the webhook would say of its labels and annotations, and a Job's own.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Manifest(pub Value);

impl Manifest {
    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.0.pointer(pointer)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn api_version(&self) -> &str {
        self.0["apiVersion"].as_str().unwrap_or_default()
    }

    pub fn group(&self) -> &str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn kind(&self) -> &str {
        self.0["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name").or_else(|| self.text("/metadata/generateName")).unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.text("/metadata/namespace")
    }

    /// For sentences: `Deployment "shop"`.
    pub fn titled(&self) -> String {
        if self.name().is_empty() { self.kind().into() } else { format!("{} {}", self.kind(), quote(self.name())) }
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["annotations"][key].as_str()
    }

    pub fn workload_kind(&self) -> Option<&'static WorkloadKind> {
        WORKLOAD_KINDS.iter().find(|kind| kind.title == self.kind() && kind.api_version() == self.api_version())
    }

    /// `None` unless it is one of the [`WORKLOAD_KINDS`].
    pub fn template(&self) -> Result<Option<Template>, String> {
        let Some(kind) = self.workload_kind() else { return Ok(None) };
        let mut warnings = Vec::new();
        let (meta, spec) = match kind.title {
            "Job" | "CronJob" => {
                let (meta, spec) = self.parts::<JobSpec>(if kind.title == "Job" { "" } else { "/spec/jobTemplate" })?;
                let job = JobView::new(Some(&meta), &spec);
                warnings.extend(lint(&meta).into_iter().chain(job.hold(JobHold::Pods).1));
                (job.pod_meta(), *spec.template.spec.ok_or("it has no Pod template")?)
            }
            "Pod" => self.parts("")?,
            _ => self.parts("/spec/template")?,
        };
        warnings.extend(lint(&meta));
        Ok(Some(Template { meta, spec, warnings }))
    }

    fn parts<S: DeserializeOwned>(&self, root: &str) -> Result<(ObjectMeta, S), String> {
        let at = |field| {
            let pointer = format!("{root}/{field}");
            (self.0.pointer(&pointer).unwrap_or(&Value::Null), pointer[1..].replace('/', "."))
        };
        let ((meta, meta_path), (spec, spec_path)) = (at("metadata"), at("spec"));
        let spec = fields::read::<Option<S>>(spec, &spec_path)?.ok_or_else(|| format!("it has no {spec_path}"))?;
        Ok((fields::read::<Option<_>>(meta, &meta_path)?.unwrap_or_default(), spec))
    }

    /// The Secret or ConfigMap that this is.
    pub fn object(&self) -> Option<DataRef> {
        let kind = Kind::ALL.into_iter().find(|kind| kind.title() == self.kind() && self.group().is_empty())?;
        Some(DataRef::new(kind, self.name()))
    }

    /// For a Job or a Pod, what a check of it would go by. Any other workload's Pods are taken to have no owner.
    pub fn origin(&self) -> Origin {
        let meta = Lean::deserialize(&self.0["metadata"]).map(|meta| meta.0).unwrap_or_default();
        match self.kind() {
            "Job" => Origin::of_job(&meta),
            "Pod" => Origin::of_pod(&meta),
            _ => Origin::of_pod(&ObjectMeta::default()),
        }
    }
}

impl Template {
    pub fn can_be_held(&self) -> bool {
        !names::skipped(&self.meta) && self.spec.node().is_none()
    }
}

/// The items of a list. Anything else has none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
