//! Tells whether two connections lead to the same API server.
//!
//! Each server counts its own health checks, and shows the count at `/metrics/slis`. A count never falls. So if a read
//! over a new connection is not between two reads over a known one, just before and just after, they are two servers.
//! One more health check over the new connection keeps two counts from being equal by chance.
//!
//! There are two simpler signs, and neither is enough. Servers that were started together can show the same start time.
//! A TLS handshake can try only one server's session ticket, which can never prove that there are three.

use crate::cluster::{
    Api, Error,
    client::api::{Call, Path},
};

const COUNTER: &str = "kubernetes_healthchecks_total{name=\"ping\"";
/// A proxy that sends each request to one of two servers at random passes this many rounds about once in 10,000 times.
const STEADY_ROUNDS: usize = 8;

/// Whether `new` is proven to lead to none of the servers that `known` lead to.
pub async fn is_another(new: &Api, known: &[Api]) -> Result<bool, Error> {
    for other in known {
        let before = count(other).await?;
        let ours = raise(new).await?;
        if (before..=count(other).await?).contains(&ours) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether one server answers every request on this connection. That is not so behind a proxy that ends TLS.
pub async fn is_steady(api: &Api) -> Result<bool, Error> {
    let mut last = raise(api).await?;
    for _ in 0..STEADY_ROUNDS {
        let next = raise(api).await?;
        if next <= std::mem::replace(&mut last, next) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether the server says that it is not ready, as it does while it shuts down.
pub async fn is_draining(api: &Api) -> bool {
    let answer = api.send(Call::get("identify", Path::root("/readyz")).accept("*/*")).await;
    answer.is_err_and(|error| error.is(http::StatusCode::INTERNAL_SERVER_ERROR) || matches!(error, Error::TimedOut))
}

/// Has the server make one health check, and returns its count afterwards.
async fn raise(api: &Api) -> Result<f64, Error> {
    let check = Call::get("identify", Path::root("/livez").query("exclude", "etcd")).accept("*/*");
    // A check that fails is counted too.
    api.send(check).await.err().filter(Error::is_unanswered).map_or(Ok(()), Err)?;
    count(api).await
}

async fn count(api: &Api) -> Result<f64, Error> {
    let body = api.send(Call::get("identify", Path::root("/metrics/slis")).accept("text/plain")).await?;
    let text = String::from_utf8_lossy(&body);
    let values = text
        .lines()
        .filter(|line| line.starts_with(COUNTER))
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
    Ok(values.sum())
}
