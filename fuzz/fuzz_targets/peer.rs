//! What another node of a cluster sends: its greeting, and its frames to a leader or a follower.
#![no_main]

use corecast_fuzz::peer::Target;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    _ = corecast::peering::Greeting::parse(input);
    let mut target = Target::new(input.len() % 2 == 0);
    corecast_fuzz::steps(input).for_each(|(what, bytes)| target.step(what, bytes));
});
