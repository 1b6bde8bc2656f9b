//! Memory, and idle traffic. Each is measured on new replicas, so that it includes nothing from other sections.

use crate::{report::Report, support::*};
use anyhow::Result;
use harness::{Cluster, Metrics, Replica};
use std::time::Duration;

async fn restart(cluster: &Cluster, mark: &str) -> Result<Vec<Replica>> {
    cluster.upgrade(&[&format!("podAnnotations.restart={mark}")]).await?;
    cluster.replicas().await
}

/// Of the replica that has used the most, at any time.
fn peak(replicas: &[Replica]) -> Result<f64> {
    replicas.iter().try_fold(0.0, |most: f64, replica| Ok(most.max(replica.memory_mib("VmHWM")?)))
}

pub async fn held_pods(cluster: &Cluster, report: &mut Report) -> Result<()> {
    /// Two turns of the resync.
    const IDLE: Duration = Duration::from_secs(60);
    let (replicas, ns) = (restart(cluster, "held").await?, cluster.gated().await?);
    let mut idle = Vec::new();
    for range in [0..1000, 1000..10_000] {
        // Each waits for a Secret of its own, so that no read can be shared.
        each(range, 16, async |index| ns.pod(&format!("p{index}"), inert(names(index..index + 1))).await).await?;
        settled(&replicas).await?;
        let before = Metrics::of(&replicas).await?;
        tokio::time::sleep(IDLE).await;
        idle.push(requests(&Metrics::of(&replicas).await?, "") - requests(&before, ""));
    }
    let memory = peak(&replicas)?;
    report.row("Memory with 10000 held Pods", format!("{memory:.1} MiB"), "", "64 MiB or less", Some(memory <= 64.0));
    // The follower's resync of 100 falls in one minute out of two.
    let met = idle[1] <= idle[0] + 100.0;
    report.row(
        "API requests in an idle minute with 10000 held Pods",
        idle[1],
        &format!("with 1000: {}", idle[0]),
        "no growth",
        Some(met),
    );
    cluster.refgate(&format!("release --all -n {}", ns.name)).await?.success().map(drop)
}

pub async fn secrets(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (replicas, ns, value) = (restart(cluster, "secrets").await?, cluster.gated().await?, "x".repeat(20_000));
    for range in [0..5000, 5000..50_000] {
        let count = range.end;
        each(range, 16, async |index| ns.secret(&format!("s{index}"), &value).await).await?;
        each(0..100, 4, async |index| {
            ns.pod(&format!("p{count}-{index}"), inert(names(count - index - 1..count - index))).await
        })
        .await?;
        let memory = peak(&replicas)?;
        report.row(
            &format!("Memory beside {count} Secrets of 20 kB"),
            format!("{memory:.1} MiB"),
            "",
            "24 MiB or less",
            Some(memory <= 24.0),
        );
    }
    Ok(())
}
