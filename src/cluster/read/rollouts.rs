//! Reads the owners of a Pod, to tell which rollout it belongs to.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{Call, JSON, METADATA, Path},
            barrier::{ReadBarrier, SharedReads},
        },
        read::resources::{self, Read},
    },
    model::{
        ResourceType,
        needs::origin::{Origin, Owner},
        rollout::revision::Rollout,
        verdict::case::Case,
        wire::{refs::is_object_name, resource::Resource},
    },
};
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};

pub struct Rollouts {
    api: Api,
    reads: SharedReads<(String, &'static str, String, &'static str), Read>,
}

/// The reads for one Pod.
struct Reader<'a> {
    rollouts: &'a Rollouts,
    case: Case<'a>,
    in_full: bool,
    barrier: ReadBarrier,
}

impl Rollouts {
    pub fn new(api: Api) -> Self {
        Self { api, reads: SharedReads::new(8) }
    }

    /// `None` where the owner is of an unknown kind, has gone, or may not be read.
    pub async fn read(&self, case: Case<'_>, in_full: bool, barrier: ReadBarrier) -> Result<Option<Rollout>, Error> {
        let (owner, revision) = match case.origin {
            Origin::Owned { owner, revision } => (owner, revision.as_deref().unwrap_or_default()),
            Origin::Itself { manager, installation, .. } => {
                return Ok(Some(Rollout::of_itself(case.created, manager.as_ref(), installation)));
            }
        };
        let reader = Reader { rollouts: self, case, in_full, barrier };
        match (owner.group.as_str(), owner.kind.as_str()) {
            ("batch", "Job") => Ok(reader.owner("jobs", owner, JSON).await?.map(|job| Rollout::of_job(&job))),
            ("apps", "ReplicaSet") => reader.of_replica_set(owner).await,
            ("apps", "StatefulSet") => reader.of_revision("statefulsets", owner, revision).await,
            ("apps", "DaemonSet") => {
                reader.of_revision("daemonsets", owner, &format!("{}-{revision}", owner.name)).await
            }
            _ => Ok(None),
        }
    }
}

/// The owner of a ReplicaSet or a Job.
pub async fn owner_of(api: &Api, namespace: &str, child: &Owner) -> Result<Option<Owner>, Error> {
    let (prefix, plural) =
        if child.kind == "Job" { ("/apis/batch/v1", "jobs") } else { ("/apis/apps/v1", "replicasets") };
    let call = Call::get("read_owner", Path::new(prefix, Some(namespace), plural).join(&child.name)).accept(METADATA);
    let found = resources::get(api.clone(), call).await?.filter(|found| found.metadata.uid == child.uid);
    Ok(found.and_then(|found| Owner::of(found.metadata.owner_references.as_deref())))
}

impl Reader<'_> {
    async fn of_replica_set(&self, owner: &Owner) -> Result<Option<Rollout>, Error> {
        let Some(set) = self.owner("replicasets", owner, METADATA).await? else { return Ok(None) };
        if self.will_do(set.created()) && !Rollout::is_reused(&set) {
            return Ok(Some(Rollout::unknown(set.created())));
        }
        let rollout = match Owner::of(set.metadata.owner_references.as_deref()) {
            None => {
                self.owner("replicasets", owner, JSON).await?.map(|whole| Rollout::of_workload(set.created(), &whole))
            }
            Some(above) if above.is("apps", "Deployment") => {
                let name = ResourceType::namespaced("apps", "deployments").named(&above.name);
                self.owner("deployments", &above, JSON)
                    .await?
                    .map(|deployment| Rollout::of_deployment(&set, name, &deployment))
            }
            Some(_) => None,
        };
        Ok(rollout.or(Some(Rollout::unknown(set.created()))))
    }

    async fn of_revision(&self, plural: &'static str, owner: &Owner, revision: &str) -> Result<Option<Rollout>, Error> {
        let Some(revision) = self.get("controllerrevisions", revision, METADATA).await? else { return Ok(None) };
        let revised = Rollout::revised_by(&revision);
        let workload = if self.will_do(revised) { None } else { self.owner(plural, owner, JSON).await? };
        Ok(Some(workload.map_or(Rollout::unknown(revised), |workload| Rollout::of_workload(revised, &workload))))
    }

    /// Whether the revision is too old for any installer to be at work still, and nothing else is asked.
    fn will_do(&self, revised: Timestamp) -> bool {
        let Case { policy, created, .. } = self.case;
        let age = Duration::try_from(created.duration_since(revised)).unwrap_or_default();
        !self.in_full && age >= policy.settle.max(policy.look_ahead)
    }

    async fn owner(
        &self,
        plural: &'static str,
        owner: &Owner,
        accept: &'static str,
    ) -> Result<Option<Arc<Resource>>, Error> {
        Ok(self.get(plural, &owner.name, accept).await?.filter(|found| found.metadata.uid == owner.uid))
    }

    async fn get(&self, plural: &'static str, name: &str, accept: &'static str) -> Read {
        // Whoever creates a Pod can write anything in its owner references.
        if !is_object_name(name) {
            return Ok(None);
        }
        let (Rollouts { api, reads }, namespace) = (self.rollouts, self.case.namespace);
        let prefix = if plural == "jobs" { "/apis/batch/v1" } else { "/apis/apps/v1" };
        let call = Call::get("read_owner", Path::new(prefix, Some(namespace), plural).join(name)).accept(accept);
        let key = (namespace.to_owned(), plural, name.to_owned(), accept);
        match reads.get(key, self.barrier, || resources::get(api.clone(), call)).await {
            Err(error) if resources::is_beyond_reach(&error) => Ok(None),
            other => other,
        }
    }
}
