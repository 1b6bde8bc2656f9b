//! Compares what a Pod needs with what is stored, and lists every shortfall.

use crate::model::{
    Facts, Finding, Hold, Kind, Needs, Reason,
    check::facts::{Observed, Placeholder},
    names::WAIT_FOR,
    needs::{
        MAX_OBJECTS, Need,
        annotations::Condition,
        references::{Place, Use},
    },
    text::{self, quote},
};
use std::collections::BTreeMap;

pub fn judge(needs: &Needs, observed: &Observed) -> Vec<Finding> {
    let mut findings = needs.directives.invalid.clone();
    if needs.too_many {
        let text = format!("it names more than {MAX_OBJECTS} Secrets and ConfigMaps, so none is checked");
        findings.push(Finding::new(Reason::TooManyReferences, Hold::Grace, text));
    }
    for need in &needs.objects {
        let mut shortfalls = Shortfalls::default();
        match observed.get(&need.object) {
            None => continue,
            Some(None) if !need.object.can_exist() => {
                shortfalls.absent(needs, need, "cannot exist: that is not a valid name")
            }
            Some(None) => shortfalls.absent(needs, need, "does not exist"),
            Some(Some(facts)) if facts.deleting => shortfalls.absent(needs, need, "is being deleted"),
            Some(Some(facts)) => shortfalls.present(need, facts, observed),
        }
        findings.extend(shortfalls.0.into_iter().map(|((reason, problem, key), (hold, places))| {
            let text = format!("{} {problem} ({})", need.object.titled(), text::some_of(places, 5, "; "));
            Finding { reason, hold, object: Some(need.object.clone()), key, error: None, text }
        }));
    }
    findings
}

/// Each problem with one object, with the strictest hold and all the places that it affects.
#[derive(Default)]
struct Shortfalls(BTreeMap<Problem, (Hold, Vec<String>)>);

type Problem = (Reason, String, Option<String>);

impl Shortfalls {
    fn add(&mut self, reason: Reason, problem: String, key: Option<&String>, hold: Hold, place: impl ToString) {
        let (strictest, places) = self.0.entry((reason, problem, key.cloned())).or_insert((hold, Vec::new()));
        *strictest = hold.max(*strictest);
        let place = place.to_string();
        if places.last() != Some(&place) {
            places.push(place);
        }
    }

    fn absent(&mut self, needs: &Needs, need: &Need, problem: &str) {
        let made_by_the_mount = needs.mount_creates_secrets && need.object.kind == Kind::Secret;
        for used in need.uses.iter().filter(|used| !made_by_the_mount && !matches!(used.place, Place::SubPath { .. })) {
            if let Some(hold) = used.hold {
                self.add(Reason::ObjectMissing, problem.into(), None, hold, &used.place);
            }
        }
        if need.expected.is_some() {
            self.add(Reason::ObjectMissing, problem.into(), None, Hold::UntilResolved, WAIT_FOR);
        }
    }

    fn present(&mut self, need: &Need, facts: &Facts, observed: &Observed) {
        for used in &need.uses {
            if let (Some(key), Some(hold)) = (&used.key, used.hold)
                && let Some(problem) = key_problem(used, key, facts, observed)
            {
                self.add(Reason::KeyMissing, problem, Some(key), hold, &used.place);
            }
        }
        for condition in need.expected.iter().flatten() {
            if let Some(problem) = unmet(condition, facts) {
                let (reason, key) = match condition {
                    Condition::Key(key) => (Reason::KeyMissing, Some(key)),
                    _ => (Reason::ExpectationUnmet, None),
                };
                self.add(reason, problem, key, Hold::UntilResolved, WAIT_FOR);
            }
        }
        let (problem, hold) = match facts.placeholder {
            None => return,
            Some(Placeholder::UnfilledReplica) => {
                ("has not been filled by kubernetes-replicator yet".into(), Hold::Timeout)
            }
            Some(Placeholder::BlankKey(key)) => (format!("is a placeholder with a blank {}", quote(key)), Hold::Grace),
        };
        let places = need.uses.iter().map(|used| used.place.to_string());
        for place in places.chain(need.expected.iter().map(|_| WAIT_FOR.to_owned())) {
            self.add(Reason::Placeholder, problem.clone(), None, hold, place);
        }
    }
}

fn key_problem(used: &Use, key: &str, facts: &Facts, observed: &Observed) -> Option<String> {
    if let Place::SubPath { others, .. } = &used.place {
        // A source that was ignored or could not be read may have it too.
        let may_supply =
            |other| observed.get(other).is_none_or(|facts| facts.iter().any(|facts| facts.keys.contains_key(key)));
        if others.iter().any(may_supply) {
            return None;
        }
    }
    match facts.keys.get(key) {
        None => Some(format!("has no key {}", quote(key))),
        Some(found) if found.binary && used.place.is_env() => {
            Some(format!("has key {} only in binaryData, which env does not read", quote(key)))
        }
        Some(_) => None,
    }
}

fn unmet(condition: &Condition, facts: &Facts) -> Option<String> {
    match condition {
        Condition::Version(version) => (facts.version < *version)
            .then(|| format!("has not reached resourceVersion {}", text::shorten(&version.to_string(), 64))),
        Condition::Uid(uid) => {
            (!facts.uid.eq_ignore_ascii_case(uid)).then(|| format!("does not have UID {}", quote(uid)))
        }
        Condition::Key(key) => match facts.keys.get(key) {
            None => Some(format!("has no key {}", quote(key))),
            Some(found) => found.empty.then(|| format!("has an empty key {}", quote(key))),
        },
        Condition::Annotation(wanted @ (name, value)) => (!facts.answered.contains(wanted))
            .then(|| format!("does not have annotation {} with the value {}", quote(name), quote(value))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        names::IGNORE,
        testing::{annotated, from, mounting, stored},
    };
    use Hold::{Grace, Timeout, UntilResolved};
    use serde_json::{Value, json};

    /// Judges a Pod for which every object is stored as `object`.
    fn findings(spec: &Value, annotations: &[(&str, &str)], object: Option<Value>) -> Vec<Finding> {
        let needs = Needs::of(&annotated(annotations), &from(spec.clone()));
        let read = |need: &Need| (need.object.clone(), object.clone().map(|object| stored(object, &need.matches())));
        judge(&needs, &needs.objects.iter().map(read).collect())
    }

    fn env(source: &str, optional: bool) -> Value {
        let from = json!({source: {"name": "db", "key": "password", "optional": optional}});
        json!({"containers": [{"name": "app", "env": [{"name": "DB_PASSWORD", "valueFrom": from}]}]})
    }

    fn with(mut spec: Value, pointer: &str, field: &str, value: Value) -> Value {
        spec.pointer_mut(pointer).unwrap()[field] = value;
        spec
    }

    #[test]
    fn a_finding_names_the_object_the_key_and_the_place() {
        let found = findings(&env("secretKeyRef", false), &[], Some(json!({})));
        assert_eq!(found[0].text, r#"Secret "db" has no key "password" (container "app", env DB_PASSWORD)"#);
    }

    #[test]
    fn each_situation_is_held_as_the_manual_says() {
        let volume = mounting(json!({"secret": {"secretName": "db"}}));
        let optional_volume = mounting(json!({"secret": {"secretName": "db", "optional": true}}));
        let item = mounting(json!({"configMap": {"name": "db", "items": [{"key": "password", "path": "p"}]}}));
        let sub_path = |spec: &Value, path| with(spec.clone(), "/containers/0/volumeMounts/0", "subPath", json!(path));
        let after_init = with(env("secretKeyRef", false), "", "initContainers", json!([{"name": "i"}]));
        let csi = with(
            mounting(json!({"csi": {"driver": "secrets-store.csi.k8s.io"}})),
            "/containers/0",
            "envFrom",
            json!([{"secretRef": {"name": "db"}}]),
        );
        let twice = with(
            with(volume.clone(), "", "initContainers", json!([{}])),
            "/containers/0",
            "envFrom",
            json!([{"secretRef": {"name": "db"}}]),
        );
        let token = mounting(
            json!({"projected": {"sources": [{"secret": {"name": "db"}}, {"serviceAccountToken": {"path": "t"}}]}}),
        );
        let (empty, full) = (Some(json!({})), Some(json!({"data": {"password": "eA=="}})));
        let binary = Some(json!({"binaryData": {"password": "eA=="}}));
        let deleting = Some(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
        let replica = |more: &str| {
            Some(json!({"metadata": {"annotations": {"replicator.v1.mittwald.de/replicate-from": "a/b", more: "7"}}}))
        };
        let tls = |value| Some(json!({"type": "kubernetes.io/tls", "data": {"tls.crt": value, "tls.key": value}}));
        let table = [
            ("missing object", volume.clone(), None, Some(Timeout)),
            ("merely empty", volume.clone(), empty.clone(), None),
            ("being deleted", volume.clone(), deleting, Some(Timeout)),
            ("optional object", optional_volume.clone(), None, None),
            ("optional key", env("secretKeyRef", true), empty.clone(), None),
            ("key with an empty value", env("secretKeyRef", false), Some(json!({"data": {"password": ""}})), None),
            ("pull secret", json!({"imagePullSecrets": [{"name": "db"}]}), None, None),
            ("unused volume", with(volume.clone(), "", "containers", json!([])), None, None),
            ("missing item", item.clone(), empty.clone(), Some(Timeout)),
            ("binaryData in a volume", item, binary.clone(), None),
            ("binaryData in env", env("configMapKeyRef", false), binary, Some(Timeout)),
            ("env after an init container", after_init, None, Some(Grace)),
            ("the stricter of two uses", twice, None, Some(Timeout)),
            ("made by a CSI mount", csi, None, None),
            ("subPath of a missing key", sub_path(&volume, "password"), empty.clone(), Some(Grace)),
            ("subPath of a key", sub_path(&volume, "./password"), full, None),
            ("subPath of an optional key", sub_path(&optional_volume, "password"), empty.clone(), None),
            ("subPath of a token", sub_path(&token, "t"), empty, None),
            ("unfilled replica", optional_volume, replica("other"), Some(Timeout)),
            ("filled replica", volume.clone(), replica("replicator.v1.mittwald.de/replicated-from-version"), None),
            ("blank TLS", volume.clone(), tls(""), Some(Grace)),
            ("filled TLS", volume.clone(), tls("eA=="), None),
            ("blank token", volume, Some(json!({"type": "kubernetes.io/service-account-token"})), Some(Grace)),
        ];
        for (name, spec, object, want) in table {
            let holds: Vec<_> = findings(&spec, &[], object).iter().map(|finding| finding.hold).collect();
            assert_eq!(holds, Vec::from_iter(want), "{name}");
        }
    }

    #[test]
    fn an_expectation_holds_until_it_is_met() {
        let metadata = json!({"uid": "u-1", "resourceVersion": "100", "annotations": {"rev": "2"}});
        let object = json!({"metadata": metadata, "data": {"a": "eA==", "blank": ""}});
        let holds = |conditions: &str, object| {
            let found = findings(&json!({}), &[(WAIT_FOR, &format!("secret/db {conditions}"))], object);
            found.iter().map(|finding| finding.hold).collect::<Vec<_>>()
        };
        for met in ["", "rv=99", "rv=100", "uid=u-1", "key=a", "annotation:rev=2"] {
            assert_eq!(holds(met, Some(object.clone())), [], "{met}");
        }
        for unmet in ["rv=101", "rv=1000", "uid=u-2", "key=b", "key=blank", "annotation:rev=3", "annotation:x=2"] {
            assert_eq!(holds(unmet, Some(object.clone())), [UntilResolved], "{unmet}");
        }
        assert_eq!(holds("", None), [UntilResolved]);
    }

    #[test]
    fn an_ignored_object_is_never_waited_for() {
        assert_eq!(findings(&env("secretKeyRef", false), &[(IGNORE, "secret/db"), (WAIT_FOR, "secret/db")], None), []);
        assert_eq!(findings(&env("secretKeyRef", false), &[(IGNORE, "configmap/db")], None).len(), 1);
    }
}
