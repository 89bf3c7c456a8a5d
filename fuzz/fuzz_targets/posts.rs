//! The batches of messages and posts that a broker on another node sends.
#![no_main]

use corecast::mesh::codec::{decode, encode};
use corecast::mesh::{Batch, Item};
use corecast::message::{Message, Notes};

fn encoded(batches: &[Batch]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(batches, &mut bytes);
    bytes
}

fn read(message: Message<'_>) {
    _ = format!("{} {:?} {:?}", message.address(), message.draft(), Notes::of(message));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    Message::from_peer(input).into_iter().for_each(read);
    let Some(batches) = decode(input) else { return };
    let bytes = encoded(&batches);
    assert_eq!(encoded(&decode(&bytes).unwrap()), bytes);
    for mut batch in batches {
        _ = batch.take_answers();
        while !batch.is_empty() {
            let mut front = batch.split_front(100);
            while let Some(item) = front.pop() {
                match item {
                    Item::Copied(_, _, message) => read(*message),
                    Item::Shared(_, _, message) => read(*message.view()),
                    Item::Post(post) => _ = format!("{post:?}"),
                }
            }
        }
    }
});
