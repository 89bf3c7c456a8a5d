//! Quotes text from a client for an error message.

/// Quotes a user's text for an error message: escaped, so that it stays on one line, and cut short.
pub fn quote(text: &[u8]) -> String {
    const SHOWN: usize = 64;
    let head = String::from_utf8_lossy(&text[..text.len().min(4 * SHOWN + 4)]);
    match head.char_indices().nth(SHOWN) {
        Some((cut, _)) => format!("{:?}...", &head[..cut]),
        None => format!("{head:?}"),
    }
}
