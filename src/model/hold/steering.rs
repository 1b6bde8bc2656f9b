//! The node affinity that keeps a Pod off stale nodes.

use crate::model::{
    Record,
    check::placement::{Placement, is_empty},
    hold::patch::Edits,
    text,
    wire::pod::Pod,
};
use serde_json::{Value, json};
use std::collections::BTreeSet;

const REQUIRED: [&str; 4] = ["spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"];

/// The API lets a gated Pod's terms grow, but not change or multiply, and `matchFields` takes one value each.
pub fn exclude(placement: &Placement, edits: &mut Edits, nodes: &BTreeSet<String>) {
    let entry = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    let entries: Vec<Value> = nodes.iter().map(entry).collect();
    if placement.terms.is_empty() && !entries.is_empty() {
        let (path, missing) = REQUIRED.split_at((placement.depth + 2).min(REQUIRED.len()));
        let required = json!({"nodeSelectorTerms": [{"matchFields": entries}]});
        return edits.add(path, missing.iter().rev().fold(required, |inner, field| json!({*field: inner})));
    }
    // An empty term matches no node, and must stay empty.
    for (index, term) in placement.terms.iter().enumerate().filter(|(_, term)| !is_empty(term)) {
        let old: Vec<Value> = term.match_fields.iter().flatten().map(|old| json!(old)).collect();
        // If another webhook put the gate back, an earlier release has left its entries here.
        let new: Vec<Value> = entries.iter().filter(|entry| !old.contains(entry)).cloned().collect();
        if !new.is_empty() {
            let index = index.to_string();
            edits.add(
                &[&REQUIRED[..], &["nodeSelectorTerms", &index, "matchFields"]].concat(),
                json!([old, new].concat()),
            );
        }
    }
}

/// A warning for a Pod that the scheduler cannot place, and that refgate has kept off some node.
pub fn warning(pod: &Pod, record: &Record) -> Option<String> {
    let mut conditions = pod.status.conditions.iter();
    conditions
        .find(|condition| condition.type_ == "PodScheduled" && condition.reason.as_deref() == Some("Unschedulable"))?;
    let placement = Placement::of(&pod.spec);
    let excluded: BTreeSet<_> =
        record.stale_nodes().filter(|node| placement.excludes(node)).map(|node| text::printable(node)).collect();
    (!excluded.is_empty()).then(|| {
        format!(
            "This Pod is still unschedulable. The cause may be that refgate keeps it off {}, which held a stale copy. \
             That cannot be undone: delete the Pod to clear it",
            text::some_of(&excluded, 10, ", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        check::placement::NodeFacts,
        testing::{apply, from, maybe, object, seeded},
    };
    use proptest::prelude::*;

    fn placement(pod: &Value) -> Placement {
        Placement::of(&from(pod["spec"].clone()))
    }

    fn steered(pod: &Value) -> Value {
        let mut edits = Edits::default();
        exclude(&placement(pod), &mut edits, &["a".into(), "b".into()].into());
        apply(pod, edits)
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn excluding_takes_away_those_nodes_and_no_others_and_is_idempotent(affinity in any_affinity()) {
            let nodes = ["a", "b", "c", "d"].map(|name| NodeFacts { name: name.into(), ..NodeFacts::default() });
            let pod = json!({"spec": object([("affinity", affinity)])});
            let mut want = placement(&pod).candidates(&nodes, &[]);
            want.retain(|name| name != "a" && name != "b");
            prop_assert_eq!(placement(&steered(&pod)).candidates(&nodes, &[]), want);
            prop_assert_eq!(steered(&steered(&pod)), steered(&pod));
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
