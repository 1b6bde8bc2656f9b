//! What to do next.

use super::{Change, Explanation, InStore, Reference, State};
use crate::{
    cli::{connection::Session, suggest::Suggester, target::Target},
    cluster::inspect,
    model::{
        DataRef, Facts, Finding, Kind, Reason,
        hold::workload::{HeldKind, HeldWorkload},
        names,
        needs::Need,
        text::{self, quote},
        verdict::finding::Problem,
    },
};
use std::collections::HashMap;

pub struct Advisor<'a> {
    session: &'a Session,
    hook: Option<&'static str>,
    names: HashMap<Kind, Vec<String>>,
}

impl<'a> Advisor<'a> {
    pub fn new(session: &'a Session, hook: Option<&'static str>) -> Self {
        Self { session, hook, names: HashMap::new() }
    }

    async fn names(&mut self, kind: Kind) -> &[String] {
        if !self.names.contains_key(&kind) {
            self.names.insert(
                kind,
                inspect::object_names(&self.session.api, &self.session.namespace, kind).await.unwrap_or_default(),
            );
        }
        &self.names[&kind]
    }

    pub async fn advise(
        &mut self,
        need: &Need,
        reference: &Reference,
        facts: Option<&Facts>,
        findings: &[&Finding],
    ) -> Vec<String> {
        let mut next = Vec::new();
        for finding in findings {
            let step = match (finding.reason(), facts) {
                (Reason::ObjectMissing, None) => self.missing(&need.object).await,
                (Reason::ObjectMissing, Some(_)) => "let its finalizers finish, then create it again".into(),
                (Reason::KeyMissing, Some(facts)) => missing_key(finding.problem(), facts),
                (Reason::ProducerFailed, _) => {
                    "find out from the producer why it has failed; the Pod starts once it has synced".into()
                }
                (Reason::ProducerPending, _) => "if this lasts, look at the producer's controller".into(),
                (Reason::Placeholder, _) => "look at the controller that should fill it".into(),
                (Reason::ExpectationUnmet, _) => format!("update the object, or correct {}", names::WAIT_FOR),
                (Reason::CacheBehind, _) => {
                    "wait for that cache; if it stays behind, look at that API server and its etcd".into()
                }
                _ => continue,
            };
            if !next.contains(&step) {
                next.push(step);
            }
        }
        if let Some(hook) =
            self.hook.filter(|_| findings.iter().any(|finding| finding.reason() <= Reason::ExpectationUnmet))
        {
            next.push(format!("this is {hook}, so the release's ordinary objects are applied only after it. If this is one, make it an earlier hook"));
        }
        match (reference.node_may_read, &reference.stored) {
            (Some(false), InStore::Present { .. }) => next.push(
                "it exists, but the node authorizer has not caught up with this Pod; that heals by itself".into(),
            ),
            (Some(true), InStore::Absent) if !findings.is_empty() => {
                next.push("the mount fails because it is missing, not because of the node authorizer".into())
            }
            _ => {}
        }
        let changed = reference
            .confirmed
            .as_ref()
            .is_some_and(|confirmed| [Change::Updated, Change::Recreated, Change::Created].contains(&confirmed.since));
        if changed && need.uses.iter().any(|used| used.place.is_env()) {
            next.push("a running container keeps its env; restart the Pod for the new values".into());
        }
        next
    }

    async fn missing(&mut self, object: &DataRef) -> String {
        let other = if object.kind == Kind::Secret { Kind::ConfigMap } else { Kind::Secret };
        if self.names(other).await.contains(&object.name) {
            return format!("did you mean the {} of that name?", other.title());
        }
        let namespace = &self.session.namespace;
        match text::nearest(&object.name, self.names(object.kind).await.iter().map(String::as_str)) {
            Some(near) => format!("did you mean {}?", quote(near)),
            None if object.can_exist() => format!("create it in namespace {namespace}"),
            None => "correct the name".into(),
        }
    }

    pub fn conclude(&self, explanation: &Explanation, target: &Target, findings: &[Finding]) -> Vec<String> {
        let namespace = &self.session.namespace;
        let mut next = Vec::new();
        if findings.iter().any(|finding| finding.reason() == Reason::InvalidAnnotation) {
            next.push("correct or remove the annotation; on a held Pod that takes effect at once".into());
        }
        if explanation.state == State::Held {
            if findings.iter().any(|finding| finding.problem() == Some(&Problem::Absent)) {
                next.push(format!(
                    "rarely, an object is made only once the Pod has a node or an address, which the hold prevents; then list it in {}, \
                     on the Pod or on the namespace, with * for a generated part",
                    names::IGNORE
                ));
            }
            if explanation.reported.is_empty() {
                next.push("refgate has not reported on it yet; if this lasts, run: refgate doctor".into());
            }
            if matches!(target.kind.title, "Pod" | "Job") {
                let release = self.session.suggest.on("refgate release", &target.to_string(), namespace);
                next.push(format!("to let it go unchecked: {release}"));
            }
        }
        next
    }
}

/// What the API rejects as invalid, it rejects from `refgate release` too.
pub fn after_refusal(held: &HeldWorkload, suggest: &Suggester) -> Option<String> {
    held.waiting.as_ref().filter(|waiting| waiting.is_for(Reason::ReleaseFailed) && held.id.kind == HeldKind::Pod)?;
    let delete = suggest.on("kubectl delete", &format!("pod/{}", held.id.name), &held.id.namespace);
    let then = match held.origin.owner() {
        Some(owner) if owner.is_controller => "its controller makes another",
        _ => "create it again from its manifest",
    };
    Some(format!("if the release is rejected as invalid, no update can let it go. Run {delete}, and {then}"))
}

fn missing_key(problem: Option<&Problem>, facts: &Facts) -> String {
    let keys = || facts.keys.keys().map(String::as_str);
    match problem {
        Some(Problem::KeyEmpty(key)) => format!("give {} a value", quote(key)),
        Some(Problem::KeyOnlyBinary(key)) => format!("move {} to data", quote(key)),
        Some(Problem::KeyMissing(key)) => match text::nearest(key, keys()) {
            Some(near) => format!("did you mean the key {}?", quote(near)),
            None if facts.keys.is_empty() => format!("add the key {}; it has none yet", quote(key)),
            None => format!("add the key {}; it has {}", quote(key), text::some_of(keys(), 8, ", ")),
        },
        _ => "add the key".into(),
    }
}
