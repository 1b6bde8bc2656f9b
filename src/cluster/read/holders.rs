//! Gathers the evidence for stale nodes: a namespace's running Pods, and what was seen to be deleted.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, Path},
            barrier::SharedReads,
            bounded_map::BoundedMap,
            watch::{self, Change},
        },
    },
    model::{
        DataRef, Facts,
        check::stale::{Holder, Predecessor, Staleness},
        wire::pod::Pod,
    },
};
use futures::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{collections::VecDeque, sync::Arc, time::Duration};
use tokio::time::Instant;

/// A kubelet gives a force-deleted Pod 2 s to stop, and lets go of its objects only after unmounting its volumes.
const FORCE_DELETED_LINGERS: Duration = Duration::from_secs(10);
/// A Pod shows as finished before its volumes are unmounted. One that lands in that moment reads the old copy.
const FINISHED_LINGERS: Duration = Duration::from_secs(5);
/// A list can miss a Pod before the watch has said how it went.
const VANISHED_LINGERS: Duration = Duration::from_secs(1);
/// Longer than the time between two checks of a held Pod.
const STILL_WATCHED: Duration = Duration::from_secs(10);
const MOST_DEPARTED: usize = 4096;
/// About 500 Pods. The cache answers at once, but all in one piece; beyond this the list is read in pages.
const UNPAGED_BYTES: usize = 4 << 20;
const RUNNING: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";

pub struct Holders {
    api: Api,
    lists: SharedReads<String, Result<Arc<Vec<Holder>>, Error>>,
    memory: Mutex<Memory>,
}

struct Memory {
    /// By UID: objects that have no stale copy anywhere, and until when that is taken on trust.
    clean: BoundedMap<String, Instant>,
    stale: BoundedMap<String, (Staleness, Instant)>,
    predecessors: BoundedMap<(String, DataRef), Predecessor>,
    departed: VecDeque<(Instant, String, Holder)>,
}

impl Holders {
    pub fn new(api: Api) -> Self {
        let memory = Memory {
            clean: BoundedMap::new(4096),
            stale: BoundedMap::new(256),
            predecessors: BoundedMap::new(2048),
            departed: VecDeque::new(),
        };
        Self { api, lists: SharedReads::new(2), memory: Mutex::new(memory) }
    }

    /// Those of `objects` that some node holds an older copy of.
    pub async fn stale(
        &self,
        namespace: &str,
        mut objects: Vec<(&DataRef, &Facts)>,
        fresh: Instant,
    ) -> Result<Vec<(DataRef, Staleness)>, Error> {
        let now = Instant::now();
        objects.retain(|(_, facts)| self.memory.lock().clean.get(&facts.uid).is_none_or(|until| *until < now));
        if objects.is_empty() {
            return Ok(Vec::new());
        }
        let running = self.running(namespace, fresh).await?;
        let mut memory = self.memory.lock();
        memory.departed.retain(|(until, ..)| *until > now);
        Ok(objects
            .into_iter()
            .filter_map(|(object, facts)| Some((object.clone(), memory.assess(namespace, object, facts, &running)?)))
            .collect())
    }

    /// Starts the list that [`Holders::stale`] will ask for, if it is given a `fresh` from before now.
    pub fn start_listing(self: &Arc<Self>, namespace: &str) {
        let (holders, namespace, now) = (self.clone(), namespace.to_owned(), Instant::now());
        tokio::spawn(async move { holders.running(&namespace, now).await });
    }

    async fn running(&self, namespace: &str, fresh: Instant) -> Result<Arc<Vec<Holder>>, Error> {
        self.lists.get(namespace.to_owned(), fresh, || running(self.api.clone(), namespace.to_owned())).await
    }

    pub fn note_deleted(&self, namespace: &str, object: &DataRef, json: &[u8]) {
        let Some(mut predecessor) = Predecessor::parse(json) else { return };
        let key = (namespace.to_owned(), object.clone());
        let mut memory = self.memory.lock();
        // After several deletions a Pod may have read any of the objects.
        if let Some(earlier) =
            memory.predecessors.get(&key).filter(|earlier| earlier.surely_mutable == predecessor.surely_mutable)
        {
            predecessor.created = earlier.created;
        }
        memory.predecessors.insert(key, predecessor);
    }

    /// Follows Pods that finish or are deleted, for ever. The watch reports each as it last was while it ran.
    pub async fn run(self: Arc<Self>) {
        let mut changes =
            watch::changes(self.api.clone(), Path::core(None, "pods"), Some(RUNNING.into()), JSON).boxed();
        while let Some(change) = changes.next().await {
            if let Change::Object { namespace, deleted: Some(json), .. } = change
                && let Ok(pod) = api::parse::<Pod>(&json)
                && let Some(holder) = Holder::of(&pod)
            {
                let forced = pod.metadata.deletion_grace_period_seconds == Some(0);
                self.memory.lock().depart(
                    namespace,
                    holder,
                    if forced { FORCE_DELETED_LINGERS } else { FINISHED_LINGERS },
                );
            }
        }
    }
}

impl Memory {
    fn depart(&mut self, namespace: String, mut holder: Holder, lingers: Duration) {
        let now = Instant::now();
        while self.departed.front().is_some_and(|(until, ..)| *until < now) || self.departed.len() >= MOST_DEPARTED {
            self.departed.pop_front();
        }
        holder.departed = true;
        self.departed.push_back((now + lingers, namespace, holder));
    }

    fn assess(&mut self, namespace: &str, object: &DataRef, facts: &Facts, running: &[Holder]) -> Option<Staleness> {
        let now = Instant::now();
        let (earlier, when) = self.stale.remove(&facts.uid).unwrap_or((Staleness::default(), now));
        let vanished =
            |old: &&Holder| !old.departed && when + STILL_WATCHED > now && running.iter().all(|pod| pod.uid != old.uid);
        for holder in earlier.holders().filter(vanished) {
            self.depart(namespace.to_owned(), holder.clone(), VANISHED_LINGERS);
        }
        let departed = self.departed.iter().filter(|(_, from, _)| from == namespace).map(|(.., holder)| holder);
        let predecessor = self.predecessors.get(&(namespace.to_owned(), object.clone()));
        let found = Staleness::find(object, facts, running.iter().chain(departed), predecessor, &earlier);
        if found.nodes.is_empty() {
            // No copy of an earlier object can appear from now on. But the list came from a cache that may be
            // behind, so it is trusted only for as long again as the object has existed.
            let age =
                facts.created.and_then(|created| Duration::try_from(Timestamp::now().duration_since(created)).ok());
            self.clean.insert(facts.uid.clone(), now + age.unwrap_or_default().max(Duration::from_secs(1)));
            return None;
        }
        self.stale.insert(facts.uid.clone(), (found.clone(), now));
        Some(found)
    }
}

async fn running(api: Api, namespace: String) -> Result<Arc<Vec<Holder>>, Error> {
    let path = Path::core(Some(&namespace), "pods").query("fieldSelector", RUNNING);
    let keep = |pod: Pod| Holder::of(&pod);
    let mut holders = Vec::new();
    match api.send(Call::get("list_pods", path.clone().query("resourceVersion", 0)).limit(UNPAGED_BYTES)).await {
        Err(Error::TooLarge) => holders = api.list("list_pods", path, JSON, keep).await?,
        page => drop(api::reduce(&page?, &mut holders, keep)?),
    }
    Ok(Arc::new(holders))
}
