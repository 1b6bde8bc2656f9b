//! Which API servers there are, and which of them a check must wait for.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{JSON, Path},
            watch,
        },
        servers::cache::Server,
    },
    telemetry::{METRICS, readiness::Starting},
};
use futures::{StreamExt, future::join_all};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Config;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;
use tracing::{info, warn};

const PING_EVERY: Duration = Duration::from_secs(2);
const PING_DEADLINE: Duration = Duration::from_secs(3);

pub struct Servers {
    config: Config,
    leave_out_after: Duration,
    service: Arc<Server>,
    /// `None` until the EndpointSlice has been read.
    direct: Mutex<Option<Vec<Arc<Server>>>>,
    progress: tokio::sync::watch::Sender<u64>,
}

impl Servers {
    pub fn new(config: Config, api: Api, leave_out_after: Duration) -> Self {
        let progress = tokio::sync::watch::Sender::default();
        let name = config.cluster_url.authority().map(ToString::to_string).unwrap_or_default();
        Self {
            service: Server::new(name, api, false, progress.clone()),
            config,
            leave_out_after,
            direct: Mutex::default(),
            progress,
        }
    }

    /// Changes whenever a check that was waiting for a cache might now pass.
    pub fn progress(&self) -> tokio::sync::watch::Receiver<u64> {
        self.progress.subscribe()
    }

    pub fn listed(&self) -> Vec<Arc<Server>> {
        self.direct.lock().clone().unwrap_or_default()
    }

    /// The servers to wait for, or `None` while they are not known.
    pub fn to_probe(&self) -> Option<Vec<Arc<Server>>> {
        let mut servers = self.direct.lock().clone()?;
        servers.retain(|server| !self.is_left_out(server));
        Some(if servers.is_empty() { vec![self.service.clone()] } else { servers })
    }

    pub fn is_left_out(&self, server: &Server) -> bool {
        server.health.lock().is_left_out(self.leave_out_after)
    }

    /// For a command that runs once. Where this fails, checks go through the configured address.
    pub async fn discover(&self, api: &Api) -> Result<(), Error> {
        let slices = list_endpoint_slices(api, "default", "kubernetes").await;
        self.update(slices.as_deref().unwrap_or_default());
        join_all(self.listed().iter().map(|server| server.ping(PING_DEADLINE))).await;
        slices.map(drop)
    }

    /// Follows the EndpointSlice and each server's health, for ever.
    pub async fn run(self: Arc<Self>, api: Api, starting: Starting) {
        let follow = async {
            let mut slices = pin!(endpoint_slices(&api, "default", "kubernetes"));
            while let Some(slices) = slices.next().await {
                self.update(&slices);
            }
        };
        tokio::join!(follow, self.monitor(starting));
    }

    fn update(&self, slices: &[EndpointSlice]) {
        // Without verification, credentials would go to whatever has that address on this machine's network.
        let addresses: BTreeSet<SocketAddr> =
            slices.iter().filter(|_| !self.config.accept_invalid_certs).flat_map(addresses).collect();
        let known = self.listed();
        let server = |address: &SocketAddr| {
            let name = address.to_string();
            if let Some(server) = known.iter().find(|server| server.name == name) {
                return Some(server.clone());
            }
            let mut config = self.config.clone();
            config.cluster_url = format!("https://{name}").parse().ok()?;
            config.tls_server_name = Some("kubernetes.default.svc".into());
            let api =
                Api::connect(config).inspect_err(|error| warn!(server = name, %error, "cannot make a client")).ok()?;
            info!(server = name, "an API server has joined");
            Some(Server::new(name, api, true, self.progress.clone()))
        };
        let mut servers: Vec<_> = addresses.iter().filter_map(server).collect();
        servers.iter().for_each(|server| server.health.lock().note_listed(true));
        // Kubelets go on using a server that drains, so it stays until `forget_gone` finds that it has stopped.
        for old in &known {
            if servers.iter().all(|server| server.name != old.name) {
                old.health.lock().note_listed(false);
                servers.push(old.clone());
            }
        }
        *self.direct.lock() = Some(servers);
        self.progress.send_modify(|count| *count += 1);
    }

    fn forget_gone(&self) {
        let mut direct = self.direct.lock();
        for gone in
            direct.iter_mut().flat_map(|servers| servers.extract_if(.., |server| server.health.lock().has_gone()))
        {
            info!(server = gone.name, "an API server has left");
            self.progress.send_modify(|count| *count += 1);
        }
    }

    /// Pings every server. `worked_at` is the end of the last round, if the API could be reached in that.
    async fn ping_all(&self, worked_at: &mut Option<Instant>) -> BTreeMap<String, Error> {
        let servers = self.listed();
        let pings = join_all(servers.iter().map(|server| server.ping(PING_DEADLINE))).await;
        let works = pings.iter().any(Result::is_ok) || self.service.ping(PING_DEADLINE).await.is_ok();
        if let Some(before) = std::mem::replace(worked_at, works.then(Instant::now)).filter(|_| works) {
            // A longer round means that this process was paused.
            let time = before.elapsed().min(PING_EVERY + PING_DEADLINE);
            servers.iter().for_each(|server| server.health.lock().note_network_worked(time));
        }
        servers.iter().zip(pings).filter_map(|(server, ping)| Some((server.name.clone(), ping.err()?))).collect()
    }

    async fn monitor(&self, starting: Starting) {
        let mut reported: Option<(BTreeSet<String>, bool)> = None;
        let mut labels: Vec<[(&str, String); 1]> = Vec::new();
        let (mut progress, mut worked_at) = (self.progress(), None);
        while self.direct.lock().is_none() {
            let _ = progress.changed().await;
        }
        loop {
            let failures = self.ping_all(&mut worked_at).await;
            self.forget_gone();
            let servers = self.listed();
            let left_out: BTreeSet<_> =
                servers.iter().filter(|server| self.is_left_out(server)).map(|server| server.name.clone()).collect();
            let coverage = (left_out.clone(), left_out.len() == servers.len());
            if reported.as_ref() != Some(&coverage) {
                report(servers.len(), &failures, &coverage);
                self.progress.send_modify(|count| *count += 1);
            }
            METRICS.coverage_reduced.set(i64::from(!left_out.is_empty() || coverage.1));
            reported = Some(coverage);

            let current: Vec<_> = servers.iter().map(|server| [("server", server.name.clone())]).collect();
            for gone in labels.iter().filter(|label| !current.contains(label)) {
                METRICS.server_lag.remove(gone);
                METRICS.server_reachable.remove(gone);
            }
            for (server, label) in servers.iter().zip(&current) {
                METRICS.server_lag.get_or_create(label).set(server.lag().as_secs_f64());
                METRICS.server_reachable.get_or_create(label).set((!server.health.lock().is_silent()).into());
            }
            labels = current;
            // A new replica that took traffic any sooner would hold Pods for a server that the others have left out.
            if servers.iter().all(|server| self.is_left_out(server) || server.health.lock().has_answered) {
                starting.done();
            }
            tokio::time::sleep(PING_EVERY).await;
        }
    }
}

fn report(servers: usize, failures: &BTreeMap<String, Error>, (left_out, none_direct): &(BTreeSet<String>, bool)) {
    for server in left_out {
        let error = failures.get(server).map(ToString::to_string);
        warn!(server, error, "reduced coverage: this API server is left out until it answers again");
    }
    if *none_direct {
        warn!("reduced coverage: no API server can be reached at its own address, so probes go through the Service");
    } else if left_out.is_empty() {
        info!(servers, "probing every API server");
    }
}

fn selector(service: &str) -> String {
    format!("kubernetes.io/service-name={service}")
}

pub async fn list_endpoint_slices(api: &Api, namespace: &str, service: &str) -> Result<Vec<EndpointSlice>, Error> {
    let path = Path::new("/apis/discovery.k8s.io/v1", Some(namespace), "endpointslices");
    api.list("list_endpoints", path.query("labelSelector", selector(service)), JSON, Some).await
}

/// A Service's EndpointSlices, again after each change.
pub fn endpoint_slices(
    api: &Api,
    namespace: &str,
    service: &str,
) -> impl futures::Stream<Item = Vec<EndpointSlice>> + use<> {
    watch::snapshots(kube::Api::namespaced(api.client(), namespace), watch::config().labels(&selector(service)))
}

/// The names of the Pods that are ready behind a Service.
pub fn ready_pods(slices: &[EndpointSlice]) -> Vec<String> {
    let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
    let ready = endpoints
        .filter(|endpoint| endpoint.conditions.as_ref().is_none_or(|conditions| conditions.ready != Some(false)));
    Vec::from_iter(ready.filter_map(|endpoint| endpoint.target_ref.as_ref()?.name.clone()).collect::<BTreeSet<_>>())
}

fn addresses(slice: &EndpointSlice) -> Vec<SocketAddr> {
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok()).unwrap_or(443);
    let ips = slice.endpoints.iter().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
    ips.map(|ip| SocketAddr::new(ip, port)).collect()
}
