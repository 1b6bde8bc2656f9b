//! What a replica pays for namespaces that have opted in, and for those that have not.

use crate::{
    memory::{peak, restart},
    report::Report,
    support::*,
};
use anyhow::{Context, Result};
use harness::{Cluster, Metrics, Replica, merged, until};
use jiff::Timestamp;
use serde_json::json;
use std::time::{Duration, Instant};

fn received(replicas: &[Replica]) -> Result<f64> {
    Ok(replicas.iter().map(Replica::received).sum::<Result<u64>>()? as f64 / replicas.len() as f64)
}

/// It has to come before the other sections, whose namespaces would have refgate watch the whole cluster.
pub async fn outside(cluster: &Cluster, report: &mut Report) -> Result<()> {
    /// Every watch is renewed once in this time.
    const PERIOD: Duration = Duration::from_secs(25);
    let (replicas, inside, outside) = (cluster.replicas().await?, cluster.gated().await?, cluster.plain().await?);
    inside.pod("p", inert(names(0..1))).await?;
    settled(&replicas).await?;
    let mut sizes = Vec::new();
    for count in [0, 200] {
        let (before, began) = (received(&replicas)?, Instant::now());
        each(0..count, 4, async |index| {
            outside.secret(&format!("s{index}"), "value").await?;
            outside.pod(&format!("p{index}"), inert(names(index..index + 1))).await?;
            outside.patch("pods", &format!("p{index}"), json!({"metadata": {"labels": {"a": "b"}}})).await
        })
        .await?;
        tokio::time::sleep(PERIOD.saturating_sub(began.elapsed())).await;
        sizes.push((received(&replicas)? - before) / 1e3);
    }
    let (work, idle) =
        ("Traffic to a replica in 25 s with 200 Secrets and Pods outside", format!("idle: {:.0} kB", sizes[0]));
    // The changes themselves would be more than 1,000 kB.
    report.row(work, format!("{:.0} kB", sizes[1]), &idle, "the same, within 25 kB", Some(sizes[1] - sizes[0] <= 25.0));
    delete_pods(&outside, 200).await
}

/// The longest time from a replica's first log line to the one that says that it is ready.
async fn start_time(cluster: &Cluster) -> Result<f64> {
    let logs = cluster.refgate_logs().await?;
    let times = |message: &'static str| {
        let lines = logs.lines().filter(move |line| line.split_whitespace().nth(2) == Some(message));
        lines.filter_map(|line| line.split(' ').next()?.parse::<Timestamp>().ok())
    };
    let seconds = times("starting").zip(times("ready")).map(|(start, ready)| ready.duration_since(start).as_secs_f64());
    seconds.reduce(f64::max).context("no replica has logged that it is ready")
}

pub async fn many_namespaces(cluster: &Cluster, report: &mut Report) -> Result<()> {
    cluster.opt_all_out().await?;
    cluster.install_producers().await?;
    let mut made = 0;
    for count in [0, 32, 1000] {
        let namespace =
            |index| json!({"metadata": {"name": format!("many-{index}"), "labels": {"refgate.dev/enabled": "true"}}});
        each(made..count, 8, async |index| cluster.api.post("/api/v1/namespaces", namespace(index)).await).await?;
        made = count;
        // The controller manager fills each new namespace, which is no work of refgate's.
        let is_filled = async || {
            Ok(cluster
                .api
                .get(&format!("/api/v1/namespaces/many-{}/configmaps/kube-root-ca.crt", count - 1))
                .await
                .ok())
        };
        if count > 0 {
            until("the last namespace to be filled", is_filled).await?;
        }
        let replicas = restart(cluster, &format!("many-{count}")).await?;
        let (seconds, before) = (start_time(cluster).await?, received(&replicas)?);
        tokio::time::sleep(Duration::from_secs(25)).await;
        let (memory, traffic) = (peak(&replicas)?, (received(&replicas)? - before) / 25e3);
        let is_cluster_wide = Metrics::of(&replicas).await?.sum("refgate_followed_namespaces", &["cluster"]) > 0.0;
        let work = format!(
            "A replica with {count} opted-in namespaces and 7 kinds of producer{}",
            if is_cluster_wide { ", watching cluster-wide" } else { "" }
        );
        let ours = format!("ready in {seconds:.1} s, {memory:.1} MiB, {traffic:.1} kB a second");
        report.row(&work, ours, "", "10 s and 64 MiB or less", Some(seconds <= 10.0 && memory <= 64.0));
    }
    cluster.opt_all_out().await
}

/// It leaves its Pods behind, so it comes last.
pub async fn running_pods(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const PODS: usize = 50_000;
    cluster.opt_all_out().await?;
    let (_other, ns, _node) =
        (cluster.gated().await?, cluster.plain().await?, HollowNode::add(cluster, "running").await?);
    let mut pins = serde_json::Map::new();
    for name in names(0..3) {
        let stored = ns.secret(&name, "value").await?["metadata"].take();
        pins.insert(format!("secret/{name}"), json!({"uid": stored["uid"], "rv": stored["resourceVersion"]}));
    }
    // Bringing the record along spares a binding for each Pod.
    let annotations = json!({"refgate.dev/confirmed": json!({"v": 1, "objects": pins}).to_string()});
    let spec = merged(inert(names(0..3)), json!({"nodeName": "running", "tolerations": [{"operator": "Exists"}]}));
    let quiet = ns.api.with_header("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
    let pod = |index| json!({"metadata": {"name": format!("web-5d9c7b6f4d-{index:05}"), "annotations": annotations}, "spec": spec});
    each(0..PODS, 16, async |index| quiet.post(&ns.path("pods", ""), pod(index)).await).await?;

    for (label, place, most) in [(None, "outside", 20.0), (Some("true"), "in", 64.0)] {
        ns.set_label(label).await?;
        let replicas = restart(cluster, place).await?;
        let mut last = -1.0;
        harness::within(Duration::from_secs(600), "the lists to end", async || {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let pages = requests(&Metrics::of(&replicas).await?, "list_pods");
            Ok((std::mem::replace(&mut last, pages) == pages).then_some(()))
        })
        .await?;
        let (work, memory) =
            (format!("Memory beside {PODS} running Pods {place} opted-in namespaces"), peak(&replicas)?);
        report.row(&work, format!("{memory:.1} MiB"), "", &format!("{most} MiB or less"), Some(memory <= most));
    }
    Ok(())
}
