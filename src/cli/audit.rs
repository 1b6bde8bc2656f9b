//! `refgate audit`. These types are its JSON output, so their fields are public.

use super::{
    connection::Session,
    installation::Installed,
    output::{self, CAUTION, GOOD, Output, PLAIN, count, paint},
    suggest::Suggester,
};
use crate::{
    cluster::{inspect, write::audit},
    model::{
        audit::{Tally, is_momentary},
        needs::policy::parse_duration,
        text,
    },
};
use anyhow::Context;
use jiff::Timestamp;
use serde::Serialize;
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  refgate audit                        every namespace that has been audited
  refgate audit -n shop --since 24h    one, leaving out what was put right before yesterday";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Every namespace, which is the default unless -n names one
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Leave out what was last seen longer ago than this
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    since: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Audit {
    holds: Vec<Hold>,
    /// Those that are in audit mode now.
    namespaces: Vec<Namespace>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dropped: Option<Tally>,
    safe_to_enforce: Vec<String>,
}

#[derive(Serialize)]
struct Hold {
    namespace: String,
    workload: String,
    reason: String,
    message: String,
    /// It would have ended by itself, usually within seconds.
    momentary: bool,
    #[serde(flatten)]
    tally: Tally,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Namespace {
    name: String,
    decided: u64,
    undecided: u64,
    /// Why the latest of those was.
    #[serde(skip_serializing_if = "String::is_empty")]
    undecided_because: String,
    held: u64,
    /// Waits that have not been seen to end.
    open_waits: u64,
    /// Of the first review.
    since: Option<Timestamp>,
}

pub async fn run(options: Options, session: Session, typed_namespace: Option<&str>) -> anyhow::Result<()> {
    let api = &session.api;
    let Installed { namespace, name } = Installed::find(api).await;
    let (report, _) = audit::read(api, audit::path(&namespace, &name))
        .await
        .with_context(|| format!("cannot read the ConfigMap {name}-audit in {namespace}, which the chart installs"))?;
    let report = report.with_context(|| {
        format!("the ConfigMap {name}-audit is not understood; refgate begins it afresh at its next review")
    })?;
    let now = api.clock.now();
    let since = options.since.map_or(Timestamp::MIN, |since| now - since);
    let is_wanted = |name: &str| options.all_namespaces || typed_namespace.is_none_or(|typed| typed == name);
    let mut audited: Vec<String> = match inspect::labelled_namespaces(api).await {
        Ok(labelled) => {
            labelled.into_iter().filter(|labelled| labelled.mode == "audit").map(|labelled| labelled.name).collect()
        }
        Err(error) => {
            output::complain(
                "warning",
                &format!("cannot list namespaces, so some of these may have left audit mode: {error}"),
            );
            report.namespaces.keys().cloned().collect()
        }
    };
    audited.retain(|name| is_wanted(name));

    let lately = report.causes().filter(|(namespace, _, cause)| is_wanted(namespace) && cause.tally.last >= since);
    let holds = lately.map(|(namespace, workload, cause)| Hold {
        namespace: namespace.clone(),
        workload: workload.clone(),
        reason: cause.reason.clone(),
        message: cause.message.clone(),
        momentary: is_momentary(&cause.reason) && !cause.lasted,
        tally: Tally { count: cause.tally.count.max(1), ..cause.tally },
    });
    let summary = |name: &String| {
        let known = report.namespaces.get(name).cloned().unwrap_or_default();
        let [decided, undecided, held] =
            [known.decided, known.undecided, known.held].map(|tally| tally.map_or(0, |tally| tally.count));
        let since = known.decided.iter().chain(&known.undecided).map(|tally| tally.first).min();
        let open_waits = known.open_waits();
        Namespace {
            name: name.clone(),
            decided,
            undecided,
            undecided_because: known.undecided_because,
            held,
            open_waits,
            since,
        }
    };
    let is_safe = |name: &&String| report.namespaces.get(*name).is_some_and(|known| known.is_safe(since));
    let audit = Audit {
        holds: holds.collect(),
        namespaces: audited.iter().map(summary).collect(),
        dropped: report.dropped.filter(|dropped| dropped.last >= since),
        safe_to_enforce: audited.iter().filter(is_safe).cloned().collect(),
    };
    output::print(&options.output.render(&audit, |wide| render(&audit, wide, now, &session.suggest))?)?;
    Ok(())
}

fn render(audit: &Audit, wide: bool, now: Timestamp, suggest: &Suggester) -> String {
    let time = |at: Timestamp| {
        if wide {
            at.to_string()
        } else {
            format!("{} ago", output::age(now.duration_since(at).try_into().unwrap_or_default()))
        }
    };
    let table = |header: &[&str], rows: Vec<Vec<String>>| {
        output::table(&[vec![header.iter().map(ToString::to_string).collect()], rows].concat())
    };
    let hold = |Hold { namespace, workload, reason, message, momentary, tally }: &Hold| {
        let why = format!("{message}{}", if *momentary { " (ends by itself)" } else { "" });
        vec![
            namespace.clone(),
            workload.clone(),
            tally.count.to_string(),
            time(tally.first),
            time(tally.last),
            reason.clone(),
            why,
        ]
    };
    let mut text = match audit.holds.as_slice() {
        [] if audit.namespaces.iter().any(|namespace| namespace.held > 0) => {
            "Nothing would have been held in that time. The counts below are for the whole audit.\n".into()
        }
        [] => "Nothing would have been held.\n".into(),
        holds => table(
            &["NAMESPACE", "WORKLOAD", "COUNT", "FIRST", "LAST", "REASON", "WOULD WAIT BECAUSE"],
            holds.iter().map(hold).collect(),
        ),
    };
    if let Some(Tally { count: causes, last, .. }) = audit.dropped {
        let dropped = format!(
            "The report is full, and has dropped {} last seen up to {}.",
            count(causes as usize, "older cause"),
            time(last)
        );
        text += &format!("{}\n", paint(CAUTION, &dropped));
    }
    if audit.namespaces.is_empty() {
        return format!("{text}\nNo namespace is in audit mode. To begin: {}\n", suggest.label("NAME", "audit"));
    }
    let namespace = |Namespace { name, decided, undecided, held, since, .. }: &Namespace| {
        vec![
            name.clone(),
            since.map_or("no Pod yet".into(), time),
            decided.to_string(),
            held.to_string(),
            undecided.to_string(),
        ]
    };
    text += "\n";
    text += &table(
        &["NAMESPACE", "AUDITED SINCE", "CHECKED", "WOULD HOLD", "UNDECIDED"],
        audit.namespaces.iter().map(namespace).collect(),
    );
    for Namespace { name, undecided_because, open_waits, .. } in &audit.namespaces {
        if !undecided_because.is_empty() {
            text += &format!(
                "{}\n",
                paint(CAUTION, &format!("In {name}, the last undecided review: {undecided_because}."))
            );
        }
        if *open_waits > 0 {
            let open = format!(
                "In {name}, not yet seen to end: {}. Look again in a minute.",
                count(*open_waits as usize, "wait")
            );
            text += &format!("{}\n", paint(CAUTION, &open));
        }
    }
    let verdict = match audit.safe_to_enforce.as_slice() {
        [] if audit.namespaces.iter().any(|namespace| namespace.open_waits > 0) => paint(
            PLAIN,
            "Safe to enforce: none yet. If a replica has restarted during a wait, look again with --since.",
        ),
        [] if audit.holds.iter().all(|hold| hold.momentary) => {
            paint(PLAIN, "Safe to enforce: none yet. Too few new Pods have been checked.")
        }
        [] => paint(PLAIN, "Safe to enforce: none yet. Put right what would be held, and look again with --since."),
        safe => paint(GOOD, &format!("Safe to enforce: {}", text::some_of(safe, usize::MAX, ", "))),
    };
    format!("{text}\n{verdict}\n")
}
