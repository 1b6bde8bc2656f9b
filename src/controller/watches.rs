//! Turns watches into the schedule's inputs.

use super::{
    messages::{Input, Message},
    owners::LastingHold,
    release::Releaser,
    steered::SteeredPods,
    unconfirmed::UnconfirmedPods,
    unheld::UnheldPods,
};
use crate::{
    cluster::{
        Api, Error,
        client::{retry::Retry, scoped, watch::Event},
        follow::namespaces::Namespaces,
        scope::{Followed, Scope, WatchId},
        servers::addresses,
        write::workloads,
    },
    model::hold::workload::{HeldKind, HeldWorkload},
    telemetry::METRICS,
};
use futures::{
    Stream, StreamExt,
    future::{FutureExt, ready},
    stream::{self, BoxStream},
};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::{
    sync::{
        Notify,
        mpsc::{self, Sender, UnboundedSender},
    },
    task::JoinSet,
    time::Instant,
};

/// They take about 6 s together.
const OWNER_ATTEMPTS: usize = 7;

pub struct Watches {
    api: Api,
    inputs: Sender<Message>,
    tasks: JoinSet<()>,
}

impl Watches {
    pub fn new(api: Api, inputs: Sender<Message>) -> Self {
        Self { api, inputs, tasks: JoinSet::new() }
    }

    /// No watch ends unless it has panicked.
    pub async fn one_has_ended(&mut self) {
        self.tasks.join_next().await;
    }

    fn forward(&mut self, stream: impl Stream<Item = Message> + Send + 'static) {
        let inputs = self.inputs.clone();
        self.tasks.spawn(async move {
            let mut stream = pin!(stream);
            while let Some(input) = stream.next().await
                && inputs.send(input).await.is_ok()
            {}
        });
    }

    /// Follows what is held. Returns the watches whose first lists the replica has to wait for.
    pub fn held(&mut self, releaser: &Arc<Releaser>) -> Vec<WatchId> {
        let namespaces = &releaser.checker.namespaces;
        let mut lists = Vec::new();
        let at_start = namespaces.following().borrow().clone();
        // Held Jobs are watched by their label, which costs nothing where none is held.
        let scopes: [(_, fn(&Followed) -> _); 2] =
            [(HeldKind::Pod, Followed::scopes), (HeldKind::Job, |followed| followed.granted.clone())];
        for (kind, scopes) in scopes {
            let id = move |scope| WatchId { scope, kind };
            lists.extend(scopes(&at_start).into_iter().map(id));
            let for_start = releaser.clone();
            let checker = releaser.checker.clone();
            let start = move |scope: &Scope| follow(&for_start, kind, scope);
            // One that ends before its list has must not keep the replica waiting.
            self.forward(scoped::each(namespaces.following(), scopes, start, move |scope| {
                if kind == HeldKind::Pod {
                    checker.rollouts.let_through.lock().forget(&scope);
                }
                Some(Message::Input(Input::Listed(id(scope))))
            }));
        }

        // Something can be held where nothing else is watched: after an opt-out, or in a restore from a backup. Its
        // namespace is followed from the moment that the schedule has it.
        let api = self.api.clone();
        let labelled = move |(scope, except): &_| {
            let seen = workloads::watch_labelled_pods(&api, scope, except).filter_map(async |event| match event {
                Event::InitApply(pod) | Event::Apply(pod) => {
                    HeldWorkload::from_pod(&pod).map(|pod| Message::Input(Input::Seen(pod.into())))
                }
                Event::Init | Event::InitDone | Event::Delete(_) => None,
            });
            seen.boxed()
        };
        self.forward(scoped::each(namespaces.following(), Followed::rest, labelled, |_| None));
        for (scope, except) in at_start.rest() {
            let api = self.api.clone();
            let found =
                stream::once(async move { persist(|| workloads::unlabelled_pods(&api, &scope, &except)).await });
            self.forward(found.flat_map(seen).chain(stream::pending()));
        }
        lists
    }

    /// These are watched by their label, which costs nothing where there is none.
    pub fn unconfirmed(&mut self, namespaces: &Namespaces) {
        let api = self.api.clone();
        let start = move |scope: &Scope| {
            let scope = scope.clone();
            workloads::watch_unconfirmed_pods(&api, &scope).map(move |event| (scope.clone(), Some(event))).boxed()
        };
        let events = scoped::each(
            namespaces.following(),
            |followed| followed.granted.clone(),
            start,
            |scope| Some((scope, None)),
        );
        let mut pods = UnconfirmedPods::default();
        self.tasks.spawn(events.for_each(move |(scope, event)| {
            METRICS.unconfirmed_pods.set(pods.note(scope, event) as i64);
            ready(())
        }));
    }

    /// Turns the holds that it is sent into Events for their owners.
    pub fn owners(&mut self) -> UnboundedSender<LastingHold> {
        let ((sender, mut holds), api) = (mpsc::unbounded_channel::<LastingHold>(), self.api.clone());
        let event = move |hold: LastingHold| {
            let api = api.clone();
            async move {
                let mut retry = Retry::default();
                for _ in 0..OWNER_ATTEMPTS {
                    match hold.event(&api).await {
                        Ok(draft) => return draft.map(Message::Noticed),
                        Err(_) => retry.wait().await,
                    }
                }
                None
            }
        };
        self.forward(
            stream::poll_fn(move |context| holds.poll_recv(context)).map(event).buffer_unordered(4).filter_map(ready),
        );
        sender
    }

    pub fn peers(&mut self, namespace: &str, service: &str) {
        let slices = addresses::endpoint_slices(&self.api, namespace, service);
        self.forward(slices.map(|slices| Message::Input(Input::Peers(addresses::ready_pods(&slices)))));
    }
}

/// One watch of Pods or of Jobs. After each of its lists, it also looks for what has left the watch unseen.
fn follow(releaser: &Arc<Releaser>, kind: HeldKind, scope: &Scope) -> BoxStream<'static, Message> {
    let api = &releaser.api;
    let namespaces = &releaser.checker.namespaces;
    let id = WatchId { scope: scope.clone(), kind };
    let listed = Arc::new(Notify::new());
    let state = (listed.clone(), api.clone(), scope.clone(), namespaces.clone());
    let sweeps = stream::unfold(state, move |state| async move {
        let (listed, api, scope, namespaces) = &state;
        listed.notified().await;
        Some((persist(|| outside_the_watch(api, kind, scope, namespaces)).await, state))
    });
    let sweeps = sweeps.flat_map(seen);
    if kind == HeldKind::Job {
        let events = workloads::watch_held_jobs(api, scope);
        return stream::select(sweeps, events.map(move |event| input(&id, &listed, &event, HeldWorkload::from_job)))
            .boxed();
    }
    let mut unheld = UnheldPods::new(namespaces.clone());
    let mut steered = SteeredPods::default();
    let releaser = releaser.clone();
    let (remakes, mut due) = mpsc::unbounded_channel();
    let ticks = stream::unfold((), async |()| {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Some((None, ()))
    });
    let inputs =
        stream::select(workloads::watch_unscheduled_pods(api, scope).map(Some), ticks).flat_map(move |event| {
            let now = Instant::now();
            let Some(event) = event else {
                for remake in steered.remakes(&releaser, now) {
                    let _ = remakes.send(remake.boxed());
                }
                return stream::iter(steered.warnings(now));
            };
            releaser.checker.rollouts.let_through.lock().note(&id.scope, &event, releaser.api.clock.now());
            steered.look(&event, now);
            let mut inputs = vec![input(&id, &listed, &event, HeldWorkload::from_pod)];
            inputs.extend(unheld.look(&event).map(Message::Noticed));
            stream::iter(inputs)
        });
    let remade = stream::poll_fn(move |context| due.poll_recv(context)).buffer_unordered(4).filter_map(ready);
    stream::select(stream::select(sweeps, remade), inputs).boxed()
}

fn seen(found: Vec<HeldWorkload>) -> impl Stream<Item = Message> {
    stream::iter(found).map(|workload| Message::Input(Input::Seen(Box::new(workload))))
}

async fn persist<F: Future<Output = Result<Vec<HeldWorkload>, Error>>>(list: impl Fn() -> F) -> Vec<HeldWorkload> {
    let mut retry = Retry::default();
    loop {
        match list().await {
            Ok(found) => return found,
            Err(error) => tracing::warn!(%error, "a list failed, and will be tried again"),
        }
        retry.wait().await;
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
    if *scope != Scope::Cluster {
        return workloads::untidy_pods(api, scope, false).await;
    }
    let mut found = workloads::untidy_pods(api, scope, true).await?;
    // No selector finds a condition, and every Pod of the cluster would be too many to read.
    for (namespace, _) in namespaces.all() {
        found.extend(workloads::untidy_pods(api, &Scope::Namespace(namespace), false).await?);
    }
    Ok(found)
}

fn input<K: kube::Resource>(
    id: &WatchId,
    listed: &Notify,
    event: &Event<K>,
    held: fn(&K) -> Option<HeldWorkload>,
) -> Message {
    let uid = |object: &K| object.meta().uid.clone().unwrap_or_default();
    Message::Input(match event {
        Event::Init => Input::Listing(id.clone()),
        Event::InitDone => {
            listed.notify_one();
            Input::Listed(id.clone())
        }
        Event::Delete(object) => Input::Left(uid(object)),
        Event::InitApply(object) | Event::Apply(object) => {
            held(object).map_or_else(|| Input::Settled(uid(object)), |held| Input::Seen(Box::new(held)))
        }
    })
}
