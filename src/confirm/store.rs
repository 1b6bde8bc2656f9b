//! Reads producers and the objects that they write, in an order that cannot pair an old Secret with a new status.
//!
//! A producer writes its target before its status. So a pin counts only if its read began after the producer was known
//! to be in the state that the check goes by.

use super::{Check, Checker};
use crate::{
    cluster::{
        client::barrier::ReadBarrier,
        read::resources::{Producers, is_beyond_reach},
    },
    model::{
        ResourceRef,
        verdict::{
            case::Case,
            evidence::{Evidence, Observed, Pins},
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
    pub(super) async fn pin(&self, check: &mut Check<'_>, case: Case<'_>, evidence: &mut Evidence) {
        let Check { namespace, needs, .. } = *check;
        let Producers { found: mut known, failure } = self.resources.producers(namespace, needs).await;
        evidence.producers_unlisted = failure.map(|error| error.to_string()).or(evidence.producers_unlisted.take());
        known.retain(|producer| !evidence.resources.contains_key(&producer.name));
        let names = known.iter().map(|producer| &producer.name).chain(evidence.progress.awaited.keys());
        let names = names.filter(|name| !evidence.resources.contains_key(name)).cloned().collect::<BTreeSet<_>>();

        check.barrier = known.iter().fold(check.barrier, |barrier, producer| barrier.and_after(producer.seen));
        let (pins, ()) = tokio::join!(
            self.store.pin(namespace, &needs.objects, check.barrier),
            self.read_resources(case, &names, check.barrier, evidence),
        );
        let has_moved = |name: &ResourceRef| {
            let seen =
                known.iter().find(|producer| producer.name == *name).and_then(|producer| producer.version.as_ref());
            evidence.resource(name).present().is_some_and(|read| read.metadata.resource_version.as_ref() != seen)
        };
        if names.iter().any(has_moved) {
            return unpin(check, evidence);
        }
        evidence.pins = pins;
        check.earlier.inspect(|earlier| evidence.pins.keep_earlier(earlier));
    }

    /// Reads objects of other kinds, and has the pins read again if there is any.
    pub(super) async fn read_first(
        &self,
        check: &mut Check<'_>,
        case: Case<'_>,
        names: Vec<ResourceRef>,
        evidence: &mut Evidence,
    ) {
        let names = BTreeSet::from_iter(names);
        self.read_resources(case, &names, check.barrier, evidence).await;
        if names.iter().any(|name| evidence.resource(name).present().is_some()) {
            unpin(check, evidence);
        }
    }

    /// Once an installer has finished, nothing that was read while it was at work will do.
    pub(super) async fn read_afresh(&self, check: &mut Check<'_>, case: Case<'_>, evidence: &mut Evidence) {
        let Producers { found: listed, failure } = self.resources.list_producers(check.namespace, check.needs).await;
        let before = std::mem::take(&mut evidence.resources).into_keys();
        let names = listed.into_iter().map(|producer| producer.name).chain(before).collect();
        self.read_resources(case, &names, ReadBarrier::now(), evidence).await;
        evidence.progress.has_listed = failure.is_none();
        evidence.producers_unlisted = failure.map(|error| error.to_string());
        check.earlier = None;
        unpin(check, evidence);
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

/// Has the objects read again, in reads that begin after everything that the check has seen so far.
fn unpin(check: &mut Check<'_>, evidence: &mut Evidence) {
    (check.barrier, evidence.pins) = (ReadBarrier::now(), Pins::default());
}
