//! The glommio channels between shards: one each way for every pair.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::{Arc, Barrier};

use futures_lite::future::poll_once;
use glommio::channels::shared_channel::{self, ConnectedReceiver, ConnectedSender, SharedReceiver, SharedSender};
use glommio::{GlommioError, ResourceType};

use super::Service;
use super::bell::Bell;
use super::udp::PeerId;
use crate::mesh::Batch;
use crate::placement::{ShardId, ShardSet};

/// Items, not bytes: the publishers' credit bounds those.
const CAPACITY: usize = 128;

pub enum Mail {
    Batch(Batch),
    /// From the acceptor: a connection to serve.
    Connection(TcpStream, Service),
    /// To the acceptor: one of the sender's connections has ended.
    Closed,
    /// To the acceptor: may this UDP connection of the sender's stay?
    AskForRoom(PeerId),
    /// Its answer.
    Room(PeerId, bool),
}

/// Boxed, to keep the channels of a large mesh small.
type Item = Box<Mail>;

/// One shard's ends of the channels, by peer, before they are tied to its executor.
pub struct Ends {
    shard: ShardId,
    senders: Vec<(ShardId, SharedSender<Item>)>,
    receivers: Vec<(ShardId, SharedReceiver<Item>)>,
    bells: Arc<[Bell]>,
    all_here: Arc<Barrier>,
}

pub struct Mesh {
    shard: ShardId,
    links: Vec<Option<Link>>,
    bells: Arc<[Bell]>,
    /// The peers that have mail held back.
    behind: ShardSet,
}

struct Link {
    sender: ConnectedSender<Item>,
    receiver: ConnectedReceiver<Item>,
    /// What did not fit in the channel. A shard never blocks on the mesh, and never drops.
    held_back: VecDeque<Item>,
}

/// Makes every shard's ends. glommio's `MeshBuilder` is not used, since it shares an `Rc` between threads.
pub fn weave(bells: &Arc<[Bell]>) -> Vec<Ends> {
    let all_here = Arc::new(Barrier::new(bells.len()));
    let shards = || (0..bells.len()).map(|shard| ShardId(shard as u8));
    let ends =
        |shard| Ends { shard, senders: vec![], receivers: vec![], bells: bells.clone(), all_here: all_here.clone() };
    let mut all: Vec<_> = shards().map(ends).collect();
    for from in shards() {
        for to in shards().filter(|&to| to != from) {
            let (sender, receiver) = shared_channel::new_bounded(CAPACITY);
            all[from.index()].senders.push((to, sender));
            all[to.index()].receivers.push((from, receiver));
        }
    }
    all
}

impl Ends {
    /// Ties the ends to the running executor. Returns once every shard has done so.
    pub async fn connect(self) -> Mesh {
        let mut links = Vec::new();
        for ((peer, sender), (_, receiver)) in self.senders.into_iter().zip(self.receivers) {
            let mut connecting = Box::pin(futures_lite::future::zip(sender.connect(), receiver.connect()));
            // The first poll announces this end. After the barrier, the other end is known too.
            links.push((peer, poll_once(&mut connecting).await, connecting));
        }
        self.all_here.wait();
        let mut mesh = Mesh { shard: self.shard, links: vec![], bells: self.bells, behind: ShardSet::default() };
        mesh.links.resize_with(mesh.bells.len(), || None);
        for (peer, connected, connecting) in links {
            let (sender, receiver) = if let Some(ends) = connected { ends } else { connecting.await };
            mesh.links[peer.index()] = Some(Link { sender, receiver, held_back: VecDeque::new() });
        }
        mesh
    }
}

impl Mesh {
    pub fn shard(&self) -> ShardId {
        self.shard
    }

    pub fn bell(&self) -> &Bell {
        &self.bells[self.shard.index()]
    }

    /// Queues mail for another shard. It leaves with the next [`Mesh::flush`].
    pub fn send(&mut self, to: ShardId, mail: Mail) {
        self.links[to.index()].as_mut().expect("a shard sends only to others").held_back.push_back(Box::new(mail));
        self.behind.insert(to);
    }

    pub fn flush(&mut self) {
        for to in std::mem::take(&mut self.behind) {
            let Some(link) = &mut self.links[to.index()] else { continue };
            while let Some(item) = link.held_back.pop_front() {
                match link.sender.try_send(item) {
                    Ok(()) => self.bells[to.index()].ring(self.shard),
                    Err(GlommioError::WouldBlock(ResourceType::Channel(item))) => {
                        link.held_back.push_front(item);
                        self.behind.insert(to);
                        break;
                    }
                    // The peer has stopped.
                    Err(_) => {}
                }
            }
        }
    }

    /// Whether a channel was full, so that [`Mesh::flush`] must be tried again.
    pub fn is_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    /// Appends all the mail that has come. It never waits.
    pub async fn receive(&self, mail: &mut Vec<(ShardId, Mail)>) {
        for (from, count) in self.bell().take() {
            let Some(link) = &self.links[from.index()] else { continue };
            for _ in 0..count {
                mail.extend(link.receiver.recv().await.map(|item| (from, *item)));
            }
        }
    }
}
