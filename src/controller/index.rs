//! What is held, and who waits for which object.

use super::tasks::Report;
use crate::{
    cluster::client::retry::Retry,
    confirm::Pins,
    model::{
        DataRef, Reason,
        hold::workload::{HeldKind, HeldWorkload},
    },
    telemetry::METRICS,
};
use jiff::Timestamp;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};
use tokio::time::Instant;

/// A UID.
pub type Key = Arc<str>;

pub struct Entry {
    pub workload: Arc<HeldWorkload>,
    pub state: State,
    /// The next check takes only reads that began after this.
    pub fresh: Instant,
    pub first_seen: Instant,
    pub pins: Option<Arc<Pins>>,
    /// The stored object has to be read again before anything else.
    pub outdated: bool,
    pub relabelled: bool,
    /// What the condition ought to say, where it does not yet.
    pub report: Option<Box<Report>>,
    /// A hash of what this replica last saw to it that the condition said. Replicas that disagree each say theirs once.
    pub last_reported: Option<u64>,
    /// Why the last check held it.
    pub reason: Option<Reason>,
    /// A hash of the object, where the absence of one was the only reason.
    pub lacks_only: Option<u64>,
    pub retry: Option<Box<Retry>>,
    /// Whether it has been seen since the current list began.
    pub listed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Until something wakes it.
    Idle,
    /// `timer` is later than `due` while another replica has its turn.
    Timed {
        due: Instant,
        timer: Instant,
    },
    Queued,
    /// A task has it. `again` is when the next check is due, if that is known already.
    Busy {
        again: Option<Instant>,
    },
}

#[derive(Default)]
pub struct Index {
    pub entries: BTreeMap<Key, Box<Entry>>,
    /// By a hash of the namespace and the object. A collision wakes a Pod for nothing, which does no harm.
    waiters: BTreeSet<(u64, Key)>,
    hasher: RandomState,
}

impl Index {
    pub fn insert(&mut self, workload: HeldWorkload, now: Instant) -> Key {
        let key = Key::from(workload.id.uid.as_str());
        self.link(&key, &workload, true);
        let entry = Entry {
            workload: Arc::new(workload),
            state: State::Idle,
            fresh: now,
            first_seen: now,
            pins: None,
            outdated: false,
            relabelled: false,
            report: None,
            last_reported: None,
            reason: None,
            lacks_only: None,
            retry: None,
            listed: true,
        };
        self.entries.insert(key.clone(), Box::new(entry));
        key
    }

    pub fn replace(&mut self, key: &Key, workload: HeldWorkload) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let new = Arc::new(workload);
        let old = std::mem::replace(&mut entry.workload, new.clone());
        if old.needs != new.needs {
            entry.pins = None;
            self.link(key, &old, false);
            self.link(key, &new, true);
        }
    }

    pub fn remove(&mut self, uid: &str) -> Option<(Key, Box<Entry>)> {
        let (key, entry) = self.entries.remove_entry(uid)?;
        self.link(&key, &entry.workload, false);
        Some((key, entry))
    }

    pub fn waiting_for(&self, namespace: &str, object: &DataRef) -> Vec<Key> {
        let hash = self.hasher.hash_one((namespace, object));
        self.waiters
            .range((hash, Key::default())..)
            .take_while(|(other, _)| *other == hash)
            .map(|(_, key)| key.clone())
            .collect()
    }

    /// Sets the gauges. They go by the reason in the condition, on which all replicas agree.
    pub fn publish(&self) {
        let held = || self.entries.values().map(|entry| &entry.workload).filter(|workload| workload.is_held());
        let reasons = Reason::ALL.map(Reason::name);
        let mut counts = HashMap::new();
        for workload in held() {
            let reason = workload
                .waiting
                .as_ref()
                .and_then(|waiting| reasons.into_iter().find(|known| *known == waiting.reason));
            *counts.entry((workload.id.kind, reason)).or_default() += 1;
        }
        for kind in [HeldKind::Pod, HeldKind::Job] {
            for reason in reasons.into_iter().map(Some).chain([None]) {
                let labels = [("kind", kind.title()), ("reason", reason.unwrap_or("Checking"))];
                METRICS.held.get_or_create(&labels).set(counts.get(&(kind, reason)).copied().unwrap_or(0));
            }
        }
        let oldest = held().min_by_key(|workload| workload.created).map(|workload| workload.age(Timestamp::now()));
        METRICS.oldest_hold.set(oldest.unwrap_or_default().as_secs_f64());
    }

    fn link(&mut self, key: &Key, workload: &HeldWorkload, linked: bool) {
        for need in &workload.needs.objects {
            let link = (self.hasher.hash_one((workload.id.namespace.as_str(), &need.object)), key.clone());
            if linked {
                self.waiters.insert(link);
            } else {
                self.waiters.remove(&link);
            }
        }
    }
}
