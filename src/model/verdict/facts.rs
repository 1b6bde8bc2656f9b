//! What refgate knows about a Secret or ConfigMap. There is no field that could hold a value.

use crate::model::{
    ResourceRef, Version,
    needs::{annotations::AnnotationMatch, catalog::Catalog, origin::Owner},
    rollout::{
        declared::{Declared, Signs},
        placeholders::{self, Content, Unfilled},
    },
    wire::{Unparseable, refs::is_object_name, resource::Writes},
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use serde::{Deserialize, Deserializer, de};
use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

/// Each producer that it names costs a read, and anyone who can write the object can add names.
const MOST_NAMED: usize = 8;

#[derive(Clone, Debug)]
pub struct Facts {
    pub uid: String,
    pub version: Version,
    pub created: Option<Timestamp>,
    /// When it was deleted, if a finalizer keeps it.
    pub deleted: Option<Timestamp>,
    pub immutable: bool,
    pub keys: BTreeMap<String, Key>,
    pub placeholder: Option<Placeholder>,
    /// The producers that its labels, annotations and field managers name.
    pub named: Vec<ResourceRef>,
    pub owners: Vec<Owner>,
    pub writes: Writes,
    /// The size of the JSON that this was made from.
    pub source_bytes: usize,
    /// About how much memory it takes.
    pub bytes: usize,
    /// The matches that came out true. Annotations can hold a copy of the data, so they are not kept.
    pub answered: BTreeSet<AnnotationMatch>,
    /// The reader's claim on the memory that this takes, which ends with it.
    pub _claim: Option<Arc<dyn fmt::Debug + Send + Sync>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub empty: bool,
    /// In a ConfigMap's `binaryData`, which volumes read and env does not.
    pub binary: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placeholder {
    Unfilled(Unfilled),
    BlankKey(&'static str),
}

impl Facts {
    pub fn parse(json: &[u8], matches: &[AnnotationMatch], producers: Declared) -> Result<Facts, Unparseable> {
        let Wire { metadata, secret_type, immutable, data, binary_data } = serde_json::from_slice(json)?;
        let keys_of = |map: Option<BTreeMap<String, IsEmpty>>, binary| {
            map.into_iter().flatten().map(move |(name, IsEmpty(empty))| (name, Key { empty, binary }))
        };
        let keys: BTreeMap<_, _> = keys_of(binary_data, true).chain(keys_of(data, false)).collect();
        let annotations = metadata.annotations.unwrap_or_default();
        let standard_keys: &[&str] = match secret_type.as_deref() {
            Some("kubernetes.io/tls") => &["tls.crt", "tls.key"],
            Some("kubernetes.io/service-account-token") => &["token"],
            _ => &[],
        };
        let annotation = |key: &str| annotations.get(key).map(|value| &*value.0);
        let has_value = |key: &str| keys.get(key).is_some_and(|key| !key.empty);
        let owners: Vec<_> = metadata.owner_references.iter().flatten().take(MOST_NAMED).map(Owner::new).collect();
        let marks = Signs { annotation: &annotation, labels: &metadata.labels, writes: &metadata.managed_fields };
        let content = Content {
            is_secret: secret_type.is_some(),
            is_empty: keys.values().all(|key| key.empty),
            has_value: &has_value,
        };
        let blank_key = standard_keys.iter().find(|key| !has_value(key)).map(|key| Placeholder::BlankKey(key));
        let placeholder = placeholders::unfilled(&marks, &content).map(Placeholder::Unfilled).or(blank_key);
        let mut named = producers.named_by(&marks);
        named.truncate(MOST_NAMED);
        let is_true =
            |(name, expected): &&AnnotationMatch| annotation(name).is_some_and(|value| expected.is_met_by(value));
        Ok(Facts {
            uid: metadata.uid,
            version: metadata.resource_version,
            created: metadata.creation_timestamp.map(|time| time.0),
            deleted: metadata.deletion_timestamp.map(|time| time.0),
            immutable: immutable.unwrap_or(false),
            answered: matches.iter().filter(is_true).cloned().collect(),
            bytes: weigh(&keys, &metadata.managed_fields, &owners),
            keys,
            placeholder,
            named,
            owners,
            writes: metadata.managed_fields,
            source_bytes: json.len(),
            _claim: None,
        })
    }

    /// The producers that its metadata points to.
    pub fn producers(&self, catalog: &Catalog) -> Vec<ResourceRef> {
        let owners = self.owners.iter().filter(|owner| is_object_name(&owner.name));
        let owners =
            owners.filter_map(|owner| Some(catalog.producer(&owner.group, &owner.kind)?.of.named(&owner.name)));
        owners.chain(self.named.iter().cloned()).collect()
    }

    /// When its content was last written, as far as can be told.
    pub fn filled(&self) -> Option<Timestamp> {
        self.writes.latest(|write| write.owns_data).filter(|_| self.keys.values().any(|key| !key.empty))
    }

    pub fn last_written(&self) -> Option<Timestamp> {
        self.writes.latest(|_| true).or(self.created)
    }
}

fn weigh(keys: &BTreeMap<String, Key>, writes: &Writes, owners: &[Owner]) -> usize {
    /// For a string's header, its allocation and its place in a tree.
    const EACH: usize = 96;
    let texts = keys.keys().chain(writes.all.iter().map(|write| &write.manager));
    let owners =
        owners.iter().map(|it| it.group.len() + it.version.len() + it.kind.len() + it.name.len() + it.uid.len());
    1024 + texts.map(|text| text.len() + EACH).sum::<usize>() + owners.sum::<usize>()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wire<'a> {
    #[serde(borrow)]
    metadata: WireMeta<'a>,
    #[serde(rename = "type")]
    secret_type: Option<String>,
    immutable: Option<bool>,
    data: Option<BTreeMap<String, IsEmpty>>,
    binary_data: Option<BTreeMap<String, IsEmpty>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireMeta<'a> {
    uid: String,
    resource_version: Version,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    #[serde(borrow)]
    annotations: Option<BTreeMap<String, Text<'a>>>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    owner_references: Option<Vec<OwnerReference>>,
    #[serde(default)]
    managed_fields: Writes,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Looks at a value without copying it.
struct IsEmpty(bool);

impl<'de> Deserialize<'de> for IsEmpty {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = IsEmpty;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_str<E>(self, value: &str) -> Result<IsEmpty, E> {
                Ok(IsEmpty(value.is_empty()))
            }

            fn visit_unit<E>(self) -> Result<IsEmpty, E> {
                Ok(IsEmpty(true))
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::needs::annotations::Expected;
    use serde_json::json;

    #[test]
    fn neither_facts_nor_errors_hold_a_value() {
        let metadata = json!({"uid": "u", "resourceVersion": "1", "annotations": {"copy": "MARKED"}});
        let good = json!({"metadata": metadata, "data": {"a": "MARKED", "b": "", "c": null}}).to_string();
        let facts =
            Facts::parse(good.as_bytes(), &[("copy".into(), Expected::Exactly("other".into()))], Declared::default())
                .unwrap();
        assert!(!format!("{facts:?}").contains("MARKED"));
        assert_eq!(facts.keys.values().map(|key| key.empty).collect::<Vec<_>>(), [false, true, true]);

        let wrong_types =
            [json!({"metadata": metadata, "data": "MARKED"}), json!({"immutable": "MARKED"}), json!("MARKED")];
        for bad in wrong_types.iter().map(ToString::to_string).chain([good[..good.len() - 2].to_owned()]) {
            let error = Facts::parse(bad.as_bytes(), &[], Declared::default()).unwrap_err();
            assert!(!format!("{error} {error:?}").contains("MARKED"));
        }
    }
}
