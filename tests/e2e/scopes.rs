//! Watches follow the label.

use crate::{producers, support::*};
use anyhow::{Result, ensure};
use harness::{Cluster, GATE, Kind, Namespace, Producer, Via, is_gated, merged, parked, until};
use serde_json::json;

tests! {
    Api:
        a_namespace_that_opts_in_is_gated_from_its_first_pod,
        a_held_pod_that_is_restored_into_another_namespace_is_released;
    Alone:
        work_outside_sends_nothing_and_an_opt_out_strands_nothing,
        the_change_to_cluster_wide_watches_and_back_strands_no_pod;
}

const FOLLOWED: &str = "refgate_followed_namespaces";

async fn a_namespace_that_opts_in_is_gated_from_its_first_pod(cluster: &Cluster) -> Result<()> {
    producers::covered(cluster).await?;
    let ns = cluster.plain().await?;
    // Its target does not exist and is optional, so only a look at the namespace's producers can hold the Pod.
    let producer = Producer::new(Kind::ALL[0], &ns, "s");
    producer.apply("new").await?;
    ns.set_label(Some("true")).await?;
    let spec = parked("s", Via::OptionalVolume);
    let mut count = 0;
    let first = until("the first Pod that is reviewed", async || {
        count += 1;
        let pod = ns.pod(&format!("p{count}"), spec.clone()).await?;
        Ok((is_gated(&pod) || record(&pod).is_ok()).then_some(format!("p{count}")))
    })
    .await?;
    ns.held_for(&first, producers::PENDING).await?;
    producer.sync().await?;
    ns.released(&first).await.map(drop)
}

async fn a_held_pod_that_is_restored_into_another_namespace_is_released(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    let spec = merged(parked("p", Via::Env), json!({"schedulingGates": [{"name": GATE}]}));
    ns.create("pods", "p", json!({"metadata": {"labels": {HELD: "true"}}, "spec": spec})).await?;
    ns.held_for("p", "does not exist").await?;
    satisfy(&ns, "p").await.map(drop)
}

/// Fails if 2 MB of changes in the namespace bring the replicas more than their own pings and renewals could.
async fn assert_unwatched(cluster: &Cluster, ns: &Namespace) -> Result<()> {
    let replicas = cluster.replicas().await?;
    let received = || replicas.iter().map(|replica| replica.received()).sum::<Result<u64>>();
    let (before, metadata) = (received()?, json!({"generateName": "w-", "annotations": {"a": "x".repeat(50_000)}}));
    for plural in ["secrets", "configmaps", "pods"].repeat(14) {
        let spec = (plural == "pods").then(|| parked("s", Via::Env));
        ns.api.post(&ns.path(plural, ""), json!({"metadata": metadata, "spec": spec})).await?;
    }
    stays("little has arrived", async || Ok(received()? - before < 500_000)).await
}

async fn work_outside_sends_nothing_and_an_opt_out_strands_nothing(cluster: &Cluster) -> Result<()> {
    await_metric(cluster, FOLLOWED, &[], 0.0).await?;
    let (ns, bare, outside) = (cluster.gated().await?, cluster.gated().await?, cluster.plain().await?);
    for (ns, name) in [(&ns, "before"), (&ns, "after"), (&bare, "p")] {
        hold(ns, name).await?;
    }
    assert_unwatched(cluster, &outside).await?;
    let inside = cluster.gated().await?;
    ensure!(assert_unwatched(cluster, &inside).await.is_err(), "a namespace that is watched passes too");
    cluster.api.delete(&format!("/api/v1/namespaces/{}", inside.name)).await?;

    tokio::try_join!(ns.set_label(None), bare.set_label(None))?;
    await_gating(&ns, false).await?;
    ns.stays_held("before").await?;
    satisfy(&ns, "before").await?;
    cluster.scale(0).await?;
    bare.patch("pods", "p", json!({"metadata": {"labels": null}})).await?;
    cluster.scale(2).await?;
    await_metric(cluster, FOLLOWED, &[], 4.0).await?;
    tokio::try_join!(satisfy(&ns, "after"), satisfy(&bare, "p"))?;
    await_metric(cluster, FOLLOWED, &[], 0.0).await?;
    assert_unwatched(cluster, &ns).await
}

async fn the_change_to_cluster_wide_watches_and_back_strands_no_pod(cluster: &Cluster) -> Result<()> {
    await_metric(cluster, FOLLOWED, &[], 0.0).await?;
    cluster
        .upgrade(&["extraArgs={--shutdown-delay=2s,--resync=0,--most-watched=2}", "strategy.rollingUpdate.maxSurge=2"])
        .await?;
    let ns = cluster.gated().await?;
    for name in ["up", "down"] {
        hold(&ns, name).await?;
    }
    let others = [cluster.gated().await?, cluster.gated().await?];
    await_metric(cluster, FOLLOWED, &["cluster"], 6.0).await?;
    satisfy(&ns, "up").await?;
    hold(&others[1], "new").await?;
    satisfy(&others[1], "new").await?;
    others[1].set_label(None).await?;
    await_metric(cluster, FOLLOWED, &["namespace\"}"], 4.0).await?;
    satisfy(&ns, "down").await.map(drop)
}
