//! However a hold ends, and whenever a replica stops, the Pod is left with no label and a true condition.

use crate::{outage::Outage, support::*};
use anyhow::{Result, ensure};
use harness::{Answer, Cluster, Intercept, Namespace, Via, condition, keeper, merged, parked, reader};
use serde_json::{Value, json};

tests! {
    Api:
        a_closing_condition_that_is_refused_for_a_while_is_written_in_the_end;
    Nodes:
        a_gate_removed_by_hand_is_tidied_up_after_however_soon_the_pod_is_bound;
}

/// Creates a Pod that could run at once, and that only its `wait-for` holds.
async fn hold_runnable(ns: &Namespace, name: &str, spec: Value) -> Result<()> {
    ns.annotated_pod(name, json!({WAIT_FOR: "cm/never"}), spec).await?;
    ns.held_for(name, "does not exist").await.map(drop)
}

async fn remove_gate(ns: &Namespace, name: &str) -> Result<()> {
    ns.patch("pods", name, json!({"spec": {"schedulingGates": null}})).await.map(drop)
}

async fn await_tidy(ns: &Namespace, name: &str) -> Result<Value> {
    let is_tidy = |pod: &Value| pod["metadata"]["labels"][HELD].is_null() && condition(pod)["status"] == "True";
    ns.await_pod(name, "no label and a true condition", |pod| is_tidy(pod).then(|| pod.clone())).await
}

async fn await_released_by_hand(ns: &Namespace, name: &str) -> Result<()> {
    let pod = await_tidy(ns, name).await?;
    ensure!(condition(&pod)["reason"] == "ReleasedByHand", "{name} has the condition {}", condition(&pod));
    let event = ns.event(name, "ReleasedByHand").await?;
    ensure!(event["type"] == "Warning", "the Event of {name} is {}", event["type"]);
    Ok(())
}

async fn a_closing_condition_that_is_refused_for_a_while_is_written_in_the_end(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    // With no scheduler, every write of the status is refgate's.
    ns.pod("p", merged(parked("p", Via::Env), json!({"schedulerName": "none"}))).await?;
    ns.held_for("p", "does not exist").await?;
    let webhook = cluster.intercept(&[&ns], Intercept::POD_STATUS, Answer::Refuse("not now")).await?;
    satisfy(&ns, "p").await?;
    webhook.await_calls(1).await?;
    stays("the write is refused", async || Ok(condition(&ns.get("pods", "p").await?)["status"] == "False")).await?;
    webhook.set(Answer::Allow);
    assert_eq!(condition(&await_tidy(&ns, "p").await?)["reason"], "Confirmed");
    Ok(())
}

async fn a_gate_removed_by_hand_is_tidied_up_after_however_soon_the_pod_is_bound(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "new").await?;
    // Each is a race between refgate's patch and the scheduler's binding, so there are several.
    let names = ["a", "b", "c", "d", "e"];
    for name in names {
        hold_runnable(&ns, name, reader("s", Via::Env)).await?;
        remove_gate(&ns, name).await?;
    }
    for name in names {
        assert_eq!(ns.saw(name).await?, "new");
        await_released_by_hand(&ns, name).await?;
    }
    Ok(())
}

/// Holds that ended while no replica ran are tidied up after.
pub async fn across(cluster: &Cluster, outage: Outage) -> Result<()> {
    let running = released_by_hand(cluster, outage.clone(), keeper("s"), "Running");
    let finished = released_by_hand(cluster, outage.clone(), reader("s", Via::Env), "Succeeded");
    let left_false_unscheduled = left_false(cluster, outage.clone(), parked("s", Via::Env), "Pending");
    let left_false_running = left_false(cluster, outage, keeper("s"), "Running");
    side_by_side![running, finished, left_false_unscheduled, left_false_running]
}

async fn await_phase(ns: &Namespace, phase: &str) -> Result<()> {
    ns.await_pod("p", phase, |pod| (pod["status"]["phase"] == phase).then_some(())).await
}

async fn released_by_hand(cluster: &Cluster, mut outage: Outage, spec: Value, phase: &str) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "new").await?;
    hold_runnable(&ns, "p", spec).await?;
    outage.begun().await?;
    remove_gate(&ns, "p").await?;
    await_phase(&ns, phase).await?;
    outage.over().await?;
    await_released_by_hand(&ns, "p").await
}

/// Leaves a Pod as a replica does that dies between the release and the write of the condition.
async fn left_false(cluster: &Cluster, mut outage: Outage, spec: Value, phase: &str) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.pod("p", spec).await?;
    ns.held_for("p", "does not exist").await?;
    outage.begun().await?;
    let record = json!({"v": 1, "objects": {"secret/s": pin(&ns.secret("s", "new").await?)}});
    let metadata = json!({"labels": {HELD: null}, "annotations": {CONFIRMED: record.to_string()}});
    let pod = ns.patch("pods", "p", json!({"metadata": metadata, "spec": {"schedulingGates": null}})).await?;
    ensure!(condition(&pod)["status"] == "False", "the condition was closed too soon to show anything");
    await_phase(&ns, phase).await?;
    outage.over().await?;
    await_tidy(&ns, "p").await.map(drop)
}
