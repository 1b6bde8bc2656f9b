//! Waits for the controller that writes a Secret or ConfigMap, where its object has changed and it has not synced yet.

use crate::model::{
    DataRef, Finding, Hold, Reason, ResourceRef,
    needs::policy::Limit,
    rollout::{
        declared::{Context, ProducerKind, State},
        revision::Rollout,
    },
    verdict::{
        case::Case,
        evidence::{Evidence, Observed, Progress},
        finding::{Cause, Unsynced},
    },
    wire::resource::Resource,
};
use jiff::Timestamp;
use std::time::Duration;

/// A producer that writes one of the Pod's objects.
pub struct Producer<'a> {
    pub name: &'a ResourceRef,
    pub kind: &'static ProducerKind,
    pub object: &'a Resource,
    pub target: DataRef,
}

/// A producer that the Pod would have to wait for.
pub struct Behind {
    unsynced: Unsynced,
    state: State,
    spec_written: Timestamp,
}

/// The producers that the pinned objects name, and that have not been read.
pub fn unread(case: Case<'_>, evidence: &Evidence) -> Vec<ResourceRef> {
    let named = evidence.pins.known().flat_map(|(_, facts)| facts.into_iter().flat_map(|facts| &facts.producers));
    let is_wanted =
        |name: &&ResourceRef| case.catalog.served(&name.of).is_some() && !evidence.resources.contains_key(name);
    named.filter(|_| case.policy.waits_for_producers).filter(is_wanted).cloned().collect()
}

pub fn found<'a>(case: Case<'a>, evidence: &'a Evidence) -> impl Iterator<Item = Producer<'a>> {
    let read = evidence.resources.iter().filter(move |_| case.policy.waits_for_producers);
    let producers = read.filter_map(|(name, read)| Some((name, ProducerKind::find(&name.of)?, &**read.present()?)));
    producers.flat_map(move |(name, kind, object)| {
        let targets = kind.targets(object).into_iter().filter(move |target| case.needs.names(target));
        targets.map(move |target| Producer { name, kind, object, target })
    })
}

pub fn behind(case: Case<'_>, evidence: &Evidence) -> Vec<Behind> {
    let all: Vec<_> = found(case, evidence).collect();
    let behind = |Producer { name, kind, object, target }: &Producer<'_>| {
        let facts = evidence.pins.get(target).present();
        let first_seen = evidence.progress.generations.get(name).filter(|(uid, _)| *uid == object.metadata.uid);
        let is_rival =
            |other: &Producer<'_>| other.name.of == name.of && other.name != *name && other.target == *target;
        let context = Context {
            generation: first_seen.map_or(object.metadata.generation, |(_, generation)| *generation),
            target_exists: facts.is_some(),
            target_has_certificate: facts.is_some_and(|facts| facts.keys.get("tls.crt").is_some_and(|key| !key.empty)),
            target_is_taken: facts
                .is_some_and(|facts| all.iter().any(|other| is_rival(other) && facts.producers.contains(other.name))),
            namespace_labels: evidence.namespace_labels.as_ref(),
        };
        let state = Some(kind.state(object, context)).filter(|state| !matches!(state, State::Never | State::Synced))?;
        let (data, producer, namespace) = (target.clone(), (*name).clone(), case.namespace.into());
        let unsynced = Unsynced { data, producer, kind: kind.kind, namespace, has_failed: state == State::Failed };
        Some(Behind { unsynced, state, spec_written: object.spec_written() })
    };
    all.iter().filter_map(behind).collect()
}

/// A failed producer may stall its own rollout, and nothing else. So the deadline depends on what waiting would cost.
pub fn finding(case: Case<'_>, Behind { unsynced, state, spec_written }: Behind, rollout: &Rollout) -> Finding {
    // Correcting a producer that has failed must not take the Pods that wait for it out of the release.
    let is_in_release = rollout.is_in_release(spec_written.min(case.created));
    let can_stall = rollout.can_stall || rollout.recovery_ends(case.created).is_some_and(|ends| case.age < ends);
    let (start, limit, can_be_lifted) = match (state, is_in_release, can_stall) {
        (State::Unsure(since), ..) => (since, Limit::Grace, false),
        // The release that would repair the producer cannot go on until this hook has run.
        (State::Failed, true, _) if rollout.installation.is_early_hook => (spec_written, Limit::Grace, false),
        (_, true, _) if rollout.installation.is_early_hook => (spec_written, Limit::Brief, false),
        (_, true, true) => (spec_written, Limit::Timeout, true),
        (State::Failed, true, false) => (spec_written, Limit::Grace, true),
        (_, true, false) => (spec_written, Limit::Brief, true),
        (State::Failed, false, _) => (spec_written, Limit::NotHeld, false),
        (_, false, _) => (spec_written, Limit::Grace, false),
    };
    Cause::Producer(Box::new(unsynced)).holds(Hold::counted_from(start, case.created, limit, can_be_lifted))
}

/// A finding for each producer that could not be read just now. One that is forbidden reads as absent.
pub fn unreadable(evidence: &Evidence, is_awaited: impl Fn(&ResourceRef) -> bool) -> impl Iterator<Item = Finding> {
    evidence.resources.iter().filter(move |(name, _)| !is_awaited(name)).filter_map(|(name, read)| match read {
        Observed::Failed(error) => Some(
            Cause::ResourceUnreadable { resource: name.clone(), error: error.clone() }
                .holds(evidence.progress.hold_on_error()),
        ),
        _ => None,
    })
}

/// What the next check of a Pod that these findings hold has to know.
pub fn progress(case: Case<'_>, evidence: &Evidence, findings: &[Finding]) -> Progress {
    let mut progress = evidence.progress.clone();
    let waits = || {
        findings
            .iter()
            .filter(|finding| matches!(finding.cause, Cause::Producer(_)) && case.policy.holds(finding.hold, case.age))
    };
    let longest =
        waits().map(|finding| finding.hold).max_by_key(|hold| case.policy.expiry(*hold).unwrap_or(Duration::MAX));
    if !findings.iter().any(Finding::is_failure) {
        progress.hold = longest;
    }
    // While the installer is at work, the generation that the Pod is meant for may be still to come.
    let is_applying = findings.iter().any(|finding| finding.reason() == Reason::ApplyInProgress);
    for finding in waits().filter(|_| !is_applying) {
        if let Cause::Producer(unsynced) = &finding.cause
            && let Some(object) = evidence.resource(&unsynced.producer).present()
            && progress.generations.get(&unsynced.producer).is_none_or(|(uid, _)| *uid != object.metadata.uid)
        {
            progress
                .generations
                .insert(unsynced.producer.clone(), (object.metadata.uid.clone(), object.metadata.generation));
        }
    }
    progress
}
