use std::fs;

use bytes::Bytes;
use proptest::prelude::*;
use prost::Message;

use super::chunk::{Chunk, Entry, OVERHEAD, Transfer};
use super::chunker::Chunker;
use super::order::Order;
use super::state_file::StateFile;
use super::validator::Validator;
use super::{Flaw, TransferId, WINDOW, name};

const ID: TransferId = TransferId([7; 16]);

/// Cuts entries into chunks. An entry whose path ends in `/` is a folder, and one without a path is a single file.
fn cut(entries: &[(&str, &[u8])], chunk_size: usize) -> Vec<Chunk> {
    let is_folder = entries.first().is_none_or(|(path, _)| !path.is_empty());
    let mut chunker =
        Chunker::new(ID, Transfer { name: "a".repeat(255), is_folder, ..Transfer::default() }, chunk_size);
    let mut chunks = Vec::new();
    for &(path, mut content) in entries {
        let entry = Entry { path: path.trim_end_matches('/').into(), is_folder: path.ends_with('/'), mode: 0o777 };
        chunks.extend(is_folder.then(|| chunker.begin(entry)).flatten());
        while !content.is_empty() {
            let part = content.split_off(..chunker.room().min(content.len())).unwrap();
            chunks.extend(chunker.add(Bytes::copy_from_slice(part)));
        }
    }
    chunks.push(chunker.finish());
    chunks
}

fn check(chunks: &[Chunk]) -> Result<Transfer, Flaw> {
    let mut validator = Validator::new(chunks[0].transfer().unwrap())?;
    chunks.iter().try_for_each(|chunk| validator.check(chunk)).map(|()| validator.transfer)
}

fn numbered(number: u64) -> Chunk {
    Chunk::new(ID, number)
}

#[test]
fn a_file_has_its_ordinary_sha256() {
    let sum = check(&cut(&[("", b"abc")], 2)).unwrap().sha256;
    assert_eq!(sum[..8], [0xba, 0x78, 0x16, 0xbf, 0x8f, 0x01, 0xcf, 0xea]);
}

#[test]
fn small_files_share_a_chunk() {
    let names = Vec::from_iter((0..1000).map(|number| format!("{number:04}")));
    let chunks = cut(&Vec::from_iter(names.iter().map(|name| (&**name, &b"0123456789"[..]))), 64 * 1024);
    assert_eq!((chunks.len(), chunks[0].data.len(), chunks[0].length), (1, 1000, 10_000));
}

#[test]
fn a_folders_hash_covers_names_kinds_and_where_each_file_ends() {
    let folders: [&[(&str, &[u8])]; 6] =
        [&[], &[("a", b"")], &[("a/", b"")], &[("b", b"")], &[("a", b"xy"), ("b", b"")], &[("a", b"x"), ("b", b"y")]];
    let sums = folders.map(|folder| check(&cut(folder, 100)).unwrap().sha256);
    assert_eq!(std::collections::HashSet::from(sums).len(), folders.len());
}

#[test]
fn no_name_leaves_the_folder() {
    for bad in ["", ".", "..", "/", "/etc/passwd", "../a", "a/", "a/b", "./a", "a\0", ".corecast-1", &"é".repeat(128)]
    {
        assert!(name::check(bad).is_err(), "{bad:?}");
    }
    for bad in ["", "/a", "a//b", "a/../../b", "a/.", "a/", &"a/".repeat(1025)] {
        assert!(name::check_path(bad).is_err(), "{bad:?}");
    }
    assert_eq!(["季報 2026.pdf", "..a", ".a", "-"].map(name::check), [Ok(()); 4]);
    assert!(matches!(check(&cut(&[("../a", b"x")], 100)), Err(Flaw::Name(..))));
}

#[test]
fn entries_must_come_in_order_and_behind_their_folders() {
    assert!(check(&cut(&[("a/", b""), ("a/b/", b""), ("a/b/c", b"1"), ("a/d", b"2"), ("a.x", b"3")], 100)).is_ok());
    let bad: [&[(&str, &[u8])]; 5] = [
        &[("a", b""), ("a", b"")],
        &[("b", b""), ("a", b"")],
        &[("a/b", b"")],
        &[("a", b""), ("a/b", b"")],
        &[("a/", b"content")],
    ];
    for folder in bad {
        assert!(matches!(check(&cut(folder, 100)), Err(Flaw::Malformed(0, _))), "{folder:?}");
    }
}

#[test]
fn chunks_are_put_in_order_and_repeats_are_dropped() {
    let mut order = Order::new(5);
    assert_eq!([6, 4, 6].map(|number| order.add(numbered(number))), [Ok(true), Ok(false), Ok(false)]);
    assert_eq!(order.pop(), None);
    assert_eq!(order.add(numbered(5)), Ok(true));
    assert_eq!([order.pop(), order.pop(), order.pop()], [Some(numbered(5)), Some(numbered(6)), None]);
}

#[test]
fn a_chunk_is_missing_once_the_last_or_one_a_window_later_has_come() {
    assert_eq!(Order::new(5).add(numbered(4 + WINDOW)), Ok(true));
    assert_eq!(Order::new(5).add(numbered(5 + WINDOW)), Err(Flaw::Missing(5)));
    assert_eq!(Order::new(5).add(Chunk { end: true, ..numbered(6) }), Err(Flaw::Missing(5)));
    assert_eq!(Order::new(5).add(Chunk::cancelling(ID, "why")), Err(Flaw::Cancelled("why".into())));
}

#[test]
fn a_torn_state_file_gives_what_was_saved_before_and_only_one_process_has_it() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("state_file");
    let (mut state_file, None::<u64>) = StateFile::take(&path).unwrap().unwrap() else { panic!("it is new") };
    (1..=3_u64).for_each(|value| state_file.save(&value).unwrap());
    assert!(StateFile::take::<u64>(&path).unwrap().is_none());
    assert_eq!(StateFile::peek(&path), Some(3_u64));

    let mut bytes = fs::read(&path).unwrap();
    bytes[14] ^= 4;
    fs::write(&path, bytes).unwrap();
    assert_eq!(StateFile::peek(&path), Some(2_u64));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_folder_passes_at_any_chunk_size_and_fails_with_any_byte_changed(
        files in proptest::collection::btree_map("[a-c電]{1,9}", proptest::collection::vec(any::<u8>(), 1..300), 1..9),
        chunk_size in 100..500_usize,
        victim: proptest::sample::Index,
    ) {
        let entries = Vec::from_iter(files.iter().map(|(path, content)| (&**path, &content[..])));
        let payloads = Vec::from_iter(cut(&entries, chunk_size).iter().map(Message::encode_to_vec));
        prop_assert!(payloads.iter().all(|payload| payload.len() <= chunk_size + OVERHEAD));
        let mut chunks = Vec::from_iter(payloads.into_iter().map(|it| Chunk::parse(it.into()).unwrap().1));
        let content = Vec::from_iter(chunks.iter().flat_map(|chunk| &chunk.data).flat_map(|it| it.content.to_vec()));
        prop_assert_eq!(check(&chunks).unwrap().size, Some(content.len() as u64));
        prop_assert_eq!(content, Vec::from_iter(files.into_values().flatten()));

        let mut pieces = Vec::from_iter(chunks.iter_mut().flat_map(|it| &mut it.data).filter(|it| !it.content.is_empty()));
        let piece = victim.get_mut(&mut pieces);
        piece.content = [&[!piece.content[0]], &piece.content[1..]].concat().into();
        prop_assert_eq!(check(&chunks), Err(Flaw::WrongHash));
    }

    #[test]
    fn a_damaged_chunk_never_passes_with_other_content(at: proptest::sample::Index, byte: u8) {
        let whole = cut(&[("a/", b""), ("a/b", b"content")], 1000);
        let mut payload = whole[0].encode_to_vec();
        *at.get_mut(&mut payload) = byte;
        if let Some((_, chunk)) = Chunk::parse(payload.into()).filter(|(_, it)| it.end && it.transfer().is_some())
            && let Ok(transfer) = check(&[chunk])
        {
            prop_assert_eq!(transfer.sha256, check(&whole).unwrap().sha256);
        }
    }
}
