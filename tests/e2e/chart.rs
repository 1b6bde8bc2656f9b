//! The Helm chart: upgrading, testing and uninstalling.

use crate::{fallback, support::*};
use anyhow::{Context, Result};
use harness::{CHART, Cluster, Output, SYSTEM, Via, is_gated, merged, parked, run, tools::Tool, until};
use serde_json::{Value, json};

tests! {
    Api:
        every_option_renders_what_the_api_accepts;
    Alone:
        helm_test_passes_only_where_pods_are_really_gated,
        the_runbook_frees_everything_with_kubectl_alone,
        uninstalling_releases_everything_and_leaves_nothing,
        a_repeated_upgrade_changes_nothing_on_helm_3_and_4;
}

async fn template(cluster: &Cluster, values: &str) -> Result<Output> {
    run(cluster.helm()?.args(["template", "other", CHART, "-n", "default", "-f", "-"]), values.as_bytes()).await
}

async fn helm(cluster: &Cluster, verb: &str) -> Result<Output> {
    run(cluster.helm()?.args([verb, "refgate", "-n", SYSTEM, "--timeout=120s"]), b"").await
}

async fn every_option_renders_what_the_api_accepts(cluster: &Cluster) -> Result<()> {
    let values = r#"
        hostNetwork: true
        webhook: {port: 10250, failurePolicy: Fail, annotations: {admissions.enforcer/disabled: "true"}}
        tls: {source: certManager}
        metrics: {serviceMonitor: {enabled: true, labels: {a: b}}, prometheusRule: {enabled: true}, dashboard: {enabled: true}}
        networkPolicy: {enabled: true, webhookFrom: [{ipBlock: {cidr: 10.88.0.0/24}}]}
        image: {digest: "sha256:0000000000000000000000000000000000000000000000000000000000000000"}
        imagePullSecrets: [{name: a}]
        tolerations: [{operator: Exists}]
        affinity: {nodeAffinity: {}}
        podAnnotations: {a: "b: c"}
        podLabels: {a: b}
        commonLabels: {team: "1"}
        extraEnv: [{name: A, value: b}]
        priorityClassName: system-cluster-critical
    "#;
    let rendered = template(cluster, values).await?.success()?;
    let (mut built_in, mut custom) = (String::new(), Vec::new());
    for document in rendered.split("\n---\n").filter(|document| !document.contains("helm.sh/hook: test")) {
        let object: Value = serde_saphyr::from_str(document)?;
        match text(&object["apiVersion"]) {
            "cert-manager.io/v1" | "monitoring.coreos.com/v1" => custom.push(object),
            _ => built_in += &format!("{document}\n---\n"),
        }
    }
    run(cluster.kubectl()?.args(["create", "--dry-run=server", "--validate=strict", "-f", "-"]), built_in.as_bytes())
        .await?
        .success()?;
    assert_has(built_in, &["--tls-secret=other-refgate-cert-manager", "kind: NetworkPolicy", "refgate.json"]);
    let spec = |kind: &str| {
        custom.iter().find(|object| object["kind"] == kind).map(|object| &object["spec"]).context(kind.to_owned())
    };
    assert!(
        spec("Certificate")?["secretName"] == "other-refgate-cert-manager"
            && spec("Certificate")?["dnsNames"] == json!(["other-refgate.default.svc"])
    );
    assert!(spec("Issuer")?["selfSigned"].is_object() && spec("PrometheusRule")?["groups"][0]["rules"].is_array());
    assert_eq!(spec("ServiceMonitor")?["endpoints"][0]["port"], "metrics");
    Ok(())
}

async fn helm_test_passes_only_where_pods_are_really_gated(cluster: &Cluster) -> Result<()> {
    helm(cluster, "test").await?.success()?;
    cluster.scale(0).await?;
    assert_ne!(helm(cluster, "test").await?.code, Some(0));
    let system = cluster.system();
    assert_has(
        shell(cluster, &system, "kubectl logs refgate-self-test").await?.success()?,
        &["FAILED a Pod in refgate-self-test"],
    );
    shell(cluster, &system, "kubectl delete --ignore-not-found --wait=false pod/refgate-self-test sa/refgate-self-test ns/refgate-self-test").await?.success().map(drop)
}

/// A Pod with another gate too, a suspended Job, and a Job that is held through its Pod.
pub async fn hold_everything(cluster: &Cluster) -> Result<harness::Namespace> {
    cluster.upgrade(fallback::if_served()?).await?;
    let ns = cluster.gated().await?;
    ns.pod("p", merged(parked("s", Via::Env), json!({"schedulingGates": [{"name": "example.com/other"}]}))).await?;
    for how in ["suspend", "pods"] {
        ns.job(how, json!({"annotations": {"refgate.dev/job-hold": how}}), parked("s", Via::Env)).await?.json()?;
    }
    ns.held_for("pods", "does not exist").await?;
    Ok(ns)
}

pub async fn assert_all_free(ns: &harness::Namespace) -> Result<()> {
    ns.released("suspend").await?;
    assert_eq!(harness::gates(&ns.get("pods", "p").await?), ["example.com/other"]);
    let (pods, jobs) = (ns.list("pods").await?, ns.list("jobs").await?);
    assert!(
        !pods.iter().any(is_gated)
            && pods.iter().chain(&jobs).all(|object| object["metadata"]["labels"][HELD].is_null())
    );
    Ok(())
}

async fn the_runbook_frees_everything_with_kubectl_alone(cluster: &Cluster) -> Result<()> {
    let ns = hold_everything(cluster).await?;
    cluster.upgrade(&[fallback::if_served()?, &["replicaCount=0"]].concat()).await?;
    let runbook = repository_file("docs/runbook.md")?;
    let script =
        runbook.split_once("## Emergency").and_then(|(_, rest)| rest.split("```").nth(1)).context("no script")?;
    shell(cluster, &ns, script.trim_start_matches("sh")).await?.success()?;
    assert!(cluster.configuration().await.is_err());
    await_gating(&ns, false).await?;
    assert_all_free(&ns).await
}

/// Everything that has refgate's name, or is in its namespace and not there by default.
async fn traces(cluster: &Cluster) -> Result<Vec<Value>> {
    let kinds = "deployments,replicasets,pods,jobs,services,secrets,configmaps,serviceaccounts,roles,rolebindings,poddisruptionbudgets,clusterroles,clusterrolebindings,\
        priorityclasses,flowschemas,prioritylevelconfigurations,mutatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let list: Value = serde_json::from_str(
        &run(cluster.kubectl()?.args(["get", kinds, "-n", SYSTEM, "-o", "json"]), b"").await?.success()?,
    )?;
    Ok(list["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|item| text(&item["metadata"]["name"]).starts_with("refgate"))
        .cloned()
        .collect())
}

pub async fn uninstall(cluster: &Cluster) -> Result<()> {
    helm(cluster, "uninstall").await?.success()?;
    await_no_traces(cluster).await
}

pub async fn await_no_traces(cluster: &Cluster) -> Result<()> {
    until("nothing to be left", async || {
        let left: Vec<_> = traces(cluster)
            .await?
            .iter()
            .map(|item| format!("{} {}", item["kind"], item["metadata"]["name"]))
            .collect();
        anyhow::ensure!(left.is_empty(), "{left:?}");
        Ok(Some(()))
    })
    .await
}

async fn uninstalling_releases_everything_and_leaves_nothing(cluster: &Cluster) -> Result<()> {
    let ns = hold_everything(cluster).await?;
    let creating = async {
        for index in 0..600 {
            ns.pod(&format!("during-{index}"), parked("s", Via::Env)).await?;
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
        anyhow::bail!("the uninstall did not end")
    };
    tokio::select! {
        result = uninstall(cluster) => result?,
        result = creating => return result,
    }
    assert_all_free(&ns).await
}

async fn a_repeated_upgrade_changes_nothing_on_helm_3_and_4(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let state = async || {
        let fingerprint = |item: &Value| {
            json!([
                item["kind"],
                item["metadata"]["name"],
                item["metadata"]["uid"],
                item["metadata"]["generation"],
                item["data"]
            ])
        };
        anyhow::Ok(traces(cluster).await?.iter().map(fingerprint).collect::<Vec<_>>())
    };
    for tool in [Tool::helm_3(), Tool::helm_4()] {
        let upgrade = async || cluster.upgrade_with(cluster.command(tool.program("helm")?), &[]).await;
        uninstall(cluster).await?;
        upgrade().await?;
        assert!(
            is_gated(&ns.dry_run(json!({"spec": parked("s", Via::Env)})).await?.json()?),
            "gating is not live when Helm returns"
        );
        // This is how refgate writes to its ledger.
        let ledger = format!("/api/v1/namespaces/{SYSTEM}/configmaps/refgate-ledger");
        let evidence = json!({"example": "evidence"});
        cluster.api.patch(&format!("{ledger}?fieldManager=refgate"), json!({"data": evidence})).await?;
        let before = state().await?;
        upgrade().await?;
        assert!(
            state().await? == before,
            "{:?}",
            state().await?.iter().filter(|item| !before.contains(item)).map(|item| &item[0]).collect::<Vec<_>>()
        );
        ensure_no_warnings(cluster).await?;
        // Nor is the evidence lost when Helm has something to change in the ledger itself.
        let labelled = ["commonLabels.team=a", "replicaCount=1"];
        cluster.upgrade_with(cluster.command(tool.program("helm")?), &labelled).await?;
        let stored = cluster.api.get(&ledger).await?;
        assert_eq!(stored["metadata"]["labels"]["team"], "a");
        assert_eq!(stored["data"]["example"], evidence["example"]);
    }
    Ok(())
}
