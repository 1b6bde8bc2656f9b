//! A watch that the other side ends at once is a failure, as in client-go. Taken as a normal end, it would be opened
//! again in a tight loop, and a replica that hears nothing would seem to work.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Response, Uri};
use http_body_util::{BodyStream, Either, StreamBody};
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
    let opened = Instant::now();
    let end = stream::once(async move { (opened.elapsed() < SHORTEST).then(|| Err("the watch ended at once".into())) });
    let end = end.filter_map(std::future::ready);
    response.map(|body| Either::Right(StreamBody::new(BodyStream::new(body).map_err(BoxError::from).chain(end))))
}
