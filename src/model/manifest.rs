//! Reads a Kubernetes object of any kind, as people write it or as it is stored.

use super::{Facts, Kind, ObjectRef, facts::Question, job::JobView, names};
use k8s_openapi::{
    api::{batch::v1::JobSpec, core::v1::PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::collections::BTreeSet;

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
        let (meta, spec) = match kind.title {
            "Job" | "CronJob" => {
                let root = if kind.title == "Job" { "" } else { "/spec/jobTemplate" };
                let (meta, spec) = self.parts::<JobSpec>(root)?;
                (JobView::new(Some(&meta), &spec).pod_meta(), spec.template.spec.ok_or("it has no Pod template")?)
            }
            "Pod" => self.parts("")?,
            _ => self.parts("/spec/template")?,
        };
        Ok(Some(Template { meta, spec }))
    }

    fn parts<S: DeserializeOwned>(&self, root: &str) -> Result<(ObjectMeta, S), String> {
        fn typed<T: DeserializeOwned>(mut value: Value, pointer: &str) -> Result<T, String> {
            normalise(&mut value, false);
            serde_json::from_slice(value.to_string().as_bytes()).map_err(|error| {
                let cause = error.to_string();
                format!(
                    "in {}: {}",
                    &pointer.replace('/', ".")[1..],
                    cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause)
                )
            })
        }
        let (meta, spec) = (format!("{root}/metadata"), format!("{root}/spec"));
        let at = |pointer: &str| self.0.pointer(pointer).filter(|value| !value.is_null()).cloned();
        let spec_value = at(&spec).ok_or_else(|| format!("it has no {}", &spec.replace('/', ".")[1..]))?;
        Ok((typed(at(&meta).unwrap_or(json!({})), &meta)?, typed(spec_value, &spec)?))
    }

    /// The Secret or ConfigMap that this is.
    pub fn object(&self) -> Option<ObjectRef> {
        let kind = Kind::ALL.into_iter().find(|kind| kind.title() == self.kind() && self.group().is_empty())?;
        Some(ObjectRef::new(kind, self.name()))
    }

    /// The facts of a Secret or ConfigMap, once it is applied.
    pub fn facts(&self, questions: &[Question]) -> Option<Facts> {
        let entries = |fields: &[&str]| -> Value {
            let entries = fields.iter().filter_map(|field| self.0[field].as_object()).flatten();
            entries.map(|(key, value)| (key.clone(), if value.is_null() || value == "" { "" } else { "x" })).collect()
        };
        let annotations = self.0["metadata"]["annotations"].as_object().into_iter().flatten();
        let annotations: Value = annotations
            .filter(|(_, value)| value.is_string())
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        let stored = json!({
            "metadata": {"uid": "", "resourceVersion": "1", "annotations": annotations},
            "type": self.text("/type"),
            "data": entries(&["data", "stringData"]),
            "binaryData": entries(&["binaryData"]),
        });
        Facts::parse(stored.to_string().as_bytes(), questions).ok()
    }

    /// The Secret that a controller will make from this.
    pub fn produces(&self) -> Option<ObjectRef> {
        let name = match (self.group(), self.kind()) {
            ("external-secrets.io", "ExternalSecret") if self.text("/spec/target/creationPolicy") != Some("None") => {
                self.text("/spec/target/name").unwrap_or(self.name())
            }
            ("bitnami.com", "SealedSecret") => self.name(),
            ("cert-manager.io", "Certificate") => self.text("/spec/secretName")?,
            ("", "Service") => self.annotation("service.beta.openshift.io/serving-cert-secret-name")?,
            ("", "Secret" | "ConfigMap") => {
                return self.annotation("replicator.v1.mittwald.de/replicate-from").and(self.object());
            }
            _ => return None,
        };
        Some(ObjectRef::new(Kind::Secret, name))
    }

    /// The tool that waits for this to finish before it applies the ordinary objects.
    pub fn early_hook(&self) -> Option<&'static str> {
        if self.has_phase("argocd.argoproj.io/hook", "PreSync") {
            Some("an Argo CD PreSync hook")
        } else if self.has_phase("helm.sh/hook", "pre-install") {
            Some("a Helm pre-install hook")
        } else {
            self.has_phase("helm.sh/hook", "pre-upgrade").then_some("a Helm pre-upgrade hook")
        }
    }

    fn has_phase(&self, key: &str, phase: &str) -> bool {
        self.annotation(key).is_some_and(|phases| phases.split(',').any(|other| other.trim() == phase))
    }

    /// Why `other` is applied only once this has finished, if that is so on a first install.
    pub fn blocks(&self, other: &Manifest, upgrading: bool) -> Option<String> {
        let is_early =
            |manifest: &Manifest| manifest.early_hook().is_some_and(|hook| upgrading || !hook.contains("pre-upgrade"));
        let order = |manifest: &Manifest| {
            let number = |key| manifest.annotation(key).and_then(|text| text.trim().parse::<i64>().ok());
            let weight = number("helm.sh/hook-weight").filter(|_| is_early(manifest));
            (!is_early(manifest), number("argocd.argoproj.io/sync-wave").or(weight).unwrap_or(0))
        };
        // Helm waits for a hook only if it is a Job or a Pod, and knows nothing of sync waves.
        let waits = matches!(self.kind(), "Job" | "Pod") || !is_early(self);
        let is_other_hook = !is_early(self)
            && (self.annotation("helm.sh/hook").or(self.annotation("argocd.argoproj.io/hook"))).is_some();
        (waits && !is_other_hook && order(other) > order(self)).then(|| match self.early_hook() {
            Some(hook) => format!("this is {hook}, and that is applied only after it has finished"),
            None => "that is in a later Argo CD sync wave".into(),
        })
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
        !names::skipped(&self.meta) && self.spec.node_name.as_deref().unwrap_or_default().is_empty()
    }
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
