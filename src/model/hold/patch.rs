//! JSON Patches for Pods. Each touches only refgate's own fields, so fields that it does not know survive.
//!
//! An admission patch that does not apply fails the creation whatever the `failurePolicy`, so every operation is
//! built from a [`Shape`] that says which parents exist.

use crate::model::{
    Record, Version,
    names::{self, ANNOTATION_BYTES},
    wire::pod::PodSpec,
};
use json_patch::{
    AddOperation, Patch, PatchOperation, RemoveOperation, ReplaceOperation, TestOperation, jsonptr::PointerBuf,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

#[derive(Default)]
pub struct Edits(Vec<PatchOperation>);

impl Edits {
    /// For a stored object: fails unless it is still exactly as it was when the decision was made.
    pub fn guarded(uid: &str, version: &Version) -> Self {
        let at = |field| PointerBuf::from_tokens(["metadata", field]);
        // A replaced resourceVersion that is out of date gives 409, where a failed test gives a nondescript 422.
        Self(vec![
            PatchOperation::Test(TestOperation { path: at("uid"), value: json!(uid) }),
            PatchOperation::Replace(ReplaceOperation { path: at("resourceVersion"), value: json!(version) }),
        ])
    }

    pub fn add(&mut self, path: &[&str], value: Value) {
        self.0.push(PatchOperation::Add(AddOperation { path: PointerBuf::from_tokens(path.iter().copied()), value }));
    }

    pub fn remove(&mut self, path: &[&str]) {
        self.0.push(PatchOperation::Remove(RemoveOperation { path: PointerBuf::from_tokens(path.iter().copied()) }));
    }

    pub fn into_patch(self) -> Patch {
        Patch(self.0)
    }
}

/// What a patch must know about one `metadata`. Its methods keep it up to date with the edits that they make.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    path: &'static [&'static str],
    exists: bool,
    has_labels: bool,
    has_annotations: bool,
    pub held: bool,
    unconfirmed: bool,
    pub recorded: bool,
    /// Bytes left for annotations, not counting a record.
    room: usize,
}

impl Shape {
    pub fn of(meta: Option<&ObjectMeta>) -> Self {
        Self::at(&["metadata"], meta)
    }

    pub fn at(path: &'static [&'static str], meta: Option<&ObjectMeta>) -> Self {
        let annotations = meta.and_then(|meta| meta.annotations.as_ref());
        let others = annotations.into_iter().flatten().filter(|(key, _)| *key != names::CONFIRMED);
        Self {
            path,
            exists: meta.is_some(),
            has_labels: meta.is_some_and(|meta| meta.labels.is_some()),
            has_annotations: annotations.is_some(),
            held: meta.is_some_and(|meta| names::label(meta, names::HELD).is_some()),
            unconfirmed: meta.is_some_and(|meta| names::label(meta, names::UNCONFIRMED).is_some()),
            recorded: annotations.is_some_and(|map| map.contains_key(names::CONFIRMED)),
            room: ANNOTATION_BYTES.saturating_sub(others.map(|(key, value)| key.len() + value.len()).sum()),
        }
    }

    fn set(&mut self, edits: &mut Edits, map: &str, had_map: bool, key: &str, value: &str) {
        if !std::mem::replace(&mut self.exists, true) {
            edits.add(self.path, json!({}));
        }
        if had_map {
            edits.add(&[self.path, &[map, key]].concat(), json!(value));
        } else {
            edits.add(&[self.path, &[map]].concat(), json!({key: value}));
        }
    }

    pub fn label(&mut self, edits: &mut Edits, key: &str, value: &str) {
        let had_map = std::mem::replace(&mut self.has_labels, true);
        self.set(edits, "labels", had_map, key, value);
    }

    pub fn has_room_for(&self, key: &str, value: &str) -> bool {
        key.len() + value.len() <= self.room
    }

    /// Returns false, and does nothing, where the API would refuse the object for its size.
    pub fn annotate(&mut self, edits: &mut Edits, key: &str, value: &str) -> bool {
        if !self.has_room_for(key, value) {
            return false;
        }
        self.room -= key.len() + value.len();
        let had_map = std::mem::replace(&mut self.has_annotations, true);
        self.set(edits, "annotations", had_map, key, value);
        true
    }

    pub fn set_held(&mut self, edits: &mut Edits, held: bool) {
        let had = std::mem::replace(&mut self.held, held);
        self.switch(edits, names::HELD, had, held);
    }

    fn switch(&mut self, edits: &mut Edits, label: &str, had: bool, wanted: bool) {
        if wanted && !had {
            self.label(edits, label, "true");
        } else if had && !wanted {
            edits.remove(&[self.path, &["labels", label]].concat());
        }
    }

    /// The label follows the record, so that a copy of an unconfirmed Pod is not taken for one.
    pub fn set_record(&mut self, edits: &mut Edits, record: Option<&Record>) {
        let unconfirmed = record.is_some_and(|record| !record.unmet.is_empty());
        let had = std::mem::replace(&mut self.unconfirmed, unconfirmed);
        self.switch(edits, names::UNCONFIRMED, had, unconfirmed);
        let value = record.and_then(|record| record.encode(self.room.saturating_sub(names::CONFIRMED.len())));
        let written = value.is_some_and(|value| self.annotate(edits, names::CONFIRMED, &value));
        if std::mem::replace(&mut self.recorded, written) && !written {
            edits.remove(&[self.path, &["annotations", names::CONFIRMED]].concat());
        }
    }
}

#[derive(Clone, Debug)]
pub struct PodShape {
    pub meta: Shape,
    /// Where refgate's gate is in the list.
    pub gate: Option<usize>,
    has_gates: bool,
}

impl PodShape {
    pub fn of(meta: Option<&ObjectMeta>, spec: &PodSpec) -> Self {
        let gates = spec.scheduling_gates.as_ref();
        let gate = gates.and_then(|gates| gates.iter().position(|gate| gate.name == names::GATE));
        Self { meta: Shape::of(meta), gate, has_gates: gates.is_some() }
    }

    /// For a new Pod: adds the gate and the label, and drops any record that it arrived with.
    pub fn hold(mut self, edits: &mut Edits) {
        match (self.gate, self.has_gates) {
            (Some(_), _) => {}
            (None, true) => edits.add(&["spec", "schedulingGates", "-"], json!({"name": names::GATE})),
            (None, false) => edits.add(&["spec", "schedulingGates"], json!([{"name": names::GATE}])),
        }
        self.meta.set_held(edits, true);
        self.meta.set_record(edits, None);
    }

    /// Leaves the Pod without gate and label, and with this record or none.
    pub fn release(mut self, edits: &mut Edits, record: Option<&Record>) {
        if let Some(index) = self.gate {
            edits.remove(&["spec", "schedulingGates", &index.to_string()]);
        }
        self.meta.set_held(edits, false);
        self.meta.set_record(edits, record);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{any_metadata, apply, from, maybe, object, seeded};
    use k8s_openapi::api::core::v1::Pod;
    use proptest::prelude::*;

    fn any_pod() -> impl Strategy<Value = Value> {
        let gates = prop::sample::subsequence(vec!["a/first", names::GATE, "z/last"], 0..=3)
            .prop_map(|names| names.iter().map(|name| json!({"name": name})).collect());
        (any_metadata(), maybe(gates)).prop_map(|(metadata, gates)| {
            object([
                ("metadata", metadata),
                ("spec", Some(object([("schedulingGates", gates), ("future", Some(json!(1)))]))),
            ])
        })
    }

    fn edited(pod: &Value, edit: impl FnOnce(PodShape, &mut Edits)) -> Value {
        let mut edits = Edits::default();
        edit(
            PodShape::of(from::<Option<ObjectMeta>>(pod["metadata"].clone()).as_ref(), &from(pod["spec"].clone())),
            &mut edits,
        );
        apply(pod, edits)
    }

    /// The gates, labels and annotations that are refgate's, and those that are not.
    fn marks(pod: &Value) -> (Vec<String>, Vec<String>) {
        let Pod { metadata, spec, .. } = from(object([
            ("metadata", pod.get("metadata").filter(|m| !m.is_null()).cloned()),
            ("spec", Some(pod["spec"].clone())),
        ]));
        let gates = spec.unwrap().scheduling_gates.into_iter().flatten().map(|gate| gate.name);
        let keys = metadata.labels.into_iter().chain(metadata.annotations).flat_map(|map| map.into_keys());
        gates
            .chain(keys)
            .partition(|name| [names::GATE, names::HELD, names::UNCONFIRMED, names::CONFIRMED].contains(&name.as_str()))
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn holding_applies_to_any_pod_and_is_idempotent(pod in any_pod()) {
            let held = edited(&pod, PodShape::hold);
            prop_assert_eq!(marks(&held), (vec![names::GATE.into(), names::HELD.into()], marks(&pod).1));
            prop_assert_eq!(&held["spec"]["future"], 1);
            prop_assert_eq!(&edited(&held, PodShape::hold), &held);
        }

        #[test]
        fn releasing_applies_to_any_pod_and_is_idempotent(pod in any_pod()) {
            let record = Record::new(false);
            let release = |pod: &Value| edited(pod, |shape, edits| shape.release(edits, Some(&record)));
            let released = release(&pod);
            prop_assert_eq!(marks(&released), (vec![names::CONFIRMED.into()], marks(&pod).1));
            prop_assert_eq!(&released["metadata"]["annotations"][names::CONFIRMED], r#"{"v":1}"#);
            prop_assert_eq!(&release(&released), &released);
        }
    }

    #[test]
    fn the_record_gives_way_where_it_would_make_the_pod_invalid() {
        let pod = json!({"metadata": {"annotations": {"a": "x".repeat(ANNOTATION_BYTES - 20)}}, "spec": {}});
        let record = Record::new(false);
        assert_eq!(edited(&pod, |shape, edits| shape.release(edits, Some(&record))), pod);
    }
}
