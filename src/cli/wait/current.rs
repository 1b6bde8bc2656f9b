//! Finds the Pods of a workload's current revision. Just after an apply, the Pods that exist are still the old ones.

use crate::{
    cli::{connection::Session, target::Target},
    cluster::{Error, client::api::parse, inspect, read::siblings},
    model::{
        hold::workload::HeldWorkload,
        names,
        needs::origin::{Owner, REVISION_HASH},
        wire::pod::Pod,
    },
};
use serde_json::Value;

const REVISION: &str = "deployment.kubernetes.io/revision";

#[derive(Default)]
pub struct Current {
    pub pods: Vec<Pod>,
    /// The Job itself, if it has refgate's marks.
    pub job: Option<HeldWorkload>,
    pub expects_pods: bool,
}

impl Current {
    pub async fn read(session: &Session, target: &Target) -> Result<Self, Error> {
        let (api, namespace) = (&session.api, session.namespace.as_str());
        let workload = inspect::workload(api, target.kind, namespace, &target.name).await?.0;
        let (metadata, spec, status) = (&workload["metadata"], &workload["spec"], &workload["status"]);
        let mut current = Self { expects_pods: true, ..Self::default() };
        match target.kind.title {
            "Pod" => return Ok(Self { pods: vec![parse(workload.to_string().as_bytes())?], ..current }),
            "Job" => {
                current.job = HeldWorkload::from_job(&parse(workload.to_string().as_bytes())?);
                // Its Pods may have been cleaned up.
                current.expects_pods = status["succeeded"].is_null() && status["failed"].is_null();
            }
            _ if status["observedGeneration"].as_i64() < metadata["generation"].as_i64() => return Ok(current),
            // Its latest ReplicaSet is still the old one while it is paused, and for a moment under `Recreate`.
            "Deployment" if spec["replicas"] != 0 && status["updatedReplicas"].is_null() => return Ok(current),
            _ => current.expects_pods = spec["replicas"] != 0 && status["desiredNumberScheduled"] != 0,
        }

        let (mut owner, mut revision) = (text(&metadata["uid"]).to_owned(), text(&status["updateRevision"]).to_owned());
        let selector = siblings::selector(spec, "");
        if let Some(plural) = revisions_of(target.kind.title) {
            let mut revisions = inspect::revisions(api, plural, namespace, &selector).await?;
            revisions.retain(|found| found["metadata"]["ownerReferences"][0]["uid"] == owner);
            let number = |found: &Value| {
                found["revision"].as_u64().or(text(&found["metadata"]["annotations"][REVISION]).parse().ok())
            };
            let Some(latest) = revisions.into_iter().max_by_key(number) else { return Ok(current) };
            if plural == "replicasets" {
                owner = text(&latest["metadata"]["uid"]).into();
            } else {
                revision = text(&latest["metadata"]["labels"][REVISION_HASH]).into();
            }
        }
        let is_current = |pod: &Pod| {
            let meta = &pod.metadata;
            Owner::of(meta.owner_references.as_deref()).is_some_and(|its| its.uid == owner)
                && (revision.is_empty() || names::label(meta, REVISION_HASH) == Some(&revision))
                && meta.deletion_timestamp.is_none()
        };
        current.pods = inspect::pods(api, namespace, &selector, |pod| Some(pod).filter(is_current)).await?;
        Ok(current)
    }
}

/// A StatefulSet names its current revision in its status, and these two do not.
fn revisions_of(kind: &str) -> Option<&'static str> {
    match kind {
        "Deployment" => Some("replicasets"),
        "DaemonSet" => Some("controllerrevisions"),
        _ => None,
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
