//! Growing delays. This is the only module that uses the `backoff` crate.

use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff};
use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);
/// With the jitter, the longest that refgate takes to notice that a fault has cleared is 6 s.
const LONGEST: Duration = Duration::from_secs(5);

pub struct Retry(ExponentialBackoff);

impl Default for Retry {
    fn default() -> Self {
        let mut builder = ExponentialBackoffBuilder::new();
        builder.with_initial_interval(FIRST).with_max_interval(LONGEST).with_max_elapsed_time(None);
        Self(builder.with_multiplier(2.0).with_randomization_factor(0.2).build())
    }
}

impl Retry {
    pub fn next_delay(&mut self) -> Duration {
        self.0.next_backoff().unwrap_or(LONGEST)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.0.reset();
    }
}
