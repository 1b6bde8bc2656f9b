//! Whether the namespaces' labels and annotations have the effect that they seem to have.

use super::{Installed, Verdict, failed, ok, warning};
use crate::{
    cli::{connection::Session, release::held_in, suggest::Suggester},
    cluster::inspect::Labelled,
    model::text,
};
use std::collections::BTreeSet;

/// Leaves in `labelled` those that are really gated. `listed` is the chart's `rbac.namespaces`, if that is set.
pub(super) fn labels(
    labelled: &mut Vec<Labelled>,
    place: Option<&Installed>,
    listed: Option<&BTreeSet<String>>,
    suggest: &Suggester,
) -> Verdict {
    labelled.retain(|labelled| labelled.mode != "false");
    let is_exempt = |name: &str| name == "kube-system" || place.is_some_and(|place| place.namespace == name);
    let in_vain =
        Vec::from_iter(labelled.extract_if(.., |Labelled { name, mode, .. }| {
            is_exempt(name) || !["true", "audit"].contains(&mode.as_str())
        }));
    let unlisted = Vec::from_iter(
        labelled.extract_if(.., |labelled| listed.is_some_and(|listed| !listed.contains(&labelled.name))),
    );
    let list = |all: &[Labelled]| {
        text::some_of(all.iter().map(|Labelled { name, mode, .. }| format!("{name} ({mode})")), 10, ", ")
    };
    if !unlisted.is_empty() {
        warning(
            format!("labelled, but not in rbac.namespaces, and so left alone: {}", list(&unlisted)),
            "add them to that value of the chart, or remove the label",
        )
    } else if !in_vain.is_empty() {
        let remedy = "the value must be true or audit, and kube-system and refgate's own namespace are never gated";
        warning(format!("the label has no effect on {}", list(&in_vain)), remedy)
    } else if labelled.is_empty() {
        warning("none has opted in", suggest.label("NAME", "true"))
    } else {
        ok(list(labelled))
    }
}

pub(super) fn defaults(labelled: &[Labelled]) -> Verdict {
    let complaints = labelled.iter().flat_map(|Labelled { name, defaults, .. }| {
        defaults.complaints.iter().map(move |complaint| format!("{name}: {complaint}"))
    });
    match text::some_of(complaints, 5, "; ") {
        none if none.is_empty() => ok("every namespace's annotations are understood".into()),
        complaints => {
            warning(complaints, "correct them with kubectl annotate namespace; until then they have no effect")
        }
    }
}

/// Only Helm's hooks can release what is held in a namespace that is taken off the list.
pub(super) async fn stranded(
    Session { api, suggest, .. }: &Session,
    listed: &BTreeSet<String>,
) -> anyhow::Result<Verdict> {
    let held = held_in(api, None).await?;
    let outside =
        BTreeSet::from_iter(held.iter().map(|workload| &workload.id.namespace).filter(|name| !listed.contains(*name)));
    Ok(match outside.first() {
        None => ok("nothing is held outside rbac.namespaces".into()),
        Some(first) => failed(
            format!("something is held where refgate has no access: {}", text::some_of(&outside, 10, ", ")),
            suggest.command("refgate release --all", &["-n", first]),
        ),
    })
}
