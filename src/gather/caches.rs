//! Asks each API server whether its cache has reached the pins.

use super::{Check, Checker};
use crate::{
    cluster::{
        client::barrier::ReadBarrier,
        servers::cache::{NotReached, Server},
    },
    model::{
        DataRef, Facts, Kind,
        verdict::evidence::{Coverage, Lag, Lagging, Observed, Pins},
    },
};
use futures::future::join_all;
use std::sync::Arc;

impl Checker {
    /// Each server whose cache would give a kubelet something older than the pins.
    pub(super) async fn probe(&self, check: Check<'_>, pins: &Pins) -> (Observed<Vec<Lagging>>, Coverage) {
        // Positions are ordered, so the newest pin of a kind stands for all of that kind.
        let newest = Kind::ALL.into_iter().filter_map(|kind| {
            let present = pins.known().filter(|(data, facts)| data.kind == kind && facts.is_some());
            present.max_by_key(|(_, facts)| facts.map(|facts| &facts.version))
        });
        let absent = pins.known().filter(|(data, facts)| facts.is_none() && data.can_exist());
        let targets: Vec<_> = newest.chain(absent).collect();
        let Some((servers, coverage)) = self.servers.to_probe() else {
            return (Observed::Failed("their EndpointSlice or their Leases have not been read".into()), Coverage::Full);
        };
        let pairs = servers.iter().flat_map(|server| targets.iter().map(move |target| (server, *target)));
        let probes: Vec<_> = pairs.map(|(server, (data, facts))| self.probe_one(check, server, data, facts)).collect();
        (Observed::Present(join_all(probes).await.into_iter().flatten().collect()), coverage)
    }

    async fn probe_one(
        &self,
        check: Check<'_>,
        server: &Arc<Server>,
        data: &DataRef,
        facts: Option<&Facts>,
    ) -> Option<Lagging> {
        let result = match facts {
            Some(facts) => server.reach(check.namespace, data, &facts.version, check.barrier, check.patience).await,
            None => self.probe_absence(check, server, data).await,
        };
        let lag = match result.err()? {
            NotReached::Behind if facts.is_some() => Lag::LacksVersion,
            NotReached::Behind => Lag::HasDeletedObject,
            NotReached::Failed(error) if error.is_unanswered() => Lag::Silent,
            NotReached::Failed(error) => Lag::Refused(error.to_string()),
        };
        Some(Lagging { data: data.clone(), server: server.name.clone(), lag })
    }

    async fn probe_absence(&self, check: Check<'_>, server: &Arc<Server>, data: &DataRef) -> Result<(), NotReached> {
        // A cache from before the object was created shows it absent too, and will go on to show it.
        if let Some(deleted) = self.store.deleted_at(check.namespace, data) {
            server.reach(check.namespace, data, &deleted, check.barrier, check.patience).await?;
        }
        let view = server.view(check.namespace, data, check.barrier).await.map_err(NotReached::Failed)?;
        let Some(cached) = view.object else { return Ok(()) };
        // What is stored now was created after the pin, so a cache that has it is ahead, not behind. The check's own
        // barrier would admit the very read that found it absent.
        let stored = self.store.read(check.namespace, data, Vec::new(), ReadBarrier::now()).await;
        if stored.map_err(NotReached::Failed)?.is_some_and(|facts| facts.uid == cached.uid) {
            return Ok(());
        }
        server.request(check.namespace, data, &view.position.next());
        Err(NotReached::Behind)
    }
}
