//! The `keygen` command, and the flags for scrambling and packing. The client library does the scrambling and packing.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, ensure};

use crate::address::Address;
use crate::client::{KeyError, Keys, Opened, Publish, Replay, Subscription};

pub fn keygen() -> anyhow::Result<()> {
    writeln!(io::stdout(), "{}", Keys::generate()).context("cannot write to stdout; check where it leads")
}

#[derive(clap::Args)]
pub struct KeyFile {
    /// A file of keys from `corecast keygen`: the first seals what is sent, and one must open all that is received
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

impl KeyFile {
    pub fn load(&self) -> Result<Option<Keys>, KeyError> {
        self.key_file.as_ref().map(Keys::load).transpose()
    }
}

#[derive(clap::Args)]
pub struct SealFlags {
    #[command(flatten)]
    keys: KeyFile,
    /// Send a channel's messages in compressed batches, which `sub --channel` unpacks
    #[arg(long)]
    pack: bool,
}

/// What `pub` does to each message.
pub struct Sealer {
    keys: Option<Keys>,
    pack: bool,
}

impl SealFlags {
    pub fn load(&self) -> Result<Sealer, KeyError> {
        Ok(Sealer { keys: self.keys.load()?, pack: self.pack })
    }
}

impl Sealer {
    /// Checks that the address can be packed, so that a mistake shows without waiting for a broker or for the first
    /// line.
    pub fn check(&self, address: Address<'_>) -> anyhow::Result<()> {
        let is_subject = matches!(address, Address::Subject(_));
        ensure!(!(self.pack && is_subject), "only channels can be packed; add --channel, or leave out --pack");
        Ok(())
    }

    #[inline]
    pub fn apply<'a>(&'a self, mut publish: Publish<'a>) -> Publish<'a> {
        if let Some(keys) = &self.keys {
            publish = publish.scramble(keys);
        }
        if self.pack { publish.pack() } else { publish }
    }
}

#[derive(clap::Args)]
pub struct OpenFlags {
    #[command(flatten)]
    keys: KeyFile,
    /// Open scrambled dead letters, for the subject in their Corecast-Dead-Subject header
    #[arg(long, requires = "key_file")]
    dead_letters: bool,
    /// Print a channel's payloads as they came, without unpacking them
    #[arg(long, conflicts_with = "key_file")]
    raw: bool,
}

impl OpenFlags {
    /// Reads the keys now, so that a mistake in them does not have to wait for a broker.
    pub fn load(&self) -> Result<Opener, KeyError> {
        Ok(Opener { keys: self.keys.load()?, dead_letters: self.dead_letters, raw: self.raw })
    }
}

/// What `sub` and `tail` do to each message.
pub struct Opener {
    keys: Option<Keys>,
    dead_letters: bool,
    raw: bool,
}

impl Opener {
    pub fn open(self, subscription: Subscription) -> Opened {
        let opened = Opened::new(subscription, self.keys, !self.raw);
        if self.dead_letters { opened.dead_letters() } else { opened }
    }

    pub fn apply<'a>(&'a self, mut replay: Replay<'a>) -> Replay<'a> {
        if let Some(keys) = &self.keys {
            replay = replay.unscramble(keys);
        }
        if self.dead_letters { replay.dead_letters() } else { replay }
    }
}
