//! Jobs: held through their Pods, or suspended.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Namespace, Via, condition, is_gated, parked, reader, until};
use serde_json::{Value, json};

tests! {
    Api:
        a_job_is_told_what_its_pods_wait_for_and_its_template_gets_no_gate,
        a_jobs_opt_out_covers_its_pods,
        only_what_refgate_suspended_is_resumed,
        a_suspended_job_can_be_corrected_and_survives_losing_a_mark,
        a_suspended_job_that_times_out_does_not_make_its_pods_wait_again;
    Nodes:
        the_deadline_of_a_suspended_job_does_not_run;
    Alone:
        the_pods_of_a_job_that_timed_out_still_wait_for_a_lagging_cache,
        the_chart_wide_default_suspends_jobs_but_not_those_of_gitops_tools;
}

const WAIVED: &str = "refgate.dev/waived";

async fn await_job(ns: &Namespace, name: &str, what: &str, look: impl Fn(&Value) -> bool) -> Result<Value> {
    until(what, async || Ok(Some(ns.get("jobs", name).await?).filter(&look))).await
}

async fn suspended(ns: &Namespace, name: &str, annotations: Value) -> Result<Value> {
    let annotations = harness::merged(json!({JOB_HOLD: "suspend"}), annotations);
    let job = ns.job(name, json!({"annotations": annotations}), parked("s", Via::Env)).await?.json()?;
    assert!(job["spec"]["suspend"] == true && job["metadata"]["labels"][HELD] == "true", "{job}");
    await_job(ns, name, "its condition", |job| condition(job)["status"] == "False").await
}

async fn a_job_is_told_what_its_pods_wait_for_and_its_template_gets_no_gate(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let fields = json!({"metadata": {"annotations": {TIMEOUT: "1h"}}, "spec": {"parallelism": 3, "template": {"spec": parked("s", Via::Env)}}});
    let response = ns.submit("jobs", "j", fields).await?;
    assert_has(response.warnings.concat(), &[r#"the Job's Pods will wait: Secret "s" does not exist"#]);
    let job = response.json()?;
    assert!(!is_gated(&job["spec"]["template"]) && job["spec"]["suspend"] == false);
    assert_has(ns.event("j", "Held").await?, &["does not exist", r#""kind":"Job""#]);
    let reported = |pod: &Value| pod["metadata"]["annotations"][TIMEOUT] == "1h" && condition(pod)["status"] == "False";
    until("three held Pods", async || {
        Ok((ns.list("pods").await?.iter().filter(|pod| reported(pod)).count() == 3).then_some(()))
    })
    .await?;
    stays("the Job has one Event for them", async || {
        Ok(ns.events("j").await?.iter().filter(|event| event["reason"] == "Held").count() == 1)
    })
    .await?;
    ns.secret("s", "new").await?;
    ns.event("j", "Confirmed").await.map(drop)
}

async fn a_jobs_opt_out_covers_its_pods(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let response = ns
        .job("j", json!({"labels": {SKIP: "true"}, "annotations": {JOB_HOLD: "suspend"}}), parked("s", Via::Env))
        .await?;
    assert!(response.warnings.is_empty(), "{response:?}");
    assert!(!is_gated(&ns.await_pod("j", "a Pod", |pod| Some(pod.clone())).await?));
    Ok(())
}

async fn only_what_refgate_suspended_is_resumed(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let asks = json!({JOB_HOLD: "suspend"});
    let fields = json!({"metadata": {"annotations": asks}, "spec": {"suspend": true, "template": {"spec": parked("s", Via::Env)}}});
    assert_has(ns.submit("jobs", "arrived", fields).await?.warnings.concat(), &["already suspended"]);
    let queued = ns
        .job(
            "queued",
            json!({"annotations": asks, "labels": {"kueue.x-k8s.io/queue-name": "q"}}),
            parked("s", Via::Env),
        )
        .await?;
    assert_eq!(queued.json()?["spec"]["suspend"], false);
    suspended(&ns, "ours", json!({})).await?;
    suspended(&ns, "taken-over", json!({})).await?;
    ns.patch("jobs", "taken-over", json!({"spec": {"suspend": false}})).await?;
    await_job(&ns, "taken-over", "refgate to let go", |job| job["metadata"]["labels"][HELD].is_null()).await?;
    ns.patch("jobs", "taken-over", json!({"spec": {"suspend": true}})).await?;

    ns.secret("s", "new").await?;
    let ours = await_job(&ns, "ours", "a resume", |job| job["spec"]["suspend"] == false).await?;
    assert!(
        ours["metadata"]["labels"][HELD].is_null()
            && ours["metadata"]["annotations"]["refgate.dev/suspended"].is_null()
    );
    let is_suspended = async |name| anyhow::Ok(ns.get("jobs", name).await?["spec"]["suspend"] == true);
    stays("the others are suspended", async || Ok(is_suspended("arrived").await? && is_suspended("taken-over").await?))
        .await
}

async fn a_suspended_job_can_be_corrected_and_survives_losing_a_mark(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "new").await?;
    assert_eq!(condition(&suspended(&ns, "j", json!({WAIT_FOR: "secrit/s"})).await?)["reason"], "InvalidAnnotation");
    ns.patch("jobs", "j", json!({"metadata": {"labels": {HELD: null}}})).await?;
    await_job(&ns, "j", "the label to come back", |job| job["metadata"]["labels"][HELD] == "true").await?;
    ns.patch("jobs", "j", json!({"metadata": {"annotations": {WAIT_FOR: "secret/s", "refgate.dev/suspended": null}}}))
        .await?;
    assert_eq!(ns.released("j").await?["metadata"]["annotations"][WAIT_FOR], "secret/s");
    Ok(())
}

async fn a_suspended_job_that_times_out_does_not_make_its_pods_wait_again(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.job("j", json!({"annotations": {JOB_HOLD: "suspend", TIMEOUT: "4s"}}), parked("s", Via::Env)).await?.json()?;
    ns.event("j", "TimedOut").await?;
    let annotations = &ns.get("jobs", "j").await?["spec"]["template"]["metadata"]["annotations"];
    assert_eq!(annotations[TIMEOUT], "4s");
    assert_eq!(serde_json::from_str::<Value>(text(&annotations[WAIVED]))?["v"], 1);
    let pod = ns.released("j").await?;
    assert_eq!(record(&pod)?["incomplete"], true);
    stays("the Pod was never reported as held", async || {
        Ok(ns.events(text(&pod["metadata"]["name"])).await?.iter().all(|event| event["reason"] != "Held"))
    })
    .await
}

async fn the_pods_of_a_job_that_timed_out_still_wait_for_a_lagging_cache(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "old").await?;
    let mut pod = parked("s", Via::Env);
    pod["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "absent"}}]);
    // It has no Pod until the cache lags, and the cache does not lag until refgate has given up on `absent` alone.
    let metadata = json!({"annotations": {JOB_HOLD: "suspend", TIMEOUT: "5s", ON_TIMEOUT: "release"}});
    ns.create("jobs", "j", json!({"metadata": metadata, "spec": {"parallelism": 0, "template": {"spec": pod}}}))
        .await?;
    ns.event("j", "TimedOut").await?;
    cluster.pause_cache();
    ns.patch("secrets", "s", json!({"stringData": {"K": "new"}})).await?;
    ns.patch("jobs", "j", json!({"spec": {"parallelism": 1}})).await?;

    // The cache stays behind, so it is the Pod's own timeout that ends the hold.
    let pod = ns.released("j").await?;
    let name = text(&pod["metadata"]["name"]);
    assert_has(ns.event(name, "TimedOut").await?, &["timeout of 5s", "cache of API server 10.88.0.11:6443"]);
    assert_has(ns.event(name, "Held").await?, &["cache of API server 10.88.0.11:6443"]);
    Ok(())
}

async fn the_deadline_of_a_suspended_job_does_not_run(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    for how in ["suspend", "pods"] {
        let spec = json!({"activeDeadlineSeconds": 20, "template": {"spec": reader("s", Via::Env)}});
        ns.create("jobs", how, json!({"metadata": {"annotations": {JOB_HOLD: how}}, "spec": spec})).await?;
    }
    // The Job that is held through its Pods is the clock.
    ns.event("pods", "DeadlineExceeded").await?;
    assert!(ns.get("jobs", "suspend").await?["status"]["startTime"].is_null());
    ns.secret("s", "new").await?;
    assert_eq!(ns.saw("suspend").await?, "new");
    Ok(())
}

async fn the_chart_wide_default_suspends_jobs_but_not_those_of_gitops_tools(cluster: &Cluster) -> Result<()> {
    cluster.upgrade(&["gate.jobHold=suspend", "webhook.budget=0"]).await?;
    let ns = cluster.gated().await?;
    ns.secret("s", "new").await?;
    let flux = json!({"labels": {"kustomize.toolkit.fluxcd.io/name": "x"}});
    assert_eq!(ns.job("flux", flux, parked("s", Via::Env)).await?.json()?["spec"]["suspend"], false);
    // With no budget, even what is ready is left to the controller.
    assert_eq!(ns.job("plain", json!({}), parked("s", Via::Env)).await?.json()?["spec"]["suspend"], true);
    assert!(is_gated(&ns.pod("p", parked("s", Via::Env)).await?));
    ns.released("plain").await.and(ns.released("p").await).map(drop)
}
