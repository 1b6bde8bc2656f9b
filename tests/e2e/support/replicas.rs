//! Asks refgate's replicas themselves, past the API server.

use super::{hold, text};
use anyhow::Result;
use harness::{Cluster, Namespace, Replica, Via, parked, until};
use jiff::Timestamp;
use serde_json::{Value, json};

/// Waits until the sum of a metric over the replicas is as wanted.
pub async fn await_metric(cluster: &Cluster, name: &str, labels: &[&str], want: f64) -> Result<()> {
    let replicas = cluster.replicas().await?;
    until(&format!("{name} {labels:?} to be {want}"), async || {
        Ok((harness::Metrics::of(&replicas).await?.sum(name, labels) == want).then_some(()))
    })
    .await
}

/// Waits until every replica is past its first 10 s, in which it may hold a Pod with an immutable object because it
/// cannot know who has just left a node.
pub async fn warmed_up(cluster: &Cluster) -> Result<()> {
    let is_warm = |pod: &Value| {
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let ready = conditions.find(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        let since = ready.and_then(|ready| text(&ready["lastTransitionTime"]).parse::<Timestamp>().ok());
        since.is_some_and(|since| Timestamp::now().duration_since(since).as_secs() > 10)
    };
    until("the replicas to warm up", async || Ok(cluster.replica_pods().await?.iter().all(is_warm).then_some(()))).await
}

/// The AdmissionReview of a Pod, for asking one replica.
pub fn review(namespace: &str, spec: Value) -> Value {
    let kind = json!({"group": "", "version": "v1", "kind": "Pod"});
    json!({"kind": "AdmissionReview", "request": {"uid": "u", "kind": kind, "operation": "CREATE", "namespace": namespace, "object": {"spec": spec}}})
}

/// A namespace that has opted in, and that every replica is watching. What happens before that is left to guesswork,
/// and on a busy machine a replica can take seconds to begin.
pub async fn watched(cluster: &Cluster) -> Result<Namespace> {
    let namespace = cluster.gated().await?;
    namespace.secret("watched", "yes").await?;
    each_replica_warns(cluster, &namespace, &parked("watched", Via::Env), None).await?;
    Ok(namespace)
}

/// Waits until each replica answers the review of a Pod with a warning that has these words, or with no warning.
pub async fn each_replica_warns(
    cluster: &Cluster,
    namespace: &Namespace,
    spec: &Value,
    words: Option<&str>,
) -> Result<()> {
    let (review, authorities) = (review(&namespace.name, spec.clone()), cluster.ca_bundle().await?);
    for replica in cluster.replicas().await? {
        let webhook = replica.webhook(&authorities)?;
        until(&format!("{} to warn of {}", replica.name, words.unwrap_or("nothing")), async || {
            let warnings = &webhook.post(&cluster.review_path().await?, review.clone()).await?["response"]["warnings"];
            let is_as_wanted = words.map_or(warnings.is_null(), |words| warnings.to_string().contains(words));
            anyhow::ensure!(is_as_wanted, "its warnings were {warnings}");
            Ok(Some(()))
        })
        .await?;
    }
    Ok(())
}

/// Fails if a replica has logged a warning, other than of a request that a busy machine was slow to answer.
pub async fn ensure_no_warnings(cluster: &Cluster) -> Result<()> {
    let logs = cluster.refgate_logs().await?;
    let warnings = logs.lines().filter(|line| line.contains("WARN") && !line.contains("did not answer in time"));
    let warnings = Vec::from_iter(warnings);
    anyhow::ensure!(warnings.is_empty(), "{}", warnings.join("\n"));
    Ok(())
}

/// The replica that goes first in a namespace: the one that reports on a new hold.
pub async fn first_replica(cluster: &Cluster, namespace: &Namespace) -> Result<Replica> {
    hold(namespace, "probe").await?;
    until("a replica to log the hold", async || {
        for replica in cluster.replicas().await? {
            let log = cluster
                .api
                .call("GET", &format!("/api/v1/namespaces/{}/pods/{}/log", harness::SYSTEM, replica.name), &Value::Null)
                .await?;
            if log.text().lines().any(|line| line.contains("holding") && line.contains(&namespace.name)) {
                return Ok(Some(replica));
            }
        }
        Ok(None)
    })
    .await
}
