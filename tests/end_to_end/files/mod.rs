//! `send-file`, `recv-file` and the library beneath them.

mod bad_input;
mod interruptions;
mod transfers;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::harness::{Broker, PATIENCE, shard_counts};
use crate::http::Api;
use crate::tool::Tool;

const CHUNK: usize = corecast::client::files::DEFAULT_CHUNK_SIZE;
/// Each queue beneath `files` holds 4 chunks.
const SMALL_BACKLOG: &str = "[[policy]]\nsubjects = \"files\"\nmax_messages = 4\n";

/// A sender's folder and a receiver's.
struct Ends(TempDir);

impl Ends {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// For many files. A disk that is told of each freed block takes minutes to remove them.
    fn in_memory() -> Self {
        TempDir::new_in("/dev/shm").map_or_else(|_| Self::new(), Self)
    }

    fn source(&self, name: &str) -> PathBuf {
        self.0.path().join("from").join(name)
    }

    fn inbox(&self) -> PathBuf {
        self.0.path().join("to")
    }

    fn write(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.source(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn send(&self, broker: &Broker, name: &str) -> Tool {
        Tool::start(broker, &format!("send-file files {}", self.source(name).display()))
    }

    fn receive(&self, broker: &Broker, flags: &str) -> Tool {
        Tool::start(broker, format!("recv-file files {} {flags}", self.inbox().display()).trim_end()).subscribed()
    }

    /// The receiver's folder has all that the sender's has, and nothing else.
    #[track_caller]
    fn assert_equal(&self) {
        let (sent, received) = (tree(&self.source("")), tree(&self.inbox()));
        assert_eq!(Vec::from_iter(sent.keys()), Vec::from_iter(received.keys()));
        assert!(sent == received, "a file's content differs");
    }

    /// The bytes of the unfinished files in the receiver's folder.
    fn staged(&self) -> usize {
        let files = crate::harness::files_in(&self.inbox()).into_iter();
        files.filter(|(path, _)| path.extension().is_some_and(|it| it == "part")).map(|(_, len)| len as usize).sum()
    }
}

fn with_ends(config: &str, test: impl Fn(&mut Broker, &Ends)) {
    for shards in shard_counts() {
        test(&mut Broker::with_config(shards, config), &Ends::new());
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// All beneath a folder. Only files have content.
fn tree(root: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let all = walkdir::WalkDir::new(root).min_depth(1).into_iter().map(Result::unwrap);
    all.map(|it| (it.path().strip_prefix(root).unwrap().into(), fs::read(it.path()).ok())).collect()
}

/// The messages that wait in all backlogs.
fn waiting(broker: &Broker) -> u64 {
    Api::of(broker).get("/api/overview").ok()["now"]["waiting"].as_u64().unwrap()
}

#[track_caller]
fn await_that(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
