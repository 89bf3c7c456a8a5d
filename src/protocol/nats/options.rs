//! The options that a client sets in CONNECT. Reading them from its JSON is left to `handshake`.

/// The defaults are nats-server's.
#[derive(Clone, Copy)]
pub struct Options {
    pub verbose: bool,
    pub pedantic: bool,
    pub echo: bool,
    pub headers: bool,
    pub no_responders: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { verbose: true, pedantic: true, echo: true, headers: false, no_responders: false }
    }
}
