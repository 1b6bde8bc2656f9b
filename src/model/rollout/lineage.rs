//! Reads a Pod's [`Standing`] from its workload and that workload's revisions.

use crate::model::{
    needs::origin::Installation,
    rollout::absence::{Absence, Lineage, Revision, Standing},
    wire::resource::Resource,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

/// How long a controller takes at most to make a revision's first Pod, once there is a place for it.
const FIRST_POD: SignedDuration = SignedDuration::from_secs(10);

/// What is known of one revision.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sighted {
    pub made: Timestamp,
    pub has_running_pods: bool,
    /// Whether its controller is to keep Pods of it. A ControllerRevision does not say.
    pub is_wanted: bool,
    /// Whether any Pod of it has got past the gate. That is known only where refgate has watched since it was made.
    pub was_let_through: Option<bool>,
}

/// A Pod among the revisions of its workload.
pub struct Family<'a> {
    pub pod_created: Timestamp,
    /// When the Pod's revision became the current one.
    pub revised: Timestamp,
    pub own: Sighted,
    pub others: Vec<Sighted>,
    /// Or else the Pod's ReplicaSet, where what owns that is of an unknown kind.
    pub workload: &'a Resource,
}

/// What a CronJob shows of the Pod template of one of its runs.
pub struct Runs<'a> {
    pub cron_job: &'a Resource,
    /// Its earlier Jobs that are still kept.
    pub earlier: Vec<Run>,
}

pub struct Run {
    pub made: Timestamp,
    pub has_same_template: bool,
    pub has_succeeded: bool,
}

impl Standing {
    /// For a Job, or a Pod with no owner.
    pub fn of_one_off(made: Timestamp, installation: &Installation, runs: Option<Runs<'_>>) -> Self {
        let mut standing = Self { absence: Absence::Stall, revised: made, one_off: Some(made), ..Self::default() };
        if let Some(Runs { cron_job, earlier }) = runs {
            // The time of a write moves with a label too, so the earlier runs are the better evidence.
            let written = cron_job.metadata.managed_fields.latest(|write| write.owns_template);
            let alike = || earlier.iter().filter(|run| run.has_same_template);
            standing.revised = alike().map(|run| run.made).fold(made.min(written.unwrap_or(made)), Timestamp::min);
            let succeeded = cron_job.status["lastSuccessfulTime"].as_str().and_then(|time| time.parse().ok());
            standing.has_run = if earlier.is_empty() {
                succeeded >= Some(standing.revised)
            } else {
                alike().any(|run| run.has_succeeded)
            };
        }
        if installation.is_early_hook {
            // The release that would repair what it waits for cannot go on until it has run.
            standing.absence = Absence::Outage;
        } else if standing.has_run {
            standing.absence = Absence::Shortfall;
        }
        standing
    }
}

impl Family<'_> {
    /// For a Pod of a ReplicaSet. A Deployment says when its rollout is over, and when too few of its Pods are up.
    pub fn of_replica_sets(&self, is_superseded: bool, is_settled: Option<bool>) -> Standing {
        let unavailable = self.workload.condition("Available").filter(|available| available.is("False"));
        let down_since = unavailable.and_then(|unavailable| unavailable.since());
        let was_never_up = down_since.is_some_and(|since| since <= self.workload.created() + FIRST_POD);
        let is_settled = is_settled.unwrap_or_else(|| self.is_late());
        let lineage = self.lineage(is_superseded, is_settled, unavailable.is_none(), was_never_up);
        Standing { recovering_since: down_since.filter(|_| lineage.older_serves()), ..self.standing(&lineage) }
    }

    /// For a Pod that is replaced in its place, as in a StatefulSet or a DaemonSet. `revision` is the name of its
    /// ControllerRevision, and `held_before` counts the held Pods of that which are older than this one.
    pub fn of_controller_revisions(&self, revision: &str, held_before: usize) -> Standing {
        let Resource { metadata, spec, status, .. } = self.workload;
        let rolling = &spec["updateStrategy"]["rollingUpdate"];
        let is_observed = status["observedGeneration"].as_i64() >= Some(metadata.generation);
        let is_superseded = is_observed && status["updateRevision"].as_str().is_some_and(|latest| latest != revision);
        let is_settled = self.is_late() && status["currentRevision"] == status["updateRevision"];

        let size = spec["replicas"].as_u64().or(status["desiredNumberScheduled"].as_u64()).unwrap_or(1);
        let surge = count(&rolling["maxSurge"], size).unwrap_or(0);
        let may_take = count(&rolling["maxUnavailable"], size).unwrap_or(1) + surge;
        let was_taken_by_the_update = spec["updateStrategy"]["type"] != "OnDelete" && (held_before as u64) < may_take;
        let sum = |fields: [&str; 2]| fields.into_iter().filter_map(|field| status[field].as_u64()).sum::<u64>();
        let down =
            sum(["replicas", "currentNumberScheduled"]).saturating_sub(sum(["availableReplicas", "numberAvailable"]));
        let too_many_are_down = surge == 0 && down > may_take;

        let lineage = self.lineage(is_superseded, is_settled, was_taken_by_the_update && !too_many_are_down, false);
        // A Pod that its controller has made since it moved on would only be made again just as it is.
        let moved_on = metadata.managed_fields.latest(|write| write.owns_template);
        Standing {
            is_abandoned: is_superseded && moved_on.is_some_and(|moved_on| self.pod_created <= moved_on),
            // No condition says since when, but it is no later than the last change of the status.
            recovering_since: metadata
                .managed_fields
                .status
                .filter(|_| was_taken_by_the_update && too_many_are_down && lineage.older_serves()),
            ..self.standing(&lineage)
        }
    }

    /// Whether the Pod came too long after its revision to be the first in its place.
    fn is_late(&self) -> bool {
        let to_stop = self.workload.spec["template"]["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap_or(30);
        let for_predecessor = SignedDuration::from_secs(if self.others.is_empty() { 0 } else { to_stop });
        self.pod_created.duration_since(self.revised) >= FIRST_POD.saturating_add(for_predecessor)
    }

    fn lineage(&self, is_superseded: bool, is_settled: bool, has_room: bool, was_never_up: bool) -> Lineage {
        // A revision without Pods does not show whether it has had any. That has to be guessed, unless refgate saw it.
        let revision = |sighted: &Sighted, guess: bool| Revision {
            made: sighted.made,
            is_in_service: sighted.has_running_pods || sighted.is_wanted,
            has_run: sighted.has_running_pods || sighted.was_let_through.unwrap_or(guess && !was_never_up),
        };
        let others = Vec::from_iter(self.others.iter().map(|other| revision(other, true)));
        let older_serves = others.iter().any(|other| other.made < self.own.made && other.is_in_service);
        let has_successor = is_superseded || others.iter().any(|other| other.made > self.own.made);
        let own = revision(&self.own, !older_serves && (is_settled || has_successor));
        Lineage { own, others, is_superseded, is_settled, has_room }
    }

    fn standing(&self, lineage: &Lineage) -> Standing {
        Standing {
            absence: lineage.absence(),
            revised: self.revised,
            has_run: lineage.own.has_run,
            serving_since: lineage.serving_since(),
            ..Standing::default()
        }
    }
}

/// A number, or a percentage of `size` that is rounded up.
fn count(value: &Value, size: u64) -> Option<u64> {
    let percent = || value.as_str()?.strip_suffix('%')?.parse::<u64>().ok();
    value.as_u64().or_else(|| Some(size.saturating_mul(percent()?).div_ceil(100)))
}

#[cfg(test)]
mod tests {
    use super::{Absence::*, *};
    use crate::model::testing::{at, from};
    use serde_json::json;

    const GONE: Sighted =
        Sighted { made: Timestamp::UNIX_EPOCH, has_running_pods: false, is_wanted: false, was_let_through: None };
    const SERVING: Sighted = Sighted { has_running_pods: true, is_wanted: true, ..GONE };

    /// A Pod that came `after` so many seconds, in a revision of second 100 that has no running Pod.
    fn family<'a>(workload: &'a Resource, after: i64, seen: Option<bool>, others: &[Sighted]) -> Family<'a> {
        let own = Sighted { made: at(100), was_let_through: seen, ..GONE };
        Family { pod_created: at(100 + after), revised: at(100), own, others: others.into(), workload }
    }

    #[test]
    fn what_refgate_has_seen_of_a_revision_goes_before_any_guess() {
        let workload = from(json!({"status": {"currentRevision": "r", "updateRevision": "r"}}));
        for (name, after, seen, others, want) in [
            ("a first Pod", 1, None, &[][..], (Stall, false)),
            ("a later one is taken for a replacement", 10, None, &[], (Shortfall, true)),
            ("but not if it only follows a held one", 500, Some(false), &[], (Stall, false)),
            ("an early replacement", 3, Some(true), &[], (Shortfall, true)),
            ("a Pod that waited for its predecessor to stop", 35, None, &[GONE], (Outage, false)),
            ("a replacement in the second revision", 40, None, &[GONE], (Shortfall, true)),
        ] {
            let standing = family(&workload, after, seen, others).of_controller_revisions("r", 0);
            assert_eq!((standing.absence, standing.has_run), want, "{name}");
        }
    }

    #[test]
    fn only_as_many_pods_stall_as_the_update_may_take() {
        for (strategy, want) in [
            (json!({}), 1),
            (json!({"type": "OnDelete"}), 0),
            (json!({"rollingUpdate": {"maxUnavailable": "25%", "maxSurge": 0}}), 3),
            (json!({"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 2}}), 2),
        ] {
            let workload =
                from(json!({"spec": {"updateStrategy": strategy}, "status": {"desiredNumberScheduled": 10}}));
            let family = family(&workload, 1, None, &[SERVING]);
            let stalling = (0..10).filter(|before| family.of_controller_revisions("r", *before).absence == Stall);
            assert_eq!(stalling.count(), want, "{strategy}");
        }
    }

    #[test]
    fn a_stateful_set_that_loses_another_pod_gets_time_to_recover_and_then_its_stalled_one() {
        for (available, want) in [(2, (Stall, None)), (1, (Outage, Some(at(300))))] {
            let writes = json!([{"time": at(300), "subresource": "status"}]);
            let workload = from(
                json!({"metadata": {"managedFields": writes}, "status": {"replicas": 3, "availableReplicas": available}}),
            );
            let standing = family(&workload, 1, None, &[SERVING]).of_controller_revisions("r", 0);
            assert_eq!((standing.absence, standing.recovering_since), want);
        }
    }

    #[test]
    fn a_cron_job_has_changed_only_if_its_earlier_runs_differ() {
        let writes = json!([{"time": at(90), "fieldsV1": {"f:spec": {"f:jobTemplate": {}}}}]);
        let cron_job = from(json!({"metadata": {"managedFields": writes}, "status": {"lastSuccessfulTime": at(95)}}));
        for (name, earlier, want) in [
            ("only a label was written", Some(true), (Shortfall, at(10))),
            ("a run of the old template has ended since", Some(false), (Stall, at(90))),
            ("no run is kept", None, (Shortfall, at(90))),
        ] {
            let runs =
                Vec::from_iter(earlier.map(|same| Run { made: at(10), has_same_template: same, has_succeeded: true }));
            let standing = Standing::of_one_off(
                at(100),
                &Installation::default(),
                Some(Runs { cron_job: &cron_job, earlier: runs }),
            );
            assert_eq!((standing.absence, standing.revised), want, "{name}");
        }
    }

    #[test]
    fn a_pod_is_abandoned_only_if_its_stateful_set_would_make_it_otherwise() {
        for (name, latest, observed, written, want) in [
            ("its revision is the latest", "r", 2, 200, false),
            ("there is another", "other", 2, 200, true),
            ("the status is from before its revision", "other", 1, 200, false),
            ("it was made since, as below a partition", "other", 2, 100, false),
        ] {
            let writes = json!([{"time": at(written), "fieldsV1": {"f:spec": {"f:template": {}}}}]);
            let workload = from(json!({
                "metadata": {"generation": 2, "managedFields": writes},
                "status": {"updateRevision": latest, "observedGeneration": observed},
            }));
            let standing = family(&workload, 1, None, &[GONE]).of_controller_revisions("r", 0);
            assert_eq!(standing.is_abandoned, want, "{name}");
        }
    }

    #[test]
    fn a_deployment_stalls_until_it_says_that_too_few_pods_are_up() {
        let evicted = Sighted { has_running_pods: false, ..SERVING };
        for (name, down_since, other, want) in [
            ("an old Pod has just gone", None, evicted, (Stall, None)),
            ("the Deployment has noticed", Some(300), evicted, (Outage, Some(at(300)))),
            ("Recreate", Some(99), GONE, (Outage, None)),
            ("it has never been up", Some(0), evicted, (Stall, Some(at(0)))),
        ] {
            let status = if down_since.is_some() { "False" } else { "True" };
            let available = json!({"type": "Available", "status": status, "lastTransitionTime": down_since.map(at)});
            let workload =
                from(json!({"metadata": {"creationTimestamp": at(0)}, "status": {"conditions": [available]}}));
            let standing = family(&workload, 1, None, &[other]).of_replica_sets(false, Some(false));
            assert_eq!((standing.absence, standing.recovering_since), want, "{name}");
        }
    }
}
