//! Writes and reads a message's hop. The usual ones are a few varints, and any other is a serde value.

use super::value;
use crate::catalog::stream::StreamId;
use crate::mesh::Sequence;
use crate::mesh::post::{Hop, Receipt, Transit};
use crate::message::Reader;
use crate::message::stored::MessageId;
use crate::message::varint::{number, put, start};
use crate::placement::ShardId;
use crate::routing::{RequestTag, SubscriptionKey};

const OWNER: u8 = 0;
const OWNER_WITH_ACK: u8 = 1;
const STREAM: u8 = 2;
const LISTENERS: u8 = 3;
const MEMBER: u8 = 4;
const CONSUMER: u8 = 5;
const OTHER: u8 = 6;

/// Writes an entry's first byte, which is `entry` with the kind of the hop in its low bits, and then the hop.
#[inline(always)]
pub fn write(entry: u8, hop: &Hop, out: &mut Vec<u8>) {
    match *hop {
        Hop::Owner { number, sequence } => {
            out.push(entry | OWNER);
            put(out, number);
            put(out, sequence.0);
        }
        Hop::OwnerWithAck { sequence } => start(out, entry | OWNER_WITH_ACK, &[sequence.0]),
        Hop::Stream(id) => start(out, entry | STREAM, &[id.0]),
        Hop::Listeners(transit) => write_transit(entry | LISTENERS, transit, out),
        Hop::Member(key, transit) => {
            write_transit(entry | MEMBER, transit, out);
            put(out, key.0.into());
        }
        Hop::Consumer(key, Receipt { id, deliveries }) => {
            start(out, entry | CONSUMER, &[key.0.into(), deliveries.into()]);
            // Its highest bits are in use, so a varint would be no shorter.
            out.extend_from_slice(&id.0.to_le_bytes());
        }
        _ => {
            out.push(entry | OTHER);
            value::write_short(hop, out);
        }
    }
}

#[inline(always)]
pub fn read(kind: u8, input: &mut Reader<'_>) -> Option<Hop> {
    Some(match kind {
        OWNER => Hop::Owner { number: number(input)?, sequence: Sequence(number(input)?) },
        OWNER_WITH_ACK => Hop::OwnerWithAck { sequence: Sequence(number(input)?) },
        STREAM => Hop::Stream(StreamId(number(input)?)),
        LISTENERS => Hop::Listeners(read_transit(input)?),
        MEMBER => {
            let transit = read_transit(input)?;
            Hop::Member(SubscriptionKey(number(input)?), transit)
        }
        CONSUMER => Hop::Consumer(
            SubscriptionKey(number(input)?),
            Receipt { deliveries: number(input)?, id: MessageId(input.u64()?) },
        ),
        OTHER => value::read(input)?,
        _ => return None,
    })
}

#[inline(always)]
fn write_transit(first: u8, Transit { sequence, home, request }: Transit, out: &mut Vec<u8>) {
    out.extend_from_slice(&[first, home.0]);
    put(out, sequence.0);
    put(out, request.to_bits());
}

#[inline(always)]
fn read_transit(input: &mut Reader<'_>) -> Option<Transit> {
    Some(Transit {
        home: ShardId(input.u8()?),
        sequence: Sequence(number(input)?),
        request: RequestTag::from_bits(number(input)?)?,
    })
}
