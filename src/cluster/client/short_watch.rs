//! A watch that the other side ends at once, with nothing in it, is a failure, as in client-go. Taken as a normal end, it
//! would be opened again in a tight loop, and a replica that hears nothing would seem to work.

use bytes::Bytes;
use futures::stream;
use http::{Response, Uri};
use http_body_util::{BodyExt, Either, StreamBody};
use hyper::body::{Body, Incoming};
use std::time::Duration;
use tokio::time::Instant;
use tower::BoxError;

/// No watch asks for less than a second.
const SHORTEST: Duration = Duration::from_millis(500);

pub fn is_watch(uri: &Uri) -> bool {
    uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

/// The same response. If it opens a watch, its body ends with an error where it ends too soon.
pub fn guard(
    response: Response<Incoming>,
    is_watch: bool,
) -> Response<impl Body<Data = Bytes, Error = BoxError> + Send> {
    if !is_watch || !response.status().is_success() {
        return response.map(Either::Left);
    }
    let deadline = Instant::now() + SHORTEST;
    response.map(|body| {
        let frames = stream::try_unfold((body, false), move |(mut body, has_data)| async move {
            let Some(frame) = body.frame().await.transpose()? else {
                return if has_data || Instant::now() >= deadline {
                    Ok(None)
                } else {
                    Err("the watch ended at once".into())
                };
            };
            let has_data = has_data || frame.data_ref().is_some_and(|data| !data.is_empty());
            Ok::<_, BoxError>(Some((frame, (body, has_data))))
        });
        Either::Right(StreamBody::new(frames))
    })
}
