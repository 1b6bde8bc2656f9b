//! Says what is happening: in the condition, in Events, in the log and in the metrics.

use super::{
    messages::{Done, Occasion, Outcome},
    schedule::Schedule,
};
use crate::{
    cluster::{
        Api, Error,
        write::{
            events::EventDraft,
            workloads::{self, Condition},
        },
    },
    model::{
        Reason,
        hold::{
            ending::{Ending, How},
            workload::{HeldKind, HeldWorkload, Identity, Waiting, Why},
        },
        rollout::declared::Declared,
        stale::steer::Exclusion,
        text,
        verdict::clearance::Clearance,
    },
    telemetry::METRICS,
};
use http::StatusCode;
use jiff::Timestamp;
use std::{collections::HashMap, fmt::Display, time::Duration};
use strum::IntoEnumIterator;
use tracing::{info, warn};

/// The write is guarded, so of two replicas only the one that wins adds an Event.
pub async fn say_why(api: &Api, workload: &HeldWorkload, waiting: Waiting, why: &Why) -> Done {
    let Waiting { reason, message } = &waiting;
    let condition = Condition { ready: false, reason, message, transition: workload.waiting.is_none() };
    let version = match workloads::set_condition(api, &workload.id, Some(&workload.version), condition).await {
        Ok(version) => version,
        Err(error) => return after_failure(api, workload, &error).await,
    };
    let Identity { kind, namespace, name, .. } = &workload.id;
    info!(kind = kind.title(), namespace, name, reason, why = message, "holding");
    Done { events: waiting_events(workload, &waiting, why), ..Outcome::Reported(waiting, version).into() }
}

/// Without an `ending` of its own, this replica makes up for one that did not get as far as the condition.
pub async fn close(api: &Api, workload: &HeldWorkload, ending: Option<Ending>) -> Done {
    let current;
    let (ending, guard) = match ending {
        // The scheduler and the kubelet are writing the Pod now, and nothing can make this untrue.
        Some(ending) => (ending, None),
        None => {
            current = match workloads::refresh(api, &workload.id).await {
                Ok(Some(current)) if !current.has_marks() => current,
                other => return outdated(&workload.id, other),
            };
            (Ending::without_check(&current), Some(&current))
        }
    };
    let condition = Condition { ready: true, reason: ending.how.reason(), message: &ending.message, transition: true };
    match workloads::set_condition(api, &workload.id, guard.map(|current| &current.version), condition).await {
        Err(error) => after_failure(api, guard.unwrap_or(workload), &error).await,
        Ok(version) => {
            let is_untold = guard.is_some() && ending.how.is_warning();
            Done {
                events: if is_untold { ending_events(workload, &ending) } else { Vec::new() },
                ..Outcome::Closed(version).into()
            }
        }
    }
}

/// The Events that say again why Pods are still held, since the last ones will not outlast the hour.
pub fn lasting_events(schedule: &Schedule) -> Vec<(EventDraft, Occasion)> {
    let mut events = Vec::new();
    for (workload, why) in schedule.explained() {
        if let Some(waiting) = &workload.waiting
            && why.is_warning()
            && schedule.goes_first(&workload.id.namespace)
        {
            events.extend(waiting_events(workload, waiting, why));
        }
    }
    events
}

/// A write usually fails because the object has changed or gone. Only where it has not is there something to say.
pub async fn after_failure(api: &Api, workload: &HeldWorkload, error: &Error) -> Done {
    // The guard gives 409, and a patch that no longer applies gives 422. A webhook's refusal can have any code.
    let may_be_a_race = error.is(StatusCode::CONFLICT) || error.is(StatusCode::UNPROCESSABLE_ENTITY);
    match workloads::refresh(api, &workload.id).await {
        Ok(Some(current))
            if current.version == workload.version || (!may_be_a_race && current.is_held() == workload.is_held()) =>
        {
            Done { current: Some(Box::new(current)), ..refused(&workload.id, error) }
        }
        other => outdated(&workload.id, other),
    }
}

pub fn refused(Identity { kind, namespace, name, .. }: &Identity, error: &impl Display) -> Done {
    warn!(kind = kind.title(), namespace, name, %error, "a write failed, and will be tried again");
    Outcome::Refused(error.to_string()).into()
}

/// Takes a new read of something that was not as a task expected.
pub fn outdated(Identity { kind, namespace, name, .. }: &Identity, read: Result<Option<HeldWorkload>, Error>) -> Done {
    match read {
        Ok(None) => Outcome::Gone.into(),
        Ok(Some(current)) => Done { current: Some(Box::new(current)), ..Outcome::Outdated.into() },
        Err(error) => {
            warn!(kind = kind.title(), namespace, name, %error, "a read failed, and will be tried again");
            Outcome::Outdated.into()
        }
    }
}

fn waiting_events(workload: &HeldWorkload, waiting: &Waiting, why: &Why) -> Vec<(EventDraft, Occasion)> {
    let reason = match why.reason {
        Reason::ReleaseFailed => Reason::ReleaseFailed.name(),
        _ if why.is_overdue => "StillHeld",
        _ => "Held",
    };
    with_echo(
        workload,
        EventDraft::new(&workload.id, why.is_warning(), reason, waiting.message.clone()),
        Occasion::Change,
    )
}

pub fn ending_events(workload: &HeldWorkload, Ending { how, message }: &Ending) -> Vec<(EventDraft, Occasion)> {
    with_echo(
        workload,
        EventDraft::new(&workload.id, how.is_warning(), how.reason(), message.clone()),
        Occasion::Ending,
    )
}

/// A Job gets its Pods' Events too.
fn with_echo(workload: &HeldWorkload, draft: EventDraft, occasion: Occasion) -> Vec<(EventDraft, Occasion)> {
    let echo = workload.job().map(|about| (EventDraft { about: (&about).into(), ..draft.clone() }, Occasion::Echo));
    [(draft, occasion)].into_iter().chain(echo).collect()
}

pub fn stale_event(id: &Identity, clearance: &Clearance) -> Option<(EventDraft, Occasion)> {
    let stale = text::some_of(clearance.stale.iter().map(ToString::to_string), 10, "; ");
    let draft = if stale.is_empty() {
        return None;
    } else if clearance.stale.iter().flat_map(|object| object.nodes.keys()).any(|node| !clearance.avoid.contains(node))
    {
        EventDraft::new(
            id,
            true,
            "StaleCopyPossible",
            format!("{stale}. If this Pod runs there, it reads the old data"),
        )
    } else {
        METRICS.races_caught.get_or_create(&[("reason", Reason::StaleNodes.name())]).inc();
        let mut message = format!("{stale}. refgate has added node affinity that keeps this Pod away");
        if clearance.exclusion == (Exclusion::ByName { has_karpenter: true }) {
            message += ". Karpenter adds no node for a Pod whose affinity names nodes. To avoid that, give each node a \
                        label with a value of its own, and name the label in the chart's gate.nodeLabel";
        }
        EventDraft::new(id, false, "AvoidingStaleNodes", message)
    };
    Some((draft, Occasion::Ending))
}

pub fn count_release(id: &Identity, Ending { how, message }: &Ending, waited_for: Option<Reason>, held_for: Duration) {
    let Identity { kind, namespace, name, .. } = id;
    let kind = kind.title();
    let outcome = how.outcome();
    let held_ms = held_for.as_millis() as u64;
    METRICS.releases.get_or_create(&[("kind", kind), ("outcome", outcome)]).inc();
    METRICS.hold_duration.observe(held_for.as_secs_f64());
    let race = waited_for.filter(|reason| {
        !matches!(
            reason,
            Reason::ReleaseFailed | Reason::ApiError | Reason::InvalidAnnotation | Reason::ApplyInProgress
        )
    });
    if let Some(reason) = race.filter(|_| *how == How::Confirmed) {
        METRICS.races_caught.get_or_create(&[("reason", reason.name())]).inc();
    }
    if *how == How::TimedOut {
        METRICS.timeouts.get_or_create(&[("action", "released")]).inc();
        warn!(kind, namespace, name, outcome, held_ms, why = message, "released at the timeout");
    } else if how.is_warning() {
        warn!(kind, namespace, name, outcome, held_ms, why = message, "released");
    } else {
        info!(kind, namespace, name, outcome, held_ms, "released");
    }
}

/// Sets the gauges. The count by reason goes by the condition, on which all replicas agree.
pub fn publish(schedule: &Schedule, producers: Declared, now: Timestamp) {
    let mut counts = HashMap::new();
    let mut for_producers = HashMap::new();
    let mut oldest = Duration::ZERO;
    for producer in schedule.explained().flat_map(|(_, why)| &why.producers) {
        *for_producers.entry(*producer).or_default() += 1;
    }
    for workload in schedule.workloads().filter(|workload| workload.is_held()) {
        let reason = workload.waiting.as_ref().and_then(|waiting| Reason::iter().find(|known| waiting.is_for(*known)));
        *counts.entry((workload.id.kind, reason.map(Reason::name))).or_default() += 1;
        oldest = oldest.max(workload.age(now));
    }
    for kind in [HeldKind::Pod, HeldKind::Job] {
        for reason in Reason::iter().map(Reason::name).map(Some).chain([None]) {
            let labels = [("kind", kind.title()), ("reason", reason.unwrap_or("Checking"))];
            METRICS.held.get_or_create(&labels).set(counts.get(&(kind, reason)).copied().unwrap_or(0));
        }
    }
    for kind in producers.iter().map(|producer| producer.title.as_str()) {
        for (state, has_failed) in [("Pending", false), ("Failed", true)] {
            let count = for_producers.get(&(kind, has_failed)).copied().unwrap_or(0);
            METRICS.held_for_producer.get_or_create(&[("producer", kind), ("state", state)]).set(count);
        }
    }
    METRICS.oldest_hold.set(oldest.as_secs_f64());
}
