//! Records Events. One that says the same as an earlier one raises that one's count, as with client-go.

use crate::{
    cluster::{
        Api, Error,
        client::api::{Call, MERGE_PATCH, METADATA, Path},
    },
    model::{
        fingerprint,
        hold::workload::{HeldKind, Identity},
        text,
    },
};
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::json;

/// The object that an Event is about. The Event goes into `namespace`.
#[derive(Clone, Debug)]
pub struct Involved {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl From<&Identity> for Involved {
    fn from(id: &Identity) -> Self {
        let Identity { kind, namespace, name, uid } = id.clone();
        let api_version = if kind == HeldKind::Job { "batch/v1" } else { "v1" };
        Self { api_version: api_version.into(), kind: kind.title().into(), namespace, name, uid }
    }
}

#[derive(Clone, Debug)]
pub struct EventDraft {
    pub about: Involved,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl EventDraft {
    pub fn new(about: impl Into<Involved>, warning: bool, reason: &'static str, message: String) -> Self {
        Self { about: about.into(), warning, reason, message }
    }

    /// The Event's name comes from this, so every replica finds the same Event for the same content.
    pub fn fingerprint(&self) -> u64 {
        fingerprint((&self.about.uid, self.reason, &self.message))
    }

    /// In the core API: `events.k8s.io` refuses a message of more than 1 kB.
    pub async fn record(&self, api: &Api) -> Result<(), Error> {
        let Involved { api_version, kind, namespace, name, uid } = &self.about;
        let own_name = format!("{}.{:016x}", text::shorten(name, 200).trim_end_matches(['.', '-']), self.fingerprint());
        let (events, now) = (Path::core(Some(namespace), "events"), format!("{:.0}", api.clock.now()));
        let event = json!({
            "metadata": {"name": own_name},
            "involvedObject": {"apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "uid": uid},
            "type": if self.warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "message": self.message,
            "source": {"component": "refgate"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        match api.send(Call::post("event", events.clone(), &event).accept(METADATA)).await {
            Err(error) if error.is(StatusCode::CONFLICT) => count_again(api, events.join(&own_name), now).await,
            other => other.map(drop),
        }
    }
}

/// The write also starts the Event's hour of life afresh.
async fn count_again(api: &Api, path: Path, now: String) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Counted {
        #[serde(default)]
        count: i32,
    }
    let Counted { count } = api.json(Call::get("event", path.clone())).await?;
    let patch = json!({"count": count.saturating_add(1), "lastTimestamp": now});
    api.send(Call::write("event", Method::PATCH, path, MERGE_PATCH, &patch).accept(METADATA)).await.map(drop)
}
