//! The streams' files of all the shards together. They are in one directory, and each belongs to the shard whose log
//! names it. What a file holds is left to `store::files`.

use std::collections::BTreeSet;

use super::Scanned;
use crate::log::{Damage, Disk, DiskError};
use crate::partition::store::files::{DIR, path_of, recover};
use crate::partition::store::streams::FileId;
use crate::partition::store::{Record, Store};

/// Reads the files' summaries, and deletes the files that a crash has left behind. The logs must have been synced.
pub fn open(disk: &dyn Disk, stores: &mut [Store]) -> Result<(), DiskError> {
    stores.iter_mut().for_each(|store| recover::open(disk, &mut store.streams));
    unused(disk, stores.iter())?.into_iter().try_for_each(|id| disk.attempt("remove", &path_of(id), Disk::remove))
}

/// Lists the files on the disk that no stream has.
pub fn unused<'a>(disk: &dyn Disk, stores: impl Iterator<Item = &'a Store>) -> Result<Vec<FileId>, DiskError> {
    let used = BTreeSet::from_iter(stores.flat_map(|store| store.streams.files()).map(|file| file.id));
    Ok(recover::list(disk)?.into_iter().filter(|id| !used.contains(id)).collect())
}

/// Reads a store's files through. Gives their damage, and takes the messages that it has cost out of the store.
pub fn verify(disk: &dyn Disk, store: &mut Store) -> Vec<Damage> {
    let damaged =
        store.streams.files().filter_map(|file| Some((file.id, recover::verify(disk, file.id, file.live())?)));
    let (damaged, mut all) = (Vec::from_iter(damaged), Vec::new());
    for (id, (damage, lost)) in damaged {
        store.recover(&Record::Stream(id.stream, lost), None);
        all.push(damage);
    }
    all
}

/// Gives streams the whole files that damage to their logs has made them forget.
pub fn adopt(disk: &dyn Disk, shards: &mut [Scanned<'_>]) -> Result<(), DiskError> {
    // The newest version of a file comes first, and is then in the way of the older ones.
    for id in unused(disk, shards.iter().map(|shard| &shard.store))?.into_iter().rev() {
        let owner = shards.iter().position(|shard| shard.store.streams.get(id.stream).is_some()).unwrap_or(0);
        let store = &mut shards[owner].store;
        let record = recover::adopt(disk, id, store.streams.get(id.stream).map(|stream| &stream.messages));
        record.into_iter().for_each(|record| store.recover(&Record::Stream(id.stream, record), None));
    }
    Ok(())
}

/// Moves files in with the logs that a repair has left, or the next start would delete them.
pub fn set_aside(disk: &dyn Disk, ids: &[FileId], dir: &str) -> Result<(), DiskError> {
    let mut paths = ids.iter().map(|&id| path_of(id));
    paths.try_for_each(|path| disk.attempt("move", &path, |disk, path| disk.rename(path, &path.replacen(DIR, dir, 1))))
}
