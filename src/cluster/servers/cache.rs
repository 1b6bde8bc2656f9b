//! Probes one API server's watch caches.
//!
//! Checks leave the versions that they want, and one task for each cache asks for them until none is left. However
//! many Pods wait, a server gets one probe at a time for each kind.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, List, METADATA_LIST, Path},
            barrier::{ReadBarrier, SharedReads},
            retry::Retry,
        },
        servers::{health::Health, position::Position},
    },
    model::{DataRef, Kind, Version},
};
use parking_lot::Mutex;
use serde::Deserialize;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

/// Why a server has not confirmed a version.
#[derive(Clone, Debug)]
pub enum NotReached {
    Behind,
    Failed(Error),
}

/// What a cache shows for one name.
#[derive(Clone, Debug)]
pub struct View {
    pub position: Version,
    pub object: Option<Seen>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Seen {
    pub uid: String,
    pub resource_version: Version,
}

pub struct Server {
    pub name: String,
    pub health: Mutex<Health>,
    pub(super) api: Api,
    /// False for an address that may lead to a different server each time.
    direct: AtomicBool,
    secrets: watch::Sender<Cache>,
    config_maps: watch::Sender<Cache>,
    progress: watch::Sender<u64>,
    views: SharedReads<(String, DataRef), Result<View, Error>>,
}

#[derive(Default)]
struct Cache {
    position: Position,
    is_probed: bool,
    /// Told of each new request.
    asked: Arc<Notify>,
}

impl Server {
    /// `progress` is raised each time that a cache reaches a version that was wanted.
    pub fn new(name: String, api: Api, direct: bool, progress: watch::Sender<u64>) -> Arc<Self> {
        let (health, secrets, config_maps) = Default::default();
        let direct = direct.into();
        Arc::new(Self { name, health, api, direct, secrets, config_maps, progress, views: SharedReads::new(8) })
    }

    pub(super) fn set_direct(&self, direct: bool) {
        if self.direct.swap(direct, Ordering::Relaxed) != direct {
            self.forget_positions();
        }
    }

    pub(super) fn forget_positions(&self) {
        for kind in Kind::ALL {
            self.cache(kind).send_modify(|cache| cache.position.forget());
        }
    }

    fn cache(&self, kind: Kind) -> &watch::Sender<Cache> {
        match kind {
            Kind::Secret => &self.secrets,
            Kind::ConfigMap => &self.config_maps,
        }
    }

    pub fn lag(&self) -> Duration {
        let since = Kind::ALL.into_iter().filter_map(|kind| self.cache(kind).borrow().position.behind_since());
        since.min().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Finds out whether the server answers at all, and keeps a connection to it warm.
    pub async fn ping(&self, deadline: Duration) -> Result<(), Error> {
        let call = Call::get("ping", Path::new("/livez", None, "ping")).deadline(deadline);
        self.send(call).await.err().filter(Error::is_unanswered).map_or(Ok(()), Err)
    }

    /// Waits until the cache has reached `version`, but not once it has been behind for `patience`.
    pub async fn reach(
        self: &Arc<Self>,
        namespace: &str,
        object: &DataRef,
        version: &Version,
        barrier: ReadBarrier,
        patience: Duration,
    ) -> Result<(), NotReached> {
        let (mut cache, mut deadline) = (self.cache(object.kind).subscribe(), None);
        // A probe that began too early for this caller can clear its request, so that it has to leave it again.
        let only_after = || (!self.direct.load(Ordering::Relaxed)).then_some(barrier);
        while !cache.borrow_and_update().position.has_reached(version, only_after()) {
            if !self.api.is_open() {
                return Err(NotReached::Failed(Error::Unreachable("its connection has ended".into())));
            }
            let behind_since = self.request(namespace, object, version);
            let deadline = *deadline.get_or_insert(behind_since + patience);
            if Instant::now() >= deadline || tokio::time::timeout_at(deadline, cache.changed()).await.is_err() {
                return Err(cache.borrow().position.failure.clone().map_or(NotReached::Behind, NotReached::Failed));
            }
        }
        Ok(())
    }

    /// Has the cache followed until it reaches `version`, and returns since when it has been behind.
    pub fn request(self: &Arc<Self>, namespace: &str, object: &DataRef, version: &Version) -> Instant {
        let mut behind_since = None;
        self.cache(object.kind).send_if_modified(|cache| {
            if cache.position.request(namespace, &object.name, version) {
                cache.asked.notify_waiters();
            }
            behind_since = cache.position.behind_since();
            if !std::mem::replace(&mut cache.is_probed, true) {
                tokio::spawn(self.clone().probe_loop(object.kind));
            }
            false
        });
        behind_since.unwrap_or_else(Instant::now)
    }

    /// What a kubelet's first read would get, at some moment after the barrier.
    pub async fn view(
        self: &Arc<Self>,
        namespace: &str,
        object: &DataRef,
        barrier: ReadBarrier,
    ) -> Result<View, Error> {
        let read = || {
            let (server, path) =
                (self.clone(), by_name(namespace, object.kind, &object.name).query("resourceVersion", 0));
            async move { server.probe(path).await }
        };
        self.views.get((namespace.to_owned(), object.clone()), barrier, read).await
    }

    async fn probe_loop(self: Arc<Self>, kind: Kind) {
        let mut retry = Retry::default();
        while let Some((version, path)) = self.next_probe(kind) {
            let began = Instant::now();
            let answer = self.probe(path).await.map(|view| view.position);
            let before = self.cache(kind).borrow().position.reached().cloned();
            self.cache(kind).send_modify(|cache| cache.position.probed(&version, began, answer.clone()));
            match answer {
                Ok(position) => {
                    retry.reset();
                    // A Pod that waits for the other kind's cache would otherwise be woken by its own probe.
                    if Some(position) != before {
                        self.progress.send_modify(|count| *count += 1);
                    }
                }
                // The server has waited for its cache already.
                Err(_) if began.elapsed() > Duration::from_secs(2) => {}
                Err(error) => {
                    tracing::debug!(server = self.name, %error, "a probe failed");
                    let (delay, asked) = (
                        retry.next_delay().max(error.retry_after().unwrap_or_default()),
                        self.cache(kind).borrow().asked.clone(),
                    );
                    let has_others = self.cache(kind).borrow().position.behind_since().is_some();
                    // A missing grant in one namespace is no reason to keep the others waiting.
                    match error.is(http::StatusCode::FORBIDDEN) {
                        true if has_others => {}
                        true => drop(tokio::time::timeout(delay, asked.notified()).await),
                        false => tokio::time::sleep(delay).await,
                    }
                }
            }
        }
    }

    /// A GET could be answered from the store. This LIST is answered by the cache, the moment that it catches up.
    fn next_probe(&self, kind: Kind) -> Option<(Version, Path)> {
        let mut next = None;
        self.cache(kind).send_if_modified(|cache| {
            next = cache.position.next_probe().filter(|_| self.api.is_open());
            cache.is_probed = next.is_some();
            false
        });
        let (version, request) = next?;
        let path = by_name(&request.namespace, kind, &request.name).query("resourceVersion", &version);
        Some((version, path.query("resourceVersionMatch", "NotOlderThan")))
    }

    async fn probe(&self, path: Path) -> Result<View, Error> {
        #[derive(Deserialize)]
        struct Item {
            metadata: Seen,
        }
        let list: List<Item> = api::parse(&self.send(Call::get("probe", path).accept(METADATA_LIST)).await?)?;
        let position = list.metadata.resource_version.parse().map_err(|_| Error::without_version())?;
        Ok(View { position, object: list.items.into_iter().flatten().next().map(|item| item.metadata) })
    }

    async fn send(&self, call: Call) -> Result<bytes::Bytes, Error> {
        let result = self.api.send(call).await;
        self.health.lock().note_request(!result.as_ref().is_err_and(Error::is_unanswered));
        result
    }
}

fn by_name(namespace: &str, kind: Kind, name: &str) -> Path {
    Path::core(Some(namespace), kind.plural()).named(name)
}
