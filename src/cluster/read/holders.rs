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
        },
        read::data::Store,
    },
    model::{
        DataRef, Facts, Kind, Version,
        check::{
            copies::Copies,
            evidence::OldCopies,
            history::{History, Stored, Uid},
            holder::Holder,
        },
        wire::pod::Pod,
    },
};
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{
    sync::{Notify, SetOnce, watch},
    time::{Instant, timeout_at},
};

pub(super) const RUNNING: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";

/// A watch that has not caught up in this long is not about to.
const WORTH_A_LIST: Duration = Duration::from_millis(500);

/// A name of a Secret or ConfigMap, with its namespace.
pub type Name = (String, DataRef);

pub struct Holders {
    pub(super) api: Api,
    store: Arc<Store>,
    pub(super) state: Mutex<State>,
    lists: SharedReads<String, Result<(), Error>>,
    /// How far the watches of Secrets and ConfigMaps have got.
    pub(super) positions: watch::Sender<HashMap<Kind, Version>>,
    /// Set in `serve`. A command that runs once has no watches and no ledger, and goes by one list.
    pub(super) is_followed: OnceLock<()>,
    ledger_was_read: SetOnce<()>,
    /// Names whose history has changed, for the controller to wake their Pods and for the ledger to store them.
    pub to_wake: Changed,
    pub to_store: Changed,
}

#[derive(Default)]
pub(super) struct State {
    pub namespaces: HashMap<String, Namespace>,
    /// The end of the last gap in the watch of Pods.
    pub watched_since: Option<Timestamp>,
    /// Counts the gaps in all three watches, so that a read can tell whether there was one while it ran.
    pub gaps: u64,
    ledger: BTreeMap<Name, History>,
}

#[derive(Default)]
pub(super) struct Namespace {
    pub copies: Copies,
    /// When its last list began. Until there has been one, only the Pods that leave are noted.
    pub listed: Option<Timestamp>,
    pub has_gap: bool,
    /// While a list is under way, the Pods that the watch has reported since it began.
    pub reported: Option<HashSet<Uid>>,
    pub asked: Option<Instant>,
}

#[derive(Default)]
pub struct Changed {
    names: Mutex<BTreeSet<Name>>,
    added: Notify,
}

impl Changed {
    pub fn extend(&self, names: impl IntoIterator<Item = Name>) {
        self.names.lock().extend(names);
        self.added.notify_one();
    }

    /// Waits until there is at least one.
    pub async fn take(&self) -> BTreeSet<Name> {
        while self.names.lock().is_empty() {
            self.added.notified().await;
        }
        std::mem::take(&mut self.names.lock())
    }
}

impl Holders {
    pub fn new(api: Api, store: Arc<Store>) -> Self {
        let (state, positions, is_followed, ledger_was_read, to_wake, to_store) = Default::default();
        Self {
            api,
            store,
            state,
            lists: SharedReads::new(8),
            positions,
            is_followed,
            ledger_was_read,
            to_wake,
            to_store,
        }
    }

    /// What is known about old copies of these objects. It waits for a watch that is late, but only for `patience`.
    pub async fn old_copies(
        self: &Arc<Self>,
        namespace: &str,
        pins: Vec<(&DataRef, Option<&Facts>)>,
        patience: Duration,
    ) -> Result<Vec<(DataRef, OldCopies)>, Error> {
        // Once the watch has reported an object, it has also reported the deletion of every predecessor.
        let is_watched = |positions: &HashMap<Kind, Version>, (data, facts): &(&DataRef, Option<&Facts>)| {
            self.is_followed.get().is_none()
                || facts.is_none_or(|facts| positions.get(&data.kind) >= Some(&facts.version))
        };
        let mut positions = self.positions.subscribe();
        let caught_up = positions.wait_for(|positions| pins.iter().all(|pin| is_watched(positions, pin)));
        drop(timeout_at(Instant::now() + patience, caught_up).await);

        let objects: Vec<_> = pins.iter().map(|(data, _)| *data).collect();
        let positions = self.positions.borrow().clone();
        let has_late_unused = self.edit(namespace, |namespace, now| {
            namespace.asked = Some(Instant::now());
            namespace.copies.expire_pods(now);
            pins.iter().any(|pin| !is_watched(&positions, pin) && !namespace.copies.is_in_use(pin.0))
        });
        // No node has a copy of what no Pod uses, however late the watch of objects is. But the watch of Pods may be
        // just as late, so that takes a list.
        let listed_after = (has_late_unused && patience >= WORTH_A_LIST).then(|| self.api.clock.now());
        self.list_if_needed(namespace, &objects, listed_after).await?;
        for data in objects {
            self.read_if_needed(namespace, data).await?;
        }
        let watched_since = self.state.lock().watched_since;
        Ok(self.edit(namespace, |Namespace { copies, has_gap, .. }, now| {
            let answer = |pin @ (data, facts): &(&DataRef, Option<&Facts>)| {
                let is_known = is_watched(&positions, pin) || (listed_after.is_some() && !copies.is_in_use(data));
                match is_known && !*has_gap {
                    true => ((*data).clone(), copies.old_copies(data, &Stored::of(*facts), watched_since, now)),
                    false => ((*data).clone(), OldCopies::WatchBehind),
                }
            };
            pins.iter().map(answer).collect()
        }))
    }

    pub(super) fn edit<T>(&self, name: &str, edit: impl FnOnce(&mut Namespace, Timestamp) -> T) -> T {
        let mut state = self.state.lock();
        let namespace = state.namespaces.entry(name.to_owned()).or_default();
        let result = edit(namespace, self.api.clock.now());
        self.pass_on_changes(name, namespace);
        result
    }

    pub(super) fn pass_on_changes(&self, name: &str, namespace: &mut Namespace) {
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
        let is_needed = move |namespace: &mut Namespace, _| {
            let is_too_old = |listed| {
                Some(listed) < not_before || objects.iter().any(|data| namespace.copies.needs_list(data, listed))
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
        if self.is_followed.get().is_some() {
            self.ledger_was_read.wait().await;
        }
        let (began, after_gap) = self.edit(name, |namespace, now| {
            namespace.reported = Some(HashSet::new());
            (now, namespace.has_gap || namespace.listed.is_none())
        });
        let gaps = self.state.lock().gaps;
        let path = Path::core(Some(name), "pods").query("fieldSelector", RUNNING);
        let listed = self.api.list("list_pods", path, JSON, |pod: Pod| Holder::of(&pod)).await;

        let state = self.state.lock();
        let stored = state.ledger.iter().filter(|((namespace, _), _)| after_gap && namespace == name);
        let stored: Vec<_> = stored.map(|((_, data), history)| (data.clone(), history.clone())).collect();
        let had_gap_meanwhile = state.gaps != gaps;
        drop(state);
        self.edit(name, |namespace, now| {
            let reported = namespace.reported.take().unwrap_or_default();

            namespace.has_gap = had_gap_meanwhile || (listed.is_err() && after_gap);
            namespace.copies.pods_listed(listed?, &reported, after_gap, now);
            stored.into_iter().for_each(|(data, history)| namespace.copies.import(&data, history, now));
            namespace.listed = Some(began);
            Ok(())
        })
    }

    pub(super) async fn read_if_needed(&self, name: &str, data: &DataRef) -> Result<(), Error> {
        if !self.edit(name, |namespace, _| namespace.copies.needs_read(data)) {
            return Ok(());
        }
        let gaps = self.state.lock().gaps;
        let facts = self.store.read(name, data, Vec::new(), ReadBarrier::now()).await?;
        if self.state.lock().gaps == gaps {
            self.edit(name, |namespace, now| namespace.copies.object_read(data, Stored::of(facts.as_deref()), now));
        }
        Ok(())
    }

    /// Takes what the ledger has now, which another replica may have written.
    pub fn import(&self, ledger: BTreeMap<Name, History>) {
        let (mut state, now) = (self.state.lock(), self.api.clock.now());
        let State { namespaces, ledger: before, .. } = &mut *state;
        for (name, history) in ledger.iter().filter(|(name, history)| before.get(name) != Some(history)) {
            if let Some(namespace) = namespaces.get_mut(&name.0).filter(|namespace| namespace.is_current()) {
                namespace.copies.import(&name.1, history.clone(), now);
                self.to_wake.extend([name.clone()]);
            }
        }
        *before = ledger;
        let _ = self.ledger_was_read.set(());
    }

    /// What the ledger should have for a name. The outer `None` means that this replica cannot tell yet.
    pub fn export(&self, (namespace, data): &Name, leaving: bool) -> Option<Option<History>> {
        let state = self.state.lock();
        let namespace = state.namespaces.get(namespace).filter(|namespace| namespace.is_current())?;
        (!namespace.copies.is_unsettled(data)).then(|| namespace.copies.export(data, leaving))
    }

    pub fn names(&self) -> Vec<Name> {
        let state = self.state.lock();
        let names = state
            .namespaces
            .iter()
            .flat_map(|(name, namespace)| namespace.copies.names().map(move |data| (name, data)));
        names.map(|(name, data)| (name.clone(), data.clone())).collect()
    }

    pub fn follows(&self, namespace: &str) -> bool {
        self.state.lock().namespaces.get(namespace).is_some_and(|namespace| namespace.asked.is_some())
    }
}

impl Namespace {
    pub fn is_current(&self) -> bool {
        self.listed.is_some() && !self.has_gap
    }
}
