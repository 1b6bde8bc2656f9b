//! Which nodes hold a stale copy of an object that was deleted and created again.
//!
//! A kubelet that has read an immutable object serves that copy until no Pod on its node names it. The old object
//! is gone, so the evidence is in the Pods: their records, or a container that ran before the object was created.

use crate::model::{
    DataRef, Facts, Finding, Hold, Reason, Record,
    hold::record::Pin,
    needs::references::{self, Place, Use},
    text,
    wire::pod::{Pod, PodStatus},
};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::ContainerState, apimachinery::pkg::apis::meta::v1::Time};
use serde::{Deserialize, de::IgnoredAny};
use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaleNodeAction {
    Avoid,
    Warn,
    Off,
}

impl FromStr for StaleNodeAction {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "avoid" => Ok(Self::Avoid),
            "warn" => Ok(Self::Warn),
            "off" => Ok(Self::Off),
            _ => Err("write avoid, warn or off"),
        }
    }
}

/// An unfinished Pod on a node, which keeps the kubelet's copy of each object that it names.
#[derive(Clone, Debug)]
pub struct Holder {
    pub name: String,
    pub uid: String,
    pub node: String,
    /// Finished or deleted so recently that the kubelet may not have let go yet.
    pub departed: bool,
    created: Option<Timestamp>,
    scheduled: Option<Timestamp>,
    /// Sorted by object.
    copies: Vec<Copy>,
}

#[derive(Clone, Debug)]
struct Copy {
    object: DataRef,
    recorded: Option<Pin>,
    /// By this time the kubelet had read some object of this name.
    read_by: Option<Timestamp>,
}

/// The last deleted object of some name, where refgate saw it go.
#[derive(Clone, Debug)]
pub struct Predecessor {
    pub uid: String,
    pub created: Timestamp,
    pub surely_mutable: bool,
}

impl Predecessor {
    /// From an object's metadata. That has no `immutable`, but managedFields names every field that was ever set.
    pub fn parse(json: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Meta,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Meta {
            uid: String,
            creation_timestamp: Time,
            managed_fields: Option<Vec<Manager>>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Manager {
            fields_v1: Option<Fields>,
        }
        #[derive(Deserialize)]
        struct Fields {
            #[serde(rename = "f:immutable")]
            immutable: Option<IgnoredAny>,
        }
        let Object { metadata } = serde_json::from_slice(json).ok()?;
        let mut fields = metadata.managed_fields.into_iter().flatten().filter_map(|entry| entry.fields_v1).peekable();
        let surely_mutable = fields.peek().is_some() && fields.all(|fields| fields.immutable.is_none());
        Some(Self { uid: metadata.uid, created: metadata.creation_timestamp.0, surely_mutable })
    }
}

impl Holder {
    pub fn of(pod: &Pod) -> Option<Self> {
        let (spec, status) = (&pod.spec, &pod.status);
        if matches!(status.phase.as_str(), "Succeeded" | "Failed") {
            return None;
        }
        let record = Record::read(&pod.metadata);
        let mut reads: BTreeMap<DataRef, Option<Timestamp>> = BTreeMap::new();
        for (object, used) in
            references::find(spec).uses.into_iter().filter(|(_, used)| used.place.is_cached_by_kubelet())
        {
            let earliest = reads.entry(object).or_default();
            *earliest = earliest.iter().copied().chain(read_by(&used, status)).min();
        }
        let copy = |(object, read_by)| Copy {
            recorded: record.as_ref().and_then(|record| record.pin(&object)).cloned(),
            object,
            read_by,
        };
        Some(Self {
            name: pod.metadata.name.clone()?,
            uid: pod.metadata.uid.clone()?,
            node: spec.node()?.into(),
            departed: false,
            created: pod.metadata.creation_timestamp.as_ref().map(|time| time.0),
            scheduled: true_since(status, "PodScheduled"),
            copies: reads.into_iter().map(copy).collect(),
        })
    }

    fn copy(&self, object: &DataRef) -> Option<&Copy> {
        self.copies.binary_search_by(|copy| copy.object.cmp(object)).ok().map(|index| &self.copies[index])
    }

    /// How long to hold for this Pod's copy: [`Hold::UntilResolved`] where the old object was immutable or presumably so,
    /// [`Hold::Timeout`] where that is in doubt, and `None` where the copy is not stale.
    fn suspicion(&self, copy: &Copy, facts: &Facts, predecessor: Option<&Predecessor>) -> Option<Hold> {
        let created = facts.created?;
        let Some(pin) = &copy.recorded else {
            // The Pod's own age is on the API server's clock, and guards against a node whose clock is behind.
            let read_by =
                copy.read_by.filter(|read_by| *read_by < created && self.created.is_some_and(|born| born < created))?;
            return match predecessor.filter(|old| old.created <= read_by) {
                Some(old) => (!old.surely_mutable).then_some(Hold::UntilResolved),
                None => Some(if facts.immutable { Hold::UntilResolved } else { Hold::Timeout }),
            };
        };
        if pin.stale_on.contains(&self.node) {
            return Some(Hold::UntilResolved);
        }
        if pin.uid == facts.uid || pin.rv > facts.version || self.scheduled.is_some_and(|scheduled| scheduled > created)
        {
            return None;
        }
        // A mutable object may have been made immutable since it was recorded.
        match predecessor.filter(|old| old.uid == pin.uid) {
            _ if pin.immutable => Some(Hold::UntilResolved),
            Some(old) => (!old.surely_mutable).then_some(Hold::Timeout),
            None => facts.immutable.then_some(Hold::Timeout),
        }
    }
}

fn true_since(status: &PodStatus, condition: &str) -> Option<Timestamp> {
    let found = status.conditions.iter().find(|c| c.type_ == condition && c.status == "True")?;
    found.last_transition_time.as_ref().map(|time| time.0)
}

/// Only a required reference proves that the object was there: without it the container would not have started.
fn read_by(used: &Use, status: &PodStatus) -> Option<Timestamp> {
    used.hold?;
    let (container, sandbox) = match &used.place {
        Place::Env { container, .. } | Place::EnvFrom { container } => (Some(container), None),
        _ => (None, true_since(status, "PodReadyToStartContainers")),
    };
    let states = status
        .containers()
        .filter(|s| container.is_none_or(|name| *name == s.name))
        .flat_map(|s| [&s.state, &s.last_state]);
    let started = |state: &ContainerState| {
        let running = state.running.as_ref().and_then(|running| running.started_at.as_ref());
        // A container that failed to start reports the epoch.
        running
            .or_else(|| state.terminated.as_ref()?.started_at.as_ref())
            .map(|time| time.0)
            .filter(|time| time.as_second() > 0)
    };
    states.filter_map(started).chain(sandbox).min()
}

/// The nodes with a stale copy of one object.
#[derive(Clone, Debug, Default)]
pub struct Staleness {
    pub nodes: BTreeMap<String, StaleNode>,
}

#[derive(Clone, Debug)]
pub struct StaleNode {
    hold: Hold,
    /// Every Pod there that names the object, however new: each keeps the copy alive.
    pods: Vec<Holder>,
}

impl Staleness {
    /// `earlier` is the last result for this object. A Pod that was on a stale node then keeps it stale.
    pub fn find<'a>(
        object: &DataRef,
        facts: &Facts,
        holders: impl Iterator<Item = &'a Holder>,
        predecessor: Option<&Predecessor>,
        earlier: &Staleness,
    ) -> Self {
        let mut by_node: BTreeMap<&String, (Option<Hold>, Vec<&Holder>)> = BTreeMap::new();
        for holder in holders {
            let Some(copy) = holder.copy(object) else { continue };
            let inherited =
                earlier.nodes.get(&holder.node).filter(|node| node.pods.iter().any(|pod| pod.uid == holder.uid));
            let (hold, pods) = by_node.entry(&holder.node).or_default();
            *hold = (*hold).max(holder.suspicion(copy, facts, predecessor)).max(inherited.map(|node| node.hold));
            pods.push(holder);
        }
        let stale = |(name, (hold, pods)): (&String, (Option<Hold>, Vec<&Holder>))| {
            Some((name.clone(), StaleNode { hold: hold?, pods: pods.into_iter().cloned().collect() }))
        };
        Self { nodes: by_node.into_iter().filter_map(stale).collect() }
    }

    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.nodes.values().flat_map(|node| &node.pods)
    }

    /// The nodes that are known, or presumed, to be stale, and not merely in doubt.
    pub fn certain(&self) -> impl Iterator<Item = &String> {
        self.nodes.iter().filter(|(_, node)| node.hold == Hold::UntilResolved).map(|(name, _)| name)
    }

    /// Says what to do about the stale nodes among `nodes`, where there is no other place to go.
    fn finding(&self, namespace: &str, object: &DataRef, nodes: &BTreeSet<String>) -> Option<Finding> {
        let (node, easiest) = self
            .nodes
            .iter()
            .filter(|(name, _)| nodes.contains(*name))
            .min_by_key(|(_, node)| (node.hold, node.pods.len()))?;
        let names: BTreeSet<&str> =
            easiest.pods.iter().filter(|pod| !pod.departed).map(|pod| pod.name.as_str()).collect();
        let remedy = match names.len() {
            0 => format!("Waiting a few seconds for {node} to let go of the Pods that have just ended there"),
            _ => format!(
                "To free {node}, delete the Pods that keep it: kubectl delete pod -n {namespace} {}",
                text::some_of(names, 50, " ")
            ),
        };
        let stale = text::some_of(self.nodes.keys().filter(|name| nodes.contains(*name)), 10, ", ");
        let holds = if easiest.hold == Hold::UntilResolved {
            "holds the old, immutable copy"
        } else {
            "may hold an old, immutable copy"
        };
        let text = format!(
            "{} was deleted and created again, and every node that fits ({stale}) {holds}. {remedy}",
            object.titled()
        );
        Some(Finding::new(Reason::StaleNodes, easiest.hold, text).about(object))
    }

    pub fn describe(&self, object: &DataRef) -> String {
        format!(
            "{} was deleted and created again, and the old copy may remain on {}",
            object.titled(),
            text::some_of(self.nodes.keys(), 10, ", ")
        )
    }
}

#[derive(Default)]
pub struct Steering {
    /// The nodes to keep the Pod off, when it is released.
    pub avoid: BTreeSet<String>,
    /// Why it has nowhere to go meanwhile.
    pub blocked: Vec<Finding>,
}

/// `candidates` are the nodes that the Pod fits.
pub fn steer(namespace: &str, stale: &[(DataRef, Staleness)], candidates: &BTreeSet<String>) -> Steering {
    let all: BTreeSet<_> = stale.iter().flat_map(|(_, staleness)| staleness.nodes.keys().cloned()).collect();
    // Where no node fits at all, holding would only keep an autoscaler from adding one.
    if candidates.is_empty() || !candidates.is_subset(&all) {
        return Steering { avoid: all, blocked: Vec::new() };
    }
    let certain: BTreeSet<_> = stale.iter().flat_map(|(_, staleness)| staleness.certain().cloned()).collect();
    // At the timeout it may go to a node that is in doubt, but still to none that is certain.
    let (hold, avoid) =
        if candidates.is_subset(&certain) { (Hold::UntilResolved, BTreeSet::new()) } else { (Hold::Timeout, certain) };
    let findings = stale.iter().filter_map(|(object, staleness)| staleness.finding(namespace, object, candidates));
    Steering { avoid, blocked: findings.map(|finding| Finding { hold, ..finding }).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Kind, names,
        testing::{from, mounting, stored},
    };
    use serde_json::{Value, json};

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_700_000_000 + second).unwrap()
    }

    /// A Pod that was created, scheduled and started at `second`.
    fn pod(name: &str, second: i64, optional: bool, pin: Option<Value>) -> Value {
        let time = at(second).to_string();
        let mut spec = mounting(json!({"secret": {"secretName": "s", "optional": optional}}));
        spec["nodeName"] = json!("n");
        let record =
            pin.map(|pin| json!({names::CONFIRMED: json!({"v": 1, "objects": {"secret/s": pin}}).to_string()}));
        json!({
            "metadata": {"name": name, "uid": name, "creationTimestamp": time, "annotations": record},
            "spec": spec,
            "status": {
                "conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": time}],
                "containerStatuses": [{"name": "c", "state": {"running": {"startedAt": time}}}],
            },
        })
    }

    /// Against a Secret that was created at second 100.
    fn find(pods: &[Value], immutable: bool, predecessor: Option<Predecessor>, earlier: &Staleness) -> Staleness {
        let metadata = json!({"uid": "new", "resourceVersion": "50", "creationTimestamp": at(100).to_string()});
        let facts = stored(json!({"metadata": metadata, "immutable": immutable}), &[]);
        let holders: Vec<_> = pods.iter().filter_map(|pod| Holder::of(&from(pod.clone()))).collect();
        Staleness::find(&DataRef::new(Kind::Secret, "s"), &facts, holders.iter(), predecessor.as_ref(), earlier)
    }

    #[test]
    fn a_deleted_object_was_surely_mutable_only_if_its_managers_say_so() {
        let (data, immutable) = (json!({"fieldsV1": {"f:data": {}}}), json!({"fieldsV1": {"f:immutable": {}}}));
        for (managers, want) in
            [(json!([data]), true), (json!([data, immutable]), false), (json!([{}]), false), (Value::Null, false)]
        {
            let object =
                json!({"metadata": {"uid": "u", "creationTimestamp": at(0).to_string(), "managedFields": managers}});
            assert_eq!(Predecessor::parse(object.to_string().as_bytes()).unwrap().surely_mutable, want, "{managers}");
        }
    }

    #[test]
    fn a_node_is_stale_only_on_evidence_of_an_earlier_object() {
        use Hold::{Timeout, UntilResolved};
        let pin = |uid, rv, immutable| Some(json!({"uid": uid, "rv": rv, "immutable": immutable}));
        let saw = |surely_mutable| Some(Predecessor { uid: "old".into(), created: at(0), surely_mutable });
        let changed = |mut pod: Value, status: Value| {
            json_patch::merge(&mut pod["status"], &status);
            pod
        };
        let table = [
            ("recorded immutable", pod("p", 100, true, pin("old", "9", true)), false, None, Some(UntilResolved)),
            ("recorded mutable", pod("p", 50, false, pin("old", "9", false)), false, None, None),
            (
                "made immutable after its record",
                pod("p", 50, false, pin("old", "9", false)),
                false,
                saw(false),
                Some(Timeout),
            ),
            ("recorded this very object", pod("p", 100, false, pin("new", "40", true)), true, None, None),
            ("recorded a later object", pod("p", 100, false, pin("newer", "60", true)), true, None, None),
            ("bound after the re-creation", pod("p", 101, false, pin("old", "9", true)), true, None, None),
            (
                "landed on a stale node",
                pod("p", 101, false, Some(json!({"uid": "new", "rv": "50", "staleOn": ["n"]}))),
                true,
                None,
                Some(UntilResolved),
            ),
            ("ran before an immutable object", pod("p", 50, false, None), true, None, Some(UntilResolved)),
            ("ran before a mutable object", pod("p", 50, false, None), false, None, Some(Timeout)),
            ("the old one was seen to be mutable", pod("p", 50, false, None), true, saw(true), None),
            ("the old one was seen to be immutable", pod("p", 50, false, None), false, saw(false), Some(UntilResolved)),
            ("ran after the object", pod("p", 100, false, None), true, None, None),
            ("ran without an optional object", pod("p", 50, true, None), true, None, None),
            (
                "still waiting for it",
                changed(pod("p", 50, false, None), json!({"containerStatuses": []})),
                true,
                None,
                None,
            ),
            ("finished", changed(pod("p", 50, false, None), json!({"phase": "Succeeded"})), true, None, None),
        ];
        for (name, pod, immutable, predecessor, want) in table {
            let found = find(&[pod], immutable, predecessor, &Staleness::default());
            assert_eq!(found.nodes.get("n").map(|node| node.hold), want, "{name}");
        }
    }

    #[test]
    fn a_pod_is_let_onto_a_doubtful_node_at_the_timeout_but_never_onto_a_certain_one() {
        let nodes = [("certain", Hold::UntilResolved), ("doubtful", Hold::Timeout)];
        let nodes = nodes.map(|(name, hold)| (name.to_owned(), StaleNode { hold, pods: Vec::new() })).into();
        let stale = [(DataRef::new(Kind::Secret, "s"), Staleness { nodes })];
        for (candidates, avoid, hold) in [
            ("", "certain doubtful", None),
            ("certain fresh", "certain doubtful", None),
            ("certain doubtful", "certain", Some(Hold::Timeout)),
            ("certain", "", Some(Hold::UntilResolved)),
        ] {
            let set = |names: &str| names.split_whitespace().map(String::from).collect();
            let steering = steer("ns", &stale, &set(candidates));
            assert_eq!((steering.avoid, steering.blocked.first().map(|finding| finding.hold)), (set(avoid), hold));
        }
    }

    #[test]
    fn a_pod_that_landed_on_a_stale_node_keeps_it_stale() {
        let (old, new) = (pod("old", 50, false, None), pod("new", 150, false, None));
        let both = find(&[old, new.clone()], true, None, &Staleness::default());
        let finding = both.finding("ns", &DataRef::new(Kind::Secret, "s"), &["n".into()].into()).unwrap();
        assert!(finding.text.ends_with("kubectl delete pod -n ns new old"), "{}", finding.text);
        let remaining = find(&[new], true, None, &both);
        assert_eq!(remaining.nodes.len(), 1);
        assert!(find(&[pod("later", 200, false, None)], true, None, &remaining).nodes.is_empty());
    }
}
