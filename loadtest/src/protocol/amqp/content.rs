//! A message: a method frame, a header frame that gives its size, and as many body frames as that takes.

use anyhow::{Result, bail, ensure};

use super::CHANNEL;
use super::field::{Fields, RESERVED, short_string};
use super::frame::{BODY, Frame, HEAD_SIZE, HEADER, MAX_BODY, method, method_frame, put_frame};
use crate::protocol::Template;

/// A header starts with the class `basic`, and a weight that is always 0.
pub const HEADER_START: &[u8] = &[0, 60, 0, 0];
/// The flags of a header whose only property is the delivery mode.
const HAS_DELIVERY_MODE: &[u8] = &[0x10, 0];
const MALFORMED: &str = "the server sent a malformed message";

/// The frames that publish `size` zeros.
pub fn template(exchange: &str, key: &str, size: usize, is_persistent: bool) -> Template {
    let arguments = [RESERVED, &short_string(exchange), &short_string(key), &[0]];
    let mut frame = method_frame(CHANNEL, method::BASIC_PUBLISH, &arguments);
    // Only the flags and the frame's end follow the key.
    let subject_at = frame.len() - 2 - key.len();

    let mode = if is_persistent { 2 } else { 1 };
    put_frame(HEADER, CHANNEL, &[HEADER_START, &(size as u64).to_be_bytes(), HAS_DELIVERY_MODE, &[mode]], &mut frame);
    let payload_at = frame.len() + HEAD_SIZE;
    vec![0; size].chunks(MAX_BODY).for_each(|part| put_frame(BODY, CHANNEL, &[part], &mut frame));
    Template { frame, subject_at, payload_at }
}

pub struct Delivery<'a> {
    arguments: &'a [u8],
    /// The payload, of which only the start and the length are checked. Where there are several body frames, their
    /// framing is left in it, to spare a copy.
    pub payload: &'a [u8],
}

impl<'a> Delivery<'a> {
    /// Takes the next frames, if they are a whole and well-formed delivery.
    #[inline(always)]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let mut rest = *input;
        let (method::BASIC_DELIVER, arguments) = Frame::take(&mut rest)?.method()? else { return None };
        let size = payload_size(Frame::take(&mut rest)?)?;
        let payload = if size == 0 { &[] } else { rest.get(HEAD_SIZE..)?.get(..size)? };
        let mut missing = size;
        while missing > 0 {
            missing = missing_after(Frame::take(&mut rest)?, missing)?;
        }
        *input = rest;
        Some(Self { arguments, payload })
    }

    /// Returns the tag by which the delivery is acknowledged.
    #[inline]
    pub fn tag(&self) -> Option<u64> {
        let mut fields = Fields(self.arguments);
        fields.short_string()?;
        fields.bytes().map(u64::from_be_bytes)
    }
}

/// Makes sure that `content`, which follows the method of a delivery that could not be taken, only lacks its end.
pub fn check_unfinished(mut content: &[u8]) -> Result<()> {
    let mut missing = None;
    while let Some(frame) = Frame::take_checked(&mut content)? {
        missing = missing.map_or_else(|| payload_size(frame), |missing| missing_after(frame, missing));
        ensure!(missing.is_some(), MALFORMED);
        if missing == Some(0) {
            bail!("a message came that was not asked for");
        }
    }
    Ok(())
}

#[inline(always)]
fn payload_size(header: Frame) -> Option<usize> {
    let size = header.body.get(HEADER_START.len()..)?.first_chunk().filter(|_| header.kind == HEADER)?;
    u64::from_be_bytes(*size).try_into().ok()
}

#[inline(always)]
fn missing_after(part: Frame, missing: usize) -> Option<usize> {
    missing.checked_sub(part.body.len()).filter(|_| part.kind == BODY)
}
