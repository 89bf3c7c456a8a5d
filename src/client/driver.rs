//! The tokio task that does the engine's I/O. It opens sockets, moves bytes and runs timers, and leaves every decision
//! to the engine.

mod udp;

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time::{Sleep, sleep_until};

use super::Disconnect;
use super::engine::{Link, ServerUrl};
use super::shared::Shared;
use super::tls::{Connector, TlsStream};
use super::udp::Trust;
use super::websocket::WebSocket;

const READ_BYTES: usize = 128 * 1024;

/// Reads tokio's clock rather than the system's, so that an application's tests can pause it.
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub(super) struct Driver {
    shared: Arc<Shared>,
    timer: Pin<Box<Sleep>>,
    /// The TLS settings, if any of the servers needs them.
    tls: Option<Arc<Connector>>,
    /// The certificates to trust and to show for UDP servers.
    trust: Trust,
}

enum Socket {
    Plain(TcpStream),
    Tls(Box<TlsStream>),
    Web(Box<WebSocket>),
    Udp(Box<udp::Udp>),
}

impl Driver {
    pub fn new(shared: Arc<Shared>, tls: Option<Connector>, trust: Trust) -> Self {
        Self { shared, timer: Box::pin(sleep_until(now().into())), tls: tls.map(Arc::new), trust }
    }

    pub async fn run(mut self) {
        loop {
            match self.tick() {
                (Link::Dial(server), deadline) => match self.dial(&server, deadline).await {
                    Some(Socket::Plain(mut socket)) => {
                        let (reader, writer) = socket.split();
                        self.run_connection(reader, writer).await;
                    }
                    Some(Socket::Tls(socket)) => self.run_and_close(socket).await,
                    Some(Socket::Web(socket)) => self.run_and_close(socket).await,
                    Some(Socket::Udp(socket)) => self.run_udp_connection(socket).await,
                    None => {}
                },
                (Link::Finished, _) => return,
                (Link::Idle | Link::Open, deadline) => self.wait(deadline).await,
            }
        }
    }

    fn tick(&self) -> (Link, Option<Instant>) {
        self.shared.drive(|engine| {
            engine.expire(now());
            (engine.link(), engine.deadline())
        })
    }

    /// Returns at the deadline, or when the application has changed what the engine wants.
    async fn wait(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline {
            self.timer.as_mut().reset(deadline.into());
        }
        tokio::select! {
            () = self.shared.work.notified() => {}
            () = &mut self.timer, if deadline.is_some() => {}
        }
    }

    /// Opens a socket, unless that fails or the engine stops wanting it.
    async fn dial(&mut self, server: &ServerUrl, deadline: Option<Instant>) -> Option<Socket> {
        let buffer = self.shared.lock().engine.socket_buffer();
        let tls = server.is_tls.then(|| self.tls.clone().expect("a client with a TLS server has a connector"));
        let trust = self.trust.clone();
        let mut opening = pin!(async {
            if server.is_udp {
                return Ok(Socket::Udp(Box::new(udp::Udp::connect(server, &trust, buffer).await?)));
            }
            let stream = open(server, buffer).await?;
            Ok::<_, Disconnect>(match tls {
                Some(tls) if server.is_websocket => {
                    let stream = tls.connect(server, stream, read_bytes(buffer)).await?;
                    Socket::Web(WebSocket::connect(server, stream).await?)
                }
                None if server.is_websocket => Socket::Web(WebSocket::connect(server, stream).await?),
                Some(tls) => Socket::Tls(Box::new(tls.connect(server, stream, read_bytes(buffer)).await?)),
                None => Socket::Plain(stream),
            })
        });
        let opened = loop {
            tokio::select! {
                opened = &mut opening => break opened,
                () = self.wait(deadline) => {
                    let (Link::Dial(_), _) = self.tick() else { return None };
                }
            }
        };
        self.shared.drive(|engine| match opened {
            Ok(socket) => {
                engine.opened();
                Some(socket)
            }
            Err(error) => {
                engine.failed(now(), error);
                None
            }
        })
    }

    async fn run_and_close(&mut self, mut socket: impl AsyncRead + AsyncWrite + Unpin) {
        let (reader, writer) = tokio::io::split(&mut socket);
        self.run_connection(reader, writer).await;
        // A close frame and close_notify are sent only if the socket has room for them now.
        _ = Pin::new(&mut socket).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }

    /// Carries bytes in both directions until the connection ends. Neither direction waits for the other.
    async fn run_connection(&mut self, mut reader: impl AsyncRead + Unpin, mut writer: impl AsyncWrite + Unpin) {
        let mut input = vec![0; read_bytes(self.shared.lock().engine.socket_buffer())];
        let (mut output, mut written) = (Vec::new(), 0);
        // After a failed write, what is left to read may hold messages, and the broker's reason.
        let mut writable = true;
        let mut is_flushed = true;
        loop {
            let wants = self.shared.drive(|engine| {
                let now = now();
                engine.expire(now);
                if written == output.len() {
                    engine.transmit(now, &mut output);
                    written = 0;
                }
                (engine.link() == Link::Open).then(|| (engine.wants_input(), engine.deadline()))
            });
            let Some((wants_input, deadline)) = wants else { return };
            let has_output = written < output.len() || !is_flushed;
            tokio::select! {
                read = reader.read(&mut input), if wants_input || !writable => self.shared.drive(|engine| match read {
                    Ok(0) => engine.failed(now(), Disconnect::Ended),
                    Ok(len) => engine.receive(now(), &input[..len]),
                    Err(error) => engine.failed(now(), error.into()),
                }),
                wrote = write(&mut writer, &output[written..]), if writable && has_output => match wrote {
                    Ok((len, flushed)) => (written, is_flushed) = (written + len, flushed),
                    Err(_) => writable = false,
                },
                () = self.wait(deadline) => {}
            }
        }
    }
}

/// Aborts the engine, so that no task is left waiting for the driver if the runtime stops.
impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.drive(|engine| engine.abort());
    }
}

fn read_bytes(socket_buffer: Option<u32>) -> usize {
    socket_buffer.map_or(READ_BYTES, |bytes| READ_BYTES.min(bytes.max(1024) as usize))
}

/// Writes some of `bytes`. Returns how many, and whether they have all reached the socket, since TLS may buffer them.
/// With no bytes, it waits until that buffer is flushed. Cancelling it loses nothing.
async fn write(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<(usize, bool)> {
    let mut writer = Pin::new(writer);
    poll_fn(|context| {
        if bytes.is_empty() {
            return writer.as_mut().poll_flush(context).map_ok(|()| (0, true));
        }
        Poll::Ready(match ready!(writer.as_mut().poll_write(context, bytes))? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            len => Ok((len, writer.as_mut().poll_flush(context)?.is_ready())),
        })
    })
    .await
}

/// Opens a TCP connection. A small receive `buffer` makes a slow application's messages wait in the broker, which can
/// still replace or shed them.
async fn open(server: &ServerUrl, buffer: Option<u32>) -> io::Result<TcpStream> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    for address in lookup_host((server.host.as_str(), server.port)).await? {
        let connect = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_nodelay(true)?;
            buffer.map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes))?;
            socket.connect(address).await
        };
        match connect.await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
