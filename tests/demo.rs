//! `make demo`: plays two races without and with refgate: one with a Secret's producer, and one with a cache. Then
//! it plays a release that is broken.

use anyhow::{Result, ensure};
use harness::{
    Cluster, Kind, Namespace, Options, Producer, Via, deployment, gates, isolate, keeper, reader, run, until,
};
use serde_json::{Value, json};
use std::{path::Path, time::Duration};

fn main() -> Result<()> {
    let sandbox = isolate(&[])?;
    let options = Options {
        binary: env!("CARGO_BIN_EXE_refgate").into(),
        logs: Path::new(env!("CARGO_TARGET_TMPDIR")).join("demo"),
        values: &[],
        balanced: false,
    };
    tokio::runtime::Runtime::new()?.block_on(async {
        let parts =
            if sandbox.no_nodes.is_none() { "two API servers and two nodes" } else { "the control plane alone" };
        println!("Starting a throwaway cluster with {parts} ...");
        let cluster = Cluster::start(sandbox, options).await?;
        println!("{} ...", if cluster.has_nodes() { "Installing refgate with Helm" } else { "Starting refgate" });
        cluster.install().await?;
        cluster.install_producers().await?;
        match &cluster.sandbox.no_nodes {
            None => {
                producer_race(&cluster).await?;
                cache_race(&cluster).await?;
                broken_release(&cluster).await?;
            }
            Some(why) => {
                producer_gate_only(&cluster).await?;
                gate_only(&cluster, why).await?;
            }
        }
        println!("\nRemoving the cluster.");
        Ok(())
    })
}

async fn producer_race(cluster: &Cluster) -> Result<()> {
    println!("\nA chart has an ExternalSecret and a Deployment. A stand-in plays External Secrets, which is busy.");
    let (plain, gated) = (cluster.plain().await?, cluster.gated().await?);
    let (unwatched, watched) = tokio::try_join!(install(cluster, &plain), install(cluster, &gated))?;

    println!("\nWithout refgate");
    let pod = upgrade(cluster, &unwatched).await?;
    let stale = printed(&plain, &pod).await?;
    println!("  The new Pod starts at once, and reads: {stale}   <-- stale, and Helm reported success");
    unwatched.sync().await?;
    println!("  External Secrets writes the Secret, too late.");

    println!("\nWith refgate, in a namespace labelled refgate.dev/enabled=true");
    let pod = upgrade(cluster, &watched).await?;
    println!("  The new Pod waits, off the nodes: {}", gated.held_for(&pod, "has not synced").await?);
    watched.sync().await?;
    println!("  External Secrets writes the Secret.");
    let fresh = printed(&gated, &pod).await?;
    println!("  The new Pod starts, and reads: {fresh}");
    ensure!(
        (stale.as_str(), fresh.as_str()) == ("old-password", "new-password"),
        "that is not how it should have gone"
    );
    Ok(())
}

async fn broken_release(cluster: &Cluster) -> Result<()> {
    let gated = cluster.gated().await?;
    let producer = install(cluster, &gated).await?;
    println!("\nA release that is broken, with refgate");
    let pod = upgrade(cluster, &producer).await?;
    println!("  External Secrets cannot fetch new-password, and says so in the ExternalSecret's status.");
    producer.fail().await?;
    let wait = format!("wait deployment/web -n {}", gated.name);
    let stalled = cluster.refgate(&wait).await?;
    print!("  refgate wait exits with {}: {}", stalled.code.unwrap_or_default(), stalled.stdout);
    let old = printed(&gated, &gated.pod_of(1).await?).await?;
    println!("  The rollout stalls, however long this lasts. The old Pod goes on serving, with: {old}");
    println!("  Someone repairs the store, and External Secrets writes the Secret.");
    producer.sync().await?;
    let fresh = printed(&gated, &pod).await?;
    println!("  The rollout goes on by itself, and the new Pod reads: {fresh}");
    ensure!(stalled.code == Some(1) && fresh == "new-password", "that is not how it should have gone");
    Ok(())
}

async fn release(cluster: &Cluster, producer: &Producer, revision: u32, password: &str) -> Result<String> {
    let namespace = &producer.namespace;
    let chart = cluster.chart(namespace, &[producer.manifest(password), deployment(revision, keeper("db"))])?;
    run(cluster.helm()?.args(["upgrade", "--install", "web", "-n", &namespace.name]).arg(chart), b"")
        .await?
        .success()?;
    namespace.pod_of(revision).await
}

async fn install(cluster: &Cluster, namespace: &Namespace) -> Result<Producer> {
    let producer = Producer::new(Kind::ExternalSecret, namespace, "db");
    let pod = release(cluster, &producer, 1, "old-password").await?;
    producer.sync().await?;
    if cluster.has_nodes() {
        namespace.running(&pod).await?
    } else {
        namespace.released(&pod).await?
    };
    // The API's timestamps are in whole seconds, and no real upgrade comes in the same second as the install.
    let second = jiff::Timestamp::now().as_second();
    until("the next second", async || Ok((jiff::Timestamp::now().as_second() > second).then_some(()))).await?;
    Ok(producer)
}

async fn upgrade(cluster: &Cluster, producer: &Producer) -> Result<String> {
    println!("  helm upgrade changes the ExternalSecret from old-password to new-password, and rolls the Deployment.");
    release(cluster, producer, 2, "new-password").await
}

async fn printed(namespace: &Namespace, pod: &str) -> Result<String> {
    until("a log line", async || {
        let response = namespace.api.call("GET", &(namespace.path("pods", pod) + "/log"), &Value::Null).await?;
        Ok(Some(response.text().trim().to_owned()).filter(|line| response.status == 200 && !line.is_empty()))
    })
    .await
}

async fn producer_gate_only(cluster: &Cluster) -> Result<()> {
    let gated = cluster.gated().await?;
    println!("\nA chart has an ExternalSecret and a Deployment, in a namespace labelled refgate.dev/enabled=true.");
    let producer = install(cluster, &gated).await?;
    let pod = upgrade(cluster, &producer).await?;
    println!("  The new Pod waits: {}", gated.held_for(&pod, "has not synced").await?);
    println!("A stand-in for External Secrets writes the Secret.");
    producer.sync().await?;
    println!("  The new Pod has the gates {:?}.", gates(&gated.released(&pod).await?));
    Ok(())
}

async fn cache_race(cluster: &Cluster) -> Result<()> {
    let (plain, gated) = (cluster.plain().await?, cluster.gated().await?);
    for namespace in [&plain, &gated] {
        namespace.secret("db", "old-password").await?;
        cluster.cached(&namespace.path("secrets", "db")).await?;
        // From Kubernetes 1.35 only a node that has the Secret already reads an old one.
        for node in ["node-0", "node-1"].into_iter().filter(|_| harness::has_watch_list()) {
            namespace.pod(node, harness::on(node, harness::keeper("db"))).await?;
            namespace.running(node).await?;
        }
    }
    println!(
        "\nThe second race needs no producer. The nodes' API server has a cache, which now falls behind as under load."
    );
    cluster.pause_cache();

    println!("\nWithout refgate");
    update_then_run(&plain).await?;
    let stale = plain.saw("migrate").await?;
    println!("  The container read: {stale}   <-- stale, and nothing reported an error");

    println!("\nWith refgate, in a namespace labelled refgate.dev/enabled=true");
    update_then_run(&gated).await?;
    println!("  Its Pod waits, off the nodes: {}", gated.held_for("migrate", "cache").await?);
    println!("  The cache catches up.");
    cluster.set_lag(Duration::ZERO);
    let fresh = gated.saw("migrate").await?;
    println!("  The container read: {fresh}");
    ensure!(
        (stale.as_str(), fresh.as_str()) == ("old-password", "new-password"),
        "that is not how it should have gone"
    );
    Ok(())
}

async fn update_then_run(namespace: &Namespace) -> Result<()> {
    println!("  Updating Secret \"db\" from old-password to new-password, and then creating a Job that reads it.");
    namespace.patch("secrets", "db", json!({"stringData": {"K": "new-password"}})).await?;
    namespace.job("migrate", json!({}), reader("db", Via::Env)).await?.json().map(drop)
}

async fn gate_only(cluster: &Cluster, why: &str) -> Result<()> {
    let gated = cluster.gated().await?;
    println!("\nCreating a Job before its Secret, in a namespace labelled refgate.dev/enabled=true.");
    for warning in gated.job("migrate", json!({}), reader("db", Via::Env)).await?.warnings {
        println!("  Warning: {}", warning.trim_start_matches("299 - \"").trim_end_matches('"'));
    }
    let message = gated.held_for("migrate", "does not exist").await?;
    println!("  Its Pod has the gates {:?}: {message}", gates(&gated.list("pods").await?[0]));
    println!("Creating the Secret.");
    gated.secret("db", "new-password").await?;
    println!("  Its Pod has the gates {:?}.", gates(&gated.released("migrate").await?));
    println!("\nLeft out, because {why}: the Helm install, a lagging API server, and what the containers read.");
    Ok(())
}
