//! What the developer of an application is told, and commands that meet a busy API server.

use crate::support::*;
use anyhow::Result;
use harness::{
    Answer, Cluster, Intercept, Namespace, Via, deployment, is_gated, merged, parked, run, throughout, until,
};
use serde_json::{Value, json};
use std::time::Duration;

tests! {
    Api:
        each_kind_of_workload_gets_one_warning_for_a_hold_that_lasts,
        applying_a_workload_warns_of_what_does_not_exist_and_changes_nothing,
        explain_shows_the_real_pods_by_revision_before_the_template,
        retry_after_is_honoured_by_the_controller_and_by_the_commands;
    Alone:
        release_all_names_the_namespaces_and_asks_a_terminal,
        the_commands_go_by_the_installed_settings;
}

fn serving(secret: &str) -> Value {
    merged(parked(secret, Via::Env), json!({"restartPolicy": "Always"}))
}

async fn ours(ns: &Namespace, about: &str) -> Result<Vec<Value>> {
    Ok(ns.events(about).await?.into_iter().filter(|event| event["source"]["component"] == "refgate").collect())
}

async fn each_kind_of_workload_gets_one_warning_for_a_hold_that_lasts(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    workload(&ns, "deployments", "web", serving("absent"), json!({"replicas": 3})).await?;
    workload(&ns, "statefulsets", "db", serving("absent"), json!({"replicas": 2, "podManagementPolicy": "Parallel"}))
        .await?;
    workload(&ns, "deployments", "brief", serving("soon"), json!({})).await?;
    let template = json!({"spec": {"template": {"spec": parked("absent", Via::Env)}}});
    ns.create("cronjobs", "nightly", json!({"spec": {"schedule": "0 0 29 2 *", "jobTemplate": template}})).await?;
    shell(cluster, &ns, "kubectl create job run --from=cronjob/nightly").await?.success()?;
    let mut owners = vec![("web", "Deployment"), ("db", "StatefulSet"), ("nightly", "CronJob")];
    if cluster.has_nodes() {
        workload(&ns, "daemonsets", "agent", harness::keeper("absent"), json!({})).await?;
        owners.push(("agent", "DaemonSet"));
    }
    ns.held_for("brief", "does not exist").await?;
    ns.secret("soon", "value").await?;
    for (name, kind) in &owners {
        let explain = format!("refgate explain {}/{name}", kind.to_lowercase());
        assert_has(ns.event(name, "PodsHeld").await?, &["Warning", kind, "absent", &explain]);
    }
    stays("each has one Event, and the brief hold none", async || {
        let counts = futures::future::try_join_all(owners.iter().map(|(name, _)| ours(&ns, name))).await?;
        Ok(counts.iter().all(|events| events.len() == 1 && events[0]["count"] == 1)
            && ours(&ns, "brief").await?.is_empty())
    })
    .await
}

async fn applying_a_workload_warns_of_what_does_not_exist_and_changes_nothing(cluster: &Cluster) -> Result<()> {
    let (ns, plain) = (cluster.gated().await?, cluster.plain().await?);
    ns.secret("ready", "value").await?;
    let apply = async |ns: &Namespace, object: Value| {
        let output =
            run(cluster.kubectl()?.args(["apply", "-n", &ns.name, "-f", "-"]), object.to_string().as_bytes()).await?;
        assert_eq!(output.code, Some(0), "{output:?}");
        anyhow::Ok(output.stderr)
    };
    let web = |revision, secret| merged(deployment(revision, serving(secret)), json!({"spec": {"replicas": 0}}));
    let cron_job = |revision: u32| {
        let template = json!({"metadata": {"annotations": {WAIT_FOR: format!("secret/ready key=k{revision}")}}, "spec": {"template": {"spec": parked("ready", Via::Env)}}});
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "c"}, "spec": {"schedule": "0 0 29 2 *", "jobTemplate": template}})
    };
    // On a busy machine a review can run out of time, and then says nothing.
    let mut revision = 0;
    until("both warnings", async || {
        revision += 1;
        let said = apply(&ns, web(revision, "typo")).await? + &apply(&ns, cron_job(revision)).await?;
        Ok((said.contains("Warning: refgate: ")
            && said.contains("Secret \"typo\" does not exist")
            && said.contains("has no key"))
        .then_some(()))
    })
    .await?;
    assert_eq!(apply(&ns, merged(web(revision, "typo"), json!({"metadata": {"labels": {"a": "b"}}}))).await?, "");
    assert_eq!(apply(&ns, web(0, "ready")).await? + &apply(&plain, web(0, "typo")).await?, "");
    assert!(!ns.list("deployments").await?[0].to_string().contains("refgate"));
    Ok(())
}

async fn explain_shows_the_real_pods_by_revision_before_the_template(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.secret("old", "value").await?;
    workload(&ns, "deployments", "web", serving("old"), json!({})).await?;
    ns.released("web").await?;
    ns.patch("deployments", "web", json!({"spec": {"template": {"spec": serving("new")}}})).await?;
    ns.held_for("web", "does not exist").await?;
    // A paused Deployment's template is no Pod's.
    ns.patch("deployments", "web", json!({"spec": {"paused": true, "template": {"spec": serving("next")}}})).await?;
    let said = cluster.refgate(&format!("explain deployment/web -n {}", ns.name)).await?.success()?;
    let parts = [
        "revision 2 (web-",
        "held       1 Pod: web-",
        "Secret \"new\" does not exist",
        "revision 1",
        "confirmed  1 Pod",
        "its template",
        "secret/next",
    ];
    assert_has(&said, &parts);
    assert!(parts.map(|part| said.find(part)).is_sorted(), "{said}");
    Ok(())
}

async fn retry_after_is_honoured_by_the_controller_and_by_the_commands(cluster: &Cluster) -> Result<()> {
    let (ns, by_hand) = (cluster.gated().await?, cluster.gated().await?);
    tokio::try_join!(hold(&ns, "p"), hold(&by_hand, "p"))?;
    let slow = cluster.intercept(&[&ns], Intercept::PODS, Answer::Throttle(8)).await?;
    let busy = cluster.intercept(&[&by_hand], Intercept::PODS, Answer::Throttle(1)).await?;
    let controller = async {
        ns.secret("p", "value").await?;
        slow.await_calls(1).await?;
        throughout(Duration::from_secs(4), "each replica has tried only once", async || Ok(slow.calls() <= 2)).await?;
        slow.set(Answer::Allow);
        ns.released("p").await.map(drop)
    };
    let command = async {
        // That is more refusals than the command allows for other reasons.
        let relent = async { busy.await_calls(7).await.map(|()| busy.set(Answer::Allow)) };
        let arguments = format!("release pod/p -n {}", by_hand.name);
        tokio::try_join!(async { cluster.refgate(&arguments).await?.success() }, relent).map(drop)
    };
    side_by_side![controller, command]
}

async fn release_all_names_the_namespaces_and_asks_a_terminal(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let is_held = async || anyhow::Ok(is_gated(&ns.get("pods", "p").await?));
    hold(&ns, "p").await?;
    let on_a_terminal = async |answer: &str| {
        let command = format!("{} release --all --dry-run=none", cluster.options.binary.display());
        run(cluster.command("script").args(["-qec", &command, "/dev/null"]), answer.as_bytes()).await
    };
    assert_has(cluster.refgate("release --all --dry-run").await?.stderr, &["every namespace", &ns.name]);
    assert_eq!(cluster.refgate("release --all -A --dry-run").await?.stderr, "");
    assert_has(on_a_terminal("\n").await?.stdout, &[&ns.name, "[y/N]", "nothing was released"]);
    assert!(is_held().await?);
    on_a_terminal("y\n").await?.success()?;
    assert!(!is_held().await?);
    Ok(())
}

async fn the_commands_go_by_the_installed_settings(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    // A subPath that names a missing key holds for the grace period, unless nothing is ever given up on.
    let mut spec = parked("s", Via::Volume);
    spec["containers"][0]["volumeMounts"][0]["subPath"] = json!("absent");
    ns.secret("s", "value").await?;
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}).to_string();
    let check_of = async |pod: &str| {
        anyhow::Ok(
            run(cluster.command(&cluster.options.binary).args(["check", "-n", &ns.name, "-f", "-"]), pod.as_bytes())
                .await?
                .code,
        )
    };
    let check = async || check_of(&pod).await;
    assert_eq!(check().await?, Some(0));
    let waiting = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "annotations": {WAIT_FOR: "svc/db"}}, "spec": parked("s", Via::Env)}).to_string();
    assert_eq!(check_of(&waiting).await?, Some(1));
    cluster.upgrade(&["gate.onTimeout=hold", "waitFor.resources={services}"]).await?;
    assert_eq!((check().await?, check_of(&waiting).await?), (Some(1), Some(0)));
    ns.set_metadata(json!({"annotations": {ON_TIMEOUT: "safe"}})).await?;
    assert_eq!(check().await?, Some(0));
    Ok(())
}
