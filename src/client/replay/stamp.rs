//! Reads what a delivery's reply subject says about it.
//!
//! ```text
//! $JS.ACK.stream.consumer.deliveries.streamSequence.consumerSequence.nanoseconds.pending
//! ```

pub const PREFIX: &str = "$JS.ACK.";

/// Where a delivered message stands in its stream and among its consumer's deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub sequence: u64,
    /// A consumer numbers its deliveries without gaps, so a gap here shows that one was lost on the way.
    pub delivery: u64,
    /// When it was stored, in nanoseconds since 1970.
    pub time: u64,
    /// How many more messages the consumer had for its reader then.
    pub pending: u64,
}

impl Stamp {
    #[inline]
    pub fn read(reply: &[u8]) -> Option<Self> {
        let mut words = reply.strip_prefix(PREFIX.as_bytes())?.rsplit(|&byte| byte == b'.');
        let mut next = || number(words.next()?);
        let (pending, time, delivery, sequence) = (next()?, next()?, next()?, next()?);
        Some(Self { sequence, delivery, time, pending })
    }
}

#[inline]
pub(super) fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| sum.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into());
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_stamp_reads_back(numbers: [u64; 4]) {
            let [sequence, delivery, time, pending] = numbers;
            let reply = format!("$JS.ACK.s.c.1.{sequence}.{delivery}.{time}.{pending}");
            prop_assert_eq!(Stamp::read(reply.as_bytes()), Some(Stamp { sequence, delivery, time, pending }));
        }

        #[test]
        fn a_number_is_read_as_the_standard_library_reads_it(text in "[0-9]{0,22}[a.-]?") {
            prop_assert_eq!(number(text.as_bytes()), text.parse().ok());
        }
    }
}
