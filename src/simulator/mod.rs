//! The simulator owns the tests that run the real broker, log and client in one thread, over a network and a disk that
//! fail. A seed decides everything that happens, so any failure can be repeated.
//!
//! | scenario | checks |
//! | --- | --- |
//! | `world` | that nothing acknowledged is lost, repeated or reordered, and with `replay` that each log gives its state |
//! | `order` | that each connection's plain messages keep their order across families |
//! | `streams` | that streams and their consumers lose nothing acknowledged, and use no sequence number twice |
//! | `filing` | that a stream with files answers every request as one without does |
//! | `jobs` | that nothing scheduled or retried comes early, none fires twice, and a key is with one worker at a time |
//! | `cluster` | that whole clusters keep those guarantees through faults of nodes, disks, clocks and the network |
//! | `amqp::races` | that no race of AMQP methods panics, hangs or leaks |
//!
//! `CORECAST_SEEDS=17` repeats one seed, and `CORECAST_SEEDS=0-9999` tries a range.

mod amqp;
mod calm;
mod checkpoint;
mod clock;
mod cluster;
mod damage;
mod disk;
mod filing;
mod jobs;
mod order;
mod peer;
mod publisher;
mod replay;
mod server;
mod shard;
mod streams;
mod subscriber;
mod wire;
mod world;

use std::panic::catch_unwind;

use crate::sabotage::{ACTIVE, Sabotage};

/// It runs one seed, and gives the last state of its random numbers, which nearly any difference in the run changes.
type Scenario = fn(u64) -> u64;

/// How many seeds a scenario tries by default.
const DEFAULT_SEEDS: u64 = 30;
/// The later seeds that have found a fault.
const KEPT_SEEDS: [u64; 5] = [183, 551, 2919, 3223, 6086];

fn seeds() -> Vec<u64> {
    let Ok(text) = std::env::var("CORECAST_SEEDS") else { return (0..DEFAULT_SEEDS).chain(KEPT_SEEDS).collect() };
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    (first.parse().unwrap()..=last.parse().unwrap()).collect()
}

/// Gives the text of the panic, if the scenario fails with this seed.
fn failure(scenario: Scenario, seed: u64) -> Option<String> {
    let panic = catch_unwind(|| scenario(seed)).err()?;
    Some(
        panic
            .downcast_ref::<String>()
            .cloned()
            .or(panic.downcast_ref::<&str>().map(|&it| it.into()))
            .unwrap_or_default(),
    )
}

fn assert_passes(scenario: Scenario) {
    assert_passes_with(scenario, seeds().into_iter());
}

fn assert_passes_with(scenario: Scenario, seeds: impl Iterator<Item = u64>) {
    let describe = |seed| failure(scenario, seed).inspect(|text| println!("seed {seed} fails: {text}")).map(|_| seed);
    let failed = Vec::from_iter(seeds.filter_map(describe).take(20));
    assert!(failed.is_empty(), "repeat one with CORECAST_SEEDS=N: {failed:?}");
}

/// Whether a planted fault makes some seed fail with this `text`, and that seed passes without the fault.
fn is_caught(scenario: Scenario, sabotage: Sabotage, text: &str) -> bool {
    ACTIVE.set(Some(sabotage));
    let seed = (0..100).find(|&seed| failure(scenario, seed).is_some_and(|failure| failure.contains(text)));
    ACTIVE.set(None);
    seed.is_some_and(|seed| failure(scenario, seed).is_none())
}

#[test]
fn nothing_acknowledged_is_lost_repeated_or_reordered() {
    assert_passes(world::run);
}

#[test]
fn plain_messages_keep_their_publishers_order_across_families() {
    assert_passes(order::run);
}

#[test]
fn streams_lose_nothing_and_use_no_number_twice() {
    assert_passes(streams::run);
}

#[test]
fn no_client_can_tell_a_streams_files_from_its_log() {
    // A run takes two brokers, so by default only every third seed is tried.
    assert_passes_with(
        filing::run,
        seeds().into_iter().step_by(if std::env::var("CORECAST_SEEDS").is_ok() { 1 } else { 3 }),
    );
}

#[test]
fn no_job_comes_early_or_twice_or_out_of_its_keys_order() {
    let count = if std::env::var("CORECAST_SEEDS").is_ok() { usize::MAX } else { 8 };
    assert_passes_with(jobs::run, seeds().into_iter().take(count));
}

#[test]
fn a_failover_makes_no_job_come_early_or_twice_or_out_of_its_keys_order() {
    let count = if std::env::var("CORECAST_SEEDS").is_ok() { usize::MAX } else { 1 };
    assert_passes_with(cluster::jobs, seeds().into_iter().take(count));
}

#[test]
fn a_firing_that_leaves_its_scheduled_message_is_caught() {
    assert!(is_caught(jobs::run, Sabotage::FireWithoutRemoval, "stored twice"));
}

#[test]
fn a_back_off_that_is_not_logged_is_caught() {
    assert!(is_caught(jobs::run, Sabotage::BackOffWithoutRecord, "a retry has come early"));
}

#[test]
fn a_recovery_that_ignores_order_keys_is_caught() {
    assert!(is_caught(jobs::run, Sabotage::RecoverWithoutOrderKeys, "has overtaken"));
}

#[test]
fn no_race_of_amqp_methods_panics_hangs_or_leaks() {
    assert_passes(amqp::races::run);
}

#[test]
fn a_cluster_loses_nothing_acknowledged_and_repeats_nothing() {
    // A run takes three or five brokers, so by default only a few seeds are tried. Seed 2 founds with a stream's files.
    let count = if std::env::var("CORECAST_SEEDS").is_ok() { usize::MAX } else { 5 };
    assert_passes_with(cluster::run, seeds().into_iter().take(count));
}

#[test]
fn a_clusters_run_depends_only_on_its_seed() {
    assert_eq!(cluster::run(0), cluster::run(0));
}

#[test]
fn a_rolling_restart_growth_and_removals_leave_other_nodes_clients_alone() {
    let count = if std::env::var("CORECAST_SEEDS").is_ok() { usize::MAX } else { 1 };
    assert_passes_with(cluster::maintenance, seeds().into_iter().take(count));
}

#[test]
#[ignore = "one seed takes minutes without optimisation"]
fn nine_nodes_with_64_partitions_lose_nothing() {
    assert_passes(cluster::large);
}

#[test]
fn a_cluster_outlasts_a_power_cut_on_all_its_nodes() {
    assert_passes_with(cluster::power_cut_on_all, 0..2);
    assert!(is_caught(cluster::power_cut_on_all, Sabotage::SkipSync, ""));
}

#[test]
fn a_cluster_can_do_without_its_founder_once_it_serves() {
    assert_passes_with(cluster::lost_founder, 0..3);
}

#[test]
fn a_minority_with_a_flipped_bit_a_short_file_or_no_data_elects_nobody_who_lacks_a_message() {
    assert_passes_with(cluster::damaged_minority, 0..3);
    assert!(is_caught(cluster::damaged_minority, Sabotage::ReuseReplicaId, "have committed different entries"));
}

#[test]
fn a_leader_that_does_not_know_of_its_successor_confirms_nothing() {
    assert_passes_with(cluster::deposed_leader, 0..1);
    assert!(is_caught(cluster::deposed_leader, Sabotage::FlushWithoutLeadCheck, "twice"));
}

#[test]
fn an_answer_before_the_majority_is_caught() {
    assert!(is_caught(
        cluster::isolated_leader,
        Sabotage::AnswerBeforeMajority,
        "gave up waiting until all is delivered"
    ));
}

#[test]
fn a_release_before_its_commit_is_caught() {
    assert!(is_caught(cluster::isolated_leader, Sabotage::ReleaseBeforeCommit, "that no committed entry has released"));
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for (index, scenario) in
        [world::run as Scenario, order::run, streams::run, amqp::races::run].into_iter().enumerate()
    {
        let differing =
            Vec::from_iter(seeds().into_iter().step_by(13).filter(|&seed| scenario(seed) != scenario(seed)));
        assert!(differing.is_empty(), "scenario {index} depends on more than these seeds: {differing:?}");
    }
}

#[test]
fn a_skipped_sync_is_caught() {
    assert!(is_caught(world::run, Sabotage::SkipSync, "is damaged"));
    assert!(is_caught(streams::run, Sabotage::SkipSync, ""));
}

#[test]
fn a_high_water_mark_is_caught() {
    assert!(is_caught(world::run, Sabotage::DedupeByHighWaterMark, "gave up waiting"));
}

#[test]
fn a_segment_reclaimed_out_of_order_is_caught() {
    assert!(is_caught(world::run, Sabotage::ReclaimOutOfOrder, ""));
}

#[test]
fn skipped_reordering_is_caught() {
    assert!(is_caught(order::run, Sabotage::SkipReorder, "was overtaken"));
    assert!(is_caught(world::run, Sabotage::SkipReorder, "was overtaken"));
}

#[test]
fn a_change_that_is_not_logged_is_caught() {
    assert!(is_caught(world::run, Sabotage::ForgetWithoutRecord, "the replay differs in its last values"));
}
