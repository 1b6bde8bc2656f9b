//! `refgate check`. [`input`] finds the files, [`documents`] parses them, and [`diagnose`] explains those that it cannot.
//! The rules are in `model::offline`, and [`report`] prints what they find.

mod diagnose;
mod documents;
mod input;
mod report;

use super::{
    connection::{Connection, Session},
    output::{self, Output},
};
use crate::{
    cluster::client::barrier::ReadBarrier,
    gather::Checker,
    model::{
        Needs, Policy, Reason,
        manifests::{
            bundle::{Builder, Bundle},
            catalog::assumed,
            expected::Assumed,
            forecast::Forecast,
            scene::Scene,
        },
        needs::catalog::Catalog,
        rollout::declared::Declared,
        text::quote,
        verdict::data::judge,
        wire::refs::is_object_name,
    },
};
use anyhow::{Context, anyhow, bail, ensure};
use input::Files;
use jiff::Timestamp;
use report::{CheckReport, CheckedWorkload, Warning};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::path::{Path, PathBuf};

const EXAMPLES: &str =
    "Exits with 0 if nothing would wait beyond the grace period, 1 if something would, and 2 on an error.
A warning leaves the exit code alone, unless --strict is given.

Examples:
  refgate check -f deploy/ -n shop     given these manifests and what is in the cluster
  helm template . | refgate check --offline --strict -f -";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// A file, a directory, or - for standard input; may be repeated
    #[arg(short, long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also read the directories within a directory
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Go by the manifests alone, as if the cluster were empty
    #[arg(long)]
    offline: bool,
    /// Exit with 1 on a warning too
    #[arg(long)]
    strict: bool,
    /// A Secret or ConfigMap that something else will create, such as secret/db or 'secret/token-*'; may be repeated
    #[arg(long, value_name = "KIND/NAME", value_delimiter = ',')]
    expect: Vec<Assumed>,
    /// A values file of the chart, for its producers [default: those that are installed, or built in]
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

/// Where a workload was read, and what was found then.
struct Read {
    file: String,
    line: usize,
    warnings: Vec<String>,
}

pub async fn run(options: Options, connection: &Connection) -> anyhow::Result<bool> {
    let input = input::read(&options.files, options.recursive)?;
    let session = if options.offline {
        None
    } else {
        Some(
            Session::open(connection)
                .await
                .map_err(|error| anyhow!("{error:#}. To check without a cluster, add --offline"))?,
        )
    };
    let checker = match &session {
        Some(session) => Some(session.checker().await?),
        None => None,
    };
    let namespace = session.as_ref().map(|session| session.namespace.as_str()).or(connection.namespace.as_deref());
    let mut report = CheckReport::default();
    let declared = options.values.as_deref().map(declared_in).transpose()?;
    let builder = Builder::new(namespace, !options.offline, options.expect, catalog(checker.as_ref(), declared).await);
    let (bundle, reads) = load(input, builder, &mut report)?;
    let barrier = ReadBarrier::now();
    let now = session.as_ref().map_or_else(Timestamp::now, |session| session.api.clock.now());
    for (workload, Read { file, line, warnings }) in bundle.workloads().zip(reads) {
        let workload = workload.map_err(|cause| anyhow!("{file}:{line}: {cause}"))?;
        let place = || format!("{file}:{line}: {}", workload.manifest.titled());
        let mut forecast = Forecast { warnings, ..Forecast::default() };
        for pods in &workload.pods {
            let (mut needs, mut policy) = (Needs::of(&pods.template.meta, &pods.template.spec), Policy::default());
            let mut stored = None;
            if let Some((checker, namespace)) = checker.as_ref().zip(workload.namespace.as_deref()) {
                ensure!(is_object_name(namespace), "{}: {} is not a valid namespace", place(), quote(namespace));
                let defaults = checker.namespaces.defaults(namespace, barrier).await.unwrap_or_default();
                needs = defaults.needs(&needs).into_owned();
                policy = defaults.policy(checker.install);
                let pins = checker.store.pin(namespace, &needs.objects, barrier).await;
                match judge(&needs, &pins).iter().find(|finding| finding.reason() == Reason::ApiError) {
                    Some(failure) if pods.template.can_be_held() => {
                        bail!("{}: {failure}. To check without the cluster, add --offline", place())
                    }
                    failure => forecast.warnings.extend(failure.map(ToString::to_string)),
                }
                stored = Some(pins);
            }
            let scene =
                Scene { bundle: &bundle, workload: &workload, pods, needs: &needs, cluster: stored.as_ref(), now };
            scene.forecast(policy, &mut forecast);
        }
        let Forecast { waits, warnings, notes } = forecast;
        let (kind, name) = (workload.manifest.kind().into(), workload.manifest.name().into());
        let (namespace, held) = (workload.namespace, !waits.is_empty());
        report.workloads.push(CheckedWorkload { file, line, kind, namespace, name, held, waits, notes, warnings });
    }
    if report.workloads.is_empty() {
        let message = "nothing was checked, because the input has no workload".into();
        report.warnings.push(Warning { file: None, line: None, message });
    }
    output::print(&options.output.render(&report, |wide| report.render(wide, options.strict))?)?;
    Ok(report.passes(options.strict))
}

fn declared_in(path: &Path) -> anyhow::Result<Declared> {
    #[derive(Default, Deserialize)]
    struct Values {
        producers: Option<Map<String, Value>>,
    }
    let file = path.display();
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {file}"))?;
    // The parser's own message would quote the file, which may hold more than declarations.
    let values: Option<Values> = serde_saphyr::from_reader(&bytes[..]).map_err(|error| {
        let line = error.location().map(|place| format!(":{}", place.line())).unwrap_or_default();
        anyhow!("{file}{line}: this is not YAML in which producers is a map")
    })?;
    Declared::with(values.unwrap_or_default().producers.unwrap_or_default()).map_err(|cause| anyhow!("{file}: {cause}"))
}

async fn catalog(checker: Option<&Checker>, declared: Option<Declared>) -> Catalog {
    let installed = checker.map(|checker| checker.resources.catalog().producers);
    let mut catalog = assumed(declared.or(installed).unwrap_or_default());
    if let Some(checker) = checker
        && checker.resources.discover().await.is_ok()
    {
        // The input may bring the CRD of a producer that the cluster does not serve yet.
        let installed = checker.resources.catalog();
        catalog.listed = installed.listed.clone();
        catalog.served.splice(..0, installed.served.iter().cloned());
    }
    catalog
}

/// Returns one [`Read`] for each of the bundle's workloads.
fn load(input: Files, mut builder: Builder, report: &mut CheckReport) -> anyhow::Result<(Bundle, Vec<Read>)> {
    for (path, why) in input.passed_over {
        report.warnings.push(Warning { file: Some(path), line: None, message: why.into() });
    }
    let (mut parser, mut reads, mut is_empty) = (documents::Parser::default(), Vec::new(), true);
    for (file, bytes) in input.files {
        let parsed = parser.parse(&file, bytes, &mut |line, manifest| {
            is_empty = false;
            let titled = |text| format!("{}: {text}", manifest.titled());
            let added = builder.add(&manifest).map_err(titled)?;
            if manifest.installs_others() {
                let message =
                    titled("not checked, because its workloads are not in the input. Render it to check them".into());
                report.notes.push(Warning { file: Some(file.clone()), line: Some(line), message });
            }
            if added.is_workload {
                reads.push(Read { file: file.clone(), line, warnings: added.warnings });
            } else {
                let warning = |text| Warning { file: Some(file.clone()), line: Some(line), message: titled(text) };
                report.warnings.extend(added.warnings.into_iter().map(warning));
            }
            Ok(())
        });
        parsed.map_err(|(line, cause)| anyhow!("{file}:{line}: {cause}"))?;
    }
    // A `helm template` that failed prints nothing, and that must not pass for success.
    let passed_over = report.warnings.first().map(|warning| format!(". {warning}")).unwrap_or_default();
    ensure!(!is_empty, "the input holds no objects{passed_over}");
    Ok((builder.finish().map_err(|cause| anyhow!(cause))?, reads))
}
