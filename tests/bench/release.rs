//! From the arrival of a Secret to the release of what waited for it.

use crate::{
    report::{Report, Samples},
    support::*,
};
use anyhow::{Context, Result};
use futures::{Stream, StreamExt};
use harness::{Client, Cluster, Namespace, Replica, Signal};
use serde_json::Value;
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

/// So that neither refgate nor the baseline is timed while the API server is still busy with the other.
pub const PAUSE: Duration = Duration::from_millis(60);

/// The same after hundreds of Pods have been created. It is as long as `settled` leaves the cluster quiet for refgate.
const LONG_PAUSE: Duration = Duration::from_secs(3);

const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const BY_HAND: &str = "example.com/held";

/// Holds a Pod for a Secret of its own name, until refgate has said why.
async fn hold(ns: &Namespace, name: &str) -> Result<()> {
    ns.pod(name, inert([name.to_owned()])).await?;
    ns.event(name, "Held").await.map(drop)
}

async fn time_release(ns: &Namespace, name: &str, seen: &mut (impl Stream<Item = Value> + Unpin)) -> Result<Duration> {
    let began = Instant::now();
    ns.secret(name, "value").await?;
    take(seen, 1).await?;
    Ok(began.elapsed())
}

/// A plain namespace whose Pods are gated and released by hand.
struct Baseline {
    plain: Namespace,
    /// The same namespace, with the client that releases.
    releaser: Namespace,
    /// Whether the API server has the work that refgate gives it: its token, two watches, a condition and a record.
    is_like_refgate: bool,
}

impl Baseline {
    async fn administrator(cluster: &Cluster) -> Result<Self> {
        let plain = cluster.plain().await?;
        Ok(Self { releaser: plain.clone(), plain, is_like_refgate: false })
    }

    async fn like_refgate(cluster: &Cluster) -> Result<Self> {
        let plain = cluster.plain().await?;
        Ok(Self {
            releaser: Namespace { api: as_refgate(cluster).await?, ..plain.clone() },
            plain,
            is_like_refgate: true,
        })
    }

    /// They last until the result is dropped.
    async fn watches(&self) -> Result<JoinSet<()>> {
        if self.is_like_refgate { watch_as_two_replicas(&self.releaser).await } else { Ok(JoinSet::new()) }
    }

    async fn hold(&self, pod: &str, secret: &str) -> Result<Value> {
        let held = gated_by_hand(&self.plain, pod, inert([secret.into()])).await?;
        if self.is_like_refgate { explain_by_hand(&self.plain, pod).await } else { Ok(held) }
    }

    async fn release(&self, pod: &str) -> Result<Value> {
        ungate_by_hand(&self.releaser, pod, self.is_like_refgate).await
    }

    /// From creating a Secret until `seen` shows the Pod of that name released, where its creator sends the patch.
    async fn time_creator(&self, name: &str, seen: &mut (impl Stream<Item = Value> + Unpin)) -> Result<Duration> {
        let began = Instant::now();
        self.plain.secret(name, "value").await?;
        let seen = async { take(seen, 1).await.map(|()| began.elapsed()) };
        Ok(tokio::try_join!(self.release(name), seen)?.1)
    }

    /// The same, where the patch is sent once `woken` is done, even if the creator has yet to get its answer.
    async fn time_controller(
        &self,
        name: &str,
        woken: impl Future<Output = Result<()>>,
        seen: &mut (impl Stream<Item = Value> + Unpin),
    ) -> Result<Duration> {
        let release = async {
            woken.await?;
            self.release(name).await
        };
        Ok(tokio::try_join!(time_release(&self.plain, name, seen), release)?.0)
    }

    /// Holds `count` Pods for one Secret, and times their release.
    async fn time_mass(&self, secret: &str, count: usize) -> Result<Duration> {
        let _watches = self.watches().await?;
        each(0..count, 16, async |index| self.hold(&format!("p{index}"), secret).await).await?;
        tokio::time::sleep(LONG_PAUSE).await;
        let (mut seen, began) = (releases(&self.plain, BY_HAND).await?, Instant::now());
        self.plain.secret(secret, "value").await?;
        tokio::try_join!(
            each(0..count, 16, async |index| self.release(&format!("p{index}")).await),
            take(&mut seen, count)
        )?;
        let time = began.elapsed();
        // So that each turn finds the cluster as the first did.
        delete_pods(&self.plain, count).await?;
        Ok(time)
    }
}

/// Hears of a Secret, and makes the two requests with which refgate confirms it: a read from the store, and a probe of a
/// cache. The API server that told of the Secret has it in its own cache, so only the `other` one is probed.
async fn confirm_by_hand(
    ns: &Namespace,
    other: &Client,
    secrets: &mut (impl Stream<Item = Value> + Unpin),
) -> Result<()> {
    let event = secrets.next().await.context("the watch ended")?;
    let field = |name| event["object"]["metadata"][name].as_str().context(name);
    let (name, version) = (field("name")?, field("resourceVersion")?);
    let query = format!("?fieldSelector=metadata.name%3D{name}&resourceVersion={version}");
    let probe = ns.path("secrets", "") + &query + "&resourceVersionMatch=NotOlderThan";
    tokio::try_join!(ns.get("secrets", name), other.get(&probe)).map(drop)
}

pub async fn wake(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const BATCHES: usize = 2;
    const ROUNDS: usize = 100;
    let [mut ours, mut at_once, mut unconfirmed, mut confirmed] = <[Samples; 4]>::default();
    let mut other = as_refgate(cluster).await?.with_header("accept", METADATA_LIST);
    other.address = cluster.server(1).address;
    for _ in 0..BATCHES {
        let (gated, creator) = (cluster.gated().await?, Baseline::administrator(cluster).await?);
        let (trusting, confirming) = (Baseline::like_refgate(cluster).await?, Baseline::like_refgate(cluster).await?);
        let _watches = (trusting.watches().await?, confirming.watches().await?);
        for name in names(0..ROUNDS) {
            gated.pod(&name, inert([name.clone()])).await?;
            for baseline in [&creator, &trusting, &confirming] {
                baseline.hold(&name, &name).await?;
            }
        }
        settled(&cluster.replicas().await?).await?;
        let mut trusted_secrets = changes(&trusting.releaser, "secrets", "").await?;
        let mut confirmed_secrets = changes(&confirming.releaser, "secrets", "").await?;
        let mut by_refgate = releases(&gated, HELD).await?;
        let mut by_creator = releases(&creator.plain, BY_HAND).await?;
        let mut by_trusting = releases(&trusting.plain, BY_HAND).await?;
        let mut by_confirming = releases(&confirming.plain, BY_HAND).await?;
        for name in names(0..ROUNDS) {
            tokio::time::sleep(PAUSE).await;
            ours.0.push(time_release(&gated, &name, &mut by_refgate).await?);

            tokio::time::sleep(PAUSE).await;
            at_once.0.push(creator.time_creator(&name, &mut by_creator).await?);

            tokio::time::sleep(PAUSE).await;
            let heard = take(&mut trusted_secrets, 1);
            unconfirmed.0.push(trusting.time_controller(&name, heard, &mut by_trusting).await?);

            tokio::time::sleep(PAUSE).await;
            let checked = confirm_by_hand(&confirming.releaser, &other, &mut confirmed_secrets);
            confirmed.0.push(confirming.time_controller(&name, checked, &mut by_confirming).await?);
        }
    }
    let work = "From creating a Secret to seeing the gate gone";
    report.times(work, &ours, ("its creator patches at once", &at_once), Some(1.3));
    report.times(
        work,
        &ours,
        ("a bare controller with refgate's token and watches, which only patches", &unconfirmed),
        None,
    );
    report.times(work, &ours, ("the same, which first reads the store and probes a cache", &confirmed), None);
    Ok(())
}

pub async fn frozen(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (ns, replicas, mut times) = (cluster.gated().await?, cluster.replicas().await?, Samples::default());
    for round in 0..5 {
        // One of the two goes first in this namespace. Freezing that one is the slower case.
        let mut slower = Duration::ZERO;
        for (index, replica) in replicas.iter().enumerate() {
            let name = format!("s{round}-{index}");
            hold(&ns, &name).await?;
            let mut seen = releases(&ns, HELD).await?;
            replica.signal(Signal::SIGSTOP)?;
            let time = time_release(&ns, &name, &mut seen).await;
            replica.signal(Signal::SIGCONT)?;
            slower = slower.max(time?);
        }
        times.0.push(slower);
    }
    let met = times.quantile(1.0) <= Duration::from_secs(2);
    report.row("Release with one replica frozen", &times, "a leader's lease: 15 s (not run)", "2 s or less", Some(met));
    Ok(())
}

/// How long refgate takes to release `count` Pods, and one Pod `elsewhere` whose Secret arrives meanwhile.
async fn time_mass(
    replicas: &[Replica],
    (gated, elsewhere): (&Namespace, &Namespace),
    secret: &str,
    count: usize,
) -> Result<(Duration, Duration)> {
    each(0..count, 16, async |index| gated.pod(&format!("p{index}"), inert([secret.into()])).await).await?;
    hold(elsewhere, secret).await?;
    settled(replicas).await?;
    let (mut seen, mut seen_elsewhere) = (releases(gated, HELD).await?, releases(elsewhere, HELD).await?);
    let began = Instant::now();
    gated.secret(secret, "value").await?;
    take(&mut seen, count / 10).await?;
    let rest = async { take(&mut seen, count - count / 10).await.map(|()| began.elapsed()) };
    let times = tokio::try_join!(rest, time_release(elsewhere, secret, &mut seen_elsewhere))?;
    settled(replicas).await?;
    delete_pods(gated, count).await?;
    Ok(times)
}

pub async fn mass(cluster: &Cluster, report: &mut Report, count: usize, rounds: usize) -> Result<()> {
    let (replicas, elsewhere) = (cluster.replicas().await?, cluster.gated().await?);
    let (mut ours, mut floors, mut bystander) = <(Samples, [Samples; 2], Samples)>::default();
    let gated = cluster.gated().await?;
    let baselines = [Baseline::administrator(cluster).await?, Baseline::like_refgate(cluster).await?];
    for secret in names(0..rounds) {
        for (baseline, floor) in baselines.iter().zip(&mut floors) {
            floor.0.push(baseline.time_mass(&secret, count).await?);
        }
        let (all, one) = time_mass(&replicas, (&gated, &elsewhere), &secret, count).await?;
        ours.0.push(all);
        bystander.0.push(one);
    }
    let work = format!("Release {count} Pods held for one Secret");
    report.times(&work, &ours, ("16 connections patching", &floors[0]), Some(1.3));
    report.times(
        &work,
        &ours,
        ("the same with refgate's token and watches, a condition and a record", &floors[1]),
        None,
    );
    report.row("Meanwhile, one Pod in another namespace", &bystander, "", "", None);
    Ok(())
}
