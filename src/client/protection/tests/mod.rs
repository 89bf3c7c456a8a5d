//! Tests of the key file, and of the formats of sealed payloads and packs.

mod keys;
mod packs;
mod scrambling;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const KEY: &str = "01020304:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

fn keys() -> Keys {
    KEY.parse().unwrap()
}

/// Reads a test vector from the page that documents it for other implementers.
fn vector(name: &str) -> Vec<u8> {
    let page = include_str!("../../../../docs/protection.md");
    assert!(page.contains(KEY));
    let mut lines = page.lines().skip_while(|line| line.strip_suffix(':') != Some(name)).skip(1).peekable();
    assert!(lines.peek().is_some(), "the page has no vector {name:?}");
    let digits: String = lines.take_while(|line| line.starts_with("  ")).flat_map(str::split_whitespace).collect();
    hex::decode(digits).unwrap()
}

fn nonce() -> [u8; 24] {
    vector("nonce").try_into().unwrap()
}

/// The bytes with each single bit flipped, cut at each length, and with a byte added.
fn alterations(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flipped = (0..bytes.len() * 8).map(|bit| {
        let mut bytes = bytes.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    flipped.chain((0..bytes.len()).map(|len| bytes[..len].to_vec())).chain([[bytes, &[0]].concat()])
}
