//! Two schedules, with seeded delays and faults between them and the API.

use crate::{
    cluster::scope::{Notice, Scope, WatchId},
    controller::{
        messages::{Done, Holding, Input, Outcome, Task},
        schedule::{Schedule, Ticket},
    },
    model::{
        Policy, Version,
        hold::{
            ending::Ending,
            workload::{HeldKind, HeldWorkload, Waiting, Why},
        },
        names,
        needs::policy::OnTimeout,
        testing::{at, case, from, secret, stored},
        verdict::{
            case::Case,
            decide::{Step, Verdict, Wake, decide},
            evidence::{Evidence, Observed, Pins},
        },
    },
};
use fastrand::Rng;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};
use tokio::time::Instant;

const STEP: Duration = Duration::from_millis(20);
const NAMESPACES: [&str; 2] = ["a", "b"];

#[derive(Clone)]
struct Pod {
    namespace: &'static str,
    secret: String,
    version: u64,
    gated: bool,
    labelled: bool,
    bound: bool,
    waiting: Option<Waiting>,
    closed: bool,
}

impl Pod {
    fn workload(&self, uid: &str) -> Option<HeldWorkload> {
        let condition = |Waiting { reason, message }: &Waiting| json!([{"type": names::CONDITION, "status": "False", "reason": reason, "message": message}]);
        let pod: Value = json!({
            "metadata": {
                "namespace": self.namespace, "name": uid, "uid": uid, "resourceVersion": self.version.to_string(),
                "creationTimestamp": at(0), "labels": self.labelled.then(|| json!({names::HELD: "true"})),
            },
            "spec": {
                "schedulingGates": self.gated.then(|| json!([{"name": names::GATE}])),
                "containers": [{"envFrom": [{"secretRef": {"name": self.secret}}]}],
            },
            "status": {"conditions": self.waiting.as_ref().map(condition)},
        });
        HeldWorkload::from_pod(&from(pod))
    }

    fn input(&self, uid: &str) -> Input {
        self.workload(uid).map_or_else(|| Input::Settled(uid.into()), |workload| Input::Seen(Box::new(workload)))
    }
}

struct Replica {
    schedule: Schedule,
    /// The watch of Pods and the watch of Secrets. Each is in order, but either can be ahead.
    watches: [VecDeque<Input>; 2],
    started: Vec<(Ticket, Task)>,
    /// Tasks that have had their effect, and whose results arrive at this moment or later.
    finishing: Vec<(Ticket, Done, Instant)>,
}

struct World {
    random: Rng,
    version: u64,
    pods: BTreeMap<String, Pod>,
    secrets: BTreeSet<(&'static str, String)>,
    replicas: Vec<Replica>,
    refuses_releases: bool,
    refuses_conditions: bool,
    refusals: usize,
    release_takes: Duration,
}

fn pod_watch() -> WatchId {
    WatchId { scope: Scope::Cluster, kind: HeldKind::Pod }
}

impl World {
    fn new(seed: u64) -> Self {
        let (pods, secrets, replicas, refuses_releases, refuses_conditions, refusals) = Default::default();
        let random = Rng::with_seed(seed);
        let mut world = Self {
            random,
            version: 1,
            pods,
            secrets,
            replicas,
            refuses_releases,
            refuses_conditions,
            refusals,
            release_takes: Duration::ZERO,
        };
        (0..2).for_each(|index| world.restart(index));
        world
    }

    fn restart(&mut self, index: usize) {
        let mut schedule = Schedule::new(index.to_string(), [pod_watch()], Duration::ZERO, Instant::now());
        schedule.take(Input::Peers(vec!["0".into(), "1".into()]), Instant::now());
        let replica = Replica { schedule, watches: Default::default(), started: Vec::new(), finishing: Vec::new() };
        self.replicas.splice(index..(index + 1).min(self.replicas.len()), [replica]);
        self.relist(index);
    }

    /// Drops what the watch of Pods had not delivered yet. The sweep for Pods on nodes follows the list.
    fn relist(&mut self, index: usize) {
        let pods = |bound| self.pods.iter().filter(move |(_, pod)| pod.bound == bound).map(|(uid, pod)| pod.input(uid));
        let swept = pods(true).filter(|input| matches!(input, Input::Seen(_)));
        let listed = [Input::Listing(pod_watch())].into_iter().chain(pods(false)).chain([Input::Listed(pod_watch())]);
        self.replicas[index].watches[0] = listed.chain(swept).collect();
    }

    fn write_pod(&mut self, uid: &str, change: impl FnOnce(&mut Pod)) -> Version {
        self.version += 1;
        let pod = self.pods.get_mut(uid).unwrap();
        let was_bound = pod.bound;
        change(pod);
        pod.version = self.version;
        for replica in self.replicas.iter_mut().filter(|_| !was_bound) {
            replica.watches[0].push_back(if pod.bound { Input::Left(uid.into()) } else { pod.input(uid) });
        }
        self.version.to_string().parse().unwrap()
    }

    fn create_pod(&mut self, namespace: &'static str, secret: String) {
        let uid = format!("p{}", self.version);
        let pod = Pod {
            namespace,
            secret,
            version: 0,
            gated: true,
            labelled: true,
            bound: false,
            waiting: None,
            closed: false,
        };
        self.pods.insert(uid.clone(), pod);
        self.write_pod(&uid, |_| {});
    }

    fn set_secret(&mut self, namespace: &'static str, name: String, exists: bool) {
        let key = (namespace, name.clone());
        if if exists { self.secrets.insert(key) } else { self.secrets.remove(&key) } {
            for replica in &mut self.replicas {
                replica.watches[1].push_back(Input::Heard(Notice::Changed {
                    namespace: namespace.into(),
                    wake: Wake::Data(secret(&name)),
                }));
            }
        }
    }

    fn disturb(&mut self) {
        let (namespace, name) = (NAMESPACES[self.random.usize(..2)], format!("s{}", self.random.u8(..3)));
        let (pod, replica) = (self.random.choice(self.pods.keys()).cloned(), self.random.usize(..2));
        match (self.random.u8(..100), pod) {
            (0..10, _) => self.create_pod(namespace, name),
            (10..18, _) => self.set_secret(namespace, name, !self.version.is_multiple_of(3)),
            (18..20, Some(uid)) => drop(self.write_pod(&uid, |pod| pod.gated = false)),
            (20..22, Some(uid)) => drop(self.write_pod(&uid, |pod| pod.labelled = false)),
            (22..50, Some(uid)) => drop(self.write_pod(&uid, |pod| pod.bound = !pod.gated)),
            (50, _) => self.restart(replica),
            (51, _) => self.relist(replica),
            (52, _) => self.refuses_releases ^= true,
            (53, _) => self.refuses_conditions ^= true,
            _ => {}
        }
    }

    /// What the task would come to against this cluster.
    fn perform(&mut self, task: Task) -> Done {
        match task {
            Task::Check { workload, plan } => {
                let uid = &workload.id.uid;
                let current = if plan.refresh { self.pods[uid].workload(uid) } else { Some((*workload).clone()) };
                match current.filter(HeldWorkload::has_marks) {
                    None => self.outdated(uid),
                    Some(current) => {
                        let done = self.check(&current, plan.relabel);
                        Done { current: done.current.or(plan.refresh.then(|| current.into())), ..done }
                    }
                }
            }
            Task::Report { workload, waiting, .. } => {
                let written = self.write(&workload, self.refuses_conditions, |pod| pod.waiting = Some(waiting.clone()));
                written.map_or_else(|done| *done, |version| Outcome::Reported(waiting, version).into())
            }
            Task::Close { workload, ending } => {
                let uid = &workload.id.uid;
                if ending.is_none() && self.pods[uid].workload(uid).is_none_or(|current| current.has_marks()) {
                    return self.outdated(uid);
                }
                let current = HeldWorkload {
                    version: self.pods[uid].version.to_string().parse().unwrap(),
                    ..(*workload).clone()
                };
                let written =
                    self.write(&current, self.refuses_conditions, |pod| (pod.waiting, pod.closed) = (None, true));
                written.map_or_else(|done| *done, |version| Outcome::Closed(version).into())
            }
        }
    }

    fn check(&mut self, workload: &HeldWorkload, relabel: bool) -> Done {
        let Pod { namespace, secret: name, .. } = self.pods[&workload.id.uid].clone();
        let exists = self.secrets.contains(&(namespace, name.clone()));
        let pins = Pins(
            [(secret(&name), if exists { Observed::Present(stored(json!({}), &[])) } else { Observed::Absent })].into(),
        );
        // No timeout comes to the rescue.
        let (policy, age) = (Policy { on_timeout: OnTimeout::Hold, ..Policy::default() }, Duration::from_secs(9999));
        let case = Case { policy, age, will_be_scheduled: false, ..case(&workload.needs) };
        let evidence = Evidence { pins, caches: Observed::Absent, rollout: Observed::Absent, ..Evidence::default() };
        match decide(case, &evidence) {
            Step::Gather(stage) => panic!("the evidence covers {stage:?}"),
            Step::Done(Verdict::Hold { .. }) if workload.is_held() && relabel && !workload.is_labelled() => self
                .write(workload, false, |pod| pod.labelled = true)
                .map_or(Outcome::Outdated, |_| Outcome::Relabelled)
                .into(),
            Step::Done(Verdict::Hold { findings, wake, .. }) if workload.is_held() => {
                let (waiting, why) =
                    (Waiting::for_findings(&findings, &policy, age), Why::of_findings(&findings, &policy, age));
                Outcome::Held(Box::new(Holding { waiting, why, wake, age, earlier: None })).into()
            }
            _ => {
                let ending =
                    (workload.waiting.is_some() || !workload.is_held()).then(|| Ending::without_check(workload));
                let written =
                    self.write(workload, self.refuses_releases, |pod| (pod.gated, pod.labelled) = (false, false));
                written.map_or_else(|done| *done, |version| Outcome::Released { version, ending }.into())
            }
        }
    }

    /// A guarded write.
    fn write(
        &mut self,
        workload: &HeldWorkload,
        is_refused: bool,
        change: impl FnOnce(&mut Pod),
    ) -> Result<Version, Box<Done>> {
        let uid = &workload.id.uid;
        if self.pods[uid].version.to_string() != workload.version.to_string() {
            return Err(self.outdated(uid).into());
        }
        self.refusals += usize::from(is_refused);
        if is_refused { Err(Box::new(Outcome::Refused("no".into()).into())) } else { Ok(self.write_pod(uid, change)) }
    }

    fn outdated(&self, uid: &str) -> Done {
        let current = self.pods[uid].workload(uid).map(Box::new);
        Done { outcome: if current.is_some() { Outcome::Outdated } else { Outcome::Gone }, current, events: Vec::new() }
    }

    /// Each watch, task and result gets on by chance, so that they overtake one another in every way.
    async fn step(&mut self) {
        tokio::time::advance(STEP).await;
        let now = Instant::now();
        for index in 0..self.replicas.len() {
            let (random, replica) = (&mut self.random, &mut self.replicas[index]);
            for watch in &mut replica.watches {
                let count = if random.u8(..3) == 0 { random.usize(..=watch.len()) } else { 0 };
                watch.drain(..count).for_each(|input| replica.schedule.take(input, now));
            }
            for (ticket, done, _) in replica.finishing.extract_if(.., |(.., due)| *due <= now && random.u8(..3) == 0) {
                replica.schedule.finish(ticket, done, now);
            }
            replica.started.extend(std::iter::from_fn(|| replica.schedule.next_task(now)));
            for (ticket, task) in Vec::from_iter(replica.started.extract_if(.., |_| random.bool())) {
                let takes = if matches!(task, Task::Check { .. }) { self.release_takes } else { Duration::ZERO };
                let done = self.perform(task);
                self.replicas[index].finishing.push((ticket, done, now + takes));
            }
        }
    }

    async fn run_for(&mut self, seconds: u32) {
        for _ in 0..seconds * 1000 / STEP.as_millis() as u32 {
            self.step().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_pod_is_stranded_and_none_keeps_a_mark_or_a_false_condition() {
    let mut closed = 0;
    for seed in 0..60 {
        let mut world = World::new(seed);
        for _ in 0..400 {
            world.disturb();
            world.step().await;
        }
        (world.refuses_releases, world.refuses_conditions) = (false, false);
        world.run_for(25).await;
        for (uid, pod) in &world.pods {
            if pod.gated {
                assert!(
                    !world.secrets.contains(&(pod.namespace, pod.secret.clone())),
                    "with seed {seed}, {uid} is stranded"
                );
                let reason = pod.waiting.as_ref().map(|waiting| &*waiting.reason);
                assert_eq!(reason, Some("ObjectMissing"), "with seed {seed}, {uid} does not say why it waits");
            } else {
                assert!(!pod.labelled && pod.waiting.is_none(), "with seed {seed}, {uid} was not tidied up");
            }
        }
        let held = world.pods.values().filter(|pod| pod.gated).count();
        assert!(
            world.replicas.iter().all(|replica| replica.schedule.workloads().count() == held),
            "with seed {seed}, an entry is left"
        );
        closed += world.pods.values().filter(|pod| pod.closed).count();
    }
    assert!(closed > 200, "only {closed} conditions were closed");
}

#[tokio::test(start_paused = true)]
async fn refused_releases_are_retried_at_one_rate_for_all_and_go_quickly_once_allowed() {
    let mut world = World::new(1);
    world.refuses_releases = true;
    world.set_secret("a", "s".into(), true);
    (0..300).for_each(|_| world.create_pod("a", "s".into()));
    world.run_for(20).await;
    assert!(world.pods.values().all(|pod| pod.waiting == Some(Waiting::for_refusal("no"))));
    world.refusals = 0;
    world.run_for(10).await;
    assert!((50..=110).contains(&world.refusals), "{} retries in 10 s", world.refusals);
    world.refuses_releases = false;
    world.run_for(10).await;
    assert!(world.pods.values().all(|pod| !pod.gated));
}

#[tokio::test(start_paused = true)]
async fn releases_that_hang_before_they_are_refused_are_reported_too() {
    let mut world = World::new(1);
    (world.refuses_releases, world.release_takes) = (true, Duration::from_secs(10));
    world.set_secret("a", "s".into(), true);
    (0..60).for_each(|_| world.create_pod("a", "s".into()));
    world.run_for(90).await;
    let told = world.pods.values().filter(|pod| pod.waiting == Some(Waiting::for_refusal("no")));
    assert_eq!(told.count(), 60);
}

#[tokio::test(start_paused = true)]
async fn pods_are_released_after_etcd_has_gone_back_to_a_backup() {
    let mut world = World::new(1);
    world.create_pod("a", "released-since".into());
    world.create_pod("a", "held-since".into());
    let backup = (world.version, world.pods.clone());
    world.run_for(5).await;
    world.set_secret("a", "released-since".into(), true);
    world.run_for(5).await;
    (world.version, world.pods) = backup;
    (0..2).for_each(|index| world.relist(index));
    world.set_secret("a", "held-since".into(), true);
    world.run_for(25).await;
    assert!(world.pods.values().all(|pod| !pod.gated));
}

#[tokio::test(start_paused = true)]
async fn only_the_replica_that_goes_first_repeats_the_event_about_a_lasting_hold() {
    let mut world = World::new(1);
    world.create_pod("a", "s".into());
    world.run_for(5).await;
    tokio::time::advance(Duration::from_secs(1800)).await;
    world.run_for(5).await;
    let events = world.replicas.iter().flat_map(|replica| crate::controller::report::lasting_events(&replica.schedule));
    assert_eq!(Vec::from_iter(events.map(|(event, _)| event.reason)), ["StillHeld"]);
}

#[tokio::test(start_paused = true)]
async fn the_list_of_one_watch_says_nothing_about_what_another_covers() {
    let watch = |name: &str| WatchId { scope: Scope::Namespace(name.into()), kind: HeldKind::Pod };
    let (mut world, now) = (World::new(1), Instant::now());
    let mut schedule = Schedule::new("me".into(), NAMESPACES.map(watch), Duration::ZERO, now);
    for namespace in NAMESPACES {
        world.create_pod(namespace, "s".into());
    }
    world.pods.iter().for_each(|(uid, pod)| schedule.take(pod.input(uid), now));
    schedule.take(Input::Listing(watch("a")), now);
    schedule.take(Input::Listed(watch("a")), now);
    assert!(!schedule.has_listed());
    let is_read_again = |(_, task)| match task {
        Task::Check { workload, plan } => (workload.id.namespace.clone(), plan.refresh),
        _ => panic!("only checks are due"),
    };
    let tasks: BTreeMap<_, _> = std::iter::from_fn(|| schedule.next_task(now)).map(is_read_again).collect();
    assert_eq!(tasks, [("a".into(), true), ("b".into(), false)].into());
}
