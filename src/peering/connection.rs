//! Opens one connection between two nodes: TCP, TLS and the greetings. It is on the control thread until it becomes a link.

use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::greeting::{Greeting, MAX_BYTES, Problem};
use super::key::{Keys, is_wrong_key};
use crate::cluster::NodeId;
use crate::cluster::frame::LinkKind;
use crate::shard::NewLink;

pub struct Connection(TlsStream<TcpStream>);

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        if is_wrong_key(&error) { Self::WrongKey } else { Self::Silent(error.to_string()) }
    }
}

/// Has the kernel give up on a peer that is gone. A new connection then works as soon as the network does, while the old
/// one would be retrying ever more seldom.
fn tune(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    let (socket, second) = (SockRef::from(stream), Duration::from_secs(1));
    socket.set_tcp_nodelay(true)?;
    // The listener's limit, which suits clients, is inherited. With 0 the system's own applies.
    socket.set_tcp_notsent_lowat(0)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second.max(timeout)).with_interval(second))?;
    socket.set_tcp_user_timeout(Some(3 * second.max(timeout)))
}

impl Connection {
    pub async fn dial(address: &str, keys: &Keys, timeout: Duration) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        tune(&stream, timeout)?;
        let name = stream.peer_addr()?.ip().into();
        Ok(Self(TlsConnector::from(keys.client.clone()).connect(name, stream).await?.into()))
    }

    pub async fn accept(stream: TcpStream, keys: &Keys, timeout: Duration) -> io::Result<Self> {
        tune(&stream, timeout)?;
        Ok(Self(TlsAcceptor::from(keys.server.clone()).accept(stream).await?.into()))
    }

    pub async fn send(&mut self, greeting: &Greeting) -> io::Result<()> {
        let json = serde_json::to_vec(greeting)?;
        self.0.write_all(&[&(json.len() as u32).to_le_bytes(), &json[..]].concat()).await?;
        self.0.flush().await
    }

    pub async fn receive(&mut self) -> Result<Greeting, Problem> {
        let len = Some(self.0.read_u32_le().await? as usize).filter(|&len| len <= MAX_BYTES);
        let mut json = vec![0; len.ok_or(Problem::Unreadable)?];
        self.0.read_exact(&mut json).await?;
        Greeting::parse(&json)
    }

    pub fn stream(&mut self) -> &mut TlsStream<TcpStream> {
        &mut self.0
    }

    pub fn into_link(self, node: NodeId, kind: LinkKind, alive: Option<oneshot::Sender<()>>) -> io::Result<NewLink> {
        let (stream, tls) = match self.0 {
            TlsStream::Client(it) => {
                let (stream, tls) = it.into_inner();
                (stream, tls.into())
            }
            TlsStream::Server(it) => {
                let (stream, tls) = it.into_inner();
                (stream, tls.into())
            }
        };
        let stream = stream.into_std()?;
        stream.set_nonblocking(false)?;
        Ok(NewLink { node, kind, stream, tls, alive })
    }
}
