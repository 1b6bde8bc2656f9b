//! Checks one held Pod or Job, and lets it go if it passes.

use super::{
    messages::{Done, Earlier, Holding, Occasion, Outcome, Plan},
    remake::{Remaker, Stuck},
    report,
};
use crate::{
    cluster::{
        Api, Error,
        write::workloads::{self, ReleaseError},
    },
    gather::{Check, Checked, Checker, Depth},
    model::{
        Policy, Reason,
        hold::{
            ending::{Ending, How},
            workload::{HeldWorkload, Waiting, Why},
        },
        verdict::{
            clearance::Clearance,
            decide::{Verdict, Wake},
            evidence::Progress,
        },
    },
};
use http::StatusCode;
use std::{sync::Arc, time::Duration};

/// A healthy cache catches up within 110 ms, so one that takes this long is worth a condition and an Event.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Releaser {
    pub api: Api,
    pub checker: Arc<Checker>,
    pub remaker: Remaker,
}

impl Releaser {
    pub async fn check(&self, workload: Arc<HeldWorkload>, plan: Plan) -> Done {
        if !plan.refresh {
            return self.check_current(&workload, plan).await;
        }
        match workloads::refresh(&self.api, &workload.id).await {
            Ok(Some(current)) if current.has_marks() => {
                let done = self.check_current(&current, plan).await;
                Done { current: done.current.or(Some(Box::new(current))), ..done }
            }
            other => report::outdated(&workload.id, other),
        }
    }

    async fn check_current(&self, workload: &HeldWorkload, plan: Plan) -> Done {
        if !workload.is_held() || workload.skipped {
            let released = self.release(workload, None, Ending::without_check(workload), &plan).await;
            return self.settle(workload, released).await;
        }
        let needs_hash = workload.needs_hash;
        let earlier = plan.earlier.as_ref().filter(|earlier| earlier.needs_hash == needs_hash);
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
            progress: earlier.map(|earlier| &earlier.progress),
        };
        let Checked { verdict, pins, policy, age } = self.checker.check(check).await;
        let (findings, mut wake, progress, is_abandoned) = match verdict {
            Verdict::Release(clearance) => return self.release_cleared(workload, &clearance, &policy, &plan).await,
            Verdict::Hold { findings, wake, progress, is_abandoned } => (findings, wake, progress, is_abandoned),
        };
        let id = &workload.id;
        tracing::trace!(namespace = id.namespace, name = id.name, version = %workload.version, "checked, and still held");
        if is_abandoned {
            match self.remake(workload, "it was held, and its StatefulSet has moved on to another revision").await {
                Some(done) => return done,
                None => wake.insert(Wake::Retry),
            };
        }
        if plan.relabel && !workload.is_labelled() {
            return self.relabel(workload).await;
        }
        for wake in &wake {
            match wake {
                Wake::Resource(resource) => self.checker.resources.watch(&resource.of),
                Wake::Nodes => self.checker.nodes.watch(),
                _ => {}
            }
        }
        let pins = wake.contains(&Wake::Cache).then(|| pins.into_kept(&findings));
        let has_something = pins.is_some() || progress != Progress::default();
        Done::from(Outcome::Held(Box::new(Holding {
            waiting: Waiting::for_findings(&findings, &policy, age),
            why: Why::of_findings(&findings, &policy, age),
            earlier: has_something.then(|| Arc::new(Earlier { needs_hash, pins, progress })),
            wake,
            age,
        })))
    }

    async fn relabel(&self, workload: &HeldWorkload) -> Done {
        match workloads::patch(&self.api, &workload.id, &workload.relabel()).await {
            Err(error) if error.is(StatusCode::CONFLICT) => Outcome::Outdated.into(),
            // Something may forbid the label. That must not keep the Pod from being checked and reported on.
            Ok(_) | Err(_) => Outcome::Relabelled.into(),
        }
    }

    async fn release_cleared(
        &self,
        workload: &HeldWorkload,
        clearance: &Clearance,
        policy: &Policy,
        plan: &Plan,
    ) -> Done {
        let ending = Ending::after_check(&clearance.waived, policy);
        let mut released = self.release(workload, Some(clearance), ending, plan).await;
        // Some platforms allow only certain node affinities.
        if let Err(ReleaseError::Api(error)) = &released
            && is_objection(error)
            && !clearance.avoid.is_empty()
        {
            let unsteered = clearance.unsteered(error.to_string());
            released =
                self.release(workload, Some(&unsteered), Ending::after_check(&unsteered.waived, policy), plan).await;
        }
        // As when a new webhook adds to the Pod what the API lets no update add. The first refusal is only reported.
        let is_invalid =
            matches!(&released, Err(ReleaseError::Api(error)) if error.is(StatusCode::UNPROCESSABLE_ENTITY));
        if is_invalid
            && plan.waited_for == Some(Reason::ReleaseFailed)
            && let Some(done) = self.remake(workload, "the API rejects its release as invalid").await
        {
            return done;
        }
        self.settle(workload, released).await
    }

    async fn release(
        &self,
        workload: &HeldWorkload,
        clearance: Option<&Clearance>,
        ending: Ending,
        plan: &Plan,
    ) -> Result<Done, ReleaseError> {
        let version = workloads::release(&self.api, workload, clearance, false).await?;
        // The creation time is in whole seconds, so for a short hold this replica's own clock is the better one.
        let age = workload.age(self.api.clock.now()).saturating_sub(Duration::from_secs(1));
        report::count_release(&workload.id, &ending, plan.waited_for, plan.first_seen.elapsed().max(age));
        let mut events = Vec::from_iter(clearance.and_then(|clearance| report::stale_event(&workload.id, clearance)));
        // A Pod that was confirmed before anyone was told of a wait gets no condition and no Event.
        let ending = Some(ending).filter(|ending| workload.waiting.is_some() || ending.how != How::Confirmed);
        events.extend(ending.iter().flat_map(|ending| report::ending_events(workload, ending)));
        Ok(Done { events, ..Outcome::Released { version, ending }.into() })
    }

    async fn settle(&self, workload: &HeldWorkload, released: Result<Done, ReleaseError>) -> Done {
        match released {
            Ok(done) => done,
            Err(ReleaseError::Api(error)) => report::after_failure(&self.api, workload, &error).await,
            Err(undone @ ReleaseError::Undone(_)) => {
                // The write has changed everything but the gate.
                let current = workloads::refresh(&self.api, &workload.id).await;
                Done { current: current.ok().flatten().map(Box::new), ..report::refused(&workload.id, &undone) }
            }
        }
    }

    async fn remake(&self, workload: &HeldWorkload, cause: &str) -> Option<Done> {
        let stuck = Stuck { id: &workload.id, version: &workload.version, owner: workload.origin.owner(), cause };
        let event = self.remaker.remake(stuck).await?;
        Some(Done { events: vec![(event, Occasion::Ending)], ..Outcome::Gone.into() })
    }
}

/// Whether the API, or a webhook, has refused what the write says.
fn is_objection(error: &Error) -> bool {
    [StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN, StatusCode::UNPROCESSABLE_ENTITY]
        .into_iter()
        .any(|code| error.is(code))
}
