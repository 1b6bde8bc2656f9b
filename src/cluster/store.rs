//! Reads Secrets and ConfigMaps from the store, past every cache.

use super::{
    Api, Error,
    api::{self, Call, Path},
    shared::Shared,
};
use crate::model::{Facts, ObjectRef, facts::Question};
use std::sync::Arc;
use tokio::time::Instant;

pub type Read = Result<Option<Arc<Facts>>, Error>;

/// Each takes a connection, and up to 1.4 MiB while a large Secret passes through.
const CONCURRENT_READS: usize = 16;

pub struct Store {
    api: Api,
    reads: Shared<(String, ObjectRef, Vec<Question>), Read>,
}

impl Store {
    pub fn new(api: Api) -> Self {
        Self { api, reads: Shared::new(CONCURRENT_READS) }
    }

    /// The object as it was at some moment after `fresh`.
    pub async fn read(&self, namespace: &str, object: &ObjectRef, questions: Vec<Question>, fresh: Instant) -> Read {
        if !object.can_exist() {
            return Ok(None);
        }
        let key = (namespace.to_owned(), object.clone(), questions.clone());
        let read = || {
            let (api, path) = (self.api.clone(), Path::core(Some(namespace), object.kind.plural()).join(&object.name));
            async move {
                let body = api::optional(api.send(Call::get("read", path)).await)?;
                Ok(body.map(|body| Facts::parse(&body, &questions)).transpose()?.map(Arc::new))
            }
        };
        self.reads.get(key, fresh, read).await
    }
}
