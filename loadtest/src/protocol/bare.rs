//! What passes through a [relay](crate::relay): native publishes, which arrive just as they were sent.

use anyhow::{Result, ensure};
use corecast::wire::native::{Head, PUBLISH};

use super::{Greeting, Native, Notice, Protocol, Template};
use crate::login::Login;

pub struct Bare;

impl Protocol for Bare {
    fn silent_greeting() -> Option<Greeting> {
        Some(Greeting { product: "bare relay".into(), max_payload: 1 << 30, heartbeat: None, connection: None })
    }

    // A relay has no conversation: the order of its connections says who publishes to whom.
    fn hello(_: &Login, _: &mut Vec<u8>) {}

    fn subscribe(_: u32, _: &str, _: &mut Vec<u8>) {}

    fn unsubscribe(_: u32, _: &mut Vec<u8>) {}

    fn flush(_: &mut Vec<u8>) {}

    fn heartbeat(_: &mut Vec<u8>) {}

    fn publish(subject: &str, size: usize) -> Template {
        Native::publish(subject, size)
    }

    #[inline(always)]
    fn take_message<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        let head = Head::peek(input).ok()?.filter(|head| head.kind == PUBLISH)?;
        let [0, subject_len, rest @ ..] = head.body(input)? else { return None };
        let payload = rest.get(usize::from(*subject_len)..)?;
        *input = &input[head.size..];
        Some(payload)
    }

    fn take_notice(input: &mut &[u8]) -> Result<Option<Notice>> {
        let is_unfinished = |head: Head| head.kind == PUBLISH && head.body(input).is_none();
        ensure!(
            Head::peek(input).is_ok_and(|head| head.is_none_or(is_unfinished)),
            "the server is not a relay; check the URL's scheme and port"
        );
        Ok(None)
    }
}
