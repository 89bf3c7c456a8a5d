//! A network between one UDP client and a broker, which can lose packets and change the client's address.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

/// It passes on no ICMP error, as many networks do not.
pub struct Relay {
    pub url: String,
    faults: Arc<Faults>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct Faults {
    lose_one_in: AtomicUsize,
    moves: AtomicUsize,
}

impl Relay {
    pub async fn to(broker: &str) -> Self {
        let (front, faults) = (bind().await, Arc::<Faults>::default());
        let url = format!("corecast+udp://{}", front.local_addr().unwrap());
        Self { url, task: tokio::spawn(carry(front, broker.parse().unwrap(), faults.clone())), faults }
    }

    /// In both directions; 0 loses none.
    pub fn lose_one_in(&self, packets: usize) {
        self.faults.lose_one_in.store(packets, SeqCst);
    }

    /// The client's next packet comes from another port, and the old one is closed.
    pub fn move_client(&self) {
        self.faults.moves.fetch_add(1, SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn bind() -> UdpSocket {
    UdpSocket::bind("127.0.0.1:0").await.unwrap()
}

async fn carry(front: UdpSocket, broker: SocketAddr, faults: Arc<Faults>) {
    let (mut back, mut client, mut moves) = (bind().await, None, 0);
    let (mut up, mut down, mut random) = ([0; 2048], [0; 2048], fastrand::Rng::with_seed(7400));
    let mut passes = || match faults.lose_one_in.load(SeqCst) {
        0 => true,
        packets => random.usize(..packets) > 0,
    };
    loop {
        tokio::select! {
            Ok((len, from)) = front.recv_from(&mut up) => {
                client = Some(from);
                if moves < faults.moves.load(SeqCst) {
                    (back, moves) = (bind().await, moves + 1);
                }
                if passes() {
                    back.send_to(&up[..len], broker).await.unwrap();
                }
            }
            Ok(len) = back.recv(&mut down) => if let Some(client) = client.filter(|_| passes()) {
                front.send_to(&down[..len], client).await.unwrap();
            },
        }
    }
}
