//! Memory, and idle traffic. Each is measured on new replicas, so that it includes nothing from other sections.

use crate::{report::Report, support::*};
use anyhow::{Result, ensure};
use harness::{Cluster, Metrics, Replica, is_gated, within};
use serde_json::{Value, json};
use std::time::Duration;

pub async fn restart(cluster: &Cluster, mark: &str) -> Result<Vec<Replica>> {
    cluster.upgrade(&[&format!("podAnnotations.restart={mark}")]).await?;
    cluster.replicas().await
}

/// Of the replica that has used the most, at any time.
pub fn peak(replicas: &[Replica]) -> Result<f64> {
    replicas.iter().try_fold(0.0, |most: f64, replica| Ok(most.max(replica.memory_mib("VmHWM")?)))
}

/// By how many kB each of `count` objects makes a replica grow, in the replica that grows most. The first `warm_up` are
/// not counted, because they also pay for buffers and connections.
pub async fn growth(
    replicas: &[Replica],
    warm_up: usize,
    count: usize,
    create: impl AsyncFn(usize) -> Result<Value>,
) -> Result<f64> {
    let mut sizes = Vec::new();
    for range in [0..warm_up, warm_up..warm_up + count] {
        each(range, 4, &create).await?;
        settled(replicas).await?;
        sizes.push(replicas.iter().map(|replica| replica.memory_mib("VmRSS")).collect::<Result<Vec<_>>>()?);
    }
    let most = sizes[0].iter().zip(&sizes[1]).map(|(before, after)| after - before).fold(0.0, f64::max);
    Ok(most * f64::from(1 << 20) / 1e3 / count as f64)
}

pub async fn index(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const WARM_UP: usize = 300;
    const ON_A_NODE: usize = 5000;
    const WAITING: usize = 700;
    let row = |work, size: f64, most: f64| {
        report.row(work, format!("{size:.2} kB"), "", &format!("{most} kB or less"), Some(size <= most));
    };
    let (replicas, ns) = (restart(cluster, "index").await?, cluster.gated().await?);
    let node = HollowNode::add(cluster, "index").await?;
    each(0..3, 1, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    let run = async |index| node.run(&ns, &format!("p{index}"), names(0..3)).await;
    let size = growth(&replicas, WARM_UP, ON_A_NODE, run).await?;
    row("Memory for each Pod on a node, with 3 shared Secrets and a record", size, 1.0);
    delete_pods(&ns, WARM_UP + ON_A_NODE).await?;
    node.remove().await?;

    // These replicas would put the held Pods into the memory that they have just freed.
    let (replicas, ns) = (restart(cluster, "keys").await?, cluster.gated().await?);
    let size = growth(&replicas, WARM_UP, WAITING, async |index| {
        // No two Pods name the same Secret or key, so that nothing can be shared.
        let variable = |key| {
            let source = json!({"name": format!("s{index}"), "key": format!("setting-{index}-{key}")});
            json!({"name": format!("SETTING_{index}_{key}"), "valueFrom": {"secretKeyRef": source}})
        };
        let mut spec = inert([]);
        spec["containers"][0]["env"] = (0..100).map(variable).collect();
        let pod = ns.pod(&format!("p{index}"), spec).await?;
        ensure!(is_gated(&pod), "a Pod was not held");
        Ok(pod)
    })
    .await?;
    row("Memory for each held Pod with 100 key references", size, 10.0);
    delete_pods(&ns, WARM_UP + WAITING).await
}

pub async fn held_pods(cluster: &Cluster, report: &mut Report) -> Result<()> {
    /// The time between two resyncs of the replica that follows.
    const IDLE: Duration = Duration::from_secs(120);
    let (replicas, ns) = (restart(cluster, "held").await?, cluster.gated().await?);
    let (mut idle, mut discovery) = (Vec::new(), Vec::new());
    for range in [0..1000, 1000..10_000] {
        // Each waits for a Secret of its own, so that no read can be shared.
        each(range, 16, async |index| ns.pod(&format!("p{index}"), inert(names(index..index + 1))).await).await?;
        settled(&replicas).await?;
        let before = Metrics::of(&replicas).await?;
        tokio::time::sleep(IDLE).await;
        let after = Metrics::of(&replicas).await?;
        idle.push(requests(&after, "") - requests(&before, ""));
        discovery.push(requests(&after, "discovery") - requests(&before, "discovery"));
    }
    let (work, baseline) = ("API requests in 2 idle minutes with 10000 held Pods", format!("with 1000: {}", idle[0]));
    report.row(work, idle[1], &baseline, "no growth", Some(idle[1] <= idle[0]));
    report.row("Meanwhile, discovery requests", discovery[1], &format!("with 1000: {}", discovery[0]), "", None);
    let row =
        |work, memory: f64| report.row(work, format!("{memory:.1} MiB"), "", "64 MiB or less", Some(memory <= 64.0));
    row("Memory with 10000 held Pods", peak(&replicas)?);
    let replicas = restart(cluster, "while-held").await?;
    within(Duration::from_secs(300), "the new replicas to check every Pod", async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok((requests(&Metrics::of(&replicas).await?, "read") >= 20_000.0).then_some(()))
    })
    .await?;
    row("The same, in replicas that start while they are held", peak(&replicas)?);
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
