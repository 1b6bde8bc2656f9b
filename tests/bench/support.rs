use anyhow::{Context, Result, ensure};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use harness::{BUSYBOX, Client, Cluster, GATE, Metrics, Namespace, Replica, SYSTEM, is_gated, merged, until, within};
use serde_json::{Value, json};
use std::{ops::Range, time::Duration};
use tokio::task::JoinSet;

pub const HELD: &str = "refgate.dev/held";

/// Mounts these Secrets.
pub fn mounting(secrets: impl IntoIterator<Item = String>) -> Value {
    let (volumes, mounts): (Vec<_>, Vec<_>) = secrets
        .into_iter()
        .map(|name| {
            (
                json!({"name": name, "secret": {"secretName": name}}),
                json!({"name": name, "mountPath": format!("/{name}")}),
            )
        })
        .unzip();
    json!({"terminationGracePeriodSeconds": 0, "volumes": volumes, "containers": [{"name": "c", "image": BUSYBOX, "volumeMounts": mounts}]})
}

/// No scheduler takes it, so nothing but the API server and refgate is at work.
pub fn inert(secrets: impl IntoIterator<Item = String>) -> Value {
    merged(mounting(secrets), json!({"schedulerName": "none"}))
}

/// A Node with no kubelet, for many Pods that are on a node and yet cost the machine nothing.
pub struct HollowNode<'a> {
    cluster: &'a Cluster,
    name: &'static str,
}

impl<'a> HollowNode<'a> {
    pub async fn add(cluster: &'a Cluster, name: &'static str) -> Result<Self> {
        let node = json!({"metadata": {"name": name}, "spec": {"unschedulable": true}});
        cluster.api.post("/api/v1/nodes", node).await?;
        Ok(Self { cluster, name })
    }

    /// Creates a Pod and binds it as a scheduler would. One that is created with a `nodeName` would get no record.
    pub async fn run(&self, ns: &Namespace, name: &str, secrets: impl IntoIterator<Item = String>) -> Result<Value> {
        // So that it is not evicted when the Node is found to be silent.
        let mut pod = ns.pod(name, merged(inert(secrets), json!({"tolerations": [{"operator": "Exists"}]}))).await?;
        if is_gated(&pod) {
            pod =
                until("a release", async || Ok(Some(ns.get("pods", name).await?).filter(|pod| !is_gated(pod)))).await?;
        }
        ensure!(pod["metadata"]["annotations"]["refgate.dev/confirmed"].is_string(), "{name} has no record");
        let binding = json!({"metadata": {"name": name}, "target": {"name": self.name}});
        ns.api.post(&(ns.path("pods", name) + "/binding"), binding).await
    }

    pub async fn remove(self) -> Result<()> {
        self.cluster.api.delete(&format!("/api/v1/nodes/{}", self.name)).await.map(drop)
    }
}

/// Deletes the Pods `p0`, `p1` and so on. For thousands, deleting the collection takes longer than one request may.
pub async fn delete_pods(ns: &Namespace, count: usize) -> Result<()> {
    each(0..count, 16, async |index| ns.delete("pods", &format!("p{index}")).await).await
}

pub fn names(range: Range<usize>) -> impl Iterator<Item = String> {
    range.map(|index| format!("s{index}"))
}

pub async fn each(range: Range<usize>, at_once: usize, work: impl AsyncFn(usize) -> Result<Value>) -> Result<()> {
    stream::iter(range).map(|index| work(index)).buffer_unordered(at_once).try_for_each(async |_| Ok(())).await
}

/// A client with refgate's own token. Unlike the administrator's, its requests go through token validation, RBAC,
/// queueing and the admission policy.
pub async fn as_refgate(cluster: &Cluster) -> Result<Client> {
    let request = json!({"spec": {"expirationSeconds": 7200}});
    let issued =
        cluster.api.post(&format!("/api/v1/namespaces/{SYSTEM}/serviceaccounts/refgate/token"), request).await?;
    Ok(cluster.api.with_token(issued["status"]["token"].as_str().context("no token")?))
}

/// Has the API server send the namespace's unscheduled Pods to two watches, until the result is dropped. It does that
/// for any controller with two replicas, but refgate's own do not watch a baseline's namespace.
pub async fn watch_as_two_replicas(ns: &Namespace) -> Result<JoinSet<()>> {
    let (path, mut watches) = (ns.path("pods", "") + "?watch=1&fieldSelector=spec.nodeName%3D", JoinSet::new());
    for _ in 0..2 {
        watches.spawn(ns.api.watch_idly(&path).await?);
    }
    Ok(watches)
}

/// The baseline's Pod. It has another label than refgate's, so refgate does not see it in a plain namespace.
pub async fn gated_by_hand(ns: &Namespace, name: &str, spec: Value) -> Result<Value> {
    let spec = merged(spec, json!({"schedulingGates": [{"name": GATE}]}));
    ns.create("pods", name, json!({"metadata": {"labels": {"example.com/held": "true"}}, "spec": spec})).await
}

/// Gives the baseline's Pod a condition of the size that a held Pod has.
pub async fn explain_by_hand(ns: &Namespace, name: &str) -> Result<Value> {
    let message = "Secret \"s0\" does not exist (volume \"s0\")";
    let condition = json!({"type": "example.com/ReferencesReady", "status": "False", "reason": "ObjectMissing", "message": message});
    let patch = json!([{"op": "add", "path": "/status/conditions/-", "value": condition}]);
    ns.api.patch(&(ns.path("pods", name) + "/status"), patch).await
}

/// With `records`, it also writes an annotation of the size of refgate's record.
pub async fn ungate_by_hand(ns: &Namespace, name: &str, records: bool) -> Result<Value> {
    let mut patch = vec![
        json!({"op": "remove", "path": "/spec/schedulingGates/0"}),
        json!({"op": "remove", "path": "/metadata/labels/example.com~1held"}),
    ];
    patch.extend(records.then(
        || json!({"op": "add", "path": "/metadata/annotations", "value": {"example.com/confirmed": "x".repeat(90)}}),
    ));
    let metadata_only = ns.api.with_header("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
    metadata_only.patch(&ns.path("pods", name), patch.into()).await
}

/// An item for each Pod that loses this label from now on. It goes in the same write as the gate.
pub async fn releases(ns: &Namespace, label: &str) -> Result<impl Stream<Item = Value> + Unpin + use<>> {
    let events = changes(ns, "pods", label).await?;
    Ok(events.filter(|event| std::future::ready(event["type"] == "DELETED")))
}

/// The changes from now on. An API server that is saturated ends a watch that falls behind, so it is taken up again.
pub async fn changes(
    ns: &Namespace,
    plural: &str,
    selector: &str,
) -> Result<impl Stream<Item = Value> + Unpin + use<>> {
    let (path, selector) = (ns.path(plural, ""), selector.to_owned());
    let now = ns.api.get(&format!("{path}?limit=1")).await?["metadata"]["resourceVersion"].take();
    let api = ns.api.with_header("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
    let from = move |version: &Value| {
        format!("{path}?watch=1&labelSelector={selector}&resourceVersion={}", version.as_str().unwrap_or_default())
    };
    let first = api.watch(&from(&now)).await?;
    Ok(Box::pin(stream::unfold((api, from, first, now), async |(api, from, mut events, version)| {
        loop {
            match events.next().await {
                Some(event) if event["type"] == "ERROR" => return None,
                Some(event) => {
                    let version = event["object"]["metadata"]["resourceVersion"].clone();
                    return Some((event, (api, from, events, version)));
                }
                None => events = api.watch(&from(&version)).await.ok()?,
            }
        }
    })))
}

pub async fn take(releases: &mut (impl Stream<Item = Value> + Unpin), count: usize) -> Result<()> {
    for _ in 0..count {
        tokio::time::timeout(Duration::from_secs(60), releases.next()).await?.context("the watch ended")?;
    }
    Ok(())
}

/// With no `operation`, all but those that go by the clock: pings, a replica's looks at itself and at the
/// certificate, and discovery.
pub fn requests(metrics: &Metrics, operation: &str) -> f64 {
    let sum = |labels: &[&str]| metrics.sum("refgate_api_requests_total", labels);
    // The whole label is matched, because `read` is also the beginning of other operations' names.
    let count = |operation: &str| sum(&[&format!("operation=\"{operation}\"")]);
    match operation {
        "" => {
            sum(&[])
                - count("ping")
                - count("identify")
                - count("certificate")
                - count("discovery")
                - count("vitals")
                - count("heartbeat")
        }
        _ => count(operation),
    }
}

/// Waits until refgate has written the conditions and Events that it owes.
pub async fn settled(replicas: &[Replica]) -> Result<()> {
    let mut last = -1.0;
    within(Duration::from_secs(600), "refgate to fall quiet", async || {
        tokio::time::sleep(Duration::from_millis(1500)).await;
        let metrics = Metrics::of(replicas).await?;
        let writes = ["patch", "condition", "event"].map(|operation| requests(&metrics, operation)).iter().sum();
        Ok((std::mem::replace(&mut last, writes) == writes).then_some(()))
    })
    .await
}

/// From the API servers' own counters.
pub async fn served(cluster: &Cluster, labels: &[&str]) -> Result<f64> {
    let mut total = 0.0;
    for index in 0..2 {
        total += Metrics(cluster.server(index).call("GET", "/metrics", &Value::Null).await?.text())
            .sum("apiserver_request_total", labels);
    }
    Ok(total)
}
