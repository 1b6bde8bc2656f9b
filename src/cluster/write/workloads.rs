//! Reads, watches and writes held Pods and Jobs.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, JSON_PATCH, METADATA, Path},
            watch::{self, Event},
        },
        scope::Scope,
        servers::cache::Seen,
    },
    model::{
        Version,
        hold::{
            unconfirmed::Unconfirmed,
            workload::{HeldKind, HeldWorkload, Identity},
        },
        names,
        verdict::clearance::Clearance,
        wire::pod::{Job, Pod},
    },
};
use futures::Stream;
use http::Method;
use json_patch::Patch;
use k8s_openapi::api::core::v1::PodSchedulingGate;
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeSet;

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

fn within<K>(api: &Api, scope: &Scope) -> kube::Api<K>
where
    K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
{
    scope.namespace().map_or_else(|| kube::Api::all(api.client()), |name| kube::Api::namespaced(api.client(), name))
}

fn outside(namespaces: &BTreeSet<String>) -> Vec<String> {
    namespaces.iter().map(|name| format!("metadata.namespace!={name}")).collect()
}

pub fn watch_unscheduled_pods(api: &Api, scope: &Scope) -> impl Stream<Item = Event<Pod>> + Send + use<> {
    watch::objects(within(api, scope), watch::config().fields(UNSCHEDULED))
}

/// The API server applies the selectors, so this brings nothing unless a Pod there has refgate's label.
pub fn watch_labelled_pods(
    api: &Api,
    scope: &Scope,
    except: &BTreeSet<String>,
) -> impl Stream<Item = Event<Pod>> + Send + use<> {
    watch::objects(within(api, scope), watch::config().labels(names::HELD).fields(&outside(except).join(",")))
}

pub fn watch_unconfirmed_pods(api: &Api, scope: &Scope) -> impl Stream<Item = Event<Pod>> + Send + use<> {
    watch::objects(within(api, scope), watch::config().labels(names::UNCONFIRMED).fields("status.phase=Running"))
}

/// Those that are running, or are about to.
pub async fn unconfirmed_pods(api: &Api, namespace: Option<&str>) -> Result<Vec<Unconfirmed>, Error> {
    let path = collection(HeldKind::Pod, namespace).query("labelSelector", names::UNCONFIRMED);
    api.list("list_pods", path, JSON, |pod| Unconfirmed::of(&pod)).await
}

pub fn watch_all_jobs(api: &Api, scope: &Scope) -> impl Stream<Item = Event<Job>> + Send + use<> {
    watch::objects(within(api, scope), watch::config())
}

pub fn watch_held_jobs(api: &Api, scope: &Scope) -> impl Stream<Item = Event<Job>> + Send + use<> {
    watch::objects(within(api, scope), watch::config().labels(names::HELD))
}

/// The Pods that have refgate's gate and not its label.
pub async fn unlabelled_pods(api: &Api, scope: &Scope, except: &BTreeSet<String>) -> Result<Vec<HeldWorkload>, Error> {
    let fields = [vec![UNSCHEDULED.into()], outside(except)].concat().join(",");
    let path = collection(HeldKind::Pod, scope.namespace()).query("fieldSelector", fields);
    let path = path.query("labelSelector", format_args!("!{}", names::HELD));
    api.list("list_pods", path, JSON, |pod| HeldWorkload::from_pod(&pod)).await
}

/// Everything of one kind that is held, with or without its label.
pub async fn list_held(api: &Api, kind: HeldKind, namespace: Option<&str>) -> Result<Vec<HeldWorkload>, Error> {
    match kind {
        HeldKind::Pod => {
            let path = collection(kind, namespace).query("fieldSelector", UNSCHEDULED);
            api.list("list_pods", path, JSON, |pod| HeldWorkload::from_pod(&pod).filter(HeldWorkload::is_held)).await
        }
        HeldKind::Job => jobs(api, namespace, HeldWorkload::is_held).await,
    }
}

/// The Jobs that have a mark of refgate's or a condition that is still `False`, and are `wanted`.
pub async fn jobs(
    api: &Api,
    namespace: Option<&str>,
    wanted: fn(&HeldWorkload) -> bool,
) -> Result<Vec<HeldWorkload>, Error> {
    let keep = |job: Job| HeldWorkload::from_job(&job).filter(wanted);
    api.list("list_jobs", collection(HeldKind::Job, namespace), JSON, keep).await
}

/// Pods that have gone to a node with refgate's label still on them or, unless `labelled_only`, its condition `False`.
pub async fn untidy_pods(api: &Api, scope: &Scope, labelled_only: bool) -> Result<Vec<HeldWorkload>, Error> {
    let path = collection(HeldKind::Pod, scope.namespace()).query("fieldSelector", "spec.nodeName!=");
    let path = if labelled_only { path.query("labelSelector", names::HELD) } else { path };
    api.list("list_pods", path, JSON, |pod| HeldWorkload::from_pod(&pod)).await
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

pub async fn patch(api: &Api, id: &Identity, patch: &Patch) -> Result<Version, Error> {
    written(api, Call::write("patch", Method::PATCH, path(id), JSON_PATCH, patch)).await
}

/// Fails unless it is still that very Pod, at that version.
pub async fn delete(api: &Api, id: &Identity, version: &Version) -> Result<(), Error> {
    let options = json!({"preconditions": {"uid": id.uid, "resourceVersion": version}});
    api.send(Call::write("delete", Method::DELETE, path(id), JSON, &options)).await.map(drop)
}

#[derive(Debug, thiserror::Error)]
pub enum ReleaseError {
    #[error(transparent)]
    Api(#[from] Error),
    #[error("another admission webhook {0}")]
    Undone(&'static str),
}

/// Lets it go, and returns its new version. The API's success is not enough, because a webhook can undo the change.
pub async fn release(
    api: &Api,
    workload: &HeldWorkload,
    clearance: Option<&Clearance>,
    dry_run: bool,
) -> Result<Version, ReleaseError> {
    #[derive(Deserialize)]
    struct Released {
        metadata: Seen,
        spec: Spec,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Spec {
        scheduling_gates: Vec<PodSchedulingGate>,
        suspend: bool,
    }
    let patch = workload.release(clearance);
    let send = async |dry_run| {
        let path = if dry_run { path(&workload.id).query("dryRun", "All") } else { path(&workload.id) };
        let Released { metadata, spec } =
            api.json(Call::write("patch", Method::PATCH, path, JSON_PATCH, &patch)).await?;
        if spec.scheduling_gates.iter().any(|gate| gate.name == names::GATE) {
            Err(ReleaseError::Undone("puts the scheduling gate back"))
        } else if spec.suspend && workload.is_held() {
            Err(ReleaseError::Undone("suspends the Job again"))
        } else {
            Ok(metadata.resource_version)
        }
    };
    // A Job that stayed suspended but lost its marks would no longer be known as refgate's, and never be resumed.
    if workload.id.kind == HeldKind::Job && workload.is_held() && !dry_run {
        send(true).await?;
    }
    send(dry_run).await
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
        entry["lastTransitionTime"] = json!(format!("{:.0}", api.clock.now()));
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
        metadata: Seen,
    }
    Ok(api.json::<Written>(call.accept(METADATA)).await?.metadata.resource_version)
}
