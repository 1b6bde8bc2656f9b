//! Lists the workloads and Pods, and then judges them a few namespaces at a time. What was read of a namespace's
//! Secrets and ConfigMaps is dropped as soon as it has been judged.

use super::{Affected, Report, Unreadable, advice, findings, progress::ProgressLine};
use crate::{
    cli::{connection::Session, suggest::Suggester, unfollowed::UnfollowedOwners},
    cluster::{
        Error,
        client::{api::Path, barrier::ReadBarrier},
        inspect::scan::{Objects, Reader},
    },
    gather::{Check, Checked, Checker, Depth},
    model::{
        DataRef, Finding, Needs, Policy,
        running::{
            holds::{self, KnownProducers},
            inventory::{Inventory, NextPod, RunningWorkload, WorkloadId},
        },
        verdict::{
            decide::Verdict,
            evidence::{Observed, Pins},
            finding::Cause,
        },
        wire::resource::Resource,
    },
};
use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::value::RawValue;
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
    time::Duration,
};
use tokio::sync::OnceCell;

const CONTROLLERS: [(&str, &str, &str, &str); 4] = [
    ("/apis/apps/v1", "deployments", "apps", "Deployment"),
    ("/apis/apps/v1", "statefulsets", "apps", "StatefulSet"),
    ("/apis/apps/v1", "daemonsets", "apps", "DaemonSet"),
    ("/apis/batch/v1", "cronjobs", "batch", "CronJob"),
];
const CONCURRENT_NAMESPACES: usize = 8;
const CONCURRENT_CHECKS: usize = 8;

struct Scan<'a> {
    reader: Reader<'a>,
    checker: Checker,
    progress: ProgressLine,
    /// By namespace. Those that have none are under the empty name.
    producers: HashMap<String, KnownProducers>,
    suggest: &'a Suggester,
    workloads_left: Cell<usize>,
    owners: RefCell<UnfollowedOwners>,
}

pub async fn gather(session: &Session, everywhere: bool) -> anyhow::Result<Report> {
    let (checker, progress) = (session.checker().await?, ProgressLine::start());
    let reader = Reader::new(&session.api, &session.namespace, everywhere, checker.resources.catalog().producers);
    let (Inventory { namespaces, pods, .. }, saw_any) =
        list_workloads(&reader, &progress).await.context("cannot list the workloads")?;
    if !saw_any {
        let error = reader.into_gaps().into_iter().find(|((resource, _), _)| resource == "pods").unwrap_or_default().1;
        bail!("cannot list Pods or any kind of workload: {error}");
    }
    let producers = list_producers(&reader, &checker).await.context("cannot list the producers")?;
    let workloads_left = Cell::new(namespaces.values().map(BTreeMap::len).sum());
    let scan = Scan {
        reader,
        checker,
        progress,
        producers,
        suggest: &session.suggest,
        workloads_left,
        owners: RefCell::default(),
    };
    let judged = stream::iter(&namespaces).map(|(namespace, workloads)| scan.namespace(namespace, workloads));
    let mut workloads: Vec<_> = judged
        .buffer_unordered(CONCURRENT_NAMESPACES)
        .try_concat()
        .await
        .context("cannot read the Secrets and ConfigMaps")?;
    workloads.sort_by(|a, b| (&a.namespace, &a.id).cmp(&(&b.namespace, &b.id)));
    let gaps = scan.reader.into_gaps().into_iter();
    let unreadable = gaps.map(|((resource, namespace), error)| Unreadable { resource, namespace, error }).collect();
    let unfollowed = scan.owners.take().unfollowed(&session.api).await;
    Ok(Report { scanned_pods: pods, workloads, unreadable, unfollowed })
}

/// Also says whether any of the lists was allowed.
async fn list_workloads(reader: &Reader<'_>, progress: &ProgressLine) -> Result<(Inventory, bool), Error> {
    let (mut inventory, mut any) = (Inventory::default(), false);
    for (prefix, plural, group, kind) in CONTROLLERS {
        progress.show(format_args!("Listing {plural}"));
        let take = |controller| inventory.add_controller(group, kind, controller);
        any |= reader.list(|namespace| Path::new(prefix, namespace, plural), take).await?;
    }
    any |=
        reader.list(|namespace| Path::new("/apis/batch/v1", namespace, "jobs"), |job| inventory.add_job(job)).await?;
    let take = |pod| {
        inventory.add_pod(pod);
        progress.show(format_args!("Listing Pods: {} so far", inventory.pods));
    };
    any |= reader.list(|namespace| Path::core(namespace, "pods"), take).await?;
    Ok((inventory, any))
}

async fn list_producers(reader: &Reader<'_>, checker: &Checker) -> Result<HashMap<String, KnownProducers>, Error> {
    checker.resources.discover().await.or_else(|error| reader.go_on("the list of resources", None, error))?;
    let mut producers = HashMap::<_, KnownProducers>::new();
    let catalog = checker.resources.catalog();
    for served in &catalog.served {
        let Some(kind) = catalog.producers.find(&served.of) else { continue };
        let take = |json: Box<RawValue>| {
            if let Some(producer) = Resource::parse(json.get().as_bytes()) {
                producers
                    .entry(producer.metadata.namespace.clone().unwrap_or_default())
                    .or_default()
                    .add(kind, &producer);
            }
        };
        if kind.of.namespaced {
            reader.list(|namespace| Path::served(served, namespace), take).await?;
        } else {
            reader.list_global(Path::served(served, None), take).await?;
        }
    }
    Ok(producers)
}

impl Scan<'_> {
    async fn namespace(
        &self,
        namespace: &str,
        workloads: &BTreeMap<WorkloadId, RunningWorkload>,
    ) -> Result<Vec<Affected>, Error> {
        self.progress.show(format_args!("Checking workloads: {} to go", self.workloads_left.get()));
        let objects = &self.reader.objects(namespace, &referenced(workloads)).await?;
        let [mut local, global] = [namespace, ""].map(|name| self.producers.get(name).cloned().unwrap_or_default());
        let catalog = self.checker.resources.catalog();
        for (object, history) in &objects.stored {
            local.add_target(object, history.facts.producers(&catalog));
            self.owners.borrow_mut().add(&catalog, namespace, object, &history.facts.owners);
        }
        let producers = [&local, &global];
        // Workloads that need the same share one check, unless its result may depend on their owners.
        let checks = RefCell::new(HashMap::<_, Rc<OnceCell<_>>>::new());
        let judge = async |(id, workload): (&WorkloadId, &RunningWorkload)| {
            let mut findings = findings::old_values(&workload.running, &objects.stored, producers[0]);
            findings.extend(workload.unconfirmed.iter().map(findings::unconfirmed));
            for next in &workload.next_pods {
                if holds::is_worth_a_check(&next.needs, &pins(&next.needs, objects), producers) {
                    let owner = holds::waits_on_others(&next.needs, producers).then(|| id.to_string());
                    let shared = checks.borrow_mut().entry((next.needs.clone(), owner)).or_default().clone();
                    let (causes, policy) = shared.get_or_init(|| self.check(namespace, next)).await;
                    findings.extend(causes.iter().map(|finding| findings::held(finding, policy, next)));
                }
            }
            self.workloads_left.update(|left| left - 1);
            self.progress.show(format_args!("Checking workloads: {} to go", self.workloads_left.get()));
            (!findings.is_empty()).then(|| Affected {
                namespace: namespace.into(),
                kind: id.kind.clone(),
                name: id.name.clone(),
                next: advice::next_steps(namespace, id, workload, &findings, self.suggest),
                findings,
                id: id.clone(),
            })
        };
        let judged = stream::iter(workloads).map(judge).buffer_unordered(CONCURRENT_CHECKS);
        Ok(judged.filter_map(std::future::ready).collect().await)
    }

    async fn check(&self, namespace: &str, next: &NextPod) -> (Vec<Finding>, Policy) {
        let check = Check {
            namespace,
            needs: &next.needs,
            origin: &next.origin,
            placement: None,
            created: None,
            barrier: ReadBarrier::now(),
            depth: Depth::Preview,
            patience: Duration::ZERO,
            earlier: None,
            progress: None,
        };
        let Checked { verdict, policy, .. } = self.checker.check(check).await;
        let Verdict::Hold { findings, .. } = verdict else { return (Vec::new(), policy) };
        for finding in &findings {
            match &finding.cause {
                Cause::Unreadable { data, error } => self.reader.note_gap(data.kind.plural(), Some(namespace), error),
                Cause::ResourceUnreadable { resource, error }
                | Cause::ProducerUnreadable { producer: resource, error } => {
                    self.reader.note_gap(&resource.of.plural, Some(namespace), error)
                }
                _ => {}
            }
        }
        (holds::telling(findings, &policy), policy)
    }
}

fn referenced(workloads: &BTreeMap<WorkloadId, RunningWorkload>) -> BTreeSet<&DataRef> {
    let mut objects = BTreeSet::new();
    for workload in workloads.values() {
        let containers = workload.running.iter().flat_map(|pod| &pod.containers);
        objects.extend(containers.flat_map(|container| &container.inputs.list).map(|input| &input.object));
        objects.extend(workload.next_pods.iter().flat_map(|next| &next.needs.objects).map(|need| &need.object));
    }
    objects
}

fn pins(needs: &Needs, objects: &Objects) -> Pins {
    let observed = |object| match objects.stored.get(object) {
        Some(history) => Observed::Present(history.facts.clone()),
        None if objects.absent.contains(object) => Observed::Absent,
        None => Observed::NotAsked,
    };
    Pins(needs.objects.iter().map(|need| (need.object.clone(), observed(&need.object))).collect())
}
