//! Holds the Raft messages that have come, and checks each against the log before Raft sees it. Raft trusts its peers,
//! and would panic on much that the checks here refuse.

use std::collections::VecDeque;

use raft::RawNode;
use raft::prelude::{Message, MessageType};

use super::frame::{Dismissal, Snapshot};
use super::history::{History, members_in, snapshot_of};
use crate::log::{Group, Log, Room};
use crate::time::Time;

/// Appends beyond this many bytes are dropped while they wait for the log. A leader sends far less before it is answered.
const MAX_BYTES: usize = 32 * 1024 * 1024;
const MAX_MESSAGES: usize = 1024;

#[derive(Default)]
pub struct Inbox {
    /// Heartbeats, votes and answers add nothing to the log, so Raft gets them ahead of any append that waits for it.
    prompt: VecDeque<Message>,
    /// Appends and snapshots wait in order, for as long as the log cannot take the first.
    appends: VecDeque<(Message, Option<Box<Snapshot>>)>,
    bytes: usize,
    /// The first of those needs the log to be idle, so no new read should be started.
    pub waits_for_idle: bool,
    pub dismissal: Option<Dismissal>,
}

pub enum Next {
    Step(Box<Message>, Option<Box<Snapshot>>),
    /// The copy must stop leading in favour of this term and leader, before their entries can be taken.
    Follow(u64, u64),
    /// A leader knows this copy to have acknowledged entries that its log lacks.
    Lost,
    /// The copy is no member any more, and never will be again.
    Dismissed,
}

enum Verdict {
    Step,
    Wait,
    Drop,
}

fn size(message: &Message) -> usize {
    message.entries.iter().map(|entry| entry.data.len()).sum()
}

fn group_of(data: &[u8]) -> Group {
    Group::decode_anywhere(data).expect("the frame has been decoded")
}

/// Whether a dismissal may be older than this copy's place among the members.
///
/// A copy gets a vote only once it has the entry that added it, and that is later than any which a leader could dismiss it
/// by. A learner may not have that entry yet, but knows the term. A voter's term says nothing, since it may have stood.
fn is_stale(dismissal: Dismissal, raft: &RawNode<History>) -> bool {
    let (history, Dismissal { term, index, .. }) = (raft.store(), dismissal);
    let is_ahead = (history.term_at(history.last()), history.last()) > (term, index);
    is_ahead || history.last() == 0 || raft.raft.term > term && !raft.raft.promotable()
}

impl Inbox {
    pub fn push(&mut self, message: Message) {
        match message.msg_type {
            MessageType::MsgAppend => self.push_append(message, None),
            _ if self.prompt.len() < MAX_MESSAGES => self.prompt.push_back(message),
            _ => {}
        }
    }

    pub fn push_snapshot(&mut self, from: u64, snapshot: Box<Snapshot>) {
        let Snapshot { to, term, base, .. } = *snapshot;
        let mut message = Message { msg_type: MessageType::MsgSnapshot, from, to, term, ..Message::default() };
        message.set_snapshot(snapshot_of(&base));
        // Raft ignores a snapshot that does not name its receiver, who may have joined after the log's start.
        let members = message.mut_snapshot().mut_metadata().mut_conf_state();
        if ![&members.voters, &members.voters_outgoing, &members.learners].iter().any(|list| list.contains(&to)) {
            members.learners.push(to);
        }
        self.push_append(message, Some(snapshot));
    }

    fn push_append(&mut self, message: Message, snapshot: Option<Box<Snapshot>>) {
        if self.bytes < MAX_BYTES && self.appends.len() < MAX_MESSAGES {
            self.bytes += size(&message);
            self.appends.push_back((message, snapshot));
        }
    }

    /// Gives what is to be done next. `is_saved` says that Raft waits for no write.
    pub fn next(&mut self, raft: &RawNode<History>, log: &mut Log, now: Time, is_saved: bool) -> Option<Next> {
        let (last, term) = (raft.store().last(), raft.raft.term);
        while let Some(message) = self.prompt.pop_front() {
            match message.msg_type {
                MessageType::MsgHeartbeat if message.term >= term && message.commit > last => return Some(Next::Lost),
                MessageType::MsgAppendResponse if message.term == term && message.index > last => {}
                _ => return Some(Next::Step(Box::new(message), None)),
            }
        }
        // A copy that still leads gives that up by itself, and is dismissed again.
        if self.dismissal.take().is_some_and(|it| log.lead_term().is_none() && !is_stale(it, raft)) {
            return Some(Next::Dismissed);
        }
        self.waits_for_idle = false;
        while let Some((mut message, snapshot)) = self.appends.pop_front() {
            let bytes = size(&message);
            let leads = log.lead_term().is_some();
            let verdict = match message.term {
                _ if message.term < term => Verdict::Step,
                _ if leads && message.term > term => Verdict::Wait,
                _ if leads => Verdict::Drop,
                _ if snapshot.is_some() => self.when_idle(log, is_saved),
                _ => self.check_append(&mut message, raft, log, now, is_saved),
            };
            self.bytes -= bytes;
            match verdict {
                Verdict::Step => return Some(Next::Step(Box::new(message), snapshot)),
                Verdict::Drop => {}
                Verdict::Wait => {
                    let follow = leads.then_some(Next::Follow(message.term, message.from));
                    self.bytes += size(&message);
                    self.appends.push_front((message, snapshot));
                    return follow;
                }
            }
        }
        None
    }

    fn when_idle(&mut self, log: &Log, is_saved: bool) -> Verdict {
        self.waits_for_idle = !(is_saved && log.is_idle());
        if self.waits_for_idle { Verdict::Wait } else { Verdict::Step }
    }

    fn check_append(
        &mut self,
        message: &mut Message,
        raft: &RawNode<History>,
        log: &mut Log,
        now: Time,
        is_saved: bool,
    ) -> Verdict {
        let (history, entries) = (raft.store(), &raft.raft.raft_log);
        // Raft answers such a message without looking at its entries.
        if message.index < entries.committed || !entries.match_term(message.index, message.log_term) {
            return Verdict::Step;
        }
        let Some(first) = message.entries.iter().position(|it| !entries.match_term(it.index, it.term)) else {
            return Verdict::Step;
        };
        let (index, position) = (message.entries[first].index, group_of(&message.entries[first].data).position);
        if position != history.end_of(index - 1) {
            return Verdict::Drop;
        }
        if index <= history.last()
            && let Verdict::Wait = self.when_idle(log, is_saved)
        {
            return Verdict::Wait;
        }
        let end_of = |data: &[u8]| group_of(data).next();
        match log.room_up_to(now, message.entries.last().map_or(0, |last| end_of(&last.data))) {
            Room::Ready => {}
            Room::Soon => return Verdict::Wait,
            // What fits may be just the acknowledgements and the release that free the disk.
            Room::None => {
                match message.entries.iter().take_while(|it| end_of(&it.data) <= log.allocation().end).count() {
                    fitting if fitting > first => message.entries.truncate(fitting),
                    _ => return Verdict::Drop,
                }
            }
        }
        let is_good = |data: &[u8]| {
            let group = group_of(data);
            let has_members = || !group.holds_members() || members_in(&group, data).is_some();
            group.salt == log.manifest().salt && group.is_whole(data) && has_members()
        };
        if message.entries.iter().skip(first).all(|entry| is_good(&entry.data)) { Verdict::Step } else { Verdict::Drop }
    }
}
