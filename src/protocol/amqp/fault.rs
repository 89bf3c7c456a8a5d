//! Describes why a method has not finished: it must be handled again, must wait, or has failed.

use std::fmt::{self, Display};

use crate::catalog::Resource;
use crate::connections::Wait;
use crate::protocol::conversation::Stop;
use crate::wire::amqp::methods::{ChannelClose, Close};
use crate::wire::amqp::{Code, Words};

pub type Outcome<T = ()> = Result<T, Fault>;

pub enum Fault {
    /// The method has started a request or done one step, and its frame must be handled again.
    Again,
    Stop(Box<Stop>),
    Error(Box<Exception>),
}

/// An error that closes a channel or the connection.
pub struct Exception {
    pub code: Code,
    pub text: String,
    /// The class and number of the method that failed.
    pub id: (u16, u16),
}

impl Exception {
    #[cold]
    pub fn new(code: Code, text: impl Display) -> Self {
        Self { code, text: format!("{} - {text}", code.name()), id: (0, 0) }
    }

    /// Appends the method that closes a channel, or with channel 0 the connection.
    pub fn put_close(&self, channel: u16, out: &mut Vec<u8>) {
        let (code, text, (class, method)) = (self.code as u16, Words(self.text.as_bytes()), self.id);
        match channel {
            0 => Close { code, text, class, method }.put(0, out),
            _ => ChannelClose { code, text, class, method }.put(channel, out),
        }
    }
}

/// Makes an error from a reply code and a formatted text.
macro_rules! fault {
    ($code:ident, $($text:tt)*) => {
        $crate::protocol::amqp::fault::Fault::Error(Box::new($crate::protocol::amqp::fault::Exception::new(
            $crate::wire::amqp::Code::$code,
            format_args!($($text)*),
        )))
    };
}
pub(super) use fault;

/// Gives the text of a failed check without its reply code, for the HTTP API.
impl From<Fault> for String {
    fn from(fault: Fault) -> Self {
        let Fault::Error(exception) = fault else { unreachable!("a check waits for nothing") };
        exception.text.split_once(" - ").map_or(&*exception.text, |(_code, text)| text).into()
    }
}

impl From<Stop> for Fault {
    fn from(stop: Stop) -> Self {
        Self::Stop(Box::new(stop))
    }
}

impl From<Wait> for Fault {
    fn from(wait: Wait) -> Self {
        Stop::from(wait).into()
    }
}

/// Displays a resource and its kind as RabbitMQ's error texts do.
#[derive(Clone, Copy)]
pub struct Named<'a>(pub &'static str, pub &'a Resource);

impl Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} '{}' in vhost '{}'", self.0, self.1.name, self.1.host)
    }
}
