//! The name under which the indexes and the cache know a filter.

/// The caller chooses a filter's ID when it inserts the filter, and matching returns these IDs.
pub type FilterId = u32;
