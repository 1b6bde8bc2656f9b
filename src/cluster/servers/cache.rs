//! Follows one API server's watch caches.
//!
//! A cache takes the changes to one kind of object in order and never goes back, so one number says all that it
//! has seen: its position. Checks leave the versions that they want, and one task for each cache asks for the
//! lowest of them until none is left. However many Pods wait, a server gets one probe at a time for each kind.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{Call, List, METADATA_LIST, Path},
            barrier::SharedReads,
            retry::Retry,
        },
    },
    model::{DataRef, Kind, Version},
};
use http::StatusCode;
use serde::Deserialize;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::{sync::watch, time::Instant};

/// A position can go back when etcd is restored, so it is not trusted for ever.
const POSITION_LIFETIME: Duration = Duration::from_secs(60);
/// Checks ask again at least every 7 s, so a version that none has asked for in this long has no Pod waiting.
const WANT_LIFETIME: Duration = Duration::from_secs(15);
const MOST_WANTS: usize = 1024;

/// Why a server has not confirmed a version.
#[derive(Clone, Debug)]
pub enum Unconfirmed {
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
    api: Api,
    /// False for an address that may lead to a different server each time.
    direct: bool,
    state: watch::Sender<State>,
    progress: watch::Sender<u64>,
    views: SharedReads<(String, DataRef), Result<View, Error>>,
}

#[derive(Default)]
struct State {
    answered: bool,
    silent_since: Option<Instant>,
    caches: [Cache; 2],
}

#[derive(Default)]
struct Cache {
    /// With the time at which the probe that found it began.
    position: Option<(Version, Instant)>,
    wanted: BTreeMap<Version, Want>,
    probing: bool,
    failure: Option<Error>,
}

struct Want {
    namespace: String,
    name: String,
    since: Instant,
    asked: Instant,
}

impl Cache {
    fn behind_since(&self) -> Option<Instant> {
        self.wanted.values().map(|want| want.since).min()
    }
}

impl Server {
    /// `progress` is raised each time that a cache reaches a version that was wanted.
    pub fn new(name: String, api: Api, direct: bool, progress: watch::Sender<u64>) -> Arc<Self> {
        Arc::new(Self { name, api, direct, progress, state: watch::Sender::default(), views: SharedReads::new(8) })
    }

    pub fn has_answered(&self) -> bool {
        self.state.borrow().answered
    }

    pub fn silent_for(&self) -> Option<Duration> {
        self.state.borrow().silent_since.map(|since| since.elapsed())
    }

    pub fn lag(&self) -> Duration {
        self.state
            .borrow()
            .caches
            .iter()
            .filter_map(Cache::behind_since)
            .min()
            .map_or(Duration::ZERO, |since| since.elapsed())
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
        fresh: Instant,
        patience: Duration,
    ) -> Result<(), Unconfirmed> {
        let (now, slot) = (Instant::now(), object.kind as usize);
        let reached = |state: &State| {
            let trusted = |probed: Instant| if self.direct { probed + POSITION_LIFETIME > now } else { probed > fresh };
            state.caches[slot]
                .position
                .as_ref()
                .is_some_and(|(position, probed)| position >= version && trusted(*probed))
        };
        let mut changes = self.state.subscribe();
        let mut deadline = None;
        // A probe that began too early for this caller can clear its want, so that it has to leave it again.
        while !reached(&changes.borrow_and_update()) {
            let behind_since = self.request(namespace, object, version);
            let deadline = *deadline.get_or_insert(behind_since + patience);
            if Instant::now() >= deadline || tokio::time::timeout_at(deadline, changes.changed()).await.is_err() {
                return Err(self.state.borrow().caches[slot]
                    .failure
                    .clone()
                    .map_or(Unconfirmed::Behind, Unconfirmed::Failed));
            }
        }
        Ok(())
    }

    /// Has the cache followed until it reaches `version`, and returns since when it has been behind.
    pub fn request(self: &Arc<Self>, namespace: &str, object: &DataRef, version: &Version) -> Instant {
        let now = Instant::now();
        let mut behind_since = now;
        self.state.send_if_modified(|state| {
            let cache = &mut state.caches[object.kind as usize];
            let new = || Want { namespace: namespace.into(), name: object.name.clone(), since: now, asked: now };
            cache.wanted.entry(version.clone()).or_insert_with(new).asked = now;
            if cache.wanted.len() > MOST_WANTS {
                cache.wanted.pop_last();
            }
            behind_since = cache.behind_since().unwrap_or(now);
            if !std::mem::replace(&mut cache.probing, true) {
                tokio::spawn(self.clone().probe_loop(object.kind));
            }
            false
        });
        behind_since
    }

    /// What a kubelet's first read would get, at some moment after `fresh`.
    pub async fn view(self: &Arc<Self>, namespace: &str, object: &DataRef, fresh: Instant) -> Result<View, Error> {
        let read = || {
            let (server, path) =
                (self.clone(), by_name(namespace, object.kind, &object.name).query("resourceVersion", 0));
            async move { server.probe(path).await }
        };
        self.views.get((namespace.to_owned(), object.clone()), fresh, read).await
    }

    async fn probe_loop(self: Arc<Self>, kind: Kind) {
        let mut retry = Retry::default();
        while let Some(path) = self.next_probe(kind) {
            let began = Instant::now();
            let result = self.probe(path).await;
            self.state.send_modify(|state| {
                let cache = &mut state.caches[kind as usize];
                let is_behind = |error: &&Error| error.is(StatusCode::GATEWAY_TIMEOUT);
                cache.failure = result.as_ref().err().filter(|error| !is_behind(error)).cloned();
                if let Ok(View { position, .. }) = &result {
                    cache.wanted.retain(|version, _| version > position);
                    cache.position = Some((position.clone(), began));
                }
            });
            match result {
                Ok(_) => {
                    retry.reset();
                    self.progress.send_modify(|count| *count += 1);
                }
                // The server has waited for its cache already.
                Err(_) if began.elapsed() > Duration::from_secs(2) => {}
                Err(error) => {
                    tracing::debug!(server = self.name, %error, "a probe failed");
                    retry.wait().await;
                }
            }
        }
    }

    /// A GET could be answered from the store. This LIST is answered by the cache, the moment that it catches up.
    fn next_probe(&self, kind: Kind) -> Option<Path> {
        let mut next = None;
        self.state.send_if_modified(|state| {
            let cache = &mut state.caches[kind as usize];
            cache.wanted.retain(|_, want| want.asked.elapsed() < WANT_LIFETIME);
            next = cache.wanted.first_key_value().map(|(version, want)| {
                by_name(&want.namespace, kind, &want.name)
                    .query("resourceVersion", version)
                    .query("resourceVersionMatch", "NotOlderThan")
            });
            cache.probing = next.is_some();
            false
        });
        next
    }

    async fn probe(&self, path: Path) -> Result<View, Error> {
        #[derive(Deserialize)]
        struct Item {
            metadata: Seen,
        }
        let list: List<Item> =
            crate::cluster::client::api::parse(&self.send(Call::get("probe", path).accept(METADATA_LIST)).await?)?;
        let position = list
            .metadata
            .resource_version
            .parse()
            .map_err(|_| Error::Unparseable("without a resourceVersion".into()))?;
        Ok(View { position, object: list.items.into_iter().flatten().next().map(|item| item.metadata) })
    }

    async fn send(&self, call: Call) -> Result<bytes::Bytes, Error> {
        let began = Instant::now();
        let result = self.api.send(call).await;
        let silent = result.as_ref().is_err_and(Error::is_unanswered);
        self.state.send_if_modified(|state| {
            state.answered |= !silent;
            state.silent_since = silent.then(|| state.silent_since.unwrap_or(began));
            false
        });
        result
    }
}

fn by_name(namespace: &str, kind: Kind, name: &str) -> Path {
    Path::core(Some(namespace), kind.plural()).named(name)
}
