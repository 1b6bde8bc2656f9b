//! The webhook's HTTP interface.

use super::{
    Admission,
    admit::{Answer, Caller},
    limits::{BODY_BYTES, BUFFERED_BYTES},
    review::{self, Review},
};
use crate::{
    cluster::follow::namespaces::Mode,
    telemetry::{METRICS, readiness::Readiness},
};
use bytes::{Buf, BufMut};
use futures::{Stream, StreamExt};
use http::{HeaderValue, StatusCode, header};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};
use warp::{Filter, Reply, filters::BoxedFilter, path::Tail, reply::Response};

/// The longest that an API server can be configured to wait for an answer is 30 s, and the chart's default is 3 s.
const BODY_DEADLINE: Duration = Duration::from_secs(10);

type Refusal = (StatusCode, String);

pub fn routes(
    admission: Admission,
    is_password: impl Fn(&str) -> bool + Clone + Send + Sync + 'static,
    readiness: Arc<Readiness>,
) -> BoxedFilter<(Response,)> {
    let shared = Arc::new((admission, Semaphore::new(BUFFERED_BYTES)));
    let mode = warp::path("mutate").map(|| Mode::Enforce).or(warp::path("audit").map(|| Mode::Audit)).unify();
    // Workloads get only warnings, whatever the mode.
    let mode = mode.or(warp::path("warn").map(|| Mode::Audit)).unify();
    let caller = warp::path::tail()
        .map(move |rest: Tail| if is_password(rest.as_str()) { Caller::ApiServer } else { Caller::Stranger });
    let review = mode.and(caller).and(warp::post()).and(warp::body::stream()).then(move |mode, caller, body| {
        let shared = shared.clone();
        async move {
            match answer(&shared.0, &shared.1, mode, caller, body).await {
                Ok(json) => warp::reply::with_header(json, header::CONTENT_TYPE, "application/json").into_response(),
                Err((status, why)) => {
                    tracing::warn!(status = status.as_u16(), why, "refused a request");
                    warp::reply::with_status(why + "\n", status).into_response()
                }
            }
        }
    });
    let health = warp::path!("healthz").and(warp::body::stream()).then(|body| async {
        // Reading the body keeps the connection reusable.
        let _ = timeout(BODY_DEADLINE, StreamExt::count(body)).await;
        "ok\n".into_response()
    });
    // An API server reuses its connections, and would send to this replica until the moment that it closed them.
    let drain = move |mut response: Response| {
        if readiness.is_draining() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    };
    review.or(health).unify().map(drain).boxed()
}

async fn answer(
    admission: &Admission,
    buffers: &Semaphore,
    mode: Mode,
    caller: Caller,
    body: impl Stream<Item = Result<impl Buf, warp::Error>>,
) -> Result<Vec<u8>, Refusal> {
    let arrived = Instant::now();
    let too_slow =
        |_| (StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {} s", BODY_DEADLINE.as_secs()));
    let (body, _reserved) = timeout(BODY_DEADLINE, read(body, buffers)).await.map_err(too_slow)??;
    let review = Review::parse(&body).map_err(|why| (StatusCode::BAD_REQUEST, why))?;
    let answer = match &review.creation {
        Ok(creation) => admission.admit(creation, mode, caller, arrived).await,
        Err(why) => {
            if caller == Caller::ApiServer {
                tracing::warn!(why, "admitted something unchecked");
                METRICS.admissions.get_or_create(&[("kind", "Unknown"), ("decision", "not_understood")]).inc();
            }
            Answer { warnings: vec![format!("admitted unchecked, because {why}")], ..Answer::default() }
        }
    };
    if let Some(why) = answer.objection {
        return Err((StatusCode::SERVICE_UNAVAILABLE, format!("this replica of refgate cannot work, because {why}")));
    }
    let json = review::response(&review.uid, &answer.edits.into_patch(), &answer.warnings);
    if caller == Caller::ApiServer {
        METRICS.admission_duration.observe(arrived.elapsed().as_secs_f64());
    }
    Ok(json)
}

async fn read(
    body: impl Stream<Item = Result<impl Buf, warp::Error>>,
    buffers: &Semaphore,
) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>), Refusal> {
    let mut body = pin!(body);
    let mut bytes = Vec::new();
    let mut reserved: Option<SemaphorePermit<'_>> = None;
    while let Some(chunk) = body.next().await {
        let chunk = chunk.map_err(|error| (StatusCode::BAD_REQUEST, format!("the body could not be read: {error}")))?;
        if bytes.len() + chunk.remaining() > BODY_BYTES {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", BODY_BYTES >> 20)));
        }
        let busy = |_| (StatusCode::SERVICE_UNAVAILABLE, "too many large requests at once".to_owned());
        let more = buffers.try_acquire_many(chunk.remaining() as u32).map_err(busy)?;
        match &mut reserved {
            Some(reserved) => reserved.merge(more),
            None => reserved = Some(more),
        }
        bytes.put(chunk);
    }
    Ok((bytes, reserved))
}
