//! Tests on one throwaway cluster. Arguments are cargo's usual ones: `cargo test --test e2e -- stale`.

use anyhow::Result;
use futures::future::LocalBoxFuture;
use harness::{Cluster, Options, isolate, tools::Tool};
use libtest_mimic::{Arguments, Trial};
use parking_lot::RwLock;
use std::{path::Path, sync::OnceLock, time::Duration};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    /// Needs root, for real kubelets.
    Nodes,
    /// Needs only an API server.
    Api,
    /// Needs root, and disturbs the whole cluster.
    Alone,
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

mod admission;
mod certificates;
mod chart;
mod clocks;
mod commands;
mod endings;
mod events;
mod expectations;
mod explain;
mod faults;
mod histories;
mod holding;
mod jobs;
mod kubeconfig;
mod monitoring;
mod outage;
mod packages;
mod placeholders;
mod producers;
mod races;
mod recipes;
mod resources;
mod rollouts;
mod scan;
mod security;
mod servers;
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

fn main() -> Result<()> {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(5);
    let modules = [
        histories::all,
        stale::all,
        rollouts::all,
        producers::all,
        placeholders::all,
        resources::all,
        recipes::all,
        admission::all,
        webhooks::all,
        holding::all,
        endings::all,
        events::all,
        expectations::all,
        jobs::all,
        commands::all,
        explain::all,
        scan::all,
        kubeconfig::all,
        packages::all,
        monitoring::all,
        races::all,
        security::all,
        faults::all,
        outage::all,
        servers::all,
        clocks::all,
        certificates::all,
        soak::all,
        upgrade::all,
        chart::all,
    ];
    let mut tests: Vec<_> = modules.iter().flat_map(|module| module()).collect();
    tests.sort_by_key(|test| test.tier);
    let is_wanted = |test: &Test| !arguments.is_filtered_out(&Trial::test(&test.name, || Ok(())));
    let sandbox = match !arguments.list && tests.iter().any(is_wanted) {
        true => Some(isolate(&[(Tool::helm_3(), "helm"), (Tool::helm_4(), "helm"), (Tool::promtool(), "promtool")])?),
        false => None,
    };
    let runtime = tokio::runtime::Runtime::new()?;
    let no_nodes = sandbox.as_ref().and_then(|sandbox| sandbox.no_nodes.clone());
    if let Some(sandbox) = sandbox {
        if let Some(why) = &no_nodes {
            anyhow::ensure!(std::env::var_os("CI").is_none(), "in CI every test must run, but {why}");
            println!("The tests on real nodes cannot run and are ignored, because {why}.");
        }
        let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("e2e");
        println!("Starting a cluster; its logs are in {}", logs.display());
        let options = Options { binary: env!("CARGO_BIN_EXE_refgate").into(), logs, values: VALUES };
        let cluster = runtime.block_on(Cluster::start(sandbox, options))?;
        runtime.block_on(CLUSTER.get_or_init(|| cluster).install())?;
    }
    let trial = |test: Test| {
        let (handle, ignored) = (runtime.handle().clone(), no_nodes.is_some() && test.tier != Tier::Api);
        Trial::test(test.name.clone(), move || {
            // At once, as a panic's message is: the summary comes minutes later.
            Ok(run(&test, &handle).inspect_err(|error| eprintln!("{}: {error:#}", test.name))?)
        })
        .with_ignored_flag(ignored)
    };
    libtest_mimic::run(&arguments, tests.into_iter().map(trial).collect()).exit()
}

fn run(test: &Test, runtime: &tokio::runtime::Handle) -> Result<()> {
    let cluster = CLUSTER.get().expect("a cluster is started whenever a test is chosen");
    if test.tier != Tier::Alone {
        let _shared = TURNS.read();
        return runtime.block_on((test.run)(cluster));
    }
    let _alone = TURNS.write();
    // Beforehand, so that a test that has failed half-way does not take the others with it.
    runtime.block_on(restore(cluster))?;
    runtime.block_on((test.run)(cluster))
}

async fn restore(cluster: &Cluster) -> Result<()> {
    cluster.set_lag(Duration::ZERO);
    cluster.route_service(0, false);
    cluster.stop_api_server(2, harness::Signal::SIGTERM).await?;
    support::clear_namespaces(cluster).await?;
    cluster.upgrade(&[]).await
}
