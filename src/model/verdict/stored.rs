//! Whether the store has what a Pod should start with, and nothing is about to change that.

use super::decide::{Stage, is_held};
use crate::model::{
    Finding, Hold, Reason,
    needs::policy::Limit,
    rollout::{
        helm::Interest,
        installers::{self, Apply},
        producers,
        revision::Rollout,
    },
    verdict::{
        case::Case,
        data,
        evidence::{Evidence, Observed},
        finding::Cause,
        wait_for::{self, Awaited},
    },
};
use std::{collections::BTreeSet, time::Duration};

/// The findings that take no read.
pub fn judge_spec(case: Case<'_>) -> Vec<Finding> {
    [data::judge_spec(case.needs), wait_for::resolve(case).1].concat()
}

/// Whether what the Pod should start with is stored, or else the stage that has to be gathered to tell.
pub fn judge(case: Case<'_>, evidence: &Evidence) -> Result<Vec<Finding>, Stage> {
    let (awaited, unresolved) = wait_for::resolve(case);
    let mut unread = producers::unread(case, evidence);
    unread.extend(
        awaited.iter().map(|awaited| awaited.name.clone()).filter(|name| !evidence.resources.contains_key(name)),
    );
    if !unread.is_empty() {
        return Err(Stage::Resources(unread));
    }
    if case.needs.objects.iter().any(|need| matches!(evidence.pins.get(&need.object), Observed::NotAsked)) {
        return Err(Stage::Pins);
    }
    let mut findings = data::judge(case.needs, &evidence.pins, case.created);
    findings.extend(unresolved.into_iter().chain(wait_for::judge(&awaited, evidence)));
    findings.extend(producers::unreadable(evidence, |name| awaited.iter().any(|awaited| awaited.name == *name)));

    let behind = producers::behind(case, evidence);
    let in_full = !behind.is_empty() || findings.iter().any(Finding::is_tied_to_a_release);
    let unknown = Rollout::unknown(case.created);
    let rollout = match &evidence.rollout {
        Observed::NotAsked if in_full || installers::may_be_under_way(case, evidence, &awaited) => {
            return Err(Stage::Rollout { in_full });
        }
        Observed::Present(rollout) => rollout,
        Observed::Failed(error) => {
            findings.push(Cause::RolloutUnreadable(error.clone()).holds(evidence.progress.hold_on_error()));
            &unknown
        }
        Observed::NotAsked | Observed::Absent => &unknown,
    };
    for finding in findings.iter_mut().filter(|finding| rollout.is_superseded && finding.is_tied_to_a_release()) {
        finding.hold = Hold::SUPERSEDED;
    }
    findings.extend(behind.into_iter().map(|behind| producers::finding(case, behind, rollout)));
    let waits = match installers::judge(case, evidence, &awaited, rollout) {
        Apply::NotFresh => return Ok(without_old_news(case, findings)),
        Apply::NeedsHelmRecord => return Err(helm_stage(case, &awaited, rollout)),
        Apply::NeedsResources(unread) => return Err(Stage::Resources(unread)),
        Apply::UnderWay(waits) => waits,
        Apply::Finished => Vec::new(),
    };
    if !is_held(case, &waits) && case.has_time && case.policy.waits_for_producers && !evidence.progress.has_listed {
        return Err(Stage::ProducerLists);
    }
    findings.extend(waits);
    Ok(without_old_news(case, findings))
}

fn helm_stage(case: Case<'_>, awaited: &[Awaited<'_>], rollout: &Rollout) -> Stage {
    let data = case.needs.objects.iter().map(|need| need.object.clone()).filter(|_| case.policy.waits_for_producers);
    let awaited = awaited.iter().map(|awaited| (awaited.name.clone(), awaited.served.kind.clone()));
    let interest = Interest { namespace: case.namespace.into(), data: data.collect(), awaited: awaited.collect() };
    Stage::Helm { release: rollout.installation.helm_release.clone().unwrap_or_default().0, interest }
}

/// Drops the inferred waits that were over before the Pod was created, so that a producer that has long been broken
/// gates nothing. One stays where it may explain another finding, such as why the Secret is missing.
fn without_old_news(case: Case<'_>, findings: Vec<Finding>) -> Vec<Finding> {
    let is_old = |finding: &Finding| {
        matches!(finding.reason(), Reason::ProducerPending | Reason::ProducerFailed | Reason::Placeholder)
            && matches!(finding.hold, Hold::Inferred(deadline) if deadline.limit == Limit::NotHeld || !deadline.head_start.is_zero())
            && !case.policy.holds(finding.hold, Duration::ZERO)
    };
    let troubled: BTreeSet<_> = findings
        .iter()
        .filter(|finding| finding.problem().is_some() && !is_old(finding))
        .filter_map(Finding::data)
        .cloned()
        .collect();
    findings
        .into_iter()
        .filter(|finding| !is_old(finding) || finding.data().is_some_and(|data| troubled.contains(data)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Needs, Policy, ResourceType,
        needs::{origin::Installation, policy::OnTimeout},
        testing::{annotated, at, case, from, mounting, secret, stored},
    };
    use serde_json::json;
    use std::sync::Arc;

    /// For how many seconds a Pod of second 1000 is held, whose ExternalSecret `manager` wrote at second `written`.
    /// `ready` is the status of a producer that is behind, and `None` stands for one that has synced.
    fn held_for(rollout: Rollout, manager: &str, written: i64, ready: Option<&str>, policy: Policy) -> Option<u64> {
        let needs = Needs::of(&annotated(&[]), &from(mounting(json!({"secret": {"secretName": "s"}}))));
        let writes = json!([{"manager": manager, "time": at(written), "fieldsV1": {"f:spec": {}}}]);
        let producer = json!({
            "metadata": {"name": "s", "generation": 2, "managedFields": writes},
            "status": {"syncedResourceVersion": if ready.is_some() { "1-x" } else { "2-x" }, "conditions": [{"type": "Ready", "status": ready}]},
        });
        let name = ResourceType::namespaced("external-secrets.io", "externalsecrets").named("s");
        let mut evidence = Evidence { rollout: Observed::Present(rollout), ..Evidence::default() };
        evidence.resources.insert(name, Observed::Present(Arc::new(from(producer))));
        evidence.pins.0.insert(secret("s"), Observed::Present(stored(json!({}), &[])));
        evidence.progress.has_listed = true;
        (0..=1000).find(|age| {
            let case = Case { policy, age: Duration::from_secs(*age), ..case(&needs) };
            !is_held(case, &judge(case, &evidence).unwrap())
        })
    }

    #[test]
    fn a_producer_holds_a_pod_for_as_long_as_its_workload_can_afford() {
        let rollout =
            |revised, can_stall, is_superseded| Rollout { can_stall, is_superseded, ..Rollout::unknown(at(revised)) };
        let (safe, patient) = (Policy::default(), Policy { on_timeout: OnTimeout::Hold, ..Policy::default() });
        let early_hook = Installation::of(|key| (key == "helm.sh/hook").then_some("post-install,pre-upgrade"));
        let unavailable = |since| Rollout { unavailable_since: Some(at(since)), ..rollout(1000, false, false) };
        // How long a pending and a failed producer hold.
        for (name, rollout, written, policy, want) in [
            ("a rolling update", rollout(1000, true, false), 998, safe, [Some(598), Some(598)]),
            ("corrected long after the Pod's creation", rollout(1000, true, false), 1100, safe, [Some(600), Some(600)]),
            ("the last old Pod was evicted meanwhile", unavailable(1015), 998, safe, [Some(75), Some(75)]),
            ("the old Pods had gone before it", unavailable(1000), 998, safe, [Some(58), Some(8)]),
            ("a StatefulSet", rollout(1000, false, false), 998, safe, [Some(58), Some(8)]),
            (
                "a pre-upgrade hook",
                Rollout { installation: early_hook, ..rollout(1000, true, false) },
                998,
                patient,
                [Some(58), Some(8)],
            ),
            ("a scale-up", rollout(900, true, false), 998, safe, [Some(8), Some(0)]),
            ("an old revision", rollout(990, true, true), 998, safe, [Some(8), Some(0)]),
            ("long broken", rollout(1000, true, false), 100, safe, [Some(0), Some(0)]),
            ("told to hold", rollout(1000, false, false), 998, patient, [None, None]),
            ("told to hold, but no part of the release", rollout(900, true, false), 998, patient, [Some(8), Some(0)]),
            (
                "turned off",
                rollout(1000, true, false),
                998,
                Policy { waits_for_producers: false, ..safe },
                [Some(0), Some(0)],
            ),
        ] {
            let got = ["True", "False"].map(|ready| held_for(rollout.clone(), "editor", written, Some(ready), policy));
            assert_eq!(got, want, "{name}");
        }
    }

    #[test]
    fn only_a_revision_that_an_installer_has_just_made_waits_for_the_rest_of_the_apply() {
        const ARGO: &str = "argocd-controller";
        let applied = |second, manager: &str| Rollout {
            applied: Some((at(second), vec![manager.into()])),
            ..Rollout::unknown(at(second))
        };
        let hook = Installation { is_hook: true, ..Installation::default() };
        let usual = Policy::default();
        for (name, rollout, written, policy, want) in [
            ("not sent yet", applied(999, ARGO), 500, usual, 3),
            ("sent in the same second", applied(999, ARGO), 999, usual, 0),
            ("an apply of long ago", applied(900, ARGO), 500, usual, 0),
            ("a scale-up", Rollout { revised: at(500), ..applied(999, ARGO) }, 500, usual, 0),
            ("a restart", applied(999, "kubectl-rollout"), 500, usual, 0),
            ("another installer's object", applied(999, "kustomize-controller"), 500, usual, 0),
            ("a hook", Rollout { installation: hook, ..applied(999, ARGO) }, 500, usual, 0),
            ("a clock that is ahead", applied(1100, ARGO), 500, usual, 4),
            ("told to hold", applied(999, ARGO), 500, Policy { on_timeout: OnTimeout::Hold, ..usual }, 3),
            ("turned off", applied(999, ARGO), 500, Policy { settle: Duration::ZERO, ..usual }, 0),
        ] {
            assert_eq!(held_for(rollout, ARGO, written, None, policy), Some(want), "{name}");
        }
    }
}
