//! Asks the streams' owners what they hold, for the routes, the alarms, the metrics and the definitions.

use std::sync::{Arc, LazyLock};

use axum::http::StatusCode;

use crate::access::User;
use crate::backoffice::Office;
use crate::backoffice::error::ApiError;
use crate::catalog::Reply;
use crate::catalog::stream::{ConsumerState, Stream, StreamReply, StreamRequest, StreamState};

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
pub fn ask_as(
    office: &Office,
    stream: &Arc<Stream>,
    user: Arc<User>,
    request: StreamRequest,
) -> impl Future<Output = Result<StreamReply, ApiError>> + use<> {
    let stream = stream.clone();
    let response = office.controls.request(move |admin, it| admin.ask_stream(&stream, user, request, it));
    async {
        match response.await?? {
            Reply::OfStream(reply) => Ok(reply),
            _ => Err(unexpected_reply()),
        }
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
