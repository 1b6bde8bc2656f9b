//! `refgate explain`.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Namespace, Via, merged, parked, reader, until};
use serde_json::{Value, json};

tests! {
    Api:
        several_objects_are_explained_although_one_is_missing,
        it_suggests_near_names_and_keys,
        it_recognises_a_hook_that_waits_for_the_rest_of_its_release,
        it_shows_what_has_changed_since_a_release,
        it_takes_every_kind_of_workload,
        it_is_useful_to_someone_who_may_not_read_secrets;
    Nodes:
        it_tells_a_missing_object_from_a_node_that_may_not_read_it;
}

async fn explain(cluster: &Cluster, ns: &Namespace, arguments: &str) -> Result<String> {
    cluster.refgate(&format!("explain {arguments} -n {}", ns.name)).await?.success()
}

async fn it_suggests_near_names_and_keys(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.create("secrets", "db", json!({"stringData": {"k": "x"}})).await?;
    ns.create("configmaps", "settings", json!({})).await?;
    let mut spec = parked("db", Via::Env);
    spec["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": "setings"}}, {"secretRef": {"name": "settings"}}]);
    ns.pod("p", spec).await?;
    ns.held_for("p", "db").await?;
    let said = explain(cluster, &ns, "pod/p").await?;
    assert_has(
        &said,
        &[
            ": held for ",
            r#"did you mean the key "k"?"#,
            r#"did you mean "settings"?"#,
            "did you mean the ConfigMap of that name?",
        ],
    );
    assert_has(
        &said,
        &[
            "├─ secret/db",
            r#"used by    container "c", env K, key "K""#,
            "stored     version",
            "cache      ",
            "refgate release pod/p",
        ],
    );
    Ok(())
}

async fn it_recognises_a_hook_that_waits_for_the_rest_of_its_release(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.job("helm", json!({"annotations": {"helm.sh/hook": "pre-install"}}), parked("s", Via::Env)).await?;
    ns.job("argo", json!({"annotations": {"argocd.argoproj.io/hook": "PreSync"}}), parked("s", Via::Env)).await?;
    assert_has(explain(cluster, &ns, "job/argo").await?, &["an Argo CD PreSync hook"]);
    let pod = ns.await_pod("helm", "a Pod", |pod| Some(text(&pod["metadata"]["name"]).to_owned())).await?;
    assert_has(explain(cluster, &ns, &pod).await?, &["a Helm pre-install hook"]);
    Ok(())
}

async fn it_shows_what_has_changed_since_a_release(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    satisfy(&ns, "p").await?;
    let since = async || {
        anyhow::Ok(serde_json::from_str::<Value>(&explain(cluster, &ns, "p -o json").await?)?["references"][0]["confirmed"]["since"].take())
    };
    assert_eq!(since().await?, "unchanged");
    ns.patch("secrets", "p", json!({"stringData": {"K": "newer"}})).await?;
    assert_has(explain(cluster, &ns, "p").await?, &["confirmed and released", "updated since", "restart the Pod"]);
    ns.delete("secrets", "p").await?;
    assert_eq!(since().await?, "deleted");
    ns.secret("p", "again").await?;
    assert_eq!(since().await?, "recreated");
    Ok(())
}

async fn it_takes_every_kind_of_workload(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let pod = merged(parked("s", Via::Env), json!({"restartPolicy": "Always"}));
    for plural in ["deployments", "statefulsets", "daemonsets"] {
        workload(&ns, plural, plural, pod.clone(), json!({})).await?;
    }
    ns.create("cronjobs", "c", json!({"spec": {"suspend": true, "schedule": "@daily", "jobTemplate": {"spec": {"template": {"spec": parked("s", Via::Env)}}}}})).await?;
    ns.held_for("deployments", "s").await.and(ns.held_for("statefulsets", "s").await)?;
    for (target, summary) in [
        ("deploy/deployments", "1 Pod held"),
        ("sts statefulsets", "1 Pod held"),
        ("ds/daemonsets", "no Pod is held"),
        ("cronjob/c", "no Pod is held"),
    ] {
        assert_has(explain(cluster, &ns, target).await?, &[summary, r#"Secret "s" does not exist"#]);
    }
    Ok(())
}

async fn it_is_useful_to_someone_who_may_not_read_secrets(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    shell(cluster, &ns, "kubectl create role r --verb=get,list --resource=pods").await?.success()?;
    shell(cluster, &ns, &format!("kubectl create rolebinding r --role=r --serviceaccount={}:default", ns.name))
        .await?
        .success()?;
    let token = shell(cluster, &ns, "kubectl create token default").await?.success()?;
    let kubeconfig =
        cluster.write(&ns.name, cluster.kubeconfig(cluster.api.address, json!({"token": token.trim()})).to_string())?;
    let flags = format!("-n {} --kubeconfig {}", ns.name, kubeconfig.display());
    assert_has(cluster.refgate(&format!("status {flags}")).await?.success()?, &[r#"Secret "p" does not exist"#]);
    let explained = cluster.refgate(&format!("explain p {flags}")).await?.success()?;
    assert_has(
        explained,
        &["you cannot read it", r#"refgate reports: Secret "p" does not exist (container "c", env K)"#],
    );
    Ok(())
}

async fn it_tells_a_missing_object_from_a_node_that_may_not_read_it(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.pod("p", merged(reader("s", Via::Volume), json!({"nodeName": "node-0"}))).await?;
    ns.event("p", "FailedMount").await?;
    assert_has(explain(cluster, &ns, "p").await?, &["node       may read it", "because it is missing"]);

    // The authorizer's delay cannot be staged. It knows as little of an object that only wait-for names.
    ns.secret("unlinked", "new").await?;
    ns.patch("pods", "p", json!({"metadata": {"annotations": {WAIT_FOR: "secret/unlinked"}}})).await?;
    until("the diagnosis", async || {
        Ok(explain(cluster, &ns, "p").await?.contains("the node authorizer has not caught up").then_some(()))
    })
    .await
}

async fn several_objects_are_explained_although_one_is_missing(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    tokio::try_join!(hold(&ns, "a"), hold(&ns, "b"))?;
    let explain = async |arguments| cluster.refgate(&format!("explain {arguments} -n {}", ns.name)).await;
    assert_has(explain("pod/a pod/b").await?.success()?, &["pod/a in", "pod/b in"]);
    let partly = explain("pod a absent b -o json").await?;
    let explained: Vec<serde_json::Value> = serde_json::from_str(&partly.stdout)?;
    assert_eq!(Vec::from_iter(explained.iter().map(|it| text(&it["name"]))), ["a", "b"]);
    assert_eq!(partly.code, Some(2));
    assert_has(partly.stderr, &["cannot read pod/absent"]);
    Ok(())
}
