//! Runs the check that the webhook, the controller and the commands share.
//!
//! This file has no rules. It gathers each stage that [`decide`] asks for, through `cluster`, until there is a verdict.

use crate::{
    cluster::{
        Api,
        client::{barrier::ReadBarrier, clock::Clock, watch::Change},
        read::{data::Store, holders::Holders, nodes::Nodes},
        scope::Scope,
        servers::{
            cache::{Server, Unconfirmed},
            discovery::Servers,
        },
    },
    model::{
        DataRef, Facts, Kind, Needs, Policy,
        check::{
            decide::{Case, Stage, Step, Verdict, decide},
            evidence::{Evidence, Lag, Lagging, Observed, Pins},
            placement::Placement,
        },
    },
};
use futures::future::join_all;
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};

pub struct Checker {
    pub store: Arc<Store>,
    pub servers: Arc<Servers>,
    pub holders: Arc<Holders>,
    /// The installation's settings.
    pub install: Policy,
    nodes: Nodes,
    clock: Clock,
}

#[derive(Clone, Copy)]
pub struct Check<'a> {
    pub namespace: &'a str,
    pub needs: &'a Needs,
    /// `None` for what will not be scheduled: a Job, or a Pod that has its node.
    pub placement: Option<&'a Placement>,
    /// `None` for what is not stored yet.
    pub created: Option<Timestamp>,
    pub barrier: ReadBarrier,
    /// How long to wait for a cache before reporting that it is behind.
    pub patience: Duration,
    /// The pins that an earlier check of the same Pod found a cache to be behind.
    pub earlier: Option<&'a Pins>,
}

/// A verdict, and what it rests on.
pub struct Checked {
    pub verdict: Verdict,
    pub pins: Pins,
    pub policy: Policy,
    pub age: Duration,
}

impl Checker {
    pub fn new(api: Api, servers: Servers, install: Policy) -> Self {
        let store = Arc::new(Store::new(api.clone()));
        let holders = Arc::new(Holders::new(api.clone(), store.clone()));
        Self { store, servers: servers.into(), holders, install, clock: api.clock.clone(), nodes: Nodes::new(api) }
    }

    /// Takes an item from the watch of Secrets or of ConfigMaps.
    pub fn note_change(&self, scope: &Scope, kind: Kind, change: &Change) {
        if let Change::Object { namespace, name, version: Some(version), deleted: true, .. } = change {
            self.store.note_deleted(namespace, &DataRef::new(kind, name), version.clone());
        }
        self.holders.object_changed(&self.servers, scope, kind, change);
    }

    pub async fn check(&self, check: Check<'_>) -> Checked {
        let Check { namespace, needs, placement, barrier, .. } = check;
        let policy = Policy::resolve(self.install, needs.directives.overrides);
        let mut evidence = Evidence::default();
        loop {
            let age = check.created.and_then(|created| self.clock.now().duration_since(created).try_into().ok());
            let (age, will_be_scheduled) = (age.unwrap_or_default(), placement.is_some());
            match decide(Case { namespace, needs, policy, age, will_be_scheduled }, &evidence) {
                Step::Done(verdict) => return Checked { verdict, pins: evidence.pins, policy, age },
                Step::Gather(Stage::Pins) => {
                    evidence.pins = self.store.pin(namespace, &needs.objects, barrier).await;
                    check.earlier.inspect(|earlier| evidence.pins.keep_earlier(earlier));
                }
                Step::Gather(Stage::Caches) => evidence.caches = self.probe(check, &evidence.pins).await,
                Step::Gather(Stage::Copies) => {
                    let cached = evidence.pins.known().filter(|(data, _)| needs.is_cached_by_kubelet(data));
                    evidence.copies =
                        self.holders.old_copies(namespace, cached.collect(), check.patience).await.map(Some).into();
                }
                Step::Gather(Stage::Nodes) => {
                    let anywhere = Placement::default();
                    evidence.nodes =
                        self.nodes.fitting(namespace, placement.unwrap_or(&anywhere), barrier).await.map(Some).into();
                }
            }
        }
    }

    /// Each server whose cache would give a kubelet something older than the pins.
    async fn probe(&self, check: Check<'_>, pins: &Pins) -> Observed<Vec<Lagging>> {
        // Positions are ordered, so the newest pin of a kind stands for all of that kind.
        let newest = Kind::ALL.into_iter().filter_map(|kind| {
            let present = pins.known().filter(|(data, facts)| data.kind == kind && facts.is_some());
            present.max_by_key(|(_, facts)| facts.map(|facts| &facts.version))
        });
        let absent = pins.known().filter(|(data, facts)| facts.is_none() && data.can_exist());
        let targets: Vec<_> = newest.chain(absent).collect();
        let Some(servers) = self.servers.to_probe() else {
            return Observed::Failed("the EndpointSlice default/kubernetes has not been read".into());
        };
        let pairs = servers.iter().flat_map(|server| targets.iter().map(move |target| (server, *target)));
        let probes: Vec<_> = pairs.map(|(server, (data, facts))| self.probe_one(check, server, data, facts)).collect();
        Observed::Present(join_all(probes).await.into_iter().flatten().collect())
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
            Unconfirmed::Behind if facts.is_some() => Lag::LacksVersion,
            Unconfirmed::Behind => Lag::HasDeletedObject,
            Unconfirmed::Failed(error) if error.is_unanswered() => Lag::Silent,
            Unconfirmed::Failed(error) => Lag::Refused(error.to_string()),
        };
        Some(Lagging { data: data.clone(), server: server.name.clone(), lag })
    }

    async fn probe_absence(&self, check: Check<'_>, server: &Arc<Server>, data: &DataRef) -> Result<(), Unconfirmed> {
        // A cache from before the object was created shows it absent too, and will go on to show it.
        if let Some(deleted) = self.store.deleted_at(check.namespace, data) {
            server.reach(check.namespace, data, &deleted, check.barrier, check.patience).await?;
        }
        let view = server.view(check.namespace, data, check.barrier).await.map_err(Unconfirmed::Failed)?;
        let Some(cached) = view.object else { return Ok(()) };
        // What is stored now was created after the pin, so a cache that has it is ahead, not behind. The check's own
        // barrier would admit the very read that found it absent.
        let stored = self.store.read(check.namespace, data, Vec::new(), ReadBarrier::now()).await;
        if stored.map_err(Unconfirmed::Failed)?.is_some_and(|facts| facts.uid == cached.uid) {
            return Ok(());
        }
        server.request(check.namespace, data, &view.position.next());
        Err(Unconfirmed::Behind)
    }
}
