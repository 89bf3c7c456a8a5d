//! Lets a sender resume after it was killed, by keeping a state file for each unfinished transfer.
//!
//! The files are never synced. A stale one only makes the sender repeat chunks, which the receiver drops.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use ring::digest::{SHA256, digest};

use super::TransferId;
use super::state_file::StateFile;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Sending {
    #[prost(bytes = "vec", tag = "1")]
    id: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub chunk_size: u32,
    /// The source's fingerprint when the transfer began.
    #[prost(bytes = "vec", tag = "3")]
    pub fingerprint: Vec<u8>,
    /// The time at which the first chunk may expire, in milliseconds since 1970.
    #[prost(uint64, tag = "4")]
    expires: u64,
    /// The broker has stored all the chunks below this number. `bytes` is the size of their content.
    #[prost(uint64, tag = "5")]
    pub stored: u64,
    #[prost(uint64, tag = "6")]
    pub bytes: u64,
}

impl Sending {
    pub fn new(chunk_size: usize, fingerprint: Vec<u8>, ttl: Duration) -> Self {
        let (id, expires) = (TransferId::random().0.into(), since_1970(ttl));
        Self { id, chunk_size: chunk_size as u32, fingerprint, expires, stored: 0, bytes: 0 }
    }

    pub fn id(&self) -> TransferId {
        TransferId(self.id[..].try_into().unwrap_or_default())
    }

    fn has_expired(&self) -> bool {
        self.expires <= since_1970(Duration::ZERO)
    }
}

fn since_1970(from_now: Duration) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_add(from_now).as_millis().try_into().unwrap_or(u64::MAX)
}

/// Locks a state file for the transfer that `what` describes, and returns it with what an earlier run has left in it.
pub fn open(folder: &Path, what: &str) -> io::Result<(StateFile, Option<Sending>)> {
    remove_expired(folder)?;
    let hash = digest(&SHA256, what.as_bytes());
    let key = TransferId(*hash.as_ref().first_chunk().expect("a hash is longer than an ID"));
    // Processes that send the same file at the same time each get a state file, and a transfer, of their own.
    for sender in 0_u32.. {
        if let Some(taken) = StateFile::take(&folder.join(format!("{key}-{sender}.sending")))? {
            return Ok(taken);
        }
    }
    unreachable!("there are fewer processes than numbers")
}

fn remove_expired(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == "sending")
            && StateFile::peek(&path).is_some_and(|it: Sending| it.has_expired())
            && let Some((state_file, _)) = StateFile::take::<Sending>(&path)?
        {
            state_file.remove()?;
        }
    }
    Ok(())
}
