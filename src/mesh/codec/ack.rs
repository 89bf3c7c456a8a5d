//! Writes and reads a message's ack mode. The usual ones are a few varints, and any other is a serde value.

use super::value;
use crate::catalog::DurableId;
use crate::mesh::ack::{AckMode, Report};
use crate::message::stored::Claim;
use crate::message::varint::{number, put, start};
use crate::message::{ClientId, Reader};

const ON_REFUSAL: u8 = 0;
const CONFIRM: u8 = 1;
const STREAM: u8 = 2;
const PART: u8 = 3;
const BLOCKING_PART: u8 = 4;
const BLOCKING_NEVER: u8 = 5;
const BLOCKING_CONFIRM: u8 = 6;
const BLOCKING_COMMIT: u8 = 7;
const OTHER: u8 = 8;

#[inline]
pub fn write(mode: &AckMode, out: &mut Vec<u8>) {
    match mode {
        AckMode::OnRefusal(number) => start(out, ON_REFUSAL, &[*number]),
        AckMode::Confirm(number, claim) => {
            start(out, CONFIRM, &[*number]);
            write_claim(claim, out);
        }
        AckMode::Stream => out.push(STREAM),
        AckMode::Part { join, claim, is_blocking } => {
            start(out, if *is_blocking { BLOCKING_PART } else { PART }, &[(*join).into()]);
            write_claim(claim, out);
        }
        AckMode::Blocking { report, queues, mandatory: None } => {
            match report {
                Report::Never => out.push(BLOCKING_NEVER),
                Report::Confirm(number) => start(out, BLOCKING_CONFIRM, &[*number]),
                Report::Commit => out.push(BLOCKING_COMMIT),
            }
            put(out, queues.len() as u64);
            queues.iter().for_each(|queue| out.extend_from_slice(&queue.0.to_le_bytes()));
        }
        _ => {
            out.push(OTHER);
            value::write_short(mode, out);
        }
    }
}

#[inline]
pub fn read(input: &mut Reader<'_>) -> Option<AckMode> {
    Some(match input.u8()? {
        ON_REFUSAL => AckMode::OnRefusal(number(input)?),
        CONFIRM => AckMode::Confirm(number(input)?, read_claim(input)?),
        STREAM => AckMode::Stream,
        kind @ (PART | BLOCKING_PART) => {
            AckMode::Part { join: number(input)?, claim: read_claim(input)?, is_blocking: kind == BLOCKING_PART }
        }
        BLOCKING_NEVER => read_blocking(Report::Never, input)?,
        BLOCKING_CONFIRM => read_blocking(Report::Confirm(number(input)?), input)?,
        BLOCKING_COMMIT => read_blocking(Report::Commit, input)?,
        OTHER => value::read(input)?,
        _ => return None,
    })
}

#[inline]
fn read_blocking(report: Report, input: &mut Reader<'_>) -> Option<AckMode> {
    let len = number::<usize>(input)?.checked_mul(8)?;
    let queues = input.take(len)?.as_chunks().0.iter().map(|&id| DurableId(u64::from_le_bytes(id))).collect();
    Some(AckMode::Blocking { report, queues, mandatory: None })
}

#[inline]
fn write_claim(claim: &Option<Claim>, out: &mut Vec<u8>) {
    let Some(Claim { producer, sequence, floor }) = claim else { return out.push(0) };
    start(out, 1, &[*sequence, *floor]);
    out.extend_from_slice(&producer.0);
}

#[inline]
fn read_claim(input: &mut Reader<'_>) -> Option<Option<Claim>> {
    match input.u8()? {
        0 => Some(None),
        1 => Some(Some(Claim { sequence: number(input)?, floor: number(input)?, producer: ClientId(input.array()?) })),
        _ => None,
    }
}
