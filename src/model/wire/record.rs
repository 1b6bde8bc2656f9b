//! The annotations that refgate writes for itself to read: `refgate.dev/confirmed`, which says what a Pod was
//! confirmed against, and `refgate.dev/waived`, which says what a Job gave up on.
//!
//! Later releases must read format 1 of each, so add fields to them and change none.

use crate::model::{DataRef, Version, names, text};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// About 90 objects with names of ordinary length.
pub const MAX_BYTES: usize = 8 * 1024;
const FORMAT: u32 = 1;
/// In each list of stale nodes.
const MOST_NODES: usize = 16;
/// Of the things that were unmet, each in up to 300 bytes.
const MOST_UNMET: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    v: u32,
    /// By `kind/name`. `None` was confirmed absent.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub objects: BTreeMap<String, Option<Pin>>,
    /// How many objects did not fit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub omitted: usize,
    /// The Pod was let go with something still unmet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub incomplete: bool,
    /// What its containers started without, each as a reason and an object. A Pod that has any is unconfirmed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmet: Vec<String>,
    /// Some API server's cache could not be asked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial: bool,
    /// The Pod is kept off the stale nodes by a label of theirs, so its affinity does not show their names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub steered: bool,
    /// Nodes that held a copy of an object that was confirmed absent, and so has no pin to list them in.
    #[serde(default, rename = "staleOn", skip_serializing_if = "Vec::is_empty")]
    pub stale_on: Vec<String>,
    /// Every stale node that the check found is listed, or closed to the Pod. The check looks only for copies of what
    /// the kubelet reads for the Pod.
    #[serde(default, rename = "nodesChecked", skip_serializing_if = "is_default")]
    pub nodes_checked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pin {
    pub uid: String,
    pub rv: Version,
    #[serde(default, skip_serializing_if = "is_default")]
    pub immutable: bool,
    /// Nodes that held an older copy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stale_on: Vec<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Pin {
    pub fn new(uid: String, rv: Version, immutable: bool) -> Self {
        Self { uid, rv, immutable, stale_on: Vec::new() }
    }
}

impl Record {
    pub fn new(incomplete: bool) -> Self {
        Self {
            v: FORMAT,
            objects: BTreeMap::new(),
            omitted: 0,
            incomplete,
            unmet: Vec::new(),
            partial: false,
            steered: false,
            stale_on: Vec::new(),
            nodes_checked: false,
        }
    }

    /// `None` where there is no record, or one that this release cannot read.
    pub fn read(meta: &ObjectMeta) -> Option<Self> {
        serde_json::from_str::<Self>(names::annotation(meta, names::CONFIRMED)?)
            .ok()
            .filter(|record| record.v == FORMAT)
    }

    /// The webhook never sees a Pod with the skip label, so its record may have been copied from another Pod.
    pub fn read_trusted(meta: &ObjectMeta) -> Option<Self> {
        Self::read(meta).filter(|_| !names::skipped(meta))
    }

    /// Returns the list for that object, which may have had no room for them all.
    pub fn note_stale<'a>(&mut self, object: &DataRef, nodes: impl Iterator<Item = &'a String>) -> &[String] {
        let list = match self.objects.get_mut(&object.to_string()) {
            Some(Some(pin)) => &mut pin.stale_on,
            _ => &mut self.stale_on,
        };
        list.extend(nodes.take(MOST_NODES - list.len()).cloned());
        list
    }

    pub fn note_unmet(&mut self, unmet: impl IntoIterator<Item = String>) {
        let distinct = BTreeSet::from_iter(unmet);
        self.unmet = distinct.iter().take(MOST_UNMET).map(|entry| text::shorten(entry, 300)).collect();
    }

    pub fn stale_nodes(&self) -> impl Iterator<Item = &String> {
        self.objects.values().flatten().flat_map(|pin| &pin.stale_on).chain(&self.stale_on)
    }

    /// The annotation's value, in at most `room` bytes. Immutable objects go last, as stale nodes are told by them.
    pub fn encode(&self, room: usize) -> Option<String> {
        /// `{"v":1,"objects":{},"omitted":2000,"incomplete":true,"partial":true,"steered":true,"nodesChecked":true}`
        const FRAME: usize = 103;
        let room = room.min(MAX_BYTES);
        let whole = serde_json::to_string(self).ok()?;
        if whole.len() <= room {
            return Some(whole);
        }
        let mut left = room.checked_sub(FRAME)?;
        let mut unmet = self.unmet.clone();
        match left.checked_sub(serde_json::to_string(&unmet).ok()?.len() + r#","unmet":"#.len()) {
            Some(rest) if !unmet.is_empty() => left = rest,
            _ => unmet.clear(),
        }
        let mut entries: Vec<_> = self.objects.clone().into_iter().collect();
        entries.sort_by_key(|(_, pin)| !pin.as_ref().is_some_and(|pin| pin.immutable));
        // As a pair an entry is one byte longer than as a member with its comma.
        entries.retain(|entry| {
            let rest = serde_json::to_string(entry).ok().and_then(|json| left.checked_sub(json.len()));
            left = rest.unwrap_or(left);
            rest.is_some()
        });
        let omitted = self.objects.len() - entries.len();
        // The list for the absent objects is left out, and the nodes in it must not pass for clean.
        let nodes_checked = self.nodes_checked && self.stale_on.is_empty();
        let objects = entries.into_iter().collect();
        serde_json::to_string(&Self { objects, omitted, unmet, stale_on: Vec::new(), nodes_checked, ..*self }).ok()
    }
}

/// The findings that a suspended Job was resumed in spite of. Its Pods do not wait for them all over again.
#[derive(Default, Serialize, Deserialize)]
pub struct Waiver {
    v: u32,
    pub findings: BTreeSet<String>,
}

impl Waiver {
    pub fn encode(findings: BTreeSet<String>) -> String {
        serde_json::to_string(&Self { v: FORMAT, findings }).unwrap_or_default()
    }

    /// It is empty where there is none that this release can read.
    pub fn read(meta: &ObjectMeta) -> Self {
        let parsed = names::annotation(meta, names::WAIVED).and_then(|json| serde_json::from_str::<Self>(json).ok());
        parsed.filter(|waiver| waiver.v == FORMAT).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{annotated, from, seeded, stored_in_format_1};
    use proptest::prelude::*;

    fn read(value: &str) -> Option<Record> {
        Record::read(&annotated(&[(names::CONFIRMED, value)]))
    }

    #[test]
    fn a_waiver_of_format_1_is_read() {
        let template = from(stored_in_format_1("job-waived")["spec"]["template"]["metadata"].take());
        assert_eq!(Waiver::read(&template).findings, ["ObjectMissing secret/absent".to_owned()].into());
    }

    #[test]
    fn format_1_is_read_whole_and_written_back_the_same() {
        let value = r#"{"v":1,"objects":{"configmap/a":null,"secret/b":{"uid":"u","rv":"12","immutable":true,"staleOn":["n"]}},"omitted":2,"incomplete":true}"#;
        assert_eq!(read(value).unwrap().encode(MAX_BYTES).unwrap(), value);
        assert!(read(r#"{"v":1,"added later":0}"#).is_some());
        assert_eq!([read(r#"{"v":2}"#), read("nonsense")], [None, None]);
    }

    #[test]
    fn a_record_with_no_room_for_its_stale_nodes_keeps_what_was_absent_and_vouches_for_no_node() {
        let nodes = Vec::from_iter((0..MOST_NODES).map(|index| format!("node-{index}")));
        let record =
            Record { stale_on: nodes, ..read(r#"{"v":1,"objects":{"secret/s":null},"nodesChecked":true}"#).unwrap() };
        assert_eq!(record.encode(150).unwrap(), r#"{"v":1,"objects":{"secret/s":null}}"#);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_record_fits_its_room_and_counts_what_it_left_out(count in 0usize..150, room in 0usize..10_000) {
            let entry = |i| (format!("secret/s-{i}"), Some(Pin::new("u".into(), "1".parse().unwrap(), i == 99)));
            match (Record { objects: (0..count).map(entry).collect(), unmet: vec!["ProducerFailed secret/s-0".into()], ..Record::new(true) }).encode(room) {
                None => prop_assert!(room < 103),
                Some(value) => {
                    let record = read(&value).unwrap();
                    prop_assert!(value.len() <= room.min(MAX_BYTES));
                    prop_assert_eq!(record.objects.len() + record.omitted, count);
                    prop_assert!(room < 150 || !record.unmet.is_empty());
                    prop_assert!(count < 100 || room < 240 || record.objects.contains_key("secret/s-99"));
                }
            }
        }
    }
}
