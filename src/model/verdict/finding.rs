//! The reasons to wait, as data. Their sentences are in [`super::message`].

use crate::model::{
    DataRef, Hold, ResourceRef,
    needs::{annotations::WantedCondition, references::Place},
    verdict::{
        evidence::{Lag, Lagging},
        facts::Placeholder,
    },
};
use jiff::Timestamp;
use std::collections::BTreeSet;

/// Used as the condition's reason and as a metric label, so the names are public. The first is the most telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::EnumIter, strum::IntoStaticStr)]
pub enum Reason {
    /// No finding has this reason. The check has passed, and the API refuses the release.
    ReleaseFailed,
    InvalidAnnotation,
    ApiError,
    ProducerFailed,
    ProducerPending,
    ObjectMissing,
    KeyMissing,
    Placeholder,
    ExpectationUnmet,
    ApplyInProgress,
    StaleNodes,
    CacheBehind,
    TooManyReferences,
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub cause: Cause,
    /// At first the longest that it is worth. [`super::limits`] shortens that to what the Pod's workload can bear.
    pub hold: Hold,
    /// When the wait began, if not with the Pod. So one that never ends delays only the first Pods.
    pub since: Option<Timestamp>,
}

/// It holds nothing that changes by itself, so that replicas agree on what the condition says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// With the parser's complaint.
    InvalidAnnotation(String),
    TooManyReferences,
    /// The check as a whole took too long.
    OutOfTime,
    Unreadable {
        data: DataRef,
        error: String,
    },
    Data {
        data: DataRef,
        problem: Problem,
        places: Vec<Place>,
    },
    /// An entry of `wait-for` names a resource that the administrator has not listed.
    Unlisted(String),
    AwaitsOwner(String),
    NotServed(ResourceRef),
    ResourceUnreadable {
        resource: ResourceRef,
        error: String,
    },
    Resource(Box<Shortfall>),
    Producer(Box<Unsynced>),
    ProducerUnreadable {
        producer: ResourceRef,
        error: String,
    },
    ProducersUnlisted(String),
    RolloutUnreadable(String),
    MayBeApplied {
        dependency: Dependency,
        manager: String,
    },
    HelmUnread,
    HelmUnreadable(String),
    HelmPending {
        dependency: Dependency,
        record: DataRef,
    },
    ServersUnknown(String),
    ServersSought,
    CacheBehind(Lagging),
    WatchBehind(DataRef),
    RecentGap(DataRef),
    NodesInDoubt(DataRef),
    NodeLettingGo {
        data: DataRef,
        node: String,
    },

    CopiesUnknown(String),
    StaleNodes(Box<Blocked>),
    /// With the refusal. The Pod goes without the affinity that would have kept it off a stale node.
    SteeringRefused(String),
}

/// What is wrong with a Secret or ConfigMap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    InvalidName,
    Absent,
    /// A finalizer keeps it, and a kubelet reads it as usual.
    Deleting,
    KeyMissing(String),
    KeyEmpty(String),
    KeyOnlyBinary(String),
    Placeholder(Placeholder),
    Unmet(WantedCondition),
}

/// What is wrong with another object that `wait-for` names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub resource: ResourceRef,
    pub kind: String,
    pub problem: ResourceProblem,
    pub has_conditions: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ResourceProblem {
    Absent,
    Deleting,
    Condition {
        wanted: String,
        status: String,
        found: Option<&'static str>,
    },
    /// It has the condition, but from before its latest change.
    Outdated(String),
    /// It has the condition, which has no generation and has not been written since the latest change.
    Undated(String),
}

/// A producer that has not synced its latest change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsynced {
    pub namespace: String,
    pub data: DataRef,
    pub producer: ResourceRef,
    pub kind: &'static str,
    pub changed: Timestamp,
    pub has_failed: bool,
    /// When a failure that it reported before the change will count, if it has reported nothing newer by then.
    pub fails_at: Option<Timestamp>,
    /// Why it may have synced after all. That may never clear, so it says nothing about the Pods of a later release.
    pub doubt: Option<Doubt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    NoSign,
    /// This expression of its declaration fails.
    Expression(&'static str),
}

/// Something of the Pod's that an installer can change, directly or through its producer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dependency {
    Data(DataRef),
    Resource(ResourceRef),
}

/// Every node that fits has an old copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocked {
    pub namespace: String,
    pub data: DataRef,
    pub recreated: bool,
    pub nodes: BTreeSet<String>,
    /// The node that is easiest to free, and the Pods that would have to go.
    pub easiest: String,
    pub pods: BTreeSet<String>,
}

impl Cause {
    pub fn holds(self, hold: Hold) -> Finding {
        Finding { cause: self, hold, since: None }
    }
}

impl Finding {
    pub fn since(self, since: Timestamp) -> Self {
        Self { since: Some(since), ..self }
    }

    pub fn reason(&self) -> Reason {
        match &self.cause {
            Cause::InvalidAnnotation(_) | Cause::Unlisted(_) | Cause::AwaitsOwner(_) => Reason::InvalidAnnotation,
            Cause::ResourceUnreadable { .. }
            | Cause::ProducerUnreadable { .. }
            | Cause::ProducersUnlisted(_)
            | Cause::RolloutUnreadable(_)
            | Cause::HelmUnreadable(_)
            | Cause::OutOfTime => Reason::ApiError,
            Cause::NotServed(_) => Reason::ObjectMissing,
            Cause::Resource(shortfall) => match shortfall.problem {
                ResourceProblem::Absent | ResourceProblem::Deleting => Reason::ObjectMissing,
                _ => Reason::ExpectationUnmet,
            },
            Cause::Producer(unsynced) if unsynced.has_failed => Reason::ProducerFailed,
            Cause::Producer(_) => Reason::ProducerPending,
            Cause::MayBeApplied { .. } | Cause::HelmUnread | Cause::HelmPending { .. } => Reason::ApplyInProgress,
            Cause::TooManyReferences => Reason::TooManyReferences,
            Cause::Unreadable { .. } | Cause::ServersUnknown(_) | Cause::CopiesUnknown(_) => Reason::ApiError,
            Cause::CacheBehind(_) | Cause::WatchBehind(_) | Cause::ServersSought => Reason::CacheBehind,
            Cause::StaleNodes(_)
            | Cause::NodesInDoubt(_)
            | Cause::RecentGap(_)
            | Cause::NodeLettingGo { .. }
            | Cause::SteeringRefused(_) => Reason::StaleNodes,
            Cause::Data { problem, .. } => match problem {
                Problem::InvalidName | Problem::Absent | Problem::Deleting => Reason::ObjectMissing,
                Problem::KeyMissing(_) | Problem::KeyEmpty(_) | Problem::KeyOnlyBinary(_) => Reason::KeyMissing,
                Problem::Placeholder(_) => Reason::Placeholder,
                Problem::Unmet(_) => Reason::ExpectationUnmet,
            },
        }
    }

    /// The Secret or ConfigMap that it is about.
    pub fn data(&self) -> Option<&DataRef> {
        match &self.cause {
            Cause::Unreadable { data, .. }
            | Cause::Data { data, .. }
            | Cause::CacheBehind(Lagging { data, .. })
            | Cause::WatchBehind(data)
            | Cause::NodeLettingGo { data, .. }
            | Cause::NodesInDoubt(data)
            | Cause::RecentGap(data) => Some(data),
            Cause::MayBeApplied { dependency: Dependency::Data(data), .. }
            | Cause::HelmPending { dependency: Dependency::Data(data), .. } => Some(data),
            Cause::Producer(unsynced) => Some(&unsynced.data),
            Cause::StaleNodes(blocked) => Some(&blocked.data),
            _ => None,
        }
    }

    /// Whether a Pod that goes in spite of it is unconfirmed. It is not for an object or a key that it requires, because
    /// the kubelet starts no container without that.
    pub fn leaves_unconfirmed(&self) -> bool {
        match &self.cause {
            Cause::TooManyReferences => false,
            // Its revision has had its migration, which a restart would wait for in vain.
            Cause::Resource(_) => self.hold != Hold::NotAtAll,
            Cause::Data { problem: Problem::Deleting | Problem::Placeholder(_), .. } => true,
            Cause::Data { places, .. } => {
                places.iter().any(|place| matches!(place, Place::WaitFor | Place::SubPath { .. }))
            }
            _ => true,
        }
    }

    pub fn problem(&self) -> Option<&Problem> {
        match &self.cause {
            Cause::Data { problem, .. } => Some(problem),
            _ => None,
        }
    }

    /// Whether a request failed, so that this says nothing about the object itself.
    pub fn is_failure(&self) -> bool {
        match &self.cause {
            Cause::CacheBehind(lagging) => matches!(lagging.lag, Lag::Silent | Lag::Refused(_)),
            _ => self.reason() == Reason::ApiError,
        }
    }

    /// Whether it says only that refgate has not finished looking, and nothing against the Pod.
    pub fn is_undecided(&self) -> bool {
        self.is_failure()
            || matches!(
                self.cause,
                Cause::HelmUnread | Cause::ServersSought | Cause::WatchBehind(_) | Cause::RecentGap(_)
            )
    }

    /// How it is listed in `refgate.dev/waived`. That is stored, so the form must not change.
    pub fn waiver(&self) -> String {
        let reason = self.reason().name();
        match (&self.cause, self.data()) {
            (Cause::Resource(shortfall), _) => format!("{reason} {}", shortfall.resource),
            (_, Some(data)) => format!("{reason} {data}"),
            (_, None) => reason.into(),
        }
    }
}

pub fn leading_reason(findings: &[Finding]) -> Option<Reason> {
    findings.iter().map(Finding::reason).min()
}

/// Leaves out what a correct first install looks like: an object or a key that a producer has yet to write.
pub fn without_first_syncs(findings: &[Finding]) -> Vec<&Finding> {
    let has = |data, reasons: &[Reason]| findings.iter().any(|it| it.data() == data && reasons.contains(&it.reason()));
    let is_first_sync =
        |data| has(data, &[Reason::ProducerPending]) && has(data, &[Reason::ObjectMissing, Reason::KeyMissing]);
    findings.iter().filter(|finding| !is_first_sync(finding.data())).collect()
}
