//! Pods that wait for the rest of an apply. The wait is made long, so that no test races it on a busy machine.

use crate::{installers::*, producers::*, rollouts::*, support::*};
use anyhow::Result;
use harness::{
    Answer, Cluster, Intercept, Kind, Producer, Via, deployment, from_config_map, keeper, merged, on, parked, run,
};
use jiff::Timestamp;
use serde_json::json;
use tokio::try_join;

tests! {
    Alone: new_pods_settle_while_their_installer_may_have_more_to_send;
}

const SETTLE_SECONDS: i64 = 20;

async fn new_pods_settle_while_their_installer_may_have_more_to_send(cluster: &Cluster) -> Result<()> {
    cluster.install_producers().await?;
    cluster.upgrade(&[&format!("rollouts.settle={SETTLE_SECONDS}s"), "strategy.rollingUpdate.maxSurge=2"]).await?;
    let producer = a_rollout_waits_for_the_producer_that_its_installer_sends_after_it(cluster);
    let only_pods = a_release_that_changes_only_the_pods_goes_on_without_a_warning_and_later_pods_do_not_wait(cluster);
    let hook = a_hook_never_waits_for_the_rest_of_the_apply(cluster);
    let directory = kubectl_apply_of_a_directory_gives_pods_the_config_map_that_sorts_after_them(cluster);
    let any_name = a_tool_is_an_installer_under_any_name_and_with_any_suffix(cluster);
    let restart = a_restart_in_mid_release_waits_for_the_rest_of_the_release(cluster);
    let unknown = a_replica_set_of_an_unknown_workload_settles(cluster);
    side_by_side![producer, only_pods, hook, directory, any_name, restart, unknown]
}

async fn a_rollout_waits_for_the_producer_that_its_installer_sends_after_it(cluster: &Cluster) -> Result<()> {
    let play = async |manager| {
        let ns = covered(cluster).await?;
        let producer = first_release(&ns, manager).await?;
        ns.apply(manager, &deployment(2, producer.parked())).await?;
        let name = ns.pod_of(2).await?;
        let pod = judged(&ns, &name).await?;
        producer.apply_as(manager, "new").await?;
        ensure_applying(&pod)?;
        held_as(&ns, &name, "ProducerPending", PENDING).await?;
        confirmed_with(&ns, &name, &producer.sync().await?).await?;
        Ok(())
    };
    let (argo_cd, flux, kubectl) = (play(ARGO), play("kustomize-controller"), play("kubectl"));
    side_by_side![argo_cd, flux, kubectl]
}

async fn a_release_that_changes_only_the_pods_goes_on_without_a_warning_and_later_pods_do_not_wait(
    cluster: &Cluster,
) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = first_release(&ns, ARGO).await?;
    // Not even this makes the wait for an apply any longer.
    let patient = json!({"spec": {"template": {"metadata": {"annotations": {ON_TIMEOUT: "hold"}}}}});
    ns.apply(ARGO, &merged(deployment(2, producer.parked()), patient)).await?;
    let name = ns.pod_of(2).await?;
    let pod = judged(&ns, &name).await?;
    ensure_applying(&pod)?;
    confirmed_with(&ns, &name, &ns.get("secrets", "s").await?).await?;

    next_second().await?;
    ns.api.patch(&(ns.path("deployments", "web") + "/scale"), json!({"spec": {"replicas": 3}})).await?;
    never_held(&ns, &ns.another_pod_of(2, &[&name]).await?).await?;
    shell(cluster, &ns, "kubectl rollout restart deployment/web").await?.success()?;
    let restarted = ns.await_pod("web", "a restarted Pod", |pod| {
        let is_new = pod["metadata"]["annotations"]["kubectl.kubernetes.io/restartedAt"].is_string();
        is_new.then(|| text(&pod["metadata"]["name"]).to_owned())
    });
    never_held(&ns, &restarted.await?).await?;
    Ok(())
}

async fn a_hook_never_waits_for_the_rest_of_the_apply(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let pod = parked("absent", Via::OptionalVolume);
    for (name, manager, hook) in [("argo", ARGO, "argocd.argoproj.io/hook"), ("helm", "helm", "helm.sh/hook")] {
        let metadata = json!({"name": name, "annotations": {hook: "any"}});
        let spec = json!({"template": {"spec": pod}});
        ns.apply(manager, &json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}))
            .await?;
        never_held(&ns, name).await?;
    }
    // The same absent, optional Secret does make a workload wait.
    ns.apply(ARGO, &deployment(1, pod)).await?;
    let pod = judged(&ns, "web").await?;
    ensure_applying(&pod)
}

async fn kubectl_apply_of_a_directory_gives_pods_the_config_map_that_sorts_after_them(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let mut spec = keeper("s");
    spec["volumes"] = json!([{"name": "s", "configMap": {"name": "s"}}]);
    let apply = async |revision, value: &str| {
        let config = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "s"}, "data": {"K": value}});
        let directory = cluster.chart(&ns, &[deployment(revision, spec.clone()), config])?.join("templates");
        run(cluster.kubectl()?.args(["apply", "-n", &ns.name, "-f"]).arg(directory), b"").await?.success()
    };
    apply(1, "old").await?;
    assert_eq!(prints(&ns, &ns.pod_of(1).await?).await?, "old");
    // The ConfigMap is kept back until refgate has judged the new Pod, so the race is always lost.
    let webhook = cluster.intercept(&[&ns], Intercept { resource: "configmaps", ..CRON_JOBS }, Answer::Hang).await?;
    next_second().await?;
    let (_, pod) = try_join!(apply(2, "new"), async {
        let pod = judged(&ns, &ns.pod_of(2).await?).await;
        webhook.set(Answer::Allow);
        pod
    })?;

    ensure_applying(&pod)?;
    assert_eq!(prints(&ns, text(&pod["metadata"]["name"])).await?, "new");
    Ok(())
}

async fn a_tool_is_an_installer_under_any_name_and_with_any_suffix(cluster: &Cluster) -> Result<()> {
    let play = async |of_data: &'static str, of_workload: &'static str| {
        let ns = cluster.gated().await?;
        ns.apply(of_data, &config("s", "old")).await?;
        next_second().await?;
        ns.apply(of_workload, &deployment(1, on("nowhere", from_config_map("s")))).await?;
        let pod = judged(&ns, "web").await?;
        let written = ns.apply(of_data, &config("s", "new")).await?;
        ensure_applying(&pod)?;
        confirmed_with(&ns, "web", &written).await
    };
    let pulumi = play("pulumi-kubernetes-0a1b2c3d", "pulumi-kubernetes-ffeeddcc");
    let kubectl = play("kubectl-client-side-apply", "kubectl");
    side_by_side![pulumi, kubectl]
}

async fn a_restart_in_mid_release_waits_for_the_rest_of_the_release(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = first_release(&ns, ARGO).await?;
    ns.apply(ARGO, &config("settings", "new")).await?;
    let mut spec = producer.parked();
    spec["volumes"] = json!([{"name": "settings", "configMap": {"name": "settings"}}]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "settings", "mountPath": "/settings"}]);
    ns.apply("Reloader", &deployment(2, spec)).await?;
    let name = ns.pod_of(2).await?;
    let pod = judged(&ns, &name).await?;
    producer.apply_as(ARGO, "new").await?;
    ensure_applying(&pod)?;
    held_as(&ns, &name, "ProducerPending", PENDING).await?;
    confirmed_with(&ns, &name, &producer.sync().await?).await
}

async fn a_replica_set_of_an_unknown_workload_settles(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let rollout = unknown_workload(cluster, &ns, "Rollout").await?;
    let producer = Producer::new(Kind::ExternalSecret, &ns, "s");
    producer.sync_from(&producer.apply_as(ARGO, "old").await?).await?;
    let sent = Timestamp::now().as_second();
    while Timestamp::now().as_second() < sent + SETTLE_SECONDS + 1 {
        next_second().await?;
    }
    ns.apply("rollouts-controller", &replica_set(&rollout, 1, producer.parked())).await?;
    let pod = judged(&ns, "web").await?;
    ensure_applying(&pod)
}
