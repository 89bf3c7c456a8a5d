//! Chooses the series about streams and their consumers.

use std::cmp::Reverse;

use super::scrape::{Labels, Scrape};
use crate::backoffice::streams::survey::{StreamRow, lag_of};
use crate::catalog::stream::ConsumerState;

/// How many streams, and how many durable consumers, have series of their own.
const NAMED: usize = 100;

pub fn add(scrape: &mut Scrape, mut rows: Vec<StreamRow>) {
    let missed = |row: &StreamRow| row.state.gap.map_or(0, |gap| gap.messages);
    scrape.one("corecast_streams", "Streams.", rows.len() as f64);
    // Those that have missed messages come first, so that an alert on them does not depend on their size.
    rows.sort_by_key(|row| Reverse((missed(row) > 0, row.state.bytes)));
    let mut each = |name, help, figure: &dyn Fn(&StreamRow) -> u64| {
        let series = rows.iter().take(NAMED).map(|row| (labels_of(row), figure(row) as f64));
        scrape.several(name, &format!("{help}, for each of up to {NAMED} streams."), series);
    };
    each("corecast_stream_messages", "Messages that are kept", &|it| it.state.messages);
    each("corecast_stream_bytes", "Bytes that are kept", &|it| it.state.bytes);
    each("corecast_stream_stored_messages_total", "The last sequence number", &|it| it.state.last_sequence);
    each("corecast_stream_missed_messages_total", "Messages that there was no room for", &missed);
    each("corecast_stream_consumers", "Consumers", &|it| it.state.consumer_count as u64);
    each("corecast_stream_lag_messages", "The lag of the consumer that is furthest behind", &StreamRow::lag);

    // Other consumers have random names, each of which would start a new series.
    let consumers = rows.iter().flat_map(|row| row.consumers.iter().map(move |it| (row, it)));
    let mut durables = Vec::from_iter(consumers.filter(|(_, it)| !it.consumer.config.durable_name.is_empty()));
    durables.sort_by_key(|(_, it)| Reverse(lag_of(it)));
    let mut each = |name, help, figure: fn(&ConsumerState) -> u64| {
        let series = durables.iter().take(NAMED).map(|(row, it)| {
            let mut labels = labels_of(row);
            labels.push(("consumer", it.consumer.config.name.to_string()));
            (labels, figure(it) as f64)
        });
        scrape.several(name, &format!("{help}, for the {NAMED} durable consumers that are furthest behind."), series);
    };
    each("corecast_stream_consumer_lag_messages", "Messages not yet sent or not yet acknowledged", lag_of);
    each("corecast_stream_consumer_unacknowledged_messages", "Messages not yet acknowledged", |it| it.unacked as u64);
}

fn labels_of(row: &StreamRow) -> Labels {
    vec![("stream", row.stream.config.name.to_string())]
}
