//! Events that repeat.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Namespace, Via, condition, parked, until};
use serde_json::{Value, json};

tests! {
    Api:
        an_event_that_repeats_is_counted_and_not_written_anew,
        one_object_gets_no_more_than_a_burst_of_events;
}

/// A namespace with the Pod `p`, which waits for ever, and also for the Secret `s`.
async fn with_held_pod(cluster: &Cluster) -> Result<Namespace> {
    let ns = cluster.gated().await?;
    ns.annotated_pod("p", json!({WAIT_FOR: "cm/never"}), parked("s", Via::Env)).await?;
    await_message(&ns, true).await?;
    Ok(ns)
}

async fn await_message(ns: &Namespace, names_the_secret: bool) -> Result<()> {
    ns.await_pod("p", "the condition to follow", |pod| {
        condition(pod)["message"].as_str().filter(|message| message.contains("Secret") == names_the_secret).map(drop)
    })
    .await
}

/// Changes the message of the condition twice.
async fn come_and_go(ns: &Namespace) -> Result<()> {
    ns.secret("s", "new").await?;
    await_message(ns, false).await?;
    ns.delete("secrets", "s").await?;
    await_message(ns, true).await
}

/// The `count` of each of the Pod's `Held` Events.
async fn counts(ns: &Namespace) -> Result<Vec<u64>> {
    let count = |event: &Value| (event["reason"] == "Held").then(|| event["count"].as_u64().unwrap_or(1));
    Ok(ns.events("p").await?.iter().filter_map(count).collect())
}

async fn an_event_that_repeats_is_counted_and_not_written_anew(cluster: &Cluster) -> Result<()> {
    let ns = with_held_pod(cluster).await?;
    for _ in 0..3 {
        come_and_go(&ns).await?;
    }
    let mut counts = until("all seven to be recorded", async || {
        Ok(Some(counts(&ns).await?).filter(|counts| counts.iter().sum::<u64>() >= 7))
    })
    .await?;
    counts.sort_unstable();
    assert_eq!(counts, [3, 4]);
    Ok(())
}

async fn one_object_gets_no_more_than_a_burst_of_events(cluster: &Cluster) -> Result<()> {
    const BURST: u64 = 25;
    let ns = with_held_pod(cluster).await?;
    for _ in 0..20 {
        come_and_go(&ns).await?;
    }
    let written = async || anyhow::Ok(counts(&ns).await?.iter().sum::<u64>());
    until("the burst", async || Ok((written().await? >= BURST).then_some(()))).await?;
    // The limit is each replica's own, and on a busy machine the second one gets a few of the 41 turns.
    stays("the rest are dropped", async || Ok(written().await? <= BURST + 8)).await?;
    // The limit is this Pod's alone.
    hold(&ns, "other").await?;
    ns.event("other", "Held").await.map(drop)
}
