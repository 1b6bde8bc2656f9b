//! How long each finding holds a Pod, given what the Pod's absence costs.

use crate::model::{
    Finding, Hold,
    needs::{
        annotations::WantedCondition,
        policy::{BRIEF, OnTimeout},
        references::Place,
    },
    rollout::absence::{Absence, RELEASE_SPAN, Standing},
    verdict::{
        case::Case,
        evidence::Progress,
        facts::Placeholder,
        finding::{Cause, Problem},
    },
};
use jiff::Timestamp;

/// The kinds of wait whose length depends on the Pod.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    /// For content that is on its way.
    Pending,
    /// For content whose producer has failed.
    Failed,
    /// For a read that would show whether content is on its way.
    Unreadable,
    /// For what an annotation asks. `is_of_a_release` marks what a later release moves past, or takes away.
    Asked {
        is_of_a_release: bool,
    },
    /// For something that the Pod names, and that may be missing by design.
    Missing,
    StaleNodes,
}

/// `None` for a finding that holds every Pod alike.
fn wait(finding: &Finding) -> Option<Wait> {
    Some(match &finding.cause {
        Cause::Producer(unsynced) if unsynced.has_failed => Wait::Failed,
        Cause::Producer(_) => Wait::Pending,
        Cause::Data { problem, places, .. } => match problem {
            Problem::Deleting | Problem::Placeholder(Placeholder::Unfilled(_)) => Wait::Pending,
            Problem::Unmet(WantedCondition::Annotation(_) | WantedCondition::Uid(_)) => {
                Wait::Asked { is_of_a_release: true }
            }
            _ if places.contains(&Place::WaitFor) => Wait::Asked { is_of_a_release: false },
            _ => Wait::Missing,
        },
        Cause::TooManyReferences => Wait::Missing,
        Cause::Resource(shortfall) => Wait::Asked { is_of_a_release: shortfall.has_conditions },
        Cause::InvalidAnnotation(_) | Cause::Unlisted(_) | Cause::AwaitsOwner(_) | Cause::NotServed(_) => {
            Wait::Asked { is_of_a_release: false }
        }
        Cause::ProducerUnreadable { .. }
        | Cause::ProducersUnlisted(_)
        | Cause::HelmUnreadable(_)
        | Cause::CopiesUnknown(_) => Wait::Unreadable,
        Cause::StaleNodes(_) => Wait::StaleNodes,
        _ => return None,
    })
}

/// The longest that a Pod may be away.
fn bearable(absence: Absence, wait: Wait, on_timeout: OnTimeout) -> Hold {
    match (absence, wait) {
        (Absence::Stall, _) => Hold::UntilResolved,
        (Absence::Outage, _) if on_timeout == OnTimeout::Hold => Hold::UntilResolved,
        (Absence::Outage, Wait::Failed) => Hold::Grace,
        (Absence::Outage, _) | (Absence::Shortfall, Wait::StaleNodes) => Hold::Brief,
        (Absence::Shortfall, Wait::Failed) => Hold::NotAtAll,
        (Absence::Shortfall, _) => Hold::Grace,
    }
}

/// Whether it takes the Pod's standing to tell how long the finding holds.
pub fn depends_on_standing(case: Case<'_>, finding: &Finding) -> bool {
    wait(finding).is_some_and(|wait| wait != Wait::Missing || case.policy.on_timeout == OnTimeout::Hold)
}

/// The finding with its final hold and start. `None` for one that has nothing to do with this Pod.
pub fn apply(case: Case<'_>, standing: &Standing, progress: &Progress, mut finding: Finding) -> Option<Finding> {
    let Some(wait) = wait(&finding) else { return Some(finding) };
    let mut absence = standing.absence;
    let mut since = case.created;
    match wait {
        Wait::Missing => {
            if case.needs.keeps_others_waiting {
                finding.hold = Hold::Grace;
            } else if case.policy.on_timeout == OnTimeout::Hold && absence != Absence::Shortfall {
                finding.hold = Hold::UntilResolved;
            }
            return Some(finding);
        }
        Wait::Asked { .. } if !standing.has_run => return Some(finding),
        Wait::Asked { is_of_a_release: true } => return Some(Finding { hold: Hold::NotAtAll, ..finding }),
        Wait::Asked { .. } | Wait::StaleNodes => {}
        Wait::Unreadable => since = progress.failing_since.unwrap_or(case.now()),
        Wait::Pending | Wait::Failed => {
            let changed = finding.since.unwrap_or(case.created);
            if is_old_doubt(case, standing, &finding, changed) {
                return None;
            }
            absence = standing.absence_for(changed, case.created, case.policy.timeout);
            since = changed.min(case.created);
        }
    }
    let mut longest = bearable(absence, wait, case.policy.on_timeout);
    // An eviction takes an old Pod away for a moment, and that must not let a stalled rollout through.
    if let Some(down) = standing.recovering_since.filter(|down| absence == Absence::Outage && *down + BRIEF > since) {
        longest = longest.max(Hold::Brief);
        since = since.max(down);
    }
    Some(Finding { hold: finding.hold.min(longest), ..finding.since(since) })
}

/// Some states never show that all is well. Such a doubt must mark only the Pods of its own rollout.
fn is_old_doubt(case: Case<'_>, standing: &Standing, finding: &Finding, changed: Timestamp) -> bool {
    let is_doubt = match &finding.cause {
        Cause::Producer(unsynced) => unsynced.doubt.is_some(),
        _ => finding.hold == Hold::Grace,
    };
    let came_with_it = standing.revised.duration_since(changed).abs() <= RELEASE_SPAN;
    let is_of_its_rollout = came_with_it && !case.came_after(Hold::Timeout, changed);
    is_doubt && case.came_after(finding.hold, changed) && !is_of_its_rollout
}
