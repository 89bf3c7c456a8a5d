//! A relay that does the least that any broker must, to compare brokers with: it reads from one socket and writes to
//! another, and parses nothing.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

const BUFFER_BYTES: usize = 256 * 1024;

/// Pairs connections as they come, and copies from the first of each pair to the second.
pub fn serve(address: SocketAddr) -> Result<Infallible> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}; choose another --listen"))?;
    eprintln!("ready relay={}", listener.local_addr()?);
    let mut waiting = None;
    loop {
        let (socket, _) = listener.accept().context("cannot accept a connection")?;
        match waiting.take().filter(is_open) {
            Some(source) => drop(thread::spawn(move || copy(source, socket))),
            None => waiting = Some(socket),
        }
    }
}

/// Returns whether the peer is still there. A connection that only looked whether the relay is up must not take a place
/// in a pair.
fn is_open(socket: &TcpStream) -> bool {
    matches!(
        recv(socket.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT),
        Ok(1) | Err(Errno::EAGAIN)
    )
}

/// Copies through a buffer. `io::copy` might splice, which a broker cannot, since it has to see the bytes.
fn copy(mut source: TcpStream, mut sink: TcpStream) -> io::Result<()> {
    sink.set_nodelay(true)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            len => sink.write_all(&buffer[..len])?,
        }
    }
}
