//! Whether a check has to wait for an API server.

use std::time::Duration;
use tokio::time::Instant;

/// A dead server leaves the EndpointSlice within 25 s, so one that is silent for longer is cut off from us alone.
pub const LEAVE_OUT_AFTER: Duration = Duration::from_secs(30);
/// A server that is shutting down leaves the EndpointSlice first, and goes on serving kubelets: on OpenShift for up to
/// 70 s and then 60 s more. One that has lost etcd leaves it too, and would otherwise hold every Pod for ever.
const LONGEST_DRAIN: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Default)]
pub struct Health {
    pub has_answered: bool,
    /// `None` while it answers. Only the time in which other requests succeeded is counted, because a replica that has
    /// lost its own network has learnt nothing about this server.
    silent_for: Option<Duration>,
    unlisted_since: Option<Instant>,
}

impl Health {
    pub fn note_request(&mut self, answered: bool) {
        self.has_answered |= answered;
        self.silent_for = (!answered).then(|| self.silent_for.unwrap_or_default());
    }

    /// Says that throughout this much time, the API could be reached in some way.
    pub fn note_network_worked(&mut self, time: Duration) {
        self.silent_for = self.silent_for.map(|silent| silent + time);
    }

    pub fn note_listed(&mut self, listed: bool) {
        self.unlisted_since = (!listed).then(|| self.unlisted_since.unwrap_or_else(Instant::now));
    }

    pub fn is_silent(&self) -> bool {
        self.silent_for.is_some()
    }

    pub fn is_left_out(&self, after: Duration) -> bool {
        self.silent_for.is_some_and(|silent| silent >= after)
    }

    /// Whether it has left the EndpointSlice, and has stopped serving too.
    pub fn has_gone(&self) -> bool {
        let has_stopped = self.silent_for.is_some_and(|silent| !silent.is_zero());
        self.unlisted_since.is_some_and(|since| has_stopped || since.elapsed() >= LONGEST_DRAIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::time::advance;

    /// Rounds of 5 s in which the server does not answer.
    async fn stay_silent(health: &mut Health, rounds: u32, network_works: bool) {
        for _ in 0..rounds {
            advance(Duration::from_secs(5)).await;
            health.note_request(false);
            health.note_network_worked(Duration::from_secs(if network_works { 5 } else { 0 }));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_is_left_out_only_for_silence_while_other_requests_succeed() {
        let mut health = Health::default();
        stay_silent(&mut health, 100, false).await;
        stay_silent(&mut health, 5, true).await;
        assert!(!health.is_left_out(LEAVE_OUT_AFTER));
        stay_silent(&mut health, 1, true).await;
        assert!(health.is_left_out(LEAVE_OUT_AFTER) && !health.has_gone());
        health.note_request(true);
        assert!(!health.is_left_out(LEAVE_OUT_AFTER));
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_drains_counts_until_it_stops_answering_but_not_for_ever() {
        let mut draining = Health::default();
        draining.note_listed(false);
        advance(Duration::from_secs(130)).await;
        draining.note_request(true);
        draining.note_listed(false);
        let mut stopping = draining;
        stay_silent(&mut stopping, 1, true).await;
        assert_eq!([draining.has_gone(), stopping.has_gone()], [false, true]);
        advance(Duration::from_secs(45)).await;
        assert!(draining.has_gone());
    }
}
