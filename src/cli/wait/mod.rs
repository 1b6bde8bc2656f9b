//! `refgate wait`. It goes by the conditions and labels that refgate writes, so it needs no access to Secrets. These
//! types are its JSON output, so their fields are public.

mod current;

use super::{
    connection::Session,
    output::{self, BAD, GOOD, Output, PLAIN, paint},
    suggest::Suggester,
    target::{self, Target},
    unconfirmed,
};
use crate::{
    cluster::inspect,
    model::{
        Reason,
        hold::{unconfirmed::Unconfirmed, workload::HeldWorkload},
        manifests::manifest::WORKLOAD_KINDS,
        needs::policy::parse_duration,
        text,
        verdict::message,
    },
};
use anyhow::{Context, ensure};
use current::Current;
use futures::future::join_all;
use serde::Serialize;
use std::{collections::BTreeSet, time::Duration};
use tokio::time::{Instant, sleep};

const PAUSE: Duration = Duration::from_millis(500);

const EXAMPLES: &str = "Exits with 0 once each workload's current revision has Pods and none is held. Exits with 1 as soon as a producer has
failed or a Pod is unconfirmed, or at the timeout, and with 2 on an error. It does not wait for the Pods to be ready.

Examples:
  refgate wait deployment/web job/migrate
  refgate wait -l app.kubernetes.io/instance=shop --timeout 2m
  refgate wait --all -n shop -o json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Options {
    /// A deployment, statefulset, daemonset, replicaset, job or pod
    #[arg(group = "what", value_name = "KIND/NAME")]
    targets: Vec<String>,
    /// The Deployments, StatefulSets, DaemonSets and Jobs that have these labels
    #[arg(short = 'l', long, group = "what", value_name = "LABELS")]
    selector: Option<String>,
    /// Every Deployment, StatefulSet, DaemonSet and Job in the namespace
    #[arg(long, group = "what")]
    all: bool,
    /// How long to wait; 0 looks once
    #[arg(long, default_value = "5m", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    workloads: Vec<Workload>,
}

#[derive(Clone, PartialEq, Serialize)]
struct Workload {
    name: String,
    state: State,
    message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum State {
    Released,
    Waiting,
    ProducerFailed,
    Unconfirmed,
}

pub async fn run(options: Options, session: Session) -> anyhow::Result<bool> {
    let (deadline, targets) = (Instant::now() + options.timeout, targets(&options, &session).await?);
    let mut shown = Vec::new();
    let workloads = loop {
        let mut workloads = Vec::new();
        for (target, read) in targets.iter().zip(join_all(targets.iter().map(|it| Current::read(&session, it))).await) {
            let (state, message) = match read {
                Ok(current) => judge(&current, !options.targets.is_empty(), &session.suggest),
                // A pipeline should not fail for one lost request.
                Err(error) if error.is_outage() && !shown.is_empty() => (State::Waiting, error.to_string()),
                Err(error) => {
                    return Err(error).context(format!("cannot read {target} in namespace {}", session.namespace));
                }
            };
            workloads.push(Workload { name: target.to_string(), state, message });
        }
        let has_failed = workloads.iter().any(|it| matches!(it.state, State::ProducerFailed | State::Unconfirmed));
        if has_failed || workloads.iter().all(|it| it.state == State::Released) || Instant::now() >= deadline {
            break workloads;
        }
        for news in workloads.iter().filter(|it| it.state == State::Waiting && !shown.contains(*it)) {
            output::note(&format!("{} is waiting: {}", news.name, news.message));
        }
        shown = workloads;
        sleep(PAUSE).await;
    };
    let report = Report { ok: workloads.iter().all(|it| it.state == State::Released), workloads };
    output::print(&options.output.render(&report, |_| report.workloads.iter().map(line).collect())?)?;
    Ok(report.ok)
}

async fn targets(options: &Options, session: &Session) -> anyhow::Result<Vec<Target>> {
    if !options.targets.is_empty() {
        let targets = target::parse(&options.targets)?;
        let is_cron_job = targets.iter().any(|target| target.kind.title == "CronJob");
        ensure!(!is_cron_job, "a CronJob has no Pods until it runs, so name one of its Jobs");
        return Ok(targets);
    }
    let mut targets = Vec::new();
    for kind in
        WORKLOAD_KINDS.iter().filter(|kind| ["Job", "Deployment", "StatefulSet", "DaemonSet"].contains(&kind.title))
    {
        let listed =
            inspect::selected(&session.api, kind, &session.namespace, options.selector.as_deref().unwrap_or_default());
        for found in listed.await.with_context(|| format!("cannot list {}", kind.plural()))? {
            // A CronJob's runs are no part of a release.
            if found.metadata.owner_references.iter().flatten().all(|owner| owner.kind != "CronJob") {
                targets.push(Target { kind, name: found.metadata.name });
            }
        }
    }
    ensure!(
        !targets.is_empty(),
        "no Deployment, StatefulSet, DaemonSet or Job in namespace {} matches",
        session.namespace
    );
    Ok(targets)
}

/// A Job that has finished may be from any earlier release, so its Pods count only if it `was_named`.
fn judge(current: &Current, was_named: bool, suggest: &Suggester) -> (State, String) {
    let mut held = Vec::from_iter(current.pods.iter().filter_map(HeldWorkload::from_pod));
    held.extend(current.job.clone());
    held.retain(HeldWorkload::is_held);
    let conditions = || held.iter().filter_map(|workload| workload.waiting.as_ref());
    if let Some(failed) = conditions().find(|waiting| waiting.is_for(Reason::ProducerFailed)) {
        return (State::ProducerFailed, message::gist(&failed.message));
    }
    let unconfirmed = current.pods.iter().filter_map(if was_named { Unconfirmed::ever } else { Unconfirmed::of });
    if let Some(group) = unconfirmed::group(unconfirmed, suggest).first() {
        let pods = text::some_of(&group.pods, 3, ", ");
        return (
            State::Unconfirmed,
            format!("{pods} {}. Put that right, and then run: {}", group.message, group.restart),
        );
    }
    let reasons = BTreeSet::from_iter(conditions().map(|waiting| message::gist(&waiting.message)));
    if !reasons.is_empty() {
        (State::Waiting, text::some_of(reasons, 3, "; "))
    } else if !held.is_empty() {
        (State::Waiting, "refgate has not reported yet; if this lasts, run: refgate doctor".into())
    } else if !current.pods.is_empty() {
        (State::Released, format!("{}, and none is held", output::count(current.pods.len(), "Pod")))
    } else if current.expects_pods {
        (State::Waiting, "its current revision has no Pod yet".into())
    } else {
        (State::Released, "it is to have no Pod".into())
    }
}

fn line(Workload { name, state, message }: &Workload) -> String {
    let verdict = match state {
        State::Released => paint(GOOD, "released"),
        State::Waiting => paint(BAD, "still waiting"),
        State::ProducerFailed => paint(BAD, "stalled"),
        State::Unconfirmed => paint(BAD, "unconfirmed"),
    };
    format!("{name} is {verdict}: {}\n", paint(PLAIN, message))
}
