//! What is held, and what would wake each one.

use super::messages::Earlier;
use crate::{
    cluster::client::{barrier::ReadBarrier, retry::Retry},
    model::{
        Reason, fingerprint,
        hold::{
            ending::Ending,
            workload::{HeldWorkload, Waiting, Why},
        },
        verdict::decide::Wake,
    },
};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};
use tokio::time::Instant;

/// A UID.
pub type EntryKey = Arc<str>;

/// More than happens in a busy cluster while one check runs.
const MOST_RECENT: usize = 4096;

pub struct Entry {
    /// It is trimmed.
    pub workload: Arc<HeldWorkload>,
    pub state: Turn,
    pub barrier: ReadBarrier,
    pub first_seen: Instant,
    pub earlier: Option<Arc<Earlier>>,
    /// The stored object has to be read again before anything else.
    pub outdated: bool,
    pub relabelled: bool,
    /// A hash of what the stored condition says, while it is `False`.
    pub stored_report: Option<u64>,
    /// What the condition ought to say, where it does not yet.
    pub report: Option<Box<Waiting>>,
    /// A hash of what this replica last saw to it that the condition said. Replicas that disagree each say theirs once.
    pub last_reported: Option<u64>,
    /// Why the last check held it.
    pub why: Option<Box<Why>>,
    /// How this replica released it, until the condition says so.
    pub ending: Option<Box<Ending>>,
    pub refused: Option<Refused>,
    pub retry: Option<Box<Retry>>,
    /// Whether it has been seen since the current list began.
    pub listed: bool,
    /// The hashes under which it is in [`Index::waiters`].
    wake: Box<[u64]>,
}

/// Which write the API refused last time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    Release,
    Condition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Until something wakes it.
    Idle,
    /// `timer` is later than `due` while another replica has its turn.
    Timed {
        due: Instant,
        timer: Instant,
    },
    /// It is due, but has been refused, and waits for its turn among the retries.
    Paced,
    Queued,
    /// A task has it. `again` is when the next one is due, if that is known already.
    Busy {
        again: Option<Instant>,
    },
}

impl Entry {
    pub fn new(mut workload: HeldWorkload, now: Instant) -> Self {
        let stored_report = workload.waiting.as_ref().map(fingerprint);
        let was_refused = workload.waiting.as_ref().is_some_and(|waiting| waiting.is_for(Reason::ReleaseFailed));
        workload.trim();
        Self {
            refused: (was_refused && workload.is_held()).then_some(Refused::Release),
            workload: Arc::new(workload),
            state: Turn::Idle,
            barrier: ReadBarrier::now(),
            first_seen: now,
            earlier: None,
            outdated: false,
            relabelled: false,
            stored_report,
            report: None,
            last_reported: None,
            why: None,
            ending: None,
            retry: None,
            listed: true,
            wake: Box::default(),
        }
    }

    /// Takes a newer version. Returns whether that can change what is to be done with it.
    pub fn update(&mut self, mut workload: HeldWorkload) -> bool {
        let inputs = |of: &HeldWorkload| (of.needs_hash, of.skipped, of.is_held(), of.is_labelled(), of.has_marks());
        let matters = inputs(&workload) != inputs(&self.workload);
        self.stored_report = workload.waiting.as_ref().map(fingerprint);
        self.report.take_if(|report| !workload.is_held() || workload.waiting.as_ref() == Some(report));
        workload.trim();
        self.workload = Arc::new(workload);
        matters
    }

    pub fn next_delay(&mut self) -> std::time::Duration {
        self.retry.get_or_insert_default().next_delay()
    }
}

#[derive(Default)]
pub struct Index {
    pub entries: BTreeMap<EntryKey, Box<Entry>>,
    /// By a hash of the namespace and the wake key. A collision wakes a Pod for nothing, which does no harm.
    waiters: BTreeSet<(u64, EntryKey)>,
    /// When each thing last happened. A check names what would wake it only at its end, and by then it may have.
    recent: HashMap<u64, Instant>,
    /// Things up to this moment are no longer in `recent`.
    forgotten: Option<Instant>,
    hasher: RandomState,
}

impl Index {
    pub fn remove(&mut self, key: &EntryKey) -> Option<Box<Entry>> {
        self.listen(key, &BTreeSet::new());
        self.entries.remove(key)
    }

    /// Has the entry wait for these, and for nothing else. Returns whether one has happened since its barrier.
    pub fn listen(&mut self, key: &EntryKey, wake: &BTreeSet<Wake>) -> bool {
        let Some(entry) = self.entries.get_mut(key) else { return false };
        let namespace = entry.workload.id.namespace.as_str();
        let watched = wake.iter().filter(|wake| !matches!(wake, Wake::Cache | Wake::Retry | Wake::At(_)));
        let place = |wake: &Wake| match wake {
            Wake::Resource(resource) if !resource.of.namespaced => "",
            Wake::Nodes => "",
            _ => namespace,
        };
        let hashes = watched.map(|wake| self.hasher.hash_one((place(wake), wake))).collect();
        for old in std::mem::replace(&mut entry.wake, hashes) {
            self.waiters.remove(&(old, key.clone()));
        }
        self.waiters.extend(entry.wake.iter().map(|hash| (*hash, key.clone())));
        let mut moments = entry.wake.iter().filter_map(|hash| self.recent.get(hash).copied().or(self.forgotten));
        moments.any(|moment| entry.barrier.precedes(moment))
    }

    /// Returns those that wait for it.
    pub fn happened(&mut self, namespace: &str, wake: &Wake, now: Instant) -> Vec<EntryKey> {
        if self.recent.len() >= MOST_RECENT {
            self.recent.clear();
            self.forgotten = Some(now);
        }
        let hash = self.hasher.hash_one((namespace, wake));
        self.recent.insert(hash, now);
        let waiters = self.waiters.range((hash, EntryKey::default())..).take_while(|(other, _)| *other == hash);
        waiters.map(|(_, key)| key.clone()).collect()
    }

    pub fn keys_where(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<EntryKey> {
        self.entries.iter().filter(|(_, entry)| wanted(entry)).map(|(key, _)| key.clone()).collect()
    }
}
