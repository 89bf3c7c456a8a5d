//! A blocking AMQP client that sends exactly what a test tells it to. It works on channel 1.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use corecast::message::amqp::{Properties, TableBuilder, Value};
use corecast::wire::amqp::methods::*;
use corecast::wire::amqp::{BODY, END, Frame, HEADER, HEARTBEAT, Header, Long, METHOD, PREFACE, put_content};

use crate::harness::{Broker, PATIENCE};

pub const FRAME_MAX: usize = 131_072;
/// Properties with a delivery mode of 2, and no more.
pub const PERSISTENT: &[u8] = b"\x10\x00\x02";

pub struct Socket {
    stream: BufReader<TcpStream>,
    payload: Vec<u8>,
    frame_max: usize,
}

impl Socket {
    /// Connects, and says nothing.
    pub fn open(broker: &Broker) -> Self {
        let stream = TcpStream::connect(&broker.amqp).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream: BufReader::new(stream), payload: Vec::new(), frame_max: FRAME_MAX }
    }

    /// It is the client's turn to log in.
    pub fn greeted(broker: &Broker) -> Self {
        let mut socket = Self::open(broker);
        socket.write(PREFACE);
        assert!(matches!(socket.method(), Method::Start(_)));
        socket
    }

    pub fn connect(broker: &Broker) -> Self {
        Self::tuned(broker, FRAME_MAX, 0)
    }

    pub fn tuned(broker: &Broker, frame_max: usize, heartbeat: u16) -> Self {
        let mut socket = Self { frame_max, ..Self::greeted(broker) };
        socket.log_in("PLAIN", b"\0guest\0guest");
        assert!(matches!(socket.method(), Method::Tune(_)));
        socket.write(&frame_of(0, TuneOk { channel_max: 0, frame_max: frame_max as u32, heartbeat }));
        socket.write(&frame_of(0, Open { virtual_host: "/", ..Open::default() }));
        assert!(matches!(socket.method(), Method::OpenOk(_)));
        assert!(matches!(socket.call(ChannelOpen::default()), Method::ChannelOpenOk(_)));
        socket
    }

    pub fn log_in(&mut self, mechanism: &str, response: &[u8]) {
        let capabilities = TableBuilder::default().with("connection.blocked", Value::TRUE);
        let properties = TableBuilder::default().with("capabilities", capabilities.as_value());
        let login =
            StartOk { properties: properties.as_table(), mechanism, response: Long(response), locale: b"en_US" };
        self.write(&frame_of(0, login));
    }

    pub fn stream(&self) -> &TcpStream {
        self.stream.get_ref()
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.stream().write_all(bytes).unwrap();
    }

    pub fn send<'m>(&mut self, method: impl Into<Method<'m>>) {
        self.write(&frame_of(1, method));
    }

    pub fn call<'m>(&mut self, method: impl Into<Method<'m>>) -> Method<'_> {
        self.send(method);
        self.method()
    }

    pub fn publish(&mut self, exchange: &str, key: &str, properties: &[u8], body: &[u8]) {
        self.write(&self.frames_of(exchange, key, properties, body));
    }

    /// What [`Socket::publish`] writes.
    pub fn frames_of(&self, exchange: &str, key: &str, properties: &[u8], body: &[u8]) -> Vec<u8> {
        let mut bytes = publish_frame(exchange, key);
        put_content(1, Properties::parse(properties).unwrap(), body, self.frame_max, &mut bytes);
        bytes
    }

    /// Gives the properties and the body of a queue's first message, which is still to be acknowledged.
    pub fn get(&mut self, queue: &str) -> (u64, Vec<u8>, Vec<u8>) {
        let tag = match self.call(Get { queue, ..Get::default() }) {
            Method::GetOk(GetOk { tag, .. }) => tag,
            other => panic!("expected a message, and got {other:?}"),
        };
        let (properties, body) = self.content();
        (tag, properties, body)
    }

    /// The properties and the body that follow a method.
    pub fn content(&mut self) -> (Vec<u8>, Vec<u8>) {
        let header = Header::decode(self.expect(HEADER)).unwrap();
        let (properties, size, mut body) = (header.properties.as_bytes().into(), header.body_size as usize, Vec::new());
        while body.len() < size {
            body.extend(self.expect(BODY));
        }
        assert_eq!(body.len(), size);
        (properties, body)
    }

    pub fn method(&mut self) -> Method<'_> {
        Method::decode(self.expect(METHOD)).unwrap()
    }

    /// The payload of the next frame that is no heartbeat.
    fn expect(&mut self, kind: u8) -> &[u8] {
        let next = std::iter::from_fn(|| self.frame()).find(|&it| it != HEARTBEAT);
        assert_eq!(next, Some(kind), "the frame's type");
        &self.payload
    }

    /// Reads a frame and gives its type, or `None` once the broker has closed the connection.
    pub fn frame(&mut self) -> Option<u8> {
        let mut head = [0; 7];
        if self.stream.read(&mut head[..1]).unwrap() == 0 {
            return None;
        }
        self.stream.read_exact(&mut head[1..]).unwrap();
        let len = u32::from_be_bytes(*head.last_chunk().unwrap()) as usize;
        assert!(len + Frame::OVERHEAD <= self.frame_max, "a frame has a payload of {len} bytes");
        self.payload.resize(len + 1, 0);
        self.stream.read_exact(&mut self.payload).unwrap();
        assert_eq!(self.payload.pop(), Some(END));
        Some(head[0])
    }

    /// Expects connection.close, answers it, and expects the end. Gives the code and the text.
    pub fn farewell(mut self) -> (u16, String) {
        let reply = match self.method() {
            Method::Close(close) => (close.code, String::from_utf8_lossy(close.text.0).into()),
            other => panic!("expected connection.close, and got {other:?}"),
        };
        // The broker need not wait for it.
        _ = self.stream().write_all(&frame_of(0, CloseOk {}));
        assert!(!matches!(self.stream.read(&mut [0]), Ok(1)), "nothing follows connection.close");
        reply
    }
}

pub fn frame_of<'m>(channel: u16, method: impl Into<Method<'m>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    method.into().put(channel, &mut bytes);
    bytes
}

pub fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame::put(kind, channel, &mut bytes, |out| out.extend(payload));
    bytes
}

pub fn publish_frame(exchange: &str, key: &str) -> Vec<u8> {
    frame_of(1, Publish { exchange: exchange.as_bytes(), routing_key: key.as_bytes(), ..Publish::default() })
}

/// Bytes behind their length, as tables, arrays and long strings are.
pub fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Properties with these headers, and a delivery mode of 2.
pub fn with_headers(table: &[u8]) -> Vec<u8> {
    [&b"\x30\x00"[..], &long(table), b"\x02"].concat()
}
