//! refgate's own troubles do not become other people's.

use crate::{chart, support::*};
use anyhow::{Result, ensure};
use harness::{Cluster, Metrics, Replica, SYSTEM, Via, is_gated, parked, until, within};
use serde_json::{Value, json};
use std::{
    slice,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

tests! {
    Nodes:
        a_caller_without_the_password_learns_nothing;
    Api:
        a_replica_whose_watches_are_cut_says_that_it_cannot_work_until_they_are_back,
        so_does_one_whose_watches_end_at_once;
    Alone:
        huge_objects_of_one_tenant_stay_within_the_memory_and_leave_room_for_the_others,
        a_large_secret_is_fetched_again_only_when_it_has_changed,
        replicas_that_the_api_refuses_fail_open_and_recover,
        deleting_the_namespace_stops_the_gating_and_releases_everything,
        after_a_restore_of_etcd_the_replicas_start_afresh;
}

async fn a_caller_without_the_password_learns_nothing(cluster: &Cluster) -> Result<()> {
    let ns = watched(cluster).await?;
    let webhook = cluster.replicas().await?[0].webhook(&cluster.ca_bundle().await?)?;
    let paths = ["/mutate".into(), format!("/mutate/{}", "0".repeat(32)), "/warn".into(), cluster.review_path().await?];
    let answers = async || {
        let asked = paths.iter().map(|path| webhook.post(path, review(&ns.name, parked("s", Via::Env))));
        futures::future::try_join_all(asked).await
    };
    let before = answers().await?;
    ns.secret("s", "new").await?;
    let after = answers().await?;
    assert_eq!(Vec::from_iter(before.iter().zip(&after).map(|(old, new)| old == new)), [true, true, true, false]);
    Ok(())
}

async fn a_large_secret_is_fetched_again_only_when_it_has_changed(cluster: &Cluster) -> Result<()> {
    const BYTES: usize = 1_000_000;
    let (ns, replicas) = (watched(cluster).await?, cluster.replicas().await?);
    let received = || replicas.iter().map(Replica::received).sum::<Result<u64>>();
    let pinned = async |name: &str| {
        ns.pod(name, parked("s", Via::Env)).await?;
        anyhow::Ok(record(&ns.released(name).await?)?["objects"]["secret/s"].take())
    };
    let (secret, before) = (ns.secret("s", &"x".repeat(BYTES)).await?, received()?);
    for index in 0..20 {
        assert_eq!(pinned(&format!("p{index}")).await?, pin(&secret));
    }
    let bytes = received()? - before;
    ensure!(bytes < 6 * BYTES as u64, "the replicas received {bytes} bytes");
    let changed = ns.patch("secrets", "s", json!({"stringData": {"K": "y".repeat(BYTES)}})).await?;
    assert_eq!(pinned("later").await?, pin(&changed));
    Ok(())
}

async fn huge_objects_of_one_tenant_stay_within_the_memory_and_leave_room_for_the_others(
    cluster: &Cluster,
) -> Result<()> {
    const EACH: usize = 8;
    let (ns, other, replicas) = (watched(cluster).await?, watched(cluster).await?, cluster.restart_replicas().await?);
    let many_keys = Value::from_iter((0..40_000).map(|key| (format!("{key:x}"), "")));
    // JSON takes six bytes for each of these.
    let escapes = json!({"K": "\u{1}".repeat(400_000)});
    let mut sources = Vec::new();
    for (name, data) in [("keys", many_keys), ("escapes", escapes)] {
        for index in 0..EACH {
            ns.create("configmaps", &format!("{name}{index}"), json!({"data": data})).await?;
            sources.push(json!({"configMapRef": {"name": format!("{name}{index}")}}));
        }
    }
    ns.secret("s", "new").await?;
    other.secret("s", "new").await?;
    let mut spec = parked("s", Via::Env);
    for index in 0..2 * EACH {
        sources.rotate_left(1);
        spec["containers"][0]["envFrom"] = sources.clone().into();
        ns.pod(&format!("p{index}"), spec.clone()).await?;
    }
    ns.held_for("p0", "no room").await?;
    other.pod("small", parked("s", Via::Env)).await?;
    other.released("small").await?;
    for replica in replicas {
        let peak = replica.memory_mib("VmHWM")? - replica.memory_mib("RssFile")?;
        ensure!(peak < 128.0, "{} has used {peak} MiB", replica.name);
    }
    Ok(())
}

async fn a_replica_whose_watches_are_cut_says_that_it_cannot_work_until_they_are_back(cluster: &Cluster) -> Result<()> {
    serve_behind_a_proxy_that_answers_watches(cluster, "").await
}

async fn so_does_one_whose_watches_end_at_once(cluster: &Cluster) -> Result<()> {
    serve_behind_a_proxy_that_answers_watches(
        cluster,
        "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
    )
    .await
}

async fn serve_behind_a_proxy_that_answers_watches(cluster: &Cluster, answer: &'static str) -> Result<()> {
    #[derive(Default)]
    struct Watches {
        are_back: AtomicBool,
        answered: AtomicUsize,
    }
    async fn relay(
        mut client: TcpStream,
        upstream: String,
        watches: Arc<Watches>,
        answer: &str,
    ) -> std::io::Result<()> {
        let (mut from_server, mut to_server) = TcpStream::connect(upstream).await?.into_split();
        let ((mut from_client, mut to_client), mut buffer) = (client.split(), vec![0; 1 << 16]);
        let requests = async {
            while let length @ 1.. = from_client.read(&mut buffer).await? {
                if !watches.are_back.load(SeqCst) && String::from_utf8_lossy(&buffer[..length]).contains("watch=true") {
                    watches.answered.fetch_add(1, SeqCst);
                    return Ok(answer);
                }
                to_server.write_all(&buffer[..length]).await?;
            }
            std::io::Result::Ok("")
        };
        let last_words = tokio::select! {
            ended = requests => ended?,
            ended = tokio::io::copy(&mut from_server, &mut to_client) => return ended.map(drop),
        };
        to_client.write_all(last_words.as_bytes()).await
    }
    let ((_proxy, upstream), listener) = (plain_proxy(cluster).await?, TcpListener::bind("127.0.0.1:0").await?);
    let mut kubeconfig = cluster.kubeconfig(cluster.api.address, json!({}));
    kubeconfig["clusters"][0]["cluster"]["server"] = json!(format!("http://{}", listener.local_addr()?));
    let watches = Arc::new(Watches::default());
    let shared = watches.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, upstream.clone(), shared.clone(), answer));
        }
    });
    let ns = cluster.plain().await?;
    let log = cluster.write(&format!("{}.log", ns.name), "")?;
    let kubeconfig = cluster.write(&format!("{}.kubeconfig", ns.name), kubeconfig.to_string())?;
    let mut serve = cluster.command(&cluster.options.binary);
    serve.args(["serve", "--name=none", "--address=127.0.0.1", "--port=0", "--metrics-port=0", "--kubeconfig"]);
    // So that it leaves the other tests' Pods alone.
    serve.arg(kubeconfig).args(["-n", &ns.name, "--namespaces", &ns.name]);
    let _serving = serve.stderr(std::fs::File::create(&log)?).kill_on_drop(true).spawn()?;
    for words in ["its watches fail", "works again"] {
        let has_said_so = async || Ok(std::fs::read_to_string(&log)?.contains(words).then_some(()));
        within(Duration::from_secs(60), words, has_said_so).await?;
        watches.are_back.store(true, SeqCst);
    }
    // A single watch that was opened again without a pause would come to many thousands.
    let answered = watches.answered.load(SeqCst);
    ensure!(answered < 2000, "{answered} watches were opened");
    Ok(())
}

async fn replicas_that_the_api_refuses_fail_open_and_recover(cluster: &Cluster) -> Result<()> {
    const BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/refgate";
    let (ns, replicas) = (cluster.gated().await?, cluster.replicas().await?);
    hold(&ns, "held").await?;
    let bind = async |subjects: Value| cluster.api.patch(BINDING, json!({"subjects": subjects})).await;
    let subjects = cluster.api.get(BINDING).await?["subjects"].take();
    bind(json!([])).await?;
    let refused = async {
        await_gating(&ns, false).await?;
        until("both to say so", async || {
            Ok((Metrics::of(&replicas).await?.sum("refgate_impaired", &[]) == 2.0).then_some(()))
        })
        .await?;
        ensure!(!is_gated(&ns.pod("during", parked("absent", Via::Env)).await?), "a gate was added");
        doctor_says(cluster, "", &["2 cannot work"]).await?;
        let is_ready = |pod: &Value| pod["status"]["containerStatuses"][0]["ready"] == true;
        until("both to be unready", async || Ok((!cluster.replica_pods().await?.iter().any(is_ready)).then_some(())))
            .await
    };
    let outcome = refused.await;
    bind(subjects).await.and(outcome)?;
    await_gating(&ns, true).await?;
    assert_has(cluster.refgate_logs().await?, &["this replica cannot work", "works again"]);
    satisfy(&ns, "held").await.map(drop)
}

async fn deleting_the_namespace_stops_the_gating_and_releases_everything(cluster: &Cluster) -> Result<()> {
    let (ns, path) = (chart::hold_everything(cluster).await?, format!("/api/v1/namespaces/{SYSTEM}"));
    let labels = cluster.api.delete(&path).await?["metadata"]["labels"].take();
    until("the namespace to go", async || {
        Ok((cluster.api.call("GET", &path, &Value::Null).await?.status == 404).then_some(()))
    })
    .await?;
    cluster.api.post("/api/v1/namespaces", json!({"metadata": {"name": SYSTEM, "labels": labels}})).await?;
    ensure!(cluster.configuration().await.is_err(), "the webhook is left behind");
    await_gating(&ns, false).await?;
    chart::assert_all_free(&ns).await
}

async fn after_a_restore_of_etcd_the_replicas_start_afresh(cluster: &Cluster) -> Result<()> {
    let (ns, replicas) = (cluster.gated().await?, cluster.replicas().await?);
    ns.secret("counter", "0").await?;
    let lost = async {
        for index in 0..1500 {
            ns.patch("secrets", "counter", json!({"stringData": {"K": index.to_string()}})).await?;
        }
        for replica in &replicas {
            let looks = async || {
                anyhow::Ok(Metrics::of(slice::from_ref(replica)).await?.sum("refgate_api_requests_total", &["vitals"]))
            };
            let before = looks().await?;
            until("a look at the store", async || Ok((looks().await? > before).then_some(()))).await?;
        }
        Ok(())
    };
    cluster.restore_etcd_after(lost).await?;
    for old in &replicas {
        until("a new process", async || {
            let is_back = Metrics::of(slice::from_ref(old)).await.is_ok();
            Ok((old.memory_mib("VmRSS").is_err() && is_back).then_some(()))
        })
        .await?;
    }
    await_gating(&ns, true).await?;
    hold(&ns, "late").await?;
    satisfy(&ns, "late").await.map(drop)
}
