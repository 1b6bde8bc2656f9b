//! Nodes that keep the old copy of a re-created immutable object.

use crate::support::*;
use anyhow::{Result, ensure};
use harness::{Cluster, Namespace, Via, condition, is_gated, keeper, merged, on, reader};
use serde_json::{Value, json};

tests! {
    Nodes:
        a_pod_is_steered_off_a_stale_node_within_its_own_affinity,
        a_pod_that_waited_for_the_new_object_is_steered_too,
        where_only_a_stale_node_fits_every_pod_that_keeps_it_stale_must_go,
        a_pod_that_was_force_deleted_a_moment_ago_still_counts,
        a_daemon_set_rolls_without_help,
        a_volume_that_is_tied_to_a_stale_node_holds_the_pod,
        a_pod_pinned_to_a_stale_node_that_is_being_drained_is_held_and_not_steered,
        a_steered_pod_that_stays_unschedulable_is_told_why,
        a_debug_container_that_has_ended_keeps_its_node_stale,
        nothing_is_steered_where_no_node_is_stale;
    Alone:
        a_pod_that_waits_for_a_clean_node_is_woken_by_one_and_not_polled,
        pods_that_predate_refgate_count_after_a_restart,
        the_chart_can_turn_avoiding_into_a_warning_or_off;
}

/// Runs `holder` on node-0, and returns once the clock has left the second in which it started.
async fn run_holder(ns: &Namespace, labels: Value) -> Result<()> {
    ns.create("pods", "holder", json!({"metadata": {"labels": labels}, "spec": on("node-0", keeper("s"))})).await?;
    ns.running("holder").await?;
    next_second().await
}

async fn recreate(ns: &Namespace, immutable: bool) -> Result<Value> {
    ns.delete("secrets", "s").await?;
    ns.create("secrets", "s", json!({"immutable": immutable.then_some(true), "stringData": {"K": "new"}})).await
}

/// A namespace in which node-0 holds the old copy of Secret `s`.
pub async fn with_stale_node(cluster: &Cluster, immutable: bool) -> Result<Namespace> {
    let ns = cluster.gated().await?;
    make_node_0_stale(&ns, immutable).await?;
    Ok(ns)
}

pub async fn make_node_0_stale(ns: &Namespace, immutable: bool) -> Result<()> {
    immutable_secret(ns, "s", "old").await?;
    run_holder(ns, json!({})).await?;
    recreate(ns, immutable).await.map(drop)
}

fn preferring_node_0() -> Value {
    let on = |names: &[&str]| json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]});
    let affinity = json!({
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": on(&["node-0"])}],
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on(&["node-0"]), {}, on(&["node-0", "node-1"])]},
    });
    merged(reader("s", Via::Volume), json!({"affinity": {"nodeAffinity": affinity}}))
}

async fn a_pod_is_steered_off_a_stale_node_within_its_own_affinity(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, false).await?;
    ns.create(
        "pods",
        "control",
        json!({"metadata": {"labels": {SKIP: "true"}}, "spec": on("node-0", reader("s", Via::Volume))}),
    )
    .await?;
    ns.pod("p", preferring_node_0()).await?;
    assert_eq!([ns.saw("control").await?, ns.saw("p").await?], ["old", "new"]);
    assert_has(ns.event("p", "AvoidingStaleNodes").await?, &["node-0"]);
    Ok(())
}

async fn a_pod_that_waited_for_the_new_object_is_steered_too(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    immutable_secret(&ns, "s", "old").await?;
    run_holder(&ns, json!({})).await?;
    ns.delete("secrets", "s").await?;
    ns.pod("p", preferring_node_0()).await?;
    ns.held_for("p", "does not exist").await?;
    ns.secret("s", "new").await?;
    assert_eq!(ns.saw("p").await?, "new");
    assert_has(ns.event("p", "AvoidingStaleNodes").await?, &["node-0"]);
    Ok(())
}

async fn where_only_a_stale_node_fits_every_pod_that_keeps_it_stale_must_go(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, true).await?;
    ns.create("pods", "lander", json!({"metadata": {"labels": {SKIP: "true"}}, "spec": on("node-0", keeper("s"))}))
        .await?;
    ns.running("lander").await?;
    ns.annotated_pod("p", json!({TIMEOUT: "3s"}), on("node-0", reader("s", Via::Volume))).await?;
    ns.held_for("p", &format!("kubectl delete pod -n {} holder lander", ns.name)).await?;
    ns.event("p", "StillHeld").await?;
    ns.delete("pods", "holder").await?;
    ns.held_for("p", &format!("-n {} lander", ns.name)).await?;
    ns.stays_held("p").await?;
    ns.delete("pods", "lander").await?;
    assert_eq!(ns.saw("p").await?, "new");
    Ok(())
}

async fn a_pod_that_was_force_deleted_a_moment_ago_still_counts(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, true).await?;
    ns.delete("pods", "holder").await?;
    ns.job("j", json!({}), on("node-0", reader("s", Via::Volume))).await?;
    ns.held_for("j", "node-0 to let go").await?;
    assert_eq!(ns.saw("j").await?, "new");
    Ok(())
}

async fn a_debug_container_that_has_ended_keeps_its_node_stale(cluster: &Cluster) -> Result<()> {
    let ns = watched(cluster).await?;
    immutable_secret(&ns, "s", "old").await?;
    ns.pod("target", on("node-0", keeper("watched"))).await?;
    ns.running("target").await?;
    let debugger = json!({"name": "debug", "image": harness::BUSYBOX, "command": ["true"], "envFrom": [{"secretRef": {"name": "s"}}]});
    ns.patch("pods", "target/ephemeralcontainers", json!({"spec": {"ephemeralContainers": [debugger]}})).await?;
    let has_ended = |pod: &Value| pod.pointer("/status/ephemeralContainerStatuses/0/state/terminated").map(drop);
    ns.await_pod("target", "its debugger to end", has_ended).await?;
    recreate(&ns, true).await?;
    ns.pod("p", preferring_node_0()).await?;
    assert_eq!(ns.saw("p").await?, "new");
    assert_has(ns.event("p", "AvoidingStaleNodes").await?, &["node-0"]);
    Ok(())
}

async fn a_pod_that_waits_for_a_clean_node_is_woken_by_one_and_not_polled(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, false).await?;
    let join_pool = async |node: &str| {
        cluster.api.patch(&format!("/api/v1/nodes/{node}"), json!({"metadata": {"labels": {&ns.name: "pool"}}})).await
    };
    join_pool("node-0").await?;
    ns.pod("p", merged(reader("s", Via::Env), json!({"nodeSelector": {&ns.name: "pool"}}))).await?;
    ns.held_for("p", "every node that fits (node-0)").await?;
    stays("the Pod is held", async || Ok(harness::is_gated(&ns.get("pods", "p").await?))).await?;
    let reads =
        async || anyhow::Ok(cluster.metrics().await?.sum("refgate_api_requests_total", &["operation=\"read\""]));
    let before = reads().await?;
    // Longer than the longest pause between two tries.
    harness::throughout(std::time::Duration::from_secs(8), "nothing is read", async || Ok(reads().await? == before))
        .await?;
    join_pool("node-1").await?;
    assert_eq!(ns.saw("p").await?, "new");
    Ok(())
}

async fn a_daemon_set_rolls_without_help(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    immutable_secret(&ns, "s", "old").await?;
    let rolling = json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 2}}});
    workload(&ns, "daemonsets", "d", merged(keeper("s"), json!({"terminationGracePeriodSeconds": 1})), rolling).await?;
    all_print(&ns, 2, "old").await?;
    recreate(&ns, true).await?;
    shell(cluster, &ns, "kubectl rollout restart daemonset/d").await?.success()?;
    all_print(&ns, 2, "new").await
}

async fn a_volume_that_is_tied_to_a_stale_node_holds_the_pod(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, true).await?;
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-0"]}]});
    let (size, modes) = (json!({"storage": "1Mi"}), json!(["ReadWriteOnce"]));
    let volume = json!({"capacity": size, "accessModes": modes, "local": {"path": "/run"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}});
    cluster.api.post("/api/v1/persistentvolumes", json!({"metadata": {"name": ns.name}, "spec": volume})).await?;
    ns.create(
        "persistentvolumeclaims",
        "c",
        json!({"spec": {"volumeName": ns.name, "accessModes": modes, "resources": {"requests": size}}}),
    )
    .await?;
    ns.pod(
        "p",
        merged(reader("s", Via::Env), json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]})),
    )
    .await?;
    ns.held_for("p", "every node that fits (node-0)").await.map(drop)
}

async fn a_pod_pinned_to_a_stale_node_that_is_being_drained_is_held_and_not_steered(cluster: &Cluster) -> Result<()> {
    // The node has no kubelet, because such a taint on a real one would disturb the other tests.
    let ns = cluster.gated().await?;
    let node = ns.name.as_str();
    let metadata = json!({"name": node, "labels": {"kubernetes.io/hostname": node}});
    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "value": "1", "effect": "NoSchedule"});
    cluster.api.post("/api/v1/nodes", json!({"metadata": metadata, "spec": {"taints": [taint]}})).await?;
    let outcome = async {
        immutable_secret(&ns, "s", "old").await?;
        ns.pod("holder", on(node, keeper("s"))).await?;
        ns.released("holder").await?;
        let binding = json!({"metadata": {"name": "holder"}, "target": {"kind": "Node", "name": node}});
        ns.api.post(&(ns.path("pods", "holder") + "/binding"), binding).await?;
        let pod = ns.get("pods", "holder").await?;
        let state = json!({"running": {"startedAt": pod["metadata"]["creationTimestamp"]}});
        let container = json!({"name": pod["spec"]["containers"][0]["name"], "ready": true, "state": state});
        let status = json!({"phase": "Running", "containerStatuses": [container]});
        ns.api.patch(&(ns.path("pods", "holder") + "/status"), json!({"status": status})).await?;
        next_second().await?;
        recreate(&ns, true).await?;

        // This is how a DaemonSet pins its Pods.
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
        let by_name = merged(reader("s", Via::Volume), json!({"affinity": {"nodeAffinity": required}}));
        let pods = [("by-name", by_name), ("by-hostname", on(node, reader("s", Via::Volume)))];
        for (name, spec) in &pods {
            ns.pod(name, spec.clone()).await?;
            let pod = ns
                .await_pod(name, "a verdict", |pod| (!condition(pod).is_null() || !is_gated(pod)).then(|| pod.clone()));
            let pod = pod.await?;
            ensure!(is_gated(&pod), "{name} was released with the affinity {}", pod["spec"]["affinity"]);
            ns.held_for(name, &format!("kubectl delete pod -n {} holder", ns.name)).await?;
        }
        ns.delete("pods", "holder").await?;
        for (name, spec) in &pods {
            ensure!(ns.released(name).await?["spec"]["affinity"] == spec["affinity"], "{name} was steered");
        }
        Ok(())
    };
    let outcome = outcome.await;
    cluster.api.delete(&format!("/api/v1/nodes/{node}")).await.and(outcome)
}

async fn a_steered_pod_that_stays_unschedulable_is_told_why(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, true).await?;
    let mut spec = reader("s", Via::Env);
    spec["containers"][0]["resources"] = json!({"requests": {"cpu": "1000"}});
    ns.pod("p", spec).await?;
    assert_has(ns.event("p", "UnschedulableAfterSteering").await?, &["Warning", "node-0", "delete the Pod"]);
    // That Event expires, so the command must not depend on it.
    ns.delete("events", "").await?;
    assert_has(
        cluster.refgate(&format!("explain pod/p -n {}", ns.name)).await?.stdout,
        &["refgate keeps it off node-0"],
    );
    Ok(())
}

async fn nothing_is_steered_where_no_node_is_stale(cluster: &Cluster) -> Result<()> {
    warmed_up(cluster).await?;
    let is_left_alone = async |ns: &Namespace| {
        left_alone(ns, "p", on("node-0", reader("s", Via::Volume))).await?;
        assert_eq!(ns.saw("p").await?, "new");
        anyhow::Ok(())
    };
    let unchanged = async {
        let ns = watched(cluster).await?;
        immutable_secret(&ns, "s", "new").await?;
        run_holder(&ns, json!({SKIP: "true"})).await?;
        is_left_alone(&ns).await
    };
    let was_mutable = async {
        let ns = watched(cluster).await?;
        ns.secret("s", "old").await?;
        run_holder(&ns, json!({SKIP: "true"})).await?;
        recreate(&ns, true).await?;
        is_left_alone(&ns).await
    };
    let finished = async {
        let ns = watched(cluster).await?;
        immutable_secret(&ns, "s", "old").await?;
        ns.pod("done", on("node-0", reader("s", Via::Volume))).await?;
        ns.await_pod("done", "it to finish", |pod| (pod["status"]["phase"] == "Succeeded").then_some(())).await?;
        recreate(&ns, true).await?;
        // For a moment after a Pod has finished, its kubelet still has the old copy.
        ns.pod("at-once", on("node-0", reader("s", Via::Volume))).await?;
        assert_eq!(ns.saw("at-once").await?, "new");
        is_left_alone(&ns).await
    };
    side_by_side![unchanged, was_mutable, finished]
}

async fn pods_that_predate_refgate_count_after_a_restart(cluster: &Cluster) -> Result<()> {
    cluster.scale(0).await?;
    let ns = with_stale_node(cluster, false).await?;
    assert!(record(&ns.get("pods", "holder").await?).is_err());
    cluster.scale(2).await?;
    ns.pod("pinned", on("node-0", reader("s", Via::Volume))).await?;
    ns.pod("free", preferring_node_0()).await?;
    assert_eq!(ns.saw("free").await?, "new");
    // Nothing shows that the old object was immutable, so the node is only in doubt.
    assert_eq!(ns.event("pinned", "StaleCopyPossible").await?["type"], "Warning");
    assert!(is_unconfirmed(&ns.released("pinned").await?));
    Ok(())
}

async fn the_chart_can_turn_avoiding_into_a_warning_or_off(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, true).await?;
    cluster.upgrade(&["gate.staleNodes=warn"]).await?;
    ns.pod("warned", on("node-0", reader("s", Via::Volume))).await?;
    assert_has(ns.event("warned", "StaleCopyPossible").await?, &["Warning", "node-0"]);
    assert!(ns.released("warned").await?["spec"]["affinity"].is_null());
    cluster.upgrade(&["gate.staleNodes=off"]).await?;
    let response = ns.dry_run(json!({"spec": on("node-0", reader("s", Via::Volume))})).await?;
    assert!(!is_gated(&response.json()?) && response.warnings.is_empty());
    Ok(())
}
