//! Draws an explanation as a tree.

use super::{Cache, CacheState, Change, Confirmed, Explanation, InStore, Reference, Revision, State};
use crate::{
    cli::output::{BAD, BOLD, CAUTION, GOOD, PLAIN, count, paint},
    model::text,
};
use anstyle::Style;

/// A label, and its text in a style.
type Leaf = (&'static str, Style, String);

pub fn render(explanation: &Explanation, wide: bool) -> String {
    let Explanation { kind, namespace, name, state, summary, .. } = explanation;
    let style = match state {
        State::Held => BAD,
        State::Unchecked => CAUTION,
        _ if !explanation.unconfirmed.is_empty() => CAUTION,
        State::Released | State::NotHeld => GOOD,
    };
    let mut text = format!(
        "{} in {namespace}: {}\n",
        paint(BOLD, &format!("{}/{name}", kind.to_lowercase())),
        paint(style, summary)
    );
    if !explanation.revisions.is_empty() {
        text += &tree(explanation.revisions.iter().map(|one| revision(one, wide)).collect());
        text += "\nA new Pod from its template:\n";
    }
    text += &tree(explanation.references.iter().map(|one| (one.object.clone(), leaves(one, wide))).collect());
    if explanation.references.is_empty() {
        text += "└─ no Secret or ConfigMap to wait for\n";
    }
    // The controller's message is worth a line where it adds to what this user could find out.
    let adds =
        |message: &&String| wide || (**message != explanation.expected_report && explanation.revisions.is_empty());
    let mut footer = String::new();
    footer.extend(
        explanation.reported.iter().filter(adds).map(|message| format!("refgate reports: {}\n", paint(BAD, message))),
    );
    footer.extend(explanation.problems.iter().map(|problem| format!("Problem: {}\n", paint(BAD, problem))));
    footer.extend(explanation.unconfirmed.iter().map(|group| format!("{}\n", paint(CAUTION, &group.sentence()))));
    footer.extend(explanation.next.iter().map(|step| format!("Next: {}\n", paint(PLAIN, step))));
    if footer.is_empty() { text } else { format!("{text}\n{footer}") }
}

fn tree(branches: Vec<(String, Vec<Leaf>)>) -> String {
    let mut text = String::new();
    for (index, (title, leaves)) in branches.iter().enumerate() {
        let (branch, trunk) = if index + 1 == branches.len() { ("└─", "   ") } else { ("├─", "│  ") };
        text += &format!("{branch} {}\n", paint(BOLD, title));
        for (index, (label, style, content)) in leaves.iter().enumerate() {
            let twig = if index + 1 == leaves.len() { "└─" } else { "├─" };
            text += &format!("{trunk}{twig} {label:9}  {}\n", paint(*style, content));
        }
    }
    text
}

fn revision(revision: &Revision, wide: bool) -> (String, Vec<Leaf>) {
    let Revision { name, number, held, waiting_for, confirmed, unconfirmed, unchecked } = revision;
    let pods = |label, style, names: &[String], note: &str| {
        let shown = text::some_of(names, if wide { usize::MAX } else { 3 }, ", ");
        (!names.is_empty()).then(|| (label, style, format!("{}{note}: {shown}", count(names.len(), "Pod"))))
    };
    let mut leaves = Vec::from_iter(pods("held", BAD, held, ""));
    leaves.extend(waiting_for.iter().map(|gist| ("because", BAD, gist.clone())));
    leaves.extend(pods("confirmed", GOOD, confirmed, ""));
    leaves.extend(pods("released", CAUTION, unconfirmed, ", with something unconfirmed"));
    leaves.extend(pods("unchecked", CAUTION, unchecked, ""));
    (number.map_or(name.clone(), |number| format!("revision {number} ({name})")), leaves)
}

fn leaves(reference: &Reference, wide: bool) -> Vec<Leaf> {
    const MOST_USES: usize = 5;
    let shown = if wide { usize::MAX } else { MOST_USES };
    let mut leaves: Vec<Leaf> =
        reference.used_by.iter().take(shown).map(|place| ("used by", PLAIN, place.clone())).collect();
    if reference.used_by.len() > shown {
        leaves.push(("used by", PLAIN, format!("{} more; see -o wide", reference.used_by.len() - shown)));
    }
    leaves.push(match &reference.stored {
        InStore::Present { uid, rv, immutable } => {
            let uid = if wide { format!(", UID {uid}") } else { String::new() };
            ("stored", PLAIN, format!("version {rv}{}{uid}", if *immutable { ", immutable" } else { "" }))
        }
        InStore::Absent => ("stored", PLAIN, "absent".into()),
        InStore::Unreadable { error } => ("stored", CAUTION, format!("you cannot read it: {error}")),
    });
    leaves.extend(reference.confirmed.as_ref().map(confirmed));
    leaves.extend(reference.caches.iter().map(cache));
    leaves.extend(
        reference.node_may_read.map(|may| {
            if may { ("node", GOOD, "may read it".into()) } else { ("node", BAD, "may not read it".into()) }
        }),
    );
    leaves.extend(reference.problems.iter().map(|problem| ("problem", BAD, problem.clone())));
    leaves.extend(reference.next.iter().map(|step| ("next", CAUTION, step.clone())));
    leaves
}

fn confirmed(Confirmed { pin, since }: &Confirmed) -> Leaf {
    let then = pin.as_ref().map_or("absent".into(), |pin| format!("version {}", pin.rv));
    let (style, change) = match since {
        Change::Unchanged => (GOOD, ", unchanged since"),
        Change::Updated => (CAUTION, ", updated since"),
        Change::Recreated => (CAUTION, ", deleted and created again since"),
        Change::Created => (CAUTION, ", created since"),
        Change::Deleted => (CAUTION, ", deleted since"),
        Change::Unknown => (PLAIN, ""),
    };
    ("confirmed", style, then + change)
}

fn cache(Cache { server, state, rv }: &Cache) -> Leaf {
    let shows = rv.as_ref().map_or("absent".into(), |rv| format!("version {rv}"));
    match state {
        CacheState::Current => ("cache", PLAIN, format!("{server}: {shows}")),
        CacheState::Behind => ("cache", BAD, format!("{server}: {shows}, behind")),
        CacheState::Unknown => ("cache", PLAIN, format!("{server}: cannot be asked from here")),
    }
}
