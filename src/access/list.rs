//! Parses a user's read or write list, in iPush's notation, and decides which addresses and filters it allows.

use std::fmt;
use std::str::FromStr;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::cover::{channels_cover, patterns_cover};
use crate::address::{Address, ChannelRange, ChannelSet, Filter, Pattern, Step, Subject, quote};

/// A list of items, separated by commas:
///
/// | item | grants |
/// | --- | --- |
/// | `-` | nothing |
/// | `*` or `>` | every subject |
/// | up to 4 characters without a dot, `0x…`, or a range | a channel set |
/// | anything else | a subject pattern |
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct AccessList {
    written: Box<str>,
    channels: Vec<ChannelRange>,
    subjects: Vec<Item>,
    /// The indexes into `subjects`, by the words before each pattern's first wildcard.
    by_start: HashMap<Box<[u8]>, Vec<u16>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Item {
    pattern: Pattern,
    /// If the pattern matches one subject and all beneath it, the length of that subject.
    tree: Option<usize>,
}

/// The index of the item that allowed a connection's last subject, which most likely allows its next one too.
#[derive(Clone, Copy, Default)]
pub struct Hint(u16);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ListError(String);

impl AccessList {
    pub const MAX_ITEMS: usize = 1024;

    pub fn everything() -> Self {
        "0x01-0xff,*".parse().expect("it is a list")
    }

    /// The list as it was written.
    pub fn as_str(&self) -> &str {
        if self.written.is_empty() { "-" } else { &self.written }
    }

    /// The items that were read as channel sets.
    pub fn channels(&self) -> &[ChannelRange] {
        &self.channels
    }

    /// The items that were read as subject patterns.
    pub fn subjects(&self) -> impl Iterator<Item = &Pattern> {
        self.subjects.iter().map(|item| &item.pattern)
    }

    /// Returns advice for each item that was read as channels but may have been meant for subjects.
    pub fn doubts(&self) -> impl Iterator<Item = String> {
        self.written.split(',').filter_map(|item| self.doubt(item))
    }

    fn doubt(&self, item: &str) -> Option<String> {
        let is_word = item.chars().count() <= 4 && !item.to_ascii_lowercase().starts_with("0x");
        (is_word && is_channel_set(item) && self.find(Subject::new(item).ok()?).is_none()).then(|| {
            let [item, tree] = [item, &format!("{item}.#")].map(|text| quote(text.as_bytes()));
            format!("{item} is read as channels; for subjects, write {tree}")
        })
    }

    /// The [summary](Self::summary) for a refusal of this subject or pattern, with advice on any item that was likely
    /// meant to allow it.
    pub fn summary_for(&self, subject: Option<&[u8]>) -> String {
        let first_word = subject.and_then(|subject| subject.split(|&byte| byte == b'.').next());
        // A client can cause a refusal with every message, so the list is searched only for a word that may be in it.
        let word = first_word.and_then(|word| str::from_utf8(word).ok()).filter(|word| is_channel_set(word));
        let doubt = word.and_then(|word| self.doubt(self.written.split(',').find(|item| *item == word)?));
        doubt.into_iter().fold(self.summary(), |summary, advice| format!("{summary}; {advice}"))
    }

    /// Describes how the list was read, briefly enough for an error message.
    pub fn summary(&self) -> String {
        self.describe(8)
    }

    fn describe(&self, most: usize) -> String {
        let channels = self.channels.iter().map(|range| match range.to_string() {
            text if range.only().is_some() => format!("channel {text}"),
            text if text == "0x01-0xff" => "every channel".into(),
            text if range.fixed().len() == 3 => format!("channels {text}"),
            text => format!("channels starting with {text}"),
        });
        let subjects = self.subjects.iter().map(|Item { pattern, tree }| match tree {
            Some(0) => "every subject".into(),
            Some(_) => format!("subject {} and all beneath it", pattern.literal_start()),
            None => format!("subjects {pattern}"),
        });
        let more = (self.channels.len() + self.subjects.len()).saturating_sub(most);
        let parts = channels.chain(subjects).take(most).chain((more > 0).then(|| format!("and {more} more")));
        parts.reduce(|text, part| text + "; " + &part).unwrap_or_else(|| "nothing".into())
    }

    #[inline(always)]
    pub fn allows(&self, address: Address<'_>, hint: &mut Hint) -> bool {
        match address {
            Address::Subject(subject) => {
                self.subjects.get(usize::from(hint.0)).is_some_and(|item| item.matches(subject))
                    || self.find(subject).map(|place| hint.0 = place).is_some()
            }
            Address::Channel(channel) => self.channels.iter().any(|range| range.contains(channel)),
        }
    }

    fn find(&self, subject: Subject<'_>) -> Option<u16> {
        let bytes = subject.as_bytes();
        let ends = memchr::memchr_iter(b'.', bytes).chain([bytes.len(), 0]).filter(|&end| end <= Subject::MAX_BYTES);
        let mut places = ends.filter_map(|end| self.by_start.get(&bytes[..end])).flatten().copied();
        places.find(|&place| self.subjects[usize::from(place)].matches(subject))
    }

    /// Whether it allows every address that passes `filter`. Adds the steps that deciding took to `effort`.
    pub fn covers(&self, filter: &Filter, effort: &mut usize) -> bool {
        match filter {
            Filter::Channels(set) => set.ranges().iter().all(|range| channels_cover(&self.channels, range, effort)),
            Filter::Subjects(pattern) => {
                let tree = Subject::new(pattern.literal_start()).ok().and_then(|start| self.find(start));
                tree.is_some_and(|place| self.subjects[usize::from(place)].tree.is_some())
                    || patterns_cover(self.subjects(), pattern, effort)
            }
        }
    }
}

impl Item {
    fn new(pattern: Pattern) -> Self {
        let is_tree = pattern.steps().skip_while(|step| matches!(step, Step::Word(_))).eq([Step::Many]);
        Self { tree: is_tree.then(|| pattern.literal_start().len()), pattern }
    }

    #[inline]
    fn matches(&self, subject: Subject<'_>) -> bool {
        match self.tree {
            Some(0) => true,
            Some(len) => {
                let rest = subject.as_bytes().strip_prefix(&self.pattern.as_str().as_bytes()[..len]);
                matches!(rest, Some([] | [b'.', ..]))
            }
            None => self.pattern.matches(subject),
        }
    }
}

/// Whether an item is read as channels. A range is up to four characters, a hyphen, and a last character that is no
/// lower than the one before the hyphen.
fn is_channel_set(item: &str) -> bool {
    let is_range = matches!(item.as_bytes(), [fixed @ .., low, b'-', high] if fixed.len() < 4 && low <= high);
    let is_hex = item.get(..2).is_some_and(|start| start.eq_ignore_ascii_case("0x"));
    !matches!(item, "*" | ">") && !item.contains('.') && (item.chars().count() <= 4 || is_hex || is_range)
}

impl FromStr for AccessList {
    type Err = ListError;

    fn from_str(text: &str) -> Result<Self, ListError> {
        let items = || text.split(',').map(str::trim).filter(|item| !matches!(*item, "" | "-"));
        if items().nth(Self::MAX_ITEMS).is_some() {
            return Err(ListError(format!("a list has at most {} items; use wider patterns", Self::MAX_ITEMS)));
        }
        let mut list = Self { written: Vec::from_iter(items()).join(",").into(), ..Self::default() };
        for item in items() {
            let refuse = |why: String| ListError(format!("item {}: {why}", quote(item.as_bytes())));
            // A lone `#` would be read as a channel prefix, which is never what its writer means.
            if item == "#" {
                return Err(refuse("write * for every subject, and a.# for a and all beneath it".into()));
            }
            if is_channel_set(item) {
                let as_subjects = quote(format!("{item}.#").as_bytes());
                let why =
                    |error| refuse(format!("it reads as channels, and {error}; for subjects, write {as_subjects}"));
                list.channels.extend(item.parse::<ChannelSet>().map_err(why)?.ranges());
            } else {
                // A stored list may grant the literal word `>` and all beneath it. Reading that as a wildcard would
                // grant more.
                let pattern =
                    if item.ends_with(">.#") { Pattern::without_tail(item.as_bytes()) } else { Pattern::new(item) };
                let pattern = pattern.map_err(|error| refuse(error.to_string()))?;
                let places = list.by_start.entry(pattern.literal_start().as_bytes().into()).or_default();
                places.push(list.subjects.len() as u16);
                list.subjects.push(Item::new(pattern));
            }
        }
        Ok(list)
    }
}

impl TryFrom<String> for AccessList {
    type Error = ListError;

    fn try_from(text: String) -> Result<Self, ListError> {
        text.parse()
    }
}

impl From<AccessList> for String {
    fn from(list: AccessList) -> Self {
        list.as_str().into()
    }
}

/// Describes how the list was read, such as `channels starting with ICE; subjects a.*.c`.
impl fmt::Display for AccessList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(Self::MAX_ITEMS))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::Channel;

    fn list(text: &str) -> AccessList {
        text.parse().unwrap()
    }

    /// Every sequence of 1 to `longest` of these parts.
    fn sequences<T: Copy>(parts: &[T], longest: usize) -> Vec<Vec<T>> {
        let (mut all, mut last) = (Vec::new(), vec![Vec::new()]);
        for _ in 0..longest {
            last = last.iter().flat_map(|start| parts.iter().map(|it| [&start[..], &[*it]].concat())).collect();
            all.extend(last.clone());
        }
        all
    }

    #[test]
    fn a_list_shows_how_each_item_was_read() {
        for (text, read) in [
            ("Abcd,*", "channel Abcd; every subject"),
            (" 0x01-0xff , ICE.A,", "every channel; subject ICE.A and all beneath it"),
            ("ICE", "channels starting with ICE"),
            ("ICE.#,orders", "subject ICE and all beneath it; subject orders and all beneath it"),
            ("abcd-f,a.*.c", "channels abcd-f; subjects a.*.c"),
            ("team-a", "subject team-a and all beneath it"),
            ("orders.>,>", "subjects orders.>; subjects >"),
            ("a.>.#", "subject a.> and all beneath it"),
            ("-", "nothing"),
            ("", "nothing"),
        ] {
            assert_eq!(list(text).to_string(), read);
            assert_eq!(list(list(text).as_str()), list(text));
        }
    }

    #[test]
    fn a_bad_item_is_named_with_its_remedy() {
        let error = |text: &str| text.parse::<AccessList>().unwrap_err().to_string();
        assert!(error("a.b,xml").contains(r##"for subjects, write "xml.#""##));
        assert!(error("a..b").starts_with(r#"item "a..b""#));
        assert!(error("#").contains("write * for every subject"));
        assert!(error(&"a.b,".repeat(1025)).contains("at most 1024 items"));
    }

    #[test]
    fn a_word_that_is_read_as_channels_gets_advice_unless_its_subjects_are_granted_too() {
        let advice = r##""ais" is read as channels; for subjects, write "ais.#""##;
        assert_eq!(Vec::from_iter(list("ais,0x61,abcd-f,news,news.#,quotes").doubts()), [advice]);
        assert_eq!(["-", "ais,*"].map(|text| list(text).doubts().count()), [0, 0]);
        assert_eq!(list("ais").summary_for(Some(b"ais.x")), format!("channels starting with ais; {advice}"));
        assert_eq!(list("ais").summary_for(Some(b"air.x")), "channels starting with ais");
    }

    #[test]
    fn items_may_cover_a_filter_together() {
        let covers = |text, filter: Filter| list(text).covers(&filter, &mut 0);
        assert!(covers("a.*,a.*.*.#", Pattern::new("a.*.#").unwrap().into()));
        assert!(!covers("a.*,a.*.*.#", Pattern::new("a").unwrap().into()));
        assert!(covers("0x01-0x7f,0x80-0xff", "0x00-0xff".parse::<ChannelSet>().unwrap().into()));
        assert!(covers("0x6101-0x61ff", "a".parse::<ChannelSet>().unwrap().into()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_pattern_is_covered_just_if_it_matches_no_subject_outside_the_list(
            items in prop::collection::vec(r"[ab*#](\.[ab*#]){1,2}|\*", 0..4),
            pattern in r"[ab*#](\.[ab*#]){0,2}",
        ) {
            let (list, pattern) = (list(&items.join(",")), Pattern::exact(&pattern).unwrap());
            let (mut is_covered, mut hint) = (true, Hint::default());
            for text in sequences(&["a", "b", "ab"], 5).iter().map(|words| words.join(".")) {
                let subject = Subject::new(&text).unwrap();
                let is_allowed = items.iter().any(|item| Pattern::new(item).unwrap().matches(subject));
                prop_assert_eq!(list.allows(subject.into(), &mut hint), is_allowed);
                is_covered &= is_allowed || !pattern.matches(subject);
            }
            prop_assert_eq!(list.covers(&pattern.into(), &mut 0), is_covered);
        }

        #[test]
        fn a_channel_set_is_covered_just_if_it_has_no_channel_outside_the_list(
            items in prop::collection::vec("[ab]{1,4}(-[bc])?", 0..6),
            set in "[ab]{1,4}(-[bc])?(,[ab]{2,4})?",
        ) {
            let (list, set) = (list(&items.join(",")), set.parse::<ChannelSet>().unwrap());
            let channels = sequences(b"abcd", 4).into_iter().filter_map(|bytes| bytes.try_into().ok());
            let mut channels = channels.map(Channel::trusted).filter(|&channel| set.contains(channel));
            let is_covered = channels.all(|channel| list.allows(channel.into(), &mut Hint::default()));
            prop_assert_eq!(list.covers(&set.into(), &mut 0), is_covered);
        }

        #[test]
        fn any_text_is_a_list_that_reads_back_or_an_error_of_one_line(text in r"([ab0xé*#., \n-]|0x01){0,12}") {
            match text.parse::<AccessList>() {
                Ok(read) => prop_assert_eq!(list(read.as_str()), read),
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        }
    }
}
