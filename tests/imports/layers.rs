//! Checks that the top-level modules import in one direction, that the core does no I/O, and that AMQP stays in its
//! own folders.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The top-level modules in order. A module may use only the modules that come before it.
const ORDER: &str = "time patience sabotage address message wire access config transport log placement routing catalog \
                     mesh context connections partition broker protocol session cluster shard data_dir peering backoffice client cli \
                     simulator";

/// The modules that do no I/O and read no clock.
pub const CORE: &str = "address message wire log placement routing catalog mesh context connections partition broker protocol session cluster";

/// For some modules, the earlier modules that they must not use although the order would allow it.
const APART: [(&str, &str); 9] = [
    ("log", "access config transport wire"),
    ("routing", "access config log transport wire"),
    ("catalog", "log transport wire"),
    ("mesh", "log transport wire"),
    ("context", "log transport wire"),
    ("connections", "log transport wire"),
    ("partition", "connections transport wire"),
    ("broker", "transport wire"),
    (
        "client",
        "access config log placement routing catalog mesh context connections partition broker protocol session shard \
         cluster data_dir peering backoffice",
    ),
];

/// The files and folders of the core that may name AMQP: its own, those that list the protocols, and the
/// message format and the catalog, which hold its envelopes and its definitions.
const KNOW_AMQP: [&str; 6] =
    ["src/message", "src/wire/amqp", "src/wire/mod.rs", "src/catalog", "src/protocol/amqp", "src/protocol/mod.rs"];

/// The path and the text of each source file of a module.
fn files_of(module: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let src = root.join("src");
    let all = walkdir::WalkDir::new(src.join(module)).into_iter().flatten().map(walkdir::DirEntry::into_path);
    let rust =
        all.chain([src.join(module).with_extension("rs")]).filter(|it| it.extension().is_some_and(|it| it == "rs"));
    let read =
        |path: PathBuf| Some((path.strip_prefix(root).ok()?.display().to_string(), fs::read_to_string(path).ok()?));
    rust.filter_map(read).collect()
}

/// Like [`files_of`], but without the tests.
fn code_of(module: &str) -> Vec<(String, String)> {
    let files =
        files_of(module).into_iter().filter(|(path, _)| !path.ends_with("tests.rs") && !path.contains("/tests/"));
    files.map(|(path, text)| (path, text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned())).collect()
}

#[test]
fn a_module_uses_only_those_before_it() {
    let order = Vec::from_iter(ORDER.split_whitespace());
    for (place, module) in order.iter().enumerate() {
        let apart = APART.iter().filter(|(name, _)| name == module).flat_map(|(_, others)| others.split_whitespace());
        let banned = Vec::from_iter(order[place + 1..].iter().copied().chain(apart));
        // Tests are left out, since a component's tests drive it through the sessions' turn.
        for (path, code) in code_of(module) {
            assert!(!code.contains("crate::{"), "{path} must name one module in each `use crate::`");
            let used = banned.iter().find(|other| code.contains(&format!("crate::{other}::")));
            assert_eq!(used, None, "{path}");
        }
    }
}

#[test]
fn the_order_has_every_module() {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap();
    let found = BTreeSet::from_iter(entries.map(|it| it.unwrap().path().file_stem().unwrap().display().to_string()));
    assert_eq!(found, ORDER.split_whitespace().chain(["lib", "main"]).map(String::from).collect());
}

#[test]
fn only_the_shards_know_the_runtime_and_the_core_does_no_io() {
    for module in ORDER.split_whitespace().filter(|&module| module != "shard") {
        let is_core = CORE.split_whitespace().any(|core| core == module);
        let io: &[_] =
            if is_core { &["std::fs", "TcpStream", "tokio::", "Instant::now", "SystemTime::now"] } else { &[] };
        for (path, code) in code_of(module) {
            assert_eq!(["glommio::", "io_uring::"].iter().chain(io).find(|name| code.contains(*name)), None, "{path}");
        }
    }
}

#[test]
fn amqp_is_named_only_in_its_own_folders() {
    let files = CORE.split_whitespace().flat_map(code_of);
    let naming = files.filter(|(_, code)| code.to_lowercase().contains("amqp")).map(|(path, _)| path);
    let (allowed, stray): (Vec<_>, Vec<_>) = naming.partition(|path| KNOW_AMQP.iter().any(|own| path.starts_with(own)));
    assert!(stray.is_empty(), "express what these files need as data, such as a `QueueConfig`: {stray:?}");
    assert!(KNOW_AMQP.iter().all(|own| allowed.iter().any(|path| path.starts_with(own))), "KNOW_AMQP is out of date");
}

#[test]
fn no_protocol_uses_another() {
    let protocols = ["native", "nats", "amqp"];
    for own in protocols {
        let files = code_of(&format!("protocol/{own}"));
        assert!(!files.is_empty(), "{own} has moved");
        for ((path, code), other) in files.iter().flat_map(|file| protocols.map(|other| (file, other))) {
            let uses = ["protocol", "super"].iter().any(|parent| code.contains(&format!("{parent}::{other}::")));
            assert!(other == own || !uses, "{path} uses {other}");
        }
    }
}
