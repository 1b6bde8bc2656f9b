//! The chart's alerts.

use crate::support::*;
use anyhow::Result;
use harness::{CHART, run, tools::Tool};

#[tokio::test]
async fn the_alerts_fire_when_they_should_and_each_has_a_runbook_entry() -> Result<()> {
    let arguments = ["test", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/alerts.yaml")];
    run(tool(Tool::promtool(), "promtool")?.args(arguments), b"").await?.success()?;
    let (rules, tests, runbook) = (
        std::fs::read_to_string(format!("{CHART}/files/alerts.yaml"))?,
        repository_file("tests/alerts.yaml")?,
        repository_file("docs/runbook.md")?,
    );
    let alerts: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(alerts.len() >= 4);
    for alert in alerts {
        assert!(tests.contains(alert) && runbook.contains(&format!("## {alert}\n")), "{alert}");
    }
    Ok(())
}
