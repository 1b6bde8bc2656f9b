//! Runs the examples in docs/recipes.md.

use crate::{
    broken::serving,
    producers::{PENDING, covered, prints},
    support::*,
};
use anyhow::{Context, Result};
use harness::{BUSYBOX, Cluster, Kind, Namespace, Producer, deployment, is_gated, keeper, merged, run};
use serde_json::json;

tests! {
    Nodes:
        rotating_an_immutable_secret_with_every_node_stale,
        a_controller_that_passes_the_resource_version,
        a_chart_with_an_external_secret_and_no_hint,
        a_chart_that_waits_for_a_revision,
        a_deployment_that_waits_for_its_migration,
        a_pipeline_that_rolls_a_broken_release_back,
        a_rotation_by_force_sync,
        an_env_from_that_needs_one_key;
}

/// The code block under the heading that starts with this.
fn example(heading: &str) -> Result<String> {
    let page = repository_file("docs/recipes.md")?;
    let block = page
        .split_once(&format!("## {heading}"))
        .and_then(|(_, section)| section.split("```").nth(1)?.split_once('\n'));
    Ok(block.context("no such example")?.1.replace("image: busybox", &format!("image: {BUSYBOX}")))
}

async fn a_controller_that_passes_the_resource_version(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    shell(cluster, &ns, &example("A controller")?).await?.success()?;
    assert_eq!(ns.saw("clone").await?, "new");
    let (pod, secret) = (ns.released("clone").await?, ns.get("secrets", "ca-bundle").await?);
    assert_eq!(
        pod["metadata"]["annotations"][WAIT_FOR],
        format!("secret/ca-bundle rv={}", text(&secret["metadata"]["resourceVersion"]))
    );
    Ok(())
}

async fn a_chart_with_an_external_secret_and_no_hint(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    cluster.write("no-hint/templates/all.yaml", example("A release")?)?;
    let chart = cluster.write("no-hint/Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}")?.with_file_name("");
    let producer = Producer { name: "app".into(), ..Producer::new(Kind::ExternalSecret, &ns, "app") };
    for value in ["old", "new"] {
        next_second().await?;
        let arguments = ["upgrade", "--install", "app", "-n", &ns.name, "--set", &format!("key={value}")];
        run(cluster.helm()?.args(arguments).arg(&chart), b"").await?.success()?;
        ns.held_for("app", "has not synced").await?;
        let pod = ns.await_pod("app", "the held Pod", |pod| is_gated(pod).then(|| pod.clone())).await?;
        // What External Secrets would write.
        let metadata = json!({"name": "app"});
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": value}});
        ns.apply("external-secrets", &secret).await?;
        producer.report(&producer.get().await?, true).await?;
        ns.running(text(&pod["metadata"]["name"])).await?;
        assert_eq!(printed(&ns, &pod).await?, value);
    }
    Ok(())
}

async fn a_chart_that_waits_for_a_revision(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    cluster.write("app/templates/all.yaml", example("A Secret from")?)?;
    let chart = cluster.write("app/Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}")?.with_file_name("");
    ns.create("secrets", "app", json!({"stringData": {"password": "old"}})).await?;
    run(cluster.helm()?.args(["install", "app", "-n", &ns.name]).arg(chart), b"").await?.success()?;
    ns.held_for("app", "example.com/revision").await?;
    // What the other controller would write.
    ns.patch(
        "secrets",
        "app",
        json!({"metadata": {"annotations": {"example.com/revision": "1"}}, "stringData": {"password": "new"}}),
    )
    .await?;
    all_print(&ns, 1, "new").await
}

async fn a_deployment_that_waits_for_its_migration(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let both = example("A Deployment")?;
    let (deployment, job) = both.split_once("---\n").context("no second document")?;
    let arguments = ["apply", "-n", &ns.name, "-f", "-"];
    run(cluster.kubectl()?.args(arguments), deployment.as_bytes()).await?.success()?;
    ns.held_for("app", r#"Job "migrate" does not exist"#).await?;
    run(cluster.kubectl()?.args(arguments), job.as_bytes()).await?.success()?;
    ns.released("app").await?;
    assert_eq!(ns.get("jobs", "migrate").await?["status"]["succeeded"], 1);
    Ok(())
}

async fn an_env_from_that_needs_one_key(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.create("secrets", "api", json!({})).await?;
    let output =
        run(cluster.kubectl()?.args(["apply", "-n", &ns.name, "-f", "-"]), example("An `envFrom`")?.as_bytes()).await?;
    assert_has(output.stderr, &[r#"Warning: refgate: the Pod will wait: Secret "api" has no key "TOKEN""#]);
    ns.patch("secrets", "api", json!({"stringData": {"TOKEN": "new"}})).await?;
    assert_eq!(ns.saw("worker").await?, "new");
    Ok(())
}

async fn rotating_an_immutable_secret_with_every_node_stale(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    immutable_secret(&ns, "signing-key", "old").await?;
    let spread = json!([{"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "signer"}}}]);
    let pod =
        merged(keeper("signing-key"), json!({"topologySpreadConstraints": spread, "terminationGracePeriodSeconds": 1}));
    workload(&ns, "deployments", "signer", pod, json!({"replicas": 2})).await?;
    all_print(&ns, 2, "old").await?;
    shell(cluster, &ns, &example("Rotating an")?).await?.success()?;
    ns.held_for("signer", "every node that fits (node-0, node-1)").await?;
    let explained = cluster.refgate(&format!("explain deployment/signer -n {}", ns.name)).await?.success()?;
    let command = explained
        .lines()
        .find_map(|line| Some(&line[line.find("kubectl delete pod")?..]))
        .context("no command to run")?;
    shell(cluster, &ns, command).await?.success()?;
    all_print(&ns, 2, "new").await
}

/// Runs an example that also calls `refgate`.
async fn run_example(cluster: &Cluster, ns: &Namespace, heading: &str) -> Result<harness::Output> {
    let refgate = format!("refgate() {{ '{}' -n {} \"$@\"; }}\n", cluster.options.binary.display(), ns.name);
    shell(cluster, ns, &format!("{refgate}cd '{}'\n{}", cluster.sandbox.home.display(), example(heading)?)).await
}

async fn serving_old(ns: &Namespace) -> Result<Producer> {
    let producer = Producer { name: "db".into(), ..Producer::new(Kind::ExternalSecret, ns, "s") };
    producer.sync_from(&producer.apply("old").await?).await?;
    ns.apply("test", &deployment(1, keeper("s"))).await?;
    serving(ns, 1, 1).await?;
    next_second().await?;
    Ok(producer)
}

async fn a_pipeline_that_rolls_a_broken_release_back(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = serving_old(&ns).await?;
    cluster.write("release.yaml", format!("{}\n{}", producer.manifest("new"), deployment(2, keeper("s"))))?;
    let (ran, ()) = tokio::try_join!(run_example(cluster, &ns, "A pipeline"), async {
        ns.held_for(&ns.pod_of(2).await?, PENDING).await?;
        producer.fail().await
    })?;
    assert_has(&ran.stdout, &["deployment/web is stalled", "ExternalSecret", "rolled back"]);
    assert_eq!(ran.code, Some(1));
    all_print(&ns, 1, "old").await?;
    ns.delete("deployments", "web").await.map(drop)
}

async fn a_rotation_by_force_sync(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = serving_old(&ns).await?;
    let (ran, restarted) = tokio::try_join!(run_example(cluster, &ns, "Rotating a password"), async {
        ns.held_for("web", "does not show that it has synced").await?;
        let name = ns
            .await_pod("web", "the held Pod", |pod| is_gated(pod).then(|| text(&pod["metadata"]["name"]).to_owned()))
            .await?;
        // The store has another value under the same key.
        producer.sync_from(&merged(producer.get().await?, json!({"spec": producer.manifest("new")["spec"]}))).await?;
        Ok(name)
    })?;
    ran.success()?;
    assert_eq!(prints(&ns, &restarted).await?, "new");
    ns.delete("deployments", "web").await.map(drop)
}
