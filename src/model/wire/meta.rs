//! Reads metadata without the fields that each entry of its managedFields lists.
//!
//! They are the larger half of a new Pod. Their content is also up to whoever writes the object, and as a tree of
//! values it can take a hundred times its size as text.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta, OwnerReference, Time};
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;

/// For `#[serde(with = "Meta")]` on an [`ObjectMeta`].
#[derive(Deserialize)]
#[serde(remote = "ObjectMeta", rename_all = "camelCase")]
pub struct Meta {
    name: Option<String>,
    generate_name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    deletion_grace_period_seconds: Option<i64>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    owner_references: Option<Vec<OwnerReference>>,
    #[serde(default, deserialize_with = "without_fields")]
    managed_fields: Option<Vec<ManagedFieldsEntry>>,
    #[serde(skip)]
    finalizers: Option<Vec<String>>,
    #[serde(skip)]
    generation: Option<i64>,
    #[serde(skip)]
    self_link: Option<String>,
}

/// The same, for where it may be absent.
#[derive(Clone, Debug, Deserialize)]
pub struct Lean(#[serde(with = "Meta")] pub ObjectMeta);

fn without_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<ManagedFieldsEntry>>, D::Error> {
    #[derive(Deserialize)]
    struct Entry {
        manager: Option<String>,
        operation: Option<String>,
        time: Option<Time>,
        subresource: Option<String>,
    }
    let entry = |Entry { manager, operation, time, subresource }| ManagedFieldsEntry {
        manager,
        operation,
        time,
        subresource,
        ..Default::default()
    };
    Ok(Option::<Vec<Entry>>::deserialize(deserializer)?.map(|entries| entries.into_iter().map(entry).collect()))
}
