//! Permission lists: a filter that a list covers matches nothing that the list forbids.
#![no_main]

use corecast::access::{AccessList, Hint};
use corecast::address::{Address, Channel, ChannelSet, Filter, Pattern, Subject};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let mut lines = input.split('\n');
    let [list, filter, name] = [(); 3].map(|()| lines.next().unwrap_or("a"));
    let Ok(list) = list.parse::<AccessList>() else { return };
    let again: AccessList = list.as_str().parse().unwrap();
    assert_eq!(again.to_string(), list.to_string());

    let filters = [Pattern::new(filter).ok().map(Filter::from), filter.parse::<ChannelSet>().ok().map(Filter::from)];
    let addresses = [Subject::new(name).ok().map(Address::from), name.parse::<Channel>().ok().map(Address::from)];
    let mut hint = Hint::default();
    for address in addresses.into_iter().flatten() {
        let is_allowed = list.allows(address, &mut hint);
        assert_eq!(again.allows(address, &mut Hint::default()), is_allowed);
        for filter in filters.iter().flatten() {
            assert!(is_allowed || !(list.covers(filter, &mut 100_000) && filter.matches(address)));
        }
    }
});
