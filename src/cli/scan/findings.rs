//! Puts what was found into words. Containers that missed the same write share one finding.

use super::{Found, Type};
use crate::{
    cli::output,
    model::{
        DataRef, Finding, Policy,
        running::{
            Confidence,
            history::WriteHistory,
            holds::{self, KnownProducers},
            inventory::{NextPod, RunningPod},
            rewrites::{self, Rewrite},
        },
        text::{self, quote},
        verdict::finding::Cause,
    },
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

pub fn old_values(
    pods: &[RunningPod],
    stored: &HashMap<DataRef, WriteHistory>,
    producers: &KnownProducers,
) -> Vec<Found> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        for rewrite in pod.containers.iter().flat_map(|container| rewrites::find(pod, container, stored)) {
            let Rewrite { input, basis, written, manager, .. } = rewrite;
            let same_write = (Reverse(rewrite.is_likely_race()), basis, &input.object, written, manager);
            groups.entry(same_write).or_default().push((pod, rewrite));
        }
    }
    let found = |group: Vec<(&RunningPod, Rewrite<'_>)>| {
        let (_, closest) = group.iter().min_by_key(|(_, rewrite)| rewrite.delay)?;
        let object = &closest.input.object;
        let producer = producers.by_target.get(object).map(ToString::to_string);
        Some(Found {
            r#type: Type::OldValue,
            confidence: closest.basis.confidence(),
            likely_race: closest.is_likely_race(),
            object: Some(object.to_string()),
            message: message(closest, producer.as_deref()),
            producer,
            pods: group.iter().map(|(pod, _)| pod.name.clone()).collect(),
            places: group.iter().map(|(_, rewrite)| rewrite.input.place.to_string()).collect(),
        })
    };
    groups.into_values().filter_map(found).collect()
}

fn message(rewrite: &Rewrite<'_>, producer: Option<&str>) -> String {
    let verb = match rewrite.is_creation {
        true if rewrite.input.optional => "created",
        true => "created again",
        false => "rewritten",
    };
    let by = rewrite.manager.map(|manager| format!(" by {}", quote(manager))).unwrap_or_default();
    let when = match rewrite.delay {
        None => "after the Pod was confirmed".into(),
        Some(delay) if delay.is_zero() => "in the second in which the container started".into(),
        Some(delay) => format!("{} after the container started", output::age(delay)),
    };
    let race = if rewrite.is_likely_race() { ", which looks like a lost race" } else { "" };
    let first = format!("{} was {verb}{by} {when}{race}.", rewrite.input.object.titled());
    let producer = producer.map(|producer| format!("Its producer is {producer}."));
    let sentences = [Some(first), producer, rewrite.basis.doubt().map(Into::into)];
    sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

pub fn unconfirmed((what, pods): (&String, &BTreeSet<String>)) -> Found {
    Found {
        r#type: Type::Unconfirmed,
        confidence: Confidence::Certain,
        likely_race: false,
        object: None,
        producer: None,
        message: format!("It {what}."),
        pods: pods.clone(),
        places: BTreeSet::new(),
    }
}

pub fn held(finding: &Finding, policy: &Policy, next: &NextPod) -> Found {
    // A short hold is often by design, so the reader should know that it is one.
    let short = policy.length(finding.hold).filter(|expiry| !expiry.is_zero() && *expiry < policy.timeout);
    let limit = short.map(|expiry| format!(". That holds a Pod for {} at most.", text::duration(expiry)));
    Found {
        r#type: Type::WouldBeHeld,
        confidence: holds::confidence(finding),
        likely_race: false,
        object: finding.data().map(ToString::to_string),
        producer: match &finding.cause {
            Cause::Producer(unsynced) => Some(unsynced.producer.to_string()),
            _ => None,
        },
        message: format!("{finding}{}", limit.unwrap_or_default()),
        pods: next.like.iter().cloned().collect(),
        places: BTreeSet::new(),
    }
}
