//! Reads Secrets and ConfigMaps from the store, past every cache.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, Path},
            barrier::SharedReads,
            bounded_map::BoundedMap,
        },
    },
    model::{DataRef, Facts, Version, check::facts::AnnotationMatch},
};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

pub type Read = Result<Option<Arc<Facts>>, Error>;

/// Each takes a connection, and up to 1.4 MiB while a large Secret passes through.
const CONCURRENT_READS: usize = 16;
/// Versions can go back when etcd is restored, and a cache would then not reach this one.
const DELETION_LIFETIME: Duration = Duration::from_secs(300);

pub struct Store {
    api: Api,
    reads: SharedReads<(String, DataRef, Vec<AnnotationMatch>), Read>,
    deletions: Mutex<BoundedMap<(String, DataRef), (Version, Instant)>>,
}

impl Store {
    pub fn new(api: Api) -> Self {
        Self { api, reads: SharedReads::new(CONCURRENT_READS), deletions: Mutex::new(BoundedMap::new(2048)) }
    }

    pub fn note_deleted(&self, namespace: &str, object: &DataRef, version: Version) {
        self.deletions.lock().insert((namespace.to_owned(), object.clone()), (version, Instant::now()));
    }

    /// The version at which an object of this name was last seen to be deleted. A read of an absent object has none.
    pub fn deleted_at(&self, namespace: &str, object: &DataRef) -> Option<Version> {
        let deletions = self.deletions.lock();
        let (version, seen) = deletions.get(&(namespace.to_owned(), object.clone()))?;
        (seen.elapsed() < DELETION_LIFETIME).then(|| version.clone())
    }

    /// The object as it was at some moment after `fresh`.
    pub async fn read(&self, namespace: &str, object: &DataRef, matches: Vec<AnnotationMatch>, fresh: Instant) -> Read {
        if !object.can_exist() {
            return Ok(None);
        }
        let key = (namespace.to_owned(), object.clone(), matches.clone());
        let read = || {
            let (api, path) = (self.api.clone(), Path::core(Some(namespace), object.kind.plural()).join(&object.name));
            async move {
                let body = api::optional(api.send(Call::get("read", path)).await)?;
                Ok(body.map(|body| Facts::parse(&body, &matches)).transpose()?.map(Arc::new))
            }
        };
        self.reads.get(key, fresh, read).await
    }
}
