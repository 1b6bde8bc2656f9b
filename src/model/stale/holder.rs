//! A Pod on a node, which keeps its kubelet's copy of each object that it names, and what the Pod itself tells about
//! those copies.

use crate::model::{
    DataRef, Record, Version,
    needs::references::{self, Place, Use},
    stale::history::{Incarnation, Stored, Uid},
    wire::pod::{Pod, PodStatus},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ContainerState;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

#[derive(Clone, Debug)]
pub struct Holder {
    pub uid: Uid,
    pub name: Box<str>,
    pub node: Box<str>,
    pub version: Version,
    pub created: Timestamp,
    pub bound: Timestamp,
    /// When the grace period of a Pod that is terminating ends.
    pub grace_ends: Option<Timestamp>,
    /// Sorted by object.
    pub traces: Box<[(Arc<DataRef>, Trace)]>,
}

/// What a Pod tells about one object that it names.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub pin: Pinned,
    /// By this second the kubelet had looked for the object.
    pub read_by: Option<i64>,
    /// Whether the Pod could not have got that far without it.
    pub required: bool,
}

/// What the Pod's record says.
#[derive(Clone, Debug, Default)]
pub enum Pinned {
    #[default]
    NotReviewed,
    Absent {
        node: NodeWas,
    },
    Object {
        uid: Uid,
        version: Version,
        immutable: bool,
        node: NodeWas,
    },
}

/// What the Pod's check found out about the node that it then landed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeWas {
    Clean,
    Stale,
    Unknown,
}

impl Holder {
    /// `None` for a Pod that has no node, or has finished.
    pub fn of(pod: &Pod) -> Option<Self> {
        let (meta, status, node) = (&pod.metadata, &pod.status, pod.spec.node()?);
        if matches!(status.phase.as_str(), "Succeeded" | "Failed") {
            return None;
        }
        let mut traces: BTreeMap<DataRef, Trace> = BTreeMap::new();
        let mut read = BTreeSet::new();
        for (data, used) in references::counted_by_kubelet(&pod.spec) {
            if data.can_exist() {
                if used.place != Place::Unused {
                    read.insert(data.clone());
                }
                let trace = traces.entry(data).or_default();
                if let Some(read_by) = read_by(&used, status) {
                    trace.note(read_by.as_second(), used.hold.is_some());
                }
            }
        }
        let record = Record::read_trusted(meta);
        let with_pin = |(data, trace): (DataRef, Trace)| {
            let is_read = read.contains(&data);
            let pin = record.as_ref().map(|record| Pinned::of(record, &data, node, is_read)).unwrap_or_default();
            (Arc::new(data), Trace { pin, ..trace })
        };
        let created = meta.creation_timestamp.as_ref()?.0;
        Some(Self {
            uid: Uid::of(meta.uid.as_ref()?),
            name: meta.name.as_deref()?.into(),
            node: node.into(),
            version: meta.resource_version.as_ref()?.parse().ok()?,
            created,
            // For a Pod that was created with its node, the kubelet writes this condition, by its own clock.
            bound: true_since(status, "PodScheduled").map_or(created, |bound| bound.max(created)),
            grace_ends: meta.deletion_timestamp.as_ref().map(|time| time.0),
            traces: traces.into_iter().map(with_pin).collect(),
        })
    }

    pub fn trace(&self, data: &DataRef) -> Option<&Trace> {
        self.traces.binary_search_by(|(other, _)| (**other).cmp(data)).ok().map(|index| &self.traces[index].1)
    }

    pub fn names(&self) -> Vec<Arc<DataRef>> {
        self.traces.iter().map(|(data, _)| data.clone()).collect()
    }

    /// Takes from an earlier version of the Pod what a later one no longer shows.
    pub fn recall(&mut self, earlier: &Holder) {
        // A forced deletion moves the timestamp back, but does not shorten a grace period that has begun.
        self.grace_ends = self.grace_ends.max(earlier.grace_ends);
        for (data, trace) in &mut self.traces {
            if let Some(Trace { read_by: Some(read_by), required, .. }) = earlier.trace(data) {
                trace.note(*read_by, *required);
            }
        }
    }

    /// For a time in which nothing was watching: whether this Pod makes its node certain to have something older
    /// than what is stored `now`, or `None` if it gives no cause to think so. `before` is what was stored when
    /// refgate last looked, if that is known and was something else.
    pub fn suggests_old_copy(&self, trace: &Trace, before: Option<&Incarnation>, now: &Stored) -> Option<bool> {
        let current = now.object();
        match &trace.pin {
            Pinned::Object { node: NodeWas::Stale, .. } => return Some(true),
            Pinned::Object { uid, version, .. }
                if current.is_some_and(|now| now.uid == *uid || now.version < *version) =>
            {
                return None;
            }
            _ => {}
        }
        // A Pod that was bound later can still have met a Pod that kept the old copy, and that has gone since.
        let bound_in_time = current.is_none_or(|now| self.bound <= now.created);
        // People who make one object immutable tend to have made its predecessor so.
        let alike = current.is_some_and(Incarnation::may_be_immutable);
        match &trace.pin {
            Pinned::Object { immutable: true, .. } => Some(bound_in_time),
            _ if before.is_some_and(Incarnation::may_be_immutable) => Some(bound_in_time && current.is_some()),
            Pinned::Object { .. } => (bound_in_time && alike).then_some(false),
            Pinned::Absent { .. } => None,
            Pinned::NotReviewed => {
                let read_by = trace.read_by?;
                let Some(now) = current else { return trace.required.then_some(false) };
                // The Pod's own age is on the API server's clock, and guards against a node whose clock is behind.
                if self.created >= now.created || read_by > now.created.as_second() {
                    None
                } else if trace.required && read_by < now.created.as_second() {
                    Some(alike)
                } else {
                    alike.then_some(false)
                }
            }
        }
    }
}

impl Trace {
    /// A required use says more than an optional one, whichever came first.
    fn note(&mut self, read_by: i64, required: bool) {
        if self.read_by.is_none_or(|earlier| (!required, read_by) < (!self.required, earlier)) {
            self.read_by = Some(read_by);
            self.required = required;
        }
    }

    pub fn node_was(&self) -> NodeWas {
        match self.pin {
            Pinned::Object { node, .. } | Pinned::Absent { node } => node,
            Pinned::NotReviewed => NodeWas::Unknown,
        }
    }

    /// For an immutable object: whether the kubelet had read it as such by then, and so did not see it go. A Pod that is
    /// still pulling its image may not have had it read at all.
    pub fn had_stopped_following(&self, time: Timestamp) -> bool {
        let was_immutable = matches!(self.pin, Pinned::NotReviewed | Pinned::Object { immutable: true, .. });
        was_immutable && self.read_by.is_some_and(|second| second <= time.as_second())
    }

    /// Whether the Pod's check found this object, and found the Pod's node clean. One that found no object proves nothing,
    /// since an object may have come and gone.
    pub fn found_clean(&self, object: Option<Uid>) -> bool {
        matches!(self.pin, Pinned::Object { uid, node: NodeWas::Clean, .. } if object == Some(uid))
    }

    /// The object that the Pod was confirmed against, if that was immutable.
    pub fn immutable_pin(&self) -> Option<Uid> {
        match self.pin {
            Pinned::Object { uid, immutable: true, .. } => Some(uid),
            _ => None,
        }
    }
}

impl Pinned {
    /// A check looks for old copies only of what the kubelet reads for the Pod, which `is_read` says. `wait-for` can put
    /// other objects in the record.
    pub fn of(record: &Record, data: &DataRef, node: &str, is_read: bool) -> Self {
        let node_was = |stale: &[String]| match stale.iter().any(|stale| stale == node) {
            true => NodeWas::Stale,
            false if is_read && record.nodes_checked && !record.incomplete => NodeWas::Clean,
            false => NodeWas::Unknown,
        };
        let pin = match record.objects.get(&data.to_string()) {
            None => return Pinned::NotReviewed,
            Some(None) => return Pinned::Absent { node: node_was(&record.stale_on) },
            Some(Some(pin)) => pin,
        };
        let node = node_was(&pin.stale_on);
        Pinned::Object { uid: Uid::of(&pin.uid), version: pin.rv.clone(), immutable: pin.immutable, node }
    }
}

fn true_since(status: &PodStatus, condition: &str) -> Option<Timestamp> {
    let found = status.conditions.iter().find(|c| c.type_ == condition && c.status == "True")?;
    found.last_transition_time.as_ref().map(|time| time.0)
}

fn read_by(used: &Use, status: &PodStatus) -> Option<Timestamp> {
    if used.place == Place::Unused {
        return None;
    }
    let (container, sandbox) = match &used.place {
        Place::Env { container, .. } | Place::EnvFrom { container } => (Some(container), None),
        _ => (None, true_since(status, "PodReadyToStartContainers")),
    };
    let states = status
        .containers()
        .chain(status.ephemeral_container_statuses.iter().filter(|_| container.is_some()))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        names,
        testing::{at, from, mounting, secret},
    };
    use serde_json::{Value, json};

    /// A Pod that was created, scheduled and started at `second`.
    fn pod(second: i64, optional: bool, pin: Option<Value>) -> Value {
        let mut spec = mounting(json!({"secret": {"secretName": "s", "optional": optional}}));
        spec["nodeName"] = json!("n");
        let record =
            pin.map(|pin| json!({names::CONFIRMED: json!({"v": 1, "objects": {"secret/s": pin}}).to_string()}));
        json!({
            "metadata": {"name": "p", "uid": "p", "resourceVersion": "1", "creationTimestamp": at(second), "annotations": record},
            "spec": spec,
            "status": {
                "conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": at(second)}],
                "containerStatuses": [{"name": "c", "state": {"running": {"startedAt": at(second)}}}],
            },
        })
    }

    #[test]
    fn a_pod_holds_all_that_its_kubelet_counts() {
        let mut pod = pod(1, true, None);
        pod["spec"]["ephemeralContainers"] =
            json!([{"name": "debug", "envFrom": [{"secretRef": {"name": "debugged"}}]}]);
        pod["spec"]["volumes"] = json!([
            {"name": "v", "csi": {"nodePublishSecretRef": {"name": "mounted"}}},
            {"name": "spare", "rbd": {"secretRef": {"name": "unmounted"}}},
        ]);
        let holder = Holder::of(&from(pod)).unwrap();
        assert_eq!(
            Vec::from_iter(holder.traces.iter().map(|(data, _)| &*data.name)),
            ["debugged", "mounted", "unmounted"]
        );
    }

    #[test]
    fn a_node_is_called_clean_only_if_the_pods_check_looked_for_copies_of_that_object() {
        for (what, nodes_checked, is_mounted, want) in [
            ("the check looked", true, true, NodeWas::Clean),
            ("the record does not say that it looked", false, true, NodeWas::Unknown),
            ("only wait-for had the object checked", true, false, NodeWas::Unknown),
        ] {
            for pin in [json!({"uid": "u", "rv": "1"}), Value::Null] {
                let mut record = json!({"v": 1, "objects": {"secret/s": pin}});
                if nodes_checked {
                    record["nodesChecked"] = json!(true);
                }
                let mut pod = pod(1, true, None);
                pod["metadata"]["annotations"] = json!({names::CONFIRMED: record.to_string()});
                if !is_mounted {
                    pod["spec"]["containers"][0]["volumeMounts"] = json!([]);
                }
                match Holder::of(&from(pod)).unwrap().trace(&secret("s")).unwrap().pin {
                    Pinned::Object { node, .. } | Pinned::Absent { node } => assert_eq!(node, want, "{what}: {record}"),
                    Pinned::NotReviewed => panic!("{what}: {record} was not read"),
                }
            }
        }
    }

    #[test]
    fn after_a_gap_a_node_is_suspected_only_on_evidence_of_an_earlier_object() {
        const CERTAIN: Option<bool> = Some(true);
        const DOUBTFUL: Option<bool> = Some(false);
        let pin = |uid, rv, immutable| Some(json!({"uid": uid, "rv": rv, "immutable": immutable}));
        let with = |mut pod: Value, change: Value| {
            json_patch::merge(&mut pod, &change);
            pod
        };
        let born_earlier = json!({"metadata": {"creationTimestamp": at(99)}});
        let skipped = json!({"metadata": {"labels": {names::SKIP: "true"}}});
        let landed = Some(json!({"uid": "new", "rv": "50", "staleOn": ["n"]}));
        // The last field but one says whether the object of second 100 is immutable, if there is one.
        let table = [
            ("recorded immutable", pod(100, true, pin("old", "9", true)), Some(false), CERTAIN),
            ("recorded immutable, and not created again", pod(50, true, pin("old", "9", true)), None, CERTAIN),
            ("recorded mutable", pod(50, false, pin("old", "9", false)), Some(false), None),
            ("recorded this very object", pod(100, false, pin("new", "40", true)), Some(true), None),
            ("recorded a later object", pod(100, false, pin("newer", "60", true)), Some(true), None),
            ("bound after the re-creation", pod(101, false, pin("old", "9", true)), Some(true), DOUBTFUL),
            ("landed on a stale node", pod(101, false, landed), Some(true), CERTAIN),
            ("a copied record", with(pod(101, false, pin("old", "9", true)), skipped), Some(true), None),
            ("ran before an immutable object", pod(50, false, None), Some(true), CERTAIN),
            ("ran before a mutable object", pod(50, false, None), Some(false), DOUBTFUL),
            ("ran, and its object has gone", pod(50, false, None), None, DOUBTFUL),
            ("ran after the object", pod(100, false, None), Some(true), None),
            (
                "started in the second of the re-creation",
                with(pod(100, false, None), born_earlier),
                Some(true),
                DOUBTFUL,
            ),
            ("ran before an optional, immutable object", pod(50, true, None), Some(true), DOUBTFUL),
            ("ran before an optional, mutable object", pod(50, true, None), Some(false), None),
            ("runs without an optional object", pod(50, true, None), None, None),
            (
                "still waiting for it",
                with(pod(50, false, None), json!({"status": {"containerStatuses": []}})),
                Some(true),
                None,
            ),
        ];
        for (name, pod, immutable, want) in table {
            let object =
                Incarnation { uid: Uid::of("new"), version: "50".parse().unwrap(), created: at(100), immutable };
            let now = if immutable.is_some() { Stored::Object(object) } else { Stored::Nothing };
            let holder = Holder::of(&from(pod)).unwrap();
            assert_eq!(holder.suggests_old_copy(holder.trace(&secret("s")).unwrap(), None, &now), want, "{name}");
        }
        assert!(Holder::of(&from(with(pod(50, false, None), json!({"status": {"phase": "Succeeded"}})))).is_none());
    }
}
