//! Tests of the frames and of the changes of members. The simulator covers the rest.

use bytes::{Bytes, BytesMut};
use proptest::prelude::*;
use raft::prelude::{Message, MessageType};

use super::frame::{self, BadFrame, Body, Dismissal, FileMessage, LinkKind, Sender, Snapshot};
use super::members::{self, Heard, NodeId, founding_base, ids, is_joint, of_majority};
use crate::catalog::stream::StreamId;
use crate::log::{Allocation, Members};
use crate::partition::store::files::Chunk;
use crate::partition::store::streams::FileId;
use crate::placement::ShardId;
use crate::time::Time;

/// Copies on the nodes 0, 1, 2, 9 and 63, and a later one on node 2.
const A: u64 = 0x100;
const B: u64 = 0x101;
const C: u64 = 0x102;
const D: u64 = 0x109;
const E: u64 = 0x13f;
const NEW_C: u64 = 0x202;

fn changes(now: Members, heard: &[(u64, bool)]) -> (Members, Vec<[Vec<u64>; 3]>) {
    changes_towards([A, B, C], now, heard)
}

/// Gives each list of members that the leader `A` goes through, as voters, outgoing voters and learners.
fn changes_towards(wanted: [u64; 3], mut now: Members, heard: &[(u64, bool)]) -> (Members, Vec<[Vec<u64>; 3]>) {
    let heard = Vec::from_iter(heard.iter().map(|&(id, is_filled)| Heard { id, is_empty: !is_filled, is_filled }));
    let (wanted, mut all) = (wanted.map(NodeId::of), Vec::new());
    while let Some(next) = Some(members::next(&now, A, &wanted, &heard)).filter(|next| *next != now) {
        all.push([&next.voters, &next.outgoing, &next.learners].map(|list| ids(list).collect()));
        now = next;
    }
    (now, all)
}

#[test]
fn a_founder_gives_all_the_others_their_votes_at_once() {
    let (waiting, steps) = changes(founding_base(A).members, &[(B, false), (C, false)]);
    assert_eq!(steps, [[vec![A], vec![], vec![B, C]]]);
    assert!(changes(waiting, &[(B, true), (C, false)]).1.is_empty());
    let (_, steps) = changes(waiting, &[(B, true), (C, true)]);
    assert_eq!(steps, [[vec![A, B, C], vec![A], vec![]], [vec![A, B, C], vec![], vec![]]]);
}

#[test]
fn a_new_copy_replaces_its_nodes_voter_only_once_it_is_filled() {
    let whole = Members { voters: [A, B, C, 0, 0], ..Members::default() };
    assert!(changes(whole, &[(B, true)]).1.is_empty());
    let (learning, steps) = changes(whole, &[(NEW_C, false)]);
    assert_eq!(steps, [[vec![A, B, C], vec![], vec![NEW_C]]]);
    let (_, steps) = changes(learning, &[(NEW_C, true)]);
    assert_eq!(steps, [[vec![A, B, NEW_C], vec![A, B, C], vec![]], [vec![A, B, NEW_C], vec![], vec![]]]);
}

#[test]
fn a_founder_that_is_not_wanted_keeps_its_vote_for_its_successor_to_remove() {
    let (waiting, _) = changes_towards([D, B, C], founding_base(A).members, &[(B, false), (C, false), (D, false)]);
    let (_, steps) = changes_towards([D, B, C], waiting, &[(B, true), (C, true), (D, true)]);
    assert_eq!(steps, [[vec![A, B, D], vec![A], vec![C]], [vec![A, B, D], vec![], vec![C]]]);
}

#[test]
fn voters_move_one_at_a_time_and_a_silent_one_goes_first() {
    let learning = Members { voters: [A, B, C, 0, 0], learners: [D, E, 0, 0, 0], ..Members::default() };
    let (_, steps) = changes_towards([A, D, E], learning, &[(B, true), (D, true), (E, true)]);
    let voters = Vec::from_iter(steps.into_iter().map(|[voters, ..]| voters));
    assert_eq!(voters, [[A, B, D], [A, B, D], [A, D, E], [A, D, E]]);
}

#[test]
fn a_copy_that_has_been_removed_is_never_added_again() {
    let learning = Members { voters: [A, B, C, 0, 0], learners: [D, 0, 0, 0, 0], ..Members::default() };
    let (removed, steps) = changes(learning, &[(D, true)]);
    assert_eq!(steps, [[vec![A, B, C], vec![], vec![]]]);
    assert!(changes_towards([A, B, D], removed, &[(D, true)]).1.is_empty());
}

#[test]
fn the_former_voters_stay_until_most_of_the_new_ones_have_all_files() {
    let joint = Members { voters: [A, B, D, 0, 0], outgoing: [A, B, C, 0, 0], ..Members::default() };
    assert!(changes_towards([A, B, D], joint, &[(B, false), (C, true), (D, false)]).1.is_empty());
}

#[test]
fn while_the_voters_change_a_majority_of_both_lists_is_needed() {
    let joint = Members { voters: [A, B, NEW_C, 0, 0], outgoing: [A, B, C, 0, 0], ..Members::default() };
    let agrees = |these: &[u64]| of_majority(&joint, |id| these.contains(&id)) == Some(true);
    assert!(is_joint(&joint) && agrees(&[A, B]) && !agrees(&[A, NEW_C]) && !agrees(&[A, C]));
}

#[test]
fn a_frame_that_is_too_long_is_refused_by_its_length_alone() {
    for (link, len) in [(LinkKind::Control, 1025_u32), (LinkKind::Bulk, 81 << 20), (LinkKind::Mesh, 157 << 20)] {
        assert_eq!(frame::next(&mut len.to_le_bytes()[..].into(), link), Err(BadFrame));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_frame_reads_back_however_it_is_split(big in 256..1_u64 << 40, small: u32, flag: bool, split: prop::sample::Index) {
        let sender = Sender { group: ShardId(small as u8), may_lead: !flag, is_empty: small > 1 << 31, id: big, allocation: Allocation { end: big + 1, is_full: flag }, room: 7, whole_through: big + 2, time: Time(big) };
        let (id, context) = (FileId { stream: StreamId(big), first: big, version: small }, Bytes::from_static(b"context"));
        let vote = Message { msg_type: MessageType::MsgRequestVote, from: big, to: A, term: big, index: 3, commit: 2, reject: flag, context, ..Message::default() };
        for body in [
            Body::Presence,
            Body::Invitation,
            Body::Dismissal(Dismissal { to: C, term: big, index: big + 3 }),
            Body::Raft(Box::new(vote)),
            Body::Snapshot(Box::new(Snapshot { to: B, term: big, salt: big, segment_size: 1 << 20, start: big << 12, base: founding_base(A) })),
            Body::Files(FileMessage::Making { term: big, end: big, file: flag.then_some((id, small)) }),
            Body::Files(FileMessage::Copied { file: (id, small), is_copied: flag }),
            Body::Files(FileMessage::Read { id, offset: 4096 }),
            Body::Files(FileMessage::Chunk(Chunk { id, file_len: 8192, offset: 4096, bytes: vec![7; 4096].into() })),
        ] {
            let mut bytes = Vec::new();
            frame::encode(&mut bytes, &sender, &body, &[]);
            let (start, rest) = bytes.split_at(split.index(bytes.len()));
            let mut input = BytesMut::from(start);
            prop_assert_eq!(frame::next(&mut input, body.link()), Ok(None));
            input.extend_from_slice(rest);
            let whole = frame::next(&mut input, body.link()).unwrap().unwrap();
            prop_assert_eq!(frame::decode(&whole, LinkKind::Mesh), Err(BadFrame));
            prop_assert_eq!(frame::decode(&whole, body.link()), Ok((sender, body)));
        }
    }
}
