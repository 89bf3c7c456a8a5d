use std::fs;

use super::*;
use crate::address::Subject;

fn error(text: &str) -> KeyError {
    text.parse::<Keys>().unwrap_err()
}

#[test]
fn generated_keys_are_keys_and_all_differ() {
    let lines = Vec::from_iter((0..20).map(|_| Keys::generate()));
    assert_eq!(lines.join("\n").parse::<Keys>().unwrap().ids().count(), 20);
    assert!(lines[1..].iter().all(|line| line[9..] != lines[0][9..]));
}

#[test]
fn each_fault_is_named() {
    assert_eq!(error("# nothing yet\n\n"), KeyError::Empty);
    for bad in [&KEY[1..], &KEY[..72], &KEY[9..], &KEY.replace("0a", "+a"), &format!("{KEY} {KEY}"), "é:é"] {
        assert_eq!(error(&format!("{KEY}\n\n{bad}")), KeyError::Malformed(3), "{bad}");
    }
    for unended in [KEY, "# until May"] {
        assert_eq!(error(&format!("{KEY}\n{unended}{KEY}\n")), KeyError::Joined(2));
    }
    assert_eq!(error(&format!("#{KEY}\n# old: {KEY}")), KeyError::Empty);
    let twin = KEY.replace("1f", "20");
    assert_eq!(error(&format!("{KEY}\n{twin}")), KeyError::SameId { line: 2, id: KeyId([1, 2, 3, 4]) });
    assert_eq!(format!("{KEY}\n{KEY}").parse::<Keys>().unwrap().ids().count(), 1);
}

#[test]
fn a_file_that_is_no_key_file_is_named_with_the_cause() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("feed.key");
    let error = || Keys::load(&path).unwrap_err().to_string();
    assert!(error().contains("feed.key: cannot read it"));
    let utf16 = Vec::from_iter(format!("\u{feff}{KEY}").encode_utf16().flat_map(u16::to_le_bytes));
    for (bytes, cause) in [(utf16, "saved as UTF-8"), (vec![b'#'; 2 << 20], "over 1 MiB"), (vec![], "holds no key")] {
        fs::write(&path, bytes).unwrap();
        assert!(error().contains(cause), "{}", error());
    }
}

#[test]
fn neither_debug_output_nor_a_key_given_as_a_path_shows_the_secret() {
    assert_eq!(format!("{:?}", keys()), "Keys([KeyId(01020304)])");
    for path in [KEY, &KEY[9..], &format!("\"{KEY}\"")] {
        assert_eq!(Keys::load(path).unwrap_err(), KeyError::KeyAsPath);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn keys_read_the_same_however_they_were_saved(
        secrets in vec("[0-9a-fA-F]{64}", 1..4),
        before in "\u{feff}?(# [ -~電]{0,9}\r?\n|[ \t]?\r?\n){0,2}[ \t]{0,2}",
        after in "[ \t]{0,2}(#[ -~]{0,9})?",
        end in "\r?\n|\r",
        ends_last_line: bool,
    ) {
        let lines = Vec::from_iter(secrets.iter().zip(0..).map(|(secret, id)| format!("{id:08x}:{secret}")));
        let saved = Vec::from_iter(lines.iter().map(|line| format!("{before}{line}{after}"))).join(&end);
        let keys: Keys = (saved + if ends_last_line { &end } else { "" }).parse().unwrap();

        prop_assert!(keys.ids().eq((0..lines.len() as u8).map(|id| KeyId([0, 0, 0, id]))));
        let subject = Subject::new("a").unwrap();
        for line in &lines {
            let sealed = line.to_lowercase().parse::<Keys>().unwrap().scramble(subject, b"x");
            prop_assert_eq!(keys.unscramble(subject, &sealed).unwrap(), b"x");
        }
    }

    #[test]
    fn a_mistyped_key_is_never_quoted(secret in "[0-9a-f]{64}", at in 0..73usize, typo in "[g-z電 :]|[0-9]{2}|") {
        let mut line = format!("01020304:{secret}");
        line.replace_range(at..=at, &typo);
        let shown = match line.parse::<Keys>() {
            Ok(keys) => format!("{keys:?}"),
            Err(error) => format!("{error} {error:?}"),
        };
        prop_assert!((0..56).all(|at| !shown.contains(&secret[at..at + 8])), "{}", shown);
    }
}
