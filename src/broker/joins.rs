//! A message on a stream's subject goes in two parts: one to the stream's owner, and one to the owner of its family.
//! If its publisher is to be answered, that waits here until both have answered.

use slab::Slab;

use crate::mesh::stream::PartResult;
use crate::mesh::{AckMode, Report};
use crate::message::ConnectionId;
use crate::placement::ShardId;

/// A join's number has its place in these low bits, and the epoch above them.
const PLACE_BITS: u32 = 24;

#[derive(Default)]
pub struct Joins {
    all: Slab<Join>,
    /// It changes when joins are given up, so that their other parts' answers do not count for later ones.
    epoch: u8,
}

struct Join {
    number: u32,
    /// The owners that have not answered.
    due: [Option<ShardId>; 2],
    publisher: ConnectionId,
    ack: AckMode,
    first: Option<PartResult>,
}

impl Joins {
    /// Gives the ack modes of the stream's part and of the family's, which go to `owners`.
    #[inline]
    pub fn split(
        &mut self,
        publisher: ConnectionId,
        ack: AckMode,
        owners: impl FnOnce() -> [ShardId; 2],
    ) -> [AckMode; 2] {
        match ack {
            AckMode::Stream => [AckMode::Stream, ack],
            AckMode::OnRefusal(_) | AckMode::Blocking { report: Report::Never, mandatory: None, .. } => {
                [AckMode::OnRefusal(0), ack]
            }
            _ => {
                let (claim, is_blocking) = (ack.claim(), ack.is_blocking());
                let join = u32::from(self.epoch) << PLACE_BITS | self.all.vacant_key() as u32;
                self.all.insert(Join { number: join, due: owners().map(Some), publisher, ack, first: None });
                std::array::repeat(AckMode::Part { join, claim, is_blocking })
            }
        }
    }

    /// Takes one part's result. After the second, it gives the publisher, its ack mode and the result of the whole.
    pub fn finish(&mut self, from: ShardId, part: PartResult) -> Option<(ConnectionId, AckMode, PartResult)> {
        let place = (part.join % (1 << PLACE_BITS)) as usize;
        let join = self.all.get_mut(place).filter(|join| join.number == part.join)?;
        let Some(first) = join.first.take() else {
            join.due[usize::from(join.due[1] == Some(from))] = None;
            join.first = Some(part);
            return None;
        };
        let Join { publisher, ack, .. } = self.all.remove(place);
        let whole = PartResult {
            join: part.join,
            result: first.result.and_then(|count| Ok(count + part.result?)),
            is_unroutable: first.is_unroutable && part.is_unroutable,
            addresses: first.addresses.or(part.addresses),
        };
        Some((publisher, ack, whole))
    }

    /// Gives up the joins that wait for a lost owner, and gives their publishers.
    pub fn lose(&mut self, owner: ShardId) -> Vec<ConnectionId> {
        let mut publishers = Vec::new();
        self.all.retain(|_, join| {
            publishers.extend(join.due.contains(&Some(owner)).then_some(join.publisher));
            !join.due.contains(&Some(owner))
        });
        self.epoch = self.epoch.wrapping_add(u8::from(!publishers.is_empty()));
        publishers
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_late_answer_to_a_lost_join_does_not_count_for_the_next_one_in_its_place() {
        let (mut joins, owners) = (Joins::default(), [ShardId(0), ShardId(1)]);
        let start = |joins: &mut Joins| match joins.split(ConnectionId(1), AckMode::Confirm(1, None), || owners) {
            [AckMode::Part { join, .. }, _] => join,
            _ => unreachable!(),
        };
        let part = |join| PartResult { join, result: Ok(1), is_unroutable: false, addresses: None };
        let lost = start(&mut joins);
        assert_eq!(joins.lose(owners[0]), [ConnectionId(1)]);
        let next = start(&mut joins);

        assert!(joins.finish(owners[1], part(lost)).is_none() && joins.finish(owners[0], part(next)).is_none());
        assert!(joins.lose(owners[0]).is_empty());
        assert!(joins.finish(owners[1], part(next)).is_some() && joins.is_empty());
    }
}
