//! Parses subject patterns, in corecast's and in NATS's notation, and matches one subject against one pattern.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};

use super::escape;
use super::rules::{Rule, SubjectError, check_text, check_word};
use super::subject::Subject;

/// A set of subjects.
///
/// | written | matches |
/// | --- | --- |
/// | `ICE.A` | `ICE.A` and all beneath it; with [`Pattern::exact`], itself alone |
/// | `*` alone | every subject |
/// | with `*` or `#` as a word | just as written: `*` is one word, `#` none or more |
/// | with `>` as the last word | as in NATS: one or more words there |
///
/// A word may have the escapes of [`Subject::escaped`].
#[derive(Clone, Debug, Eq)]
pub struct Pattern {
    /// Every wildcard is spelled out here: `ICE.A` is held as `ICE.A.#`, and `*` alone means one word.
    steps: Box<str>,
    /// Whether its last `*.#` was written as `>`. It matches the same subjects either way.
    has_tail: bool,
}

/// The steps that a last `>` stands for.
const TAIL: &str = "*.#";

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.steps == other.steps
    }
}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.steps.hash(state);
    }
}

/// If `text` ends with these whole words, returns the text before them, including its dot.
fn ahead_of<'a>(text: &'a str, words: &str) -> Option<&'a str> {
    text.strip_suffix(words).filter(|head| head.is_empty() || head.ends_with('.'))
}

/// One word of a [`Pattern`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// This word.
    Word(&'a str),
    /// Any one word.
    One,
    /// Any number of words, or none.
    Many,
}

impl<'a> From<&'a str> for Step<'a> {
    fn from(word: &'a str) -> Self {
        match word {
            "*" => Self::One,
            "#" => Self::Many,
            word => Self::Word(word),
        }
    }
}

impl Step<'_> {
    fn takes(self, word: &[u8]) -> bool {
        !matches!(self, Self::Word(wanted) if wanted.as_bytes() != word)
    }
}

impl Pattern {
    /// Reads a pattern. One without wildcards takes in all the subjects beneath it too.
    pub fn new(text: &(impl AsRef<[u8]> + ?Sized)) -> Result<Self, SubjectError> {
        let pattern = Self::exact(text)?;
        if pattern.steps().all(|step| matches!(step, Step::Word(_))) {
            return Ok(Self::of_steps(format!("{}.#", pattern.steps)));
        }
        Ok(pattern)
    }

    /// Reads a pattern. One without wildcards matches that subject alone.
    pub fn exact(text: &(impl AsRef<[u8]> + ?Sized)) -> Result<Self, SubjectError> {
        Self::without_tail(text.as_ref()).map(Self::read_tail)
    }

    /// Like [`Pattern::exact`], with `>` as an ordinary word.
    pub(crate) fn without_tail(bytes: &[u8]) -> Result<Self, SubjectError> {
        let refuse = |rule: Rule| rule.broken_by("pattern", bytes);
        let text = check_text(bytes).map_err(refuse)?;
        for word in text.split('.').filter(|word| !matches!(*word, "*" | "#")).map(str::as_bytes) {
            check_word(word).or_else(|rule| escape::raw_len(word).map(drop).ok_or(rule)).map_err(refuse)?;
        }
        Ok(Self::of_steps(if text == "*" { "#" } else { text }))
    }

    /// Makes the pattern for a subject in the form that operators are shown, which may be longer than other patterns
    /// may be.
    #[cfg(any(feature = "client", feature = "server"))]
    pub(crate) fn of_subject(text: &[u8], is_exact: bool) -> Option<Self> {
        let subject = Subject::escaped(text).ok().filter(|it| it.is_literal())?;
        Some(Self::of_steps(if is_exact { subject.to_string() } else { format!("{subject}.#") }))
    }

    /// Reads a pattern as NATS writes it: a literal is exact, `*` is one word, and a last `>` is one or more.
    pub(crate) fn nats(bytes: &[u8]) -> Result<Self, SubjectError> {
        escape::check_utf8("pattern", bytes)?;
        let (mut steps, mut words) = (Vec::new(), bytes.split(|&byte| byte == b'.').peekable());
        while let Some(word) = words.next() {
            match (word, words.peek()) {
                (b"", _) => return Err(Rule::EmptyWord.broken_by("pattern", bytes)),
                (b">", Some(_)) => return Err(Rule::InnerTail.broken_by("pattern", bytes)),
                (b"*", _) => steps.push(b'*'),
                _ => escape::escape_word(word, &mut steps),
            }
            steps.extend(words.peek().map(|_| b'.'));
        }
        Ok(Self::of_steps(String::from_utf8(steps).expect("escaping leaves UTF-8")).read_tail())
    }

    /// Wraps text that came from [`Pattern::as_str`].
    #[cfg(feature = "server")]
    pub(crate) fn trusted(steps: &str) -> Self {
        Self::of_steps(steps).read_tail()
    }

    /// Makes the pattern that matches this subject alone.
    #[cfg(feature = "server")]
    pub(crate) fn literal(subject: Subject<'_>) -> Self {
        Self::of_steps(subject.as_str())
    }

    fn of_steps(steps: impl Into<Box<str>>) -> Self {
        Self { steps: steps.into(), has_tail: false }
    }

    /// Turns a last `>` into a wildcard. `a.>.#` is read as `a.>` too, because data directories may have it stored that
    /// way.
    fn read_tail(self) -> Self {
        match ahead_of(&self.steps, ">").or_else(|| ahead_of(&self.steps, ">.#")) {
            Some(head) => Self { steps: format!("{head}{TAIL}").into(), has_tail: true },
            None => self,
        }
    }

    /// The text with every wildcard shown: the pattern written `ICE.A` is `ICE.A.#`.
    pub fn as_str(&self) -> &str {
        &self.steps
    }

    /// The words ahead of the first wildcard, with their dots between them.
    pub fn literal_start(&self) -> &str {
        let words =
            self.steps().map_while(|step| if let Step::Word(word) = step { Some(word.len() + 1) } else { None });
        &self.steps[..words.sum::<usize>().saturating_sub(1)]
    }

    /// If the pattern was written with a last `>`, returns the text before that, including its dot.
    pub(crate) fn ahead_of_tail(&self) -> Option<&str> {
        self.steps.strip_suffix(TAIL).filter(|_| self.has_tail)
    }

    /// The words and wildcards, with nothing left implied.
    pub fn steps(&self) -> impl Iterator<Item = Step<'_>> + Clone {
        self.steps.split('.').map(Step::from)
    }

    /// Whether `subject` is in the set.
    pub fn matches(&self, subject: Subject<'_>) -> bool {
        if subject.is_long() {
            return self.matches_without_backtracking(subject);
        }
        let (mut steps, mut words) = (self.steps(), subject.words());
        // Only the latest `#` is ever worth widening, which keeps this free of exponential backtracking.
        let mut retry = None;
        loop {
            let step = steps.next();
            if step == Some(Step::Many) {
                retry = Some((steps.clone(), words.clone()));
                continue;
            }
            match (step, words.next()) {
                (None, None) => return true,
                (Some(Step::One), Some(_)) => {}
                (Some(Step::Word(wanted)), Some(word)) if wanted.as_bytes() == word => {}
                _ => {
                    let Some((after_many, rest)) = &mut retry else { return false };
                    if rest.next().is_none() {
                        return false;
                    }
                    (steps, words) = (after_many.clone(), rest.clone());
                }
            }
        }
    }

    /// Matches a long subject by reading each word at most once, since backtracking over thousands of words would hold
    /// up a shard.
    #[cold]
    #[inline(never)]
    fn matches_without_backtracking(&self, subject: Subject<'_>) -> bool {
        let mut steps = self.steps.split('.').map(Step::from);
        let mut words = subject.as_bytes().split(|&byte| byte == b'.');
        loop {
            match steps.next() {
                None => return words.next().is_none(),
                Some(Step::Many) => break,
                Some(step) if words.next().is_some_and(|word| step.takes(word)) => {}
                Some(_) => return false,
            }
        }
        let mut tail = steps.by_ref().rev().take_while(|&step| step != Step::Many);
        if !tail.all(|step| words.next_back().is_some_and(|word| step.takes(word))) {
            return false;
        }
        // The remaining runs of steps each lie between two `#`, so the first place where a run fits is as good as any.
        Vec::from_iter(steps).split(|&step| step == Step::Many).all(|run| skip_past(run, &mut words))
    }
}

/// Consumes words up to the end of the first place where `run` fits, by the shift-and method. Returns whether there is
/// such a place.
///
/// A run has a bit for each step. Only a pattern within [`Subject::MAX_CHARS`] can have two `#`, so 128 are enough.
fn skip_past<'a>(run: &[Step<'_>], words: &mut impl Iterator<Item = &'a [u8]>) -> bool {
    let Some(last) = run.len().checked_sub(1) else { return true };
    let (mut any, mut by_word) = (0_u128, BTreeMap::<&[u8], u128>::new());
    for (place, step) in run.iter().enumerate() {
        match step {
            Step::Word(word) => *by_word.entry(word.as_bytes()).or_default() |= 1 << place,
            Step::One | Step::Many => any |= 1 << place,
        }
    }
    let mut fitting = 0_u128;
    words.any(|word| {
        fitting = (fitting << 1 | 1) & (any | by_word.get(word).unwrap_or(&0));
        fitting >> last != 0
    })
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ahead_of_tail() {
            Some(head) => write!(f, "{head}>"),
            None => f.write_str(&self.steps),
        }
    }
}

/// A pattern is sent as it is held, since no one notation can express every pattern.
#[cfg(feature = "server")]
impl serde::Serialize for Pattern {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (&self.steps, self.has_tail).serialize(out)
    }
}

#[cfg(feature = "server")]
impl<'de> serde::Deserialize<'de> for Pattern {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (steps, has_tail) = serde::Deserialize::deserialize(input)?;
        let pattern = Self { steps, has_tail };
        // This is what `skip_past` relies on.
        let has_short_runs = pattern.steps().filter(|&step| step == Step::Many).count() < 2
            || pattern.steps().count() <= u128::BITS as usize + 2;
        let has_words = pattern.steps().all(|step| step != Step::Word(""));
        let is_valid = has_short_runs && has_words && (!has_tail || ahead_of(&pattern.steps, TAIL).is_some());
        is_valid.then_some(pattern).ok_or_else(|| serde::de::Error::custom("not a pattern"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matching<'a>(pattern: &Pattern, subjects: &[&'a str]) -> Vec<&'a str> {
        subjects.iter().copied().filter(|text| pattern.matches(Subject::new(text).unwrap())).collect()
    }

    #[test]
    fn a_literal_takes_in_its_tree_unless_it_is_exact() {
        let subjects = ["ICE", "ICE.A", "ICE.A.B", "ICE.AB", "ice.a"];
        assert_eq!(matching(&Pattern::new("ICE.A").unwrap(), &subjects), ["ICE.A", "ICE.A.B"]);
        assert_eq!(matching(&Pattern::exact("ICE.A").unwrap(), &subjects), ["ICE.A"]);
    }

    #[test]
    fn a_star_alone_is_every_subject() {
        assert_eq!(matching(&Pattern::new("*").unwrap(), &["a", "a.b.c"]), ["a", "a.b.c"]);
    }

    #[test]
    fn a_pattern_with_wildcards_matches_just_as_written() {
        let subjects = ["usd.stock", "eur.stock.db", "stock.nasdaq"];
        assert_eq!(matching(&Pattern::new("*.stock.#").unwrap(), &subjects), subjects[..2]);
        assert_eq!(matching(&Pattern::new("*.stock").unwrap(), &subjects), subjects[..1]);
    }

    #[test]
    fn a_last_angle_bracket_is_one_or_more_words() {
        let subjects = ["a", "a.b", "a.>", "a.>.c", "a.b.c", "a>"];
        for pattern in [Pattern::new("a.>"), Pattern::exact("a.>"), Pattern::nats(b"a.>"), Pattern::new("a.>.#")] {
            let pattern = pattern.unwrap();
            assert_eq!(matching(&pattern, &subjects), subjects[1..5]);
            assert_eq!((pattern.to_string(), pattern), ("a.>".into(), Pattern::new("a.*.#").unwrap()));
        }
        assert_eq!(matching(&Pattern::new(">").unwrap(), &subjects), subjects);
        assert_eq!(matching(&Pattern::new("a.>.c").unwrap(), &subjects), ["a.>.c"]);
        assert_eq!(matching(&Pattern::new("a>").unwrap(), &subjects), ["a>"]);
    }

    #[test]
    fn a_word_may_be_written_as_its_subscribers_see_it() {
        assert_eq!(Pattern::exact("a%2Cb.*.%23").unwrap(), Pattern::nats(b"a,b.*.#").unwrap());
        assert!(["5%", "a,b", "a%2Eb", "%61"].iter().all(|text| Pattern::new(text).is_err()));
    }

    #[test]
    fn a_wildcard_must_be_a_whole_word() {
        let error = Pattern::new("ICE.A*").unwrap_err().to_string();
        assert!(error.starts_with(r#"pattern "ICE.A*" holds '*'"#), "{error}");
    }

    #[test]
    fn many_hashes_do_not_backtrack_for_ever() {
        let pattern = Pattern::new(&("#.a.".repeat(50) + "b")).unwrap();
        assert!(!pattern.matches(Subject::new(&["a"; 110].join(".")).unwrap()));
    }

    #[test]
    fn the_longest_run_between_two_hashes_is_found_in_a_long_subject() {
        let pattern = Pattern::new(&format!("#.{}z.#", "a.".repeat(109))).unwrap();
        let subjects = [108, 109].map(|run| format!("{}b.{}z.b", "a.".repeat(1800), "a.".repeat(run)));
        assert_eq!(subjects.map(|it| pattern.matches(Subject::escaped(&it).unwrap())), [false, true]);
    }

    fn by_recursion(steps: &[&str], words: &[&str]) -> bool {
        match (steps, words) {
            ([], _) => words.is_empty(),
            (["#", rest @ ..], _) => (0..=words.len()).any(|skip| by_recursion(rest, &words[skip..])),
            ([step, steps @ ..], [word, words @ ..]) => (*step == "*" || step == word) && by_recursion(steps, words),
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn matching_agrees_with_the_recursive_definition(
            pattern in r"[ab*#](\.[ab*#]){1,4}",
            subject in r"[ab](\.[ab]){0,4}",
        ) {
            let (steps, words): (Vec<_>, Vec<_>) = (pattern.split('.').collect(), subject.split('.').collect());
            let matched = Pattern::exact(&pattern).unwrap().matches(Subject::new(&subject).unwrap());
            prop_assert_eq!(matched, by_recursion(&steps, &words));
        }

        #[test]
        fn matching_without_backtracking_agrees_with_it_too(
            patterns in prop::collection::vec(r"[ab*#](\.[ab*#]){1,4}|#(\.[ab*#]){1,5}\.#(\.[ab*])?", 20),
            subject in r"[ab](\.[ab]){0,8}",
        ) {
            for pattern in patterns {
                let (steps, words): (Vec<_>, Vec<_>) = (pattern.split('.').collect(), subject.split('.').collect());
                let subject = Subject::new(&subject).unwrap();
                let matched = Pattern::exact(&pattern).unwrap().matches_without_backtracking(subject);
                prop_assert_eq!(matched, by_recursion(&steps, &words), "{}", pattern);
            }
        }
    }
}
