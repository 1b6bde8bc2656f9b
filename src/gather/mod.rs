//! Runs the check that the webhook, the controller and the commands share.
//!
//! It gathers each stage that [`decide`] asks for, through `cluster`, until there is a verdict. Its one rule is the
//! [`order`] of the reads.

mod caches;
mod order;
mod store;
mod watches;

use crate::{
    cluster::{
        Api, Error,
        client::{barrier::ReadBarrier, clock::Clock},
        follow::{downtime::Downtime, holders::Holders, namespaces::Namespaces},
        read::{data::Store, helm::HelmRecords, nodes::Nodes, resources::Resources, rollouts::Rollouts},
        servers::discovery::Servers,
    },
    model::{
        Finding, Needs, Policy,
        needs::{catalog::Catalog, origin::Origin, policy::OnTimeout},
        stale::placement::Placement,
        verdict::{
            case::Case,
            decide::{self, Stage, Step, Verdict, Wake, decide},
            evidence::{Evidence, Observed, Pins, Progress},
        },
    },
};
use jiff::Timestamp;
use order::Freshness;
use std::{ops::Range, sync::Arc, time::Duration};
use tokio::time::{Instant, timeout, timeout_at};

/// Records are unpacked one at a time, and other tenants' must not keep a Pod waiting.
const HELM_PATIENCE: Duration = Duration::from_secs(5);

/// Each request has a deadline of its own. This one is for whatever else a check may come to wait for.
const LONGEST_CHECK: Duration = Duration::from_secs(60);

pub struct Checker {
    pub store: Arc<Store>,
    pub servers: Arc<Servers>,
    pub holders: Arc<Holders>,
    pub resources: Arc<Resources>,
    pub namespaces: Arc<Namespaces>,
    /// The installation's settings.
    pub install: Policy,
    pub rollouts: Rollouts,
    pub downtime: Downtime,
    helm: HelmRecords,
    pub nodes: Arc<Nodes>,
    clock: Clock,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Only the store: by the time that a Job's Pods are created, the caches are in another state anyway.
    Preview,
    /// All that is quick enough for the webhook.
    Admission,
    Full,
}

#[derive(Clone, Copy)]
pub struct Check<'a> {
    pub namespace: &'a str,
    pub needs: &'a Needs,
    pub origin: &'a Origin,
    /// `None` for what will not be scheduled: a Job, or a Pod that has its node.
    pub placement: Option<&'a Placement>,
    /// `None` for what is not stored yet.
    pub created: Option<Timestamp>,
    pub barrier: ReadBarrier,
    pub depth: Depth,
    /// How long to wait for a cache before reporting that it is behind.
    pub patience: Duration,
    /// The pins that an earlier check of the same Pod found a cache to be behind.
    pub earlier: Option<&'a Pins>,
    /// From the last verdict on the same Pod.
    pub progress: Option<&'a Progress>,
}

/// A verdict, and what it rests on.
pub struct Checked {
    pub verdict: Verdict,
    pub pins: Pins,
    pub policy: Policy,
    pub age: Duration,
}

impl Checker {
    pub fn new(api: Api, servers: Servers, namespaces: Namespaces, install: Policy, catalog: Catalog) -> Self {
        let store = Arc::new(Store::new(api.clone(), catalog.producers));
        Self {
            holders: Arc::new(Holders::new(api.clone(), store.clone(), namespaces.following())),
            store,
            servers: servers.into(),
            namespaces: namespaces.into(),
            resources: Arc::new(Resources::new(api.clone(), catalog, install.waits_for_producers)),
            install,
            rollouts: Rollouts::new(api.clone()),
            downtime: Downtime::new(api.clone()),
            helm: HelmRecords::new(api.clone()),
            clock: api.clock.clone(),
            nodes: Arc::new(Nodes::new(api)),
        }
    }

    /// The findings that take no read.
    pub fn judge_spec(&self, check: Check<'_>) -> Vec<Finding> {
        decide::judge_spec(self.case(check, self.install, &self.resources.catalog(), self.clock.now(), &[]))
    }

    /// The check, under the defaults of the namespace.
    pub async fn check(&self, check: Check<'_>) -> Checked {
        let defaults = match check.depth {
            Depth::Admission | Depth::Preview if check.needs.is_empty() => {
                Ok(self.namespaces.get(check.namespace).map(|known| known.defaults.clone()).unwrap_or_default())
            }
            _ => self.namespaces.defaults(check.namespace, check.barrier).await,
        };
        let Ok(defaults) = defaults else {
            // The namespace may have a longer timeout than the installation, so nothing is given up on meanwhile.
            let mut checked = self.gather(check, Policy { on_timeout: OnTimeout::Hold, ..self.install }).await;
            if let Verdict::Hold { wake, .. } = &mut checked.verdict {
                wake.insert(Wake::Retry);
            }
            return checked;
        };
        self.gather(Check { needs: &defaults.needs(check.needs), ..check }, defaults.policy(self.install)).await
    }

    async fn gather(&self, check: Check<'_>, policy: Policy) -> Checked {
        let deadline = Instant::now() + LONGEST_CHECK;
        let mut evidence = Evidence { progress: check.progress.cloned().unwrap_or_default(), ..Evidence::default() };
        if !check.needs.is_empty() {
            evidence.is_out_of_time = timeout_at(deadline, self.resources.started()).await.is_err();
        }
        let catalog = self.resources.catalog();
        let mut freshness = Freshness { barrier: check.barrier, earlier: check.earlier };
        loop {
            let now = self.clock.now();
            let downtime = self.downtime.periods(check.created.unwrap_or(now), now);
            let case = self.case(check, policy, &catalog, now, &downtime);
            match decide(case, &evidence) {
                Step::Done(verdict) => {
                    return Checked { verdict, pins: evidence.pins, policy: case.policy, age: case.age };
                }
                Step::Gather(stage) => {
                    let gathering = self.gather_stage(stage, check, case, &mut freshness, &mut evidence);
                    evidence.is_out_of_time = timeout_at(deadline, gathering).await.is_err();
                }
            }
        }
    }

    async fn gather_stage(
        &self,
        stage: Stage,
        check: Check<'_>,
        case: Case<'_>,
        freshness: &mut Freshness<'_>,
        evidence: &mut Evidence,
    ) {
        let check = Check { barrier: freshness.barrier, ..check };
        let Check { namespace, needs, barrier, .. } = check;
        match stage {
            Stage::Resources(names) => self.read_first(freshness, case, names, evidence).await,
            Stage::Pins => self.pin(freshness, case, evidence).await,
            Stage::Rollout { in_full } => evidence.rollout = self.rollouts.read(case, in_full, barrier).await.into(),
            Stage::Helm { release, interest } => {
                let read = timeout(HELM_PATIENCE, self.helm.latest(&release, interest, case.catalog, barrier)).await;
                evidence.helm = read.unwrap_or(Err(Error::TimedOut)).into()
            }
            Stage::ProducerLists => self.read_afresh(freshness, case, evidence).await,
            Stage::Caches if check.depth == Depth::Preview => evidence.caches = Observed::Absent,
            Stage::Caches => (evidence.caches, evidence.coverage) = self.probe(check, &evidence.pins).await,
            Stage::Copies => {
                let cached = evidence.pins.known().filter(|(data, _)| needs.is_cached_by_kubelet(data));
                evidence.copies =
                    self.holders.old_copies(namespace, cached.collect(), check.patience).await.map(Some).into();
            }
            Stage::Nodes => {
                let anywhere = Placement::default();
                let placement = check.placement.unwrap_or(&anywhere);
                let fitting = self.nodes.fitting(namespace, placement, case.policy.node_label, barrier, case.age).await;
                evidence.nodes = fitting.map(Some).into();
            }
        }
    }

    fn case<'a>(
        &self,
        check: Check<'a>,
        policy: Policy,
        catalog: &'a Catalog,
        now: Timestamp,
        downtime: &'a [Range<Timestamp>],
    ) -> Case<'a> {
        let Check { namespace, needs, origin, .. } = check;
        let created = check.created.unwrap_or(now);
        Case {
            namespace,
            needs,
            origin,
            policy: Policy::resolve(policy, needs.directives.overrides),
            catalog,
            created,
            age: now.duration_since(created).try_into().unwrap_or_default(),
            downtime,
            will_be_scheduled: check.placement.is_some(),
            has_time: check.depth == Depth::Full,
        }
    }
}
