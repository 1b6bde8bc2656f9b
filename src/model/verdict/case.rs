//! What a check is about, and how long it has been going on.

use crate::model::{
    Finding, Hold, Needs, Policy,
    needs::{catalog::Catalog, origin::Origin, policy::OnTimeout},
};
use jiff::Timestamp;
use std::{ops::Range, time::Duration};

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub namespace: &'a str,
    pub needs: &'a Needs,
    pub origin: &'a Origin,
    pub policy: Policy,
    pub catalog: &'a Catalog,
    /// For what is not stored yet, this is the present.
    pub created: Timestamp,
    pub age: Duration,
    /// When refgate or the API was down. The periods do not overlap.
    pub downtime: &'a [Range<Timestamp>],
    /// False for a Job, and for a Pod that has its node already.
    pub will_be_scheduled: bool,
    /// False in the webhook, which must answer at once. It gates a Pod whose check needs a slow step.
    pub has_time: bool,
}

impl Case<'_> {
    pub fn now(&self) -> Timestamp {
        self.created + self.age
    }

    /// How much longer the finding holds. `None` is without limit.
    pub fn time_left(&self, finding: &Finding) -> Option<Duration> {
        let length = self.policy.length(finding.hold)?;
        let until_timeout = self.policy.timeout.saturating_sub(self.age);
        if finding.hold >= Hold::Timeout {
            return Some(until_timeout);
        }
        let left = length.saturating_sub(self.uptime_since(finding.since.unwrap_or(self.created)));
        Some(if self.policy.on_timeout == OnTimeout::Release { left.min(until_timeout) } else { left })
    }

    pub fn is_held_by(&self, finding: &Finding) -> bool {
        self.time_left(finding) != Some(Duration::ZERO) && !self.needs.directives.waived.contains(&finding.waiver())
    }

    /// Whether a wait that began at `since` had lasted as long as `hold` before the Pod was created.
    pub fn came_after(&self, hold: Hold, since: Timestamp) -> bool {
        !self.policy.holds(hold, between(since, self.created))
    }

    /// A producer can do nothing while the cluster is down, so that time is not held against it.
    fn uptime_since(&self, since: Timestamp) -> Duration {
        let now = self.now();
        let down = self.downtime.iter().map(|down| between(down.start.max(since), down.end.min(now)));
        between(since, now).saturating_sub(down.sum())
    }
}

fn between(from: Timestamp, to: Timestamp) -> Duration {
    to.duration_since(from).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        testing::{at, case},
        verdict::finding::Cause,
    };

    #[test]
    fn time_in_which_something_was_down_counts_towards_the_timeout_and_towards_no_shorter_limit() {
        // The Pod was created at second 1000, and is 70 s old.
        for (hold, since, down, on_timeout, want) in [
            (Hold::Brief, 1000, 0..0, OnTimeout::Safe, 0),
            (Hold::Brief, 1000, 1002..1060, OnTimeout::Safe, 48),
            (Hold::Brief, 940, 941..1050, OnTimeout::Safe, 39),
            (Hold::Brief, 1000, 900..990, OnTimeout::Safe, 0),
            (Hold::Brief, 1000, 1002..1060, OnTimeout::Release, 10),
            (Hold::Grace, 1065, 0..0, OnTimeout::Safe, 5),
            (Hold::Timeout, 1000, 1002..1060, OnTimeout::Safe, 10),
        ] {
            let (needs, downtime) = (Needs::default(), [at(down.start)..at(down.end)]);
            let policy = Policy { on_timeout, timeout: Duration::from_secs(80), ..Policy::default() };
            let case = Case { policy, age: Duration::from_secs(70), downtime: &downtime, ..case(&needs) };
            let finding = Cause::ServersSought.holds(hold).since(at(since));
            assert_eq!(case.time_left(&finding), Some(Duration::from_secs(want)), "{hold:?} {since} {down:?}");
        }
    }
}
