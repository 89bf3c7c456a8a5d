//! The native protocol with lossy subscriptions and publishes.

use anyhow::Result;
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Head, PUBLISH_LOSSY, Subscribe};

use super::{Native, Notice, Protocol, Template};
use crate::login::Login;

pub struct Lossy;

impl Protocol for Lossy {
    const IS_LOSSY: bool = true;

    fn hello(login: &Login, out: &mut Vec<u8>) {
        Native::hello(login, out);
    }

    fn subscribe(id: u32, pattern: &str, out: &mut Vec<u8>) {
        let subscribe = Subscribe::new(id, FilterKind::ExactPattern, pattern.as_bytes());
        ClientFrame::Subscribe(Subscribe { lossy: true, ..subscribe }).encode(out);
    }

    fn unsubscribe(id: u32, out: &mut Vec<u8>) {
        Native::unsubscribe(id, out);
    }

    fn flush(out: &mut Vec<u8>) {
        Native::flush(out);
    }

    fn heartbeat(out: &mut Vec<u8>) {
        Native::heartbeat(out);
    }

    fn publish(subject: &str, size: usize) -> Template {
        let mut template = Native::publish(subject, size);
        template.frame[Head::SIZE - 1] = PUBLISH_LOSSY;
        template
    }

    #[inline(always)]
    fn take_message<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        Native::take_message(input)
    }

    fn take_notice(input: &mut &[u8]) -> Result<Option<Notice>> {
        let head = Head::peek(input).ok().flatten();
        let frame = head.and_then(|head| Some((head.size, BrokerFrame::decode(head.kind, head.body(input)?).ok()?)));
        let (size, count) = match frame {
            Some((size, BrokerFrame::Missed { count, .. })) => (size, count),
            Some((size, BrokerFrame::Lost { count })) => (size, count.into()),
            _ => return Native::take_notice(input),
        };
        *input = &input[size..];
        Ok(Some(Notice::Lost(count)))
    }
}
