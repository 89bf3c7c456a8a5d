//! The blocking work on streams' files, and its results. No failure here stops the broker, unless it is the log's.

use std::sync::Arc;

use roaring::RoaringBitmap;
use tracing::warn;

use super::format::{DIR, Sizes, path_of};
use super::reader::FileReader;
use super::writer::{FileWriter, Written};
use crate::log::{Blocks, Damage, Disk, DiskError, Lane, RecordReader};
use crate::message::Message;
use crate::partition::store::record::Record;
use crate::partition::store::streams::{Appended, Content, Entry, Expiry, FileId, Layout, Part, SubjectKey, Unread};

pub enum FileJob {
    /// It brings a buffer to read into, and gives that back, since fresh memory would cost as much as the reading.
    Read(Vec<(Unread, Arc<Layout>)>, Blocks),
    Write(Box<Task>),
    Delete(Vec<FileId>),
}

/// A file that is to be written.
pub struct Task {
    pub id: FileId,
    pub sizes: Sizes,
    pub compresses: bool,
    /// About what its messages take.
    pub bytes: u64,
    pub source: Source,
}

pub enum Source {
    Log(RecordReader, Vec<Entry>),
    /// The live messages of the file's version before this one.
    File {
        layout: Arc<Layout>,
        subjects: Box<[SubjectKey]>,
        live: RoaringBitmap,
        expiries: Vec<(u64, Expiry)>,
    },
}

pub enum FileDone {
    Read(Vec<(Unread, Result<Content, Damage>)>, Blocks),
    Written(Box<Written>),
    /// The file has not been written, and nothing is left of it.
    Refused(DiskError),
    /// The same, because the file that it was to be made from is damaged.
    Damaged(FileId, Damage),
    Deleted,
}

/// Why a file has not been written.
enum Failure {
    Writing(DiskError),
    Log(DiskError),
    OldVersion(FileId, Damage),
}

impl FileJob {
    pub fn lane(&self) -> Lane {
        if let Self::Read(..) = self { Lane::Replay } else { Lane::Archive }
    }

    pub fn run(self, disk: &dyn Disk) -> Result<FileDone, DiskError> {
        Ok(match self {
            Self::Read(parts, buffer) => read(FileReader::with_buffer(disk, buffer), &parts),
            Self::Write(task) => {
                let path = path_of(task.id);
                match task.write(disk).inspect_err(|_| _ = disk.remove(&path)) {
                    Ok(written) => FileDone::Written(Box::new(written)),
                    Err(Failure::Writing(error)) => FileDone::Refused(error),
                    Err(Failure::OldVersion(id, damage)) => FileDone::Damaged(id, damage),
                    Err(Failure::Log(error)) => return Err(error),
                }
            }
            Self::Delete(ids) => {
                delete(disk, ids);
                FileDone::Deleted
            }
        })
    }
}

pub(super) fn delete(disk: &dyn Disk, ids: Vec<FileId>) {
    let remove = |path: String| disk.find(&path)?.map_or(Ok(()), |_| disk.attempt("remove", &path, Disk::remove));
    let errors = ids.into_iter().map(path_of).filter_map(|path| remove(path).err()).collect::<Vec<_>>();
    // Without the sync, a power cut could give the files their space back until the next start.
    let error = errors.into_iter().next().or_else(|| disk.attempt("sync", DIR, Disk::sync_dir).err());
    error.into_iter().for_each(|error| warn!("a stream's file stays until the next start: {error}"));
}

fn read(mut reader: FileReader<'_>, parts: &[(Unread, Arc<Layout>)]) -> FileDone {
    let mut contents = Vec::new();
    let extent = |(unread, layout): &(Unread, Arc<Layout>)| layout.extent(unread.part).expect("the file has the part");
    for run in parts
        .chunk_by(|a, b| a.0.file == b.0.file && extent(b).start.checked_sub(extent(a).start) == Some(extent(a).stored))
    {
        if let [first, .., last] = run {
            reader.load_together(first.0.file, extent(first), extent(last));
        }
        for part @ (unread, layout) in run {
            contents.push((
                *unread,
                match unread.part {
                    Part::Section(number) => reader.rows(unread.file, layout, number).map(Content::Rows),
                    Part::Page(_) => reader.part(unread.file, extent(part)).map(Content::Messages),
                },
            ));
        }
    }
    FileDone::Read(contents, reader.into_buffer())
}

impl Task {
    fn write(self, disk: &dyn Disk) -> Result<Written, Failure> {
        let mut writer =
            FileWriter::new(disk, self.id, self.sizes, self.compresses, self.bytes).map_err(Failure::Writing)?;
        match self.source {
            Source::Log(mut reader, entries) => {
                for (index, entry) in entries.iter().enumerate() {
                    let mut places = entries[index..].iter().filter_map(|entry| entry.place());
                    let place = places.next().expect("the messages are in the log");
                    let new = reader.read(disk, place, places, Record::appended).map_err(Failure::Log)?;
                    writer.add(&new, entry.subject).map_err(Failure::Writing)?;
                }
            }
            Source::File { layout, subjects, live, expiries } => {
                let (old, mut reader) = (FileId { version: self.id.version - 1, ..self.id }, FileReader::new(disk));
                let (damaged, mut page) = (|damage| Failure::OldVersion(old, damage), (u32::MAX, Vec::new()));
                for section in layout.sections_with(&live) {
                    for row in reader
                        .rows(old, &layout, section)
                        .map_err(damaged)?
                        .iter()
                        .filter(|it| live.contains(it.offset))
                    {
                        if page.0 != row.page {
                            page = (row.page, reader.part(old, layout.pages[row.page as usize]).map_err(damaged)?);
                        }
                        let (sequence, bytes) =
                            (old.first + u64::from(row.offset), &page.1[row.start as usize..][..row.len as usize]);
                        let expiry =
                            expiries.binary_search_by_key(&sequence, |it| it.0).ok().map(|index| expiries[index].1);
                        let new =
                            Appended { expiry, ..Appended::new(sequence, row.time, row.size, Message::trusted(bytes)) };
                        writer.add(&new, subjects[row.slot as usize]).map_err(Failure::Writing)?;
                    }
                }
            }
        }
        writer.finish().map_err(Failure::Writing)
    }
}
