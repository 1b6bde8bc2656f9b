//! Which workloads would be held. The real check decides that, and takes several requests. So a scan runs it only
//! where what it has read already gives a reason to.

use crate::model::{
    DataRef, Finding, Needs, Policy, Reason, ResourceRef,
    rollout::{
        declared::ProducerKind,
        state::{Circumstances, State},
    },
    running::Confidence,
    verdict::{data, evidence::Pins, finding::Cause},
    wire::resource::Resource,
};
use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

/// The producers of one namespace, or those that have none.
#[derive(Clone, Default)]
pub struct KnownProducers {
    pub by_target: HashMap<DataRef, ResourceRef>,
    /// The objects whose producer may not have synced.
    pub unsynced: HashSet<DataRef>,
    /// The producers that may not have synced, and whose targets can be told only from the other side.
    unsynced_owners: HashSet<ResourceRef>,
}

impl KnownProducers {
    pub fn add(&mut self, kind: &ProducerKind, producer: &Resource) {
        let (name, targets) = (kind.of.named(&producer.metadata.name), kind.targets(producer));
        if !matches!(kind.state(producer, &Circumstances::of(producer)), State::Synced | State::Never) {
            match &targets {
                Some(targets) => self.unsynced.extend(targets.iter().cloned()),
                None => drop(self.unsynced_owners.insert(name.clone())),
            }
        }
        self.by_target.extend(targets.into_iter().flatten().map(|target| (target, name.clone())));
    }

    /// Takes a Secret or ConfigMap, with the producers that it points to.
    pub fn add_target(&mut self, target: &DataRef, named: Vec<ResourceRef>) {
        if named.iter().any(|name| self.unsynced_owners.contains(name)) {
            self.unsynced.insert(target.clone());
        }
        self.by_target.extend(named.into_iter().next().map(|name| (target.clone(), name)));
    }
}

pub fn is_worth_a_check(needs: &Needs, pins: &Pins, producers: [&KnownProducers; 2]) -> bool {
    waits_on_others(needs, producers) || data::judge(needs, pins).iter().any(|finding| !finding.is_failure())
}

/// Whether a Pod may wait for more than its Secrets and ConfigMaps. Such a wait depends on what has made the Pod.
pub fn waits_on_others(needs: &Needs, producers: [&KnownProducers; 2]) -> bool {
    let is_unsynced = |object| producers.iter().any(|producers| producers.unsynced.contains(object));
    !needs.directives.resources.is_empty() || needs.objects.iter().any(|need| is_unsynced(&need.object))
}

/// The findings of a check that say something about the workload. It is empty unless one of them would hold a Pod.
pub fn telling(mut findings: Vec<Finding>, policy: &Policy) -> Vec<Finding> {
    // What this user cannot read says nothing about what refgate can, and a scan is no part of an apply.
    findings.retain(|finding| !finding.is_failure() && finding.reason() != Reason::ApplyInProgress);
    if findings.iter().any(|finding| policy.holds(finding.hold, Duration::ZERO)) { findings } else { Vec::new() }
}

pub fn confidence(finding: &Finding) -> Confidence {
    match finding.cause {
        // The installation may list more resources than this command knows of.
        Cause::Unlisted(_) => Confidence::Possible,
        // How long a producer is waited for depends on the rollout that makes the Pod.
        Cause::Producer(_) => Confidence::Likely,
        _ => Confidence::Certain,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        needs::catalog::Catalog,
        testing::{annotated, from, mounting, secret, stored},
        verdict::evidence::Observed,
    };
    use serde_json::json;

    #[test]
    fn only_a_workload_with_something_amiss_is_checked() {
        let present = || Observed::Present(stored(json!({}), &[]));
        let table = [
            ("in order", present(), false, "1-hash", false),
            ("missing", Observed::Absent, false, "1-hash", true),
            ("missing but optional", Observed::Absent, true, "1-hash", false),
            ("not allowed", Observed::Failed("403".into()), false, "1-hash", false),
            ("its producer is behind", present(), false, "", true),
        ];
        for (name, read, optional, synced, want) in table {
            let spec = mounting(json!({"secret": {"secretName": "db", "optional": optional}}));
            let (needs, pins) = (Needs::of(&annotated(&[]), &from(spec)), Pins([(secret("db"), read)].into()));
            let producer =
                json!({"metadata": {"name": "db", "generation": 1}, "status": {"syncedResourceVersion": synced}});
            let mut producers = KnownProducers::default();
            producers
                .add(Catalog::default().producer("external-secrets.io", "ExternalSecret").unwrap(), &from(producer));
            assert_eq!(is_worth_a_check(&needs, &pins, [&producers, &KnownProducers::default()]), want, "{name}");
        }
    }
}
