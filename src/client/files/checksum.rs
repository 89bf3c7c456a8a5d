//! Computes a transfer's size and hash as its bytes pass. Both ends do so, and the receiver compares the results.

use ring::digest::{Context, SHA256};

use super::chunk::Entry;

/// The part of a [`Checksum`] that can be saved, which is all but the hash of the present file.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Count {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    /// The present entry, if the transfer is a folder.
    #[prost(message, optional, tag = "2")]
    pub entry: Option<Entry>,
    #[prost(uint64, tag = "3")]
    pub file_bytes: u64,
    /// The chained hash of the entries before the present one.
    #[prost(bytes = "vec", tag = "4")]
    chain: Vec<u8>,
}

pub struct Checksum {
    pub count: Count,
    /// The hash of the present file so far.
    pub hash: Context,
}

impl Default for Checksum {
    fn default() -> Self {
        Self::from(Count { chain: vec![0; SHA256.output_len()], ..Count::default() })
    }
}

impl From<Count> for Checksum {
    fn from(count: Count) -> Self {
        Self { count, hash: Context::new(&SHA256) }
    }
}

impl Checksum {
    pub fn begin(&mut self, entry: Entry) {
        *self = Count { chain: self.sum(true), entry: Some(entry), file_bytes: 0, bytes: self.count.bytes }.into();
    }

    pub fn add(&mut self, content: &[u8]) {
        self.hash.update(content);
        self.count.bytes += content.len() as u64;
        self.count.file_bytes += content.len() as u64;
    }

    /// Whether both have had the same entries and bytes, as far as a [`Count`] can tell.
    pub fn matches(&self, other: &Count) -> bool {
        let place = |count: &Count| (count.bytes, count.file_bytes, count.entry.as_ref().map(|it| it.path.clone()));
        self.count.chain == other.chain && place(&self.count) == place(other)
    }

    /// The transfer's hash, if it ends here.
    pub fn sum(&self, is_folder: bool) -> Vec<u8> {
        let file = self.hash.clone().finish();
        match &self.count.entry {
            _ if !is_folder => file.as_ref().into(),
            None => self.count.chain.clone(),
            Some(Entry { path, is_folder, .. }) => {
                let link = [&self.count.chain, &[u8::from(*is_folder)][..], file.as_ref(), path.as_bytes()].concat();
                ring::digest::digest(&SHA256, &link).as_ref().into()
            }
        }
    }
}
