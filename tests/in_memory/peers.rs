//! No frames from another node, however wrong, make a node panic or spin.

use crate::peer::Target;

#[test]
fn a_node_outlasts_any_frames_from_its_peers() {
    let seeds = std::env::var("CORECAST_PEER_SEEDS").map_or(60, |count| count.parse().unwrap());
    let (mut with_leader, mut with_log) = (0, 0);
    for seed in 0..seeds {
        let (mut random, mut target) = (fastrand::Rng::with_seed(seed), Target::new(seed % 2 == 0));
        println!("seed {seed}");
        for _ in 0..200 {
            target
                .step(random.u8(..), &Vec::from_iter((0..random.u8(..24)).map(|_| random.u8(..).min(random.u8(..12)))));
        }
        with_leader += u64::from(target.report().has_leader);
        with_log += u64::from(seed % 2 == 1 && target.report().disk_bytes > 0);
    }
    assert!(with_leader > 0 && with_log > 0, "the frames have not got past the decoder");
}
