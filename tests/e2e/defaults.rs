//! Objects that are made only after scheduling, and the defaults that a namespace sets for its Pods.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Via, from_config_map, is_gated, merged, parked, reader, until};
use serde_json::json;

tests! {
    Nodes:
        a_pod_for_a_shared_gpu_gets_its_node_before_its_config_map;
    Api:
        a_change_to_the_namespace_takes_effect_on_held_pods_at_once,
        a_namespace_can_suspend_its_jobs,
        a_namespace_annotation_that_is_not_understood_holds_nothing_and_is_reported;
}

const IGNORE: &str = "refgate.dev/ignore";

async fn a_pod_for_a_shared_gpu_gets_its_node_before_its_config_map(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let spec = merged(from_config_map("train-gpu-0"), json!({"imagePullSecrets": [{"name": "pull"}]}));
    let pull = ns.secret("pull", "value").await?;
    ns.annotated_pod("p", json!({"runai/shared-gpu-configmap": "train-gpu"}), spec).await?;
    // This is what KAI Scheduler's binder does.
    let pod = ns.await_pod("p", "a node", |pod| pod["spec"]["nodeName"].is_string().then(|| pod.clone())).await?;
    assert_eq!(record(&pod)?["objects"], json!({"secret/pull": pin(&pull)}));
    ns.annotated_pod("other", json!({"runai/shared-gpu-configmap": "train-gpu"}), reader("train-gpu-0", Via::Env))
        .await?;
    ns.held_for("other", "does not exist").await.map(drop)
}

async fn a_change_to_the_namespace_takes_effect_on_held_pods_at_once(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    for name in ["peers0", "late"] {
        hold(&ns, name).await?;
    }
    ns.annotated_pod("patient", json!({TIMEOUT: "1h"}), parked("late", Via::Env)).await?;
    assert!(!is_gated(&ns.annotated_pod("own", json!({IGNORE: "secret/*ate"}), parked("late", Via::Env)).await?));
    let explain = async |name: &str| cluster.refgate(&format!("explain pod/{name} -n {}", ns.name)).await?.success();
    assert_has(explain("peers0").await?, &["only once the Pod has a node or an address", IGNORE]);

    ns.set_metadata(json!({"annotations": {IGNORE: "secret/peers*"}})).await?;
    ns.released("peers0").await?;
    assert!(!explain("peers0").await?.contains("does not exist"));
    ns.stays_held("late").await?;

    ns.set_metadata(json!({"annotations": {TIMEOUT: "1s"}})).await?;
    assert_has(ns.event("late", "TimedOut").await?, &["after the timeout of 1s"]);
    ns.stays_held("patient").await?;

    // What it holds goes on by its rules after it has opted out.
    ns.set_label(None).await?;
    await_gating(&ns, false).await?;
    ns.patch("pods", "patient", json!({"metadata": {"annotations": {TIMEOUT: null}}})).await?;
    ns.released("patient").await.map(drop)
}

async fn a_namespace_can_suspend_its_jobs(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.set_metadata(json!({"annotations": {JOB_HOLD: "suspend"}})).await?;
    let is_suspended = async |annotations| {
        let job = json!({"metadata": {"name": "j", "annotations": annotations}, "spec": {"template": {"spec": parked("s", Via::Env)}}});
        anyhow::Ok(ns.api.post(&format!("{}?dryRun=All", ns.path("jobs", "")), job).await?["spec"]["suspend"] == true)
    };
    until("a suspended Job", async || Ok(is_suspended(json!({})).await?.then_some(()))).await?;
    assert!(!is_suspended(json!({JOB_HOLD: "pods"})).await?);
    Ok(())
}

async fn a_namespace_annotation_that_is_not_understood_holds_nothing_and_is_reported(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "value").await?;
    ns.set_metadata(json!({"annotations": {TIMEOUT: "soon"}})).await?;
    assert_has(ns.event(&ns.name, "InvalidAnnotation").await?, &["Warning", "Namespace", "soon", "write a duration"]);
    assert!(!is_gated(&ns.pod("p", parked("s", Via::Env)).await?));
    doctor_says(cluster, "", &["warning  defaults", &format!("{}: refgate.dev/timeout", ns.name)]).await?;
    ns.set_metadata(json!({"annotations": null})).await.map(drop)
}
