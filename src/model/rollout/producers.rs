//! Waits for the controller that writes a Secret or ConfigMap, where its object has changed and it has not synced yet.

use crate::model::{
    DataRef, Finding, Hold, Reason, ResourceRef,
    rollout::declared::{Context, ProducerKind, State},
    verdict::{
        case::Case,
        evidence::{Evidence, FirstAwaited, Observed, Progress},
        finding::{Cause, Unsynced},
    },
    wire::resource::Resource,
};

/// A producer that writes one of the Pod's objects.
pub struct Producer<'a> {
    pub name: &'a ResourceRef,
    pub kind: &'static ProducerKind,
    pub object: &'a Resource,
    pub target: DataRef,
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

/// A finding for each producer that has not synced its latest change.
pub fn judge(case: Case<'_>, evidence: &Evidence) -> Vec<Finding> {
    let all: Vec<_> = found(case, evidence).collect();
    all.iter().filter_map(|producer| judge_one(case, evidence, producer, &all)).collect()
}

fn judge_one(case: Case<'_>, evidence: &Evidence, producer: &Producer<'_>, all: &[Producer<'_>]) -> Option<Finding> {
    let Producer { name, kind, object, target } = producer;
    let facts = evidence.pins.get(target).present();
    let is_named = |name: &ResourceRef| facts.is_some_and(|facts| facts.producers.contains(name));
    let rivals = Vec::from_iter(all.iter().filter(|other| other.name != *name && other.target == *target));
    let first_seen = evidence.progress.awaited.get(name).filter(|first| first.uid == object.metadata.uid);
    let context = Context {
        generation: first_seen.map_or(object.metadata.generation, |first| first.generation),
        target_exists: facts.is_some(),
        target_filled: facts.and_then(|facts| facts.filled()).filter(|_| rivals.is_empty()),
        target_has_certificate: facts.is_some_and(|facts| facts.keys.get("tls.crt").is_some_and(|key| !key.empty)),
        target_is_taken: rivals.iter().any(|rival| rival.name.of == name.of && is_named(rival.name)),
        namespace_labels: evidence.namespace_labels.as_ref(),
    };
    let state = kind.state(object, context);
    let changed = if let State::Unsure(since) = state { since } else { object.spec_written() };
    // Whoever filled the target by hand may have done so for this very Pod, which the producer needs in order to work.
    let is_seeded = !is_named(name) && context.target_filled.is_some_and(|filled| filled <= object.created());
    let is_filled = !is_seeded && context.was_filled_since(changed);
    let may_have_synced = match state {
        State::Never | State::Synced => return None,
        State::Unsure(_) if is_filled => return None,
        State::Unsure(_) => true,
        // A controller that fails to write its status may not try again.
        State::Pending => is_filled,
        State::Failed => false,
    };
    // A failure that was reported before the change may be what the change repairs, so the controller gets a moment.
    let is_old_report = object.metadata.managed_fields.status.is_some_and(|reported| reported < changed);
    let fails_at =
        Some(changed + case.policy.grace).filter(|at| state == State::Failed && is_old_report && case.now() < *at);
    let has_failed = state == State::Failed && fails_at.is_none();
    let (data, producer, namespace) = (target.clone(), (*name).clone(), case.namespace.into());
    let unsynced =
        Unsynced { data, producer, kind: kind.kind, namespace, changed, has_failed, fails_at, may_have_synced };
    let hold = if may_have_synced || is_seeded { Hold::Brief } else { Hold::UntilResolved };
    Some(
        Cause::Producer(Box::new(unsynced))
            .holds(hold)
            .since(first_seen.map_or(changed, |first| first.changed.min(changed))),
    )
}

/// A finding for each producer that could not be read just now. One that is forbidden reads as absent.
pub fn unreadable(evidence: &Evidence, is_awaited: impl Fn(&ResourceRef) -> bool) -> impl Iterator<Item = Finding> {
    evidence.resources.iter().filter(move |(name, _)| !is_awaited(name)).filter_map(|(name, read)| match read {
        Observed::Failed(error) => {
            Some(Cause::ProducerUnreadable { producer: name.clone(), error: error.clone() }.holds(Hold::UntilResolved))
        }
        _ => None,
    })
}

/// What the next check of a Pod that these findings hold has to know.
pub fn progress(case: Case<'_>, evidence: &Evidence, findings: &[Finding]) -> Progress {
    let mut progress = evidence.progress.clone();
    let is_failing = findings.iter().any(Finding::is_failure);
    progress.failing_since = is_failing.then(|| progress.failing_since.unwrap_or(case.now()));
    // While the installer is at work, the generation that the Pod is meant for may be still to come.
    let is_applying = findings.iter().any(|finding| finding.reason() == Reason::ApplyInProgress);
    for finding in findings.iter().filter(|finding| !is_applying && case.is_held_by(finding)) {
        if let Cause::Producer(unsynced) = &finding.cause
            && let Some(object) = evidence.resource(&unsynced.producer).present()
            && progress.awaited.get(&unsynced.producer).is_none_or(|first| first.uid != object.metadata.uid)
        {
            let first = FirstAwaited {
                uid: object.metadata.uid.clone(),
                generation: object.metadata.generation,
                changed: unsynced.changed,
            };
            progress.awaited.insert(unsynced.producer.clone(), first);
        }
    }
    progress
}
