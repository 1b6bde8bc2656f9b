//! The namespaces that have opted in, their defaults, and which namespaces are watched.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, METADATA, Metadata, Path},
            barrier::{ReadBarrier, SharedReads},
            scoped::Following,
            watch::{self, Event},
        },
        follow::grants::Grants,
        scope::{Followed, Scope},
    },
    model::{names, needs::defaults::Defaults},
    telemetry::METRICS,
};
use futures::{StreamExt, future::join_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use parking_lot::RwLock;
use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::sync::{SetOnce, watch::Sender};

/// How often the grants are asked for in a namespace that has opted in and lacks them, and in every one.
const GRANT_PERIOD: Duration = Duration::from_secs(2);
const GRANT_ROUNDS: u32 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Audit,
}

pub struct OptedIn {
    pub mode: Mode,
    /// Since when this replica has known of that mode.
    pub since: Timestamp,
    pub created: Timestamp,
    pub uid: String,
    pub defaults: Arc<Defaults>,
    /// It takes no new Pods.
    is_terminating: bool,
}

pub struct Namespaces {
    api: Api,
    /// `None` where refgate has access to the whole cluster.
    pub grants: Option<Grants>,
    /// Up to this many namespaces have watches of their own.
    most_watched: OnceLock<usize>,
    opted_in: RwLock<HashMap<String, Arc<OptedIn>>>,
    started: SetOnce<()>,
    followed: Sender<Arc<Followed>>,
    reads: SharedReads<String, Result<Arc<Defaults>, Error>>,
}

impl Namespaces {
    /// `listed` is empty where refgate has access to the whole cluster.
    pub fn new(api: Api, listed: BTreeSet<String>) -> Self {
        let grants = (!listed.is_empty()).then(|| Grants::new(api.clone(), listed));
        let (most_watched, opted_in, started, followed) = Default::default();
        Self { api, grants, most_watched, opted_in, started, followed, reads: SharedReads::new(8) }
    }

    pub fn get(&self, namespace: &str) -> Option<Arc<OptedIn>> {
        self.opted_in.read().get(namespace).cloned()
    }

    pub fn all(&self) -> Vec<(String, Arc<OptedIn>)> {
        self.opted_in.read().clone().into_iter().collect()
    }

    pub async fn started(&self) {
        self.started.wait().await;
    }

    pub fn following(&self) -> Following {
        self.followed.subscribe()
    }

    /// A namespace that has opted out is not watched, but its defaults still apply to what it holds.
    pub async fn defaults(&self, namespace: &str, barrier: ReadBarrier) -> Result<Arc<Defaults>, Error> {
        if let Some(known) = self.get(namespace) {
            return Ok(known.defaults.clone());
        }
        let (api, path) = (self.api.clone(), Path::core(None, "namespaces").join(namespace));
        let read = || async move {
            match api::optional(api.json::<Metadata>(Call::get("read_namespace", path).accept(METADATA)).await) {
                Err(error) if error.is(http::StatusCode::FORBIDDEN) => Ok(Arc::default()),
                read => Ok(read?.map(|read| Defaults::read(&read.metadata)).unwrap_or_default().into()),
            }
        };
        self.reads.get(namespace.to_owned(), barrier, read).await
    }

    /// Follows the namespaces that have opted in, and these, in which something is held.
    pub fn keep_following(&self, mut namespaces: BTreeSet<String>) {
        let opted_in = self.opted_in.read();
        namespaces.extend(opted_in.iter().filter(|(_, known)| !known.is_terminating).map(|(name, _)| name.clone()));
        let (was_cluster_wide, most) =
            (self.followed.borrow().cluster_wide, self.most_watched.get().copied().unwrap_or(0));
        let has_listed = self.started.initialized();
        let followed = match self.grants.as_ref().map(Grants::granted) {
            Some(granted) => {
                let is_complete = has_listed && namespaces.iter().all(|name| granted.contains(name));
                namespaces.retain(|name| granted.contains(name));
                Followed {
                    namespaces,
                    cluster_wide: false,
                    granted: granted.into_iter().map(Scope::Namespace).collect(),
                    is_complete,
                }
            }
            None => {
                // The way back is at a lower number, so that a namespace that comes and goes does not restart every watch.
                let cluster_wide = namespaces.len() > if was_cluster_wide { most - most / 4 } else { most };
                Followed { namespaces, cluster_wide, granted: vec![Scope::Cluster], is_complete: has_listed }
            }
        };
        for (scope, is_used) in [("cluster", followed.cluster_wide), ("namespace", !followed.cluster_wide)] {
            let count = if is_used { followed.namespaces.len() as i64 } else { 0 };
            METRICS.followed_namespaces.get_or_create(&[("scope", scope)]).set(count);
        }
        self.followed.send_if_modified(|current| {
            let is_news = **current != followed;
            *current = followed.into();
            is_news
        });
    }

    /// Only the controller knows what is held, so only its word takes a namespace away.
    fn follow_more(&self) {
        let namespaces = self.followed.borrow().namespaces.clone();
        self.keep_following(namespaces);
    }

    /// Runs for ever. `own` is refgate's namespace. Like `kube-system` it is never gated, whatever its labels.
    pub async fn run(self: Arc<Self>, own: String, most_watched: usize) {
        let _ = self.most_watched.set(most_watched);
        if let Some(grants) = &self.grants {
            join_all(grants.listed.iter().map(|name| grants.refresh(name, ReadBarrier::now()))).await;
        }
        tokio::join!(self.follow_labels(&own), self.follow_grants());
    }

    async fn follow_labels(&self, own: &str) {
        let config = watch::config().page_size(500).labels(&format!("{} in (true,audit)", names::ENABLED));
        let mut events = watch::objects(kube::Api::<Namespace>::all(self.api.client()), config).boxed();
        let is_gated = |name: &String| {
            name != own
                && name != "kube-system"
                && self.grants.as_ref().is_none_or(|grants| grants.listed.contains(name))
        };
        let entry = |Namespace { metadata, .. }| {
            let name = metadata.name.clone().filter(is_gated)?;
            let mode =
                if names::label(&metadata, names::ENABLED) == Some("true") { Mode::Enforce } else { Mode::Audit };
            let since = self.get(&name).filter(|known| known.mode == mode).map(|known| known.since);
            let known = OptedIn {
                mode,
                since: since.unwrap_or_else(|| self.api.clock.now()),
                defaults: Defaults::read(&metadata).into(),
                created: metadata.creation_timestamp?.0,
                uid: metadata.uid?,
                is_terminating: metadata.deletion_timestamp.is_some(),
            };
            Some((name, Arc::new(known)))
        };
        let mut listed = HashMap::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(namespace) => listed.extend(entry(namespace)),
                Event::InitDone => {
                    *self.opted_in.write() = std::mem::take(&mut listed);
                    // Whoever waits for the start runs only after this, on the one thread.
                    let _ = self.started.set(());
                    self.follow_more();
                }
                Event::Apply(namespace) => {
                    let entry = entry(namespace);
                    self.opted_in.write().extend(entry);
                    self.follow_more();
                }
                Event::Delete(namespace) => {
                    drop(self.opted_in.write().remove(&namespace.metadata.name.unwrap_or_default()))
                }
            }
        }
    }

    async fn follow_grants(&self) {
        let Some(grants) = &self.grants else { return };
        for round in 1.. {
            tokio::time::sleep(GRANT_PERIOD).await;
            let granted = grants.granted();
            let is_due =
                |name: &&String| round % GRANT_ROUNDS == 0 || (!granted.contains(*name) && self.get(name).is_some());
            join_all(grants.listed.iter().filter(is_due).map(|name| grants.refresh(name, ReadBarrier::now()))).await;
        }
    }
}
