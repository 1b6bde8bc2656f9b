//! Finds and removes the objects that gate new Pods: the fallback policy, and the webhook configuration.

use crate::{
    cluster::{
        Api, Error,
        client::api::{self, Call, JSON, METADATA, Metadata, Path},
        read::served::Discovery,
    },
    model::{ResourceType, needs::catalog::Served},
};
use http::Method;
use serde_json::json;

/// The policy's binding and then the policy, in the version that the cluster prefers. It is empty where they are not
/// served.
pub async fn policy_resources(api: &Api) -> Result<Vec<Served>, Error> {
    let resource =
        |plural| ResourceType { namespaced: false, ..ResourceType::namespaced("admissionregistration.k8s.io", plural) };
    Discovery::new(["mutatingadmissionpolicybindings", "mutatingadmissionpolicies"].map(resource).into()).ask(api).await
}

pub async fn exists(api: &Api, collection: Path, name: &str) -> Result<bool, Error> {
    Ok(api::optional(api.send(Call::get("inspect", collection.join(name)).accept(METADATA)).await)?.is_some())
}

/// Whether the webhook configuration has the marks of a tool that makes again what is deleted.
pub async fn is_synced(api: &Api, name: &str) -> Result<bool, Error> {
    let call = Call::get("inspect", Path::webhook_configurations().join(name)).accept(METADATA);
    let Metadata { metadata } = api.json(call).await?;
    let mut keys = metadata.labels.iter().chain(&metadata.annotations).flat_map(|map| map.keys());
    let mut managers = metadata.managed_fields.iter().flatten().filter_map(|entry| entry.manager.as_deref());
    Ok(keys.any(|key| key.contains("argocd.argoproj.io/") || key.contains(".toolkit.fluxcd.io/"))
        || managers.any(|manager| manager == "argocd-controller"))
}

/// Returns false where there was no such object.
pub async fn delete(api: &Api, collection: Path, name: &str, dry_run: bool) -> Result<bool, Error> {
    let options = if dry_run { json!({"dryRun": ["All"]}) } else { json!({}) };
    let call = Call::write("uninstall", Method::DELETE, collection.join(name), JSON, &options);
    Ok(api::optional(api.send(call).await)?.is_some())
}
