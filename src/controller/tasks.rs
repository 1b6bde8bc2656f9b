//! The controller's work against the API: check and release, or say why not.

use super::{Controller, index::Key};
use crate::{
    cluster::{
        Api, Error,
        write::workloads::{self, Condition, EventDraft},
    },
    confirm::{Check, Pins, Verdict},
    model::{
        Finding, Hold, Policy, Reason, Version,
        check::finding::{leading_reason, message},
        hold::workload::{Clearance, HeldWorkload, Identity, Waiting},
        names, text,
    },
    telemetry::METRICS,
};
use http::StatusCode;
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tracing::{info, warn};

/// A healthy cache catches up within 110 ms, so one that takes this long is worth a condition and an Event.
const PATIENCE: Duration = Duration::from_millis(500);

pub enum Task {
    Check { key: Key, workload: Arc<HeldWorkload>, plan: Plan },
    Report { key: Key, workload: Arc<HeldWorkload>, report: Box<Report> },
    StatusWrite(StatusWrite, Instant),
}

pub struct Plan {
    pub fresh: Instant,
    pub pins: Option<Arc<Pins>>,
    pub refresh: bool,
    pub relabel: bool,
    pub first_seen: Instant,
    pub waited_for: Option<Reason>,
}

/// A write that nothing depends on.
pub enum StatusWrite {
    Event(EventDraft),
    /// Turns the condition of something released to `True`.
    Close {
        id: Identity,
        reason: &'static str,
        message: String,
    },
}

pub struct Done {
    pub namespace: String,
    pub was_check: bool,
    pub outcome: Option<(Key, Outcome)>,
    pub writes: Vec<StatusWrite>,
}

pub enum Outcome {
    Released(Version),
    Gone,
    Held { findings: Vec<Finding>, pins: Option<(Arc<HeldWorkload>, Arc<Pins>)>, began: (Instant, Duration) },
    Reported(Waiting, Version),
    Refreshed { workload: Box<HeldWorkload>, relabelled: bool },
    Failed,
}

pub struct Report {
    pub waiting: Waiting,
    overdue: bool,
}

impl Report {
    pub fn new(findings: &[Finding], policy: &Policy, age: Duration) -> Self {
        let overdue = age >= policy.timeout;
        let prefix = if overdue {
            format!("Still held after the timeout of {}: ", text::duration(policy.timeout))
        } else {
            String::new()
        };
        let reason = leading_reason(findings).map_or("", Reason::name).to_owned();
        Self { waiting: Waiting { reason, message: prefix + &message(findings) }, overdue }
    }
}

impl StatusWrite {
    pub fn namespace(&self) -> &str {
        match self {
            StatusWrite::Event(EventDraft { about: id, .. }) | StatusWrite::Close { id, .. } => &id.namespace,
        }
    }

    async fn run(self, api: &Api) {
        let result = match &self {
            StatusWrite::Event(note) => note.record(api).await,
            StatusWrite::Close { id, reason, message } => {
                let condition = Condition { ready: true, reason, message, transition: true };
                workloads::set_condition(api, id, None, condition).await.map(drop)
            }
        };
        if let Some(error) = result.err().filter(|error| !error.is(StatusCode::NOT_FOUND)) {
            warn!(namespace = self.namespace(), %error, "cannot write a condition or an Event");
        }
    }
}

impl Task {
    pub async fn run(self, controller: Arc<Controller>) -> Done {
        let mut writes = Vec::new();
        let was_check = matches!(self, Task::Check { .. });
        let (key, workload, outcome) = match self {
            Task::StatusWrite(write, start) => {
                tokio::time::sleep_until(start).await;
                let namespace = write.namespace().to_owned();
                write.run(&controller.api).await;
                return Done { namespace, was_check, outcome: None, writes };
            }
            Task::Check { key, workload, plan } => {
                (key, workload.clone(), check(&controller, workload, plan, &mut writes).await)
            }
            Task::Report { key, workload, report } => {
                (key, workload.clone(), write_report(&controller.api, &workload, *report, &mut writes).await)
            }
        };
        let outcome = match outcome {
            Ok(outcome) => outcome,
            Err(error) => recover(&controller.api, &workload, error, was_check, &mut writes).await,
        };
        Done { namespace: workload.id.namespace.clone(), was_check, outcome: Some((key, outcome)), writes }
    }
}

async fn refresh(api: &Api, id: &Identity, relabelled: bool) -> Result<Outcome, Error> {
    Ok(workloads::refresh(api, id)
        .await?
        .map_or(Outcome::Gone, |workload| Outcome::Refreshed { workload: Box::new(workload), relabelled }))
}

/// A write usually fails because the object has changed or gone. Only where it has not is there something to say.
async fn recover(
    api: &Api,
    workload: &HeldWorkload,
    error: Error,
    was_check: bool,
    writes: &mut Vec<StatusWrite>,
) -> Outcome {
    let outcome = refresh(api, &workload.id, false).await.unwrap_or(Outcome::Failed);
    let unchanged = matches!(&outcome, Outcome::Refreshed { workload: now, .. } if now.version == workload.version);
    if unchanged || matches!(outcome, Outcome::Failed) {
        let Identity { kind, namespace, name, .. } = &workload.id;
        warn!(kind = kind.title(), namespace, name, %error, "a write failed, and will be tried again");
    }
    if unchanged && was_check && !error.is_unanswered() {
        writes.push(StatusWrite::Event(EventDraft::new(
            &workload.id,
            true,
            "ReleaseFailed",
            format!("refgate cannot change it, and keeps trying: {error}"),
        )));
    }
    outcome
}

async fn check(
    controller: &Controller,
    workload: Arc<HeldWorkload>,
    plan: Plan,
    writes: &mut Vec<StatusWrite>,
) -> Result<Outcome, Error> {
    let api = &controller.api;
    if plan.refresh {
        return refresh(api, &workload.id, false).await;
    }
    let began = (Instant::now(), workload.age(Timestamp::now()));
    let mut passed = None;
    if workload.is_held() && !workload.skipped {
        let (namespace, needs, placement) = (&workload.id.namespace, &workload.needs, workload.placement());
        let check = Check { namespace, needs, placement, age: began.1, fresh: plan.fresh, patience: PATIENCE };
        match controller.checker.check(check, plan.pins).await {
            Verdict::Release { clearance, stale } => passed = Some((clearance, stale)),
            Verdict::Hold { .. } if plan.relabel && !workload.is_labelled() => {
                // Something may forbid the label. That must not keep the Pod from being checked and reported on.
                let result = workloads::patch(api, &workload.id, &workload.relabel(), false).await;
                return refresh(api, &workload.id, !result.is_err_and(|error| error.is(StatusCode::CONFLICT))).await;
            }
            Verdict::Hold { findings, pins } => {
                return Ok(Outcome::Held { findings, pins: pins.map(|pins| (workload.clone(), pins)), began });
            }
        }
    }
    let clearance = passed.as_ref().map(|(clearance, _)| clearance);
    let version = workloads::patch(api, &workload.id, &workload.release(clearance), false).await?;

    let policy = workload.needs.directives.policy(controller.checker.defaults);
    let ending = Ending::of(&workload, clearance, &policy);
    // The creation time is in whole seconds, so for a short hold this replica's own clock is the better one.
    let held_for = plan.first_seen.elapsed().max(began.1.saturating_sub(Duration::from_secs(1)));
    ending.count(&workload, plan.waited_for, held_for);
    if let Some((clearance, stale)) = passed.as_ref().filter(|(_, stale)| !stale.is_empty()) {
        writes.push(StatusWrite::Event(stale_note(&workload.id, clearance, stale)));
    }
    if workload.waiting.is_some() || ending.outcome != "confirmed" {
        writes.push(StatusWrite::Close {
            id: workload.id.clone(),
            reason: ending.reason,
            message: ending.message.clone(),
        });
        tell(
            &workload,
            EventDraft::new(&workload.id, ending.outcome == "timeout", ending.reason, ending.message),
            writes,
        );
    }
    Ok(Outcome::Released(version))
}

/// How a hold ended.
struct Ending {
    /// A metric label.
    outcome: &'static str,
    reason: &'static str,
    message: String,
}

impl Ending {
    fn of(workload: &HeldWorkload, clearance: Option<&Clearance>, policy: &Policy) -> Self {
        let gave_up = |limit: &str, duration, waived| {
            format!("Released after the {limit} of {}, although {}", text::duration(duration), message(waived))
        };
        let (outcome, reason, message) = match clearance.map(|clearance| clearance.waived.as_slice()) {
            None if workload.is_held() => {
                ("skipped", "Skipped", format!("Released unchecked, because of the label {}", names::SKIP))
            }
            None => ("by_hand", "ReleasedByHand", "Released by something other than refgate".into()),
            Some([]) => ("confirmed", "Confirmed", "Released: every reference is confirmed".into()),
            Some(waived)
                if waived.iter().all(|finding| finding.hold == Hold::Grace) && policy.grace < policy.timeout =>
            {
                ("grace", "GraceExpired", gave_up("grace period", policy.grace, waived))
            }
            Some(waived) => ("timeout", "TimedOut", gave_up("timeout", policy.timeout, waived)),
        };
        Self { outcome, reason, message }
    }

    fn count(&self, workload: &HeldWorkload, waited_for: Option<Reason>, held_for: Duration) {
        let Identity { kind, namespace, name, .. } = &workload.id;
        let (kind, outcome) = (kind.title(), self.outcome);
        METRICS.releases.get_or_create(&[("kind", kind), ("outcome", outcome)]).inc();
        METRICS.hold_duration.observe(held_for.as_secs_f64());
        if outcome == "timeout" {
            METRICS.timeouts.get_or_create(&[("action", "released")]).inc();
            return warn!(kind, namespace, name, why = self.message, "released at the timeout");
        }
        if let Some(reason) = waited_for
            .filter(|reason| outcome == "confirmed" && !matches!(reason, Reason::ApiError | Reason::InvalidAnnotation))
        {
            METRICS.races_caught.get_or_create(&[("reason", reason.name())]).inc();
        }
        info!(kind, namespace, name, outcome, held_ms = held_for.as_millis() as u64, "released");
    }
}

fn stale_note(id: &Identity, clearance: &Clearance, stale: &[String]) -> EventDraft {
    let stale = text::some_of(stale, 10, "; ");
    if clearance.avoid.is_empty() {
        return EventDraft::new(
            id,
            true,
            "StaleCopyPossible",
            format!("{stale}. If this Pod runs there, it reads the old data"),
        );
    }
    METRICS.races_caught.get_or_create(&[("reason", Reason::StaleNodes.name())]).inc();
    EventDraft::new(
        id,
        false,
        "AvoidingStaleNodes",
        format!("{stale}. refgate has added node affinity that keeps this Pod away"),
    )
}

/// Writing the condition comes first, and is guarded: of two replicas, only the one that wins adds an Event.
async fn write_report(
    api: &Api,
    workload: &HeldWorkload,
    Report { waiting, overdue }: Report,
    writes: &mut Vec<StatusWrite>,
) -> Result<Outcome, Error> {
    let condition = Condition {
        ready: false,
        reason: &waiting.reason,
        message: &waiting.message,
        transition: workload.waiting.is_none(),
    };
    let version = workloads::set_condition(api, &workload.id, Some(&workload.version), condition).await?;
    let Identity { kind, namespace, name, .. } = &workload.id;
    info!(kind = kind.title(), namespace, name, reason = waiting.reason, why = waiting.message, "holding");
    if overdue && workload.waiting.as_ref().is_none_or(|before| !before.message.starts_with("Still held")) {
        METRICS.timeouts.get_or_create(&[("action", "held")]).inc();
    }
    let warning = overdue
        || [Reason::InvalidAnnotation, Reason::ApiError, Reason::StaleNodes]
            .map(Reason::name)
            .contains(&&*waiting.reason);
    let note =
        EventDraft::new(&workload.id, warning, if overdue { "StillHeld" } else { "Held" }, waiting.message.clone());
    tell(workload, EventDraft { occasion: Some(version.clone()), ..note }, writes);
    Ok(Outcome::Reported(waiting, version))
}

/// A Job gets its Pods' Events too, once for all that say the same.
fn tell(workload: &HeldWorkload, note: EventDraft, writes: &mut Vec<StatusWrite>) {
    let for_job =
        workload.job.as_deref().map(|job| EventDraft::new(job, note.warning, note.reason, note.message.clone()));
    writes.extend([note].into_iter().chain(for_job).map(StatusWrite::Event));
}
