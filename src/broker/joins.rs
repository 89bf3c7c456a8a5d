//! A message on a stream's subject goes in two parts: one to the stream's owner, and one to the owner of its family.
//! If its publisher is to be answered, that waits here until both have answered.

use slab::Slab;

use crate::mesh::stream::PartResult;
use crate::mesh::{AckMode, Report};
use crate::message::ConnectionId;

#[derive(Default)]
pub struct Joins(Slab<Join>);

struct Join {
    publisher: ConnectionId,
    ack: AckMode,
    first: Option<PartResult>,
}

impl Joins {
    /// Gives the ack modes of the stream's part and of the family's.
    #[inline]
    pub fn split(&mut self, publisher: ConnectionId, ack: AckMode) -> [AckMode; 2] {
        match ack {
            AckMode::Stream => [AckMode::Stream, ack],
            AckMode::OnRefusal(_) | AckMode::Blocking { report: Report::Never, mandatory: None, .. } => {
                [AckMode::OnRefusal(0), ack]
            }
            _ => {
                let (claim, is_blocking) = (ack.claim(), ack.is_blocking());
                let join = self.0.insert(Join { publisher, ack, first: None }) as u32;
                std::array::repeat(AckMode::Part { join, claim, is_blocking })
            }
        }
    }

    /// Takes one part's result. After the second, it gives the publisher, its ack mode and the result of the whole.
    pub fn finish(&mut self, part: PartResult) -> Option<(ConnectionId, AckMode, PartResult)> {
        let Some(first) = self.0[part.join as usize].first.take() else {
            let key = part.join as usize;
            self.0[key].first = Some(part);
            return None;
        };
        let Join { publisher, ack, .. } = self.0.remove(part.join as usize);
        let whole = PartResult {
            join: part.join,
            result: first.result.and_then(|count| Ok(count + part.result?)),
            is_unroutable: first.is_unroutable && part.is_unroutable,
            addresses: first.addresses.or(part.addresses),
        };
        Some((publisher, ack, whole))
    }
}
