//! `make demo`: plays the Secret-then-Job race without and with refgate.

use anyhow::{Result, ensure};
use harness::{Cluster, Namespace, Options, Via, gates, isolate, reader};
use serde_json::json;
use std::{path::Path, time::Duration};

fn main() -> Result<()> {
    let sandbox = isolate(&[])?;
    let options = Options {
        binary: env!("CARGO_BIN_EXE_refgate").into(),
        logs: Path::new(env!("CARGO_TARGET_TMPDIR")).join("demo"),
        values: &[],
    };
    tokio::runtime::Runtime::new()?.block_on(async {
        let parts =
            if sandbox.no_nodes.is_none() { "two API servers and two nodes" } else { "the control plane alone" };
        println!("Starting a throwaway cluster with {parts} ...");
        let cluster = Cluster::start(sandbox, options).await?;
        println!("{} ...", if cluster.has_nodes() { "Installing refgate with Helm" } else { "Starting refgate" });
        cluster.install().await?;
        match &cluster.sandbox.no_nodes {
            None => race(&cluster).await?,
            Some(why) => gate_only(&cluster, why).await?,
        }
        println!("\nRemoving the cluster.");
        Ok(())
    })
}

async fn race(cluster: &Cluster) -> Result<()> {
    let (plain, gated) = (cluster.plain().await?, cluster.gated().await?);
    for namespace in [&plain, &gated] {
        namespace.secret("db", "old-password").await?;
        cluster.cached(&namespace.path("secrets", "db")).await?;
    }
    println!("\nThe nodes read Secrets from the second API server. Its cache now falls behind, as it can under load.");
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
