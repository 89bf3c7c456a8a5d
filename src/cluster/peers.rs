//! What one copy knows of the others, and the frames that wait for them. A frame for a link that is down is dropped,
//! since whatever matters is sent again.

use std::collections::{BTreeMap, VecDeque};

use raft::prelude::MessageType;

use super::TICKS;
use super::frame::{self, Body, LinkKind, Sender};
use super::history::History;
use super::members::{NodeId, NodeSet};
use crate::log::{Allocation, Group, Log};
use crate::placement::ShardId;

/// No more frames wait for one link. They hold no entries yet, and Raft sends again what is dropped.
const MAX_WAITING: usize = 256;

/// A shard's connections to the other nodes.
pub trait Links {
    /// Gives the buffer for a link's next frames, unless the link is down or has enough to send already.
    fn output(&mut self, node: NodeId, link: LinkKind) -> Option<&mut Vec<u8>>;

    fn queues(&mut self) -> &mut LinkQueues;
}

/// The groups that wait for each link, in the order in which they get it. A group that has filled a link goes to the
/// back, so its large appends keep no other group waiting for long.
#[derive(Default)]
pub struct LinkQueues(BTreeMap<(NodeId, LinkKind), VecDeque<ShardId>>);

#[derive(Default)]
pub struct Peers {
    /// They are indexed by node, up to the highest that has been linked or heard.
    all: Vec<Peer>,
    /// The nodes for which frames may be waiting, or in whose queues this group may be.
    due: NodeSet,
    /// What the other copies were last told of this one's room.
    pub told_room: Allocation,
}

pub struct Peer {
    /// What its last frame has said.
    pub sender: Sender,
    /// The ticks since then.
    pub silence: u32,
    /// The frames for the control link and the bulk link, while those are up.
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
    fn entry(&mut self, node: NodeId) -> &mut Peer {
        let peer =
            || Peer { sender: Sender::default(), silence: u32::MAX, waiting: Default::default(), last_append: None };
        self.all.resize_with(self.all.len().max(node.index() + 1), peer);
        &mut self.all[node.index()]
    }

    pub fn on_frame(&mut self, node: NodeId, sender: Sender) {
        let peer = self.entry(node);
        (peer.sender, peer.silence) = (sender, 0);
    }

    pub fn tick(&mut self) {
        for peer in &mut self.all {
            peer.silence = peer.silence.saturating_add(1);
            peer.last_append = peer.last_append.and_then(|(append, ticks)| Some((append, ticks.checked_sub(1)?)));
        }
    }

    pub fn set_link(&mut self, node: NodeId, link: LinkKind, is_up: bool) {
        let peer = self.entry(node);
        let Some(waiting) = peer.waiting.get_mut(link as usize) else { return };
        (*waiting, peer.last_append) = (is_up.then(VecDeque::new), None);
        peer.silence = if is_up { peer.silence } else { peer.silence.max(TICKS) };
    }

    pub fn is_linked(&self, node: NodeId) -> bool {
        self.all.get(node.index()).is_some_and(|peer| peer.waiting.iter().all(Option::is_some))
    }

    /// Gives the copy with this ID, if it is the one that its node was last heard to have.
    pub fn find(&self, id: u64) -> Option<&Peer> {
        self.all.get(NodeId::of(id).index()).filter(|peer| peer.sender.id == id)
    }

    /// Gives the copy that a node has, if that has been heard within a timeout.
    pub fn active_on(&self, node: NodeId) -> Option<&Peer> {
        self.all.get(node.index()).filter(|peer| peer.is_active())
    }

    /// Gives the copies that have been heard within a timeout.
    pub fn active(&self) -> impl Iterator<Item = &Peer> {
        self.all.iter().filter(|peer| peer.is_active())
    }

    pub fn send(&mut self, node: NodeId, body: Body) {
        let Some(peer) = self.all.get_mut(node.index()) else { return };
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
            self.due.insert(node);
        }
    }

    pub fn has_waiting(&self) -> bool {
        self.due.iter().next().is_some()
    }

    /// Gives the links what they have room for. Says whether a link with room waits for another group to go first.
    pub fn flush(&mut self, links: &mut dyn Links, sender: &Sender, entries: (&History, u64), log: &mut Log) -> bool {
        let mut has_more = false;
        for node in std::mem::take(&mut self.due).iter() {
            for link in [LinkKind::Control, LinkKind::Bulk] {
                let (group, waiting) = (sender.group, &mut self.all[node.index()].waiting[link as usize]);
                let is_first = links.queues().of(node, link).front().is_none_or(|&first| first == group);
                let (mut has_sent, mut is_fetching) = (false, false);
                while is_first
                    && !is_fetching
                    && let Some(waiting) = waiting.as_mut().filter(|waiting| !waiting.is_empty())
                    && let Some(out) = links.output(node, link)
                {
                    is_fetching = !encode_next(waiting, sender, entries, log, out);
                    has_sent = true;
                }
                let is_due = waiting.as_ref().is_some_and(|waiting| !waiting.is_empty());
                // A group that waits for its own disk must not hold up the others.
                let (needs_link, queue) = (is_due && !is_fetching, links.queues().of(node, link));
                if has_sent || !needs_link {
                    queue.retain(|&other| other != group);
                }
                if needs_link && !queue.contains(&group) {
                    queue.push_back(group);
                }
                if is_due {
                    self.due.insert(node);
                }
                has_more |= needs_link && links.output(node, link).is_some();
            }
        }
        has_more
    }
}

impl LinkQueues {
    fn of(&mut self, node: NodeId, link: LinkKind) -> &mut VecDeque<ShardId> {
        self.0.entry((node, link)).or_default()
    }
}

impl Peer {
    pub fn is_active(&self) -> bool {
        self.silence < TICKS
    }
}

/// Appends the first of the frames to `out`, or drops it. Says whether it has, or must wait for the disk.
fn encode_next(
    waiting: &mut VecDeque<Body>,
    sender: &Sender,
    (history, committed): (&History, u64),
    log: &mut Log,
    out: &mut Vec<u8>,
) -> bool {
    match encode(&waiting[0], sender, history, committed, log, out) {
        Encoded::Done | Encoded::Stale => {}
        Encoded::Damaged(position) => log.report_damage(position),
        Encoded::Fetching => return false,
    }
    waiting.pop_front();
    true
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
