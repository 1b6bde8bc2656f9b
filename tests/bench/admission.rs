//! What the webhook adds to a creation.

use crate::{
    bare_webhook,
    report::{Report, Samples},
    support::*,
};
use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use harness::{Client, Cluster, Metrics, Namespace, SYSTEM, is_gated, until};
use serde_json::{Value, json};
use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// The times, and how many of the timed Pods were gated, for each namespace.
pub struct Turns {
    pub times: Vec<Samples>,
    pub gated: Vec<usize>,
    /// In each namespace, with those that were not timed.
    pub created: usize,
}

/// Creates each namespace's Pod in turn, over and over. A Pod's name is `prefix` and its round.
pub async fn in_turns(spaces: &[(&Namespace, Value)], prefix: &str) -> Result<Turns> {
    const WARM_UP: usize = 30;
    const ROUNDS: usize = 400;
    let (mut times, mut order) =
        (Vec::from_iter(spaces.iter().map(|_| Samples::default())), Vec::from_iter(0..spaces.len()));
    let (mut random, mut gated) = (fastrand::Rng::with_seed(1), vec![0; spaces.len()]);
    for round in 0..WARM_UP + ROUNDS {
        // The API server is still busy with the Pod before, so each has to follow each as often.
        random.shuffle(&mut order);
        for &turn in &order {
            let ((ns, fields), began) = (spaces[turn].clone(), Instant::now());
            let pod = ns.create("pods", &format!("{prefix}{round}"), fields).await?;
            if round >= WARM_UP {
                times[turn].0.push(began.elapsed());
                gated[turn] += usize::from(is_gated(&pod));
            }
        }
    }
    Ok(Turns { times, gated, created: WARM_UP + ROUNDS })
}

pub async fn create(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (gated, plain, idle) = (cluster.gated().await?, cluster.plain().await?, cluster.plain().await?);
    cluster.add_webhook(&idle, |_| json!([])).await?;
    let (reading, from_pod) = (bare_webhook::in_this_process(cluster).await?, bare_webhook::in_a_pod(cluster).await?);
    let _watches = watch_as_two_replicas(&Namespace { api: as_refgate(cluster).await?, ..from_pod.clone() }).await?;
    let spaces = [&gated, &plain, &idle, &reading, &from_pod];
    // With the target for a Pod that has references, and for one that has none.
    let baselines = [
        ("plain", None, None),
        ("a webhook that does nothing", None, Some(1.08)),
        ("a webhook that only reads the 3 and patches", Some(1.03), None),
        ("the same in a Pod, with refgate's token and watches", None, None),
    ];
    for ns in spaces {
        each(0..3, 1, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    }
    let replicas = cluster.replicas().await?;
    for (secrets, work, spaces) in
        [(3, "Create a Pod with 3 ready Secrets", &spaces[..]), (0, "Create a Pod with no references", &spaces[..3])]
    {
        let before = Metrics::of(&replicas).await?;
        let turns = Vec::from_iter(spaces.iter().map(|ns| (*ns, json!({"spec": inert(names(0..secrets))}))));
        let times = in_turns(&turns, &format!("p{secrets}-")).await?.times;
        let after = Metrics::of(&replicas).await?;
        let confirmed = |metrics: &Metrics| metrics.sum("refgate_admissions_total", &["decision=\"confirmed\""]);
        let (confirmed, timed) = (confirmed(&after) - confirmed(&before), times[0].0.len());
        ensure!(confirmed >= timed as f64, "refgate confirmed only {confirmed} Pods, and {timed} were timed");
        for ((name, with, without), baseline) in baselines.into_iter().zip(&times[1..]) {
            report.times(work, &times[0], (name, baseline), if secrets > 0 { with } else { without });
        }
        let made = |operation| requests(&after, operation) - requests(&before, operation);
        let discovery = made("discovery");
        let (what, made) = match secrets {
            0 => ("API requests for those Pods", made("")),
            _ => ("Second writes for those Pods", made("patch")),
        };
        report.row(what, made, "", "0", Some(made == 0.0));
        if secrets == 0 {
            report.row("Meanwhile, discovery requests", discovery, "", "", None);
        }
    }
    bare_webhook::remove_pod(cluster).await
}

/// As in a namespace of CI runners. A new Secret may be a re-created one, so refgate has to ask who holds a copy.
pub async fn crowded(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const WARM_UP: usize = 10;
    const ROUNDS: usize = 100;
    const CROWDS: [usize; 2] = [100, 1000];
    let (node, spaces) = (HollowNode::add(cluster, "crowded").await?, [cluster.gated().await?, cluster.gated().await?]);
    for (ns, crowd) in spaces.iter().zip(CROWDS) {
        ns.secret("shared", "value").await?;
        each(0..crowd, 16, async |index| node.run(ns, &format!("p{index}"), ["shared".into()]).await).await?;
    }
    settled(&cluster.replicas().await?).await?;
    let (mut times, mut gated, mut order) = (<[Samples; 2]>::default(), [0; 2], [0, 1]);
    let mut random = fastrand::Rng::with_seed(1);
    for (round, secret) in names(0..WARM_UP + ROUNDS).enumerate() {
        random.shuffle(&mut order);
        for turn in order {
            spaces[turn].secret(&secret, "value").await?;
            let (spec, began) = (inert([secret.clone()]), Instant::now());
            let pod = spaces[turn].pod(&format!("p{}", CROWDS[turn] + round), spec).await?;
            if round >= WARM_UP {
                times[turn].0.push(began.elapsed());
                gated[turn] += usize::from(is_gated(&pod));
            }
        }
    }
    report.times("Create a Pod with a new Secret beside 1000 Pods", &times[1], ("beside 100", &times[0]), Some(1.5));
    report.row(&format!("Of those {ROUNDS} Pods, gated"), gated[1], &format!("beside 100: {}", gated[0]), "", None);
    for (ns, crowd) in spaces.iter().zip(CROWDS) {
        delete_pods(ns, crowd + WARM_UP + ROUNDS).await?;
    }
    node.remove().await
}

/// The chart's admission policy cannot select by user, so the API server looks at every update of a Pod for it.
pub async fn update(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let listed = cluster.plain().await?;
    update_with(cluster, report, &listed, "Update any Pod, as anyone else").await?;
    cluster.upgrade(&[&format!("rbac.namespaces={{{}}}", listed.name)]).await?;
    update_with(cluster, report, &listed, "The same, outside rbac.namespaces").await?;
    cluster.upgrade(&[]).await
}

/// `guarded` is a namespace in which the policy shows whether it is in force.
async fn update_with(cluster: &Cluster, report: &mut Report, guarded: &Namespace, work: &str) -> Result<()> {
    const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
    let ns = cluster.plain().await?;
    ns.pod("p", inert(names(0..3))).await?;
    let (path, probe) = (ns.path("pods", "p"), guarded.path("pods", &ns.name));
    guarded.pod(&ns.name, inert([])).await?;
    let refgate = cluster.api.with_header("impersonate-user", &format!("system:serviceaccount:{SYSTEM}:refgate"));
    let change = |turn: usize, round: usize| json!({"metadata": {"labels": {"round": format!("{turn}-{round}")}}});
    let mut binding = cluster.api.get(&format!("{BINDINGS}/refgate")).await?;
    binding["metadata"]["resourceVersion"].take();
    let mut times = <[Samples; 2]>::default();
    for turn in 0..20 {
        let bound = turn % 2 == 1;
        if bound {
            cluster.api.post(&format!("{BINDINGS}?fieldManager=helm"), binding.clone()).await?;
        } else {
            cluster.api.delete(&format!("{BINDINGS}/refgate")).await?;
        }
        until("the API server to notice", async || {
            let response = refgate.call("PATCH", &format!("{probe}?dryRun=All"), &change(turn, 0)).await?;
            Ok((bound == (response.status != 200)).then_some(()))
        })
        .await?;
        for round in 0..40 {
            let began = Instant::now();
            cluster.api.patch(&path, change(turn, round)).await?;
            times[usize::from(bound)].0.push(began.elapsed());
        }
    }
    report.times(work, &times[1], ("without the admission policy", &times[0]), None);
    Ok(())
}

pub async fn shared_reads(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (ns, replicas) = (cluster.gated().await?, cluster.replicas().await?);
    each(0..50, 8, async |index| ns.secret(&format!("s{index}"), "value").await).await?;
    let reads = async || {
        anyhow::Ok(
            served(cluster, &["resource=\"secrets\"", "verb=\"GET\""]).await?
                + served(cluster, &["resource=\"secrets\"", "verb=\"LIST\""]).await?,
        )
    };
    let (before, gated) = (reads().await?, Cell::new(0));
    each(0..100, 10, async |index| {
        let pod = ns.pod(&format!("p{index}"), inert(names(0..50))).await?;
        gated.set(gated.get() + usize::from(is_gated(&pod)));
        Ok(pod)
    })
    .await?;
    settled(&replicas).await?;
    ensure!(!ns.list("pods").await?.iter().any(is_gated), "a Pod is still held");
    let count = reads().await? - before;
    // Listing these large Pods would be the peak of every replica that the memory sections start.
    ns.delete("pods", "").await?;
    report.row(
        "Secret reads for 100 Pods that share 50 Secrets, from 10 clients",
        count,
        "unshared: 15000 (calculated)",
        "1000 or fewer",
        Some(count <= 1000.0),
    );
    report.row("Of those 100 Pods, gated", gated.get(), "", "", None);
    large_secrets(cluster, report).await
}

async fn large_secrets(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (ns, replicas) = (cluster.gated().await?, cluster.replicas().await?);
    each(0..5, 1, async |index| ns.secret(&format!("s{index}"), &"x".repeat(1_000_000)).await).await?;
    let received = || replicas.iter().map(harness::Replica::received).sum::<Result<u64>>();
    let before = received()?;
    each(0..40, 1, async |index| ns.pod(&format!("p{index}"), inert(names(0..5))).await).await?;
    settled(&replicas).await?;
    let megabytes = (received()? - before) as f64 / 1e6;
    ns.delete("pods", "").await?;
    ns.delete("secrets", "").await?;
    let work = "Fetched for 40 Pods that share five Secrets of 1 MB";
    report.row(work, format!("{megabytes:.0} MB"), "", "30 MB or less", Some(megabytes <= 30.0));
    Ok(())
}

pub async fn throughput(cluster: &Cluster, report: &mut Report) -> Result<()> {
    const CONNECTIONS: usize = 8;
    /// Short, because a shared machine's speed changes from one second to the next.
    const TURN: Duration = Duration::from_millis(200);
    cluster.upgrade(&["webhook.budget=0"]).await?;
    // A Pod as the API server makes it, with its defaults and managedFields.
    let pod = cluster.plain().await?.dry_run(json!({"spec": inert(names(0..3))})).await?.json()?;
    let request = json!({"uid": "u", "kind": {"group": "", "version": "v1", "kind": "Pod"}, "operation": "CREATE", "namespace": "n", "object": pod});
    let body = Bytes::from(json!({"kind": "AdmissionReview", "request": request}).to_string());
    let webhook = cluster.replicas().await?[0].webhook(&cluster.ca_bundle().await?)?;
    let review_path = cluster.review_path().await?;
    ensure!(
        webhook.send("POST", &review_path, "application/json", body.clone()).await?.json()?["response"]["patch"]
            .is_string()
    );

    async fn hammer(webhook: Client, path: &str, body: Bytes) -> Result<f64> {
        let (began, mut count) = (Instant::now(), 0.0);
        while began.elapsed() < TURN {
            ensure!(webhook.send("POST", path, "application/json", body.clone()).await?.status == 200);
            count += 1.0;
        }
        Ok(count / began.elapsed().as_secs_f64())
    }
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..100 {
        for (path, rates) in [&*review_path, "/healthz"].into_iter().zip(&mut rates) {
            let all = try_join_all((0..CONNECTIONS).map(|_| hammer(webhook.clone(), path, body.clone()))).await?;
            rates.push(all.iter().sum::<f64>());
        }
    }
    let [ours, constant] = rates.map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    });
    report.ratio(
        "The webhook alone, with budget 0",
        &format!("{ours:.0} a second"),
        &format!("a constant answer: {constant:.0} a second"),
        constant / ours,
        Some(2.0),
    );
    cluster.upgrade(&[]).await
}
