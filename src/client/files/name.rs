//! The names that a transfer may have, and hold.

use std::path::{Component, Path};

/// What a receiver's unfinished files start with.
pub const STAGED: &str = ".corecast-";
const MAX_NAME_BYTES: usize = 255;
/// Half of what Linux allows, so that any receiver's folder fits ahead of it.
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
    // This system's own reading decides, so that `\` and `C:` are refused where they mean something.
    let is_plain = matches!(Path::new(name).components().next(), Some(Component::Normal(part)) if part == name);
    if !is_plain || name.contains('\0') || cfg!(windows) && name.contains(':') {
        Err("it is no plain file name, and could leave the target folder; use another")
    } else if name.len() > MAX_NAME_BYTES {
        Err("it is longer than 255 bytes; use a shorter one")
    } else {
        Ok(())
    }
}

/// As much of a sender's text as an error shows.
pub fn shorten(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_NAME_BYTES)].into()
}
