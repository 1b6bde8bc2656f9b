//! Upgrades from release 0.1.0, whose chart and stored objects are in `tests/fixtures/format-1`.

use crate::{chart::uninstall, support::*};
use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use harness::{
    CHART, Cluster, Namespace, SYSTEM, Via, condition, is_gated, on, parked, reader, run, tools::Tool, until,
};
use serde_json::{Value, json};

tests! {
    Alone:
        what_the_release_stored_is_carried_on_with,
        reusing_the_values_of_the_release_works_on_helm_3_and_4;
}

const RELEASED_CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/refgate-0.1.0.tgz");

/// Replaces the installation by one of the released chart. It has no replica, because the image is today's.
async fn install_released(cluster: &Cluster, tool: &Tool, values: &[&str]) -> Result<()> {
    uninstall(cluster).await?;
    let mut helm = cluster.command(tool.program("helm")?);
    helm.args(["install", "refgate", RELEASED_CHART, "-n", SYSTEM]);
    let own = ["image.repository=example.test/refgate", "image.tag=test", "replicaCount=0"];
    helm.args(own.iter().chain(cluster.options.values).chain(values).flat_map(|value| ["--set", value]));
    run(&mut helm, b"").await?.success().map(drop)
}

async fn upgrade_reusing_values(cluster: &Cluster, tool: &Tool) -> Result<()> {
    let mut helm = cluster.command(tool.program("helm")?);
    helm.args(["upgrade", "refgate", CHART, "-n", SYSTEM, "--reset-then-reuse-values", "--set=replicaCount=2"]);
    run(helm.args(["--wait", "--timeout=120s"]), b"").await?.success()?;
    cluster.replicas().await.map(drop)
}

fn fixture(name: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(&repository_file(&format!("tests/fixtures/format-1/{name}.yaml"))?)?)
}

/// Creates a captured object and gives it refgate's condition. The cluster assigns the rest of its status anew.
async fn restore(ns: &Namespace, plural: &str, captured: Value) -> Result<Value> {
    let mut object: Value =
        serde_json::from_str(&captured.to_string().replace(text(&captured["metadata"]["namespace"]), &ns.name))?;
    let mut waiting = condition(&object).clone();
    object["status"].take();
    for field in ["uid", "resourceVersion", "creationTimestamp", "generation"] {
        object["metadata"][field].take();
    }
    if plural == "jobs" {
        // The API derives these from the Job's UID.
        object["spec"]["selector"].take();
        object["spec"]["template"]["metadata"]["labels"].take();
    }
    let created = ns.api.post(&ns.path(plural, ""), object).await?;
    if waiting.is_null() {
        return Ok(created);
    }
    waiting["lastTransitionTime"] = created["metadata"]["creationTimestamp"].clone();
    let path = ns.path(plural, text(&created["metadata"]["name"])) + "/status";
    let patch = json!({"status": {"conditions": [waiting]}}).to_string();
    ns.api.send("PATCH", &path, "application/strategic-merge-patch+json", patch).await?.json()
}

/// Runs a captured Pod. Its record is kept byte for byte, but for the UID and version that `secret` has this time.
async fn restore_running(ns: &Namespace, name: &str, secret: &Value) -> Result<Value> {
    let mut pod = fixture(&format!("pod-{name}"))?;
    let pin = record(&pod)?["objects"]["secret/s"].take();
    let annotation = &mut pod["metadata"]["annotations"][CONFIRMED];
    *annotation = text(annotation)
        .replace(&pin["uid"].to_string(), &secret["metadata"]["uid"].to_string())
        .replace(&pin["rv"].to_string(), &secret["metadata"]["resourceVersion"].to_string())
        .into();
    restore(ns, "pods", pod).await?;
    ns.running(name).await
}

/// Returns the Secret. The webhook configuration owns it and trusts its CA, as the release left them.
async fn restore_certificate(cluster: &Cluster, system: &Namespace) -> Result<Value> {
    let (mut secret, configuration) = (fixture("secret-refgate-tls")?, cluster.configuration().await?);
    secret["metadata"]["ownerReferences"][0]["uid"] = configuration["metadata"]["uid"].clone();
    let trust = |index| json!({"op": "add", "path": format!("/webhooks/{index}/clientConfig/caBundle"), "value": secret["data"]["ca.crt"]});
    let webhooks = configuration["webhooks"].as_array().context("no webhooks")?;
    cluster.api.patch(CONFIGURATION, (0..webhooks.len()).map(trust).collect()).await?;
    restore(system, "secrets", secret).await
}

/// Whether a certificate is valid, and some way from its renewal after two thirds of its lifetime.
fn is_fresh(pem: &[u8]) -> Result<bool> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem)?;
    let validity = pem.parse_x509()?.validity().clone();
    let (from, to) = (validity.not_before.timestamp(), validity.not_after.timestamp());
    Ok((from..from + (to - from) * 3 / 5).contains(&jiff::Timestamp::now().as_second()))
}

async fn what_the_release_stored_is_carried_on_with(cluster: &Cluster) -> Result<()> {
    let (helm, system) = (Tool::helm_4(), cluster.system());
    install_released(cluster, &helm, &[]).await?;
    let (ns, certificate) = (cluster.gated().await?, restore_certificate(cluster, &system).await?);
    let holder = restore_running(&ns, "holder", &immutable_secret(&ns, "s", "old").await?).await?;
    assert_eq!(printed(&ns, &holder).await?, "old");
    // Creation times are in whole seconds, and in the captured history the new Secret came in a later one.
    let second = jiff::Timestamp::now().as_second();
    until("the next second", async || Ok((jiff::Timestamp::now().as_second() > second).then_some(()))).await?;
    ns.delete("secrets", "s").await?;
    restore_running(&ns, "steered", &ns.secret("s", "new").await?).await?;
    for name in ["pinned", "missing", "expecting"] {
        restore(&ns, "pods", fixture(&format!("pod-{name}"))?).await?;
    }
    restore(&ns, "jobs", fixture("job-suspended")?).await?;

    upgrade_reusing_values(cluster, &helm).await?;

    // No certificate lasts for ever. Once the captured one is old, carrying on means replacing it.
    let decoded = |key: &str| BASE64_STANDARD.decode(text(&certificate["data"][key]));
    if is_fresh(&decoded("tls.crt")?)? {
        assert!(system.get("secrets", "refgate-tls").await?["data"] == certificate["data"], "it was replaced");
        for replica in cluster.replicas().await? {
            assert_eq!(replica.webhook(&decoded("ca.crt")?)?.call("GET", "/healthz", &Value::Null).await?.status, 200);
        }
    }

    // The new Secret is mutable and no replica saw the old one go, so only the records prove that node-0 is stale. A
    // node that is merely in doubt would get the Pod at its timeout.
    ns.annotated_pod("impatient", json!({TIMEOUT: "1s"}), on("node-0", reader("s", Via::Volume))).await?;
    ns.event("impatient", "StillHeld").await?;
    ns.held_for("impatient", &format!("kubectl delete pod -n {} holder", ns.name)).await?;
    ns.pod("clean", on("node-1", reader("s", Via::Volume))).await?;
    assert_eq!(ns.saw("clean").await?, "new");

    for name in ["pinned", "missing", "expecting"] {
        assert!(is_gated(&ns.get("pods", name).await?), "{name} was released too early");
    }
    assert_eq!(ns.get("jobs", "suspended").await?["spec"]["suspend"], true);
    ns.secret("late", "new").await?;
    assert_eq!([ns.saw("missing").await?, ns.saw("suspended").await?], ["new"; 2]);
    ns.held_for("expecting", "revision").await?;
    ns.patch("secrets", "late", json!({"metadata": {"annotations": {"revision": "2"}}})).await?;
    ns.delete("pods", "holder").await?;
    assert_eq!([ns.saw("expecting").await?, ns.saw("pinned").await?], ["new"; 2]);

    for (plural, name) in [("pods", "pinned"), ("pods", "missing"), ("pods", "expecting"), ("jobs", "suspended")] {
        let closed = async || Ok(Some(ns.get(plural, name).await?).filter(|it| condition(it)["status"] == "True"));
        let metadata = until(&format!("the condition of {name} to be closed"), closed).await?["metadata"].take();
        assert!(metadata["labels"][HELD].is_null() && metadata["annotations"]["refgate.dev/suspended"].is_null());
    }
    Ok(())
}

async fn reusing_the_values_of_the_release_works_on_helm_3_and_4(cluster: &Cluster) -> Result<()> {
    let (ns, system) = (cluster.gated().await?, cluster.system());
    for helm in [Tool::helm_3(), Tool::helm_4()] {
        install_released(cluster, &helm, &["gate.timeout=7m", "podDisruptionBudget.enabled=false"]).await?;
        let mut careless = cluster.command(helm.program("helm")?);
        careless.args(["upgrade", "refgate", CHART, "-n", SYSTEM, "--reuse-values"]);
        assert_has(run(&mut careless, b"").await?.stderr, &["upgrade with --reset-then-reuse-values"]);
        assert_eq!(system.get("deployments", "refgate").await?["metadata"]["generation"], 1);
        upgrade_reusing_values(cluster, &helm).await?;
        assert!(is_gated(&ns.dry_run(json!({"spec": parked("s", Via::Env)})).await?.json()?));
        assert_has(system.get("deployments", "refgate").await?, &["--timeout=7m"]);
        let budgets = cluster.api.list(&format!("/apis/policy/v1/namespaces/{SYSTEM}/poddisruptionbudgets")).await?;
        assert!(budgets.is_empty(), "a value that was set to false has its default again");
        system.get("configmaps", "refgate-ledger").await?;
    }
    Ok(())
}
