//! Finds out when a request has reached nobody, although it had subscribers when its owner forwarded it.
//!
//! A subscription may end, or reach its maximum, while a request is on its way to it. Each copy of the request that
//! nobody takes is then sent back, and the requester hears of "no responders" once all the copies are back.
//! The owner tags the copies, and the requester's shard counts them, so that the news cannot lag behind a flush.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::placement::ShardId;

/// A count stays for good when some other copy is taken, so all are forgotten once there are this many.
const MAX_COUNTS: usize = 4096;

/// Travels with each copy of a request. The default is that of a message that is no request.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct RequestTag {
    id: u32,
    copies: u16,
}

impl RequestTag {
    #[inline]
    pub fn is_request(self) -> bool {
        self.copies > 0
    }

    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.id) << u16::BITS | u64::from(self.copies)
    }

    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        Some(Self { id: (bits >> u16::BITS).try_into().ok()?, copies: bits as u16 })
    }
}

#[derive(Default)]
pub struct Requests {
    last_id: u32,
    /// How many copies have come back, of each request that had several, by its owner and its ID there.
    returned: HashMap<(ShardId, u32), u16>,
}

impl Requests {
    /// A request with more copies than a tag can count is not followed, and its requester times out instead.
    pub fn tag(&mut self, copies: usize) -> RequestTag {
        self.last_id = self.last_id.wrapping_add(1);
        RequestTag { id: self.last_id, copies: copies.try_into().unwrap_or(0) }
    }

    /// Counts a copy that nobody has taken, and says whether it was the last.
    pub fn count_returned(&mut self, owner: ShardId, RequestTag { id, copies }: RequestTag) -> bool {
        let returned = self.returned.remove(&(owner, id)).unwrap_or(0) + 1;
        if self.returned.len() == MAX_COUNTS {
            self.returned.clear();
        }
        self.returned.extend((returned < copies).then_some(((owner, id), returned)));
        returned == copies
    }
}
