//! A proxy that keeps what passes between one client and the broker.

use std::sync::{Arc, Mutex};

use corecast::client::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::Broker;

type Tape = Arc<Mutex<Vec<u8>>>;

pub struct Recorder {
    sent: Tape,
    received: Tape,
}

impl Recorder {
    pub async fn connect(broker: &Broker) -> (Self, Client) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, upstream) = (listener.local_addr().unwrap(), TcpStream::connect(&broker.address).await.unwrap());
        let recorder = Self { sent: Tape::default(), received: Tape::default() };
        let (sent, received) = (recorder.sent.clone(), recorder.received.clone());
        tokio::spawn(async move {
            let (from_client, to_client) = listener.accept().await.unwrap().0.into_split();
            let (from_broker, to_broker) = upstream.into_split();
            tokio::join!(relay(from_client, to_broker, sent), relay(from_broker, to_client, received));
        });
        (recorder, Client::connect(&address.to_string()).await.unwrap())
    }

    pub fn sent(&self) -> Vec<u8> {
        self.sent.lock().unwrap().clone()
    }

    pub fn received(&self) -> Vec<u8> {
        self.received.lock().unwrap().clone()
    }
}

/// Bytes are kept before they are passed on, so whatever has had an effect is on the tape.
async fn relay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, tape: Tape) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(len @ 1..) = from.read(&mut buffer).await {
        tape.lock().unwrap().extend_from_slice(&buffer[..len]);
        if to.write_all(&buffer[..len]).await.is_err() {
            break;
        }
    }
}
