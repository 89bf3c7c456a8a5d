//! Scans a log at start, and tells a torn write from damage. The caller interprets the records that are found.
//!
//! The log ends at the first group that is not whole. If the manifest or a later group says that this one was synced,
//! it is damage. Otherwise it was never acknowledged, and is cut off.

use std::collections::BTreeMap;
use std::thread;

use tracing::warn;

use super::blocks::{BLOCK, round_down};
use super::disk::{Damage, Disk, DiskError};
use super::format::{self, ENTRY_HEAD, GROUP_HEAD, Group, Place, RECORD_HEAD};
use super::scanner::{Scanner, SegmentFiles};
use super::segments::{Manifest, Segments};

/// In damaged bytes, only records up to this size are searched for, since each attempt costs a CRC of that size.
const SEARCHED_RECORD: usize = 64 * 1024;
/// How far past damage to search for records. No group is larger, except by one large record.
const SEARCHED_BYTES: u64 = 2 * 1024 * 1024;

/// Something that a scan has found, for its visitor.
pub enum Found<'a> {
    Group(u64),
    /// A group of a replicated log, with all its bytes. It comes ahead of its records.
    Entry(Group, &'a [u8]),
    Record(Place, &'a [u8]),
    /// Bytes that were synced are damaged. Unless the visitor fails, the scan goes on with the records that are whole.
    Damage(Damage),
}

/// Where a log was found to end.
pub struct Ending {
    pub position: u64,
    pub manifest: Manifest,
    /// Everything before this position is known to have been synced.
    synced: u64,
    /// The positions of the groups that were never synced.
    pub torn: Vec<u64>,
}

/// A log's files while they are being recovered, before the log is in use.
pub struct Recovery<'a> {
    disk: &'a dyn Disk,
    pub segments: Segments,
    pub manifest: Manifest,
    lengths: BTreeMap<u64, u64>,
}

type Visit<'v> = dyn FnMut(Found<'_>) -> Result<(), DiskError> + 'v;

impl<'a> Recovery<'a> {
    pub fn new(disk: &'a dyn Disk, dir: &str, shard: usize, manifest: Manifest) -> Result<Self, DiskError> {
        let segments = Segments { dir: dir.into(), shard, size: manifest.segment_size };
        let length = |number| Ok((number, disk.attempt("read", &segments.path(number), Disk::len)?));
        let lengths = segments.list(disk)?.into_iter().map(length).collect::<Result<_, DiskError>>()?;
        Ok(Self { disk, segments, manifest, lengths })
    }

    /// Reconstructs a lost manifest from the segments themselves. Returns `None` if they hold no group.
    pub fn without_manifest(disk: &'a dyn Disk, dir: &str, shard: usize) -> Result<Option<Self>, DiskError> {
        let mut recovery = Self::new(disk, dir, shard, Manifest::EMPTY)?;
        let size = recovery.lengths.values().fold(BLOCK as u64, |size, len| size.max(len.next_power_of_two()));
        recovery.segments.size = size;
        let end = recovery.files_end();
        let first = recovery.with_scanner(|scanner| recovery.next_head(scanner, 0, |_| true))?;
        Ok(first.map(|Group { salt, position: start, .. }| Self {
            manifest: Manifest { salt, segment_size: size, start, synced: start, end, replica: None },
            ..recovery
        }))
    }

    /// Shows `visit` everything that the log holds, in order, and changes no file.
    pub fn scan(&self, visit: &mut Visit<'_>) -> Result<Ending, DiskError> {
        self.with_scanner(|scanner| {
            let (mut position, mut known, mut heads) = (self.manifest.start, self.manifest.start, None);
            let cut = self.manifest.replica.and_then(|replica| replica.cut);
            loop {
                while cut != Some(position)
                    && let Some(group) = self.read_group(scanner, position, visit)?
                {
                    (position, known) = (group.next(), group.synced);
                }
                let heads = match &mut heads {
                    Some(heads) => heads,
                    None => heads.insert(self.heads_from(scanner, position)?),
                };
                heads.retain(|head| head.position >= position);
                // The groups behind a cut no longer count, whatever they say.
                let counting = if cut == Some(position) { &[] } else { &heads[..] };
                let synced = counting.iter().map(|head| head.synced).fold(self.manifest.synced, u64::max);
                let fault = self.fault_at(position, counting.first());
                if synced <= position && fault.is_none() {
                    let torn = heads.iter().map(|head| head.position).collect();
                    return Ok(Ending { position, manifest: self.manifest, synced: synced.max(known), torn });
                }
                let next = heads.iter().map(|head| head.position).find(|&next| next > position);
                let next = next.unwrap_or(synced.max(self.files_end()).max(self.manifest.end));
                let damage = fault.unwrap_or_else(|| self.segments.damage(self.disk, position, "is damaged"));
                self.salvage(scanner, position, next, damage, visit)?;
                if heads.iter().all(|head| head.position < next) {
                    return Ok(Ending { position: next, manifest: self.manifest, synced, torn: vec![] });
                }
                position = next;
            }
        })
    }

    /// Makes a log that was scanned without damage ready for writing: syncs what was found, and erases torn groups.
    pub fn prepare_for_writes(&mut self, ending: &mut Ending) -> Result<(), DiskError> {
        let Self { disk, segments, .. } = &*self;
        // After kill -9, the last writes may be whole only in the page cache.
        segments.sync(*disk, ending.synced..ending.position)?;
        segments.erase_heads(*disk, &ending.torn)?;
        ending.manifest.replica.iter_mut().for_each(|replica| replica.cut = None);
        if !ending.torn.is_empty() {
            let Damage { path, what } = segments.damage(*disk, ending.position, "ends in an unfinished write");
            warn!("{path} {what}, which was never acknowledged and is cut off");
        }
        // Empty segments that have lost their length or their name are allocated again, here or by the next resize.
        if let Some(short) = self.missing_from(ending.position) {
            ending.manifest.end = ending.position.max(short - short % segments.size).next_multiple_of(segments.size);
            if short < ending.manifest.end {
                let path = segments.path(short / segments.size);
                disk.attempt("extend", &path, |disk, path| disk.allocate(path, segments.size))?;
                disk.attempt("sync", &path, Disk::sync)?;
            }
        }
        ending.manifest.synced = ending.position;
        // Saving also syncs the manifest that was read, which must be durable before files are renamed or removed on
        // its word.
        segments.save(*disk, &ending.manifest)?;
        self.reuse_leftover_segments(&mut ending.manifest)?;
        *self = Self::new(*disk, &segments.dir, segments.shard, ending.manifest)?;
        Ok(())
    }

    /// Adds the segment files that a crash has left outside the manifest to the log's end. On a full disk they are the
    /// log's reserve, and could not be allocated again if they were removed.
    fn reuse_leftover_segments(&self, manifest: &mut Manifest) -> Result<(), DiskError> {
        let (disk, segments, old_end) = (self.disk, &self.segments, manifest.end);
        let (after, before) =
            (self.lengths.range(old_end / segments.size..), self.lengths.range(..manifest.start / segments.size));
        for (&number, &len) in after.chain(before) {
            let (path, next) = (segments.path(number), segments.path(manifest.end / segments.size));
            if len != segments.size || disk.allocate(&path, len).is_err() {
                disk.attempt("remove", &path, Disk::remove)?;
                continue;
            }
            disk.attempt("sync", &path, Disk::sync)?;
            disk.attempt("rename", &path, |disk, path| disk.rename(path, &next))?;
            manifest.end += segments.size;
        }
        if manifest.end > old_end {
            disk.attempt("sync", &segments.dir, Disk::sync_dir)?;
            segments.save(disk, manifest)?;
        }
        Ok(())
    }

    fn with_scanner<T>(&self, read: impl FnOnce(&mut Scanner<'_, '_>) -> T) -> T {
        let files = SegmentFiles { disk: self.disk, segments: &self.segments, lengths: &self.lengths };
        thread::scope(|scope| read(&mut Scanner::new(files, scope)))
    }

    fn files_end(&self) -> u64 {
        self.lengths.last_key_value().map_or(0, |(number, _)| (number + 1) * self.segments.size)
    }

    /// The first position that no file holds though the manifest names it, from the segment of `position` on.
    fn missing_from(&self, position: u64) -> Option<u64> {
        let size = self.segments.size;
        (position / size..self.manifest.end / size).find_map(|number| {
            let len = round_down(self.lengths.get(&number).copied().unwrap_or(0));
            (len < size).then_some(number * size + len)
        })
    }

    /// Describes a fault in the files, at the position where the log seems to end, that no power cut could have caused.
    fn fault_at(&self, position: u64, head: Option<&Group>) -> Option<Damage> {
        let reach = head.filter(|head| head.position == position).map_or(position + 1, Group::end);
        if let Some(missing) = self.missing_from(position).filter(|&missing| missing < reach) {
            let number = missing / self.segments.size;
            return Some(match self.lengths.contains_key(&number) {
                true => self.segments.damage(self.disk, missing, "is cut short"),
                false => self.disk.damage(&self.segments.path(number), "is missing"),
            });
        }
        let manifest = Segments::manifest_path(&self.segments.dir, self.segments.shard);
        (position > self.manifest.end.max(self.manifest.start))
            .then(|| self.disk.damage(&manifest, "is older than its segments"))
    }

    /// Visits the group at `position` if it is whole.
    fn read_group(
        &self,
        scanner: &mut Scanner<'_, '_>,
        position: u64,
        visit: &mut Visit<'_>,
    ) -> Result<Option<Group>, DiskError> {
        let salt = self.manifest.salt;
        let head = Group::decode(scanner.get(position..position + ENTRY_HEAD as u64)?, position);
        let Some(group) = head.filter(|group| group.salt == salt) else { return Ok(None) };
        let bytes = scanner.get(position..group.end())?;
        if !group.is_whole(bytes) {
            return Ok(None);
        }
        visit(Found::Group(position))?;
        if group.entry.is_some() {
            visit(Found::Entry(group, bytes))?;
        }
        if !group.holds_members() {
            group.records(bytes).try_for_each(|(place, body)| visit(Found::Record(place, body)))?;
        }
        Ok(Some(group))
    }

    fn next_head(
        &self,
        scanner: &mut Scanner<'_, '_>,
        from: u64,
        is_wanted: impl Fn(&Group) -> bool,
    ) -> Result<Option<Group>, DiskError> {
        let size = self.segments.size;
        for (number, &len) in self.lengths.range(from / size..) {
            for position in (from.max(number * size)..number * size + len.min(size)).step_by(BLOCK) {
                let head = Group::decode(scanner.get(position..position + ENTRY_HEAD as u64)?, position);
                if let Some(head) = head.filter(&is_wanted) {
                    return Ok(Some(head));
                }
            }
        }
        Ok(None)
    }

    fn heads_from(&self, scanner: &mut Scanner<'_, '_>, mut from: u64) -> Result<Vec<Group>, DiskError> {
        let mut heads = Vec::new();
        while let Some(head) = self.next_head(scanner, from, |head| head.salt == self.manifest.salt)? {
            heads.push(head);
            from = head.position + BLOCK as u64;
        }
        Ok(heads)
    }

    /// Reports the damage between two groups, and visits the whole records there.
    fn salvage(
        &self,
        scanner: &mut Scanner<'_, '_>,
        from: u64,
        to: u64,
        mut damage: Damage,
        visit: &mut Visit<'_>,
    ) -> Result<(), DiskError> {
        let bytes = scanner.get(from..to.min(from + SEARCHED_BYTES).max(from + BLOCK as u64))?;
        let first = if self.manifest.replica.is_some() { ENTRY_HEAD } else { GROUP_HEAD };
        let head = Group::decode(bytes, from);
        let (mut at, mut whole, mut first_bad) = (head.map_or(first, |head| head.head_len()), Vec::new(), None);
        while let Some(size) = format::record_size(&bytes[at..]) {
            let is_worth_trying = first_bad.is_none() || size <= SEARCHED_RECORD;
            if is_worth_trying && format::open_record(self.manifest.salt, from + at as u64, &bytes[at..]).is_some() {
                whole.push(Place { position: from + at as u64, size: size as u32 });
                at += size;
            } else {
                first_bad.get_or_insert(from + at as u64);
                at += 1;
            }
        }
        if let Some(position) = first_bad.filter(|_| head.is_some() && damage.what.starts_with("is damaged")) {
            damage = self.segments.damage(self.disk, position, "has a damaged record");
        }
        let saved: u64 = whole.iter().map(|place| u64::from(place.size)).sum();
        damage.what += &format!(", which costs up to {} bytes of the log", (to - from).saturating_sub(saved));
        visit(Found::Damage(damage))?;
        for place in whole {
            // The record's segment may have no whole group, so the record stands in for one.
            visit(Found::Group(place.position))?;
            visit(Found::Record(place, &bytes[(place.position - from) as usize..][RECORD_HEAD..place.size as usize]))?;
        }
        Ok(())
    }
}
