//! Random work and random faults, with the promise checked against what the containers read.
//!
//! `SOAK_STEPS` makes it longer, and `SOAK_SEED` makes it different.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Kind, Namespace, Producer, Replica, SYSTEM, Signal, Via, keeper, merged, on, reader};
use serde_json::{Value, json};
use std::{collections::VecDeque, time::Duration};

tests! {
    Alone: no_container_reads_anything_older_than_its_pod;
}

/// A kubelet takes 110 Pods, so they are checked and deleted in rounds.
const STEPS_PER_ROUND: u64 = 120;
/// The pace of the work, not a wait for anything.
const STEP: Duration = Duration::from_millis(250);

/// The Secrets from this index on are immutable, so they change only by being created again.
const FIRST_IMMUTABLE: usize = 3;
const SECRETS: usize = 5;
/// The label of the Pods that keep running, and so keep their node's copy of an immutable Secret.
const HOLDER: &str = "holder";

/// A Secret's value is the number of the step that wrote it.
#[derive(Clone, Copy)]
struct Stored {
    since: u64,
    exists: bool,
}

/// A producer is asked for the number of a step, which it writes late, or only after it has failed.
struct Lagging {
    producer: Producer,
    /// The step that last changed it.
    asked: u64,
    /// The versions of it that its controller has yet to act on, oldest first.
    queue: VecDeque<Value>,
}

struct Soak<'a> {
    cluster: &'a Cluster,
    ns: Namespace,
    random: fastrand::Rng,
    secrets: [Stored; SECRETS],
    /// Each Pod, the Secret that it reads, and the state of that when the Pod was created.
    pods: Vec<(String, usize, Stored)>,
    deletions: Vec<(usize, u64)>,
    producers: Vec<Lagging>,
    /// Each Pod that reads a producer's Secret, and what the producer had been asked for when the Pod was created.
    consumers: Vec<(String, u64)>,
}

async fn no_container_reads_anything_older_than_its_pod(cluster: &Cluster) -> Result<()> {
    let number = |name, default| std::env::var(name).map_or(Ok(default), |text| text.parse::<u64>());
    let (seed, steps) = (number("SOAK_SEED", 1)?, number("SOAK_STEPS", STEPS_PER_ROUND)?);
    // Failing open is no breach of the promise, so it is ruled out. A creation that fails makes no Pod.
    cluster.upgrade(&["webhook.failurePolicy=Fail", "webhook.budget=250ms", "webhook.timeoutSeconds=2"]).await?;
    cluster.install_producers().await?;
    let secrets = [Stored { since: 0, exists: false }; SECRETS];
    let mut soak = Soak {
        cluster,
        ns: cluster.gated().await?,
        random: fastrand::Rng::with_seed(seed),
        secrets,
        pods: Vec::new(),
        deletions: Vec::new(),
        producers: Vec::new(),
        consumers: Vec::new(),
    };
    for kind in [Kind::ExternalSecret, Kind::SealedSecret, Kind::Certificate] {
        let producer = Producer::synced(kind, &soak.ns, &kind.plural(), "0").await?;
        soak.producers.push(Lagging { producer, asked: 0, queue: VecDeque::new() });
    }
    let mut checked = 0;
    for first in (1..=steps).step_by(STEPS_PER_ROUND as usize) {
        let mut replicas = cluster.replicas().await?;
        let round = first..(first + STEPS_PER_ROUND).min(steps + 1);
        // Every round has a restart, late enough for there to be something to forget.
        let restart = soak.random.u64(round.start.midpoint(round.end)..round.end);
        soak.start_holders(first - 1).await?;
        soak.provoke(first).await?;
        for step in round.skip(1) {
            if step == restart {
                soak.restart(&mut replicas).await?;
            }
            soak.produce(step).await?;
            tokio::join!(soak.step(step, &mut replicas), tokio::time::sleep(STEP)).0?;
        }
        checked += soak.check(seed).await?;
    }
    assert!(checked >= steps as usize / 10, "only {checked} Pods were created");
    let events = soak.ns.list("events").await?;
    for words in ["keeps this Pod away", "has not synced", "has not reached the cache"] {
        let count = events.iter().filter(|event| text(&event["message"]).contains(words)).count();
        assert!(count > 0, "with seed {seed} no Event says {words:?}, so the soak has not tried that");
    }
    println!("the soak checked {checked} containers in {steps} steps with seed {seed}");
    Ok(())
}

impl Soak<'_> {
    /// Gives each immutable Secret a running holder on one node, which its next deletion makes stale.
    async fn start_holders(&mut self, step: u64) -> Result<()> {
        for index in FIRST_IMMUTABLE..SECRETS {
            if !self.secrets[index].exists {
                self.write(index, step).await?;
            }
            let name = format!("first{step}s{index}");
            let holder = self.holder(index, false);
            // A replica that has just been replaced may fail a creation.
            harness::until("a holder", async || self.ns.create("pods", &name, holder.clone()).await.map(Some)).await?;
            self.ns.running(&name).await?;
        }
        Ok(())
    }

    /// Begins a round with a Pod for a stale node and one for a pending producer, whatever the seed.
    async fn provoke(&mut self, step: u64) -> Result<()> {
        warmed_up(self.cluster).await?;
        self.write(FIRST_IMMUTABLE, step).await?;
        let (pod, consumer) = (format!("p{step}"), format!("c{step}"));
        self.ns.pod(&pod, reader(&format!("s{FIRST_IMMUTABLE}"), Via::OptionalVolume)).await?;
        self.ns.released(&pod).await?;
        self.pods.push((pod, FIRST_IMMUTABLE, self.secrets[FIRST_IMMUTABLE]));

        let Lagging { producer, asked, queue } = &mut self.producers[0];
        queue.push_back(producer.apply(&step.to_string()).await?);
        *asked = step;
        self.ns.pod(&consumer, reader(&producer.target, Via::Volume)).await?;
        self.ns.event(&consumer, "Held").await?;
        self.consumers.push((consumer, step));
        Ok(())
    }

    fn holder(&mut self, index: usize, skipped: bool) -> Value {
        let name = format!("s{index}");
        let spec = merged(keeper(&name), json!({"volumes": reader(&name, Via::OptionalVolume)["volumes"]}));
        let labels = json!({HOLDER: "true", SKIP: skipped.to_string()});
        json!({"metadata": {"labels": labels}, "spec": on(&format!("node-{}", self.random.u8(..2)), spec)})
    }

    async fn write(&mut self, index: usize, step: u64) -> Result<()> {
        let (name, value) = (format!("s{index}"), step.to_string());
        if index >= FIRST_IMMUTABLE {
            if self.secrets[index].exists {
                self.delete(index, step).await?;
            }
            immutable_secret(&self.ns, &name, &value).await?;
        } else if self.secrets[index].exists {
            self.ns.patch("secrets", &name, json!({"stringData": {"K": value}})).await?;
        } else {
            self.ns.secret(&name, &value).await?;
        }
        self.secrets[index] = Stored { since: step, exists: true };
        Ok(())
    }

    async fn delete(&mut self, index: usize, step: u64) -> Result<()> {
        self.ns.delete("secrets", &format!("s{index}")).await?;
        self.secrets[index] = Stored { since: step, exists: false };
        self.deletions.push((index, step));
        Ok(())
    }

    /// Replaces every replica at once. The work goes on meanwhile, until a step needs a replica's process.
    async fn restart(&self, replicas: &mut Vec<Replica>) -> Result<()> {
        replicas.clear();
        let path = format!("/api/v1/namespaces/{SYSTEM}/pods?labelSelector=app.kubernetes.io/component=server");
        self.cluster.api.delete(&path).await.map(drop)
    }

    async fn step(&mut self, step: u64, replicas: &mut Vec<Replica>) -> Result<()> {
        let index = self.random.usize(..self.secrets.len());
        let (name, stored) = (format!("s{index}"), self.secrets[index]);
        match self.random.u8(..100) {
            0..30 => {
                let pod = format!("p{step}");
                if self.ns.pod(&pod, reader(&name, Via::OptionalVolume)).await.is_ok() {
                    self.pods.push((pod, index, stored));
                }
            }
            30..36 if index >= FIRST_IMMUTABLE => {
                let skipped = self.random.bool();
                let holder = self.holder(index, skipped);
                // Like any creation, it fails while no replica answers.
                self.ns.submit("pods", &format!("holder{step}"), holder).await?;
            }
            30..40 if stored.exists => self.delete(index, step).await?,
            30..77 => self.write(index, step).await?,
            77..80 => {
                // The oldest holder goes, and later ones may carry its copy on.
                let holders = self.ns.api.list(&self.holders()).await?;
                if let Some(pod) = holders.iter().min_by_key(|pod| text(&pod["metadata"]["creationTimestamp"])) {
                    self.ns.delete("pods", text(&pod["metadata"]["name"])).await?;
                }
            }
            80..90 => self.cluster.set_lag(Duration::from_millis(self.random.u64(..6000))),
            90..93 => self.cluster.route_service(self.random.usize(..2), false),
            93..96 => {
                let held = self.ns.api.list(&format!("{}?labelSelector={HELD}", self.ns.path("pods", ""))).await?;
                if let Some(pod) = held.first() {
                    self.ns
                        .patch("pods", text(&pod["metadata"]["name"]), json!({"metadata": {"labels": null}}))
                        .await?;
                }
            }
            96..99 => {
                if replicas.is_empty() {
                    *replicas = self.cluster.replicas().await?;
                }
                replicas[0].signal(Signal::SIGSTOP)?;
                tokio::time::sleep(4 * STEP).await;
                replicas[0].signal(Signal::SIGCONT)?;
            }
            _ if replicas.len() > 1 => replicas.remove(0).signal(Signal::SIGKILL)?,
            _ => {}
        }
        Ok(())
    }

    /// Changes come faster than syncs, so the producers are behind for most of the time.
    async fn produce(&mut self, step: u64) -> Result<()> {
        let index = self.random.usize(..self.producers.len());
        let Lagging { producer, asked, queue } = &mut self.producers[index];
        match self.random.u8(..100) {
            0..20 => {
                queue.push_back(producer.apply(&step.to_string()).await?);
                *asked = step;
            }
            20..36 => {
                if let Some(object) = queue.pop_front() {
                    producer.sync_from(&object).await?;
                }
            }
            36..44 => {
                if let Some(object) = queue.front() {
                    producer.report(object, false).await?;
                }
            }
            44..58 => {
                let pod = format!("c{step}");
                if self.ns.pod(&pod, reader(&producer.target, Via::Volume)).await.is_ok() {
                    self.consumers.push((pod, *asked));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn holders(&self) -> String {
        format!("{}?labelSelector={HOLDER}", self.ns.path("pods", ""))
    }

    async fn check(&mut self, seed: u64) -> Result<usize> {
        self.cluster.set_lag(Duration::ZERO);
        // While they run, a Pod for which every node is stale is rightly held.
        self.ns.api.delete(&self.holders()).await?;
        for lagging in &mut self.producers {
            lagging.queue.clear();
            lagging.producer.sync().await?;
        }
        for (pod, asked) in &self.consumers {
            let saw = self.ns.saw(pod).await?;
            assert!(
                saw.parse::<u64>().is_ok_and(|value| value >= *asked),
                "with seed {seed}, {pod} read {saw}, though its producer had last changed in step {asked}"
            );
        }
        for (pod, index, then) in &self.pods {
            let saw = self.ns.saw(pod).await?;
            let is_fresh = match saw.parse::<u64>() {
                Ok(value) => value >= then.since,
                Err(_) => {
                    !then.exists || self.deletions.iter().any(|(deleted, step)| deleted == index && *step > then.since)
                }
            };
            // A Pod that fits only nodes which are in doubt is not held, and says so.
            let stored = self.ns.get("pods", pod).await?;
            assert!(
                is_fresh || (*index >= FIRST_IMMUTABLE && is_unconfirmed(&stored)),
                "with seed {seed}, {pod} read {saw} from s{index}, which had last changed in step {}. Its record is {:?}",
                then.since,
                record(&stored)
            );
        }
        self.ns.delete("pods", "").await?;
        Ok(std::mem::take(&mut self.pods).len() + std::mem::take(&mut self.consumers).len())
    }
}
