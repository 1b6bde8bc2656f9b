//! Pods of a release whose installer has not sent everything yet.

use crate::{producers::*, support::*};
use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use harness::{
    Answer, Cluster, Intercept, Kind, Namespace, Output, Producer, Via, condition, deployment, from_config_map,
    is_gated, keeper, merged, on, parked, reader, run, throughout, tools::Tool, until,
};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::{process::Command, try_join};

tests! {
    Api:
        a_helm_upgrade_waits_for_a_producer_only_if_it_changes_it,
        a_forged_huge_or_corrupt_release_record_is_passed_over_and_never_quoted;
    Nodes:
        helm_finishes_with_wait_hooks_atomic_and_rollback;
    Alone:
        what_is_waited_for_follows_the_crds_the_permissions_and_the_chart_values;
}

pub const ARGO: &str = "argocd-controller";
const APPLYING: &str = "may still be changed by";
const LOOKING_AHEAD: &str = "Helm has yet to apply";
/// The default of `rollouts.settle`.
const SETTLE_SECONDS: i64 = 4;
/// Helm sends CronJobs after Deployments and before custom resources, so it can be stopped between the two.
pub const CRON_JOBS: Intercept = Intercept { resource: "cronjobs", webhooks: 1, timeout_seconds: 30 };

pub fn ensure_applying(pod: &Value) -> Result<()> {
    let said = condition(pod);
    let is_held = is_gated(pod) && said["reason"] == "ApplyInProgress" && text(&said["message"]).contains(APPLYING);
    ensure!(is_held, "the Pod does not wait for the apply: its condition is {said}");
    Ok(())
}

/// A first release by this field manager, long enough ago for the next to have later timestamps.
pub async fn first_release(ns: &Namespace, manager: &str) -> Result<Producer> {
    let producer = Producer::new(Kind::ExternalSecret, ns, "s");
    producer.sync_from(&producer.apply_as(manager, "old").await?).await?;
    ns.apply("test", &deployment(1, producer.parked())).await?;
    ns.released(&ns.pod_of(1).await?).await?;
    next_second().await?;
    Ok(producer)
}

async fn helm(cluster: &Cluster, tool: &Tool, ns: &Namespace, arguments: &str) -> Result<Output> {
    run(cluster.command(tool.program("helm")?).args(arguments.split_whitespace()).args(["-n", &ns.name]), b"").await
}

async fn upgrade(cluster: &Cluster, tool: &Tool, ns: &Namespace, objects: &[Value], flags: &str) -> Result<Output> {
    let chart = cluster.chart(ns, objects)?;
    helm(cluster, tool, ns, &format!("upgrade --install web {} {flags}", chart.display())).await
}

/// A release of parked Pods, with a CronJob that changes with every revision.
async fn parked_release(cluster: &Cluster, tool: &Tool, producer: &Producer, revision: u32, value: &str) -> Result<()> {
    let job = json!({"spec": {"template": {"spec": parked("absent", Via::OptionalVolume)}}});
    let cron_job = json!({
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": "pause", "labels": {"revision": revision.to_string()}},
        "spec": {"suspend": true, "schedule": "@daily", "jobTemplate": job},
    });
    let objects = [producer.manifest(value), deployment(revision, producer.parked()), cron_job];
    upgrade(cluster, tool, &producer.namespace, &objects, "").await?.success().map(drop)
}

async fn first_helm_release(cluster: &Cluster, tool: &Tool, ns: &Namespace) -> Result<Producer> {
    let producer = Producer::new(Kind::ExternalSecret, ns, "s");
    parked_release(cluster, tool, &producer, 1, "old").await?;
    producer.sync().await?;
    ns.released(&ns.pod_of(1).await?).await?;
    next_second().await?;
    Ok(producer)
}

async fn a_helm_upgrade_waits_for_a_producer_only_if_it_changes_it(cluster: &Cluster) -> Result<()> {
    let play = async |tool: Tool| {
        let ns = covered(cluster).await?;
        let producer = first_helm_release(cluster, &tool, &ns).await?;
        let webhook = cluster.intercept(&[&ns], CRON_JOBS, Answer::Hang).await?;
        try_join!(parked_release(cluster, &tool, &producer, 2, "old"), async {
            never_held(&ns, &ns.pod_of(2).await?).await?;
            let record = ns.get("secrets", "sh.helm.release.v1.web.v2").await?;
            assert_eq!(record["metadata"]["labels"]["status"], "pending-upgrade");
            webhook.set(Answer::Allow);
            Ok(())
        })?;

        next_second().await?;
        webhook.set(Answer::Hang);
        let ((), pod) = try_join!(parked_release(cluster, &tool, &producer, 3, "new"), async {
            let pod = ns.pod_of(3).await?;
            held_as(&ns, &pod, "ApplyInProgress", LOOKING_AHEAD).await?;
            // The record tells what is coming, so this wait outlasts the one for an apply that cannot be seen into.
            throughout(Duration::from_secs(SETTLE_SECONDS as u64 + 1), "the Pod waits for Helm", async || {
                Ok(is_gated(&ns.get("pods", &pod).await?))
            })
            .await?;
            webhook.set(Answer::Allow);
            Ok(pod)
        })?;
        held_as(&ns, &pod, "ProducerPending", PENDING).await?;
        confirmed_with(&ns, &pod, &producer.sync().await?).await
    };
    let (helm_3, helm_4) = (play(Tool::helm_3()), play(Tool::helm_4()));
    side_by_side![helm_3, helm_4]
}

async fn helm_finishes_with_wait_hooks_atomic_and_rollback(cluster: &Cluster) -> Result<()> {
    let (ns, tool) = (covered(cluster).await?, Tool::helm_3());
    let producer = Producer::new(Kind::ExternalSecret, &ns, "s");
    let release = |revision, value| vec![producer.manifest(value), deployment(revision, keeper("s"))];
    let hook = |name: &str| {
        let metadata = json!({"name": name, "annotations": {"helm.sh/hook": name}});
        let spec = json!({"template": {"spec": reader("s", Via::Env)}});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    };
    // The producer acts only once the new Pod waits for it, which is while Helm waits for the Pod.
    let sync_for = async |revision, value: &str| {
        let pod = ns.pod_of(revision).await?;
        ns.held_for(&pod, PENDING).await?;
        producer.sync().await?;
        assert_eq!(prints(&ns, &pod).await?, value);
        anyhow::Ok(())
    };
    let waited =
        async |objects: Vec<Value>| upgrade(cluster, &tool, &ns, &objects, "--wait --timeout=90s").await?.success();
    try_join!(waited(release(1, "old")), sync_for(1, "old"))?;

    next_second().await?;
    let hooked = [release(2, "new"), vec![hook("pre-upgrade"), hook("post-upgrade")]].concat();
    try_join!(waited(hooked), sync_for(2, "new"))?;
    assert_eq!([ns.saw("pre-upgrade").await?, ns.saw("post-upgrade").await?], ["old", "new"]);

    let broken = release(3, "broken");
    let (failed, ()) = try_join!(upgrade(cluster, &tool, &ns, &broken, "--atomic --timeout=10s"), async {
        let pod = ns.pod_of(3).await?;
        ns.held_for(&pod, PENDING).await?;
        producer.fail().await?;
        ns.held_for(&pod, FAILED).await.map(drop)
    })?;
    assert_has(failed.stderr, &["has been rolled back"]);
    producer.sync().await?;
    assert_eq!(prints(&ns, &ns.pod_of(2).await?).await?, "new");

    next_second().await?;
    let rollback = async { helm(cluster, &tool, &ns, "rollback web 1 --wait --timeout=90s").await?.success() };
    try_join!(rollback, sync_for(1, "old"))?;
    ns.delete("deployments", "web").await.map(drop)
}

/// Packs text as Helm does, after this many MiB of the white space that JSON allows.
async fn packed(content: &str, padding_mib: u32) -> Result<String> {
    let script = format!("{{ head -c {padding_mib}M /dev/zero | tr '\\0' ' '; cat; }} | gzip | base64 -w0");
    run(Command::new("sh").args(["-ec", &script]), content.as_bytes()).await?.success()
}

async fn a_forged_huge_or_corrupt_release_record_is_passed_over_and_never_quoted(cluster: &Cluster) -> Result<()> {
    const MARKED: &str = "marked-value-in-a-release-record";
    let play = async |case: &'static str| {
        let ns = covered(cluster).await?;
        let producer = Producer::new(Kind::ExternalSecret, &ns, "s");
        let secret = producer.sync_from(&producer.apply_as("helm", "old").await?).await?;
        let content = |version: u32, status: &str, manifest: String| {
            let (info, config) = (json!({"status": status}), json!({"password": MARKED}));
            json!({"name": "web", "namespace": ns.name, "version": version, "info": info, "config": config, "manifest": manifest})
                .to_string()
        };
        let manifest = |value| format!("---\n# Source: web/templates/source.yaml\n{:#}\n", producer.manifest(value));
        let promise = content(2, "pending-upgrade", manifest(MARKED));
        let previous = packed(&content(1, "deployed", manifest("old")), 0).await?;
        let pending = match case {
            "forged" => packed(&promise, 0).await?,
            "huge" => packed(&promise, 64).await?,
            "truncated" => packed(&promise, 0).await?[..120].into(),
            "no JSON" => packed(MARKED, 0).await?,
            "wrong types" => packed(&json!({"manifest": [MARKED], "version": MARKED}).to_string(), 0).await?,
            "no YAML" => packed(&content(2, "pending-upgrade", format!("{{[*{MARKED}: \"")), 0).await?,
            _ => MARKED.into(),
        };
        next_second().await?;
        for (version, status, release) in [("1", "deployed", previous), ("2", "pending-upgrade", pending)] {
            let labels = json!({"owner": "helm", "name": "web", "version": version, "status": status});
            let fields = json!({"metadata": {"labels": labels}, "type": "helm.sh/release.v1", "stringData": {"release": release}});
            ns.create("secrets", &format!("sh.helm.release.v1.web.v{version}"), fields).await?;
        }
        let annotations = json!({"meta.helm.sh/release-name": "web", "meta.helm.sh/release-namespace": ns.name});
        ns.apply("helm", &merged(deployment(1, producer.parked()), json!({"metadata": {"annotations": annotations}})))
            .await?;
        let pod = ns.pod_of(1).await?;
        if case == "forged" {
            // It cannot be told from the record of a Helm that was killed, so it is believed until the limit.
            held_as(&ns, &pod, "ApplyInProgress", LOOKING_AHEAD).await?;
            let explained = cluster.refgate(&format!("explain {pod} -n {}", ns.name)).await?.success()?;
            ensure!(!explained.contains(MARKED), "{explained}");
            let warning = let_go(&ns, &pod, "TimedOut").await?;
            ensure!(warning.contains(LOOKING_AHEAD), "{warning}");
        } else {
            let said = condition(&judged(&ns, &pod).await?).to_string();
            ensure!(!said.contains(LOOKING_AHEAD) && !said.contains(MARKED), "the Pod has the condition {said}");
            confirmed_with(&ns, &pod, &secret).await?;
        }
        never_said(cluster, &ns, MARKED).await
    };
    let cases = ["forged", "huge", "truncated", "no JSON", "wrong types", "no YAML", "no base64"];
    all_of(cases.into_iter().zip(join_all(cases.map(play)).await))
}

/// These share one test because each needs the whole cluster, which takes a while to put back.
async fn what_is_waited_for_follows_the_crds_the_permissions_and_the_chart_values(cluster: &Cluster) -> Result<()> {
    cluster.install_producers().await?;
    let crd = a_crd_comes_changes_its_version_and_goes(cluster).await;
    // Later tests need the CRD, whatever became of it.
    cluster.undefine(Kind::ExternalSecret).await?;
    cluster.install_producers().await?;
    all_of([
        ("a CRD", crd),
        ("a forbidden kind", a_forbidden_kind_holds_nothing(cluster).await),
        ("other settings", an_installer_is_added_and_the_look_ahead_turned_off(cluster).await),
        ("everything off", every_rule_is_turned_off(cluster).await),
    ])
}

/// Waits until `doctor` does or does not list the kind as covered, and returns the rest of what it says of producers.
async fn await_doctor(cluster: &Cluster, ns: &Namespace, kind: Kind, is_covered: bool) -> Result<String> {
    until("doctor's list of producers", async || {
        let said: Value =
            serde_json::from_str(&cluster.refgate(&format!("doctor -o json -n {}", ns.name)).await?.stdout)?;
        let check = said["checks"].as_array().into_iter().flatten().find(|check| check["name"] == "producers");
        let detail = text(&check.context("there is no such check")?["detail"]);
        let (listed, rest) = detail.split_once(';').unwrap_or((detail, ""));
        ensure!(listed.starts_with("covered: ") && listed.contains(&kind.name()) == is_covered, "{detail}");
        Ok(Some(rest.to_owned()))
    })
    .await
}

async fn await_gauge(cluster: &Cluster, name: &str, labels: &[&str], is_set: bool) -> Result<()> {
    until(&format!("{name} {labels:?} to be set: {is_set}"), async || {
        Ok(((cluster.metrics().await?.sum(name, labels) > 0.0) == is_set).then_some(()))
    })
    .await
}

async fn a_crd_comes_changes_its_version_and_goes(cluster: &Cluster) -> Result<()> {
    const HELD_FOR: &str = "refgate_held_for_producer";
    let (ns, kind, label) = (cluster.gated().await?, Kind::ExternalSecret, r#"producer="ExternalSecret""#);
    cluster.undefine(kind).await?;
    await_gauge(cluster, "refgate_producer_covered", &[label], false).await?;
    let rest = await_doctor(cluster, &ns, kind, false).await?;
    ensure!(rest.contains("not installed:") && rest.contains(" ExternalSecret"), "{rest}");

    cluster.define(kind, "v1beta1", &[]).await?;
    cluster.await_covered(&[kind]).await?;
    await_doctor(cluster, &ns, kind, true).await?;
    let mut producer = Producer { version: "v1beta1", ..Producer::new(kind, &ns, "s") };
    // The Secret has to outlive the CRD.
    let orphan = json!({"spec": {"target": {"creationPolicy": "Orphan"}}});
    producer.sync_from(&producer.apply_with("old", orphan.clone()).await?).await?;
    producer.apply_with("new", orphan.clone()).await?;
    ns.pod("before", producer.parked()).await?;
    ns.held_for("before", PENDING).await?;
    await_gauge(cluster, HELD_FOR, &[label, r#"state="Pending""#], true).await?;
    producer.fail().await?;
    await_gauge(cluster, HELD_FOR, &[label, r#"state="Failed""#], true).await?;
    await_gauge(cluster, HELD_FOR, &[label, r#"state="Pending""#], false).await?;

    cluster.define(kind, "v1", &["v1beta1"]).await?;
    producer.version = "v1";
    // The old version now answers 404, which must not be taken for a producer that has gone.
    throughout(Duration::from_secs(5), "the Pod is held across the change of version", async || {
        Ok(is_gated(&ns.get("pods", "before").await?))
    })
    .await?;
    confirmed_with(&ns, "before", &producer.sync().await?).await?;
    cluster.await_covered(&[kind]).await?;
    producer.apply_with("newer", orphan).await?;
    producer.await_noticed().await?;
    ns.pod("after", producer.parked()).await?;
    ns.held_for("after", PENDING).await?;

    cluster.undefine(kind).await?;
    confirmed_with(&ns, "after", &ns.get("secrets", "s").await?).await?;
    await_gauge(cluster, "refgate_producer_covered", &[label], false).await?;
    await_gauge(cluster, HELD_FOR, &[label], false).await?;
    ns.pod("without", producer.parked()).await?;
    never_held(&ns, "without").await
}

async fn a_forbidden_kind_holds_nothing(cluster: &Cluster) -> Result<()> {
    let (ns, kind) = (cluster.gated().await?, Kind::VaultStaticSecret);
    let producer = Producer::synced(kind, &ns, "s", "old").await?;
    producer.apply("new").await?;
    producer.await_noticed().await?;

    let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/refgate";
    let mut role = cluster.api.get(path).await?;
    let rules = role["rules"].as_array_mut().context("no rules")?;
    for resources in rules.iter_mut().filter_map(|rule| rule.get_mut("resources")?.as_array_mut()) {
        resources.retain(|resource| *resource != kind.plural());
    }
    rules.retain(|rule| rule["resources"] != json!([]));
    role["metadata"]["managedFields"] = Value::Null;
    // Under Helm's own name, or the next upgrade would conflict instead of putting the rules back.
    let query = format!("{path}?fieldManager=helm&force=true");
    cluster.api.send("PATCH", &query, "application/apply-patch+yaml", role.to_string()).await?.json()?;

    until("a Pod to pass", async || {
        Ok((!is_gated(&ns.dry_run(json!({"spec": producer.parked()})).await?.json()?)).then_some(()))
    })
    .await?;
    ns.pod("p", producer.parked()).await?;
    never_held(&ns, "p").await?;
    let rest = await_doctor(cluster, &ns, kind, false).await?;
    ensure!(rest.contains(&kind.name()), "doctor does not report the kind: {rest}");
    Ok(())
}

async fn an_installer_is_added_and_the_look_ahead_turned_off(cluster: &Cluster) -> Result<()> {
    cluster.upgrade(&["rollouts.installers={deployer}", "rollouts.settle=25s", "rollouts.helmLookAhead=0"]).await?;
    cluster.await_covered(&Kind::ALL).await?;
    let job = async |manager: &str| {
        let ns = cluster.gated().await?;
        let job =
            json!({"metadata": {"name": "j"}, "spec": {"template": {"spec": parked("absent", Via::OptionalVolume)}}});
        ns.api.post(&format!("{}?fieldManager={manager}", ns.path("jobs", "")), job).await.map(|_| ns)
    };
    let added = async { held_as(&job("deployer").await?, "j", "ApplyInProgress", APPLYING).await.map(drop) };
    let unknown = async { never_held(&job("stranger").await?, "j").await };
    // Without a look at the record, an unchanged producer cannot be told from one that is yet to come.
    let blind = async {
        let (ns, tool) = (cluster.gated().await?, Tool::helm_4());
        let producer = first_helm_release(cluster, &tool, &ns).await?;
        parked_release(cluster, &tool, &producer, 2, "old").await?;
        held_as(&ns, &ns.pod_of(2).await?, "ApplyInProgress", APPLYING).await.map(drop)
    };
    side_by_side![added, unknown, blind]
}

async fn every_rule_is_turned_off(cluster: &Cluster) -> Result<()> {
    cluster.upgrade(&["rollouts.waitForProducers=false", "rollouts.settle=0", "rollouts.helmLookAhead=0"]).await?;
    let ns = cluster.gated().await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    producer.apply("new").await?;
    ns.pod("p", producer.parked()).await?;
    never_held(&ns, "p").await?;

    ns.apply(
        "kubectl",
        &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"K": "old"}}),
    )
    .await?;
    next_second().await?;
    ns.apply("kubectl", &deployment(1, on("nowhere", from_config_map("c")))).await?;
    never_held(&ns, &ns.pod_of(1).await?).await
}
