//! Finds out when the API could not be used, so that such time does not count against a held Pod.
//!
//! A paused etcd breaks no connection and ends no watch, and a Pod that waits causes no request. So while a release may
//! be under way, one small object is read from the store every few seconds.

use crate::cluster::{
    Api,
    client::api::{Call, METADATA, Path},
};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use std::{collections::VecDeque, ops::Range, time::Duration};
use tokio::time::sleep;

/// An outage is taken to begin with the first read that it delays, so up to this much of it goes unnoticed.
const PERIOD: Duration = Duration::from_secs(2);
/// A healthy store answers in milliseconds.
const SLOW: SignedDuration = SignedDuration::from_secs(1);
/// Twice the longest limit from which downtime is taken off.
const STAYS_ALERT: SignedDuration = SignedDuration::from_secs(120);
const MOST_PERIODS: usize = 64;

pub struct Downtime {
    api: Api,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When this replica began to work. A command has none.
    started: Option<Timestamp>,
    past: VecDeque<Range<Timestamp>>,
    /// When the read began that has yet to be answered.
    asked: Option<Timestamp>,
    alert_until: Timestamp,
}

impl Downtime {
    pub fn new(api: Api) -> Self {
        Self { api, state: Mutex::default() }
    }

    /// Says that a wait may have begun.
    pub fn alert(&self) {
        self.state.lock().alert_until = self.api.clock.now() + STAYS_ALERT;
    }

    /// The periods that bear on a Pod of this age. Nothing is known of the time before this replica, in which the whole
    /// cluster may have been down.
    pub fn periods(&self, created: Timestamp, now: Timestamp) -> Vec<Range<Timestamp>> {
        let state = self.state.lock();
        let before_start = state.started.filter(|started| created < *started).map(|started| created..started);
        let ongoing = state.asked.filter(|asked| now > *asked + SLOW).map(|asked| asked..now);
        before_start.into_iter().chain(state.past.iter().cloned()).chain(ongoing).collect()
    }

    /// To be called before the first check. The future runs for ever.
    pub fn follow(&self) -> impl Future<Output = ()> {
        self.state.lock().started = Some(self.api.clock.now());
        async move {
            loop {
                if self.api.clock.now() < self.state.lock().alert_until {
                    self.ask_until_answered().await;
                }
                sleep(PERIOD).await;
            }
        }
    }

    async fn ask_until_answered(&self) {
        let asked = self.api.clock.now();
        self.state.lock().asked = Some(asked);
        let call = Call::get("heartbeat", Path::core(None, "namespaces").join("default")).accept(METADATA);
        while self.api.send(call.clone()).await.is_err_and(|error| error.is_outage()) {
            sleep(PERIOD / 4).await;
        }
        let (mut state, now) = (self.state.lock(), self.api.clock.now());
        state.asked = None;
        if now > asked + SLOW {
            state.alert_until = now + STAYS_ALERT;
            state.past.push_back(asked..now);
            if state.past.len() > MOST_PERIODS {
                state.past.pop_front();
            }
        }
    }
}
