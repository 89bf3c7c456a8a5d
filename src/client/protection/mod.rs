//! Protects payloads from publisher to subscriber, by scrambling on subjects and by packing on channels.
//!
//! Both formats lie wholly in the payload, so the broker and every protocol pass them on like any other.

mod error;
mod keys;
mod opened;
#[doc(hidden)]
pub mod pack;
mod seal;
mod sending;
#[cfg(test)]
mod tests;

pub use error::{KeyError, OpenError, Unopened};
pub use keys::{KeyId, Keys};
pub use opened::Opened;
pub(super) use opened::unscramble;
pub(super) use sending::Protection;
