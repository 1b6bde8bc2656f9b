//! Reads a Kubernetes object of any kind, as people write it or as it is stored.

use crate::model::{
    DataRef, Facts, Kind,
    check::{facts::Placeholder, placeholders::Unfilled, producer_kinds::ProducerKind},
    hold::job::{JobHold, JobView},
    names,
    needs::{
        annotations::{AnnotationMatch, lint},
        origin::{ARGO_HOOK, HELM_HOOK, Origin},
    },
    wire::{
        meta::Lean,
        pod::{JobSpec, PodSpec},
        resource::Resource,
    },
};
use k8s_openapi::{
    api::{batch::v1 as batch, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Early,
    Main,
    /// Neither waits for the other stages, unless Helm is told to.
    Unordered,
    /// Such as a PostSync, test or delete hook.
    Late,
}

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
    fn api_version(&self) -> &'static str {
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

    pub fn kind(&self) -> &str {
        self.text("/kind").unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name").or(self.text("/metadata/generateName")).unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.text("/metadata/namespace")
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["annotations"][key].as_str()
    }

    fn group(&self) -> &str {
        self.text("/apiVersion").and_then(|version| version.split_once('/')).map_or("", |(group, _)| group)
    }

    /// `None` for a kind that makes no Pods.
    pub fn template(&self) -> Result<Option<Template>, String> {
        // A custom resource's group has a dot, and its kind may share a name with one of these.
        let is_meant =
            |kind: &&WorkloadKind| kind.title.eq_ignore_ascii_case(self.kind()) && !self.group().contains('.');
        let Some(kind) = WORKLOAD_KINDS.iter().find(is_meant) else { return Ok(None) };
        if kind.title != self.kind() || self.text("/apiVersion") != Some(kind.api_version()) {
            return Err(format!("the API knows this as apiVersion {}, kind {}", kind.api_version(), kind.title));
        }
        let mut warnings = Vec::new();
        let (meta, spec) = match kind.title {
            "Job" | "CronJob" => {
                let root = if kind.title == "Job" { "" } else { "/spec/jobTemplate" };
                let (meta, spec) = self.parts::<JobSpec, batch::JobSpec>(root)?;
                let job = JobView::new(Some(&meta), &spec);
                warnings.extend(lint(&meta).into_iter().chain(job.hold(JobHold::Pods).1));
                (job.pod_meta(), *spec.template.spec.ok_or("it has no Pod template")?)
            }
            "Pod" => self.parts::<_, core::PodSpec>("")?,
            _ => self.parts::<_, core::PodSpec>("/spec/template")?,
        };
        warnings.extend(lint(&meta));
        Ok(Some(Template { meta, spec, warnings }))
    }

    /// The spec has to be a valid `Whole` too: the API would refuse a mistake in a field that refgate does not read.
    fn parts<S: DeserializeOwned, Whole: DeserializeOwned>(&self, root: &str) -> Result<(ObjectMeta, S), String> {
        fn typed<T: DeserializeOwned>(mut value: Value, pointer: &str) -> Result<T, String> {
            normalise(&mut value, false);
            serde_json::from_slice(value.to_string().as_bytes())
                .map_err(|error| format!("in {}: {}", &pointer.replace('/', ".")[1..], without_value(&error)))
        }
        let (meta, spec) = (format!("{root}/metadata"), format!("{root}/spec"));
        let at = |pointer: &str| self.0.pointer(pointer).filter(|value| !value.is_null()).cloned();
        let spec_value = at(&spec).ok_or_else(|| format!("it has no {}", &spec.replace('/', ".")[1..]))?;
        typed::<Whole>(spec_value.clone(), &spec)?;
        Ok((typed(at(&meta).unwrap_or(json!({})), &meta)?, typed(spec_value, &spec)?))
    }

    /// The Secret or ConfigMap that this is.
    pub fn object(&self) -> Option<DataRef> {
        let kind = Kind::ALL.into_iter().find(|kind| kind.title() == self.kind() && self.group().is_empty())?;
        Some(DataRef::new(kind, self.name()))
    }

    /// The facts of a Secret or ConfigMap, once it is applied.
    pub fn facts(&self, matches: &[AnnotationMatch]) -> Option<Facts> {
        let entries = |fields: &[&str]| -> Value {
            let entries = fields.iter().filter_map(|field| self.0[field].as_object()).flatten();
            entries.map(|(key, value)| (key.clone(), if value.is_null() || value == "" { "" } else { "x" })).collect()
        };
        let texts = |field: &str| -> Value {
            let entries = self.0["metadata"][field].as_object().into_iter().flatten();
            Value::Object(
                entries
                    .filter(|(_, value)| value.is_string())
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect(),
            )
        };
        let stored = json!({
            "metadata": {"uid": "", "resourceVersion": "1", "annotations": texts("annotations"), "labels": texts("labels")},
            "type": (self.kind() == "Secret").then(|| self.text("/type").unwrap_or("Opaque")),
            "data": entries(&["data", "stringData"]),
            "binaryData": entries(&["binaryData"]),
        });
        Facts::parse(stored.to_string().as_bytes(), matches).ok()
    }

    fn producer_kind(&self) -> Option<&'static ProducerKind> {
        ProducerKind::named(self.group(), self.kind())
    }

    /// Whether it applies to every namespace.
    pub fn is_cluster_wide(&self) -> bool {
        self.producer_kind().is_some_and(|kind| !kind.namespaced)
    }

    /// The Secrets and ConfigMaps that a controller will make from this, with keys that cannot be known yet.
    pub fn produces(&self) -> Vec<DataRef> {
        if let Some(kind) = self.producer_kind() {
            let producer = Resource::deserialize(&self.0).ok().filter(kind.creates);
            return producer.map(|producer| kind.targets(&producer)).unwrap_or_default();
        }
        if (self.group(), self.kind()) == ("", "Service") {
            let name = self.annotation("service.beta.openshift.io/serving-cert-secret-name");
            return Vec::from_iter(name.map(|name| DataRef::new(Kind::Secret, name)));
        }
        let is_copied =
            |facts: Facts| matches!(facts.placeholder, Some(Placeholder::Unfilled(Unfilled { keys: None, .. })));
        Vec::from_iter(self.object().filter(|_| self.facts(&[]).is_some_and(is_copied)))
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

    /// The tool that waits for this to finish before it applies the ordinary objects.
    pub fn early_hook(&self) -> Option<&'static str> {
        if self.has_phase(ARGO_HOOK, "PreSync") {
            Some("an Argo CD PreSync hook")
        } else if self.has_phase(HELM_HOOK, "pre-install") {
            Some("a Helm pre-install hook")
        } else {
            self.has_phase(HELM_HOOK, "pre-upgrade").then_some("a Helm pre-upgrade hook")
        }
    }

    fn has_phase(&self, key: &str, phase: &str) -> bool {
        self.annotation(key).is_some_and(|phases| phases.split(',').any(|other| other.trim() == phase))
    }

    /// When it is applied. A pre-upgrade hook is not part of a first install, and finds everything there later.
    fn stage(&self, upgrading: bool) -> Stage {
        let helm = |phases: &[&str]| phases.iter().any(|phase| self.has_phase(HELM_HOOK, phase));
        if self.has_phase(ARGO_HOOK, "PreSync") || helm(&["pre-install"]) || (upgrading && helm(&["pre-upgrade"])) {
            Stage::Early
        } else if helm(&["pre-upgrade", "post-install", "post-upgrade"]) {
            Stage::Unordered
        } else if self.has_phase(ARGO_HOOK, "Sync")
            || self.annotation(ARGO_HOOK).or(self.annotation(HELM_HOOK)).is_none()
        {
            Stage::Main
        } else {
            Stage::Late
        }
    }

    /// Why `other` is applied only once this has finished, if that is so.
    pub fn blocks(&self, other: &Manifest, upgrading: bool) -> Option<String> {
        let order = |manifest: &Manifest| {
            let stage = manifest.stage(upgrading);
            let number = |key| manifest.annotation(key).and_then(|text| text.trim().parse::<i64>().ok());
            let weight = number("helm.sh/hook-weight").filter(|_| stage == Stage::Early);
            (stage, number("argocd.argoproj.io/sync-wave").or(weight).unwrap_or(0))
        };
        let (ours, theirs) = (order(self), order(other));
        // Helm waits for a hook only if it is a Job or a Pod. Argo CD waits for any.
        let is_waited_for = matches!(self.kind(), "Job" | "Pod") || self.annotation(ARGO_HOOK).is_some();
        match (ours.0, theirs.0) {
            _ if theirs <= ours => None,
            (Stage::Early, _) if is_waited_for => {
                Some(format!("this is {}, and that is applied only after it has finished", self.early_hook()?))
            }
            (Stage::Main, Stage::Main) => Some("that is in a later Argo CD sync wave".into()),
            (Stage::Main, Stage::Late) => Some("that is a hook that runs later, or not at all".into()),
            _ => None,
        }
    }

    /// Every word in a workload's containers and volumes, to tell whether it knows of a name.
    pub fn words(&self) -> BTreeSet<&str> {
        fn collect<'a>(value: &'a Value, words: &mut BTreeSet<&'a str>) {
            match value {
                Value::String(text) => {
                    words.extend(text.split(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c)))
                }
                Value::Array(items) => items.iter().for_each(|item| collect(item, words)),
                Value::Object(map) => {
                    let telling = |key: &str| {
                        !["metadata", "selector", "affinity", "serviceAccountName", "serviceAccount"].contains(&key)
                    };
                    map.iter().filter(|(key, _)| telling(key)).for_each(|(_, value)| collect(value, words));
                }
                _ => {}
            }
        }
        let mut words = BTreeSet::new();
        collect(&self.0["spec"], &mut words);
        words
    }
}

impl Template {
    pub fn can_be_held(&self) -> bool {
        !names::skipped(&self.meta) && self.spec.node().is_none()
    }
}

/// serde's message without the value that it quotes, which may be a credential, and without its position.
fn without_value(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    let (found, expected) = message.rsplit_once(", expected ").unwrap_or((message, "something else"));
    format!("{}, expected {expected}", found.split(['"', '`']).next().unwrap_or_default().trim_end())
}

/// The API takes nulls anywhere, and a number where a quantity goes. The typed structs take neither.
fn normalise(value: &mut Value, is_quantity: bool) {
    match value {
        Value::Number(number) if is_quantity => *value = json!(number.to_string()),
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(|item| normalise(item, is_quantity));
        }
        Value::Object(map) => {
            map.retain(|_, item| !item.is_null());
            for (key, item) in map {
                normalise(
                    item,
                    is_quantity || ["resources", "sizeLimit", "divisor", "overhead"].contains(&key.as_str()),
                );
            }
        }
        _ => {}
    }
}
