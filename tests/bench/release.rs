//! From the arrival of a Secret to the release of what waited for it.

use crate::{
    report::{Report, Samples},
    support::*,
};
use anyhow::Result;
use harness::{Cluster, Namespace, Signal};
use std::time::{Duration, Instant};

/// So that neither refgate nor the baseline is timed while the API server is still busy with the other.
pub const PAUSE: Duration = Duration::from_millis(60);

/// Holds a Pod for a Secret of its own name, until refgate has said why.
async fn hold(ns: &Namespace, name: &str) -> Result<()> {
    ns.pod(name, inert([name.to_owned()])).await?;
    ns.event(name, "Held").await.map(drop)
}

async fn time_release(ns: &Namespace, name: &str) -> Result<Duration> {
    let mut seen = releases(ns, HELD).await?;
    let began = Instant::now();
    ns.secret(name, "value").await?;
    take(&mut seen, 1).await?;
    Ok(began.elapsed())
}

pub async fn wake(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const BATCHES: usize = 3;
    const ROUNDS: usize = 150;
    let (mut ours, mut floor) = (Samples::default(), Samples::default());
    for _ in 0..BATCHES {
        let (gated, plain) = (cluster.gated().await?, cluster.plain().await?);
        for name in names(0..ROUNDS) {
            gated.pod(&name, inert([name.clone()])).await?;
            gated_by_hand(&plain, &name, inert([name.clone()])).await?;
        }
        settled(&cluster.replicas().await?).await?;
        let (mut by_refgate, mut by_hand) =
            (releases(&gated, HELD).await?, releases(&plain, "example.com/held").await?);
        for name in names(0..ROUNDS) {
            tokio::time::sleep(PAUSE).await;
            let began = Instant::now();
            gated.secret(&name, "value").await?;
            take(&mut by_refgate, 1).await?;
            ours.0.push(began.elapsed());

            tokio::time::sleep(PAUSE).await;
            let began = Instant::now();
            plain.secret(&name, "value").await?;
            let seen = async { take(&mut by_hand, 1).await.map(|()| began.elapsed()) };
            floor.0.push(tokio::try_join!(ungate_by_hand(&plain, &name), seen)?.1);
        }
    }
    report.times(
        "From creating a Secret to seeing the gate gone",
        &ours,
        ("its creator patches at once", &floor),
        Some(1.5),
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
            replica.signal(Signal::SIGSTOP)?;
            let time = time_release(&ns, &name).await;
            replica.signal(Signal::SIGCONT)?;
            slower = slower.max(time?);
        }
        times.0.push(slower);
    }
    let met = times.quantile(1.0) <= Duration::from_secs(2);
    report.row("Release with one replica frozen", &times, "a leader's lease: 15 s (not run)", "2 s or less", Some(met));
    Ok(())
}

pub async fn mass(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (replicas, elsewhere) = (cluster.replicas().await?, cluster.gated().await?);
    let mut per_pod = Vec::new();
    for count in [500, 5000] {
        let (mut ours, mut floor, mut bystander) = <(Samples, Samples, Samples)>::default();
        for round in 0..3 {
            let (gated, plain, other) = (cluster.gated().await?, cluster.plain().await?, format!("s{count}-{round}"));
            each(0..count, 16, async |index| gated.pod(&format!("p{index}"), inert(names(0..1))).await).await?;
            each(0..count, 16, async |index| gated_by_hand(&plain, &format!("p{index}"), inert(names(0..1))).await)
                .await?;
            hold(&elsewhere, &other).await?;
            settled(&replicas).await?;

            let (mut seen, began) = (releases(&plain, "example.com/held").await?, Instant::now());
            plain.secret("s0", "value").await?;
            tokio::try_join!(
                each(0..count, 16, async |index| ungate_by_hand(&plain, &format!("p{index}")).await),
                take(&mut seen, count)
            )?;
            floor.0.push(began.elapsed());

            let (mut seen, began) = (releases(&gated, HELD).await?, Instant::now());
            gated.secret("s0", "value").await?;
            take(&mut seen, count / 10).await?;
            let rest = async { take(&mut seen, count - count / 10).await.map(|()| began.elapsed()) };
            let (all, one) = tokio::try_join!(rest, time_release(&elsewhere, &other))?;
            ours.0.push(all);
            bystander.0.push(one);
            settled(&replicas).await?;
            // So that each round finds the cluster as the first did.
            for ns in [&gated, &plain] {
                delete_pods(ns, count).await?;
            }
        }
        report.times(
            &format!("Release {count} Pods held for one Secret"),
            &ours,
            ("16 connections patching", &floor),
            Some(1.5),
        );
        report.row("Meanwhile, one Pod in another namespace", &bystander, "", "", None);
        per_pod.push(ours.median() / count as f64);
    }
    report.ratio(
        "Time for each Pod at 5000",
        &format!("{:.1} ms", per_pod[1] * 1e3),
        &format!("at 500: {:.1} ms", per_pod[0] * 1e3),
        per_pod[1] / per_pod[0],
        None,
    );
    Ok(())
}
