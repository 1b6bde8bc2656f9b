//! `status`, `check`, `release`, `doctor`, and the habits that all commands share with kubectl.

use crate::support::*;
use anyhow::{Context, Result};
use harness::{Cluster, Namespace, Via, condition, is_gated, parked, reader, run, until};
use serde_json::{Value, json};
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

tests! {
    Api:
        status_puts_pods_that_wait_for_the_same_thing_on_one_line,
        status_watch_follows_changes_and_ends_quietly_on_a_closed_pipe,
        status_watch_shows_a_held_job_that_has_lost_its_label,
        a_suggested_change_goes_to_the_cluster_that_was_asked,
        check_goes_by_the_manifests_and_the_cluster,
        release_lets_go_what_it_is_asked_to_and_records_it,
        stop_gating_warns_where_a_sync_would_bring_the_webhook_back,
        it_works_as_a_kubectl_plugin_with_contexts_exec_credentials_and_a_proxy,
        mistakes_get_an_error_that_names_the_cause;
    Alone:
        stop_gating_finds_a_release_of_another_name,
        doctor_passes_a_healthy_installation_and_finds_a_webhook_that_is_not_reached;
}

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

async fn refgate(cluster: &Cluster, ns: &Namespace, arguments: &str) -> Result<String> {
    cluster.refgate(&format!("{arguments} -n {}", ns.name)).await?.success()
}

async fn status_puts_pods_that_wait_for_the_same_thing_on_one_line(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    assert_eq!(refgate(cluster, &ns, "status").await?, format!("Nothing is held in namespace {}.\n", ns.name));
    for (name, via) in [("a", Via::Env), ("b", Via::Volume), ("c", Via::EnvFrom)] {
        ns.pod(name, parked("db", via)).await?;
        ns.held_for(name, "db").await?;
    }
    ns.job("j", json!({"annotations": {"refgate.dev/job-hold": "suspend"}}), parked("other", Via::Env)).await?;
    ns.event("j", "Held").await?;
    let table = refgate(cluster, &ns, "status").await?;
    let rows: Vec<Vec<_>> =
        table.lines().map(|line| line.split("   ").map(str::trim).filter(|cell| !cell.is_empty()).collect()).collect();
    assert_eq!(rows[0], ["NAME", "COUNT", "AGE", "REASON", "WAITING FOR"]);
    assert_eq!(
        [rows[1][0], rows[1][1], rows[1][4], rows[2][0]],
        ["pod/a,...", "3", r#"Secret "db" does not exist"#, "job/j"]
    );
    assert!(rows.len() == 3 && !table.contains('\u{1b}'));
    let json: Value = serde_json::from_str(&refgate(cluster, &ns, "status -o json").await?)?;
    assert_eq!(json["groups"][0]["names"], json!(["a", "b", "c"]));
    assert_eq!(serde_saphyr::from_str::<Value>(&refgate(cluster, &ns, "status -o yaml").await?)?, json);
    assert_has(
        cluster.refgate("status -A -o wide").await?.success()?,
        &["NAMESPACE", &ns.name, "pod/a,pod/b,pod/c", "envFrom"],
    );

    let forged = json!({"status": {"conditions": [{"type": "refgate.dev/ReferencesReady", "status": "False", "message": "\u{1b}]0;x\u{7}"}]}});
    cluster.api.patch(&(ns.path("pods", "a") + "/status"), forged).await?;
    for command in ["status", "explain a"] {
        let said = run(
            cluster
                .command(&cluster.options.binary)
                .env("CLICOLOR_FORCE", "1")
                .args(command.split(' '))
                .args(["-n", &ns.name]),
            b"",
        )
        .await?
        .stdout;
        assert!(!said.contains("\u{1b}]") && !said.contains('\u{7}'), "{said:?}");
    }
    Ok(())
}

async fn status_watch_follows_changes_and_ends_quietly_on_a_closed_pipe(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let mut command = cluster.command(&cluster.options.binary);
    let mut child = command
        .args(["status", "--watch", "-n", &ns.name])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
    let mut shows = async |text: &str| {
        until(text, async || {
            Ok(tokio::time::timeout(std::time::Duration::from_secs(1), lines.next_line())
                .await??
                .filter(|line| line.contains(text)))
        })
        .await
    };
    shows("Nothing is held").await?;
    hold(&ns, "p").await?;
    shows(r#"Secret "p" does not exist"#).await?;
    satisfy(&ns, "p").await?;
    shows("Nothing is held").await?;
    drop(lines);
    hold(&ns, "q").await?;
    let output = tokio::time::timeout(std::time::Duration::from_secs(60), child.wait_with_output()).await??;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Ok(())
}

async fn status_watch_shows_a_held_job_that_has_lost_its_label(cluster: &Cluster) -> Result<()> {
    // The controller would put the label back in a namespace that has opted in.
    let ns = cluster.plain().await?;
    let mut command = cluster.command(&cluster.options.binary);
    command.args(["status", "--watch", "-n", &ns.name]).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
    assert_has(lines.next_line().await?.unwrap_or_default(), &["Nothing is held"]);
    let spec = json!({"suspend": true, "template": {"spec": parked("s", Via::Env)}});
    ns.create("jobs", "j", json!({"metadata": {"annotations": {"refgate.dev/suspended": "true"}}, "spec": spec}))
        .await?;
    assert_has(refgate(cluster, &ns, "status").await?, &["job/j"]);
    until("the Job to be shown", async || {
        let line = tokio::time::timeout(std::time::Duration::from_secs(1), lines.next_line()).await??;
        Ok(line.filter(|line| line.contains("job/j")).map(drop))
    })
    .await
}

async fn a_suggested_change_goes_to_the_cluster_that_was_asked(cluster: &Cluster) -> Result<()> {
    let (ns, plain) = (cluster.gated().await?, cluster.plain().await?);
    hold(&ns, "p").await?;
    let release = format!("refgate release pod/p -n {} --context=test", ns.name);
    assert_has(refgate(cluster, &ns, "explain p --context test").await?, &[&release]);
    let label = format!("kubectl label namespace {} refgate.dev/enabled=true --context=test", plain.name);
    assert_has(cluster.refgate(&format!("doctor -n {} --context test", plain.name)).await?.stdout, &[&label]);
    satisfy(&ns, "p").await.map(drop)
}

async fn check_goes_by_the_manifests_and_the_cluster(cluster: &Cluster) -> Result<()> {
    let ns = cluster.plain().await?;
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": reader("db", Via::Env)})
        .to_string();
    let secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: db}\nstringData: {K: x}\n---\napiVersion: a.b/v1\nkind: Unknown\n";
    let check = async |flags: &str, input: String| {
        run(
            cluster
                .command(&cluster.options.binary)
                .args(["check", "-f", "-", "-n", &ns.name])
                .args(flags.split_whitespace()),
            input.as_bytes(),
        )
        .await
    };
    let missing = check("", pod.clone()).await?;
    assert_eq!(missing.code, Some(1));
    assert_has(
        missing.stdout,
        &["pod/p in", "(stdin:1)", r#"held: Secret "db" does not exist"#, "1 of 1 workload would be held"],
    );
    check("--offline", format!("{pod}\n---\n{secret}")).await?.success()?;
    ns.secret("db", "x").await?;
    check("", pod.clone()).await?.success()?;
    let offline = check("--offline -o json", pod.clone()).await?;
    assert!(offline.code == Some(1) && serde_json::from_str::<Value>(&offline.stdout)?["workloads"][0]["held"] == true);

    let broken =
        check("--offline", format!("{secret}---\n{}", pod.replace("\"containers\":[", "\"containers\":[7,"))).await?;
    assert_eq!(broken.code, Some(2));
    assert_has(broken.stderr, &["stdin:9: Pod \"p\": in spec.containers[0]: invalid type"]);
    assert_has(check("--offline", " ".repeat((64 << 20) + 1)).await?.stderr, &["larger than 64 MiB"]);

    cluster.write("manifests/deeper/secret.yml", secret)?;
    cluster.write("manifests/notes.txt", "[")?;
    let directory = cluster.write("manifests/pod.json", pod)?.with_file_name("");
    for (flag, code) in [("", 1), ("-R", 0)] {
        assert_eq!(
            cluster.refgate(&format!("check --offline {flag} -f {}", directory.display())).await?.code,
            Some(code)
        );
    }
    Ok(())
}

async fn release_lets_go_what_it_is_asked_to_and_records_it(cluster: &Cluster) -> Result<()> {
    let (ns, other) = (cluster.gated().await?, cluster.gated().await?);
    for (ns, name) in [(&ns, "one"), (&ns, "two"), (&other, "kept")] {
        hold(ns, name).await?;
    }
    for how in ["suspend", "pods"] {
        ns.job(how, json!({"annotations": {"refgate.dev/job-hold": how}}), parked("s", Via::Env)).await?;
    }
    ns.held_for("pods", "does not exist").await?;
    assert_eq!(refgate(cluster, &ns, "release --all --dry-run").await?.matches("released (dry run)").count(), 4);
    assert!(ns.list("pods").await?.iter().all(is_gated) && ns.get("jobs", "suspend").await?["spec"]["suspend"] == true);

    refgate(cluster, &ns, "release pod/one job/suspend job/pods").await?;
    for name in ["one", "suspend", "pods"] {
        ns.released(name).await?;
    }
    ns.event("one", "ReleasedByHand").await?;
    assert_eq!(condition(&ns.get("pods", "one").await?)["status"], "True");
    assert_eq!(refgate(cluster, &ns, "release one").await?, "pod/one is not held\n");
    assert_eq!(refgate(cluster, &ns, "release --all").await?, format!("pod/two in {} released\n", ns.name));
    assert!(is_gated(&other.get("pods", "kept").await?));
    Ok(())
}

async fn stop_gating_warns_where_a_sync_would_bring_the_webhook_back(cluster: &Cluster) -> Result<()> {
    let table = [
        ("by-argo", json!({"annotations": {"argocd.argoproj.io/tracking-id": "app"}}), true),
        ("by-flux", json!({"labels": {"helm.toolkit.fluxcd.io/name": "app"}}), true),
        ("by-hand", json!({}), false),
    ];
    for (name, metadata, is_synced) in table {
        cluster
            .api
            .call("POST", CONFIGURATIONS, &json!({"metadata": harness::merged(metadata, json!({"name": name}))}))
            .await?
            .json()?;
        let said = cluster.refgate(&format!("release --all --stop-gating={name} --dry-run")).await?;
        assert_has(&said.stdout, &[&format!("mutatingwebhookconfiguration/{name} deleted")]);
        assert_eq!(said.stderr.contains("Suspend the sync of refgate first"), is_synced, "{said:?}");
        cluster.api.call("DELETE", &format!("{CONFIGURATIONS}/{name}"), &Value::Null).await?.json()?;
    }
    Ok(())
}

async fn stop_gating_finds_a_release_of_another_name(cluster: &Cluster) -> Result<()> {
    // It has no rules, so nothing calls it, and it is listed before the real one.
    let service = json!({"namespace": "elsewhere", "name": "a-refgate"});
    let webhook = json!({"name": "pods.refgate.dev", "clientConfig": {"service": service}, "sideEffects": "None", "admissionReviewVersions": ["v1"]});
    let metadata = json!({"name": "a-refgate", "labels": {"app.kubernetes.io/name": "refgate"}});
    cluster.api.call("POST", CONFIGURATIONS, &json!({"metadata": metadata, "webhooks": [webhook]})).await?.json()?;
    let said = cluster.refgate("release --all --stop-gating --dry-run").await;
    cluster.api.call("DELETE", &format!("{CONFIGURATIONS}/a-refgate"), &Value::Null).await?.json()?;
    assert_has(said?.success()?, &["mutatingwebhookconfiguration/a-refgate deleted"]);
    Ok(())
}

async fn it_works_as_a_kubectl_plugin_with_contexts_exec_credentials_and_a_proxy(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    // Tunnels to the API server, whatever it is asked for. The kubeconfig's own address leads nowhere.
    let (proxy, server) = (tokio::net::TcpListener::bind("127.0.0.1:0").await?, cluster.api.address);
    let proxy_url = format!("http://{}", proxy.local_addr()?);
    tokio::spawn(async move {
        while let Ok((mut client, _)) = proxy.accept().await {
            tokio::spawn(async move {
                let _connect = client.read(&mut [0; 1024]).await?;
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                tokio::io::copy_bidirectional(&mut client, &mut tokio::net::TcpStream::connect(server).await?).await
            });
        }
    });
    let admin: Value = serde_json::from_slice(&std::fs::read(cluster.sandbox.home.join("admin.kubeconfig"))?)?;
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": admin["users"][0]["user"]});
    let exec = json!({"apiVersion": credential["apiVersion"], "command": "echo", "args": [credential.to_string()], "interactiveMode": "Never"});
    let mut kubeconfig = cluster.kubeconfig(([127, 0, 0, 1], 1).into(), json!({"exec": exec}));
    kubeconfig["clusters"][0]["cluster"]["proxy-url"] = json!(proxy_url);
    kubeconfig["contexts"][0] =
        json!({"name": "chosen", "context": {"cluster": "test", "user": "test", "namespace": ns.name}});
    let kubeconfig = cluster.write("plugin/kubeconfig", kubeconfig.to_string())?;
    std::os::unix::fs::symlink(&cluster.options.binary, kubeconfig.with_file_name("kubectl-refgate"))?;
    let path = format!("{}:{}", kubeconfig.with_file_name("").display(), std::env::var("PATH")?);
    let plugin = async |arguments: &[&str]| {
        run(cluster.kubectl()?.env("PATH", &path).arg("refgate").args(arguments), b"").await?.success()
    };
    assert_has(
        plugin(&["status", "--context", "chosen", "--kubeconfig", &kubeconfig.to_string_lossy()]).await?,
        &["pod/p"],
    );
    assert_has(plugin(&["--help"]).await?, &["Usage: kubectl refgate"]);
    assert_has(plugin(&["completion", "bash"]).await?, &["--all-namespaces"]);
    Ok(())
}

async fn mistakes_get_an_error_that_names_the_cause(cluster: &Cluster) -> Result<()> {
    let nowhere =
        cluster.write("nowhere.kubeconfig", cluster.kubeconfig(([127, 0, 0, 1], 1).into(), json!({})).to_string())?;
    for (arguments, cause) in [
        ("explain pod/absent".to_owned(), r#"pods "absent" not found"#),
        ("explain svc/a".into(), r#"the kind "svc" is not one of"#),
        ("release deployment/a".into(), "only Pods and Jobs are held"),
        ("status -n Not_Valid".into(), "not a valid namespace"),
        ("status --context absent".into(), "absent"),
        ("status --kubeconfig absent.yaml".into(), "absent.yaml"),
        (format!("status --kubeconfig {}", nowhere.display()), "cannot reach the API server"),
        ("check --offline -f absent.yaml".into(), "cannot read absent.yaml"),
        ("check --offline -f -".into(), "holds no objects"),
        ("serve --timeout 90".into(), "90s, 10m or 1h30m"),
    ] {
        let output = cluster.refgate(&arguments).await?;
        assert!(output.code == Some(2) && output.stderr.contains(cause), "{arguments}: {output:?}");
    }
    Ok(())
}

/// `UPDATE_DOCS=1` rewrites the page.
async fn doctor_passes_a_healthy_installation_and_finds_a_webhook_that_is_not_reached(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let healthy = until("a clean bill", async || {
        let said = refgate(cluster, &ns, "doctor").await?;
        anyhow::ensure!(said.lines().all(|line| line.starts_with("ok")), "{said}");
        Ok(Some(said))
    });
    assert_has(healthy.await?, &["2 are ready", "2 of 2 live API servers", "valid until", "reaches the webhook"]);
    assert!(ns.list("pods").await?.is_empty());
    let elsewhere = cluster.refgate("doctor -n default").await?;
    assert!(elsewhere.code == Some(1) && elsewhere.stdout.contains("default has not opted in"), "{elsewhere:?}");

    let port = async |port: u16| {
        cluster
            .api
            .patch(
                CONFIGURATION,
                json!([{"op": "add", "path": "/webhooks/2/clientConfig/service/port", "value": port}]),
            )
            .await
    };
    port(1).await?;
    let failure = until("a failure", async || {
        Ok(Some(cluster.refgate("doctor -o json").await?).filter(|output| output.code == Some(1)))
    })
    .await?;
    port(443).await?;
    let checks = serde_json::from_str::<Value>(&failure.stdout)?["checks"].take();
    let failed: Vec<_> = checks.as_array().into_iter().flatten().filter(|check| check["status"] == "failed").collect();
    assert!(failed.len() == 1 && failed[0]["name"] == "dry run" && failed[0]["remedy"].is_string(), "{checks}");
    Ok(())
}
