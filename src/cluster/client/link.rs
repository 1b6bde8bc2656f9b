//! One HTTP/2 connection, which stays with the API server that it first reached.
//!
//! A pool would not do behind a balancer: it replaces a connection without a word, and the new one can lead anywhere.

use http::{Request, Response, Uri};
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::Body;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, rustls::ClientConfig};
use tower::BoxError;

/// A server that has stopped without closing its connections is noticed after these two together.
const PING_EVERY: Duration = Duration::from_secs(2);
const PING_DEADLINE: Duration = Duration::from_secs(5);

/// An address that API servers answer at, and the name that their certificate must have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entrance {
    pub url: Uri,
    pub tls_name: Option<String>,
}

#[derive(Clone)]
pub struct Link {
    sender: http2::SendRequest<Body>,
    has_failed: Arc<AtomicBool>,
}

impl Entrance {
    pub fn name(&self) -> String {
        self.url.authority().map(ToString::to_string).unwrap_or_default()
    }
}

impl Link {
    pub async fn open(entrance: &Entrance, mut tls: ClientConfig) -> Result<Self, BoxError> {
        let host = entrance.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = entrance.tls_name.as_deref().unwrap_or(host).to_owned();
        let tcp = TcpStream::connect((host, entrance.url.port_u16().unwrap_or(443))).await?;
        tcp.set_nodelay(true)?;
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let stream = TlsConnector::from(Arc::new(tls)).connect(name.try_into()?, tcp).await?;
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_EVERY)
            .keep_alive_timeout(PING_DEADLINE)
            .keep_alive_while_idle(true)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection);
        Ok(Self { sender, has_failed: Arc::default() })
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed() && !self.has_failed.load(Ordering::Relaxed)
    }

    pub(super) async fn send(mut self, request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        // After a GOAWAY the connection refuses new requests, but does not close until the earlier ones have ended.
        let response = self.sender.send_request(request).await;
        Ok(response.inspect_err(|_| self.has_failed.store(true, Ordering::Relaxed))?)
    }
}
