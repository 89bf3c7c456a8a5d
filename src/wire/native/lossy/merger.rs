//! Merges the stream and the datagrams back into one run of frames, and inserts a frame that reports each loss where it
//! happened.

use std::collections::BTreeMap;

use super::scanner::{FrameScanner, Piece};
use super::{MARK, PUBLISHES, Sender};
use crate::message::Reader;
use crate::wire::native::Head;
use crate::wire::native::from_broker::{BrokerFrame, MESSAGE, UNSUBSCRIBED};
use crate::wire::native::from_client::{ClientFrame, PUBLISH_LOSSY, SUBSCRIBE};

/// The memory that a waiting datagram takes beside its frames.
const HELD_OVERHEAD: usize = 96;

pub struct Merger {
    scanner: FrameScanner,
    lanes: Lanes,
}

struct Lanes {
    sender: Sender,
    open: BTreeMap<u32, Lane>,
    /// How many bytes of the stream have been passed on.
    offset: u64,
    /// The frames of datagrams that wait for the stream.
    held: BTreeMap<DatagramHead, Vec<u8>>,
    held_bytes: usize,
    max_held_bytes: usize,
}

#[derive(Default)]
struct Lane {
    /// The number of the next message that is expected.
    next: u64,
    /// A datagram from before this offset is for an earlier subscription with the same ID.
    opened_at: u64,
}

/// A datagram's head. Sorting by it puts a lane's datagrams in the order in which they were sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DatagramHead {
    after: u64,
    lane: u32,
    number: u64,
}

impl Merger {
    /// Makes a merger that keeps at most `max_held_bytes` of datagrams that wait for the stream. Further ones are lost.
    pub fn new(sender: Sender, max_held_bytes: usize) -> Self {
        let open = (sender == Sender::Client).then(|| (PUBLISHES, Lane::default())).into_iter().collect();
        let lanes = Lanes { sender, open, offset: 0, held: BTreeMap::new(), held_bytes: 0, max_held_bytes };
        Self { scanner: FrameScanner::new(sender.preface_len()), lanes }
    }

    pub fn held_bytes(&self) -> usize {
        self.lanes.held_bytes
    }

    /// Appends a datagram's frames to `out`, unless they are late or malformed, or must wait.
    pub fn take_datagram(&mut self, datagram: &[u8], out: &mut Vec<u8>) {
        let (mut reader, lanes) = (Reader::new(datagram), &mut self.lanes);
        let (Some(lane), Some(number), Some(after)) = (reader.u32(), reader.u64(), reader.u64()) else { return };
        let (place, frames) = (DatagramHead { after, lane, number }, reader.rest());
        if after <= lanes.offset && self.scanner.is_between_frames() {
            lanes.deliver(place, frames, out);
        } else if lanes.held_bytes + frames.len() <= lanes.max_held_bytes && !lanes.held.contains_key(&place) {
            lanes.held_bytes += frames.len() + HELD_OVERHEAD;
            lanes.held.insert(place, frames.into());
        }
    }

    /// Appends the stream's next bytes to `out`, with the datagrams that waited for them. `want` is called with the ID
    /// of each subscription that asks to be lossy.
    pub fn take_stream(&mut self, bytes: &[u8], out: &mut Vec<u8>, mut want: impl FnMut(u32)) {
        let lanes = &mut self.lanes;
        self.scanner.feed(bytes, |piece| {
            let (bytes, is_passed_on) = match piece {
                Piece::Front(head, front) => {
                    lanes.release(out);
                    (front, lanes.note(head, front, out, &mut want))
                }
                Piece::Rest(rest) => (rest, true),
            };
            lanes.offset += bytes.len() as u64;
            if is_passed_on {
                out.extend_from_slice(bytes);
            }
        });
        if self.scanner.is_between_frames() {
            lanes.release(out);
        }
    }
}

impl Lanes {
    /// Opens, advances or closes a lane as a frame requires. Returns whether the frame is to be passed on.
    fn note(&mut self, head: Head, front: &[u8], out: &mut Vec<u8>, want: &mut impl FnMut(u32)) -> bool {
        let mut body = Reader::new(&front[Head::SIZE..]);
        match (head.kind, self.sender) {
            (MARK, _) => {
                let (Some(id), Some(number), true) = (body.u32(), body.u64(), body.is_empty()) else { return true };
                if self.sender == Sender::Broker {
                    self.open.entry(id).or_insert(Lane { next: 0, opened_at: self.offset });
                }
                self.advance(id, number, out);
                return false;
            }
            (UNSUBSCRIBED, Sender::Broker) => _ = body.u32().and_then(|id| self.open.remove(&id)),
            (SUBSCRIBE, Sender::Client) => {
                if let Ok(ClientFrame::Subscribe(request)) = ClientFrame::decode(head.kind, body.rest())
                    && request.lossy
                    && request.durable.is_none()
                {
                    want(request.id);
                }
            }
            _ => {}
        }
        true
    }

    fn release(&mut self, out: &mut Vec<u8>) {
        while let Some(first) = self.held.first_entry().filter(|first| first.key().after <= self.offset) {
            let (place, frames) = first.remove_entry();
            self.held_bytes -= frames.len() + HELD_OVERHEAD;
            self.deliver(place, &frames, out);
        }
    }

    fn deliver(&mut self, place: DatagramHead, frames: &[u8], out: &mut Vec<u8>) {
        let is_fresh = |lane: &Lane| lane.opened_at <= place.after && lane.next <= place.number;
        let kind = if self.sender == Sender::Client { PUBLISH_LOSSY } else { MESSAGE };
        if self.open.get(&place.lane).is_some_and(is_fresh)
            && let Some(count) = count_frames(frames, kind)
        {
            self.advance(place.lane, place.number, out);
            self.open.entry(place.lane).and_modify(|lane| lane.next = place.number.saturating_add(count));
            out.extend_from_slice(frames);
        }
    }

    /// Reports a lane's messages below `number` that have not arrived as lost.
    fn advance(&mut self, id: u32, number: u64, out: &mut Vec<u8>) {
        let Some(lane) = self.open.get_mut(&id).filter(|lane| lane.next < number) else { return };
        let count = u32::try_from(number - lane.next).unwrap_or(u32::MAX);
        lane.next = number;
        match self.sender {
            Sender::Client => ClientFrame::Gap { count }.encode(out),
            Sender::Broker => BrokerFrame::Missed { id, count: count.into(), is_discarded: false }.encode(out),
        }
    }
}

/// Counts a datagram's frames. Returns `None` unless they are all whole and of the type `kind`.
fn count_frames(mut frames: &[u8], kind: u8) -> Option<u64> {
    let mut count = 0;
    while !frames.is_empty() {
        let head = Head::peek(frames).ok()?.filter(|head| head.kind == kind)?;
        (frames, count) = (frames.get(head.size..)?, count + 1);
    }
    Some(count)
}
