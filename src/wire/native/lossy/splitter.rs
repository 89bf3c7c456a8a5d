//! Decides which frames go as datagrams and which go on the stream, and numbers the datagrams.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;

use super::scanner::{FrameScanner, Piece};
use super::{DATAGRAM_HEAD, MARK, PUBLISHES, Sender};
use crate::message::{Delivery, Message};
use crate::wire::native::{BrokerFrame, ClientFrame, Head, PUBLISH_LOSSY, Refusal, frame};

/// The most unanswered requests for a lossy subscription that are remembered. Further subscriptions use the stream.
const MAX_WANTED: usize = 16 * 1024;

/// Something to send. Stream bytes must not leave before the datagrams ahead of them have.
#[derive(Debug, PartialEq, Eq)]
pub enum Item {
    Stream(Vec<u8>),
    Datagram(Vec<u8>),
}

pub struct Splitter {
    scanner: FrameScanner,
    router: Router,
}

struct Router {
    sender: Sender,
    items: VecDeque<Item>,
    /// The stream's length so far.
    offset: u64,
    lanes: BTreeMap<u32, Lane>,
    /// The lanes with datagrams that no MARK covers.
    unmarked: BTreeSet<u32>,
    /// Subscriptions that asked to be lossy, and have no answer yet.
    wanted: BTreeSet<u32>,
}

#[derive(Default)]
struct Lane {
    next: u64,
    /// The offset at which the lane's latest frame on the stream ends.
    after: u64,
}

impl Splitter {
    pub fn new(sender: Sender) -> Self {
        let lanes = (sender == Sender::Client).then(|| (PUBLISHES, Lane::default())).into_iter().collect();
        let (items, unmarked, wanted) = Default::default();
        let router = Router { sender, items, offset: 0, lanes, unmarked, wanted };
        Self { scanner: FrameScanner::new(sender.preface_len()), router }
    }

    /// Makes a subscription lossy from its SUBSCRIBED on.
    pub fn want(&mut self, id: u32) {
        if self.router.wanted.len() < MAX_WANTED {
            self.router.wanted.insert(id);
        }
    }

    /// Takes frames, which may be split anywhere. No datagram gets more than `room` bytes.
    pub fn feed(&mut self, bytes: &[u8], room: usize) {
        self.scanner.feed(bytes, |piece| match piece {
            Piece::Front(head, front) if self.router.sender == Sender::Client => {
                self.router.route_client_frame(head, front, room);
            }
            Piece::Front(head, front) => self.router.route_broker_frame(head, front, room),
            Piece::Rest(rest) => self.router.stream(rest),
        });
    }

    /// Whether the loss of the latest datagrams would go unnoticed until [`Splitter::mark`].
    pub fn needs_mark(&self) -> bool {
        !self.router.unmarked.is_empty() && self.scanner.is_between_frames()
    }

    pub fn mark(&mut self) {
        if self.needs_mark() {
            self.router.mark_all();
        }
    }

    pub fn peek(&self) -> Option<&Item> {
        self.router.items.front()
    }

    pub fn pop(&mut self) -> Option<Item> {
        self.router.items.pop_front()
    }
}

impl Router {
    fn route_client_frame(&mut self, head: Head, front: &[u8], room: usize) {
        let body = &front[Head::SIZE..];
        if head.kind == PUBLISH_LOSSY && fits(head, front, room) && is_transient(body) {
            return self.datagram(PUBLISHES, front, room);
        }
        self.mark_all();
        let frame = ClientFrame::decode(head.kind, body);
        if !matches!(frame, Ok(ClientFrame::Heartbeat | ClientFrame::Flush { .. } | ClientFrame::Settle { .. })) {
            self.order_behind(PUBLISHES, head);
        }
        self.stream(front);
    }

    fn route_broker_frame(&mut self, head: Head, front: &[u8], room: usize) {
        if self.lanes.is_empty() && self.wanted.is_empty() {
            return self.stream(front);
        }
        match BrokerFrame::decode(head.kind, &front[Head::SIZE..]) {
            Ok(BrokerFrame::Message { id, .. }) if !self.lanes.contains_key(&id) => {}
            Ok(BrokerFrame::Message { id, delivery, message, .. })
                if delivery == Delivery::default() && fits(head, front, room) && is_transient(message) =>
            {
                return self.datagram(id, front, room);
            }
            Ok(BrokerFrame::Message { id, .. } | BrokerFrame::CaughtUp { id }) => {
                if self.unmarked.remove(&id) {
                    self.mark(id);
                }
                self.order_behind(id, head);
            }
            Ok(BrokerFrame::Subscribed { id }) if self.wanted.remove(&id) => {
                self.lanes.entry(id).or_default();
                self.mark(id);
                self.order_behind(id, head);
            }
            Ok(BrokerFrame::Refused { what: Refusal::Subscribe { id }, .. }) => {
                self.mark_all();
                self.wanted.remove(&id);
            }
            Ok(BrokerFrame::Unsubscribed { id }) => {
                self.mark_all();
                self.lanes.remove(&id);
                self.wanted.remove(&id);
            }
            _ => self.mark_all(),
        }
        self.stream(front);
    }

    /// Keeps a lane's later datagrams behind the frame that is about to go on the stream.
    fn order_behind(&mut self, id: u32, head: Head) {
        if let Some(lane) = self.lanes.get_mut(&id) {
            lane.after = self.offset + head.size as u64;
        }
    }

    fn mark_all(&mut self) {
        mem::take(&mut self.unmarked).into_iter().for_each(|id| self.mark(id));
    }

    fn mark(&mut self, id: u32) {
        let mut mark = Vec::new();
        frame(&mut mark, MARK, |out| {
            out.extend(id.to_le_bytes().into_iter().chain(self.lanes[&id].next.to_le_bytes()))
        });
        self.stream(&mark);
    }

    fn stream(&mut self, bytes: &[u8]) {
        self.offset += bytes.len() as u64;
        match self.items.back_mut() {
            Some(Item::Stream(last)) => last.extend_from_slice(bytes),
            _ => self.items.push_back(Item::Stream(bytes.into())),
        }
    }

    fn datagram(&mut self, id: u32, frame: &[u8], room: usize) {
        let lane = self.lanes.get_mut(&id).expect("the lane is open");
        match self.items.back_mut() {
            Some(Item::Datagram(last)) if last.starts_with(&id.to_le_bytes()) && last.len() + frame.len() <= room => {
                last.extend_from_slice(frame);
            }
            _ => {
                let parts = [&id.to_le_bytes()[..], &lane.next.to_le_bytes(), &lane.after.to_le_bytes(), frame];
                self.items.push_back(Item::Datagram(parts.concat()));
            }
        }
        lane.next += 1;
        self.unmarked.insert(id);
    }
}

fn fits(head: Head, front: &[u8], room: usize) -> bool {
    head.size == front.len() && DATAGRAM_HEAD + head.size <= room
}

fn is_transient(message: &[u8]) -> bool {
    Message::framed(message).is_some_and(|it| !it.choices().is_persistent() && !it.choices().is_queue())
}
