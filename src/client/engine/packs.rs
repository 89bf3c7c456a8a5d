//! Fills one pack for each channel, and decides when each is sent. The format is left to `protection::pack`.
//!
//! Publishing reads no clock. A pause shows when [`Packs::expire`] finds that nothing was added since it last looked.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use super::outgoing::Outgoing;
use crate::address::{Address, Channel};
use crate::client::Keys;
use crate::client::protection::pack::{Contents, PER_PAYLOAD};
use crate::message::{Draft, Message as Encoded};

/// The open packs are sent once nothing has been added to them for this long.
pub const PAUSE: Duration = Duration::from_millis(1);
/// The open packs are sent after this long in any case, since a steady trickle would take too long to fill them.
pub const MAX_WAIT: Duration = Duration::from_millis(20);
/// The most memory in all the open packs together.
pub const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Packs {
    open: BTreeMap<Channel, Pack>,
    bytes: usize,
    has_grown: bool,
    watch: Option<Watch>,
}

/// When the open packs were first seen, and when they were last seen to have grown.
struct Watch {
    first: Instant,
    grown: Instant,
}

struct Pack {
    /// A message without a payload, which holds the choices, reply address and headers that the pack's messages share.
    common: Vec<u8>,
    keys: Option<Keys>,
    contents: Contents,
}

impl Pack {
    fn new(draft: &Draft<'_>, keys: Option<&Keys>) -> Self {
        let mut common = Vec::new();
        Draft { payload: &[], ..*draft }.encode(&mut common);
        Self { common, keys: keys.cloned(), contents: Contents::default() }
    }

    fn suits(&self, draft: &Draft<'_>, keys: Option<&Keys>) -> bool {
        let common = Encoded::trusted(&self.common);
        let has_same_keys = match (&self.keys, keys) {
            (Some(own), Some(keys)) => own.is_clone_of(keys),
            (own, keys) => own.is_none() && keys.is_none(),
        };
        has_same_keys
            && (common.choices(), common.reply(), common.headers()) == (draft.choices, draft.reply, draft.headers)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.common.len() + self.contents.len()
    }
}

impl Packs {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.watch.as_ref().map(|watch| (watch.grown + PAUSE).min(watch.first + MAX_WAIT))
    }

    pub fn expire(&mut self, now: Instant, outgoing: &mut Outgoing) {
        if mem::take(&mut self.has_grown) {
            self.watch.get_or_insert(Watch { first: now, grown: now }).grown = now;
        }
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.close_all(outgoing);
        }
    }

    /// Adds a message to its channel's pack. If that pack would exceed `capacity`, or is for messages with other
    /// headers, choices or keys, it is sent first and a new one is started.
    pub fn add(
        &mut self,
        channel: Channel,
        draft: &Draft<'_>,
        keys: Option<&Keys>,
        capacity: usize,
        outgoing: &mut Outgoing,
    ) {
        let size = PER_PAYLOAD + draft.payload.len();
        if self.open.get(&channel).is_some_and(|pack| pack.contents.len() + size > capacity || !pack.suits(draft, keys))
        {
            self.close(channel, outgoing);
        }
        let pack = self.open.entry(channel).or_insert_with(|| {
            let pack = Pack::new(draft, keys);
            self.bytes += pack.bytes();
            pack
        });
        pack.contents.push(draft.payload);
        (self.bytes, self.has_grown) = (self.bytes + size, true);
        if self.bytes >= MAX_BYTES {
            self.close_all(outgoing);
        }
    }

    /// Sends the open pack of this address, if there is one, so that an unpacked message cannot overtake it.
    #[inline]
    pub fn close_for(&mut self, address: Address<'_>, outgoing: &mut Outgoing) {
        if let (false, Address::Channel(channel)) = (self.is_empty(), address) {
            self.close(channel, outgoing);
        }
    }

    pub fn close_all(&mut self, outgoing: &mut Outgoing) {
        while let Some((&channel, _)) = self.open.first_key_value() {
            self.close(channel, outgoing);
        }
    }

    fn close(&mut self, channel: Channel, outgoing: &mut Outgoing) {
        let Some(pack) = self.open.remove(&channel) else { return };
        self.bytes -= pack.bytes();
        if self.is_empty() {
            (self.watch, self.has_grown) = (None, false);
        }
        let payload = pack.contents.pack(channel, pack.keys.as_ref());
        outgoing.publish(&Draft { payload: &payload, ..Encoded::trusted(&pack.common).draft() });
    }
}
