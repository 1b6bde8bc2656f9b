//! A webhook that makes refgate's requests and decides nothing. It reads each of a Pod's Secrets from the store, side
//! by side, and writes an annotation, as refgate writes its record.

use crate::support::inert;
use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use harness::{Client, Cluster, Namespace, serve_patches, until};
use serde_json::{Value, json};
use std::{env, fs, net::IpAddr};

/// Where this variable is set, the benchmark's binary is the webhook in its Pod.
pub const POD_IP: &str = "BARE_WEBHOOK_POD_IP";
const API_SERVER: &str = "BARE_WEBHOOK_API_SERVER";
const POD: &str = "bare-webhook";
const IMAGE: &str = "example.test/bench:test";
const SEEN: &str = "example.com/seen";

async fn read_and_annotate(api: Client, pod: Value) -> Result<Value> {
    let ns = Namespace { name: pod["metadata"]["namespace"].as_str().context("no namespace")?.into(), api };
    let volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
    let paths: Vec<_> =
        volumes.filter_map(|volume| Some(ns.path("secrets", volume["secret"]["secretName"].as_str()?))).collect();
    let responses = try_join_all(paths.iter().map(|path| ns.api.send("GET", path, "application/json", ""))).await?;
    ensure!(responses.iter().all(|response| response.status == 200), "a read failed");
    Ok(json!([{"op": "add", "path": "/metadata/annotations", "value": {SEEN: "true"}}]))
}

/// A namespace whose webhook reads as an administrator, and shares a process with the client that is timed.
pub async fn in_this_process(cluster: &Cluster) -> Result<Namespace> {
    let (ns, api) = (cluster.plain().await?, cluster.api.clone());
    cluster.add_async_webhook(&ns, move |pod| read_and_annotate(api.clone(), pod)).await?;
    Ok(ns)
}

/// A namespace whose webhook runs as a replica of refgate does: in a Pod, on one thread, with refgate's ServiceAccount.
pub async fn in_a_pod(cluster: &Cluster) -> Result<Namespace> {
    cluster.import_program(IMAGE, ("/bench", &env::current_exe()?), &[]).await?;
    let container = json!({
        "name": "c",
        "image": IMAGE,
        "env": [
            {"name": POD_IP, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": API_SERVER, "value": cluster.api.address.to_string()},
        ],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let spec = json!({
        "serviceAccountName": "refgate",
        "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
    });
    let (system, ns) = (cluster.system(), cluster.plain().await?);
    system.pod(POD, spec).await?;
    let log = system.path("pods", POD) + "/log";
    let client_config = until("the bare webhook's address", async || system.api.get(&log).await.map(Some)).await?;
    cluster.register_webhook(&ns, client_config).await?;
    until("the bare webhook to be called", async || {
        let pod = ns.dry_run(json!({"spec": inert([])})).await?.json()?;
        Ok(pod["metadata"]["annotations"][SEEN].is_string().then_some(()))
    })
    .await?;
    Ok(ns)
}

pub async fn remove_pod(cluster: &Cluster) -> Result<()> {
    cluster.system().delete("pods", POD).await.map(drop)
}

/// Prints the webhook's `clientConfig`, and serves until it is killed.
pub fn serve_from_pod(ip: IpAddr) -> Result<()> {
    let credential = |name| fs::read_to_string(format!("/var/run/secrets/kubernetes.io/serviceaccount/{name}"));
    let api = Client::tls(env::var(API_SERVER)?.parse()?, "kubernetes.default.svc", credential("ca.crt")?.as_bytes())?
        .with_token(&credential("token")?);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        println!("{}", serve_patches(ip, move |pod| read_and_annotate(api.clone(), pod)).await?);
        std::future::pending().await
    })
}
