//! Sends REFUSED, which turns down one frame and leaves the connection open.

use crate::protocol::conversation::Call;
use crate::wire::native::{BrokerFrame, ErrorCode, Refusal};

#[cold]
pub fn refuse(call: &mut Call<'_>, what: Refusal, code: ErrorCode, text: impl ToString) {
    call.reply(|out| BrokerFrame::Refused { what, code, text: &text.to_string() }.encode(out));
}
