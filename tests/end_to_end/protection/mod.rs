//! Scrambling and packing, through the client and the commands.

mod commands;
mod packing;
mod recorder;
mod scrambling;

use corecast::client::{Keys, Message, Opened, Unopened};

use crate::clients::text;

fn new_keys() -> Keys {
    Keys::generate().parse().unwrap()
}

async fn next(subscription: &mut Opened) -> Message {
    subscription.next().await.expect("the subscription lasts").unwrap()
}

async fn next_error(subscription: &mut Opened) -> Unopened {
    subscription.next().await.expect("the subscription lasts").unwrap_err()
}

/// The payloads of the next `count` messages, which are acknowledged.
async fn consume(subscription: &mut Opened, count: usize) -> Vec<String> {
    let mut payloads = Vec::new();
    while payloads.len() < count {
        let message = next(subscription).await;
        subscription.ack(&message);
        payloads.push(text(&message));
    }
    payloads
}

fn holds(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}
