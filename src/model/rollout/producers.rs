//! Waits for the controller that writes a Secret or ConfigMap, where its object has changed and it has not synced yet.

use crate::model::{
    DataRef, Facts, Finding, Hold, Reason, ResourceRef, Version, fingerprint,
    rollout::{
        declared::ProducerKind,
        state::{Circumstances, SpecChange, State, TargetFacts},
    },
    verdict::{
        case::Case,
        evidence::{Evidence, FirstAwaited, Observed, Progress},
        finding::{Cause, Doubt, Unsynced},
    },
    wire::resource::Resource,
};

/// A producer is turned into CEL's values for each of its targets, and nothing can interrupt that. This is enough for
/// several hundred of the usual size.
const MOST_VALUES: usize = 400_000;

/// A producer that writes one of the Pod's objects.
pub struct Producer<'a> {
    pub name: &'a ResourceRef,
    pub kind: &'static ProducerKind,
    pub object: &'a Resource,
    pub target: DataRef,
    /// The target, if it exists.
    facts: Option<&'a Facts>,
    /// Whether the target's metadata points to it.
    is_named: bool,
}

impl Producer<'_> {
    pub fn owns(&self, other: &Producer<'_>) -> bool {
        other.object.controller() == Some(&self.object.metadata.uid)
    }
}

/// The producers that the pinned objects name, and that have not been read.
pub fn unread(case: Case<'_>, evidence: &Evidence) -> Vec<ResourceRef> {
    let stored = evidence.pins.known().filter_map(|(_, facts)| facts).filter(|_| case.policy.waits_for_producers);
    let named = stored.flat_map(|facts| facts.producers(case.catalog));
    named.filter(|name| case.catalog.served(&name.of).is_some() && !evidence.resources.contains_key(name)).collect()
}

/// Also gives a finding if there are too many to judge them all.
pub fn found<'a>(case: Case<'a>, evidence: &'a Evidence) -> (Vec<Producer<'a>>, Option<Finding>) {
    let (mut found, mut values) = (Vec::new(), 0);
    let too_many = || Some(Cause::ProducersUnlisted("they are too many, or too large".into()).holds(Hold::Brief));
    for (name, read) in evidence.resources.iter().filter(|_| case.policy.waits_for_producers) {
        let Some((kind, object)) = case.catalog.producers.find(&name.of).zip(read.present()) else { continue };
        values += object.values;
        // One that seems to write nothing may be declared wrongly, so its targets' own word counts.
        let key = fingerprint((name, version_of(object)));
        let targets = evidence.evaluated.targets.lock().entry(key).or_insert_with(|| kind.targets(object)).clone();
        let targets = targets.filter(|targets| !targets.is_empty());
        for need in &case.needs.objects {
            if targets.as_ref().is_some_and(|targets| targets.binary_search(&need.object).is_err()) {
                continue;
            }
            let facts = evidence.pins.get(&need.object).present().map(|facts| &**facts);
            let is_named = facts.is_some_and(|facts| facts.producers(case.catalog).contains(name));
            if targets.is_some() || is_named {
                found.push(Producer { name, kind, object, target: need.object.clone(), facts, is_named });
                values += object.values;
            }
            if values > MOST_VALUES {
                return (found, too_many());
            }
        }
        if values > MOST_VALUES {
            return (found, too_many());
        }
    }
    (found, None)
}

fn version_of(object: &Resource) -> (&str, Option<&Version>) {
    (&object.metadata.uid, object.metadata.resource_version.as_ref())
}

/// A finding for each producer that has not synced its latest change.
pub fn judge(case: Case<'_>, evidence: &Evidence, all: &[Producer<'_>]) -> Vec<Finding> {
    all.iter().filter_map(|producer| judge_one(case, evidence, producer, all)).collect()
}

fn judge_one(case: Case<'_>, evidence: &Evidence, producer: &Producer<'_>, all: &[Producer<'_>]) -> Option<Finding> {
    let Producer { name, kind, object, target, .. } = producer;
    let first_seen = evidence.progress.awaited.get(name).filter(|first| first.uid == object.metadata.uid);
    let (mut context, is_seeded) = context(case, evidence, producer, all);
    context.generation = first_seen.map_or(context.generation, |first| first.generation);

    let Circumstances { generation, change, namespace: _, namespace_labels, target: about, child } = &context;
    let key =
        fingerprint((name, version_of(object), generation, change, namespace_labels, about, child.map(version_of)));
    let state = *evidence.evaluated.states.lock().entry(key).or_insert_with(|| kind.state(object, &context));
    let (changed, doubt) = match state {
        State::Never | State::Synced => return None,
        State::Unsure(since) => (since, Some(Doubt::NoSign)),
        State::Unreadable(field) => (object.spec_written(), Some(Doubt::Expression(field))),
        State::Pending | State::Failed => (object.spec_written(), None),
    };
    // A failure that was reported before the change may be what the change repairs, so the controller gets a moment.
    let is_old_report = object.metadata.managed_fields.status.is_some_and(|reported| reported < changed);
    let fails_at =
        Some(changed + case.policy.grace).filter(|at| state == State::Failed && is_old_report && case.now() < *at);
    let cause = Cause::Producer(Box::new(Unsynced {
        data: target.clone(),
        producer: (*name).clone(),
        kind: &kind.title,
        namespace: case.namespace.into(),
        changed,
        has_failed: state == State::Failed && fails_at.is_none(),
        fails_at,
        doubt,
    }));

    // It has written another of its targets since the change. If this one does not follow at once, it is unchanged.
    let others = all.iter().filter(|other| other.name == *name && other.target != *target).filter_map(|it| it.facts);
    let written = others.filter(|facts| context.change.precedes(facts.filled(), Some(&facts.version)));
    if state == State::Unsure(context.change.time)
        && let Some(written) = written.filter_map(Facts::filled).max()
    {
        return (case.now() < written + case.policy.settle).then(|| cause.holds(Hold::Settle).since(written));
    }
    let hold = if doubt.is_some() || is_seeded { Hold::Brief } else { Hold::UntilResolved };
    Some(cause.holds(hold).since(first_seen.map_or(changed, |first| first.changed.min(changed))))
}

/// Also says whether someone else had filled the target before the producer came. They may have done so for this very
/// Pod, which the producer needs in order to work.
fn context<'a>(
    case: Case<'a>,
    evidence: &'a Evidence,
    producer: &Producer<'a>,
    all: &[Producer<'a>],
) -> (Circumstances<'a>, bool) {
    let Producer { name, object, facts, .. } = *producer;
    let others = Vec::from_iter(all.iter().filter(|other| other.name != name && other.target == producer.target));
    let child = others.iter().find(|other| producer.owns(other)).map(|child| child.object);
    // One that has no namespace may be meant for other namespaces than this.
    let writers = others.iter().filter(|other| other.name.of.namespaced || other.is_named);
    let rivals = Vec::from_iter(writers.filter(|other| !other.owns(producer) && !producer.owns(other)));
    let change = evidence.changes.get(name).cloned().unwrap_or_else(|| SpecChange::of(object));

    let filled = facts.and_then(Facts::filled).filter(|_| rivals.is_empty());
    let is_written = match child {
        Some(child) => change.precedes(Some(child.spec_written()), child.metadata.resource_version.as_ref()),
        None => change.precedes(filled, facts.map(|facts| &facts.version)),
    };
    let is_seeded = !producer.is_named && !is_written && filled.is_some_and(|filled| filled <= object.created());
    let keys = facts.iter().flat_map(|facts| &facts.keys).filter(|(_, key)| !key.empty);
    let target = TargetFacts {
        exists: facts.is_some(),
        keys: keys.map(|(name, _)| name.as_str()).collect(),
        is_written,
        is_taken: rivals.iter().any(|rival| rival.name.of == name.of && rival.is_named),
    };
    let namespace_labels = evidence.namespace_labels.as_ref();
    let generation = object.metadata.generation;
    (Circumstances { generation, change, namespace: case.namespace, namespace_labels, target, child }, is_seeded)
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
            // The same goes for one that another controller may be about to rewrite.
            && object.controller().is_none()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Needs,
        testing::{annotated, case, from, mounting},
    };
    use serde_json::json;
    use std::sync::Arc;

    #[test]
    fn a_pod_whose_producers_are_too_large_to_judge_is_in_doubt() {
        let needs = Needs::of(&annotated(&[]), &from(mounting(json!({"secret": {"secretName": "s"}}))));
        let kind = case(&needs).catalog.producer("cert-manager.io", "Certificate").unwrap();
        for (padding, want) in [(100, (32, false)), (19_000, (11, true))] {
            let json = json!({"spec": {"secretName": "s", "padding": vec![0; padding]}}).to_string();
            let read = Observed::Present(Arc::new(Resource::parse(json.as_bytes()).unwrap()));
            let resources = (0..32).map(|index| (kind.of.named(&format!("c{index}")), read.clone())).collect();
            let evidence = Evidence { resources, ..Evidence::default() };
            let (found, too_many) = found(case(&needs), &evidence);
            assert_eq!((found.len(), too_many.is_some()), want);
        }
    }
}
