//! What it costs to wait for the controllers that write Secrets, and for installers.

use crate::{
    admission::{Turns, in_turns},
    memory::{growth, peak, restart},
    release::PAUSE,
    report::{Report, Samples},
    support::*,
};
use anyhow::{Result, ensure};
use harness::{Cluster, Kind, Metrics, Namespace, Producer, is_gated, merged};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

/// The reads that only producers and installers give rise to.
const FURTHER_READS: [&str; 4] = ["read_resource", "list_producers", "read_owner", "read_helm"];

/// A ReplicaSet of this age is past every default wait for an installer.
const OLD: Duration = Duration::from_secs(35);

pub async fn all(cluster: &Cluster, report: &mut Report) -> Result<()> {
    cluster.install_producers().await?;
    // These come first, so that they grow old while the rest is measured.
    let owners = [Owner::add(cluster, "kubectl-client-side-apply").await?, Owner::add(cluster, "bench").await?];
    unproduced(cluster, report).await?;
    create(cluster, report).await?;
    wake(cluster, report).await?;
    create_owned(cluster, report, &owners).await?;
    memory(cluster, report).await?;
    // The other sections should measure the same whether or not this one has run.
    for kind in Kind::ALL {
        cluster.undefine(kind).await?;
    }
    Ok(())
}

fn external(ns: &Namespace, target: &str) -> Producer {
    Producer::new(Kind::ExternalSecret, ns, target)
}

async fn with_plain_secrets(cluster: &Cluster) -> Result<Namespace> {
    let ns = cluster.gated().await?;
    each(0..3, 1, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    Ok(ns)
}

async fn unproduced(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const PODS: usize = 100;
    let (ns, replicas) = (with_plain_secrets(cluster).await?, cluster.replicas().await?);
    // A namespace with no producer at all would be the easier case.
    Producer::synced(Kind::ExternalSecret, &ns, "other", "value").await?;
    settled(&replicas).await?;
    let before = Metrics::of(&replicas).await?;
    each(0..PODS, 1, async |index| ns.pod(&format!("p{index}"), inert(names(0..3))).await).await?;
    settled(&replicas).await?;
    let after = Metrics::of(&replicas).await?;
    let made = |operation| requests(&after, operation) - requests(&before, operation);
    ensure!(made("read") > 0.0, "refgate did not check the Pods");
    let further: f64 = FURTHER_READS.map(made).iter().sum();
    let by_operation = FURTHER_READS.map(|operation| format!("{operation} {}", made(operation))).join(", ");
    let work = format!("Further reads for {PODS} Pods whose Secrets have no producer");
    report.row(&work, format!("{further} ({by_operation})"), "", "0", Some(further == 0.0));
    report.row("Meanwhile, discovery requests", made("discovery"), "", "", None);
    delete_pods(&ns, PODS).await
}

async fn create(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (produced, plain) = (cluster.gated().await?, with_plain_secrets(cluster).await?);
    for name in names(0..3) {
        Producer::synced(Kind::ExternalSecret, &produced, &name, "value").await?;
    }
    let pod = json!({"spec": inert(names(0..3))});
    let work = "Create a Pod with 3 synced ExternalSecrets";
    let turns = [(&produced, pod.clone()), (&plain, pod)];
    compare(cluster, report, work, "3 Secrets with no producer", turns, "read_resource", Some(1.3)).await
}

/// Times the first Pod against the second. A figure is worthless if refgate never made the `read` that sets them apart.
async fn compare(
    cluster: &Cluster,
    report: &mut Report,
    work: &str,
    baseline: &str,
    turns: [(&Namespace, Value); 2],
    read: &str,
    most: Option<f64>,
) -> Result<()> {
    let replicas = cluster.replicas().await?;
    settled(&replicas).await?;
    let before = Metrics::of(&replicas).await?;
    let Turns { times, gated, created } = in_turns(&turns, "p").await?;
    let reads = requests(&Metrics::of(&replicas).await?, read) - requests(&before, read);
    ensure!(reads > 0.0, "refgate made no {read} request");
    report.times(work, &times[0], (baseline, &times[1]), most);
    let (work, baseline) = (format!("Of those {} Pods, gated", times[0].0.len()), format!("{baseline}: {}", gated[1]));
    report.row(&work, gated[0], &baseline, most.map_or("", |_| "0"), most.map(|_| gated[0] == 0));
    report.row(
        &format!("Requests of the kind {read} for each"),
        format!("{:.1}", reads / created as f64),
        "",
        "",
        None,
    );
    settled(&replicas).await?;
    for (ns, _) in turns {
        delete_pods(ns, created).await?;
    }
    Ok(())
}

/// A namespace with a ReplicaSet, and a Secret that one field manager has written.
struct Owner {
    ns: Namespace,
    pod: Value,
    created: Instant,
}

impl Owner {
    async fn add(cluster: &Cluster, manager: &str) -> Result<Self> {
        let (ns, labels) = (cluster.gated().await?, json!({"app": "web"}));
        let secret = json!({"metadata": {"name": "s0"}, "stringData": {"K": "value"}});
        ns.api.post(&format!("{}?fieldManager={manager}", ns.path("secrets", "")), secret).await?;
        let template = json!({"metadata": {"labels": labels}, "spec": inert(names(0..1))});
        let set = json!({
            "metadata": {"name": "web", "finalizers": ["example.com/keep"]},
            "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": template},
        });
        let sets = format!("/apis/apps/v1/namespaces/{}/replicasets", ns.name);
        let uid = ns.api.post(&sets, set).await?["metadata"]["uid"].take();
        // Its controller would delete the Pods that it did not ask for, but leaves them alone once the set is on its
        // way out. The finalizer keeps it there.
        ns.api.delete(&format!("{sets}/web")).await?;
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": uid, "controller": true});
        let pod = merged(template, json!({"metadata": {"ownerReferences": [owner]}}));
        Ok(Self { ns, pod, created: Instant::now() })
    }
}

/// As in a scale-up. kubectl may send a Secret after its workload, so refgate has to ask how old the revision is.
async fn create_owned(cluster: &Cluster, report: &mut Report, owners: &[Owner; 2]) -> Result<()> {
    tokio::time::sleep(OLD.saturating_sub(owners[1].created.elapsed())).await;
    let work = "Create a Pod of an old ReplicaSet, with a Secret from kubectl apply";
    let turns = owners.each_ref().map(|owner| (&owner.ns, owner.pod.clone()));
    compare(cluster, report, work, "a Secret from no installer", turns, "read_owner", None).await
}

async fn wake(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const BATCHES: usize = 3;
    /// Few enough that the last Pod of a batch is still held when its turn comes.
    const ROUNDS: usize = 50;
    let (mut ours, mut floor) = (Samples::default(), Samples::default());
    for _ in 0..BATCHES {
        let (gated, plain) = (cluster.gated().await?, cluster.plain().await?);
        // The Secret is written beforehand, so that the status is all that a Pod waits for.
        let half_synced = async |ns, name: &str| {
            let producer = Producer::synced(Kind::ExternalSecret, ns, name, "old").await?;
            let object = producer.apply("new").await?;
            producer.write_target(&object).await?;
            anyhow::Ok((producer, object))
        };
        let mut pairs = Vec::new();
        for name in names(0..ROUNDS) {
            pairs.push([half_synced(&gated, &name).await?, half_synced(&plain, &name).await?]);
        }
        for name in names(0..ROUNDS) {
            gated.pod(&name, inert([name.clone()])).await?;
            gated_by_hand(&plain, &name, inert([name.clone()])).await?;
        }
        settled(&cluster.replicas().await?).await?;
        let (mut by_refgate, mut by_hand) =
            (releases(&gated, HELD).await?, releases(&plain, "example.com/held").await?);
        for [(producer, object), (twin, twins_object)] in pairs {
            // A release that had already happened would be timed as a very quick one.
            let name = &producer.target;
            ensure!(is_gated(&gated.get("pods", name).await?), "{name} was not held until its producer reported");
            tokio::time::sleep(PAUSE).await;
            let began = Instant::now();
            producer.report(&object, true).await?;
            take(&mut by_refgate, 1).await?;
            ours.0.push(began.elapsed());

            tokio::time::sleep(PAUSE).await;
            let began = Instant::now();
            twin.report(&twins_object, true).await?;
            let seen = async { take(&mut by_hand, 1).await.map(|()| began.elapsed()) };
            floor.0.push(tokio::try_join!(ungate_by_hand(&plain, name, false), seen)?.1);
        }
    }
    let work = "From a producer's status to seeing the gate gone";
    report.times(work, &ours, ("the producer patches at once", &floor), Some(2.0));
    Ok(())
}

async fn memory(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const WARM_UP: usize = 300;
    const PRODUCERS: usize = 5000;
    let row = |work: &str, added: f64| {
        report.row(work, format!("{added:.1} MiB"), "", "8 MiB or less", Some(added <= 8.0));
    };
    let new_replicas = async |mark| {
        let replicas = restart(cluster, mark).await?;
        cluster.await_covered(&Kind::ALL).await?;
        settled(&replicas).await.map(|()| replicas)
    };
    let (replicas, ns) = (new_replicas("producers").await?, cluster.gated().await?);
    let without = peak(&replicas)?;
    let producer = |index| external(&ns, &format!("payments-service-{index}-credentials"));
    // No Secrets are written, so that all of the growth is the producers'.
    let size = growth(&replicas, WARM_UP, PRODUCERS, async |index| {
        let producer = producer(index);
        let object = producer.apply_with("value", as_in_a_chart(&producer)).await?;
        producer.report(&object, true).await?;
        Ok(object)
    })
    .await?;
    // A replica that did not follow them would not grow either.
    let last = producer(WARM_UP + PRODUCERS - 1);
    last.apply("changed").await?;
    last.await_noticed().await?;
    row(&format!("Memory that {PRODUCERS} producers add"), size * 1e3 * PRODUCERS as f64 / f64::from(1 << 20));

    // A new replica gets them all at once, and not one by one.
    each(0..WARM_UP, 16, async |index| ns.api.delete(&producer(index).path()).await).await?;
    row("The same, at the peak of replicas that start beside them", peak(&new_replicas("beside").await?)? - without);
    // Removing the CRD would delete them one at a time, which takes longer than the harness waits.
    each(WARM_UP..WARM_UP + PRODUCERS, 16, async |index| ns.api.delete(&producer(index).path()).await).await
}

/// The labels, annotations and keys of a usual ExternalSecret. The API server adds managedFields for them.
fn as_in_a_chart(producer: &Producer) -> Value {
    let key =
        |key| json!({"secretKey": key, "remoteRef": {"key": format!("prod/{}", producer.target), "property": key}});
    json!({
        "metadata": {
            "labels": {
                "app.kubernetes.io/name": "payments-service",
                "app.kubernetes.io/instance": producer.target,
                "app.kubernetes.io/managed-by": "Helm",
                "helm.sh/chart": "payments-service-1.4.2",
            },
            "annotations": {
                "meta.helm.sh/release-name": producer.target,
                "meta.helm.sh/release-namespace": producer.namespace.name,
            },
        },
        "spec": {
            "secretStoreRef": {"kind": "ClusterSecretStore"},
            "target": {"creationPolicy": "Owner", "deletionPolicy": "Retain"},
            "data": (["username", "password", "host", "api-token"].map(key)),
        },
    })
}
