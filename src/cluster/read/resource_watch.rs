//! Follows the resources that the cluster serves, with one watch for each kind of producer and for each other kind that
//! a Pod has waited for.

use crate::{
    cluster::{
        Error,
        client::{
            api::{JSON, METADATA, Path},
            watch::{self, Change},
        },
        read::{
            producer_index::Sighting,
            resources::{Resources, list_kind},
        },
        scope::Scope,
    },
    model::{
        ResourceType,
        check::{
            decide::Wake,
            producer_kinds::{PRODUCERS, ProducerKind},
        },
        needs::catalog::Served,
        wire::resource::Resource,
    },
    telemetry::METRICS,
};
use futures::StreamExt;
use http::StatusCode;
use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};
use tokio::{
    sync::{mpsc, oneshot},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tracing::{info, warn};

const DISCOVERY_PERIOD: Duration = Duration::from_secs(3);
/// A kind that cannot be listed, as when its conversion webhook is down, must not keep a replica from starting.
const LONGEST_START: Duration = Duration::from_secs(15);

pub enum Notice {
    /// The namespace is empty for an object that has none.
    Changed { namespace: String, wake: Wake },
    /// Anything may have changed.
    Gap,
}

impl Resources {
    /// The future ends only if a watch has panicked.
    pub fn follow(self: Arc<Self>, scope: Scope, notices: mpsc::Sender<Notice>) -> impl Future<Output = ()> {
        let _ = self.is_followed.set(());
        PRODUCERS.iter().filter(|_| self.waits_for_producers).for_each(|kind| set_covered(kind, false));
        self.supervise(scope, notices)
    }

    async fn supervise(self: Arc<Self>, scope: Scope, notices: mpsc::Sender<Notice>) {
        let (mut discovery, mut awaited) = (self.discovery(), self.awaited.subscribe());
        let (mut tasks, mut running) = (JoinSet::new(), HashMap::<ResourceType, (Served, AbortHandle)>::new());

        loop {
            let answer = discovery.ask(&self.api).await;
            let answer = answer.inspect_err(|error| warn!(%error, "discovery failed, and will be tried again"));
            let is_news = answer.as_ref().is_ok_and(|served| self.set_served(served.clone()));
            let catalog = self.catalog();
            for (of, (_, task)) in running.extract_if(|_, (served, _)| !catalog.served.contains(served)) {
                task.abort();
                // Where only the version has changed, the index is good until the next list.
                if let Some(kind) =
                    ProducerKind::find(&of).filter(|_| self.waits_for_producers && catalog.served(&of).is_none())
                {
                    self.uncover(kind);
                }
            }
            let mut first_lists = Vec::new();
            for served in &catalog.served {
                let producer = ProducerKind::find(&served.of).filter(|_| self.waits_for_producers);
                if running.contains_key(&served.of) || (producer.is_none() && !awaited.borrow().contains(&served.of)) {
                    continue;
                }
                let (tried, first_list) = oneshot::channel();
                let (resources, notices, path) =
                    (self.clone(), notices.clone(), Path::served(served, scope.namespace()));
                let watch = KindWatch {
                    resources,
                    notices,
                    of: served.of.clone(),
                    path,
                    producer,
                    tried: Some(tried),
                    has_failed: false,
                };
                running.insert(served.of.clone(), (served.clone(), tasks.spawn(watch.run())));
                first_lists.push(first_list);
            }
            let is_settled = answer.as_ref().err().is_none_or(|error| error.is(StatusCode::FORBIDDEN));
            if !self.has_started.initialized() && is_settled {
                let _ = timeout(LONGEST_START, futures::future::join_all(first_lists)).await;
                let _ = self.has_started.set(());
            } else if is_news {
                let _ = notices.send(Notice::Gap).await;
            }
            tokio::select! {
                () = sleep(DISCOVERY_PERIOD) => {}
                _ = awaited.changed() => {}
                Some(Err(error)) = tasks.join_next() => if error.is_panic() { return },
            }
        }
    }

    fn uncover(&self, kind: &ProducerKind) {
        self.index.lock().replace(&kind.resource_type(), Vec::new());
        set_covered(kind, false);
    }
}

fn set_covered(kind: &ProducerKind, is_covered: bool) {
    METRICS.producer_covered.get_or_create(&[("producer", kind.kind)]).set(is_covered.into());
}

struct KindWatch {
    resources: Arc<Resources>,
    notices: mpsc::Sender<Notice>,
    of: ResourceType,
    path: Path,
    producer: Option<&'static ProducerKind>,
    /// Dropped once the first list has been read, or refused.
    tried: Option<oneshot::Sender<()>>,
    has_failed: bool,
}

impl KindWatch {
    async fn run(mut self) {
        loop {
            let error = self.follow().await;
            // An administrator may have left a kind out on purpose, so this is said once.
            if !std::mem::replace(&mut self.has_failed, true) {
                warn!(resource = %self.of, %error, "this resource cannot be watched, and will be tried again");
            }
            if let Some(kind) = self.producer.filter(|_| error.is(StatusCode::FORBIDDEN)) {
                self.resources.uncover(kind);
                self.tried = None;
            }
            sleep(DISCOVERY_PERIOD).await;
        }
    }

    /// Returns the error that it has to start afresh after.
    async fn follow(&mut self) -> Error {
        let accept = if self.producer.is_some() { JSON } else { METADATA };
        let mut changes = pin!(watch::try_changes(self.resources.api.clone(), self.path.clone(), None, accept));
        loop {
            let taken = match changes.next().await.unwrap_or(Err(Error::TimedOut)) {
                Ok(Change::Gap(_)) => self.list().await,
                Ok(Change::Object { namespace, name, deleted, json, .. }) => {
                    self.changed(namespace, &name, deleted, &json).await;
                    Ok(())
                }
                Err(error) if error.is(StatusCode::FORBIDDEN) => Err(error),
                Err(error) => {
                    warn!(resource = %self.of, %error, "a watch failed, and will be tried again");
                    Ok(())
                }
            };
            if let Err(error) = taken {
                return error;
            }
        }
    }

    async fn list(&mut self) -> Result<(), Error> {
        if let Some(kind) = self.producer {
            let listed = list_kind(&self.resources.api, kind, self.path.clone()).await?;
            info!(resource = %self.of, count = listed.len(), "following producers");
            self.resources.index.lock().replace(&self.of, listed);
            set_covered(kind, true);
        }
        (self.tried, self.has_failed) = (None, false);
        let _ = self.notices.send(Notice::Gap).await;
        Ok(())
    }

    async fn changed(&self, namespace: String, name: &str, deleted: bool, json: &[u8]) {
        let name = self.of.named(name);
        let mut targets = Vec::new();
        if let Some(kind) = self.producer {
            let mut index = self.resources.index.lock();
            targets = index.remove(&namespace, &name);
            if let Some(sighting) = Resource::parse(json).filter(|_| !deleted).map(|object| Sighting::of(kind, object))
            {
                targets.extend(sighting.targets.clone());
                targets.dedup();
                index.insert(sighting);
            }
        }
        for wake in targets.into_iter().map(Wake::Data).chain([Wake::Resource(name)]) {
            let _ = self.notices.send(Notice::Changed { namespace: namespace.clone(), wake }).await;
        }
    }
}
