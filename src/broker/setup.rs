//! What a broker is made from.

use crate::catalog::{Catalog, Tuning};
use crate::context::Role;
use crate::placement::Placement;

/// What all the shards start from.
#[derive(Clone)]
pub struct Setup {
    pub role: Role,
    pub placement: Placement,
    pub tuning: Tuning,
    /// The stored catalog, as it has been recovered.
    pub catalog: Catalog,
    /// The count of starts in this data directory, which keeps IDs unique.
    pub boot: u32,
    /// It tells clients whether this is the data that they knew.
    pub directory_id: u64,
    /// It keeps the names that the broker makes up from being guessed.
    pub secret: [u8; 16],
}
