//! Who may do what: users, their lists and passwords, and the checking of logins.

mod authenticator;
mod cover;
mod list;
mod name_pattern;
mod password;
mod role;
mod topic;
mod user;

pub use authenticator::{Admission, Authenticator, LoginError, LoginRequest, Seat};
pub use list::{AccessList, Hint, ListError};
pub use name_pattern::NamePattern;
pub use password::{Password, PasswordError, PasswordHash, RabbitAlgorithm};
pub use topic::{TopicPatterns, Topics};
pub use user::{Patterns, Right, User};

/// Bytes that nobody can guess.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
