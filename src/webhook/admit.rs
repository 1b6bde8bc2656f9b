//! Decides what to do with one new Pod or Job.

use super::{
    audit::{Auditor, Reviewed},
    review::{Creation, Spec},
};
use crate::{
    cluster::{
        client::barrier::ReadBarrier,
        follow::namespaces::{Mode, OptedIn},
        vitals::Vitals,
    },
    gather::{Check, Checker, Depth},
    model::{
        Finding, Hold, Needs, Reason, Record,
        hold::{
            job::JobView,
            patch::{Edits, PodShape, Shape},
        },
        names,
        needs::{
            annotations,
            origin::{self, Origin},
            policy::JobHold,
        },
        stale::placement::Placement,
        text,
        verdict::{decide::Verdict, finding::without_first_syncs},
        wire::pod::PodSpec,
    },
    telemetry::METRICS,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, timeout_at};

pub struct Admission {
    pub checker: Arc<Checker>,
    pub auditor: Arc<Auditor>,
    pub vitals: Arc<Vitals>,
    /// Zero means never to call the API from here.
    pub budget: Duration,
    pub job_hold: JobHold,
}

#[derive(Default)]
pub struct Answer {
    pub edits: Edits,
    pub warnings: Vec<String>,
    /// Why this replica must give no answer at all.
    pub objection: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    ApiServer,
    /// It lacks the password. That can also be an API server, for a moment, so it gets the answer that takes no read.
    Stranger,
}

/// The `decision` label of `refgate_admissions_total`.
#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum Decision {
    Confirmed,
    Unconfirmed,
    Held,
    Suspended,
    /// A Job whose Pods will be checked one by one.
    Passed,
    Skipped,
    Ungateable,
    /// refgate lacks the access that it would need to release it.
    NoAccess,
}

/// What the check came to within the budget.
enum Judgement {
    Confirmed(Record),
    Unmet(Vec<Finding>),
    /// Every wait for these is over already, and the record says so.
    Unconfirmed(Record, Vec<Finding>),
    /// It will be released at once, with these nodes kept away or warned of.
    Stale(Vec<String>),
    Unknown,
}

pub(super) struct Context<'a> {
    pub namespace: &'a str,
    pub arrived: Instant,
    mode: Mode,
    caller: Caller,
    /// `None` where the namespace has not opted in, as far as this replica knows, and for a stranger.
    pub known: Option<Arc<OptedIn>>,
    answer: Answer,
    /// In audit mode, what would have been gated and not released at once.
    reviewed: Option<Reviewed>,
}

impl Admission {
    pub async fn admit(&self, creation: &Creation, mode: Mode, caller: Caller, arrived: Instant) -> Answer {
        let mut context = Context {
            namespace: &creation.namespace,
            arrived,
            mode,
            caller,
            known: self.checker.namespaces.get(&creation.namespace).filter(|_| caller == Caller::ApiServer),
            answer: Answer::default(),
            reviewed: None,
        };
        let meta = creation.meta.as_ref();
        let (kind, decision) = match &creation.spec {
            Spec::Workload(spec) => {
                let warnings = self.warn(&context, spec).await;
                return Answer { warnings, ..Answer::default() };
            }
            Spec::Pod(spec) => ("Pod", self.pod(&mut context, meta, spec).await),
            Spec::Job(spec) => {
                ("Job", self.job(&mut context, meta, JobView::new(meta, spec), spec.template.spec.as_deref()).await)
            }
        };
        if caller == Caller::ApiServer && matches!(decision, Decision::Held | Decision::Suspended) {
            // Boxed, or every review would carry this future.
            context.answer.objection = Box::pin(self.vitals.objection(arrived)).await;
        }
        if mode == Mode::Audit {
            context.answer.edits = Edits::default();
        }
        if !creation.dry_run && caller == Caller::ApiServer && context.answer.objection.is_none() {
            self.account_for(&mut context, kind, meta, decision);
        }
        context.answer
    }

    /// Puts a decision into the metrics, the log and the audit report.
    fn account_for(
        &self,
        context: &mut Context<'_>,
        kind: &'static str,
        meta: Option<&ObjectMeta>,
        decision: Decision,
    ) {
        let label = context.label_of(decision);
        METRICS.admissions.get_or_create(&[("kind", kind), ("decision", label)]).inc();
        if decision == Decision::NoAccess && context.mode == Mode::Enforce {
            METRICS.unchecked_pods.inc();
        }

        let namespace = context.namespace;
        let is_reviewed = matches!(decision, Decision::Confirmed | Decision::Held | Decision::Suspended);
        let is_audited = context.mode == Mode::Audit && context.known.as_ref().is_some_and(|it| it.mode == Mode::Audit);
        if is_reviewed
            && is_audited
            && let Some(meta) = meta
        {
            self.auditor.note(namespace, origin::workload(kind, meta), context.reviewed.take());
        }

        let name = meta.and_then(|meta| meta.name.as_deref().or(meta.generate_name.as_deref())).unwrap_or_default();
        // These are made only for a line that is logged.
        let name = || text::shorten(name, 256);
        let warnings = || text::some_of(&context.answer.warnings, 5, "; ");
        // The controller logs what it holds.
        if label == "would_hold" {
            tracing::info!(kind, namespace, name = name(), warnings = warnings(), "would have held");
        } else {
            tracing::debug!(kind, namespace, name = name(), decision = label, warnings = warnings(), "admitted");
        }
    }

    async fn pod(&self, context: &mut Context<'_>, meta: Option<&ObjectMeta>, spec: &PodSpec) -> Decision {
        let blank = ObjectMeta::default();
        let shape = PodShape::of(meta, spec);
        let meta = meta.unwrap_or(&blank);
        if names::skipped(meta) {
            return Decision::Skipped;
        }
        context.answer.warnings.extend(annotations::lint(meta));
        let needs = Needs::of(meta, spec);
        let origin = Origin::of_pod(meta);
        if spec.node().is_some() || names::annotation(meta, "kubernetes.io/config.mirror").is_some() {
            // A later webhook may have set nodeName since the first invocation, and the API refuses that beside a gate.
            // A copy of a running Pod has a nodeName too, and a record that is not its own.
            let record = self.check_ungateable(context, &needs, &origin).await;
            shape.release(&mut context.answer.edits, Some(&record).filter(|record| !record.unmet.is_empty()));
            return Decision::Ungateable;
        }
        let placement = Placement::of(spec);
        match self.check(context, &needs, &origin, Some(&placement)).await {
            // The fallback policy, or an earlier invocation, may have added the gate already. Where there was nothing to
            // confirm there is no record, because any patch makes the API server run its admission chain again.
            Judgement::Confirmed(record) => {
                shape.release(&mut context.answer.edits, Some(&record).filter(|_| !needs.is_empty()));
                Decision::Confirmed
            }
            // A producer that has long been broken must not make each replacement depend on the controller.
            Judgement::Unconfirmed(record, findings) if context.mode == Mode::Enforce => {
                shape.release(&mut context.answer.edits, Some(&record));
                context
                    .answer
                    .warnings
                    .extend(findings.iter().map(|finding| format!("the Pod will start unconfirmed: {finding}")));
                Decision::Unconfirmed
            }
            _ if self.lacks_access(context).await => {
                shape.release(&mut context.answer.edits, None);
                Decision::NoAccess
            }
            outcome => {
                shape.hold(&mut context.answer.edits);
                context.warn_of_wait("the Pod", &needs, &outcome);
                context.note_for_audit(needs, origin, Some(placement), outcome);
                Decision::Held
            }
        }
    }

    /// Warns of what a Pod that cannot be held would have waited for, and returns the record of that.
    async fn check_ungateable(&self, context: &mut Context<'_>, needs: &Needs, origin: &Origin) -> Record {
        let mut record = Record::new(true);
        let Judgement::Unmet(mut findings) = self.check(context, needs, origin, None).await else { return record };
        for finding in &findings {
            context.answer.warnings.push(format!("a Pod with a nodeName cannot be held: {finding}"));
        }
        findings.retain(|it| it.leaves_unconfirmed() && !it.is_undecided() && it.reason() != Reason::ApplyInProgress);
        record.note_unmet(findings.iter().map(Finding::waiver));
        record
    }

    async fn job(
        &self,
        context: &mut Context<'_>,
        meta: Option<&ObjectMeta>,
        job: JobView<'_>,
        spec: Option<&PodSpec>,
    ) -> Decision {
        let Some(spec) = spec else { return Decision::Passed };
        if job.is_suspended_by_us() {
            Shape::of(meta).set_held(&mut context.answer.edits, true);
            return Decision::Suspended;
        }
        let pod_meta = job.pod_meta();
        let skipped = names::skipped(&pod_meta);
        if !skipped {
            let default = context.known.as_ref().and_then(|known| known.defaults.job_hold);
            let (hold, warning) = job.hold(default.unwrap_or(self.job_hold));
            context
                .answer
                .warnings
                .extend(meta.into_iter().chain([&pod_meta]).flat_map(annotations::lint).chain(warning));
            let needs = Needs::of(&pod_meta, spec);
            let origin = Origin::of_job(meta.unwrap_or(&pod_meta));
            if hold == JobHold::Suspend {
                let outcome = self.check(context, &needs, &origin, None).await;
                if !matches!(outcome, Judgement::Confirmed(_)) && !self.lacks_access(context).await {
                    job.suspend(&mut context.answer.edits);
                    context.warn_of_wait("the Job, suspended,", &needs, &outcome);
                    context.note_for_audit(needs, origin, None, outcome);
                    return Decision::Suspended;
                }
            } else if !job.is_managed_elsewhere()
                && let Some(outcome) = unmet(self.preview(context, &needs, &origin).await)
            {
                context.warn_of_wait("the Job's Pods", &needs, &outcome);
            }
        }
        // A copy of a held Job's manifest brings the marks along.
        job.unmark(&mut context.answer.edits);
        if !job.carry(&mut context.answer.edits) {
            context.answer.warnings.push(
                "the Job's refgate.dev/ annotations do not fit in its template, so its Pods will not get them".into(),
            );
        }
        if skipped { Decision::Skipped } else { Decision::Passed }
    }

    /// Whether refgate's Role is missing there. What it held then, it could never release.
    async fn lacks_access(&self, context: &mut Context<'_>) -> bool {
        let namespace = context.namespace;
        let arrived = context.arrived;
        let grants = self.checker.namespaces.grants.as_ref().filter(|_| context.caller == Caller::ApiServer);
        let Some(grants) = grants.filter(|grants| grants.listed.contains(namespace)) else {
            return false;
        };
        if !self.budget.is_zero() {
            let _ =
                timeout_at(arrived + self.budget, grants.refresh(namespace, ReadBarrier::at_request(arrived))).await;
        }
        let missing = text::some_of(grants.missing(namespace).unwrap_or_default(), 5, ", ");
        if !missing.is_empty() {
            context.answer.warnings.push(format!("admitted unchecked, because refgate may not {missing} here"));
        }
        !missing.is_empty()
    }

    /// The verdict if there is one within the budget, and otherwise the findings that take no read.
    async fn verdict(
        &self,
        context: &Context<'_>,
        needs: &Needs,
        origin: &Origin,
        placement: Option<&Placement>,
        depth: Depth,
    ) -> Result<Verdict, Vec<Finding>> {
        let Context { namespace, arrived, .. } = *context;
        let barrier = ReadBarrier::at_request(arrived);
        let patience = self.budget / 2;
        let check = Check {
            namespace,
            needs,
            origin,
            placement,
            created: None,
            barrier,
            depth,
            patience,
            earlier: None,
            progress: None,
        };
        let may_read = !self.budget.is_zero() && context.known.is_some();
        let checked = if needs.is_empty() || may_read {
            // Boxed, or every review would carry, and copy, this large future.
            timeout_at(arrived + self.budget, Box::pin(self.checker.check(check))).await.ok()
        } else {
            None
        };
        checked.map(|checked| checked.verdict).ok_or_else(|| self.checker.judge_spec(check))
    }

    async fn check(
        &self,
        context: &Context<'_>,
        needs: &Needs,
        origin: &Origin,
        placement: Option<&Placement>,
    ) -> Judgement {
        match self.verdict(context, needs, origin, placement, Depth::Admission).await {
            Err(findings) | Ok(Verdict::Hold { findings, .. }) => unmet(findings).unwrap_or(Judgement::Unknown),
            // Steering is left to the controller, which can record an Event on a Pod that exists.
            Ok(Verdict::Release(clearance)) if !clearance.stale.is_empty() => {
                Judgement::Stale(clearance.stale.iter().map(ToString::to_string).collect())
            }
            Ok(Verdict::Release(clearance)) => match clearance.record() {
                record if clearance.waived.is_empty() => Judgement::Confirmed(record),
                record if record.unmet.is_empty() || placement.is_none() => Judgement::Unmet(clearance.waived),
                record => Judgement::Unconfirmed(record, clearance.waived),
            },
        }
    }

    pub(super) async fn preview(&self, context: &Context<'_>, needs: &Needs, origin: &Origin) -> Vec<Finding> {
        let mut findings = match self.verdict(context, needs, origin, None, Depth::Preview).await {
            Err(findings) | Ok(Verdict::Hold { findings, .. }) => findings,
            Ok(Verdict::Release(clearance)) => clearance.waived,
        };
        // Those few seconds would put a warning on most Jobs that kubectl applies.
        findings.retain(|finding| finding.reason() != Reason::ApplyInProgress);
        findings
    }
}

fn unmet(findings: Vec<Finding>) -> Option<Judgement> {
    (!findings.is_empty()).then_some(Judgement::Unmet(findings))
}

impl Context<'_> {
    fn label_of(&self, decision: Decision) -> &'static str {
        if self.mode == Mode::Enforce || !matches!(decision, Decision::Held | Decision::Suspended) {
            return decision.into();
        }
        match &self.reviewed {
            None => "confirmed",
            Some(reviewed) if reviewed.findings.is_empty() => "undecided",
            Some(_) => "would_hold",
        }
    }

    fn warn_of_wait(&mut self, who: &str, needs: &Needs, outcome: &Judgement) {
        let waits = if self.mode == Mode::Audit { "would wait (audit)" } else { "will wait" };
        match outcome {
            Judgement::Confirmed(_) => {}
            Judgement::Unmet(findings) | Judgement::Unconfirmed(_, findings) => {
                for finding in without_first_syncs(findings) {
                    let fate = if finding.hold == Hold::NotAtAll { "will not wait" } else { waits };
                    self.answer.warnings.push(format!("{who} {fate}: {finding}"));
                }
            }
            Judgement::Stale(stale) => {
                self.answer.warnings.extend(stale.iter().map(|stale| format!("{who} {waits}: {stale}")))
            }
            Judgement::Unknown => {
                let others =
                    needs.directives.resources.iter().map(|entry| format!("{}/{}", entry.resource, entry.name));
                let objects =
                    text::some_of(needs.objects.iter().map(|need| need.object.titled()).chain(others), 5, ", ");
                self.answer.warnings.push(format!("{who} {waits} until refgate has confirmed {objects}"));
            }
        }
    }

    fn note_for_audit(&mut self, needs: Needs, origin: Origin, placement: Option<Placement>, outcome: Judgement) {
        let findings = match outcome {
            _ if self.mode != Mode::Audit => return,
            // The controller would release it at once.
            Judgement::Confirmed(_) | Judgement::Stale(_) => return,
            Judgement::Unmet(findings) | Judgement::Unconfirmed(_, findings) => {
                findings.into_iter().filter(|finding| !finding.is_undecided()).collect()
            }
            Judgement::Unknown => Vec::new(),
        };
        self.reviewed = Some(Reviewed { needs, origin, placement, findings });
    }
}
