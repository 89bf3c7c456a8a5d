//! Lists every kind of query, and answers those that other nodes send. Sending them is left to `shards`.

use serde::{Deserialize, Serialize};

use super::Office;
use super::auth::CloseStaleSessions;
use super::holds::{Claim, EndCopy, MeasureFile, Pause, ReadFile, ReadLog, Release, Renew, Resume};
use super::node_sample::TakeSample;
use super::queries::*;
use super::query::{Query, Target};
use super::turns::{EndTurn, TakeTurn};
use crate::mesh::codec::{from_bytes, to_bytes};
use crate::peering::Peering;

macro_rules! calls {
    ($($name:ident),* $(,)?) => {
        /// A query as it goes to another node.
        #[derive(Serialize, Deserialize)]
        pub enum Call { $($name($name)),* }

        $(impl From<$name> for Call {
            fn from(query: $name) -> Self {
                Self::$name(query)
            }
        })*

        impl Call {
            async fn answer(self, office: &Office, at: Target) -> Vec<u8> {
                match self { $(Self::$name(query) => bytes_of(&query.answer(office, at).await)),* }
            }
        }
    };
}

calls! {
    ListConnections, FindConnection, Kick, ListDepartures, ListSubscriptions,
    Boot, NewestId, Committed, Commit, ListBacklogs, FindBacklog, Peek, PurgeSome, RemoveWaiting,
    ListLastValues, ForgetLastValues, ListFamilies, EmptyTap,
    TakeSample, CloseStaleSessions, TakeTurn, EndTurn,
    Claim, Renew, Pause, Resume, ReadLog, EndCopy, MeasureFile, ReadFile, Release,
    SendNow,
}

pub fn encode(at: Target, call: Call) -> Vec<u8> {
    bytes_of(&(at, call))
}

fn bytes_of(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    to_bytes(value, &mut bytes);
    bytes
}

/// Has `office` answer the other nodes from now on. A call that cannot be read gets no bytes, which are no answer.
pub fn answer_from_now_on(peering: &Peering, office: Office) {
    peering.answer_calls(move |bytes| {
        let office = office.clone();
        Box::pin(async move {
            let Some((at, call)) = from_bytes::<(Target, Call)>(&bytes) else { return Vec::new() };
            call.answer(&office, at).await
        })
    });
}

#[cfg(test)]
mod tests {
    use super::super::holds::HoldError;
    use super::super::query::Miss;
    use super::*;
    use crate::log::Manifest;
    use crate::placement::ShardId;
    use crate::shard::ShardStats;

    #[test]
    fn a_call_is_read_as_it_was_written_and_a_part_of_one_is_refused() {
        for call in [Call::from(TakeSample), Boot {}.into(), Commit { position: Some(7) }.into()] {
            let bytes = encode(Target::owner(ShardId(3)), call);
            assert_eq!(from_bytes(&bytes).map(|(at, call)| encode(at, call)).as_ref(), Some(&bytes));
            assert!((0..bytes.len()).all(|len| from_bytes::<(Target, Call)>(&bytes[..len]).is_none()));
        }
    }

    #[test]
    fn answers_are_read_as_they_were_written() {
        fn check<T: Serialize + serde::de::DeserializeOwned>(answer: T) {
            let bytes = bytes_of(&Ok::<T, Miss>(answer));
            assert_eq!(from_bytes::<Result<T, Miss>>(&bytes).map(|read| bytes_of(&read)), Some(bytes));
        }
        check(());
        check(Err::<(), Option<u64>>(None));
        check(Ok::<_, HoldError>((Manifest::EMPTY, vec![0_u8, 200, 255])));
        check((vec![ShardStats::default()], vec![ShardId(1), ShardId(200)]));
    }
}
