//! `refgate scan`. It needs nothing installed, and only reads.
//!
//! [`gather`] reads the cluster, [`findings`] puts what the model has found into words, [`advice`] adds the next steps,
//! and [`render`] prints the report for people. [`progress`] keeps a terminal informed meanwhile.

mod advice;
mod findings;
mod gather;
mod progress;
mod render;

use super::{
    connection::Session,
    output::{self, Output},
    unfollowed::Unfollowed,
};
use crate::model::running::{Confidence, inventory::WorkloadId};
use serde::Serialize;
use std::collections::BTreeSet;

const EXAMPLES: &str = "Exits with 0 if it finds nothing, 1 if it finds something, and 2 on an error.

Examples:
  refgate scan                         in the current namespace
  refgate scan -A                      everywhere
  refgate scan -n shop -o wide         with every Pod and place";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    scanned_pods: usize,
    /// Only those with a finding.
    workloads: Vec<Affected>,
    unreadable: Vec<Unreadable>,
    unfollowed: Vec<Unfollowed>,
}

#[derive(Serialize)]
struct Affected {
    namespace: String,
    kind: String,
    name: String,
    findings: Vec<Found>,
    next: Vec<String>,
    #[serde(skip)]
    id: WorkloadId,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
enum Type {
    OldValue,
    Unconfirmed,
    WouldBeHeld,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Found {
    r#type: Type,
    confidence: Confidence,
    likely_race: bool,
    object: Option<String>,
    producer: Option<String>,
    message: String,
    pods: BTreeSet<String>,
    #[serde(skip)]
    places: BTreeSet<String>,
}

#[derive(Serialize)]
struct Unreadable {
    resource: String,
    namespace: Option<String>,
    error: String,
}

pub async fn run(options: Options, session: Session) -> anyhow::Result<bool> {
    let report = gather::gather(&session, options.all_namespaces).await?;
    let namespace = (!options.all_namespaces).then_some(session.namespace.as_str());
    output::print(&options.output.render(&report, |wide| render::render(&report, namespace, wide))?)?;
    for warning in render::warnings(&report.unreadable) {
        output::complain("warning", &warning);
    }
    Ok(report.workloads.is_empty())
}
