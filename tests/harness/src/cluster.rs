//! The control plane, and the handles for disturbing it.

use crate::{
    Client, Sandbox,
    balancer::Balancer,
    process::run,
    relay::{self, Route},
    tools::{self, Runtime, Tool},
    until,
};
use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use std::{
    collections::HashMap,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tokio::{
    net::TcpListener,
    process::{Child, Command},
    sync::{Mutex, watch},
};

/// These addresses exist only in the cluster's own network namespace.
pub(crate) const GATEWAY: &str = "10.88.0.1";
const SERVICE_IP: &str = "10.96.0.1";
pub const BALANCER: &str = "10.88.0.9";
/// The third is started only by tests of a server that joins.
const MOST_SERVERS: usize = 3;

pub(crate) fn server_address(index: usize) -> SocketAddr {
    ([10, 88, 0, 10 + index as u8], 6443).into()
}

pub struct Options {
    /// The refgate binary.
    pub binary: PathBuf,
    /// Where each process writes its log. It is emptied first, and kept afterwards.
    pub logs: PathBuf,
    /// Chart values, as for `--set`.
    pub values: &'static [&'static str],
    /// Whether the API servers show only the balancer's address.
    pub balanced: bool,
}

pub struct Cluster {
    pub sandbox: Sandbox,
    pub options: Options,
    /// As an administrator, on the API server that never lags.
    pub api: Client,
    pub balancer: Arc<Balancer>,
    /// What an API server that starts now goes by.
    is_balanced: AtomicBool,
    pub(crate) runtime: Option<Runtime>,
    /// Bearer token of the administrator. Without root the port is open to the machine's other users.
    token: String,
    etcd: SocketAddr,
    lagging_etcd: SocketAddr,
    lag: watch::Sender<Duration>,
    route: watch::Sender<Route>,
    processes: Mutex<HashMap<String, Child>>,
}

pub(crate) fn free_port() -> Result<SocketAddr> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

impl Cluster {
    pub async fn start(sandbox: Sandbox, options: Options) -> Result<Self> {
        let _ = fs::remove_dir_all(&options.logs);
        fs::create_dir_all(&options.logs)?;
        let runtime = sandbox.no_nodes.is_none().then(tools::runtime).transpose()?;
        if let Some(runtime) = &runtime {
            create_network(&runtime.busybox).await?;
        }
        let (authority, token) =
            (write_certificates(&sandbox.home)?, tools::sha256(&KeyPair::generate()?.serialize_der()));
        let address = if runtime.is_some() { server_address(0) } else { free_port()? };
        let api = Client::tls(address, "kubernetes.default.svc", authority.as_bytes())?
            .with_header("authorization", &format!("Bearer {token}"));
        let relay = TcpListener::bind("127.0.0.1:0").await?;
        let (etcd, lagging_etcd) = (free_port()?, relay.local_addr()?);
        let (lag, route) = Default::default();
        let (balancer, is_balanced) = (Arc::default(), options.balanced.into());
        let cluster = Self {
            sandbox,
            options,
            api,
            balancer,
            is_balanced,
            runtime,
            token,
            etcd,
            lagging_etcd,
            lag,
            route,
            processes: Mutex::default(),
        };
        tokio::spawn(relay::lagging_etcd(relay, etcd, cluster.lag.subscribe()));
        cluster
            .start_control_plane()
            .await
            .with_context(|| format!("the logs are in {}", cluster.options.logs.display()))?;
        if cluster.has_nodes() {
            let service = TcpListener::bind((SERVICE_IP, 443)).await?;
            cluster.balancer.set_turns(&[0, 1]);
            tokio::spawn(cluster.balancer.clone().run(TcpListener::bind((BALANCER, 6443)).await?, cluster.proxy()?));
            tokio::spawn(relay::service(service, server_address, cluster.route.subscribe()));
            cluster
                .start_nodes()
                .await
                .with_context(|| format!("the logs are in {}", cluster.options.logs.display()))?;
        }
        Ok(cluster)
    }

    pub fn has_nodes(&self) -> bool {
        self.runtime.is_some()
    }

    async fn start_control_plane(&self) -> Result<()> {
        let nodes = (0..2)
            .map(|index| format!("node-{index}-{0},system:node:node-{index},node-{index},system:nodes\n", self.token));
        self.write("tokens.csv", format!("{},admin,admin,system:masters\n{}", self.token, nodes.collect::<String>()))?;
        self.start_etcd().await?;
        let servers = (0..if self.has_nodes() { 2 } else { 1 }).map(|index| self.start_api_server(index));
        futures::future::try_join_all(servers).await?;
        let kubeconfig = self.write_kubeconfig("admin", None, self.api.address)?;
        let common = format!(
            "--kubeconfig={} --leader-elect=false --secure-port=0 --kube-api-qps=1000 --kube-api-burst=1000",
            kubeconfig.display()
        );
        let program = |name| Tool::kubernetes().program(name).map(Command::new);
        self.spawn("scheduler", program("kube-scheduler")?.args(common.split(' '))).await?;
        let own =
            ["--root-ca-file=ca.crt", "--service-account-private-key-file=sa.key", "--flex-volume-plugin-dir=flex"];
        self.spawn("controller-manager", program("kube-controller-manager")?.args(common.split(' ')).args(own)).await?;
        until("the default ServiceAccount", async || {
            self.api.get("/api/v1/namespaces/default/serviceaccounts/default").await.map(Some)
        })
        .await?;
        Ok(())
    }

    /// Every server but the first has the cache that [`Cluster::set_lag`] delays.
    pub async fn start_api_server(&self, index: usize) -> Result<()> {
        self.start_api_server_with(index, &[]).await
    }

    pub async fn start_api_server_with(&self, index: usize, more_flags: &[&str]) -> Result<()> {
        let (program, client) = (Tool::kubernetes().program("kube-apiserver")?, self.server(index));
        let (ip, port) = (client.address.ip(), client.address.port());
        let mut command = Command::new(if self.has_nodes() { Path::new("unshare") } else { &program });
        if self.has_nodes() {
            // An API server names its identity Lease after its host.
            let rename = format!("echo apiserver-{index} >/proc/sys/kernel/hostname && exec \"$@\"");
            command.args(["--uts", "sh", "-c", &rename, "sh"]).arg(&program);
        } else {
            // A loopback address cannot be an endpoint.
            command.arg("--endpoint-reconciler-type=none");
        }
        if let Some(version) = mutating_policy_version() {
            command.arg("--feature-gates=MutatingAdmissionPolicy=true");
            command.arg(format!("--runtime-config=admissionregistration.k8s.io/{version}=true"));
        }
        let is_balanced = self.has_nodes() && self.is_balanced.load(Ordering::Relaxed);
        let advertised = if is_balanced { BALANCER.into() } else { ip.to_string() };
        if index > 0 {
            command
                .arg(format!("--etcd-servers-overrides=/secrets#http://{0},/configmaps#http://{0}", self.lagging_etcd));
        }
        let flags = format!(
            "--etcd-servers=http://{} --bind-address={ip} --advertise-address={advertised} --secure-port={port} \
             --service-cluster-ip-range=10.96.0.0/16 --token-auth-file=tokens.csv --authorization-mode=Node,RBAC \
             --tls-cert-file=api.crt --tls-private-key-file=api.key --service-account-key-file=sa.pub \
             --service-account-signing-key-file=sa.key --service-account-issuer=https://kubernetes.default.svc \
             --enable-aggregator-routing --kubelet-preferred-address-types=InternalIP",
            self.etcd
        );
        self.spawn(&format!("apiserver-{index}"), command.args(flags.split_whitespace()).args(more_flags)).await?;
        until("an API server", async || {
            Ok((client.call("GET", "/readyz", &Value::Null).await?.status == 200).then_some(()))
        })
        .await
    }

    /// Restarts the first two API servers, behind the balancer or with addresses of their own.
    pub async fn set_balanced(&self, is_balanced: bool) -> Result<()> {
        self.is_balanced.store(is_balanced, Ordering::Relaxed);
        for index in 0..2 {
            self.stop_api_server(index, Signal::SIGTERM).await?;
            self.start_api_server(index).await?;
        }
        Ok(())
    }

    pub fn server(&self, index: usize) -> Client {
        let mut client = self.api.reconnected();
        if index > 0 {
            client.address = server_address(index);
        }
        client
    }

    /// `SIGTERM` lets it leave the EndpointSlice, and does not wait for its connections. `SIGKILL` is a crash.
    pub async fn stop_api_server(&self, index: usize, signal: Signal) -> Result<()> {
        let Some(mut child) = self.processes.lock().await.remove(&format!("apiserver-{index}")) else { return Ok(()) };
        kill(Pid::from_raw(child.id().context("it has ended already")? as i32), signal)?;
        let _ = tokio::time::timeout(Duration::from_secs(3), child.wait()).await;
        Ok(child.kill().await?)
    }

    /// Begins its shutdown. It leaves the EndpointSlice at once, and answers for its `--shutdown-delay-duration`.
    pub async fn drain_api_server(&self, index: usize) -> Result<()> {
        let pid = self.processes.lock().await.get(&format!("apiserver-{index}")).and_then(Child::id);
        Ok(kill(Pid::from_raw(pid.context("it is not running")? as i32), Signal::SIGTERM)?)
    }

    async fn start_etcd(&self) -> Result<()> {
        let (url, peer) = (format!("http://{}", self.etcd), format!("http://{}", free_port()?));
        let flags = format!(
            "--data-dir=etcd --listen-client-urls={url} --advertise-client-urls={url} --listen-peer-urls={peer} \
             --initial-advertise-peer-urls={peer} --initial-cluster=default={peer} --quota-backend-bytes=8000000000"
        );
        self.spawn("etcd", Command::from(tools::etcd_command(&self.sandbox.etcd)).args(flags.split_whitespace())).await
    }

    /// Takes a copy of etcd, plays `lost`, and restarts etcd and the API servers from the copy. The kubelets and the
    /// controllers are not restarted, so their watches miss what happens next, and the cluster is of no further use.
    pub async fn restore_etcd_after(&self, lost: impl Future<Output = Result<()>>) -> Result<()> {
        let (data, copy) = (self.sandbox.home.join("etcd"), self.sandbox.home.join("etcd-copy"));
        let copying = async { run(Command::new("cp").arg("-r").args([&data, &copy]), b"").await?.success() };
        self.with_etcd_frozen(copying).await??;
        lost.await?;
        for index in 0..2 {
            self.stop_api_server(index, Signal::SIGKILL).await?;
        }
        let mut etcd = self.processes.lock().await.remove("etcd").context("etcd is not running")?;
        etcd.kill().await?;
        fs::remove_dir_all(&data)?;
        fs::rename(copy, data)?;
        self.start_etcd().await?;
        futures::future::try_join_all((0..2).map(|index| self.start_api_server(index))).await.map(drop)
    }

    /// Freezes etcd for this long. No connection breaks, and no request that needs the store is answered.
    pub async fn pause_etcd(&self, period: Duration) -> Result<()> {
        self.with_etcd_frozen(tokio::time::sleep(period)).await
    }

    async fn with_etcd_frozen<T>(&self, meanwhile: impl Future<Output = T>) -> Result<T> {
        let pid = self.processes.lock().await.get("etcd").and_then(Child::id).context("etcd is not running")?;
        let pid = Pid::from_raw(pid as i32);
        kill(pid, Signal::SIGSTOP)?;
        let result = meanwhile.await;
        kill(pid, Signal::SIGCONT)?;
        Ok(result)
    }

    /// Delays the Secret and ConfigMap cache of the API server that the kubelets use.
    pub fn set_lag(&self, lag: Duration) {
        self.lag.send_replace(lag);
    }

    /// Holds that cache where it is, until [`Cluster::set_lag`].
    pub fn pause_cache(&self) {
        self.set_lag(Duration::from_secs(86_400));
    }

    /// Sends Pods' new connections to this API server. Open ones are closed, or `silently` carry nothing more.
    pub fn route_service(&self, server: usize, silently: bool) {
        self.route.send_if_modified(|route| {
            let changes = silently || route.server != server;
            *route = Route { server, silently };
            changes
        });
    }

    pub(crate) async fn spawn(&self, name: &str, command: &mut Command) -> Result<()> {
        let log = fs::File::options().create(true).append(true).open(self.options.logs.join(format!("{name}.log")))?;
        command.current_dir(&self.sandbox.home).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        self.processes
            .lock()
            .await
            .insert(name.into(), command.spawn().with_context(|| format!("cannot start {name}"))?);
        Ok(())
    }

    /// Writes a file in the cluster's directory.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.sandbox.home.join(name);
        fs::create_dir_all(path.parent().context("no parent")?)?;
        fs::write(&path, content)?;
        Ok(path)
    }

    pub(crate) fn write_kubeconfig(&self, name: &str, node: Option<&str>, server: SocketAddr) -> Result<PathBuf> {
        let token = node.map_or(self.token.clone(), |node| format!("{node}-{}", self.token));
        self.write(&format!("{name}.kubeconfig"), self.kubeconfig(server, json!({"token": token})).to_string())
    }

    pub fn kubeconfig(&self, server: SocketAddr, user: Value) -> Value {
        let cluster =
            json!({"server": format!("https://{server}"), "certificate-authority": self.sandbox.home.join("ca.crt")});
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        })
    }

    /// A command that talks to this cluster as its administrator, and keeps its files in the cluster's directory.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let (mut command, home) = (Command::new(program.as_ref()), &self.sandbox.home);
        command.env("KUBECONFIG", home.join("admin.kubeconfig")).env("KUBECACHEDIR", home.join("cache"));
        command.envs(["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"].map(|name| (name, home.join("helm"))));
        command
    }

    pub fn kubectl(&self) -> Result<Command> {
        Ok(self.command(Tool::kubernetes().program("kubectl")?))
    }

    pub fn helm(&self) -> Result<Command> {
        Ok(self.command(Tool::helm().program("helm")?))
    }

    /// Runs refgate with arguments that have no spaces in them.
    pub async fn refgate(&self, arguments: &str) -> Result<crate::Output> {
        run(self.command(&self.options.binary).args(arguments.split_whitespace()), b"").await
    }
}

pub(crate) fn minor_version() -> u32 {
    let program = Tool::kubernetes().program("kube-apiserver").expect("the tools are fetched before a cluster starts");
    let version = std::process::Command::new(program).arg("--version").output().expect("it can be run").stdout;
    String::from_utf8_lossy(&version).split('.').nth(1).and_then(|minor| minor.parse().ok()).expect("it prints v1.N.N")
}

/// `None` before Kubernetes 1.32.
pub fn mutating_policy_version() -> Option<&'static str> {
    match minor_version() {
        ..32 => None,
        32 | 33 => Some("v1alpha1"),
        34 | 35 => Some("v1beta1"),
        _ => Some("v1"),
    }
}

async fn create_network(busybox: &Path) -> Result<()> {
    // The first is the source of the kubelets' probes, which must go on when a Pod is cut off from a server.
    let addresses = [GATEWAY.into(), BALANCER.into()]
        .into_iter()
        .chain((0..MOST_SERVERS).map(|index| server_address(index).ip().to_string()));
    let mut commands =
        ["link set lo up", "link add br0 type bridge", "link set br0 address 02:00:00:00:00:01", "link set br0 up"]
            .map(String::from)
            .to_vec();
    commands.extend(
        addresses
            .map(|address| format!("addr add {address}/16 dev br0"))
            .chain([format!("addr add {SERVICE_IP}/32 dev br0")]),
    );
    for command in commands {
        run(Command::new(busybox).arg("ip").args(command.split(' ')), b"").await?.success()?;
    }
    Ok(())
}

/// Returns the CA.
fn write_certificates(home: &Path) -> Result<String> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test cluster");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    // Only the first two are named by address. So probing the third shows that refgate verifies the Service's name.
    let addresses = (0..2).map(|index| server_address(index).ip().to_string());
    let names: Vec<_> =
        ["kubernetes.default.svc", SERVICE_IP, "127.0.0.1"].map(String::from).into_iter().chain(addresses).collect();
    let (key, accounts) = (KeyPair::generate()?, KeyPair::generate()?);
    let certificate = CertificateParams::new(names)?.signed_by(&key, &authority)?;
    let files = [
        ("ca.crt", authority.pem()),
        ("api.crt", certificate.pem()),
        ("api.key", key.serialize_pem()),
        ("sa.key", accounts.serialize_pem()),
        ("sa.pub", accounts.public_key_pem()),
    ];
    files.iter().try_for_each(|(name, pem)| fs::write(home.join(name), pem))?;
    Ok(authority.pem())
}
