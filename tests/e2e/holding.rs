//! What the controller does with a held Pod.

use crate::support::*;
use anyhow::Result;
use harness::{BUSYBOX, Cluster, Via, condition, is_gated, keeper, merged, parked, reader, until};
use serde_json::{Value, json};

tests! {
    Api:
        the_condition_and_events_list_every_reason_and_follow_it,
        each_policy_does_its_own_thing_at_the_timeout,
        what_may_be_missing_by_design_is_held_for_the_grace_period_only,
        a_pod_that_loses_its_label_and_annotations_is_still_looked_after,
        pods_held_when_their_namespace_opts_out_are_still_looked_after,
        a_pod_created_again_under_its_name_is_judged_afresh,
        the_skip_label_lets_a_held_pod_go,
        a_gate_removed_by_hand_is_tidied_up_after,
        a_release_that_is_refused_is_reported_and_tried_again;
    Nodes:
        every_kind_of_workload_waits_for_its_secret_and_starts_without_errors;
}

async fn the_condition_and_events_list_every_reason_and_follow_it(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let mut spec = parked("db", Via::Env);
    spec["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "app"}}]);
    ns.pod("p", spec).await?;
    let first = ns.held_for("p", "db").await?;
    assert_eq!(
        first,
        r#"Secret "db" does not exist (container "c", env K); ConfigMap "app" does not exist (container "c", envFrom)"#
    );
    ns.create("secrets", "db", json!({})).await?;
    ns.create("configmaps", "app", json!({})).await?;
    let second = r#"Secret "db" has no key "K" (container "c", env K)"#;
    ns.await_pod("p", "the new reason", |pod| {
        (condition(pod)["message"] == second && condition(pod)["reason"] == "KeyMissing").then_some(())
    })
    .await?;
    ns.stays_held("p").await?;
    ns.patch("secrets", "db", json!({"stringData": {"K": "new"}})).await?;
    ns.await_pod("p", "the condition to turn", |pod| {
        (condition(pod)["status"] == "True" && !is_gated(pod)).then_some(())
    })
    .await?;
    ns.event("p", "Confirmed").await?;
    let events = ns.events("p").await?;
    for message in [first.as_str(), second] {
        assert_eq!(events.iter().filter(|event| event["message"] == message).count(), 1, "{events:?}");
    }
    Ok(())
}

async fn each_policy_does_its_own_thing_at_the_timeout(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let cases = [("safe", "", true), ("safe", "cm/c", false), ("hold", "", false), ("release", "cm/c", true)];
    for (index, (policy, wait_for, _)) in cases.iter().enumerate() {
        let annotations = json!({TIMEOUT: "3s", ON_TIMEOUT: policy, WAIT_FOR: wait_for});
        assert!(is_gated(&ns.annotated_pod(&format!("p{index}"), annotations, parked("s", Via::Env)).await?));
    }
    for (index, (_, _, released)) in cases.iter().enumerate() {
        let name = format!("p{index}");
        let event = ns.event(&name, if *released { "TimedOut" } else { "StillHeld" }).await?;
        assert_has(&event, &["Warning", "timeout of 3s", "does not exist"]);
        if *released {
            let pod = ns.released(&name).await?;
            let time = |value: &Value| text(value).parse::<jiff::Timestamp>();
            assert!(
                time(&event["firstTimestamp"])?.duration_since(time(&pod["metadata"]["creationTimestamp"])?).as_secs()
                    >= 3
            );
            assert_eq!(record(&pod)?["incomplete"], true);
        } else {
            ns.stays_held(&name).await?;
        }
    }
    Ok(())
}

async fn what_may_be_missing_by_design_is_held_for_the_grace_period_only(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.create("secrets", "tls", json!({"type": "kubernetes.io/tls", "data": {"tls.crt": "", "tls.key": ""}})).await?;
    ns.secret("plain", "new").await?;
    let mut sub_path = parked("plain", Via::Volume);
    sub_path["containers"][0]["volumeMounts"][0]["subPath"] = json!("other");
    let after_init = merged(parked("s", Via::Env), json!({"initContainers": [{"name": "i", "image": BUSYBOX}]}));
    let cases = [
        ("init", after_init, "does not exist"),
        ("tls", parked("tls", Via::Volume), "placeholder"),
        ("sub-path", sub_path, "subPath"),
    ];
    for (name, spec, _) in &cases {
        assert!(is_gated(&ns.pod(name, spec.clone()).await?), "{name}");
    }
    for (name, _, why) in cases {
        assert_has(ns.event(name, "GraceExpired").await?, &["Warning", "grace period of 10s", why]);
        assert!(!is_gated(&ns.get("pods", name).await?));
        until("a warning in the log", async || {
            let says_why = |line: &str| ["WARN", &ns.name, why].iter().all(|part| line.contains(part));
            Ok(cluster.refgate_logs().await?.lines().any(says_why).then_some(()))
        })
        .await?;
    }
    Ok(())
}

async fn a_pod_that_loses_its_label_and_annotations_is_still_looked_after(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.annotated_pod("p", json!({TIMEOUT: "1h"}), parked("p", Via::Env)).await?;
    let strip = async || ns.patch("pods", "p", json!({"metadata": {"labels": null, "annotations": null}})).await;
    strip().await?;
    ns.await_pod("p", "the label to come back", |pod| (pod["metadata"]["labels"][HELD] == "true").then_some(()))
        .await?;
    strip().await?;
    ns.stays_held("p").await?;
    satisfy(&ns, "p").await.map(drop)
}

async fn pods_held_when_their_namespace_opts_out_are_still_looked_after(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    ns.set_label(None).await?;
    ns.stays_held("p").await?;
    satisfy(&ns, "p").await.map(drop)
}

async fn a_pod_created_again_under_its_name_is_judged_afresh(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    for round in 0..10 {
        // The release of each Pod races its replacement, which needs something else.
        ns.pod("p", parked(&format!("s{round}"), Via::Env)).await?;
        ns.secret(&format!("s{round}"), "new").await?;
        ns.delete("pods", "p").await?;
    }
    hold(&ns, "p").await?;
    ns.stays_held("p").await?;
    satisfy(&ns, "p").await.map(drop)
}

async fn the_skip_label_lets_a_held_pod_go(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    ns.patch("pods", "p", json!({"metadata": {"labels": {SKIP: "true"}}})).await?;
    assert_eq!(record(&ns.released("p").await?)?["incomplete"], true);
    ns.event("p", "Skipped").await.map(drop)
}

async fn a_gate_removed_by_hand_is_tidied_up_after(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    ns.patch("pods", "p", json!({"spec": {"schedulingGates": null}})).await?;
    let is_tidy =
        |pod: &Value| pod["metadata"]["labels"][HELD].is_null() && condition(pod)["reason"] == "ReleasedByHand";
    ns.await_pod("p", "the label and the condition", |pod| is_tidy(pod).then_some(())).await?;
    assert_eq!(ns.event("p", "ReleasedByHand").await?["type"], "Warning");
    Ok(())
}

async fn a_release_that_is_refused_is_reported_and_tried_again(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    let policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]});
    let constraints = json!({"resourceRules": [rule], "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}});
    let policy =
        json!({"matchConstraints": constraints, "validations": [{"expression": "false", "message": "frozen"}]});
    cluster.api.post(policies, json!({"metadata": {"name": ns.name}, "spec": policy})).await?;
    let binding =
        json!({"metadata": {"name": ns.name}, "spec": {"policyName": ns.name, "validationActions": ["Deny"]}});
    cluster.api.post(&policies.replace("policies", "policybindings"), binding).await?;
    let change = json!({"metadata": {"labels": {"a": "b"}}});
    until("the policy", async || {
        Ok(cluster.api.patch(&(ns.path("pods", "p") + "?dryRun=All"), change.clone()).await.err())
    })
    .await?;
    ns.secret("p", "new").await?;
    assert_has(ns.event("p", "ReleaseFailed").await?, &["frozen"]);
    cluster.api.delete(&format!("{policies}/{}", ns.name)).await?;
    ns.released("p").await.map(drop)
}

async fn every_kind_of_workload_waits_for_its_secret_and_starts_without_errors(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let long_running = ["deployments", "statefulsets", "daemonsets"];
    for plural in long_running {
        workload(&ns, plural, plural, keeper("s"), json!({})).await?;
    }
    ns.job("job", json!({}), reader("s", Via::Volume)).await?.json()?;
    let template = json!({"metadata": {"annotations": {WAIT_FOR: "cm/go"}}, "spec": {"template": {"spec": reader("s", Via::Env)}}});
    ns.create(
        "cronjobs",
        "cron",
        json!({"spec": {"schedule": "* * * * *", "concurrencyPolicy": "Forbid", "jobTemplate": template}}),
    )
    .await?;
    // It has missed a run, so it need not wait for the next minute.
    cluster.api.patch(&(ns.path("cronjobs", "cron") + "/status"), json!({"status": {"lastScheduleTime": format!("{:.0}", jiff::Timestamp::now() - jiff::SignedDuration::from_mins(2))}})).await?;
    for name in long_running.iter().chain(&["job", "cron"]) {
        ns.held_for(name, r#"Secret "s" does not exist"#).await?;
    }
    ns.secret("s", "new").await?;
    for name in long_running {
        assert_eq!(printed(&ns, &ns.running(name).await?).await?, "new", "{name}");
    }
    assert_eq!(ns.saw("job").await?, "new");
    ns.held_for("cron", r#"ConfigMap "go" does not exist (refgate.dev/wait-for)"#).await?;
    ns.create("configmaps", "go", json!({})).await?;
    assert_eq!(ns.saw("cron").await?, "new");
    let not_found = |event: &Value| text(&event["message"]).contains("\"s\" not found");
    assert!(!ns.list("events").await?.iter().any(not_found));
    ns.delete("cronjobs", "cron").await.map(drop)
}
