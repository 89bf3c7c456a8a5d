//! Walks through the log record by record, past group heads and padding. The caller supplies the bytes.

use super::blocks::round_up;
use super::format::{self, ENTRY_HEAD, Group, Place, RECORD_HEAD};

/// A position in a walk through the records.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub position: u64,
    group_end: u64,
}

/// What a cursor has found at its position.
pub enum Step {
    /// There is a record in memory, and the new cursor is behind it.
    Record(Place, Cursor),
    /// There is a group's head or padding, and the new cursor is behind it.
    Framing(Cursor),
    /// The bytes are not in memory. Try again after the next job is done.
    Fetching,
}

/// Why a cursor cannot move on.
pub(super) enum Blocked {
    /// This many bytes from the cursor's position must be in memory first.
    Needs(usize),
    Damaged,
}

impl Cursor {
    pub fn at_group(position: u64) -> Self {
        Self { position, group_end: position }
    }

    /// Decodes what is at the cursor. `bytes` are the log's bytes from there on, as far as they are in memory.
    pub(super) fn step(self, bytes: &[u8]) -> Result<Step, Blocked> {
        let Self { position, group_end } = self;
        if position < group_end {
            let size = format::record_size(bytes).unwrap_or(RECORD_HEAD);
            if position + size as u64 > group_end {
                return Err(Blocked::Damaged);
            }
            bytes.get(..size).ok_or(Blocked::Needs(size))?;
            let place = Place { position, size: size as u32 };
            return Ok(Step::Record(place, Self { position: place.end(), group_end }));
        }
        if position != round_up(position) {
            return Ok(Step::Framing(Self::at_group(round_up(position))));
        }
        let head = bytes.get(..ENTRY_HEAD).ok_or(Blocked::Needs(ENTRY_HEAD))?;
        let group = Group::decode(head, position).ok_or(Blocked::Damaged)?;
        let first = if group.holds_members() { group.end() } else { position + group.head_len() as u64 };
        Ok(Step::Framing(Self { position: first, group_end: group.end() }))
    }
}
