//! The node affinity that keeps a Pod off stale nodes.

use crate::model::{
    Record,
    hold::patch::Edits,
    needs::origin::Origin,
    stale::{
        placement::{Placement, is_empty},
        steer::Exclusion,
    },
    text,
    wire::pod::Pod,
};
use serde_json::{Value, json};
use std::collections::BTreeSet;

const REQUIRED: [&str; 4] = ["spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"];

/// The API lets a gated Pod's terms grow, but not change or multiply, and `matchFields` takes one value each.
pub fn exclude(placement: &Placement, edits: &mut Edits, nodes: &BTreeSet<String>, how: &Exclusion) {
    let not_in = |key: &str, values: Value| json!({"key": key, "operator": "NotIn", "values": values});
    let (field, entries) = match how {
        Exclusion::ByName { .. } => {
            ("matchFields", Vec::from_iter(nodes.iter().map(|node| not_in("metadata.name", json!([node])))))
        }
        Exclusion::ByLabel { values, .. } if values.is_empty() => return,
        Exclusion::ByLabel { key, values } => ("matchExpressions", vec![not_in(key, json!(values))]),
    };
    if placement.terms.is_empty() && !entries.is_empty() {
        let (path, missing) = REQUIRED.split_at((placement.depth + 2).min(REQUIRED.len()));
        let required = json!({"nodeSelectorTerms": [{field: entries}]});
        return edits.add(path, missing.iter().rev().fold(required, |inner, field| json!({*field: inner})));
    }
    // An empty term matches no node, and must stay empty.
    for (index, term) in placement.terms.iter().enumerate().filter(|(_, term)| !is_empty(term)) {
        let old = if matches!(how, Exclusion::ByName { .. }) { &term.match_fields } else { &term.match_expressions };
        let old: Vec<Value> = old.iter().flatten().map(|old| json!(old)).collect();
        // If another webhook put the gate back, an earlier release has left its entries here.
        let new: Vec<Value> = entries.iter().filter(|entry| !old.contains(entry)).cloned().collect();
        if !new.is_empty() {
            let index = index.to_string();
            edits.add(&[&REQUIRED[..], &["nodeSelectorTerms", &index, field]].concat(), json!([old, new].concat()));
        }
    }
}

pub fn is_unschedulable(pod: &Pod) -> bool {
    let mut conditions = pod.status.conditions.iter();
    conditions
        .any(|condition| condition.type_ == "PodScheduled" && condition.reason.as_deref() == Some("Unschedulable"))
}

/// The nodes that refgate has kept the Pod off, as far as its record lists them.
pub fn excluded(pod: &Pod, record: &Record) -> BTreeSet<String> {
    let placement = Placement::of(&pod.spec);
    record
        .stale_nodes()
        .filter(|node| record.steered || placement.excludes(node))
        .map(|node| text::printable(node))
        .collect()
}

/// A steered Pod may yet be scheduled, and a pipeline's controller fails its run if the Pod goes. So it is deleted only for
/// a Job, or for a controller that keeps revisions.
pub fn is_replaceable(pod: &Pod) -> bool {
    let Origin::Owned { owner, revision, .. } = Origin::of_pod(&pod.metadata) else { return false };
    owner.is_controller && (revision.is_some() || owner.is("apps", "ReplicaSet") || owner.is("batch", "Job"))
}

/// A warning for a Pod that the scheduler cannot place, and that refgate has kept off some node.
pub fn warning(pod: &Pod, record: &Record) -> Option<String> {
    let excluded = excluded(pod, record);
    if !is_unschedulable(pod) || excluded.is_empty() {
        return None;
    }
    let remedy = if is_replaceable(pod) {
        "Once such a node is clean, refgate deletes the Pod, unless that would fail its Job"
    } else {
        "That cannot be undone: once such a node is clean, delete the Pod and create it again from its manifest"
    };
    Some(format!(
        "This Pod is still unschedulable. The cause may be that refgate keeps it off {}, which held a stale copy. {remedy}",
        text::some_of(&excluded, 10, ", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        stale::placement::NodeFacts,
        testing::{apply, from, maybe, object, seeded},
    };
    use proptest::prelude::*;

    fn placement(pod: &Value) -> Placement {
        Placement::of(&from(pod["spec"].clone()))
    }

    fn steered(pod: &Value, by_label: bool) -> Value {
        let avoid: BTreeSet<String> = ["a".into(), "b".into()].into();
        let how = if by_label {
            Exclusion::ByLabel { key: "id", values: avoid.clone() }
        } else {
            Exclusion::ByName { has_karpenter: false }
        };
        let mut edits = Edits::default();
        exclude(&placement(pod), &mut edits, &avoid, &how);
        apply(pod, edits)
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn excluding_takes_away_those_nodes_and_no_others_and_is_idempotent(affinity in any_affinity(), by_label: bool) {
            let node = |name: &str| NodeFacts { name: name.into(), labels: [("id".into(), name.into())].into(), taints: Vec::new() };
            let nodes = ["a", "b", "c", "d"].map(node);
            let pod = json!({"spec": object([("affinity", affinity)])});
            let mut want = placement(&pod).candidates(&nodes, &[]);
            want.retain(|name| name != "a" && name != "b");
            prop_assert_eq!(placement(&steered(&pod, by_label)).candidates(&nodes, &[]), want);
            prop_assert_eq!(steered(&steered(&pod, by_label), by_label), steered(&pod, by_label));
        }
    }

    fn any_affinity() -> impl Strategy<Value = Option<Value>> {
        let named = |name| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        let terms = prop::sample::subsequence(
            vec![
                json!({}),
                json!({"matchExpressions": [{"key": "zone", "operator": "DoesNotExist"}]}),
                named("a"),
                named("c"),
            ],
            1..=4,
        );
        let required = maybe(terms.prop_map(|terms| json!({"nodeSelectorTerms": terms})));
        let node = maybe(required.prop_map(|required| object([(REQUIRED[3], required)])));
        maybe(node.prop_map(|node| object([("nodeAffinity", node)])))
    }
}
