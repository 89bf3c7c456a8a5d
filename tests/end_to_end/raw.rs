//! A blocking native client that sends exactly what a test tells it to.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use corecast::address::Subject;
use corecast::message::{ConnectionId, Draft, Message};
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Hello, PREFACE, Subscribe, encode_publish};

use crate::harness::{Broker, PATIENCE};

pub struct Raw<S = TcpStream> {
    stream: BufReader<S>,
    frame: Vec<u8>,
    pub id: ConnectionId,
}

impl Raw {
    /// Connects, and says nothing.
    pub fn open(broker: &Broker) -> Self {
        let stream = TcpStream::connect(&broker.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self::on(stream)
    }

    pub fn connect(broker: &Broker) -> Self {
        Self::open(broker).greet()
    }

    pub fn subscriber(broker: &Broker, pattern: &str) -> Self {
        let mut raw = Self::connect(broker);
        raw.send(ClientFrame::Subscribe(Subscribe::new(1, FilterKind::Pattern, pattern.as_bytes())));
        assert_eq!(raw.next(), Some(BrokerFrame::Subscribed { id: 1 }));
        raw
    }

    /// Stops the kernel from growing the receive buffer, so that it holds at most 128 KiB.
    pub fn with_fixed_buffer(self) -> Self {
        socket2::SockRef::from(self.stream.get_ref()).set_recv_buffer_size(64 * 1024).unwrap();
        self
    }

    /// Puts something, such as TLS, between it and its socket.
    pub fn over<S: Read>(self, wrap: impl FnOnce(TcpStream) -> S) -> Raw<S> {
        Raw { stream: BufReader::new(wrap(self.stream.into_inner())), frame: self.frame, id: self.id }
    }
}

impl<S: Read + Write> Raw<S> {
    pub fn on(stream: S) -> Self {
        Self { stream: BufReader::new(stream), frame: Vec::new(), id: ConnectionId(0) }
    }

    pub fn greet(mut self) -> Self {
        self.write(PREFACE);
        self.send(ClientFrame::Hello(Hello { heartbeat_ms: 3_600_000, ..Hello::default() }));
        let Some(BrokerFrame::Welcome(welcome)) = self.next() else { panic!("no WELCOME") };
        self.id = welcome.connection;
        self
    }

    /// Reads all that waits for it in the broker. Gives the addresses and payloads, and the missed count.
    pub fn catch_up(&mut self) -> (Vec<(String, String)>, usize) {
        self.send(ClientFrame::Flush { token: 9 });
        let (mut messages, mut missed) = (Vec::new(), 0);
        loop {
            match self.next() {
                Some(BrokerFrame::Message { message, .. }) => {
                    let message = Message::parse(message).unwrap();
                    messages.push((message.address().to_string(), str::from_utf8(message.payload()).unwrap().into()));
                }
                Some(BrokerFrame::Missed { count, .. }) => missed += count as usize,
                Some(BrokerFrame::Flushed { .. }) => return (messages, missed),
                other => panic!("expected a message, and got {other:?}"),
            }
        }
    }

    /// The broker may close the connection meanwhile.
    pub fn try_write(&mut self, bytes: &[u8]) {
        _ = self.stream.get_mut().write_all(bytes);
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).unwrap();
    }

    pub fn send(&mut self, frame: ClientFrame<'_>) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.write(&bytes);
    }

    pub fn publish(&mut self, messages: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>) {
        let mut bytes = Vec::new();
        for (subject, payload) in messages {
            encode_publish(&Draft::new(Subject::new(&subject).unwrap(), payload.as_ref()), &mut bytes);
        }
        self.write(&bytes);
    }

    pub fn flush(&mut self) {
        self.send(ClientFrame::Flush { token: 9 });
        assert_eq!(self.next(), Some(BrokerFrame::Flushed { token: 9 }));
    }

    /// The next frame, or `None` once the broker has closed the connection.
    pub fn next(&mut self) -> Option<BrokerFrame<'_>> {
        let mut len = [0; 4];
        if self.stream.read(&mut len[..1]).unwrap() == 0 {
            return None;
        }
        self.stream.read_exact(&mut len[1..]).unwrap();
        self.frame.resize(u32::from_le_bytes(len) as usize, 0);
        self.stream.read_exact(&mut self.frame).unwrap();
        Some(BrokerFrame::decode(self.frame[0], &self.frame[1..]).unwrap())
    }

    pub fn message(&mut self) -> Message<'_> {
        match self.next() {
            Some(BrokerFrame::Message { message, .. }) => Message::parse(message).unwrap(),
            other => panic!("expected a message, and got {other:?}"),
        }
    }
}
