//! Checks one held Pod or Job, and lets it go if it passes.

use super::{
    messages::{Done, Earlier, Holding, Outcome, Plan},
    report,
};
use crate::{
    cluster::{
        Api,
        write::workloads::{self, ReleaseError},
    },
    confirm::{Check, Checked, Checker, Depth},
    model::{
        Hold,
        hold::{
            ending::{Ending, How},
            workload::{HeldWorkload, Waiting},
        },
        verdict::{
            decide::{Clearance, Verdict, Wake},
            evidence::Progress,
            finding::leading_reason,
            message,
        },
    },
};
use http::StatusCode;
use std::{sync::Arc, time::Duration};

/// A healthy cache catches up within 110 ms, so one that takes this long is worth a condition and an Event.
const PATIENCE: Duration = Duration::from_millis(500);

pub async fn check(api: &Api, checker: &Checker, workload: Arc<HeldWorkload>, plan: Plan) -> Done {
    if !plan.refresh {
        return check_current(api, checker, &workload, plan).await;
    }
    match workloads::refresh(api, &workload.id).await {
        Ok(Some(current)) if current.has_marks() => {
            let done = check_current(api, checker, &current, plan).await;
            Done { current: done.current.or(Some(Box::new(current))), ..done }
        }
        other => report::outdated(&workload.id, other),
    }
}

async fn check_current(api: &Api, checker: &Checker, workload: &HeldWorkload, plan: Plan) -> Done {
    if !workload.is_held() || workload.skipped {
        return release(api, workload, None, Ending::without_check(workload), &plan).await;
    }
    let needs_hash = workload.needs_hash;
    let earlier = plan.earlier.as_ref().filter(|earlier| earlier.needs_hash == needs_hash);
    // A replica that has not checked this Pod before has only the condition to tell it that a wait has begun.
    let waits_for_producer = |waiting: &Waiting| !message::producers(&waiting.message).is_empty();
    let inherited = Progress {
        hold: workload.waiting.as_ref().is_some_and(waits_for_producer).then_some(Hold::Timeout),
        ..Progress::default()
    };
    let check = Check {
        namespace: &workload.id.namespace,
        needs: &workload.needs,
        origin: &workload.origin,
        placement: workload.placement(),
        created: Some(workload.created),
        barrier: plan.barrier,
        depth: Depth::Full,
        patience: PATIENCE,
        earlier: earlier.and_then(|earlier| earlier.pins.as_ref()),
        progress: Some(earlier.map_or(&inherited, |earlier| &earlier.progress)),
    };
    let Checked { verdict, pins, policy, age } = checker.check(check).await;
    match verdict {
        Verdict::Release(clearance) => {
            release(api, workload, Some(&clearance), Ending::after_check(&clearance.waived, &policy), &plan).await
        }
        Verdict::Hold { .. } if plan.relabel && !workload.is_labelled() => relabel(api, workload).await,
        Verdict::Hold { findings, wake, progress } => {
            for wake in &wake {
                if let Wake::Resource(resource) = wake {
                    checker.resources.watch(&resource.of);
                }
            }
            let pins = wake.contains(&Wake::Cache).then_some(pins);
            let has_something = pins.is_some() || progress != Progress::default();
            Done::from(Outcome::Held(Box::new(Holding {
                waiting: Waiting::for_findings(&findings, &policy, age),
                reason: leading_reason(&findings),
                earlier: has_something.then(|| Arc::new(Earlier { needs_hash, pins, progress })),
                wake,
                age,
            })))
        }
    }
}

async fn relabel(api: &Api, workload: &HeldWorkload) -> Done {
    match workloads::patch(api, &workload.id, &workload.relabel()).await {
        Err(error) if error.is(StatusCode::CONFLICT) => Outcome::Outdated.into(),
        // Something may forbid the label. That must not keep the Pod from being checked and reported on.
        Ok(_) | Err(_) => Outcome::Relabelled.into(),
    }
}

async fn release(
    api: &Api,
    workload: &HeldWorkload,
    clearance: Option<&Clearance>,
    ending: Ending,
    plan: &Plan,
) -> Done {
    let version = match workloads::release(api, workload, clearance, false).await {
        Ok(version) => version,
        Err(ReleaseError::Api(error)) => return report::after_failure(api, workload, &error).await,
        Err(undone @ ReleaseError::Undone(_)) => {
            // The write has changed everything but the gate.
            let current = workloads::refresh(api, &workload.id).await;
            return Done { current: current.ok().flatten().map(Box::new), ..report::refused(&workload.id, &undone) };
        }
    };
    // The creation time is in whole seconds, so for a short hold this replica's own clock is the better one.
    let held_for = plan.first_seen.elapsed().max(workload.age(api.clock.now()).saturating_sub(Duration::from_secs(1)));
    report::count_release(&workload.id, &ending, plan.waited_for, held_for);
    let mut events = Vec::from_iter(clearance.and_then(|clearance| report::stale_event(&workload.id, clearance)));
    // A Pod that was confirmed before anyone was told of a wait gets no condition and no Event.
    let ending = Some(ending).filter(|ending| workload.waiting.is_some() || ending.how != How::Confirmed);
    events.extend(ending.iter().flat_map(|ending| report::ending_events(workload, ending)));
    Done { events, ..Outcome::Released { version, ending }.into() }
}
