//! Rewrites a pattern as the filters that streams and their consumers take, which are in NATS's notation.

use super::escape::unescape;
use super::pattern::{Pattern, Step};
use super::rules::{Rule, SubjectError};

impl Pattern {
    /// Returns filters in NATS's notation that do not overlap, and together match the same subjects as this pattern.
    /// `ICE.A` gives `ICE.A` and `ICE.A.>`.
    ///
    /// It fails for a pattern that NATS cannot express, such as one with a word after a `#`.
    pub fn to_nats_filters(&self) -> Result<Vec<String>, SubjectError> {
        let refuse = || Rule::NotForStreams.broken_by("pattern", self.to_string().as_bytes());
        let (mut words, mut is_open_ended) = (Vec::new(), false);
        for step in self.steps() {
            match step {
                Step::Many => is_open_ended = true,
                Step::One => words.push("*".to_owned()),
                Step::Word(word) => {
                    let mut raw = Vec::new();
                    unescape(word.as_bytes(), &mut raw);
                    // NATS would read these as wildcards, or as two words.
                    let is_plain = |raw: &String| !matches!(&**raw, "*" | ">") && !raw.contains('.');
                    let raw = String::from_utf8(raw).ok().filter(|raw| is_plain(raw) && !is_open_ended);
                    words.push(raw.ok_or_else(refuse)?);
                }
            }
        }
        let head = words.join(".");
        Ok(match words.last().map(String::as_str) {
            _ if !is_open_ended => vec![head],
            None => vec![">".into()],
            Some("*") => vec![format!("{}>", &head[..head.len() - 1])],
            Some(_) => vec![head.clone(), head + ".>"],
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::Subject;

    #[test]
    fn a_literal_becomes_itself_and_all_beneath_it_and_an_inner_hash_is_refused() {
        let filters = |text| Pattern::new(text).unwrap().to_nats_filters().ok().map(|all| all.join(" "));
        for (pattern, expected) in
            [("ais", "ais ais.>"), ("*", ">"), ("a.>", "a.>"), ("a.*", "a.*"), ("a.#.*", "a.>"), ("a%2Cb.*", "a,b.*")]
        {
            assert_eq!(filters(pattern).as_deref(), Some(expected));
        }
        assert_eq!(["#.a", "a.>.b", "a.%2A"].map(filters), [None, None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn exactly_one_filter_matches_each_subject_of_the_pattern(
            pattern in r"[ab*#](\.[ab*#]){0,3}(\.>)?",
            subjects in prop::collection::vec(r"[ab](\.[ab]){0,4}", 20),
        ) {
            let pattern = Pattern::new(&pattern).unwrap();
            let Ok(filters) = pattern.to_nats_filters() else { return Ok(()) };
            for subject in subjects.iter().map(|text| Subject::new(text).unwrap()) {
                let matching = filters.iter().filter(|it| Pattern::nats(it.as_bytes()).unwrap().matches(subject));
                prop_assert_eq!(matching.count(), usize::from(pattern.matches(subject)));
            }
        }
    }
}
