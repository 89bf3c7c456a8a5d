//! Owns the glommio channels between shards, one each way for every pair. What a batch holds is left to `crate::mesh`.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::{Arc, Barrier};

use futures_lite::future::poll_once;
use glommio::channels::shared_channel::{self, ConnectedReceiver, ConnectedSender, SharedReceiver, SharedSender};
use glommio::{GlommioError, ResourceType};

use super::Service;
use super::udp::PeerId;
use super::waker::Waker;
use crate::cluster::Note;
use crate::mesh::Batch;
use crate::placement::{ShardId, ShardSet};

/// How many items a channel holds. Their bytes are bounded by the publishers' credit.
const CAPACITY: usize = 128;

pub enum MeshMessage {
    Batch(Batch),
    /// The acceptor hands over a connection to serve.
    Connection(TcpStream, Service),
    /// Tells the acceptor that one of the sender's connections has ended.
    Closed,
    /// Asks the acceptor whether there is room for a new UDP connection of the sender's.
    AskForRoom(PeerId),
    /// Answers [`MeshMessage::AskForRoom`].
    Room(PeerId, bool),
    Note(Note),
}

/// Items are boxed to keep the channels of a large mesh small.
type Item = Box<MeshMessage>;

/// One shard's ends of the channels, by peer, before they are tied to its executor.
pub struct Ends {
    shard: ShardId,
    senders: Vec<(ShardId, SharedSender<Item>)>,
    receivers: Vec<(ShardId, SharedReceiver<Item>)>,
    wakers: Arc<[Waker]>,
    all_here: Arc<Barrier>,
}

pub struct Mesh {
    shard: ShardId,
    links: Vec<Option<Link>>,
    wakers: Arc<[Waker]>,
    /// The peers for which messages are held back.
    behind: ShardSet,
}

struct Link {
    sender: ConnectedSender<Item>,
    receiver: ConnectedReceiver<Item>,
    /// The messages that did not fit in the channel. A shard never blocks on the mesh, and never drops a message.
    held_back: VecDeque<Item>,
}

/// Makes every shard's ends. glommio's `MeshBuilder` is not used, since it shares an `Rc` between threads.
pub fn make_ends(wakers: &Arc<[Waker]>) -> Vec<Ends> {
    let all_here = Arc::new(Barrier::new(wakers.len()));
    let shards = || (0..wakers.len()).map(|shard| ShardId(shard as u8));
    let ends =
        |shard| Ends { shard, senders: vec![], receivers: vec![], wakers: wakers.clone(), all_here: all_here.clone() };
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
        let mut mesh = Mesh { shard: self.shard, links: vec![], wakers: self.wakers, behind: ShardSet::default() };
        mesh.links.resize_with(mesh.wakers.len(), || None);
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

    pub fn shard_count(&self) -> usize {
        self.links.len()
    }

    pub fn waker(&self) -> &Waker {
        &self.wakers[self.shard.index()]
    }

    /// Queues a message for another shard. It leaves with the next [`Mesh::flush`].
    pub fn send(&mut self, to: ShardId, message: MeshMessage) {
        self.links[to.index()].as_mut().expect("a shard sends only to others").held_back.push_back(Box::new(message));
        self.behind.insert(to);
    }

    pub fn flush(&mut self) {
        for to in std::mem::take(&mut self.behind) {
            let Some(link) = &mut self.links[to.index()] else { continue };
            while let Some(item) = link.held_back.pop_front() {
                match link.sender.try_send(item) {
                    Ok(()) => self.wakers[to.index()].notify(self.shard),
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

    /// Appends all the messages that have come, without waiting.
    pub async fn receive(&self, messages: &mut Vec<(ShardId, MeshMessage)>) {
        for (from, count) in self.waker().take() {
            let Some(link) = &self.links[from.index()] else { continue };
            for _ in 0..count {
                messages.extend(link.receiver.recv().await.map(|item| (from, *item)));
            }
        }
    }
}
