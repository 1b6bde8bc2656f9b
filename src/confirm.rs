//! The one check that the webhook, the controller and the commands share: pin, probe, look for stale nodes.

use crate::{
    cluster::{
        Api, Error,
        read::{data::Store, holders::Holders, nodes::Nodes},
        servers::{
            cache::{Server, Unconfirmed},
            discovery::Servers,
        },
    },
    model::{
        DataRef, Facts, Finding, Hold, Kind, Needs, Policy, Reason, Record, Version,
        check::{
            data::judge,
            facts::Observed,
            placement::Placement,
            stale::{StaleNodeAction, Staleness, Steering, steer},
        },
        hold::workload::Clearance,
        needs::Need,
    },
};
use futures::{StreamExt, future::join_all, stream};
use std::{collections::BTreeSet, fmt::Display, sync::Arc, time::Duration};
use tokio::time::Instant;

/// One Pod with many references leaves half of the store's connections to the others.
const READS_PER_CHECK: usize = 8;

pub struct Checker {
    store: Store,
    nodes: Nodes,
    pub servers: Arc<Servers>,
    pub holders: Arc<Holders>,
    pub defaults: Policy,
    pub stale_nodes: StaleNodeAction,
}

#[derive(Clone, Copy)]
pub struct Check<'a> {
    pub namespace: &'a str,
    pub needs: &'a Needs,
    /// `None` for a Job, which goes to no node.
    pub placement: Option<&'a Placement>,
    pub age: Duration,
    /// Only reads that begin after this count. The promise rests on its not being before the creation request.
    pub fresh: Instant,
    /// How long to wait for a cache before reporting that it is behind.
    pub patience: Duration,
}

/// A new object that a check is about to read, and will most likely pass with.
pub struct Arrival {
    pub namespace: String,
    pub object: DataRef,
    pub version: Version,
    /// Whether the check will look for nodes with a stale copy of it.
    pub for_a_kubelet: bool,
}

/// One pass over the store.
#[derive(Debug)]
pub struct Pins {
    pub observed: Observed,
    pub findings: Vec<Finding>,
}

pub enum Verdict {
    /// With `pins` where a cache is behind them. Pass them back, or a Secret that keeps changing starves the Pod.
    Hold { findings: Vec<Finding>, pins: Option<Arc<Pins>> },
    /// `stale` describes each object that some node holds an old copy of.
    Release { clearance: Clearance, stale: Vec<String> },
}

impl Checker {
    pub fn new(api: Api, servers: Servers, defaults: Policy, stale_nodes: StaleNodeAction) -> Self {
        Self {
            store: Store::new(api.clone()),
            nodes: Nodes::new(api.clone()),
            holders: Holders::new(api).into(),
            servers: servers.into(),
            defaults,
            stale_nodes,
        }
    }

    /// Takes what a watch saw being deleted. It only ever adds to what a check can tell.
    pub fn note_deleted(&self, namespace: &str, object: &DataRef, version: Option<Version>, json: &[u8]) {
        if let Some(version) = version {
            self.store.note_deleted(namespace, object, version);
        }
        self.holders.note_deleted(namespace, object, json);
    }

    /// Starts the requests that follow the read of a new object, so that they run beside it. A check takes their
    /// answers by its usual rules, or asks again.
    pub fn anticipate(&self, Arrival { namespace, object, version, for_a_kubelet }: &Arrival) {
        for server in self.servers.to_probe().into_iter().flatten() {
            server.request(namespace, object, version);
        }
        if *for_a_kubelet && self.stale_nodes != StaleNodeAction::Off {
            self.holders.start_listing(namespace);
        }
    }

    pub async fn check(&self, check: Check<'_>, pins: Option<Arc<Pins>>) -> Verdict {
        let policy = check.needs.directives.policy(self.defaults);
        let any_holds = |findings: &[Finding]| findings.iter().any(|finding| policy.holds(finding.hold, check.age));
        let pins = match pins {
            Some(pins) => pins,
            None => Arc::new(self.pin(check.namespace, check.needs, check.fresh).await),
        };
        let mut findings = pins.findings.clone();
        if any_holds(&findings) {
            return Verdict::Hold { findings, pins: None };
        }
        let (lagging, stale) = tokio::join!(self.probe(check, &pins.observed), self.find_stale(check, &pins.observed));
        let keep_pins = !lagging.is_empty();
        findings.extend(lagging);
        let (stale, Steering { avoid, blocked }) = stale.unwrap_or_else(|error| {
            findings.push(failure("cannot look for nodes with a stale copy", error));
            Default::default()
        });
        findings.extend(blocked);
        if any_holds(&findings) {
            return Verdict::Hold { findings, pins: keep_pins.then_some(pins) };
        }
        let mut record = Record::of(&pins.observed, !findings.is_empty());
        for (object, staleness) in &stale {
            // A Pod that lands on one of these counts as proof, so a doubtful node is listed only if it cannot.
            let avoided = staleness.nodes.keys().filter(|node| avoid.contains(*node));
            record.note_stale(object, staleness.certain().chain(avoided).collect::<BTreeSet<_>>().into_iter());
        }
        let stale = stale.iter().map(|(object, staleness)| staleness.describe(object)).collect();
        Verdict::Release { clearance: Clearance { record, avoid, waived: findings }, stale }
    }

    pub async fn pin(&self, namespace: &str, needs: &Needs, fresh: Instant) -> Pins {
        let reads: Vec<_> =
            needs.objects.iter().map(|need| self.store.read(namespace, &need.object, need.matches(), fresh)).collect();
        let results: Vec<_> = stream::iter(reads).buffered(READS_PER_CHECK).collect().await;
        let (mut observed, mut failures) = (Observed::new(), Vec::new());
        for (Need { object, .. }, result) in needs.objects.iter().zip(results) {
            match result {
                Ok(facts) => drop(observed.insert(object.clone(), facts)),
                Err(error) => {
                    failures.push(failure(&format!("{} cannot be read", object.titled()), error).about(object))
                }
            }
        }
        failures.extend(judge(needs, &observed));
        Pins { observed, findings: failures }
    }

    /// A finding for each server whose cache would give a kubelet something older than the pins.
    async fn probe(&self, check: Check<'_>, observed: &Observed) -> Vec<Finding> {
        // Positions are ordered, so the newest pin of a kind stands for all of that kind.
        let newest = Kind::ALL.into_iter().filter_map(|kind| {
            let present = observed.iter().filter(|(object, _)| object.kind == kind);
            present
                .filter_map(|(object, facts)| Some((object, facts.as_deref()?)))
                .max_by_key(|(_, facts)| &facts.version)
        });
        let absent = observed.iter().filter(|(object, facts)| facts.is_none() && object.can_exist());
        let targets: Vec<_> = newest
            .map(|(object, facts)| (object, Some(facts)))
            .chain(absent.map(|(object, _)| (object, None)))
            .collect();
        if targets.is_empty() {
            return Vec::new();
        }
        let Some(servers) = self.servers.to_probe() else {
            return vec![failure(
                "the API servers are not known yet",
                "the EndpointSlice default/kubernetes has not been read",
            )];
        };
        let pairs = servers.iter().flat_map(|server| targets.iter().map(move |target| (server, *target)));
        let probes: Vec<_> =
            pairs.map(|(server, (object, facts))| self.probe_one(check, server, object, facts)).collect();
        join_all(probes).await.into_iter().flatten().collect()
    }

    async fn probe_one(
        &self,
        check: Check<'_>,
        server: &Arc<Server>,
        object: &DataRef,
        facts: Option<&Facts>,
    ) -> Option<Finding> {
        let result = match facts {
            Some(facts) => server.reach(check.namespace, object, &facts.version, check.fresh, check.patience).await,
            None => self.probe_absence(check, server, object).await,
        };
        let (unconfirmed, name, title) = (result.err()?, &server.name, object.titled());
        let finding = |text| Finding::new(Reason::CacheBehind, Hold::UntilResolved, text).about(object);
        Some(match (unconfirmed, facts) {
            (Unconfirmed::Behind, Some(_)) => {
                finding(format!("{title} has not reached the cache of API server {name} yet"))
            }
            (Unconfirmed::Behind, None) => {
                finding(format!("{title} was deleted, but is still in the cache of API server {name}"))
            }
            (Unconfirmed::Failed(error), _) if error.is_unanswered() => {
                finding(format!("{title} cannot be confirmed: API server {name} does not answer")).caused_by(error)
            }
            (Unconfirmed::Failed(error), _) => {
                finding(format!("{title} cannot be confirmed on {name}: {error}")).caused_by(error)
            }
        })
    }

    async fn probe_absence(&self, check: Check<'_>, server: &Arc<Server>, object: &DataRef) -> Result<(), Unconfirmed> {
        // A cache from before the object was created shows it absent too, and will go on to show it.
        if let Some(deleted) = self.store.deleted_at(check.namespace, object) {
            server.reach(check.namespace, object, &deleted, check.fresh, check.patience).await?;
        }
        let view = server.view(check.namespace, object, check.fresh).await.map_err(Unconfirmed::Failed)?;
        let Some(cached) = view.object else { return Ok(()) };
        // What is stored now was created after the pin, so a cache that has it is ahead, not behind.
        let stored =
            self.store.read(check.namespace, object, Vec::new(), check.fresh).await.map_err(Unconfirmed::Failed)?;
        if stored.is_some_and(|facts| facts.uid == cached.uid) {
            return Ok(());
        }
        server.request(check.namespace, object, &view.position.next());
        Err(Unconfirmed::Behind)
    }

    /// The objects with stale copies, and either the nodes to avoid or why the Pod has nowhere else to go.
    async fn find_stale(
        &self,
        check: Check<'_>,
        observed: &Observed,
    ) -> Result<(Vec<(DataRef, Staleness)>, Steering), Error> {
        let Some(placement) = check.placement.filter(|_| self.stale_nodes != StaleNodeAction::Off) else {
            return Ok((Vec::new(), Steering::default()));
        };
        let cached = check.needs.objects.iter().filter(|need| need.is_cached_by_kubelet());
        let present = cached.filter_map(|need| Some((&need.object, observed.get(&need.object)?.as_deref()?))).collect();
        let stale = self.holders.stale(check.namespace, present, check.fresh).await?;
        if stale.is_empty() || self.stale_nodes == StaleNodeAction::Warn {
            return Ok((stale, Steering::default()));
        }
        let steering =
            steer(check.namespace, &stale, &self.nodes.fitting(check.namespace, placement, check.fresh).await?);
        Ok((stale, steering))
    }
}

fn failure(what: &str, error: impl Display) -> Finding {
    Finding::new(Reason::ApiError, Hold::UntilResolved, format!("{what}: {error}")).caused_by(error)
}
