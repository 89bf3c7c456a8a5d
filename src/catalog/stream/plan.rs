//! Decides what a request to make or change a stream comes to. Nothing here changes the catalog.

use super::config::{Stream, StreamConfig};
use super::error::StreamError;
use super::index::StreamIndex;
use super::relations::check_relations;
use super::request::Action;
use super::rights::check_rights;
use crate::access::User;

/// Completes the settings that a user wants, and gives the stream that they replace, if there is one.
pub fn settle<'a>(
    streams: &'a StreamIndex,
    user: &User,
    config: &mut StreamConfig,
    action: Action,
    other_copies: usize,
) -> Result<Option<&'a Stream>, StreamError> {
    config.complete(other_copies)?;
    if let Some(origin) = config.mirror.as_ref().and_then(|mirror| streams.by_name.get(&mirror.name)) {
        config.mirror_direct = origin.config.allow_direct;
    }
    let old = streams.by_name.get(&config.name).map(|stream| &**stream);
    match (old, action) {
        (None, Action::Update) => return Err(StreamError::no_stream()),
        (None, _) | (_, Action::Create) if config.sealed => {
            return Err(StreamError::invalid("stream configuration for create can not be sealed"));
        }
        (Some(old), Action::Create) if old.config != *config => {
            return Err(StreamError::new(400, 10058, "stream name already in use with a different configuration"));
        }
        (Some(old), _) if old.config != *config => {
            old.check_change(user)?;
            config.complete_update(&old.config)?;
        }
        _ => {}
    }
    check_rights(user, config, streams)?;
    check_relations(config, streams)?;
    Ok(old)
}
