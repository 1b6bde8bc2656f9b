//! `wait-for` on other resources, on a number that only rises, and on a Pod whose revision has been left behind.

use crate::{producers::*, support::*};
use anyhow::{Context, Result};
use harness::{Cluster, Kind, Namespace, Producer, Via, deployment, is_gated, merged, parked, reader};
use serde_json::{Value, json};

tests! {
    Api:
        kinds_are_taken_as_kubectl_takes_them,
        a_ready_condition_from_before_the_latest_change_does_not_count,
        a_resource_that_is_not_listed_gets_a_message_that_names_the_chart_value,
        an_entry_that_names_the_owner_of_the_pod_is_refused,
        an_annotation_can_be_asked_to_have_reached_a_number,
        a_superseded_pod_is_exempt_from_its_hints_even_if_it_asks_to_be_held;
    Nodes:
        a_pod_starts_only_after_its_migration_has_completed;
}

/// A PodSpec that nothing but a `wait-for` can hold.
fn idle() -> Value {
    parked("absent", Via::OptionalVolume)
}

async fn waiting_for(ns: &Namespace, name: &str, entry: &str) -> Result<Value> {
    ns.annotated_pod(name, json!({WAIT_FOR: entry}), idle()).await
}

fn hinted(revision: u32, annotations: Value) -> Value {
    merged(deployment(revision, idle()), json!({"spec": {"template": {"metadata": {"annotations": annotations}}}}))
}

async fn a_pod_starts_only_after_its_migration_has_completed(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "new").await?;
    ns.annotated_pod("app", json!({WAIT_FOR: "job/migrate condition=Complete"}), reader("s", Via::Env)).await?;
    waiting_for(&ns, "long", "jobs.batch/migrate condition=complete=TRUE").await?;
    waiting_for(&ns, "failure", "Job/migrate condition=Failed").await?;
    held_as(&ns, "app", "ObjectMissing", r#"Job "migrate" does not exist"#).await?;

    let job = json!({"spec": {"suspend": true, "template": {"spec": reader("s", Via::Env)}}});
    ns.create("jobs", "migrate", job).await?;
    held_as(&ns, "app", "ExpectationUnmet", r#"Job "migrate" does not have the condition Complete=True"#).await?;
    ns.stays_held("long").await?;

    ns.patch("jobs", "migrate", json!({"spec": {"suspend": false}})).await?;
    ns.released("app").await?;
    assert_eq!(ns.get("jobs", "migrate").await?["status"]["succeeded"], 1);
    assert_eq!(ns.saw("app").await?, "new");
    ns.released("long").await?;
    ns.held_for("failure", "does not have the condition Failed=True").await?;
    assert!(!is_gated(&waiting_for(&ns, "later", "job/migrate condition=Complete").await?));
    Ok(())
}

async fn kinds_are_taken_as_kubectl_takes_them(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let pod = merged(idle(), json!({"restartPolicy": "Always"}));
    workload(&ns, "deployments", "db", pod.clone(), json!({})).await?;
    let forms = ["deploy", "deployment", "Deployments", "deployments.apps", "DEPLOY", "Deployment.apps"];
    for (index, form) in forms.iter().enumerate() {
        let name = format!("p{index}");
        waiting_for(&ns, &name, &format!("{form}/db condition=Available")).await?;
        held_as(&ns, &name, "ExpectationUnmet", r#"Deployment "db" does not have the condition Available=True"#)
            .await?;
    }
    waiting_for(&ns, "down", "deploy/db condition=Available=False").await?;
    ns.released("down").await?;
    // A Deployment that wants no Pods is available without a node.
    ns.patch("deployments", "db", json!({"spec": {"replicas": 0}})).await?;
    for index in 0..forms.len() {
        ns.released(&format!("p{index}")).await?;
    }

    waiting_for(&ns, "exists", "sts/queue").await?;
    held_as(&ns, "exists", "ObjectMissing", r#"StatefulSet "queue" does not exist"#).await?;
    workload(&ns, "statefulsets", "queue", pod, json!({"replicas": 0})).await?;
    ns.released("exists").await.map(drop)
}

async fn a_ready_condition_from_before_the_latest_change_does_not_count(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    // A Certificate's condition tells which generation it is about, and an ExternalSecret's does not.
    let play = async |kind: Kind| {
        let name = &kind.plural();
        let producer = Producer::synced(kind, &ns, name, "old").await?;
        producer.apply("new").await?;
        waiting_for(&ns, name, &format!("{}/{} condition=Ready", kind.resource(), producer.name)).await?;
        ns.held_for(name, &format!("{kind:?} \"{}\"", producer.name)).await?;
        producer.fail().await?;
        ns.stays_held(name).await?;
        producer.sync().await?;
        ns.released(name).await.map(drop)
    };
    let (certificate, external_secret) = (play(Kind::Certificate), play(Kind::ExternalSecret));
    side_by_side![certificate, external_secret]?;
    never_said(cluster, &ns, Producer::MESSAGE).await
}

async fn a_resource_that_is_not_listed_gets_a_message_that_names_the_chart_value(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    // refgate may read Pods for other reasons, which must not let a tenant ask about them.
    ns.pod("there", idle()).await?;
    for (name, entry) in [("readable", "pod/there"), ("known", "service/db"), ("unknown", "widgets.example.com/w")] {
        let fields = json!({"metadata": {"annotations": {WAIT_FOR: entry}}, "spec": idle()});
        assert_has(ns.submit("pods", name, fields).await?.warnings.concat(), &["waitFor.resources"]);
        held_as(&ns, name, "InvalidAnnotation", "waitFor.resources").await?;
    }
    Ok(())
}

async fn an_entry_that_names_the_owner_of_the_pod_is_refused(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let entry = json!({WAIT_FOR: "job/own condition=Complete"});
    // The entry itself is sound: on another Pod it is merely unmet.
    ns.job("own", json!({"annotations": entry}), idle()).await?.json()?;
    ns.annotated_pod("other", entry, idle()).await?;
    held_as(&ns, "other", "ExpectationUnmet", r#"Job "own""#).await?;
    held_as(&ns, "own", "InvalidAnnotation", "own").await?;

    ns.apply("test", &hinted(1, json!({WAIT_FOR: "deploy/web condition=Available"}))).await?;
    held_as(&ns, "web", "InvalidAnnotation", "web").await.map(drop)
}

async fn an_annotation_can_be_asked_to_have_reached_a_number(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let (entry, unmet) = (
        "secret/s annotation:example.com/revision>=10",
        r#"does not have annotation "example.com/revision" with a number of at least 10"#,
    );
    let annotate = async |value: &str| {
        ns.patch("secrets", "s", json!({"metadata": {"annotations": {"example.com/revision": value}}})).await
    };
    ns.secret("s", "old").await?;
    waiting_for(&ns, "missing", entry).await?;
    held_as(&ns, "missing", "ExpectationUnmet", unmet).await?;
    // As text, both of these sort after "10".
    for (name, value) in [("lower", "9"), ("words", "ten")] {
        annotate(value).await?;
        waiting_for(&ns, name, entry).await?;
        held_as(&ns, name, "ExpectationUnmet", unmet).await?;
    }
    let equal = annotate("10").await?;
    for name in ["missing", "lower", "words"] {
        confirmed_with(&ns, name, &equal).await?;
    }
    annotate("100").await?;
    assert!(!is_gated(&waiting_for(&ns, "higher", entry).await?));
    waiting_for(&ns, "bad", "secret/s annotation:example.com/revision>=ten").await?;
    held_as(&ns, "bad", "InvalidAnnotation", ">=ten").await.map(drop)
}

async fn a_superseded_pod_is_exempt_from_its_hints_even_if_it_asks_to_be_held(cluster: &Cluster) -> Result<()> {
    let replace_an_old_pod = async |on_timeout: &str| {
        let ns = cluster.gated().await?;
        let release = async |revision: u32| {
            let hint = format!("secret/s annotation:example.com/revision={revision}");
            ns.apply("test", &hinted(revision, json!({WAIT_FOR: hint, ON_TIMEOUT: on_timeout}))).await?;
            // The Pod of the current revision does wait for its hint.
            let pod = ns.pod_of(revision).await?;
            ns.held_for(&pod, "does not have annotation").await?;
            let annotations = json!({"example.com/revision": revision.to_string()});
            ns.patch("secrets", "s", json!({"metadata": {"annotations": annotations}})).await?;
            ns.released(&pod).await
        };
        ns.secret("s", "old").await?;
        release(1).await?;
        // Its Pod never gets a node, so the rollout stalls with the Secret already at the next revision.
        release(2).await?;
        let replacement = evict(&ns, 1).await?;
        anyhow::Ok((ns, replacement))
    };
    for on_timeout in ["safe", "hold"] {
        let (ns, pod) = replace_an_old_pod(on_timeout).await?;
        unconfirmed_at_once(&ns, &pod).await.context(on_timeout)?;
    }
    Ok(())
}
