//! `refgate serve`: wires the webhook, the controller and the certificate together, and shuts them down in order.

use crate::{
    certificates::{Keeper, Resolver, password::Passwords},
    cli::leave,
    cluster::{
        Api,
        follow::ledger::Ledger,
        servers::{discovery::Servers, health::LEAVE_OUT_AFTER},
        vitals::Vitals,
        write::{
            audit::{self, AuditLog},
            tls::TlsObjects,
        },
    },
    controller::Controller,
    listen,
    model::needs::policy::{StaleNodeAction, parse_duration},
    settings::Settings,
    telemetry::{METRICS, logs, readiness::Readiness},
    webhook::{self, Admission, Auditor},
};
use anyhow::{Context, bail};
use futures::{FutureExt, future::FusedFuture};
use http::{StatusCode, header};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tracing::info;
use warp::{Filter, Reply, filters::BoxedFilter, reply::Response};

#[derive(clap::Args)]
pub struct Options {
    /// Port of the webhook (HTTPS)
    #[arg(long, default_value_t = 9443)]
    port: u16,
    /// Port of /livez, /readyz and /metrics (HTTP)
    #[arg(long, default_value_t = 8080, value_name = "PORT")]
    metrics_port: u16,
    /// Address to listen on [default: every address]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Name of refgate's Service and of its MutatingWebhookConfiguration
    #[arg(long, default_value = "refgate")]
    name: String,
    /// Name of this replica's Pod
    #[arg(
        long,
        env = "POD_NAME",
        default_value = "",
        hide_default_value = true,
        hide_env_values = true,
        value_name = "NAME"
    )]
    pod_name: String,
    /// How long the webhook may spend confirming; with 0 it gates without calling the API
    #[arg(long, default_value = "250ms", value_parser = parse_duration, value_name = "DURATION")]
    budget: Duration,
    #[command(flatten)]
    settings: Settings,
    /// Serve the certificate in this Secret, which something else writes [default: make one, in NAME-tls]
    #[arg(long, value_name = "SECRET")]
    tls_secret: Option<String>,
    /// With --tls-secret: only read the webhook's caBundle, which something else writes
    #[arg(long, requires = "tls_secret")]
    keep_ca_bundle: bool,
    /// Host name that the certificate is for [default: NAME.NAMESPACE.svc]
    #[arg(long, value_name = "HOST")]
    tls_host: Option<String>,
    /// Lifetime of the certificates that refgate makes
    #[arg(long, default_value = "2160h", value_parser = parse_duration, value_name = "DURATION")]
    tls_lifetime: Duration,
    /// How long to keep answering after SIGTERM, while traffic moves to other replicas
    #[arg(long, default_value = "5s", value_parser = parse_duration, value_name = "DURATION")]
    shutdown_delay: Duration,
    /// How often some held Pods are checked although nothing woke them. Tests turn it off, to see a lost wake-up
    #[arg(long, default_value = "30s", value_parser = parse_duration, hide = true)]
    resync: Duration,
    /// Up to this many namespaces get watches of their own. Tests lower it, to see the change to cluster-wide watches
    #[arg(long, default_value_t = 32, hide = true)]
    most_watched: usize,
    #[arg(long, default_value = "text", value_name = "FORMAT")]
    /// Format of the logs
    log_format: logs::LogFormat,
    /// error, warn, info, debug or trace
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: tracing::Level,
}

pub async fn run(options: Options, config: kube::Config) -> anyhow::Result<()> {
    if options.budget > Duration::from_secs(25) {
        bail!("--budget must be 25s or less: an API server waits for a webhook for 30s at most");
    }
    if options.tls_lifetime < Duration::from_secs(45) {
        bail!("--tls-lifetime must be 45s or more, to leave time for a renewal");
    }
    logs::init(options.log_format, options.log_level);
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    let webhook_listener = bind(options.address, options.port).await?;
    let metrics_listener = bind(options.address, options.metrics_port).await?;
    let namespace = config.default_namespace.clone();
    info!(version = env!("CARGO_PKG_VERSION"), namespace, port = options.port, "starting");

    let api = Api::connect(config.clone()).context("cannot make an API client")?;
    let job_hold = options.settings.job_hold;
    let listed = options.settings.namespaces.clone();
    let checker = Arc::new(options.settings.checker(api.clone(), Servers::new(config, api.clone(), LEAVE_OUT_AFTER)));
    let readiness = Arc::<Readiness>::default();
    let resolver = Arc::<Resolver>::default();
    let [for_certificate, for_servers, for_controller] =
        ["the certificate", "the API servers", "the namespaces, and the held Pods and Jobs"]
            .map(|part| readiness.wait_for(part));

    let vitals = Arc::new(Vitals::new(api.clone(), namespace.clone(), listed.is_empty(), readiness.clone()));
    let passwords = Arc::<Passwords>::default();

    let mut parts = JoinSet::new();
    let keeper = Keeper {
        host: options.tls_host.unwrap_or_else(|| format!("{}.{namespace}.svc", options.name)),
        lifetime: options.tls_secret.is_none().then_some(options.tls_lifetime),
        objects: TlsObjects {
            api: api.clone(),
            namespace: namespace.clone(),
            secret: options.tls_secret.unwrap_or_else(|| format!("{}-tls", options.name)),
            configuration: options.name.clone(),
        },
        resolver: resolver.clone(),
        passwords: passwords.clone(),
        writes_bundle: !options.keep_ca_bundle,
    };
    parts.spawn(keeper.run(for_certificate));
    parts.spawn(checker.servers.clone().run(for_servers));
    parts.spawn(checker.namespaces.clone().run(namespace.clone(), options.most_watched));
    let (notify, notices) = mpsc::channel(256);
    parts.spawn(checker.clone().follow(notify));
    let (stop, stopping) = oneshot::channel();
    if checker.install.stale_nodes != StaleNodeAction::Off {
        let holders = checker.holders.clone();
        let name = format!("{}-ledger", options.name);
        parts.spawn(holders.clone().follow(checker.namespaces.clone()));
        let ledger = Ledger { api: api.clone(), holders, namespace: namespace.clone(), name };
        parts.spawn(ledger.run(async { drop(stopping.await) }));
    }
    let audit = Arc::new(AuditLog::new(api.clone(), audit::path(&namespace, &options.name)));
    let auditor = Arc::new(Auditor::new(checker.clone(), audit.clone()));
    let admission =
        Admission { checker: checker.clone(), auditor, vitals: vitals.clone(), budget: options.budget, job_hold };
    let service = options.name.clone();
    let replica = options.pod_name;
    let resync = options.resync;
    let controller = Controller { api: api.clone(), checker, namespace, service, replica, resync, notices };
    parts.spawn(controller.run(for_controller));
    parts.spawn(listen::serve(metrics_listener, None, status_routes(readiness.clone()), std::future::pending()));

    let routes = webhook::routes(admission, move |word| passwords.accepts(word), readiness.clone());
    let drained = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        info!("shutting down");
        readiness.drain();
        let _ = stop.send(());
        tokio::time::sleep(options.shutdown_delay).await;
    };
    let webhook = tokio::spawn(listen::serve(webhook_listener, Some(resolver.acceptor()?), routes, drained));
    let mut ended = Ok(());
    let mut removal = std::pin::pin!(
        async {
            vitals.removal().await;
            leave::run(&api, &options.name, &listed).await;
        }
        .fuse()
    );
    {
        // The last batch of audit mode is written once no review can add to it.
        let mut serving = std::pin::pin!(audit.run(async { ended = webhook.await }));
        let mut watching = std::pin::pin!(vitals.run());
        loop {
            tokio::select! {
                () = &mut serving => break,
                () = &mut removal => {}
                // Nothing is stored on the way out, since it would come from the future that was lost.
                () = &mut watching => bail!("the store has gone back, as after a restore of etcd, so refgate starts afresh"),
                // A replica that gates but no longer releases would strand Pods, so it is better restarted.
                _ = parts.join_next() => bail!("a part of refgate has stopped"),
            }
        }
    }
    if !removal.is_terminated() && vitals.is_being_removed().await {
        removal.await;
    }
    Ok(ended?)
}

async fn bind(address: Option<IpAddr>, port: u16) -> anyhow::Result<TcpListener> {
    // The first takes both families, where the host has IPv6.
    let addresses =
        address.map_or(vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()], |address| vec![address]);
    let sockets: Vec<_> = addresses.into_iter().map(|address| std::net::SocketAddr::new(address, port)).collect();
    TcpListener::bind(&sockets[..]).await.with_context(|| format!("cannot listen on port {port}"))
}

fn status_routes(readiness: Arc<Readiness>) -> BoxedFilter<(Response,)> {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let live = warp::path!("livez").map(|| "ok\n".into_response());
    let ready = warp::path!("readyz").map(move || match readiness.check() {
        Ok(()) => "ok\n".into_response(),
        Err(why) => warp::reply::with_status(why + "\n", StatusCode::SERVICE_UNAVAILABLE).into_response(),
    });
    let metrics = warp::path!("metrics")
        .map(|| warp::reply::with_header(METRICS.render(), header::CONTENT_TYPE, OPEN_METRICS).into_response());
    warp::get().and(live.or(ready).unify().or(metrics).unify()).boxed()
}
