//! The real broker, log and client state machines in one thread, over a network and a disk that fail, from one seed.
//!
//! `CORECAST_SEEDS=17` replays a seed, and `CORECAST_SEEDS=0-9999` tries those.

mod amqp;
mod clock;
mod damage;
mod disk;
mod peer;
mod publisher;
mod server;
mod subscriber;
mod world;

use std::ops::RangeInclusive;
use std::panic::catch_unwind;

use world::World;

use crate::sabotage::{ACTIVE, Sabotage};

fn seeds() -> RangeInclusive<u64> {
    let text = std::env::var("CORECAST_SEEDS").unwrap_or("0-99".into());
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    first.parse().unwrap()..=last.parse().unwrap()
}

fn fails(seed: u64) -> bool {
    catch_unwind(|| World::new(seed).run()).is_err()
}

#[test]
fn nothing_acknowledged_is_lost_repeated_or_reordered() {
    let failed: Vec<_> = seeds().filter(|&seed| fails(seed)).take(5).collect();
    assert!(failed.is_empty(), "replay one with CORECAST_SEEDS=N: {failed:?}");
}

#[test]
fn no_race_of_amqp_methods_panics_hangs_or_leaks() {
    let failed: Vec<_> = seeds().filter(|&seed| catch_unwind(|| amqp::chaos::run(seed)).is_err()).take(5).collect();
    assert!(failed.is_empty(), "replay one with CORECAST_SEEDS=N: {failed:?}");
}

fn is_caught(sabotage: Sabotage) -> bool {
    ACTIVE.set(Some(sabotage));
    let seed = (0..100).find(|&seed| fails(seed));
    ACTIVE.set(None);
    seed.is_some_and(|seed| !fails(seed))
}

#[test]
fn a_skipped_sync_is_caught() {
    assert!(is_caught(Sabotage::SkipSync));
}

#[test]
fn a_high_water_mark_is_caught() {
    assert!(is_caught(Sabotage::DedupeByHighWaterMark));
}

#[test]
fn a_segment_reclaimed_out_of_order_is_caught() {
    assert!(is_caught(Sabotage::ReclaimOutOfOrder));
}
