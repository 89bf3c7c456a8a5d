//! Checks that the top-level modules import in one direction, and that the core does no I/O.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// The top-level modules in order. A module may use only the modules that come before it.
const ORDER: &str = "time patience sabotage address message wire access config transport log store broker session \
                     shard data_dir backoffice client cli simulator";

/// For some modules, the earlier modules that they must not use although the order would allow it.
const APART: [(&str, &[&str]); 4] = [
    ("broker", &["wire", "transport"]),
    ("log", &["access", "config", "transport", "wire"]),
    ("store", &["transport", "wire"]),
    ("client", &["access", "config", "log", "store", "broker", "session", "shard", "data_dir", "backoffice"]),
];

/// The path and the text of each source file of a module.
fn files_of(module: &str) -> Vec<(String, String)> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let all = walkdir::WalkDir::new(src.join(module)).into_iter().flatten().map(walkdir::DirEntry::into_path);
    let rust =
        all.chain([src.join(module).with_extension("rs")]).filter(|it| it.extension().is_some_and(|it| it == "rs"));
    rust.filter_map(|path| Some((path.display().to_string(), fs::read_to_string(path).ok()?))).collect()
}

#[test]
fn a_module_uses_only_those_before_it() {
    let order = Vec::from_iter(ORDER.split_whitespace());
    for (place, module) in order.iter().enumerate() {
        let apart = APART.iter().filter(|(name, _)| name == module).flat_map(|(_, others)| *others);
        let banned = Vec::from_iter(order[place + 1..].iter().chain(apart));
        for (path, text) in files_of(module) {
            assert!(!text.contains("crate::{"), "{path} must name one module in each `use crate::`");
            let used = banned.iter().find(|other| text.contains(&format!("crate::{other}::")));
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
        let is_core = ["address", "message", "wire", "log", "store", "broker", "session"].contains(&module);
        let io: &[_] =
            if is_core { &["std::fs", "TcpStream", "tokio::", "Instant::now", "SystemTime::now"] } else { &[] };
        for (path, text) in files_of(module).into_iter().filter(|(path, _)| !path.ends_with("tests.rs")) {
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            assert_eq!(["glommio::", "io_uring::"].iter().chain(io).find(|name| code.contains(*name)), None, "{path}");
        }
    }
}
