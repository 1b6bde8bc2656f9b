//! Installs refgate, and finds its replicas.

use crate::{
    Client, Cluster,
    cluster::free_port,
    image::{self, Entry},
    process::run,
    until,
};
use anyhow::{Context, Result};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Stdio,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::Command,
};

pub const SYSTEM: &str = "refgate-system";
pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/refgate");
const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
/// Where the test image has libfaketime.
const FAKETIME: &str = "/libfaketime.so";

pub struct Replica {
    pub name: String,
    pub ip: IpAddr,
    pub pid: i32,
    busybox: PathBuf,
}

/// Prometheus's text format, from one process or several.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of a metric's series that have all of `labels`, each written as `name="value"`.
    pub fn sum(&self, name: &str, labels: &[&str]) -> f64 {
        let series =
            self.0.lines().filter(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with([' ', '{'])));
        let chosen = series.filter(|line| labels.iter().all(|label| line.contains(label)));
        chosen.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>() + 0.0
    }
}

impl Cluster {
    /// With the chart where there are nodes, and otherwise as a local process.
    pub async fn install(&self) -> Result<()> {
        if !self.has_nodes() {
            return self.run_locally().await;
        }
        let faketime = (FAKETIME, self.node_runtime()?.faketime.as_path());
        self.import_program("example.test/refgate:test", ("/refgate", &self.options.binary), &[faketime]).await?;
        // So that the chart's Pods are held to the profile that they claim.
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        self.api.post("/api/v1/namespaces", json!({"metadata": {"name": SYSTEM, "labels": labels}})).await?;
        self.upgrade(&[]).await
    }

    /// Gives the nodes an image that runs `program`. It and the `others` are each a path in the image and a file here,
    /// and bring their shared libraries along.
    pub async fn import_program(&self, image: &str, program: (&str, &Path), others: &[(&str, &Path)]) -> Result<()> {
        let mut files = BTreeMap::<String, PathBuf>::new();
        for &(path, source) in [&program].into_iter().chain(others) {
            files.insert(path.into(), source.into());
            let libraries = run(Command::new("ldd").arg(source), b"").await?.stdout;
            let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
            files.extend(libraries.map(|library| (library.into(), library.into())));
        }
        let entries = files.iter().map(|(path, source)| Ok((path[1..].into(), Entry::File(fs::read(source)?))));
        let archive = image::archive(image, &[program.0], "65532:65532", entries.collect::<Result<_>>()?)?;
        self.import(&self.write("image.tar", archive)?).await
    }

    /// Sets the release's values to the chart's own and these, and waits until only the new replicas are left.
    pub async fn upgrade(&self, values: &[&str]) -> Result<()> {
        self.upgrade_with(self.helm()?, values).await?;
        self.replicas().await.map(drop)
    }

    /// Replaces the replicas with ones whose wall clock is this many minutes ahead, until the next upgrade.
    pub async fn skew_clocks(&self, minutes: i64) -> Result<()> {
        let variables = json!([
            {"name": "LD_PRELOAD", "value": FAKETIME},
            {"name": "FAKETIME", "value": format!("{minutes:+}m")},
            {"name": "FAKETIME_DONT_FAKE_MONOTONIC", "value": "1"},
        ]);
        // With `--set`, Helm would turn the last value into a number.
        let mut helm = self.helm()?;
        helm.arg(format!("--set-json=extraEnv={variables}"));
        // Starting both at once takes half the time.
        self.upgrade_with(helm, &["strategy.rollingUpdate.maxSurge=2"]).await?;
        self.replicas().await.map(drop)
    }

    pub async fn upgrade_with(&self, mut helm: Command, values: &[&str]) -> Result<()> {
        helm.args([
            "upgrade",
            "--install",
            "refgate",
            CHART,
            "--namespace",
            SYSTEM,
            "--reset-values",
            "--wait",
            "--timeout=120s",
        ]);
        let own = ["image.repository=example.test/refgate", "image.tag=test"];
        run(helm.args(own.iter().chain(self.options.values).chain(values).flat_map(|value| ["--set", value])), b"")
            .await?
            .success()
            .map(drop)
    }

    async fn run_locally(&self) -> Result<()> {
        let (webhook, status) = (free_port()?, free_port()?);
        let rendered =
            run(self.helm()?.args(["template", "refgate", CHART, "-n", SYSTEM, "-s", "templates/webhook.yaml"]), b"")
                .await?
                .success()?;
        let json =
            run(self.kubectl()?.args(["create", "--dry-run=client", "-o", "json", "-f", "-"]), rendered.as_bytes())
                .await?
                .success()?;
        let mut configuration: Value = serde_json::from_str(&json)?;
        for entry in configuration["webhooks"].as_array_mut().context("no webhooks")? {
            entry["clientConfig"] = json!({"url": format!("https://{webhook}")});
        }
        self.api.post("/api/v1/namespaces", json!({"metadata": {"name": SYSTEM}})).await?;
        for name in ["refgate-ledger", "refgate-audit"] {
            self.api
                .post(&format!("/api/v1/namespaces/{SYSTEM}/configmaps"), json!({"metadata": {"name": name}}))
                .await?;
        }
        self.api.post(CONFIGURATIONS, configuration).await?;
        let flags = format!(
            "serve -n {SYSTEM} --log-level trace --budget 2s --address 127.0.0.1 --tls-host 127.0.0.1 --port {} --metrics-port {}",
            webhook.port(),
            status.port()
        );
        // It gets the extra flags that the chart would pass on.
        let lists = self.options.values.iter().filter_map(|value| value.strip_prefix("extraArgs={")?.strip_suffix('}'));
        let extra = lists.flat_map(|list| list.split(','));
        self.spawn("refgate", self.command(&self.options.binary).args(flags.split(' ')).args(extra)).await?;
        until("refgate", async || {
            Ok((Client::plain(status).call("GET", "/readyz", &Value::Null).await?.status == 200).then_some(()))
        })
        .await
    }

    pub async fn replica_pods(&self) -> Result<Vec<Value>> {
        self.api
            .list(&format!("/api/v1/namespaces/{SYSTEM}/pods?labelSelector=app.kubernetes.io/component=server"))
            .await
    }

    /// Waits until the Deployment has just the replicas that it asks for, all ready.
    pub async fn replicas(&self) -> Result<Vec<Replica>> {
        until("refgate's replicas", async || {
            let deployment = self.api.get(&format!("/apis/apps/v1/namespaces/{SYSTEM}/deployments/refgate")).await?;
            let (pods, wanted) = (self.replica_pods().await?, &deployment["spec"]["replicas"]);
            let available = deployment["status"]["availableReplicas"].as_u64().unwrap_or(0);
            let mut replicas = Vec::new();
            for pod in pods.iter().filter(|pod| {
                pod["status"]["containerStatuses"][0]["ready"] == true && pod["metadata"]["deletionTimestamp"].is_null()
            }) {
                replicas.push(self.replica(pod).await?);
            }
            Ok((*wanted == pods.len() && *wanted == replicas.len() && *wanted == available).then_some(replicas))
        })
        .await
    }

    async fn replica(&self, pod: &Value) -> Result<Replica> {
        let text = |pointer| pod.pointer(pointer).and_then(Value::as_str).context(pointer);
        let container = text("/status/containerStatuses/0/containerID")?.trim_start_matches("containerd://");
        let tasks = self.ctr(text("/spec/nodeName")?, &["tasks", "list"]).await?;
        let pid =
            tasks.lines().find(|line| line.starts_with(container)).and_then(|line| line.split_whitespace().nth(1));
        let (name, ip) = (text("/metadata/name")?.into(), text("/status/podIP")?.parse()?);
        Ok(Replica {
            name,
            ip,
            pid: pid.context("it has no process")?.parse()?,
            busybox: self.node_runtime()?.busybox.clone(),
        })
    }

    pub async fn scale(&self, replicas: usize) -> Result<Vec<Replica>> {
        self.upgrade_with(self.helm()?, &[&format!("replicaCount={replicas}")]).await?;
        self.replicas().await
    }

    /// Replaces every replica at once, which is quicker than an upgrade.
    pub async fn restart_replicas(&self) -> Result<Vec<Replica>> {
        self.api
            .delete(&format!("/api/v1/namespaces/{SYSTEM}/pods?labelSelector=app.kubernetes.io/component=server"))
            .await?;
        self.replicas().await
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        Metrics::of(&self.replicas().await?).await
    }

    pub async fn refgate_logs(&self) -> Result<String> {
        if !self.has_nodes() {
            return Ok(fs::read_to_string(self.options.logs.join("refgate.log"))?);
        }
        let mut logs = String::new();
        for pod in self.replica_pods().await? {
            let path = format!(
                "/api/v1/namespaces/{SYSTEM}/pods/{}/log",
                pod["metadata"]["name"].as_str().unwrap_or_default()
            );
            logs += &self.api.call("GET", &path, &Value::Null).await?.text();
        }
        Ok(logs)
    }

    /// The lines of each running replica's log, from the last few onwards.
    pub async fn follow_logs(&self, last: usize) -> Result<Vec<BoxStream<'static, String>>> {
        if !self.has_nodes() {
            let mut tail = Command::new("tail");
            tail.args(["-f", "-n", &last.to_string()]).arg(self.options.logs.join("refgate.log"));
            let mut tail = tail.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
            let lines = BufReader::new(tail.stdout.take().context("no output")?).lines();
            let next = async |(mut lines, tail): (Lines<_>, _)| Some((lines.next_line().await.ok()??, (lines, tail)));
            return Ok(vec![stream::unfold((lines, tail), next).boxed()]);
        }
        let mut logs = Vec::new();
        for pod in self.replica_pods().await? {
            let name = pod["metadata"]["name"].as_str().context("no name")?;
            let path = format!("/api/v1/namespaces/{SYSTEM}/pods/{name}/log?follow=true&tailLines={last}");
            if pod["status"]["containerStatuses"][0]["state"]["running"].is_object() {
                logs.push(self.api.lines(&path).await?.boxed());
            }
        }
        Ok(logs)
    }

    pub async fn configuration(&self) -> Result<Value> {
        self.api.get(&format!("{CONFIGURATIONS}/refgate")).await
    }

    /// The path at which an API server has Pods reviewed, with its password.
    pub async fn review_path(&self) -> Result<String> {
        let configuration = self.configuration().await?;
        let mut webhooks = configuration["webhooks"].as_array().into_iter().flatten();
        let of_pods = webhooks.find(|webhook| webhook["name"] == "pods.refgate.dev").context("no webhook for Pods")?;
        Ok(of_pods["clientConfig"]["service"]["path"].as_str().context("it has no path")?.into())
    }

    pub async fn ca_bundle(&self) -> Result<Vec<u8>> {
        let template = "go-template={{(index .webhooks 0).clientConfig.caBundle | base64decode}}";
        Ok(run(self.kubectl()?.args(["get", "mutatingwebhookconfiguration/refgate", "-o", template]), b"")
            .await?
            .success()?
            .into())
    }
}

impl Metrics {
    pub async fn of(replicas: &[Replica]) -> Result<Self> {
        let mut text = String::new();
        for replica in replicas {
            text += &Client::plain((replica.ip, 8080).into()).call("GET", "/metrics", &Value::Null).await?.text();
        }
        Ok(Self(text))
    }
}

impl Replica {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid), signal)?)
    }

    /// A client of its webhook port that trusts these CAs.
    pub fn webhook(&self, authorities: &[u8]) -> Result<Client> {
        Client::tls((self.ip, 9443).into(), &format!("refgate.{SYSTEM}.svc"), authorities)
    }

    /// `VmRSS`, `VmHWM` and so on.
    pub fn memory_mib(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid))?;
        let kib =
            status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next());
        Ok(kib.context("no such field")?.parse::<f64>()? / 1024.0)
    }

    /// The bytes that have arrived at its Pod so far.
    pub fn received(&self) -> Result<u64> {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.pid))?;
        let bytes = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")?.split_whitespace().next());
        Ok(bytes.context("it has no eth0")?.parse()?)
    }

    /// Drops, or stops dropping, what it sends to a network such as `10.88.0.11/32`.
    pub async fn cut_off(&self, network: &str, cut: bool) -> Result<()> {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.pid)).arg(&self.busybox);
        run(command.args(["ip", "route", if cut { "add" } else { "del" }, "blackhole", network]), b"")
            .await?
            .success()
            .map(drop)
    }
}
