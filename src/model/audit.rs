//! What audit mode would have held, summed up by workload and cause.
//!
//! A [`AuditReport`] is stored as JSON, and later releases must read format 1: add fields, and change none.

use crate::model::{Finding, Reason, text, verdict::message};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const FORMAT: u32 = 1;
/// A cause takes about 300 bytes, and 1 kB at most. A ConfigMap holds 1 MiB, so the bytes have a limit too.
pub const MOST_CAUSES: usize = 1500;
pub const MOST_NAMESPACES: usize = 1500;
const MOST_BYTES: usize = 800 << 10;
const MESSAGE_BYTES: usize = 300;
/// So that one Pod with a thousand mistakes does not push out everything else.
const CAUSES_PER_REVIEW: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AuditReport {
    pub v: u32,
    pub namespaces: BTreeMap<String, AuditedNamespace>,
    /// What was left out to stay within the limits, oldest first. It counts causes.
    pub dropped: Option<Tally>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AuditedNamespace {
    /// The reviews that came to a verdict.
    pub decided: Option<Tally>,
    /// Those that ran out of time, or could not read something.
    pub undecided: Option<Tally>,
    /// Those that would have been held for longer than a moment. It outlasts the causes that were dropped.
    pub held: Option<Tally>,
    /// Why the latest review was undecided.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub undecided_because: String,
    /// The waits that were followed after their review, to see whether they end, and those of them that came to a result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub followed: Option<Tally>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concluded: Option<Tally>,
    /// By workload, and then by reason and object.
    pub workloads: BTreeMap<String, BTreeMap<String, AuditedCause>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuditedCause {
    pub reason: String,
    /// From the latest review.
    pub message: String,
    pub tally: Tally,
    /// Such a wait usually ends by itself, but was seen not to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lasted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Tally {
    fn once(at: Timestamp) -> Self {
        let at = Timestamp::from_second(at.as_second()).unwrap_or(at);
        Self { count: 1, first: at, last: at }
    }

    fn and(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            first: self.first.min(other.first),
            last: self.last.max(other.last),
        }
    }
}

fn add(sum: &mut Option<Tally>, more: Option<Tally>) {
    *sum = sum.iter().copied().chain(more).reduce(Tally::and);
}

/// Whether a hold for this reason ends by itself, usually within seconds. Such holds are what refgate is for, and no risk.
pub fn is_momentary(reason: &str) -> bool {
    [Reason::ProducerPending, Reason::ApplyInProgress, Reason::CacheBehind].map(Reason::name).contains(&reason)
}

impl AuditReport {
    pub fn is_empty(&self) -> bool {
        self.namespaces.is_empty()
    }

    fn namespace(&mut self, name: &str) -> &mut AuditedNamespace {
        self.namespaces.entry(name.into()).or_default()
    }

    /// Takes one verdict. `findings` is empty where it would have held nothing.
    pub fn note(&mut self, namespace: &str, workload: &str, findings: &[Finding], now: Timestamp) {
        let (once, known) = (Tally::once(now), self.namespace(namespace));
        add(&mut known.decided, Some(once));
        add(&mut known.held, findings.iter().any(|finding| !is_momentary(finding.reason().name())).then_some(once));
        known.add_findings(workload, findings, once, false);
    }

    pub fn note_undecided(&mut self, namespace: &str, why: &str, now: Timestamp) {
        let known = self.namespace(namespace);
        add(&mut known.undecided, Some(Tally::once(now)));
        known.undecided_because = text::shorten(why, MESSAGE_BYTES);
    }

    /// The namespace is not safe until [`AuditReport::note_concluded`] has followed.
    pub fn note_followed(&mut self, namespace: &str, now: Timestamp) {
        add(&mut self.namespace(namespace).followed, Some(Tally::once(now)));
    }

    /// `lasting` is empty where the wait has ended.
    pub fn note_concluded(&mut self, namespace: &str, workload: &str, lasting: &[Finding], now: Timestamp) {
        let (once, known) = (Tally::once(now), self.namespace(namespace));
        add(&mut known.concluded, Some(once));
        add(&mut known.held, Some(once).filter(|_| !lasting.is_empty()));
        // The review itself has been counted.
        known.add_findings(workload, lasting, Tally { count: 0, ..once }, true);
    }

    pub fn merge(&mut self, other: AuditReport) {
        add(&mut self.dropped, other.dropped);
        for (name, theirs) in other.namespaces {
            let ours = self.namespaces.entry(name).or_default();
            add(&mut ours.decided, theirs.decided);
            if theirs.undecided.map(|tally| tally.last) >= ours.undecided.map(|tally| tally.last) {
                ours.undecided_because = theirs.undecided_because;
            }
            add(&mut ours.undecided, theirs.undecided);
            add(&mut ours.followed, theirs.followed);
            add(&mut ours.concluded, theirs.concluded);
            add(&mut ours.held, theirs.held);
            for (workload, causes) in theirs.workloads {
                for (key, cause) in causes {
                    ours.add_cause(workload.clone(), key, cause);
                }
            }
        }
    }

    pub fn causes(&self) -> impl Iterator<Item = (&String, &String, &AuditedCause)> {
        self.namespaces.iter().flat_map(|(name, namespace)| {
            namespace
                .workloads
                .iter()
                .flat_map(move |(workload, causes)| causes.values().map(move |cause| (name, workload, cause)))
        })
    }

    /// Drops the causes that were last seen longest ago, until `most` are left.
    pub fn keep_newest(&mut self, most: usize) {
        let mut times = Vec::from_iter(self.causes().map(|(_, _, cause)| cause.tally.last));
        let Some(mut excess) = times.len().checked_sub(most).filter(|excess| *excess > 0) else { return };
        let cut = *times.select_nth_unstable(excess - 1).1;
        excess -= times.iter().filter(|time| **time < cut).count();
        for namespace in self.namespaces.values_mut() {
            namespace.workloads.retain(|_, causes| {
                causes.retain(|_, cause| {
                    let is_tied = cause.tally.last == cut && excess > 0;
                    excess -= usize::from(is_tied);
                    let is_dropped = is_tied || cause.tally.last < cut;
                    add(&mut self.dropped, is_dropped.then_some(Tally { count: 1, ..cause.tally }));
                    !is_dropped
                });
                !causes.is_empty()
            });
        }
    }

    /// The JSON to store, after dropping whatever does not fit.
    pub fn encode(mut self) -> String {
        self.v = FORMAT;
        let last_seen = |namespace: &AuditedNamespace| {
            namespace.decided.iter().chain(&namespace.undecided).map(|tally| tally.last).max()
        };
        let mut names =
            Vec::from_iter(self.namespaces.iter().map(|(name, namespace)| (last_seen(namespace), name.clone())));
        names.sort();
        for (last, name) in names.into_iter().rev().skip(MOST_NAMESPACES) {
            let causes = self
                .namespaces
                .remove(&name)
                .map_or(0, |gone| gone.workloads.values().map(BTreeMap::len).sum::<usize>());
            add(&mut self.dropped, last.map(|last| Tally { count: causes as u64, ..Tally::once(last) }));
        }
        let mut most = MOST_CAUSES;
        loop {
            self.keep_newest(most);
            let json = serde_json::to_string(&self).unwrap_or_default();
            if json.len() <= MOST_BYTES || most == 0 {
                return json;
            }
            most = most * 3 / 4;
        }
    }
}

impl AuditedNamespace {
    fn add_findings(&mut self, workload: &str, findings: &[Finding], tally: Tally, lasted: bool) {
        let mut causes = BTreeMap::<_, Vec<_>>::new();
        for finding in findings.iter().take(CAUSES_PER_REVIEW) {
            let key = text::shorten(&finding.waiver(), MESSAGE_BYTES);
            causes.entry((key, finding.reason())).or_default().push(finding.clone());
        }
        for ((key, reason), findings) in causes {
            let message = text::shorten(&message::summary(&findings), MESSAGE_BYTES);
            self.add_cause(workload.into(), key, AuditedCause { reason: reason.name().into(), message, tally, lasted });
        }
    }

    /// The waits that are being followed now, or whose replica stopped before they had ended.
    pub fn open_waits(&self) -> u64 {
        let count = |tally: Option<Tally>| tally.map_or(0, |tally| tally.count);
        count(self.followed).saturating_sub(count(self.concluded))
    }

    fn add_cause(&mut self, workload: String, key: String, cause: AuditedCause) {
        let causes = self.workloads.entry(workload).or_default();
        let lasted = cause.lasted || causes.get(&key).is_some_and(|old| old.lasted);
        let merged = match causes.remove(&key) {
            Some(old) if old.tally.last > cause.tally.last => AuditedCause { tally: old.tally.and(cause.tally), ..old },
            Some(old) => AuditedCause { tally: old.tally.and(cause.tally), ..cause },
            None => cause,
        };
        causes.insert(key, AuditedCause { lasted, ..merged });
    }

    /// Whether there is evidence since then, and all of it says that enforcing would hold nothing for long.
    pub fn is_safe(&self, since: Timestamp) -> bool {
        let lately = |tally: Option<Tally>| tally.filter(|tally| tally.last >= since);
        // If most checks could not finish, the others say little. Counts from before `since` cannot show that they did.
        let is_mostly_decided = |decided: Tally| {
            lately(self.undecided).is_none_or(|undecided| undecided.count <= decided.count && decided.first >= since)
        };
        // The counts cannot be split by time, so one that was lost before `since` is told by the latest having ended.
        let have_all_ended = lately(self.followed).is_none_or(|followed| {
            self.open_waits() == 0
                || (followed.first < since && self.concluded.is_some_and(|concluded| concluded.last >= followed.last))
        });
        lately(self.decided).is_some_and(is_mostly_decided) && lately(self.held).is_none() && have_all_ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Hold,
        testing::{at, from, secret},
        verdict::finding::{self, Dependency, Problem},
    };
    use serde_json::json;

    fn missing(name: &str) -> Finding {
        finding::Cause::Data { data: secret(name), problem: Problem::Absent, places: Vec::new() }.holds(Hold::Timeout)
    }

    #[test]
    fn two_replicas_reports_add_up_and_format_1_is_read() {
        let (mut ours, mut theirs) = (AuditReport::default(), AuditReport::default());
        ours.note("n", "deployment/web", &[missing("db")], at(60));
        theirs.note("n", "deployment/web", &[missing("db")], at(0));
        theirs.note_undecided("n", "", at(0));
        ours.merge(theirs);
        let tally = |count, last| json!({"count": count, "first": "2023-11-14T22:13:20Z", "last": last});
        let both = tally(2, "2023-11-14T22:14:20Z");
        let cause = json!({"reason": "ObjectMissing", "message": "Secret \"db\" does not exist", "tally": both});
        let workloads = json!({"deployment/web": {"ObjectMissing secret/db": cause}});
        let stored = json!({"v": 1, "namespaces": {"n": {"decided": both, "undecided": tally(1, "2023-11-14T22:13:20Z"), "held": both, "workloads": workloads}}});
        assert_eq!(serde_json::from_str::<AuditReport>(&ours.encode()).unwrap(), from(stored));
    }

    #[test]
    fn the_oldest_causes_are_dropped_and_counted_and_their_namespace_stays_unsafe() {
        let mut report = AuditReport::default();
        report.note("old", "pod/p", &[missing("s")], at(0));
        for index in 1..2 * MOST_CAUSES {
            report.note(
                "n",
                &format!("pod/{index}{}", "x".repeat(250)),
                &[missing(&"s".repeat(250))],
                at(index as i64 / 7),
            );
        }
        let json = report.encode();
        let stored: AuditReport = serde_json::from_str(&json).unwrap();
        let (kept, dropped) = (stored.causes().count(), stored.dropped.unwrap());
        assert!(json.len() <= MOST_BYTES && kept > 500 && kept + dropped.count as usize == 2 * MOST_CAUSES);
        assert!(stored.causes().all(|(_, _, cause)| cause.tally.last >= dropped.last));
        assert!(stored.namespaces["old"].workloads.is_empty() && !stored.namespaces["old"].is_safe(at(0)));
    }

    #[test]
    fn a_namespace_is_safe_on_evidence_and_not_for_the_lack_of_it() {
        let applying =
            finding::Cause::MayBeApplied { dependency: Dependency::Data(secret("s")), manager: "kubectl".into() };
        let (confirmed, brief, lasting) =
            (Some(vec![]), Some(vec![applying.holds(Hold::Grace)]), Some(vec![missing("s")]));
        for (reviews, since, want) in [
            (vec![&confirmed, &brief], 0, true),
            (vec![&confirmed, &None], 0, true),
            (vec![&confirmed, &None, &None], 0, false),
            (vec![&None], 0, false),
            (vec![&lasting, &confirmed], 0, false),
            (vec![&lasting, &confirmed], 1, true),
            (vec![&confirmed], 1, false),
            (vec![&confirmed, &confirmed, &None, &confirmed], 2, false),
        ] {
            let mut report = AuditReport::default();
            for (findings, second) in reviews.iter().zip(0..) {
                match findings {
                    Some(findings) => report.note("n", "pod/p", findings, at(second)),
                    None => report.note_undecided("n", "slow", at(second)),
                }
            }
            assert_eq!(report.namespaces["n"].is_safe(at(since)), want, "{reviews:?} since {since}");
        }
    }

    #[test]
    fn a_wait_that_should_end_by_itself_is_safe_only_once_it_has() {
        let pending = [finding::Cause::WatchBehind(secret("s")).holds(Hold::Brief)];
        for (lasting, want) in [(None, false), (Some(&pending[..]), false), (Some(&[][..]), true)] {
            let (mut report, mut later) = (AuditReport::default(), AuditReport::default());
            report.note("n", "pod/p", &pending, at(0));
            report.note_followed("n", at(0));
            if let Some(lasting) = lasting {
                later.note_concluded("n", "pod/p", lasting, at(60));
            }
            report.merge(later);
            let (_, _, cause) = report.causes().next().unwrap();
            assert_eq!((cause.lasted, cause.tally.count), (lasting == Some(&pending), 1));
            assert_eq!(report.namespaces["n"].is_safe(at(0)), want, "{lasting:?}");
        }
    }
}
