//! Which rollout a Pod belongs to, from the objects that own it.

use crate::model::{
    DataRef, ResourceRef,
    needs::{origin::Installation, references},
    wire::{pod::PodSpec, resource::Resource},
};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use std::{collections::BTreeSet, time::Duration};

const REVISION: &str = "deployment.kubernetes.io/revision";
/// A Deployment puts this on a ReplicaSet that it uses again, as in a rollback.
const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
/// A revision that was made this long before a producer changed may still belong to the same release.
const RELEASE_SPAN: SignedDuration = SignedDuration::from_secs(60);

/// How long an old Pod's replacement gets to become available.
const RECOVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Rollout {
    /// When the Pod's revision was made. The last write to a ReplicaSet would not do, because scaling moves it.
    pub revised: Timestamp,
    /// When the workload's Pod template was last written, and the field managers that wrote it in that second.
    pub applied: Option<(Timestamp, Vec<String>)>,
    /// Whether a later revision exists, so that the Pod only replaces one that has run.
    pub is_superseded: bool,
    /// Whether waiting costs no more than a stalled rollout. Otherwise it may be an outage.
    pub can_stall: bool,
    /// Since when a Deployment that could otherwise stall has had nothing available.
    pub unavailable_since: Option<Timestamp>,

    pub installation: Installation,
    /// What the workload's own template names, and so what was not injected. `None` where that is not known.
    pub own_references: Option<BTreeSet<DataRef>>,
    /// The Deployment, a change to which can change all of the above.
    pub deployment: Option<ResourceRef>,
}

impl Rollout {
    /// For an owner that is of another kind, or was not read.
    pub fn unknown(revised: Timestamp) -> Self {
        Self { revised, ..Self::default() }
    }

    /// For a Job that is being checked itself, or a Pod with no owner.
    pub fn of_itself(created: Timestamp, manager: Option<&String>, installation: &Installation) -> Self {
        let applied = manager.map(|manager| (created, vec![manager.clone()]));
        Self { applied, can_stall: true, installation: installation.clone(), ..Self::unknown(created) }
    }

    pub fn of_job(job: &Resource) -> Self {
        let rollout = Self::of_workload(job.created(), job);
        // A Job's template is written once. A later time belongs to a change of something else.
        let applied = rollout.applied.map(|(_, managers)| (job.created(), managers));
        Self { applied, can_stall: true, ..rollout }
    }

    /// For a StatefulSet, a DaemonSet or a ReplicaSet of its own, with the time at which the Pod's revision was made.
    pub fn of_workload(revised: Timestamp, workload: &Resource) -> Self {
        let writes = &workload.metadata.managed_fields;
        let managers = |time| writes.0.iter().filter(move |write| write.owns_template && write.time == Some(time));
        let applied = writes.latest(|write| write.owns_template);
        let spec = PodSpec::deserialize(&workload.spec["template"]["spec"]).ok();
        Self {
            applied: applied.map(|time| (time, managers(time).map(|write| write.manager.clone()).collect())),
            installation: Installation::of(|key| workload.annotation(key)),
            own_references: spec.map(|spec| references::find(&spec).uses.into_iter().map(|(data, _)| data).collect()),
            ..Self::unknown(revised)
        }
    }

    pub fn of_deployment(replica_set: &Resource, name: ResourceRef, deployment: &Resource) -> Self {
        let revision = |object: &Resource| object.annotation(REVISION).and_then(|number| number.parse::<u64>().ok());
        let mut rollout = Self::of_workload(replica_set.created(), deployment);
        rollout.deployment = Some(name);
        rollout.is_superseded =
            revision(replica_set).zip(revision(deployment)).is_some_and(|(ours, latest)| ours < latest);
        // This reason stays once a rollout has finished, even while an evicted Pod is being replaced. It also stays for
        // the first moments of the next one, so its time counts too.
        let applied = rollout.applied.as_ref().map(|(time, _)| *time);
        let progress = deployment.condition("Progressing");
        let has_finished = progress
            .is_some_and(|progress| progress.reason() == "NewReplicaSetAvailable" && progress.updated() > applied);
        if Self::is_reused(replica_set) && !has_finished {
            rollout.revised = applied.unwrap_or(rollout.revised);
        } else {
            rollout.can_stall =
                deployment.status["availableReplicas"].as_i64() > Some(0) || revision(replica_set) == Some(1);
            let unavailable =
                deployment.condition("Available").filter(|available| !rollout.can_stall && available.is("False"));
            rollout.unavailable_since = unavailable.and_then(|available| available.since());
        }
        rollout
    }

    /// A rollback uses an old ControllerRevision again, and gives it a new number. Nothing else writes to one.
    pub fn revised_by(revision: &Resource) -> Timestamp {
        revision.metadata.managed_fields.latest(|_| true).unwrap_or_default().max(revision.created())
    }

    pub fn is_reused(replica_set: &Resource) -> bool {
        replica_set.annotation(REVISION_HISTORY).is_some()
    }

    /// Up to what age a Pod that was waiting already goes on doing so, now that nothing is available. An eviction takes
    /// the last old Pod away for a moment, and that must not let a stalled rollout through.
    pub fn recovery_ends(&self, created: Timestamp) -> Option<Duration> {
        let since = self.unavailable_since.filter(|since| *since > created)?;
        Some(since.duration_since(created).unsigned_abs() + RECOVERY)
    }

    /// Whether the Pod is part of the release that wrote a producer's spec at this time.
    pub fn is_in_release(&self, spec_written: Timestamp) -> bool {
        !self.is_superseded && self.revised >= spec_written - RELEASE_SPAN
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        ResourceType,
        testing::{at, from},
    };
    use serde_json::json;

    #[test]
    fn a_deployments_pod_is_placed_by_its_replica_set_and_not_by_the_last_write() {
        let template = json!({"f:spec": {"f:template": {}}});
        let writes = json!([
            {"manager": "helm", "time": at(100), "fieldsV1": template},
            {"manager": "scaler", "time": at(200), "fieldsV1": {"f:spec": {"f:replicas": {}}}},
            {"manager": "status", "time": at(300), "fieldsV1": template, "subresource": "status"},
        ]);
        // Its revision, the Deployment's, whether it is reused, the available replicas, and when a rollout last ended.
        for (name, ours, latest, reused, available, finished, want) in [
            ("a first revision", "1", "1", false, 0, None, (10, false, true)),
            ("a rolling update", "2", "2", false, 1, None, (10, false, true)),
            ("before the Deployment has its new number", "2", "1", false, 1, None, (10, false, true)),
            ("nothing is available", "2", "2", false, 0, None, (10, false, false)),
            ("an old revision", "9", "10", false, 1, None, (10, true, true)),
            ("a rollback", "3", "3", true, 1, None, (100, false, false)),
            ("the first Pod of a rollback", "3", "3", true, 1, Some(50), (100, false, false)),
            ("after a rollback", "3", "3", true, 1, Some(120), (10, false, true)),
        ] {
            let annotations = json!({REVISION: ours, REVISION_HISTORY: reused.then_some("1")});
            let replica_set = from(json!({"metadata": {"creationTimestamp": at(10), "annotations": annotations}}));
            let progress = json!([{"type": "Progressing", "lastUpdateTime": finished.map(at), "reason": if finished.is_some() { "NewReplicaSetAvailable" } else { "ReplicaSetUpdated" }}]);
            let deployment = from(json!({
                "metadata": {"generation": 4, "annotations": {REVISION: latest}, "managedFields": writes},
                "status": {"observedGeneration": 4, "availableReplicas": available, "conditions": progress},
            }));
            let got = Rollout::of_deployment(
                &replica_set,
                ResourceType::namespaced("apps", "deployments").named("d"),
                &deployment,
            );
            assert_eq!((got.revised, got.is_superseded, got.can_stall), (at(want.0), want.1, want.2), "{name}");
            assert_eq!(got.applied, Some((at(100), vec!["helm".into()])));
        }
    }
}
