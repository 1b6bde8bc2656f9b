//! Measurements on real kubelets.

use crate::{
    report::{Report, Samples},
    support::*,
};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use harness::{BUSYBOX, Cluster, Namespace, Via, merged, reader, within};
use serde_json::{Value, json};
use std::{
    process::Stdio,
    time::{Duration, Instant},
};
use tokio::time::sleep;

pub async fn late_secret(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const LATE: Duration = Duration::from_secs(20);
    const PODS: u32 = 5;
    /// The bridge's own address, in the cluster's network namespace. busybox cannot speak the API server's TLS.
    const PROXY: &str = "10.88.0.1";
    let mut kubectl = cluster.kubectl()?;
    let _proxy = kubectl
        .args(["proxy", "--address", PROXY, "--accept-hosts=.*"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let (gated, plain, polling) = (cluster.gated().await?, cluster.plain().await?, cluster.plain().await?);
    let play = async |ns: &Namespace, way: u32, index: u32| {
        // Staggered, so that few containers start at once, and across the 2 s of the poll.
        sleep(Duration::from_secs((3 * index + way).into())).await;
        let name = format!("s{index}");
        let poll = format!(
            "until busybox wget -q -O /dev/null http://{PROXY}:8001{} 2>/dev/null; do sleep 2; done",
            ns.path("secrets", &name)
        );
        // A volume that is missing would keep the init container from starting too.
        let with_init = merged(
            reader(&name, Via::Env),
            json!({"initContainers": [{"name": "i", "image": BUSYBOX, "command": ["sh", "-c", poll]}]}),
        );
        ns.pod(&name, if way == 2 { with_init } else { reader(&name, Via::Volume) }).await?;
        sleep(LATE + Duration::from_secs(2) * index / PODS).await;
        let began = Instant::now();
        ns.secret(&name, "value").await?;
        anyhow::ensure!(ns.saw(&name).await? == "value");
        Ok(began.elapsed())
    };
    let all = async |ns, way| try_join_all((0..PODS).map(|index| play(ns, way, index))).await.map(Samples);
    let (ours, kubernetes, init) = tokio::try_join!(all(&gated, 0), all(&plain, 1), all(&polling, 2))?;
    report.times("From a Secret 20 s late to the container having run", &ours, ("plain", &kubernetes), Some(0.2));
    report.times("The same, against polling", &ours, ("an init container that polls every 2 s", &init), Some(1.0));
    Ok(())
}

/// The shape that has been reported to trip the node authorizer.
pub async fn authorizer(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const PODS: usize = 100;
    const ROUNDS: usize = 2;
    const LIMIT: Duration = Duration::from_secs(600);
    let spaces = [cluster.gated().await?, cluster.plain().await?];
    for ns in &spaces {
        each(0..50, 8, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    }
    for round in 0..ROUNDS {
        // Each goes first in one round.
        for ns in [&spaces[(round + 1) % 2], &spaces[round % 2]] {
            each(0..PODS, 10, async |index| ns.pod(&format!("p{round}-{index}"), mounting(names(0..50))).await).await?;
            let pending = format!("{}?fieldSelector=status.phase!=Running&limit=1", ns.path("pods", ""));
            within(LIMIT, "every Pod to run", async || sleep_then(ns.api.list(&pending).await?.is_empty()).await)
                .await?;
            ns.delete("pods", "").await?;
            let mounts =
                || anyhow::Ok(std::fs::read_to_string("/proc/self/mountinfo")?.contains("kubernetes.io~secret"));
            within(LIMIT, "the kubelets to let go", async || sleep_then(!mounts()?).await).await?;
        }
    }
    let log = |node| {
        std::fs::read_to_string(cluster.options.logs.join(format!("node-{node}-kubelet.log")))
            .context("a kubelet's log")
    };
    let (logs, mut results) = (log(0)? + &log(1)?, Vec::new());
    for ns in &spaces {
        let refused = logs
            .lines()
            .filter(|line| {
                line.contains(&ns.name) && line.contains("secrets") && line.contains("no relationship found")
            })
            .count();
        let failed = |event: &&Value| {
            event["reason"] == "FailedMount"
                && event["message"].as_str().is_some_and(|text| !text.contains("kube-api-access"))
        };
        let errors: u64 =
            ns.list("events").await?.iter().filter(failed).map(|event| event["count"].as_u64().unwrap_or(1)).sum();
        results.push(format!("{refused} 403s, {errors} mount errors"));
    }
    report.row(
        "100 Pods that each mount 50 Secrets, created and deleted twice",
        &results[0],
        &format!("plain: {}", results[1]),
        "",
        None,
    );
    Ok(())
}

/// Polls gently: the kubelets need the cores.
async fn sleep_then(done: bool) -> Result<Option<()>> {
    sleep(Duration::from_secs(1)).await;
    Ok(done.then_some(()))
}
