//! A replica is ready when every part has finished starting, while it can work, and until it begins to drain.

use parking_lot::Mutex;
use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

#[derive(Default)]
pub struct Readiness {
    pending: Mutex<BTreeSet<&'static str>>,
    impairment: Mutex<Option<String>>,
    draining: AtomicBool,
}

/// Keeps the replica unready until [`Starting::done`] is called.
pub struct Starting {
    readiness: Arc<Readiness>,
    part: &'static str,
}

impl Readiness {
    pub fn wait_for(self: &Arc<Self>, part: &'static str) -> Starting {
        self.pending.lock().insert(part);
        Starting { readiness: self.clone(), part }
    }

    /// Returns the one before.
    pub fn set_impairment(&self, why: Option<String>) -> Option<String> {
        std::mem::replace(&mut self.impairment.lock(), why)
    }

    pub fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    pub fn check(&self) -> Result<(), String> {
        let pending = Vec::from_iter(self.pending.lock().iter().copied());
        match pending.as_slice() {
            _ if self.is_draining() => Err("shutting down".into()),
            [] => self.impairment.lock().clone().map_or(Ok(()), Err),
            parts => Err(format!("waiting for {}", parts.join(", "))),
        }
    }
}

impl Starting {
    pub fn done(&self) {
        let mut pending = self.readiness.pending.lock();
        if pending.remove(self.part) && pending.is_empty() {
            tracing::info!("ready");
        }
    }
}
