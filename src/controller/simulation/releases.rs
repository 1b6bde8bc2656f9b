//! One workload and its producer, through releases, rollbacks, evictions and failing reads. A step is one second.

use crate::{
    cluster::scope::Notice,
    controller::{
        messages::{Done, Earlier, Holding, Input, Outcome, Plan, Task},
        schedule::Schedule,
    },
    model::{
        ResourceRef, ResourceType,
        hold::workload::{HeldWorkload, Waiting, Why},
        names,
        needs::policy::BRIEF,
        rollout::{
            lineage::{Family, Sighted},
            revision::Rollout,
        },
        testing::{at, case, from, secret, stored},
        verdict::{
            case::Case,
            decide::{Step, Verdict, Wake, decide},
            evidence::{Evidence, Observed},
        },
    },
};
use fastrand::Rng;
use serde_json::json;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Strategy {
    /// With a surge of one.
    Rolling {
        max_unavailable: usize,
    },
    Recreate,
    StatefulSet,
}

#[derive(Clone, Copy, PartialEq)]
enum Failing {
    Nothing,
    Producer,
    Owner,
}

#[derive(Default)]
struct Revision {
    made: i64,
    revised: i64,
    wanted: usize,
    was_let_through: bool,
}

struct Pod {
    revision: usize,
    ordinal: usize,
    created: i64,
    /// The producer's generation at that time.
    meant: i64,
    released: Option<i64>,
}

#[derive(Default)]
struct Producer {
    generation: i64,
    changed: i64,
    synced: i64,
    has_failed: bool,
    /// When it will next act, and whether it will succeed.
    next: Option<(i64, bool)>,
}

#[derive(Debug, Default)]
struct Seen {
    unconfirmed: usize,
    past_the_timeout: usize,
    deleted: usize,
    at_the_limit: usize,
}

struct World {
    seed: u64,
    random: Rng,
    now: i64,
    strategy: Strategy,
    replicas: usize,
    /// Whether refgate has watched from the start, or has to guess which revisions have run.
    has_watched: bool,
    revisions: Vec<Revision>,
    current: usize,
    pods: BTreeMap<String, Pod>,
    made_pods: usize,
    producer: Producer,
    failing: Failing,
    /// Since when the workload has been below what its strategy allows.
    short_since: Option<i64>,
    /// When anything last happened that may begin a wait or end one.
    last_news: i64,
    schedule: Schedule,
}

fn workload_name() -> ResourceRef {
    ResourceType::namespaced("apps", "deployments").named("web")
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let rolling = Strategy::Rolling { max_unavailable: random.usize(..2) };
        Self {
            seed,
            now: 0,
            strategy: [rolling, rolling, Strategy::Recreate, Strategy::StatefulSet][random.usize(..4)],
            replicas: random.usize(1..=3),
            has_watched: random.bool(),
            random,
            revisions: vec![Revision::default()],
            current: 0,
            pods: BTreeMap::new(),
            made_pods: 0,
            producer: Producer { generation: 1, synced: 1, ..Producer::default() },
            failing: Failing::Nothing,
            short_since: None,
            last_news: 0,
            schedule: Schedule::new("me".into(), [], Duration::ZERO, Instant::now()),
        }
    }

    fn tell(&mut self, wake: Wake) {
        self.schedule.take(Input::Heard(Notice::Changed { namespace: "n".into(), wake }), Instant::now());
    }

    fn is_ready(&self, pod: &Pod) -> bool {
        pod.released.is_some_and(|released| self.now >= released + 2)
    }

    fn ready(&self, revision: Option<usize>) -> usize {
        self.pods.values().filter(|pod| self.is_ready(pod) && revision.is_none_or(|it| it == pod.revision)).count()
    }

    fn least_ready(&self) -> usize {
        match self.strategy {
            Strategy::Rolling { max_unavailable } => self.replicas - max_unavailable,
            Strategy::Recreate => self.replicas,
            Strategy::StatefulSet => (self.replicas - 1).max(1),
        }
    }

    fn create(&mut self, revision: usize, ordinal: usize) {
        self.made_pods += 1;
        let uid = format!("p{:04}-{ordinal}", self.made_pods);
        let pod = json!({
            "metadata": {
                "namespace": "n", "name": uid, "uid": uid, "resourceVersion": "1", "creationTimestamp": at(self.now),
                "labels": {names::HELD: "true"},
            },
            "spec": {"schedulingGates": [{"name": names::GATE}], "containers": [{"envFrom": [{"secretRef": {"name": "s"}}]}]},
        });
        self.schedule.take(Input::Seen(Box::new(HeldWorkload::from_pod(&from(pod)).unwrap())), Instant::now());
        self.pods
            .insert(uid, Pod { revision, ordinal, created: self.now, meant: self.producer.generation, released: None });
    }

    fn delete(&mut self, uid: &str) {
        self.pods.remove(uid);
        self.schedule.take(Input::Left(uid.into()), Instant::now());
    }

    fn change_producer(&mut self, works: bool) {
        self.producer.generation += 1;
        self.producer.changed = self.now;
        self.producer.next = Some((self.now + self.random.i64(1..40), works));
        self.tell(Wake::Data(secret("s")));
    }

    fn disturb(&mut self) {
        self.last_news = self.now;
        let choice = self.random.u8(..10);
        if choice < 4 {
            let works = self.random.u8(..3) == 0;
            self.change_producer(works);
        }
        match choice {
            0 | 1 | 2 | 4 => {
                self.revisions.push(Revision { made: self.now, revised: self.now, ..Revision::default() });
                self.current = self.revisions.len() - 1;
            }
            5 => {
                self.current = self.random.usize(..self.revisions.len());
                self.revisions[self.current].revised = self.now;
            }
            6..9 => self.random.choice(self.pods.keys()).cloned().into_iter().for_each(|uid| self.delete(&uid)),
            9 => self.failing = [Failing::Producer, Failing::Owner][self.random.usize(..2)],
            _ => {}
        }
        self.tell(Wake::Resource(workload_name()));
    }

    /// As Kubernetes does it: the new ReplicaSet grows into the surge, and the old ones shrink as far as is safe.
    fn run_deployment(&mut self) {
        let (current, total) = (self.current, self.revisions.iter().map(|it| it.wanted).sum::<usize>());
        let old = Vec::from_iter((0..self.revisions.len()).filter(|index| *index != current));
        if self.strategy == Strategy::Recreate {
            for index in &old {
                self.revisions[*index].wanted = 0;
            }
            self.revisions[current].wanted = self.replicas;
        } else {
            let grown = (self.revisions[current].wanted + self.replicas + 1 - total).min(self.replicas);
            let total = total + grown - self.revisions[current].wanted;
            self.revisions[current].wanted = grown;
            let mut budget = total.saturating_sub(self.least_ready() + grown - self.ready(Some(current)).min(grown));
            let mut spare = self.ready(None).saturating_sub(self.least_ready());
            for index in old {
                let ready = self.ready(Some(index));
                let unready = self.revisions[index].wanted.saturating_sub(ready).min(budget);
                let healthy = ready.min(spare).min(budget - unready);
                self.revisions[index].wanted -= unready + healthy;
                budget -= unready + healthy;
                spare -= healthy;
            }
        }
        for index in 0..self.revisions.len() {
            let mut pods = Vec::from_iter(self.pods.iter().filter(|(_, pod)| pod.revision == index));
            pods.sort_by_key(|(_, pod)| !self.is_ready(pod));
            let (pods, wanted) =
                (Vec::from_iter(pods.into_iter().map(|(uid, _)| uid.clone())), self.revisions[index].wanted);
            pods.iter().skip(wanted).for_each(|uid| self.delete(uid));
            (pods.len()..wanted).for_each(|_| self.create(index, 0));
        }
    }

    /// One Pod at a time, and nothing past a Pod that is not ready.
    fn run_stateful_set(&mut self) {
        for ordinal in 0..self.replicas {
            match self.pods.values().find(|pod| pod.ordinal == ordinal) {
                None => return self.create(self.current, ordinal),
                Some(pod) if !self.is_ready(pod) => return,
                Some(_) => {}
            }
        }
        let outdated =
            self.pods.iter().filter(|(_, pod)| pod.revision != self.current).max_by_key(|(_, pod)| pod.ordinal);
        if let Some(uid) = outdated.map(|(uid, _)| uid.clone()) {
            self.delete(&uid);
        }
    }

    fn rollout(&self, uid: &str) -> Rollout {
        let pod = &self.pods[uid];
        let sighted = |index: usize| Sighted {
            made: at(self.revisions[index].made),
            has_running_pods: self.ready(Some(index)) > 0,
            is_wanted: self.revisions[index].wanted > 0,
            was_let_through: self.has_watched.then_some(self.revisions[index].was_let_through),
        };
        let is_alone = self.pods.values().all(|other| other.revision == self.current);
        let available = json!({
            "type": "Available",
            "status": if self.short_since.is_some() { "False" } else { "True" },
            "lastTransitionTime": self.short_since.map(at),
        });
        let status = json!({
            "conditions": [available],
            "observedGeneration": 0,
            "replicas": self.pods.len(),
            "availableReplicas": self.ready(None),
            "updateRevision": self.current.to_string(),
            "currentRevision": is_alone.then(|| self.current.to_string()),
        });
        let writes = json!([
            {"time": at(self.revisions[self.current].revised), "fieldsV1": {"f:spec": {"f:template": {}}}},
            {"time": self.short_since.map(at), "subresource": "status"},
        ]);
        let workload = from(
            json!({"metadata": {"creationTimestamp": at(0), "managedFields": writes}, "spec": {"replicas": self.replicas}, "status": status}),
        );
        let family = Family {
            pod_created: at(pod.created),
            revised: at(self.revisions[pod.revision].revised),
            own: sighted(pod.revision),
            others: (0..self.revisions.len()).filter(|index| *index != pod.revision).map(sighted).collect(),
            workload: &workload,
        };
        let standing = if self.strategy == Strategy::StatefulSet {
            let earlier = self.pods.iter().take_while(|(other, _)| *other != uid);
            let held_before = earlier.filter(|(_, other)| other.released.is_none() && other.revision == pod.revision);
            family.of_controller_revisions(&pod.revision.to_string(), held_before.count())
        } else {
            family.of_replica_sets(pod.revision != self.current, None)
        };
        Rollout { standing: Some(standing), workload: Some(workload_name()), ..Rollout::unknown(family.revised) }
    }

    fn check(&mut self, workload: &HeldWorkload, plan: Plan, seen: &mut Seen) -> Done {
        let (uid, Producer { generation, changed, synced, has_failed, .. }) = (&workload.id.uid, &self.producer);
        let writes = json!([{"manager": "editor", "time": at(*changed), "fieldsV1": {"f:spec": {}}}]);
        let ready = json!({"type": "Ready", "status": if *has_failed { "False" } else { "True" }});
        let producer = json!({
            "metadata": {"name": "s", "generation": generation, "managedFields": writes},
            "status": {"syncedResourceVersion": format!("{synced}-x"), "conditions": [ready]},
        });
        let mut evidence =
            Evidence { caches: Observed::Absent, rollout: Observed::Present(self.rollout(uid)), ..Evidence::default() };
        let mut producer = Observed::Present(Arc::new(from(producer)));
        match self.failing {
            Failing::Nothing => {}
            Failing::Producer => producer = Observed::Failed("500".into()),
            Failing::Owner => evidence.rollout = Observed::Failed("500".into()),
        }
        evidence
            .resources
            .insert(ResourceType::namespaced("external-secrets.io", "externalsecrets").named("s"), producer);
        evidence.pins.0.insert(secret("s"), Observed::Present(stored(json!({}), &[])));
        evidence.progress = plan.earlier.map(|earlier| earlier.progress.clone()).unwrap_or_default();
        evidence.progress.has_listed = true;

        let age = workload.age(at(self.now));
        let case = Case { created: workload.created, age, ..case(&workload.needs) };
        match decide(case, &evidence) {
            Step::Gather(stage) => panic!("the evidence covers {stage:?}"),
            Step::Done(Verdict::Hold { is_abandoned: true, .. }) => {
                seen.deleted += 1;
                self.pods.remove(uid);
                self.last_news = self.now;
                Outcome::Gone.into()
            }
            Step::Done(Verdict::Hold { findings, wake, progress, .. }) => {
                seen.past_the_timeout += usize::from(age == case.policy.timeout);
                let waiting = Waiting::for_findings(&findings, &case.policy, age);
                let why = Why::of_findings(&findings, &case.policy, age);
                let earlier = Some(Arc::new(Earlier { needs_hash: 0, pins: None, progress }));
                Outcome::Held(Box::new(Holding { waiting, why, wake, age, earlier })).into()
            }
            Step::Done(Verdict::Release(clearance)) => {
                let (pod, is_marked) = (self.pods.get_mut(uid).unwrap(), !clearance.record().unmet.is_empty());
                assert!(
                    is_marked || *synced >= pod.meant,
                    "with seed {}, {uid} has old content and no mark",
                    self.seed
                );
                seen.unconfirmed += usize::from(is_marked);
                pod.released = Some(self.now);
                self.revisions[pod.revision].was_let_through = true;
                self.last_news = self.now;
                Outcome::Released { version: "3".parse().unwrap(), ending: None }.into()
            }
        }
    }

    /// What the workload's status would show.
    fn status(&self) -> (usize, usize, Option<i64>, Vec<usize>) {
        let before = self.pods.values().filter(|pod| pod.released.is_some_and(|released| self.now > released + 1));
        (self.pods.len(), before.count(), self.short_since, self.revisions.iter().map(|it| it.wanted).collect())
    }

    async fn step(&mut self, seen: &mut Seen) {
        let before = self.status();
        tokio::time::advance(Duration::from_millis(999)).await;
        self.now += 1;
        if let Some((_, works)) = self.producer.next.take_if(|(due, _)| *due <= self.now) {
            self.producer.has_failed = !works;
            self.producer.synced = if works { self.producer.generation } else { self.producer.synced };
            self.tell(Wake::Data(secret("s")));
        }
        if self.strategy == Strategy::StatefulSet {
            self.run_stateful_set()
        } else {
            self.run_deployment()
        }
        self.short_since = (self.ready(None) < self.least_ready()).then(|| self.short_since.unwrap_or(self.now));
        if self.status() != before {
            self.tell(Wake::Resource(workload_name()));
        }
        // A check has to begin later than the news that it is to take in.
        tokio::time::advance(Duration::from_millis(1)).await;
        let mut tasks = 0;
        while let Some((ticket, task)) = self.schedule.next_task(Instant::now()) {
            tasks += 1;
            assert!(tasks < 100, "with seed {}, the schedule never rests", self.seed);
            let done = match task {
                Task::Check { workload, plan } => self.check(&workload, plan, seen),
                Task::Report { waiting, .. } => Outcome::Reported(waiting, "2".parse().unwrap()).into(),
                Task::Close { workload, .. } => Outcome::Closed(workload.version.clone()).into(),
            };
            self.schedule.finish(ticket, done, Instant::now());
        }

        // A workload that cannot be read may be one that can wait, so that time does not count.
        if self.failing == Failing::Owner {
            self.last_news = self.now;
        }
        if let Some(since) = self.short_since {
            // The controllers take a few steps, and a failed read is tried again after 6 s at most.
            let lasted = (self.now - since.max(self.last_news)) as u64;
            assert!(lasted <= BRIEF.as_secs() + 10, "with seed {}, {:?} has too few Pods", self.seed, self.strategy);
            seen.at_the_limit += usize::from(lasted == BRIEF.as_secs() - 5);
        }
    }

    async fn run_for(&mut self, seconds: i64, seen: &mut Seen) {
        for _ in 0..seconds {
            self.step(seen).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_on_old_content_is_marked_and_no_workload_stays_below_its_strategy() {
    let mut seen = Seen::default();
    for seed in 0..60 {
        let mut world = World::new(seed);
        world.run_for(100, &mut seen).await;
        for _ in 0..12 {
            world.disturb();
            let seconds = [3, 20, 90, 200, 620][world.random.usize(..5)];
            world.run_for(seconds, &mut seen).await;
            world.failing = Failing::Nothing;
        }
        world.change_producer(true);
        world.last_news = world.now;
        world.run_for(100, &mut seen).await;
        assert_eq!(
            world.ready(Some(world.current)),
            world.replicas,
            "with seed {seed}, the repair did not end the stall"
        );
    }
    let Seen { unconfirmed, past_the_timeout, deleted, at_the_limit } = seen;
    assert!(
        unconfirmed > 50 && past_the_timeout > 10 && deleted > 0 && at_the_limit > 0,
        "too little was played: {seen:?}"
    );
}
