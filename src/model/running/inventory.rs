//! The workloads of a cluster, with as little of each Pod as a scan needs. What replicas have in common is kept once.

use crate::model::{
    DataRef, Needs, Record,
    hold::{job::JobView, unconfirmed::what_was_unmet},
    names,
    needs::origin::{Origin, Owner},
    running::inputs::Inputs,
    wire::{
        pod::{Job, JobSpec, Pod, PodTemplate, WithStatus},
        record::Pin,
    },
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::Hash,
    rc::Rc,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadId {
    pub kind: String,
    pub group: String,
    pub name: String,
}

#[derive(Default)]
pub struct RunningWorkload {
    /// What its next Pods would need. That comes from its template, or else from each Pod that differs.
    pub next_pods: Vec<NextPod>,
    pub running: Vec<RunningPod>,
    /// The names of the Pods that started with something unmet, by what that was.
    pub unconfirmed: BTreeMap<String, BTreeSet<String>>,
    /// Whether the workload itself was listed, and is not only known as the owner of a Pod.
    pub is_listed: bool,
    /// It is paused or updates on deletion only, so `kubectl rollout restart` would not replace its Pods.
    pub does_not_roll: bool,
    newest_pod: Timestamp,
}

pub struct NextPod {
    pub needs: Rc<Needs>,
    pub origin: Origin,
    /// The Pod that this was taken from, where there is no template.
    pub like: Option<String>,
}

pub struct RunningPod {
    pub name: String,
    pub created: Timestamp,
    /// Those that are running and have inputs.
    pub containers: Vec<Container>,
    record: Vec<(DataRef, Option<Pin>)>,
}

pub struct Container {
    pub inputs: Rc<Inputs>,
    pub started: Timestamp,
}

/// A Deployment, a StatefulSet, a DaemonSet or a CronJob.
pub type PodOwner = WithStatus<ControllerSpec, IgnoredAny>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControllerSpec {
    template: PodTemplate,
    job_template: Option<WithStatus<JobSpec, IgnoredAny>>,
    paused: bool,
    update_strategy: Strategy,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Strategy {
    r#type: String,
}

/// Add the controllers first, then the Jobs, and the Pods last.
#[derive(Default)]
pub struct Inventory {
    pub namespaces: BTreeMap<String, BTreeMap<WorkloadId, RunningWorkload>>,
    /// How many Pods were added.
    pub pods: usize,
    /// The name of each Job's CronJob, by the UID of the Job.
    cron_jobs: HashMap<String, String>,
    needs: HashSet<Rc<Needs>>,
    inputs: HashSet<Rc<Inputs>>,
}

impl WorkloadId {
    fn new(group: &str, kind: &str, name: &str) -> Self {
        Self { kind: kind.into(), group: group.into(), name: name.into() }
    }

    pub fn is_built_in(&self) -> bool {
        matches!(&*self.group, "" | "apps" | "batch")
    }
}

/// As kubectl takes it.
impl std::fmt::Display for WorkloadId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let group = if self.is_built_in() { String::new() } else { format!(".{}", self.group) };
        write!(f, "{}{group}/{}", self.kind.to_lowercase(), self.name)
    }
}

impl RunningPod {
    pub fn recorded(&self, object: &DataRef) -> Option<Option<&Pin>> {
        let position = self.record.binary_search_by(|(other, _)| other.cmp(object)).ok()?;
        Some(self.record[position].1.as_ref())
    }
}

impl Inventory {
    pub fn add_controller(&mut self, group: &str, kind: &str, PodOwner { metadata, spec, .. }: PodOwner) {
        let (meta, template) = match &spec.job_template {
            Some(job) => (JobView::new(Some(&job.metadata), &job.spec).pod_meta(), &job.spec.template),
            None => (spec.template.metadata.clone().map(|meta| meta.0).unwrap_or_default(), &spec.template),
        };
        let next = self.next_pod(&meta, template, Origin::of_pod(&ObjectMeta::default()));
        let workload = self.add_listed(group, kind, &metadata, next);
        workload.does_not_roll = spec.paused || spec.update_strategy.r#type == "OnDelete";
    }

    pub fn add_job(&mut self, Job { metadata, spec, status }: Job) {
        if let Some(owner) = Owner::of(metadata.owner_references.as_deref()).filter(|it| it.is("batch", "CronJob")) {
            self.cron_jobs.insert(metadata.uid.unwrap_or_default(), owner.name);
            return;
        }
        let has_ended =
            status.conditions.iter().any(|it| it.status == "True" && matches!(&*it.type_, "Complete" | "Failed"));
        if !has_ended {
            let meta = JobView::new(Some(&metadata), &spec).pod_meta();
            let next = self.next_pod(&meta, &spec.template, Origin::of_job(&metadata));
            self.add_listed("batch", "Job", &metadata, next);
        }
    }

    pub fn add_pod(&mut self, pod: Pod) {
        self.pods += 1;
        let meta = &pod.metadata;
        if meta.deletion_timestamp.is_some() || matches!(&*pod.status.phase, "Succeeded" | "Failed") {
            return;
        }
        let (name, origin) = (meta.name.clone().unwrap_or_default(), Origin::of_pod(meta));
        let created = meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
        let (id, containers) = (self.workload_of(&name, &origin), self.containers(&pod));
        let workloads = self.namespaces.entry(meta.namespace.clone().unwrap_or_default()).or_default();
        let workload = workloads.entry(id).or_default();
        if let Some(what) = what_was_unmet(&pod) {
            workload.unconfirmed.entry(what).or_default().insert(name.clone());
        }
        if !containers.is_empty() {
            let entries = Record::read_trusted(meta).into_iter().flat_map(|record| record.objects);
            let mut record: Vec<(DataRef, _)> =
                entries.filter_map(|(object, pin)| Some((object.parse().ok()?, pin))).collect();
            record.sort_by(|a, b| a.0.cmp(&b.0));
            record.shrink_to_fit();
            // A Pod without an owner is a workload of its own, so room for more would mostly be wasted.
            workload.running.reserve_exact(usize::from(workload.running.is_empty()));
            workload.running.push(RunningPod { name: name.clone(), created, containers, record });
        }
        if workload.is_listed {
            // The next Pod belongs to the same rollout as the newest one.
            if let Some(next) = workload.next_pods.first_mut().filter(|_| created >= workload.newest_pod) {
                next.origin = origin;
                workload.newest_pod = created;
            }
        } else if !names::skipped(meta) {
            let needs = share(&mut self.needs, Needs::of(meta, &pod.spec));
            if !workload.next_pods.iter().any(|next| Rc::ptr_eq(&next.needs, &needs)) {
                workload.next_pods.reserve_exact(1);
                workload.next_pods.push(NextPod { needs, origin, like: Some(name) });
            }
        }
    }

    fn add_listed(
        &mut self,
        group: &str,
        kind: &str,
        meta: &ObjectMeta,
        next: Option<NextPod>,
    ) -> &mut RunningWorkload {
        let workloads = self.namespaces.entry(meta.namespace.clone().unwrap_or_default()).or_default();
        let workload =
            workloads.entry(WorkloadId::new(group, kind, meta.name.as_deref().unwrap_or_default())).or_default();
        workload.is_listed = true;
        workload.next_pods = Vec::from_iter(next.filter(|_| meta.deletion_timestamp.is_none()));
        workload
    }

    /// `None` for a template whose Pods refgate never holds.
    fn next_pod(&mut self, meta: &ObjectMeta, template: &PodTemplate, origin: Origin) -> Option<NextPod> {
        let spec = template.spec.as_ref().filter(|spec| !names::skipped(meta) && spec.node().is_none())?;
        Some(NextPod { needs: share(&mut self.needs, Needs::of(meta, spec)), origin, like: None })
    }

    fn workload_of(&self, pod: &str, origin: &Origin) -> WorkloadId {
        let Some(owner) = origin.owner() else { return WorkloadId::new("", "Pod", pod) };
        // Going by the name spares a list of ReplicaSets, most of which are old revisions without Pods.
        let stem = owner.name.rsplit_once('-').map(|(stem, _)| stem);
        if let Some(deployment) = stem.filter(|stem| origin.comes_from("apps", "Deployment", stem)) {
            return WorkloadId::new("apps", "Deployment", deployment);
        }
        match self.cron_jobs.get(&owner.uid) {
            Some(cron_job) => WorkloadId::new("batch", "CronJob", cron_job),
            None => WorkloadId::new(&owner.group, &owner.kind, &owner.name),
        }
    }

    fn containers(&mut self, Pod { spec, status, .. }: &Pod) -> Vec<Container> {
        let running = status.containers().filter_map(|status| {
            let started = status.state.running.as_ref()?.started_at.as_ref()?.0;
            let container = spec.init_containers.iter().chain(&spec.containers).find(|it| it.name == status.name)?;
            let inputs = Some(Inputs::of(spec, container)).filter(|inputs| !inputs.list.is_empty())?;
            Some(Container { inputs: share(&mut self.inputs, inputs), started })
        });
        running.collect()
    }
}

fn share<T: Eq + Hash>(known: &mut HashSet<Rc<T>>, value: T) -> Rc<T> {
    known.get(&value).cloned().unwrap_or_else(|| {
        let shared = Rc::new(value);
        known.insert(shared.clone());
        shared
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{from, mounting};
    use serde_json::{Value, json};

    fn meta(name: &str, owner: Option<(&str, &str, &str)>) -> Value {
        let owner = owner.map(|(api, kind, name)| json!({"apiVersion": api, "kind": kind, "name": name, "uid": name}));
        json!({
            "name": name, "namespace": "n", "uid": name,
            "labels": {"pod-template-hash": "5d"}, "ownerReferences": Vec::from_iter(owner),
        })
    }

    fn spec(secret: &str) -> Value {
        mounting(json!({"secret": {"secretName": secret}}))
    }

    #[test]
    fn a_template_says_what_a_workload_needs_and_otherwise_its_pods_do() {
        let mut inventory = Inventory::default();
        let (template, skipped) = (json!({"spec": spec("new")}), json!({"labels": {names::SKIP: "true"}}));
        let controllers = [
            ("apps", "Deployment", "web", json!({"template": template})),
            ("apps", "DaemonSet", "skipped", json!({"template": {"metadata": skipped, "spec": spec("new")}})),
            ("batch", "CronJob", "nightly", json!({"jobTemplate": {"metadata": {}, "spec": {"template": template}}})),
        ];
        for (group, kind, name, spec) in controllers {
            inventory.add_controller(group, kind, from(json!({"metadata": meta(name, None), "spec": spec})));
        }
        let jobs = [("nightly-1", Some(("batch/v1", "CronJob", "nightly")), "False"), ("done", None, "True")];
        for (name, owner, complete) in jobs {
            let status = json!({"conditions": [{"type": "Complete", "status": complete}]});
            inventory.add_job(from(
                json!({"metadata": meta(name, owner), "spec": {"template": template}, "status": status}),
            ));
        }
        let custom = Some(("example.com/v1", "StatefulSet", "db"));
        let pods = [
            (Some(("apps/v1", "ReplicaSet", "web-5d")), "old"),
            (Some(("apps/v1", "ReplicaSet", "by-hand")), "old"),
            (Some(("batch/v1", "Job", "nightly-1")), "old"),
            (custom, "old"),
            (custom, "old"),
            (custom, "other"),
            (None, "old"),
        ];
        for (owner, secret) in pods {
            inventory.add_pod(from(json!({"metadata": meta("p", owner), "spec": spec(secret)})));
        }
        let describe = |(id, workload): (&WorkloadId, &RunningWorkload)| {
            let needs = workload.next_pods.iter().map(|next| format!(" {}", next.needs.objects[0].object.name));
            format!("{id}{}", needs.collect::<String>())
        };
        let want = [
            "cronjob/nightly new",
            "daemonset/skipped",
            "deployment/web new",
            "pod/p old",
            "replicaset/by-hand old",
            "statefulset.example.com/db old other",
        ];
        assert_eq!(inventory.namespaces["n"].iter().map(describe).collect::<Vec<_>>(), want);
    }
}
