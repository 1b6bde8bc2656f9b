//! Lets concurrent checks share a read, without ever giving one a read that began too early for it.

use parking_lot::Mutex;
use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};
use tokio::{
    sync::{OwnedMutexGuard, Semaphore},
    time::Instant,
};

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
    is_worth_keeping: fn(&V) -> bool,
}

struct Slots<K, V> {
    by_key: HashMap<K, (Slot<V>, Instant)>,
    swept: Instant,
}

impl<K: Eq + Hash, V: Clone + Send + 'static> SharedReads<K, V> {
    pub fn new(concurrency: usize) -> Self {
        let slots = Slots { by_key: HashMap::new(), swept: Instant::now() };
        Self { slots: Mutex::new(slots), permits: Arc::new(Semaphore::new(concurrency)), is_worth_keeping: |_| true }
    }

    /// Any other result goes only to the callers that are waiting for it.
    pub fn keeping(self, is_worth_keeping: fn(&V) -> bool) -> Self {
        Self { is_worth_keeping, ..self }
    }

    /// The result of a read that began after the barrier.
    pub async fn get<F>(&self, key: K, barrier: ReadBarrier, read: impl FnOnce() -> F) -> V
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut last = self.slot(key).lock_owned().await;
        let is_worth_keeping = self.is_worth_keeping;
        let hand_on = move |mut last: OwnedMutexGuard<Option<(Instant, V)>>| {
            // The map has one reference and this guard another.
            let is_awaited = Arc::strong_count(OwnedMutexGuard::mutex(&last)) > 2;
            last.take_if(|(_, value)| !is_awaited && !is_worth_keeping(value));
        };
        if let Some((_, value)) = last.as_ref().filter(|(began, _)| barrier.admits(*began)) {
            let value = value.clone();
            hand_on(last);
            return value;
        }
        let permit = self.permits.clone().acquire_owned().await;
        let read = read();
        // A caller that runs out of time must not cancel the read: that would close its connection.
        let task = tokio::spawn(async move {
            let began = Instant::now();
            let value = read.await;
            *last = Some((began, value.clone()));
            hand_on(last);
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

    #[tokio::test]
    async fn a_result_that_is_not_worth_keeping_is_shared_only_with_those_who_wait() {
        let (reads, barrier) = (SharedReads::new(1).keeping(|_| false), ReadBarrier::now());
        let get = |value: u8| reads.get((), barrier, move || async move { value });
        assert_eq!(tokio::join!(biased; get(1), get(2)), (1, 1));
        assert_eq!(get(3).await, 3);
    }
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
