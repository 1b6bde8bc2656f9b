//! Compares what a Pod needs with what is stored, and lists every shortfall.

use crate::model::{
    Facts, Finding, Hold, Kind, Needs,
    needs::{
        Need,
        annotations::WantedCondition,
        references::{Place, Use},
    },
    verdict::{
        evidence::{Observed, Pins},
        facts::Placeholder,
        finding::{Cause, Problem},
    },
};
use std::collections::BTreeMap;

/// The findings that take no read.
pub fn judge_spec(needs: &Needs) -> Vec<Finding> {
    let invalid = needs.directives.invalid.iter().map(|complaint| Cause::InvalidAnnotation(complaint.clone()));
    let too_many = needs.too_many.then(|| Cause::TooManyReferences.holds(Hold::Grace));
    invalid.map(|cause| cause.holds(Hold::UntilResolved)).chain(too_many).collect()
}

pub fn judge(needs: &Needs, pins: &Pins) -> Vec<Finding> {
    let mut findings = judge_spec(needs);
    for need in &needs.objects {
        let data = &need.object;
        let mut shortfalls = Shortfalls::default();
        let unreadable =
            |error: &str| Cause::Unreadable { data: data.clone(), error: error.into() }.holds(Hold::UntilResolved);
        match pins.get(data) {
            Observed::NotAsked => findings.push(unreadable("it was not asked for")),
            Observed::Failed(error) => findings.push(unreadable(error)),
            Observed::Absent if !data.can_exist() => shortfalls.absent(needs, need, Problem::InvalidName),
            Observed::Absent => shortfalls.absent(needs, need, Problem::Absent),
            Observed::Present(facts) => shortfalls.present(need, facts, pins),
        }
        for (problem, (hold, places)) in shortfalls.0 {
            let since = pins.get(data).present().and_then(|facts| match problem {
                Problem::Deleting => facts.deleted,
                Problem::Placeholder(Placeholder::Unfilled(_)) => facts.last_written(),
                _ => None,
            });
            findings.push(Finding { cause: Cause::Data { data: data.clone(), problem, places }, hold, since });
        }
    }
    findings
}

/// Each problem with one object, with the strictest hold and all the places that it affects.
#[derive(Default)]
struct Shortfalls(BTreeMap<Problem, (Hold, Vec<Place>)>);

impl Shortfalls {
    fn add(&mut self, problem: Problem, hold: Hold, place: &Place) {
        let (strictest, places) = self.0.entry(problem).or_insert((hold, Vec::new()));
        *strictest = hold.max(*strictest);
        if places.last() != Some(place) {
            places.push(place.clone());
        }
    }

    fn absent(&mut self, needs: &Needs, need: &Need, problem: Problem) {
        let made_by_the_mount = needs.mount_creates_secrets && need.object.kind == Kind::Secret;
        for used in need.uses.iter().filter(|used| !made_by_the_mount && !matches!(used.place, Place::SubPath { .. })) {
            if let Some(hold) = used.hold {
                self.add(problem.clone(), hold, &used.place);
            }
        }
        if need.expected.is_some() {
            self.add(problem, Hold::UntilResolved, &Place::WaitFor);
        }
    }

    fn present(&mut self, need: &Need, facts: &Facts, pins: &Pins) {
        for used in &need.uses {
            if let (Some(key), Some(hold)) = (&used.key, used.hold)
                && let Some(problem) = key_problem(used, key, facts, pins)
            {
                self.add(problem, hold, &used.place);
            }
        }
        for problem in need.expected.iter().flatten().filter_map(|condition| unmet(condition, facts)) {
            self.add(problem, Hold::UntilResolved, &Place::WaitFor);
        }
        // Something is likely to take its place, as it would after a change of its producer.
        for place in need.places().filter(|place| facts.deleted.is_some() && **place != Place::PullSecret) {
            self.add(Problem::Deleting, Hold::UntilResolved, place);
        }
        let Some(placeholder) = &facts.placeholder else { return };
        let hold = match placeholder {
            Placeholder::Unfilled(unfilled) => unfilled.hold,
            Placeholder::BlankKey(_) => Hold::Grace,
        };
        for place in need.places() {
            self.add(Problem::Placeholder(placeholder.clone()), hold, place);
        }
    }
}

fn key_problem(used: &Use, key: &str, facts: &Facts, pins: &Pins) -> Option<Problem> {
    if let Place::SubPath { others, .. } = &used.place {
        let may_supply = |other| match pins.get(other) {
            Observed::Present(facts) => facts.keys.contains_key(key),
            Observed::Absent => false,
            // A source that was ignored or could not be read may have it too.
            Observed::NotAsked | Observed::Failed(_) => true,
        };
        if others.iter().any(may_supply) {
            return None;
        }
    }
    match facts.keys.get(key) {
        None => Some(Problem::KeyMissing(key.into())),
        Some(found) if found.binary && used.place.is_env() => Some(Problem::KeyOnlyBinary(key.into())),
        Some(_) => None,
    }
}

fn unmet(condition: &WantedCondition, facts: &Facts) -> Option<Problem> {
    let is_met = match condition {
        WantedCondition::Version(version) => facts.version >= *version,
        WantedCondition::Uid(uid) => facts.uid.eq_ignore_ascii_case(uid),
        WantedCondition::Annotation(wanted) => facts.answered.contains(wanted),
        WantedCondition::Key(key) => {
            return match facts.keys.get(key) {
                None => Some(Problem::KeyMissing(key.clone())),
                Some(found) => found.empty.then(|| Problem::KeyEmpty(key.clone())),
            };
        }
    };
    (!is_met).then(|| Problem::Unmet(condition.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        names::{IGNORE, WAIT_FOR},
        testing::{annotated, from, mounting, stored},
    };
    use Hold::{Grace, Timeout, UntilResolved};
    use serde_json::{Value, json};

    /// Judges a Pod for which every object is stored as `object`.
    fn findings(spec: &Value, annotations: &[(&str, &str)], object: Option<Value>) -> Vec<Finding> {
        let needs = Needs::of(&annotated(annotations), &from(spec.clone()));
        let read = |need: &Need| {
            object.clone().map_or(Observed::Absent, |object| Observed::Present(stored(object, &need.matches())))
        };
        judge(&needs, &Pins(needs.objects.iter().map(|need| (need.object.clone(), read(need))).collect()))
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
        assert_eq!(found[0].to_string(), r#"Secret "db" has no key "password" (container "app", env DB_PASSWORD)"#);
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
        let mut copied = replica("other").unwrap();
        copied["data"] = json!({"password": "eA=="});
        let tls = |value| Some(json!({"type": "kubernetes.io/tls", "data": {"tls.crt": value, "tls.key": value}}));
        let table = [
            ("missing object", volume.clone(), None, Some(Timeout)),
            ("merely empty", volume.clone(), empty.clone(), None),
            ("being deleted", volume.clone(), deleting.clone(), Some(UntilResolved)),
            ("a pull secret that is being deleted", json!({"imagePullSecrets": [{"name": "db"}]}), deleting, None),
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
            ("unfilled replica", optional_volume, replica("other"), Some(UntilResolved)),
            ("replica that may be up to date", volume.clone(), Some(copied), Some(Grace)),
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
