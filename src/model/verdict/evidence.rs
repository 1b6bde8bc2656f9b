//! What has been observed for one check so far.

use crate::model::{
    DataRef, Facts, Finding, Reason, ResourceRef,
    rollout::{
        helm::HelmRelease,
        revision::Rollout,
        state::{SpecChange, State},
    },
    wire::resource::Resource,
};
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Observed<T> {
    #[default]
    NotAsked,
    /// With the API's error, which holds no Secret's value.
    Failed(String),
    Absent,
    Present(T),
}

impl<T> Observed<T> {
    pub fn present(&self) -> Option<&T> {
        match self {
            Observed::Present(value) => Some(value),
            _ => None,
        }
    }
}

impl<T, E: ToString> From<Result<Option<T>, E>> for Observed<T> {
    fn from(read: Result<Option<T>, E>) -> Self {
        match read {
            Ok(found) => found.map_or(Observed::Absent, Observed::Present),
            Err(error) => Observed::Failed(error.to_string()),
        }
    }
}

/// What the store had for each object, in reads that began after the Pod's creation request.
#[derive(Clone, Debug, Default)]
pub struct Pins(pub BTreeMap<DataRef, Observed<Arc<Facts>>>);

impl Pins {
    pub fn get(&self, data: &DataRef) -> &Observed<Arc<Facts>> {
        self.0.get(data).unwrap_or(&Observed::NotAsked)
    }

    /// The objects that could be read. One without facts is absent.
    pub fn known(&self) -> impl Iterator<Item = (&DataRef, Option<&Facts>)> {
        self.0.iter().filter_map(|(data, pin)| match pin {
            Observed::Present(facts) => Some((data, Some(&**facts))),
            Observed::Absent => Some((data, None)),
            Observed::NotAsked | Observed::Failed(_) => None,
        })
    }

    /// Those that a later check may go back to. A pin that was read while its producer was behind, or could not be read,
    /// would otherwise be paired with the status of a later sync.
    pub fn into_kept(mut self, findings: &[Finding]) -> Self {
        for finding in findings.iter().filter(|finding| finding.reason() < Reason::StaleNodes) {
            self.0.retain(|data, _| finding.data().is_some_and(|troubled| troubled != data));
        }
        self
    }

    /// Goes back to the `earlier` pins of objects that have only been updated or created since. Otherwise an object
    /// that changes all the time would keep a Pod waiting for a lagging cache for ever. A pinned object that has
    /// been deleted is not gone back to, because the Pod would be confirmed against something that it cannot read.
    pub fn keep_earlier(&mut self, earlier: &Pins) {
        for (data, pin) in &mut self.0 {
            let still_stands = match (earlier.get(data), &*pin) {
                (Observed::Present(then), Observed::Present(now)) => then.uid == now.uid && now.deleted == then.deleted,
                (Observed::Absent, Observed::Present(_)) => true,
                _ => false,
            };
            if still_stands {
                *pin = earlier.get(data).clone();
            }
        }
    }
}

/// An API server that would give a kubelet something older than a pin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lagging {
    pub data: DataRef,
    pub server: String,
    pub lag: Lag,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lag {
    LacksVersion,
    HasDeletedObject,
    Silent,
    Refused(String),
}

/// Whether the API servers that were probed are all that there are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    #[default]
    Full,
    /// Some are missing, and are being looked for. That takes a few seconds at most.
    Searching,
    /// Some cannot be found, or they cannot be counted. No Pod waits for that, and its record says so.
    Partial,
}

/// What is known about old copies of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OldCopies {
    /// By the name of the node. It is empty where every node is clean.
    On(BTreeMap<String, StaleNode>),
    /// refgate's watch has not reached the pin, so it may still bring a deletion.
    WatchBehind,
    /// A Pod that was deleted during a recent gap in the watch may still keep a copy, beside those on these nodes.
    RecentGap(BTreeMap<String, StaleNode>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StaleNode {
    /// False where it only may have an old copy.
    pub certain: bool,
    /// The Pods there that keep the copy, apart from those that have left the API already.
    pub pods: BTreeSet<String>,
    /// Its last such Pod has ended, and it will be clean within seconds.
    pub is_letting_go: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fitting {
    pub nodes: BTreeSet<String>,
    /// The Pod asks for something that only the scheduler can judge, so it may fit fewer.
    pub may_be_fewer: bool,
    /// The Pod names its nodes, or its volumes do, so that a new node could not take it.
    pub is_tied: bool,
    /// Every node, with its value of the label that the installation steers by, if no other node has that value.
    pub labels: BTreeMap<String, Option<String>>,
    /// Whether some node was made by Karpenter.
    pub has_karpenter: bool,
}

/// A producer as it was when a Pod first waited for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirstAwaited {
    pub uid: String,
    /// A later one will do as well, so a producer that is edited all the time cannot keep the Pod waiting.
    pub generation: i64,
    /// A later change must not take the Pod out of the release.
    pub changed: Timestamp,
}

/// How far the checks of one Pod have got with its producers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Whether the namespace's producers have been listed since the installer finished.
    pub has_listed: bool,
    pub awaited: BTreeMap<ResourceRef, FirstAwaited>,
    /// Since when each check has had a read fail. A wait for such a read counts from here, and not from the Pod's creation.
    pub failing_since: Option<Timestamp>,
}

/// In the order of the stages that gather it.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Producers, and what `wait-for` names. Each was known to be in this state before the pins were read.
    pub resources: BTreeMap<ResourceRef, Observed<Arc<Resource>>>,
    /// When each producer's spec changed, where a watch has shown more than its object does.
    pub changes: BTreeMap<ResourceRef, SpecChange>,
    /// Read only where a producer that has no namespace is among the resources.
    pub namespace_labels: Option<BTreeMap<String, String>>,
    /// Why there may be producers that are not among the resources.
    pub producers_unlisted: Option<String>,
    pub pins: Pins,
    pub rollout: Observed<Rollout>,
    pub helm: Observed<HelmRelease>,
    pub progress: Progress,
    pub caches: Observed<Vec<Lagging>>,
    pub coverage: Coverage,
    /// Objects that are clean everywhere may be left out.
    pub copies: Observed<Vec<(DataRef, OldCopies)>>,
    /// The nodes that the Pod fits.
    pub nodes: Observed<Fitting>,
    /// The check has taken so long that nothing more is gathered.
    pub is_out_of_time: bool,
    pub evaluated: Evaluated,
}

/// What the producers' expressions have given in this check. It is judged again after each stage, and CEL is slow.
///
/// Each key is a fingerprint of the producer's version and of all else that the expressions see.
#[derive(Debug, Default)]
pub struct Evaluated {
    pub targets: Mutex<HashMap<u64, Option<Vec<DataRef>>>>,
    pub states: Mutex<HashMap<u64, State>>,
}

/// A copy is made in order to be changed, so it starts afresh.
impl Clone for Evaluated {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Evidence {
    pub fn resource(&self, resource: &ResourceRef) -> &Observed<Arc<Resource>> {
        self.resources.get(resource).unwrap_or(&Observed::NotAsked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{secret, stored};
    use serde_json::json;

    #[test]
    fn a_pin_outlasts_an_update_but_not_a_deletion() {
        let object = |uid, version| {
            Observed::Present(stored(json!({"metadata": {"uid": uid, "resourceVersion": version}}), &[]))
        };
        for (then, now, want) in [
            (object("a", "1"), object("a", "2"), Some("1")),
            (object("a", "1"), object("b", "2"), Some("2")),
            (object("a", "1"), Observed::Absent, None),
            (Observed::Absent, object("a", "2"), None),
            (Observed::Failed("403".into()), object("a", "2"), Some("2")),
        ] {
            let mut pins = Pins([(secret("s"), now)].into());
            pins.keep_earlier(&Pins([(secret("s"), then)].into()));
            assert_eq!(pins.get(&secret("s")).present().map(|facts| facts.version.to_string()).as_deref(), want);
        }
    }
}
