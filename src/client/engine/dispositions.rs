//! Keeps the application's acknowledgements, retries and rejections until a flush shows that the broker has committed
//! them, and its reports of work in progress until they are sent.

use std::collections::{BTreeSet, VecDeque};
use std::mem;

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
    /// The messages that the application has said it is still working on. No flush waits for these reports, and a
    /// message is here only once, however often it is reported while the socket is blocked.
    working: BTreeSet<(SubscriptionId, u64)>,
}

impl Dispositions {
    #[inline]
    pub fn push(&mut self, settlement: Settlement) {
        self.unconfirmed.push_back(settlement);
    }

    pub fn report_working(&mut self, subscription: SubscriptionId, message: u64) {
        self.working.insert((subscription, message));
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.encoded < self.unconfirmed.len() || !self.working.is_empty()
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
        if !self.working.is_empty() {
            for (SubscriptionId(id), message) in mem::take(&mut self.working) {
                let messages = &[message.to_le_bytes()];
                ClientFrame::Settle { id, disposition: Disposition::Working, messages }.encode(out);
            }
        }
        self.encode_unsent(out, |_| true);
    }

    /// Appends frames for all the unconfirmed acknowledgements and rejections, for a new connection.
    ///
    /// The other dispositions were about deliveries that ended with the old connection. Sent again, a retry could take
    /// back a new delivery while the application works on it.
    pub fn encode_again(&mut self, out: &mut Vec<u8>) {
        self.working.clear();
        self.encoded = 0;
        self.encode_unsent(out, Disposition::is_final);
    }

    fn encode_unsent(&mut self, out: &mut Vec<u8>, is_wanted: impl Fn(Disposition) -> bool) {
        let mut ids = Vec::new();
        while let Some(&Settlement { subscription, disposition, .. }) = self.unconfirmed.get(self.encoded) {
            let alike = self.unconfirmed.range(self.encoded..).take(PER_FRAME);
            let alike = alike.take_while(|it| (it.subscription, it.disposition) == (subscription, disposition));
            ids.clear();
            ids.extend(alike.map(|it| it.message.to_le_bytes()));
            if is_wanted(disposition) {
                ClientFrame::Settle { id: subscription.0, disposition, messages: &ids }.encode(out);
            }
            self.encoded += ids.len();
        }
    }

    /// Removes and returns the dispositions up to an earlier value of [`Dispositions::total`].
    pub fn confirm(&mut self, total: u64) -> impl Iterator<Item = Settlement> {
        let count = total.saturating_sub(self.confirmed) as usize;
        (self.confirmed, self.encoded) = (self.confirmed + count as u64, self.encoded.saturating_sub(count));
        self.unconfirmed.drain(..count)
    }
}
