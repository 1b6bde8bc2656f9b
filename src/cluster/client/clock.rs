//! The API server's time. Ages count from timestamps that it wrote, so this machine's clock must not come into them.

use jiff::Timestamp;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// Starts as this machine's time, runs on the monotonic clock, and is corrected by the `Date` of each response.
#[derive(Clone)]
pub struct Clock(Arc<Mutex<(Instant, Timestamp)>>);

impl Clock {
    pub fn starting_at(now: Timestamp) -> Self {
        Self(Arc::new(Mutex::new((Instant::now(), now))))
    }

    pub fn now(&self) -> Timestamp {
        let (instant, time) = *self.0.lock();
        time + instant.elapsed()
    }

    /// Takes the `Date` of a response that has just arrived, to a request that went out at `sent`.
    ///
    /// A date is rounded down to the second, so it gives a range. A clock outside that range is set to its beginning,
    /// because a hold had better last a moment too long than end early. Later responses then move it up.
    pub fn correct(&self, date: Timestamp, sent: Instant) {
        if !(date..=date + Duration::from_secs(1) + sent.elapsed()).contains(&self.now()) {
            *self.0.lock() = (Instant::now(), date);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;

    #[tokio::test(start_paused = true)]
    async fn a_clock_that_is_minutes_off_follows_the_server_and_is_never_ahead_of_it() {
        for skew in [-300, 0, 300] {
            let (server, ours) = (Clock::starting_at(at(0)), Clock::starting_at(at(skew)));
            for _ in 0..10 {
                let sent = Instant::now();
                tokio::time::sleep(Duration::from_millis(370)).await;
                ours.correct(Timestamp::from_second(server.now().as_second()).unwrap(), sent);
                let behind = server.now().duration_since(ours.now()).as_millis();
                assert!((0..if skew == 0 { 1 } else { 1000 }).contains(&behind), "{behind} ms behind, from {skew} s");
            }
        }
    }
}
