//! Handles the requests that list streams or consumers, or sum them up.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::info::{self, API_LEVEL};
use super::request::{ApiRequest, Outcome, Unfinished};
use super::streams::{COUNTS, filter_in};
use crate::broker::StreamHandle;
use crate::catalog::Reply;
use crate::catalog::stream::{StorageKind, Stream, StreamError, StreamReply, StreamRequest, StreamState, Usage};

const NAMES_IN_A_PAGE: usize = 1024;
const INFOS_IN_A_PAGE: usize = 256;

/// Asks the owners of several streams for their counts, one after another.
#[derive(Default)]
pub struct Survey {
    has_started: bool,
    /// How many streams match the request, of which only one page is asked.
    total: usize,
    /// The last of these is asked next.
    ahead: Vec<Arc<Stream>>,
    states: Vec<(Arc<Stream>, StreamState)>,
    usage: Usage,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Page {
    offset: usize,
    subject: String,
}

impl Survey {
    /// Succeeds once all have answered. A stream that is deleted meanwhile is left out.
    fn run(&mut self, request: &mut ApiRequest<'_, '_>, page: &Page, most: usize) -> Outcome<()> {
        if !std::mem::replace(&mut self.has_started, true) {
            let all = visible(request, &page.subject)?;
            (self.total, self.ahead) = (all.len(), all.into_iter().skip(page.offset).take(most).rev().collect());
        }
        if let Some(response) = request.response.take()
            && let Some(stream) = self.ahead.pop()
            && let Ok(Reply::OfStream(StreamReply::State(state))) = response
        {
            self.states.push((stream, *state));
        }
        let Some(next) = self.ahead.last() else { return Ok(()) };
        StreamHandle(request.broker).ask(next, COUNTS);
        Err(Unfinished::Asked)
    }

    /// Sums up all the streams that the user may see. It asks each shard once, since clients ask before each new bucket.
    fn sum_up(&mut self, request: &mut ApiRequest<'_, '_>) -> Outcome<Usage> {
        if !std::mem::replace(&mut self.has_started, true) {
            self.ahead = visible(request, "")?;
            self.ahead.sort_by_cached_key(|stream| StreamHandle(request.broker).owner(stream));
            self.total = self.ahead.len();
        }
        match request.response.take() {
            Some(Ok(Reply::OfStream(StreamReply::Usage(usage)))) => {
                self.usage.add(usage);
                self.ahead.truncate(self.start_of_last_shard(request));
            }
            // The stream that was asked has been deleted, so another of its shard is asked.
            Some(_) => _ = self.ahead.pop(),
            None => {}
        }
        let Some(last) = self.ahead.last() else { return Ok(self.usage) };
        let of_shard = &self.ahead[self.start_of_last_shard(request)..];
        let ids = |kind| of_shard.iter().filter(|it| it.config.storage == kind).map(|it| it.id).collect();
        StreamHandle(request.broker).ask(last, StreamRequest::Usage([StorageKind::Memory, StorageKind::File].map(ids)));
        Err(Unfinished::Asked)
    }

    fn start_of_last_shard(&self, request: &mut ApiRequest<'_, '_>) -> usize {
        let last = self.ahead.last().map(|stream| StreamHandle(request.broker).owner(stream));
        self.ahead.partition_point(|stream| Some(StreamHandle(request.broker).owner(stream)) < last)
    }
}

/// Gives the streams that the user may read or change. With a subject, it gives those that keep some of that.
fn visible(request: &mut ApiRequest<'_, '_>, subject: &str) -> Result<Vec<Arc<Stream>>, StreamError> {
    let (filter, broker) = (filter_in(subject)?, &mut *request.broker);
    let keeps = |stream: &Stream| filter.iter().all(|it| stream.config.subjects.iter().any(|own| own.overlaps(it)));
    let may_see =
        |stream: &Stream| stream.may_change(broker.user()) || stream.may_read(broker.user(), filter.as_slice());
    let found: Vec<_> = broker.catalog().streams().filter(|stream| keeps(stream) && may_see(stream)).cloned().collect();
    let count = broker.catalog().streams().len();
    broker.count_matching(8 * count);
    Ok(found)
}

pub fn stream_names(request: &mut ApiRequest<'_, '_>) -> Outcome<Value> {
    let Page { offset, subject } = request.read()?;
    let all = visible(request, &subject)?;
    let names = Vec::from_iter(all.iter().skip(offset).take(NAMES_IN_A_PAGE).map(|stream| &stream.config.name));
    let (total, names) = (all.len(), Some(names).filter(|names| !names.is_empty()));
    Ok(json!({ "total": total, "offset": offset.min(total), "limit": NAMES_IN_A_PAGE, "streams": names }))
}

pub fn streams(request: &mut ApiRequest<'_, '_>, survey: &mut Survey) -> Outcome<Value> {
    let page: Page = request.read()?;
    survey.run(request, &page, INFOS_IN_A_PAGE)?;
    let total = survey.total;
    let infos = Vec::from_iter(survey.states.iter().map(|(stream, state)| info::stream(stream, state, request.broker)));
    request.broker.count_matching(1024 * infos.len());
    Ok(json!({ "total": total, "offset": page.offset.min(total), "limit": INFOS_IN_A_PAGE, "streams": infos }))
}

/// `calls` counts the connection's requests so far, and those of them that were refused.
pub fn account(request: &mut ApiRequest<'_, '_>, survey: &mut Survey, calls: (u64, u64)) -> Outcome<Value> {
    let Usage { bytes: [memory, storage], consumers } = survey.sum_up(request)?;
    Ok(json!({
        "memory": memory,
        "storage": storage,
        "reserved_memory": 0,
        "reserved_storage": 0,
        "streams": survey.total,
        "consumers": consumers,
        "limits": {
            "max_memory": -1,
            "max_storage": -1,
            "max_streams": -1,
            "max_consumers": -1,
            "max_ack_pending": -1,
            "memory_max_stream_bytes": -1,
            "storage_max_stream_bytes": -1,
            "max_bytes_required": false,
        },
        "api": { "level": API_LEVEL, "total": calls.0, "errors": calls.1 },
    }))
}

pub fn consumers(request: &mut ApiRequest<'_, '_>, stream: &str, has_details: bool) -> Outcome<Value> {
    let (Page { offset, .. }, stream) = (request.read()?, request.stream(stream)?);
    let most = if has_details { INFOS_IN_A_PAGE } else { NAMES_IN_A_PAGE };
    let reply = request.ask(&stream, StreamRequest::Consumers { offset, most, has_details })?;
    let StreamReply::Consumers { total, page } = reply else { unreachable!("a list was asked for") };
    let rows = Vec::from_iter(page.iter().map(|state| match has_details {
        true => info::consumer(&stream, state, request.broker),
        false => json!(state.consumer.config.name),
    }));
    request.broker.count_matching(256 * rows.len());
    Ok(json!({ "total": total, "offset": offset.min(total), "limit": most, "consumers": rows }))
}
