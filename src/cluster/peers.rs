//! What one copy knows of the others, and the frames that wait for them. A frame for a link that is down is dropped,
//! since whatever matters is sent again.

use std::collections::VecDeque;

use raft::prelude::MessageType;

use super::frame::{self, Body, LinkKind, Sender};
use super::history::History;
use super::members::NodeId;
use super::{Seat, TICKS};
use crate::log::{Group, Log};

/// No more frames wait for one link. They hold no entries yet, and Raft sends again what is dropped.
const MAX_WAITING: usize = 256;

/// A shard's connections to the other nodes.
pub trait Links {
    /// Gives the buffer for a link's next frames, unless the link is down or has enough to send already.
    fn output(&mut self, node: NodeId, link: LinkKind) -> Option<&mut Vec<u8>>;
}

pub struct Peers(Vec<Peer>);

pub struct Peer {
    /// What its last frame has said.
    pub sender: Sender,
    /// The ticks since then.
    pub silence: u32,
    /// The frames for each link that is up.
    waiting: [Option<VecDeque<Body>>; 2],
    /// The last append with entries, as its receiver, term and previous index, and for how many ticks a repeat is dropped.
    last_append: Option<((u64, u64, u64), u32)>,
}

/// What has become of the attempt to encode a frame.
enum Encoded {
    Done,
    /// Its entries are being read from the disk.
    Fetching,
    /// Its entries are no longer in the log.
    Stale,
    Damaged(u64),
}

impl Peers {
    pub fn new(seat: Seat) -> Self {
        let peer =
            |_| Peer { sender: Sender::default(), silence: u32::MAX, waiting: Default::default(), last_append: None };
        Self((0..seat.nodes).map(peer).collect())
    }

    pub fn on_frame(&mut self, node: NodeId, sender: Sender) {
        (self.0[node.index()].sender, self.0[node.index()].silence) = (sender, 0);
    }

    pub fn tick(&mut self) {
        for peer in &mut self.0 {
            peer.silence = peer.silence.saturating_add(1);
            peer.last_append = peer.last_append.and_then(|(append, ticks)| Some((append, ticks.checked_sub(1)?)));
        }
    }

    pub fn set_link(&mut self, node: NodeId, link: LinkKind, is_up: bool) {
        let peer = &mut self.0[node.index()];
        (peer.waiting[link as usize], peer.last_append) = (is_up.then(VecDeque::new), None);
        peer.silence = if is_up { peer.silence } else { peer.silence.max(TICKS) };
    }

    pub fn is_linked(&self, node: NodeId) -> bool {
        self.0[node.index()].waiting.iter().all(Option::is_some)
    }

    /// Gives the copy with this ID, if it is the one that its node was last heard to have.
    pub fn find(&self, id: u64) -> Option<&Peer> {
        self.0.get(NodeId::of(id).index()).filter(|peer| peer.sender.id == id)
    }

    /// Gives the copies that have been heard within a timeout.
    pub fn active(&self) -> impl Iterator<Item = &Peer> {
        self.0.iter().filter(|peer| peer.is_active())
    }

    pub fn send(&mut self, node: NodeId, body: Body) {
        let Some(peer) = self.0.get_mut(node.index()) else { return };
        // Raft repeats an unanswered probe at every heartbeat, and one entry may take longer than that to arrive.
        if let Body::Raft(message) = &body
            && message.msg_type == MessageType::MsgAppend
        {
            let append = (!message.entries.is_empty()).then_some((message.to, message.term, message.index));
            if peer.last_append.is_some_and(|(last, _)| Some(last) == append) {
                return;
            }
            peer.last_append = append.map(|append| (append, TICKS));
        }
        if let Some(waiting) = peer.waiting[body.link() as usize].as_mut().filter(|waiting| waiting.len() < MAX_WAITING)
        {
            waiting.push_back(body);
        }
    }

    /// Appends the next frame for a link to `out`. Says whether there was one that could leave now.
    pub fn encode_next(
        &mut self,
        (node, link): (NodeId, LinkKind),
        sender: &Sender,
        (history, committed): (&History, u64),
        log: &mut Log,
        out: &mut Vec<u8>,
    ) -> bool {
        let Some(waiting) = &mut self.0[node.index()].waiting[link as usize] else { return false };
        while let Some(body) = waiting.pop_front() {
            match encode(&body, sender, history, committed, log, out) {
                Encoded::Done => return true,
                Encoded::Stale => {}
                Encoded::Damaged(position) => log.report_damage(position),
                Encoded::Fetching => {
                    waiting.push_front(body);
                    break;
                }
            }
        }
        false
    }
}

impl Peer {
    pub fn is_active(&self) -> bool {
        self.silence < TICKS
    }
}

fn encode(
    body: &Body,
    sender: &Sender,
    history: &History,
    committed: u64,
    log: &mut Log,
    out: &mut Vec<u8>,
) -> Encoded {
    let mut groups = Vec::new();
    if let Body::Raft(message) = body
        && let Some(first) = message.entries.first()
    {
        let last = first.index + message.entries.len() as u64 - 1;
        if log.lead_term() != Some(message.term) || first.index <= history.base.index {
            return Encoded::Stale;
        }
        let ranges = || (first.index..=last).map(|index| history.range(index..=index));
        if ranges().any(|range| log.entry_bytes(range).is_none()) {
            // They are read together, since those in memory may have been evicted by the time that the others are.
            let all = history.range(first.index..=last);
            log.read_ahead(all.start, all.end - all.start);
            return Encoded::Fetching;
        }
        // An entry that has only just been made was never read from the disk. Any other is checked, or a follower would
        // refuse it again and again.
        let is_new = first.index > committed && first.term == message.term;
        for range in ranges() {
            let bytes = log.entry_bytes(range.clone()).unwrap_or_default();
            match Group::decode(bytes, range.start).filter(|group| is_new || group.is_whole(bytes)) {
                Some(group) => groups.push(&bytes[..group.len as usize]),
                None => return Encoded::Damaged(range.start),
            }
        }
    }
    frame::encode(out, sender, body, &groups);
    Encoded::Done
}
