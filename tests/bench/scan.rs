//! `refgate scan` on many running Pods. Each has no owner, and so is a workload of its own, which is the costly case.

use crate::{report::Report, support::*};
use anyhow::{Context, Result, ensure};
use harness::{BUSYBOX, Cluster, merged, until};
use jiff::Timestamp;
use serde_json::{Value, json};
use std::{
    process::Stdio,
    time::{Duration, Instant},
};
use tokio::io::AsyncReadExt;

const PODS_PER_SECRET: usize = 10;
/// One Secret in so many is rewritten under its Pods.
const REWRITTEN: usize = 10;

/// `SCAN_PODS` chooses another number of Pods.
pub async fn scan(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let pods = std::env::var("SCAN_PODS").map_or(Ok(10_000), |count| count.parse::<usize>())?;
    let secrets = pods.div_ceil(PODS_PER_SECRET);
    // The namespace has not opted in and the Pods name their node, so neither refgate nor a scheduler is at work.
    let ns = cluster.plain().await?;
    let node = HollowNode::add(cluster, "scan").await?;
    ns.create("configmaps", "settings", json!({"data": {"K": "value"}})).await?;
    each(0..secrets, 16, async |index| ns.secret(&format!("s{index}"), "old").await).await?;
    let quiet = ns.api.with_header("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
    each(0..pods, 16, async |index| {
        let (name, secret) = (format!("p{index}"), format!("s{}", index / PODS_PER_SECRET));
        let placed = json!({"nodeName": "scan", "tolerations": [{"operator": "Exists"}]});
        let mut spec = merged(inert([secret.clone()]), placed);
        spec["containers"][0]["env"] =
            json!([{"name": "P", "valueFrom": {"secretKeyRef": {"name": secret, "key": "K"}}}]);
        spec["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
        let pod = quiet.post(&ns.path("pods", ""), json!({"metadata": {"name": name}, "spec": spec})).await?;
        let state = json!({"running": {"startedAt": pod["metadata"]["creationTimestamp"]}});
        let status =
            json!({"name": "c", "image": BUSYBOX, "imageID": "", "ready": true, "restartCount": 0, "state": state});
        let patch = json!({"status": {"phase": "Running", "containerStatuses": [status]}});
        quiet.patch(&(ns.path("pods", &name) + "/status"), patch).await
    })
    .await?;
    let started = Timestamp::now().as_second();
    until("the next second", async || Ok((Timestamp::now().as_second() > started).then_some(()))).await?;
    each(0..secrets.div_ceil(REWRITTEN), 16, async |index| {
        ns.patch("secrets", &format!("s{}", index * REWRITTEN), json!({"stringData": {"K": "new"}})).await
    })
    .await?;

    let (took, memory, output) = measure(cluster, &ns.name).await?;
    let affected = (0..pods).filter(|index| (index / PODS_PER_SECRET).is_multiple_of(REWRITTEN)).count();
    let found = output["workloads"].as_array().map_or(0, Vec::len);
    ensure!(output["scannedPods"] == pods && found == affected, "it found {found} Pods, and not {affected}");
    let work = format!("A scan of {pods} running Pods with {secrets} Secrets");
    report.row(&work, format!("{took:.2} s"), "", "10 s or less", Some(took <= 10.0));
    report.row("Its peak memory", format!("{memory:.1} MiB"), "", "100 MiB or less", Some(memory <= 100.0));
    delete_pods(&ns, pods).await?;
    node.remove().await
}

/// The seconds that it took, its peak memory in MiB, and its report.
async fn measure(cluster: &Cluster, namespace: &str) -> Result<(f64, f64, Value)> {
    let (mut command, began) = (cluster.command(&cluster.options.binary), Instant::now());
    let mut child = command.args(["scan", "-o", "json", "-n", namespace]).stdout(Stdio::piped()).spawn()?;
    let status = format!("/proc/{}/status", child.id().context("it has ended already")?);
    let peak = || {
        let status = std::fs::read_to_string(&status).ok()?;
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    // A long report fills the pipe, so the process is still there after its first byte, with its peak behind it.
    let (mut stdout, mut output, mut kib) = (child.stdout.take().context("no output")?, vec![0], 0.0);
    loop {
        let first = tokio::time::timeout(Duration::from_millis(10), stdout.read(&mut output)).await;
        kib = peak().unwrap_or(kib);
        if first.is_ok() {
            break;
        }
    }
    stdout.read_to_end(&mut output).await?;
    child.wait().await?;
    Ok((began.elapsed().as_secs_f64(), kib / 1024.0, serde_json::from_slice(&output)?))
}
