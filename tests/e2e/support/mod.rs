//! What several test modules share.

mod nothing;
mod replicas;

pub use nothing::*;
pub use replicas::*;

use anyhow::{Context, Result};
use harness::{Cluster, Namespace, Output, Via, merged, parked, run, until};
use jiff::Timestamp;
use serde_json::{Value, json};
use std::process::Stdio;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

pub const HELD: &str = "refgate.dev/held";
pub const SKIP: &str = "refgate.dev/skip";
pub const WAIT_FOR: &str = "refgate.dev/wait-for";
pub const TIMEOUT: &str = "refgate.dev/timeout";
pub const ON_TIMEOUT: &str = "refgate.dev/on-timeout";
pub const JOB_HOLD: &str = "refgate.dev/job-hold";
pub const CONFIRMED: &str = "refgate.dev/confirmed";
pub const CONFIGURATION: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/refgate";

#[track_caller]
pub fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn record(pod: &Value) -> Result<Value> {
    Ok(serde_json::from_str(pod["metadata"]["annotations"][CONFIRMED].as_str().context("the Pod has no record")?)?)
}

/// The `ownerReferences` of something that this object's controller has made.
pub fn owned_by(owner: &Value) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": true}])
}

pub fn is_unconfirmed(pod: &Value) -> bool {
    pod["metadata"]["labels"]["refgate.dev/unconfirmed"] == "true"
}

/// What a record says of this version of a mutable object.
pub fn pin(object: &Value) -> Value {
    json!({"uid": object["metadata"]["uid"], "rv": object["metadata"]["resourceVersion"]})
}

/// Fails with every error among these named outcomes, so that one does not hide the others.
pub fn all_of(outcomes: impl IntoIterator<Item = (&'static str, Result<()>)>) -> Result<()> {
    let describe = |(name, outcome): (_, Result<()>)| Some(format!("{name}: {:#}", outcome.err()?));
    let failures: Vec<_> = outcomes.into_iter().filter_map(describe).collect();
    anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// The API's timestamps are in whole seconds, so what follows this is stamped later than what came before.
pub async fn next_second() -> Result<()> {
    let second = Timestamp::now().as_second();
    until("the next second", async || Ok((Timestamp::now().as_second() > second).then_some(()))).await
}

/// Waits until `doctor` says all of this.
pub async fn doctor_says(cluster: &Cluster, arguments: &str, parts: &[&str]) -> Result<()> {
    until(&format!("doctor to say {parts:?}"), async || {
        let said = cluster.refgate(&format!("doctor {arguments}")).await?;
        anyhow::ensure!(parts.iter().all(|part| said.stdout.contains(part)), "{}{}", said.stdout, said.stderr);
        Ok(Some(()))
    })
    .await
}

/// Waits until the API server gates a Pod that lacks its Secret, or no longer does.
pub async fn await_gating(namespace: &Namespace, is_gating: bool) -> Result<()> {
    until(&format!("gating in {} to be {is_gating}", namespace.name), async || {
        let pod = namespace.dry_run(json!({"spec": parked("absent", Via::Env)})).await?.json()?;
        Ok((harness::is_gated(&pod) == is_gating).then_some(()))
    })
    .await
}

/// Whether a review's warnings say that it came to no verdict, as happens on a busy machine.
pub fn ran_out_of_time(warnings: &[String]) -> bool {
    const SIGNS: [&str; 5] = [
        "until refgate has confirmed",
        "own watch has not reported",
        "has not reached the cache",
        "does not answer",
        "did not answer in time",
    ];
    warnings.iter().any(|warning| SIGNS.iter().any(|words| warning.contains(words)))
}

/// Creates a Pod, and fails if it is held or steered. Where its review runs out of time, the controller's verdict counts.
pub async fn left_alone(namespace: &Namespace, name: &str, spec: Value) -> Result<()> {
    let response = namespace.submit("pods", name, json!({"spec": spec})).await?;
    let (mut pod, warnings) = (response.json()?, response.warnings);
    if ran_out_of_time(&warnings) {
        pod = namespace.released(name).await?;
    }
    let is_alone = !harness::is_gated(&pod) && !is_unconfirmed(&pod) && pod["spec"]["affinity"] == spec["affinity"];
    anyhow::ensure!(is_alone, "{name} was gated or steered: {warnings:?}");
    Ok(())
}

/// `kubectl proxy`, which runs until it is dropped, and its address. It speaks plain HTTP, which a relay can look into.
pub async fn plain_proxy(cluster: &Cluster) -> Result<(Child, String)> {
    let mut command = cluster.kubectl()?;
    command.args(["proxy", "--port=0"]).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut proxy = command.spawn()?;
    let banner = BufReader::new(proxy.stdout.as_mut().context("no output")?).lines().next_line().await?;
    let address = banner.and_then(|line| Some(line.rsplit(' ').next()?.to_owned())).context("no address")?;
    Ok((proxy, address))
}

pub fn repository_file(path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path))?)
}

/// Creates a Pod that needs the missing Secret of its own name, and waits until refgate has said so.
pub async fn hold(namespace: &Namespace, name: &str) -> Result<Value> {
    let pod = namespace.pod(name, parked(name, Via::Env)).await?;
    namespace.held_for(name, "does not exist").await?;
    Ok(pod)
}

/// Supplies what [`hold`] waits for, and waits for the release.
pub async fn satisfy(namespace: &Namespace, name: &str) -> Result<Value> {
    namespace.secret(name, "new").await?;
    namespace.released(name).await
}

/// A Deployment, StatefulSet or DaemonSet.
pub async fn workload(namespace: &Namespace, plural: &str, name: &str, pod: Value, more: Value) -> Result<Value> {
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
    namespace
        .create(
            plural,
            name,
            json!({"spec": merged(json!({"selector": {"matchLabels": {"app": name}}, "template": template}), more)}),
        )
        .await
}

pub async fn immutable_secret(namespace: &Namespace, name: &str, value: &str) -> Result<Value> {
    namespace.create("secrets", name, json!({"immutable": true, "stringData": {"K": value}})).await
}

/// Waits for what the container of a `keeper` prints.
pub async fn printed(namespace: &Namespace, pod: &Value) -> Result<String> {
    until("a log line", async || printed_so_far(namespace, pod).await).await
}

async fn printed_so_far(namespace: &Namespace, pod: &Value) -> Result<Option<String>> {
    let path = namespace.path("pods", text(&pod["metadata"]["name"])) + "/log";
    let response = namespace.api.call("GET", &path, &Value::Null).await?;
    Ok(Some(response.text().trim().to_owned()).filter(|line| response.status == 200 && !line.is_empty()))
}

/// Waits until `count` Pods are running, and all have printed `value`.
pub async fn all_print(namespace: &Namespace, count: usize, value: &str) -> Result<()> {
    until(&format!("{count} Pods that have read {value}"), async || {
        let pods = namespace.list("pods").await?;
        for pod in &pods {
            // A Pod of the old revision can go at any moment, so there is no waiting for one Pod's log.
            if pod["status"]["phase"] != "Running" || printed_so_far(namespace, pod).await?.as_deref() != Some(value) {
                return Ok(None);
            }
        }
        Ok((pods.len() == count).then_some(()))
    })
    .await
}

/// Runs a shell script in which kubectl uses the namespace.
pub async fn shell(cluster: &Cluster, namespace: &Namespace, script: &str) -> Result<Output> {
    let prelude = format!("kubectl() {{ \"$KUBECTL\" -n {} \"$@\"; }}\n", namespace.name);
    let kubectl = cluster.kubectl()?.as_std().get_program().to_owned();
    run(cluster.command("sh").env("KUBECTL", kubectl).args(["-ec", &(prelude + script)]), b"").await
}

/// Removes what earlier tests left running or held. Deleting the namespaces would keep the API busy for longer.
pub async fn clear_namespaces(cluster: &Cluster) -> Result<()> {
    for collection in [
        "apps/v1/deployments",
        "apps/v1/replicasets",
        "apps/v1/daemonsets",
        "apps/v1/statefulsets",
        "batch/v1/cronjobs",
        "batch/v1/jobs",
        "v1/pods",
    ] {
        let (group, plural) = collection.rsplit_once('/').context("no group")?;
        let prefix = if group == "v1" { "/api/v1".into() } else { format!("/apis/{group}") };
        let items = cluster.api.list(&format!("{prefix}/{plural}")).await?;
        let namespaces: std::collections::BTreeSet<_> =
            items.iter().map(|item| text(&item["metadata"]["namespace"])).collect();
        for namespace in namespaces.into_iter().filter(|namespace| namespace.starts_with("test-")) {
            cluster
                .api
                .delete(&format!(
                    "{prefix}/namespaces/{namespace}/{plural}?gracePeriodSeconds=0&propagationPolicy=Background"
                ))
                .await?;
        }
    }
    Ok(())
}
