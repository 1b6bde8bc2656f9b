//! The index of the Pods that are on nodes, by the objects that they name.
//!
//! Each namespace is listed once, and from then on [`super::holder_watch`] feeds it. So a check normally makes no
//! request for it, however many Pods there are. The rules themselves are in [`Copies`].

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{JSON, Path},
            barrier::{ReadBarrier, SharedReads},
            scoped::Following,
        },
        read::data::Store,
    },
    model::{
        DataRef, Facts, Kind, Version,
        stale::{
            copies::Copies,
            history::{History, Stored},
            holder::Holder,
        },
        verdict::evidence::OldCopies,
        wire::pod::Pod,
    },
};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout, timeout_at},
};

pub(super) const RUNNING: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";

/// A watch that has not caught up in this long is not about to.
const WORTH_A_LIST: Duration = Duration::from_millis(500);

/// If lists keep failing for longer than this, what has left is forgotten all the same.
const LONGEST_GAP: SignedDuration = SignedDuration::from_mins(30);

/// For the first read of the ledger, which takes milliseconds.
const LEDGER_PATIENCE: Duration = Duration::from_secs(5);

/// A name of a Secret or ConfigMap, with its namespace.
pub type NamespacedRef = (String, DataRef);

pub struct Holders {
    pub(super) api: Api,
    store: Arc<Store>,
    pub(super) state: Mutex<HolderIndex>,
    lists: SharedReads<String, Result<(), Error>>,
    /// By namespace.
    pub(super) watches: watch::Sender<HashMap<String, WatchPositions>>,
    pub(super) following: Following,
    /// The outcome of the reads of the ledger so far. One success is enough.
    ledger_was_read: watch::Sender<Option<Result<(), Error>>>,
    /// Names whose history has changed, for the controller to wake their Pods and for the ledger to store them.
    pub to_wake: Changed,
    pub to_store: Changed,
}

#[derive(Default)]
pub(super) struct HolderIndex {
    pub namespaces: HashMap<String, NamespaceIndex>,
    ledger: BTreeMap<NamespacedRef, History>,
    /// The namespaces of which the ledger had no room for every mark.
    overflowed: BTreeSet<String>,
}

/// How far the three watches of one namespace have got.
#[derive(Clone, Default, PartialEq)]
pub(super) struct WatchPositions {
    /// The end of the last gap in the watch of Pods.
    pub pods: Option<Timestamp>,
    pub data: HashMap<Kind, Option<Version>>,
}

impl WatchPositions {
    /// A list from before this would have to be made again.
    pub fn have_started(&self) -> bool {
        self.pods.is_some() && self.data.len() == Kind::ALL.len()
    }

    /// Once the watch has reported an object, it has also reported the deletion of every predecessor.
    fn have_reported(&self, (data, facts): &(&DataRef, Option<&Facts>)) -> bool {
        facts.is_none_or(|facts| self.data.get(&data.kind).and_then(Option::as_ref) >= Some(&facts.version))
    }
}

#[derive(Default)]
pub(super) struct NamespaceIndex {
    pub copies: Copies,
    /// When its last list began. Until there has been one, only the Pods that leave are noted.
    pub listed: Option<Timestamp>,
    pub has_gap: bool,
    pub is_listing: bool,
    /// Counts the gaps in all three watches, so that a read can tell whether there was one while it ran.
    pub gaps: u64,
}

#[derive(Default)]
pub struct Changed {
    names: Mutex<BTreeSet<NamespacedRef>>,
    added: Notify,
}

impl Changed {
    pub fn extend(&self, names: impl IntoIterator<Item = NamespacedRef>) {
        self.names.lock().extend(names);
        self.added.notify_one();
    }

    /// Waits until there is at least one.
    pub async fn take(&self) -> BTreeSet<NamespacedRef> {
        while self.names.lock().is_empty() {
            self.added.notified().await;
        }
        std::mem::take(&mut self.names.lock())
    }
}

impl Holders {
    pub fn new(api: Api, store: Arc<Store>, following: Following) -> Self {
        let (state, watches, ledger_was_read, to_wake, to_store) = Default::default();
        Self { api, store, state, lists: SharedReads::new(8), watches, following, ledger_was_read, to_wake, to_store }
    }

    /// Stands in for the watches and the ledger, so that a command can go by one list of the namespace's Pods.
    pub fn assume_no_news(&self, namespace: &str) {
        let data = Kind::ALL.map(|kind| (kind, u128::MAX.to_string().parse().ok())).into();
        self.watches.send_modify(|all| {
            all.insert(namespace.into(), WatchPositions { pods: Some(Timestamp::UNIX_EPOCH), data });
        });
        self.import(BTreeMap::new(), BTreeSet::new());
    }

    /// What is known about old copies of these objects. It waits for a watch that is late, but only for `patience`.
    pub async fn old_copies(
        self: &Arc<Self>,
        namespace: &str,
        pins: Vec<(&DataRef, Option<&Facts>)>,
        patience: Duration,
    ) -> Result<Vec<(DataRef, OldCopies)>, Error> {
        let mut watches = self.watches.subscribe();
        let have_caught_up = |all: &HashMap<String, WatchPositions>| {
            let own = all.get(namespace).filter(|own| own.have_started());
            own.is_some_and(|own| pins.iter().all(|pin| own.have_reported(pin)))
        };
        drop(timeout_at(Instant::now() + patience, watches.wait_for(have_caught_up)).await);
        let watches = self.watches.borrow().get(namespace).cloned().unwrap_or_default();
        if !watches.have_started() {
            return Ok(pins.iter().map(|(data, _)| ((*data).clone(), OldCopies::WatchBehind)).collect());
        }

        let objects: Vec<_> = pins.iter().map(|(data, _)| *data).collect();
        let has_late_unused = self.edit(namespace, |namespace, _| {
            pins.iter().any(|pin| !watches.have_reported(pin) && !namespace.copies.is_in_use(pin.0))
        });
        // No node has a copy of what no Pod uses, however late the watch of objects is. But the watch of Pods may be
        // just as late, so that takes a list.
        let listed_after = (has_late_unused && patience >= WORTH_A_LIST).then(|| self.api.clock.now());
        self.list_if_needed(namespace, &objects, listed_after).await?;
        for data in objects {
            self.read_if_needed(namespace, data).await?;
        }
        let watched_since = self.watches.borrow().get(namespace).and_then(|own| own.pods);
        Ok(self.edit(namespace, |known, now| {
            let (is_current, copies) = (known.is_current(), &known.copies);
            let answer = |pin @ (data, facts): &(&DataRef, Option<&Facts>)| {
                let is_known = watches.have_reported(pin) || (listed_after.is_some() && !copies.is_in_use(data));
                if is_known && is_current {
                    ((*data).clone(), copies.old_copies(data, &Stored::of(*facts), watched_since, now))
                } else {
                    ((*data).clone(), OldCopies::WatchBehind)
                }
            };
            pins.iter().map(answer).collect()
        }))
    }

    pub(super) fn edit<T>(&self, name: &str, edit: impl FnOnce(&mut NamespaceIndex, Timestamp) -> T) -> T {
        let mut state = self.state.lock();
        let namespace = state.namespaces.entry(name.to_owned()).or_default();
        let result = edit(namespace, self.api.clock.now());
        self.pass_on_changes(name, namespace);
        result
    }

    pub(super) fn pass_on_changes(&self, name: &str, namespace: &mut NamespaceIndex) {
        let changed = namespace.copies.take_changed();
        if !changed.is_empty() {
            for queue in [&self.to_wake, &self.to_store] {
                queue.extend(changed.iter().map(|data| (name.to_owned(), data.clone())));
            }
        }
    }

    pub(super) async fn list_if_needed(
        self: &Arc<Self>,
        name: &str,
        objects: &[&DataRef],
        not_before: Option<Timestamp>,
    ) -> Result<(), Error> {
        let objects: Vec<DataRef> = objects.iter().copied().cloned().collect();
        let is_needed = move |namespace: &mut NamespaceIndex, now| {
            let is_too_old = |listed| {
                Some(listed) < not_before || objects.iter().any(|data| namespace.copies.needs_list(data, listed, now))
            };
            namespace.has_gap || namespace.listed.is_none_or(is_too_old)
        };
        if !self.edit(name, &is_needed) {
            return Ok(());
        }
        // Lists of one namespace take turns, and the one before may have done all that was needed.
        let (holders, owned) = (self.clone(), name.to_owned());
        let list = || async move { if holders.edit(&owned, is_needed) { holders.list(&owned).await } else { Ok(()) } };
        self.lists.get(name.to_owned(), ReadBarrier::now(), list).await
    }

    async fn list(&self, name: &str) -> Result<(), Error> {
        let mut reads = self.ledger_was_read.subscribe();
        let read = timeout(LEDGER_PATIENCE, reads.wait_for(Option::is_some)).await;
        read.ok().and_then(|read| read.ok()?.clone()).unwrap_or(Err(Error::TimedOut))?;
        let (began, after_gap, gaps) = self.edit(name, |namespace, now| {
            // Lists that follow one another would leave no other moment for this.
            namespace.expire(now);
            namespace.is_listing = true;
            (now, namespace.has_gap || namespace.listed.is_none(), namespace.gaps)
        });
        let path = Path::core(Some(name), "pods").query("fieldSelector", RUNNING);
        // The whole list is in memory at once, and a copy of each name for each Pod would be a quarter of it.
        let mut names = HashSet::new();
        let holder = |pod: Pod| {
            let mut holder = Holder::of(&pod)?;
            for (data, _) in &mut holder.traces {
                match names.get(data) {
                    Some(shared) => *data = Arc::clone(shared),
                    None => names.extend([data.clone()]),
                }
            }
            Some(holder)
        };
        let listed = self.api.list_with_version("list_pods", path, JSON, holder).await;
        let listed = listed.and_then(|(pods, version)| Ok((pods, version.ok_or_else(Error::without_version)?)));

        // Under one lock with the ledger, because `import` passes over this namespace until it is current.
        let (mut state, now) = (self.state.lock(), self.api.clock.now());
        let HolderIndex { namespaces, ledger, overflowed } = &mut *state;
        // The namespace may have stopped being followed meanwhile.
        let Some(namespace) = namespaces.get_mut(name).filter(|namespace| namespace.is_listing) else { return Ok(()) };
        namespace.is_listing = false;
        namespace.has_gap = namespace.gaps != gaps || (listed.is_err() && after_gap);
        let (pods, version) = listed?;
        namespace.copies.pods_listed(pods, version, after_gap, now);
        for ((_, data), history) in ledger.iter().filter(|((namespace, _), _)| after_gap && namespace == name) {
            namespace.copies.import(data, history.clone(), now);
        }
        if namespace.listed.replace(began).is_none() && overflowed.contains(name) {
            namespace.copies.distrust_ledger();
        }
        self.pass_on_changes(name, namespace);
        Ok(())
    }

    pub(super) async fn read_if_needed(&self, name: &str, data: &DataRef) -> Result<(), Error> {
        let Some(gaps) = self.edit(name, |namespace, _| namespace.copies.needs_read(data).then_some(namespace.gaps))
        else {
            return Ok(());
        };
        let facts = self.store.read(name, data, Vec::new(), ReadBarrier::now()).await?;
        // A read that is ahead of the watch would leave the predecessor to guesswork, although the watch is about to
        // show it. Its next event settles the name too.
        let is_ahead = |watches: &WatchPositions| !watches.have_reported(&(data, facts.as_deref()));
        if self.watches.borrow().get(name).is_some_and(is_ahead) {
            return Ok(());
        }
        self.edit(name, |namespace, now| {
            if namespace.gaps == gaps {
                namespace.copies.object_read(data, Stored::of(facts.as_deref()), now);
            }
        });
        Ok(())
    }

    /// Takes what the ledger has now, which another replica may have written.
    pub fn import(&self, ledger: BTreeMap<NamespacedRef, History>, overflowed: BTreeSet<String>) {
        let (mut state, now) = (self.state.lock(), self.api.clock.now());
        let HolderIndex { namespaces, ledger: before, .. } = &mut *state;
        for (name, history) in ledger.iter().filter(|(name, history)| before.get(name) != Some(history)) {
            if let Some(namespace) = namespaces.get_mut(&name.0).filter(|namespace| namespace.is_current()) {
                namespace.copies.import(&name.1, history.clone(), now);
                self.to_wake.extend([name.clone()]);
            }
        }
        *before = ledger;
        state.overflowed = overflowed;
        self.ledger_was_read.send_replace(Some(Ok(())));
    }

    /// Until the ledger has been read once, a check cannot tell which nodes are stale, and gives this as the reason.
    pub fn ledger_failed(&self, error: Error) {
        self.ledger_was_read.send_modify(|read| {
            if !matches!(read, Some(Ok(()))) {
                *read = Some(Err(error));
            }
        });
    }

    /// What the ledger should have for a name. The outer `None` means that this replica cannot tell yet.
    pub fn export(&self, (namespace, data): &NamespacedRef, leaving: bool) -> Option<Option<History>> {
        let state = self.state.lock();
        let namespace = state.namespaces.get(namespace).filter(|namespace| namespace.is_current())?;
        (!namespace.copies.is_unsettled(data)).then(|| namespace.copies.export(data, leaving, self.api.clock.now()))
    }

    pub fn names(&self) -> Vec<NamespacedRef> {
        let state = self.state.lock();
        let names = state
            .namespaces
            .iter()
            .flat_map(|(name, namespace)| namespace.copies.names().map(move |data| (name, data)));
        names.map(|(name, data)| (name.clone(), data.clone())).collect()
    }

    /// Whether this replica can tell all that the ledger should have for the namespace.
    pub fn knows_all_of(&self, namespace: &str) -> bool {
        let is_settled = |known: &NamespaceIndex| known.is_current() && known.copies.wanted_reads().next().is_none();
        self.has_let_go(namespace) || self.state.lock().namespaces.get(namespace).is_some_and(is_settled)
    }

    /// Whether the namespace is known not to be followed, so that nothing has to be remembered of it.
    pub fn has_let_go(&self, namespace: &str) -> bool {
        self.following.borrow().leaves_out(namespace)
    }

    /// Whether the node is known to have no old copy of the object. This takes no request.
    pub fn is_clean(&self, namespace: &str, data: &DataRef, node: &str) -> bool {
        let history = self.export(&(namespace.into(), data.clone()), false);
        history.is_some_and(|history| history.is_none_or(|history| !history.marks.contains_key(node)))
    }
}

impl NamespaceIndex {
    /// After a gap, the list that is still to come may bring Pods that need what would be forgotten.
    pub fn expire(&mut self, now: Timestamp) {
        self.copies.expire(if self.has_gap { now - LONGEST_GAP } else { now });
    }

    pub fn is_current(&self) -> bool {
        self.listed.is_some() && !self.has_gap
    }
}
