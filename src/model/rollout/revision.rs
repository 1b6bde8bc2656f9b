//! Which rollout a Pod belongs to, from the objects that own it.

use crate::model::{
    DataRef, ResourceRef,
    needs::{origin::Installation, references},
    rollout::absence::Standing,
    wire::{
        pod::PodSpec,
        resource::{Resource, Write},
    },
};
use jiff::Timestamp;
use serde::Deserialize;
use std::collections::BTreeSet;

/// How a workload numbers its ReplicaSets. Each kind has these annotations under a prefix of its own.
const REVISION: &str = "/revision";
/// It is on a ReplicaSet that is used again, as in a rollback.
const REVISION_HISTORY: &str = "/revision-history";

/// Who writes a workload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Author {
    #[default]
    Anyone,
    /// A controller makes it from an object of another kind, as for Argo Rollouts and Knative.
    Controller,
    /// It is a Job, or a Pod with no owner.
    OneOff,
    /// It is a Job of a CronJob, or of some other object.
    ControllersOneOff,
}

#[derive(Clone, Debug, Default)]
pub struct Rollout {
    /// When the Pod's revision was made. The last write to a ReplicaSet would not do, because scaling moves it.
    pub revised: Timestamp,
    /// When the workload's Pod template was last written, and the writes to it of that second.
    pub applied: Option<(Timestamp, Vec<Write>)>,
    pub author: Author,
    /// Whether a later revision exists, so that the Pod only replaces one that has run.
    pub is_superseded: bool,
    pub installation: Installation,
    /// What the workload's own template names, and so what was not injected. `None` where that is not known.
    pub own_references: Option<BTreeSet<DataRef>>,
    /// The workload, a change to which can change all of the above.
    pub workload: Option<ResourceRef>,
    /// It takes more reads, so it is there only if the rollout was asked for in full.
    pub standing: Option<Standing>,
}

impl Rollout {
    /// For an owner that is of another kind, or was not read.
    pub fn unknown(revised: Timestamp) -> Self {
        Self { revised, ..Self::default() }
    }

    /// For a Job that is being checked itself, or a Pod with no owner.
    pub fn of_itself(created: Timestamp, write: Option<&Write>, installation: &Installation, has_owner: bool) -> Self {
        Self {
            applied: write.map(|write| (created, vec![write.clone()])),
            author: if has_owner { Author::ControllersOneOff } else { Author::OneOff },
            installation: installation.clone(),
            ..Self::unknown(created)
        }
    }

    pub fn of_job(job: &Resource) -> Self {
        let rollout = Self::of_workload(job.created(), job);
        // A Job's template is written once. A later time belongs to a change of something else.
        let applied = rollout.applied.map(|(_, writes)| (job.created(), writes));
        let author = if job.controller().is_some() { Author::ControllersOneOff } else { Author::OneOff };
        Self { applied, author, ..rollout }
    }

    /// For a workload, with the time at which the Pod's revision was made. Where the workload is of an unknown kind, its
    /// ReplicaSet or its ControllerRevision stands in for it.
    pub fn of_workload(revised: Timestamp, workload: &Resource) -> Self {
        let writes = &workload.metadata.managed_fields;
        let of_second = |time| writes.all.iter().filter(move |write| write.owns_template && write.time == Some(time));
        // Helm's annotation stays with the version of a tool that first wrote it.
        let with_mark = |write: &Write| {
            let owns_helm_mark =
                writes.all.iter().any(|other| other.owns_helm_mark && other.is_by_the_same_tool(write));
            Write { owns_helm_mark, ..write.clone() }
        };
        let applied = writes.latest(|write| write.owns_template);
        let spec = PodSpec::deserialize(&workload.spec["template"]["spec"]).ok();
        Self {
            applied: applied.map(|time| (time, of_second(time).map(with_mark).collect())),
            author: if workload.controller().is_some() { Author::Controller } else { Author::Anyone },
            installation: Installation::of(|key| workload.annotation(key)),
            own_references: spec.map(|spec| references::find(&spec).uses.into_iter().map(|(data, _)| data).collect()),
            ..Self::unknown(revised)
        }
    }

    pub fn of_deployment(replica_set: &Resource, deployment: &Resource) -> Self {
        let revision = |object: &Resource| number(annotations(object));
        let mut rollout = Self::of_workload(replica_set.created(), deployment);
        rollout.is_superseded =
            revision(replica_set).zip(revision(deployment)).is_some_and(|(ours, latest)| ours < latest);
        if Self::is_reused(replica_set) && !rollout.has_finished(deployment) {
            rollout.revised = rollout.applied.as_ref().map_or(rollout.revised, |(time, _)| *time);
        }
        rollout
    }

    /// The reason stays while an evicted Pod is being replaced. It also stays for the first moments of the next
    /// rollout, so it has to be from after a write to the template, or from a status that has seen the latest one.
    pub fn has_finished(&self, deployment: &Resource) -> bool {
        let applied = self.applied.as_ref().map(|(time, _)| *time);
        let is_observed = deployment.status["observedGeneration"].as_i64() >= Some(deployment.metadata.generation);
        deployment.condition("Progressing").is_some_and(|progress| {
            progress.reason() == "NewReplicaSetAvailable" && (is_observed || progress.updated() > applied)
        })
    }

    /// A rollback uses an old ControllerRevision again, and gives it a new number. Nothing else writes to one.
    pub fn revised_by(revision: &Resource) -> Timestamp {
        revision.metadata.managed_fields.latest(|_| true).unwrap_or_default().max(revision.created())
    }

    pub fn is_reused(replica_set: &Resource) -> bool {
        annotations(replica_set).any(|(key, _)| key.ends_with(REVISION_HISTORY))
    }
}

fn annotations(object: &Resource) -> impl Iterator<Item = (&str, &str)> {
    let all = object.metadata.annotations.as_object().into_iter().flatten();
    all.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
}

/// The number of a revision, from its annotations. A workload's own are copied there, so Kubernetes's goes first.
pub fn number<'a>(annotations: impl Iterator<Item = (&'a str, &'a str)>) -> Option<u64> {
    let numbers = annotations.filter(|(key, _)| key.ends_with(REVISION));
    let numbers = numbers.filter_map(|(key, value)| Some((key.contains(".kubernetes.io/"), value.parse().ok()?)));
    numbers.max().map(|(_, number)| number)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{at, from};
    use serde_json::json;

    #[test]
    fn a_deployments_pod_is_placed_by_its_replica_set_and_not_by_the_last_write() {
        let template = json!({"f:spec": {"f:template": {}}});
        let writes = json!([
            {"manager": "helm", "time": at(100), "fieldsV1": template},
            {"manager": "scaler", "time": at(200), "fieldsV1": {"f:spec": {"f:replicas": {}}}},
            {"manager": "status", "time": at(300), "fieldsV1": template, "subresource": "status"},
        ]);
        // Its revision, the Deployment's, whether it is reused, and when a rollout last ended.
        for (name, ours, latest, reused, finished, want) in [
            ("a rolling update", "2", "2", false, None, (10, false)),
            ("before the Deployment has its new number", "2", "1", false, None, (10, false)),
            ("an old revision", "9", "10", false, None, (10, true)),
            ("a rollback", "3", "3", true, None, (100, false)),
            ("the first Pod of a rollback", "3", "3", true, Some(50), (100, false)),
            ("after a rollback", "3", "3", true, Some(120), (10, false)),
        ] {
            let annotations = json!({"a/revision": ours, "a/revision-history": reused.then_some("1")});
            let replica_set = from(json!({"metadata": {"creationTimestamp": at(10), "annotations": annotations}}));
            let progress = json!([{"type": "Progressing", "lastUpdateTime": finished.map(at), "reason": if finished.is_some() { "NewReplicaSetAvailable" } else { "ReplicaSetUpdated" }}]);
            let deployment = from(json!({
                "metadata": {"generation": 4, "annotations": {"a/revision": latest}, "managedFields": writes},
                "status": {"observedGeneration": 3, "conditions": progress},
            }));
            let got = Rollout::of_deployment(&replica_set, &deployment);
            assert_eq!((got.revised, got.is_superseded), (at(want.0), want.1), "{name}");
            let (applied, writes) = got.applied.unwrap();
            assert_eq!((applied, Vec::from_iter(writes.iter().map(|write| &*write.manager))), (at(100), vec!["helm"]));
        }
    }
}
