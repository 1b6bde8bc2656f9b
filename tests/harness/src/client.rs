//! A small HTTP client with JSON values. It shares no code with refgate's, and does not retry.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use std::{
    future::ready,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};

type Connection = SendRequest<Full<Bytes>>;

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    headers: Vec<(&'static str, String)>,
    idle: Arc<Mutex<Vec<Connection>>>,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub warnings: Vec<String>,
    pub body: Bytes,
}

#[expect(deprecated, reason = "only for lacking post-quantum key exchange")]
pub(crate) fn provider() -> Arc<tokio_rustls::rustls::crypto::CryptoProvider> {
    tokio_rustls::rustls::crypto::ring::default_provider().into()
}

impl Response {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Result<Value> {
        ensure!(self.status < 300, "HTTP {}: {}", self.status, self.text());
        Ok(serde_json::from_slice(&self.body)?)
    }
}

impl Client {
    pub fn plain(address: SocketAddr) -> Self {
        Self { address, tls: None, headers: Vec::new(), idle: Arc::default() }
    }

    pub fn tls(address: SocketAddr, host: &str, authorities: &[u8]) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authorities).flatten());
        let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let config = config.with_root_certificates(roots).with_no_client_auth();
        Ok(Self { tls: Some((Arc::new(config).into(), host.to_owned().try_into()?)), ..Self::plain(address) })
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name, value.into()));
        client
    }

    /// The same server, as someone else.
    pub fn with_token(&self, token: &str) -> Self {
        Self { headers: Vec::new(), ..self.reconnected() }.with_header("authorization", &format!("Bearer {token}"))
    }

    /// The same client, without its open connections.
    pub fn reconnected(&self) -> Self {
        Self { idle: Arc::default(), ..self.clone() }
    }

    async fn connect(&self) -> Result<Connection> {
        async fn start(
            io: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static,
        ) -> Result<Connection> {
            let (sender, connection) = http1::handshake(TokioIo::new(io)).await?;
            tokio::spawn(connection);
            Ok(sender)
        }
        while let Some(mut idle) = self.idle.lock().ok().and_then(|mut idle| idle.pop()) {
            if idle.ready().await.is_ok() {
                return Ok(idle);
            }
        }
        let tcp = TcpStream::connect(self.address).await.with_context(|| format!("connecting to {}", self.address))?;
        tcp.set_nodelay(true)?;
        match &self.tls {
            Some((tls, host)) => start(tls.connect(host.clone(), tcp).await?).await,
            None => start(tcp).await,
        }
    }

    async fn open(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: Bytes,
    ) -> Result<(Connection, http::Response<Incoming>)> {
        let request = http::Request::builder().method(method).uri(path).header("host", self.address.to_string());
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let mut connection = self.connect().await?;
        let response =
            connection.send_request(request.header("content-type", content_type).body(Full::new(body))?).await?;
        Ok((connection, response))
    }

    pub async fn send(&self, method: &str, path: &str, content_type: &str, body: impl Into<Bytes>) -> Result<Response> {
        let exchange = async {
            let (connection, response) = self.open(method, path, content_type, body.into()).await?;
            let (head, body) = response.into_parts();
            let body = body.collect().await?.to_bytes();
            self.idle.lock().into_iter().zip([connection]).for_each(|(mut idle, connection)| idle.push(connection));
            let warnings = head
                .headers
                .get_all("warning")
                .iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()).replace("\\\"", "\""));
            anyhow::Ok(Response { status: head.status.as_u16(), warnings: warnings.collect(), body })
        };
        tokio::time::timeout(Duration::from_secs(120), exchange).await?.with_context(|| format!("{method} {path}"))
    }

    /// A PATCH is a JSON Patch if the body is an array, and otherwise a merge patch.
    pub async fn call(&self, method: &str, path: &str, body: &Value) -> Result<Response> {
        let content_type = match method {
            "PATCH" if body.is_array() => "application/json-patch+json",
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        self.send(method, path, content_type, if body.is_null() { String::new() } else { body.to_string() }).await
    }

    async fn json(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        self.call(method, path, body).await?.json().with_context(|| format!("{method} {path}"))
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.json("GET", path, &Value::Null).await
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value::<Option<_>>(self.get(path).await?["items"].take())?.unwrap_or_default())
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.json("POST", path, &body).await
    }

    pub async fn patch(&self, path: &str, body: Value) -> Result<Value> {
        self.json("PATCH", path, &body).await
    }

    pub async fn delete(&self, path: &str) -> Result<Value> {
        self.json("DELETE", path, &Value::Null).await
    }

    async fn open_watch(&self, path: &str) -> Result<(Connection, Incoming)> {
        let (connection, response) = self.open("GET", path, "application/json", Bytes::new()).await?;
        ensure!(response.status().is_success(), "HTTP {} for {path}", response.status());
        Ok((connection, response.into_body()))
    }

    /// Opens a watch, and returns what receives its events without looking at them, until it ends.
    pub async fn watch_idly(&self, path: &str) -> Result<impl Future<Output = ()> + Send + use<>> {
        let (connection, mut body) = self.open_watch(path).await?;
        Ok(async move {
            while let Some(Ok(_)) = body.frame().await {}
            drop(connection);
        })
    }

    /// The events of a watch. `path` has the whole query.
    pub async fn watch(&self, path: &str) -> Result<impl Stream<Item = Value> + Send + Unpin + use<>> {
        let lines = self.lines(path).await?.map(|line| serde_json::from_str(&line).ok());
        Ok(lines.take_while(|event| ready(event.is_some())).filter_map(ready))
    }

    /// The lines of an answer, as they come.
    pub async fn lines(&self, path: &str) -> Result<impl Stream<Item = String> + Send + Unpin + use<>> {
        let (connection, body) = self.open_watch(path).await?;
        Ok(Box::pin(stream::unfold((connection, body, Vec::new()), async |(connection, mut body, mut buffer)| {
            loop {
                if let Some(end) = buffer.iter().position(|byte| *byte == b'\n') {
                    let line = String::from_utf8_lossy(&buffer[..end]).into_owned();
                    buffer.drain(..=end);
                    return Some((line, (connection, body, buffer)));
                }
                buffer.extend_from_slice(&body.frame().await?.ok()?.into_data().ok()?);
            }
        })))
    }
}
