//! `refgate check`.

mod input;

use super::{
    connection::{Connection, Session},
    output::{self, BAD, BOLD, CAUTION, GOOD, Output, PLAIN, count, paint},
};
use crate::{
    cluster::client::barrier::ReadBarrier,
    model::{
        Needs, Policy, Reason, check::data::judge, offline::forecast::Bundle, text::quote, wire::refs::is_object_name,
    },
};
use anyhow::{anyhow, bail, ensure};
use jiff::Timestamp;
use serde::Serialize;
use std::path::PathBuf;

const EXAMPLES: &str =
    "Exits with 0 if nothing would wait beyond the grace period, 1 if something would, and 2 on an error.

Examples:
  refgate check -f deploy/ -n shop     given these manifests and what is in the cluster
  helm template . | refgate check --offline -f -";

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
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    workloads: Vec<Checked>,
}

#[derive(Serialize)]
struct Checked {
    file: String,
    line: usize,
    kind: String,
    namespace: Option<String>,
    name: String,
    held: bool,
    waits: Vec<String>,
    notes: Vec<String>,
}

pub async fn run(options: Options, connection: &Connection) -> anyhow::Result<bool> {
    let documents = input::read(&options.files, options.recursive)?;
    let session = if options.offline {
        None
    } else {
        Some(
            Session::open(connection)
                .await
                .map_err(|error| anyhow!("{error:#}. To check without a cluster, add --offline"))?,
        )
    };
    let checker = session.as_ref().map(Session::checker);
    let manifests: Vec<_> = documents.iter().map(|document| &document.manifest).collect();
    let bundle = Bundle::new(
        &manifests,
        session.as_ref().map(|session| session.namespace.as_str()).or(connection.namespace.as_deref()),
    );
    let (mut workloads, barrier) = (Vec::new(), ReadBarrier::now());
    let now = session.as_ref().map_or_else(Timestamp::now, |session| session.api.clock.now());
    for input::Document { file, line, manifest } in &documents {
        let place = || format!("{file}:{line}: {} {}", manifest.kind(), quote(manifest.name()));
        let Some(template) = manifest.template().map_err(|cause| anyhow!("{}: {cause}", place()))? else { continue };
        let namespace = bundle.namespace_of(manifest);
        let mut stored = None;
        if let Some((checker, namespace)) = checker.as_ref().zip(namespace).filter(|_| template.can_be_held()) {
            ensure!(is_object_name(namespace), "{}: {} is not a valid namespace", place(), quote(namespace));
            let needs = Needs::of(&template.meta, &template.spec);
            let pins = checker.store.pin(namespace, &needs.objects, barrier).await;
            if let Some(failure) = judge(&needs, &pins, now).iter().find(|finding| finding.reason() == Reason::ApiError)
            {
                bail!("{}: {failure}. To check without the cluster, add --offline", place());
            }
            stored = Some(pins);
        }
        let forecast = bundle.forecast(manifest, &template, stored.as_ref(), Policy::default(), now);
        workloads.push(Checked {
            file: file.clone(),
            line: *line,
            kind: manifest.kind().into(),
            namespace: namespace.map(Into::into),
            name: manifest.name().into(),
            held: !forecast.waits.is_empty(),
            waits: forecast.waits,
            notes: forecast.notes,
        });
    }
    let report = Report { workloads };
    output::print(&options.output.render(&report, |wide| render(&report.workloads, wide))?)?;
    Ok(report.workloads.iter().all(|workload| !workload.held))
}

fn render(workloads: &[Checked], wide: bool) -> String {
    let mut text = String::new();
    for Checked { file, line, kind, namespace, name, waits, notes, .. } in
        workloads.iter().filter(|w| wide || w.held || !w.notes.is_empty())
    {
        let namespace = namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
        text += &format!(
            "{}{}\n",
            paint(BOLD, &format!("{}/{name}", kind.to_lowercase())),
            paint(PLAIN, &format!("{namespace} ({file}:{line})"))
        );
        text.extend(waits.iter().map(|wait| format!("  {} {}\n", paint(BAD, "held:"), paint(PLAIN, wait))));
        text.extend(notes.iter().map(|note| format!("  {} {}\n", paint(CAUTION, "note:"), paint(PLAIN, note))));
    }
    let all = count(workloads.len(), "workload");
    let summary = match workloads.iter().filter(|workload| workload.held).count() {
        0 => paint(GOOD, &format!("Nothing would be held ({all} checked).")),
        held => paint(BAD, &format!("{held} of {all} would be held.")),
    };
    format!("{text}{}{summary}\n", if text.is_empty() { "" } else { "\n" })
}
