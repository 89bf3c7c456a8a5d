//! Decides whether the items of an access list, taken together, match every address that a filter matches.

use std::collections::BTreeSet;

use crate::address::{ChannelRange, Pattern, Step};

/// A pattern that takes more steps than this to decide is refused. Only several `#` on both sides come near it.
const MAX_EFFORT: usize = 200_000;

/// The ways in which the items can have matched the words so far. Each is an item's index and the index of its next
/// step.
type Places = Vec<(usize, usize)>;

/// Returns whether every subject that matches `pattern` also matches one of `items`, and adds the work to `effort`.
///
/// A word that no item names is the hardest to match, so one such word stands for every word that a wildcard may be.
pub fn patterns_cover<'a>(items: impl Iterator<Item = &'a Pattern>, pattern: &Pattern, effort: &mut usize) -> bool {
    let items: Vec<Vec<_>> = items.map(|item| item.steps().collect()).collect();
    // A subject has at least one word.
    let first = pattern.steps().all(|step| step == Step::Many).then_some(Step::One);
    let (mut cases, limit) =
        (BTreeSet::from([widen(&items, (0..items.len()).map(|item| (item, 0)))]), *effort + MAX_EFFORT);
    for step in first.into_iter().chain(pattern.steps()) {
        let mut ahead = Vec::from_iter(cases.iter().cloned());
        if step != Step::Many {
            cases.clear();
        }
        while let Some(places) = ahead.pop() {
            *effort += 8 + places.len();
            if *effort > limit {
                return false;
            }
            let next = advance(&items, &places, step);
            if cases.insert(next.clone()) && step == Step::Many {
                ahead.push(next);
            }
        }
    }
    cases.iter().all(|places| places.iter().any(|&(item, at)| at == items[item].len()))
}

/// Returns the places that the items reach after matching one more word.
fn advance(items: &[Vec<Step<'_>>], places: &Places, word: Step<'_>) -> Places {
    let next = places.iter().filter_map(|&(item, at)| match *items[item].get(at)? {
        Step::Many => Some((item, at)),
        step => (step == Step::One || step == word).then_some((item, at + 1)),
    });
    widen(items, next)
}

/// Adds the places behind each `#`, which may match no word.
fn widen(items: &[Vec<Step<'_>>], places: impl Iterator<Item = (usize, usize)>) -> Places {
    let last = |item: usize, at: usize| at + items[item][at..].iter().take_while(|&&step| step == Step::Many).count();
    let mut places: Places = places.flat_map(|(item, at)| (at..=last(item, at)).map(move |at| (item, at))).collect();
    places.sort_unstable();
    places.dedup();
    places
}

pub fn channels_cover(items: &[ChannelRange], range: &ChannelRange, effort: &mut usize) -> bool {
    cover_beneath(items, range.fixed(), range.next_bytes(), effort)
}

/// Whether the items hold every channel that starts with `start` and then one of the bytes in `next`.
fn cover_beneath(items: &[ChannelRange], start: &[u8], next: impl Iterator<Item = u8>, effort: &mut usize) -> bool {
    *effort += items.len();
    let mut is_taken = [false; 256];
    for item in items.iter().filter(|item| start.starts_with(item.fixed())) {
        match start.get(item.fixed().len()) {
            Some(byte) if item.next_bytes().contains(byte) => return true,
            Some(_) => {}
            None => item.next_bytes().for_each(|byte| is_taken[usize::from(byte)] = true),
        }
    }
    let mut rest = next.filter(|&byte| !is_taken[usize::from(byte)]).map(|byte| [start, &[byte]].concat());
    rest.all(|start| {
        !ChannelRange::is_start(&start) || start.len() < 4 && cover_beneath(items, &start, 0..=255, effort)
    })
}
