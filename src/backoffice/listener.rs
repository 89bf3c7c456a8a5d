//! Accepts HTTP connections, tells TLS from plain, and bounds what a client can hold. Requests are left to the router.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::Router;
use axum::http::{Extensions, Request};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

use super::{Office, Settings};
use crate::shard::control_port::{self, oldest_of_busiest};
use crate::shard::{StartError, room_for_http};

/// The most bytes that a request's line and headers may have together.
const MAX_HEAD_BYTES: usize = 32 * 1024;
/// The first byte of a TLS handshake. No method starts with it.
const TLS_HANDSHAKE: u8 = 0x16;
/// How long a client may leave what it is sent unread.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
const LINGER: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

/// The other end of a request's connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: SocketAddr,
    pub is_tls: bool,
}

impl Peer {
    pub fn of(extensions: &Extensions) -> Self {
        *extensions.get().expect("the listener gives every request its peer")
    }
}

impl Listener {
    /// Opens the port. Connections wait in the kernel until [`Listener::serve`] is called.
    pub fn bind(listen: &str) -> Result<Self, StartError> {
        control_port::bind(listen, "--http").map(|(socket, address)| Self { socket, address })
    }

    /// Accepts and serves connections for as long as the broker runs.
    pub async fn serve(self, office: Office) {
        self.serve_with(office.router(), || office.settings.borrow().clone()).await
    }

    /// Accepts connections for `router`, until this is dropped.
    pub async fn serve_with(&self, router: Router, settings: impl Fn() -> Settings) {
        let room = room_for_http();
        let mut open: Vec<(IpAddr, JoinHandle<()>)> = Vec::new();
        loop {
            let (stream, address) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    warn!("cannot accept an HTTP connection: {error}; check the limit on open files");
                    sleep(RETRY_AFTER).await;
                    continue;
                }
            };
            open.retain(|(_, task)| !task.is_finished());
            // An old connection makes room, since refusing the new one would let any client keep the administrators
            // out.
            if open.len() >= room {
                let (_, task) = open.remove(oldest_of_busiest(open.iter().map(|(source, _)| *source)));
                task.abort();
                _ = task.await;
            }
            let (router, settings) = (router.clone(), settings());
            open.push((address.ip(), tokio::spawn(serve_and_close(stream, address, router, settings))));
        }
    }
}

async fn serve_and_close(mut stream: TcpStream, address: SocketAddr, router: Router, settings: Settings) {
    if let Err(error) = serve_connection(&mut stream, address, router, settings).await {
        debug!(from = %address, "HTTP connection ended: {error}");
    }
    // Closing with a body unread would reset the connection, and the client might never see why it was refused.
    _ = stream.shutdown().await;
    _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

async fn serve_connection(
    stream: &mut TcpStream,
    address: SocketAddr,
    router: Router,
    settings: Settings,
) -> io::Result<()> {
    SockRef::from(&*stream).set_tcp_user_timeout(Some(SEND_TIMEOUT))?;
    let (mut first, deadline) = ([0], Instant::now() + settings.client_timeout);
    timeout_at(deadline, stream.peek(&mut first)).await??;
    match settings.tls.filter(|_| first == [TLS_HANDSHAKE]) {
        Some(tls) => {
            let stream = timeout_at(deadline, TlsAcceptor::from(tls.server_config()).accept(stream)).await??;
            serve_http(stream, Peer { address, is_tls: true }, router, settings.client_timeout).await
        }
        None => serve_http(stream, Peer { address, is_tls: false }, router, settings.client_timeout).await,
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    router: Router,
    client_timeout: Duration,
) -> io::Result<()> {
    let routes = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(peer);
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    // The timeout also runs between requests, and so ends an idle connection.
    http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(MAX_HEAD_BYTES);
    http.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
}
