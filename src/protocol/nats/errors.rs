//! Sends the -ERR that refuses a command or ends the connection. Permissions violations are left to `encoder`.

use std::fmt::Display;

use crate::protocol::conversation::{Call, Close, Stop};
use crate::wire::native::CloseReason;
use crate::wire::nats::{PARSER_ERROR, put_error};

/// Refuses a command with a bad subject. Clients compare the whole of this text, so only the log gets the cause.
#[cold]
pub fn refuse_subject(call: &mut Call<'_>, nats_text: &str, why: impl Display) {
    call.broker.log_refusal(&why);
    call.reply(|out| put_error(nats_text, out));
}

/// Ends the connection. The client gets nats-server's exact text, and the log gets the cause.
#[cold]
pub fn fail(call: &mut Call<'_>, is_connected: bool, nats_text: &str, why: impl Display) -> Stop {
    // A connected client never reconnects after a parser error's -ERR, so like nats-server this closes without one.
    if nats_text != PARSER_ERROR || !is_connected {
        call.reply(|out| put_error(nats_text, out));
    }
    Close::new(CloseReason::PROTOCOL_ERROR, why).into()
}
