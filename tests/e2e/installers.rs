//! Installers and workloads that refgate knows only by what they do.

use crate::{broken::serving, producers::*, rollouts::ARGO, support::*};
use anyhow::{Result, ensure};
use harness::{Cluster, Kind, Namespace, Producer, deployment, from_config_map, keeper, merged, on};
use jiff::Timestamp;
use serde_json::{Value, json};

tests! {
    Api:
        an_image_updater_and_a_controller_that_makes_pods_delay_nothing;
    Nodes:
        a_canary_and_a_clone_set_stall_while_their_old_pods_are_replaced;
}

pub fn config(name: &str, value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"K": value}})
}

async fn an_image_updater_and_a_controller_that_makes_pods_delay_nothing(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    let sent =
        ns.api.post(&format!("{}?fieldManager=pipelines", ns.path("configmaps", "")), config("c", "old")).await?;
    // By then the first release is over, and nothing can take the update for a part of it.
    let over = text(&sent["metadata"]["creationTimestamp"]).parse::<Timestamp>()?.as_second() + 4;
    ns.apply("harness", &deployment(1, producer.parked())).await?;
    ns.released(&ns.pod_of(1).await?).await?;
    while Timestamp::now().as_second() < over {
        next_second().await?;
    }
    let update = json!({"spec": {"template": {"metadata": {"labels": {"revision": "2"}}}}});
    ns.api.patch(&format!("{}?fieldManager=updater", ns.path("deployments", "web")), update).await?;
    never_held(&ns, &ns.pod_of(2).await?).await?;

    let pod = json!({"metadata": {"name": "step"}, "spec": on("nowhere", from_config_map("c"))});
    ns.api.post(&format!("{}?fieldManager=pipelines", ns.path("pods", "")), pod).await?;
    never_held(&ns, "step").await
}

/// An object of a kind that refgate may not read.
pub async fn unknown_workload(cluster: &Cluster, ns: &Namespace, kind: &str) -> Result<Value> {
    cluster.define_kind("workloads.example.com", kind, true, "v1", &[]).await?;
    ns.apply(ARGO, &json!({"apiVersion": "workloads.example.com/v1", "kind": kind, "metadata": {"name": "web"}})).await
}

/// As the controller of Argo Rollouts makes it.
pub fn replica_set(rollout: &Value, revision: u32, pod: Value) -> Value {
    let mut template = deployment(revision, pod)["spec"]["template"].take();
    template["metadata"]["labels"] =
        json!({"app": "web", "revision": revision.to_string(), "rollouts-pod-template-hash": format!("h{revision}")});
    let selector = json!({"matchLabels": {"app": "web", "rollouts-pod-template-hash": format!("h{revision}")}});
    let metadata = json!({
        "name": format!("web-h{revision}"),
        "labels": selector["matchLabels"],
        "annotations": {"rollout.argoproj.io/revision": revision.to_string()},
        "ownerReferences": owned_by(rollout),
    });
    json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": {"selector": selector, "template": template}})
}

async fn a_canary_and_a_clone_set_stall_while_their_old_pods_are_replaced(cluster: &Cluster) -> Result<()> {
    // Each returns the name of a new Pod of that revision.
    let of_a_canary = async |ns: &Namespace, owner: &Value, revision: u32, replicas: u32| {
        let known = Vec::from_iter(ns.list("pods").await?.iter().map(|pod| text(&pod["metadata"]["name"]).to_owned()));
        let set = merged(replica_set(owner, revision, keeper("s")), json!({"spec": {"replicas": replicas}}));
        ns.apply("rollouts-controller", &set).await?;
        ns.another_pod_of(revision, &Vec::from_iter(known.iter().map(String::as_str))).await
    };
    let of_a_clone_set = async |ns: &Namespace, owner: &Value, revision: u32, replicas: u32| {
        let hash = format!("web-h{revision}");
        let metadata = json!({"name": hash, "ownerReferences": owned_by(owner)});
        let stored = json!({"apiVersion": "apps/v1", "kind": "ControllerRevision", "metadata": metadata, "revision": revision, "data": {}});
        if replicas == 1 {
            ns.apply("kruise", &stored).await?;
        }
        let labels = json!({"revision": revision.to_string(), "controller-revision-hash": hash});
        let (name, spec) =
            (format!("web-{revision}-{replicas}"), merged(keeper("s"), json!({"restartPolicy": "Always"})));
        let pod = json!({"metadata": {"labels": labels, "ownerReferences": owned_by(owner)}, "spec": spec});
        ns.create("pods", &name, pod).await.map(|_| name)
    };
    let canary = stall(cluster, "Canary", of_a_canary);
    let clone_set = stall(cluster, "CloneSet", of_a_clone_set);
    side_by_side![canary, clone_set]
}

async fn stall(
    cluster: &Cluster,
    kind: &str,
    add_pod: impl AsyncFn(&Namespace, &Value, u32, u32) -> Result<String>,
) -> Result<()> {
    let ns = covered(cluster).await?;
    let owner = unknown_workload(cluster, &ns, kind).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    add_pod(&ns, &owner, 1, 1).await?;
    serving(&ns, 1, 1).await?;
    next_second().await?;
    producer.apply("new").await?;
    producer.fail().await?;
    let new = add_pod(&ns, &owner, 2, 1).await?;
    held_as(&ns, &new, "ProducerFailed", FAILED).await?;
    add_pod(&ns, &owner, 1, 2).await?;
    serving(&ns, 1, 2).await?;

    // The Pod of an owner that shows nothing would go after the grace period.
    let created: Timestamp = text(&ns.get("pods", &new).await?["metadata"]["creationTimestamp"]).parse()?;
    while Timestamp::now().as_second() < created.as_second() + 10 {
        next_second().await?;
    }
    ns.stays_held(&new).await?;
    producer.sync().await?;
    ensure!(printed(&ns, &serving(&ns, 2, 1).await?[0]).await? == "new");
    ns.api
        .delete(&format!("/apis/workloads.example.com/v1/namespaces/{}/{}s/web", ns.name, kind.to_lowercase()))
        .await
        .map(drop)
}
