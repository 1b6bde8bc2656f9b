//! Turns watches into the schedule's inputs.

use super::{Controller, unheld::UnheldPods};
use crate::{
    cluster::{
        Api,
        client::{
            retry::Retry,
            watch::{self, Change, Event},
        },
        servers::discovery,
        write::workloads::{self, EventDraft},
    },
    model::{
        DataRef, Kind, Version,
        hold::workload::{HeldKind, HeldWorkload},
    },
};
use futures::{Stream, StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::{sync::mpsc::Sender, task::JoinSet, time::Instant};

pub enum Input {
    Seen(Box<HeldWorkload>),
    /// No longer held: `released`, or else no longer in the watch.
    Gone {
        uid: String,
        released: bool,
    },
    Listing(HeldKind),
    /// What has not been seen since the list began is gone.
    Listed(HeldKind),
    Changed {
        namespace: String,
        object: DataRef,
        /// `None` where it was deleted.
        version: Option<Version>,
    },
    /// Any object may have changed.
    Gap,
    /// A cache has advanced.
    Progress,
    Peers(Vec<String>),
    Noticed(EventDraft),
}

pub fn start(controller: &Arc<Controller>, inputs: Sender<Input>) -> JoinSet<()> {
    let api = &controller.api;
    let mut feeds = JoinSet::new();
    feeds.spawn(pods(controller.clone(), inputs.clone()));
    let jobs = workloads::watch_held_jobs(api, None).map(|event| input(HeldKind::Job, &event, HeldWorkload::from_job));
    feeds.spawn(forward(stream::select(jobs, stream::once(unlabelled_jobs(api.clone())).flatten()), inputs.clone()));
    for kind in Kind::ALL {
        let checker = controller.checker.clone();
        let changes = watch::object_changes(api, kind).map(move |change| match change {
            Change::Gap => Input::Gap,
            Change::Object { namespace, name, mut version, deleted } => {
                let object = DataRef::new(kind, name);
                if let Some(json) = deleted {
                    checker.note_deleted(&namespace, &object, version.take(), &json);
                }
                Input::Changed { namespace, object, version }
            }
        });
        feeds.spawn(forward(changes, inputs.clone()));
    }
    let progress = stream::unfold(controller.checker.servers.progress(), async |mut progress| {
        progress.changed().await.ok().map(|()| (Input::Progress, progress))
    });
    feeds.spawn(forward(progress, inputs.clone()));
    let slices = discovery::endpoint_slices(api, &controller.namespace, &controller.service);
    feeds.spawn(forward(slices.map(|slices| Input::Peers(discovery::ready_pods(&slices))), inputs));
    feeds
}

/// The watch goes by the label, which a Job may have lost while no replica was running.
async fn unlabelled_jobs(api: Api) -> impl Stream<Item = Input> {
    let mut retry = Retry::default();
    loop {
        match workloads::list_held(&api, HeldKind::Job, None).await {
            Ok(jobs) => {
                return stream::iter(
                    jobs.into_iter().filter(|job| !job.is_labelled()).map(|job| Input::Seen(Box::new(job))),
                );
            }
            Err(error) => tracing::warn!(%error, "cannot list Jobs, and will try again"),
        }
        retry.wait().await;
    }
}

async fn forward(stream: impl Stream<Item = Input>, inputs: Sender<Input>) {
    let mut stream = pin!(stream);
    while let Some(input) = stream.next().await {
        if inputs.send(input).await.is_err() {
            return;
        }
    }
}

fn input<K: kube::Resource>(kind: HeldKind, event: &Event<K>, workload: fn(&K) -> Option<HeldWorkload>) -> Input {
    let gone = |meta: &ObjectMeta, released| Input::Gone { uid: meta.uid.clone().unwrap_or_default(), released };
    match event {
        Event::Init => Input::Listing(kind),
        Event::InitDone => Input::Listed(kind),
        Event::Delete(object) => gone(object.meta(), false),
        Event::InitApply(object) | Event::Apply(object) => match workload(object) {
            Some(workload) => Input::Seen(Box::new(workload)),
            None => gone(object.meta(), object.meta().deletion_timestamp.is_none()),
        },
    }
}

async fn pods(controller: Arc<Controller>, inputs: Sender<Input>) {
    let mut unheld = UnheldPods::new(controller.namespaces.clone());
    let ticks = stream::unfold((), async |()| {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Some((None, ()))
    });
    let events = stream::select(workloads::watch_unscheduled_pods(&controller.api, None).map(Some), ticks);
    let batches = events.map(|event| match event {
        None => unheld.due(Instant::now()).into_iter().map(Input::Noticed).collect(),
        Some(event) => {
            let noticed = unheld.look(&event, Instant::now()).map(Input::Noticed);
            Vec::from_iter([input(HeldKind::Pod, &event, HeldWorkload::from_pod)].into_iter().chain(noticed))
        }
    });
    forward(batches.flat_map(stream::iter), inputs).await;
}
