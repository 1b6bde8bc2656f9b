//! Reads producers, and what `wait-for` names, from the store.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, METADATA, Metadata, Path},
            barrier::{ReadBarrier, SharedReads},
        },
        read::{
            producer_index::{ProducerIndex, ProducerSighting},
            served::Discovery,
        },
    },
    model::{
        Needs, ResourceRef, ResourceType,
        needs::catalog::{Catalog, Served},
        rollout::{declared::ProducerKind, state::SpecChange},
        wire::resource::Resource,
    },
};
use futures::future::join_all;
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use tokio::sync::{SetOnce, watch};

/// etcd stores 1.5 MiB at most.
pub(in crate::cluster) const RESOURCE_BYTES: usize = 2 << 20;
/// Each costs a read, and a tenant can point any number at one Secret.
const MOST_PRODUCERS_PER_OBJECT: usize = 32;

type Listed = Result<Arc<Vec<ProducerSighting>>, Error>;
pub type ResourceRead = Result<Option<Arc<Resource>>, Error>;

#[derive(Default)]
pub struct Producers {
    pub found: Vec<ProducerSighting>,
    /// Why some kind could not be listed this time, so that there may be more.
    pub failure: Option<Error>,
}

pub struct Resources {
    pub(in crate::cluster) api: Api,
    pub(in crate::cluster) catalog: Mutex<Arc<Catalog>>,
    pub(in crate::cluster) index: Mutex<ProducerIndex>,
    pub(in crate::cluster) waits_for_producers: bool,
    pub(in crate::cluster) has_started: SetOnce<()>,
    /// The kinds that some Pod has waited for. Others are not watched, unless they are producers.
    pub(in crate::cluster) awaited: watch::Sender<BTreeSet<ResourceType>>,
    reads: SharedReads<(String, ResourceRef), ResourceRead>,
    lists: SharedReads<(String, ResourceType), Listed>,
}

impl Resources {
    pub fn new(api: Api, catalog: Catalog, waits_for_producers: bool) -> Self {
        let (index, has_started, awaited) = Default::default();
        let catalog = Mutex::new(Arc::new(catalog));
        let (reads, lists) = (SharedReads::new(16), SharedReads::new(8));
        Self { api, catalog, index, waits_for_producers, has_started, awaited, reads, lists }
    }

    /// The kinds of producer that Pods wait for.
    pub fn followed(&self) -> impl Iterator<Item = &'static ProducerKind> {
        self.catalog().producers.iter().filter(|_| self.waits_for_producers)
    }

    pub(in crate::cluster) fn followed_as(&self, of: &ResourceType) -> Option<&'static ProducerKind> {
        self.followed().find(|kind| kind.of == *of)
    }

    pub fn change(&self, namespace: &str, name: &ResourceRef, read: &Resource) -> Option<SpecChange> {
        self.index.lock().change(namespace, name, read)
    }

    pub(in crate::cluster) fn discovery(&self) -> Discovery {
        let mut wanted = BTreeSet::from_iter(self.catalog().listed.iter().cloned());
        wanted.extend(self.followed().map(|kind| kind.of.clone()));
        // A Pod that waits is woken by a change to its workload.
        let workloads = ["deployments", "replicasets", "statefulsets", "daemonsets"];
        wanted.extend(workloads.map(|plural| ResourceType::namespaced("apps", plural)));
        Discovery::new(wanted.into_iter().collect())
    }

    /// Returns whether that is news.
    pub(in crate::cluster) fn set_served(&self, served: Vec<Served>) -> bool {
        let mut catalog = self.catalog.lock();
        let is_news = catalog.served != served;
        Arc::make_mut(&mut catalog).served = served;
        is_news
    }

    /// Asks once what the cluster serves. A check waits for this, unless the resources are followed.
    pub async fn discover(&self) -> Result<(), Error> {
        let served = self.discovery().ask(&self.api).await;
        let _ = self.has_started.set(());
        self.set_served(served?);
        Ok(())
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }

    /// A replica that did not know yet which producers are installed would release the Pods that wait for them.
    pub async fn started(&self) {
        self.has_started.wait().await;
    }

    pub fn has_started(&self) -> bool {
        self.has_started.initialized()
    }

    /// Has changes to objects of this kind reported from now on.
    pub fn watch(&self, of: &ResourceType) {
        self.awaited.send_if_modified(|awaited| !awaited.contains(of) && awaited.insert(of.clone()));
    }

    /// The producers that are known to write any of the Pod's objects. Where the index does not cover the namespace, as
    /// in a command or just after an opt-in, they are listed.
    pub async fn producers(&self, namespace: &str, needs: &Needs) -> Producers {
        let mut producers = self.list(namespace, needs, |of| !self.index.lock().covers(of, namespace)).await;
        let index = self.index.lock();
        let writing =
            needs.objects.iter().map(|need| index.writing(namespace, &need.object).take(MOST_PRODUCERS_PER_OBJECT));
        producers.found.extend(writing.flatten().cloned());
        producers
    }

    /// The same from the store, which has those too that no watch has brought yet.
    pub async fn list_producers(&self, namespace: &str, needs: &Needs) -> Producers {
        self.list(namespace, needs, |_| true).await
    }

    async fn list(&self, namespace: &str, needs: &Needs, wanted: impl Fn(&ResourceType) -> bool) -> Producers {
        let (catalog, barrier) = (self.catalog(), ReadBarrier::now());
        let list = |served: &Served| {
            let kind = self
                .followed_as(&served.of)
                .filter(|kind| kind.names_its_targets() && !needs.objects.is_empty() && wanted(&served.of))?;
            let (api, path) = (self.api.clone(), Path::served(served, Some(namespace)));
            let list = move || async move { list_kind(&api, kind, path).await.map(Arc::new) };
            Some(self.lists.get((namespace.to_owned(), served.of.clone()), barrier, list))
        };
        let lists = join_all(Vec::from_iter(catalog.served.iter().filter_map(list))).await;
        let is_relevant = |sighting: &&ProducerSighting| sighting.targets.iter().any(|target| needs.names(target));
        let mut failures = lists.iter().filter_map(|list| list.as_ref().err());
        let failure = failures.find(|error| !is_beyond_reach(error) && !matches!(error, Error::NotServed)).cloned();
        let relevant = lists.iter().flatten().flat_map(|list| list.iter()).filter(is_relevant);
        Producers { found: relevant.take(MOST_PRODUCERS_PER_OBJECT * needs.objects.len()).cloned().collect(), failure }
    }

    /// The object as it was at some moment after the barrier. One of a kind that is not served is absent.
    pub async fn read(&self, namespace: &str, name: &ResourceRef, barrier: ReadBarrier) -> ResourceRead {
        let catalog = self.catalog();
        let Some(served) = catalog.served(&name.of) else { return Ok(None) };
        let read = || {
            get(self.api.clone(), Call::get("read_resource", Path::served(served, Some(namespace)).join(&name.name)))
        };
        self.reads.get((namespace.to_owned(), name.clone()), barrier, read).await
    }

    pub async fn namespace_labels(&self, namespace: &str) -> Option<BTreeMap<String, String>> {
        let call = Call::get("read_resource", Path::core(None, "namespaces").join(namespace)).accept(METADATA);
        self.api.json::<Metadata>(call).await.ok()?.metadata.labels
    }
}

pub(in crate::cluster) async fn get(api: Api, call: Call) -> ResourceRead {
    let json = api::optional(api.send(call.limit(RESOURCE_BYTES)).await)?;
    json.map(|json| Resource::parse(&json).map(Arc::new).ok_or(Error::TooLarge)).transpose()
}

/// Whether trying again would give the same error. Nothing is inferred from such an object, so it holds no Pod.
pub fn is_beyond_reach(error: &Error) -> bool {
    error.is(StatusCode::FORBIDDEN) || matches!(error, Error::TooLarge)
}

pub(in crate::cluster) async fn list_kind(
    api: &Api,
    kind: &'static ProducerKind,
    path: Path,
) -> Result<Vec<ProducerSighting>, Error> {
    // One tenant's object that cannot be parsed must not hide everyone else's.
    let sighting = |json: Box<RawValue>| Some(ProducerSighting::of(kind, Resource::parse(json.get().as_bytes())?));
    api.list("list_producers", path, JSON, sighting).await
}
