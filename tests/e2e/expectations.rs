//! `wait-for`, `ignore` and placeholders.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Via, is_gated, parked, reader};
use serde_json::json;

tests! {
    Api:
        each_condition_holds_until_it_is_met,
        a_bad_entry_is_quoted_everywhere_and_holds_until_it_is_corrected,
        ignoring_an_object_takes_effect_on_a_held_pod,
        a_replicator_target_that_has_values_is_held_for_the_grace_period_at_most,
        an_object_that_is_being_deleted_does_not_count;
    Nodes:
        containers_read_what_arrives_late;
}

const REPLICATOR: &str = "replicator.v1.mittwald.de";

async fn each_condition_holds_until_it_is_met(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let secret = ns.create("secrets", "s", json!({"stringData": {"K": "old", "blank": ""}})).await?;
    let next = text(&secret["metadata"]["resourceVersion"]).parse::<u64>()? + 1;
    let cases = [
        ("rv", format!("Secrets/s  rv={next},\r\n"), "has not reached resourceVersion"),
        ("key", "secret/s key=blank".into(), "has an empty key"),
        ("annotation", "secret/s annotation:a/b=2".into(), "does not have annotation"),
        ("uid", "secret/s uid=0".into(), "does not have UID"),
        ("huge", format!("secret/s rv={}", "9".repeat(50)), "has not reached resourceVersion"),
    ];
    for (name, entry, why) in &cases {
        ns.annotated_pod(name, json!({WAIT_FOR: entry}), parked("s", Via::Env)).await?;
        ns.held_for(name, why).await?;
    }
    ns.patch("secrets", "s", json!({"metadata": {"annotations": {"a/b": "2"}}, "stringData": {"blank": "x"}})).await?;
    for name in ["rv", "key", "annotation"] {
        ns.released(name).await?;
    }
    ns.stays_held("huge").await?;
    ns.held_for("uid", "UID").await?;
    ns.patch(
        "pods",
        "uid",
        json!({"metadata": {"annotations": {WAIT_FOR: format!("secret/s uid={}", text(&secret["metadata"]["uid"]))}}}),
    )
    .await?;
    ns.released("uid").await.map(drop)
}

async fn a_bad_entry_is_quoted_everywhere_and_holds_until_it_is_corrected(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "new").await?;
    for (name, correction) in [("corrected", json!("secret/s key=K")), ("removed", json!(null))] {
        let fields = json!({"metadata": {"annotations": {WAIT_FOR: "secret/s kee=K"}}, "spec": parked("s", Via::Env)});
        let warning = ns.submit("pods", name, fields).await?.warnings.concat();
        let (message, event) = (ns.held_for(name, "not understood").await?, ns.event(name, "Held").await?);
        for said in [warning.as_str(), &message, text(&event["message"])] {
            assert_has(said, &[r#""secret/s kee=K""#, "rv=N uid=U key=K annotation:A=V"]);
        }
        ns.patch("pods", name, json!({"metadata": {"annotations": {WAIT_FOR: correction}}})).await?;
        ns.released(name).await?;
    }
    Ok(())
}

async fn ignoring_an_object_takes_effect_on_a_held_pod(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    ns.patch("pods", "p", json!({"metadata": {"annotations": {"refgate.dev/ignore": "secret/p"}}})).await?;
    assert_eq!(record(&ns.released("p").await?)?, json!({"v": 1}));
    Ok(())
}

async fn a_replicator_target_that_has_values_is_held_for_the_grace_period_at_most(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    // The replicator writes nothing, not even its annotation, to a target that already equals the source.
    let metadata = json!({"annotations": {format!("{REPLICATOR}/replicate-from"): "a/b"}});
    for (name, value) in [("blank", ""), ("equal", "new")] {
        ns.create("secrets", name, json!({"metadata": metadata, "stringData": {"K": value}})).await?;
        ns.pod(name, parked(name, Via::EnvFrom)).await?;
    }
    ns.released("equal").await?;
    ns.held_for("blank", "kubernetes-replicator").await?;
    ns.stays_held("blank").await
}

async fn an_object_that_is_being_deleted_does_not_count(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.create("secrets", "p", json!({"metadata": {"finalizers": ["example.com/slow"]}, "stringData": {"K": "old"}}))
        .await?;
    ns.delete("secrets", "p").await?;
    ns.pod("p", parked("p", Via::Env)).await?;
    ns.held_for("p", "is being deleted").await?;
    ns.patch("secrets", "p", json!({"metadata": {"finalizers": null}})).await?;
    ns.held_for("p", "does not exist").await?;
    satisfy(&ns, "p").await.map(drop)
}

async fn containers_read_what_arrives_late(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.create(
        "secrets",
        "replica",
        json!({"metadata": {"annotations": {format!("{REPLICATOR}/replicate-from"): "a/b"}}}),
    )
    .await?;
    ns.create("secrets", "key", json!({})).await?;
    ns.secret("revision", "old").await?;
    assert!(is_gated(&ns.pod("replica", reader("replica", Via::EnvFrom)).await?));
    assert!(is_gated(&ns.pod("key", reader("key", Via::Env)).await?));
    assert!(is_gated(
        &ns.annotated_pod("optional", json!({WAIT_FOR: "secret/optional"}), reader("optional", Via::OptionalVolume))
            .await?
    ));
    ns.job(
        "revision",
        json!({"annotations": {WAIT_FOR: "secret/revision annotation:rev=2"}}),
        reader("revision", Via::Env),
    )
    .await?;
    ns.held_for("revision", "annotation").await?;
    ns.stays_held("replica").await?;

    ns.secret("optional", "new").await?;
    let filled = json!({"metadata": {"annotations": {format!("{REPLICATOR}/replicated-from-version"): "7", "rev": "2"}}, "stringData": {"K": "new"}});
    for name in ["replica", "key", "revision"] {
        ns.patch("secrets", name, filled.clone()).await?;
    }
    for name in ["replica", "key", "optional", "revision"] {
        assert_eq!(ns.saw(name).await?, "new", "{name}");
    }
    Ok(())
}
