//! Tests on throwaway clusters. Arguments are cargo's usual ones: `cargo test --test e2e -- stale`. The filter may
//! have several names, with commas between them.

use anyhow::Result;
use futures::future::LocalBoxFuture;
use harness::{Cluster, Options, fetch, isolate, tools::Tool};
use libtest_mimic::{Arguments, Trial};
use parking_lot::RwLock;
use std::{panic, process::ExitCode, sync::OnceLock, time::Duration};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    /// Needs root, for real kubelets.
    Nodes,
    /// Needs only an API server.
    Api,
    /// Needs root, and disturbs the whole cluster.
    Alone,
    /// The same, where the API servers share one address.
    Balanced,
}

struct Test {
    name: String,
    tier: Tier,
    run: fn(&'static Cluster) -> LocalBoxFuture<'static, Result<()>>,
}

/// Declares a module's tests. Each is an `async fn` that takes the cluster as the named argument.
macro_rules! tests {
    ($($tier:ident: $($name:ident),+;)+) => {
        pub fn all() -> Vec<crate::Test> {
            vec![$($(crate::Test {
                name: format!("{}::{}", module_path!().trim_start_matches("e2e::"), stringify!($name)),
                tier: crate::Tier::$tier,
                run: |cluster| Box::pin($name(cluster)),
            }),+),+]
        }
    };
}

/// Plays the named futures at once, each to its end, and fails with the name and the error of every one that failed.
macro_rules! side_by_side {
    ($($name:ident),+) => {{
        let ($($name),+) = tokio::join!($(Box::pin($name)),+);
        crate::support::all_of([$((stringify!($name), $name)),+])
    }};
}

mod access;
mod admission;
mod audit;
mod balancer;
mod broken;
mod certificates;
mod chart;
mod clocks;
mod commands;
mod declarations;
mod defaults;
mod developers;
mod endings;
mod events;
mod expectations;
mod explain;
mod fallback;
mod faults;
mod guide;
mod histories;
mod holding;
mod incidents;
mod installers;
mod jobs;
mod kubeconfig;
mod lanes;
mod monitoring;
mod outage;
mod placeholders;
mod platforms;
mod producers;
mod races;
mod recipes;
mod remakes;
mod resources;
mod rollouts;
mod scan;
mod scopes;
mod security;
mod servers;
mod settling;
mod soak;
mod stale;
mod support;
mod upgrade;
mod webhooks;

/// With time to spare in the webhook, its answers do not depend on how busy this machine is. The resync is off,
/// because it would make up for a lost wake-up before a test gave up waiting.
const VALUES: &[&str] = &[
    "webhook.budget=2s",
    "webhook.timeoutSeconds=10",
    "log.level=trace",
    "admissionPolicy.toleratedKeys={example.com/stamp}",
    "extraArgs={--shutdown-delay=2s,--resync=0}",
];

static CLUSTER: OnceLock<Cluster> = OnceLock::new();
/// parking_lot's is fair, so the tests that run alone do so in their order.
static TURNS: RwLock<()> = RwLock::new(());

fn main() -> Result<ExitCode> {
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        lanes::note_failure(&panic.to_string());
    }));
    run_all().inspect_err(|error| lanes::note_failure(&format!("{error:#}")))
}

fn run_all() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    let modules = [
        histories::all,
        stale::all,
        rollouts::all,
        producers::all,
        broken::all,
        remakes::all,
        placeholders::all,
        resources::all,
        recipes::all,
        admission::all,
        webhooks::all,
        holding::all,
        endings::all,
        events::all,
        expectations::all,
        installers::all,
        settling::all,
        jobs::all,
        commands::all,
        explain::all,
        scan::all,
        kubeconfig::all,
        monitoring::all,
        declarations::all,
        defaults::all,
        developers::all,
        audit::all,
        races::all,
        security::all,
        faults::all,
        outage::all,
        servers::all,
        balancer::all,
        fallback::all,
        platforms::all,
        scopes::all,
        access::all,
        clocks::all,
        certificates::all,
        soak::all,
        upgrade::all,
        chart::all,
        guide::all,
        // Its last test leaves a cluster that no other can use.
        incidents::all,
    ];
    let mut tests: Vec<_> = modules.iter().flat_map(|module| module()).collect();
    tests.sort_by_key(|test| test.tier);
    if let Some(names) = arguments.filter.take_if(|filter| filter.contains(',')) {
        tests.retain(|test| names.split(',').any(|name| test.name.contains(name)));
    }
    let is_wanted = |test: &Test| !arguments.is_filtered_out(&Trial::test(&test.name, || Ok(())));
    let lanes = Vec::from_iter(tests.iter().map(lanes::of));
    let wanted = Vec::from_iter(tests.iter().zip(&lanes).filter(|(test, _)| is_wanted(test)).map(|(_, lane)| *lane));
    let tools = [(Tool::helm_3(), "helm"), (Tool::helm_4(), "helm")];
    let lane = lanes::current();
    if lane.is_none() && !arguments.list && !wanted.is_empty() {
        fetch(&tools)?;
        return lanes::run(&wanted);
    }
    let sandbox = lane.as_ref().map(|_| isolate(&tools)).transpose()?;
    let tests = tests.into_iter().zip(lanes).filter(|(_, own)| lane.as_deref().is_none_or(|lane| lane == *own));
    // With one thread, a test's name and its result would be printed apart, and mixed with another lane's.
    arguments.test_threads.get_or_insert(if lane.as_deref() == Some("shared") { 5 } else { 2 });
    let runtime = tokio::runtime::Runtime::new()?;
    let no_nodes = sandbox.as_ref().and_then(|sandbox| sandbox.no_nodes.clone());
    if let Some(sandbox) = sandbox {
        if let Some(why) = &no_nodes {
            anyhow::ensure!(std::env::var_os("CI").is_none(), "in CI every test must run, but {why}");
            println!("The tests on real nodes cannot run and are ignored, because {why}.");
        }
        let logs = lanes::logs(lane.as_deref().unwrap_or_default());
        println!("Starting a cluster; its logs are in {}", logs.display());
        let options = Options {
            binary: env!("CARGO_BIN_EXE_refgate").into(),
            logs,
            values: VALUES,
            balanced: lane.as_deref() == Some("balanced"),
        };
        let cluster = runtime.block_on(Cluster::start(sandbox, options))?;
        let cluster = CLUSTER.get_or_init(|| cluster);
        runtime.block_on(cluster.install())?;
        if lane.as_deref() == Some("shared") {
            // New CRDs keep the API servers busy for seconds, which would push other tests' reviews past their budget.
            runtime.block_on(producers::install(cluster))?;
        }
    }
    let trial = |test: Test| {
        let (handle, ignored) = (runtime.handle().clone(), no_nodes.is_some() && test.tier != Tier::Api);
        Trial::test(test.name.clone(), move || {
            Ok(run(&test, &handle).inspect_err(|error| {
                let error = format!("{}: {error:#}", test.name);
                // At once, as a panic's message is: the summary comes minutes later.
                eprintln!("{error}");
                lanes::note_failure(&error);
            })?)
        })
        .with_ignored_flag(ignored)
    };
    libtest_mimic::run(&arguments, tests.map(|(test, _)| trial(test)).collect()).exit()
}

fn run(test: &Test, runtime: &tokio::runtime::Handle) -> Result<()> {
    let cluster = CLUSTER.get().expect("a cluster is started whenever a test is chosen");
    if test.tier < Tier::Alone {
        let _shared = TURNS.read();
        return runtime.block_on((test.run)(cluster));
    }
    let _alone = TURNS.write();
    // Beforehand, so that a test that has failed half-way does not take the others with it.
    runtime.block_on(restore(cluster))?;
    let began = std::time::Instant::now();
    let result = runtime.block_on((test.run)(cluster));
    // The next test replaces the replicas, and their logs go with them.
    if result.is_err()
        && let Ok(logs) = runtime.block_on(cluster.refgate_logs())
    {
        std::fs::write(cluster.options.logs.join(format!("{}.log", test.name.replace("::", "-"))), logs)?;
    }
    if std::env::var_os("E2E_TIMES").is_some() {
        eprintln!("{:4} s  {}", began.elapsed().as_secs(), test.name);
    }
    result
}

async fn restore(cluster: &Cluster) -> Result<()> {
    cluster.set_lag(Duration::ZERO);
    cluster.route_service(0, false);
    cluster.balancer.set_turns(&[0, 1]);
    cluster.balancer.end_tls(false);
    cluster.stop_api_server(2, harness::Signal::SIGTERM).await?;
    support::clear_namespaces(cluster).await?;
    // Otherwise each new replica would start hundreds of watches for them.
    cluster.opt_all_out().await?;
    cluster.upgrade(&[]).await
}
