//! Checks the name of a transfer and the paths within it, so that none can lead out of the receiver's folder.

use std::path::{Component, Path};

/// The prefix of the names of a receiver's unfinished files.
pub const STAGED: &str = ".corecast-";
const MAX_NAME_BYTES: usize = 255;
/// The longest path within a transfer. It is half of what Linux allows, so that the receiver's folder fits before it.
const MAX_PATH_BYTES: usize = 2048;

/// Checks the name of a transfer.
pub fn check(name: &str) -> Result<(), &'static str> {
    match name.starts_with(STAGED) {
        true => Err("it starts with .corecast-, which is for unfinished transfers; use another"),
        false => check_part(name),
    }
}

/// Checks the path of something in a folder.
pub fn check_path(path: &str) -> Result<(), &'static str> {
    match path.len() > MAX_PATH_BYTES {
        true => Err("it is longer than 2,048 bytes; use a shorter one"),
        false => path.split('/').try_for_each(check_part),
    }
}

fn check_part(name: &str) -> Result<(), &'static str> {
    // The local system's own parser decides, so that `\` and `C:` are refused where they have a meaning.
    let is_plain = matches!(Path::new(name).components().next(), Some(Component::Normal(part)) if part == name);
    if !is_plain || name.contains('\0') || cfg!(windows) && name.contains(':') {
        Err("it is no plain file name, and could leave the target folder; use another")
    } else if name.len() > MAX_NAME_BYTES {
        Err("it is longer than 255 bytes; use a shorter one")
    } else {
        Ok(())
    }
}

/// Cuts a sender's text to the length that an error shows.
pub fn shorten(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_NAME_BYTES)].into()
}
