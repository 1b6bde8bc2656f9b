//! `make bench`: measures refgate beside its floors, on the throwaway cluster with the chart installed.
//!
//! Arguments choose sections: `cargo bench --profile dist --bench bench -- create wake`. `--long` runs them all.

mod admission;
mod bare_webhook;
mod memory;
mod nodes;
mod platforms;
mod producers;
mod release;
mod report;
mod scan;
mod scopes;
mod support;

use anyhow::{Result, bail, ensure};
use harness::{Cluster, Options, isolate};
use report::Report;
use std::path::Path;

/// refgate's own allocator, so that the baselines are not the slower for theirs.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Those that leave the most behind in the cluster come last.
const USUAL: [&str; 11] =
    ["outside", "create", "wake", "mass", "update", "shared", "frozen", "throughput", "late", "crowded", "fallback"];
const LONG: [&str; 10] =
    ["producers", "balancer", "authorizer", "mass-5000", "index", "scan", "held", "secrets", "namespaces", "running"];

/// kube-proxy gets a packet from the Service's address to an API server inside the kernel. The test cluster has a relay
/// process for that, whose delay the baselines would not share, so refgate is given the server's own address.
const NO_RELAY: [&str; 4] = [
    "extraEnv[0].name=KUBERNETES_SERVICE_HOST",
    "extraEnv[0].value=10.88.0.10",
    "extraEnv[1].name=KUBERNETES_SERVICE_PORT",
    // The zero keeps Helm from making it a number.
    "extraEnv[1].value=06443",
];

fn main() -> Result<()> {
    if let Ok(ip) = std::env::var(bare_webhook::POD_IP) {
        return bare_webhook::serve_from_pod(ip.parse()?);
    }
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let (all, is_long) = ([&USUAL[..], &LONG].concat(), std::env::args().any(|argument| argument == "--long"));
    if let Some(unknown) = chosen.iter().find(|name| !all.contains(&name.as_str())) {
        bail!("{unknown} is not one of {}", all.join(", "));
    }
    let sandbox = isolate(&[])?;
    ensure!(sandbox.no_nodes.is_none(), "the benchmark cannot run, because {}", sandbox.no_nodes.unwrap_or_default());
    let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench");
    let options = Options { binary: env!("CARGO_BIN_EXE_refgate").into(), logs, values: &NO_RELAY, balanced: false };
    tokio::runtime::Runtime::new()?.block_on(async {
        let cluster = &Cluster::start(sandbox, options).await?;
        cluster.install().await?;
        let version = cluster.api.get("/version").await?["gitVersion"].take();
        println!("Kubernetes {version}, {} cores shared by the whole cluster\n", std::thread::available_parallelism()?);
        let report = &mut Report::start();
        let is_chosen = |section: &&str| {
            chosen.iter().any(|name| name == section) || (chosen.is_empty() && (is_long || USUAL.contains(section)))
        };
        for section in all.into_iter().filter(is_chosen) {
            match section {
                "create" => admission::create(cluster, report).await?,
                "update" => admission::update(cluster, report).await?,
                "shared" => admission::shared_reads(cluster, report).await?,
                "crowded" => admission::crowded(cluster, report).await?,
                "throughput" => admission::throughput(cluster, report).await?,
                "wake" => release::wake(cluster, report).await?,
                "frozen" => release::frozen(cluster, report).await?,
                "mass" => release::mass(cluster, report, 500, 7).await?,
                "mass-5000" => release::mass(cluster, report, 5000, 3).await?,
                "outside" => scopes::outside(cluster, report).await?,
                "namespaces" => scopes::many_namespaces(cluster, report).await?,
                "running" => scopes::running_pods(cluster, report).await?,
                "fallback" => platforms::fallback(cluster, report).await?,
                "balancer" => platforms::balancer(cluster, report).await?,
                "late" => nodes::late_secret(cluster, report).await?,
                "authorizer" => nodes::authorizer(cluster, report).await?,
                "producers" => producers::all(cluster, report).await?,
                "index" => memory::index(cluster, report).await?,
                "held" => memory::held_pods(cluster, report).await?,
                "scan" => scan::scan(cluster, report).await?,
                _ => memory::secrets(cluster, report).await?,
            }
        }
        if USUAL.iter().all(is_chosen) {
            std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.svg"), report.chart())?;
        }
        Ok(())
    })
}
