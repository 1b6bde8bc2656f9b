//! What to do with a Pod, given the nodes that have an old copy of its objects.

use crate::model::{
    DataRef, Finding, Hold, Needs,
    needs::policy::StaleNodeAction,
    stale::sighting::FORCE_DELETED_LINGERS,
    verdict::{
        evidence::{Fitting, Observed, OldCopies, Pins, StaleNode},
        finding::{Blocked, Cause},
    },
};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// An object that some node has an old copy of.
#[derive(Clone, Debug)]
pub struct StaleObject {
    pub data: DataRef,
    /// False where nothing has that name any more.
    pub recreated: bool,
    pub nodes: BTreeMap<String, StaleNode>,
    /// A Pod is steered off these nodes where it can be, and never waits for them.
    pub is_only_for_pulls: bool,
}

pub struct Steering {
    /// The nodes to keep the Pod off, when it is released.
    pub avoid: BTreeSet<String>,
    /// Why it has nowhere to go meanwhile.
    pub blocked: Vec<Finding>,
}

/// How the node affinity rules out the nodes to avoid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exclusion {
    /// It works on any cluster, but Karpenter adds no node for a Pod whose affinity names one.
    ByName {
        has_karpenter: bool,
    },
    ByLabel {
        key: &'static str,
        values: BTreeSet<String>,
    },
}

impl Exclusion {
    /// A label will do only if it picks out just those nodes. One that has left the cluster needs no excluding.
    pub fn choose(avoid: &BTreeSet<String>, label: Option<&'static str>, fitting: Option<&Fitting>) -> Self {
        let by_label = label.zip(fitting).and_then(|(key, fitting)| {
            let values: BTreeSet<_> =
                avoid.iter().filter_map(|node| fitting.labels.get(node).cloned()).collect::<Option<_>>()?;
            (!avoid.is_empty()).then_some(Self::ByLabel { key, values })
        });
        by_label.unwrap_or(Self::ByName { has_karpenter: fitting.is_some_and(|fitting| fitting.has_karpenter) })
    }
}

/// The objects with old copies, and a finding for each about which nothing can be said yet. Not knowing is no proof
/// of stale data, so a watch that stays behind holds a Pod only briefly.
pub fn sort_out(
    needs: &Needs,
    copies: &Observed<Vec<(DataRef, OldCopies)>>,
    pins: &Pins,
) -> (Vec<StaleObject>, Vec<Finding>) {
    let (mut stale, mut unknown) = (Vec::new(), Vec::new());
    if let Observed::Failed(error) = copies {
        unknown.push(Cause::CopiesUnknown(error.clone()).holds(Hold::Brief));
    }
    for (data, copies) in copies.present().into_iter().flatten().cloned() {
        let is_only_for_pulls = needs.get(&data).is_some_and(|need| need.is_only_for_pulls());
        let hold = if is_only_for_pulls { Hold::NotAtAll } else { Hold::Brief };
        let nodes = match copies {
            OldCopies::On(nodes) => nodes,
            OldCopies::WatchBehind => {
                unknown.push(Cause::WatchBehind(data).holds(hold));
                continue;
            }
            OldCopies::RecentGap(nodes) => {
                unknown.push(Cause::RecentGap(data.clone()).holds(hold));
                nodes
            }
        };
        if !nodes.is_empty() {
            stale.push(StaleObject { recreated: pins.get(&data).present().is_some(), data, nodes, is_only_for_pulls });
        }
    }
    (stale, unknown)
}

pub fn steer(
    namespace: &str,
    stale: &[StaleObject],
    fitting: &Fitting,
    age: Duration,
    action: StaleNodeAction,
) -> Steering {
    let candidates = &fitting.nodes;
    let nodes = || stale.iter().flat_map(|object| &object.nodes);
    let all: BTreeSet<_> = nodes().map(|(name, _)| name.clone()).collect();
    // Where no node fits at all, holding would only keep an autoscaler from adding one.
    let counts_on_a_new_node = action == StaleNodeAction::Steer && !fitting.is_tied;
    if candidates.is_empty() || !candidates.is_subset(&all) || counts_on_a_new_node {
        // Steering is for good. A Pod that replaces one with an anti-affinity may fit only where that one was.
        let may_fit_nowhere_else = fitting.may_be_fewer || candidates.is_subset(&all);
        let may_wait = may_fit_nowhere_else && age <= FORCE_DELETED_LINGERS.unsigned_abs() + Duration::from_secs(1);
        let is_nearly_clean = |name: &&String| nodes().all(|(other, node)| other != *name || node.is_letting_go);
        let awaited = candidates.intersection(&all).find(is_nearly_clean).filter(|_| may_wait);
        let blocked = awaited.and_then(|node| {
            let data = stale.iter().find(|object| object.nodes.contains_key(node))?.data.clone();
            Some(Cause::NodeLettingGo { data, node: node.clone() }.holds(Hold::Brief))
        });
        return Steering { avoid: all, blocked: Vec::from_iter(blocked) };
    }
    // With no clean node to go to, one that is only in doubt will do. The Pod is then not confirmed.
    let read = || stale.iter().filter(|object| !object.is_only_for_pulls);
    let certain = read().flat_map(|object| &object.nodes).filter(|(_, node)| node.certain);
    let certain: BTreeSet<_> = certain.map(|(name, _)| name.clone()).collect();
    if !candidates.is_subset(&certain) {
        let is_open = |name: &String| candidates.contains(name) && !certain.contains(name);
        let in_doubt = read().filter(|object| object.nodes.keys().any(is_open));
        let blocked = in_doubt.map(|object| Cause::NodesInDoubt(object.data.clone()).holds(Hold::NotAtAll)).collect();
        return Steering { avoid: certain, blocked };
    }
    let blocked = read().filter_map(|object| blocked(namespace, object, candidates));
    let blocked = blocked.map(|blocked| Cause::StaleNodes(Box::new(blocked)).holds(Hold::UntilResolved));
    Steering { avoid: BTreeSet::new(), blocked: blocked.collect() }
}

fn blocked(namespace: &str, object: &StaleObject, candidates: &BTreeSet<String>) -> Option<Blocked> {
    let fitting = || object.nodes.iter().filter(|(name, node)| node.certain && candidates.contains(*name));
    let (easiest, node) = fitting().min_by_key(|(_, node)| node.pods.len())?;
    Some(Blocked {
        namespace: namespace.into(),
        data: object.data.clone(),
        recreated: object.recreated,
        nodes: fitting().map(|(name, _)| name.clone()).collect(),
        easiest: easiest.clone(),
        pods: node.pods.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::secret;

    fn set(names: &str) -> BTreeSet<String> {
        names.split_whitespace().map(String::from).collect()
    }

    fn fitting(names: &str, may_be_fewer: bool) -> Fitting {
        Fitting { nodes: set(names), may_be_fewer, ..Fitting::default() }
    }

    fn stale() -> [StaleObject; 1] {
        let node =
            |name: &str, certain| (name.to_owned(), StaleNode { certain, pods: set("old new"), is_letting_go: false });
        [StaleObject {
            data: secret("s"),
            recreated: true,
            is_only_for_pulls: false,
            nodes: [node("certain", true), node("doubtful", false)].into(),
        }]
    }

    #[test]
    fn a_pod_waits_only_if_every_node_that_fits_is_certain_to_be_stale() {
        for (candidates, avoid, hold) in [
            ("", "certain doubtful", None),
            ("certain fresh", "certain doubtful", None),
            ("certain doubtful", "certain", Some(Hold::NotAtAll)),
            ("certain", "", Some(Hold::UntilResolved)),
        ] {
            let steering = steer("ns", &stale(), &fitting(candidates, false), Duration::ZERO, StaleNodeAction::Avoid);
            assert_eq!((steering.avoid, steering.blocked.first().map(|finding| finding.hold)), (set(avoid), hold));
        }
    }

    #[test]
    fn an_old_copy_of_a_pull_secret_is_steered_around_and_holds_nothing() {
        let stale = stale().map(|object| StaleObject { is_only_for_pulls: true, ..object });
        for (candidates, avoid) in [("certain fresh", "certain doubtful"), ("certain", "")] {
            let steering = steer("ns", &stale, &fitting(candidates, false), Duration::ZERO, StaleNodeAction::Avoid);
            assert_eq!((steering.avoid, steering.blocked), (set(avoid), Vec::new()));
        }
    }

    #[test]
    fn only_a_pod_that_may_fit_nowhere_else_waits_a_moment_for_a_node_that_is_letting_go() {
        let mut stale = stale();
        stale[0].nodes.get_mut("certain").unwrap().is_letting_go = true;
        for (nodes, may_be_fewer, age, waits) in [
            ("certain fresh", true, 0, true),
            ("certain fresh", false, 0, false),
            ("certain fresh", true, 12, false),
            ("doubtful fresh", true, 0, false),
        ] {
            let steering =
                steer("ns", &stale, &fitting(nodes, may_be_fewer), Duration::from_secs(age), StaleNodeAction::Avoid);
            assert_eq!((steering.avoid, !steering.blocked.is_empty()), (set("certain doubtful"), waits));
        }
    }

    #[test]
    fn a_pod_with_nowhere_to_go_is_told_which_pods_must_go() {
        let sentence = steer("ns", &stale(), &fitting("certain", false), Duration::ZERO, StaleNodeAction::Avoid)
            .blocked[0]
            .to_string();
        assert!(sentence.ends_with("kubectl delete pod -n ns new old"), "{sentence}");
    }

    #[test]
    fn steer_lets_a_pod_wait_for_a_new_node_unless_none_could_take_it() {
        for (is_tied, avoid, is_held) in [(false, "certain doubtful", false), (true, "", true)] {
            let fitting = Fitting { is_tied, ..fitting("certain", false) };
            let steering = steer("ns", &stale(), &fitting, Duration::ZERO, StaleNodeAction::Steer);
            assert_eq!((steering.avoid, !steering.blocked.is_empty()), (set(avoid), is_held));
        }
    }

    #[test]
    fn a_label_is_used_only_if_every_stale_node_that_is_left_has_a_value_of_its_own() {
        let labels = [("a".into(), Some("1".into())), ("bare".into(), None)].into();
        let fitting = Fitting { labels, has_karpenter: true, ..Fitting::default() };
        let by_name = || Exclusion::ByName { has_karpenter: true };
        for (avoid, label, want) in [
            ("a gone", Some("id"), Exclusion::ByLabel { key: "id", values: set("1") }),
            ("a bare", Some("id"), by_name()),
            ("a", None, by_name()),
        ] {
            assert_eq!(Exclusion::choose(&set(avoid), label, Some(&fitting)), want, "{avoid}");
        }
    }
}
