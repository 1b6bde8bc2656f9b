//! Opens connections until one is held to each API server, where they share an address.
//!
//! Each connection is a [`Server`] of its own, with its own cache positions, and is dropped when it ends. So no server
//! is ever trusted with the position of another.

use crate::cluster::{
    Error,
    client::link::{Entrance, Link},
    servers::{
        cache::Server,
        coverage::PAUSE,
        discovery::{FoundServer, Servers},
        identity,
    },
};
use kube::client::ConfigExt;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::rustls::ClientConfig;
use tracing::{debug, info, warn};

/// A balancer can hand a connection to a server that has stopped answering.
const CONNECT_DEADLINE: Duration = Duration::from_secs(1);

/// What one new connection came to.
enum Attempt {
    Another(Link),
    Known,
    /// Requests over it go to several servers.
    Unsteady,
}

impl Servers {
    /// Runs until `is_enough`, which is asked between connections.
    pub(super) async fn search(&self, is_enough: impl Fn(&Self) -> bool) {
        let (mut last, mut turn, mut tls, mut complaint) = (None::<Instant>, 0, None, None);
        while !is_enough(self) {
            let began = Instant::now();
            let is_due = self
                .edit(|state, census| state.search.is_due(census, last.map_or(Duration::MAX, |last| last.elapsed())));
            let mut is_answered = false;
            if is_due {
                let entrances = self.entrances();
                let entrance = &entrances[turn % entrances.len()];
                last = Some(began);
                turn += 1;
                let attempt = self.attempt(entrance, &mut tls).await;
                is_answered = !attempt.as_ref().is_err_and(Error::is_unanswered);
                if let Some(why) = self.take(entrance, attempt).filter(|why| complaint.as_ref() != Some(why)) {
                    warn!(address = entrance.name(), why, "cannot tell which API server a connection leads to");
                    complaint = Some(why);
                }
            }
            self.publish();
            sleep(PAUSE.saturating_sub(began.elapsed())).await;
            if is_answered || self.network_works() {
                self.edit(|state, census| state.search.spend(census, began.elapsed().min(2 * CONNECT_DEADLINE)));
            }
        }
    }

    async fn attempt(&self, entrance: &Entrance, tls: &mut Option<ClientConfig>) -> Result<Attempt, Error> {
        // Making it can run a credential plugin, so it is kept until a connection fails, as when the CA has changed.
        let config = tls
            .take()
            .map_or_else(|| self.config.rustls_client_config(), Ok)
            .map_err(|_| Error::Unreachable("no TLS configuration".into()))?;
        let link =
            timeout(CONNECT_DEADLINE, Link::open(entrance, config.clone())).await.map_err(|_| Error::TimedOut)?;
        let link = link.map_err(|error| Error::unreachable(&*error))?;
        *tls = Some(config);
        let new = self.service.api.over(link.clone());
        let known = self.edit(|state, _| Vec::from_iter(state.found.iter().map(|found| found.server.api.clone())));
        Ok(if !identity::is_another(&new, &known).await? {
            Attempt::Known
        } else if self.edit(|state, _| state.shared.as_ref() == Some(entrance)) || identity::is_steady(&new).await? {
            Attempt::Another(link)
        } else {
            Attempt::Unsteady
        })
    }

    /// Returns what stands in the way, if it is not about to pass.
    fn take(&self, entrance: &Entrance, attempt: Result<Attempt, Error>) -> Option<String> {
        self.edit(|state, census| {
            state.search.note_connection();
            match attempt {
                Ok(Attempt::Known) => None,
                Ok(Attempt::Another(link)) => {
                    if state.found.iter().any(|found| found.entrance == *entrance) {
                        state.shared = Some(entrance.clone());
                    }
                    let mut names = (1..).map(|number| format!("{}#{number}", entrance.name()));
                    let name = names.find(|name| state.found.iter().all(|found| found.server.name != *name))?;
                    info!(server = name, "holding a connection to another API server");
                    let server = Server::new(name, self.service.api.over(link), true, self.progress.clone());
                    state.found.push(FoundServer { entrance: entrance.clone(), server });
                    None
                }
                Ok(Attempt::Unsteady) => {
                    state.found.retain(|found| found.entrance != *entrance);
                    state.search.give_up(census);
                    Some("requests on one connection reach several servers, as through a proxy that ends TLS".into())
                }
                Err(error) if error.is(http::StatusCode::FORBIDDEN) || matches!(error, Error::NotServed) => {
                    // A server that is starting refuses everyone for a moment, so only a command takes this as final.
                    if self.leave_out_after.is_zero() {
                        state.search.give_up(census);
                    }
                    Some(format!("/metrics/slis cannot be read: {error}"))
                }
                Err(error) => {
                    debug!(address = entrance.name(), %error, "a connection to an API server failed");
                    None
                }
            }
        })
    }
}
