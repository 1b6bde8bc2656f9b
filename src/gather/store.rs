//! Reads producers and the objects that they write, in the [`super::order`] that keeps the promise.

use super::{Checker, order::Freshness};
use crate::{
    cluster::{
        client::barrier::ReadBarrier,
        read::resources::{Producers, is_beyond_reach},
    },
    model::{
        ResourceRef,
        verdict::{
            case::Case,
            evidence::{Evidence, Observed},
            wait_for,
        },
    },
};
use futures::{StreamExt, stream};
use std::collections::BTreeSet;

/// One Pod leaves half of the connections to the others.
const READS_PER_CHECK: usize = 8;

impl Checker {
    /// Reads the Secrets and ConfigMaps. A producer that is still in the version that the watch showed is read beside
    /// them, which saves the usual Pod a round trip.
    pub(super) async fn pin(&self, freshness: &mut Freshness<'_>, case: Case<'_>, evidence: &mut Evidence) {
        let Case { namespace, needs, .. } = case;
        let Producers { found: mut known, failure } = self.resources.producers(namespace, needs).await;
        evidence.producers_unlisted = failure.map(|error| error.to_string()).or(evidence.producers_unlisted.take());
        known.retain(|producer| !evidence.resources.contains_key(&producer.name));
        let names = known.iter().map(|producer| &producer.name).chain(evidence.progress.awaited.keys());
        let names = names.filter(|name| !evidence.resources.contains_key(name)).cloned().collect::<BTreeSet<_>>();

        freshness.follow_sightings(&known);
        let (pins, ()) = tokio::join!(
            self.store.pin(namespace, &needs.objects, freshness.barrier),
            self.read_resources(case, &names, freshness.barrier, evidence),
        );
        freshness.take_pins(pins, &known, &names, evidence);
    }

    /// Reads objects of other kinds, and has the pins read again if there is any.
    pub(super) async fn read_first(
        &self,
        freshness: &mut Freshness<'_>,
        case: Case<'_>,
        names: Vec<ResourceRef>,
        evidence: &mut Evidence,
    ) {
        let names = BTreeSet::from_iter(names);
        self.read_resources(case, &names, freshness.barrier, evidence).await;
        freshness.follow_resources(&names, evidence);
    }

    /// Lists the producers, and reads everything again.
    pub(super) async fn read_afresh(&self, freshness: &mut Freshness<'_>, case: Case<'_>, evidence: &mut Evidence) {
        let Producers { found: listed, failure } = self.resources.list_producers(case.namespace, case.needs).await;
        let before = std::mem::take(&mut evidence.resources).into_keys();
        let names = listed.into_iter().map(|producer| producer.name).chain(before).collect();
        self.read_resources(case, &names, ReadBarrier::now(), evidence).await;
        evidence.progress.has_listed = failure.is_none();
        evidence.producers_unlisted = failure.map(|error| error.to_string());
        freshness.start_afresh(evidence);
    }

    async fn read_resources(
        &self,
        case: Case<'_>,
        names: &BTreeSet<ResourceRef>,
        barrier: ReadBarrier,
        evidence: &mut Evidence,
    ) {
        let reads = Vec::from_iter(names.iter().map(|name| self.resources.read(case.namespace, name, barrier)));
        let reads: Vec<_> = stream::iter(reads).buffered(READS_PER_CHECK).collect().await;
        let is_awaited = |name: &ResourceRef| wait_for::resolve(case).0.iter().any(|awaited| awaited.name == *name);
        for (name, read) in names.iter().zip(reads) {
            let read = match read {
                // A producer that refgate cannot read holds nothing. What a Pod has asked for is another matter.
                Err(error) if is_beyond_reach(&error) && !is_awaited(name) => Observed::Absent,
                other => other.into(),
            };
            if !name.of.namespaced && read.present().is_some() && evidence.namespace_labels.is_none() {
                evidence.namespace_labels = self.resources.namespace_labels(case.namespace).await;
            }
            if let Some(change) = read.present().and_then(|read| self.resources.change(case.namespace, name, read)) {
                evidence.changes.insert(name.clone(), change);
            }
            evidence.resources.insert(name.clone(), read);
        }
    }
}
