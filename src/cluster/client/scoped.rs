//! Watches that come and go with the namespaces that are followed.
//!
//! A resource is watched in each of those namespaces, or once for the whole cluster. A change from one way to the other
//! is a gap, like a restart.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::Path,
            watch::{self, Bookmark, Change, Object},
        },
        scope::{Followed, Scope},
    },
    model::Version,
};
use futures::{
    Stream, StreamExt,
    stream::{self, AbortHandle, BoxStream, SelectAll},
};
use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
    sync::Arc,
};

/// It changes when a namespace opts in or is done with.
pub type Following = tokio::sync::watch::Receiver<Arc<Followed>>;

pub enum Scoped {
    /// In these namespaces, changes up to this version may have been missed. It is each namespace's first item.
    Gap(Vec<String>, Option<Version>),
    Object(Object),
    /// The watch of these namespaces has failed, and goes on trying.
    Failed(Vec<String>, Error),
    /// Nothing more is reported of this namespace, until its next gap.
    Ended(String),
}

/// The changes to one resource in the namespaces that are followed. `path` gives its collection in a scope.
pub(in crate::cluster) fn changes(
    api: Api,
    mut following: Following,
    path: impl Fn(Option<&str>) -> Path + Send + Sync + 'static,
    selector: Option<&'static str>,
    accept: &'static str,
) -> impl Stream<Item = Scoped> + Send {
    let start = move |scope: &Scope, bookmark| {
        watch::try_changes(api.clone(), path(scope.namespace()), selector.map(Into::into), accept, bookmark).boxed()
    };
    following.mark_changed();
    stream::unfold((Switch::new(start), following), async |(mut switch, mut following)| {
        loop {
            if let Some(item) = switch.due.pop_front() {
                return Some((item, (switch, following)));
            }
            tokio::select! {
                biased;
                Ok(()) = following.changed() => switch.follow(following.borrow_and_update().clone()),
                Some((scope, change)) = switch.streams.next() => switch.take(&scope, change),
                else => return None,
            }
        }
    })
}

type Changes = BoxStream<'static, Result<Change, Error>>;

struct Switch<Start> {
    start: Start,
    followed: Arc<Followed>,
    streams: SelectAll<BoxStream<'static, (Scope, Result<Change, Error>)>>,
    running: HashMap<Scope, (AbortHandle, Bookmark)>,
    due: VecDeque<Scoped>,
}

impl<Start: Fn(&Scope, Bookmark) -> Changes> Switch<Start> {
    fn new(start: Start) -> Self {
        let (followed, streams, running, due) = Default::default();
        Self { start, followed, streams, running, due }
    }

    fn follow(&mut self, next: Arc<Followed>) {
        self.due.extend(self.followed.namespaces.difference(&next.namespaces).cloned().map(Scoped::Ended));
        let scopes = next.scopes();
        for (_, (handle, _)) in self.running.extract_if(|scope, _| !scopes.contains(scope)) {
            handle.abort();
        }
        for scope in scopes {
            if !self.running.contains_key(&scope) {
                let bookmark = Bookmark::default();
                let (changes, handle) = stream::abortable((self.start)(&scope, bookmark.clone()));
                self.running.insert(scope.clone(), (handle, bookmark));
                self.streams.push(changes.map(move |change| (scope.clone(), change)).boxed());
            }
        }
        // A watch that is under way has no gap of its own to report, for the namespaces that are new to it.
        let under_way = self.running.get(&Scope::Cluster).and_then(|(_, bookmark)| bookmark.lock().clone());
        let new = Vec::from_iter(next.namespaces.difference(&self.followed.namespaces).cloned());
        if let Some(version) = under_way.filter(|_| !new.is_empty()) {
            self.due.push_back(Scoped::Gap(new, version.parse().ok()));
        }
        self.followed = next;
    }

    fn take(&mut self, scope: &Scope, change: Result<Change, Error>) {
        let covered = || Vec::from_iter(self.followed.namespaces.iter().filter(|name| scope.contains(name)).cloned());
        let item = match change {
            Err(error) => Scoped::Failed(covered(), error),
            Ok(Change::Gap(version)) => Scoped::Gap(covered(), version),
            Ok(Change::Object(object)) if self.followed.namespaces.contains(&object.namespace) => {
                Scoped::Object(object)
            }
            Ok(Change::Object(_)) => return,
        };
        self.due.push_back(item);
    }
}

/// Runs one stream for each of the `keys`, for watches that begin with a list and so need no bookmark. When a key
/// goes, its stream is stopped, and there is a last item from `ended`. It starts with the keys at the time of the call.
pub fn each<K: Clone + Eq + Hash + Send, T: Send + 'static>(
    mut following: Following,
    keys: fn(&Followed) -> Vec<K>,
    start: impl Fn(&K) -> BoxStream<'static, T> + Send + Sync,
    ended: impl Fn(K) -> Option<T> + Send + Sync,
) -> impl Stream<Item = T> + Send {
    let (mut streams, mut running) = (SelectAll::new(), HashMap::new());
    let add = move |wanted: Vec<K>, streams: &mut SelectAll<_>, running: &mut HashMap<K, AbortHandle>| {
        for key in wanted {
            running.entry(key).or_insert_with_key(|key| {
                let (stream, handle) = stream::abortable(start(key));
                streams.push(stream);
                handle
            });
        }
    };
    add(keys(&following.borrow_and_update()), &mut streams, &mut running);
    let state = (following, streams, running, add, ended);
    let batches = stream::unfold(state, move |mut state| async move {
        let (following, streams, running, add, ended) = &mut state;
        let items = tokio::select! {
            biased;
            Ok(()) = following.changed() => {
                let wanted = keys(&following.borrow_and_update());
                let gone = running.extract_if(|key, _| !wanted.contains(key));
                let last = gone.inspect(|(_, handle)| handle.abort()).filter_map(|(key, _)| ended(key)).collect();
                add(wanted, streams, running);
                last
            }
            Some(item) = streams.next() => vec![item],
            else => return None,
        };
        Some((stream::iter(items), state))
    });
    batches.flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::seeded;
    use futures::FutureExt;
    use parking_lot::Mutex;
    use proptest::prelude::*;
    use std::task::Poll;

    const NAMES: [&str; 3] = ["a", "b", "c"];

    /// The namespace of each write so far. The first has the version 2.
    type Writes = Arc<Mutex<Vec<&'static str>>>;

    /// A watch of those writes, which delivers nothing while it is `stalled`.
    fn watch(writes: Writes, stalled: Arc<Mutex<Option<Scope>>>, scope: Scope, bookmark: Bookmark) -> Changes {
        let next = move || {
            let (writes, mut bookmark) = (writes.lock(), bookmark.lock());
            let Some(at) = bookmark.as_ref().map(|at| at.parse::<usize>().unwrap()) else {
                return Some(Change::Gap(bookmark.insert((writes.len() + 1).to_string()).parse().ok()));
            };
            let (namespace, version) = writes
                .iter()
                .zip(2..)
                .find(|(name, version)| *version > at && scope.contains(name))
                .filter(|_| stalled.lock().as_ref() != Some(&scope))?;
            let version = bookmark.insert(version.to_string()).parse().ok();
            let (name, json) = Default::default();
            Some(Change::Object(Object { namespace: namespace.to_string(), name, version, deleted: false, json }))
        };
        stream::poll_fn(move |context| match next() {
            Some(change) => Poll::Ready(Some(Ok(change))),
            None => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
        })
        .boxed()
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_namespace_hears_of_each_write_since_its_last_gap_once_and_in_order(
            steps in prop::collection::vec((0..4, 0..3usize, any::<bool>()), 1..60),
        ) {
            let (writes, stalled) = (Writes::default(), Arc::new(Mutex::new(None)));
            let mut switch = Switch::new(|scope: &Scope, at| watch(writes.clone(), stalled.clone(), scope.clone(), at));
            let drain = |switch: &mut Switch<_>| {
                for _ in 0..200 {
                    if let Some(Some((scope, change))) = switch.streams.next().now_or_never() {
                        switch.take(&scope, change);
                    }
                }
            };
            let mut followed = Followed { namespaces: ["a".into(), "b".into()].into(), ..Followed::default() };
            switch.follow(followed.clone().into());
            drain(&mut switch);
            for (action, index, flag) in steps {
                match action {
                    0 => writes.lock().push(NAMES[index]),
                    1 => *stalled.lock() = Some(if flag { Scope::Cluster } else { Scope::Namespace(NAMES[index].into()) }),
                    2 => followed.cluster_wide = flag,
                    _ if flag => drop(followed.namespaces.insert("c".into())),
                    _ => drop(followed.namespaces.remove("c")),
                }
                switch.follow(followed.clone().into());
                drain(&mut switch);
            }
            *stalled.lock() = None;
            drain(&mut switch);
            for name in &followed.namespaces {
                let (mut gap, mut heard) = (None, Vec::new());
                for item in &switch.due {
                    match item {
                        Scoped::Gap(names, version) if names.contains(name) => {
                            gap = version.clone();
                            heard.clear();
                        }
                        Scoped::Object(object) if object.namespace == *name => heard.extend(object.version.clone()),
                        _ => {}
                    }
                }
                let own = writes.lock().clone().into_iter().zip(2..).filter(|(other, _)| other == name);
                let versions = own.map(|(_, version)| version.to_string().parse::<Version>().unwrap());
                prop_assert!(gap.is_some());
                prop_assert_eq!(heard, Vec::from_iter(versions.filter(|version| Some(version) > gap.as_ref())));
            }
        }
    }
}
