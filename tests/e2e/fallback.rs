//! The MutatingAdmissionPolicy that gates Pods while no replica answers.

use crate::support::*;
use anyhow::{Result, ensure};
use harness::{
    BUSYBOX, CHART, Cluster, Namespace, Via, gates, is_gated, merged, mutating_policy_version, on, parked, reader, run,
    until,
};
use serde_json::{Value, json};

tests! {
    Api:
        the_chart_picks_the_served_version_and_says_what_to_enable_where_there_is_none;
    Alone:
        pods_wait_through_an_outage_and_pay_nothing_otherwise;
}

pub const ON: &str = "fallbackPolicy.enabled=true";

/// The values that turn it on, where this Kubernetes has it.
pub fn if_served() -> Result<&'static [&'static str]> {
    let is_served = mutating_policy_version().is_some();
    ensure!(
        is_served || std::env::var_os("CI").is_none(),
        "in CI every test must run, but this Kubernetes has no MutatingAdmissionPolicy"
    );
    if !is_served {
        println!("The fallback policy is not tested, because it needs Kubernetes 1.32 or later.");
    }
    Ok(if is_served { &[ON] } else { &[] })
}

async fn the_chart_picks_the_served_version_and_says_what_to_enable_where_there_is_none(
    cluster: &Cluster,
) -> Result<()> {
    let render = async |versions: &[&str]| {
        let served = versions
            .iter()
            .map(|version| format!("--api-versions=admissionregistration.k8s.io/{version}/MutatingAdmissionPolicy"));
        run(cluster.helm()?.args(["template", CHART, "--set", ON]).args(served), b"").await
    };
    assert_has(
        render(&[]).await?.stderr,
        &["does not serve", "--feature-gates=MutatingAdmissionPolicy=true", "--api-versions"],
    );
    for (served, chosen) in
        [(&["v1alpha1"][..], "v1alpha1"), (&["v1alpha1", "v1beta1"], "v1beta1"), (&["v1", "v1beta1"], "v1")]
    {
        assert_has(
            render(served).await?.success()?,
            &[&format!("k8s.io/{chosen}\nkind: MutatingAdmissionPolicyBinding")],
        );
    }
    Ok(())
}

/// Each kind of reference, as the only one of a Pod.
fn references() -> Vec<Value> {
    let container = |fields: Value| json!([merged(json!({"name": "i", "image": BUSYBOX}), fields)]);
    let volumes = [
        json!({"secret": {"secretName": "s"}}),
        json!({"configMap": {"name": "s"}}),
        json!({"projected": {"sources": [{"configMap": {"name": "s"}}]}}),
        json!({"csi": {"driver": "example.com", "nodePublishSecretRef": {"name": "s"}}}),
        json!({"flexVolume": {"driver": "example.com/d", "secretRef": {"name": "s"}}}),
    ];
    let volumes = volumes.map(|volume| json!({"volumes": [merged(json!({"name": "v"}), volume)]}));
    let variable = json!({"name": "A", "valueFrom": {"configMapKeyRef": {"name": "s", "key": "K"}}});
    let others = [
        json!({"imagePullSecrets": [{"name": "s"}]}),
        json!({"initContainers": container(json!({"envFrom": [{"secretRef": {"name": "s"}}]}))}),
        // A repeated name makes the other type of patch fail.
        json!({"containers": container(json!({"env": [variable, variable]}))}),
    ];
    volumes.into_iter().chain(others).map(|fields| merged(bare(), fields)).collect()
}

fn bare() -> Value {
    on("nowhere", json!({"restartPolicy": "Never", "containers": [{"name": "c", "image": BUSYBOX}]}))
}

async fn while_the_webhook_answers(cluster: &Cluster, ns: &Namespace) -> Result<()> {
    let patches = async || anyhow::Ok(cluster.metrics().await?.sum("refgate_api_requests_total", &["\"patch\""]));
    let before = patches().await?;
    let pod = ns.pod("ready", parked("ready", Via::Env)).await?;
    assert!(!is_gated(&pod) && pod["metadata"]["labels"][HELD].is_null() && record(&pod).is_ok());
    assert_eq!(patches().await?, before);

    // The policy's copy of the annotation must not outlast a correction on the Job.
    ns.job("suspended", json!({"annotations": {JOB_HOLD: "suspend", WAIT_FOR: "secret/typo"}}), bare())
        .await?
        .json()?;
    ns.patch("jobs", "suspended", json!({"metadata": {"annotations": {WAIT_FOR: "secret/ready"}}})).await?;
    assert_eq!(ns.released("suspended").await?["metadata"]["annotations"][WAIT_FOR], "secret/ready");
    Ok(())
}

async fn pods_wait_through_an_outage_and_pay_nothing_otherwise(cluster: &Cluster) -> Result<()> {
    if if_served()?.is_empty() {
        return Ok(());
    }
    let (ns, plain) = (cluster.gated().await?, cluster.plain().await?);
    doctor_says(cluster, "", &["set fallbackPolicy.enabled"]).await?;
    ns.secret("ready", "value").await?;
    cluster.upgrade(&[ON, "replicaCount=0"]).await?;
    await_gating(&ns, true).await?;

    let gates_of =
        async |ns: &Namespace, fields: Value| anyhow::Ok(gates(&ns.dry_run(fields).await?.json()?).join(" "));
    for spec in references() {
        assert_eq!(gates_of(&ns, json!({"spec": spec})).await?, harness::GATE, "{spec}");
    }
    let needing = parked("s", Via::Env);
    for (ns, fields) in [
        (&ns, json!({"spec": bare()})),
        (&ns, json!({"spec": merged(needing.clone(), json!({"nodeName": "node-0"}))})),
        (&ns, json!({"spec": needing, "metadata": {"labels": {SKIP: "true"}}})),
        (&plain, json!({"spec": needing})),
    ] {
        assert_eq!(gates_of(ns, fields.clone()).await?, "", "{fields}");
    }
    let other = merged(parked("ready", Via::Env), json!({"schedulingGates": [{"name": "example.com/other"}]}));
    ns.create("pods", "other", json!({"metadata": {"labels": {"a": "b"}}, "spec": other})).await?;
    ns.pod("late", reader("late", Via::Env)).await?;
    let template = json!({"metadata": {"annotations": {WAIT_FOR: "secret/ready", TIMEOUT: "1h"}}, "spec": bare()});
    let annotations = json!({WAIT_FOR: "secret/hinted", TIMEOUT: "1s", ON_TIMEOUT: "hold"});
    ns.create("jobs", "hinted", json!({"metadata": {"annotations": annotations}, "spec": {"template": template}}))
        .await?;
    ns.job("skipped", json!({"labels": {SKIP: "true"}}), parked("s", Via::Env)).await?.json()?;
    ns.released("skipped").await?;
    let hinted = ns
        .await_pod("hinted", "a gated Pod", |pod| is_gated(pod).then(|| pod["metadata"]["annotations"].clone()))
        .await?;
    assert_eq!(hinted, json!({WAIT_FOR: "secret/ready\nsecret/hinted", TIMEOUT: "1h", ON_TIMEOUT: "hold"}));

    doctor_says(cluster, &format!("-n {}", ns.name), &["FAILED   dry run", "only by the fallback policy"]).await?;
    assert_has(
        cluster.refgate(&format!("self-test -n {}", ns.name)).await?.stdout,
        &["FAILED the webhook has reviewed it"],
    );

    cluster.upgrade(&[ON]).await?;
    assert_eq!(gates(&ns.released("other").await?), ["example.com/other"]);
    ns.held_for("hinted", "Secret \"hinted\" does not exist").await?;
    satisfy(&ns, "hinted").await?;
    satisfy(&ns, "late").await?;
    assert_eq!(ns.saw("late").await?, "new");
    while_the_webhook_answers(cluster, &ns).await?;

    hold(&ns, "last").await?;
    let said = cluster.refgate("release --all --stop-gating").await?.success()?;
    assert!(
        said.find("mutatingadmissionpolicybinding/refgate deleted")
            .is_some_and(|at| Some(at) < said.find("mutatingwebhook")),
        "{said}"
    );
    await_gating(&ns, false).await?;
    until("every release", async || Ok((!ns.list("pods").await?.iter().any(is_gated)).then_some(()))).await
}
