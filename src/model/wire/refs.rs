//! How objects and their versions are named. A Secret or ConfigMap is a [`DataRef`]: only those are read by kubelets,
//! and so only those are probed or go stale. Anything else that a Pod can wait for is a [`ResourceRef`].

use crate::model::text::quote;
use serde::{Deserialize, Serialize};
use std::{cmp::Ordering, fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Secret,
    ConfigMap,
}

impl Kind {
    pub const ALL: [Kind; 2] = [Kind::Secret, Kind::ConfigMap];

    pub fn title(self) -> &'static str {
        match self {
            Kind::Secret => "Secret",
            Kind::ConfigMap => "ConfigMap",
        }
    }

    pub fn singular(self) -> &'static str {
        self.plural().trim_end_matches('s')
    }

    pub fn plural(self) -> &'static str {
        match self {
            Kind::Secret => "secrets",
            Kind::ConfigMap => "configmaps",
        }
    }

    /// Takes the spellings that kubectl takes.
    pub fn parse(text: &str) -> Option<Kind> {
        match text.to_ascii_lowercase().as_str() {
            "secret" | "secrets" => Some(Kind::Secret),
            "configmap" | "configmaps" | "cm" => Some(Kind::ConfigMap),
            _ => None,
        }
    }
}

/// An object in the namespace of whatever refers to it. The API does not validate every name in a Pod, so this one
/// may be any text: see [`DataRef::can_exist`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DataRef {
    pub kind: Kind,
    pub name: String,
}

impl DataRef {
    pub fn new(kind: Kind, name: impl Into<String>) -> Self {
        Self { kind, name: name.into() }
    }

    pub fn can_exist(&self) -> bool {
        is_object_name(&self.name)
    }

    /// For sentences: `Secret "db"`.
    pub fn titled(&self) -> String {
        format!("{} {}", self.kind.title(), quote(&self.name))
    }
}

impl fmt::Display for DataRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.singular(), self.name)
    }
}

impl FromStr for DataRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').ok_or("it does not start with KIND/NAME")?;
        let kind = Kind::parse(kind).ok_or_else(|| format!("the kind {} is not secret or configmap", quote(kind)))?;
        Ok(Self::new(kind, typed_name(name)?))
    }
}

/// Checks the name that someone has typed after `KIND/`.
pub fn typed_name(name: &str) -> Result<&str, String> {
    if name.contains('/') {
        Err("it has a namespace, but only the Pod's own can be used".into())
    } else if !is_object_name(name) {
        Err(format!("{} is not a valid name (lower-case letters, digits, '-' and '.')", quote(name)))
    } else {
        Ok(name)
    }
}

/// A type of object, as RBAC names it. The core group is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceType {
    pub group: String,
    pub plural: String,
    pub namespaced: bool,
}

impl ResourceType {
    pub fn namespaced(group: &str, plural: &str) -> Self {
        Self { group: group.into(), plural: plural.into(), namespaced: true }
    }

    pub fn named(&self, name: &str) -> ResourceRef {
        ResourceRef { of: self.clone(), name: name.into() }
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.plural, if self.group.is_empty() { "" } else { "." }, self.group)
    }
}

/// An object in the namespace of whatever refers to it, or in none. Its name is a valid one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceRef {
    pub of: ResourceType,
    pub name: String,
}

impl fmt::Display for ResourceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.of, self.name)
    }
}

/// Whether the text is a DNS subdomain, as the names of Secrets, ConfigMaps, Pods and namespaces are.
pub fn is_object_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let is_label = |label: &str| {
        !label.is_empty() && !label.starts_with('-') && !label.ends_with('-') && label.bytes().all(allowed)
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

/// A resourceVersion: a positive decimal of any length. Only those of one kind of object are ordered.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Version(Box<str>);

impl Version {
    pub fn next(&self) -> Version {
        let kept = self.0.trim_end_matches('9');
        let (head, last) = kept.split_at(kept.len().saturating_sub(1));
        Version(
            format!("{head}{}{}", last.parse::<u8>().unwrap_or(0) + 1, "0".repeat(self.0.len() - kept.len())).into(),
        )
    }
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() || text.starts_with('0') || !text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err("a resourceVersion is a positive decimal number without leading zeros");
        }
        Ok(Self(text.into()))
    }
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.to_owned().try_into()
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.0.len(), &self.0).cmp(&(other.0.len(), &other.0))
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn versions_order_as_numbers(a in 1u128.., b in 1u128.., shift in 0u32..127) {
            let b = (b >> shift).max(1);
            let version = |number: u128| number.to_string().parse::<Version>().unwrap();
            prop_assert_eq!(version(a).cmp(&version(b)), a.cmp(&b));
            prop_assert_eq!(version(b).next(), version(b + 1));
        }
    }

    #[test]
    fn only_decimals_are_versions() {
        for bad in ["", "0", "012", "-1", "+1", "1e3", "12 ", "١٢"] {
            assert!(bad.parse::<Version>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_name_that_would_change_a_url_cannot_exist() {
        for bad in ["", "..", "a/b", "a?watch=1", "a,b", "A", "-a", "a.", "a%2f", &"a".repeat(254)] {
            assert!(!is_object_name(bad), "{bad}");
        }
        assert!(is_object_name("sh.helm.release.v1.app-2.v10"));
    }
}
