//! The facts about one name of a Secret or ConfigMap, and which nodes they make stale.

use crate::model::stale::{
    chain::{self, Stale, Stay},
    history::{Incarnation, Mark, Stored, Uid},
    holder::{NodeWas, Trace},
    loss::{Loss, Lost},
    sighting::{FORCE_DELETED_LINGERS, Sighting, end_of_second},
};
use jiff::{SignedDuration, Timestamp};
use std::collections::{BTreeMap, HashSet};

/// A loss is kept for this long, for the Pods that a late watch may yet bring. The last deletion is kept for good.
const LOSS_LIFETIME: SignedDuration = SignedDuration::from_secs(60);
const MOST_LOSSES: usize = 8;
/// A link that has ended is kept for the same reason.
const LINK_LIFETIME: SignedDuration = SignedDuration::from_mins(30);

#[derive(Default)]
pub struct NameFacts {
    /// What was last seen under the name.
    pub latest: Option<Stored>,
    /// The oldest first.
    pub losses: Vec<Loss>,
    /// By node. Each stands for a chain of Pods that are no longer known one by one: forgotten, or from the ledger.
    pub links: Vec<(String, Stale)>,
    /// The ledger's word of Pods that have left the API.
    pub strangers: BTreeMap<Uid, Stranger>,
    /// No node was stale at the last fold, and no news since can have changed that. The Pods then need no look.
    pub is_quiet: bool,
    pub touched: Timestamp,
}

pub struct Stranger {
    pub node: String,
    /// When the ledger told of it, unless a mark covers it. Any earlier loss would have left such a mark.
    pub since: Timestamp,
    pub until: Timestamp,
}

impl NameFacts {
    pub fn latest_object(&self) -> Option<&Incarnation> {
        self.latest.as_ref()?.object()
    }

    pub fn last_deletion(&self) -> Option<&Loss> {
        self.losses.iter().rfind(|loss| loss.deleted().is_some())
    }

    pub fn lose(&mut self, how: Lost, seen: Timestamp) {
        self.losses.push(Loss { seen, how });
        self.is_quiet = false;
    }

    pub fn note_pod(&mut self, pod: &Sighting, trace: &Trace) {
        let may_continue_a_link = self.links.iter().any(|(_, link)| pod.since < link.until);
        self.is_quiet &= !may_continue_a_link && self.stay_of(pod, trace).has_copy.is_none();
    }

    /// The last time for which each node had an old copy, which may be over. `strangers` are those of
    /// [`NameFacts::strangers`] that are not among the `pods`.
    pub fn stale_nodes(&self, pods: &[(&Sighting, &Trace)], strangers: &[&Stranger]) -> BTreeMap<String, Stale> {
        let mut stays: Vec<(&str, Stay<'_>)> = Vec::new();
        for stranger in strangers {
            stays.push((&stranger.node, self.stay_of_stranger(stranger)));
        }
        for (pod, trace) in pods {
            stays.push((&pod.holder.node, self.stay_of(pod, trace)));
        }
        for (node, link) in &self.links {
            stays.push((node, stay_of_link(link)));
        }
        let suspects: HashSet<_> =
            stays.iter().filter(|(_, stay)| stay.has_copy.is_some()).map(|(node, _)| *node).collect();
        let mut by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (node, stay) in stays.into_iter().filter(|(node, _)| suspects.contains(node)) {
            by_node.entry(node).or_default().push(stay);
        }
        by_node.into_iter().filter_map(|(node, stays)| Some((node.into(), chain::last_stale(stays)?))).collect()
    }

    fn stay_of<'a>(&self, pod: &'a Sighting, trace: &Trace) -> Stay<'a> {
        let stay = pod.stay();
        let has_copy = self.losses.iter().filter_map(|loss| loss.left_copy_with(&stay, &pod.holder, trace)).max();
        let knew_all = self.losses.iter().all(|loss| loss.precedes_check(&pod.holder, trace));
        Stay { has_copy, found_clean: knew_all && trace.node_was() == NodeWas::Clean, ..stay }
    }

    fn stay_of_stranger(&self, &Stranger { since, until, .. }: &Stranger) -> Stay<'static> {
        let was_hit = |loss: &Loss| loss.is_of_immutable() && (since..until).contains(&loss.seen);
        Stay {
            since,
            until,
            runs_until: until.saturating_sub(FORCE_DELETED_LINGERS).unwrap_or(until),
            was_seen_to_end: true,
            has_copy: self.losses.iter().any(was_hit).then_some(true),
            ..Stay::default()
        }
    }

    /// Puts what all the facts come to in the place of the links, so that other facts can be forgotten.
    pub fn fold(&mut self, stale: BTreeMap<String, Stale>, now: Timestamp) {
        self.is_quiet = stale.values().all(|stale| stale.until <= now);
        let mut known_until: BTreeMap<String, Timestamp> = BTreeMap::new();
        for (node, link) in std::mem::take(&mut self.links) {
            let until = known_until.entry(node).or_insert(now);
            *until = link.until.max(*until);
        }
        for (node, Stale { mark, until }) in stale {
            // The Pods that are still known speak for the time to come.
            let until = until.min(known_until.get(&node).copied().unwrap_or(now));
            if now < until + LINK_LIFETIME {
                self.links.push((node, Stale { mark, until }));
            }
        }
        self.strangers.retain(|_, stranger| stranger.until > now);
        while let Some(index) = self.spent_loss(now) {
            self.losses.remove(index);
        }
    }

    /// Whether something has run out between these two times, so that it is time to fold.
    pub fn has_aged(&self, since: Timestamp, now: Timestamp) -> bool {
        let has_ended = |until| (since < until && until <= now) || until + LINK_LIFETIME <= now;
        self.links.iter().any(|(_, link)| has_ended(link.until))
            || self.strangers.values().any(|stranger| stranger.until <= now)
            || self.spent_loss(now).is_some()
    }

    fn spent_loss(&self, now: Timestamp) -> Option<usize> {
        let last_deletion = self.losses.iter().rposition(|loss| loss.deleted().is_some());
        // A Pod's record clears a link only if it is newer than the last loss.
        let last = self.losses.len().checked_sub(1).filter(|_| !self.links.is_empty());
        let oldest = (0..self.losses.len()).find(|index| ![last_deletion, last].contains(&Some(*index)))?;
        (self.losses.len() > MOST_LOSSES || self.losses[oldest].seen + LOSS_LIFETIME <= now).then_some(oldest)
    }
}

fn stay_of_link(Stale { mark: Mark { certain, through }, until }: &Stale) -> Stay<'static> {
    Stay { since: end_of_second(*through), until: *until, bound: *through, has_copy: Some(*certain), ..Stay::default() }
}
