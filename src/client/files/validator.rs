//! Validates a transfer's chunks, in order, before any of their content is written.

use super::checksum::Checksum;
use super::chunk::{Chunk, Entry, Transfer};
use super::{Flaw, name};

pub struct Validator {
    /// The transfer's description. Its hash is filled in once the last chunk has passed.
    pub transfer: Transfer,
    pub checksum: Checksum,
}

impl Validator {
    pub fn new(offered: &Transfer) -> Result<Self, Flaw> {
        name::check(&offered.name).map_err(|why| Flaw::Name(name::shorten(&offered.name), why))?;
        Ok(Self { transfer: Transfer { sha256: Vec::new(), ..offered.clone() }, checksum: Checksum::default() })
    }

    pub fn has_ended(&self) -> bool {
        !self.transfer.sha256.is_empty()
    }

    pub fn check(&mut self, chunk: &Chunk) -> Result<(), Flaw> {
        let malformed = |why| Flaw::Malformed(chunk.number, why);
        if chunk.data.iter().map(|piece| piece.content.len()).sum::<usize>() != chunk.length as usize {
            return Err(malformed("does not have the length that it gives"));
        }
        for piece in &chunk.data {
            if let Some(entry) = &piece.entry {
                name::check_path(&entry.path).map_err(|why| Flaw::Name(name::shorten(&entry.path), why))?;
                if !self.transfer.is_folder || !may_follow(self.checksum.count.entry.as_ref(), entry) {
                    return Err(malformed("has an entry out of its place"));
                }
                self.checksum.begin(entry.clone());
            }
            let is_in_folder = self.checksum.count.entry.as_ref().map_or(self.transfer.is_folder, |it| it.is_folder);
            if is_in_folder && !piece.content.is_empty() {
                return Err(malformed("has bytes that belong to no file"));
            }
            self.checksum.add(&piece.content);
        }
        let bytes = self.checksum.count.bytes;
        if self.transfer.size.is_some_and(|size| bytes > size || chunk.end && bytes < size) {
            return Err(Flaw::WrongHash);
        }
        if chunk.end {
            let claimed = chunk.transfer().ok_or(malformed("is the last, and has no hash"))?;
            if claimed.size != Some(bytes) || claimed.sha256 != self.checksum.sum(self.transfer.is_folder) {
                return Err(Flaw::WrongHash);
            }
            (self.transfer.size, self.transfer.sha256) = (claimed.size, claimed.sha256.clone());
        }
        Ok(())
    }
}

/// Whether `entry` may follow `previous`. Entries must be sorted and follow their folders, so that no path comes twice
/// and each one's folder exists.
fn may_follow(previous: Option<&Entry>, entry: &Entry) -> bool {
    let names = Vec::from_iter(entry.path.split('/'));
    let before = Vec::from_iter(previous.iter().flat_map(|it| it.path.split('/')));
    let open_folders = &before[..before.len() - usize::from(previous.is_some_and(|it| !it.is_folder))];
    before < names && open_folders.starts_with(&names[..names.len() - 1])
}
