//! Cuts a transfer into chunks. The same source always gives the same chunks, which is what lets a sender resume.

use std::mem;

use bytes::Bytes;

use super::TransferId;
use super::checksum::Checksum;
use super::chunk::{Chunk, Entry, PIECE_OVERHEAD, Piece, Transfer};

pub struct Chunker {
    id: TransferId,
    transfer: Transfer,
    chunk_size: usize,
    checksum: Checksum,
    chunk: Chunk,
    /// How much of the chunk size is used by the present chunk's content and entries.
    filled: usize,
}

impl Chunker {
    pub fn new(id: TransferId, transfer: Transfer, chunk_size: usize) -> Self {
        let mut chunk = Chunk::new(id, 0);
        chunk.header.get_or_insert_default().transfer = Some(transfer.clone());
        Self { id, transfer, chunk_size, checksum: Checksum::default(), chunk, filled: 0 }
    }

    /// How many bytes [`Chunker::add`] may be given, which is at least 1.
    pub fn room(&self) -> usize {
        self.chunk_size.saturating_sub(self.filled).max(1)
    }

    /// Starts a folder's next entry. Returns the present chunk if that has no room for the entry.
    pub fn begin(&mut self, entry: Entry) -> Option<Chunk> {
        let size = PIECE_OVERHEAD + entry.path.len();
        let full = (self.filled > 0 && size >= self.room()).then(|| self.take());
        self.filled += size;
        self.checksum.begin(entry.clone());
        self.chunk.data.push(Piece { entry: Some(entry), content: Bytes::new() });
        full
    }

    /// Adds content, which must fill the room or end a file. Returns the chunk if it is full.
    pub fn add(&mut self, content: Bytes) -> Option<Chunk> {
        self.checksum.add(&content);
        self.filled += content.len();
        self.chunk.length += content.len() as u32;
        match self.chunk.data.last_mut() {
            _ if content.is_empty() => return None,
            Some(piece) if piece.content.is_empty() => piece.content = content,
            _ => self.chunk.data.push(Piece { entry: None, content }),
        }
        (self.filled >= self.chunk_size).then(|| self.take())
    }

    pub fn finish(mut self) -> Chunk {
        let (size, sha256) = (Some(self.checksum.count.bytes), self.checksum.sum(self.transfer.is_folder));
        self.chunk.header.get_or_insert_default().transfer = Some(Transfer { size, sha256, ..self.transfer });
        Chunk { end: true, ..self.chunk }
    }

    fn take(&mut self) -> Chunk {
        let next = Chunk::new(self.id, self.chunk.number + 1);
        self.filled = 0;
        mem::replace(&mut self.chunk, next)
    }
}
