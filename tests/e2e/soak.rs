//! Random work and random faults, with the promise checked against what the containers read.
//!
//! `SOAK_STEPS` makes it longer, and `SOAK_SEED` makes it different.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Namespace, Replica, Signal, Via, reader};
use serde_json::json;
use std::time::Duration;

tests! {
    Alone: no_container_reads_anything_older_than_its_pod;
}

/// A kubelet takes 110 Pods, so they are checked and deleted in rounds.
const STEPS_PER_ROUND: u64 = 120;
/// The pace of the work, not a wait for anything.
const STEP: Duration = Duration::from_millis(250);

/// A Secret's value is the number of the step that wrote it.
#[derive(Clone, Copy)]
struct Stored {
    since: u64,
    exists: bool,
}

struct Soak<'a> {
    cluster: &'a Cluster,
    ns: Namespace,
    random: fastrand::Rng,
    secrets: [Stored; 4],
    /// Each Pod, the Secret that it reads, and the state of that when the Pod was created.
    pods: Vec<(String, usize, Stored)>,
    deletions: Vec<(usize, u64)>,
}

async fn no_container_reads_anything_older_than_its_pod(cluster: &Cluster) -> Result<()> {
    let number = |name, default| std::env::var(name).map_or(Ok(default), |text| text.parse::<u64>());
    let (seed, steps) = (number("SOAK_SEED", 1)?, number("SOAK_STEPS", STEPS_PER_ROUND)?);
    // Failing open is no breach of the promise, so it is ruled out. A creation that fails makes no Pod.
    cluster.upgrade(&["webhook.failurePolicy=Fail", "webhook.budget=250ms", "webhook.timeoutSeconds=2"]).await?;
    let secrets = [Stored { since: 0, exists: false }; 4];
    let mut soak = Soak {
        cluster,
        ns: cluster.gated().await?,
        random: fastrand::Rng::with_seed(seed),
        secrets,
        pods: Vec::new(),
        deletions: Vec::new(),
    };
    let mut checked = 0;
    for first in (1..=steps).step_by(STEPS_PER_ROUND as usize) {
        let mut replicas = cluster.replicas().await?;
        for step in first..(first + STEPS_PER_ROUND).min(steps + 1) {
            tokio::join!(soak.step(step, &mut replicas), tokio::time::sleep(STEP)).0?;
        }
        checked += soak.check(seed).await?;
    }
    assert!(checked >= steps as usize / 10, "only {checked} Pods were created");
    println!("the soak checked {checked} containers in {steps} steps, with seed {seed}");
    Ok(())
}

impl Soak<'_> {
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
            30..40 if stored.exists => {
                self.ns.delete("secrets", &name).await?;
                self.secrets[index] = Stored { since: step, exists: false };
                self.deletions.push((index, step));
            }
            30..80 => {
                match stored.exists {
                    true => self.ns.patch("secrets", &name, json!({"stringData": {"K": step.to_string()}})).await?,
                    false => self.ns.secret(&name, &step.to_string()).await?,
                };
                self.secrets[index] = Stored { since: step, exists: true };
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
                replicas[0].signal(Signal::SIGSTOP)?;
                tokio::time::sleep(4 * STEP).await;
                replicas[0].signal(Signal::SIGCONT)?;
            }
            _ if replicas.len() > 1 => replicas.remove(0).signal(Signal::SIGKILL)?,
            _ => {}
        }
        Ok(())
    }

    async fn check(&mut self, seed: u64) -> Result<usize> {
        self.cluster.set_lag(Duration::ZERO);
        for (pod, index, then) in &self.pods {
            let saw = self.ns.saw(pod).await?;
            let is_fresh = match saw.parse::<u64>() {
                Ok(value) => value >= then.since,
                Err(_) => {
                    !then.exists || self.deletions.iter().any(|(deleted, step)| deleted == index && *step > then.since)
                }
            };
            assert!(
                is_fresh,
                "with seed {seed}, {pod} read {saw} from s{index}, which had last changed in step {}",
                then.since
            );
        }
        self.ns.delete("pods", "").await?;
        Ok(std::mem::take(&mut self.pods).len())
    }
}
