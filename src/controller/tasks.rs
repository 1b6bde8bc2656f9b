//! The controller's work against the API: check and release, or say why not.

use super::{Controller, index::Key};
use crate::{
    cluster::{
        Api, Error,
        write::workloads::{self, Condition, Note},
    },
    confirm::{Check, Pins, Verdict},
    model::{
        Finding, Hold, Policy, Reason, Version,
        check::finding::{leading_reason, message},
        hold::workload::{Clearance, Identity, Subject, Waiting},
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
    Check { key: Key, subject: Arc<Subject>, plan: Plan },
    Report { key: Key, subject: Arc<Subject>, report: Box<Report> },
    Errand(Errand, Instant),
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
pub enum Errand {
    Note(Note),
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
    pub errands: Vec<Errand>,
}

pub enum Outcome {
    Released(Version),
    Gone,
    Held { findings: Vec<Finding>, pins: Option<(Arc<Subject>, Arc<Pins>)>, began: (Instant, Duration) },
    Reported(Waiting, Version),
    Refreshed { subject: Box<Subject>, relabelled: bool },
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

impl Errand {
    pub fn namespace(&self) -> &str {
        match self {
            Errand::Note(Note { about: id, .. }) | Errand::Close { id, .. } => &id.namespace,
        }
    }

    async fn run(self, api: &Api) {
        let result = match &self {
            Errand::Note(note) => note.record(api).await,
            Errand::Close { id, reason, message } => {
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
        let mut errands = Vec::new();
        let was_check = matches!(self, Task::Check { .. });
        let (key, subject, outcome) = match self {
            Task::Errand(errand, start) => {
                tokio::time::sleep_until(start).await;
                let namespace = errand.namespace().to_owned();
                errand.run(&controller.api).await;
                return Done { namespace, was_check, outcome: None, errands };
            }
            Task::Check { key, subject, plan } => {
                (key, subject.clone(), check(&controller, subject, plan, &mut errands).await)
            }
            Task::Report { key, subject, report } => {
                (key, subject.clone(), write_report(&controller.api, &subject, *report, &mut errands).await)
            }
        };
        let outcome = match outcome {
            Ok(outcome) => outcome,
            Err(error) => recover(&controller.api, &subject, error, was_check, &mut errands).await,
        };
        Done { namespace: subject.id.namespace.clone(), was_check, outcome: Some((key, outcome)), errands }
    }
}

async fn refresh(api: &Api, id: &Identity, relabelled: bool) -> Result<Outcome, Error> {
    Ok(workloads::refresh(api, id)
        .await?
        .map_or(Outcome::Gone, |subject| Outcome::Refreshed { subject: Box::new(subject), relabelled }))
}

/// A write usually fails because the object has changed or gone. Only where it has not is there something to say.
async fn recover(api: &Api, subject: &Subject, error: Error, was_check: bool, errands: &mut Vec<Errand>) -> Outcome {
    let outcome = refresh(api, &subject.id, false).await.unwrap_or(Outcome::Failed);
    let unchanged = matches!(&outcome, Outcome::Refreshed { subject: now, .. } if now.version == subject.version);
    if unchanged || matches!(outcome, Outcome::Failed) {
        let Identity { kind, namespace, name, .. } = &subject.id;
        warn!(kind = kind.title(), namespace, name, %error, "a write failed, and will be tried again");
    }
    if unchanged && was_check && !error.is_unanswered() {
        errands.push(Errand::Note(Note::new(
            &subject.id,
            true,
            "ReleaseFailed",
            format!("refgate cannot change it, and keeps trying: {error}"),
        )));
    }
    outcome
}

async fn check(
    controller: &Controller,
    subject: Arc<Subject>,
    plan: Plan,
    errands: &mut Vec<Errand>,
) -> Result<Outcome, Error> {
    let api = &controller.api;
    if plan.refresh {
        return refresh(api, &subject.id, false).await;
    }
    let began = (Instant::now(), subject.age(Timestamp::now()));
    let mut passed = None;
    if subject.is_held() && !subject.skipped {
        let (namespace, needs, placement) = (&subject.id.namespace, &subject.needs, subject.placement());
        let check = Check { namespace, needs, placement, age: began.1, fresh: plan.fresh, patience: PATIENCE };
        match controller.checker.check(check, plan.pins).await {
            Verdict::Release { clearance, stale } => passed = Some((clearance, stale)),
            Verdict::Hold { .. } if plan.relabel && !subject.is_labelled() => {
                // Something may forbid the label. That must not keep the Pod from being checked and reported on.
                let result = workloads::patch(api, &subject.id, &subject.relabel(), false).await;
                return refresh(api, &subject.id, !result.is_err_and(|error| error.is(StatusCode::CONFLICT))).await;
            }
            Verdict::Hold { findings, pins } => {
                return Ok(Outcome::Held { findings, pins: pins.map(|pins| (subject.clone(), pins)), began });
            }
        }
    }
    let clearance = passed.as_ref().map(|(clearance, _)| clearance);
    let version = workloads::patch(api, &subject.id, &subject.release(clearance), false).await?;

    let policy = subject.needs.directives.policy(controller.checker.defaults);
    let ending = Ending::of(&subject, clearance, &policy);
    // The creation time is in whole seconds, so for a short hold this replica's own clock is the better one.
    let held_for = plan.first_seen.elapsed().max(began.1.saturating_sub(Duration::from_secs(1)));
    ending.count(&subject, plan.waited_for, held_for);
    if let Some((clearance, stale)) = passed.as_ref().filter(|(_, stale)| !stale.is_empty()) {
        errands.push(Errand::Note(stale_note(&subject.id, clearance, stale)));
    }
    if subject.waiting.is_some() || ending.outcome != "confirmed" {
        errands.push(Errand::Close { id: subject.id.clone(), reason: ending.reason, message: ending.message.clone() });
        tell(&subject, Note::new(&subject.id, ending.outcome == "timeout", ending.reason, ending.message), errands);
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
    fn of(subject: &Subject, clearance: Option<&Clearance>, policy: &Policy) -> Self {
        let gave_up = |limit: &str, duration, waived| {
            format!("Released after the {limit} of {}, although {}", text::duration(duration), message(waived))
        };
        let (outcome, reason, message) = match clearance.map(|clearance| clearance.waived.as_slice()) {
            None if subject.is_held() => {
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

    fn count(&self, subject: &Subject, waited_for: Option<Reason>, held_for: Duration) {
        let Identity { kind, namespace, name, .. } = &subject.id;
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

fn stale_note(id: &Identity, clearance: &Clearance, stale: &[String]) -> Note {
    let stale = text::some_of(stale, 10, "; ");
    if clearance.avoid.is_empty() {
        return Note::new(
            id,
            true,
            "StaleCopyPossible",
            format!("{stale}. If this Pod runs there, it reads the old data"),
        );
    }
    METRICS.races_caught.get_or_create(&[("reason", Reason::StaleNodes.name())]).inc();
    Note::new(
        id,
        false,
        "AvoidingStaleNodes",
        format!("{stale}. refgate has added node affinity that keeps this Pod away"),
    )
}

/// Writing the condition comes first, and is guarded: of two replicas, only the one that wins adds an Event.
async fn write_report(
    api: &Api,
    subject: &Subject,
    Report { waiting, overdue }: Report,
    errands: &mut Vec<Errand>,
) -> Result<Outcome, Error> {
    let condition = Condition {
        ready: false,
        reason: &waiting.reason,
        message: &waiting.message,
        transition: subject.waiting.is_none(),
    };
    let version = workloads::set_condition(api, &subject.id, Some(&subject.version), condition).await?;
    let Identity { kind, namespace, name, .. } = &subject.id;
    info!(kind = kind.title(), namespace, name, reason = waiting.reason, why = waiting.message, "holding");
    if overdue && subject.waiting.as_ref().is_none_or(|before| !before.message.starts_with("Still held")) {
        METRICS.timeouts.get_or_create(&[("action", "held")]).inc();
    }
    let warning = overdue
        || [Reason::InvalidAnnotation, Reason::ApiError, Reason::StaleNodes]
            .map(Reason::name)
            .contains(&&*waiting.reason);
    let note = Note::new(&subject.id, warning, if overdue { "StillHeld" } else { "Held" }, waiting.message.clone());
    tell(subject, Note { occasion: Some(version.clone()), ..note }, errands);
    Ok(Outcome::Reported(waiting, version))
}

/// A Job gets its Pods' Events too, once for all that say the same.
fn tell(subject: &Subject, note: Note, errands: &mut Vec<Errand>) {
    let for_job = subject.job.as_deref().map(|job| Note::new(job, note.warning, note.reason, note.message.clone()));
    errands.extend([note].into_iter().chain(for_job).map(Errand::Note));
}
