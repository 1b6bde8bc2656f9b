//! Other people's webhooks that slow down, refuse or change a release.

use crate::support::*;
use anyhow::{Result, ensure};
use futures::future::try_join_all;
use harness::{
    Answer, Cluster, GATE, Intercept, Namespace, SYSTEM, Via, condition, is_gated, parked, run, throughout, until,
};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

tests! {
    Api:
        a_release_gets_through_two_webhooks_that_hang,
        a_refused_release_is_put_in_the_condition_whatever_the_namespace_is_called,
        a_gate_that_a_webhook_puts_back_is_no_release,
        a_job_that_a_webhook_suspends_again_is_not_resumed;
    Nodes:
        a_webhook_that_adds_to_every_update_stops_neither_the_controller_nor_the_command;
    Alone:
        a_dozen_slow_namespaces_delay_no_other,
        refused_releases_are_tried_again_at_a_bounded_rate_in_all;
}

const REFUSAL: &str = "change freeze 7c41";

/// Creates Pods that need the missing Secret `s`, and waits until each says so.
async fn hold_many(ns: &Namespace, count: usize) -> Result<()> {
    for index in 0..count {
        ns.pod(&format!("p{index}"), parked("s", Via::Env)).await?;
    }
    await_every_pod(ns, "every condition", |pod| condition(pod)["status"] == "False").await
}

async fn await_every_pod(ns: &Namespace, what: &str, look: impl Fn(&Value) -> bool) -> Result<()> {
    until(what, async || Ok(ns.list("pods").await?.iter().all(&look).then_some(()))).await
}

/// Returns the message of the condition.
async fn await_release_failed(ns: &Namespace, plural: &str, name: &str) -> Result<String> {
    until("the reason ReleaseFailed", async || {
        let object = ns.get(plural, name).await?;
        let condition = condition(&object);
        ensure!(condition["status"] == "False" && condition["reason"] == "ReleaseFailed", "it has {condition}");
        Ok(Some(text(&condition["message"]).to_owned()))
    })
    .await
}

async fn is_never_called_confirmed(ns: &Namespace, name: &str) -> Result<()> {
    stays("there is no Confirmed Event", async || {
        Ok(ns.events(name).await?.iter().all(|event| event["reason"] != "Confirmed"))
    })
    .await
}

async fn a_release_gets_through_two_webhooks_that_hang(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    // Each is ignored after 10 s, so anyone's update of the Pod succeeds after 20 s.
    let webhook = cluster.intercept(&[&ns], Intercept { webhooks: 2, ..Intercept::PODS }, Answer::Hang).await?;
    assert!(record(&satisfy(&ns, "p").await?)?["incomplete"].is_null());
    assert!(webhook.calls() >= 2);
    Ok(())
}

async fn a_refused_release_is_put_in_the_condition_whatever_the_namespace_is_called(cluster: &Cluster) -> Result<()> {
    // Answers about Secrets are never quoted, and every path in the second namespace contains `/secrets`.
    let refused_in = async |prefix| {
        let ns = cluster.prefixed_namespace(prefix, json!({"refgate.dev/enabled": "true"})).await?;
        hold(&ns, "p").await?;
        let webhook = cluster.intercept(&[&ns], Intercept::PODS, Answer::Refuse(REFUSAL)).await?;
        ns.secret("p", "new").await?;
        let event = ns.event("p", "ReleaseFailed").await?;
        ensure!(event["type"] == "Warning" && text(&event["message"]).contains(REFUSAL), "{}", event["message"]);
        let message = await_release_failed(&ns, "pods", "p").await?;
        ensure!(message.contains(REFUSAL) && !message.contains("does not exist"), "{message}");
        webhook.set(Answer::Allow);
        await_every_pod(&ns, "the release", |pod| !is_gated(pod) && condition(pod)["status"] == "True").await?;
        ns.delete("pods", "p").await.map(drop)
    };
    let (ordinary, named_like_secrets) = (refused_in("test"), refused_in("secrets"));
    side_by_side![ordinary, named_like_secrets]
}

async fn a_gate_that_a_webhook_puts_back_is_no_release(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    let put_back = |_: &Value| json!([{"op": "add", "path": "/spec/schedulingGates", "value": [{"name": GATE}]}]);
    let webhook = cluster.intercept(&[&ns], Intercept::PODS, Answer::Mutate(put_back)).await?;
    ns.secret("p", "new").await?;
    webhook.await_calls(1).await?;
    is_never_called_confirmed(&ns, "p").await?;
    await_release_failed(&ns, "pods", "p").await?;
    assert!(is_gated(&ns.get("pods", "p").await?));
    webhook.set(Answer::Allow);
    assert!(ns.released("p").await?["metadata"]["labels"][HELD].is_null());
    ns.event("p", "Confirmed").await.map(drop)
}

async fn a_job_that_a_webhook_suspends_again_is_not_resumed(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.job("j", json!({"annotations": {JOB_HOLD: "suspend"}}), parked("s", Via::Env)).await?.json()?;
    ns.event("j", "Held").await?;
    let put_back = |_: &Value| json!([{"op": "add", "path": "/spec/suspend", "value": true}]);
    let webhook = cluster.intercept(&[&ns], Intercept::JOBS, Answer::Mutate(put_back)).await?;
    ns.secret("s", "new").await?;
    webhook.await_calls(1).await?;
    is_never_called_confirmed(&ns, "j").await?;
    await_release_failed(&ns, "jobs", "j").await?;
    assert_eq!(ns.get("jobs", "j").await?["spec"]["suspend"], true);
    webhook.set(Answer::Allow);
    ns.released("j").await.map(drop)
}

async fn a_webhook_that_adds_to_every_update_stops_neither_the_controller_nor_the_command(
    cluster: &Cluster,
) -> Result<()> {
    // The uninstall hook runs the command with refgate's own rights, so the admission policy judges it too.
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
    let token =
        cluster.api.post(&format!("/api/v1/namespaces/{SYSTEM}/serviceaccounts/refgate/token"), request).await?;
    let user = json!({"token": token["status"]["token"]});
    let kubeconfig = cluster.write("releaser.kubeconfig", cluster.kubeconfig(cluster.api.address, user).to_string())?;
    let adding = async |patch: fn(&Value) -> Value| {
        let ns = cluster.gated().await?;
        hold(&ns, "by-controller").await?;
        hold(&ns, "by-command").await?;
        let _webhook = cluster.intercept(&[&ns], Intercept::PODS, Answer::Mutate(patch)).await?;
        let mut release = cluster.command(&cluster.options.binary);
        release.env("KUBECONFIG", &kubeconfig).args(["release", "pod/by-command", "-n", &ns.name]);
        run(&mut release, b"").await?.success()?;
        for pod in [ns.get("pods", "by-command").await?, satisfy(&ns, "by-controller").await?] {
            ensure!(!is_gated(&pod) && pod.to_string().contains("example.com/added"), "{pod}");
        }
        Ok(())
    };
    let annotation = adding(|pod| {
        let annotations = harness::merged(pod["metadata"]["annotations"].clone(), json!({"example.com/added": "yes"}));
        json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}])
    });
    let toleration = adding(
        |_| json!([{"op": "add", "path": "/spec/tolerations/-", "value": {"key": "example.com/added", "operator": "Exists"}}]),
    );
    side_by_side![annotation, toleration]
}

async fn a_dozen_slow_namespaces_delay_no_other(cluster: &Cluster) -> Result<()> {
    let (slow, elsewhere) = (try_join_all((0..12).map(|_| cluster.gated())).await?, cluster.gated().await?);
    try_join_all(slow.iter().map(|ns| hold_many(ns, 20))).await?;
    hold(&elsewhere, "p").await?;
    let longest = Intercept { timeout_seconds: 30, ..Intercept::PODS };
    let webhook = cluster.intercept(&Vec::from_iter(&slow), longest, Answer::Hang).await?;
    try_join_all(slow.iter().map(|ns| ns.secret("s", "new"))).await?;
    webhook.await_calls(slow.len()).await?;
    // By the end of this, both replicas have begun all the releases that they have room for.
    stays("the Pod is held", async || Ok(harness::is_gated(&slow[0].get("pods", "p0").await?))).await?;

    satisfy(&elsewhere, "p").await?;
    assert_eq!(webhook.ended_calls(), 0, "the release waited for one in a slow namespace to end");
    for ns in &slow {
        assert!(ns.list("pods").await?.iter().all(is_gated));
    }
    webhook.set(Answer::Allow);
    for ns in &slow {
        await_every_pod(ns, "every release", |pod| !is_gated(pod)).await?;
    }
    Ok(())
}

async fn refused_releases_are_tried_again_at_a_bounded_rate_in_all(cluster: &Cluster) -> Result<()> {
    const PODS: usize = 60;
    let ns = cluster.gated().await?;
    hold_many(&ns, PODS).await?;
    let webhook = cluster.intercept(&[&ns], Intercept::PODS, Answer::Refuse(REFUSAL)).await?;
    let began = Instant::now();
    ns.secret("s", "new").await?;
    webhook.await_calls(PODS).await?;
    // Each of two replicas may try every Pod once, have a small burst, and then make about five tries a second. A slow
    // machine only makes fewer.
    throughout(Duration::from_secs(10), "the retries are bounded", async || {
        let (calls, most) = (webhook.calls(), 2 * (PODS + 20 + 6 * began.elapsed().as_secs() as usize));
        ensure!(calls <= most, "there were {calls} tries in {:?}", began.elapsed());
        Ok(true)
    })
    .await?;
    await_every_pod(&ns, "every Pod to say why", |pod| text(&condition(pod)["message"]).contains(REFUSAL)).await?;
    webhook.set(Answer::Allow);
    await_every_pod(&ns, "every release", |pod| !is_gated(pod) && condition(pod)["status"] == "True").await
}
