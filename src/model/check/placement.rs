//! Which nodes a Pod could go to, and the patch that keeps it off some of them.
//!
//! This covers what does not change by itself: selector, affinity, taints and a volume's node. It leaves free
//! resources and other Pods to the scheduler.

use crate::model::{hold::patch::Edits, wire::pod::PodSpec};
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

const REQUIRED: [&str; 4] = ["spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"];

#[derive(Clone, Debug, Default)]
pub struct NodeFacts {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default)]
pub struct Placement {
    selector: Vec<(String, String)>,
    /// How many parts of [`REQUIRED`] exist below `spec`.
    depth: usize,
    terms: Vec<NodeSelectorTerm>,
    tolerations: Vec<Toleration>,
    pub claims: Vec<String>,
}

impl Placement {
    pub fn of(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref();
        let node = affinity.and_then(|affinity| affinity.node_affinity.as_ref());
        let required = node.and_then(|node| node.required_during_scheduling_ignored_during_execution.as_ref());
        let claims = spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        // Every Pod gets two tolerations with a time limit, for nodes that are not ready. Those are no place to go.
        let lasting = spec.tolerations.iter().filter(|toleration| toleration.toleration_seconds.is_none());
        Self {
            selector: spec.node_selector.clone().into_iter().collect(),
            depth: usize::from(affinity.is_some()) + usize::from(node.is_some()) + usize::from(required.is_some()),
            terms: required.map(|required| required.node_selector_terms.clone()).unwrap_or_default(),
            tolerations: lasting.cloned().collect(),
            claims: claims.map(|claim| claim.claim_name.clone()).collect(),
        }
    }

    /// The nodes that fit now or, if there is none, those that will once they are uncordoned or ready again.
    ///
    /// `volumes` holds the node affinity of each volume that the Pod's claims are bound to.
    pub fn candidates(&self, nodes: &[NodeFacts], volumes: &[NodeSelector]) -> BTreeSet<String> {
        let recovered = |node: &NodeFacts| {
            let lasting = node.taints.iter().filter(|taint| !taint.key.starts_with("node.kubernetes.io/"));
            NodeFacts { taints: lasting.cloned().collect(), ..node.clone() }
        };
        let now: BTreeSet<_> =
            nodes.iter().filter(|node| self.fits(node, volumes)).map(|node| node.name.clone()).collect();
        if !now.is_empty() {
            return now;
        }
        nodes.iter().map(recovered).filter(|node| self.fits(node, volumes)).map(|node| node.name).collect()
    }

    fn fits(&self, node: &NodeFacts, volumes: &[NodeSelector]) -> bool {
        let any_term = |terms: &[NodeSelectorTerm]| terms.iter().any(|term| matches_term(term, node));
        let tolerated = |taint: &Taint| self.tolerations.iter().any(|toleration| tolerates(toleration, taint));
        self.selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && (self.terms.is_empty() || any_term(&self.terms))
            && volumes.iter().all(|volume| any_term(&volume.node_selector_terms))
            && node.taints.iter().filter(|taint| taint.effect != "PreferNoSchedule").all(tolerated)
    }

    /// Whether the affinity rules out a node by name, as [`Placement::exclude`] does.
    pub fn excludes(&self, node: &str) -> bool {
        let fields = self.terms.iter().flat_map(|term| term.match_fields.iter().flatten());
        fields
            .filter(|field| field.operator == "NotIn")
            .flat_map(|field| field.values.iter().flatten())
            .any(|name| name == node)
    }

    /// The API lets a gated Pod's terms grow, but not change or multiply, and `matchFields` takes one value each.
    pub fn exclude(&self, edits: &mut Edits, nodes: &BTreeSet<String>) {
        if nodes.is_empty() {
            return;
        }
        let entries: Vec<Value> =
            nodes.iter().map(|node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]})).collect();
        if self.terms.is_empty() {
            let (path, missing) = REQUIRED.split_at((self.depth + 2).min(REQUIRED.len()));
            let required = json!({"nodeSelectorTerms": [{"matchFields": entries}]});
            return edits.add(path, missing.iter().rev().fold(required, |inner, field| json!({*field: inner})));
        }
        // An empty term matches no node, and must stay empty.
        for (index, term) in self.terms.iter().enumerate().filter(|(_, term)| !is_empty(term)) {
            let all: Vec<Value> =
                term.match_fields.iter().flatten().map(|old| json!(old)).chain(entries.clone()).collect();
            edits.add(&[&REQUIRED[..], &["nodeSelectorTerms", &index.to_string(), "matchFields"]].concat(), json!(all));
        }
    }
}

fn is_empty(term: &NodeSelectorTerm) -> bool {
    term.match_expressions.iter().chain(&term.match_fields).all(Vec::is_empty)
}

fn matches_term(term: &NodeSelectorTerm, node: &NodeFacts) -> bool {
    !is_empty(term)
        && term.match_expressions.iter().flatten().all(|rule| satisfies(rule, node.labels.get(&rule.key)))
        && term.match_fields.iter().flatten().all(|rule| satisfies(rule, Some(&node.name)))
}

fn satisfies(rule: &NodeSelectorRequirement, actual: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let order = || Some(number(actual)?.cmp(&number(values.first())?));
    match rule.operator.as_str() {
        "In" => actual.is_some_and(|actual| values.contains(actual)),
        "NotIn" => !actual.is_some_and(|actual| values.contains(actual)),
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    ["", taint.effect.as_str()].contains(&text(&toleration.effect))
        && ["", taint.key.as_str()].contains(&text(&toleration.key))
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{apply, from, maybe, object, seeded};
    use proptest::prelude::*;

    fn node(name: &str, taints: Value) -> NodeFacts {
        NodeFacts { name: name.into(), labels: from(json!({"zone": "a", "cores": "8"})), taints: from(taints) }
    }

    fn rule(key: &str, operator: &str, value: &str) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]})
    }

    #[test]
    fn a_node_fits_as_the_scheduler_would_have_it() {
        let requiring = |terms| json!({"affinity": {"nodeAffinity": {REQUIRED[3]: {"nodeSelectorTerms": terms}}}});
        let taint = |effect| json!([{"key": "gpu", "value": "1", "effect": effect}]);
        let table = [
            (json!({"nodeSelector": {"zone": "a"}}), json!([]), true),
            (json!({"nodeSelector": {"zone": "b"}}), json!([]), false),
            (requiring(json!([rule("zone", "In", "b"), rule("cores", "Gt", "4")])), json!([]), true),
            (requiring(json!([rule("cores", "Lt", "4"), rule("zone", "NotIn", "a"), {}])), json!([]), false),
            (requiring(json!([rule("absent", "NotIn", "a")])), json!([]), true),
            (json!({}), taint("NoSchedule"), false),
            (json!({}), taint("PreferNoSchedule"), true),
            (json!({"tolerations": [{"key": "gpu", "value": "1"}]}), taint("NoExecute"), true),
            (json!({"tolerations": [{"key": "gpu", "value": "2"}]}), taint("NoExecute"), false),
            (json!({"tolerations": [{"operator": "Exists"}]}), taint("NoSchedule"), true),
        ];
        for (spec, taints, want) in table {
            assert_eq!(Placement::of(&from(spec.clone())).fits(&node("n", taints), &[]), want, "{spec}");
        }
        let volume = from(json!({"nodeSelectorTerms": [rule("zone", "In", "b")]}));
        assert!(!Placement::default().fits(&node("n", json!([])), &[volume]));
    }

    #[test]
    fn a_cordoned_node_is_a_candidate_only_if_there_is_no_other() {
        let tainted = |name, key| node(name, json!([{"key": key, "effect": "NoSchedule"}]));
        let nodes = [
            tainted("cordoned", "node.kubernetes.io/unschedulable"),
            tainted("reserved", "gpu"),
            node("free", json!([])),
        ];
        assert_eq!(Placement::default().candidates(&nodes, &[]), ["free".into()].into());
        assert_eq!(Placement::default().candidates(&nodes[..2], &[]), ["cordoned".into()].into());
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn excluding_takes_away_those_nodes_and_no_others(affinity in any_affinity()) {
            let pod = json!({"spec": object([("affinity", affinity)])});
            let before = Placement::of(&from(pod["spec"].clone()));
            let mut edits = Edits::default();
            before.exclude(&mut edits, &["a".into(), "b".into()].into());
            let after = Placement::of(&from(apply(&pod, edits)["spec"].clone()));
            for (name, excluded) in [("a", true), ("b", true), ("c", false), ("d", false)] {
                let node = node(name, json!([]));
                prop_assert_eq!(after.fits(&node, &[]), before.fits(&node, &[]) && !excluded);
            }
        }
    }

    fn any_affinity() -> impl Strategy<Value = Option<Value>> {
        let named = |name| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        let terms = prop::sample::subsequence(vec![json!({}), rule("zone", "In", "a"), named("a"), named("c")], 1..=4);
        let required = maybe(terms.prop_map(|terms| json!({"nodeSelectorTerms": terms})));
        let node = maybe(required.prop_map(|required| object([(REQUIRED[3], required)])));
        maybe(node.prop_map(|node| object([("nodeAffinity", node)])))
    }
}
