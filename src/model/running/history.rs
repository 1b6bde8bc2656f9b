//! Who last wrote each key of a Secret or ConfigMap, and when. There is no field that could hold a value.
//!
//! The API keeps one time for each field manager, and moves it whenever that manager changes any field. So the time
//! says the more about a key, the less else its manager owns.

use crate::model::{Facts, rollout::declared::Declared, wire::Unparseable};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, de::IgnoredAny};
use std::{collections::BTreeMap, sync::Arc};

/// kubectl rewrites this copy of the manifest only because something else has changed.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Debug)]
pub struct WriteHistory {
    pub facts: Arc<Facts>,
    pub writers: Vec<Writer>,
}

#[derive(Debug)]
pub struct Writer {
    pub manager: String,
    pub time: Timestamp,
    pub keys: Vec<String>,
    /// It also owns something that no container reads, such as a label.
    pub owns_metadata: bool,
    /// A server-side apply also moves the time when it only removes a field, which leaves no other trace.
    pub is_apply: bool,
}

impl WriteHistory {
    pub fn parse(json: &[u8], producers: Declared) -> Result<Self, Unparseable> {
        let Wire { metadata } = serde_json::from_slice(json)?;
        let writers = metadata.managed_fields.into_iter().flatten().filter_map(Entry::into_writer).collect();
        Ok(Self { facts: Arc::new(Facts::parse(json, &[], producers)?), writers })
    }
}

#[derive(Deserialize)]
struct Wire {
    metadata: WireMeta,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireMeta {
    managed_fields: Option<Vec<Entry>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    manager: String,
    operation: String,
    time: Option<Time>,
    fields_v1: Fields,
}

/// Each field is `f:NAME`, and `.` stands for the map itself.
type FieldSet = BTreeMap<String, IgnoredAny>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:data")]
    data: FieldSet,
    #[serde(rename = "f:binaryData")]
    binary_data: FieldSet,
    /// A server-side apply owns a Secret's keys under the name by which it sent them.
    #[serde(rename = "f:stringData")]
    string_data: FieldSet,
    #[serde(rename = "f:immutable")]
    immutable: Option<IgnoredAny>,
    #[serde(rename = "f:metadata")]
    metadata: BTreeMap<String, FieldSet>,
}

impl Entry {
    fn into_writer(self) -> Option<Writer> {
        let Fields { data, binary_data, string_data, immutable, metadata } = self.fields_v1;
        let fields = data.keys().chain(binary_data.keys()).chain(string_data.keys());
        let can_change_alone = |field: &String| field != "." && field.strip_prefix("f:") != Some(LAST_APPLIED);
        Some(Writer {
            manager: self.manager,
            time: self.time?.0,
            keys: fields.filter_map(|field| field.strip_prefix("f:")).map(Into::into).collect(),
            owns_metadata: immutable.is_some() || metadata.values().flat_map(FieldSet::keys).any(can_change_alone),
            is_apply: self.operation == "Apply",
        })
    }
}
