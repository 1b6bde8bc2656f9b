//! `refgate status`. It goes by the conditions that refgate writes, so it needs no access to Secrets.

use super::{
    connection::Session,
    installation::Installed,
    output::{self, BAD, CAUTION, Format, Output, paint},
    unconfirmed,
};
use crate::{
    cluster::{client::watch::Event, scope::Scope, servers::addresses, write::workloads},
    model::{
        hold::workload::{HeldKind, HeldWorkload, Waiting},
        text,
        verdict::message,
    },
};
use anyhow::Context;
use futures::StreamExt;
use http::StatusCode;
use jiff::Timestamp;
use serde::Serialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    io::IsTerminal,
    time::Duration,
};
use tokio::time::{Instant, interval_at, sleep_until};

/// Changes that come within this time are shown together.
const GATHER: Duration = Duration::from_millis(250);

const READ_AGAIN: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "Examples:
  refgate status                       in the current namespace
  refgate status -A --watch            everywhere, live
  refgate status -o wide               with every name and place";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Keep showing changes
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status<'a> {
    groups: Vec<Group>,
    unconfirmed: &'a [unconfirmed::Group],
    /// `None` where this user may not find out.
    ready_replicas: Option<usize>,
}

/// What is shown beside the holds. With `--watch` it is read again from time to time.
struct Surroundings {
    unconfirmed: Vec<unconfirmed::Group>,
    ready_replicas: Option<usize>,
}

impl Surroundings {
    async fn read(
        Session { api, suggest, .. }: &Session,
        namespace: Option<&str>,
        place: &Installed,
    ) -> anyhow::Result<Self> {
        let unconfirmed = workloads::unconfirmed_pods(api, namespace).await.context("cannot list Pods")?;
        let slices = addresses::list_endpoint_slices(api, &place.namespace, &place.name).await;
        let ready_replicas = slices.ok().map(|slices| addresses::ready_pods(&slices).len());
        Ok(Self { unconfirmed: unconfirmed::group(unconfirmed, suggest), ready_replicas })
    }
}

/// Those of one kind, in one namespace, that wait for the same thing.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    namespace: String,
    kind: &'static str,
    names: BTreeSet<String>,
    held_since: String,
    reason: String,
    waiting_for: String,
    messages: BTreeSet<String>,
    #[serde(skip)]
    age: Duration,
}

/// By kind and UID.
type Held = BTreeMap<(HeldKind, String), HeldWorkload>;

pub async fn run(options: Options, session: Session) -> anyhow::Result<()> {
    let namespace = (!options.all_namespaces).then_some(session.namespace.as_str());
    let mut all = workloads::list_held(&session.api, HeldKind::Pod, namespace).await.context("cannot list Pods")?;
    match workloads::list_held(&session.api, HeldKind::Job, namespace).await {
        Err(error) if error.is(StatusCode::FORBIDDEN) => {
            output::complain("warning", "you may not list Jobs, so suspended ones are not shown")
        }
        jobs => all.extend(jobs.context("cannot list Jobs")?),
    }
    let held: Held = all.into_iter().map(|workload| ((workload.id.kind, workload.id.uid.clone()), workload)).collect();
    let place = Installed::find(&session.api).await;
    let around = Surroundings::read(&session, namespace, &place).await?;
    if options.watch {
        return watch(options.output, &session, namespace, &place, held, around).await;
    }
    output::print(&render(options.output, namespace, &group(&held, &around, session.api.clock.now()))?)?;
    Ok(())
}

async fn watch(
    output: Output,
    session: &Session,
    namespace: Option<&str>,
    place: &Installed,
    mut held: Held,
    mut around: Surroundings,
) -> anyhow::Result<()> {
    let scope = namespace.map_or(Scope::Cluster, |name| Scope::Namespace(name.into()));
    let mut pods = workloads::watch_unscheduled_pods(&session.api, &scope).boxed();
    let mut jobs = workloads::watch_all_jobs(&session.api, &scope).boxed();
    let redraws = output.is_for_people() && std::io::stdout().is_terminal();
    let (mut shown, mut listed, mut due) = (String::new(), BTreeSet::new(), Some(Instant::now()));
    let mut reads = interval_at(Instant::now() + READ_AGAIN, READ_AGAIN);
    loop {
        tokio::select! {
            _ = reads.tick() => {
                around = Surroundings::read(session, namespace, place).await.unwrap_or(around);
                due = Some(Instant::now());
            }
            Some(event) = pods.next() => {
                apply(&mut held, &mut listed, HeldKind::Pod, event, HeldWorkload::from_pod);
                due = Some(soon(due));
            }
            Some(event) = jobs.next() => {
                apply(&mut held, &mut listed, HeldKind::Job, event, HeldWorkload::from_job);
                due = Some(soon(due));
            }
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                // On a terminal the ages tick on. In a pipe that is no reason to print again.
                due = redraws.then(|| Instant::now() + Duration::from_secs(1));
                let status = group(&held, &around, session.api.clock.now());
                let text = render(output, namespace, &status)?;
                let state = if redraws { text.clone() } else { serde_json::to_string(&status)? };
                if std::mem::replace(&mut shown, state) == shown {
                    continue;
                }
                if redraws {
                    // Past anstream, which would drop this along with the colours under NO_COLOR.
                    std::io::Write::write_all(&mut std::io::stdout(), b"\x1b[H\x1b[2J")?;
                }
                if !output::print(&format!("{}{text}", if output.output == Some(Format::Yaml) { "---\n" } else { "" }))? {
                    return Ok(());
                }
            }
        }
    }
}

fn soon(due: Option<Instant>) -> Instant {
    let soon = Instant::now() + GATHER;
    due.map_or(soon, |due| due.min(soon))
}

/// `listed` is what has been seen since a list began.
fn apply<K: kube::Resource>(
    held: &mut Held,
    listed: &mut BTreeSet<(HeldKind, String)>,
    kind: HeldKind,
    event: Event<K>,
    workload: fn(&K) -> Option<HeldWorkload>,
) {
    let (object, workload) = match &event {
        Event::Init => return listed.retain(|(other, _)| *other != kind),
        Event::InitDone => return held.retain(|key, _| key.0 != kind || listed.remove(key)),
        Event::InitApply(object) | Event::Apply(object) => (object, workload(object).filter(HeldWorkload::is_held)),
        Event::Delete(object) => (object, None),
    };
    let key = (kind, object.meta().uid.clone().unwrap_or_default());
    let Some(workload) = workload else { return drop(held.remove(&key)) };
    if matches!(event, Event::InitApply(_)) {
        listed.insert(key.clone());
    }
    held.insert(key, workload);
}

fn group<'a>(held: &Held, around: &'a Surroundings, now: Timestamp) -> Status<'a> {
    let unchecked = Waiting {
        reason: "Checking".into(),
        message: "refgate has not reported yet; if this lasts, run: refgate doctor".into(),
    };
    let mut oldest_first: Vec<_> = held.values().collect();
    oldest_first.sort_by_key(|workload| workload.created);
    let mut groups = BTreeMap::new();
    for workload in oldest_first {
        let waiting = workload.waiting.as_ref().unwrap_or(&unchecked);
        let group = groups
            .entry((&workload.id.namespace, message::gist(&waiting.message), workload.id.kind))
            .or_insert_with(|| Group {
                namespace: workload.id.namespace.clone(),
                kind: workload.id.kind.title(),
                held_since: workload.created.to_string(),
                age: workload.age(now),
                reason: waiting.reason.clone(),
                waiting_for: message::gist(&waiting.message),
                names: BTreeSet::new(),
                messages: BTreeSet::new(),
            });
        group.names.insert(workload.id.name.clone());
        group.messages.insert(waiting.message.clone());
    }
    Status {
        groups: groups.into_values().collect(),
        unconfirmed: &around.unconfirmed,
        ready_replicas: around.ready_replicas,
    }
}

fn render(output: Output, namespace: Option<&str>, status: &Status<'_>) -> anyhow::Result<String> {
    output.render(status, |wide| {
        let mut text = holds(namespace, status, wide);
        for group in status.unconfirmed {
            text += &format!("{}\n", paint(CAUTION, &group.sentence()));
        }
        if status.ready_replicas == Some(0) {
            let warning = "No replica of refgate is running, so nothing is checked or released. Run: refgate doctor";
            text += &format!("{}\n", paint(BAD, warning));
        }
        text
    })
}

fn holds(namespace: Option<&str>, status: &Status<'_>, wide: bool) -> String {
    if status.groups.is_empty() {
        return format!(
            "Nothing is held in {}.\n",
            namespace.map_or("any namespace".into(), |name| format!("namespace {name}"))
        );
    }
    let row = |group: &Group| {
        let names = group.names.iter().map(|name| format!("{}/{name}", group.kind.to_lowercase()));
        let waiting_for = if wide {
            text::some_of(&group.messages, usize::MAX, "; ")
        } else {
            text::shorten(&group.waiting_for, 400)
        };
        let cells =
            [group.namespace.clone(), text::some_of(names.take(if wide { usize::MAX } else { 1 }), usize::MAX, ",")];
        let more = if group.names.len() > 1 && !wide { ",..." } else { "" };
        vec![
            cells[0].clone(),
            cells[1].clone() + more,
            group.names.len().to_string(),
            output::age(group.age),
            group.reason.clone(),
            waiting_for,
        ]
    };
    let header = ["NAMESPACE", "NAME", "COUNT", "AGE", "REASON", "WAITING FOR"].map(String::from).to_vec();
    let rows = [header].into_iter().chain(status.groups.iter().map(row));
    output::table(&rows.map(|mut row| row.split_off(usize::from(namespace.is_some()))).collect::<Vec<_>>())
}
