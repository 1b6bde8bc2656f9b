//! Tells the Deployment, StatefulSet, DaemonSet or CronJob of a hold that lasts. Its developer looks there, and not at
//! the Pods.

use super::event_limits::REPEAT_AFTER;
use crate::{
    cluster::{
        Api, Error,
        client::api::METADATA,
        read::rollouts::read_owner,
        write::events::{EventDraft, Involved},
    },
    model::{
        Reason, fingerprint,
        hold::workload::{HeldWorkload, Why},
        needs::origin::Owner,
        wire::refs::is_object_name,
    },
};
use jiff::Timestamp;
use std::{collections::HashMap, time::Duration};
use tokio::time::Instant;

/// Longer than the grace period and than an installer's settling, which are part of a healthy rollout.
const LASTS: Duration = Duration::from_secs(12);
/// A wait that usually ends by itself is not about to, once it has taken this long.
const TOO_LONG: Duration = Duration::from_secs(60);

const TOLD: [(&str, &str); 4] =
    [("apps/v1", "Deployment"), ("apps/v1", "StatefulSet"), ("apps/v1", "DaemonSet"), ("batch/v1", "CronJob")];

#[derive(Default)]
pub struct Owners {
    /// By the UID of the direct owner: a hash of what it was last told, and when.
    told: HashMap<String, (u64, Instant)>,
}

pub struct LastingHold {
    namespace: String,
    owner: Owner,
    warning: bool,
    summary: Box<str>,
}

impl Owners {
    /// The holds that their owners have not been told of. Each owner's oldest Pod speaks for the others.
    pub fn due<'a>(
        &mut self,
        held: impl Iterator<Item = (&'a HeldWorkload, &'a Why)>,
        clock: Timestamp,
        now: Instant,
    ) -> Vec<LastingHold> {
        let mut oldest = HashMap::<String, (&HeldWorkload, &Why)>::new();
        for (workload, why) in held.filter(|(workload, _)| workload.is_held() && workload.age(clock) >= LASTS) {
            if let Some(owner) = workload.owner() {
                let known = oldest.entry(owner.uid).or_insert((workload, why));
                if (workload.created, &workload.id.uid) < (known.0.created, &known.0.id.uid) {
                    *known = (workload, why);
                }
            }
        }
        self.told.retain(|uid, (_, since)| oldest.contains_key(uid) && now < *since + REPEAT_AFTER);
        let untold = oldest.into_iter().filter_map(|(uid, (workload, why))| {
            let ends_by_itself =
                [Reason::ProducerPending, Reason::Placeholder, Reason::ApplyInProgress, Reason::CacheBehind];
            let is_about_to_end = ends_by_itself.contains(&why.reason) && workload.age(clock) < TOO_LONG;
            let saying = fingerprint((why, is_about_to_end));
            if self.told.get(&uid).is_some_and(|(said, _)| *said == saying) {
                return None;
            }
            self.told.insert(uid, (saying, now));
            Some(LastingHold {
                namespace: workload.id.namespace.clone(),
                owner: workload.owner()?,
                warning: why.is_warning() || !is_about_to_end,
                summary: why.summary.clone(),
            })
        });
        untold.collect()
    }
}

impl LastingHold {
    /// `None` where the Pods belong to something else. A Job gets its Pods' own Events.
    pub async fn event(&self, api: &Api) -> Result<Option<EventDraft>, Error> {
        let Self { namespace, owner, warning, summary } = self;
        if !is_object_name(&owner.name) {
            return Ok(None);
        }
        let about = involved(api, namespace, owner).await?;
        if !TOLD.contains(&(&about.api_version, &about.kind)) {
            return Ok(None);
        }
        let target = format!("{}/{}", about.kind.to_lowercase(), about.name);
        let message = format!("refgate holds its new Pods: {summary}. Run: refgate explain {target} -n {namespace}");
        // The type is no part of an Event's identity, so each has a reason of its own.
        Ok(Some(EventDraft::new(about, *warning, if *warning { "PodsHeld" } else { "PodsWaiting" }, message)))
    }
}

/// The workload that people know a Pod by: its `owner`, or what has made that ReplicaSet or Job.
pub async fn involved(api: &Api, namespace: &str, owner: &Owner) -> Result<Involved, Error> {
    let mut top = owner.clone();
    if (owner.is("apps", "ReplicaSet") || owner.is("batch", "Job"))
        && let Some(between) = read_owner(api, namespace, owner, METADATA).await?
        && let Some(above) = Owner::of(between.metadata.owner_references.as_deref())
        && is_object_name(&above.name)
    {
        top = above;
    }
    Ok(Involved {
        api_version: top.api_version(),
        kind: top.kind,
        namespace: namespace.into(),
        name: top.name,
        uid: top.uid,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        names,
        testing::{at, from},
    };
    use serde_json::json;

    fn pod(uid: &str, reason: Reason) -> HeldWorkload {
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "owner"});
        let metadata = json!({"namespace": "n", "name": uid, "uid": uid, "resourceVersion": "1", "creationTimestamp": at(0), "ownerReferences": [owner]});
        let condition = json!({"type": names::CONDITION, "status": "False", "reason": reason.name(), "message": "why"});
        let pod = json!({"metadata": metadata, "spec": {"schedulingGates": [{"name": names::GATE}]}, "status": {"conditions": [condition]}});
        HeldWorkload::from_pod(&from(pod)).unwrap()
    }

    #[test]
    fn an_owner_is_told_once_for_all_its_pods_and_warned_once_the_hold_is_not_about_to_end() {
        for (reason, want) in [
            (Reason::ObjectMissing, vec![(12, true), (1812, true)]),
            (Reason::ProducerPending, vec![(12, false), (60, true), (1860, true)]),
        ] {
            let (mut owners, pods, began, mut told) =
                (Owners::default(), [pod("a", reason), pod("b", reason)], Instant::now(), Vec::new());
            let why = Why { reason, ..Why::of_refusal("why") };
            for second in 0..2000 {
                let due = owners.due(
                    pods.iter().map(|pod| (pod, &why)),
                    at(second),
                    began + Duration::from_secs(second as u64),
                );
                told.extend(due.iter().map(|hold| (second, hold.warning)));
            }
            assert_eq!(told, want, "{reason:?}");
        }
    }
}
