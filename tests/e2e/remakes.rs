//! Pods that refgate itself has made unable to start, and the few that it may delete for that.

use crate::{
    broken::{annotated, recast, serving},
    producers::let_go,
    security::as_refgate,
    stale::with_stale_node,
    support::*,
};
use anyhow::{Result, ensure};
use harness::{
    Answer, Cluster, Intercept, Namespace, SYSTEM, Via, condition, deployment, is_gated, keeper, merged, parked,
    reader, until,
};
use serde_json::{Value, json};

tests! {
    Api:
        a_pod_whose_release_is_invalid_is_made_again_unless_nothing_would_replace_it;
    Nodes:
        the_held_pod_of_a_revision_that_its_stateful_set_has_abandoned_is_made_again,
        a_steered_pod_that_stays_unschedulable_is_made_again_once_the_node_is_clean,
        a_pod_whose_steering_is_refused_goes_without_it_and_is_unconfirmed,
        refgates_token_can_delete_no_other_pod;
    Alone:
        a_ledger_that_cannot_be_read_strands_no_pod;
}

const POD_UPDATES: Intercept = Intercept { resource: "pods", webhooks: 1, timeout_seconds: 10 };

async fn a_pod_whose_release_is_invalid_is_made_again_unless_nothing_would_replace_it(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let spec = parked("s", Via::Env);
    ns.apply("test", &deployment(1, spec.clone())).await?;
    ns.pod("bare", spec.clone()).await?;
    // It has a backoffLimit of 0, so it would fail.
    ns.job("job", json!({}), spec).await?.json()?;
    let first = ns.pod_of(1).await?;
    for name in [&first, "bare", "job"] {
        ns.held_for(name, "does not exist").await?;
    }
    let injecting =
        |_: &Value| json!([{"op": "add", "path": "/spec/containers/0/env/-", "value": {"name": "A", "value": "b"}}]);
    let _webhook = cluster.intercept(&[&ns], POD_UPDATES, Answer::Mutate(injecting)).await?;
    ns.secret("s", "new").await?;

    assert_has(ns.event("web", "PodDeleted").await?, &["Warning", "Deployment", &first, "invalid"]);
    ns.another_pod_of(1, &[&first]).await?;
    stays("the Pod is held", async || Ok(harness::is_gated(&ns.get("pods", "bare").await?))).await?;
    let pods = ns.list("pods").await?;
    assert!(pods.iter().any(|pod| text(&pod["metadata"]["name"]).starts_with("job-") && is_gated(pod)), "{pods:?}");
    until("advice that works", async || {
        let said = cluster.refgate(&format!("explain pod/bare -n {}", ns.name)).await?.success()?;
        Ok(said.contains("and create it again from its manifest").then_some(()))
    })
    .await
}

async fn the_held_pod_of_a_revision_that_its_stateful_set_has_abandoned_is_made_again(cluster: &Cluster) -> Result<()> {
    let unmigrated = annotated(deployment(2, keeper("s")), json!({WAIT_FOR: "job/migrate condition=Complete"}));
    let play = async |broken: Value| {
        let ns = cluster.gated().await?;
        ns.secret("s", "old").await?;
        let good = recast(deployment(1, keeper("s")), "StatefulSet", json!({}));
        ns.apply("test", &good).await?;
        serving(&ns, 1, 1).await?;
        ns.apply("test", &recast(broken, "StatefulSet", json!({}))).await?;
        ns.held_for("web-0", "does not exist").await?;
        ns.apply("test", &good).await?;
        assert_has(ns.event("web", "PodDeleted").await?, &["StatefulSet", "web-0"]);
        assert!(!is_unconfirmed(&serving(&ns, 1, 1).await?[0]));
        ns.delete("statefulsets", "web").await.map(drop)
    };
    let (migration, typo) = (play(unmigrated), play(deployment(2, keeper("typo"))));
    side_by_side![migration, typo]
}

/// A Pod that only the scheduler knows not to fit on node-1.
async fn kept_off_node_1(ns: &Namespace) -> Result<Value> {
    let obstacle = merged(keeper("absent"), json!({"nodeName": "node-1", "volumes": [{"name": "s", "emptyDir": {}}]}));
    ns.create("pods", "obstacle", json!({"metadata": {"labels": {"role": "obstacle"}}, "spec": obstacle})).await?;
    let apart =
        json!([{"labelSelector": {"matchLabels": {"role": "obstacle"}}, "topologyKey": "kubernetes.io/hostname"}]);
    Ok(merged(
        keeper("s"),
        json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}),
    ))
}

async fn a_steered_pod_that_stays_unschedulable_is_made_again_once_the_node_is_clean(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, true).await?;
    ns.apply("test", &deployment(1, kept_off_node_1(&ns).await?)).await?;
    let steered = ns.pod_of(1).await?;
    ns.event(&steered, "UnschedulableAfterSteering").await?;
    ensure!(ns.events("web").await?.iter().all(|event| event["reason"] != "PodDeleted"), "node-0 is still stale");
    ns.delete("pods", "holder").await?;
    assert_has(ns.event("web", "PodDeleted").await?, &[&steered, "node-0"]);
    assert_eq!(printed(&ns, &serving(&ns, 1, 1).await?[0]).await?, "new");
    ns.delete("deployments", "web").await?;
    ns.delete("pods", "obstacle").await.map(drop)
}

async fn a_pod_whose_steering_is_refused_goes_without_it_and_is_unconfirmed(cluster: &Cluster) -> Result<()> {
    let ns = with_stale_node(cluster, true).await?;
    // Steering adds the field, and the API lets no update have it otherwise.
    let spoiling = |pod: &Value| match pod["spec"]["affinity"] {
        Value::Null => json!([]),
        _ => json!([{"op": "add", "path": "/spec/hostname", "value": "refused"}]),
    };
    let _webhook = cluster.intercept(&[&ns], POD_UPDATES, Answer::Mutate(spoiling)).await?;
    ns.pod("p", reader("s", Via::Env)).await?;
    assert_has(let_go(&ns, "p", "StaleCopyPossible").await?, &["node-0"]);
    let pod = ns.get("pods", "p").await?;
    assert!(is_unconfirmed(&pod) && pod["spec"]["affinity"].is_null());
    assert_has(ns.event("p", "Released").await?, &["Warning", "was refused"]);
    Ok(())
}

async fn refgates_token_can_delete_no_other_pod(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let uid = ns.secret("s", "value").await?["metadata"]["uid"].take();
    let owned = |controller| json!({"ownerReferences": [{"apiVersion": "v1", "kind": "Secret", "name": "s", "uid": uid, "controller": controller}]});
    let elsewhere = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "absent", "operator": "Exists"}]}]});
    let with_affinity =
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": elsewhere}}});
    let cases = [
        ("held", owned(true), parked("absent", Via::Env), true),
        ("bare", json!({}), parked("absent", Via::Env), false),
        ("merely-owned", owned(false), parked("absent", Via::Env), false),
        ("unschedulable", owned(true), merged(reader("s", Via::Env), with_affinity), false),
        ("running", owned(true), keeper("s"), false),
    ];
    for (name, metadata, spec, is_allowed) in cases {
        ns.create("pods", name, json!({"metadata": metadata, "spec": spec})).await?;
        ns.await_pod(name, "a verdict", |pod| {
            (!is_gated(pod) || condition(pod)["reason"] == "ObjectMissing").then_some(())
        })
        .await?;
        let response =
            as_refgate(cluster).call("DELETE", &(ns.path("pods", name) + "?dryRun=All"), &Value::Null).await?;
        let is_refused = response.text().contains("refgate may delete no Pod");
        ensure!(if is_allowed { response.status == 200 } else { is_refused }, "{name}: {}", response.text());
    }
    let all = as_refgate(cluster).call("DELETE", &ns.path("pods", ""), &Value::Null).await?;
    assert_eq!(all.status, 403);
    ns.delete("pods", "running").await.map(drop)
}

async fn a_ledger_that_cannot_be_read_strands_no_pod(cluster: &Cluster) -> Result<()> {
    let path = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{SYSTEM}/roles/refgate");
    let ns = cluster.gated().await?;
    ns.secret("s", "value").await?;
    cluster.upgrade(&[&format!("rbac.namespaces={{{}}}", ns.name)]).await?;
    let mut role = cluster.api.get(&path).await?;
    role["rules"][0]["resourceNames"] = json!(["refgate-audit"]);
    role["metadata"]["managedFields"] = Value::Null;
    // Under Helm's own name, or the next upgrade would conflict instead of putting the rule back.
    let query = format!("{path}?fieldManager=helm&force=true");
    cluster.api.send("PATCH", &query, "application/apply-patch+yaml", role.to_string()).await?.json()?;
    cluster.restart_replicas().await?;

    ns.annotated_pod("p", json!({TIMEOUT: "5s"}), parked("s", Via::Env)).await?;
    ns.held_for("p", "refgate-ledger").await?;
    assert_has(let_go(&ns, "p", "TimedOut").await?, &["cannot look for nodes with a stale copy"]);
    Ok(())
}
