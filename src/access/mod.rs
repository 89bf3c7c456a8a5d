//! Users, their rights and passwords, and the threads that check logins. Storing users and enforcing their rights are
//! left to the broker.

mod authenticator;
mod cover;
mod list;
mod name_pattern;
mod password;
mod role;
mod topic;
mod user;

pub use authenticator::{Admission, Authenticator, ConnectionPermit, LoginError, LoginRequest};
pub use list::{AccessList, Hint, ListError};
pub use name_pattern::NamePattern;
pub use password::{Password, PasswordError, PasswordHash, RabbitAlgorithm};
pub use topic::{TopicPatterns, Topics};
pub use user::{Patterns, Right, User};

/// Returns random bytes from the operating system, which are fit for secrets.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
