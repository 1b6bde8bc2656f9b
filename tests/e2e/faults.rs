//! Each fault ends with no Pod stranded, and none released early.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Metrics, Namespace, SYSTEM, Signal, Via, condition, is_gated, parked, until};
use serde_json::{Value, json};
use std::time::Duration;

tests! {
    Alone:
        two_replicas_do_not_double_the_writes,
        the_other_replica_covers_for_one_that_is_frozen_cut_off_or_killed,
        what_arrives_while_every_replica_is_down_is_noticed_afterwards,
        only_the_resync_checks_a_held_pod_again_when_nothing_has_changed,
        watches_that_die_silently_are_replaced,
        a_server_that_joins_is_waited_for_and_its_crash_loses_nothing,
        a_server_that_is_behind_is_never_given_up_on_but_an_unreachable_one_is,
        refusals_hold_pods_until_they_end,
        no_creation_fails_or_goes_unchecked_during_a_rolling_upgrade;
}

const RELISTS: &str = "refgate_watch_relists_total";

/// Holds one Pod that the test will satisfy, and one that must stay held throughout.
async fn with_held_pods(cluster: &Cluster) -> Result<Namespace> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    hold(&ns, "never").await?;
    Ok(ns)
}

async fn two_replicas_do_not_double_the_writes(cluster: &Cluster) -> Result<()> {
    const PODS: usize = 30;
    let (ns, before) = (cluster.gated().await?, cluster.metrics().await?);
    for index in 0..PODS {
        ns.pod(&format!("p{index}"), parked("s", Via::Env)).await?;
    }
    let all = async |status| {
        until("every condition", async || {
            Ok(ns.list("pods").await?.iter().all(|pod| condition(pod)["status"] == status).then_some(()))
        })
        .await
    };
    all("False").await?;
    stays("the Pod is held", async || Ok(harness::is_gated(&ns.get("pods", "p0").await?))).await?;
    ns.secret("s", "new").await?;
    all("True").await?;
    let ours = async || {
        anyhow::Ok(ns.list("events").await?.iter().filter(|event| event["source"]["component"] == "refgate").count())
    };
    until("the Events", async || Ok((ours().await? == 2 * PODS).then_some(()))).await?;
    stays("there are no more", async || Ok(ours().await? == 2 * PODS)).await?;
    let after = cluster.metrics().await?;
    for (operation, once) in [("patch", PODS), ("condition", 2 * PODS), ("event", 2 * PODS)] {
        let count = |metrics: &Metrics| metrics.sum("refgate_api_requests_total", &[&format!("\"{operation}\"")]);
        assert!(count(&after) - count(&before) < 1.5 * once as f64, "{operation}: {}", count(&after) - count(&before));
    }
    Ok(())
}

async fn the_other_replica_covers_for_one_that_is_frozen_cut_off_or_killed(cluster: &Cluster) -> Result<()> {
    let ns = with_held_pods(cluster).await?;
    let first = first_replica(cluster, &ns).await?;
    hold(&ns, "cut-off").await?;
    hold(&ns, "killed").await?;

    first.signal(Signal::SIGSTOP)?;
    let result = satisfy(&ns, "p").await;
    first.signal(Signal::SIGCONT)?;
    result?;
    let cut_off = async |cut| tokio::try_join!(first.cut_off("10.88.0.0/24", cut), first.cut_off("10.96.0.1/32", cut));
    cut_off(true).await?;
    let result = satisfy(&ns, "cut-off").await;
    cut_off(false).await?;
    result?;
    first.signal(Signal::SIGKILL)?;
    satisfy(&ns, "killed").await?;
    ns.stays_held("never").await
}

async fn what_arrives_while_every_replica_is_down_is_noticed_afterwards(cluster: &Cluster) -> Result<()> {
    let ns = with_held_pods(cluster).await?;
    ns.job("j", json!({"annotations": {JOB_HOLD: "suspend"}}), parked("p", Via::Env)).await?.json()?;
    cluster.scale(0).await?;
    ns.secret("p", "new").await?;
    ns.patch("pods", "p", json!({"metadata": {"labels": null}})).await?;
    ns.patch("jobs", "j", json!({"metadata": {"labels": null}})).await?;
    let doctor = cluster.refgate(&format!("doctor -n {}", ns.name)).await?;
    assert_eq!(doctor.code, Some(1));
    assert_has(doctor.stdout, &["FAILED   replicas", "FAILED   dry run", "created unchecked", "remedy:"]);
    assert!(is_gated(&ns.get("pods", "p").await?));
    cluster.scale(2).await?;
    ns.released("p").await?;
    ns.released("j").await?;
    assert_eq!(cluster.metrics().await?.sum(RELISTS, &["\"secrets\""]), 0.0, "a first list was counted");
    ns.stays_held("never").await
}

async fn only_the_resync_checks_a_held_pod_again_when_nothing_has_changed(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    // Both replicas first have their turn, so that any later read is not part of taking the Pod on.
    let settled_reads = async || {
        stays("the Pod is held", async || Ok(harness::is_gated(&ns.get("pods", "p").await?))).await?;
        reads(cluster).await
    };
    let before = settled_reads().await?;
    stays("nothing is read", async || Ok(reads(cluster).await? == before)).await?;

    cluster.upgrade(&["extraArgs={--shutdown-delay=2s,--resync=1s}", "strategy.rollingUpdate.maxSurge=2"]).await?;
    let before = settled_reads().await?;
    until("several more reads", async || Ok((reads(cluster).await? >= before + 4.0).then_some(()))).await?;
    satisfy(&ns, "p").await.map(drop)
}

async fn reads(cluster: &Cluster) -> Result<f64> {
    Ok(cluster.metrics().await?.sum("refgate_api_requests_total", &["operation=\"read\""]))
}

async fn watches_that_die_silently_are_replaced(cluster: &Cluster) -> Result<()> {
    let ns = with_held_pods(cluster).await?;
    cluster.route_service(0, true);
    ns.pod("during", parked("p", Via::Env)).await?;
    satisfy(&ns, "p").await?;
    ns.released("during").await?;
    ns.stays_held("never").await
}

async fn a_server_that_joins_is_waited_for_and_its_crash_loses_nothing(cluster: &Cluster) -> Result<()> {
    let ns = with_held_pods(cluster).await?;
    cluster.start_api_server(2).await?;
    await_metric(cluster, "refgate_apiserver_reachable", &["10.88.0.12"], 2.0).await?;
    cluster.pause_cache();
    ns.secret("p", "new").await?;
    ns.held_for("p", "API server 10.88.0.12:6443").await?;
    cluster.set_lag(Duration::ZERO);
    ns.released("p").await?;

    // A restarted server has no history, so every watch through it expires and has to list again.
    cluster.route_service(2, false);
    hold(&ns, "before").await?;
    let earlier = cluster.metrics().await?;
    cluster.stop_api_server(2, Signal::SIGKILL).await?;
    // No watch will tell of this Job, which is past its label by then, or of the Secret. Only a new list finds them.
    let job = ns.job("unlabelled", json!({"annotations": {JOB_HOLD: "suspend"}}), parked("before", Via::Env)).await?;
    assert_eq!(job.json()?["spec"]["suspend"], true);
    ns.patch("jobs", "unlabelled", json!({"metadata": {"labels": {HELD: null}}})).await?;
    ns.secret("before", "new").await?;
    let restart = cluster.start_api_server(2);
    create_pods_during(&ns, "before", restart).await?;
    ns.released("before").await?;
    ns.released("unlabelled").await?;
    until("every release", async || {
        Ok((ns.list("pods").await?.iter().filter(|pod| is_gated(pod)).count() == 1).then_some(()))
    })
    .await?;
    for resource in ["pods", "jobs", "secrets", "configmaps"] {
        let relists = |metrics: &Metrics| metrics.sum(RELISTS, &[&format!("resource=\"{resource}\"")]);
        until(&format!("both replicas to count a relist of {resource}"), async || {
            Ok((relists(&cluster.metrics().await?) - relists(&earlier) >= 2.0).then_some(()))
        })
        .await?;
    }

    cluster.route_service(0, false);
    cluster.stop_api_server(2, Signal::SIGTERM).await?;
    until("it to leave", async || Ok((!cluster.metrics().await?.0.contains("10.88.0.12")).then_some(()))).await?;
    hold(&ns, "after").await?;
    satisfy(&ns, "after").await?;
    ns.stays_held("never").await
}

/// Creates Pods that need a Secret, ten a second, while `during` runs and for a moment after. Returns them.
async fn create_pods_during(
    ns: &Namespace,
    secret: &str,
    during: impl Future<Output = Result<()>>,
) -> Result<Vec<Value>> {
    let finished = std::cell::Cell::new(false);
    let create = async {
        let (mut pods, mut ticks, mut afterwards) = (Vec::new(), tokio::time::interval(Duration::from_millis(100)), 0);
        while afterwards < 30 && pods.len() < 2000 {
            ticks.tick().await;
            afterwards += usize::from(finished.get());
            pods.push(ns.pod(&format!("steady-{}", pods.len()), parked(secret, Via::Env)).await?);
        }
        Ok(pods)
    };
    Ok(tokio::try_join!(create, async { during.await.map(|()| finished.set(true)) })?.0)
}

async fn a_server_that_is_behind_is_never_given_up_on_but_an_unreachable_one_is(cluster: &Cluster) -> Result<()> {
    let ns = with_held_pods(cluster).await?;
    cluster.pause_cache();
    ns.secret("p", "new").await?;
    // Past the 30 s after which a silent server is left out. `LAG_SECONDS` makes it longer.
    let lag = std::env::var("LAG_SECONDS").map_or(Ok(35), |seconds| seconds.parse())?;
    ns.patch("pods", "p", json!({"metadata": {"annotations": {TIMEOUT: format!("{lag}s")}}})).await?;
    let is_overdue = |pod: &Value| text(&condition(pod)["message"]).starts_with("Still held");
    harness::within(Duration::from_secs(lag + 60), "the timeout", async || {
        Ok(Some(ns.get("pods", "p").await?).filter(is_overdue))
    })
    .await?;
    ns.held_for("p", "cache of API server 10.88.0.11:6443").await?;

    let replicas = cluster.replicas().await?;
    let cut_off = async |server: &str, cut| {
        futures::future::try_join_all(replicas.iter().map(|replica| replica.cut_off(server, cut))).await
    };
    let servers = ["10.88.0.10/32", "10.88.0.11/32"];
    for server in servers {
        cut_off(server, true).await?;
    }
    let outcome = async {
        ns.held_for("p", "does not answer").await?;
        ns.stays_held("p").await?;
        ns.released("p").await?;
        await_metric(cluster, "refgate_coverage_reduced", &[], 2.0).await?;
        assert_has(
            cluster.refgate_logs().await?,
            &["is left out until it answers again", "probes go through the Service"],
        );
        anyhow::Ok(())
    };
    let outcome = outcome.await;
    for server in servers {
        cut_off(server, false).await?;
    }
    outcome?;
    await_metric(cluster, "refgate_coverage_reduced", &[], 0.0).await?;
    ns.secret("again", "new").await?;
    ns.pod("again", parked("again", Via::Env)).await?;
    ns.held_for("again", "cache of API server 10.88.0.11:6443").await?;
    ns.stays_held("never").await
}

async fn refusals_hold_pods_until_they_end(cluster: &Cluster) -> Result<()> {
    let ns = with_held_pods(cluster).await?;
    hold(&ns, "throttled").await?;
    const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/refgate";
    let mut role = cluster.api.get(ROLE).await?;
    let rules = role["rules"].as_array().cloned().unwrap_or_default();
    role["metadata"] = json!({"name": "refgate", "labels": role["metadata"]["labels"], "annotations": role["metadata"]["annotations"]});
    // As Helm applies it, or a later upgrade that changes the rules would conflict.
    let grant = async |rules: &[Value]| {
        let role = harness::merged(role.clone(), json!({"rules": rules})).to_string();
        cluster
            .api
            .send("PATCH", &format!("{ROLE}?fieldManager=helm&force=true"), "application/apply-patch+yaml", role)
            .await?
            .json()
    };
    grant(&rules[1..]).await?;
    let doctor =
        async || Ok(Some(cluster.refgate("doctor").await?.stdout).filter(|said| said.contains("may not get secrets")));
    until("the doctor to see it", doctor).await?;
    ns.secret("p", "new").await?;
    ns.held_for("p", "cannot be read: the API server answered 403").await?;
    grant(&rules).await?;
    ns.released("p").await?;

    let throttled = async {
        until("a 429", async || {
            Ok(ns
                .dry_run(json!({"spec": parked("x", Via::Env)}))
                .await?
                .warnings
                .concat()
                .contains("429")
                .then_some(()))
        })
        .await?;
        ns.secret("throttled", "new").await?;
        ns.held_for("throttled", "429").await
    };
    let outcome = tokio::select! {
        outcome = throttled => outcome.map(drop),
        outcome = throttle(cluster, &ns) => outcome,
    };
    cluster.api.delete(&format!("{FLOW}/flowschemas/jail")).await.and(outcome)?;
    ns.released("throttled").await?;
    ns.stays_held("never").await
}

const FLOW: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";

/// Has the API server answer 429 to refgate's reads of a namespace's Secrets: they go to a priority level with one
/// seat, which is taken by a request that waits for a silent webhook.
async fn throttle(cluster: &Cluster, ns: &Namespace) -> Result<()> {
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let webhook = json!({
        "name": "silent.example.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "clientConfig": {"url": format!("https://{}", silent.local_addr()?)},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["events"]}],
        "objectSelector": {"matchLabels": {"slow": "true"}},
    });
    cluster
        .api
        .post(
            "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
            json!({"metadata": {"name": "silent"}, "webhooks": [webhook]}),
        )
        .await?;
    let limited =
        json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let level = json!({"metadata": {"name": "jail"}, "spec": {"type": "Limited", "limited": limited}});
    cluster.api.post(&format!("{FLOW}/prioritylevelconfigurations"), level).await?;
    let subject = json!({"kind": "ServiceAccount", "serviceAccount": {"name": "refgate", "namespace": SYSTEM}});
    let elsewhere = cluster.plain().await?;
    let rule = |plural, namespace: &str| json!({"verbs": ["*"], "apiGroups": [""], "resources": [plural], "namespaces": [namespace]});
    let rules =
        json!([{"subjects": [subject], "resourceRules": [rule("secrets", &ns.name), rule("events", &elsewhere.name)]}]);
    let schema = json!({"matchingPrecedence": 2, "priorityLevelConfiguration": {"name": "jail"}, "rules": rules});
    cluster.api.post(&format!("{FLOW}/flowschemas"), json!({"metadata": {"name": "jail"}, "spec": schema})).await?;
    until("the level", async || {
        Ok(cluster.api.get(&format!("{FLOW}/flowschemas/jail")).await?["status"]["conditions"].is_array().then_some(()))
    })
    .await?;
    let refgate = cluster.api.with_header("impersonate-user", &format!("system:serviceaccount:{SYSTEM}:refgate"));
    let slow = json!({"metadata": {"name": "slow", "labels": {"slow": "true"}}});
    until("the test to end", async || refgate.call("POST", &elsewhere.path("events", ""), &slow).await.map(|_| None))
        .await
}

async fn no_creation_fails_or_goes_unchecked_during_a_rolling_upgrade(cluster: &Cluster) -> Result<()> {
    const FAIL: &str = "webhook.failurePolicy=Fail";
    cluster.upgrade(&[FAIL]).await?;
    let (ns, old) = (cluster.gated().await?, cluster.replicas().await?);
    let pods = create_pods_during(&ns, "s", cluster.upgrade(&[FAIL, "podAnnotations.roll=again"])).await?;
    assert!(cluster.replicas().await?.iter().all(|new| old.iter().all(|old| old.name != new.name)));
    assert!(pods.iter().all(is_gated) && ns.list("pods").await?.iter().all(is_gated));
    ns.secret("s", "new").await?;
    until("every release", async || Ok((!ns.list("pods").await?.iter().any(is_gated)).then_some(()))).await
}
