//! The log's groups and records, and the store's records inside them.
#![no_main]

use corecast::log::format::{Group, RECORD_HEAD, open_record, seal_record};
use corecast::partition::store::Record;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(record) = Record::decode(input, &mut Vec::new()) {
        let mut out = Vec::new();
        let tail = record.encode(&mut out);
        out.extend(tail);
        assert_eq!(Record::decode(&out, &mut Vec::new()).as_ref(), Some(&record));
    }
    if let Some(group) = Group::decode(input, 0) {
        assert!(input.starts_with(&group.encode()));
    }
    if let Some(body) = open_record(1, 0, input) {
        assert!(input[RECORD_HEAD..].starts_with(body));
    }
    if let Some(&first) = input.first() {
        let mut record = [&[0; RECORD_HEAD], input].concat();
        seal_record(1, 4096, &mut record);
        assert_eq!((open_record(1, 4096, &record), open_record(1, 0, &record)), (Some(input), None));
        let place = usize::from(first) % record.len();
        record[place] ^= 1;
        assert_eq!(open_record(1, 4096, &record), None);
    }
});
