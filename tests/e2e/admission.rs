//! What the webhook does to a new Pod or Job.

use crate::support::*;
use anyhow::Result;
use futures::future::try_join_all;
use harness::{Cluster, GATE, SYSTEM, Via, gates, is_gated, merged, parked, until};
use serde_json::{Value, json};

tests! {
    Api:
        a_pod_whose_references_are_ready_needs_no_gate_and_gets_a_true_record,
        a_pod_with_a_missing_reference_is_gated_with_a_warning_and_keeps_its_other_gates,
        a_dry_run_shows_the_gate_and_leaves_nothing,
        what_has_not_opted_in_is_left_alone,
        what_is_optional_unused_or_made_by_the_pod_is_not_waited_for,
        a_pod_with_a_node_name_is_admitted_unchanged_with_a_warning,
        a_copy_of_a_running_pod_loses_the_record_and_the_label,
        pods_with_many_references_are_not_gated_for_that_alone_and_are_still_checked,
        audit_mode_warns_and_changes_nothing,
        hostile_names_stay_text,
        a_pod_whose_annotations_are_full_is_still_admitted,
        a_reference_added_by_a_later_webhook_is_waited_for,
        a_node_name_set_by_a_later_webhook_does_not_fail_the_creation,
        a_reference_added_after_the_last_review_is_reported;
}

async fn a_pod_whose_references_are_ready_needs_no_gate_and_gets_a_true_record(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let secret = ns.secret("s", "new").await?;
    let spec = merged(parked("s", Via::Env), json!({"imagePullSecrets": [{"name": "absent"}]}));
    let response = ns
        .submit(
            "pods",
            "p",
            json!({"metadata": {"annotations": {CONFIRMED: "forged"}, "labels": {HELD: "true"}}, "spec": spec}),
        )
        .await?;
    let pod = response.json()?;
    assert!(
        gates(&pod).is_empty() && response.warnings.is_empty() && pod["metadata"]["labels"][HELD].is_null(),
        "{response:?}"
    );
    let objects = json!({"secret/absent": null, "secret/s": pin(&secret)});
    assert_eq!(record(&pod)?, json!({"v": 1, "objects": objects, "nodesChecked": true}));
    Ok(())
}

async fn a_pod_with_a_missing_reference_is_gated_with_a_warning_and_keeps_its_other_gates(
    cluster: &Cluster,
) -> Result<()> {
    let ns = cluster.gated().await?;
    let spec = merged(parked("s", Via::Volume), json!({"schedulingGates": [{"name": "example.com/other"}]}));
    let response = ns
        .submit(
            "pods",
            "p",
            json!({"metadata": {"annotations": {CONFIRMED: "forged", "refgate.dev/timout": "1m"}}, "spec": spec}),
        )
        .await?;
    let pod = response.json()?;
    assert_has(
        response.warnings.join("\n"),
        &[r#"the Pod will wait: Secret "s" does not exist (volume "s")"#, "did you mean refgate.dev/timeout?"],
    );
    assert_eq!(gates(&pod), ["example.com/other", GATE]);
    assert!(pod["metadata"]["labels"][HELD] == "true" && record(&pod).is_err());
    ns.secret("s", "new").await?;
    let pod = ns.released("p").await?;
    assert_eq!(gates(&pod), ["example.com/other"]);
    assert!(pod["metadata"]["labels"][HELD].is_null() && record(&pod)?["objects"]["secret/s"].is_object());
    Ok(())
}

async fn a_dry_run_shows_the_gate_and_leaves_nothing(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    assert!(is_gated(&ns.dry_run(json!({"spec": parked("s", Via::Env)})).await?.json()?));
    stays("there is no Event", async || Ok(ns.list("events").await?.is_empty())).await
}

async fn what_has_not_opted_in_is_left_alone(cluster: &Cluster) -> Result<()> {
    let missing = json!({"spec": parked("s", Via::Env)});
    let untouched = |pod: Value| assert!(!is_gated(&pod) && record(&pod).is_err(), "{pod}");
    untouched(cluster.plain().await?.dry_run(missing.clone()).await?.json()?);
    untouched(
        cluster
            .gated()
            .await?
            .dry_run(merged(missing.clone(), json!({"metadata": {"labels": {SKIP: "true"}}})))
            .await?
            .json()?,
    );
    let restricted = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
    let mut missing = missing;
    missing["spec"]["containers"][0]["securityContext"] = restricted;
    for name in ["kube-system", SYSTEM] {
        let label = async |value: Value| {
            cluster
                .api
                .patch(
                    &format!("/api/v1/namespaces/{name}"),
                    json!({"metadata": {"labels": {"refgate.dev/enabled": value}}}),
                )
                .await
        };
        label(json!("true")).await?;
        let ns = harness::Namespace { name: name.into(), api: cluster.api.clone() };
        stays("it is not gated", async || Ok(!is_gated(&ns.dry_run(missing.clone()).await?.json()?))).await?;
        label(Value::Null).await?;
    }
    Ok(())
}

async fn what_is_optional_unused_or_made_by_the_pod_is_not_waited_for(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.create("secrets", "empty", json!({})).await?;
    let mut unmounted = parked("s", Via::Volume);
    unmounted["containers"][0]["volumeMounts"] = json!([]);
    let mut synced = merged(
        parked("s", Via::Env),
        json!({"volumes": [{"name": "v", "csi": {"driver": "secrets-store.csi.k8s.io"}}]}),
    );
    synced["containers"][0]["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    let pull = merged(parked("empty", Via::EnvFrom), json!({"imagePullSecrets": [{"name": "absent"}]}));
    for spec in [parked("s", Via::OptionalVolume), parked("empty", Via::Volume), unmounted, synced, pull] {
        assert!(!is_gated(&ns.dry_run(json!({"spec": spec})).await?.json()?), "{spec}");
    }
    Ok(())
}

async fn a_pod_with_a_node_name_is_admitted_unchanged_with_a_warning(cluster: &Cluster) -> Result<()> {
    let response = cluster
        .gated()
        .await?
        .dry_run(json!({"spec": merged(parked("s", Via::Env), json!({"nodeName": "n"}))}))
        .await?;
    assert!(response.json()?["metadata"]["annotations"].is_null() && !is_gated(&response.json()?));
    assert_has(response.warnings.concat(), &["nodeName cannot be held", r#"Secret "s" does not exist"#]);
    Ok(())
}

async fn a_copy_of_a_running_pod_loses_the_record_and_the_label(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "new").await?;
    ns.pod("original", parked("s", Via::Env)).await?;
    let original = ns.released("original").await?;
    assert!(record(&original).is_ok());
    let annotations = merged(original["metadata"]["annotations"].clone(), json!({"example.com/own": "kept"}));
    let metadata = json!({"annotations": annotations, "labels": {HELD: "true", "app": "kept"}});
    let spec = merged(original["spec"].clone(), json!({"nodeName": "n"}));
    let copy = ns.dry_run(json!({"metadata": metadata, "spec": spec})).await?.json()?;
    assert_eq!(copy["metadata"]["annotations"], json!({"example.com/own": "kept"}));
    assert_eq!(copy["metadata"]["labels"], json!({"app": "kept"}));
    Ok(())
}

async fn pods_with_many_references_are_not_gated_for_that_alone_and_are_still_checked(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let names: Vec<_> = (0..20).map(|index| format!("s{index}")).collect();
    for name in &names {
        ns.secret(name, "old").await?;
    }
    cluster.cached(&ns.path("secrets", "s19")).await?;
    let mut spec = parked("s0", Via::EnvFrom);
    spec["containers"][0]["envFrom"] = names.iter().map(|name| json!({"secretRef": {"name": name}})).collect();
    let create = async |name: String| ns.pod(&name, spec.clone()).await;
    let burst = async |prefix: &str| try_join_all((0..6).map(|index| create(format!("{prefix}{index}")))).await;
    for index in 0..10 {
        assert!(!is_gated(&create(format!("next{index}")).await?), "Pod {index} of a series was gated");
    }
    assert!(!burst("together").await?.iter().any(is_gated), "a Pod of a burst was gated");

    // Each change comes straight after a burst, whose reads are the ones that must not be used again.
    let updated = ns.patch("secrets", "s7", json!({"stringData": {"K": "new"}})).await?;
    for pod in burst("updated").await? {
        let pod = ns.released(text(&pod["metadata"]["name"])).await?;
        assert_eq!(record(&pod)?["objects"]["secret/s7"], pin(&updated));
    }
    burst("again").await?;
    ns.delete("secrets", "s11").await?;
    for pod in burst("missing").await? {
        assert!(is_gated(&pod));
        ns.held_for(text(&pod["metadata"]["name"]), r#"Secret "s11" does not exist"#).await?;
    }
    Ok(())
}

async fn audit_mode_warns_and_changes_nothing(cluster: &Cluster) -> Result<()> {
    let ns = cluster.namespace(json!({"refgate.dev/enabled": "audit"})).await?;
    let pod = ns.submit("pods", "p", json!({"spec": parked("s", Via::Env)})).await?;
    let job = ns
        .job("j", json!({"annotations": {"refgate.dev/job-hold": "suspend", WAIT_FOR: "cm/c"}}), parked("s", Via::Env))
        .await?;
    for response in [&pod, &job] {
        assert_has(response.warnings.concat(), &[r#"would wait (audit): Secret "s" does not exist"#]);
    }
    let (pod, job) = (pod.json()?, job.json()?);
    assert!(!is_gated(&pod) && pod["metadata"]["annotations"].is_null() && pod["metadata"]["labels"].is_null());
    assert!(job["spec"]["suspend"] == false && job["spec"]["template"]["metadata"]["annotations"].is_null());
    Ok(())
}

async fn hostile_names_stay_text(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("real", "new").await?;
    // The API does not validate a volume's secretName.
    for (index, name) in ["x/../real", "real?watch=1", "real\n\u{1b}[2J"].into_iter().enumerate() {
        let response = ns.submit("pods", &format!("p{index}"), json!({"spec": parked(name, Via::Volume)})).await?;
        let message = ns.held_for(&format!("p{index}"), "is not a valid name").await?;
        assert!(!message.contains(char::is_control) && response.warnings.len() == 1, "{message} {response:?}");
    }
    Ok(())
}

async fn a_pod_whose_annotations_are_full_is_still_admitted(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    assert!(is_gated(&ns.annotated_pod("p", json!({"a": "x".repeat(256 * 1024 - 1)}), parked("p", Via::Env)).await?));
    satisfy(&ns, "p").await.map(drop)
}

fn add_reference() -> Value {
    json!([{"op": "add", "path": "/spec/containers/0/envFrom", "value": [{"secretRef": {"name": "late"}}]}])
}

async fn a_reference_added_by_a_later_webhook_is_waited_for(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    cluster.add_webhook(&ns, |_| add_reference()).await?;
    // One is confirmed at refgate's first look, and the other is gated at both.
    for (name, via) in [("confirmed", Via::OptionalVolume), ("gated", Via::Volume)] {
        let pod = ns.pod(name, parked("late", via)).await?;
        assert!(gates(&pod) == [GATE] && record(&pod).is_err(), "{pod}");
        ns.held_for(name, "envFrom").await?;
    }
    ns.secret("late", "new").await?;
    ns.released("confirmed").await.and(ns.released("gated").await).map(drop)
}

async fn a_node_name_set_by_a_later_webhook_does_not_fail_the_creation(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    cluster.add_webhook(&ns, |_| json!([{"op": "add", "path": "/spec/nodeName", "value": "n"}])).await?;
    let pod = ns.dry_run(json!({"spec": parked("s", Via::Env)})).await?.json()?;
    assert!(pod["spec"]["nodeName"] == "n" && gates(&pod).is_empty() && pod["metadata"]["labels"][HELD].is_null());
    Ok(())
}

async fn a_reference_added_after_the_last_review_is_reported(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    // Its first change makes refgate run again, and refgate's answer to that makes it run again.
    let twice = |pod: &Value| {
        if pod["spec"]["imagePullSecrets"].is_null() {
            json!([{"op": "add", "path": "/spec/imagePullSecrets", "value": [{"name": "first"}]}])
        } else {
            add_reference()
        }
    };
    cluster.add_webhook(&ns, twice).await?;
    // A Pod from the second in which the namespace opted in may have been created before that.
    let mut count = 0;
    let event = until("the Event", async || {
        count += 1;
        assert!(!is_gated(&ns.pod(&format!("p{count}"), parked("s", Via::OptionalVolume)).await?));
        Ok(ns.list("events").await?.into_iter().find(|event| event["reason"] == "Unchecked"))
    })
    .await?;
    assert_has(text(&event["message"]), &[r#"Another webhook added Secret "late""#]);
    Ok(())
}
