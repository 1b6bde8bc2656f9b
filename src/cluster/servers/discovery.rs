//! Which API servers there are, and which of them a check must wait for.

use crate::{
    cluster::{
        Api, Error,
        client::link::Entrance,
        servers::{
            addresses,
            cache::Server,
            coverage::{Census, Search},
            identity,
            leases::{self, Leases, News},
        },
    },
    model::verdict::evidence::Coverage,
    telemetry::{METRICS, readiness::Starting},
};
use futures::{StreamExt, future::join_all};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Config;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};
use tokio::{sync::watch, time::Instant};
use tracing::{info, warn};

const PING_EVERY: Duration = Duration::from_secs(2);
const PING_DEADLINE: Duration = Duration::from_secs(3);
/// Every API server's certificate has this name, and few have their own address.
const SERVICE_NAME: &str = "kubernetes.default.svc";

pub struct Servers {
    pub(super) config: Config,
    pub(super) leave_out_after: Duration,
    /// The address that everything else is sent to. It may lead to any server.
    pub(super) service: Arc<Server>,
    state: Mutex<KnownServers>,
    pub(super) progress: watch::Sender<u64>,
}

#[derive(Default)]
pub(super) struct KnownServers {
    /// One for each address. `None` until the EndpointSlice has been read.
    listed: Option<Vec<FoundServer>>,
    /// `None` until they have been read, or refused.
    leases: Option<Leases>,
    /// The servers that are connected and still serve, although their Leases have lapsed.
    draining: usize,
    /// One for each connection that the search holds.
    pub found: Vec<FoundServer>,
    /// An address at which two servers were found.
    pub shared: Option<Entrance>,
    pub search: Search,
    /// The names of the servers to probe and the coverage, as they were last made known.
    published: Option<(Vec<String>, Coverage)>,
}

#[derive(Clone)]
pub(super) struct FoundServer {
    pub entrance: Entrance,
    pub server: Arc<Server>,
}

impl Servers {
    pub fn new(config: Config, api: Api, leave_out_after: Duration) -> Self {
        let progress = watch::Sender::default();
        let service = Server::new(own_entrance(&config).name(), api, false, progress.clone());
        Self { service, config, leave_out_after, state: Mutex::default(), progress }
    }

    /// Changes whenever a check that was waiting for a cache might now pass.
    pub fn progress(&self) -> watch::Receiver<u64> {
        self.progress.subscribe()
    }

    pub fn listed(&self) -> Vec<Arc<Server>> {
        self.state.lock().listed.iter().flatten().map(|listed| listed.server.clone()).collect()
    }

    pub fn is_left_out(&self, server: &Server) -> bool {
        server.health.lock().is_left_out(self.leave_out_after)
    }

    /// The servers to wait for, and whether those are all that there are. `None` while they are not known.
    pub fn to_probe(&self) -> Option<(Vec<Arc<Server>>, Coverage)> {
        self.edit(|state, census| {
            state.listed.as_ref().and(state.leases.as_ref())?;
            let mut servers = Vec::from_iter(state.found.iter().map(|found| found.server.clone()));
            if census.is_direct() || census.missing() > 0 {
                servers.extend(self.usable(state).map(|listed| listed.server.clone()));
                servers.extend((census.addresses == 0).then(|| self.service.clone()));
            }
            Some((servers, state.search.coverage(census)))
        })
    }

    /// Every look at the state goes through here, so that none can count a connection that has ended.
    pub(super) fn edit<T>(&self, edit: impl FnOnce(&mut KnownServers, &Census) -> T) -> T {
        let state = &mut *self.state.lock();
        state.found.retain(|found| found.server.api.is_open());
        let addresses = self.usable(state).count();
        let is_in_use =
            |shared: &Entrance| addresses == 0 || self.usable(state).any(|listed| listed.entrance == *shared);
        let census = Census {
            servers: state.leases.as_ref().and_then(Leases::live).map(|live| live + state.draining),
            addresses,
            left_out: state.listed.as_ref().map_or(0, Vec::len) - addresses,
            found: state.found.len(),
            is_shared: state.shared.as_ref().is_some_and(is_in_use),
        };
        if census.is_direct() {
            state.found.clear();
        }
        state.listed.iter().flatten().for_each(|listed| listed.server.set_direct(census.is_direct()));
        edit(state, &census)
    }

    fn usable<'a>(&'a self, state: &'a KnownServers) -> impl Iterator<Item = &'a FoundServer> {
        state.listed.iter().flatten().filter(|listed| !self.is_left_out(&listed.server))
    }

    /// Where to look for servers. It is never empty.
    pub(super) fn entrances(&self) -> Vec<Entrance> {
        let listed = Vec::from_iter(self.usable(&self.state.lock()).map(|listed| listed.entrance.clone()));
        if listed.is_empty() { vec![own_entrance(&self.config)] } else { listed }
    }

    pub(super) fn network_works(&self) -> bool {
        let answers = |server: &Arc<Server>| {
            let health = server.health.lock();
            health.has_answered && !health.is_silent()
        };
        self.listed().iter().chain([&self.service]).any(answers)
    }

    /// For a command that runs once. Where this fails, checks go through the configured address.
    pub async fn discover(&self) {
        let api = &self.service.api;
        let (slices, leases) =
            tokio::join!(addresses::list_endpoint_slices(api, "default", "kubernetes"), leases::list(api));
        self.update(&slices.unwrap_or_default());
        self.count(leases);
        self.ping_all(&mut None).await;
        // A connection of refgate's own would go past the proxy.
        if self.config.proxy_url.is_none() && self.edit(|_, census| census.servers.is_some()) {
            let search = self.search(|servers| !servers.is_searching());
            let _ = tokio::time::timeout(2 * PING_DEADLINE, search).await;
        }
        self.edit(|state, census| state.search.give_up(census));
    }

    fn is_searching(&self) -> bool {
        self.to_probe().is_none_or(|(_, coverage)| coverage == Coverage::Searching)
    }

    /// Follows the servers and the health of each, for ever.
    pub async fn run(self: Arc<Self>, starting: Starting) {
        let api = &self.service.api;
        let slices =
            addresses::endpoint_slices(api, "default", "kubernetes").map(|slices| self.update(&slices)).count();
        let leases = leases::watch(api).map(|news| self.count(news)).count();
        let afterwards = async {
            let _ = self.progress().wait_for(|_| self.to_probe().is_some()).await;
            tokio::join!(
                self.monitor(),
                self.search(|servers| {
                    servers.become_ready(&starting);
                    false
                })
            );
        };
        tokio::join!(slices, leases, afterwards);
    }

    /// A new replica that took traffic any sooner would hold Pods for a server that the others have left out.
    fn become_ready(&self, starting: &Starting) {
        let is_judged = |server: &Arc<Server>| self.is_left_out(server) || server.health.lock().has_answered;
        if self.listed().iter().all(is_judged) && !self.is_searching() {
            starting.done();
        }
    }

    fn count(&self, news: News) {
        let mut state = self.state.lock();
        if let News::Refused(error) = &news
            && state.leases.as_ref().is_none_or(|leases| leases.live().is_some())
        {
            warn!(%error, "cannot read the API servers' identity Leases");
        }
        if state.leases.get_or_insert_default().take(news, self.service.api.clock.now()) {
            state.search.start_afresh();
            // The new server may have taken over an address.
            state.listed.iter().flatten().for_each(|listed| listed.server.forget_positions());
        }
        drop(state);
        self.publish();
    }

    fn update(&self, slices: &[EndpointSlice]) {
        // Without verification, credentials would go to whatever has that address on this machine's network.
        let addresses: BTreeSet<SocketAddr> =
            slices.iter().filter(|_| !self.config.accept_invalid_certs).flat_map(addresses::of).collect();
        let known = self.state.lock().listed.clone().unwrap_or_default();
        let server = |address: &SocketAddr| {
            let name = address.to_string();
            if let Some(known) = known.iter().find(|known| known.server.name == name) {
                return Some(known.clone());
            }
            let entrance =
                Entrance { url: format!("https://{name}").parse().ok()?, tls_name: Some(SERVICE_NAME.into()) };
            let mut config = self.config.clone();
            config.cluster_url = entrance.url.clone();
            config.tls_server_name = entrance.tls_name.clone();
            let api = self
                .service
                .api
                .connect_too(config)
                .inspect_err(|error| warn!(server = name, %error, "cannot make a client"))
                .ok()?;
            info!(server = name, "an API server has joined");
            Some(FoundServer { entrance, server: Server::new(name, api, false, self.progress.clone()) })
        };
        let mut listed: Vec<_> = addresses.iter().filter_map(server).collect();
        for listed in &listed {
            listed.server.health.lock().note_listed(true);
        }
        // Kubelets go on using a server that drains, so it stays until `forget_gone` finds that it has stopped.
        for old in known {
            if listed.iter().all(|listed| listed.entrance != old.entrance) {
                old.server.health.lock().note_listed(false);
                listed.push(old);
            }
        }
        self.state.lock().listed = Some(listed);
        self.publish();
    }

    fn forget_gone(&self) {
        let mut state = self.state.lock();
        let has_gone = |listed: &mut FoundServer| listed.server.health.lock().has_gone();
        for gone in state.listed.iter_mut().flat_map(|listed| listed.extract_if(.., has_gone)) {
            info!(server = gone.server.name, "an API server has left");
        }
    }

    /// Pings every address. `worked_at` is the end of the last round, if the API could be reached in that.
    async fn ping_all(&self, worked_at: &mut Option<Instant>) -> BTreeMap<String, Error> {
        let servers = self.listed();
        let pings = join_all(servers.iter().map(|server| server.ping(PING_DEADLINE))).await;
        let works = pings.iter().any(Result::is_ok) || self.service.ping(PING_DEADLINE).await.is_ok();
        if let Some(before) = std::mem::replace(worked_at, works.then(Instant::now)).filter(|_| works) {
            // A longer round means that this process was paused.
            let time = before.elapsed().min(PING_EVERY + PING_DEADLINE);
            for server in &servers {
                server.health.lock().note_network_worked(time);
            }
        }
        servers.iter().zip(pings).filter_map(|(server, ping)| Some((server.name.clone(), ping.err()?))).collect()
    }

    /// A server that drains, or has lost etcd, has a connection and no Lease. It must not stand in for the one that
    /// replaces it. And it is waited for no longer than one that has left the EndpointSlice.
    async fn count_draining(&self) {
        let (without_lease, found) = self.edit(|state, _| {
            let (live, lapsed) = state.leases.as_ref().map_or((None, 0), |leases| (leases.live(), leases.lapsed()));
            (lapsed.max(live.map_or(0, |live| state.found.len().saturating_sub(live))), state.found.clone())
        });
        let mut draining = 0;
        for FoundServer { server, .. } in found {
            let is_draining = without_lease > 0 && identity::is_draining(&server.api).await;
            server.health.lock().note_listed(!is_draining);
            draining += usize::from(is_draining);
        }
        let mut state = self.state.lock();
        let gone = state.found.extract_if(.., |found| found.server.health.lock().has_gone()).count();
        state.draining = draining.min(without_lease).saturating_sub(gone);
    }

    async fn monitor(&self) {
        let (mut left_out, mut worked_at) = (BTreeSet::new(), None);
        loop {
            let failures = self.ping_all(&mut worked_at).await;
            self.forget_gone();
            self.count_draining().await;
            let servers = self.listed();
            let names = servers.iter().filter(|server| self.is_left_out(server)).map(|server| server.name.clone());
            let before = std::mem::replace(&mut left_out, names.collect());
            for server in left_out.difference(&before) {
                let error = failures.get(server).map(ToString::to_string);
                warn!(server, error, "reduced coverage: this API server is left out until it answers again");
            }
            if left_out.len() == servers.len() && left_out != before && !left_out.is_empty() {
                warn!("no API server can be reached at its own address, so probes go through the Service");
            }
            self.publish();
            tokio::time::sleep(PING_EVERY).await;
        }
    }

    /// Sets the metrics. If the servers to probe have changed, it also says so, and wakes the Pods that wait for one.
    pub(super) fn publish(&self) {
        let Some((probed, coverage)) = self.to_probe() else { return };
        let current = (Vec::from_iter(probed.iter().map(|server| server.name.clone())), coverage);
        let (before, census, shown) = self.edit(|state, census| {
            let shown = state.listed.iter().flatten().chain(&state.found).map(|found| found.server.clone());
            let shown = Vec::from_iter(shown);
            (state.published.replace(current.clone()), *census, shown)
        });
        METRICS.server_lag.clear();
        METRICS.server_reachable.clear();
        for server in shown {
            let label = [("server", server.name.clone())];
            METRICS.server_lag.get_or_create(&label).set(server.lag().as_secs_f64());
            METRICS.server_reachable.get_or_create(&label).set((!server.health.lock().is_silent()).into());
        }
        let (servers, covered) = (census.servers.unwrap_or(0), census.covered());
        METRICS.servers.get_or_create(&[("state", "live")]).set(servers as i64);
        METRICS.servers.get_or_create(&[("state", "covered")]).set(covered as i64);
        METRICS.coverage_reduced.set((coverage == Coverage::Partial).into());
        if before.as_ref() == Some(&current) {
            return;
        }
        self.progress.send_modify(|count| *count += 1);
        match coverage {
            _ if before.is_some_and(|(_, before)| before == coverage) => {}
            Coverage::Full => info!(servers, "probing every API server"),
            Coverage::Searching => info!(servers, covered, "looking for the other API servers"),
            Coverage::Partial => warn!(servers, covered, "reduced coverage: some API server may not be probed"),
        }
    }
}

fn own_entrance(config: &Config) -> Entrance {
    Entrance { url: config.cluster_url.clone(), tls_name: config.tls_server_name.clone() }
}
