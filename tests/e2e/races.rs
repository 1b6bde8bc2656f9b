//! Races with a lagging cache. Each is also played without refgate, to show that it is a race.

use crate::support::*;
use anyhow::{Result, ensure};
use harness::{Cluster, Namespace, Via, has_watch_list, is_gated, keeper, on, parked, reader, until};
use serde_json::json;
use std::time::Duration;

tests! {
    Alone:
        no_container_reads_what_a_lagging_cache_has,
        a_secret_that_is_deleted_while_a_cache_lags_is_not_confirmed_afterwards,
        a_secret_that_keeps_changing_does_not_starve_a_pod;
}

/// Each Job or Pod, with what it reads without refgate and with it.
const RACES: [(&str, &str, &str); 5] = [
    ("created", "nothing", "new"),
    ("updated", "old", "new"),
    ("cached", "old", "new"),
    ("deleted", "old", "nothing"),
    ("config", "old", "new"),
];

async fn prepare(cluster: &Cluster, ns: &Namespace) -> Result<()> {
    ns.create("configmaps", "config", json!({"data": {"K": "old"}})).await?;
    for name in ["updated", "cached", "deleted"] {
        ns.secret(name, "old").await?;
    }
    ns.pod("holder", on("node-0", keeper("cached"))).await?;
    ns.running("holder").await?;
    cluster.cached(&ns.path("secrets", "deleted")).await.and(cluster.cached(&ns.path("configmaps", "config")).await)
}

async fn race(ns: &Namespace) -> Result<()> {
    let new = json!({"stringData": {"K": "new"}});
    ns.secret("created", "new").await?;
    ns.job("created", json!({}), reader("created", Via::OptionalVolume)).await?;
    ns.job("required", json!({}), reader("created", Via::Volume)).await?;
    ns.patch("secrets", "updated", new.clone()).await?;
    ns.job("updated", json!({}), reader("updated", Via::Env)).await?;
    ns.patch("secrets", "cached", new).await?;
    ns.pod("cached", on("node-0", reader("cached", Via::Volume))).await?;
    ns.delete("secrets", "deleted").await?;
    ns.job("deleted", json!({}), reader("deleted", Via::OptionalVolume)).await?;
    ns.patch("configmaps", "config", json!({"data": {"K": "new"}})).await?;
    let mut spec = reader("", Via::EnvFrom);
    spec["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "config"}}]);
    ns.job("config", json!({}), spec).await.map(drop)
}

async fn no_container_reads_what_a_lagging_cache_has(cluster: &Cluster) -> Result<()> {
    let (plain, gated) = (cluster.plain().await?, cluster.gated().await?);
    tokio::try_join!(prepare(cluster, &plain), prepare(cluster, &gated))?;
    cluster.pause_cache();
    tokio::try_join!(race(&plain), race(&gated))?;
    for (name, without, _) in RACES {
        // With WatchList, only a node that has the object already reads the old one. Any other waits.
        if name == "cached" || !has_watch_list() {
            assert_eq!(plain.saw(name).await?, without, "{name} without refgate");
        }
        gated.held_for(name, "cache of API server 10.88.0.11:6443").await?;
    }
    let failed_to_mount = async |ns: &Namespace| {
        anyhow::Ok(
            ns.list("events").await?.iter().any(|event| text(&event["message"]).contains("\"created\" not found")),
        )
    };
    if !has_watch_list() {
        until("a mount error without refgate", async || Ok(failed_to_mount(&plain).await?.then_some(()))).await?;
    }

    // The cache shows this one absent, as the store does, but has yet to see it come and go.
    gated.secret("fleeting", "revoked").await?;
    gated.delete("secrets", "fleeting").await?;
    gated.job("fleeting", json!({}), reader("fleeting", Via::OptionalVolume)).await?;
    gated.held_for("fleeting", "cache").await?;
    let explained = cluster.refgate(&format!("explain job/updated -n {}", gated.name)).await?.success()?;
    assert_has(explained, &["10.88.0.10:6443: version", "10.88.0.11:6443: version", ", behind"]);
    until("the lag to show", async || {
        Ok((cluster.metrics().await?.sum("refgate_apiserver_lag_seconds", &["10.88.0.11"]) > 1.0).then_some(()))
    })
    .await?;
    stays(
        "no Pod is released",
        async || Ok(gated.list("pods").await?.iter().filter(|pod| !is_gated(pod)).count() == 1),
    )
    .await?;

    cluster.set_lag(Duration::ZERO);
    for (name, _, with) in RACES.into_iter().chain([("required", "", "new"), ("fleeting", "", "nothing")]) {
        assert_eq!(gated.saw(name).await?, with, "{name} with refgate");
    }
    assert!(!failed_to_mount(&gated).await?);
    assert!(cluster.metrics().await?.sum("refgate_races_caught_total", &["CacheBehind"]) >= 7.0);
    Ok(())
}

async fn a_secret_that_is_deleted_while_a_cache_lags_is_not_confirmed_afterwards(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    cluster.pause_cache();
    for name in ["deleted", "replaced"] {
        ns.secret(name, "old").await?;
        ns.pod(name, parked(name, Via::Env)).await?;
        ns.held_for(name, "cache of API server 10.88.0.11:6443").await?;
        ns.delete("secrets", name).await?;
    }
    let replacement = ns.secret("replaced", "new").await?;
    stays("the Pod is held", async || Ok(harness::is_gated(&ns.get("pods", "replaced").await?))).await?;
    cluster.set_lag(Duration::ZERO);
    let replaced = async {
        let recorded = &record(&ns.released("replaced").await?)?["objects"]["secret/replaced"];
        ensure!(*recorded == pin(&replacement), "the record has {recorded}, and not {}", pin(&replacement));
        Ok(())
    };
    let deleted = async {
        cluster.cached(&ns.path("secrets", "replaced")).await?;
        stays("the Pod is held", async || Ok(harness::is_gated(&ns.get("pods", "deleted").await?))).await?;
        ns.held_for("deleted", "does not exist").await.map(drop)
    };
    side_by_side![replaced, deleted]
}

async fn a_secret_that_keeps_changing_does_not_starve_a_pod(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    cluster.set_lag(Duration::from_secs(3));
    ns.secret("s", "0").await?;
    assert!(is_gated(&ns.pod("p", parked("s", Via::Env)).await?));
    let mut count = 0;
    until("a release while the cache is always behind", async || {
        count += 1;
        ns.patch("secrets", "s", json!({"stringData": {"K": count.to_string()}})).await?;
        Ok((!is_gated(&ns.get("pods", "p").await?)).then_some(()))
    })
    .await
}
