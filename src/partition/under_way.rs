//! The letters of backlogs that a cluster's owner has sent, and that have no answer yet. Their target may be lost.

use std::collections::BTreeMap;

use super::store::BacklogKey;
use crate::catalog::DurableId;
use crate::mesh::DeadLetter;
use crate::message::stored::MessageId;
use crate::placement::ShardId;

/// The partition that a letter goes to, and the backlog that it comes from.
pub type Route = (ShardId, BacklogKey);

#[derive(Default)]
pub struct LettersUnderWay(BTreeMap<(Route, MessageId, Option<DurableId>), DeadLetter>);

impl LettersUnderWay {
    pub fn add(&mut self, route: Route, letter: DeadLetter) {
        self.0.insert((route, letter.id, letter.queue), letter);
    }

    /// Says whether the letter was under way. If not, it is one that an earlier owner has sent.
    pub fn remove(&mut self, route: Route, letter: &DeadLetter) -> bool {
        self.0.remove(&(route, letter.id, letter.queue)).is_some()
    }

    pub fn sent_to(&self, target: ShardId) -> Vec<(BacklogKey, DeadLetter)> {
        let to_target = self.0.iter().filter(|(((to, _), ..), _)| *to == target);
        to_target.map(|(&((_, key), ..), &letter)| (key, letter)).collect()
    }
}
