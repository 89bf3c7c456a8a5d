//! Faults that a test can build into the broker, to show that the simulator would catch them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    SkipSync,
    DedupeByHighWaterMark,
    ReclaimOutOfOrder,
    SkipReorder,
    ForgetWithoutRecord,
    AnswerBeforeMajority,
    ReleaseBeforeCommit,
    ReuseReplicaId,
    FlushWithoutLeadCheck,
    FireWithoutRemoval,
    BackOffWithoutRecord,
    RecoverWithoutOrderKeys,
}

#[cfg(test)]
thread_local!(pub static ACTIVE: std::cell::Cell<Option<Sabotage>> = const { std::cell::Cell::new(None) });

impl Sabotage {
    /// Outside tests this is `false`, and the compiler drops what depends on it.
    #[inline]
    pub fn is_on(self) -> bool {
        #[cfg(test)]
        return ACTIVE.get() == Some(self);
        #[cfg(not(test))]
        false
    }
}
