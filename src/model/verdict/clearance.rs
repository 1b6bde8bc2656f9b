//! What goes with a release: the record, the nodes to keep the Pod off, and what it goes in spite of.

use crate::model::{
    Finding, Hold, Record,
    needs::policy::StaleNodeAction,
    stale::steer::{Exclusion, StaleObject},
    verdict::{
        case::Case,
        evidence::{Coverage, Evidence, Observed},
        finding::Cause,
    },
    wire::record::Pin,
};
use std::collections::BTreeSet;

#[derive(Clone, Debug)]
pub struct Clearance {
    /// Without the stale nodes and what is unmet, which [`Clearance::record`] adds.
    pinned: Record,
    /// The objects that some node has an old copy of.
    pub stale: Vec<StaleObject>,
    /// The nodes to keep the Pod off.
    pub avoid: BTreeSet<String>,
    pub exclusion: Exclusion,
    /// Findings that no longer hold because their time is up.
    pub waived: Vec<Finding>,
}

/// What a check has found out about the nodes.
#[derive(Default)]
pub struct NodeVerdict {
    pub stale: Vec<StaleObject>,
    pub avoid: BTreeSet<String>,
    /// There may be stale nodes that it does not know of.
    pub is_unsure: bool,
}

impl Clearance {
    pub fn new(case: Case<'_>, evidence: &Evidence, nodes: NodeVerdict, waived: Vec<Finding>) -> Self {
        let mut pinned = Record::new(nodes.is_unsure);
        for (data, facts) in evidence.pins.known() {
            let pin = facts.map(|facts| Pin::new(facts.uid.clone(), facts.version.clone(), facts.immutable));
            pinned.objects.insert(data.to_string(), pin);
        }
        let has_looked = case.will_be_scheduled && case.policy.stale_nodes != StaleNodeAction::Off;
        pinned.nodes_checked = has_looked && !matches!(evidence.copies, Observed::NotAsked);
        pinned.partial = evidence.coverage != Coverage::Full;
        let exclusion = Exclusion::choose(&nodes.avoid, case.policy.node_label, evidence.nodes.present());
        Self { pinned, stale: nodes.stale, avoid: nodes.avoid, exclusion, waived }
    }

    pub fn record(&self) -> Record {
        let mut record = self.pinned.clone();
        record.incomplete |= !self.waived.is_empty();
        record.note_unmet(self.waived.iter().filter(|finding| finding.leaves_unconfirmed()).map(Finding::waiver));
        record.steered = matches!(self.exclusion, Exclusion::ByLabel { .. });
        for StaleObject { data, nodes, .. } in &self.stale {
            // A Pod that lands on one of these counts as proof, so a doubtful node is listed only if it cannot.
            let listed = nodes.iter().filter(|(name, node)| node.certain || self.avoid.contains(*name));
            let listed = record.note_stale(data, listed.map(|(name, _)| name));
            record.nodes_checked &= nodes.keys().all(|name| self.avoid.contains(name) || listed.contains(name));
        }
        record
    }

    /// The same release without the node affinity, which the API has refused.
    pub fn unsteered(&self, refusal: String) -> Self {
        let mut waived = self.waived.clone();
        waived.push(Cause::SteeringRefused(refusal).holds(Hold::NotAtAll));
        Self { avoid: BTreeSet::new(), exclusion: Exclusion::ByName { has_karpenter: false }, waived, ..self.clone() }
    }
}
