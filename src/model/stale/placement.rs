//! Which nodes a Pod could go to.
//!
//! This covers what does not change by itself: selector, node affinity, taints and where its volumes are. It leaves
//! free resources, host ports, Pod affinity and spread to the scheduler.

use crate::model::wire::pod::{Container, PodSpec};
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration};
use std::collections::{BTreeMap, BTreeSet};

/// The beginnings of taints that say what state a node is in, and not what it is for.
const PASSING_TAINTS: [&str; 7] = [
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "readiness.k8s.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "karpenter.sh/unregistered",
];
/// Every Pod tolerates these for a few minutes, so as not to be evicted at once. Such a node is no place to go.
const UNWELL_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
/// The labels that tie a volume to nodes, each with the label that has replaced it on nodes.
const TOPOLOGY_LABELS: [(&str, &str); 4] = [
    ("topology.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("topology.kubernetes.io/region", "topology.kubernetes.io/region"),
    ("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
];
/// Karpenter puts this label on the nodes that it has made.
pub const KARPENTER: &str = "karpenter.sh/nodepool";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// Where one of the Pod's claims can be used.
#[derive(Clone, Debug, Default)]
pub struct VolumeFacts {
    pub affinity: Option<NodeSelector>,
    pub labels: BTreeMap<String, String>,
    /// The node that an unbound claim is being provisioned for.
    pub selected_node: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default)]
pub struct Placement {
    selector: Vec<(String, String)>,
    /// How many of `affinity`, `nodeAffinity` and its required part exist. A patch has to create the others.
    pub depth: usize,
    pub terms: Vec<NodeSelectorTerm>,
    tolerations: Vec<Toleration>,
    pub claims: Vec<String>,
    /// Whether the Pod asks for any of the things that are left to the scheduler.
    pub competes: bool,
}

impl Placement {
    pub fn of(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref();
        let node = affinity.and_then(|affinity| affinity.node_affinity.as_ref());
        let required = node.and_then(|node| node.required_during_scheduling_ignored_during_execution.as_ref());
        let claims = spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        let is_brief = |toleration: &&Toleration| {
            toleration.toleration_seconds.is_some() && UNWELL_TAINTS.contains(&text(&toleration.key))
        };
        let lasting = spec.tolerations.iter().filter(|toleration| !is_brief(toleration));
        let takes_room = |container: &Container| {
            container.resources.requests.is_some() || container.ports.iter().any(|port| port.host_port > 0)
        };
        Self {
            competes: affinity
                .is_some_and(|affinity| affinity.pod_affinity.is_some() || affinity.pod_anti_affinity.is_some())
                || !spec.topology_spread_constraints.is_empty()
                || spec.containers.iter().any(takes_room),
            selector: spec.node_selector.clone().into_iter().collect(),
            depth: usize::from(affinity.is_some()) + usize::from(node.is_some()) + usize::from(required.is_some()),
            terms: required.map(|required| required.node_selector_terms.clone()).unwrap_or_default(),
            tolerations: lasting.cloned().collect(),
            claims: claims.map(|claim| claim.claim_name.clone()).collect(),
        }
    }

    /// The nodes that fit now. If there is none, it is those that will fit once their passing taints have gone. If
    /// there is still none and the Pod is tied to certain nodes, it is those, because no new node could take it.
    pub fn candidates(&self, nodes: &[NodeFacts], volumes: &[VolumeFacts]) -> BTreeSet<String> {
        let fitting = |counts: fn(&Taint) -> bool| -> BTreeSet<String> {
            let admits = |node: &&NodeFacts| {
                self.selects(node, volumes)
                    && node.taints.iter().filter(|taint| counts(taint)).all(|taint| self.tolerates(taint))
            };
            nodes.iter().filter(admits).map(|node| node.name.clone()).collect()
        };
        let mut found = fitting(|_| true);
        if found.is_empty() {
            found = fitting(|taint| !PASSING_TAINTS.iter().any(|passing| taint.key.starts_with(passing)));
        }
        if found.is_empty() && self.is_tied(volumes) {
            found = fitting(|_| false);
        }
        found
    }

    fn selects(&self, node: &NodeFacts, volumes: &[VolumeFacts]) -> bool {
        self.selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && (self.terms.is_empty() || self.terms.iter().any(|term| matches_term(term, node)))
            && volumes.iter().all(|volume| volume.reaches(node))
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        taint.effect == "PreferNoSchedule" || self.tolerations.iter().any(|toleration| tolerates(toleration, taint))
    }

    pub fn is_tied(&self, volumes: &[VolumeFacts]) -> bool {
        // Each driver of local volumes has a label of its own for the node. Others name a zone or a region.
        let is_local = |key: &str| !key.ends_with("zone") && !key.ends_with("region");
        let volume_is_tied = |volume: &VolumeFacts| {
            volume.selected_node.is_some()
                || volume.affinity.iter().any(|affinity| lists(&affinity.node_selector_terms, is_local))
        };
        self.selects_by(HOSTNAME) || volumes.iter().any(volume_is_tied)
    }

    /// Whether the Pod lists its nodes, by name or by this label.
    pub fn selects_by(&self, label: &str) -> bool {
        self.selector.iter().any(|(key, _)| key == label)
            || lists(&self.terms, |key| [label, "metadata.name"].contains(&key))
    }

    /// Whether the affinity rules out a node by name, as steering does.
    pub fn excludes(&self, node: &str) -> bool {
        let fields = self.terms.iter().flat_map(|term| term.match_fields.iter().flatten());
        fields
            .filter(|field| field.operator == "NotIn")
            .flat_map(|field| field.values.iter().flatten())
            .any(|name| name == node)
    }
}

impl VolumeFacts {
    fn reaches(&self, node: &NodeFacts) -> bool {
        // The scheduler lets a node that has none of these labels take any volume.
        let has_topology = TOPOLOGY_LABELS.iter().any(|(key, _)| node.labels.contains_key(*key));
        let in_topology = |(key, successor): &(&str, &str)| {
            let ours = node.labels.get(*key).or(node.labels.get(*successor));
            self.labels
                .get(*key)
                .is_none_or(|all| all.split("__").any(|one| ours.is_some_and(|ours| ours == one.trim())))
        };
        self.selected_node.as_ref().is_none_or(|name| *name == node.name)
            && self
                .affinity
                .iter()
                .all(|affinity| affinity.node_selector_terms.iter().any(|term| matches_term(term, node)))
            && (!has_topology || TOPOLOGY_LABELS.iter().all(in_topology))
    }
}

/// Whether every term lists the values of some key that `names_a_node`.
fn lists(terms: &[NodeSelectorTerm], names_a_node: impl Fn(&str) -> bool) -> bool {
    let lists_nodes = |term: &NodeSelectorTerm| {
        let mut rules = term.match_expressions.iter().chain(&term.match_fields).flatten();
        is_empty(term) || rules.any(|rule| rule.operator == "In" && names_a_node(&rule.key))
    };
    !terms.is_empty() && terms.iter().all(lists_nodes)
}

/// An empty term matches no node.
pub fn is_empty(term: &NodeSelectorTerm) -> bool {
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

fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let number = |field| text(field).parse::<i64>().ok();
    let order = || Some(number(&taint.value)?.cmp(&number(&toleration.value)?));
    ["", taint.effect.as_str()].contains(&text(&toleration.effect))
        && ["", taint.key.as_str()].contains(&text(&toleration.key))
        && match text(&toleration.operator) {
            "Exists" => true,
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => text(&toleration.value) == text(&taint.value),
        }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::from;
    use serde_json::{Value, json};

    fn node(name: &str, taints: Value) -> NodeFacts {
        NodeFacts { name: name.into(), labels: from(json!({"zone": "a", "cores": "8"})), taints: from(taints) }
    }

    fn rule(key: &str, operator: &str, value: &str) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]})
    }

    #[test]
    fn a_node_fits_as_the_scheduler_would_have_it() {
        let requiring = |terms| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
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
            (json!({"tolerations": [{"key": "gpu", "value": "1", "tolerationSeconds": 60}]}), taint("NoExecute"), true),
            (json!({"tolerations": [{"key": "gpu", "operator": "Gt", "value": "0"}]}), taint("NoSchedule"), true),
            (json!({"tolerations": [{"key": "gpu", "operator": "Gt", "value": "1"}]}), taint("NoSchedule"), false),
            (json!({"tolerations": [{"key": "gpu", "operator": "Lt", "value": "2"}]}), taint("NoSchedule"), true),
            (json!({"tolerations": [{"key": "gpu", "operator": "Lt", "value": "x"}]}), taint("NoSchedule"), false),
        ];
        for (spec, taints, want) in table {
            let found = Placement::of(&from(spec.clone())).candidates(&[node("n", taints)], &[]);
            assert_eq!(!found.is_empty(), want, "{spec}");
        }
    }

    #[test]
    fn a_volume_rules_out_the_nodes_that_it_cannot_reach() {
        let in_zone = |name: &str| NodeFacts {
            labels: from(json!({"topology.kubernetes.io/zone": name})),
            ..node(name, json!([]))
        };
        let nodes = [in_zone("a"), in_zone("b"), in_zone("c"), node("zoneless", json!([]))];
        let labelled = |labels| VolumeFacts { labels: from(labels), ..VolumeFacts::default() };
        let affinity = from(json!({"nodeSelectorTerms": [rule("topology.kubernetes.io/zone", "In", "b")]}));
        for (volume, want) in [
            (VolumeFacts { affinity, ..VolumeFacts::default() }, "b"),
            (VolumeFacts { selected_node: Some("c".into()), ..VolumeFacts::default() }, "c"),
            (labelled(json!({"topology.kubernetes.io/zone": "a__c"})), "a c zoneless"),
            (labelled(json!({"failure-domain.beta.kubernetes.io/zone": "b"})), "b zoneless"),
        ] {
            assert_eq!(Vec::from_iter(Placement::default().candidates(&nodes, &[volume])).join(" "), want);
        }
    }

    #[test]
    fn a_pod_that_only_one_node_can_ever_take_has_that_node_whatever_its_taints() {
        let named = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]});
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [named]}});
        for (spec, taint, want) in [
            (json!({"affinity": {"nodeAffinity": required}}), "example.com/anything", 1),
            (json!({"nodeSelector": {"zone": "a"}}), "example.com/anything", 0),
            (json!({}), "ToBeDeletedByClusterAutoscaler", 1),
            (json!({}), "karpenter.sh/disrupted", 1),
            (json!({}), "readiness.k8s.io/network", 1),
        ] {
            let nodes = [node("n", json!([{"key": taint, "effect": "NoSchedule"}]))];
            assert_eq!(Placement::of(&from(spec.clone())).candidates(&nodes, &[]).len(), want, "{spec} {taint}");
        }
    }

    #[test]
    fn a_node_that_is_not_ready_is_no_place_to_go_although_every_pod_tolerates_it_briefly() {
        let spec = json!({"tolerations": [{"key": UNWELL_TAINTS[0], "operator": "Exists", "tolerationSeconds": 300}]});
        let nodes =
            [node("unwell", json!([{"key": UNWELL_TAINTS[0], "effect": "NoExecute"}])), node("well", json!([]))];
        assert_eq!(Placement::of(&from(spec)).candidates(&nodes, &[]), ["well".into()].into());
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

    #[test]
    fn a_volume_ties_the_pod_unless_it_names_only_a_zone() {
        for (key, want) in [("topology.topolvm.io/node", true), ("topology.ebs.csi.aws.com/zone", false)] {
            let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": ["a"]}]});
            let volume = VolumeFacts { affinity: from(json!({"nodeSelectorTerms": [term]})), ..VolumeFacts::default() };
            assert_eq!(Placement::default().is_tied(&[volume]), want, "{key}");
        }
    }
}
