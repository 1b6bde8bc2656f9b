//! Lets concurrent checks share a read, without ever giving one a read that began too early for it.

use parking_lot::Mutex;
use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};
use tokio::{sync::Semaphore, time::Instant};

/// Only reads that begin after this count for a check.
///
/// The promise rests on it. A barrier is never earlier than the request that created the Pod, so such a read sees
/// everything that was stored before that request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReadBarrier(Instant);

impl ReadBarrier {
    /// For the review of a new Pod, whose request reached the webhook at `arrived`.
    pub fn at_request(arrived: Instant) -> Self {
        Self(arrived)
    }

    /// For anything that is stored already.
    pub fn now() -> Self {
        Self(Instant::now())
    }

    /// The same, for a read that also has to follow what was seen at `moment`.
    pub fn and_after(self, moment: Instant) -> Self {
        Self(self.0.max(moment))
    }

    pub fn admits(self, read_began: Instant) -> bool {
        read_began > self.0
    }

    /// Whether a read that this admits could still have missed what happened at `moment`.
    pub fn precedes(self, moment: Instant) -> bool {
        self.0 <= moment
    }

    /// The same number for all barriers within one `period`.
    pub fn batch(self, epoch: Instant, period: Duration) -> u128 {
        self.0.saturating_duration_since(epoch).as_nanos() / period.as_nanos()
    }
}

/// A result that nobody has asked for in this long is dropped.
const IDLE: Duration = Duration::from_secs(2);

/// The last read, and when it began. The lock is held during a read, so that those who wait share the next one.
type Slot<V> = Arc<tokio::sync::Mutex<Option<(Instant, V)>>>;

pub struct SharedReads<K, V> {
    slots: Mutex<Slots<K, V>>,
    permits: Arc<Semaphore>,
}

struct Slots<K, V> {
    by_key: HashMap<K, (Slot<V>, Instant)>,
    swept: Instant,
}

impl<K: Eq + Hash, V: Clone + Send + 'static> SharedReads<K, V> {
    pub fn new(concurrency: usize) -> Self {
        let slots = Slots { by_key: HashMap::new(), swept: Instant::now() };
        Self { slots: Mutex::new(slots), permits: Arc::new(Semaphore::new(concurrency)) }
    }

    /// The result of a read that began after the barrier.
    pub async fn get<F>(&self, key: K, barrier: ReadBarrier, read: impl FnOnce() -> F) -> V
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut last = self.slot(key).lock_owned().await;
        if let Some((_, value)) = last.as_ref().filter(|(began, _)| barrier.admits(*began)) {
            return value.clone();
        }
        let permit = self.permits.clone().acquire_owned().await;
        let read = read();
        // A caller that runs out of time must not cancel the read: that would close its connection.
        let task = tokio::spawn(async move {
            let began = Instant::now();
            let value = read.await;
            *last = Some((began, value.clone()));
            drop(permit);
            value
        });
        match task.await.map_err(|error| error.try_into_panic()) {
            Ok(value) => value,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and will drop the caller too.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    fn slot(&self, key: K) -> Slot<V> {
        let now = Instant::now();
        let mut slots = self.slots.lock();
        if now > slots.swept + IDLE {
            slots.by_key.retain(|_, (slot, asked)| now < *asked + IDLE || Arc::strong_count(slot) > 1);
            slots.swept = now;
        }
        let (slot, asked) = slots.by_key.entry(key).or_insert_with(|| (Slot::default(), now));
        *asked = now;
        slot.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
    use tokio::time::sleep;

    #[tokio::test(start_paused = true)]
    async fn a_read_is_shared_but_never_with_a_caller_who_arrived_after_it_began() {
        let shared = SharedReads::new(4);
        let (stored, reads) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
        // Each caller writes a version and then asks, as a client writes a Secret and then creates a Pod.
        let caller = async |version: u64| {
            sleep(Duration::from_millis(version * 3)).await;
            stored.store(version, SeqCst);
            let (stored, reads) = (stored.clone(), reads.clone());
            let read = || async move {
                reads.fetch_add(1, SeqCst);
                let seen = stored.load(SeqCst);
                sleep(Duration::from_millis(50)).await;
                seen
            };
            assert!(shared.get("key", ReadBarrier::now(), read).await >= version);
        };
        futures::future::join_all((1..=100).map(caller)).await;
        assert!(reads.load(SeqCst) <= 8, "{reads:?} reads for 300 ms of callers, at 50 ms each");
    }

    #[tokio::test(start_paused = true)]
    async fn results_that_nobody_asks_for_are_dropped() {
        let shared = SharedReads::new(1);
        for key in 0..100 {
            shared.get(key, ReadBarrier::now(), || sleep(Duration::from_secs(1))).await;
        }
        assert!(shared.slots.lock().by_key.len() <= 5);
    }
}
