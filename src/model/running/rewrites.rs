//! Whether a container's inputs were written after it had copied them.
//!
//! Values are never compared, so the most that can be certain is that a key was written.

use crate::model::{
    DataRef,
    running::{
        Confidence,
        history::{WriteHistory, Writer},
        inputs::{Keys, StartInput},
        inventory::{Container, RunningPod},
    },
    wire::record::Pin,
};
use jiff::Timestamp;
use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

/// A write this soon after a start was probably meant to come before it.
const RACE: Duration = Duration::from_secs(60);

/// Why a container is thought to have an old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// The object that is stored now did not exist when the container started.
    Created,
    /// The writer owns only keys that the container uses.
    UsedKeysOnly,
    /// The writer owns, or may have owned, other keys too.
    OtherKeys,
    /// The writer owns metadata too, but it is a producer, whose job is to write the data.
    Producer,
    /// The writer owns metadata too.
    Metadata,
    /// Times are in whole seconds, so the order within one is not known.
    SameSecond,
    UnknownKey,
    /// The record has an earlier version, and no field manager says what has changed.
    VersionOnly,
}

impl Basis {
    pub fn confidence(self) -> Confidence {
        match self {
            Basis::Created | Basis::UsedKeysOnly => Confidence::Certain,
            Basis::OtherKeys | Basis::Producer => Confidence::Likely,
            Basis::Metadata | Basis::SameSecond | Basis::UnknownKey | Basis::VersionOnly => Confidence::Possible,
        }
    }

    /// Why it is less than certain.
    pub fn doubt(self) -> Option<&'static str> {
        match self {
            Basis::Created | Basis::UsedKeysOnly => None,
            Basis::OtherKeys => Some("That write may have changed only something that the container does not use."),
            Basis::Producer | Basis::Metadata => {
                Some("That writer also owns labels or other metadata, and may have changed only those.")
            }
            Basis::SameSecond => Some("The write may have come first."),
            Basis::UnknownKey => Some("A subPathExpr chooses the key, so the container may use another."),
            Basis::VersionOnly => Some("It has no managedFields to show when, or whether it was the data."),
        }
    }
}

#[derive(Debug)]
pub struct Rewrite<'a> {
    pub input: &'a StartInput,
    pub basis: Basis,
    /// Whether the write created the object, for the first time or again.
    pub is_creation: bool,
    pub written: Option<Timestamp>,
    /// How long after the container's start that was.
    pub delay: Option<Duration>,
    pub manager: Option<&'a str>,
}

impl Rewrite<'_> {
    pub fn is_likely_race(&self) -> bool {
        self.delay.is_some_and(|delay| delay <= RACE)
    }
}

/// `stored` has the objects that exist and could be read.
pub fn find<'a>(
    pod: &RunningPod,
    container: &'a Container,
    stored: &'a HashMap<DataRef, WriteHistory>,
) -> Vec<Rewrite<'a>> {
    // The start is by the node's clock. One that is behind must not put it before the Pod's creation.
    let started = container.started.max(pod.created);
    let inputs = &container.inputs;
    let judge_at = |(position, input): (usize, &'a StartInput)| {
        let history = stored.get(&input.object)?;
        let used = inputs.keys_used(position, |object| Some(&*stored.get(object)?.facts));
        judge(input, &used, history, pod.recorded(&input.object), started)
    };
    inputs.list.iter().enumerate().filter_map(judge_at).collect()
}

/// `recorded` is what the Pod's record says, if it has the object: its pin, or that it was absent.
fn judge<'a>(
    input: &'a StartInput,
    used: &BTreeSet<&str>,
    history: &'a WriteHistory,
    recorded: Option<Option<&Pin>>,
    started: Timestamp,
) -> Option<Rewrite<'a>> {
    let WriteHistory { facts, writers } = history;
    let same_object = recorded.flatten().filter(|pin| pin.uid == facts.uid);
    if used.is_empty() || same_object.is_some_and(|pin| pin.immutable || pin.rv == facts.version) {
        return None;
    }
    let rewrite = |basis, is_creation, written: Timestamp, manager| {
        let basis = match input.keys {
            _ if written == started => Basis::SameSecond,
            Keys::Unknown => Basis::UnknownKey,
            _ => basis,
        };
        let delay = written.duration_since(started).try_into().ok();
        Rewrite { input, basis, is_creation, written: Some(written), delay, manager }
    };
    let is_used = |key: &String| used.contains(key.as_str());
    let owners = || writers.iter().filter(|writer| writer.keys.iter().any(is_used));

    // A container cannot start without a required object. So one from the same second came first, unless the record
    // shows that there was another.
    let may_have_missed = |created: &Timestamp| {
        same_object.is_none()
            && (*created > started || (*created == started && (input.optional || recorded.flatten().is_some())))
    };
    let creation = facts.created.filter(may_have_missed).map(|created| {
        let creator = owners().find(|writer| writer.time == created).map(|writer| writer.manager.as_str());
        rewrite(Basis::Created, true, created, creator)
    });

    // A write in the second of the creation is taken to be the creation, unless the record shows a later version.
    let has_producer = !facts.named.is_empty() || facts.owners.iter().any(|owner| owner.group.contains('.'));
    let is_update =
        |writer: &&Writer| writer.time >= started && (Some(writer.time) > facts.created || same_object.is_some());
    let updates = owners().filter(is_update).map(|writer| {
        // A later writer may have taken over the very field that this one changed.
        let is_last = writers.iter().all(|other| other.time <= writer.time);
        let basis = match writer.owns_metadata {
            true if !has_producer => Basis::Metadata,
            true => Basis::Producer,
            false if is_last && !writer.is_apply && writer.keys.iter().all(is_used) => Basis::UsedKeysOnly,
            false => Basis::OtherKeys,
        };
        rewrite(basis, false, writer.time, Some(&writer.manager))
    });

    let untimed = (same_object.is_some() && writers.is_empty()).then_some(Rewrite {
        input,
        basis: Basis::VersionOnly,
        is_creation: false,
        written: None,
        delay: None,
        manager: None,
    });
    let all = creation.into_iter().chain(updates).chain(untimed);
    all.max_by_key(|rewrite| (rewrite.basis.confidence(), rewrite.is_likely_race(), rewrite.written))
}

#[cfg(test)]
mod tests {
    use super::{Basis::*, *};
    use crate::model::{
        names,
        running::inventory::Inventory,
        testing::{at, from, secret},
    };
    use serde_json::{Value, json};

    fn write(second: i64, fields: Value) -> Value {
        json!({"manager": "m", "operation": "Update", "time": at(second).to_string(), "fieldsV1": fields})
    }

    fn object(created: i64, writes: &[&Value]) -> Value {
        let created = at(created).to_string();
        let meta = json!({"uid": "u", "resourceVersion": "9", "creationTimestamp": created, "managedFields": writes});
        json!({"metadata": meta, "data": {"a": "MARKED", "b": "MARKED"}})
    }

    fn with(mut value: Value, patch: Value) -> Value {
        json_patch::merge(&mut value, &patch);
        value
    }

    /// It was created at second 90, and its container has run since second 100 with the key `a` in its env.
    fn pod(optional: bool) -> Value {
        let source = json!({"secretKeyRef": {"name": "db", "key": "a", "optional": optional}});
        json!({
            "metadata": {"name": "p", "namespace": "n", "creationTimestamp": at(90).to_string()},
            "spec": {"containers": [{"name": "c", "env": [{"name": "A", "valueFrom": source}]}]},
            "status": {"containerStatuses": running(100)},
        })
    }

    fn running(since: i64) -> Value {
        json!([{"name": "c", "state": {"running": {"startedAt": at(since).to_string()}}}])
    }

    fn found(pod: &Value, object: &Value) -> Option<(Basis, bool)> {
        let mut inventory = Inventory::default();
        inventory.add_pod(from(pod.clone()));
        let history = WriteHistory::parse(object.to_string().as_bytes(), Default::default()).unwrap();
        assert!(!format!("{history:?}").contains("MARKED"));
        let stored = HashMap::from([(secret("db"), history)]);
        let pod = inventory.namespaces.get("n")?.values().next()?.running.first()?;
        find(pod, &pod.containers[0], &stored).first().map(|rewrite| (rewrite.basis, rewrite.is_likely_race()))
    }

    fn key_a(second: i64) -> Value {
        write(second, json!({"f:data": {".": {}, "f:a": {}}, "f:type": {}}))
    }

    fn label(second: i64) -> Value {
        write(second, json!({"f:metadata": {"f:labels": {".": {}, "f:x": {}}}}))
    }

    #[test]
    fn the_less_else_a_writer_owns_the_surer_a_finding_is() {
        let also = |fields| with(key_a(500), json!({"fieldsV1": fields}));
        let labelled = also(label(0)["fieldsV1"].take());
        let last_applied =
            json!({"f:annotations": {".": {}, "f:kubectl.kubernetes.io/last-applied-configuration": {}}});
        let applied = with(write(500, json!({"f:stringData": {"f:a": {}}})), json!({"operation": "Apply"}));
        let produced = with(labelled.clone(), json!({"manager": "externalsecrets.external-secrets.io/db"}));
        let table = [
            ("written before", vec![key_a(99)], None),
            ("in the same second", vec![key_a(100)], Some((SameSecond, true))),
            ("a minute later", vec![key_a(160)], Some((UsedKeysOnly, true))),
            ("more than a minute later", vec![key_a(161)], Some((UsedKeysOnly, false))),
            ("a label alone", vec![key_a(0), label(500)], None),
            ("an unused key", vec![key_a(0), write(500, json!({"f:data": {"f:b": {}}}))], None),
            ("both keys", vec![also(json!({"f:data": {"f:b": {}}}))], Some((OtherKeys, false))),
            ("before another writer", vec![key_a(500), label(600)], Some((OtherKeys, false))),
            ("server-side apply", vec![applied], Some((OtherKeys, false))),
            ("client-side apply", vec![also(json!({"f:metadata": last_applied}))], Some((UsedKeysOnly, false))),
            ("key and label", vec![labelled], Some((Metadata, false))),
            ("made immutable", vec![also(json!({"f:immutable": {}}))], Some((Metadata, false))),
            ("a producer", vec![produced], Some((Producer, false))),
            ("no managedFields", vec![], None),
        ];
        for (name, writes, want) in table {
            assert_eq!(found(&pod(false), &object(0, &Vec::from_iter(&writes))), want, "{name}");
        }
    }

    #[test]
    fn an_object_that_is_younger_than_the_container_was_not_read_by_it() {
        let table = [
            (false, 99, None),
            (false, 100, None),
            (true, 100, Some((SameSecond, true))),
            (true, 105, Some((Created, true))),
            (false, 500, Some((Created, false))),
        ];
        for (optional, created, want) in table {
            assert_eq!(found(&pod(optional), &object(created, &[&key_a(created)])), want, "{optional} {created}");
        }
        assert_eq!(found(&pod(true), &with(object(500, &[]), json!({"data": {"a": null}}))), None);
    }

    #[test]
    fn the_record_settles_what_times_cannot() {
        let pin = |uid, rv| json!({"uid": uid, "rv": rv});
        let table = [
            ("unchanged, whatever the clocks say", pin("u", "9"), object(0, &[&key_a(102)]), None),
            ("immutable", with(pin("u", "5"), json!({"immutable": true})), object(0, &[&key_a(500)]), None),
            ("moved by a label", pin("u", "5"), object(0, &[&key_a(0), &label(500)]), None),
            ("moved before the start", pin("u", "5"), object(0, &[&key_a(95)]), None),
            ("moved by the key", pin("u", "5"), object(0, &[&key_a(500)]), Some(UsedKeysOnly)),
            ("moved within one second", pin("u", "5"), object(100, &[&key_a(100)]), Some(SameSecond)),
            ("moved without a trace", pin("u", "5"), object(0, &[]), Some(VersionOnly)),
            ("replaced before the start", pin("old", "5"), object(95, &[&key_a(95)]), None),
            ("replaced at the start", pin("old", "5"), object(100, &[&key_a(100)]), Some(SameSecond)),
            ("replaced afterwards", pin("old", "5"), object(500, &[]), Some(Created)),
            ("absent then", Value::Null, object(500, &[]), Some(Created)),
        ];
        for (name, pin, object, want) in table {
            let record = json!({"v": 1, "objects": {"secret/db": pin}}).to_string();
            let pod = with(pod(false), json!({"metadata": {"annotations": {names::CONFIRMED: record}}}));
            assert_eq!(found(&pod, &object).map(|(basis, _)| basis), want, "{name}");
        }
    }

    #[test]
    fn only_the_present_run_of_a_container_counts() {
        let statuses = |statuses| with(pod(false), json!({"status": {"containerStatuses": statuses}}));
        let init = |statuses| {
            let spec = json!({"initContainers": pod(false)["spec"]["containers"], "containers": []});
            with(
                pod(false),
                json!({"spec": spec, "status": {"containerStatuses": [], "initContainerStatuses": statuses}}),
            )
        };
        let ended = json!([{"name": "c", "state": {"terminated": {"exitCode": 0, "startedAt": at(100).to_string()}}}]);
        let table = [
            ("restarted since", statuses(running(600)), false),
            ("ended", statuses(ended.clone()), false),
            ("a finished init container", init(ended), false),
            ("a sidecar", init(running(100)), true),
            ("leaving", with(pod(false), json!({"metadata": {"deletionTimestamp": at(700).to_string()}})), false),
            (
                "a slow node clock",
                with(pod(false), json!({"metadata": {"creationTimestamp": at(501).to_string()}})),
                false,
            ),
        ];
        for (name, pod, want) in table {
            assert_eq!(found(&pod, &object(0, &[&key_a(500)])).is_some(), want, "{name}");
        }
    }
}
