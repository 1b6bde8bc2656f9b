//! The sentences for findings. The alternate form, `{:#}`, leaves out the places in the Pod.

use crate::model::{
    Finding,
    names::WAIT_FOR,
    needs::{
        MAX_OBJECTS,
        annotations::{Expected, WantedCondition},
    },
    stale::steer::StaleObject,
    text::{self, quote},
    verdict::{
        evidence::{Lag, Lagging},
        facts::Placeholder,
        finding::{Blocked, Cause, Dependency, Doubt, Problem, ResourceProblem, Shortfall, Unsynced},
    },
};
use std::{fmt, time::Duration};

/// Room for about 200 findings, and small beside the 1.5 MiB that etcd allows a Pod.
const MESSAGE_BYTES: usize = 16 * 1024;

/// All findings in one line.
pub fn list(findings: &[Finding]) -> String {
    let sentences: Vec<_> = findings.iter().map(Finding::to_string).collect();
    let mut bytes = 0;
    let fits = |sentence: &&String| {
        bytes += sentence.len() + 2;
        bytes <= MESSAGE_BYTES
    };
    let fitting = sentences.iter().take_while(fits).count();
    text::some_of(sentences, fitting.max(1), "; ")
}

pub fn overdue(findings: &[Finding], timeout: Duration) -> String {
    format!("Still held after the timeout of {}: {}", text::duration(timeout), list(findings))
}

pub fn refused(refusal: &str) -> String {
    format!("refgate cannot release it, and keeps trying: {refusal}")
}

/// The same without the places, so that Pods that wait for the same thing say the same.
pub fn summary(findings: &[Finding]) -> String {
    text::some_of(findings.iter().map(|finding| format!("{finding:#}")), 10, "; ")
}

/// A stored message without the places in brackets, for the commands that have only the condition to go by.
pub fn gist(message: &str) -> String {
    let mut gist = String::new();
    let mut depth = 0usize;
    let mut quoted = false;
    let mut escaped = false;
    for c in message.chars() {
        match c {
            '"' if !escaped => quoted = !quoted,
            '(' if !quoted => depth += 1,
            _ => {}
        }
        escaped = c == '\\' && !escaped;
        match c {
            '(' if !quoted && depth == 1 => gist.truncate(gist.trim_end().len()),
            ')' if !quoted && depth > 0 => depth -= 1,
            _ if depth == 0 => gist.push(c),
            _ => {}
        }
    }
    gist
}

/// A sentence without a full stop.
impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::InvalidAnnotation(complaint) => f.write_str(complaint),
            Cause::TooManyReferences => {
                write!(f, "it names more than {MAX_OBJECTS} Secrets and ConfigMaps, so none is checked")
            }
            Cause::Unreadable { data, error } => write!(f, "{} cannot be read: {error}", data.titled()),
            Cause::OutOfTime => f.write_str("its check did not finish in time"),
            Cause::Data { data, problem, .. } if f.alternate() => write!(f, "{} {problem}", data.titled()),
            Cause::Data { data, problem, places } => {
                let places = text::some_of(places.iter().map(ToString::to_string), 5, "; ");
                write!(f, "{} {problem} ({places})", data.titled())
            }
            Cause::Unlisted(entry) => write!(
                f,
                "{WAIT_FOR} entry {} is not understood: its kind is not secret or configmap, nor one of the chart's waitFor.resources",
                quote(entry)
            ),
            Cause::AwaitsOwner(entry) => {
                write!(
                    f,
                    "{WAIT_FOR} entry {} names what the Pod itself belongs to, so it could never be met",
                    quote(entry)
                )
            }
            Cause::NotServed(resource) => {
                write!(f, "{resource} does not exist: the cluster does not serve {} ({WAIT_FOR})", resource.of)
            }
            Cause::ResourceUnreadable { resource, error } | Cause::ProducerUnreadable { producer: resource, error } => {
                write!(f, "{resource} cannot be read: {error}")
            }
            Cause::Resource(shortfall) => shortfall.fmt(f),
            Cause::Producer(unsynced) => unsynced.fmt(f),
            Cause::ProducersUnlisted(error) => write!(f, "the producers in this namespace cannot be listed: {error}"),
            Cause::RolloutUnreadable(error) => write!(f, "the workload that it belongs to cannot be read: {error}"),
            Cause::MayBeApplied { dependency, manager } => {
                let installer =
                    if manager.starts_with("kubectl") { "kubectl".into() } else { text::printable(manager) };
                write!(f, "{dependency} may still be changed by the {installer} apply that is under way")
            }
            Cause::HelmUnread => {
                f.write_str("refgate has yet to see whether this Helm release changes something that it reads")
            }
            Cause::HelmUnreadable(error) => write!(f, "the record of its Helm release cannot be read: {error}"),
            Cause::HelmPending { dependency, .. } => {
                let indirectly = if matches!(dependency, Dependency::Data(_)) { "the producer of " } else { "" };
                write!(f, "Helm has yet to apply its change to {indirectly}{dependency}")
            }
            Cause::ServersUnknown(error) => write!(f, "the API servers are not known yet: {error}"),
            Cause::ServersSought => f.write_str("waiting a few seconds for refgate to find every API server"),
            Cause::CacheBehind(lagging) => lagging.fmt(f),
            Cause::WatchBehind(data) => {
                write!(f, "{} has changed, and refgate's own watch has not reported that yet", data.titled())
            }
            Cause::NodeLettingGo { data, node } => {
                write!(f, "waiting a few seconds for {node} to let go of its old copy of {}", data.titled())
            }
            Cause::NodesInDoubt(data) => write!(f, "every node that fits may hold an old copy of {}", data.titled()),
            Cause::RecentGap(data) => write!(
                f,
                "a Pod that was deleted just before refgate began to watch may keep an old copy of {}. Waiting a few \
                 seconds for it to go",
                data.titled()
            ),
            Cause::CopiesUnknown(error) => write!(f, "cannot look for nodes with a stale copy: {error}"),
            Cause::StaleNodes(blocked) => blocked.fmt(f),
            Cause::SteeringRefused(refusal) => {
                write!(
                    f,
                    "some node has a stale copy, and the node affinity that would keep it away was refused: {refusal}"
                )
            }
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Problem::InvalidName => f.write_str("cannot exist: that is not a valid name"),
            Problem::Absent => f.write_str("does not exist"),
            Problem::Deleting => f.write_str("is being deleted"),
            Problem::KeyMissing(key) | Problem::Unmet(WantedCondition::Key(key)) => {
                write!(f, "has no key {}", quote(key))
            }
            Problem::KeyEmpty(key) => write!(f, "has an empty key {}", quote(key)),
            Problem::KeyOnlyBinary(key) => {
                write!(f, "has key {} only in binaryData, which env does not read", quote(key))
            }
            Problem::Placeholder(Placeholder::Unfilled(unfilled)) => {
                write!(f, "has not been filled by {} yet", unfilled.by)
            }
            Problem::Placeholder(Placeholder::BlankKey(key)) => {
                write!(f, "is a placeholder with a blank {}", quote(key))
            }
            Problem::Unmet(WantedCondition::Version(version)) => {
                write!(f, "has not reached resourceVersion {}", text::shorten(&version.to_string(), 64))
            }
            Problem::Unmet(WantedCondition::Uid(uid)) => write!(f, "does not have UID {}", quote(uid)),
            Problem::Unmet(WantedCondition::Annotation((name, Expected::AtLeast(least)))) => {
                write!(
                    f,
                    "does not have annotation {} with a number of at least {:0>1}",
                    quote(name),
                    text::shorten(least, 64)
                )
            }
            Problem::Unmet(WantedCondition::Annotation((name, Expected::Exactly(value)))) => {
                write!(f, "does not have annotation {} with the value {}", quote(name), quote(value))
            }
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ", self.kind, quote(&self.resource.name))?;
        match &self.problem {
            ResourceProblem::Absent => Problem::Absent.fmt(f)?,
            ResourceProblem::Deleting => Problem::Deleting.fmt(f)?,
            ResourceProblem::Condition { wanted, status, found } => {
                write!(f, "does not have the condition {wanted}={status}")?;
                found.iter().try_for_each(|found| write!(f, ": it is {found}"))?
            }
            ResourceProblem::Outdated(wanted) => {
                write!(f, "has the condition {wanted} only from before its latest change")?
            }
            ResourceProblem::Undated(wanted) => write!(
                f,
                "has the condition {wanted}, but with no observedGeneration, so that it may be from before its latest change"
            )?,
        }
        if f.alternate() { Ok(()) } else { write!(f, " ({WAIT_FOR})") }
    }
}

/// It never quotes the producer's own message, which can hold anything that its backend said.
impl fmt::Display for Unsynced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Unsynced { namespace, data, producer, kind, has_failed, doubt, .. } = self;
        let state = match doubt {
            Some(Doubt::Expression(field)) => {
                format!("refgate cannot judge: its declaration's expression for {field} fails")
            }
            Some(Doubt::NoSign) => "does not show that it has synced its latest change".into(),
            None if *has_failed => "has failed to sync its latest change".into(),
            None => "has not synced its latest change yet".into(),
        };
        let place = if producer.of.namespaced { format!("-n {namespace} ") } else { String::new() };
        let data = data.titled();
        let name = quote(&producer.name);
        write!(f, "{data} is written by {kind} {name}, which {state}. See: kubectl describe {place}{producer}")
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dependency::Data(data) => f.write_str(&data.titled()),
            Dependency::Resource(resource) => resource.fmt(f),
        }
    }
}

impl fmt::Display for Lagging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = self.data.titled();
        let server = &self.server;
        match &self.lag {
            Lag::LacksVersion => write!(f, "{data} has not reached the cache of API server {server} yet"),
            Lag::HasDeletedObject => write!(f, "{data} was deleted, but is still in the cache of API server {server}"),
            Lag::Silent => write!(f, "{data} cannot be confirmed: API server {server} does not answer"),
            Lag::Refused(error) => write!(f, "{data} cannot be confirmed on {server}: {error}"),
        }
    }
}

fn fate(recreated: bool) -> &'static str {
    if recreated { "was deleted and created again" } else { "was deleted" }
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Blocked { namespace, data, recreated, nodes, easiest, pods } = self;
        let nodes = text::some_of(nodes, 10, ", ");
        write!(
            f,
            "{} {}, and every node that fits ({nodes}) holds the old, immutable copy. ",
            data.titled(),
            fate(*recreated)
        )?;
        if pods.is_empty() {
            return write!(f, "Waiting for {easiest} to let go of the Pods that have just ended there");
        }
        let pods = text::some_of(pods, 50, " ");
        write!(f, "To free {easiest}, delete the Pods that keep it: kubectl delete pod -n {namespace} {pods}")
    }
}

impl fmt::Display for StaleObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = text::some_of(self.nodes.keys(), 10, ", ");
        write!(f, "{} {}, and the old copy may remain on {nodes}", self.data.titled(), fate(self.recreated))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_gist_leaves_out_the_places() {
        let message =
            r#"Secret "a(" has no key "k" (container "c)\"", env A; volume "v"); Secret "b" does not exist (x)"#;
        assert_eq!(super::gist(message), r#"Secret "a(" has no key "k"; Secret "b" does not exist"#);
    }
}
