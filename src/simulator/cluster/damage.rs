//! This module owns the ways in which a node's disk is damaged.

use fastrand::Rng;

use super::node::Node;
use crate::log::{BLOCK, Disk, Manifest, Segments, register};
use crate::partition::store::files;
use crate::simulator::disk::FakeDisk;

#[derive(Clone, Copy, Debug)]
pub enum Damage {
    FlippedBit,
    ShortFile,
    Wiped,
}

pub const ALL: [Damage; 3] = [Damage::FlippedBit, Damage::ShortFile, Damage::Wiped];

/// Gives the directory of a node's logs.
pub fn logs_of(disk: &FakeDisk) -> Option<String> {
    disk.list(".").ok()?.into_iter().rfind(|name| name.starts_with("logs-"))
}

pub fn has_whole_manifest(disk: &FakeDisk, shards: usize) -> bool {
    let is_whole = |dir: &str, shard| register::read::<Manifest>(disk, &Segments::manifest_path(dir, shard)).is_ok();
    logs_of(disk).is_some_and(|dir| (0..shards).any(|shard| is_whole(&dir, shard)))
}

/// Chooses a file and an offset among the bytes of a shard's log that its manifest knows to be synced.
///
/// Damage behind those may pass for an unfinished write, as the manual says.
pub fn place_in_log(disk: &FakeDisk, shard: usize, rng: &mut Rng) -> Option<(String, usize)> {
    let dir = logs_of(disk)?;
    let Manifest { start, synced, segment_size: size, .. } =
        register::read(disk, &Segments::manifest_path(&dir, shard)).ok()?;
    // A small group leaves most of its block as padding, so the first bytes of a block are the ones to hit.
    let position = (start < synced).then(|| rng.u64(start..synced))? / BLOCK as u64 * BLOCK as u64 + rng.u64(..80);
    Some((Segments { dir, shard, size }.path(position / size), (position % size) as usize))
}

/// Chooses a place in a log, a manifest, a stream's file or `state`.
pub fn any_place(disk: &FakeDisk, shards: usize, rng: &mut Rng) -> Option<(String, usize)> {
    let (shard, kind) = (rng.usize(..shards), rng.u8(..8));
    let path = match kind {
        0 => "state".into(),
        1 => Segments::manifest_path(&logs_of(disk)?, shard),
        2 | 3 => format!("{}/{}", files::DIR, rng.choice(disk.list(files::DIR).ok()?)?),
        _ => return place_in_log(disk, shard, rng),
    };
    let len = disk.len(&path).ok().filter(|&len| len > 0)?;
    Some((path, rng.usize(..len as usize)))
}

/// Only a flipped bit may be dealt to a node that is running.
pub fn deal(node: &mut Node, damage: Damage, place: Option<(String, usize)>, rng: &mut Rng) {
    let place = place.filter(|(path, offset)| node.disk.len(path).is_ok_and(|len| *offset < len as usize));
    match (damage, place) {
        (Damage::Wiped, _) => node.disk = FakeDisk::default(),
        (Damage::FlippedBit, Some((path, offset))) => node.disk.state().bytes(&path)[offset] ^= 1 << rng.u8(..8),
        (Damage::ShortFile, Some((path, offset))) => {
            // The fake disk cannot take back a write to bytes that are gone.
            node.disk.sync(&path).unwrap();
            node.disk.state().bytes(&path).truncate(offset - offset % BLOCK);
        }
        (_, None) => {}
    }
}
