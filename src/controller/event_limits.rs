//! Keeps one object from filling etcd with Events. The figures are those of client-go.

use super::messages::Occasion;
use crate::{
    cluster::{client::latest, write::events::EventDraft},
    model::fingerprint,
};
use lru::LruCache;
use std::time::Duration;
use tokio::time::Instant;

/// Events last an hour, so one about a state that lasts is repeated.
pub const REPEAT_AFTER: Duration = Duration::from_secs(1800);
/// Each object gets this many writes at once, and then one more after each pause.
const BURST: u32 = 25;
const PAUSE: Duration = Duration::from_secs(300);
/// Pods of one Job that say the same within this time give it one write between them.
const ECHO_PAUSE: Duration = Duration::from_secs(60);

pub struct EventLimits {
    /// By a hash of the object's UID: when it will have its whole burst again.
    full_at: LruCache<u64, Instant>,
    echoed: LruCache<u64, Instant>,
}

impl Default for EventLimits {
    fn default() -> Self {
        Self { full_at: latest(4096), echoed: latest(1024) }
    }
}

impl EventLimits {
    pub fn allows(&mut self, draft: &EventDraft, occasion: Occasion, now: Instant) -> bool {
        match occasion {
            Occasion::Ending => return true,
            Occasion::Echo if self.echoed.peek(&draft.fingerprint()).is_some_and(|last| now < *last + ECHO_PAUSE) => {
                return false;
            }
            Occasion::Echo => drop(self.echoed.put(draft.fingerprint(), now)),
            Occasion::Change => {}
        }
        let object = fingerprint(&draft.about.uid);
        let full_at = self.full_at.peek(&object).map_or(now, |full_at| now.max(*full_at)) + PAUSE;
        let is_allowed = full_at <= now + PAUSE * BURST;
        if is_allowed {
            self.full_at.put(object, full_at);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hold::workload::{HeldKind, Identity};

    #[test]
    fn an_object_gets_a_burst_and_then_a_trickle_and_always_its_ending() {
        let (mut limits, start) = (EventLimits::default(), Instant::now());
        let mut allowed = |uid: &str, occasion, minute: u32| {
            let id = Identity { kind: HeldKind::Pod, namespace: "n".into(), name: "p".into(), uid: uid.into() };
            let draft = EventDraft::new(&id, false, "Held", String::new());
            (0..100).filter(|_| limits.allows(&draft, occasion, start + Duration::from_secs(60) * minute)).count()
        };
        assert_eq!([0, 4, 5, 15].map(|minute| allowed("a", Occasion::Change, minute)), [25, 0, 1, 2]);
        assert_eq!([allowed("a", Occasion::Ending, 15), allowed("b", Occasion::Change, 15)], [100, 25]);
        assert_eq!([0, 0, 1].map(|minute| allowed("job", Occasion::Echo, minute)), [1, 0, 1]);
    }
}
