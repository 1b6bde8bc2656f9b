//! Lets an installer finish. It sends one object at a time, and often sends a workload before what its Pods read.
//!
//! An object that is unchanged looks like one that has not been sent yet. So a Pod of a fresh rollout waits a few
//! seconds, unless Helm's record shows what is still to come. Neither wait can deadlock: both are short, an installer
//! sends everything before it waits for anything, and a hook, which it does wait for, is never held.

use crate::model::{
    Finding, Hold, Policy, ResourceRef,
    rollout::{helm::HelmRelease, producers, revision::Rollout},
    verdict::{
        case::Case,
        evidence::{Evidence, Observed},
        finding::{Cause, Dependency},
        wait_for::Awaited,
    },
    wire::resource::Writes,
};
use jiff::Timestamp;

/// These send files in the order of their names, so even a Secret can come after its Deployment.
const KUBECTL: [&str; 2] = ["kubectl-client-side-apply", "kubectl"];
/// These send Secrets and ConfigMaps first, and custom resources last.
const OTHERS: [&str; 4] = ["helm", "argocd-controller", "kustomize-controller", "helm-controller"];

pub enum Apply {
    /// No installer has just made the Pod's revision.
    NotFresh,
    /// It has, and there is nothing more to wait for.
    Finished,
    UnderWay(Vec<Finding>),
    NeedsHelmRecord,
    NeedsResources(Vec<ResourceRef>),
}

fn is_installer(policy: &Policy, manager: &str) -> bool {
    KUBECTL.contains(&manager) || OTHERS.contains(&manager) || policy.installers.iter().any(|known| known == manager)
}

/// The things that an installer might be about to change, each with its writes. An optional object that is absent has
/// none.
fn dependencies<'a>(
    case: Case<'a>,
    evidence: &'a Evidence,
    awaited: &'a [Awaited<'_>],
    sends_data_late: bool,
) -> Vec<(Dependency, Option<&'a Writes>)> {
    let mut found = Vec::new();
    for producer in producers::found(case, evidence) {
        found.push((Dependency::Data(producer.target), Some(&producer.object.metadata.managed_fields)));
    }
    for Awaited { name, .. } in awaited {
        let object = evidence.resource(name).present();
        found.extend(object.map(|object| (Dependency::Resource(name.clone()), Some(&object.metadata.managed_fields))));
    }
    for need in &case.needs.objects {
        let data = Dependency::Data(need.object.clone());
        match evidence.pins.get(&need.object) {
            Observed::Present(facts) if sends_data_late => found.push((data, Some(&facts.writes))),
            Observed::Absent if need.object.can_exist() && need.uses.iter().any(|used| used.hold.is_none()) => {
                found.push((data, None))
            }
            _ => {}
        }
    }
    found
}

/// Whether it is worth reading the Pod's owners. For most Pods the objects themselves rule out any wait.
pub fn may_be_under_way(case: Case<'_>, evidence: &Evidence, awaited: &[Awaited<'_>]) -> bool {
    let Policy { settle, look_ahead, .. } = case.policy;
    let any_written_by = |sends_data_late, is_it: &dyn Fn(&str) -> bool| {
        let is_affected =
            |writes: Option<&Writes>| writes.is_none_or(|writes| writes.all.iter().any(|write| is_it(&write.manager)));
        dependencies(case, evidence, awaited, sends_data_late).into_iter().any(|(_, writes)| is_affected(writes))
    };
    !settle.max(look_ahead).is_zero()
        && (any_written_by(false, &|manager| is_installer(&case.policy, manager))
            || any_written_by(true, &|manager| sends_data_late(&case.policy, manager)))
}

/// Nothing is known about the order of an installer that the administrator has added.
fn sends_data_late(policy: &Policy, manager: &str) -> bool {
    is_installer(policy, manager) && !OTHERS.contains(&manager)
}

pub fn judge(case: Case<'_>, evidence: &Evidence, awaited: &[Awaited<'_>], rollout: &Rollout) -> Apply {
    let Case { policy, created, .. } = case;
    let Some((applied, managers)) = &rollout.applied else { return Apply::NotFresh };
    let Some(manager) = managers.iter().find(|manager| is_installer(&policy, manager)) else { return Apply::NotFresh };
    let has_record =
        rollout.installation.helm_release.as_ref().is_some_and(|(_, namespace)| namespace == case.namespace)
            && manager.starts_with("helm")
            && !policy.look_ahead.is_zero();
    let since = created.min(*applied);
    let was_in_time = |hold| !case.came_after(hold, since);
    // A scale-up or an eviction has a revision from before the write, or a write from long ago.
    let is_fresh = rollout.revised >= *applied && !rollout.is_superseded && !rollout.installation.is_hook;
    if !is_fresh || !(was_in_time(Hold::Settle) || (has_record && was_in_time(Hold::LookAhead))) {
        return Apply::NotFresh;
    }
    let unsent = unsent(case, evidence, awaited, rollout, manager, *applied);
    // The record is read after its deadline too, so that a Pod which goes on without a change gets a Warning.
    if has_record && !unsent.is_empty() && was_in_time(Hold::LookAhead) {
        match &evidence.helm {
            Observed::NotAsked if case.has_time => return Apply::NeedsHelmRecord,
            Observed::NotAsked => return Apply::UnderWay(vec![Cause::HelmUnread.holds(Hold::LookAhead).since(since)]),
            Observed::Present(release) => {
                return look_ahead(evidence, release, manager, *applied, since);
            }
            Observed::Failed(error) => {
                return Apply::UnderWay(vec![Cause::HelmUnreadable(error.clone()).holds(Hold::Brief)]);
            }
            Observed::Absent => {}
        }
    }
    let mut findings = Vec::new();
    for dependency in unsent {
        findings.push(Cause::MayBeApplied { dependency, manager: manager.clone() }.holds(Hold::Settle).since(since));
    }
    // That nothing came is the usual end of this wait, and no reason for a Warning.
    if findings.iter().any(|finding| case.is_held_by(finding)) { Apply::UnderWay(findings) } else { Apply::Finished }
}

/// What the installer has written before but not since it wrote the workload, and what it may be about to create.
fn unsent(
    case: Case<'_>,
    evidence: &Evidence,
    awaited: &[Awaited<'_>],
    rollout: &Rollout,
    manager: &str,
    applied: Timestamp,
) -> Vec<Dependency> {
    let is_unsent = |(dependency, writes): &(Dependency, Option<&Writes>)| match (dependency, writes) {
        (_, Some(writes)) => writes.latest_by(manager).is_some_and(|written| written < applied),
        // What an injector has added to the Pod, such as Istio's optional ConfigMaps, is no part of the release.
        (Dependency::Data(data), None) => rollout.own_references.as_ref().is_none_or(|own| own.contains(data)),
        (Dependency::Resource(_), None) => false,
    };
    let all = dependencies(case, evidence, awaited, sends_data_late(&case.policy, manager));
    let mut unsent: Vec<_> = all.into_iter().filter(is_unsent).map(|(dependency, _)| dependency).collect();
    unsent.sort();
    unsent.dedup();
    unsent
}

fn look_ahead(
    evidence: &Evidence,
    release: &HelmRelease,
    manager: &str,
    applied: Timestamp,
    since: Timestamp,
) -> Apply {
    // A release that began after the workload was written has not reached it yet, and may be waiting for a hook.
    let changes = release.changes.iter().flatten().filter(|_| release.created <= applied);
    let (mut unread, mut findings) = (Vec::new(), Vec::new());
    for change in changes {
        match evidence.resource(&change.name) {
            Observed::NotAsked => unread.push(change.name.clone()),
            Observed::Present(live) if change.is_applied(live, manager, release.created) => {}
            _ => {
                let dependency =
                    change.target.clone().map_or_else(|| Dependency::Resource(change.name.clone()), Dependency::Data);
                findings.push(
                    Cause::HelmPending { dependency, record: release.record.clone() }
                        .holds(Hold::LookAhead)
                        .since(since),
                );
            }
        }
    }
    findings.dedup();
    match (unread.is_empty(), findings.is_empty()) {
        (false, _) => Apply::NeedsResources(unread),
        (true, false) => Apply::UnderWay(findings),
        (true, true) => Apply::Finished,
    }
}
