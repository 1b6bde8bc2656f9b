//! Which API servers a Pod waits for, when a replica or a server is on its way out.

use crate::support::*;
use anyhow::Result;
use futures::future::try_join_all;
use harness::{Cluster, Metrics, Signal, is_gated, throughout, until};
use std::time::Duration;

tests! {
    Alone:
        a_replica_that_is_cut_off_from_everything_leaves_no_server_out,
        a_server_that_drains_is_waited_for_until_it_stops_answering;
}

async fn a_replica_that_is_cut_off_from_everything_leaves_no_server_out(cluster: &Cluster) -> Result<()> {
    // Not their whole network, from which the kubelets' probes come too.
    const SERVERS: [&str; 2] = ["10.88.0.10/32", "10.88.0.11/32"];
    const SERVICE: [&str; 1] = ["10.96.0.1/32"];
    let (ns, replicas) = (cluster.gated().await?, cluster.replicas().await?);
    hold(&ns, "p").await?;
    cluster.pause_cache();
    ns.secret("p", "new").await?;
    ns.held_for("p", "cache of API server 10.88.0.11:6443").await?;

    let cut_off = async |networks: &[&str], cut| {
        let pairs = replicas.iter().flat_map(|replica| networks.iter().map(move |network| (replica, network)));
        try_join_all(pairs.map(|(replica, network)| replica.cut_off(network, cut))).await
    };
    let nothing_is_given_up = async |seconds| {
        throughout(Duration::from_secs(seconds), "no server is left out and the Pod is held", async || {
            let reduced = Metrics::of(&replicas).await?.sum("refgate_coverage_reduced", &[]);
            Ok(reduced == 0.0 && is_gated(&ns.get("pods", "p").await?))
        })
        .await
    };
    cut_off(&SERVICE, true).await?;
    cut_off(&SERVERS, true).await?;
    // A server that is silent for 30 s is left out, and it takes a few more to notice that it is silent.
    let while_cut_off = nothing_is_given_up(38).await;
    // The Service comes back first. Its server does not lag, so a replica that asked only there would release the Pod.
    cut_off(&SERVICE, false).await?;
    let with_only_the_service = nothing_is_given_up(5).await;
    cut_off(&SERVERS, false).await?;
    while_cut_off.and(with_only_the_service)?;

    ns.stays_held("p").await?;
    cluster.set_lag(Duration::ZERO);
    ns.released("p").await.map(drop)
}

async fn a_server_that_drains_is_waited_for_until_it_stops_answering(cluster: &Cluster) -> Result<()> {
    const ADDRESS: &str = "10.88.0.12";
    let (ns, replicas) = (cluster.gated().await?, cluster.replicas().await?);
    hold(&ns, "p").await?;
    cluster.start_api_server_with(2, &["--shutdown-delay-duration=10m"]).await?;
    let is_probed =
        async || anyhow::Ok(Metrics::of(&replicas).await?.sum("refgate_apiserver_reachable", &[ADDRESS]) == 2.0);
    until("both replicas to probe it", async || Ok(is_probed().await?.then_some(()))).await?;

    cluster.drain_api_server(2).await?;
    until("it to leave the EndpointSlice", async || {
        let slice = cluster.api.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes").await?;
        Ok((!slice["endpoints"].to_string().contains(ADDRESS)).then_some(()))
    })
    .await?;
    stays("both replicas probe it", is_probed).await?;
    cluster.pause_cache();
    ns.secret("p", "new").await?;
    ns.held_for("p", &format!("cache of API server {ADDRESS}:6443")).await?;

    cluster.stop_api_server(2, Signal::SIGKILL).await?;
    cluster.set_lag(Duration::ZERO);
    ns.released("p").await?;
    until("it to be forgotten", async || {
        let metrics = Metrics::of(&replicas).await?;
        Ok((!metrics.0.contains(ADDRESS) && metrics.sum("refgate_coverage_reduced", &[]) == 0.0).then_some(()))
    })
    .await
}
