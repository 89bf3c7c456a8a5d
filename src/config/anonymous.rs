//! Reads the `[anonymous]` table, which lets clients in without a password. Enforcing its rights is left to the broker.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use crate::access::{AccessList, Patterns, User};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Anonymous {
    read: AccessList,
    write: AccessList,
    amqp: Option<BTreeMap<String, Arc<Patterns>>>,
}

impl Anonymous {
    pub fn user(&self) -> User {
        let (Self { read, write, amqp }, user) = (self.clone(), User::new(User::ANONYMOUS));
        User { read, write, amqp: amqp.unwrap_or(user.amqp), ..user }
    }
}
