//! Lets the nodes of a cluster take turns at making administrators' changes, so that no change undoes another.
//!
//! The node that leads the catalog's partition knows whose turn it is. A turn that is not renewed runs out, so a node that
//! dies holds nobody up for long. If that partition moves, two changes may overlap.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::Office;
use super::error::ApiError;
use super::query::{Miss, Query, Target};
use crate::access::random_bytes;
use crate::catalog::CONTROLLER;

const LIFE: Duration = Duration::from_secs(5);
const RENEW_EVERY: Duration = Duration::from_secs(1);
const ASK_EVERY: Duration = Duration::from_millis(10);

/// The ID of the change whose turn it is, and when that runs out.
#[derive(Clone, Default)]
pub struct Turn(Arc<Mutex<Option<(u64, Instant)>>>);

/// Starts or renews a change's turn. The answer is false while another has it.
#[derive(Clone, Serialize, Deserialize)]
pub struct TakeTurn(u64);

#[derive(Clone, Serialize, Deserialize)]
pub struct EndTurn(u64);

impl Turn {
    fn holder(&self) -> MutexGuard<'_, Option<(u64, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, id: u64, now: Instant) -> bool {
        let mut holder = self.holder();
        let is_free = holder.is_none_or(|(other, until)| other == id || until <= now);
        if is_free {
            *holder = Some((id, now + LIFE));
        }
        is_free
    }

    fn end(&self, id: u64) {
        self.holder().take_if(|(other, _)| *other == id);
    }
}

impl Query for TakeTurn {
    type Answer = bool;

    async fn answer(self, office: &Office, at: Target) -> Result<bool, Miss> {
        office.run_at(at, |_| ()).await.map(|()| office.turn.take(self.0, Instant::now()))
    }
}

impl Query for EndTurn {
    type Answer = ();

    async fn answer(self, office: &Office, _: Target) -> Result<(), Miss> {
        office.turn.end(self.0);
        Ok(())
    }
}

/// Runs `change` while no other node runs one.
pub async fn in_turn<T>(office: &Office, change: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    if office.peering.is_none() {
        return change.await;
    }
    let (id, keeper) = (u64::from_le_bytes(random_bytes()), Target::owner(CONTROLLER));
    while !office.query(keeper, TakeTurn(id)).await? {
        sleep(ASK_EVERY).await;
    }
    let renew = async {
        loop {
            sleep(RENEW_EVERY).await;
            _ = office.query(keeper.optional(), TakeTurn(id)).await;
        }
    };
    let outcome = futures_lite::future::or(change, renew).await;
    _ = office.query(keeper.optional(), EndTurn(id)).await;
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_lasts_until_its_holder_ends_it_or_stops_renewing_it() {
        let (turn, start) = (Turn::default(), Instant::now());
        assert!(turn.take(1, start) && turn.take(1, start + LIFE / 2));
        turn.end(2);
        assert!(!turn.take(2, start + LIFE));
        assert!(turn.take(2, start + 2 * LIFE));
        turn.end(2);
        assert!(turn.take(3, start + 2 * LIFE));
    }
}
