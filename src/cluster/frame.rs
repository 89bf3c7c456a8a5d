//! The frames between two copies of one log. Raft's messages have this encoding too, so no peer's protobuf is parsed.
//!
//! ```text
//! frame:   length u32 | kind u8 | sender | the kind's own fields
//! sender:  group u8 | flags u8 | id | end | room | whole_through | time
//! ```
//!
//! Every other number is a LEB128 varint below 2^62, so that no sum of two overflows.

use bytes::{Buf, Bytes, BytesMut};
use raft::prelude::{Entry, EntryType, Message, MessageType};

use super::members;
use crate::catalog::stream::StreamId;
use crate::config::Storage;
use crate::log::{Allocation, BLOCK, Base, Group};
use crate::message::varint::{self, put_all};
use crate::message::{MAX_SEQUENCE, Reader};
use crate::partition::store::files::Chunk;
use crate::partition::store::streams::FileId;
use crate::placement::ShardId;
use crate::time::Time;

/// The largest record that a cluster can replicate.
pub const MAX_RECORD: usize = 78 * 1024 * 1024;

const PRESENCE: u8 = 1;
const SNAPSHOT: u8 = 2;
const MAKING: u8 = 3;
const COPIED: u8 = 4;
const READ: u8 = 5;
const CHUNK: u8 = 6;
const INVITATION: u8 = 7;
const DISMISSAL: u8 = 8;
/// The kinds from this one on are Raft's messages, in this order. Its other types never come from a peer.
const RAFT: u8 = 16;
const RAFT_TYPES: [MessageType; 9] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgTimeoutNow,
];
const MAX_CONTEXT: usize = 32;

/// These are the bits of the byte in which a frame has its sender's flags.
const IS_FULL: u8 = 1;
const MAY_LEAD: u8 = 2;
const IS_EMPTY: u8 = 4;

/// Each shard has three connections to each other node, so that no heartbeat waits behind a large entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkKind {
    Control,
    Bulk,
    /// It carries the channels between brokers, and never a [`Body`].
    Mesh,
}

impl LinkKind {
    pub const ALL: [Self; 3] = [Self::Control, Self::Bulk, Self::Mesh];

    pub fn max_frame(self) -> usize {
        match self {
            Self::Control => 1024,
            Self::Bulk => MAX_RECORD + 2 * 1024 * 1024,
            // A publish that is to be returned if no queue takes it holds its message twice.
            Self::Mesh => 2 * MAX_RECORD,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it has sent bytes that are not a frame of the cluster's protocol")]
pub struct BadFrame;

/// What every frame says of the copy that sends it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sender {
    pub group: ShardId,
    pub id: u64,
    pub allocation: Allocation,
    /// How much of that is behind its last entry.
    pub room: u64,
    /// It has applied the entries up to this one, and had all the streams' files that they name.
    pub whole_through: u64,
    /// The broker's time if it serves, and otherwise 0.
    pub time: Time,
    /// Its node has a lease and is not stopping, and the copy is applied, so it could serve at once.
    pub may_lead: bool,
    /// It has never been given any of the log.
    pub is_empty: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// Only says that the sender is there.
    Presence,
    /// A leader wants a copy on the receiver's node, and asks for a [`Body::Presence`] to learn its ID.
    Invitation,
    Dismissal(Dismissal),
    /// An append's entries have their groups as their data once they have been received.
    Raft(Box<Message>),
    Snapshot(Box<Snapshot>),
    Files(FileMessage),
}

/// Tells a copy that it is no member as of a committed entry of the leader's own term, so that it frees its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dismissal {
    pub to: u64,
    pub term: u64,
    pub index: u64,
}

/// Tells a follower to empty its log, and to go on from where the leader's starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub to: u64,
    pub term: u64,
    pub salt: u64,
    pub segment_size: u64,
    pub start: u64,
    pub base: Base,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileMessage {
    /// The leader's log ends at `end`, and its streams have no file that those records do not name, apart from this
    /// new one. That comes with its stamp, and the follower is to copy it.
    Making {
        term: u64,
        end: u64,
        file: Option<(FileId, u32)>,
    },
    /// Says whether the follower has that new file, or cannot get it.
    Copied {
        file: (FileId, u32),
        is_copied: bool,
    },
    Read {
        id: FileId,
        offset: u64,
    },
    Chunk(Chunk),
}

impl Body {
    pub fn link(&self) -> LinkKind {
        match self {
            Self::Raft(it) if matches!(it.msg_type, MessageType::MsgAppend | MessageType::MsgAppendResponse) => {
                LinkKind::Bulk
            }
            Self::Snapshot(_) | Self::Files(FileMessage::Chunk(_)) => LinkKind::Bulk,
            _ => LinkKind::Control,
        }
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Presence => PRESENCE,
            Self::Invitation => INVITATION,
            Self::Dismissal(_) => DISMISSAL,
            Self::Raft(it) => {
                RAFT + RAFT_TYPES.iter().position(|&known| known == it.msg_type).expect("no other type is sent") as u8
            }
            Self::Snapshot(_) => SNAPSHOT,
            Self::Files(FileMessage::Making { .. }) => MAKING,
            Self::Files(FileMessage::Copied { .. }) => COPIED,
            Self::Files(FileMessage::Read { .. }) => READ,
            Self::Files(FileMessage::Chunk(_)) => CHUNK,
        }
    }
}

/// Appends a frame. `groups` are the bytes of an append's entries, without their padding.
pub fn encode(out: &mut Vec<u8>, sender: &Sender, body: &Body, groups: &[&[u8]]) {
    let (start, Sender { group, id, allocation, room, whole_through, time, may_lead, is_empty }) = (out.len(), *sender);
    let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
    let flags = flag(allocation.is_full, IS_FULL) | flag(may_lead, MAY_LEAD) | flag(is_empty, IS_EMPTY);
    out.extend([0, 0, 0, 0, body.kind(), group.0, flags]);
    put_all(out, &[id, allocation.end, room, whole_through, time.0]);
    let put_file =
        |out: &mut Vec<u8>, id: &FileId, last: u64| put_all(out, &[id.stream.0, id.first, id.version.into(), last]);
    match body {
        Body::Presence | Body::Invitation => {}
        Body::Dismissal(it) => put_all(out, &[it.to, it.term, it.index]),
        Body::Raft(it) => {
            put_all(
                out,
                &[it.to, it.term, it.log_term, it.index, it.commit, it.commit_term, it.reject.into(), it.reject_hint],
            );
            out.push(it.context.len() as u8);
            out.extend_from_slice(&it.context);
            groups.iter().for_each(|group| out.extend_from_slice(group));
        }
        Body::Snapshot(it) => {
            put_all(out, &[it.to, it.term, it.segment_size, it.start, it.base.index, it.base.term]);
            out.extend(it.salt.to_le_bytes());
            members::encode(&it.base.members, out);
        }
        Body::Files(FileMessage::Making { term, end, file }) => {
            put_all(out, &[*term, *end]);
            file.iter().for_each(|(id, stamp)| put_file(out, id, (*stamp).into()));
        }
        Body::Files(FileMessage::Copied { file: (id, stamp), is_copied }) => {
            put_file(out, id, (*stamp).into());
            out.push((*is_copied).into());
        }
        Body::Files(FileMessage::Read { id, offset }) => put_file(out, id, *offset),
        Body::Files(FileMessage::Chunk(Chunk { id, file_len, offset, bytes })) => {
            put_file(out, id, *offset);
            varint::put(out, *file_len);
            out.extend_from_slice(bytes);
        }
    }
    let len = (out.len() - start - 4) as u32;
    out[start..][..4].copy_from_slice(&len.to_le_bytes());
}

/// Takes the first frame off what a link has brought, if it is whole. It comes without its length.
pub fn next(input: &mut BytesMut, link: LinkKind) -> Result<Option<Bytes>, BadFrame> {
    let Some(len) = Reader::new(input).u32().map(|len| len as usize) else { return Ok(None) };
    if len > link.max_frame() {
        return Err(BadFrame);
    }
    if input.len() < 4 + len {
        return Ok(None);
    }
    input.advance(4);
    Ok(Some(input.split_to(len).freeze()))
}

/// Reads a frame that [`next`] has given.
pub fn decode(frame: &Bytes, link: LinkKind) -> Result<(Sender, Body), BadFrame> {
    decode_any(frame).filter(|(_, body)| body.link() == link).ok_or(BadFrame)
}

fn numbers<const N: usize>(reader: &mut Reader<'_>) -> Option<[u64; N]> {
    let mut all = [0; N];
    all.iter_mut()
        .try_for_each(|it| varint::number(reader).filter(|&read: &u64| read < 1 << 62).map(|read| *it = read))?;
    Some(all)
}

/// Reads a file's ID, and the number that follows it.
fn file<T: TryFrom<u64>>(reader: &mut Reader<'_>) -> Option<(FileId, T)> {
    let [stream, first, version, last] = numbers(reader)?;
    let id = FileId { stream: StreamId(stream), first, version: version.try_into().ok()? };
    (1..=MAX_SEQUENCE).contains(&first).then_some((id, last.try_into().ok()?))
}

fn decode_sender(reader: &mut Reader<'_>) -> Option<Sender> {
    let (group, flags, [id, end, room, whole_through, time]) = (ShardId(reader.u8()?), reader.u8()?, numbers(reader)?);
    let [is_full, may_lead, is_empty] = [IS_FULL, MAY_LEAD, IS_EMPTY].map(|flag| flags & flag != 0);
    let (allocation, time) = (Allocation { end, is_full }, Time(time));
    (id >= 256).then_some(Sender { group, id, allocation, room, whole_through, time, may_lead, is_empty })
}

fn decode_any(frame: &Bytes) -> Option<(Sender, Body)> {
    let reader = &mut Reader::new(frame);
    let (kind, sender) = (reader.u8()?, decode_sender(reader)?);
    let is_in_blocks = |number: u64| number.is_multiple_of(BLOCK as u64) && number <= u32::MAX.into();
    let body = match kind {
        PRESENCE => Body::Presence,
        INVITATION => Body::Invitation,
        DISMISSAL => numbers(reader).map(|[to, term, index]| Body::Dismissal(Dismissal { to, term, index }))?,
        SNAPSHOT => Body::Snapshot(Box::new(decode_snapshot(reader)?)),
        MAKING => {
            let [term, end] = numbers(reader)?;
            Body::Files(FileMessage::Making {
                term,
                end,
                file: if reader.is_empty() { None } else { Some(file(reader)?) },
            })
        }
        COPIED => Body::Files(FileMessage::Copied { file: file(reader)?, is_copied: reader.u8()? != 0 }),
        READ => Body::Files(
            file(reader).filter(|it| is_in_blocks(it.1)).map(|(id, offset)| FileMessage::Read { id, offset })?,
        ),
        CHUNK => {
            let ((id, offset), [file_len]) = (file(reader)?, numbers(reader)?);
            let chunk = Chunk { id, file_len, offset, bytes: frame.slice_ref(reader.take(reader.rest().len())?) };
            let is_within = file_len == 0 || offset < chunk.end() && chunk.end() <= file_len;
            (is_within && [file_len, offset, chunk.end()].into_iter().all(is_in_blocks))
                .then_some(Body::Files(FileMessage::Chunk(chunk)))?
        }
        _ => Body::Raft(Box::new(decode_raft(
            *RAFT_TYPES.get(usize::from(kind.checked_sub(RAFT)?))?,
            sender.id,
            frame,
            reader,
        )?)),
    };
    reader.is_empty().then_some((sender, body))
}

fn decode_snapshot(reader: &mut Reader<'_>) -> Option<Snapshot> {
    let ([to, term, segment_size, start, index, base_term], salt) = (numbers(reader)?, reader.u64()?);
    let is_segment = segment_size.is_power_of_two()
        && (Storage::MIN_SEGMENT..=Storage::MAX_SEGMENT).contains(&(segment_size as usize));
    let is_valid = is_segment
        && start.is_multiple_of(BLOCK as u64)
        && salt < 1 << 63
        && index > 0
        && (1..=term).contains(&base_term);
    let base = Base { index, term: base_term, members: members::decode(reader)? };
    is_valid.then_some(Snapshot { to, term, salt, segment_size, start, base })
}

fn decode_raft(msg_type: MessageType, from: u64, frame: &Bytes, reader: &mut Reader<'_>) -> Option<Message> {
    let [to, term, log_term, index, commit, commit_term, reject, reject_hint] = numbers(reader)?;
    let context = Bytes::copy_from_slice(reader.bytes8().filter(|context| context.len() <= MAX_CONTEXT)?);
    let (mut entries, mut last_term, mut position) = (Vec::new(), log_term, None);
    while msg_type == MessageType::MsgAppend && !reader.is_empty() {
        let group = Group::decode_anywhere(reader.rest()).filter(|it| it.position < 1 << 62)?;
        let (entry, bytes) = (group.entry?, reader.take(group.len as usize)?);
        let is_next = entry.index == index + 1 + entries.len() as u64 && position.is_none_or(|it| it == group.position);
        (is_next && (last_term..=term).contains(&entry.term) && entry.commit < entry.index).then_some(())?;
        (last_term, position) = (entry.term, Some(group.next()));
        let entry_type = if entry.holds_members { EntryType::EntryConfChangeV2 } else { EntryType::EntryNormal };
        entries.push(Entry {
            entry_type,
            term: entry.term,
            index: entry.index,
            data: frame.slice_ref(bytes),
            ..Entry::default()
        });
    }
    // Raft takes a message of term 0 for its own, and finds that term in any entry that it lacks.
    let has_terms = term > 0 && (msg_type != MessageType::MsgAppend || (1..=term).contains(&log_term));
    has_terms.then(|| Message {
        msg_type,
        to,
        from,
        term,
        log_term,
        index,
        entries: entries.into(),
        commit,
        commit_term,
        reject: reject != 0,
        reject_hint,
        context,
        ..Message::default()
    })
}
