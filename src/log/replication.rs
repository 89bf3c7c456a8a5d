//! The state that a log has beside the rest when it is one copy of several.

use super::job::{Amendment, Work};
use super::replica_state::ReplicaState;
use super::resizer::Resizer;
use super::segments::Manifest;

pub struct Replication {
    /// What the manifest is to say. The base gets there only together with the start that it belongs to.
    pub(super) state: ReplicaState,
    /// A change to the files that must be done before any other job, and whether such a one is under way.
    pub(super) amendment: Option<(Amendment, Manifest)>,
    pub(super) is_amending: bool,
    /// No job starts while the log's owner is being dropped.
    pub(super) is_frozen: bool,
    pub(super) removes_set_aside: bool,
    /// The numbers of the last check of the lead that has started, and of the last that a majority has answered.
    pub(super) started: u64,
    pub(super) confirmed: u64,
    pub(super) is_check_wanted: bool,
}

/// The question whether this copy still leads, as it was asked at one moment. The default has been answered.
///
/// A leader that has been replaced may not know it. So an answer that depends on no new record must wait for a check,
/// or it could contradict what the new leader has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeadCheck(pub u64);

impl Replication {
    pub fn new(state: ReplicaState) -> Box<Self> {
        let (amendment, is_amending, is_frozen, removes_set_aside, started, confirmed, is_check_wanted) =
            Default::default();
        Box::new(Self {
            state,
            amendment,
            is_amending,
            is_frozen,
            removes_set_aside,
            started,
            confirmed,
            is_check_wanted,
        })
    }

    /// Whether the log's usual jobs must wait.
    pub fn is_held(&self) -> bool {
        self.is_frozen || self.is_amending
    }

    pub fn next_amendment(&mut self, resizer: &mut Resizer) -> Option<Work> {
        self.amendment.take().map(|(amendment, manifest)| resizer.amend(amendment, manifest))
    }

    pub fn on_amended(&mut self) {
        self.is_amending = self.amendment.is_some();
    }

    /// Gives the state for the manifest that follows `old`.
    pub fn state_for(&self, old: &Manifest, is_start_kept: bool) -> ReplicaState {
        let old_base = old.replica.filter(|_| is_start_kept).map(|it| it.base);
        ReplicaState { base: old_base.unwrap_or(self.state.base), ..self.state }
    }

    pub(super) fn amend(&mut self, amendment: Amendment, manifest: Manifest) {
        (self.amendment, self.is_amending) = (Some((amendment, manifest)), true);
    }
}
