//! What the arguments and the binding keys of consistent-hash exchanges mean. An error is in RabbitMQ's words.

use std::num::IntErrorKind;

use crate::message::amqp::{Property, Table};

/// The part of a message that a consistent-hash exchange chooses its destination by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum HashOn {
    #[default]
    RoutingKey,
    Header(Box<[u8]>),
    Property(Property),
}

impl HashOn {
    pub fn read(arguments: Table<'_>) -> Result<Self, String> {
        match (arguments.get("hash-header"), arguments.get("hash-property")) {
            (None, None) => Ok(Self::RoutingKey),
            (Some(_), Some(_)) => Err("hash-header and hash-property are mutually exclusive".into()),
            (Some(header), None) => match header.text() {
                Some(name) => Ok(Self::Header(name.into())),
                None => Err(format!("invalid type '{}' for arg 'hash-header'; give a string", header.type_name())),
            },
            (None, Some(property)) => match property.text() {
                Some(b"message_id") => Ok(Self::Property(Property::MessageId)),
                Some(b"correlation_id") => Ok(Self::Property(Property::CorrelationId)),
                Some(b"timestamp") => Ok(Self::Property(Property::Timestamp)),
                _ => Err(format!("Unsupported property: {property}")),
            },
        }
    }
}

/// Reads a binding's key as its weight. One that is too large for 63 bits counts as the largest that is not.
pub fn read_weight(key: &str) -> Result<u64, String> {
    match key.parse::<i64>().map_err(|error| *error.kind()) {
        Ok(weight @ 1..) => Ok(weight as u64),
        Err(IntErrorKind::PosOverflow) => Ok(i64::MAX as u64),
        Ok(_) | Err(IntErrorKind::NegOverflow) => Err("The binding key must be greater than 0".into()),
        Err(_) => Err(format!("The binding key must be an integer: <<\"{key}\">>")),
    }
}
