//! The calls that only the commands for people make.

pub mod scan;

use crate::{
    cluster::{
        Api, Error,
        client::api::{self, Call, JSON, METADATA, METADATA_LIST, Metadata, Path},
        servers::addresses,
    },
    model::{
        DataRef, Kind,
        manifests::manifest::{Manifest, WorkloadKind},
        names,
        needs::{defaults::Defaults, origin::Owner},
        wire::{pod::Pod, resource::Resource},
    },
};
use http::{Method, header};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::Deployment,
    authorization::v1::{ResourceAttributes, SubjectAccessReview},
    core::v1::Event,
    discovery::v1::EndpointSlice,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};
use std::collections::BTreeSet;

pub async fn workload(api: &Api, kind: &WorkloadKind, namespace: &str, name: &str) -> Result<Manifest, Error> {
    api.json(Call::get("inspect", Path::new(kind.prefix, Some(namespace), &kind.plural()).join(name)))
        .await
        .map(Manifest)
}

pub async fn object_names(api: &Api, namespace: &str, kind: Kind) -> Result<Vec<String>, Error> {
    api.list("inspect", Path::core(Some(namespace), kind.plural()), METADATA_LIST, |item: Metadata| item.metadata.name)
        .await
}

/// Each Secret that has an owner, with its owners.
pub async fn owned_secrets(api: &Api, namespace: &str) -> Result<Vec<(DataRef, Vec<Owner>)>, Error> {
    let owned = |Metadata { metadata }| {
        Some((DataRef::new(Kind::Secret, metadata.name?), metadata.owner_references?.iter().map(Owner::new).collect()))
    };
    api.list("inspect", Path::core(Some(namespace), "secrets"), METADATA_LIST, owned).await
}

pub async fn events(api: &Api, namespace: &str, uid: &str) -> Result<Vec<Event>, Error> {
    let path = Path::core(Some(namespace), "events").query("fieldSelector", format_args!("involvedObject.uid={uid}"));
    api.list("inspect", path, JSON, Some).await
}

pub async fn deployment(api: &Api, namespace: &str, name: &str) -> Result<Deployment, Error> {
    api.json(Call::get("inspect", Path::deployment(namespace, name))).await
}

pub async fn metadata(api: &Api, path: Path) -> Result<ObjectMeta, Error> {
    Ok(api.json::<Metadata>(Call::get("inspect", path).accept(METADATA)).await?.metadata)
}

/// Only what `keep` returns stays in memory.
pub async fn pods<T>(
    api: &Api,
    namespace: &str,
    selector: &str,
    keep: impl FnMut(Pod) -> Option<T>,
) -> Result<Vec<T>, Error> {
    api.list("inspect", Path::core(Some(namespace), "pods").query("labelSelector", selector), JSON, keep).await
}

/// The metadata of the workloads that match a label selector, which may be empty.
pub async fn selected(api: &Api, kind: &WorkloadKind, namespace: &str, selector: &str) -> Result<Vec<Resource>, Error> {
    let path = Path::new(kind.prefix, Some(namespace), &kind.plural()).query("labelSelector", selector);
    api.list("inspect", path, METADATA_LIST, Some).await
}

/// ReplicaSets or ControllerRevisions.
pub async fn revisions(api: &Api, plural: &str, namespace: &str, selector: &str) -> Result<Vec<Value>, Error> {
    api.list(
        "inspect",
        Path::new("/apis/apps/v1", Some(namespace), plural).query("labelSelector", selector),
        JSON,
        Some,
    )
    .await
}

/// Each namespace that has refgate's label, with the label's value.
pub async fn labelled_namespaces(api: &Api) -> Result<Vec<Labelled>, Error> {
    let entry = |Metadata { metadata }| {
        let (mode, defaults) = (names::label(&metadata, names::ENABLED)?.to_owned(), Defaults::read(&metadata));
        let name = metadata.name.filter(|_| metadata.deletion_timestamp.is_none())?;
        Some(Labelled { name, mode, defaults })
    };
    api.list("inspect", Path::core(None, "namespaces").query("labelSelector", names::ENABLED), METADATA_LIST, entry)
        .await
}

#[derive(Default)]
pub struct Labelled {
    pub name: String,
    pub mode: String,
    pub defaults: Defaults,
}

pub async fn may(api: &Api, user: &str, groups: &[&str], action: ResourceAttributes) -> Result<bool, Error> {
    let path = Path::new("/apis/authorization.k8s.io/v1", None, "subjectaccessreviews");
    let review = json!({"spec": {"user": user, "groups": groups, "resourceAttributes": action}});
    let review: SubjectAccessReview = api.json(Call::post("inspect", path, &review)).await?;
    Ok(review.status.is_some_and(|status| status.allowed))
}

pub async fn installations(api: &Api) -> Result<Vec<MutatingWebhookConfiguration>, Error> {
    let is_ours = |configuration: &MutatingWebhookConfiguration| {
        configuration.webhooks.iter().flatten().any(|webhook| webhook.name == "pods.refgate.dev")
    };
    api.list("inspect", Path::webhook_configurations(), JSON, |configuration| Some(configuration).filter(is_ours)).await
}

/// The Pods behind refgate's Service, each with its metrics if they can be read through the API's proxy.
#[derive(Default)]
pub struct Replicas {
    pub ready: Vec<(String, Result<String, Error>)>,
    pub unready: Vec<(String, Result<String, Error>)>,
}

pub async fn replicas(api: &Api, namespace: &str, service: &str) -> Result<Replicas, Error> {
    let slices: Vec<EndpointSlice> = addresses::list_endpoint_slices(api, namespace, service).await?;
    let mut ports = slices.iter().flat_map(|slice| slice.ports.iter().flatten());
    let port = ports.find(|port| port.name.as_deref() == Some("metrics")).and_then(|port| port.port).unwrap_or(8080);
    let mut replicas = Replicas::default();
    let ready = addresses::ready_pods(&slices);
    let all = slices.iter().flat_map(|slice| &slice.endpoints);
    let all = BTreeSet::from_iter(all.filter_map(|endpoint| endpoint.target_ref.as_ref()?.name.clone()));
    for pod in all {
        let path = Path::core(Some(namespace), "pods").join(&format!("{pod}:{port}")).join("proxy").join("metrics");
        let metrics = api.send(Call::get("inspect", path).accept("*/*")).await;
        let group = if ready.contains(&pod) { &mut replicas.ready } else { &mut replicas.unready };
        group.push((pod, metrics.map(|body| String::from_utf8_lossy(&body).into_owned())));
    }
    Ok(replicas)
}

/// The object as the API would store it, and the warnings that came with it.
pub async fn create(
    api: &Api,
    namespace: &str,
    plural: &str,
    object: &Value,
    dry_run: bool,
) -> Result<(Value, Vec<String>), Error> {
    let path = Path::core(Some(namespace), plural);
    let response =
        api.respond(Call::post("inspect", if dry_run { path.query("dryRun", "All") } else { path }, object)).await?;
    let warnings = response
        .headers()
        .get_all(header::WARNING)
        .iter()
        .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    Ok((api::parse(response.body())?, warnings.collect()))
}

pub async fn delete(api: &Api, namespace: &str, plural: &str, name: &str) -> Result<(), Error> {
    let call = Call::write("inspect", Method::DELETE, Path::core(Some(namespace), plural).join(name), JSON, &json!({}));
    api::optional(api.send(call).await).map(drop)
}
