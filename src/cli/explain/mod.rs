//! `refgate explain`. These types are its JSON output, so their fields are public.

mod advice;
mod gather;
mod render;
mod revisions;

use super::{
    connection::Session,
    output::{self, Output},
    target, unconfirmed,
};
use crate::model::{Version, wire::record::Pin};
use serde::Serialize;

const EXAMPLES: &str = "Examples:
  refgate explain pod/web-0            why it waits, or what has changed since it was released
  refgate explain deployment/web       its Pods by revision, and what new ones would wait for
  refgate explain pod web-0 web-1      several objects; as JSON they are a list
  refgate explain job/migrate -o json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Each a pod, job, cronjob, deployment, statefulset, daemonset, replicaset or replicationcontroller
    #[arg(required = true, value_name = "KIND/NAME")]
    target: Vec<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    kind: &'static str,
    namespace: String,
    name: String,
    state: State,
    summary: String,
    /// What refgate's controller says, from the conditions. It needs no access to Secrets.
    reported: Vec<String>,
    /// What the controller would say if it had found just what this user has.
    #[serde(skip)]
    expected_report: String,
    /// The Pods of a workload. Its `references` are those of its template.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    revisions: Vec<Revision>,
    references: Vec<Reference>,
    /// The Pods that started although something was unmet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unconfirmed: Vec<unconfirmed::Group>,
    /// Those that concern no one reference.
    problems: Vec<String>,
    next: Vec<String>,
}

/// The Pods of one ReplicaSet, ControllerRevision or Job, by their names.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Revision {
    name: String,
    /// As in `kubectl rollout history`, for a Deployment.
    #[serde(skip_serializing_if = "Option::is_none")]
    number: Option<u64>,
    held: Vec<String>,
    waiting_for: std::collections::BTreeSet<String>,
    confirmed: Vec<String>,
    /// Released with something unconfirmed.
    unconfirmed: Vec<String>,
    unchecked: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum State {
    Held,
    Released,
    Unchecked,
    /// A workload none of whose Pods is held.
    NotHeld,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    object: String,
    used_by: Vec<String>,
    stored: InStore,
    #[serde(skip_serializing_if = "Option::is_none")]
    confirmed: Option<Confirmed>,
    caches: Vec<Cache>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_may_read: Option<bool>,
    problems: Vec<String>,
    next: Vec<String>,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "camelCase")]
enum InStore {
    Present { uid: String, rv: Version, immutable: bool },
    Absent,
    Unreadable { error: String },
}

#[derive(Serialize)]
struct Confirmed {
    /// `None` where it was absent.
    pin: Option<Pin>,
    since: Change,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Change {
    Unchanged,
    Updated,
    Recreated,
    Created,
    Deleted,
    Unknown,
}

#[derive(Serialize)]
struct Cache {
    server: String,
    state: CacheState,
    /// `None` where the cache has no such object, or did not say.
    rv: Option<Version>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum CacheState {
    Current,
    Behind,
    Unknown,
}

pub async fn run(options: Options, session: Session) -> anyhow::Result<()> {
    let targets = target::parse(&options.target)?;
    let checker = session.checker().await?;
    // Without the EndpointSlice, the one cache behind the kubeconfig's address is still worth showing.
    let _ = tokio::join!(checker.servers.discover(), checker.resources.discover());
    checker.holders.assume_no_news(&session.namespace);

    // As with kubectl, an object that cannot be read does not hide the others.
    let mut explanations = Vec::new();
    let mut failures = Vec::new();
    for target in &targets {
        match gather::gather(&session, &checker, target).await {
            Ok(explanation) => explanations.push(explanation),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    let for_people = |wide| Vec::from_iter(explanations.iter().map(|it| render::render(it, wide))).join("\n");
    if targets.len() > 1 {
        output::print(&options.output.render(&explanations, for_people)?)?;
    } else if let Some(explanation) = explanations.first() {
        output::print(&options.output.render(explanation, for_people)?)?;
    }
    anyhow::ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}
