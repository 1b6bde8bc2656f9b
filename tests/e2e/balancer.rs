//! API servers that share one address.

use crate::support::*;
use anyhow::{Result, ensure};
use harness::{BALANCER, Cluster, Metrics, Namespace, Signal, Via, is_gated, parked, reader, until};
use serde_json::{Value, json};
use std::{cell::Cell, time::Duration};

tests! {
    Balanced:
        a_lagging_server_is_found_however_seldom_the_balancer_leads_to_it,
        coverage_is_partial_and_holds_nothing_where_servers_cannot_be_found,
        three_servers_are_followed_through_goaways_and_a_restart_under_load;
}

async fn await_covered(cluster: &Cluster, servers: usize) -> Result<()> {
    await_metric(cluster, "refgate_apiservers", &["covered"], 2.0 * servers as f64).await?;
    await_metric(cluster, "refgate_coverage_reduced", &[], 0.0).await
}

async fn a_lagging_server_is_found_however_seldom_the_balancer_leads_to_it(cluster: &Cluster) -> Result<()> {
    cluster.balancer.set_turns(&[0, 0, 0, 0, 1]);
    cluster.restart_replicas().await?;
    await_covered(cluster, 2).await?;
    let ns = cluster.gated().await?;
    ns.secret("s", "old").await?;
    cluster.cached(&ns.path("secrets", "s")).await?;
    cluster.pause_cache();
    ns.patch("secrets", "s", json!({"stringData": {"K": "new"}})).await?;
    ns.pod("p", reader("s", Via::Env)).await?;
    ns.held_for("p", &format!("has not reached the cache of API server {BALANCER}:6443#")).await?;

    let connections = cluster.balancer.connections();
    let searches = async || anyhow::Ok(cluster.metrics().await?.sum("refgate_api_requests_total", &["identify"]));
    let before = searches().await?;
    stays("the Pod is held", async || Ok(harness::is_gated(&ns.get("pods", "p").await?))).await?;
    assert_eq!((cluster.balancer.connections(), searches().await?), (connections, before), "the search has gone on");

    let explained: Value =
        serde_json::from_str(&cluster.refgate(&format!("explain pod/p -n {} -o json", ns.name)).await?.success()?)?;
    let mut states = Vec::from_iter(
        explained["references"][0]["caches"].as_array().into_iter().flatten().map(|cache| text(&cache["state"])),
    );
    states.sort();
    assert_eq!(states, ["behind", "current"]);
    doctor_says(cluster, "", &["ok       coverage       refgate can probe 2 of 2 live API servers"]).await?;

    cluster.set_lag(Duration::ZERO);
    assert_eq!(ns.saw("p").await?, "new");
    assert_eq!(record(&ns.get("pods", "p").await?)?.get("partial"), None);
    Ok(())
}

async fn assert_partial(cluster: &Cluster, ns: &Namespace, name: &str, logged: &str) -> Result<()> {
    let replicas = cluster.restart_replicas().await?;
    assert_eq!(Metrics::of(&replicas).await?.sum("refgate_coverage_reduced", &[]), 2.0, "{name}");
    let pod = ns.pod(name, parked("s", Via::Env)).await?;
    ensure!(!is_gated(&pod), "{name}: the Pod is held");
    assert_eq!([&record(&pod)?["v"], &record(&pod)?["partial"]], [&json!(1), &json!(true)], "{name}");
    assert_has(cluster.refgate_logs().await?, &[logged]);
    doctor_says(cluster, "", &["warning  coverage       it is partial"]).await
}

async fn coverage_is_partial_and_holds_nothing_where_servers_cannot_be_found(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "value").await?;

    cluster.balancer.end_tls(true);
    assert_partial(cluster, &ns, "proxy", "a proxy that ends TLS").await?;
    cluster.balancer.end_tls(false);

    cluster.balancer.set_turns(&[0]);
    assert_partial(cluster, &ns, "affinity", "reduced coverage").await?;
    // At the pace of their first seconds, the two searches would open 25 connections in that time.
    until("the search to slow down", async || {
        let connections = cluster.balancer.connections();
        Ok(stays("there are few connections", async || Ok(cluster.balancer.connections() < connections + 8)).await.ok())
    })
    .await?;
    cluster.balancer.set_turns(&[1]);
    await_covered(cluster, 2).await?;
    cluster.balancer.set_turns(&[0, 1]);

    const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/refgate";
    let rules = cluster.api.get(ROLE).await?["rules"].take();
    let set_rules =
        async |rules: Value| cluster.api.patch(&format!("{ROLE}?fieldManager=helm"), json!({"rules": rules})).await;
    set_rules(
        rules.as_array().into_iter().flatten().filter(|rule| rule["resources"] != json!(["leases"])).cloned().collect(),
    )
    .await?;
    let outcome = assert_partial(cluster, &ns, "leases", "cannot read the API servers' identity Leases").await;
    set_rules(rules).await?;
    outcome?;
    await_covered(cluster, 2).await
}

async fn three_servers_are_followed_through_goaways_and_a_restart_under_load(cluster: &Cluster) -> Result<()> {
    const FLAGS: &[&str] = &["--goaway-chance=0.02"];
    let ns = cluster.gated().await?;
    cluster.balancer.set_turns(&[0, 1, 2]);
    cluster.start_api_server_with(2, FLAGS).await?;
    await_covered(cluster, 3).await?;

    // The second and the third server both lag, so a Pod must be seen to wait for two.
    let waits_for_two = async |name: &str| {
        cluster.pause_cache();
        ns.secret(name, "new").await?;
        ns.pod(name, parked(name, Via::Env)).await?;
        ns.await_pod(name, "a wait for two servers", |pod| {
            (text(&harness::condition(pod)["message"]).matches("has not reached the cache").count() == 2).then_some(())
        })
        .await?;
        cluster.set_lag(Duration::ZERO);
        ns.released(name).await
    };
    waits_for_two("before").await?;

    cluster.set_lag(Duration::from_millis(300));
    let (is_over, checked) = (Cell::new(false), Cell::new(0));
    let load = async |lane: usize| {
        let servers = [cluster.server(1), cluster.server(2)];
        for round in (0..1000).take_while(|_| !is_over.get()) {
            let name = format!("load{lane}x{round}");
            ns.secret(&name, "new").await?;
            ns.pod(&name, parked(&name, Via::Env)).await?;
            let is_partial = record(&ns.released(&name).await?)?["partial"] == true;
            // Only the server that is being restarted may be missed, and only if the record says so.
            for server in &servers[..if is_partial { 1 } else { 2 }] {
                let cached =
                    server.call("GET", &format!("{}?resourceVersion=0", ns.path("secrets", &name)), &Value::Null).await;
                ensure!(
                    !cached.is_ok_and(|response| response.status == 404),
                    "{name} was released before {} had its Secret",
                    server.address
                );
            }
            checked.set(checked.get() + 1);
        }
        Ok(())
    };
    let more_pods = async |count| {
        let enough = checked.get() + count;
        until("more Pods", async || Ok((checked.get() >= enough).then_some(()))).await
    };
    let restart = async {
        more_pods(10).await?;
        cluster.stop_api_server(2, Signal::SIGKILL).await?;
        more_pods(4).await?;
        cluster.start_api_server_with(2, FLAGS).await?;
        await_covered(cluster, 3).await?;
        more_pods(30).await?;
        is_over.set(true);
        anyhow::Ok(())
    };
    tokio::try_join!(load(0), load(1), load(2), restart)?;
    waits_for_two("after").await.map(drop)
}
