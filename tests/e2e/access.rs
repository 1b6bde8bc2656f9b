//! The install with `rbac.namespaces`, which has Roles and no access to the whole cluster.

use crate::{chart, fallback, producers, stale, support::*};
use anyhow::{Result, ensure};
use harness::{Cluster, Kind, Namespace, Producer, SYSTEM, Via, is_gated, parked, reader, run, until};
use serde_json::json;
use std::time::Duration;

tests! {
    Alone:
        with_roles_alone_everything_works_in_the_listed_namespaces_and_nothing_outside,
        taking_a_namespace_off_the_list_strands_nothing;
}

pub async fn list(cluster: &Cluster, namespaces: &[&Namespace], more: &[&str]) -> Result<()> {
    let names = Vec::from_iter(namespaces.iter().map(|ns| ns.name.as_str())).join(",");
    cluster
        .upgrade(&[&[&format!("rbac.namespaces={{{names}}}"), "strategy.rollingUpdate.maxSurge=2"], more].concat())
        .await
}

async fn may(cluster: &Cluster, verb: &str, resource: &str, namespace: &str) -> Result<bool> {
    let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
    let action = json!({"verb": verb, "group": group, "resource": resource, "namespace": namespace});
    let review =
        json!({"spec": {"user": format!("system:serviceaccount:{SYSTEM}:refgate"), "resourceAttributes": action}});
    Ok(cluster.api.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", review).await?["status"]["allowed"]
        == true)
}

async fn helm(cluster: &Cluster, arguments: &[&str]) -> Result<String> {
    run(cluster.helm()?.args(arguments).args(["-n", SYSTEM, "--timeout=120s"]), b"").await?.success()
}

async fn with_roles_alone_everything_works_in_the_listed_namespaces_and_nothing_outside(
    cluster: &Cluster,
) -> Result<()> {
    let (ns, broken, unlisted) = (producers::covered(cluster).await?, cluster.gated().await?, cluster.gated().await?);
    list(cluster, &[&ns, &broken], fallback::if_served()?).await?;
    for resource in
        ["secrets", "configmaps", "pods", "jobs.batch", "deployments.apps", "externalsecrets.external-secrets.io"]
    {
        assert!(may(cluster, "list", resource, &ns.name).await?, "{resource}");
        for (verb, outside) in ["get", "list", "watch", "patch"]
            .into_iter()
            .flat_map(|verb| ["", &unlisted.name, SYSTEM].map(|name| (verb, name)))
        {
            assert!(!may(cluster, verb, resource, outside).await?, "{verb} {resource} in {outside:?}");
        }
    }
    ensure_no_warnings(cluster).await?;
    let response = unlisted.dry_run(json!({"spec": parked("s", Via::Env)})).await?;
    assert!(!is_gated(&response.json()?) && response.warnings.is_empty());
    doctor_says(cluster, "", &["not in rbac.namespaces", "ok       permissions", "ok       coverage"]).await?;
    let policy = cluster.api.get("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/refgate").await?;
    assert_has(&policy["spec"]["matchConstraints"]["namespaceSelector"], &[&ns.name, &broken.name]);

    cluster.pause_cache();
    ns.secret("lagging", "new").await?;
    ns.pod("lagging", reader("lagging", Via::OptionalVolume)).await?;
    ns.held_for("lagging", "cache of API server").await?;
    cluster.set_lag(Duration::ZERO);
    assert_eq!(ns.saw("lagging").await?, "new");

    let missing_grant = async {
        hold(&broken, "before").await?;
        let mut binding = broken.get("rolebindings", "refgate").await?;
        broken.delete("rolebindings", "refgate").await?;
        await_gating(&broken, false).await?;
        assert_has(
            broken.dry_run(json!({"spec": parked("s", Via::Env)})).await?.warnings.concat(),
            &["admitted unchecked"],
        );
        assert_has(broken.event(&broken.name, "AccessMissing").await?, &["Warning", "get secrets"]);
        doctor_says(cluster, "", &["FAILED   permissions", &format!("in {}", broken.name)]).await?;
        hold(&ns, "meanwhile").await?;
        satisfy(&ns, "meanwhile").await?;
        broken.secret("before", "new").await?;
        binding["metadata"]["resourceVersion"].take();
        broken.api.post(&format!("{}?fieldManager=helm", broken.path("rolebindings", "")), binding).await?;
        broken.released("before").await.map(drop)
    };
    let producer = async {
        let producer = Producer::synced(Kind::ALL[0], &ns, "made", "old").await?;
        producer.apply("new").await?;
        ns.pod("made", producer.reader()).await?;
        ns.held_for("made", producers::PENDING).await?;
        producer.sync().await?;
        ensure!(ns.saw("made").await? == "new");
        Ok(())
    };
    let stale_node = async {
        stale::make_node_0_stale(&ns, true).await?;
        ns.pod("steered", reader("s", Via::Volume)).await?;
        ns.event("steered", "AvoidingStaleNodes").await?;
        ensure!(ns.saw("steered").await? == "new");
        Ok(())
    };
    let helm_test = async { helm(cluster, &["test", "refgate"]).await.map(drop) };
    side_by_side![missing_grant, producer, stale_node, helm_test]?;

    hold(&ns, "last").await?;
    chart::uninstall(cluster).await?;
    assert!(!is_gated(&ns.get("pods", "last").await?) && ns.list("roles").await?.is_empty());
    Ok(())
}

async fn taking_a_namespace_off_the_list_strands_nothing(cluster: &Cluster) -> Result<()> {
    let (kept, first, second) = (cluster.gated().await?, cluster.gated().await?, cluster.gated().await?);
    let is_let_go = async |ns: &Namespace, name: &str| {
        ensure!(!is_gated(&ns.get("pods", name).await?) && is_gated(&kept.get("pods", "p").await?), "{name}");
        until("no access to be left", async || Ok((!may(cluster, "patch", "pods", &ns.name).await?).then_some(())))
            .await
    };
    tokio::try_join!(hold(&kept, "p"), hold(&first, "everywhere"))?;
    list(cluster, &[&kept], &[]).await?;
    is_let_go(&first, "everywhere").await?;

    list(cluster, &[&kept, &second], &[]).await?;
    hold(&second, "rolledback").await?;
    helm(cluster, &["rollback", "refgate", "--wait"]).await?;
    is_let_go(&second, "rolledback").await?;

    list(cluster, &[&kept, &second], &[]).await?;
    hold(&second, "unlisted").await?;
    list(cluster, &[&kept], &[]).await?;
    is_let_go(&second, "unlisted").await?;
    satisfy(&kept, "p").await.map(drop)
}
