//! What a replica does when its namespace is being deleted. No hook runs then, so it does the uninstall hook's work.

use super::release;
use crate::cluster::{Api, client::retry::Retry};
use tracing::{info, warn};

/// They take about 6 s together. Kubernetes gives the replica's ServiceAccount hardly longer.
const ATTEMPTS: usize = 7;

/// `namespaces` is empty where refgate has access to the whole cluster.
pub async fn run(api: &Api, name: &str, namespaces: &[String]) {
    warn!("refgate's namespace is being deleted, so it stops gating and releases everything");
    let mut retry = Retry::default();
    for _ in 0..ATTEMPTS {
        // What is held must go even if the gating cannot be stopped.
        let stopped = release::stop_gating(api, name, false).await;
        let released = release::sweep(api, async || release::held_within(api, namespaces).await, false).await;
        match stopped.and(released) {
            Ok(()) => return info!("nothing is held any more"),
            Err(error) => warn!(error = format!("{error:#}"), "cannot leave cleanly, and will try again"),
        }
        retry.wait().await;
    }
}
