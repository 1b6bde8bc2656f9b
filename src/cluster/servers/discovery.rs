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
use std::{collections::BTreeSet, net::SocketAddr, pin::pin, sync::Arc, time::Duration};
use tracing::{info, warn};

/// A dead server leaves the EndpointSlice within 25 s, so one that is silent for longer is cut off from us alone.
pub const LEAVE_OUT_AFTER: Duration = Duration::from_secs(30);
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
        server.silent_for().is_some_and(|silent| silent >= self.leave_out_after)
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
        let servers: Vec<_> = addresses.iter().filter_map(server).collect();
        for gone in known.iter().filter(|old| !servers.iter().any(|server| server.name == old.name)) {
            info!(server = gone.name, "an API server has left");
        }
        *self.direct.lock() = Some(servers);
        self.progress.send_modify(|count| *count += 1);
    }

    async fn monitor(&self, starting: Starting) {
        let mut reported: Option<(BTreeSet<String>, bool)> = None;
        let mut labels: Vec<[(&str, String); 1]> = Vec::new();
        loop {
            let Some(servers) = self.direct.lock().clone() else {
                let _ = self.progress().changed().await;
                continue;
            };
            let pings = join_all(servers.iter().map(|server| server.ping(PING_DEADLINE))).await;
            let left_out: BTreeSet<_> =
                servers.iter().filter(|server| self.is_left_out(server)).map(|server| server.name.clone()).collect();
            let coverage = (left_out.clone(), left_out.len() == servers.len());
            if reported.as_ref() != Some(&coverage) {
                report(&servers, &pings, &coverage);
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
                METRICS.server_reachable.get_or_create(label).set(server.silent_for().is_none().into());
            }
            labels = current;
            // A new replica that took traffic any sooner would hold Pods for a server that the others have left out.
            if servers.iter().all(|server| server.has_answered() || self.is_left_out(server)) {
                starting.done();
            }
            tokio::time::sleep(PING_EVERY).await;
        }
    }
}

fn report(servers: &[Arc<Server>], pings: &[Result<(), Error>], (left_out, none_direct): &(BTreeSet<String>, bool)) {
    for (server, ping) in servers.iter().zip(pings).filter(|(server, _)| left_out.contains(&server.name)) {
        let error = ping.as_ref().err().map(ToString::to_string);
        warn!(server = server.name, error, "reduced coverage: this API server is left out until it answers again");
    }
    if *none_direct {
        warn!("reduced coverage: no API server can be reached at its own address, so probes go through the Service");
    } else if left_out.is_empty() {
        info!(servers = servers.len(), "probing every API server");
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
