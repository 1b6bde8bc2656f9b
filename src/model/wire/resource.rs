//! An object of any kind: a producer, the owner of a Pod, or something that `wait-for` names.
//!
//! Anyone can define a kind, so a field may be absent or of any type. Each such field reads as absent.

use crate::model::{
    Version,
    wire::size::{DEEPEST, JsonSize},
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::Value;

/// As a tree, a value can take a hundred times its size as text. A large Deployment has a few thousand.
pub const MOST_VALUES: usize = 20_000;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resource {
    pub metadata: ResourceMeta,
    pub spec: Value,
    pub status: Value,
    /// About how many values it has, if it was parsed.
    #[serde(skip)]
    pub values: usize,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceMeta {
    pub name: String,
    pub namespace: Option<String>,
    pub uid: String,
    pub resource_version: Option<Version>,
    pub generation: i64,
    pub creation_timestamp: Option<Time>,
    pub deletion_timestamp: Option<Time>,
    pub labels: Value,
    pub annotations: Value,
    pub owner_references: Option<Vec<OwnerReference>>,
    pub managed_fields: Writes,
}

/// Who wrote an object and when, from its `managedFields`.
#[derive(Clone, Debug, Default)]
pub struct Writes {
    /// Without those to a subresource.
    pub all: Vec<Write>,
    /// When the status last changed, on the same clock as the others.
    pub status: Option<Timestamp>,
}

/// Its time is in whole seconds, and moves whenever the manager changes any field, even a label.
#[derive(Clone, Debug, Default)]
pub struct Write {
    pub manager: String,
    pub time: Option<Timestamp>,
    /// It is a server-side apply.
    pub is_apply: bool,
    /// Only whoever sends a whole workload writes its selector.
    pub owns_selector: bool,
    /// It has written the annotation that Helm's library puts on all that it installs.
    pub owns_helm_mark: bool,
    pub owns_spec: bool,
    pub owns_template: bool,
    pub owns_data: bool,
    pub owns_labels_or_annotations: bool,
}

impl<'de> Deserialize<'de> for Writes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Entry {
            manager: String,
            operation: String,
            time: Option<Time>,
            subresource: String,
            fields_v1: Fields,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields {
            #[serde(rename = "f:spec")]
            spec: Option<Inner>,
            #[serde(rename = "f:metadata")]
            metadata: Inner,
            #[serde(rename = "f:data")]
            data: Option<IgnoredAny>,
            #[serde(rename = "f:stringData")]
            string_data: Option<IgnoredAny>,
            #[serde(rename = "f:binaryData")]
            binary_data: Option<IgnoredAny>,
        }
        #[derive(Default, Deserialize)]
        struct Inner {
            #[serde(rename = "f:template")]
            template: Option<IgnoredAny>,
            #[serde(rename = "f:jobTemplate")]
            job_template: Option<IgnoredAny>,
            #[serde(rename = "f:labels")]
            labels: Option<IgnoredAny>,
            #[serde(rename = "f:annotations")]
            annotations: Option<Annotations>,
            #[serde(rename = "f:selector")]
            selector: Option<IgnoredAny>,
        }
        #[derive(Deserialize)]
        struct Annotations {
            #[serde(rename = "f:meta.helm.sh/release-name")]
            helm_mark: Option<IgnoredAny>,
        }
        let mut writes = Self::default();
        for entry in Option::<Vec<Entry>>::deserialize(deserializer)?.into_iter().flatten() {
            let (time, fields) = (entry.time.map(|time| time.0), entry.fields_v1);
            match entry.subresource.as_str() {
                "" => writes.all.push(Write {
                    manager: entry.manager,
                    time,
                    is_apply: entry.operation == "Apply",
                    owns_selector: fields.spec.as_ref().is_some_and(|spec| spec.selector.is_some()),
                    owns_helm_mark: fields.metadata.annotations.as_ref().is_some_and(|all| all.helm_mark.is_some()),
                    owns_spec: fields.spec.is_some(),
                    owns_template: fields.spec.is_some_and(|spec| spec.template.or(spec.job_template).is_some()),
                    owns_data: fields.data.or(fields.string_data).or(fields.binary_data).is_some(),
                    owns_labels_or_annotations: fields.metadata.labels.is_some()
                        || fields.metadata.annotations.is_some(),
                }),
                "status" => writes.status = writes.status.max(time),
                _ => {}
            }
        }
        Ok(writes)
    }
}

impl Writes {
    pub fn latest(&self, wanted: impl Fn(&Write) -> bool) -> Option<Timestamp> {
        self.all.iter().filter(|write| wanted(write)).filter_map(|write| write.time).max()
    }
}

/// One entry of `status.conditions`.
#[derive(Clone, Copy)]
pub struct StatusCondition<'a>(pub &'a Value);

impl<'a> StatusCondition<'a> {
    pub fn name(self) -> &'a str {
        self.0["type"].as_str().unwrap_or_default()
    }

    pub fn status(self) -> &'a str {
        self.0["status"].as_str().unwrap_or_default()
    }

    pub fn is(self, status: &str) -> bool {
        self.status().eq_ignore_ascii_case(status)
    }

    pub fn reason(self) -> &'a str {
        self.0["reason"].as_str().unwrap_or_default()
    }

    pub fn updated(self) -> Option<Timestamp> {
        self.0["lastUpdateTime"].as_str()?.parse().ok()
    }

    pub fn since(self) -> Option<Timestamp> {
        self.0["lastTransitionTime"].as_str()?.parse().ok()
    }
}

impl Resource {
    /// `None` for one that is too complex, or nested too deeply.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let size = JsonSize::of(json);
        let values = size.values();
        (values <= MOST_VALUES && size.depth <= DEEPEST)
            .then(|| Some(Self { values, ..serde_json::from_slice(json).ok()? }))?
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations[key].as_str()
    }

    pub fn conditions(&self) -> impl Iterator<Item = StatusCondition<'_>> {
        self.status["conditions"].as_array().into_iter().flatten().map(StatusCondition)
    }

    /// kubectl ignores the case of a condition's type too.
    pub fn condition(&self, name: &str) -> Option<StatusCondition<'_>> {
        self.conditions().find(|condition| condition.name().eq_ignore_ascii_case(name))
    }

    /// The generation that a condition is about, if it or the status says. Go writes 0 for a field that nobody has set.
    pub fn observed_by(&self, condition: StatusCondition<'_>) -> Option<i64> {
        condition.0["observedGeneration"]
            .as_i64()
            .filter(|generation| *generation > 0)
            .or(self.status["observedGeneration"].as_i64())
    }

    /// The UID of the object whose controller has made this one.
    pub fn controller(&self) -> Option<&str> {
        let mut owners = self.metadata.owner_references.iter().flatten();
        owners.find(|owner| owner.controller == Some(true)).map(|owner| owner.uid.as_str())
    }

    pub fn condition_is(&self, name: &str, status: &str) -> bool {
        self.condition(name).is_some_and(|condition| condition.is(status))
    }

    pub fn created(&self) -> Timestamp {
        self.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default()
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// When its spec was last written, as far as can be told.
    pub fn spec_written(&self) -> Timestamp {
        self.metadata.managed_fields.latest(|write| write.owns_spec).unwrap_or(self.created())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_that_is_too_wide_or_too_deep_is_passed_over() {
        let parses = |spec: String| Resource::parse(format!(r#"{{"spec":{spec}}}"#).as_bytes()).is_some();
        let wide = |count| format!("[{}0]", "0,".repeat(count));
        let deep = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        assert_eq!([wide(1000), wide(MOST_VALUES), deep(100), deep(1000)].map(parses), [true, false, true, false]);
    }
}
