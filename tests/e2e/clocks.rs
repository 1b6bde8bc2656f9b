//! Replicas whose clock is not the API server's.

use crate::support::*;
use anyhow::{Context, Result, ensure};
use harness::{Cluster, SYSTEM, Via, parked};
use jiff::Timestamp;
use serde_json::{Value, json};

tests! {
    Alone: a_clock_that_is_minutes_off_neither_ends_a_hold_early_nor_stretches_it;
}

/// Also shows that the skew has taken effect: a replica's first log line has the node's time, and then its own.
async fn skew(cluster: &Cluster, minutes: i64) -> Result<()> {
    cluster.skew_clocks(minutes).await?;
    for replica in cluster.replicas().await? {
        let path = format!("/api/v1/namespaces/{SYSTEM}/pods/{}/log?timestamps=true&limitBytes=1000", replica.name);
        let log = cluster.api.call("GET", &path, &Value::Null).await?.text();
        let mut times = log.split_whitespace().map(str::parse::<Timestamp>);
        let mut next = || times.next().and_then(Result::ok).with_context(|| format!("no times in {log}"));
        let (real, own) = (next()?, next()?);
        assert_eq!((own.duration_since(real).as_secs_f64() / 60.0).round() as i64, minutes, "{log}");
    }
    Ok(())
}

async fn a_clock_that_is_minutes_off_neither_ends_a_hold_early_nor_stretches_it(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let create = async |name, timeout| ns.annotated_pod(name, json!({TIMEOUT: timeout}), parked("s", Via::Env)).await;
    // A replica finds this one in its first list, and so cannot time it from its arrival.
    create("earlier", "4m").await?;
    skew(cluster, 5).await?;
    create("ahead", "2m").await?;
    let ahead = async {
        tokio::try_join!(ns.stays_held("ahead"), ns.stays_held("earlier"))?;
        let message = ns.held_for("ahead", "does not exist").await?;
        ensure!(!message.contains("timeout"), "{message}");
        Ok(())
    };
    let ahead = ahead.await;

    skew(cluster, -5).await?;
    create("behind", "3s").await?;
    let behind = async { ns.released("behind").await.and(ns.event("behind", "TimedOut").await).map(drop) };
    all_of([("ahead", ahead), ("behind", behind.await)])
}
