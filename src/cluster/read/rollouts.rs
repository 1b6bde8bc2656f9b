//! Reads the owners of a Pod, to tell which rollout it belongs to and what its absence costs.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{Call, JSON, METADATA, Path},
            barrier::{ReadBarrier, SharedReads},
        },
        read::{
            let_through::LetThrough,
            resources::{self, ResourceRead, is_beyond_reach},
            siblings::{Sibling, Siblings},
        },
    },
    model::{
        ResourceType, names,
        needs::{
            origin::{Origin, Owner, REVISION_HASH},
            policy::LONGEST_APPLY,
        },
        rollout::{
            absence::Standing,
            lineage::{Family, Run, Runs, Sighted},
            revision::Rollout,
        },
        verdict::case::Case,
        wire::{refs::is_object_name, resource::Resource},
    },
};
use jiff::Timestamp;
use parking_lot::Mutex;
use std::time::Duration;

const LONGEST_LABEL: usize = 63;

pub struct Rollouts {
    api: Api,
    reads: SharedReads<(String, &'static str, String, &'static str), ResourceRead>,
    siblings: Siblings,
    pub let_through: Mutex<LetThrough>,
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
        Self { siblings: Siblings::new(api.clone()), api, reads: SharedReads::new(8), let_through: Mutex::default() }
    }

    /// `None` where the owner shows no revisions, has gone, or may not be read.
    pub async fn read(&self, case: Case<'_>, in_full: bool, barrier: ReadBarrier) -> Result<Option<Rollout>, Error> {
        let reader = Reader { rollouts: self, case, in_full, barrier };
        let read = match case.origin {
            Origin::Itself { write, installation, parent, job } => {
                let rollout = Rollout::of_itself(case.created, write.as_ref(), installation, parent.is_some());
                reader.of_one_off(rollout, job.as_deref().unwrap_or_default(), parent.as_ref()).await
            }
            Origin::Owned { owner, revision, name } => {
                let revision = revision.as_deref().unwrap_or_default();
                match (owner.group.as_str(), owner.kind.as_str()) {
                    ("batch", "Job") => reader.of_job(owner).await,
                    ("apps", "ReplicaSet") => reader.of_replica_set(owner).await,
                    ("apps", "StatefulSet") => reader.of_revision(Some("statefulsets"), owner, name, revision).await,
                    ("apps", "DaemonSet") => reader.of_revision(Some("daemonsets"), owner, name, revision).await,
                    _ => reader.of_revision(None, owner, name, revision).await,
                }
            }
        };
        read.or_else(|error| if is_beyond_reach(&error) { Ok(None) } else { Err(error) })
    }
}

fn path(namespace: &str, plural: &str, name: &str) -> Path {
    let prefix = if plural.ends_with("jobs") { "/apis/batch/v1" } else { "/apis/apps/v1" };
    Path::new(prefix, Some(namespace), plural).join(name)
}

/// A ReplicaSet or a Job.
pub async fn read_owner(api: &Api, namespace: &str, owner: &Owner, accept: &'static str) -> ResourceRead {
    let path = path(namespace, if owner.kind == "Job" { "jobs" } else { "replicasets" }, &owner.name);
    let found = resources::get(api.clone(), Call::get("read_owner", path).accept(accept)).await?;
    Ok(found.filter(|found| found.metadata.uid == owner.uid))
}

impl Reader<'_> {
    async fn of_job(&self, owner: &Owner) -> Result<Option<Rollout>, Error> {
        let Some(job) = self.owner("jobs", owner, JSON).await? else { return Ok(None) };
        self.of_one_off(
            Rollout::of_job(&job),
            &owner.name,
            Owner::of(job.metadata.owner_references.as_deref()).as_ref(),
        )
        .await
    }

    async fn of_one_off(&self, rollout: Rollout, job: &str, parent: Option<&Owner>) -> Result<Option<Rollout>, Error> {
        let cron_job = match parent.filter(|parent| parent.is("batch", "CronJob")) {
            Some(_) if !self.in_full => return Ok(Some(rollout)),
            Some(parent) => self.owner("cronjobs", parent, JSON).await?,
            None => None,
        };
        let runs = match &cron_job {
            Some(cron_job) => Some(Runs { cron_job, earlier: self.earlier_runs(cron_job, job).await? }),
            None => None,
        };
        let standing = Standing::of_one_off(rollout.revised, &rollout.installation, runs);
        Ok(Some(Rollout { standing: Some(standing), ..rollout }))
    }

    async fn earlier_runs(&self, cron_job: &Resource, job: &str) -> Result<Vec<Run>, Error> {
        let jobs = self.list("jobs", cron_job, "", &cron_job.metadata.uid).await?;
        let Some(own) = jobs.iter().find(|other| other.name == job) else { return Ok(Vec::new()) };
        let run = |other: &Sibling| Run {
            made: other.created,
            has_same_template: other.template == own.template,
            has_succeeded: other.has_succeeded,
        };
        Ok(jobs.iter().filter(|other| other.created < own.created).map(run).collect())
    }

    async fn of_replica_set(&self, owner: &Owner) -> Result<Option<Rollout>, Error> {
        let Some(set) = self.owner("replicasets", owner, METADATA).await? else { return Ok(None) };
        if self.will_do(set.created()) && !Rollout::is_reused(&set) {
            return Ok(Some(Rollout::unknown(set.created())));
        }
        let above = Owner::of(set.metadata.owner_references.as_deref());
        let deployment = above.as_ref().filter(|above| above.is("apps", "Deployment"));
        let (plural, top) = deployment.map_or(("replicasets", owner), |deployment| ("deployments", deployment));
        let Some(workload) = self.owner(plural, top, JSON).await? else { return Ok(None) };
        let mut rollout = match deployment {
            Some(_) => Rollout::of_deployment(&set, &workload),
            None => Rollout::of_workload(set.created(), &workload),
        };
        let may_be_a_rollback = deployment.is_none() && Rollout::is_reused(&set);
        if !self.in_full && !may_be_a_rollback {
            return Ok(Some(rollout));
        }
        let siblings = match &above {
            Some(above) => self.list("replicasets", &workload, "", &above.uid).await?,
            None => Vec::new(),
        };
        let listed = siblings.iter().find(|sibling| sibling.uid == owner.uid);
        if deployment.is_none() {
            // The workload cannot be read, so the ReplicaSets have to show which of them is current.
            let number = listed.and_then(|own| own.number);
            rollout.is_superseded = number.is_some() && siblings.iter().any(|other| other.number > number);
            let newer_serves = siblings.iter().any(|other| other.created > set.created() && other.wanted > 0);
            if may_be_a_rollback && newer_serves && !rollout.is_superseded {
                rollout.revised = Rollout::revised_by(&set);
            }
        }
        let sighted = |sibling: &Sibling| Sighted {
            made: sibling.created,
            has_running_pods: sibling.available > 0,
            is_wanted: sibling.wanted > 0,
            was_let_through: self.was_let_through(&sibling.uid, None, sibling.created),
        };
        let family = Family {
            pod_created: self.case.created,
            revised: rollout.revised,
            own: sighted(listed.unwrap_or(&Sibling::of(&workload))),
            others: siblings.iter().filter(|sibling| sibling.uid != owner.uid).map(sighted).collect(),
            workload: &workload,
        };
        let is_settled = deployment.map(|_| rollout.has_finished(&workload));
        rollout.standing = Some(family.of_replica_sets(rollout.is_superseded, is_settled));
        rollout.workload = Some(ResourceType::namespaced("apps", plural).named(&top.name));
        Ok(Some(rollout))
    }

    /// `label` is what the Pod calls its ControllerRevision. There is no `plural` for a workload of an unknown kind, and
    /// that is judged by its revisions alone.
    async fn of_revision(
        &self,
        plural: Option<&'static str>,
        owner: &Owner,
        pod: &str,
        label: &str,
    ) -> Result<Option<Rollout>, Error> {
        if label.is_empty() {
            return Ok(None);
        }
        // The label has either the whole name, or only the hash at its end.
        let name = &if label.contains('-') { label.to_owned() } else { format!("{}-{label}", owner.name) };
        let Some(revision) = self.get("controllerrevisions", name, METADATA).await? else { return Ok(None) };
        let revised = Rollout::revised_by(&revision);
        if self.will_do(revised) {
            return Ok(Some(Rollout::unknown(revised)));
        }
        let workload = match plural {
            Some(plural) => self.owner(plural, owner, JSON).await?,
            None => Some(revision.clone()),
        };
        let Some(workload) = workload else { return Ok(None) };
        let mut rollout = Rollout::of_workload(revised, &workload);
        if !self.in_full {
            return Ok(Some(rollout));
        }
        let revisions = self.list("controllerrevisions", &workload, "", &owner.uid).await?;
        let others = Vec::from_iter(revisions.iter().filter(|other| other.name != *name));
        let labels = others.iter().flat_map(|other| [&*other.name, other.name.rsplit('-').next().unwrap_or_default()]);
        let labels = Vec::from_iter(labels.filter(|label| label.len() <= LONGEST_LABEL)).join(",");
        let (its_own, the_others) = (format!("{REVISION_HASH}={label}"), format!("{REVISION_HASH} in ({labels})"));
        let its_held = format!("{its_own},{}", names::HELD);
        let (held, own_running, others_running) = tokio::try_join!(
            self.list("pods", &workload, &its_held, &owner.uid),
            self.running(&workload, &its_own, &owner.uid),
            self.running(&workload, &the_others, &owner.uid),
        )?;
        let sighted = |name: &str, made| Sighted {
            made,
            has_running_pods: own_running.iter().chain(&others_running).any(|pod| pod.is_of_revision(name)),
            is_wanted: false,
            was_let_through: self.was_let_through(&owner.uid, Some(name), made),
        };
        let family = Family {
            pod_created: self.case.created,
            revised,
            own: sighted(name, revision.created()),
            others: others.iter().map(|other| sighted(&other.name, other.created)).collect(),
            workload: &workload,
        };
        let held_before = held.iter().filter(|other| (other.created, other.name.as_str()) < (self.case.created, pod));
        // Nothing shows how many Pods the update of an unknown kind may take, so it is trusted to take no more.
        let held_before = if plural.is_some() { held_before.count() } else { 0 };
        rollout.standing = Some(family.of_controller_revisions(name, held_before));
        rollout.workload = plural.map(|plural| ResourceType::namespaced("apps", plural).named(&owner.name));
        Ok(Some(rollout))
    }

    /// Whether the revision is too old for any installer to be at work still, and nothing else is asked.
    fn will_do(&self, revised: Timestamp) -> bool {
        let Case { policy, created, .. } = self.case;
        let age = Duration::try_from(created.duration_since(revised)).unwrap_or_default();
        !self.in_full && age >= (policy.settle + LONGEST_APPLY).max(policy.look_ahead)
    }

    fn was_let_through(&self, owner_uid: &str, revision: Option<&str>, made: Timestamp) -> Option<bool> {
        self.rollouts.let_through.lock().get(self.case.namespace, owner_uid, revision, made)
    }

    async fn list(
        &self,
        plural: &'static str,
        workload: &Resource,
        more: &str,
        uid: &str,
    ) -> Result<Vec<Sibling>, Error> {
        self.rollouts.siblings.all(self.case.namespace, plural, workload, more, uid, self.barrier).await
    }

    async fn running(&self, workload: &Resource, more: &str, uid: &str) -> Result<Vec<Sibling>, Error> {
        self.rollouts.siblings.some_running(self.case.namespace, workload, more, uid, self.barrier).await
    }

    async fn owner(&self, plural: &'static str, owner: &Owner, accept: &'static str) -> ResourceRead {
        Ok(self.get(plural, &owner.name, accept).await?.filter(|found| found.metadata.uid == owner.uid))
    }

    async fn get(&self, plural: &'static str, name: &str, accept: &'static str) -> ResourceRead {
        // Whoever creates a Pod can write anything in its owner references.
        if !is_object_name(name) {
            return Ok(None);
        }
        let (Rollouts { api, reads, .. }, namespace) = (self.rollouts, self.case.namespace);
        let call = Call::get("read_owner", path(namespace, plural, name)).accept(accept);
        let key = (namespace.to_owned(), plural, name.to_owned(), accept);
        reads.get(key, self.barrier, || resources::get(api.clone(), call)).await
    }
}
