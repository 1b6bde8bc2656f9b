//! `refgate scan`, checked against what containers on real kubelets have read.

use crate::{producers::covered, support::*};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use harness::{BUSYBOX, Cluster, Kind, Namespace, Output, Producer, Via, merged, parked, reader, run, until};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{process::Stdio, sync::Arc};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

tests! {
    Nodes:
        without_opting_in_it_finds_the_containers_that_have_an_old_value_and_no_others,
        with_a_record_it_names_the_producer_and_passes_over_metadata;
    Api:
        it_lists_the_workloads_that_would_be_held,
        it_says_what_it_may_not_read_and_goes_on,
        it_only_reads_and_lists_many_objects_in_pages,
        it_shows_progress_only_on_a_terminal;
}

/// Every value in these tests begins with this.
const MARK: &str = "marked";
/// The same in base64.
const ENCODED_MARK: &str = "bWFya2Vk";

async fn scan(cluster: &Cluster, ns: &Namespace, flags: &str) -> Result<Output> {
    let output = cluster.refgate(&format!("scan -n {} {flags}", ns.name)).await?;
    let all = format!("{output:?}");
    assert!(!all.contains(MARK) && !all.contains(ENCODED_MARK), "{all}");
    Ok(output)
}

/// A line for each finding.
fn lines(output: &Output) -> Result<Vec<String>> {
    let report: Value = serde_json::from_str(&output.stdout).with_context(|| format!("{output:?}"))?;
    let mut lines = Vec::new();
    for workload in report["workloads"].as_array().context("no workloads")? {
        for found in workload["findings"].as_array().context("no findings")? {
            let words = [&workload["name"], &found["type"], &found["confidence"], &found["object"]];
            lines.push(words.map(text).join(" ").trim_end().to_owned());
        }
    }
    Ok(lines)
}

fn staying(mut spec: Value) -> Value {
    spec["containers"][0]["command"] = json!(["sh", "-c", "echo $K $(cat /s/K /f 2>/dev/null) .; exec sleep 9999"]);
    merged(spec, json!({"restartPolicy": "Always"}))
}

async fn write(ns: &Namespace, secret: &str, manager: &str, patch: Value) -> Result<Value> {
    ns.api.patch(&format!("{}?fieldManager={manager}", ns.path("secrets", secret)), patch).await
}

async fn without_opting_in_it_finds_the_containers_that_have_an_old_value_and_no_others(
    cluster: &Cluster,
) -> Result<()> {
    let ns = cluster.plain().await?;
    let names = ["env", "file", "volume", "label", "unused", "mixed", "again", "init", "restarted"];
    try_join_all(names.map(|name| ns.secret(name, "marked-old"))).await?;
    // One Pod has a container for each case, which spares the kubelets.
    let container = |name: &str, via| merged(staying(reader(name, via))["containers"][0].take(), json!({"name": name}));
    let mounting = |name: &str, mount| json!({"name": name, "image": BUSYBOX, "command": ["sleep", "9999"], "volumeMounts": [mount]});
    let mut optional = container("optional", Via::EnvFrom);
    optional["envFrom"][0]["secretRef"]["optional"] = json!(true);
    let mut several = container("label", Via::Env);
    let variable = |name| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": name, "key": "K"}}});
    several["env"] = ["label", "unused", "mixed", "again"].map(variable).into();
    let until_told = "echo $K .; until [ $(cat /s/K) = marked-new ] && [ $K = marked-old ]; do sleep 0.2; done";
    let told = json!({"command": ["sh", "-c", until_told], "volumeMounts": [{"name": "restarted", "mountPath": "/s"}]});
    let spec = json!({
        "terminationGracePeriodSeconds": 0,
        "initContainers": [merged(container("init", Via::Env), json!({"command": ["sh", "-c", ":"]}))],
        "containers": [
            mounting("file", json!({"name": "file", "mountPath": "/f", "subPath": "K"})),
            mounting("volume", json!({"name": "volume", "mountPath": "/s"})),
            merged(container("restarted", Via::Env), told),
            optional,
            several,
        ],
        "volumes": (["file", "volume", "restarted"].map(|name| json!({"name": name, "secret": {"secretName": name}}))),
    });
    next_second().await?;
    workload(&ns, "deployments", "web", staying(reader("env", Via::EnvFrom)), json!({})).await?;
    ns.pod("cases", spec).await?;
    let (web, _) = (ns.running("web").await?, ns.running("cases").await?);
    let clean = scan(cluster, &ns, "").await?;
    assert_eq!(clean.success()?, format!("Scanned 2 Pods in namespace {}. Found nothing.\n", ns.name));

    next_second().await?;
    let (new, label) = (json!({"stringData": {"K": "marked-new"}}), json!({"metadata": {"labels": {"a": "b"}}}));
    for name in ["env", "file", "volume", "init", "restarted"] {
        write(&ns, name, "rotator", new.clone()).await?;
    }
    write(&ns, "label", "labeller", label.clone()).await?;
    write(&ns, "unused", "other", json!({"stringData": {"other": "marked"}})).await?;
    write(&ns, "mixed", "installer", merged(new, label.clone())).await?;
    ns.delete("secrets", "again").await?;
    try_join_all(["again", "optional"].map(|name| ns.secret(name, "marked-new"))).await?;
    next_second().await?;
    // A change to the Pod has the kubelet refresh its volumes, at which one container ends and is started again.
    let path = ns.path("pods", "cases") + "/log?container=restarted";
    until("the container to restart with the new value", async || {
        let pod = ns
            .patch("pods", "cases", json!({"metadata": {"annotations": {"now": fastrand::u64(..).to_string()}}}))
            .await?;
        let statuses = pod["status"]["containerStatuses"].as_array().context("no statuses")?;
        let is_back = statuses.iter().any(|it| it["restartCount"] == 1 && it["state"]["running"].is_object());
        Ok((is_back && ns.api.call("GET", &path, &Value::Null).await?.text().contains("marked-new")).then_some(()))
    })
    .await?;

    assert_eq!(printed(&ns, &web).await?, "marked-old .");
    let json = scan(cluster, &ns, "-o json").await?;
    let want = [
        "web OldValue certain secret/env",
        "cases OldValue certain secret/again",
        "cases OldValue certain secret/optional",
        "cases OldValue certain secret/file",
        "cases OldValue possible secret/mixed",
    ];
    let (mut found, mut want) = (lines(&json)?, want.to_vec());
    found.sort();
    want.sort();
    assert_eq!((json.code, found), (Some(1), want.iter().map(ToString::to_string).collect()));
    let yaml = scan(cluster, &ns, "-o yaml").await?.stdout;
    assert_eq!(serde_saphyr::from_str::<Value>(&yaml)?, serde_json::from_str::<Value>(&json.stdout)?);
    let said = scan(cluster, &ns, "-o wide --context test").await?.stdout;
    let restart = format!("kubectl rollout restart deployment/web -n {} --context=test", ns.name);
    assert_has(&said, &[r#"Secret "env" was rewritten by "rotator""#, "subPath of volume", "created again", &restart]);

    shell(cluster, &ns, &restart).await?.success()?;
    until("the restart to end the finding", async || {
        Ok(lines(&scan(cluster, &ns, "-o json").await?)?.iter().all(|line| !line.starts_with("web")).then_some(()))
    })
    .await
}

async fn with_a_record_it_names_the_producer_and_passes_over_metadata(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "db", "marked-old").await?;
    next_second().await?;
    ns.pod("p", staying(reader("db", Via::Env))).await?;
    record(&ns.running("p").await?)?;
    next_second().await?;
    write(&ns, "db", "annotator", json!({"metadata": {"annotations": {"copy": "marked"}}})).await?;
    scan(cluster, &ns, "").await?.success()?;

    producer.sync_from(&producer.apply("marked-new").await?).await?;
    let report: Value = serde_json::from_str(&scan(cluster, &ns, "-o json").await?.stdout)?;
    let found = &report["workloads"][0]["findings"][0];
    assert_eq!(found["producer"], "externalsecrets.external-secrets.io/db-source", "{report}");
    assert!(
        found["type"] == "OldValue" && found["confidence"] != "possible" && found["pods"] == json!(["p"]),
        "{report}"
    );
    assert_eq!(found["likelyRace"], text(&found["message"]).contains("lost race"));
    Ok(())
}

async fn it_lists_the_workloads_that_would_be_held(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    ns.secret("there", "marked").await?;
    ns.create("secrets", "keyless", json!({"metadata": {"annotations": {"revision": "2"}}})).await?;
    let always = |secret, via| merged(parked(secret, via), json!({"restartPolicy": "Always"}));
    let annotated = |key: &str, value: &str| json!({"template": {"metadata": {"annotations": {key: value}}}});
    let workloads = [
        ("deployments", "missing", always("gone", Via::Volume), json!({"replicas": 2})),
        ("statefulsets", "no-key", always("keyless", Via::Env), json!({"replicas": 0})),
        ("daemonsets", "awaiting", always("there", Via::Env), annotated(WAIT_FOR, "job/migrate")),
        ("deployments", "fine", always("there", Via::Env), annotated(WAIT_FOR, "secret/keyless annotation:revision=2")),
        ("deployments", "optional", always("gone", Via::OptionalVolume), json!({})),
        ("deployments", "ignoring", always("gone", Via::Env), annotated("refgate.dev/ignore", "secret/gone")),
    ];
    try_join_all(workloads.map(|(plural, name, pod, more)| workload(&ns, plural, name, pod, more))).await?;
    let job = json!({"spec": {"template": {"spec": parked("gone", Via::Env)}}});
    ns.create("cronjobs", "yearly", json!({"spec": {"schedule": "@yearly", "jobTemplate": job}})).await?;
    ns.pod("bare", parked("gone", Via::EnvFrom)).await?;
    ns.await_pod("missing", "a Pod", |_| Some(())).await?;
    let want = [
        "yearly WouldBeHeld certain secret/gone",
        "awaiting WouldBeHeld certain",
        "missing WouldBeHeld certain secret/gone",
        "bare WouldBeHeld certain secret/gone",
        "no-key WouldBeHeld certain secret/keyless",
    ];
    assert_eq!(lines(&scan(cluster, &ns, "-o json").await?)?, want);
    let everywhere = cluster.refgate("scan -A").await?;
    assert_eq!(everywhere.code, Some(1));
    let next = format!("next: refgate explain statefulset/no-key -n {}", ns.name);
    assert_has(everywhere.stdout, &[r#"would be held (certain): Secret "keyless" has no key "K""#, &next]);
    Ok(())
}

async fn it_says_what_it_may_not_read_and_goes_on(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    let rule = json!({"apiGroups": [""], "resources": ["pods", "configmaps"], "verbs": ["get", "list"]});
    ns.create("roles", "viewer", json!({"rules": [rule]})).await?;
    let binding =
        json!({"roleRef": {"kind": "Role", "name": "viewer"}, "subjects": [{"kind": "User", "name": "viewer"}]});
    ns.create("rolebindings", "viewer", binding).await?;
    ns.pod("secretive", parked("gone", Via::Env)).await?;
    let blind =
        until("the role to count", async || scan(cluster, &ns, "--as viewer").await?.success().map(Some)).await?;
    assert_has(blind, &["Found nothing in what could be read."]);

    let mut spec = parked("gone", Via::Env);
    spec["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "gone"}}]);
    ns.pod("both", spec).await?;
    for (flags, also) in [("", "deployments"), ("-A", "namespaces")] {
        let output = scan(cluster, &ns, &format!("--as viewer -o json {flags}")).await?;
        assert_eq!(lines(&output)?, ["both WouldBeHeld certain configmap/gone"]);
        assert_has(&output.stdout, &[r#""resource": "secrets""#]);
        assert_has(output.stderr, &[&format!("cannot read secrets in {}: you are not allowed to", ns.name), also]);
    }
    let nobody = scan(cluster, &ns, "--as nobody").await?;
    assert!(nobody.code == Some(2) && nobody.stderr.contains("not allowed"), "{nobody:?}");
    Ok(())
}

/// The requests go through `kubectl proxy` to the real API server, so that they can be seen without TLS.
async fn it_only_reads_and_lists_many_objects_in_pages(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    let names: Vec<_> = (0..210).map(|index| format!("s{index}")).collect();
    for some in names[1..].chunks(16) {
        try_join_all(some.iter().map(|name| ns.secret(name, "marked"))).await?;
    }
    let with = |names: &[String]| {
        let mut spec = parked("s1", Via::Env);
        spec["containers"][0]["envFrom"] = names.iter().map(|name| json!({"secretRef": {"name": name}})).collect();
        spec
    };
    ns.pod("many", with(&names[1..])).await?;
    // Pods that need the same share one check.
    try_join_all(names[..12].iter().map(|name| ns.pod(name, with(&names[..1])))).await?;

    let mut proxy = cluster.kubectl()?.args(["proxy", "--port=0"]).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut said = BufReader::new(proxy.stdout.take().context("no output")?).lines();
    let address = said.next_line().await?.context("no address")?.replace("Starting to serve on ", "");
    let (listener, sent) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(Mutex::new(String::new())));
    let flags = format!("-o json --server http://{} --token marked-token", listener.local_addr()?);
    let output = tokio::select! {
        output = scan(cluster, &ns, &flags) => output?,
        Err(error) = relay(listener, address, sent.clone()) => return Err(error),
    };
    let found = lines(&output)?;
    assert!(found.len() == 12 && found.iter().all(|line| line.ends_with("WouldBeHeld certain secret/s0")), "{found:?}");
    let sent = sent.lock();
    let requests: Vec<_> = sent.lines().filter(|line| line.ends_with("HTTP/1.1")).collect();
    assert!(requests.iter().all(|line| line.starts_with("GET ")) && !sent.contains(MARK), "{sent}");
    let for_secrets: Vec<_> = requests.iter().filter(|line| line.contains(&ns.path("secrets", ""))).collect();
    assert!(for_secrets.len() <= 6 && for_secrets.iter().any(|line| line.contains("continue=ey")), "{for_secrets:#?}");
    Ok(())
}

/// Passes connections on, and notes what the clients send.
async fn relay(listener: TcpListener, to: String, sent: Arc<Mutex<String>>) -> Result<()> {
    loop {
        let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
        let (mut from_server, mut to_server) = TcpStream::connect(&to).await?.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        let sent = sent.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 8192];
            while let size @ 1.. = from_client.read(&mut buffer).await? {
                sent.lock().push_str(&String::from_utf8_lossy(&buffer[..size]));
                to_server.write_all(&buffer[..size]).await?;
            }
            anyhow::Ok(())
        });
    }
}

async fn it_shows_progress_only_on_a_terminal(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    let line = format!("'{}' scan -n {}", cluster.options.binary.display(), ns.name);
    let on_terminal = run(cluster.command("script").args(["-qec", &line, "/dev/null"]), b"").await?.success()?;
    assert_has(on_terminal, &["\rListing deployments", " \rScanned 0 Pods"]);
    assert_eq!(scan(cluster, &ns, "").await?.stderr, "");
    Ok(())
}
