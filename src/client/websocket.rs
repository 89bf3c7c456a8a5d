//! WebSocket for `corecast+ws://` and `corecast+wss://` servers, as a stream of bytes.
//!
//! It reads no further than it is asked to, so what a slow application has not taken still waits in the broker.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::engine::ServerUrl;
use super::{CloseReason, Disconnect};
use crate::transport::websocket::{Dial, DialError, Ending, Frames, Role, TLS_REQUIRED};

/// The most bytes that are copied and masked before the socket takes them.
const FRAME_BYTES: usize = 128 * 1024;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

pub(super) struct WebSocket {
    stream: Box<dyn Stream>,
    frames: Frames,
    /// The bytes that arrived together with the end of the handshake.
    early: Vec<u8>,
    output: Vec<u8>,
    written: usize,
}

impl WebSocket {
    pub async fn connect(server: &ServerUrl, mut stream: impl Stream) -> io::Result<Box<Self>> {
        let (mut dial, request) = Dial::new(&server.to_string(), "/corecast");
        stream.write_all(&request).await?;
        stream.flush().await?;
        let mut buffer = [0; 512];
        let early = loop {
            let len @ 1.. = stream.read(&mut buffer).await? else { return Err(ErrorKind::UnexpectedEof.into()) };
            if let Some(early) = dial.receive(&buffer[..len]).map_err(io::Error::other)? {
                break early;
            }
        };
        let (stream, frames) = (Box::new(stream), Frames::new(Role::Client));
        Ok(Box::new(Self { stream, frames, early, output: Vec::new(), written: 0 }))
    }

    /// Writes the frame that is under way, and then any pongs and the close frame.
    fn poll_output(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while self.written < self.output.len() {
                match ready!(Pin::new(&mut self.stream).poll_write(context, &self.output[self.written..]))? {
                    0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                    len => self.written += len,
                }
            }
            self.written = 0;
            self.output.clear();
            if !self.frames.has_own_bytes() {
                return Poll::Ready(Ok(()));
            }
            self.output.extend(self.frames.take_own_bytes());
        }
    }
}

impl AsyncRead for WebSocket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = out.filled().len();
        while out.filled().len() == start {
            match self.frames.ending() {
                Some(Ending::Closed(_)) => break,
                Some(Ending::Failed(fault)) => return Poll::Ready(Err(io::Error::new(ErrorKind::InvalidData, fault))),
                None => {}
            }
            if self.frames.has_own_bytes() || !self.output.is_empty() {
                // A client that only listens must still answer pings. A failure shows when it next writes.
                _ = self.as_mut().poll_flush(context);
            }
            if self.early.is_empty() {
                ready!(Pin::new(&mut self.stream).poll_read(context, out))?;
            } else {
                let len = self.early.len().min(out.remaining());
                out.put_slice(self.early.drain(..len).as_slice());
            }
            if out.filled().len() == start {
                break;
            }
            let len = self.frames.receive(&mut out.filled_mut()[start..]);
            out.set_filled(start + len);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WebSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let (this, len) = (self.get_mut(), bytes.len().min(FRAME_BYTES));
        ready!(this.poll_output(context))?;
        this.frames.wrap(&bytes[..len], &mut this.output);
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_output(context))?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.frames.close();
        ready!(self.poll_output(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Reports an HTTP refusal that demands TLS as the same error that the broker gives without WebSocket.
pub(super) fn explain(error: &io::Error) -> Option<Disconnect> {
    let DialError::Refused { reason: text, .. } = error.get_ref()?.downcast_ref()? else { return None };
    (text == TLS_REQUIRED).then(|| Disconnect::Broker { reason: CloseReason::TLS_REQUIRED, text: text.clone() })
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;
    use tungstenite::handshake::derive_accept_key;

    use super::*;

    #[tokio::test]
    async fn a_client_that_only_reads_answers_a_ping_and_ends_at_a_close_frame() {
        let (near, mut far) = duplex(4096);
        let proxy = tokio::spawn(async move {
            let mut request = vec![0; 4096];
            let len = far.read(&mut request).await.unwrap();
            let key = request[..len].trim_ascii().rsplit(|&byte| byte == b' ').next().unwrap();
            let head = "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Accept:";
            let response = format!("{head} {}\r\n\r\n", derive_accept_key(key));
            far.write_all(&[response.as_bytes(), b"\x82\x01a\x89\x01?"].concat()).await.unwrap();
            let mut pong = [0; 7];
            far.read_exact(&mut pong).await.unwrap();
            far.write_all(b"\x82\x01b\x88\x00\x82\x01c").await.unwrap();
            (pong[0], pong[2] ^ pong[6])
        });
        let server = ServerUrl::parse_list("corecast+ws://a").unwrap().remove(0);
        let mut data = Vec::new();
        WebSocket::connect(&server, near).await.unwrap().read_to_end(&mut data).await.unwrap();
        assert_eq!((&data[..], proxy.await.unwrap()), (&b"ab"[..], (0x8a, b'?')));
    }
}
