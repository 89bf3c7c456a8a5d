//! Scrambles and packs the messages that are published.

use std::task::{Context, Poll};

use super::opened::open_reply;
use super::{Keys, pack};
use crate::address::Address;
use crate::client::shared::Shared;
use crate::client::{Message, Publish, PublishError, RequestError};
use crate::message::Draft;

/// How one message is to be protected.
#[derive(Default)]
pub struct Protection<'a> {
    keys: Option<&'a Keys>,
    is_packed: bool,
    /// Whether the message is a reply, whose address was chosen by the requester.
    pub is_reply: bool,
    /// The protected payload. It is made only once, however often the message has to wait for room.
    payload: Option<Vec<u8>>,
}

impl Protection<'_> {
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.keys.is_some() || self.is_packed
    }

    #[inline]
    pub fn is_packed(&self) -> bool {
        self.is_packed
    }

    /// Returns the message as it is sent when it shares no pack. The work is done outside the client's lock.
    pub fn apply<'d>(&'d mut self, draft: &Draft<'d>, shared: &Shared) -> Result<Draft<'d>, PublishError> {
        let payload = match (self.payload.take(), draft.address, self.keys) {
            (Some(payload), ..) => payload,
            (None, Address::Subject(subject), Some(keys)) if !self.is_packed => {
                if self.is_reply && subject.inbox().is_none() {
                    return Err(PublishError::NotAnInbox);
                }
                keys.scramble(subject, draft.payload)
            }
            (None, Address::Subject(_), _) => return Err(PublishError::PackedSubject),
            (None, Address::Channel(channel), keys) => {
                let max = shared.lock().engine.max_payload();
                pack::alone(channel, keys, draft.payload, max)?
            }
        };
        Ok(Draft { payload: self.payload.insert(payload), ..*draft })
    }

    /// Opens the answer to a request. If the request was scrambled, the answer must be too.
    pub fn open_reply(&self, reply: Message) -> Result<Message, RequestError> {
        match self.keys {
            Some(keys) => open_reply(keys, reply).map_err(RequestError::Unopened),
            None => Ok(reply),
        }
    }
}

impl<'a> Publish<'a> {
    /// Seals the payload with the first of `keys`, for this address alone. Headers are not protected.
    ///
    /// On a channel it is the pack that is sealed. Without [`pack`](Self::pack), the message has one to itself.
    pub fn scramble(mut self, keys: &'a Keys) -> Self {
        self.protection.keys = Some(keys);
        self
    }

    /// Sends it compressed, in a pack with its neighbours on the same channel. Subscribers must
    /// [`unpack`](crate::client::Subscription::unpack).
    ///
    /// The pack leaves when it is full or the publisher pauses, and at a flush or a close.
    pub fn pack(mut self) -> Self {
        self.protection.is_packed = true;
        self
    }

    /// Adds the message to its channel's pack once the send buffer has room.
    pub(in crate::client) fn poll_pack(&mut self, context: &Context<'_>) -> Poll<Result<(), PublishError>> {
        let (draft, keys) = (self.draft.as_ref().map_err(Clone::clone)?, self.protection.keys);
        let draft = match &mut self.scheduling {
            Some(scheduling) => &scheduling.apply(draft)?,
            None => draft,
        };
        let shared = self.shared;
        shared.poll_room(&mut self.waiter, context, |state| {
            let had_packs = state.engine.has_open_packs();
            state.engine.pack(draft, keys)?;
            if !had_packs && state.engine.has_open_packs() {
                // The driver must start to watch for the pause.
                shared.work.notify_one();
            }
            Ok(())
        })
    }
}
