//! Subjects, patterns, channels and channel sets, and the matcher against the plain rule.
#![no_main]

use corecast::address::{Address, Channel, ChannelSet, Filter, Pattern, Subject};
use corecast::routing::matcher::Matcher;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (text, name) = input.split_once('\n').unwrap_or((input, input));
    let (subject, channel) = (Subject::new(name).ok(), name.parse::<Channel>().ok());
    let set = text.parse::<ChannelSet>().ok();
    if let Some(channel) = channel {
        assert_eq!(channel.to_string().parse().ok(), Some(channel));
    }
    if let Some(set) = &set {
        assert_eq!(set.to_string().parse().ok().as_ref(), Some(set));
    }

    let patterns = [Pattern::new(text), Pattern::exact(text)].into_iter().flatten().map(Filter::from);
    for filter in patterns.chain(set.map(Filter::from)) {
        let mut matcher = Matcher::default();
        matcher.insert(&filter, 0);
        for address in subject.map(Address::from).into_iter().chain(channel.map(Address::from)) {
            assert_eq!(matcher.matches(&address).len(), usize::from(filter.matches(address)));
        }
    }
});
