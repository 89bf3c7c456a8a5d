//! Keeps the application's acknowledgements, retries and rejections until a flush shows that the broker has committed
//! them.

use std::collections::VecDeque;

use crate::client::SubscriptionId;
use crate::message::Disposition;
use crate::wire::native::ClientFrame;

/// The most IDs in one frame.
const PER_FRAME: usize = 2000;

#[derive(Clone, Copy)]
pub struct Settlement {
    pub subscription: SubscriptionId,
    pub disposition: Disposition,
    pub message: u64,
}

#[derive(Default)]
pub struct Dispositions {
    unconfirmed: VecDeque<Settlement>,
    /// How many dispositions at the front have been encoded for this connection.
    encoded: usize,
    /// How many dispositions the broker has confirmed in all.
    confirmed: u64,
}

impl Dispositions {
    #[inline]
    pub fn push(&mut self, settlement: Settlement) {
        self.unconfirmed.push_back(settlement);
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.encoded < self.unconfirmed.len()
    }

    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    /// How many dispositions there have been in all, confirmed or not.
    pub fn total(&self) -> u64 {
        self.confirmed + self.unconfirmed.len() as u64
    }

    pub fn iter(&self) -> impl Iterator<Item = &Settlement> {
        self.unconfirmed.iter()
    }

    /// Appends frames for the dispositions that have not been sent on this connection.
    pub fn encode(&mut self, out: &mut Vec<u8>) {
        let mut ids = Vec::new();
        while let Some(&Settlement { subscription, disposition, .. }) = self.unconfirmed.get(self.encoded) {
            let alike = self.unconfirmed.range(self.encoded..).take(PER_FRAME);
            let alike = alike.take_while(|it| (it.subscription, it.disposition) == (subscription, disposition));
            ids.clear();
            ids.extend(alike.map(|it| it.message.to_le_bytes()));
            ClientFrame::Settle { id: subscription.0, disposition, messages: &ids }.encode(out);
            self.encoded += ids.len();
        }
    }

    /// Marks all the unconfirmed dispositions as unsent, for a new connection.
    pub fn rewind(&mut self) {
        self.encoded = 0;
    }

    /// Removes and returns the dispositions up to an earlier value of [`Dispositions::total`].
    pub fn confirm(&mut self, total: u64) -> impl Iterator<Item = Settlement> {
        let count = total.saturating_sub(self.confirmed) as usize;
        (self.confirmed, self.encoded) = (self.confirmed + count as u64, self.encoded.saturating_sub(count));
        self.unconfirmed.drain(..count)
    }
}
