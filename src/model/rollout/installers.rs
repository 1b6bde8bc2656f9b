//! Lets an installer finish. It sends one object at a time, and often sends a workload before what its Pods read.
//!
//! An installer is whoever has just changed the Pod's template, or something that the Pod depends on. An object that is
//! unchanged looks like one that has not been sent yet. So a Pod of a new revision waits a few seconds, unless Helm's
//! record shows what is still to come. Neither wait can deadlock: both are short, an installer sends everything before it
//! waits for anything, and a hook, which it does wait for, is never held.

use crate::model::{
    Finding, Hold, ResourceRef,
    needs::policy::LONGEST_APPLY,
    rollout::{
        helm::HelmRelease,
        producers::Producer,
        revision::{Author, Rollout},
    },
    verdict::{
        case::Case,
        evidence::{Evidence, Observed},
        finding::{Cause, Dependency},
        wait_for::Awaited,
    },
    wire::resource::{Write, Writes},
};
use jiff::Timestamp;

pub enum Apply {
    /// No installer has just made the Pod's revision.
    NotFresh,
    /// It has, and there is nothing more to wait for.
    Finished,
    UnderWay(Vec<Finding>),
    NeedsHelmRecord,
    NeedsResources(Vec<ResourceRef>),
}

/// Something of the Pod's that an installer might be about to change.
pub struct Exposed<'a> {
    dependency: Dependency,
    sort: Sort,
    writes: Option<&'a Writes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sort {
    /// A producer, or what `wait-for` names.
    Resource,
    /// A producer that is made from some other object, such as the Certificate of an Ingress.
    Derived,
    Data,
    /// A Secret or ConfigMap that a controller writes, so that a write to it is no sign of a release.
    Produced,
    /// An optional Secret or ConfigMap that does not exist.
    Absent,
}

struct Installer<'a> {
    /// One of its writes, by which its others are recognised.
    write: &'a Write,
    /// What it last wrote before this has not been sent in this release.
    began: Timestamp,
    /// It sends whole manifests, so the release may also have objects that do not show it as their writer.
    sends_manifests: bool,
}

pub fn exposed<'a>(
    case: Case<'a>,
    evidence: &'a Evidence,
    awaited: &[Awaited<'_>],
    producers: &[Producer<'a>],
) -> Vec<Exposed<'a>> {
    let mut exposed = Vec::new();
    for producer in producers.iter().filter(|producer| !producers.iter().any(|other| other.owns(producer))) {
        let sort = if producer.object.controller().is_some() { Sort::Derived } else { Sort::Resource };
        let writes = Some(&producer.object.metadata.managed_fields);
        exposed.push(Exposed { dependency: Dependency::Data(producer.target.clone()), sort, writes });
    }
    for Awaited { name, .. } in awaited {
        if let Some(object) = evidence.resource(name).present() {
            let writes = Some(&object.metadata.managed_fields);
            exposed.push(Exposed { dependency: Dependency::Resource(name.clone()), sort: Sort::Resource, writes });
        }
    }
    for need in &case.needs.objects {
        let has_producer = producers.iter().any(|producer| producer.target == need.object);
        let dependency = Dependency::Data(need.object.clone());
        match evidence.pins.get(&need.object) {
            Observed::Present(facts) => {
                let is_produced = has_producer || facts.owners.iter().any(|owner| owner.is_controller);
                let sort = if is_produced { Sort::Produced } else { Sort::Data };
                exposed.push(Exposed { dependency, sort, writes: Some(&facts.writes) })
            }
            Observed::Absent if has_producer => {}
            Observed::Absent if need.object.can_exist() && need.uses.iter().any(|used| used.hold.is_none()) => {
                exposed.push(Exposed { dependency, sort: Sort::Absent, writes: None })
            }
            _ => {}
        }
    }
    exposed
}

impl<'a> Exposed<'a> {
    /// A controller that adds a finalizer sends nothing.
    fn sent(&self) -> impl Iterator<Item = &'a Write> + use<'a> {
        let writes = self.writes.into_iter().flat_map(|writes| &writes.all);
        writes.filter(|write| write.owns_spec || write.owns_data || write.is_apply || write.is_by_helm())
    }

    fn last_sent_by(&self, installer: &Installer<'_>) -> Option<Timestamp> {
        self.writes?.latest(|write| write.is_by_the_same_tool(installer.write))
    }
}

/// Whether it is worth reading the Pod's owners. For many Pods the objects themselves rule out any wait.
pub fn may_be_under_way(case: Case<'_>, exposed: &[Exposed<'_>]) -> bool {
    let is_of_a_job = case.origin.owner().is_none_or(|owner| owner.is("batch", "Job"));
    let may_come_late = |write: &Write| {
        !write.sends_data_first() && !write.is_by_hand() && (!is_of_a_job || write.is_from_a_manifest(&case.policy))
    };
    !case.policy.settle.max(case.policy.look_ahead).is_zero()
        && exposed.iter().any(|exposed| match exposed.sort {
            Sort::Data => exposed.sent().any(may_come_late),
            Sort::Produced => false,
            Sort::Resource | Sort::Derived | Sort::Absent => true,
        })
}

fn installers<'a>(case: Case<'_>, exposed: &[Exposed<'a>], rollout: &'a Rollout) -> Vec<Installer<'a>> {
    let Rollout { revised, author, .. } = *rollout;
    let mut found = Vec::new();
    // A write that came after the revision is a scale-up, or something else that has left the template as it was.
    if let Some((applied, writes)) = rollout.applied.as_ref().filter(|(applied, _)| *applied <= revised) {
        for write in writes {
            let is_from_a_manifest = write.is_from_a_manifest(&case.policy);
            let sends_manifests = match author {
                Author::Anyone => is_from_a_manifest || write.owns_selector,
                Author::OneOff => is_from_a_manifest,
                Author::Controller => write.is_by_helm(),
                // A controller may copy Helm's annotations to each Job that it makes.
                Author::ControllersOneOff => write.manager.starts_with("helm"),
            };
            // Whatever else makes Jobs and Pods does so all day, with objects that it wrote long ago.
            if sends_manifests || author == Author::Anyone {
                found.push(Installer { write, began: *applied, sends_manifests });
            }
        }
    }
    if matches!(author, Author::OneOff | Author::ControllersOneOff) {
        return found;
    }
    let is_a_restart = rollout.applied.as_ref().is_some_and(|(_, writes)| writes.iter().all(|it| !it.owns_selector));
    let is_a_controllers = author == Author::Controller && !is_a_restart;
    let mut writes = Vec::from_iter(exposed.iter().flat_map(|it| it.sent().map(move |write| (it.sort, write))));
    writes.sort_by_key(|(_, write)| std::cmp::Reverse(write.time));
    for (sort, write) in writes.into_iter().filter(|(sort, _)| matches!(sort, Sort::Resource | Sort::Data)) {
        let began = match write.time {
            // The revision may be the answer to this write, as when Reloader restarts a workload in mid-release.
            Some(time) if time <= revised && revised < time + case.policy.settle => time,
            // The controller does not show who has written the object that it works from.
            _ if is_a_controllers && (sort == Sort::Resource || write.is_from_a_manifest(&case.policy)) => revised,
            _ => continue,
        };
        if !found.iter().any(|known| known.write.is_by_the_same_tool(write)) {
            found.push(Installer { write, began, sends_manifests: false });
        }
    }
    found
}

pub fn judge(case: Case<'_>, evidence: &Evidence, exposed: &[Exposed<'_>], rollout: &Rollout) -> Apply {
    if rollout.is_superseded || rollout.installation.is_hook {
        return Apply::NotFresh;
    }
    let (mut findings, mut is_fresh) = (Vec::new(), false);
    for installer in installers(case, exposed, rollout) {
        match judge_one(case, evidence, exposed, rollout, &installer) {
            Apply::NotFresh => {}
            Apply::Finished => is_fresh = true,
            Apply::UnderWay(more) => findings.extend(more),
            needs_more => return needs_more,
        }
    }
    findings.dedup();
    match (findings.is_empty(), is_fresh) {
        (false, _) => Apply::UnderWay(findings),
        (true, true) => Apply::Finished,
        (true, false) => Apply::NotFresh,
    }
}

fn judge_one(
    case: Case<'_>,
    evidence: &Evidence,
    exposed: &[Exposed<'_>],
    rollout: &Rollout,
    installer: &Installer<'_>,
) -> Apply {
    let began = installer.began.min(case.created);
    // A slow apply shows that it is still under way by each write.
    let latest = exposed.iter().filter_map(|exposed| exposed.last_sent_by(installer)).fold(began, Timestamp::max);
    let latest = latest.min(began + LONGEST_APPLY).min(case.now());
    let has_record = installer.write.is_by_helm()
        && rollout.installation.helm_release.as_ref().is_some_and(|(_, namespace)| namespace == case.namespace)
        && !case.came_after(Hold::LookAhead, began);
    if case.came_after(Hold::Settle, latest) && !has_record {
        return Apply::NotFresh;
    }
    let mut unsent = Vec::from_iter(exposed.iter().filter(|exposed| is_unsent(exposed, rollout, installer)));
    unsent.sort_by_key(|exposed| &exposed.dependency);
    let mut findings = Vec::new();
    // The record is read after its deadline too, so that a Pod which goes on without a change gets a Warning.
    if has_record && unsent.iter().any(|exposed| exposed.sort != Sort::Derived) {
        match &evidence.helm {
            Observed::NotAsked if case.has_time => return Apply::NeedsHelmRecord,
            Observed::NotAsked => return Apply::UnderWay(vec![Cause::HelmUnread.holds(Hold::LookAhead).since(began)]),
            Observed::Failed(error) => {
                return Apply::UnderWay(vec![Cause::HelmUnreadable(error.clone()).holds(Hold::Brief)]);
            }
            Observed::Absent => {}
            Observed::Present(release) => {
                match still_to_come(evidence, release, installer) {
                    Ok(causes) => findings.extend(causes.into_iter().map(|it| it.holds(Hold::LookAhead).since(began))),
                    Err(unread) => return Apply::NeedsResources(unread),
                }
                // The record does not show what a controller will make of the objects in it.
                unsent.retain(|exposed| exposed.sort == Sort::Derived);
            }
        }
    }
    for Exposed { dependency, .. } in unsent {
        let cause = Cause::MayBeApplied { dependency: dependency.clone(), manager: installer.write.manager.clone() };
        // That nothing came is the usual end of this wait, and no reason for a Warning.
        findings.extend(Some(cause.holds(Hold::Settle).since(latest)).filter(|finding| case.is_held_by(finding)));
    }
    if findings.is_empty() { Apply::Finished } else { Apply::UnderWay(findings) }
}

/// Whether the installer has written it before but not in this release, or may be about to bring it about.
fn is_unsent(exposed: &Exposed<'_>, rollout: &Rollout, installer: &Installer<'_>) -> bool {
    let is_from_before = |written: Option<Timestamp>| written.is_some_and(|written| written < installer.began);
    match (exposed.sort, &exposed.dependency) {
        (Sort::Data | Sort::Produced, _) if installer.write.sends_data_first() => false,
        (Sort::Data | Sort::Produced | Sort::Resource, _) => is_from_before(exposed.last_sent_by(installer)),
        (Sort::Derived, _) => {
            installer.sends_manifests && is_from_before(exposed.sent().filter_map(|it| it.time).max())
        }
        // What an injector has added to the Pod, such as Istio's optional ConfigMaps, is no part of the release.
        (Sort::Absent, Dependency::Data(data)) => {
            installer.sends_manifests && rollout.own_references.as_ref().is_none_or(|own| own.contains(data))
        }
        (Sort::Absent, Dependency::Resource(_)) => false,
    }
}

/// The changes in Helm's record that have not arrived. The error has the objects that must be read first.
fn still_to_come(
    evidence: &Evidence,
    release: &HelmRelease,
    installer: &Installer<'_>,
) -> Result<Vec<Cause>, Vec<ResourceRef>> {
    let (mut unread, mut causes) = (Vec::new(), Vec::new());
    // A release that began after the revision has not made it, and may be waiting for a hook.
    for change in release.changes.iter().flatten().filter(|_| release.created <= installer.began) {
        match evidence.resource(&change.name) {
            Observed::NotAsked => unread.push(change.name.clone()),
            Observed::Present(live) if change.is_applied(live, installer.write, release.created) => {}
            _ => {
                let dependency =
                    change.target.clone().map_or_else(|| Dependency::Resource(change.name.clone()), Dependency::Data);
                causes.push(Cause::HelmPending { dependency, record: release.record.clone() });
            }
        }
    }
    if unread.is_empty() { Ok(causes) } else { Err(unread) }
}
