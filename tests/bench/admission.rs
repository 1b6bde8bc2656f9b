//! What the webhook adds to a creation.

use crate::{
    report::{Report, Samples},
    support::*,
};
use anyhow::{Result, ensure};
use bytes::Bytes;
use harness::{Client, Cluster, Metrics, Namespace};
use serde_json::json;
use std::time::{Duration, Instant};

pub async fn create(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const WARM_UP: usize = 30;
    const ROUNDS: usize = 400;
    let spaces = [cluster.gated().await?, cluster.plain().await?, cluster.plain().await?];
    cluster.add_webhook(&spaces[2], |_| json!([])).await?;
    for ns in &spaces {
        each(0..3, 1, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    }
    let replicas = cluster.replicas().await?;
    for (secrets, work) in [(3, "Create a Pod with 3 ready Secrets"), (0, "Create a Pod with no references")] {
        let (mut times, before) = (<[Samples; 3]>::default(), Metrics::of(&replicas).await?);
        for round in 0..WARM_UP + ROUNDS {
            for turn in (round..round + 3).map(|turn| turn % 3) {
                let (spec, began) = (inert(names(0..secrets)), Instant::now());
                spaces[turn].pod(&format!("p{secrets}-{round}"), spec).await?;
                times[turn].0.extend((round >= WARM_UP).then(|| began.elapsed()));
            }
        }
        let after = Metrics::of(&replicas).await?;
        let made = |operation| requests(&after, operation) - requests(&before, operation);
        report.times(work, &times[0], ("plain", &times[1]), (secrets > 0).then_some(1.6));
        if secrets > 0 {
            report.row(
                "Those 3 reads from the store alone, side by side, by a plain client",
                reads_alone(&spaces[1], ROUNDS).await?,
                "",
                "",
                None,
            );
        }
        report.times(work, &times[0], ("a webhook that does nothing", &times[2]), None);
        match secrets {
            0 => report.row("API requests for those Pods", made(""), "", "0", Some(made("") == 0.0)),
            _ => report.row("Second writes for those Pods", made("patch"), "", "0", Some(made("patch") == 0.0)),
        }
    }
    Ok(())
}

async fn reads_alone(ns: &Namespace, rounds: usize) -> Result<Samples> {
    let mut times = Samples::default();
    for _ in 0..rounds {
        let began = Instant::now();
        each(0..3, 3, async |index| ns.get("secrets", &format!("s{index}")).await).await?;
        times.0.push(began.elapsed());
    }
    Ok(times)
}

pub async fn shared_reads(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (ns, replicas) = (cluster.gated().await?, cluster.replicas().await?);
    each(0..50, 8, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    let reads = async || {
        anyhow::Ok(
            served(cluster, &["resource=\"secrets\"", "verb=\"GET\""]).await?
                + served(cluster, &["resource=\"secrets\"", "verb=\"LIST\""]).await?,
        )
    };
    let before = reads().await?;
    each(0..100, 10, async |index| ns.pod(&format!("p{index}"), inert(names(0..50))).await).await?;
    settled(&replicas).await?;
    ensure!(!ns.list("pods").await?.iter().any(harness::is_gated), "a Pod is still held");
    let count = reads().await? - before;
    // Listing these large Pods would be the peak of every replica that the memory sections start.
    ns.delete("pods", "").await?;
    report.row(
        "Secret reads for 100 Pods that share 50 Secrets, from 10 clients",
        count,
        "unshared: 15000 (calculated)",
        "1000 or fewer",
        Some(count <= 1000.0),
    );
    Ok(())
}

pub async fn throughput(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const CONNECTIONS: usize = 8;
    const TURN: Duration = Duration::from_secs(2);
    cluster.upgrade(&["webhook.budget=0"]).await?;
    // A Pod as the API server makes it, with its defaults and managedFields.
    let pod = cluster.plain().await?.dry_run(json!({"spec": inert(names(0..3))})).await?.json()?;
    let request = json!({"uid": "u", "kind": {"group": "", "version": "v1", "kind": "Pod"}, "operation": "CREATE", "namespace": "n", "object": pod});
    let body = Bytes::from(json!({"kind": "AdmissionReview", "request": request}).to_string());
    let webhook = cluster.replicas().await?[0].webhook(&cluster.ca_bundle().await?)?;
    ensure!(
        webhook.send("POST", "/mutate", "application/json", body.clone()).await?.json()?["response"]["patch"]
            .is_string()
    );

    async fn hammer(webhook: Client, path: &str, body: Bytes) -> Result<f64> {
        let (began, mut count) = (Instant::now(), 0.0);
        while began.elapsed() < TURN {
            ensure!(webhook.send("POST", path, "application/json", body.clone()).await?.status == 200);
            count += 1.0;
        }
        Ok(count / began.elapsed().as_secs_f64())
    }
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..5 {
        for (path, rates) in ["/mutate", "/healthz"].into_iter().zip(&mut rates) {
            let all =
                futures::future::try_join_all((0..CONNECTIONS).map(|_| hammer(webhook.clone(), path, body.clone())))
                    .await?;
            rates.push(all.iter().sum::<f64>());
        }
    }
    let [ours, constant] = rates.map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    });
    report.ratio(
        "The webhook alone, with budget 0",
        &format!("{ours:.0} a second"),
        &format!("a constant answer: {constant:.0} a second"),
        constant / ours,
        Some(2.0),
    );
    cluster.upgrade(&[]).await
}
