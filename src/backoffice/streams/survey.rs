//! Asks the streams' owners what they hold, for the routes, the alarms, the metrics and the definitions.

use std::sync::{Arc, LazyLock};

use axum::http::StatusCode;
use tokio::time::{Instant, sleep, timeout_at};

use crate::access::User;
use crate::backoffice::Office;
use crate::backoffice::error::ApiError;
use crate::backoffice::query::Target;
use crate::backoffice::shards::RETRY_PAUSE;
use crate::catalog::Reply;
use crate::catalog::stream::{ConsumerState, Stream, StreamReply, StreamRequest, StreamState};
use crate::placement::ShardSet;
use crate::shard::Stopped;

/// How many streams are asked at once.
const WINDOW: usize = 64;

pub struct StreamRow {
    pub stream: Arc<Stream>,
    pub state: StreamState,
    /// Its consumers, in the order of their names.
    pub consumers: Vec<ConsumerState>,
}

impl StreamRow {
    /// Returns the lag of the consumer that is furthest behind.
    pub fn lag(&self) -> u64 {
        self.consumers.iter().map(lag_of).max().unwrap_or(0)
    }
}

/// Counts the messages that a consumer has yet to be sent or to acknowledge.
pub fn lag_of(consumer: &ConsumerState) -> u64 {
    consumer.pending + consumer.unacked as u64
}

/// Returns a user with every right. The routes have checked the caller's role, and a monitor has no read list.
pub fn administrators() -> Arc<User> {
    static USER: LazyLock<Arc<User>> = LazyLock::new(|| Arc::new(User::administrator(User::ADMINISTRATORS)));
    USER.clone()
}

pub fn unexpected_reply() -> ApiError {
    ApiError::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        "the stream's answer does not fit the request; report this as a bug",
    )
}

/// Sends a request to a stream's owner at once, and returns the future of its reply.
///
/// In a cluster the request is lost if its owner is. One that only reads is then sent again, for a while.
pub fn ask_as(
    office: &Office,
    stream: &Arc<Stream>,
    user: Arc<User>,
    request: StreamRequest,
) -> impl Future<Output = Result<StreamReply, ApiError>> + use<> {
    let only_reads =
        matches!(request, StreamRequest::State { .. } | StreamRequest::Consumers { .. } | StreamRequest::Get(_));
    let (office, stream, controls, asked) = (office.clone(), stream.clone(), office.controls.clone(), stream.clone());
    let send = move || {
        let (stream, user, request) = (asked.clone(), user.clone(), request.clone());
        controls.request(move |admin, it| admin.ask_stream(&stream, user, request, it))
    };
    let (mut response, deadline) = (send(), office.deadline());
    async move {
        loop {
            match response.await {
                Ok(Ok(Reply::OfStream(reply))) => return Ok(reply),
                Ok(Ok(_)) => return Err(unexpected_reply()),
                Ok(Err(refusal)) => return Err(refusal.into()),
                Err(Stopped) if office.peering.is_none() => return Err(Stopped.into()),
                Err(Stopped) if only_reads && Instant::now() < deadline => sleep(RETRY_PAUSE).await,
                Err(Stopped) => break,
            }
            response = send();
        }
        let owner = Target::owner(office.look(move |it| stream.owner(it.placement())).await?);
        Err(office.refusal(owner, if only_reads { "has not answered" } else { "may or may not have done this" }))
    }
}

pub async fn ask(office: &Office, stream: &Arc<Stream>, request: StreamRequest) -> Result<StreamReply, ApiError> {
    ask_as(office, stream, administrators(), request).await
}

/// Asks for a stream's figures at once, and returns the future of its row.
pub fn one(office: &Office, stream: Arc<Stream>) -> impl Future<Output = Result<StreamRow, ApiError>> + use<> {
    let [state, consumers] = [
        StreamRequest::State { subjects: None, offset: 0, lists_deleted: false },
        StreamRequest::Consumers { offset: 0, most: usize::MAX, has_details: true },
    ]
    .map(|request| ask_as(office, &stream, administrators(), request));
    async {
        match (state.await?, consumers.await?) {
            (StreamReply::State(state), StreamReply::Consumers { page, .. }) => {
                Ok(StreamRow { stream, state: *state, consumers: page })
            }
            _ => Err(unexpected_reply()),
        }
    }
}

/// Returns every stream in the order of their names, apart from any that is deleted meanwhile.
pub async fn all(office: &Office) -> Result<Vec<StreamRow>, ApiError> {
    let (streams, mut rows) = (office.look(|it| Vec::from_iter(it.catalog().streams().cloned())).await?, Vec::new());
    for window in streams.chunks(WINDOW) {
        for row in Vec::from_iter(window.iter().map(|stream| one(office, stream.clone()))) {
            match row.await {
                Err(error) if error.status() == StatusCode::NOT_FOUND => {}
                row => rows.push(row?),
            }
        }
    }
    Ok(rows)
}

/// Like [`all`], but only for the streams of these partitions, and without those whose owners do not answer soon.
pub async fn of_partitions(office: &Office, partitions: ShardSet) -> Result<Vec<StreamRow>, ApiError> {
    if office.peering.is_none() {
        return all(office).await;
    }
    let streams = office.look(move |it| {
        Vec::from_iter(
            it.catalog().streams().filter(|stream| partitions.contains(stream.owner(it.placement()))).cloned(),
        )
    });
    let mut rows = Vec::new();
    for window in streams.await?.chunks(WINDOW) {
        let deadline = Instant::now() + 2 * office.cluster_timeout();
        for row in Vec::from_iter(window.iter().map(|stream| one(office, stream.clone()))) {
            rows.extend(timeout_at(deadline, row).await.ok().and_then(Result::ok));
        }
    }
    Ok(rows)
}
