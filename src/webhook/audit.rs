//! Audit mode's view of a Pod after its review. Nothing holds that Pod, so no controller looks at it.
//!
//! A review must answer at once. So it cannot see whether a wait ends, and may not even finish its check.

use crate::{
    cluster::{client::barrier::ReadBarrier, write::audit::AuditLog},
    gather::{Check, Checker, Depth},
    model::{
        Finding, Needs,
        audit::is_momentary,
        fingerprint,
        needs::{origin::Origin, policy::BRIEF},
        stale::placement::Placement,
        verdict::{decide::Verdict, evidence::Progress, message},
    },
};
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

const PAUSE: Duration = Duration::from_secs(1);
/// Each makes a few reads a second, for a minute at most.
const MOST_IN_A_NAMESPACE: usize = 32;
const MOST_IN_ALL: usize = 256;

pub struct Auditor {
    checker: Arc<Checker>,
    log: Arc<AuditLog>,
    /// The namespace of each Pod that is being followed, by a hash of its workload and its needs.
    following: Mutex<HashMap<u64, String>>,
}

/// A Pod or Job that would have been held.
pub struct Reviewed {
    pub needs: Needs,
    pub origin: Origin,
    pub placement: Option<Placement>,
    /// What the review found against it. It is empty if the review came to no verdict.
    pub findings: Vec<Finding>,
}

impl Auditor {
    pub fn new(checker: Arc<Checker>, log: Arc<AuditLog>) -> Self {
        Self { checker, log, following: Mutex::default() }
    }

    /// `None` stands for one that would not have waited.
    pub fn note(self: &Arc<Self>, namespace: &str, workload: String, reviewed: Option<Reviewed>) {
        let Some(reviewed) = reviewed else {
            return self.log.note(|report, now| report.note(namespace, &workload, &[], now));
        };
        if !reviewed.findings.is_empty() {
            self.log.note(|report, now| report.note(namespace, &workload, &reviewed.findings, now));
        }
        let key = fingerprint((namespace, &workload, &reviewed.needs));
        let mut following = self.following.lock();
        if !may_end_by_itself(&reviewed.findings) || following.contains_key(&key) {
            return;
        }
        let in_namespace = following.values().filter(|other| *other == namespace).count();
        if following.len() >= MOST_IN_ALL || in_namespace >= MOST_IN_A_NAMESPACE {
            let why = "too many Pods were waiting at once for each to be followed";
            return self.log.note(|report, now| report.note_undecided(namespace, why, now));
        }
        following.insert(key, namespace.into());
        let mut created = Timestamp::UNIX_EPOCH;
        self.log.note(|report, now| {
            report.note_followed(namespace, now);
            created = now;
        });
        let auditor = self.clone();
        let namespace = namespace.to_owned();
        tokio::spawn(async move {
            let lasting = auditor.follow(&namespace, &workload, &reviewed, created).await;
            auditor.log.note(|report, now| report.note_concluded(&namespace, &workload, &lasting, now));
            auditor.following.lock().remove(&key);
        });
    }

    /// Checks it again and again, as the controller would. Returns what is still unmet after a minute.
    async fn follow(&self, namespace: &str, workload: &str, reviewed: &Reviewed, created: Timestamp) -> Vec<Finding> {
        let began = Instant::now();
        let mut progress = Progress::default();
        let mut is_noted = !reviewed.findings.is_empty();
        loop {
            let check = Check {
                namespace,
                needs: &reviewed.needs,
                origin: &reviewed.origin,
                placement: reviewed.placement.as_ref(),
                created: Some(created),
                barrier: ReadBarrier::now(),
                depth: Depth::Full,
                patience: PAUSE,
                earlier: None,
                progress: Some(&progress),
            };
            // The Pod has really started, so what its absence would cost has changed. Only the findings count.
            let findings = match self.checker.check(check).await.verdict {
                Verdict::Release(clearance) => clearance.waived,
                Verdict::Hold { findings, progress: further, .. } => {
                    progress = further;
                    findings
                }
            };
            let (undecided, found): (Vec<_>, Vec<_>) = findings.into_iter().partition(Finding::is_undecided);
            if !is_noted && (undecided.is_empty() || !found.is_empty()) {
                self.log.note(|report, now| report.note(namespace, workload, &found, now));
                is_noted = true;
                if !may_end_by_itself(&found) {
                    return Vec::new();
                }
            }
            if found.is_empty() && undecided.is_empty() {
                return found;
            }
            if began.elapsed() >= BRIEF {
                if is_noted {
                    return [found, undecided].concat();
                }
                self.log.note(|report, now| report.note_undecided(namespace, &message::summary(&undecided), now));
                return Vec::new();
            }
            sleep(PAUSE).await;
        }
    }
}

fn may_end_by_itself(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| is_momentary(finding.reason().name()))
}
