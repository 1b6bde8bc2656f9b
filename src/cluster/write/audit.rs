//! Keeps the report of audit mode in a ConfigMap in refgate's namespace.
//!
//! Reviews only add to a batch in memory. Each replica merges its batch into the stored report from time to time, with
//! a guarded write, so none needs to lead.

use crate::{
    cluster::{
        Api, Error,
        client::api::{Call, MERGE_PATCH, METADATA, Path},
    },
    model::audit::{AuditReport, FORMAT, MOST_CAUSES},
};
use http::{Method, StatusCode};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use parking_lot::Mutex;
use serde_json::json;
use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};
use tracing::warn;

/// A replica that crashes loses this much at most.
const WRITE_PAUSE: Duration = Duration::from_secs(5);
/// A later format gets a key of its own, so that replicas of two releases cannot undo each other's writes.
const KEY: &str = "report-1.json";
/// How many reviews pass between two looks at the size of a batch.
const TRIM_EVERY: usize = 100;

pub struct AuditLog {
    api: Api,
    path: Path,
    batch: Mutex<AuditReport>,
    reviews: AtomicUsize,
}

pub fn path(namespace: &str, installation: &str) -> Path {
    Path::core(Some(namespace), "configmaps").join(&format!("{installation}-audit"))
}

/// The report, and the resourceVersion that it is stored at. The report is `None` if someone has spoilt it.
pub async fn read(api: &Api, path: Path) -> Result<(Option<AuditReport>, Option<String>), Error> {
    let ConfigMap { data, metadata, .. } = api.json(Call::get("audit", path)).await?;
    let parse = |json: &String| serde_json::from_str::<AuditReport>(json).ok().filter(|report| report.v == FORMAT);
    Ok((data.unwrap_or_default().get(KEY).map_or(Some(AuditReport::default()), parse), metadata.resource_version))
}

impl AuditLog {
    pub fn new(api: Api, path: Path) -> Self {
        Self { api, path, batch: Mutex::default(), reviews: AtomicUsize::new(0) }
    }

    /// `note` gets the batch and the time.
    pub fn note(&self, note: impl FnOnce(&mut AuditReport, Timestamp)) {
        let mut batch = self.batch.lock();
        note(&mut batch, self.api.clock.now());
        if self.reviews.fetch_add(1, Ordering::Relaxed).is_multiple_of(TRIM_EVERY) {
            batch.keep_newest(MOST_CAUSES);
        }
    }

    /// Writes the batches until `stop`, and then the last one.
    pub async fn run(&self, stop: impl Future<Output = ()>) {
        let (mut stop, mut is_last) = (std::pin::pin!(stop), false);
        while !is_last {
            is_last = tokio::time::timeout(WRITE_PAUSE, &mut stop).await.is_ok();
            let batch = std::mem::take(&mut *self.batch.lock());
            if !batch.is_empty()
                && let Err(error) = self.write(&batch).await
            {
                warn!(%error, "cannot store the report of audit mode, and will try again");
                self.batch.lock().merge(batch);
            }
        }
    }

    async fn write(&self, batch: &AuditReport) -> Result<(), Error> {
        let mut conflicts = 0;
        loop {
            let (stored, version) = read(&self.api, self.path.clone()).await?;
            let mut report = stored.unwrap_or_else(|| {
                warn!("the stored report of audit mode is not understood, and is begun afresh");
                AuditReport::default()
            });
            report.merge(batch.clone());
            let patch = json!({"metadata": {"resourceVersion": version}, "data": {KEY: report.encode()}});
            match self
                .api
                .send(Call::write("audit", Method::PATCH, self.path.clone(), MERGE_PATCH, &patch).accept(METADATA))
                .await
            {
                Err(error) if error.is(StatusCode::CONFLICT) && conflicts < 3 => conflicts += 1,
                result => return result.map(drop),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::stored_in_format_1;

    #[test]
    fn format_1_is_read_whole() {
        let stored = stored_in_format_1("configmap-refgate-audit");
        let json = stored["data"][KEY].as_str().unwrap();
        assert_eq!(serde_json::from_str::<AuditReport>(json).unwrap().encode(), json);
    }
}
