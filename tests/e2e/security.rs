//! Least privilege, leaks and limits.

use crate::support::*;
use anyhow::Result;
use harness::{BUSYBOX, Client, Cluster, SYSTEM, Via, condition, keeper, merged, on, parked, reader, run, until};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

tests! {
    Nodes:
        refgates_token_can_do_only_what_refgate_needs,
        the_webhook_reads_nothing_in_a_namespace_that_has_not_opted_in;
    Alone:
        refgates_token_can_clear_its_marks_from_pods_that_run_or_have_finished,
        no_secret_value_appears_in_any_output,
        what_is_past_a_limit_gets_a_clear_answer_in_bounded_memory;
}

pub fn as_refgate(cluster: &Cluster) -> Client {
    cluster.api.with_header("impersonate-user", &format!("system:serviceaccount:{SYSTEM}:refgate"))
}

fn set(path: &str, value: Value) -> Value {
    json!([{"op": "add", "path": path, "value": value}])
}

fn remove(path: &str) -> Value {
    json!([{"op": "remove", "path": path}])
}

fn our_condition(status: &str) -> Value {
    json!({"type": "refgate.dev/ReferencesReady", "status": status})
}

/// Tries each patch as a dry run with refgate's token, and names all that the admission policy judges otherwise.
async fn assert_policy(cluster: &Cluster, allowed: &[(&str, Value)], refused: &[(&str, Value)]) -> Result<()> {
    let (refgate, mut wrong) = (as_refgate(cluster), Vec::new());
    for (patches, is_allowed) in [(allowed, true), (refused, false)] {
        for (path, patch) in patches {
            let response = refgate.call("PATCH", &format!("{path}?dryRun=All"), patch).await?;
            let is_refused = response.text().contains("denied request: refgate may");
            if !(if is_allowed { response.status == 200 } else { is_refused }) {
                wrong.push(format!("{path} {patch}: {} {:.400}", response.status, response.text()));
            }
        }
    }
    anyhow::ensure!(wrong.is_empty(), "\n{}", wrong.join("\n"));
    Ok(())
}

/// A Pod that has something to change or remove in each part of its metadata.
fn furnished(spec: Value) -> Value {
    let keys = json!({"app": "a", "example.com/stamp": "then"});
    json!({"metadata": {"labels": keys, "annotations": keys}, "spec": spec})
}

/// With no references, it is never held. No node fits, so no kubelet writes to it.
fn never_held() -> Value {
    on("nowhere", json!({"containers": [{"name": "c", "image": BUSYBOX}]}))
}

async fn refgates_token_can_do_only_what_refgate_needs(cluster: &Cluster) -> Result<()> {
    let (ns, plain) = (cluster.gated().await?, cluster.plain().await?);
    let other_gate = json!({"schedulingGates": [{"name": "example.com/other"}]});
    let finalizer = json!({"metadata": {"finalizers": ["example.com/theirs"]}});
    ns.create("pods", "held", merged(furnished(merged(parked("s", Via::Env), other_gate.clone())), finalizer)).await?;
    let uid = ns.secret("owner", "value").await?["metadata"]["uid"].take();
    let owners = json!({"ownerReferences": [{"apiVersion": "v1", "kind": "Secret", "name": "owner", "uid": uid}]});
    ns.create("pods", "owned", json!({"metadata": owners, "spec": parked("s", Via::Env)})).await?;
    ns.create("pods", "free", furnished(never_held())).await?;
    plain.create("pods", "outside", furnished(never_held())).await?;
    ns.job("suspended", json!({"annotations": {"refgate.dev/job-hold": "suspend"}}), parked("s", Via::Env)).await?;
    ns.job("unmarked", json!({}), parked("s", Via::Env)).await?;
    ns.held_for("held", "does not exist").await?;
    for (ns, name) in [(&ns, "free"), (&plain, "outside")] {
        ns.await_pod(name, "the scheduler's condition", |pod| pod["status"]["conditions"].get(0).map(drop)).await?;
    }
    let (held, free, outside) = (&*ns.path("pods", "held"), &*ns.path("pods", "free"), &*plain.path("pods", "outside"));
    let (job, free_job) = (&*ns.path("jobs", "suspended"), &*ns.path("jobs", "unmarked"));
    let owned = &*ns.path("pods", "owned");
    let statuses = [held, free, outside, job, free_job].map(|path| format!("{path}/status"));
    let [held_status, free_status, outside_status, job_status, free_job_status] =
        statuses.each_ref().map(String::as_str);
    let toleration = json!({"key": "example.com/spot", "operator": "Exists"});
    let owner = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "0"}]);
    let template = |metadata: Value| json!({"spec": {"template": {"metadata": metadata}}});
    let resume = merged(
        template(json!({"annotations": {"refgate.dev/waived": "secret/s"}, "labels": {SKIP: "true"}})),
        json!({"metadata": {"labels": {HELD: null}, "annotations": {"refgate.dev/suspended": null}}, "spec": {"suspend": false}}),
    );
    let mut allowed = vec![
        // What refgate does.
        (held, json!({"metadata": {"labels": {HELD: null}}, "spec": other_gate})),
        (free_status, set("/status/conditions/-", our_condition("True"))),
        (outside_status, set("/status/conditions/-", our_condition("True"))),
        (job, resume),
        // What other webhooks add to it.
        (held, set("/spec/tolerations/-", toleration.clone())),
        (held, set("/spec/nodeSelector/pool", json!("a"))),
        (held, set("/spec/activeDeadlineSeconds", json!(60))),
        (job, set("/spec/activeDeadlineSeconds", json!(60))),
        (job, set("/spec/ttlSecondsAfterFinished", json!(60))),
        (job, set("/spec/template/spec/tolerations", json!([toleration]))),
        (job, template(json!({"annotations": {"example.com/stamp": "now"}}))),
        (free_status, set("/metadata/annotations/app", json!("other"))),
    ];
    for path in [held, held_status, job, job_status, free_status, free_job_status] {
        let added = json!({"labels": {"new": "a"}, "annotations": {"openshift.io/scc": "restricted-v2"}});
        allowed.push((path, json!({"metadata": added})));
    }
    for path in [job, job_status, free_status, free_job_status] {
        allowed.push((path, set("/metadata/finalizers", json!(["example.com/a"]))));
    }
    for path in [held, held_status] {
        allowed.push((path, set("/metadata/finalizers/-", json!("example.com/a"))));
        allowed.push((path, json!({"metadata": {"labels": {"app": "other"}, "annotations": {"app": null}}})));
    }
    for path in [free, free_status, outside_status] {
        allowed.push((path, set("/metadata/labels/example.com~1stamp", json!("now"))));
        allowed.push((path, remove("/metadata/annotations/example.com~1stamp")));
    }
    let mut refused = vec![
        (held, set("/spec/containers/0/image", json!("mirror.example.test/busybox:1"))),
        (held, set("/spec/schedulingGates", json!([]))),
        (held, remove("/metadata/finalizers")),
        (held, set("/metadata/finalizers", json!(["example.com/a"]))),
        (held, set("/metadata/ownerReferences", owner.clone())),
        (owned, set("/metadata/ownerReferences", owner.clone())),
        (owned, remove("/metadata/ownerReferences")),
        (held_status, remove("/metadata/finalizers")),
        (held_status, set("/status/podIP", json!("10.88.9.9"))),
        (held_status, set("/status/conditions/-", json!({"type": "Ready", "status": "True"}))),
        (free, set("/spec/containers/0/image", json!("other"))),
        (free, set("/spec/activeDeadlineSeconds", json!(1))),
        (free, set("/spec/tolerations/-", toleration)),
        (free_status, set("/status/phase", json!("Failed"))),
        (job, set("/spec/parallelism", json!(9))),
        (job, set("/metadata/ownerReferences", owner.clone())),
        (job, template(json!({"annotations": {"sidecar.example.com/image": "other"}}))),
        (job, template(json!({"labels": {"inject": "true"}}))),
        (job_status, set("/status/failed", json!(9))),
        (free_job, set("/spec/suspend", json!(true))),
        (free_job, set("/spec/activeDeadlineSeconds", json!(1))),
        (free_job_status, set("/metadata/ownerReferences", owner)),
        (free_job_status, json!({"metadata": {"annotations": {"refgate.dev/suspended": "true"}}})),
        (CONFIGURATION, set("/webhooks/0/clientConfig/service/name", json!("other"))),
        (CONFIGURATION, set("/webhooks/0/clientConfig/service/path", json!(format!("/mutate/{}", "0".repeat(32))))),
        (CONFIGURATION, set("/webhooks/0/namespaceSelector", json!({}))),
    ];
    for path in [free, free_status, outside, outside_status] {
        refused.push((path, set("/metadata/labels/app", json!("other"))));
        refused.push((path, remove("/metadata/labels/app")));
        refused.push((path, remove("/metadata/labels")));
        refused.push((path, remove("/metadata/annotations/app")));
        refused.push((path, json!({"metadata": {"labels": {HELD: "true"}}})));
    }
    for path in [free, outside, outside_status] {
        refused.push((path, set("/metadata/labels/new", json!("a"))));
        refused.push((path, set("/metadata/annotations/app", json!("other"))));
        refused.push((path, set("/metadata/finalizers", json!(["example.com/a"]))));
    }
    for path in [free_status, outside_status] {
        refused.push((path, set("/status/conditions/-", our_condition("False"))));
    }
    let judged = assert_policy(cluster, &allowed, &refused).await;
    // Otherwise nothing could ever delete the Pod.
    ns.patch("pods", "held", remove("/metadata/finalizers")).await?;
    judged?;

    let (refgate, system) = (as_refgate(cluster), cluster.system());
    let token = json!({"metadata": {"name": "t", "annotations": {"kubernetes.io/service-account.name": "default"}}, "type": "kubernetes.io/service-account-token"});
    let response = refgate.call("POST", &(system.path("secrets", "") + "?dryRun=All"), &token).await?;
    assert_has(response.text(), &["denied request: refgate may write no Secret"]);
    let event = ns.path("events", text(&ns.event("held", "Held").await?["metadata"]["name"]));
    let data = json!({"data": {"a": "b"}});
    for (method, path, body, status) in [
        ("GET", event.clone(), &Value::Null, 200),
        ("PATCH", event, &json!({"count": 2}), 200),
        ("PATCH", system.path("configmaps", "refgate-ledger"), &data, 200),
        ("PATCH", system.path("configmaps", "kube-root-ca.crt"), &data, 403),
        ("DELETE", system.path("configmaps", "refgate-ledger"), &Value::Null, 403),
        ("DELETE", free.into(), &Value::Null, 422),
        ("POST", ns.path("secrets", ""), &json!({"metadata": {"name": "refgate-tls"}}), 403),
    ] {
        assert_eq!(refgate.call(method, &format!("{path}?dryRun=All"), body).await?.status, status, "{method} {path}");
    }
    Ok(())
}

async fn refgates_token_can_clear_its_marks_from_pods_that_run_or_have_finished(cluster: &Cluster) -> Result<()> {
    // A replica would clear them first.
    cluster.scale(0).await?;
    let ns = cluster.plain().await?;
    ns.secret("s", "new").await?;
    for (name, spec, phase) in [("runs", keeper("s"), "Running"), ("done", reader("s", Via::Env), "Succeeded")] {
        ns.create("pods", name, merged(furnished(spec), json!({"metadata": {"labels": {HELD: "true"}}}))).await?;
        ns.await_pod(name, phase, |pod| (pod["status"]["phase"] == phase).then_some(())).await?;
        let (pod, status) = (&*ns.path("pods", name), &*(ns.path("pods", name) + "/status"));
        let (refgate, stamp) = (as_refgate(cluster), json!({"labels": {"app": "b"}, "annotations": {"app": "b"}}));
        let write_condition = async |value: &str, metadata: &Value| {
            let patch = json!({"metadata": metadata, "status": {"conditions": [our_condition(value)]}});
            refgate.send("PATCH", status, "application/strategic-merge-patch+json", patch.to_string()).await?.json()
        };
        write_condition("False", &json!({})).await?;
        assert_policy(cluster, &[], &[(pod, set("/spec/containers/0/image", json!("other")))]).await?;
        refgate.patch(pod, json!({"metadata": {"labels": {HELD: null}, "annotations": {"new": "a"}}})).await?;
        assert_policy(cluster, &[], &[(pod, json!({"metadata": {"labels": {HELD: "true"}}}))]).await?;
        assert_eq!(condition(&write_condition("True", &stamp).await?)["status"], "True");
        // With the last mark, the wider rights have gone.
        assert_policy(cluster, &[], &[(status, set("/metadata/labels/app", json!("c")))]).await?;
    }
    Ok(())
}

async fn the_webhook_reads_nothing_in_a_namespace_that_has_not_opted_in(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    let webhook = cluster.replicas().await?[0].webhook(&cluster.ca_bundle().await?)?;
    let path = cluster.review_path().await?;
    let before = webhook.post(&path, review(&ns.name, parked("s", Via::Env))).await?;
    ns.secret("s", "new").await?;
    assert_eq!(webhook.post(&path, review(&ns.name, parked("s", Via::Env))).await?, before);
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

    let (_proxy, upstream) = plain_proxy(cluster).await?;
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
