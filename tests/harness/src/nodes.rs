//! Two kubelets, each with a containerd of its own. There is no DNS, and containers get no resource limits.

use crate::{
    BUSYBOX, Cluster,
    cluster::GATEWAY,
    image::{self, Entry},
    process::run,
    tools::{Runtime, Tool},
    until,
};
use anyhow::{Context, Result};
use serde_json::json;
use std::{env, fs, path::Path};
use tokio::process::Command;

const NODES: [&str; 2] = ["node-0", "node-1"];
/// The kubelet sets these, and they are not namespaced. It gets files in their place, with the values that it wants:
/// if one kubelet wrote a file, the other could find it empty, and exit.
const SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Whether a kubelet's first read of an object waits for its API server's cache. That is the default from Kubernetes
/// 1.35, and `KUBELET_WATCH_LIST=1` turns it on before.
pub fn has_watch_list() -> bool {
    env::var_os("KUBELET_WATCH_LIST").is_some() || crate::cluster::minor_version() >= 35
}

async fn mount(arguments: &[&str]) -> Result<()> {
    run(Command::new("mount").args(arguments), b"").await?.success().map(drop)
}

impl Cluster {
    pub(crate) fn node_runtime(&self) -> Result<&Runtime> {
        self.runtime.as_ref().context("this cluster has no nodes")
    }

    fn with_runtime(&self, program: &str) -> Result<Command> {
        let mut command = Command::new(program);
        command.env("PATH", format!("{}:{}", self.node_runtime()?.path, env::var("PATH")?));
        Ok(command)
    }

    pub(crate) async fn start_nodes(&self) -> Result<()> {
        for path in ["/run", "/var/log", "/var/lib"] {
            mount(&["-t", "tmpfs", "none", path]).await?;
        }
        for (name, value) in SYSCTLS {
            let file = self.write(&format!("sysctl/{name}"), value)?;
            mount(&["--bind", &file.to_string_lossy(), &format!("/proc/sys/{name}")]).await?;
        }
        mount(&["--make-rshared", "/"]).await?;
        futures::future::try_join_all(NODES.iter().enumerate().map(|(index, name)| self.start_node(index, name)))
            .await?;

        let programs =
            ["sh", "cat", "sleep", "true", "test"].map(|name| (format!("bin/{name}"), Entry::Link("busybox")));
        let busybox = ("bin/busybox".into(), Entry::File(fs::read(&self.node_runtime()?.busybox)?));
        let archive =
            image::archive(BUSYBOX, &["/bin/sleep", "1000000"], "", [busybox].into_iter().chain(programs).collect())?;
        self.import(&self.write("image.tar", archive)?).await?;
        until("the nodes", async || {
            let nodes = self.api.list("/api/v1/nodes").await?;
            Ok((nodes.len() == NODES.len() && nodes.iter().all(|node| node["spec"]["taints"].is_null())).then_some(()))
        })
        .await
    }

    async fn start_node(&self, index: usize, name: &str) -> Result<()> {
        let root = self.sandbox.home.join(name).display().to_string();
        let range = json!({"subnet": "10.88.0.0/16", "gateway": GATEWAY, "rangeStart": format!("10.88.{}.2", index + 1), "rangeEnd": format!("10.88.{}.250", index + 1)});
        let ipam = json!({"type": "host-local", "dataDir": format!("{root}/ipam"), "ranges": [[range]], "routes": [{"dst": "10.96.0.0/16", "gw": GATEWAY}]});
        let network = json!({"cniVersion": "0.4.0", "name": "test", "plugins": [{"type": "bridge", "bridge": "br0", "ipam": ipam}]});
        self.write(&format!("{name}/cni/test.conflist"), network.to_string())?;
        let containerd = format!(
            r#"version = 2
root = "{root}/containerd"
state = "{root}/state"
grpc.address = "{root}/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
path = "{root}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX}"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
cni = {{ bin_dir = "{}", conf_dir = "{root}/cni" }}
"#,
            self.node_runtime()?.cni.display()
        );
        let config = self.write(&format!("{name}/containerd.toml"), containerd)?;
        self.spawn(&format!("{name}-containerd"), self.with_runtime("containerd")?.arg("--config").arg(config)).await?;
        until("containerd", async || Ok(Path::new(&root).join("containerd.sock").exists().then_some(()))).await?;

        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": format!("unix://{root}/containerd.sock"),
            "podLogsDir": format!("{root}/logs"),
            "volumePluginDir": format!("{root}/plugins"),
            "address": GATEWAY,
            "port": 10250 + 10 * index,
            "healthzPort": 0,
            "resolvConf": "",
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "featureGates": if has_watch_list() { json!({"WatchListClient": true}) } else { json!({}) },
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "failSwapOn": false,
            "makeIPTablesUtilChains": false,
            "localStorageCapacityIsolation": false,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "10Mi"},
        });
        let config = self.write(&format!("{name}/kubelet.json"), kubelet.to_string())?;
        let credentials = self.write_kubeconfig(name, Some(name), self.server(1).address)?;
        fs::create_dir_all(format!("{root}/logs"))?;
        // Each gets a /var/lib of its own, where it keeps a socket at a fixed path.
        let script = "mount --make-private /var/lib && mount -t tmpfs none /var/lib && exec \"$@\"";
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "--propagation", "unchanged", "sh", "-c", script, "sh"])
            .arg(Tool::kubernetes().program("kubelet")?);
        command.arg("--config").arg(config).arg("--kubeconfig").arg(credentials);
        command.args([
            format!("--root-dir={root}/kubelet"),
            format!("--cert-dir={root}/pki"),
            format!("--hostname-override={name}"),
            format!("--node-ip={GATEWAY}"),
        ]);
        self.spawn(&format!("{name}-kubelet"), &mut command).await
    }

    pub(crate) async fn ctr(&self, node: &str, arguments: &[&str]) -> Result<String> {
        let socket = self.sandbox.home.join(node).join("containerd.sock");
        run(self.with_runtime("ctr")?.arg("--address").arg(socket).args(["--namespace", "k8s.io"]).args(arguments), b"")
            .await?
            .success()
    }

    /// Loads an image archive into every node.
    pub async fn import(&self, archive: &Path) -> Result<()> {
        let arguments = ["images", "import", &archive.to_string_lossy()];
        futures::future::try_join_all(NODES.map(|node| self.ctr(node, &arguments))).await.map(drop)
    }
}
