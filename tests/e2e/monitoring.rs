//! Metrics, alerts and the dashboard.

use crate::support::*;
use anyhow::Result;
use harness::{CHART, Cluster, GATE, Via, merged, parked, run, tools::Tool, until};
use serde_json::{Value, json};
use std::collections::BTreeSet;

tests! {
    Alone:
        the_metrics_follow_what_happens_and_are_all_that_the_dashboard_and_alerts_use;
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("refgate_")).collect()
}

async fn promtool(cluster: &Cluster, arguments: &[&str]) -> Result<String> {
    run(cluster.command(Tool::promtool().program("promtool")?).args(arguments), b"").await?.success()
}

async fn the_metrics_follow_what_happens_and_are_all_that_the_dashboard_and_alerts_use(
    cluster: &Cluster,
) -> Result<()> {
    let (ns, audited) = (cluster.gated().await?, cluster.namespace(json!({"refgate.dev/enabled": "audit"})).await?);
    let before = cluster.metrics().await?;
    audited.pod("p", parked("s", Via::Env)).await?;
    hold(&ns, "waits").await?;
    hold(&ns, "race").await?;
    satisfy(&ns, "race").await?;
    ns.annotated_pod("late", json!({TIMEOUT: "2s"}), parked("s", Via::Env)).await?;
    ns.released("late").await?;
    // To refgate's controller, a Pod whose record was stripped looks like one that the webhook never saw.
    cluster
        .add_webhook(&ns, |pod| {
            if pod["metadata"]["annotations"].is_object() {
                json!([{"op": "remove", "path": "/metadata/annotations"}])
            } else {
                json!([])
            }
        })
        .await?;
    ns.pod("unseen", parked("s", Via::OptionalVolume)).await?;
    assert_has(ns.event("unseen", "Unchecked").await?, &["without refgate's review"]);
    // The controller releases this one at its first look, which is no race.
    let (elsewhere, spec) = (
        cluster.plain().await?,
        merged(parked("s", Via::OptionalVolume), json!({"schedulingGates": [{"name": GATE}]})),
    );
    elsewhere.create("pods", "gated-by-hand", json!({"metadata": {"labels": {HELD: "true"}}, "spec": spec})).await?;
    elsewhere.released("gated-by-hand").await?;

    let expected: [(&str, &[&str], f64); 6] = [
        ("refgate_admissions_total", &["would_hold"], 1.0),
        ("refgate_races_caught_total", &["ObjectMissing"], 1.0),
        ("refgate_timeouts_total", &["released"], 1.0),
        ("refgate_releases_total", &["confirmed"], 2.0),
        ("refgate_hold_duration_seconds_count", &[], 3.0),
        // Each of the two replicas sees it.
        ("refgate_unchecked_pods_total", &[], 2.0),
    ];
    let metrics = until("the metrics", async || {
        let now = cluster.metrics().await?;
        for (name, labels, want) in expected {
            anyhow::ensure!(now.sum(name, labels) - before.sum(name, labels) == want, "{name} {labels:?} in {}", now.0);
        }
        Ok((now.sum("refgate_held", &["Pod", "ObjectMissing"]) == 2.0
            && now.sum("refgate_oldest_hold_seconds", &[]) > 2.0)
            .then_some(now))
    })
    .await?;
    assert!(!metrics.0.contains(&ns.name), "a label is unbounded");

    let dashboard = std::fs::read_to_string(format!("{CHART}/files/dashboard.json"))?;
    let (used, reference) = (
        dashboard.clone() + &std::fs::read_to_string(format!("{CHART}/files/alerts.yaml"))?,
        repository_file("docs/runbook.md")?,
    );
    let exposed = metric_names(&metrics.0);
    assert!(metric_names(&used).is_subset(&exposed), "{:?}", metric_names(&used).difference(&exposed));
    let families = metrics.0.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    assert_eq!(families.filter(|family| !reference.contains(family)).collect::<Vec<_>>(), [""; 0]);

    let dashboard: Value = serde_json::from_str(&dashboard)?;
    let queries = dashboard["panels"]
        .as_array()
        .into_iter()
        .flatten()
        .flat_map(|panel| panel["targets"].as_array().into_iter().flatten());
    let rules: Vec<_> = queries
        .enumerate()
        .map(|(index, query)| json!({"record": format!("query_{index}"), "expr": query["expr"]}))
        .collect();
    for rule in &rules {
        let grouped = text(&rule["expr"])
            .split(" by (")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .flat_map(|labels| labels.split(", "));
        for (label, name) in
            grouped.flat_map(|label| metric_names(text(&rule["expr"])).into_iter().map(move |name| (label, name)))
        {
            assert!(
                metrics.0.lines().any(|line| line.starts_with(name) && line.contains(&format!("{label}="))),
                "{name} has no label {label}"
            );
        }
    }
    let file = cluster.write("queries.json", json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string())?;
    promtool(cluster, &["check", "rules", &file.to_string_lossy()]).await.map(drop)
}
