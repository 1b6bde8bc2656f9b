//! Releases that go wrong: what stalls, what goes on, and what is told of it.

use crate::{producers::*, support::*};
use anyhow::{Result, ensure};
use harness::{
    Cluster, Kind, Namespace, Output, Producer, Via, condition, deployment, is_gated, keeper, merged, on, parked,
    reader, run, until,
};
use serde_json::{Value, json};

tests! {
    Api:
        a_run_of_an_unchanged_cron_job_goes_on_and_one_of_a_changed_cron_job_waits,
        a_pod_beside_another_gate_waits_for_a_missing_object_only_for_the_grace_period,
        a_correct_first_install_gets_no_warning,
        wait_gives_a_pipeline_its_verdict_and_needs_only_to_read;
    Nodes:
        a_deployment_stalls_past_the_timeout_and_goes_on_once_its_producer_is_repaired,
        a_stateful_set_stalls_on_one_pod_and_loses_no_second_one,
        a_daemon_set_stalls_on_one_node,
        a_revision_that_has_run_does_not_wait_for_a_migration_that_was_pruned,
        pods_that_had_to_be_let_go_are_reported_for_as_long_as_they_run;
    Alone:
        time_in_which_the_api_is_down_does_not_count,
        unconfirmed_pods_are_counted_and_status_says_when_no_replica_runs;
}

/// A workload of another kind with the same Pods.
pub fn recast(mut workload: Value, kind: &str, spec: Value) -> Value {
    workload["spec"].as_object_mut().map(|spec| spec.remove("strategy"));
    merged(workload, json!({"kind": kind, "spec": spec}))
}

pub fn annotated(workload: Value, annotations: Value) -> Value {
    merged(workload, json!({"spec": {"template": {"metadata": {"annotations": annotations}}}}))
}

/// Waits until this many Pods of the revision are ready, and returns them.
pub async fn serving(ns: &Namespace, revision: u32, count: usize) -> Result<Vec<Value>> {
    until(&format!("{count} ready Pods of revision {revision}"), async || {
        let mut pods = ns.list("pods").await?;
        pods.retain(|pod| {
            pod["metadata"]["labels"]["revision"] == revision.to_string().as_str()
                && pod["metadata"]["deletionTimestamp"].is_null()
                && pod["status"]["containerStatuses"][0]["ready"] == true
        });
        Ok((pods.len() == count).then_some(pods))
    })
    .await
}

/// Runs revision 1, and then releases revision 2 together with a change that the producer fails to sync.
async fn break_release(ns: &Namespace, pods: usize, workload: impl Fn(u32) -> Value) -> Result<Producer> {
    let producer = Producer::synced(Kind::ExternalSecret, ns, "s", "old").await?;
    ns.apply("test", &workload(1)).await?;
    serving(ns, 1, pods).await?;
    next_second().await?;
    producer.apply("new").await?;
    producer.fail().await?;
    ns.apply("test", &workload(2)).await?;
    Ok(producer)
}

/// Every limit is at most the timeout, so a Pod that is held past that is held without limit.
fn impatient(revision: u32) -> Value {
    annotated(deployment(revision, keeper("s")), json!({TIMEOUT: "3s"}))
}

async fn stalls(ns: &Namespace, name: &str) -> Result<()> {
    held_as(ns, name, "ProducerFailed", "Still held after the timeout").await.map(drop)
}

async fn refgate(cluster: &Cluster, ns: &Namespace, arguments: &str) -> Result<Output> {
    cluster.refgate(&format!("{arguments} -n {}", ns.name)).await
}

async fn a_deployment_stalls_past_the_timeout_and_goes_on_once_its_producer_is_repaired(
    cluster: &Cluster,
) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = break_release(&ns, 1, impatient).await?;
    stalls(&ns, &ns.pod_of(2).await?).await?;

    // Neither a later release nor the retry of this one gets past the same failure.
    ns.apply("test", &impatient(3)).await?;
    stalls(&ns, &ns.pod_of(3).await?).await?;
    ns.apply("test", &impatient(2)).await?;
    let retried = ns.pod_of(2).await?;
    stalls(&ns, &retried).await?;

    confirmed(&ns, &retried, producer.sync()).await?;
    assert_eq!(prints(&ns, &retried).await?, "new");
    ns.delete("deployments", "web").await.map(drop)
}

async fn confirmed(ns: &Namespace, name: &str, repair: impl Future<Output = Result<Value>>) -> Result<()> {
    let written = repair.await?;
    let pod = ns.released(name).await?;
    ensure!(record(&pod)?["objects"]["secret/s"] == pin(&written) && !is_unconfirmed(&pod), "{}", pod["metadata"]);
    Ok(())
}

async fn a_stateful_set_stalls_on_one_pod_and_loses_no_second_one(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    // The timeout also limits how long the old revision gets to bring a Pod back.
    let pods = |revision| annotated(deployment(revision, keeper("s")), json!({TIMEOUT: "20s"}));
    let producer =
        break_release(&ns, 3, |revision| recast(pods(revision), "StatefulSet", json!({"replicas": 3}))).await?;
    stalls(&ns, "web-2").await?;
    ns.delete("pods", "web-0").await?;
    let second = &serving(&ns, 2, 1).await?[0];
    assert!(second["metadata"]["name"] == "web-0" && is_unconfirmed(second));
    assert_eq!(record(second)?["unmet"], json!(["ProducerFailed secret/s"]));
    ns.stays_held("web-2").await?;
    confirmed(&ns, "web-2", producer.sync()).await?;
    ns.delete("statefulsets", "web").await.map(drop)
}

async fn a_daemon_set_stalls_on_one_node(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = break_release(&ns, 2, |revision| recast(impatient(revision), "DaemonSet", json!({}))).await?;
    stalls(&ns, &ns.pod_of(2).await?).await?;
    serving(&ns, 1, 1).await?;
    assert_eq!(refgate(cluster, &ns, "wait ds/web").await?.code, Some(1));
    producer.sync().await?;
    all_print(&ns, 2, "new").await?;
    refgate(cluster, &ns, "wait ds/web").await?.success()?;
    ns.delete("daemonsets", "web").await.map(drop)
}

async fn a_run_of_an_unchanged_cron_job_goes_on_and_one_of_a_changed_cron_job_waits(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    let job = json!({"spec": {"template": {"spec": producer.parked()}}});
    for name in ["unchanged", "changed"] {
        ns.create("cronjobs", name, json!({"spec": {"suspend": true, "schedule": "@daily", "jobTemplate": job}}))
            .await?;
    }
    // Whoever writes an object may set its managed fields, which spares the test a minute.
    let long_ago = json!([
        {"op": "replace", "path": "/metadata/managedFields/0/time", "value": "2020-01-01T00:00:00Z"},
        {"op": "replace", "path": "/metadata/managedFields/0/manager", "value": "long-ago"},
    ]);
    ns.patch("cronjobs", "unchanged", long_ago).await?;
    producer.apply("new").await?;
    producer.fail().await?;
    for name in ["unchanged", "changed"] {
        shell(cluster, &ns, &format!("kubectl create job {name} --from=cronjob/{name}")).await?.success()?;
    }
    assert!(is_unconfirmed(&ns.released("unchanged").await?));
    held_as(&ns, "changed", "ProducerFailed", FAILED).await.map(drop)
}

async fn a_pod_beside_another_gate_waits_for_a_missing_object_only_for_the_grace_period(
    cluster: &Cluster,
) -> Result<()> {
    let ns = cluster.gated().await?;
    let spec = merged(parked("slice", Via::Env), json!({"schedulingGates": [{"name": "example.com/slicer"}]}));
    ns.annotated_pod("p", json!({ON_TIMEOUT: "hold"}), spec).await?;
    let_go(&ns, "p", "GraceExpired").await?;
    // The kubelet will not start it without the Secret.
    assert!(!is_unconfirmed(&ns.get("pods", "p").await?));
    Ok(())
}

async fn a_revision_that_has_run_does_not_wait_for_a_migration_that_was_pruned(cluster: &Cluster) -> Result<()> {
    let ns = watched(cluster).await?;
    ns.secret("s", "old").await?;
    let release = async |revision: u32| {
        next_second().await?;
        let migration = json!({WAIT_FOR: format!("job/migrate-{revision} condition=Complete")});
        ns.apply("test", &annotated(deployment(revision, keeper("s")), migration)).await?;
        // A Pod that follows a held one has not run either.
        let first = ns.pod_of(revision).await?;
        ns.held_for(&first, "does not exist").await?;
        ns.delete("pods", &first).await?;
        ns.held_for(&ns.another_pod_of(revision, &[&first]).await?, "does not exist").await?;
        ns.job(&format!("migrate-{revision}"), json!({}), reader("s", Via::Env)).await?.json()?;
        serving(&ns, revision, 1).await?;
        ns.delete("jobs", &format!("migrate-{revision}")).await
    };
    release(1).await?;
    release(2).await?;
    serving(&ns, 1, 0).await?;
    shell(cluster, &ns, "kubectl rollout undo deployment/web").await?.success()?;
    // A restart would not help it, so it has the Warning and not the label.
    let again = &serving(&ns, 1, 1).await?[0];
    assert_has(let_go(&ns, text(&again["metadata"]["name"]), "Superseded").await?, &["migrate-1"]);
    assert!(!is_unconfirmed(again));
    ns.delete("deployments", "web").await.map(drop)
}

async fn pods_that_had_to_be_let_go_are_reported_for_as_long_as_they_run(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let recreating = |revision| recast(impatient(revision), "Deployment", json!({"strategy": {"type": "Recreate"}}));
    let producer = break_release(&ns, 1, recreating).await?;
    serving(&ns, 2, 1).await?;
    ns.api.patch(&(ns.path("deployments", "web") + "/scale"), json!({"spec": {"replicas": 2}})).await?;
    assert!(serving(&ns, 2, 2).await?.iter().all(is_unconfirmed));
    let placed = ns.pod("placed", merged(reader("s", Via::Env), json!({"nodeName": "node-0"}))).await?;
    assert!(is_unconfirmed(&placed));
    ns.delete("pods", "placed").await?;

    // They still have the old value when the producer has been repaired.
    producer.sync().await?;
    let restart = format!("kubectl rollout restart deployment/web -n {} --context=test", ns.name);
    for (command, code) in
        [("status", 0), ("explain deploy/web", 0), ("doctor", 0), ("scan", 1), ("wait deploy/web", 1)]
    {
        let said = refgate(cluster, &ns, &format!("{command} --context test")).await?;
        assert_has(&said.stdout, &["ProducerFailed secret/s", &restart]);
        assert_eq!(said.code, Some(code), "{command}");
    }
    shell(cluster, &ns, &restart).await?.success()?;
    refgate(cluster, &ns, "wait deploy/web").await?.success()?;
    all_print(&ns, 2, "new").await?;
    assert!(!refgate(cluster, &ns, "status").await?.stdout.contains("unconfirmed"));
    ns.delete("deployments", "web").await.map(drop)
}

async fn wait_gives_a_pipeline_its_verdict_and_needs_only_to_read(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"});
    ns.create("rolebindings", "view", json!({"roleRef": role, "subjects": [{"kind": "User", "name": "pipeline"}]}))
        .await?;
    let wait = async |arguments: &str| refgate(cluster, &ns, &format!("wait --as pipeline {arguments}")).await;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    let release =
        |revision| merged(deployment(revision, producer.parked()), json!({"metadata": {"labels": {"part": "shop"}}}));
    ns.apply("test", &release(1)).await?;
    ns.job("other", json!({}), parked("absent", Via::Env)).await?.json()?;
    assert_has(wait("-l part=shop").await?.success()?, &["deployment/web is released"]);

    let all = until("the Job's Pod to be reported on", async || {
        let all = wait("--all --timeout 0 -o json").await?;
        Ok(all.stdout.contains("does not exist").then_some(all))
    });
    let (all, want) =
        (all.await?, json!({"name": "job/other", "state": "waiting", "message": "Secret \"absent\" does not exist"}));
    assert_eq!((all.code, &serde_json::from_str::<Value>(&all.stdout)?["workloads"][0]), (Some(1), &want));
    assert_has(wait("job/other --timeout 1s").await?.stderr, &["job/other is waiting: Secret"]);

    // The Pod of the first revision is still there and released, and must not count.
    producer.apply("new").await?;
    producer.fail().await?;
    ns.apply("test", &release(2)).await?;
    let broken = wait("deploy/web").await?;
    assert_has(&broken.stdout, &["is stalled", r#"ExternalSecret "s-source""#]);
    assert_eq!(broken.code, Some(1));

    for (arguments, complaint) in [("deploy/wbe", "not found"), ("-l part=none", "matches"), ("cronjob/c", "Jobs")] {
        let refused = wait(arguments).await?;
        assert_has(&refused.stderr, &[complaint]);
        assert_eq!(refused.code, Some(2));
    }
    Ok(())
}

async fn a_correct_first_install_gets_no_warning(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::new(Kind::ExternalSecret, &ns, "s");
    producer.apply("new").await?;
    producer.await_noticed().await?;
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": {"template": {"spec": producer.parked()}}});
    let apply = async |object: Value| {
        let said =
            run(cluster.kubectl()?.args(["apply", "-n", &ns.name, "-f", "-"]), object.to_string().as_bytes()).await?;
        anyhow::Ok(said.stderr)
    };
    assert_eq!([apply(deployment(1, producer.parked())).await?, apply(job).await?], ["", ""]);
    let mut revision = 1;
    until("a warning of a Secret that nothing writes", async || {
        revision += 1;
        Ok(apply(deployment(revision, parked("typo", Via::Env))).await?.contains("does not exist").then_some(()))
    })
    .await
}

async fn time_in_which_the_api_is_down_does_not_count(cluster: &Cluster) -> Result<()> {
    cluster.install_producers().await?;
    let ns = cluster.gated().await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    let only_pod = |revision| {
        recast(annotated(deployment(revision, keeper("s")), json!({TIMEOUT: "20s"})), "StatefulSet", json!({}))
    };
    ns.apply("test", &only_pod(1)).await?;
    serving(&ns, 1, 1).await?;
    next_second().await?;
    producer.apply("new").await?;
    ns.apply("test", &only_pod(2)).await?;
    ns.held_for("web-0", PENDING).await?;
    cluster.pause_etcd(std::time::Duration::from_secs(20)).await?;
    ns.held_for("web-0", "Still held after the timeout").await?;
    confirmed(&ns, "web-0", producer.sync()).await
}

async fn unconfirmed_pods_are_counted_and_status_says_when_no_replica_runs(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "old").await?;
    ns.annotated_pod("p", json!({WAIT_FOR: "secret/s key=later"}), on("node-0", keeper("s"))).await?;
    ns.held_for("p", "later").await?;
    refgate(cluster, &ns, "release pod/p").await?.success()?;
    let released = ns.running("p").await?;
    assert!(is_unconfirmed(&released) && !is_gated(&released) && condition(&released)["status"] == "True");
    // Each replica counts it.
    let replicas = cluster.replicas().await?.len() as f64;
    await_metric(cluster, "refgate_unconfirmed_pods", &[], replicas).await?;
    cluster.restart_replicas().await?;
    await_metric(cluster, "refgate_unconfirmed_pods", &[], replicas).await?;
    ns.delete("pods", "p").await?;
    await_metric(cluster, "refgate_unconfirmed_pods", &[], 0.0).await?;

    assert!(!refgate(cluster, &ns, "status").await?.stdout.contains("No replica"));
    cluster.scale(0).await?;
    until("status to say so", async || {
        Ok(refgate(cluster, &ns, "status").await?.stdout.contains("No replica").then_some(()))
    })
    .await?;
    cluster.scale(replicas as usize).await.map(drop)
}
