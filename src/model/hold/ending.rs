//! How a hold ended, for the condition, the Event, the log and the metrics.

use crate::model::{
    Finding, Hold, Policy, Reason,
    hold::workload::{Form, HeldWorkload, Recorded},
    names, text,
    verdict::message,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    Confirmed,
    GraceExpired,
    TimedOut,
    /// Without a wait, because that would take from what ran before.
    Superseded,
    Skipped,
    ByHand,
    /// Without its steering, or by a replica that stopped before it could say why.
    Unexplained,
}

#[derive(Clone, Debug)]
pub struct Ending {
    pub how: How,
    pub message: String,
}

impl How {
    /// The reason of the condition and the Event. The names are public.
    pub fn reason(self) -> &'static str {
        match self {
            How::Confirmed => "Confirmed",
            How::GraceExpired => "GraceExpired",
            How::TimedOut => "TimedOut",
            How::Superseded => "Superseded",
            How::Skipped => "Skipped",
            How::ByHand => "ReleasedByHand",
            How::Unexplained => "Released",
        }
    }

    /// The metric label, which is public too.
    pub fn outcome(self) -> &'static str {
        match self {
            How::Confirmed => "confirmed",
            How::GraceExpired => "grace",
            How::TimedOut | How::Unexplained => "timeout",
            How::Superseded => "superseded",
            How::Skipped => "skipped",
            How::ByHand => "by_hand",
        }
    }

    /// Whether a container may now start with the wrong data, without anyone having asked for that.
    pub fn is_warning(self) -> bool {
        !matches!(self, How::Confirmed | How::Skipped)
    }
}

impl Ending {
    pub fn after_check(waived: &[Finding], policy: &Policy) -> Self {
        let Some(longest) = waived.iter().map(|finding| finding.hold).max() else {
            return Self { how: How::Confirmed, message: "Released: every reference is confirmed".into() };
        };
        let length = policy.length(longest).unwrap_or(policy.timeout);
        let unmet = message::list(waived);
        let (how, what) = match longest {
            Hold::NotAtAll if waived.iter().any(|finding| finding.reason() == Reason::StaleNodes) => {
                return Self { how: How::Unexplained, message: format!("Released although {unmet}") };
            }
            Hold::NotAtAll => {
                let message = format!("Released at once, because it is no part of a new release, although {unmet}");
                return Self { how: How::Superseded, message };
            }
            _ if length == policy.timeout => (How::TimedOut, "timeout"),
            Hold::Brief | Hold::LookAhead => (How::TimedOut, "limit"),
            _ => (How::GraceExpired, "grace period"),
        };
        Self { how, message: format!("Released after the {what} of {}, although {unmet}", text::duration(length)) }
    }

    /// For one that this replica has not checked: it has the skip label, or something else has let it go.
    pub fn without_check(workload: &HeldWorkload) -> Self {
        // refgate's own release takes the label away, so one that is left means that something else was at work.
        let recorded = match &workload.form {
            _ if workload.has_marks() => Recorded::NoCheck,
            Form::Pod { recorded, .. } => *recorded,
            Form::Job { .. } => return Self { how: How::Unexplained, message: "This Job is no longer held".into() },
        };
        let (how, message) = match recorded {
            Recorded::Confirmed => return Self::after_check(&[], &Policy::default()),
            Recorded::SomethingUnmet => (How::Unexplained, "Released with something unconfirmed".into()),
            Recorded::NoCheck if workload.skipped => {
                (How::Skipped, format!("Released unchecked, because of the label {}", names::SKIP))
            }
            Recorded::NoCheck => {
                (How::ByHand, "Released unchecked, by something other than refgate's controller".into())
            }
        };
        Self { how, message }
    }
}
