//! How far one cache of one API server has got, and which versions are waited for.
//!
//! A cache takes the changes to one kind of object in order and never goes back, so one number says all that it has
//! seen: its position.

use crate::{
    cluster::{Error, client::barrier::ReadBarrier},
    model::Version,
};
use http::StatusCode;
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

/// A position can go back when etcd is restored, so it is not trusted for ever.
const POSITION_LIFETIME: Duration = Duration::from_secs(60);
/// Checks ask again at least every 7 s, so a version that none has asked for in this long has no Pod waiting.
const REQUEST_LIFETIME: Duration = Duration::from_secs(15);
const MOST_REQUESTS: usize = 1024;

#[derive(Default)]
pub struct Position {
    /// With the time at which the probe that found it began.
    reached: Option<(Version, Instant)>,
    requests: BTreeMap<Version, Request>,
    /// Why the last probe failed, unless the cache was merely behind.
    pub failure: Option<Error>,
}

/// A probe has to name an object, and refgate may be allowed to read only the one that is waited for.
#[derive(Clone)]
pub struct Request {
    pub namespace: String,
    pub name: String,
    since: Instant,
    asked: Instant,
    refusals: u32,
}

impl Position {
    /// With `only_after`, an earlier probe does not count, because it may have gone to another server.
    pub fn has_reached(&self, version: &Version, only_after: Option<ReadBarrier>) -> bool {
        self.reached.as_ref().is_some_and(|(position, probed)| {
            position >= version
                && only_after.map_or(probed.elapsed() < POSITION_LIFETIME, |barrier| barrier.admits(*probed))
        })
    }

    /// For when another server may have taken the place of the one that was probed.
    pub fn forget(&mut self) {
        self.reached = None;
    }

    pub fn reached(&self) -> Option<&Version> {
        self.reached.as_ref().map(|(position, _)| position)
    }

    /// Returns whether no check has asked for it before.
    pub fn request(&mut self, namespace: &str, name: &str, version: &Version) -> bool {
        let is_new = !self.requests.contains_key(version);
        let now = Instant::now();
        let new = || Request { namespace: namespace.into(), name: name.into(), since: now, asked: now, refusals: 0 };
        self.requests.entry(version.clone()).or_insert_with(new).asked = now;
        if self.requests.len() > MOST_REQUESTS {
            self.requests.pop_last();
        }
        is_new
    }

    /// A probe that is refused in one namespace says nothing about the cache.
    pub fn behind_since(&self) -> Option<Instant> {
        self.requests.values().filter(|request| request.refusals == 0).map(|request| request.since).min()
    }

    /// The lowest version that is waited for. One whose namespace refuses the probe goes last, and blocks no other.
    pub fn next_probe(&mut self) -> Option<(Version, Request)> {
        self.requests.retain(|_, request| request.asked.elapsed() < REQUEST_LIFETIME);
        let (version, request) = self.requests.iter().min_by_key(|(_, request)| request.refusals)?;
        Some((version.clone(), request.clone()))
    }

    /// Takes the answer to the probe for `version` that began at `began`.
    pub fn probed(&mut self, version: &Version, began: Instant, answer: Result<Version, Error>) {
        self.failure = None;
        match answer {
            Ok(position) => {
                self.requests.retain(|version, _| *version > position);
                self.reached = Some((position, began));
            }
            // This is how a server says that its cache has not got there yet.
            Err(error) if error.is(StatusCode::GATEWAY_TIMEOUT) => {}
            Err(error) => {
                if let Some(request) = self.requests.get_mut(version).filter(|_| error.is(StatusCode::FORBIDDEN)) {
                    request.refusals += 1;
                }
                self.failure = Some(error);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::time::advance;

    fn version(number: u32) -> Version {
        number.to_string().parse().unwrap()
    }

    fn refused(code: StatusCode) -> Result<Version, Error> {
        Err(Error::Refused { code, message: None, retry_after: None })
    }

    fn next(position: &mut Position) -> Option<Version> {
        position.next_probe().map(|(version, _)| version)
    }

    #[tokio::test(start_paused = true)]
    async fn a_position_covers_every_earlier_version_for_a_minute() {
        let mut position = Position::default();
        position.probed(&version(5), Instant::now(), Ok(version(10)));
        advance(Duration::from_secs(59)).await;
        assert_eq!([9, 10, 11].map(|number| position.has_reached(&version(number), None)), [true, true, false]);
        advance(Duration::from_secs(1)).await;
        assert!(!position.has_reached(&version(9), None));
    }

    #[tokio::test(start_paused = true)]
    async fn through_a_shared_address_only_a_probe_after_the_barrier_counts() {
        let (mut position, early) = (Position::default(), ReadBarrier::now());
        advance(Duration::from_millis(1)).await;
        position.probed(&version(5), Instant::now(), Ok(version(10)));
        advance(Duration::from_millis(1)).await;
        assert_eq!(
            [early, ReadBarrier::now()].map(|barrier| position.has_reached(&version(5), Some(barrier))),
            [true, false]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn the_lowest_version_is_probed_until_it_is_reached_or_nobody_asks_for_it() {
        let (mut position, began) = (Position::default(), Instant::now());
        for number in [30, 10, 20] {
            assert!(position.request("n", "s", &version(number)));
        }
        position.probed(&version(10), began, refused(StatusCode::GATEWAY_TIMEOUT));
        assert_eq!((next(&mut position), position.failure.is_some()), (Some(version(10)), false));
        position.probed(&version(10), began, Ok(version(25)));
        advance(Duration::from_secs(14)).await;
        position.request("n", "s", &version(30));
        advance(Duration::from_secs(14)).await;
        assert_eq!((next(&mut position), position.behind_since()), (Some(version(30)), Some(began)));
        advance(Duration::from_secs(1)).await;
        assert_eq!((next(&mut position), position.behind_since()), (None, None));
    }

    #[tokio::test(start_paused = true)]
    async fn a_namespace_that_refuses_the_probe_blocks_no_other() {
        let mut position = Position::default();
        position.request("forbidden", "s", &version(10));
        position.request("allowed", "s", &version(20));
        position.probed(&version(10), Instant::now(), refused(StatusCode::FORBIDDEN));
        assert_eq!(next(&mut position), Some(version(20)));
    }
}
