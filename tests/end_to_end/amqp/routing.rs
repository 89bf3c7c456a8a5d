//! The edges of topic wildcards.

use super::peer::*;

/// The plainest statement of the rule.
fn matches(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| matches(rest, &key[skipped..])),
        ([wanted, pattern @ ..], [word, key @ ..]) => (*wanted == "*" || wanted == word) && matches(pattern, key),
        _ => pattern.is_empty() && key.is_empty(),
    }
}

/// Every key of one to `longest` words.
fn keys_of(alphabet: &[&str], longest: usize) -> Vec<String> {
    let shorter = if longest > 1 { keys_of(alphabet, longest - 1) } else { Vec::new() };
    let longer = shorter.iter().flat_map(|key| alphabet.iter().map(move |word| format!("{key}.{word}")));
    alphabet.iter().map(|word| word.to_string()).chain(longer).collect()
}

/// The empty key has no words, rather than an empty one.
fn words(key: &str) -> Vec<&str> {
    key.split('.').filter(|_| !key.is_empty()).collect()
}

#[test]
fn a_hash_matches_no_word_too_and_a_star_exactly_one() {
    with_peers("", async |_, peer| {
        for pattern in ["eu.*.fx.#", "eu.*"] {
            peer.queue(pattern, "").await;
            peer.bind(pattern, "amq.topic", pattern).await;
        }
        for key in ["eu.de.fx", "eu.de.fx.spot", "eu.de"] {
            peer.publish("amq.topic", key, [key]).await;
        }
        assert_eq!(peer.drain("eu.*.fx.#").await, ["eu.de.fx", "eu.de.fx.spot"]);
        assert_eq!(peer.drain("eu.*").await, ["eu.de"]);
    });
}

#[test]
fn every_short_pattern_gets_each_key_that_it_matches_once() {
    with_peers("", async |_, peer| {
        let (patterns, keys) = (keys_of(&["a", "", "*", "#"], 3), keys_of(&["a", "b", ""], 4));
        for pattern in &patterns {
            peer.queue_with(&format!("q {pattern}"), Default::default(), "").await.unwrap();
            peer.bind(&format!("q {pattern}"), "amq.topic", pattern).await;
        }
        for key in &keys {
            peer.publish("amq.topic", key, [key]).await;
        }
        for pattern in &patterns {
            let expected = Vec::from_iter(keys.iter().filter(|key| matches(&words(pattern), &words(key))).cloned());
            assert_eq!(peer.drain(&format!("q {pattern}")).await, expected, "{pattern:?}");
        }
    });
}
