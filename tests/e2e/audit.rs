//! The report of audit mode.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Kind, Namespace, Producer, Via, merged, parked, until};
use serde_json::{Value, json};

tests! {
    Api:
        a_namespace_is_safe_only_once_its_waits_have_ended;
    Alone:
        the_report_outlives_the_pods_and_the_replicas_and_has_the_checks_that_reviews_could_not_finish;
}

async fn audited(cluster: &Cluster) -> Result<Namespace> {
    let ns = cluster.namespace(json!({"refgate.dev/enabled": "audit"})).await?;
    until("a review", async || {
        let warnings = ns.dry_run(json!({"spec": parked("dry", Via::Env)})).await?.warnings.concat();
        Ok(warnings.contains("would wait (audit)").then_some(()))
    })
    .await?;
    Ok(ns)
}

async fn report(cluster: &Cluster, arguments: &str) -> Result<Value> {
    Ok(serde_json::from_str(&cluster.refgate(&format!("audit -o json {arguments}")).await?.success()?)?)
}

async fn the_report_outlives_the_pods_and_the_replicas_and_has_the_checks_that_reviews_could_not_finish(
    cluster: &Cluster,
) -> Result<()> {
    let (broken, sound, hurried) = tokio::try_join!(audited(cluster), audited(cluster), audited(cluster))?;
    sound.secret("s", "do-not-print").await?;
    sound.pod("p", parked("s", Via::Env)).await?;
    let spec = merged(parked("db", Via::Env), json!({"restartPolicy": "Always"}));
    workload(&broken, "deployments", "web", spec, json!({"replicas": 3})).await?;
    until("three Pods", async || Ok((broken.list("pods").await?.len() == 3).then_some(()))).await?;
    clear_namespaces(cluster).await?;

    // The last batch is written as the replicas stop. The new ones have no time to check anything in a review.
    cluster.upgrade(&["webhook.budget=0", "strategy.rollingUpdate.maxSurge=2"]).await?;
    hurried.pod("p", parked("absent", Via::Env)).await?;
    let only = format!("-n {}", hurried.name);
    let finished = until("a batch", async || {
        Ok(Some(report(cluster, &only).await?).filter(|found| found["namespaces"][0]["decided"] == 1))
    })
    .await?;
    assert_eq!([&finished["holds"][0]["reason"], &finished["safeToEnforce"]], [&json!("ObjectMissing"), &json!([])]);

    let holds = report(cluster, &format!("-n {}", broken.name)).await?["holds"].take();
    let [hold] = holds.as_array().map_or(&[][..], Vec::as_slice) else { panic!("{holds}") };
    assert_eq!(
        [&hold["workload"], &hold["reason"], &hold["count"]],
        [&json!("deployment/web"), &json!("ObjectMissing"), &json!(3)]
    );
    assert!(text(&hold["first"]) <= text(&hold["last"]) && hold["first"].is_string());

    let said = cluster.refgate("audit").await?.success()?;
    assert_has(&said, &["deployment/web", "Secret \"db\" does not exist"]);
    let verdict = said.lines().last().unwrap_or_default();
    assert!(verdict.starts_with("Safe to enforce: ") && verdict.contains(&sound.name), "{said}");
    assert!(!verdict.contains(&broken.name) && !verdict.contains(&hurried.name) && !said.contains("\"dry\""), "{said}");
    Ok(())
}

async fn a_namespace_is_safe_only_once_its_waits_have_ended(cluster: &Cluster) -> Result<()> {
    crate::producers::install(cluster).await?;
    let ns = audited(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    producer.apply("new").await?;
    ns.pod("p", producer.parked()).await?;
    let only = format!("-n {}", ns.name);
    let waiting = until("the wait to be reported", async || {
        Ok(Some(report(cluster, &only).await?).filter(|found| found["holds"][0]["reason"] == "ProducerPending"))
    })
    .await?;
    assert_eq!([&waiting["namespaces"][0]["openWaits"], &waiting["safeToEnforce"]], [&json!(1), &json!([])]);
    producer.sync().await?;
    until("a safe namespace", async || Ok((report(cluster, &only).await?["safeToEnforce"][0] == ns.name).then_some(())))
        .await
}
