//! Builders and strategies for unit tests.

use crate::model::{
    DataRef, Facts, Kind, Needs, Policy,
    hold::patch::Edits,
    manifests::catalog::assumed,
    names,
    needs::{annotations::AnnotationMatch, catalog::Catalog, origin::Origin},
    rollout::declared::Declared,
    verdict::case::Case,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use proptest::{prelude::*, test_runner::RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

pub fn from<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_slice(value.to_string().as_bytes()).unwrap()
}

/// An object that commit 98908f3 stored.
pub fn stored_in_format_1(name: &str) -> Value {
    let path = format!("{}/tests/fixtures/format-1-state/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

pub fn annotated(annotations: &[(&str, &str)]) -> ObjectMeta {
    let annotations = annotations.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    ObjectMeta { annotations: Some(annotations), ..ObjectMeta::default() }
}

/// A PodSpec whose container `c` mounts the volume as `v`.
pub fn mounting(mut volume: Value) -> Value {
    volume["name"] = json!("v");
    json!({"containers": [{"name": "c", "volumeMounts": [{"name": "v"}]}], "volumes": [volume]})
}

pub fn secret(name: &str) -> DataRef {
    DataRef::new(Kind::Secret, name)
}

/// So many seconds after the beginning of a test's story.
pub fn at(second: i64) -> jiff::Timestamp {
    jiff::Timestamp::from_second(1_700_000_000 + second).unwrap()
}

/// The controller's first check of a Pod with no owner, which was created at second 1000.
pub fn case(needs: &Needs) -> Case<'_> {
    static ORIGIN: LazyLock<Origin> = LazyLock::new(|| Origin::of_pod(&ObjectMeta::default()));
    static CATALOG: LazyLock<Catalog> = LazyLock::new(|| assumed(Declared::default()));
    let (policy, created, age) = (Policy::default(), at(1000), Duration::ZERO);
    Case {
        namespace: "n",
        needs,
        origin: &ORIGIN,
        policy,
        catalog: &CATALOG,
        created,
        age,
        downtime: &[],
        will_be_scheduled: false,
        has_time: true,
    }
}

pub fn stored(fields: Value, matches: &[AnnotationMatch]) -> Arc<Facts> {
    let mut object = json!({"metadata": {"uid": "u", "resourceVersion": "1"}});
    json_patch::merge(&mut object, &fields);
    Arc::new(Facts::parse(object.to_string().as_bytes(), matches, Declared::default()).unwrap())
}

pub fn apply(document: &Value, edits: Edits) -> Value {
    let mut document = document.clone();
    json_patch::patch(&mut document, &edits.into_patch()).unwrap();
    document
}

/// An object without the fields that are `None`.
pub fn object<const N: usize>(fields: [(&str, Option<Value>); N]) -> Value {
    fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Absent, null, or a value.
pub fn maybe(value: impl Strategy<Value = Value>) -> impl Strategy<Value = Option<Value>> {
    (0..4, value).prop_map(|(choice, value)| match choice {
        0 => None,
        1 => Some(Value::Null),
        _ => Some(value),
    })
}

pub fn any_metadata() -> impl Strategy<Value = Option<Value>> {
    let map = |entries: Vec<(&'static str, &'static str)>| {
        let most = entries.len();
        maybe(prop::sample::subsequence(entries, 0..=most).prop_map(|entries| entries.into_iter().collect()))
    };
    let labels = map(vec![("app", "a"), (names::HELD, "true"), (names::UNCONFIRMED, "true"), (names::SKIP, "true")]);
    let annotations =
        map(vec![("a~/b", ""), (names::CONFIRMED, "forged"), (names::WAIT_FOR, "cm/a"), (names::SUSPENDED, "true")]);
    maybe(
        (labels, annotations)
            .prop_map(|(labels, annotations)| object([("labels", labels), ("annotations", annotations)])),
    )
}
