//! Keeps the serving certificate and the webhook's `caBundle` in step, without a failed call.
//!
//! The Secret holds the newest certificate and its CA. Each replica first sees to it that the `caBundle` trusts
//! that CA as well as the one that it serves, and switches only when that has been so for a while. Later the old CA
//! is dropped. The same steps cover renewal, a deleted Secret, cert-manager and a certificate of one's own.
//!
//! The webhook's [`password`] is written together with the `caBundle`.
//!
//! Where something else writes the `caBundle`, refgate only reads it, and switches once it trusts the new certificate.

mod issue;
pub mod password;
pub mod pem;

use crate::{
    cluster::{
        self,
        client::retry::Retry,
        write::tls::{Material, TlsObjects},
    },
    telemetry::{METRICS, readiness::Starting},
};
use anyhow::{Context, anyhow};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use parking_lot::RwLock;
use password::Passwords;
use pem::Parsed;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, timeout};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        server::{ClientHello, ResolvesServerCert},
        sign::CertifiedKey,
    },
};
use tracing::{info, warn};

/// For every API server to see a new `caBundle`. They watch it, so this is generous.
const SETTLE: Duration = Duration::from_secs(10);
/// How long after switching the old CA stays, for replicas that are slower to switch.
const OVERLAP: Duration = Duration::from_secs(300);
const RECHECK: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Resolver(RwLock<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

impl Resolver {
    pub fn acceptor(self: &Arc<Self>) -> anyhow::Result<TlsAcceptor> {
        let builder =
            ServerConfig::builder_with_provider(pem::provider().into()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(self.clone());
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}

pub struct Keeper {
    pub objects: TlsObjects,
    pub resolver: Arc<Resolver>,
    pub passwords: Arc<Passwords>,
    /// The name that the API server verifies.
    pub host: String,
    /// Of certificates that refgate makes. `None` where something else writes the Secret.
    pub lifetime: Option<Duration>,
    /// False where something else writes the `caBundle`. Two writers would undo each other's work.
    pub writes_bundle: bool,
}

#[derive(Default)]
struct State {
    serving: Option<(Parsed, Instant)>,
    /// A newer certificate, and since when the `caBundle` has trusted it.
    next: Option<(Material, Instant)>,
}

impl Keeper {
    pub async fn run(self, starting: Starting) {
        let (mut state, mut retry) = (State::default(), Retry::default());
        let mut changes = self.objects.changes().boxed();
        loop {
            let wait = match self.step(&mut state).await {
                Ok(wait) => {
                    retry.reset();
                    wait
                }
                Err(error) => {
                    let lost_a_race = error
                        .downcast_ref::<cluster::Error>()
                        .is_some_and(|error| error.is(http::StatusCode::CONFLICT));
                    if !lost_a_race {
                        warn!(error = format!("{error:#}"), "cannot keep the certificate up to date");
                    }
                    retry.next_delay()
                }
            };
            if state.serving.is_some() {
                starting.done();
            }
            let _ = timeout(wait, changes.next()).await;
        }
    }

    /// Returns how long until the next step is due.
    async fn step(&self, state: &mut State) -> anyhow::Result<Duration> {
        let Some(configuration) =
            self.objects.read_configuration().await.context("reading the webhook configuration")?
        else {
            // Helm creates it after the Deployment, and an uninstall deletes it first.
            info!(name = self.objects.configuration, "the webhook configuration does not exist");
            return Ok(RECHECK);
        };
        let newest = self.newest(&configuration).await;
        // A Secret that cannot be used must not keep a cleared bundle from being repaired.
        let in_use = newest.iter().chain(state.serving.iter().map(|(serving, _)| serving));
        let required: Vec<_> = in_use.flat_map(|parsed| parsed.authorities.clone()).collect();
        let is_settled = |(serving, since): &(Parsed, Instant)| {
            since.elapsed() > OVERLAP && newest.as_ref().is_ok_and(|newest| newest.material == serving.material)
        };
        let published = configuration
            .webhooks
            .iter()
            .flatten()
            .map(|webhook| webhook.client_config.ca_bundle.as_ref().map_or(&[][..], |bundle| &bundle.0));
        let published = Vec::from_iter(published);
        let bundle = pem::bundle(&required, &published, state.serving.as_ref().is_some_and(is_settled));
        let bundle = bundle.filter(|_| self.writes_bundle);
        let webhooks = configuration.webhooks.as_deref().unwrap_or_default();
        let password = self.passwords.choose(webhooks)?;
        let addresses = Vec::from_iter(webhooks.iter().map(|webhook| password::correction(webhook, &password)));
        if bundle.is_some() || addresses.iter().any(Option::is_some) {
            let has_bundle = bundle.is_some();
            let written = self.objects.write_clients(&configuration, bundle, addresses).await;
            written.context("writing the caBundle and the path")?;
            info!("updated the webhook configuration");
            state.next.take_if(|_| has_bundle);
        }
        self.passwords.adopt(&password);
        let newest = newest?;
        let renewal = self.lifetime.map_or(RECHECK, |_| newest.renewal_in(Timestamp::now()).min(RECHECK));
        if let Some((serving, _)) = &state.serving {
            if serving.material == newest.material {
                return Ok(renewal);
            }
            // A bundle that trusts neither gives no reason to wait, and one that trusts only the new one cannot wait.
            let is_trusted =
                |parsed: &Parsed| self.writes_bundle || published.iter().all(|bundle| parsed.is_trusted_by(bundle));
            let can_wait = serving.not_after > Timestamp::now() && is_trusted(serving);
            if can_wait && !is_trusted(&newest) {
                warn!(
                    secret = self.objects.secret,
                    "the caBundle does not trust the new certificate, so the old one is still served"
                );
                state.next = None;
                return Ok(RECHECK);
            }
            state.next.take_if(|(next, _)| *next != newest.material);
            let (_, since) = state.next.get_or_insert_with(|| (newest.material.clone(), Instant::now()));
            if since.elapsed() < SETTLE && can_wait {
                return Ok(SETTLE.saturating_sub(since.elapsed()));
            }
        }
        *self.resolver.0.write() = Some(newest.key.clone());
        METRICS.certificate_expiry.set(newest.not_after.as_second());
        info!(expires = %newest.not_after, "serving a new certificate");
        *state = State { serving: Some((newest, Instant::now())), next: None };
        Ok(renewal)
    }

    /// The Secret's certificate, made or renewed first if that is refgate's job.
    async fn newest(&self, owner: &MutatingWebhookConfiguration) -> anyhow::Result<Parsed> {
        let name = &self.objects.secret;
        let stored = self.objects.read_secret().await.with_context(|| format!("reading Secret {name}"))?;
        let parsed = stored
            .as_ref()
            .ok_or_else(|| anyhow!("it does not exist"))
            .and_then(|stored| Parsed::new(stored.material.clone(), &self.host));
        let Some(lifetime) = self.lifetime else { return parsed.with_context(|| format!("cannot use Secret {name}")) };
        let why = match parsed {
            Ok(parsed) if parsed.authorities.is_empty() => "it has no ca.crt".into(),
            Ok(parsed) if parsed.renewal_in(Timestamp::now()).is_zero() => "it is due for renewal".into(),
            Ok(parsed) => return Ok(parsed),
            Err(error) => format!("{error:#}"),
        };
        let material = issue::issue(&self.host, Timestamp::now(), lifetime)?;
        self.objects
            .write_secret(material.clone(), stored.as_ref(), owner)
            .await
            .with_context(|| format!("writing Secret {name}"))?;
        info!(secret = name, why, "made a new certificate");
        Parsed::new(material, &self.host)
    }
}
