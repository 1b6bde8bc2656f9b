//! A balancer in front of the API servers. It passes connections on, or ends TLS and passes each request on.

use crate::{Client, Cluster, client::provider, cluster::server_address};
use anyhow::Result;
use http_body_util::Full;
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

#[derive(Default)]
pub struct Balancer {
    /// The servers that get new connections, in turn. One that refuses a connection is passed over.
    turns: Mutex<Vec<usize>>,
    connections: AtomicUsize,
    requests: AtomicUsize,
    ends_tls: AtomicBool,
}

/// What it takes to end TLS. Requests go on as the administrator's, and must not be watches.
pub(crate) struct Proxy {
    acceptor: TlsAcceptor,
    servers: [Client; 2],
}

impl Cluster {
    pub(crate) fn proxy(&self) -> Result<Arc<Proxy>> {
        let certificate = CertificateDer::from_pem_file(self.sandbox.home.join("api.crt"))?;
        let key = PrivateKeyDer::from_pem_file(self.sandbox.home.join("api.key"))?;
        let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = config.with_no_client_auth().with_single_cert(vec![certificate], key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Proxy { acceptor: Arc::new(config).into(), servers: [self.server(0), self.server(1)] }.into())
    }
}

impl Balancer {
    /// A single server stands for client affinity. Open connections stay where they are.
    pub fn set_turns(&self, servers: &[usize]) {
        self.turns.lock().into_iter().for_each(|mut turns| *turns = servers.to_vec());
    }

    /// It applies to new connections.
    pub fn end_tls(&self, ends_tls: bool) {
        self.ends_tls.store(ends_tls, Relaxed);
    }

    /// How many it has accepted so far.
    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    pub(crate) async fn run(self: Arc<Self>, listener: TcpListener, proxy: Arc<Proxy>) {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(self.clone().take(client, proxy.clone()));
        }
    }

    async fn take(self: Arc<Self>, mut client: TcpStream, proxy: Arc<Proxy>) -> Result<()> {
        let turn = self.connections.fetch_add(1, Relaxed);
        client.set_nodelay(true)?;
        if self.ends_tls.load(Relaxed) {
            return self.serve(client, proxy).await;
        }
        let turns = self.turns.lock().map(|turns| turns.clone()).unwrap_or_default();
        let in_turn = turns.iter().cycle().skip(turn % turns.len()).take(turns.len());
        let addresses = Vec::from_iter(in_turn.copied().map(server_address));
        let mut server = TcpStream::connect(&addresses[..]).await?;
        server.set_nodelay(true)?;
        copy_bidirectional(&mut client, &mut server).await?;
        Ok(())
    }

    async fn serve(self: Arc<Self>, client: TcpStream, proxy: Arc<Proxy>) -> Result<()> {
        let stream = proxy.acceptor.accept(client).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        let forward = service_fn(move |request: http::Request<Incoming>| {
            let server = proxy.servers[self.requests.fetch_add(1, Relaxed) % 2].clone();
            async move {
                let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
                let response = server.send("GET", path, "application/json", "").await?;
                anyhow::Ok(http::Response::builder().status(response.status).body(Full::new(response.body))?)
            }
        });
        if is_http2 {
            http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), forward).await?
        } else {
            http1::Builder::new().serve_connection(TokioIo::new(stream), forward).await?
        }
        Ok(())
    }
}
