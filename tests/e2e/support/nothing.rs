//! Shows that something does not happen, by waiting until refgate has had its chance. A machine that is stalled would
//! pass any wait on the clock.

use super::text;
use anyhow::{Result, bail, ensure};
use futures::{FutureExt, StreamExt, future::join_all, stream::select_all};
use harness::{Cluster, Namespace, is_gated, throughout};
use serde_json::json;
use std::{future::ready, time::Duration};

const WAIVED: &str = "refgate.dev/waived";
/// A replica that does not go first takes its turn within two.
const TICKS: usize = 3;

fn cluster() -> &'static Cluster {
    crate::CLUSTER.get().expect("a test is running")
}

/// Fails if something does not remain true until the controller of each replica has counted its ticks.
pub async fn stays(what: &str, poll: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let logs = cluster().follow_logs(0).await?;
    let ticks = logs.into_iter().map(|log| log.filter(|line| ready(line.contains("has ticked"))).take(TICKS).count());
    stays_until(what, join_all(ticks).map(|counts| counts.contains(&TICKS)), poll).await
}

pub trait StaysHeld {
    /// Has the Pod checked once more, and fails unless that check holds it.
    async fn stays_held(&self, name: &str) -> Result<()>;
}

impl StaysHeld for Namespace {
    async fn stays_held(&self, name: &str) -> Result<()> {
        // A change to what a Pod asks for brings a check, and this one waives nothing that could be found.
        let waiver = json!({"v": 1, "findings": [format!("Nothing {}", fastrand::u32(..))]}).to_string();
        let pod = self.patch("pods", name, json!({"metadata": {"annotations": {WAIVED: waiver}}})).await?;

        let edited: u64 = text(&pod["metadata"]["resourceVersion"]).parse()?;
        let about = format!(r#"still held namespace="{}" name="{name}" version="#, self.name);
        let is_since = move |line: String| {
            ready(
                line.split_once(&about)
                    .is_some_and(|(_, version)| version.trim().parse().is_ok_and(|it: u64| it >= edited)),
            )
        };
        let checked = select_all(cluster().follow_logs(500).await?).any(is_since);
        stays_until(&format!("{name} is held"), checked, async || Ok(is_gated(&self.get("pods", name).await?))).await
    }
}

async fn stays_until(
    what: &str,
    chance: impl Future<Output = bool>,
    mut poll: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    tokio::select! {
        had_chance = chance => ensure!(had_chance, "refgate's log has ended"),
        watched = throughout(Duration::from_secs(90), what, &mut poll) => {
            watched?;
            bail!("refgate had no chance to spoil that {what}");
        }
    }
    ensure!(poll().await?, "it did not stay true that {what}");
    Ok(())
}
