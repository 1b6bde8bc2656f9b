//! From the arrival of a Secret to the release of what waited for it.

use crate::{
    report::{Report, Samples},
    support::*,
};
use anyhow::Result;
use futures::Stream;
use harness::{Cluster, Namespace, Signal};
use serde_json::Value;
use std::time::{Duration, Instant};

/// So that neither refgate nor the baseline is timed while the API server is still busy with the other.
pub const PAUSE: Duration = Duration::from_millis(60);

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

/// Two plain namespaces, each with the client that releases its Pods by hand: the administrator, and refgate's token.
async fn baselines(cluster: &Cluster) -> Result<[(Namespace, Namespace); 2]> {
    let (first, second) = (cluster.plain().await?, cluster.plain().await?);
    Ok([(first.clone(), first), (second.clone(), Namespace { api: as_refgate(cluster).await?, ..second })])
}

pub async fn wake(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const BATCHES: usize = 2;
    const ROUNDS: usize = 100;
    let (mut ours, mut floors) = (Samples::default(), <[Samples; 2]>::default());
    for _ in 0..BATCHES {
        let (gated, baselines) = (cluster.gated().await?, baselines(cluster).await?);
        let _watches = watch_as_two_replicas(&baselines[1].1).await?;
        for name in names(0..ROUNDS) {
            gated.pod(&name, inert([name.clone()])).await?;
            for (plain, _) in &baselines {
                gated_by_hand(plain, &name, inert([name.clone()])).await?;
            }
            explain_by_hand(&baselines[1].0, &name).await?;
        }
        settled(&cluster.replicas().await?).await?;
        let mut secrets = changes(&baselines[1].1, "secrets", "").await?;
        let mut by_refgate = releases(&gated, HELD).await?;
        let mut by_hand = [releases(&baselines[0].0, BY_HAND).await?, releases(&baselines[1].0, BY_HAND).await?];
        for name in names(0..ROUNDS) {
            tokio::time::sleep(PAUSE).await;
            let began = Instant::now();
            gated.secret(&name, "value").await?;
            take(&mut by_refgate, 1).await?;
            ours.0.push(began.elapsed());

            for (index, (plain, releaser)) in baselines.iter().enumerate() {
                tokio::time::sleep(PAUSE).await;
                let began = Instant::now();
                plain.secret(&name, "value").await?;
                let seen = async { take(&mut by_hand[index], 1).await.map(|()| began.elapsed()) };
                // The second is the least that a controller could do: hear of the Secret, read it, and patch.
                let release = async {
                    if index == 1 {
                        take(&mut secrets, 1).await?;
                        releaser.get("secrets", &name).await?;
                    }
                    ungate_by_hand(releaser, &name, index == 1).await
                };
                floors[index].0.push(tokio::try_join!(release, seen)?.1);
            }
        }
    }
    let work = "From creating a Secret to seeing the gate gone";
    report.times(work, &ours, ("its creator patches at once", &floors[0]), Some(1.3));
    report.times(
        work,
        &ours,
        ("a bare controller with refgate's token and watches, which reads and patches", &floors[1]),
        None,
    );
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

pub async fn mass(cluster: &Cluster, report: &mut Report, count: usize, rounds: usize) -> Result<()> {
    let (replicas, elsewhere) = (cluster.replicas().await?, cluster.gated().await?);
    let (mut ours, mut floors, mut bystander) = <(Samples, [Samples; 2], Samples)>::default();
    let (gated, baselines) = (cluster.gated().await?, baselines(cluster).await?);
    for secret in names(0..rounds) {
        for (((plain, releaser), floor), is_alike) in baselines.iter().zip(&mut floors).zip([false, true]) {
            let _watches = if is_alike { Some(watch_as_two_replicas(releaser).await?) } else { None };
            each(0..count, 16, async |index| gated_by_hand(plain, &format!("p{index}"), inert([secret.clone()])).await)
                .await?;
            each(0..if is_alike { count } else { 0 }, 16, async |index| {
                explain_by_hand(plain, &format!("p{index}")).await
            })
            .await?;
            let (mut seen, began) = (releases(plain, BY_HAND).await?, Instant::now());
            plain.secret(&secret, "value").await?;
            tokio::try_join!(
                each(0..count, 16, async |index| ungate_by_hand(releaser, &format!("p{index}"), is_alike).await),
                take(&mut seen, count)
            )?;
            floor.0.push(began.elapsed());
            // So that each turn finds the cluster as the first did.
            delete_pods(plain, count).await?;
        }

        each(0..count, 16, async |index| gated.pod(&format!("p{index}"), inert([secret.clone()])).await).await?;
        hold(&elsewhere, &secret).await?;
        settled(&replicas).await?;
        let (mut seen, mut seen_elsewhere) = (releases(&gated, HELD).await?, releases(&elsewhere, HELD).await?);
        let began = Instant::now();
        gated.secret(&secret, "value").await?;
        take(&mut seen, count / 10).await?;
        let rest = async { take(&mut seen, count - count / 10).await.map(|()| began.elapsed()) };
        let (all, one) = tokio::try_join!(rest, time_release(&elsewhere, &secret, &mut seen_elsewhere))?;
        ours.0.push(all);
        bystander.0.push(one);
        settled(&replicas).await?;
        delete_pods(&gated, count).await?;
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
