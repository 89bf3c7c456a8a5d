//! What the server's other methods mean to a run: a step of the handshake, a flush's answer, or its end.

use anyhow::{Context, Result, bail, ensure};

use super::content::check_unfinished;
use super::field::{Fields, find_text};
use super::frame::{Frame, HEARTBEAT, MAX_SIZE, method};
use crate::protocol::{Greeting, Notice, SlowConsumerError};

/// The largest payload that RabbitMQ can be set to take. AMQP announces no limit, and a server refuses what is over its
/// own.
const MAX_PAYLOAD: usize = 512 << 20;
pub const CUT_SHORT: &str = "the server sent a method that lacks some of its arguments";

pub fn take(input: &mut &[u8]) -> Result<Option<Notice>> {
    let mut rest = *input;
    let Some(frame) = Frame::take_checked(&mut rest)? else { return Ok(None) };
    let notice = match frame.method() {
        Some((method::BASIC_DELIVER, _)) => return check_unfinished(rest).map(|()| None),
        Some((method, arguments)) => read(method, Fields(arguments))?,
        None if frame.kind == HEARTBEAT => Notice::Other,
        None => bail!("the server sent a frame that is no method and belongs to no message"),
    };
    *input = rest;
    Ok(Some(notice))
}

fn read(method: u32, mut fields: Fields) -> Result<Notice> {
    Ok(match method {
        method::CONNECTION_START => Notice::Greeting(greeting(fields).context(CUT_SHORT)?),
        method::CONNECTION_TUNE => {
            let [_, _, most @ ..] = fields.bytes::<6>().context(CUT_SHORT)?;
            let most = u32::from_be_bytes(most) as usize;
            ensure!(most == 0 || most >= MAX_SIZE, "the server's frame_max is {most}; raise it to {MAX_SIZE}");
            Notice::Proceed
        }
        method::CONNECTION_OPEN_OK | method::CHANNEL_OPEN_OK => Notice::Proceed,
        method::EXCHANGE_DECLARE_OK => Notice::Flushed,
        method::CONNECTION_CLOSE => bail!(closed("connection", fields).context(CUT_SHORT)?),
        method::CHANNEL_CLOSE => bail!(closed("channel", fields).context(CUT_SHORT)?),
        method::CONNECTION_BLOCKED => {
            let reason = String::from_utf8_lossy(fields.short_string().context(CUT_SHORT)?);
            bail!("the server blocked a publisher: {reason}")
        }
        method::BASIC_CANCEL => bail!("the server cancelled a consumer; its queue was deleted or has failed"),
        _ => bail!("the server sent method {}.{}, which was not asked for", method >> 16, method & 0xffff),
    })
}

fn greeting(mut fields: Fields) -> Option<Greeting> {
    let (_version, properties) = (fields.bytes::<2>()?, fields.long_string()?);
    let name = find_text(properties, "product").unwrap_or("AMQP");
    // In `version`, corecast gives the release of RabbitMQ that it is compatible with.
    let version = find_text(properties, "corecast_version").or_else(|| find_text(properties, "version"));
    let product = version.map_or(name.to_owned(), |version| format!("{name} {version}"));
    Some(Greeting { product, max_payload: MAX_PAYLOAD, heartbeat: None, connection: None })
}

fn closed(what: &str, mut fields: Fields) -> Option<SlowConsumerError> {
    let (code, text) = (u16::from_be_bytes(fields.bytes()?), String::from_utf8_lossy(fields.short_string()?));
    // An error is one line, and RabbitMQ's texts may have several.
    Some(SlowConsumerError::Closed(format!("the server closed a {what} ({code}): {}", text.replace('\n', " "))))
}
