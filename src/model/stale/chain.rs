//! Whether one node has an old copy of one object, going by the stays of the Pods that name it there.
//!
//! ```text
//!            the object is deleted
//!                     │
//! Pod A   ────────────┼──────╌╌                 ╌╌ its kubelet may not have let go yet
//! Pod B               │    ─────────╌╌
//! Pod C               │                   ──────
//!         └──── one chain: stale ────┘    └ clean
//! ```
//!
//! Stays that overlap form a chain, and the kubelet keeps its copy for the whole of it.

use crate::model::{Version, stale::history::Mark};
use jiff::Timestamp;

/// A time for which a kubelet may have counted the object as in use.
#[derive(Default)]
pub struct Stay<'a> {
    pub since: Timestamp,
    /// When the kubelet will have let go for certain.
    pub until: Timestamp,
    /// How long the Pod is known to be on the node: for ever while it is in the API, and then for the rest of a grace
    /// period that a forced deletion did not wait for.
    pub runs_until: Timestamp,
    /// False where `until` only says when it was missed. It may then have been gone before the next Pod came.
    pub was_seen_to_end: bool,
    /// The first and the last version at which the Pod was seen. They show which Pods have met, however late the news.
    pub versions: Option<(&'a Version, &'a Version)>,
    /// What [`Mark::through`] must reach to cover it.
    pub bound: Timestamp,
    /// Set if it has the old copy for a reason of its own, and then true if that is certain.
    pub has_copy: Option<bool>,
    /// Its own check knew of every deletion so far, and found the node clean.
    pub found_clean: bool,
}

/// The last time for which a node had an old copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stale {
    pub mark: Mark,
    pub until: Timestamp,
}

/// Of stays that begin together, those that say the node is stale must come last.
pub fn last_stale(mut stays: Vec<Stay<'_>>) -> Option<Stale> {
    stays.sort_by_key(|stay| stay.since);
    let mut last = None;
    let mut chain = Chain::default();
    for stay in &stays {
        if !chain.reaches(stay) {
            chain.until = chain.until.min(stay.since);
            last = chain.stale().or(last);
            chain = Chain::default();
        }
        chain.add(stay);
    }
    chain.stale().or(last)
}

#[derive(Default)]
struct Chain<'a> {
    until: Timestamp,
    /// The same, by the stays that were seen to end.
    surely_until: Timestamp,
    runs_until: Timestamp,
    last_version: Option<&'a Version>,
    through: Timestamp,
    has_copy: Option<bool>,
}

impl<'a> Chain<'a> {
    fn has_met(&self, stay: &Stay<'_>) -> bool {
        stay.since < self.runs_until || stay.versions.is_some_and(|(first, _)| self.last_version > Some(first))
    }

    /// Each replica counts a kubelet's last seconds from when it saw a Pod go. The one that released the next Pod may
    /// have been done sooner, so that Pod's record counts for more than the seconds do.
    fn reaches(&self, stay: &Stay<'_>) -> bool {
        self.has_met(stay) || (stay.since < self.until && !stay.found_clean)
    }

    fn add(&mut self, stay: &Stay<'a>) {
        let is_sure_link = self.has_met(stay) || stay.since < self.surely_until;
        let inherited = self.has_copy.map(|certain| certain && is_sure_link);
        self.has_copy = inherited.max(stay.has_copy);
        self.until = self.until.max(stay.until);
        if stay.was_seen_to_end {
            self.surely_until = self.surely_until.max(stay.until);
        }
        self.runs_until = self.runs_until.max(stay.runs_until);
        self.last_version = self.last_version.max(stay.versions.map(|(_, last)| last));
        self.through = self.through.max(stay.bound);
    }

    fn stale(&self) -> Option<Stale> {
        Some(Stale { mark: Mark { certain: self.has_copy?, through: self.through }, until: self.until })
    }
}
