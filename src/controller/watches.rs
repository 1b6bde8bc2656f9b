//! Turns watches into the schedule's inputs.

use super::{messages::Input, unheld::UnheldPods};
use crate::{
    cluster::{
        Api, Error,
        client::{
            retry::Retry,
            watch::{Change, Event},
        },
        read::{namespaces::Namespaces, resource_watch::Notice},
        scope::{Scope, WatchId, Watched},
        servers::discovery,
        write::workloads,
    },
    confirm::Checker,
    model::{
        DataRef, Kind,
        check::decide::Wake,
        hold::workload::{HeldKind, HeldWorkload},
    },
};
use futures::{Stream, StreamExt, stream};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::{
    sync::{
        Notify,
        mpsc::{self, Sender},
    },
    task::JoinSet,
    time::Instant,
};

pub struct Watches {
    api: Api,
    inputs: Sender<Input>,
    tasks: JoinSet<()>,
}

impl Watches {
    pub fn new(api: Api, inputs: Sender<Input>) -> Self {
        Self { api, inputs, tasks: JoinSet::new() }
    }

    /// No watch ends unless it has panicked.
    pub async fn one_has_ended(&mut self) {
        self.tasks.join_next().await;
    }

    fn forward(&mut self, stream: impl Stream<Item = Input> + Send + 'static) {
        let inputs = self.inputs.clone();
        self.tasks.spawn(async move {
            let mut stream = pin!(stream);
            while let Some(input) = stream.next().await
                && inputs.send(input).await.is_ok()
            {}
        });
    }

    /// Follows what is held. Returns the watches whose first lists the replica has to wait for.
    pub fn held(&mut self, scope: &Scope, namespaces: &Arc<Namespaces>) -> [WatchId; 2] {
        let ids =
            [HeldKind::Pod, HeldKind::Job].map(|kind| WatchId { scope: scope.clone(), resource: Watched::Held(kind) });
        let [pods, jobs] = ids.clone();

        let (listed, mut unheld) = (self.sweep(HeldKind::Pod, scope, namespaces), UnheldPods::new(namespaces.clone()));
        let ticks = stream::unfold((), async |()| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            Some((None, ()))
        });
        let events = stream::select(workloads::watch_unscheduled_pods(&self.api, scope).map(Some), ticks);
        self.forward(events.flat_map(move |event| {
            let noticed = match &event {
                Some(event) => Vec::from_iter(unheld.look(event, Instant::now())),
                None => unheld.due(Instant::now()),
            };
            let held = event.map(|event| input(&pods, &listed, &event, HeldWorkload::from_pod));
            stream::iter(held.into_iter().chain(noticed.into_iter().map(Input::Noticed)))
        }));

        let listed = self.sweep(HeldKind::Job, scope, namespaces);
        let events = workloads::watch_held_jobs(&self.api, scope);
        self.forward(events.map(move |event| input(&jobs, &listed, &event, HeldWorkload::from_job)));
        ids
    }

    /// After each list of a watch, looks for what left that watch unseen and still needs refgate.
    fn sweep(&mut self, kind: HeldKind, scope: &Scope, namespaces: &Arc<Namespaces>) -> Arc<Notify> {
        let listed = Arc::new(Notify::new());
        let state = (listed.clone(), self.api.clone(), scope.clone(), namespaces.clone());
        let sweeps = stream::unfold(state, move |state| async move {
            let (listed, api, scope, namespaces) = &state;
            listed.notified().await;
            let mut retry = Retry::default();
            loop {
                match outside_the_watch(api, kind, scope, namespaces).await {
                    Ok(found) => return Some((stream::iter(found), state)),
                    Err(error) => tracing::warn!(kind = kind.title(), %error, "a list failed, and will be tried again"),
                }
                retry.wait().await;
            }
        });
        self.forward(sweeps.flatten().map(|workload| Input::Seen(Box::new(workload))));
        listed
    }

    /// Follows what a verdict can wait for.
    pub fn evidence(&mut self, scope: &Scope, checker: &Arc<Checker>) {
        for kind in Kind::ALL {
            let (checker, id) = (checker.clone(), WatchId { scope: scope.clone(), resource: Watched::Data(kind) });
            self.forward(checker.store.changes(scope, kind).map(move |change| {
                checker.note_change(&id.scope, kind, &change);
                match change {
                    Change::Gap(_) => Input::Gap(id.clone()),
                    Change::Object { namespace, name, .. } => {
                        Input::Happened { namespace, wake: Wake::Data(DataRef::new(kind, name)) }
                    }
                }
            }));
        }
        let (sender, mut notices) = mpsc::channel(64);
        self.tasks.spawn(checker.resources.clone().follow(scope.clone(), sender));
        let id = WatchId { scope: scope.clone(), resource: Watched::Resources };
        self.forward(stream::poll_fn(move |context| notices.poll_recv(context)).map(move |notice| match notice {
            Notice::Changed { namespace, wake } => Input::Happened { namespace, wake },
            Notice::Gap => Input::Gap(id.clone()),
        }));
        self.forward(stream::unfold(checker.servers.progress(), async |mut progress| {
            progress.changed().await.ok().map(|()| (Input::CacheAdvanced, progress))
        }));
        let names = stream::unfold(checker.holders.clone(), async |holders| {
            Some((stream::iter(holders.to_wake.take().await), holders))
        });
        self.forward(names.flatten().map(|(namespace, data)| Input::Happened { namespace, wake: Wake::Holders(data) }));
    }

    pub fn peers(&mut self, namespace: &str, service: &str) {
        let slices = discovery::endpoint_slices(&self.api, namespace, service);
        self.forward(slices.map(|slices| Input::Peers(discovery::ready_pods(&slices))));
    }
}

/// Jobs that have lost their label, or Pods that have gone to a node before they were tidied up.
async fn outside_the_watch(
    api: &Api,
    kind: HeldKind,
    scope: &Scope,
    namespaces: &Namespaces,
) -> Result<Vec<HeldWorkload>, Error> {
    if kind == HeldKind::Job {
        return workloads::jobs(api, scope.namespace(), |job| !job.is_labelled()).await;
    }
    let mut found = workloads::untidy_pods(api, scope, true).await?;
    // No selector finds a condition, and every Pod of the cluster would be too many to read.
    for namespace in namespaces.all().await.into_iter().filter(|namespace| scope.contains(namespace)) {
        found.extend(workloads::untidy_pods(api, &Scope::Namespace(namespace), false).await?);
    }
    Ok(found)
}

fn input<K: kube::Resource>(
    id: &WatchId,
    listed: &Notify,
    event: &Event<K>,
    held: fn(&K) -> Option<HeldWorkload>,
) -> Input {
    let uid = |object: &K| object.meta().uid.clone().unwrap_or_default();
    match event {
        Event::Init => Input::Listing(id.clone()),
        Event::InitDone => {
            listed.notify_one();
            Input::Listed(id.clone())
        }
        Event::Delete(object) => Input::Left(uid(object)),
        Event::InitApply(object) | Event::Apply(object) => {
            held(object).map_or_else(|| Input::Settled(uid(object)), |held| Input::Seen(Box::new(held)))
        }
    }
}
