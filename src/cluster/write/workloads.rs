//! Reads, watches and writes held Pods and Jobs.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, JSON_PATCH, METADATA, Path},
            watch::{self, Event},
        },
    },
    model::{
        Version, fingerprint,
        hold::workload::{HeldKind, HeldWorkload, Identity},
        names, text,
        wire::pod::{Job, Pod},
    },
};
use futures::Stream;
use http::{Method, StatusCode};
use json_patch::Patch;
use serde::Deserialize;
use serde_json::json;

/// A gated Pod cannot be on a node. Unlike the label, nobody can take that away.
const UNSCHEDULED: &str = "spec.nodeName=";

pub fn collection(kind: HeldKind, namespace: Option<&str>) -> Path {
    match kind {
        HeldKind::Pod => Path::core(namespace, "pods"),
        HeldKind::Job => Path::new("/apis/batch/v1", namespace, "jobs"),
    }
}

fn path(id: &Identity) -> Path {
    collection(id.kind, Some(&id.namespace)).join(&id.name)
}

pub fn watch_unscheduled_pods(api: &Api, namespace: Option<&str>) -> impl Stream<Item = Event<Pod>> + Send + use<> {
    let pods = namespace.map_or_else(|| kube::Api::all(api.client()), |name| kube::Api::namespaced(api.client(), name));
    watch::objects(pods, watch::config().fields(UNSCHEDULED))
}

pub fn watch_held_jobs(api: &Api, namespace: Option<&str>) -> impl Stream<Item = Event<Job>> + Send + use<> {
    let jobs = namespace.map_or_else(|| kube::Api::all(api.client()), |name| kube::Api::namespaced(api.client(), name));
    watch::objects(jobs, watch::config().labels(names::HELD))
}

/// Everything of one kind that is held, with or without its label.
pub async fn list_held(api: &Api, kind: HeldKind, namespace: Option<&str>) -> Result<Vec<HeldWorkload>, Error> {
    match kind {
        HeldKind::Pod => held_pods(api, namespace, |_| true).await,
        HeldKind::Job => {
            let keep = |job: Job| HeldWorkload::from_job(&job).filter(HeldWorkload::is_held);
            api.list("list_jobs", collection(kind, namespace), JSON, keep).await
        }
    }
}

pub async fn held_pods(
    api: &Api,
    namespace: Option<&str>,
    wanted: impl Fn(&Pod) -> bool,
) -> Result<Vec<HeldWorkload>, Error> {
    let path = collection(HeldKind::Pod, namespace).query("fieldSelector", UNSCHEDULED);
    api.list("list_pods", path, JSON, |pod| HeldWorkload::from_pod(&pod).filter(|held| held.is_held() && wanted(&pod)))
        .await
}

/// `None` where it has none of refgate's marks.
pub async fn get(api: &Api, kind: HeldKind, namespace: &str, name: &str) -> Result<Option<HeldWorkload>, Error> {
    let body = api.send(Call::get("refresh", collection(kind, Some(namespace)).join(name))).await?;
    Ok(match kind {
        HeldKind::Pod => HeldWorkload::from_pod(&api::parse(&body)?),
        HeldKind::Job => HeldWorkload::from_job(&api::parse(&body)?),
    })
}

/// That very object as it is stored now. `None` where it is gone, or has none of refgate's marks.
pub async fn refresh(api: &Api, id: &Identity) -> Result<Option<HeldWorkload>, Error> {
    let found = api::optional(get(api, id.kind, &id.namespace, &id.name).await)?;
    Ok(found.flatten().filter(|workload| workload.id.uid == id.uid))
}

pub async fn patch(api: &Api, id: &Identity, patch: &Patch, dry_run: bool) -> Result<Version, Error> {
    let path = if dry_run { path(id).query("dryRun", "All") } else { path(id) };
    written(api, Call::write("patch", Method::PATCH, path, JSON_PATCH, patch)).await
}

pub struct Condition<'a> {
    pub ready: bool,
    pub reason: &'a str,
    pub message: &'a str,
    /// Whether `ready` differs from what the condition says now.
    pub transition: bool,
}

/// With a `guard`, it fails unless the object is still at that version.
pub async fn set_condition(
    api: &Api,
    id: &Identity,
    guard: Option<&Version>,
    condition: Condition<'_>,
) -> Result<Version, Error> {
    let status = if condition.ready { "True" } else { "False" };
    let mut entry =
        json!({"type": names::CONDITION, "status": status, "reason": condition.reason, "message": condition.message});
    if condition.transition {
        entry["lastTransitionTime"] = json!(now());
    }
    let mut patch = json!({"metadata": {"uid": id.uid}, "status": {"conditions": [entry]}});
    if let Some(version) = guard {
        patch["metadata"]["resourceVersion"] = json!(version);
    }
    let content_type = "application/strategic-merge-patch+json";
    written(api, Call::write("condition", Method::PATCH, path(id).join("status"), content_type, &patch)).await
}

async fn written(api: &Api, call: Call) -> Result<Version, Error> {
    #[derive(Deserialize)]
    struct Written {
        metadata: crate::cluster::servers::cache::Seen,
    }
    Ok(api.json::<Written>(call.accept(METADATA)).await?.metadata.resource_version)
}

/// An Event. Its name comes from its content, so writing it twice, even from two replicas, makes one.
#[derive(Clone, Debug)]
pub struct EventDraft {
    pub about: Identity,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// Tells apart Events that say the same.
    pub occasion: Option<Version>,
}

impl EventDraft {
    pub fn new(about: &Identity, warning: bool, reason: &'static str, message: String) -> Self {
        Self { about: about.clone(), warning, reason, message, occasion: None }
    }

    pub fn fingerprint(&self) -> u64 {
        fingerprint((&self.about.uid, self.reason, &self.message, &self.occasion))
    }

    /// In the core API: `events.k8s.io` refuses a message of more than 1 kB.
    pub async fn record(&self, api: &Api) -> Result<(), Error> {
        let Identity { kind, namespace, name, uid } = &self.about;
        let stem = text::shorten(name, 200);
        let api_version = if *kind == HeldKind::Job { "batch/v1" } else { "v1" };
        let event = json!({
            "metadata": {"name": format!("{}.{:016x}", stem.trim_end_matches(['.', '-']), self.fingerprint())},
            "involvedObject": {"apiVersion": api_version, "kind": kind.title(), "namespace": namespace, "name": name, "uid": uid},
            "type": if self.warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "message": self.message,
            "source": {"component": "refgate"},
            "firstTimestamp": now(),
            "lastTimestamp": now(),
            "count": 1,
        });
        match api.send(Call::post("event", Path::core(Some(namespace), "events"), &event).accept(METADATA)).await {
            Err(error) if !error.is(StatusCode::CONFLICT) => Err(error),
            _ => Ok(()),
        }
    }
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
