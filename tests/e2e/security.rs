//! Least privilege, leaks and limits.

use crate::support::*;
use anyhow::{Context, Result};
use harness::{Cluster, SYSTEM, Via, merged, parked, run, until};
use serde_json::{Value, json};
use std::process::Stdio;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

tests! {
    Nodes:
        refgates_token_can_do_only_what_refgate_needs,
        the_webhook_reads_nothing_in_a_namespace_that_has_not_opted_in;
    Alone:
        no_secret_value_appears_in_any_output,
        what_is_past_a_limit_gets_a_clear_answer_in_bounded_memory;
}

async fn refgates_token_can_do_only_what_refgate_needs(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    ns.pod("held", merged(parked("s", Via::Env), json!({"schedulingGates": [{"name": "example.com/other"}]}))).await?;
    ns.pod("free", parked("s", Via::OptionalVolume)).await?;
    ns.job("held", json!({"annotations": {"refgate.dev/job-hold": "suspend"}}), parked("s", Via::Env)).await?;
    ns.job("free", json!({}), parked("s", Via::Env)).await?;
    let refgate = cluster.api.with_header("impersonate-user", &format!("system:serviceaccount:{SYSTEM}:refgate"));
    let set = |path: &str, value: Value| json!([{"op": "add", "path": path, "value": value}]);
    let (pod, job) = (ns.path("pods", "held"), ns.path("jobs", "held"));
    let secrets = format!("/api/v1/namespaces/{SYSTEM}/secrets");
    let token = json!({"metadata": {"name": "t", "annotations": {"kubernetes.io/service-account.name": "default"}}, "type": "kubernetes.io/service-account-token"});
    let attempts = [
        ("PATCH", pod.clone(), set("/spec/containers/0/image", json!("other"))),
        ("PATCH", pod.clone(), set("/spec/schedulingGates", json!([]))),
        ("PATCH", pod.clone(), set("/metadata/labels/app", json!("other"))),
        ("PATCH", pod.clone(), set("/metadata/finalizers", json!(["example.com/a"]))),
        ("PATCH", pod.clone() + "/status", set("/metadata/labels/app", json!("other"))),
        ("PATCH", pod.clone() + "/status", set("/status/podIP", json!("10.88.9.9"))),
        ("PATCH", pod + "/status", set("/status/conditions/-", json!({"type": "Ready", "status": "True"}))),
        ("PATCH", ns.path("pods", "free"), set("/metadata/labels", json!({HELD: "true"}))),
        ("PATCH", job.clone(), set("/spec/parallelism", json!(9))),
        ("PATCH", job, set("/metadata/annotations/a", json!("b"))),
        ("PATCH", ns.path("jobs", "free"), set("/spec/suspend", json!(true))),
        ("PATCH", CONFIGURATION.into(), set("/webhooks/0/clientConfig/service/name", json!("other"))),
        ("PATCH", CONFIGURATION.into(), set("/webhooks/0/namespaceSelector", json!({}))),
        ("POST", secrets, token),
    ];
    for (method, path, body) in attempts {
        let response = refgate.call(method, &format!("{path}?dryRun=All"), &body).await?;
        assert!(
            response.status >= 400 && response.text().contains("denied request: refgate may"),
            "{path} {body}: {}",
            response.text()
        );
    }
    refgate.patch(&ns.path("pods", "held"), json!({"metadata": {"annotations": {"example.com/stamp": "now"}}})).await?;
    assert_eq!(refgate.call("DELETE", &ns.path("pods", "free"), &Value::Null).await?.status, 403);
    assert_eq!(
        refgate.call("POST", &ns.path("secrets", ""), &json!({"metadata": {"name": "refgate-tls"}})).await?.status,
        403
    );
    Ok(())
}

fn review(namespace: &str, spec: Value) -> Value {
    let kind = json!({"group": "", "version": "v1", "kind": "Pod"});
    json!({"kind": "AdmissionReview", "request": {"uid": "u", "kind": kind, "operation": "CREATE", "namespace": namespace, "object": {"spec": spec}}})
}

async fn the_webhook_reads_nothing_in_a_namespace_that_has_not_opted_in(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    let webhook = cluster.replicas().await?[0].webhook(&cluster.ca_bundle().await?)?;
    let before = webhook.post("/mutate", review(&ns.name, parked("s", Via::Env))).await?;
    ns.secret("s", "new").await?;
    assert_eq!(webhook.post("/mutate", review(&ns.name, parked("s", Via::Env))).await?, before);
    Ok(())
}

/// `MARKED-VALUE`, as it is stored and as it is sent.
const MARKS: [&str; 2] = ["MARKED-VALUE", "TUFSS0VELVZBTFVF"];

/// A relay to the real API server that makes each marked Secret's `data` a string, which serde would quote.
async fn damaging_relay(upstream: String) -> Result<std::net::SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let Ok(server) = TcpStream::connect(&upstream).await else { return };
            let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                (client.into_split(), server.into_split());
            tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
            tokio::spawn(async move {
                let (good, bad, mut buffer) =
                    (format!(r#"{{"K":"{}"}}"#, MARKS[1]), format!(r#"     "{}" "#, MARKS[1]), vec![0; 1 << 16]);
                while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                    if let Some(at) = buffer[..length].windows(good.len()).position(|window| window == good.as_bytes())
                    {
                        buffer[at..at + bad.len()].copy_from_slice(bad.as_bytes());
                    }
                    to_client.write_all(&buffer[..length]).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    Ok(address)
}

async fn no_secret_value_appears_in_any_output(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    // kubectl apply also copies the value into an annotation.
    let manifest = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s", "annotations": {"copy": MARKS[0]}}, "stringData": {"K": MARKS[0]}});
    run(cluster.kubectl()?.args(["apply", "-n", &ns.name, "-f", "-"]), manifest.to_string().as_bytes())
        .await?
        .success()?;
    let held = json!({"metadata": {"annotations": {WAIT_FOR: "secret/s key=k annotation:copy=other"}}, "spec": parked("s", Via::Env)});
    let mut said = ns.submit("pods", "held", held).await?.warnings.concat();
    ns.pod("free", parked("s", Via::Env)).await?;
    ns.held_for("held", "copy").await?;
    ns.event("held", "Held").await?;
    for command in
        ["status -o json", "explain pod/held -o wide", "explain pod/held -o yaml", "explain pod/free -o json", "doctor"]
    {
        said += &format!("{:?}", cluster.refgate(&format!("{command} -n {}", ns.name)).await?);
    }

    let mut proxy = cluster
        .kubectl()?
        .args(["proxy", "--port=0"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let mut banner = BufReader::new(proxy.stdout.take().context("no output")?).lines();
    let upstream =
        banner.next_line().await?.and_then(|line| Some(line.rsplit(' ').next()?.to_owned())).context("no address")?;
    let mut kubeconfig = cluster.kubeconfig(cluster.api.address, json!({}));
    kubeconfig["clusters"][0]["cluster"]["server"] = json!(format!("http://{}", damaging_relay(upstream).await?));
    let damaged = format!("--kubeconfig {}", cluster.write("damaged.kubeconfig", kubeconfig.to_string())?.display());
    let explained = cluster.refgate(&format!("explain pod/held -n {} {damaged}", ns.name)).await?;
    assert_has(&explained.stdout, &["not the expected JSON"]);
    let log = cluster.write("damaged.log", "")?;
    let flags = format!(
        "serve --name none --log-level trace --log-format json --address 127.0.0.1 --port 0 --metrics-port 0 {damaged}"
    );
    let _serving = cluster
        .command(&cluster.options.binary)
        .args(flags.split(' '))
        .stderr(std::fs::File::create(&log)?)
        .kill_on_drop(true)
        .spawn()?;
    let logged = until("the failure to be logged", async || {
        Ok(Some(std::fs::read_to_string(&log)?).filter(|log| log.contains("not the expected JSON")))
    })
    .await?;
    serde_json::from_str::<Value>(logged.lines().next().unwrap_or_default())?;
    ns.delete("secrets", "s").await?;
    ns.held_for("held", "does not exist").await?;

    said += &format!("{explained:?} {:?} {:?}", ns.list("pods").await?, ns.list("events").await?);
    said += &[std::fs::read_to_string(log)?, cluster.refgate_logs().await?, cluster.metrics().await?.0].concat();
    for mark in MARKS.iter().chain(&["PRIVATE KEY"]) {
        assert!(!said.contains(mark), "{:?}", said.lines().find(|line| line.contains(mark)));
    }
    Ok(())
}

async fn what_is_past_a_limit_gets_a_clear_answer_in_bounded_memory(cluster: &Cluster) -> Result<()> {
    let (ns, replica) = (cluster.gated().await?, cluster.replicas().await?.remove(0));
    let webhook = replica.webhook(&cluster.ca_bundle().await?)?;
    let nested =
        review(&ns.name, json!("NEST")).to_string().replace("\"NEST\"", &("[".repeat(100_000) + &"]".repeat(100_000)));
    let cases = [
        ("not json".to_owned(), 400, "not the expected JSON"),
        (" ".repeat((16 << 20) + 1), 413, "larger than 16 MiB"),
        (nested, 200, "nests deeper than 64 levels"),
        (review(&ns.name, json!({"containers": vec![json!({}); 500_000]})).to_string(), 200, "so many parts"),
        (review(&ns.name, json!({"containers": 7})).to_string(), 200, "admitted unchecked"),
    ];
    for (body, status, why) in cases {
        let response = webhook.reconnected().send("POST", "/mutate", "application/json", body).await?;
        assert!(
            response.status == status && response.text().contains(why) && !response.text().contains("patch"),
            "{why}: {response:?}"
        );
        assert!(status != 200 || response.json()?["response"]["allowed"] == true);
    }
    // As a tree of values, these 3 MB would take hundreds.
    let branch = (0..50).fold(json!(0), |inner, _| json!({"": inner})).to_string();
    let mut job =
        review(&ns.name, json!({"template": {"metadata": {"managedFields": [{"fieldsV1": {"a": ["TREE"]}}]}}}));
    job["request"]["kind"] = json!({"group": "batch", "version": "v1", "kind": "Job"});
    let job = job.to_string().replace("\"TREE\"", &vec![branch; 12_000].join(","));
    let answer = webhook.send("POST", "/mutate", "application/json", job).await?.json()?;
    assert_eq!(answer["response"], json!({"uid": "u", "allowed": true}));
    let mut many = parked("s", Via::EnvFrom);
    many["containers"][0]["envFrom"] =
        (0..2001).map(|index| json!({"secretRef": {"name": format!("s{index}")}})).collect();
    assert_has(ns.dry_run(json!({"spec": many})).await?.warnings.concat(), &["more than 2000 Secrets and ConfigMaps"]);

    // Connections that never start a handshake fill the limit, and are all closed.
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, 4096, 4096)?;
    let mut silent = Vec::new();
    for _ in 0..2100 {
        silent.push(TcpStream::connect(webhook.address).await?);
    }
    for mut connection in silent {
        assert_eq!(
            tokio::time::timeout(std::time::Duration::from_secs(60), connection.read(&mut [0])).await?.unwrap_or(0),
            0
        );
    }
    assert_has(cluster.refgate_logs().await?, &["too many connections"]);
    assert_eq!(webhook.reconnected().call("GET", "/healthz", &Value::Null).await?.status, 200);
    assert!(replica.memory_mib("VmHWM")? < 192.0, "half of the chart's limit");
    Ok(())
}
