//! Producers that the chart's values declare, and the built-in ones whose status has no generation.

use crate::{producers::*, support::*};
use anyhow::{Context, Result, ensure};
use harness::{Cluster, Kind, Namespace, Producer, Via, condition, is_gated, merged, parked, until};
use serde_json::{Value, json};

tests! {
    Api:
        a_status_with_no_generation_holds_until_the_target_is_written_and_a_new_label_holds_nothing,
        a_cluster_external_secret_holds_until_its_copy_has_synced,
        a_condition_with_no_generation_says_that_it_may_be_old,
        the_commands_name_an_owner_that_is_not_followed;
    Alone:
        the_documented_declarations_work_in_both_installs_and_a_bad_one_fails_the_upgrade;
}

fn custom(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

async fn write_secret(ns: &Namespace, name: &str, value: &str, owner: Option<&Value>) -> Result<Value> {
    let metadata = json!({"name": name, "ownerReferences": owner.map(owned_by)});
    ns.apply(
        "operator",
        &json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"K": value}}),
    )
    .await
}

fn conditions(all: &[(&str, &str, Option<i64>)]) -> Value {
    let each =
        all.iter().map(|(name, status, seen)| json!({"type": name, "status": status, "observedGeneration": seen}));
    json!({"conditions": Vec::from_iter(each)})
}

/// Waits until admission warns with these words of a Pod that reads the Secret.
async fn await_warning(ns: &Namespace, secret: &str, words: &str) -> Result<()> {
    until(&format!("a warning with {words:?}"), async || {
        let warnings = ns.dry_run(json!({"spec": parked(secret, Via::OptionalVolume)})).await?.warnings;
        Ok(warnings.concat().contains(words).then_some(()))
    })
    .await
}

async fn a_status_with_no_generation_holds_until_the_target_is_written_and_a_new_label_holds_nothing(
    cluster: &Cluster,
) -> Result<()> {
    cluster.define_kind("onepassword.com", "OnePasswordItem", true, "v1", &[]).await?;
    let ns = cluster.gated().await?;
    let item = |path: &str| custom("onepassword.com/v1", "OnePasswordItem", "s", json!({"itemPath": path}));
    let stored = ns.apply("editor", &item("first")).await?;
    await_warning(&ns, "s", "OnePasswordItem").await?;
    write_secret(&ns, "s", "first", Some(&stored)).await?;
    ns.report(&stored, conditions(&[("Ready", "True", None)])).await?;

    // All of this may well happen within one second, which is all that the API's times resolve.
    for value in ["second", "third"] {
        ns.apply("editor", &item(value)).await?;
        ns.pod(value, parked("s", Via::Env)).await?;
        held_as(&ns, value, "ProducerPending", "does not show that it has synced").await?;
        confirmed_with(&ns, value, &write_secret(&ns, "s", value, Some(&stored)).await?).await?;
    }
    next_second().await?;
    ns.apply("editor", &merged(item("third"), json!({"metadata": {"labels": {"chart": "2"}}}))).await?;
    ns.pod("relabelled", parked("s", Via::Env)).await?;
    never_held(&ns, "relabelled").await
}

async fn a_cluster_external_secret_holds_until_its_copy_has_synced(cluster: &Cluster) -> Result<()> {
    cluster.define_kind("external-secrets.io", "ClusterExternalSecret", false, "v1", &[]).await?;
    let ns = covered(cluster).await?;
    // It is found by its target's name in every namespace, so that must be no other test's.
    let child = Producer::new(Kind::ExternalSecret, &ns, &ns.name);
    let spec = |value| json!({"namespaces": [ns.name], "externalSecretSpec": child.manifest(value)["spec"]});
    let all = "/apis/external-secrets.io/v1/clusterexternalsecrets";
    let parent =
        ns.api.post(all, custom("external-secrets.io/v1", "ClusterExternalSecret", &ns.name, spec("old"))).await?;
    await_warning(&ns, &ns.name, "ClusterExternalSecret").await?;
    let owned = json!({"metadata": {"ownerReferences": owned_by(&parent)}});
    child.sync_from(&child.apply_with("old", owned.clone()).await?).await?;
    ns.pod("before", child.parked()).await?;
    never_held(&ns, "before").await?;

    ns.api.patch(&format!("{all}/{}", ns.name), json!({"spec": spec("new")})).await?;
    ns.pod("after", child.parked()).await?;
    held_as(&ns, "after", "ProducerPending", "by ClusterExternalSecret").await?;
    child.apply_with("new", owned).await?;
    held_as(&ns, "after", "ProducerPending", "by ExternalSecret").await?;
    confirmed_with(&ns, "after", &child.sync().await?).await
}

async fn a_condition_with_no_generation_says_that_it_may_be_old(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("s", "value").await?;
    // A Job's conditions have no generation, and one with another manager is left alone by Kubernetes.
    let spec = json!({"managedBy": "example.com/none", "suspend": true, "template": {"spec": parked("s", Via::Env)}});
    let job = ns.create("jobs", "j", json!({"spec": spec})).await?;
    let report = async |reason| {
        ns.report(&job, json!({"conditions": [{"type": "Suspended", "status": "True", "reason": reason}]})).await
    };
    report("Before").await?;
    next_second().await?;
    ns.patch("jobs", "j", json!({"spec": {"parallelism": 2}})).await?;
    ns.annotated_pod("p", json!({WAIT_FOR: "job/j condition=Suspended"}), parked("s", Via::Env)).await?;
    held_as(&ns, "p", "ExpectationUnmet", "no observedGeneration").await?;
    report("After").await?;
    confirmed_with(&ns, "p", &ns.get("secrets", "s").await?).await
}

async fn the_commands_name_an_owner_that_is_not_followed(cluster: &Cluster) -> Result<()> {
    cluster.define_kind("example.org", "Gizmo", true, "v1", &[]).await?;
    let ns = cluster.gated().await?;
    let gizmo = ns.apply("editor", &custom("example.org/v1", "Gizmo", "g", json!({}))).await?;
    write_secret(&ns, "s", "value", Some(&gizmo)).await?;
    ns.apply("editor", &harness::deployment(1, parked("s", Via::Env))).await?;
    for command in ["doctor", "scan", "explain deployment/web"] {
        let said = cluster.refgate(&format!("{command} -n {}", ns.name)).await?;
        assert_has(said.stdout, &["which owns secret/s", "producers: {gizmos.example.org: {}}"]);
    }
    Ok(())
}

async fn the_documented_declarations_work_in_both_installs_and_a_bad_one_fails_the_upgrade(
    cluster: &Cluster,
) -> Result<()> {
    let page = repository_file("docs/producers.md")?;
    let examples = page.split("```yaml\n").skip(1).filter_map(|block| block.split("```").next());
    let mut files = Vec::new();
    for (index, example) in examples.enumerate() {
        files.push(cluster.write(&format!("values-{index}.yaml"), example)?);
    }
    let upgrade = async |more: &[&str]| {
        let mut helm = cluster.helm()?;
        helm.args(files.iter().map(|file| format!("--values={}", file.display())));
        cluster.upgrade_with(helm, more).await?;
        cluster.replicas().await
    };
    for (group, kind) in [("example.com", "Widget"), ("example.com", "Gadget"), ("rds.aws.m.upbound.io", "Instance")] {
        cluster.define_kind(group, kind, true, "v1", &[]).await?;
    }
    for is_listed in [false, true] {
        let ns = cluster.gated().await?;
        let listed = format!("rbac.namespaces={{{}}}", ns.name);
        upgrade(&[&*listed][..usize::from(is_listed)]).await?;
        await_gating(&ns, true).await?;
        doctor_says(
            cluster,
            &format!("-n {}", ns.name),
            &["gadgets.example.com, instances", "widgets.example.com; not"],
        )
        .await?;
        let (widget, gadget, instance) = (by_its_name(&ns), by_expressions(&ns), crossplane(&ns));
        side_by_side![widget, gadget, instance].context(is_listed)?;
    }

    let before = cluster.replica_pods().await?;
    let refused = upgrade(&[r"producers.gadgets\.example\.com.synced=self.status.applied =="]).await;
    assert_has(
        format!("{:#}", refused.err().context("it was installed")?),
        &["gadgets.example.com", "is declared wrongly: synced"],
    );
    let uids = |pods: &[Value]| Vec::from_iter(pods.iter().map(|pod| pod["metadata"]["uid"].clone()));
    assert_eq!(uids(&cluster.replica_pods().await?), uids(&before));
    cluster.upgrade(&[]).await
}

async fn by_its_name(ns: &Namespace) -> Result<()> {
    let widget = |value| custom("example.com/v1", "Widget", "w", json!({"value": value}));
    let stored = ns.apply("editor", &widget("old")).await?;
    write_secret(ns, "of-widget", "old", Some(&stored)).await?;
    ns.report(&stored, conditions(&[("Ready", "True", Some(1))])).await?;
    ns.apply("editor", &widget("new")).await?;
    ns.pod("widget", parked("of-widget", Via::Env)).await?;
    ns.annotated_pod("asking", json!({WAIT_FOR: "widget/w condition=Ready"}), parked("none", Via::OptionalVolume))
        .await?;
    held_as(ns, "widget", "ProducerPending", "widgets.example.com \"w\"").await?;
    held_as(ns, "asking", "ExpectationUnmet", "only from before its latest change").await?;
    let written = write_secret(ns, "of-widget", "new", Some(&stored)).await?;
    ns.report(&stored, conditions(&[("Ready", "True", Some(2))])).await?;
    ns.released("asking").await?;
    confirmed_with(ns, "widget", &written).await
}

async fn by_expressions(ns: &Namespace) -> Result<()> {
    let stored = ns.apply("editor", &custom("example.com/v1", "Gadget", "g", json!({"output": "of-gadget"}))).await?;
    await_warning(ns, "of-gadget", "gadgets.example.com").await?;
    ns.pod("gadget", parked("of-gadget", Via::OptionalVolume)).await?;
    ns.report(&stored, json!({"phase": "Error"})).await?;
    held_as(ns, "gadget", "ProducerFailed", FAILED).await?;
    ns.report(&stored, json!({"applied": Producer::MESSAGE})).await?;
    let said = held_as(ns, "gadget", "ProducerPending", "expression for synced fails").await?;
    ensure!(!said.contains(Producer::MESSAGE), "{said}");
    let written = write_secret(ns, "of-gadget", "new", None).await?;
    ns.report(&stored, json!({"applied": 1, "phase": "Done"})).await?;
    confirmed_with(ns, "gadget", &written).await
}

async fn crossplane(ns: &Namespace) -> Result<()> {
    let spec = json!({"writeConnectionSecretToRef": {"name": "of-instance"}});
    let stored = ns.apply("editor", &custom("rds.aws.m.upbound.io/v1", "Instance", "db", spec)).await?;
    write_secret(ns, "of-instance", "a part", Some(&stored)).await?;
    ns.report(&stored, conditions(&[("Synced", "True", Some(1)), ("Ready", "False", Some(1))])).await?;
    ensure!(is_gated(&ns.pod("instance", parked("of-instance", Via::Env)).await?));
    held_as(ns, "instance", "ProducerPending", PENDING).await?;
    let written = write_secret(ns, "of-instance", "whole", Some(&stored)).await?;
    ns.report(&stored, conditions(&[("Synced", "True", Some(1)), ("Ready", "True", None)])).await?;
    confirmed_with(ns, "instance", &written).await?;
    ensure!(condition(&ns.get("pods", "instance").await?)["reason"] == "Confirmed");
    Ok(())
}
