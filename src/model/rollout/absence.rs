//! What a Pod's absence costs. That one question decides how long it waits for anything that may never come.

use jiff::{SignedDuration, Timestamp};
use std::time::Duration;

/// A revision that was made this long before a producer changed may still belong to the same release.
pub const RELEASE_SPAN: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Absence {
    /// Something new does not happen yet, and what ran before goes on.
    Stall,
    /// Nothing serves in its place. This is also assumed of a Pod whose owner is of an unknown kind.
    #[default]
    Outage,
    /// There is less of something that has run, and that the release did not touch.
    Shortfall,
}

/// A ReplicaSet or a ControllerRevision.
#[derive(Clone, Copy, Debug, Default)]
pub struct Revision {
    /// When it was first made. Using it again does not move this, so the retry of a failed release is no rollback.
    pub made: Timestamp,
    /// It has Pods that run, or that its controller is bringing back.
    pub is_in_service: bool,
    pub has_run: bool,
}

/// A workload, as one of its Pods sees it.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    pub own: Revision,
    pub others: Vec<Revision>,
    /// Another revision is the workload's current one.
    pub is_superseded: bool,
    /// The rollout of the current revision is over.
    pub is_settled: bool,
    /// With this Pod, no more are down than the rollout may take.
    pub has_room: bool,
}

impl Lineage {
    pub fn absence(&self) -> Absence {
        let older_serves = self.older_serves();
        let is_rollback =
            self.others.iter().any(|other| !self.is_older(other) && (other.is_in_service || !self.is_settled));
        let is_first = !self.own.has_run && !self.others.iter().any(|other| other.has_run);
        if self.is_superseded {
            if self.own.has_run { Absence::Shortfall } else { Absence::Stall }
        } else if is_first || (older_serves && self.has_room) {
            Absence::Stall
        } else if self.own.has_run && !older_serves && !is_rollback {
            Absence::Shortfall
        } else {
            Absence::Outage
        }
    }

    pub fn older_serves(&self) -> bool {
        self.others.iter().any(|other| self.is_older(other) && other.is_in_service)
    }

    /// Times are in whole seconds. Of two revisions from the same second, the superseded one came first.
    fn is_older(&self, other: &Revision) -> bool {
        other.made < self.own.made || (other.made == self.own.made && !self.is_superseded)
    }

    /// When the oldest revision that serves was made.
    pub fn serving_since(&self) -> Option<Timestamp> {
        let serving =
            self.others.iter().chain([&self.own]).filter(|revision| revision.is_in_service && revision.has_run);
        serving.map(|revision| revision.made).min()
    }
}

/// All that the length of a Pod's waits depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standing {
    pub absence: Absence,
    /// When its revision became the current one.
    pub revised: Timestamp,
    pub has_run: bool,
    pub serving_since: Option<Timestamp>,
    /// When a Job or a bare Pod was made. It has no revisions to show what ran before.
    pub one_off: Option<Timestamp>,
    /// Since when the older revision has had too few Pods, which its controller is bringing back.
    pub recovering_since: Option<Timestamp>,
    /// Its StatefulSet has moved on to another revision, and cannot go on while this Pod is there.
    pub is_abandoned: bool,
}

impl Standing {
    /// What the Pod's absence costs while it waits for a change that was made at `changed`. Only a change that concerns
    /// its revision can be worth more than a moment.
    pub fn absence_for(&self, changed: Timestamp, created: Timestamp, timeout: Duration) -> Absence {
        // Correcting a producer that has failed must not take the Pods that wait for it out of the release.
        let came_with_it = self.revised >= changed.min(created) - RELEASE_SPAN;
        let is_concerned = match self.one_off {
            Some(made) => came_with_it && !self.has_run && made <= changed + timeout,
            None => (came_with_it || !self.has_run) && self.serving_since.is_none_or(|serving| serving <= changed),
        };
        if is_concerned { self.absence } else { Absence::Shortfall }
    }
}

#[cfg(test)]
mod tests {
    use super::{Absence::*, *};
    use crate::model::testing::at;

    /// The revisions from the oldest to the newest: `S` serves, `r` has run, `w` has Pods that have never run, and `n`
    /// has none and never ran. `own` is the Pod's among them. `state` has any of `superseded`, `settled` and `full`.
    fn lineage(revisions: &str, own: usize, state: &str) -> Lineage {
        let mut others = Vec::new();
        for (letter, second) in revisions.chars().zip(0..) {
            others.push(Revision {
                made: at(second),
                is_in_service: "Sw".contains(letter),
                has_run: "Sr".contains(letter),
            });
        }
        Lineage {
            own: others.remove(own),
            others,
            is_superseded: state.contains("superseded"),
            is_settled: state.contains("settled"),
            has_room: !state.contains("full"),
        }
    }

    #[test]
    fn each_kind_of_pod_has_its_cost() {
        for (name, revisions, own, state, want) in [
            ("a first revision", "w", 0, "full", Stall),
            ("a second one, where the first never ran", "ww", 1, "full", Stall),
            ("a rolling update", "Sw", 1, "", Stall),
            ("a later Pod of it", "SS", 1, "", Stall),
            ("a release over a stalled one", "Snw", 2, "", Stall),
            ("the retry of a failed release", "Swn", 1, "", Stall),
            ("a stalled revision that was given up", "Sw", 1, "superseded", Stall),
            ("Recreate, or a StatefulSet's only Pod", "rw", 1, "", Outage),
            ("a StatefulSet's second Pod", "Sw", 1, "full", Outage),
            ("a rollback", "rS", 0, "", Outage),
            ("a rollback under Recreate", "rr", 0, "", Outage),
            ("a rollback from a stalled release", "Sw", 0, "", Outage),
            ("a replacement long after a rollback", "Sr", 0, "settled", Shortfall),
            ("a replacement of the only Pod", "r", 0, "settled full", Shortfall),
            ("a scale-up", "rS", 1, "settled", Shortfall),
            ("a replacement beside a stalled rollout", "Sw", 0, "superseded full", Shortfall),
        ] {
            assert_eq!(lineage(revisions, own, state).absence(), want, "{name}");
        }
    }

    #[test]
    fn a_change_concerns_the_revisions_that_came_with_it_or_since_until_one_of_them_serves() {
        // The change is at second 1000.
        for (name, revised, created, has_run, serving, one_off, want) in [
            ("the same release", 950, 950, false, Some(0), None, Stall),
            ("a release of the next day", 90_000, 90_000, false, Some(0), None, Stall),
            ("a Pod made again after a correction", 100, 2000, false, Some(0), None, Stall),
            ("a rollout that was half done before", 100, 2000, true, Some(0), None, Shortfall),
            ("what serves has started on it already", 2000, 2000, false, Some(1500), None, Shortfall),
            ("a Job", 1500, 1500, false, None, Some(1500), Stall),
            ("a Job that waited before the correction", 100, 100, false, None, Some(100), Stall),
            ("a Job after the timeout", 1601, 1601, false, None, Some(1601), Shortfall),
            ("a later Pod of an earlier Job", 100, 1100, false, None, Some(100), Shortfall),
            ("a run of an unchanged CronJob", 100, 1100, false, None, Some(1100), Shortfall),
        ] {
            let standing = Standing {
                absence: Stall,
                revised: at(revised),
                has_run,
                serving_since: serving.map(at),
                one_off: one_off.map(at),
                ..Standing::default()
            };
            assert_eq!(standing.absence_for(at(1000), at(created), Duration::from_secs(600)), want, "{name}");
        }
    }
}
