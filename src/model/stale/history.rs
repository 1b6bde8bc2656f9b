//! What is remembered about one name of a Secret or ConfigMap. [`History`] is also what the ledger stores, so later
//! releases must read it: add fields, and change none.

use crate::model::{Facts, Version};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use std::collections::BTreeMap;

/// A UID in 8 bytes, because the index has one for each reference of each running Pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Uid(u64);

impl Uid {
    /// The hash is stored, so it is FNV-1a and not the standard library's, which may change with the compiler.
    pub fn of(uid: &str) -> Self {
        use std::hash::Hasher;
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(uid.as_bytes());
        Self(hasher.finish())
    }
}

impl std::fmt::Display for Uid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One of the objects that have had a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub uid: Uid,
    pub version: Version,
    pub created: Timestamp,
    /// `None` where only the metadata was seen, and that does not rule it out.
    pub immutable: Option<bool>,
}

impl Incarnation {
    pub fn of(facts: &Facts) -> Self {
        let (uid, version, created) = (Uid::of(&facts.uid), facts.version.clone(), facts.created.unwrap_or_default());
        Self { uid, version, created, immutable: Some(facts.immutable) }
    }

    /// From an object's metadata. That has no `immutable`, but managedFields names every field that was ever set.
    pub fn parse(json: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Meta,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Meta {
            uid: String,
            resource_version: Version,
            creation_timestamp: Time,
            managed_fields: Option<Vec<Manager>>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Manager {
            fields_v1: Option<Fields>,
        }
        #[derive(Deserialize)]
        struct Fields {
            #[serde(rename = "f:immutable")]
            immutable: Option<IgnoredAny>,
        }
        let Object { metadata } = serde_json::from_slice(json).ok()?;
        let mut fields = metadata.managed_fields.into_iter().flatten().filter_map(|entry| entry.fields_v1).peekable();
        let surely_mutable = fields.peek().is_some() && fields.all(|fields| fields.immutable.is_none());
        Some(Self {
            uid: Uid::of(&metadata.uid),
            version: metadata.resource_version,
            created: metadata.creation_timestamp.0,
            immutable: surely_mutable.then_some(false),
        })
    }

    pub fn may_be_immutable(&self) -> bool {
        self.immutable != Some(false)
    }
}

/// What the store has under a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stored {
    Nothing,
    Object(Incarnation),
}

impl Stored {
    pub fn of(facts: Option<&Facts>) -> Self {
        facts.map_or(Stored::Nothing, |facts| Stored::Object(Incarnation::of(facts)))
    }

    pub fn object(&self) -> Option<&Incarnation> {
        match self {
            Stored::Nothing => None,
            Stored::Object(object) => Some(object),
        }
    }

    pub fn uid(&self) -> Option<Uid> {
        self.object().map(|object| object.uid)
    }
}

/// Says that a node may have an old copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// False where the evidence leaves it in doubt.
    pub certain: bool,
    /// Every Pod that was bound to the node by this time, and is still there, is known to keep the copy.
    pub through: Timestamp,
}

/// A Pod that has left the API, or is about to, and that its kubelet may go on running for a long time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lingering {
    pub node: String,
    pub until: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// What was last seen under the name. The marks account for every object before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest: Option<Stored>,
    /// By the name of the node.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub marks: BTreeMap<String, Mark>,
    /// By the Pod's UID.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lingering: BTreeMap<Uid, Lingering>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;
    use serde_json::{Value, json};

    #[test]
    fn an_object_is_surely_mutable_only_if_its_managers_say_so() {
        let (data, immutable) = (json!({"fieldsV1": {"f:data": {}}}), json!({"fieldsV1": {"f:immutable": {}}}));
        for (managers, want) in
            [(json!([data]), Some(false)), (json!([data, immutable]), None), (json!([{}]), None), (Value::Null, None)]
        {
            let metadata =
                json!({"uid": "u", "resourceVersion": "1", "creationTimestamp": at(0), "managedFields": managers});
            let parsed = Incarnation::parse(json!({"metadata": metadata}).to_string().as_bytes());
            assert_eq!(parsed.unwrap().immutable, want, "{managers}");
        }
    }

    #[test]
    fn the_stored_hash_of_a_uid_never_changes() {
        assert_eq!(Uid::of("a"), Uid(0xaf63_dc4c_8601_ec8c));
    }
}
