//! What the fallback policy and a balancer add to a creation.

use crate::{admission::in_turns, bare_webhook, report::Report, support::*};
use anyhow::{Result, ensure};
use harness::{BALANCER, Cluster, Namespace, mutating_policy_version, until};
use serde_json::json;

async fn with_secrets(ns: Namespace) -> Result<Namespace> {
    each(0..3, 1, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    Ok(ns)
}

pub async fn fallback(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let Some(version) = mutating_policy_version() else {
        report.row("The fallback policy", "not run: it needs Kubernetes 1.32", "", "", None);
        return Ok(());
    };
    cluster.upgrade(&["fallbackPolicy.enabled=true"]).await?;
    let (with, without) = (with_secrets(cluster.gated().await?).await?, with_secrets(cluster.gated().await?).await?);
    // Narrowing it to one namespace lets the two take turns.
    let only = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": with.name}}});
    let binding = format!("/apis/admissionregistration.k8s.io/{version}/mutatingadmissionpolicybindings/refgate");
    cluster.api.patch(&binding, json!({"spec": {"matchResources": only}})).await?;
    // The API servers read their policies once a second, and no Pod shows which of them applied.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    for (secrets, work) in
        [(3, "Create a Pod with 3 ready Secrets and the fallback policy"), (0, "The same with no references")]
    {
        let turns = [&with, &without].map(|ns| (ns, json!({"spec": inert(names(0..secrets))})));
        let turns = in_turns(&turns, &format!("p{secrets}-")).await?;
        ensure!(turns.gated[0] <= turns.gated[1] + 4, "the policy has left {} Pods gated", turns.gated[0]);
        report.times(work, &turns.times[0], ("without the policy", &turns.times[1]), None);
    }
    cluster.upgrade(&[]).await
}

/// The two cannot take turns, so each is timed in turns with the same baseline, and those ratios are compared.
pub async fn balancer(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let mut ratios = Vec::new();
    for is_balanced in [false, true] {
        cluster.set_balanced(is_balanced).await?;
        cluster.restart_replicas().await?;
        until("both servers to be covered", async || {
            let metrics = cluster.metrics().await?;
            let is_held = metrics.sum("refgate_apiserver_reachable", &[&format!("{BALANCER}:6443#")]) == 4.0;
            Ok((is_held == is_balanced && metrics.sum("refgate_apiservers", &["covered"]) == 4.0).then_some(()))
        })
        .await?;
        let gated = with_secrets(cluster.gated().await?).await?;
        let reading = with_secrets(bare_webhook::in_this_process(cluster).await?).await?;
        let times = in_turns(&[&gated, &reading].map(|ns| (ns, json!({"spec": inert(names(0..3))}))), "p").await?.times;
        ratios.push(times[0].median() / times[1].median());
    }
    let [direct, balanced] =
        [ratios[0], ratios[1]].map(|ratio| format!("{ratio:.2} times a webhook that only reads and patches"));
    report.ratio(
        "Create a Pod with 3 ready Secrets behind a balancer",
        &balanced,
        &format!("direct addresses: {direct}"),
        ratios[1] / ratios[0],
        Some(1.1),
    );
    cluster.set_balanced(false).await
}
