//! The sentences for findings, and the only code that reads them back from a stored condition.

use crate::model::{
    Finding,
    check::{
        evidence::{Lag, Lagging},
        facts::Placeholder,
        finding::{Blocked, Cause, Problem},
        stale::StaleObject,
    },
    needs::{MAX_OBJECTS, annotations::Condition},
    text::{self, quote},
};
use std::{fmt, time::Duration};

/// Room for about 200 findings, and small beside the 1.5 MiB that etcd allows a Pod.
const MESSAGE_BYTES: usize = 16 * 1024;
const OVERDUE: &str = "Still held after the timeout of ";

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
    format!("{OVERDUE}{}: {}", text::duration(timeout), list(findings))
}

pub fn refused(refusal: &str) -> String {
    format!("refgate cannot release it, and keeps trying: {refusal}")
}

/// Whether a stored message was made by [`overdue`].
pub fn is_overdue(message: &str) -> bool {
    message.starts_with(OVERDUE)
}

/// A stored message without the places in brackets, so that Pods that wait for the same thing say the same.
pub fn gist(message: &str) -> String {
    let (mut gist, mut depth, mut quoted, mut escaped) = (String::new(), 0usize, false, false);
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
            Cause::Data { data, problem, places } => {
                let places = text::some_of(places.iter().map(ToString::to_string), 5, "; ");
                write!(f, "{} {problem} ({places})", data.titled())
            }
            Cause::ServersUnknown(error) => write!(f, "the API servers are not known yet: {error}"),
            Cause::CacheBehind(lagging) => lagging.fmt(f),
            Cause::WatchBehind(data) => {
                write!(f, "{} has changed, and refgate's own watch has not reported that yet", data.titled())
            }
            Cause::NodeLettingGo { data, node } => {
                write!(f, "waiting a few seconds for {node} to let go of its old copy of {}", data.titled())
            }
            Cause::RecentGap(data) => write!(
                f,
                "a Pod that was deleted just before refgate began to watch may keep an old copy of {}. Waiting a few \
                 seconds for it to go",
                data.titled()
            ),
            Cause::CopiesUnknown(error) => write!(f, "cannot look for nodes with a stale copy: {error}"),
            Cause::StaleNodes(blocked) => blocked.fmt(f),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Problem::InvalidName => f.write_str("cannot exist: that is not a valid name"),
            Problem::Absent => f.write_str("does not exist"),
            Problem::Deleting => f.write_str("is being deleted"),
            Problem::KeyMissing(key) | Problem::Unmet(Condition::Key(key)) => write!(f, "has no key {}", quote(key)),
            Problem::KeyEmpty(key) => write!(f, "has an empty key {}", quote(key)),
            Problem::KeyOnlyBinary(key) => {
                write!(f, "has key {} only in binaryData, which env does not read", quote(key))
            }
            Problem::Placeholder(Placeholder::UnfilledReplica) => {
                f.write_str("has not been filled by kubernetes-replicator yet")
            }
            Problem::Placeholder(Placeholder::BlankKey(key)) => {
                write!(f, "is a placeholder with a blank {}", quote(key))
            }
            Problem::Unmet(Condition::Version(version)) => {
                write!(f, "has not reached resourceVersion {}", text::shorten(&version.to_string(), 64))
            }
            Problem::Unmet(Condition::Uid(uid)) => write!(f, "does not have UID {}", quote(uid)),
            Problem::Unmet(Condition::Annotation((name, value))) => {
                write!(f, "does not have annotation {} with the value {}", quote(name), quote(value))
            }
        }
    }
}

impl fmt::Display for Lagging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (data, server) = (self.data.titled(), &self.server);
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
        let Blocked { namespace, data, recreated, nodes, easiest, certain, pods } = self;
        let holds = if *certain { "holds the old, immutable copy" } else { "may hold an old, immutable copy" };
        let nodes = text::some_of(nodes, 10, ", ");
        write!(f, "{} {}, and every node that fits ({nodes}) {holds}. ", data.titled(), fate(*recreated))?;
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
