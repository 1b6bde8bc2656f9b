//! Deletes a Pod that refgate itself has made unable to start, so that its controller makes another.
//!
//! The Pod has never been on a node. The chart's admission policy refuses any other deletion.

use super::owners::involved;
use crate::{
    cluster::{
        Api, Error,
        client::{api::JSON, latest},
        read::rollouts::read_owner,
        write::{events::EventDraft, workloads},
    },
    model::{Version, hold::workload::Identity, needs::origin::Owner, wire::refs::is_object_name},
};
use lru::LruCache;
use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::Instant;

/// The next Pod may fare no better. In each namespace a replica deletes 10 at once, and after that one every 10 s.
const PAUSE: Duration = Duration::from_secs(10);
const BURST: u32 = 10;

pub struct Remaker {
    api: Api,
    /// For each namespace, when all its deletions so far will have been paid for.
    paid: Mutex<LruCache<String, Instant>>,
}

/// A Pod that cannot start, as it was when that was found.
pub struct Stuck<'a> {
    pub id: &'a Identity,
    pub version: &'a Version,
    pub owner: Option<&'a Owner>,
    /// It completes the sentence "refgate deleted the Pod, because ...".
    pub cause: &'a str,
}

impl Remaker {
    pub fn new(api: Api) -> Self {
        Self { api, paid: Mutex::new(latest(1024)) }
    }

    /// The Event for its owner, if the Pod has been deleted. Otherwise the caller may try again later.
    pub async fn remake(&self, stuck: Stuck<'_>) -> Option<EventDraft> {
        let Identity { namespace, name, .. } = stuck.id;
        match self.delete(&stuck).await {
            Ok(event) => event.inspect(|_| tracing::warn!(namespace, name, why = stuck.cause, "deleted a Pod")),
            Err(error) => {
                tracing::warn!(namespace, name, %error, "cannot delete a Pod that cannot start, and will try again");
                None
            }
        }
    }

    async fn delete(&self, Stuck { id, version, owner, cause }: &Stuck<'_>) -> Result<Option<EventDraft>, Error> {
        let Some(owner) = owner.filter(|owner| owner.is_controller && is_object_name(&owner.name)) else {
            return Ok(None);
        };
        if !self.may_delete(&id.namespace) || !self.would_make_another(&id.namespace, owner).await? {
            return Ok(None);
        }
        let about = involved(&self.api, &id.namespace, owner).await?;
        if !self.take_turn(&id.namespace) {
            return Ok(None);
        }
        workloads::delete(&self.api, id, version).await?;
        let message = format!("refgate deleted the Pod {}, which had never started, because {cause}", id.name);
        Ok(Some(EventDraft::new(about, true, "PodDeleted", message)))
    }

    /// A Job counts a deleted Pod as a failure, and must not fail for that.
    async fn would_make_another(&self, namespace: &str, owner: &Owner) -> Result<bool, Error> {
        if !owner.is("batch", "Job") {
            return Ok(true);
        }
        let Some(job) = read_owner(&self.api, namespace, owner, JSON).await? else { return Ok(false) };
        let count = |value: &serde_json::Value| value.as_i64().unwrap_or(0);
        // Each of its Pods that is not ready may be stuck too, and deleted before the status shows this one.
        let at_stake = (count(&job.status["active"]) - count(&job.status["ready"])).max(1);
        let limit = job.spec["backoffLimitPerIndex"].as_i64().unwrap_or(count(&job.spec["backoffLimit"]));
        Ok(count(&job.status["failed"]) + at_stake <= limit)
    }

    fn may_delete(&self, namespace: &str) -> bool {
        self.paid.lock().peek(namespace).is_none_or(|paid| *paid <= Instant::now() + PAUSE * (BURST - 1))
    }

    fn take_turn(&self, namespace: &str) -> bool {
        if !self.may_delete(namespace) {
            return false;
        }
        let mut paid = self.paid.lock();
        let now = Instant::now();
        let until = paid.peek(namespace).map_or(now, |paid| now.max(*paid)) + PAUSE;
        paid.put(namespace.into(), until);
        true
    }
}
