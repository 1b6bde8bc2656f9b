//! Two TCP relays, through which faults are injected into real traffic.

use std::{collections::HashSet, io, net::SocketAddr, sync::Mutex, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

#[derive(Clone, Copy, Default)]
pub struct Route {
    pub server: usize,
    /// At a change of route, whether open connections fall silent. Otherwise they are closed.
    pub silently: bool,
}

/// Stands in for kube-proxy, for the one Service that Pods need: `default/kubernetes`.
pub async fn service(listener: TcpListener, address_of: fn(usize) -> SocketAddr, route: watch::Receiver<Route>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let mut route = route.clone();
        tokio::spawn(async move {
            let address = address_of(route.borrow_and_update().server);
            let mut server = TcpStream::connect(address).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            tokio::select! {
                result = copy_bidirectional(&mut client, &mut server) => return result.map(drop),
                _ = route.changed() => {}
            }
            if route.borrow().silently {
                tokio::io::copy(&mut client, &mut tokio::io::sink()).await?;
            }
            io::Result::Ok(())
        });
    }
}

/// Relays HTTP/2 to etcd, and delays the responses of its Watch calls alone. So reads from the store stay current
/// while the API server's cache falls behind.
pub async fn lagging_etcd(listener: TcpListener, etcd: SocketAddr, lag: watch::Receiver<Duration>) {
    while let Ok((client, _)) = listener.accept().await {
        tokio::spawn(delay_watches(client, etcd, lag.clone()));
    }
}

async fn delay_watches(client: TcpStream, etcd: SocketAddr, mut lag: watch::Receiver<Duration>) -> io::Result<()> {
    const PREFACE_BYTES: usize = 24;
    const DATA: u8 = 0;
    const HEADERS: u8 = 1;
    const END_STREAM: u8 = 1;
    let server = TcpStream::connect(etcd).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, to_client), (mut from_server, mut to_server)) = (client.into_split(), server.into_split());
    let to_client = tokio::sync::Mutex::new(to_client);
    // A Watch is the one call whose request never ends.
    let watching = Mutex::new(HashSet::new());
    let watching = || watching.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let (delay, mut delayed) = mpsc::unbounded_channel();
    let requests = async {
        let mut preface = [0; PREFACE_BYTES];
        from_client.read_exact(&mut preface).await?;
        to_server.write_all(&preface).await?;
        loop {
            let (kind, flags, stream, bytes) = frame(&mut from_client).await?;
            if kind == HEADERS {
                watching().insert(stream);
            }
            if kind <= HEADERS && flags & END_STREAM != 0 {
                watching().remove(&stream);
            }
            to_server.write_all(&bytes).await?;
        }
    };
    let responses = async {
        loop {
            let (kind, _, stream, bytes) = frame(&mut from_server).await?;
            if kind == DATA && watching().contains(&stream) {
                let _ = delay.send((Instant::now(), bytes));
            } else {
                to_client.lock().await.write_all(&bytes).await?;
            }
        }
    };
    let late = async {
        while let Some((arrived, bytes)) = delayed.recv().await {
            while arrived.elapsed() < *lag.borrow_and_update() {
                let due = arrived + *lag.borrow();
                tokio::select! {
                    () = sleep_until(due) => {}
                    _ = lag.changed() => {}
                }
            }
            to_client.lock().await.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = requests => result,
        result = responses => result,
        result = late => result,
    }
}

/// The type, flags, stream and bytes of an HTTP/2 frame.
async fn frame(source: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, u8, u32, Vec<u8>)> {
    let mut head = [0; 9];
    source.read_exact(&mut head).await?;
    let mut bytes = head.to_vec();
    bytes.resize(head.len() + u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize, 0);
    source.read_exact(&mut bytes[head.len()..]).await?;
    Ok((head[3], head[4], u32::from_be_bytes([head[5], head[6], head[7], head[8]]), bytes))
}
