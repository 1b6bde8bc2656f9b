//! Reads a tree of values into a typed struct, as the API does: a null is the same as an absent field.
//!
//! serde_json's own reader would quote a wrong value, which may be a credential, and would not say where it is. This one
//! gives the path and no value. It also lists the fields that the struct does not have, each with the one that was
//! probably meant.

use crate::model::text::{self, quote};
use serde::{
    de::{
        self, DeserializeOwned, Expected, IntoDeserializer, Unexpected, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::Value;
use std::{cell::RefCell, fmt};

/// The fields that Kubernetes 1.34 to 1.37 have added to the structs of 1.33, with which refgate is built.
const NEWER: [(&str, &[&str]); 17] = [
    ("ClusterTrustBundleProjection", &["user"]),
    ("ConfigMapVolumeSource", &["defaultUser"]),
    ("Container", &["restartPolicyRules"]),
    ("DownwardAPIVolumeFile", &["user"]),
    ("DownwardAPIVolumeSource", &["defaultUser"]),
    ("EmptyDirVolumeSource", &["mode"]),
    ("EnvVarSource", &["fileKeyRef"]),
    ("GRPCAction", &["mode"]),
    ("HTTPGetAction", &["protocol"]),
    ("JobSpec", &["scheduling"]),
    ("KeyToPath", &["user"]),
    ("PodSpec", &["evictionResponders", "hostnameOverride", "schedulingGroup", "workloadRef"]),
    ("ProjectedVolumeSource", &["defaultUser"]),
    ("SecretVolumeSource", &["defaultUser"]),
    ("ServiceAccountTokenProjection", &["user"]),
    ("VolumeMount", &["bindMountOptions"]),
    ("VolumeProjection", &["podCertificate"]),
];
/// More than these for one object would only bury the rest of the report.
const MOST_UNKNOWN: usize = 20;

pub struct UnknownField {
    path: String,
    name: String,
    pub meant: Option<&'static str>,
}

impl fmt::Display for UnknownField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unknown field {}", quote(&self.name))?;
        if !self.path.is_empty() {
            write!(f, " in {}", self.path)?;
        }
        self.meant.iter().try_for_each(|meant| write!(f, ". Did you mean {}?", quote(meant)))
    }
}

/// `path` is where the value is in its object.
pub fn read<T: DeserializeOwned>(value: &Value, path: &str) -> Result<T, String> {
    T::deserialize(Reader { value, parent: None, step: Step::Root(path), unknown: None }).map_err(|it| it.to_string())
}

/// Whether the value is a valid `T`, and the fields in it that a `T` does not have.
pub fn compare<T: DeserializeOwned>(value: &Value, path: &str) -> (Result<(), String>, Vec<UnknownField>) {
    let unknown = RefCell::default();
    let read = T::deserialize(Reader { value, parent: None, step: Step::Root(path), unknown: Some(&unknown) });
    (read.map(drop).map_err(|mistake| mistake.to_string()), unknown.into_inner())
}

/// A key as it may be shown. A slip such as `password:example` makes a value part of a key, so a key ends at the first
/// character that no name can have.
pub fn shown(key: &str) -> String {
    let end = key.find(|c: char| !c.is_alphanumeric() && !"-_./".contains(c));
    text::shorten(&end.map_or_else(|| key.to_owned(), |end| format!("{}...", &key[..end])), 256)
}

#[derive(Debug, thiserror::Error)]
#[error("in {}: {problem}", path.as_deref().unwrap_or_default())]
struct Mistake {
    path: Option<String>,
    problem: String,
}

impl de::Error for Mistake {
    /// The message is dropped, because a parser such as that for times quotes its input.
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self { path: None, problem: "invalid value".into() }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(_) => "boolean",
            Unexpected::Signed(_) | Unexpected::Unsigned(_) => "integer",
            Unexpected::Float(_) => "number",
            Unexpected::Str(_) => "string",
            Unexpected::Seq => "list",
            Unexpected::Map => "map",
            _ => "null",
        };
        Self { path: None, problem: format!("invalid type: {found}, expected {expected}") }
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self { path: None, problem: format!("invalid value, expected {expected}") }
    }
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Root(&'a str),
    Field(&'a str),
    Item(usize),
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    value: &'a Value,
    parent: Option<&'a Reader<'a>>,
    step: Step<'a>,
    unknown: Option<&'a RefCell<Vec<UnknownField>>>,
}

impl Reader<'_> {
    fn path(&self) -> String {
        let parent = self.parent.map(Reader::path).unwrap_or_default();
        match self.step {
            Step::Root(path) => path.into(),
            Step::Field(key) if parent.is_empty() => shown(key),
            Step::Field(key) => format!("{parent}.{}", shown(key)),
            Step::Item(index) => format!("{parent}[{index}]"),
        }
    }

    /// The innermost reader that a mistake passes through is the one that names its place.
    fn locate<T>(&self, result: Result<T, Mistake>) -> Result<T, Mistake> {
        result.map_err(|mistake| Mistake { path: mistake.path.or_else(|| Some(self.path())), ..mistake })
    }
}

impl IntoDeserializer<'_, Mistake> for Reader<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::Deserializer<'de> for Reader<'_> {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let child = |step, value| Reader { value, parent: Some(&self), step, unknown: self.unknown };
        self.locate(match self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(flag) => visitor.visit_bool(*flag),
            Value::String(text) => visitor.visit_str(text),
            // kubectl sends 80.0 as 80.
            Value::Number(number) => match (number.as_i64(), number.as_f64().unwrap_or_default()) {
                (Some(whole), _) => visitor.visit_i64(whole),
                (None, float) if float.fract() == 0.0 => visitor.visit_i64(float as i64),
                (None, float) => visitor.visit_f64(float),
            },
            Value::Array(items) => {
                let items = items.iter().enumerate().filter(|(_, item)| !item.is_null());
                visitor.visit_seq(SeqDeserializer::new(items.map(|(index, item)| child(Step::Item(index), item))))
            }
            Value::Object(map) => {
                let entries = map.iter().filter(|(_, value)| !value.is_null());
                let entries = entries.map(|(key, value)| (key.as_str(), child(Step::Field(key), value)));
                visitor.visit_map(MapDeserializer::new(entries))
            }
        })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        // A derived struct would take a list as its fields in order.
        if self.value.is_array() {
            return self.locate(Err(de::Error::invalid_type(Unexpected::Seq, &visitor)));
        }
        if let Some((map, unknown)) = self.value.as_object().zip(self.unknown) {
            let is_newer = |key: &str| NEWER.iter().any(|(of, newer)| *of == name && newer.contains(&key));
            let keys = map.iter().filter(|(key, value)| !value.is_null() && !fields.contains(&key.as_str()));
            let mut unknown = unknown.borrow_mut();
            for (key, _) in keys.filter(|(key, _)| !is_newer(key)).take(MOST_UNKNOWN - unknown.len()) {
                let meant = text::nearest(key, fields.iter().copied());
                unknown.push(UnknownField { path: self.path(), name: shown(key), meant });
            }
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Mistake> {
        self.locate(visitor.visit_newtype_struct(self))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple tuple_struct
        map enum identifier
    }
}
