//! Reads Secrets and ConfigMaps from the store, past every cache.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, List, METADATA, METADATA_LIST, Path},
            barrier::{ReadBarrier, SharedReads},
            latest,
            room::{Claim, Room},
            scoped::{self, Following, Scoped},
        },
    },
    model::{
        DataRef, Facts, Kind, Version,
        needs::{Need, annotations::AnnotationMatch},
        rollout::declared::Declared,
        verdict::evidence::Pins,
    },
};
use futures::{Stream, StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;
use serde::Deserialize;
use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::Instant;

pub type Read = Result<Option<Arc<Facts>>, Error>;
type Key = (String, DataRef, Vec<AnnotationMatch>);
/// The version of every object of one kind in a namespace, by name.
type Versions = HashMap<String, Version>;

/// Each takes a connection, and up to 1.4 MiB while a large Secret passes through.
const CONCURRENT_READS: usize = 16;
/// One Pod with many references leaves half of the connections to the others.
const READS_PER_CHECK: usize = CONCURRENT_READS / 2;
/// Versions can go back when etcd is restored, and a cache would then not reach this one.
const DELETION_LIFETIME: Duration = Duration::from_secs(300);

/// Past this size, asking for an object's version first is quicker than fetching it again.
const LARGE_BYTES: usize = 64 << 10;
/// Of all the facts that are in use at one time, and of those among them that are remembered. A thousand keys count as
/// 100 kB.
const FACTS_BYTES: usize = 48 << 20;
const KNOWN_BYTES: usize = 6 << 20;
/// Larger facts are not kept for later checks.
const SHARED_BYTES: usize = 256 << 10;

/// In a burst of Pods with more references of one kind than this, one list shows which objects need no new read.
const MANY: usize = 16;
/// A burst begins when two such checks overlap, and ends after this long without one.
const BURST_PAUSE: Duration = Duration::from_millis(500);
/// A list costs more in a larger namespace. Past these limits it is not used, and not tried again for a while.
const MOST_LISTED: usize = 1000;
const LIST_BYTES: usize = 4 << 20;
const LIST_RETRY: Duration = Duration::from_secs(60);
/// A consistent list can wait 100 ms for etcd. Checks this close together share one, and others do not queue behind it.
const LIST_BATCH: Duration = Duration::from_millis(25);

pub struct Store {
    api: Api,
    producers: Declared,
    reads: SharedReads<Key, Read>,
    deletions: Mutex<LruCache<(String, DataRef), (Version, Instant)>>,
    lists: SharedReads<(String, Kind, u128), Option<Arc<Versions>>>,
    bursts: Mutex<LruCache<(String, Kind), Burst>>,
    /// Large objects, and what Pods with many references have read. An entry is used only once the store has shown it to
    /// be current.
    known: Mutex<Known>,
    room: Arc<Mutex<Room>>,
    started: Instant,
}

struct Known {
    facts: LruCache<Key, Arc<Facts>>,
    bytes: usize,
}

impl Known {
    fn remember(&mut self, key: Key, facts: &Arc<Facts>) {
        if facts.bytes > SHARED_BYTES || self.facts.get(&key).is_some_and(|known| Arc::ptr_eq(known, facts)) {
            return;
        }
        self.bytes += Self::weight(&key, facts);
        if let Some((key, replaced)) = self.facts.push(key, facts.clone()) {
            self.bytes -= Self::weight(&key, &replaced);
        }
        while self.bytes > KNOWN_BYTES
            && let Some((key, oldest)) = self.facts.pop_lru()
        {
            self.bytes -= Self::weight(&key, &oldest);
        }
    }

    /// The facts have a copy of each match that came out true.
    fn weight((_, _, matches): &Key, facts: &Facts) -> usize {
        let asked: usize = matches.iter().map(|(name, expected)| 128 + name.len() + expected.text().len()).sum();
        facts.bytes + 2 * asked
    }
}

#[derive(Default)]
struct Burst {
    /// Each check that is under way holds a clone.
    checks: Arc<()>,
    until: Option<Instant>,
    no_list_until: Option<Instant>,
}

impl Store {
    pub fn new(api: Api, producers: Declared) -> Self {
        Self {
            api,
            producers,
            reads: SharedReads::new(CONCURRENT_READS).keeping(|read| bytes(read) <= SHARED_BYTES),
            deletions: Mutex::new(latest(2048)),
            lists: SharedReads::new(8),
            bursts: Mutex::new(latest(256)),
            known: Mutex::new(Known { facts: LruCache::unbounded(), bytes: 0 }),
            room: Arc::new(Mutex::new(Room::of(FACTS_BYTES))),
            started: Instant::now(),
        }
    }

    /// The metadata of each change to a Secret, or to a ConfigMap.
    pub fn changes(&self, following: Following, kind: Kind) -> impl Stream<Item = Scoped> + Send + use<> {
        scoped::changes(
            self.api.clone(),
            following,
            move |namespace| Path::core(namespace, kind.plural()),
            None,
            METADATA,
        )
    }

    pub fn note_deleted(&self, namespace: &str, object: &DataRef, version: Version) {
        self.deletions.lock().put((namespace.to_owned(), object.clone()), (version, Instant::now()));
    }

    /// The version at which an object of this name was last seen to be deleted. A read of an absent object has none.
    pub fn deleted_at(&self, namespace: &str, object: &DataRef) -> Option<Version> {
        let deletions = self.deletions.lock();
        let (version, seen) = deletions.peek(&(namespace.to_owned(), object.clone()))?;
        (seen.elapsed() < DELETION_LIFETIME).then(|| version.clone())
    }

    /// Every object as it was at some moment after the barrier.
    pub async fn pin(&self, namespace: &str, needs: &[Need], barrier: ReadBarrier) -> Pins {
        let mut many = HashMap::new();
        for kind in Kind::ALL {
            if needs.iter().filter(|need| need.object.kind == kind).count() > MANY {
                many.insert(kind, self.join_burst(namespace, kind, barrier).await);
            }
        }
        let (many, is_full) = (&many, &AtomicBool::new(false));
        let read = |need| async move {
            // The rest would be fetched only to be dropped.
            if is_full.load(Relaxed) {
                return Err(Error::NoRoom);
            }
            let read = self.pin_one(namespace, need, barrier, many).await;
            is_full.fetch_or(matches!(read, Err(Error::NoRoom)), Relaxed);
            read
        };
        let reads = Vec::from_iter(needs.iter().map(read));
        let reads: Vec<_> = stream::iter(reads).buffered(READS_PER_CHECK).collect().await;
        Pins(needs.iter().zip(reads).map(|(need, read)| (need.object.clone(), read.into())).collect())
    }

    async fn pin_one(&self, namespace: &str, need: &Need, barrier: ReadBarrier, many: &HashMap<Kind, InBurst>) -> Read {
        let Some(InBurst { versions, .. }) = many.get(&need.object.kind) else {
            return self.read(namespace, &need.object, need.matches(), barrier).await;
        };
        let key = (namespace.to_owned(), need.object.clone(), need.matches());
        if let Some(versions) = versions {
            let Some(version) = versions.get(&need.object.name) else { return Ok(None) };
            if let Some(facts) = self.known.lock().facts.get(&key).filter(|facts| facts.version == *version) {
                return Ok(Some(facts.clone()));
            }
        }
        let read = self.read(namespace, &need.object, need.matches(), barrier).await;
        if let Ok(Some(facts)) = &read {
            self.known.lock().remember(key, facts);
        }
        read
    }

    /// The object as it was at some moment after the barrier.
    pub async fn read(
        &self,
        namespace: &str,
        object: &DataRef,
        matches: Vec<AnnotationMatch>,
        barrier: ReadBarrier,
    ) -> Read {
        if !object.can_exist() {
            return Ok(None);
        }
        let key = (namespace.to_owned(), object.clone(), matches.clone());
        let read = || {
            let (api, path) = (self.api.clone(), Path::core(Some(namespace), object.kind.plural()).join(&object.name));
            let large = self.known.lock().facts.get(&key).filter(|known| known.source_bytes > LARGE_BYTES).cloned();
            let (producers, room, namespace) = (self.producers, self.room.clone(), namespace.to_owned());
            async move {
                if let Some(known) = large {
                    let call = Call::get("read", path.clone()).accept(METADATA);
                    let Some(now) = api::optional(api.json::<Item>(call).await)? else { return Ok(None) };
                    if now.metadata.resource_version == known.version {
                        return Ok(Some(known));
                    }
                }
                let Some(body) = api::optional(api.send(Call::get("read", path)).await)? else { return Ok(None) };
                let facts = Facts::parse(&body, &matches, producers)?;
                let claim = Claim::new(&room, namespace, facts.bytes).ok_or(Error::NoRoom)?;
                Ok(Some(Arc::new(Facts { _claim: Some(Arc::new(claim)), ..facts })))
            }
        };
        let read = self.reads.get(key.clone(), barrier, read).await;
        if let Ok(Some(facts)) = &read
            && facts.source_bytes > LARGE_BYTES
        {
            self.known.lock().remember(key, facts);
        }
        read
    }

    async fn join_burst(&self, namespace: &str, kind: Kind, barrier: ReadBarrier) -> InBurst {
        let (now, key) = (Instant::now(), (namespace.to_owned(), kind));
        let (_check, lists) = {
            let mut bursts = self.bursts.lock();
            let burst = bursts.get_or_insert_mut(key.clone(), Burst::default);
            let overlaps = Arc::strong_count(&burst.checks) > 1;
            if overlaps {
                burst.until = Some(now + BURST_PAUSE);
            }
            (burst.checks.clone(), burst.until > Some(now) && burst.no_list_until < Some(now))
        };
        if !lists {
            return InBurst { _check, versions: None };
        }
        let list = || list_versions(self.api.clone(), Path::core(Some(namespace), kind.plural()));
        let versions =
            self.lists.get((key.0.clone(), kind, barrier.batch(self.started, LIST_BATCH)), barrier, list).await;
        if versions.is_none() {
            self.bursts.lock().get_or_insert_mut(key, Burst::default).no_list_until = Some(now + LIST_RETRY);
        }
        InBurst { _check, versions }
    }
}

struct InBurst {
    _check: Arc<()>,
    versions: Option<Arc<Versions>>,
}

fn bytes(read: &Read) -> usize {
    read.iter().flatten().map(|facts| facts.bytes).sum()
}

#[derive(Deserialize)]
struct Item {
    metadata: Meta,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Meta {
    name: String,
    resource_version: Version,
}

/// `None` where one request does not give them all. The objects are then read one by one, which reports any error.
async fn list_versions(api: Api, path: Path) -> Option<Arc<Versions>> {
    let call = Call::get("read", path.query("limit", MOST_LISTED)).accept(METADATA_LIST).limit(LIST_BYTES);
    let list = api.json::<List<Item>>(call).await.ok().filter(|list| list.metadata.next.is_empty())?;
    let versions = list.items.into_iter().flatten().map(|item| (item.metadata.name, item.metadata.resource_version));
    Some(Arc::new(versions.collect()))
}
