//! The objects that are never waited for: those in `refgate.dev/ignore`, and those that only scheduling brings about.

use crate::model::{DataRef, Kind, names};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::str::FromStr;

/// KAI Scheduler and Run:ai create the ConfigMaps whose names begin with this annotation's value, and do so only once
/// they have chosen a node for the Pod.
const SHARED_GPU: &str = "runai/shared-gpu-configmap";

/// `KIND/NAME`, where `*` in the name matches any run of characters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    kind: Kind,
    /// The text between the stars.
    parts: Vec<String>,
}

impl Pattern {
    pub fn made_after_scheduling(meta: &ObjectMeta) -> Option<Self> {
        let prefix = names::annotation(meta, SHARED_GPU).filter(|prefix| !prefix.is_empty())?;
        Some(Self { kind: Kind::ConfigMap, parts: vec![prefix.into(), String::new()] })
    }

    pub fn matches(&self, object: &DataRef) -> bool {
        object.kind == self.kind
            && match self.parts.as_slice() {
                [first, middle @ .., last] => {
                    let between = object.name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
                    between
                        .and_then(|between| {
                            middle.iter().try_fold(between, |rest, part| Some(rest.split_once(part)?.1))
                        })
                        .is_some()
                }
                whole => whole == [object.name.as_str()],
            }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').unwrap_or((text, ""));
        // A pattern is valid if some name matches it. The complaint has to quote what was typed, so it is made afresh.
        let example = format!("{kind}/{}", name.replace('*', "x")).parse::<DataRef>().or_else(|_| text.parse())?;
        Ok(Self { kind: example.kind, parts: name.split('*').map(Into::into).collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{annotated, secret};

    #[test]
    fn a_star_matches_any_run_of_characters_in_a_name_of_that_kind() {
        for (pattern, name, want) in [
            ("secret/db", "db", true),
            ("secret/db", "db2", false),
            ("secret/peers-*", "peers-0", true),
            ("secret/peers-*", "my-peers-0", false),
            ("secret/*", "a.b", true),
            ("secret/*-tls", "web-tls", true),
            ("secret/a*a", "a", false),
            ("secret/a*b*c", "a-b-b-c", true),
            ("secret/a*b*c", "a-c", false),
            ("secret/a**", "a", true),
            ("cm/*", "db", false),
        ] {
            assert_eq!(pattern.parse::<Pattern>().unwrap().matches(&secret(name)), want, "{pattern} {name}");
        }
    }

    #[test]
    fn a_pattern_that_no_name_could_match_is_refused() {
        for pattern in ["*", "*/db", "secret/", "secret/DB-*", "secret/other/*", "secret/db-?"] {
            assert!(pattern.parse::<Pattern>().is_err(), "{pattern}");
        }
    }

    #[test]
    fn only_the_config_maps_of_a_shared_gpu_are_made_after_scheduling() {
        let pattern = Pattern::made_after_scheduling(&annotated(&[(SHARED_GPU, "train-gpu")])).unwrap();
        assert!(pattern.matches(&DataRef::new(Kind::ConfigMap, "train-gpu-0-evar")));
        assert!(!pattern.matches(&DataRef::new(Kind::ConfigMap, "train")) && !pattern.matches(&secret("train-gpu-0")));
        assert_eq!(Pattern::made_after_scheduling(&annotated(&[(SHARED_GPU, "")])), None);
    }
}
