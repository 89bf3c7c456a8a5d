//! Why a request about a stream is refused, with the numbers by which JetStream's clients tell the reasons apart.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Clients compare some of the texts, so those are nats-server's.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
#[error("{description}")]
pub struct StreamError {
    /// It has the meaning of an HTTP status.
    pub code: u16,
    pub err_code: u16,
    pub description: String,
}

/// Refuses a request with the number and the text of the first fault whose condition holds.
pub fn refuse_first<const N: usize>(faults: [(bool, u16, &str); N]) -> Result<(), StreamError> {
    let fault = faults.into_iter().find(|(is_so, ..)| *is_so);
    fault.map_or(Ok(()), |(_, err_code, why)| Err(StreamError::new(400, err_code, why)))
}

impl StreamError {
    pub fn new(code: u16, err_code: u16, description: impl Display) -> Self {
        Self { code, err_code, description: description.to_string() }
    }

    /// A stream cannot have these settings.
    pub fn invalid(why: impl Display) -> Self {
        Self::new(500, 10052, why)
    }

    pub fn bad_json(why: impl Display) -> Self {
        Self::new(400, 10025, format_args!("invalid JSON: {why}"))
    }

    pub fn bad_request() -> Self {
        Self::new(400, 10003, "bad request")
    }

    pub fn no_stream() -> Self {
        Self::new(404, 10059, "stream not found")
    }

    pub fn no_consumer() -> Self {
        Self::new(404, 10014, "consumer not found")
    }

    pub fn no_message() -> Self {
        Self::new(404, 10037, "no message found")
    }

    /// The stream does not take a message, or cannot be read.
    pub fn store_failed(why: impl Display) -> Self {
        Self::new(503, 10077, why)
    }

    /// nats-server has no number for this, since it guards only the subjects of its API.
    pub fn forbidden(why: impl Display) -> Self {
        Self::new(403, 10003, why)
    }
}
