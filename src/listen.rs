//! Serves a warp filter on a socket, with or without TLS. warp's own server has neither TLS nor limits.

use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::{GracefulShutdown, Watcher},
    service::TowerToHyperService,
};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};
use warp::{filters::BoxedFilter, reply::Response};

/// An API server opens one for each creation in flight, and by default allows 200 writes at a time.
const CONNECTIONS: usize = 2048;
const HANDSHAKE: Duration = Duration::from_secs(5);
/// Longer than the 90 s after which an API server closes an idle connection. It does not retry a call that it sent
/// just as we closed one.
const IDLE: Duration = Duration::from_secs(120);
const HEADER_BYTES: usize = 32 * 1024;
const LAST_REQUESTS: Duration = Duration::from_secs(5);

/// HTTP/1.1 only, which is all that an API server speaks to a Service.
pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    routes: BoxedFilter<(Response,)>,
    stop: impl Future<Output = ()>,
) {
    let (graceful, slots) = (GracefulShutdown::new(), Arc::new(Semaphore::new(CONNECTIONS)));
    let (mut stop, mut full) = (pin!(stop), false);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        let (stream, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let slot = slots.clone().try_acquire_owned();
        if slot.is_err() && !full {
            warn!(limit = CONNECTIONS, "too many connections; closing new ones");
        }
        full = slot.is_err();
        let Ok(slot) = slot else { continue };
        let _ = stream.set_nodelay(true);
        let (tls, routes, watcher) = (tls.clone(), routes.clone(), graceful.watcher());
        tokio::spawn(async move {
            match tls {
                None => converse(stream, routes, watcher).await,
                Some(tls) => match timeout(HANDSHAKE, tls.accept(stream)).await {
                    Ok(Ok(stream)) => converse(stream, routes, watcher).await,
                    Ok(Err(error)) => debug!(%peer, %error, "a TLS handshake failed"),
                    Err(_) => debug!(%peer, "a TLS handshake took too long"),
                },
            }
            drop(slot);
        });
    }
    drop(listener);
    let _ = timeout(LAST_REQUESTS, graceful.shutdown()).await;
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    routes: BoxedFilter<(Response,)>,
    watcher: Watcher,
) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(HEADER_BYTES);
    let connection = builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(warp::service(routes)));
    if let Err(error) = watcher.watch(connection).await {
        debug!(%error, "a connection ended");
    }
}
