//! Why a method is not done.

use std::fmt::{self, Display};

use crate::catalog::Resource;
use crate::connections::Wait;
use crate::protocol::conversation::Halt;
use crate::protocol::input::Stop;
use crate::wire::amqp::Code;

pub enum Fault {
    /// It has started a request. Look at it again.
    Again,
    Stop(Box<Stop<Halt>>),
    Error(Box<Complaint>),
}

/// What closes a channel or the connection.
pub struct Complaint {
    pub code: Code,
    pub text: String,
    /// The class and number of the method that failed.
    pub id: (u16, u16),
}

impl Complaint {
    #[cold]
    pub fn new(code: Code, text: impl Display) -> Self {
        Self { code, text: format!("{} - {text}", code.name()), id: (0, 0) }
    }
}

/// An error with a reply code and a formatted text.
macro_rules! fault {
    ($code:ident, $($text:tt)*) => {
        $crate::protocol::amqp::fault::Fault::Error(Box::new($crate::protocol::amqp::fault::Complaint::new(
            $crate::wire::amqp::Code::$code,
            format_args!($($text)*),
        )))
    };
}
pub(super) use fault;

/// The text of a check's refusal, for those who do not speak AMQP.
impl From<Fault> for String {
    fn from(fault: Fault) -> Self {
        let Fault::Error(complaint) = fault else { unreachable!("a check waits for nothing") };
        complaint.text.split_once(" - ").map_or(&*complaint.text, |(_code, text)| text).into()
    }
}

impl From<Stop<Halt>> for Fault {
    fn from(stop: Stop<Halt>) -> Self {
        Self::Stop(Box::new(stop))
    }
}

impl From<Wait> for Fault {
    fn from(wait: Wait) -> Self {
        Stop::from(wait).into()
    }
}

/// A resource as RabbitMQ's texts have it, with its kind.
#[derive(Clone, Copy)]
pub struct Named<'a>(pub &'static str, pub &'a Resource);

impl Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} '{}' in vhost '{}'", self.0, self.1.name, self.1.host)
    }
}
