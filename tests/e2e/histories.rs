//! Longer histories of a re-created object, played on real kubelets.
//!
//! In each, `s` has the value `old` and is replaced. Where that leaves node-0 with an old copy, a newcomer must not
//! read it. Where it does not, the newcomer must be left alone.

use crate::{outage::Outage, support::*};
use anyhow::{Result, ensure};
use harness::{Cluster, Namespace, Via, is_gated, keeper, merged, on, reader, throughout, until};
use serde_json::{Value, json};
use std::time::Duration;

tests! {
    Nodes:
        a_pod_force_deleted_while_terminating_counts_for_its_whole_grace_period,
        a_node_stays_stale_for_as_long_as_any_pod_passes_the_old_copy_on,
        every_kind_of_holder_and_object_can_make_a_node_stale,
        a_node_that_is_really_clean_delays_nobody;
}

const QUEUE: &str = "example.com/queue";

struct History {
    ns: Namespace,
    /// What `s` is: `secrets` or `configmaps`.
    plural: &'static str,
    /// Whether the Pods' reference to it is optional.
    optional: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Review {
    Reviewed,
    Skipped,
}
use Review::{Reviewed, Skipped};

impl History {
    async fn new(cluster: &Cluster) -> Result<Self> {
        Ok(Self { ns: watched(cluster).await?, plural: "secrets", optional: false })
    }

    /// Begins with the immutable Secret, and the reviewed Pod `first` that has read it on node-0.
    async fn with_first_holder(cluster: &Cluster) -> Result<Self> {
        let history = Self::new(cluster).await?;
        history.store("old", true).await?;
        history.start("first", Reviewed, history.holder(), "old").await?;
        Ok(history)
    }

    async fn store(&self, value: &str, immutable: bool) -> Result<()> {
        let data = if self.plural == "secrets" { "stringData" } else { "data" };
        let fields = json!({"immutable": immutable.then_some(true), data: {"K": value}});
        self.ns.create(self.plural, "s", fields).await.map(drop)
    }

    /// Timestamps are in whole seconds, so it gets a second of its own.
    async fn recreate(&self, immutable: bool) -> Result<()> {
        next_second().await?;
        self.ns.delete(self.plural, "s").await?;
        self.store("new", immutable).await?;
        next_second().await
    }

    fn mounting(&self, spec: Value) -> Value {
        let volume = match self.plural {
            "secrets" => json!({"name": "s", "secret": {"secretName": "s", "optional": self.optional}}),
            _ => json!({"name": "s", "configMap": {"name": "s", "optional": self.optional}}),
        };
        merged(spec, json!({"volumes": [volume]}))
    }

    fn holder(&self) -> Value {
        merged(on("node-0", self.mounting(keeper("s"))), json!({"terminationGracePeriodSeconds": 1}))
    }

    fn pinned_reader(&self) -> Value {
        on("node-0", self.mounting(reader("s", Via::Volume)))
    }

    fn free_reader(&self) -> Value {
        let node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-0"]});
        let preference = json!([{"weight": 100, "preference": {"matchExpressions": [node]}}]);
        let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preference}});
        merged(self.mounting(reader("s", Via::Volume)), json!({"affinity": affinity}))
    }

    async fn create(&self, name: &str, review: Review, spec: Value) -> Result<Value> {
        let labels = (review == Skipped).then(|| json!({SKIP: "true"}));
        self.ns.create("pods", name, json!({"metadata": {"labels": labels}, "spec": spec})).await
    }

    async fn start(&self, name: &str, review: Review, spec: Value, reads: &str) -> Result<()> {
        self.create(name, review, spec).await?;
        self.await_holder(name, reads).await
    }

    async fn await_holder(&self, name: &str, reads: &str) -> Result<()> {
        let read = printed(&self.ns, &self.ns.running(name).await?).await?;
        ensure!(read == reads, "the history was not played as meant, because {name} read {read}");
        Ok(())
    }

    /// Creates a holder that refgate confirms, and that somebody else's gate keeps back.
    async fn enqueue(&self, name: &str) -> Result<()> {
        self.create(name, Reviewed, merged(self.holder(), json!({"schedulingGates": [{"name": QUEUE}]}))).await?;
        self.ns.released(name).await.map(drop)
    }

    async fn dequeue(&self, name: &str, reads: &str) -> Result<()> {
        self.ns.patch("pods", name, json!({"spec": {"schedulingGates": null}})).await?;
        self.await_holder(name, reads).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.ns.delete("pods", name).await?;
        let path = self.ns.path("pods", name);
        until(&format!("{name} to go"), async || {
            Ok((self.ns.api.call("GET", &path, &Value::Null).await?.status == 404).then_some(()))
        })
        .await
    }

    async fn would_hold(&self, spec: Value) -> Result<bool> {
        Ok(is_gated(&self.ns.dry_run(json!({"spec": spec})).await?.json()?))
    }

    /// Starts `first` with a second immutable Secret, `witness`, which no other Pod uses.
    async fn start_first_with_witness(&self) -> Result<()> {
        immutable_secret(&self.ns, "witness", "old").await?;
        let mut spec = self.holder();
        spec["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "witness"}}]);
        self.start("first", Reviewed, spec, "old").await
    }

    /// A Pod still counts for some seconds after it has gone, which would hide a broken chain. The witness shows when
    /// that is over, and refgate is asked nothing about `s` in the meantime.
    async fn remove_first_for_good(&self, cluster: &Cluster) -> Result<()> {
        self.ns.delete("secrets", "witness").await?;
        immutable_secret(&self.ns, "witness", "new").await?;
        let probe = on("node-0", reader("witness", Via::Env));
        // This is asked while `first` runs, because on a busy machine its last seconds can pass before it has gone.
        each_replica_warns(cluster, &self.ns, &probe, Some("old, immutable copy")).await?;
        self.remove("first").await?;
        // Each replica counts those seconds from when it saw the Pod end, so they do not finish together.
        each_replica_warns(cluster, &self.ns, &probe, None).await
    }

    /// Deletes `first`, whose container ignores SIGTERM, and then deletes it by force while the kubelet waits for it.
    async fn force_delete_while_terminating(&self, grace_seconds: u32) -> Result<()> {
        let delete = async |seconds| {
            self.ns.api.delete(&format!("{}?gracePeriodSeconds={seconds}", self.ns.path("pods", "first"))).await
        };
        delete(grace_seconds).await?;
        self.ns.event("first", "Killing").await?;
        delete(0).await.map(drop)
    }

    async fn expect(&self, name: &str, value: &str) -> Result<()> {
        let saw = self.ns.saw(name).await?;
        ensure!(saw == value, "{name} read {saw}, and not {value}");
        Ok(())
    }

    /// A Pod that prefers node-0 reads `value`. One that opts out shows that node-0 would have given it the old one.
    async fn newcomer_reads(&self, value: &str) -> Result<()> {
        self.create("newcomer", Reviewed, self.free_reader()).await?;
        self.expect("newcomer", value).await?;
        self.create("control", Skipped, self.pinned_reader()).await?;
        self.expect("control", "old").await
    }

    async fn newcomer_is_left_alone(&self) -> Result<()> {
        left_alone(&self.ns, "newcomer", self.pinned_reader()).await?;
        self.expect("newcomer", "new").await
    }
}

async fn a_pod_force_deleted_while_terminating_counts_for_its_whole_grace_period(cluster: &Cluster) -> Result<()> {
    let history = History::with_first_holder(cluster).await?;
    history.recreate(true).await?;
    history.force_delete_while_terminating(30).await?;
    history.create("newcomer", Reviewed, history.pinned_reader()).await?;
    history.ns.held_for("newcomer", "node-0 to let go").await?;
    history.expect("newcomer", "new").await
}

async fn a_node_stays_stale_for_as_long_as_any_pod_passes_the_old_copy_on(cluster: &Cluster) -> Result<()> {
    let confirmed_earlier = async {
        let history = History::new(cluster).await?;
        history.store("old", true).await?;
        history.start_first_with_witness().await?;
        history.enqueue("second").await?;
        history.recreate(true).await?;
        history.dequeue("second", "old").await?;
        history.remove_first_for_good(cluster).await?;
        history.newcomer_reads("new").await
    };
    let opted_out = async {
        let history = History::new(cluster).await?;
        history.store("old", true).await?;
        history.start_first_with_witness().await?;
        history.recreate(true).await?;
        history.start("second", Skipped, history.holder(), "old").await?;
        history.remove_first_for_good(cluster).await?;
        history.newcomer_reads("new").await
    };
    side_by_side![confirmed_earlier, opted_out]
}

async fn every_kind_of_holder_and_object_can_make_a_node_stale(cluster: &Cluster) -> Result<()> {
    let config_map = async {
        let history = History { plural: "configmaps", ..History::new(cluster).await? };
        history.store("old", true).await?;
        history.start("first", Reviewed, history.holder(), "old").await?;
        history.recreate(true).await?;
        history.newcomer_reads("new").await
    };
    let optional_and_opted_out = async {
        let history = History { optional: true, ..History::new(cluster).await? };
        history.store("old", true).await?;
        history.start("first", Skipped, history.holder(), "old").await?;
        history.recreate(true).await?;
        history.newcomer_reads("new").await
    };
    let never_created_again = async {
        let history = History { optional: true, ..History::with_first_holder(cluster).await? };
        history.ns.delete("secrets", "s").await?;
        history.newcomer_reads("nothing").await
    };
    side_by_side![config_map, optional_and_opted_out, never_created_again]
}

async fn a_node_that_is_really_clean_delays_nobody(cluster: &Cluster) -> Result<()> {
    warmed_up(cluster).await?;
    let was_mutable = async {
        let history = History::new(cluster).await?;
        history.store("old", false).await?;
        history.start("first", Skipped, history.holder(), "old").await?;
        history.recreate(true).await?;
        history.newcomer_is_left_alone().await
    };
    let holders_have_gone = async {
        let history = History::with_first_holder(cluster).await?;
        history.recreate(true).await?;
        ensure!(history.would_hold(history.pinned_reader()).await?, "the node was never stale");
        history.remove("first").await?;
        // This one waits for the node to let go. It then keeps running, and must not bring the mark back.
        history.start("second", Reviewed, history.holder(), "new").await?;
        history.newcomer_is_left_alone().await
    };
    let confirmed_earlier = async {
        let history = History::new(cluster).await?;
        history.store("old", true).await?;
        history.enqueue("second").await?;
        history.recreate(true).await?;
        // A Pod that lands in the very moment of the deletion may have read either object.
        throughout(Duration::from_secs(6), "the other gate keeps it back", async || {
            Ok(history.ns.get("pods", "second").await?["spec"]["nodeName"].is_null())
        })
        .await?;
        history.dequeue("second", "new").await?;
        history.newcomer_is_left_alone().await
    };
    side_by_side![was_mutable, holders_have_gone, confirmed_earlier]
}

/// A restart forgets neither which nodes are stale nor which are clean.
pub async fn across(cluster: &Cluster, outage: Outage) -> Result<()> {
    let chain = chain_before_the_outage(cluster, outage.clone());
    let chain_unseen = chain_during_the_outage(cluster, outage.clone());
    let made_immutable = made_immutable_under_a_running_pod(cluster, outage.clone());
    let force_deleted = force_deleted_just_before_the_outage(cluster, outage.clone());
    let was_mutable = mutable_predecessor(cluster, outage);
    side_by_side![chain, chain_unseen, made_immutable, force_deleted, was_mutable]
}

async fn chain_before_the_outage(cluster: &Cluster, mut outage: Outage) -> Result<()> {
    let history = History::with_first_holder(cluster).await?;
    history.recreate(true).await?;
    history.start("second", Skipped, history.holder(), "old").await?;
    history.remove("first").await?;
    outage.over().await?;
    // Until then refgate might hold the newcomer for having only just started.
    warmed_up(cluster).await?;
    history.newcomer_reads("new").await
}

async fn chain_during_the_outage(cluster: &Cluster, mut outage: Outage) -> Result<()> {
    let history = History::with_first_holder(cluster).await?;
    outage.begun().await?;
    history.recreate(true).await?;
    history.start("second", Reviewed, history.holder(), "old").await?;
    history.remove("first").await?;
    outage.over().await?;
    history.newcomer_reads("new").await
}

async fn made_immutable_under_a_running_pod(cluster: &Cluster, mut outage: Outage) -> Result<()> {
    let history = History::new(cluster).await?;
    history.store("draft", false).await?;
    let mut spec = history.holder();
    spec["containers"][0]["command"][2] =
        json!("until test $(cat /s/K) = old; do sleep 1; done; echo old; exec sleep 9999");
    history.create("first", Reviewed, spec).await?;
    history.ns.running("first").await?;
    history.ns.patch("secrets", "s", json!({"immutable": true, "stringData": {"K": "old"}})).await?;
    // Unless the Pod changes, its kubelet takes a minute to look at the Secret again.
    let log = history.ns.path("pods", "first") + "/log";
    until("the kubelet to see that it is immutable", async || {
        let poke = json!({"example.com/poke": jiff::Timestamp::now().as_second().to_string()});
        history.ns.patch("pods", "first", json!({"metadata": {"annotations": poke}})).await?;
        Ok((history.ns.api.call("GET", &log, &Value::Null).await?.text().trim() == "old").then_some(()))
    })
    .await?;
    history.recreate(false).await?;
    outage.over().await?;
    history.newcomer_reads("new").await
}

async fn force_deleted_just_before_the_outage(cluster: &Cluster, mut outage: Outage) -> Result<()> {
    let history = History::with_first_holder(cluster).await?;
    history.recreate(true).await?;
    outage.imminent().await?;
    history.force_delete_while_terminating(40).await?;
    outage.over().await?;
    history.create("newcomer", Reviewed, history.pinned_reader()).await?;
    history.expect("newcomer", "new").await
}

async fn mutable_predecessor(cluster: &Cluster, mut outage: Outage) -> Result<()> {
    let history = History::new(cluster).await?;
    history.store("old", false).await?;
    history.start("first", Skipped, history.holder(), "old").await?;
    history.recreate(true).await?;
    outage.over().await?;
    // A replica that has just started may hold this one for a moment, but has no reason to steer it.
    history.create("early", Reviewed, history.free_reader()).await?;
    let affinity = &history.ns.released("early").await?["spec"]["affinity"];
    ensure!(*affinity == history.free_reader()["affinity"], "a Pod was steered off a clean node: {affinity}");
    history.expect("early", "new").await?;
    warmed_up(cluster).await?;
    history.newcomer_is_left_alone().await
}
