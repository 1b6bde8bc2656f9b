//! What the API server has asked for with `Retry-After`.

use crate::cluster::client::latest;
use http::{HeaderMap, StatusCode, header};
use lru::LruCache;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until};

/// Anything between refgate and the server can set the header, and must not be able to stop all releases with it.
const LONGEST: Duration = Duration::from_secs(10);

/// The delay that a refusal asks for, where client-go would honour it.
pub fn retry_after(code: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    // A 504 is how a cache says that it is behind. The server has done the waiting already.
    let is_passing =
        code == StatusCode::TOO_MANY_REQUESTS || (code.is_server_error() && code != StatusCode::GATEWAY_TIMEOUT);
    let seconds = headers.get(header::RETRY_AFTER).filter(|_| is_passing)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST))
}

/// Until when each namespace should be left alone. The API server throttles each namespace by itself.
#[derive(Clone)]
pub struct Throttle(Arc<Mutex<LruCache<String, Instant>>>);

impl Default for Throttle {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(latest(256))))
    }
}

impl Throttle {
    pub fn note(&self, namespace: String, delay: Duration) {
        self.0.lock().put(namespace, Instant::now() + delay);
    }

    pub async fn wait(&self, namespace: &str) {
        let until = self.0.lock().peek(namespace).copied();
        if let Some(until) = until.filter(|until| *until > Instant::now()) {
            sleep_until(until).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_passing_refusal_asks_for_a_delay_and_it_is_bounded() {
        for (code, value, want) in [
            (429, "2", Some(2)),
            (503, "1", Some(1)),
            (429, "86400", Some(10)),
            (429, "soon", None),
            (504, "1", None),
            (403, "1", None),
        ] {
            let headers = HeaderMap::from_iter([(header::RETRY_AFTER, value.parse().unwrap())]);
            let delay = retry_after(StatusCode::from_u16(code).unwrap(), &headers);
            assert_eq!(delay, want.map(Duration::from_secs), "{code} {value}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_delay_holds_back_its_own_namespace_and_no_other() {
        let (throttle, began) = (Throttle::default(), Instant::now());
        throttle.note("busy".into(), Duration::from_secs(3));
        throttle.wait("other").await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        throttle.wait("busy").await;
        assert_eq!(began.elapsed(), Duration::from_secs(3));
    }
}
