//! Follows the resources that the cluster serves: each kind of producer, and each other kind that a Pod has waited for.

use crate::{
    cluster::{
        Error,
        client::{
            api::{JSON, METADATA, Path},
            scoped::{self, Following, Scoped},
            watch::Object,
        },
        read::{
            producer_index::ProducerSighting,
            resources::{Resources, list_kind},
        },
        scope::{Followed, Notice, Scope},
    },
    model::{
        ResourceType, needs::catalog::Served, rollout::declared::ProducerKind, verdict::decide::Wake,
        wire::resource::Resource,
    },
    telemetry::METRICS,
};
use futures::StreamExt;
use http::StatusCode;
use std::{
    collections::{BTreeSet, HashMap},
    pin::pin,
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use tracing::{debug, warn};

const DISCOVERY_PERIOD: Duration = Duration::from_secs(3);

/// Until a kind has been listed, each check lists it for itself. If that keeps failing, as when its conversion webhook
/// is down, it must not go on slowing every Pod.
const LONGEST_START: Duration = Duration::from_secs(15);

impl Resources {
    /// Ends only if a watch has panicked.
    pub async fn follow(self: Arc<Self>, following: Following, notices: mpsc::Sender<Notice>) {
        for kind in self.followed() {
            set_covered(kind, false);
        }
        let (mut discovery, mut awaited) = (self.discovery(), self.awaited.subscribe());
        let (mut tasks, mut running) = (JoinSet::new(), HashMap::<ResourceType, (Served, AbortHandle)>::new());
        let no_namespace = Followed { namespaces: [String::new()].into(), cluster_wide: true, ..Followed::default() };
        let no_namespace = watch::Sender::new(Arc::new(no_namespace));

        loop {
            let answer = discovery.ask(&self.api).await;
            let answer = answer.inspect_err(|error| warn!(%error, "discovery failed, and will be tried again"));
            let is_news = answer.as_ref().is_ok_and(|served| self.set_served(served.clone()));
            let catalog = self.catalog();
            for (of, (_, task)) in running.extract_if(|_, (served, _)| !catalog.served.contains(served)) {
                task.abort();
                self.index.lock().uncover_everywhere(&of);
                if let Some(kind) = self.followed_as(&of) {
                    set_covered(kind, false);
                }
            }
            for served in &catalog.served {
                let producer = self.followed_as(&served.of);
                if running.contains_key(&served.of) || (producer.is_none() && !awaited.borrow().contains(&served.of)) {
                    continue;
                }
                let following = if served.of.namespaced { following.clone() } else { no_namespace.subscribe() };
                let (resources, notices) = (self.clone(), notices.clone());
                let watch = KindWatch {
                    resources,
                    notices,
                    served: served.clone(),
                    producer,
                    failing: BTreeSet::new(),
                    failing_since: None,
                };
                running.insert(served.of.clone(), (served.clone(), tasks.spawn(watch.run(following))));
            }
            let is_settled = answer.as_ref().err().is_none_or(|error| error.is(StatusCode::FORBIDDEN));
            if !self.has_started.initialized() && is_settled {
                let _ = self.has_started.set(());
            } else if is_news {
                let _ = notices.send(Notice::Gap(Scope::Cluster)).await;
            }
            tokio::select! {
                () = sleep(DISCOVERY_PERIOD) => {}
                _ = awaited.changed() => {}
                Some(Err(error)) = tasks.join_next() => if error.is_panic() { return },
            }
        }
    }
}

fn set_covered(kind: &'static ProducerKind, is_covered: bool) {
    METRICS.producer_covered.get_or_create(&[("producer", kind.title.as_str())]).set(is_covered.into());
}

struct KindWatch {
    resources: Arc<Resources>,
    notices: mpsc::Sender<Notice>,
    served: Served,
    producer: Option<&'static ProducerKind>,
    /// The namespaces in which it could not be listed or watched. Their lists are tried again.
    failing: BTreeSet<String>,
    failing_since: Option<Instant>,
}

impl KindWatch {
    async fn run(mut self, following: Following) {
        let (served, accept) = (self.served.clone(), if self.producer.is_some() { JSON } else { METADATA });
        let (api, path) = (self.resources.api.clone(), move |namespace: Option<&str>| Path::served(&served, namespace));
        let mut changes = pin!(scoped::changes(api, following.clone(), path, None, accept));
        let mut retries = interval(DISCOVERY_PERIOD);
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if let Some(kind) = self.producer {
                set_covered(kind, self.failing.is_empty());
            }
            tokio::select! {
                Some(change) = changes.next() => self.take(change).await,
                _ = retries.tick(), if !self.failing.is_empty() && self.producer.is_some() => {
                    let failing = Vec::from_iter(self.failing.iter().cloned());
                    let at_once = if following.borrow().cluster_wide { failing.len() } else { 1 };
                    for namespaces in failing.chunks(at_once) {
                        self.list(namespaces).await;
                    }
                }
                else => return,
            }
        }
    }

    async fn take(&mut self, change: Scoped) {
        match change {
            Scoped::Gap(namespaces, _) => self.list(&namespaces).await,
            Scoped::Object(object) => self.changed(object).await,
            Scoped::Failed(namespaces, error) => self.failed(&namespaces, &error, Instant::now()),
            Scoped::Ended(namespace) => {
                self.resources.index.lock().uncover(&self.served.of, &namespace);
                self.failing.remove(&namespace);
            }
        }
    }

    fn failed(&mut self, namespaces: &[String], error: &Error, began: Instant) {
        let (mut index, of) = (self.resources.index.lock(), &self.served.of);
        if error.is(StatusCode::FORBIDDEN) {
            index.replace(of, namespaces, Vec::new());
        } else if self.failing_since.get_or_insert(began).elapsed() >= LONGEST_START {
            index.cover(of, namespaces);
        } else if namespaces.iter().all(|namespace| index.covers(of, namespace)) {
            // The watch goes on from where it was, or says that it cannot.
            self.failing_since = None;
            return warn!(resource = %of, %error, "a watch failed, and will be tried again");
        }
        // An administrator may have left a kind out on purpose, so this is said once.
        if self.failing.is_empty() {
            warn!(resource = %of, namespace = namespaces.first(), %error, "this resource cannot be watched, and will be tried again");
        }
        self.failing.extend(namespaces.iter().cloned());
    }

    async fn list(&mut self, namespaces: &[String]) {
        let (scope, began) = (Scope::covering(namespaces), Instant::now());
        if let Some(kind) = self.producer {
            let listed = match list_kind(&self.resources.api, kind, Path::served(&self.served, scope.namespace())).await
            {
                Ok(listed) => listed,
                Err(error) => {
                    self.failed(namespaces, &error, began);
                    return self.failing.extend(namespaces.iter().cloned());
                }
            };
            debug!(resource = %self.served.of, ?scope, count = listed.len(), "following producers");
            self.resources.index.lock().replace(&self.served.of, namespaces, listed);
        }
        for namespace in namespaces {
            self.failing.remove(namespace);
        }
        self.failing_since.take_if(|_| self.failing.is_empty());
        let _ = self.notices.send(Notice::Gap(scope)).await;
    }

    async fn changed(&self, Object { namespace, name, deleted, json, .. }: Object) {
        let name = self.served.of.named(&name);
        let mut targets = BTreeSet::new();
        if let Some(kind) = self.producer {
            let mut index = self.resources.index.lock();
            targets.extend(index.get(&namespace, &name).into_iter().flat_map(|before| before.targets.clone()));
            match Resource::parse(&json).filter(|_| !deleted).map(|object| ProducerSighting::of(kind, object)) {
                Some(sighting) => {
                    targets.extend(sighting.targets.clone());
                    index.update(sighting);
                }
                None => index.remove(&namespace, &name),
            }
        }
        for wake in targets.into_iter().map(Wake::Data).chain([Wake::Resource(name)]) {
            let _ = self.notices.send(Notice::Changed { namespace: namespace.clone(), wake }).await;
        }
    }
}
