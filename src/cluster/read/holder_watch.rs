//! Keeps the index of holders up to date, from the watches and with the passing of time.

use crate::{
    cluster::{
        Error,
        client::{
            api::{self, JSON, Path},
            barrier::ReadBarrier,
            retry::Retry,
            watch::{self, Change},
        },
        read::{
            holders::{Holders, Namespace, RUNNING},
            namespaces::Namespaces,
        },
        scope::Scope,
        servers::discovery::Servers,
    },
    model::{
        DataRef, Kind, Version,
        check::{copies::Departure, history::Incarnation, holder::Holder},
        wire::pod::Pod,
    },
};
use futures::{StreamExt, future::join_all, stream};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_millis(500);
/// A namespace that has opted out may still have held Pods. It is followed until no check has asked for this long.
const NAMESPACE_LIFETIME: Duration = Duration::from_secs(900);
/// Namespaces that are brought up to date side by side. It leaves half of the lists to checks that are waiting.
const CATCHING_UP: usize = 4;
/// Past this, a cache that still has a deleted object is assumed to have it for as long as the name is remembered.
const LONGEST_LAG: Duration = Duration::from_secs(1800);

impl Holders {
    /// Runs for ever. The watch of Secrets and ConfigMaps belongs to the controller, which passes on what it sees.
    pub fn follow(self: Arc<Self>, scope: Scope, opted_in: Arc<Namespaces>) -> impl Future<Output = ()> {
        let _ = self.is_followed.set(());
        async move {
            tokio::join!(self.follow_pods(scope), self.expire(), self.catch_up(&opted_in));
        }
    }

    async fn follow_pods(&self, scope: Scope) {
        let path = Path::core(scope.namespace(), "pods");
        let mut changes = watch::changes(self.api.clone(), path, Some(RUNNING.into()), JSON).boxed();
        while let Some(change) = changes.next().await {
            match change {
                Change::Gap(_) => {
                    let mut state = self.state.lock();
                    (state.watched_since, state.gaps) = (Some(self.api.clock.now()), state.gaps + 1);
                    let covered = state.namespaces.iter_mut().filter(|(name, _)| scope.contains(name));
                    covered.for_each(|(_, namespace)| namespace.has_gap = true);
                }
                Change::Object { namespace, deleted, json, .. } => self.pod_changed(&namespace, deleted, &json),
            }
        }
    }

    /// The watch reports a Pod that has finished as deleted, and shows it as it last was while it ran.
    fn pod_changed(&self, name: &str, deleted: bool, json: &[u8]) {
        // A namespace that opts in later gets its Pods from a list, but that cannot show those that have just left.
        let is_wanted = |namespace: &Namespace| namespace.listed.is_some() || namespace.reported.is_some();
        if !deleted && !self.state.lock().namespaces.get(name).is_some_and(is_wanted) {
            return;
        }
        let Ok(pod) = api::parse::<Pod>(json) else { return };
        let Some(holder) = Holder::of(&pod) else { return };
        let forced = pod.metadata.deletion_grace_period_seconds == Some(0);
        self.edit(name, |namespace, now| {
            let uid = holder.uid;
            namespace.reported.as_mut().map(|reported| reported.insert(uid));
            namespace.copies.pod_seen(holder, now);
            if deleted {
                namespace.copies.pod_left(uid, if forced { Departure::Forced } else { Departure::Finished }, now);
            }
        });
    }

    /// Takes an item from the watch of Secrets or of ConfigMaps.
    pub fn object_changed(self: &Arc<Self>, servers: &Arc<Servers>, scope: &Scope, kind: Kind, change: &Change) {
        let position = match change {
            Change::Gap(version) => {
                let mut state = self.state.lock();
                state.gaps += 1;
                let covered = state.namespaces.iter_mut().filter(|(name, _)| scope.contains(name));
                covered.for_each(|(_, namespace)| namespace.copies.unsettle());
                version
            }
            Change::Object { namespace, name, version, deleted, json } => {
                let is_listed = self.state.lock().namespaces.get(namespace).is_some_and(|known| known.listed.is_some());
                if is_listed && let Some(object) = Incarnation::parse(json) {
                    let (data, version) = (DataRef::new(kind, name), object.version.clone());
                    if !deleted {
                        self.edit(namespace, |known, now| known.copies.object_seen(&data, object, now));
                    } else if self.edit(namespace, |known, now| known.copies.object_deleted(&data, object, now)) {
                        tokio::spawn(self.clone().await_caches(servers.clone(), namespace.clone(), data, version));
                    }
                }
                version
            }
        };
        if let Some(position) = position {
            self.positions.send_modify(|positions| drop(positions.insert(kind, position.clone())));
        }
    }

    /// Finds out when kubelets can no longer read an object that was deleted at `version`.
    async fn await_caches(self: Arc<Self>, servers: Arc<Servers>, namespace: String, data: DataRef, version: Version) {
        let (began, barrier, mut retry) = (Instant::now(), ReadBarrier::now(), Retry::default());
        while began.elapsed() < LONGEST_LAG {
            if let Some(servers) = servers.to_probe() {
                let probes = servers.iter().map(|server| server.reach(&namespace, &data, &version, barrier, TICK));
                if join_all(probes).await.iter().all(Result::is_ok) {
                    return self.edit(&namespace, |known, now| known.copies.left_caches(&data, &version, now));
                }
            }
            retry.wait().await;
        }
    }

    async fn expire(&self) {
        loop {
            sleep(TICK).await;
            let now = self.api.clock.now();
            self.state.lock().namespaces.retain(|name, namespace| {
                namespace.copies.expire(now);
                self.pass_on_changes(name, namespace);
                namespace.asked.map_or(!namespace.copies.is_empty(), |asked| asked.elapsed() < NAMESPACE_LIFETIME)
            });
        }
    }

    /// Lists and reads what a gap has made uncertain. Waiting for a check would lose the Pods that leave until then.
    async fn catch_up(self: &Arc<Self>, opted_in: &Namespaces) {
        let mut retry = Retry::default();
        loop {
            let (opted_in, now) = (opted_in.all().await, Instant::now());
            let behind: Vec<String> = {
                let mut state = self.state.lock();
                opted_in.into_iter().for_each(|name| state.namespaces.entry(name).or_default().asked = Some(now));
                // A list from before the watches have started would have to be made again.
                let has_started = state.watched_since.is_some() && self.positions.borrow().len() == Kind::ALL.len();
                let behind = state.namespaces.iter().filter(|(_, namespace)| {
                    let has_work = !namespace.is_current() || namespace.copies.wanted_reads().next().is_some();
                    has_started && namespace.asked.is_some() && has_work
                });
                behind.map(|(name, _)| name.clone()).collect()
            };
            let results = stream::iter(behind).map(|name| self.clone().settle(name)).buffer_unordered(CATCHING_UP);
            if results.fold(true, async |all, worked| all && worked).await {
                retry.reset();
            } else {
                retry.wait().await;
            }
            sleep(TICK).await;
        }
    }

    async fn settle(self: Arc<Self>, name: String) -> bool {
        let work = async {
            self.list_if_needed(&name, &[], None).await?;
            for data in self.edit(&name, |namespace, _| Vec::from_iter(namespace.copies.wanted_reads().cloned())) {
                self.read_if_needed(&name, &data).await?;
            }
            Ok::<(), Error>(())
        };
        let failure = work.await.err();
        failure
            .inspect(
                |error| tracing::warn!(namespace = name, %error, "cannot look for stale nodes, and will try again"),
            )
            .is_none()
    }
}
