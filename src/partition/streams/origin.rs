//! Identifies the origins of a mirror or of a stream with sources. Copying their messages is left to `copy`.

use super::call::StreamCall;
use crate::catalog::stream::{OriginState, Source, Stream};

/// Gives the key under which a target keeps its place. It changes if the origin is made anew, or other filters are set.
pub fn key_of(source: &Source, origin: &Stream) -> u64 {
    let filters = serde_json::to_vec(&(&source.filter_subject, &source.subject_transforms)).expect("they are JSON");
    xxhash_rust::xxh3::xxh3_64_with_seed(&filters, origin.id.0)
}

/// Gives the key for the stream that has the source's name now, if there is one.
pub fn key_now(on: &StreamCall<'_, '_>, source: &Source) -> Option<u64> {
    on.env.catalog.find_stream(&source.name).map(|origin| key_of(source, origin))
}

pub fn states(on: &StreamCall<'_, '_>) -> Vec<OriginState> {
    let state = |source| key_now(on, source).and_then(|key| on.stream.origins.get(&key)).map(|origin| origin.state);
    on.config().origins().map(|source| state(source).unwrap_or_default()).collect()
}
