//! The requests of `refgate scan`, all of which only read. What the API refuses is noted, and the scan goes on.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, METADATA_LIST, Metadata, Path},
            retry::Retry,
        },
    },
    model::{DataRef, Kind, rollout::declared::Declared, running::history::WriteHistory},
};
use futures::{StreamExt, stream};
use http::StatusCode;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use tokio::sync::{OnceCell, Semaphore};

const CONCURRENT_READS: usize = 16;
const ATTEMPTS: usize = 3;
/// With fewer objects to read than this, a list would save next to nothing.
const MANY: usize = 64;
/// A list also brings the objects that nothing uses. It is worth that while one in so many is wanted.
const LISTED_PER_WANTED: u64 = 4;

/// A resource, and the namespace in which it could not be read. `None` is the cluster as a whole.
pub type Gap = (String, Option<String>);

pub struct Reader<'a> {
    api: &'a Api,
    producers: Declared,
    /// `None` for every namespace.
    only: Option<&'a str>,
    /// The user's own namespace, for one who may not even list the others.
    own: &'a str,
    namespaces: OnceCell<Vec<String>>,
    gaps: Mutex<BTreeMap<Gap, String>>,
    reads: Semaphore,
    /// A page of Secrets can be tens of megabytes, so only one is on its way at a time.
    lists: Semaphore,
}

/// The objects that were asked for. One that is in neither map could not be read.
#[derive(Default)]
pub struct Objects {
    pub stored: HashMap<DataRef, WriteHistory>,
    pub absent: BTreeSet<DataRef>,
}

impl<'a> Reader<'a> {
    pub fn new(api: &'a Api, own: &'a str, everywhere: bool, producers: Declared) -> Self {
        let (namespaces, gaps) = Default::default();
        let (reads, lists) = (Semaphore::new(CONCURRENT_READS), Semaphore::new(1));
        Self { api, producers, only: (!everywhere).then_some(own), own, namespaces, gaps, reads, lists }
    }

    /// Each with the first error that it gave.
    pub fn into_gaps(self) -> BTreeMap<Gap, String> {
        self.gaps.into_inner()
    }

    pub fn note_gap(&self, resource: &str, namespace: Option<&str>, error: impl ToString) {
        self.gaps.lock().entry((resource.into(), namespace.map(Into::into))).or_insert_with(|| error.to_string());
    }

    /// Notes an error, unless every other request would fail with it too.
    pub fn go_on(&self, resource: &str, namespace: Option<&str>, error: Error) -> Result<(), Error> {
        if error.is_unanswered() || error.is(StatusCode::UNAUTHORIZED) {
            return Err(error);
        }
        if error.is(StatusCode::FORBIDDEN) {
            self.note_gap(resource, namespace, "you are not allowed to")
        } else {
            self.note_gap(resource, namespace, error)
        }
        Ok(())
    }

    /// Hands over each object of a namespaced resource, a page at a time. Returns whether any list was allowed.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: impl Fn(Option<&str>) -> Path,
        mut take: impl FnMut(T),
    ) -> Result<bool, Error> {
        let resource = path(None).resource().to_owned();
        let namespaces = match self.page_through(path(self.only), &mut take).await {
            Ok(()) => return Ok(true),
            // Many people have rights in some namespaces, and none in the cluster as a whole.
            Err(error) if error.is(StatusCode::FORBIDDEN) && self.only.is_none() => self.namespaces().await?,
            Err(error) => return self.go_on(&resource, self.only, error).map(|()| false),
        };
        let mut any = false;
        for namespace in namespaces {
            match self.page_through(path(Some(namespace)), &mut take).await {
                Ok(()) => any = true,
                Err(error) => self.go_on(&resource, Some(namespace), error)?,
            }
        }
        Ok(any)
    }

    /// The same for a resource that has no namespace.
    pub async fn list_global<T: DeserializeOwned>(&self, path: Path, take: impl FnMut(T)) -> Result<(), Error> {
        self.page_through(path.clone(), take).await.or_else(|error| self.go_on(path.resource(), None, error))
    }

    async fn page_through<T: DeserializeOwned>(&self, path: Path, mut take: impl FnMut(T)) -> Result<(), Error> {
        let keep_nothing = |item| {
            take(item);
            None::<()>
        };
        self.api.list("scan", path, JSON, keep_nothing).await.map(drop)
    }

    async fn namespaces(&self) -> Result<&Vec<String>, Error> {
        let list = async || {
            let name = |item: Metadata| item.metadata.name;
            let listed = self.api.list("scan", Path::core(None, "namespaces"), METADATA_LIST, name).await;
            listed.or_else(|error| self.go_on("namespaces", None, error).map(|()| vec![self.own.into()]))
        };
        self.namespaces.get_or_try_init(list).await
    }

    pub async fn objects(&self, namespace: &str, wanted: &BTreeSet<&DataRef>) -> Result<Objects, Error> {
        let mut objects = Objects::default();
        for kind in Kind::ALL {
            self.list_if_cheaper(namespace, kind, wanted, &mut objects).await;
        }
        let rest = Vec::from_iter(wanted.iter().filter(|object| !objects.stored.contains_key(object)));
        let read = async |object: &DataRef| (object.clone(), self.get(namespace, object).await);
        let mut reads = stream::iter(rest).map(|object| read(object)).buffer_unordered(CONCURRENT_READS);
        while let Some((object, read)) = reads.next().await {
            match read {
                Ok(Some(history)) => drop(objects.stored.insert(object, history)),
                Ok(None) => drop(objects.absent.insert(object)),
                Err(error) => self.go_on(object.kind.plural(), Some(namespace), error)?,
            }
        }
        Ok(objects)
    }

    /// An error is of no account here: whatever this does not bring is then read by itself.
    async fn list_if_cheaper(&self, namespace: &str, kind: Kind, wanted: &BTreeSet<&DataRef>, objects: &mut Objects) {
        let count = wanted.iter().filter(|object| object.kind == kind).count();
        if count < MANY {
            return;
        }
        let path = Path::core(Some(namespace), kind.plural());
        let first =
            self.api.json::<Value>(Call::get("scan", path.clone().query("limit", 1)).accept(METADATA_LIST)).await;
        let others = first.ok().and_then(|page| page["metadata"]["remainingItemCount"].as_u64());
        if others.is_none_or(|others| others > LISTED_PER_WANTED * count as u64) {
            return;
        }
        // Helm's records are large, and no Pod reads them.
        let path = if kind == Kind::Secret { path.query("fieldSelector", "type!=helm.sh/release.v1") } else { path };
        let take = |json: Box<RawValue>| {
            let json = json.get().as_bytes();
            let name = api::parse::<Metadata>(json).ok().and_then(|item| item.metadata.name);
            let object = name.map(|name| DataRef::new(kind, name)).filter(|object| wanted.contains(object));
            objects
                .stored
                .extend(object.and_then(|object| Some((object, WriteHistory::parse(json, self.producers).ok()?))));
        };
        let _turn = self.lists.acquire().await;
        let _ = self.page_through(path, take).await;
    }

    async fn get(&self, namespace: &str, object: &DataRef) -> Result<Option<WriteHistory>, Error> {
        if !object.can_exist() {
            return Ok(None);
        }
        let path = Path::core(Some(namespace), object.kind.plural()).join(&object.name);
        let (_turn, mut retry, mut attempt) = (self.reads.acquire().await, Retry::default(), 1);
        loop {
            match api::optional(self.api.send(Call::get("scan", path.clone())).await) {
                Err(error)
                    if attempt < ATTEMPTS && (error.is_unanswered() || error.is(StatusCode::TOO_MANY_REQUESTS)) =>
                {
                    attempt += 1;
                    retry.wait().await;
                }
                answer => return Ok(answer?.map(|json| WriteHistory::parse(&json, self.producers)).transpose()?),
            }
        }
    }
}
