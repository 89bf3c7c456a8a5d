//! Checks that a text message is UTF-8, as its pieces pass.

/// The state of the check, which is the start of a character whose end has not arrived.
#[derive(Default)]
pub struct Text {
    partial: [u8; 4],
    len: usize,
}

impl Text {
    /// Returns false as soon as what has come cannot be the start of UTF-8.
    pub fn check(&mut self, mut bytes: &[u8]) -> bool {
        while self.len > 0 {
            let Some(&byte) = bytes.split_off_first() else { return true };
            self.partial[self.len] = byte;
            self.len += 1;
            match str::from_utf8(&self.partial[..self.len]) {
                Ok(_) => self.len = 0,
                Err(error) if error.error_len().is_some() => return false,
                Err(_) => {}
            }
        }
        let Err(error) = str::from_utf8(bytes) else { return true };
        if error.error_len().is_none() {
            let rest = &bytes[error.valid_up_to()..];
            self.partial[..rest.len()].copy_from_slice(rest);
            self.len = rest.len();
        }
        self.len > 0
    }

    pub fn is_whole(&self) -> bool {
        self.len == 0
    }
}
