//! Keeps the index of holders up to date, from the watches and with the passing of time.

use crate::{
    cluster::{
        Error,
        client::{
            api::{self, JSON, Path},
            barrier::ReadBarrier,
            retry::Retry,
            scoped::{self, Scoped},
            watch::Object,
        },
        follow::{
            holders::{Holders, NamespaceIndex, RUNNING, WatchPositions},
            namespaces::Namespaces,
        },
        servers::discovery::Servers,
    },
    model::{
        DataRef, Kind, Version,
        stale::{history::Incarnation, holder::Holder, sighting::Departure},
        verdict::evidence::Coverage,
        wire::pod::Pod,
    },
};
use futures::{StreamExt, future::join_all, stream};
use jiff::{SignedDuration, Timestamp};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_millis(500);
/// In a namespace that is no older than this when its watch starts, no Pod can have run and left already.
const BRAND_NEW: SignedDuration = SignedDuration::from_secs(3);
/// Namespaces that are brought up to date side by side. It leaves half of the lists to checks that are waiting.
const CATCHING_UP: usize = 4;
/// Past this, a cache that still has a deleted object is assumed to have it for as long as the name is remembered.
const LONGEST_LAG: Duration = Duration::from_secs(1800);

impl Holders {
    /// Runs for ever. The watch of Secrets and ConfigMaps is shared, and reports to [`Holders::object_changed`].
    pub async fn follow(self: Arc<Self>, namespaces: Arc<Namespaces>) {
        tokio::join!(self.follow_pods(&namespaces), self.expire(), self.catch_up());
    }

    async fn follow_pods(&self, namespaces: &Namespaces) {
        let path = |namespace: Option<&str>| Path::core(namespace, "pods");
        let mut changes = scoped::changes(self.api.clone(), namespaces.following(), path, Some(RUNNING), JSON).boxed();
        while let Some(change) = changes.next().await {
            match change {
                Scoped::Gap(names, _) => {
                    let now = self.api.clock.now();
                    for name in names {
                        let is_new = namespaces.get(&name).is_some_and(|known| now < known.created + BRAND_NEW);
                        self.note_gap(&name, |namespace| namespace.has_gap = true);
                        self.note_watches(&name, |watches| {
                            watches.pods = Some(if is_new { Timestamp::UNIX_EPOCH } else { now })
                        });
                    }
                }
                Scoped::Object(Object { namespace, deleted, json, .. }) => self.pod_changed(&namespace, deleted, &json),
                Scoped::Failed(_, error) => {
                    tracing::warn!(resource = "pods", %error, "a watch failed, and will be tried again")
                }
                Scoped::Ended(name) => {
                    self.note_watches(&name, |watches| watches.pods = None);
                    self.state.lock().namespaces.remove(&name);
                }
            }
        }
    }

    fn note_gap(&self, name: &str, note: fn(&mut NamespaceIndex)) {
        if let Some(namespace) = self.state.lock().namespaces.get_mut(name) {
            namespace.gaps += 1;
            note(namespace);
        }
    }

    fn note_watches(&self, name: &str, note: impl FnOnce(&mut WatchPositions)) {
        self.watches.send_modify(|all| {
            let watches = all.entry(name.to_owned()).or_default();
            note(watches);
            if *watches == WatchPositions::default() {
                all.remove(name);
            }
        });
    }

    /// The watch reports a Pod that has finished as deleted, and shows it as it last was while it ran.
    fn pod_changed(&self, name: &str, deleted: bool, json: &[u8]) {
        // The list that is still to come will show the others, but not one that has just left.
        let is_wanted = |namespace: &NamespaceIndex| namespace.listed.is_some() || namespace.is_listing;
        if !deleted && !self.state.lock().namespaces.get(name).is_some_and(is_wanted) {
            return;
        }
        let Ok(pod) = api::parse::<Pod>(json) else { return };
        let Some(holder) = Holder::of(&pod) else { return };
        let forced = pod.metadata.deletion_grace_period_seconds == Some(0);
        self.edit(name, |namespace, now| {
            let uid = holder.uid;
            namespace.copies.pod_seen(holder, now);
            if deleted {
                namespace.copies.pod_left(uid, if forced { Departure::Forced } else { Departure::Finished }, now);
            }
        });
    }

    /// Takes an item from the watch of Secrets or of ConfigMaps.
    pub fn object_changed(self: &Arc<Self>, servers: &Arc<Servers>, kind: Kind, change: &Scoped) {
        let reach = |name: &str, version: &Option<Version>| {
            self.note_watches(name, |watches| drop(watches.data.insert(kind, version.clone())));
        };
        match change {
            Scoped::Gap(names, version) => names.iter().for_each(|name| {
                self.note_gap(name, |namespace| namespace.copies.unsettle());
                reach(name, version);
            }),
            Scoped::Object(Object { namespace, name, version, deleted, json }) => {
                let is_listed = self.state.lock().namespaces.get(namespace).is_some_and(|known| known.listed.is_some());
                if is_listed && let Some(object) = Incarnation::parse(json) {
                    let (data, version) = (DataRef::new(kind, name), object.version.clone());
                    if !deleted {
                        self.edit(namespace, |known, now| known.copies.object_seen(&data, object, now));
                    } else if self.edit(namespace, |known, now| known.copies.object_deleted(&data, object, now)) {
                        tokio::spawn(self.clone().await_caches(servers.clone(), namespace.clone(), data, version));
                    }
                }
                reach(namespace, version);
            }
            Scoped::Failed(..) => {}
            Scoped::Ended(name) => self.note_watches(name, |watches| drop(watches.data.remove(&kind))),
        }
    }

    /// Finds out when kubelets can no longer read an object that was deleted at `version`.
    async fn await_caches(self: Arc<Self>, servers: Arc<Servers>, namespace: String, data: DataRef, version: Version) {
        let (began, barrier, mut retry) = (Instant::now(), ReadBarrier::now(), Retry::default());
        while began.elapsed() < LONGEST_LAG {
            if let Some((servers, Coverage::Full | Coverage::Partial)) = servers.to_probe() {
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
                if !namespace.is_listing {
                    namespace.expire(now);
                }
                self.pass_on_changes(name, namespace);
                self.watches.borrow().get(name).is_some_and(|watches| watches.pods.is_some())
            });
        }
    }

    /// Lists and reads what a gap has made uncertain. Waiting for a check would lose the Pods that leave until then.
    async fn catch_up(self: &Arc<Self>) {
        let mut retry = Retry::default();
        loop {
            let behind: Vec<String> = {
                let (state, watches) = (self.state.lock(), self.watches.borrow());
                let has_work = |namespace: &NamespaceIndex| {
                    !namespace.is_current() || namespace.copies.wanted_reads().next().is_some()
                };
                let started = watches.iter().filter(|(_, watches)| watches.have_started()).map(|(name, _)| name);
                started.filter(|name| state.namespaces.get(*name).is_none_or(has_work)).cloned().collect()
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
