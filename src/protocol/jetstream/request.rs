//! Holds what the handlers of the API's requests work with, and the steps that they all need.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::broker::{Handle, StreamHandle};
use crate::catalog::stream::{Stream, StreamError, StreamReply, StreamRequest, from_json};
use crate::catalog::{CatalogError, Reply, Request, Response};
use crate::connections::Wait;

/// The most bytes in the body of a request.
const MAX_REQUEST_BYTES: usize = 256 * 1024;

pub struct ApiRequest<'a, 'b> {
    pub broker: &'a mut Handle<'b>,
    pub body: &'a [u8],
    /// The response to what the handler asked when it was last called.
    pub response: Option<Response>,
}

pub type Outcome<T> = Result<T, Unfinished>;

/// Why a handler has no answer.
pub enum Unfinished {
    Refused(StreamError),
    /// It has asked the controller or the stream's owner, and is called again with the response.
    Asked,
    /// It is called again once the broker has woken the connection.
    Wait,
}

impl From<StreamError> for Unfinished {
    fn from(error: StreamError) -> Self {
        Self::Refused(error)
    }
}

impl From<Wait> for Unfinished {
    fn from(_: Wait) -> Self {
        Self::Wait
    }
}

/// Reads a body as a JSON object. An empty body is an object without keys.
pub fn object_in(body: &[u8]) -> Result<Map<String, Value>, StreamError> {
    if body.len() > MAX_REQUEST_BYTES {
        let why = format!("the request has {} bytes, over the limit of {MAX_REQUEST_BYTES}; shorten it", body.len());
        return Err(StreamError::new(400, 10003, why));
    }
    let object = (!body.trim_ascii().is_empty()).then(|| serde_json::from_slice::<Option<_>>(body));
    Ok(object.transpose().map_err(StreamError::bad_json)?.flatten().unwrap_or_default())
}

impl ApiRequest<'_, '_> {
    pub fn object(&mut self) -> Result<Map<String, Value>, StreamError> {
        self.broker.count_matching(256 + 4 * self.body.len());
        object_in(self.body)
    }

    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T, StreamError> {
        from_json(self.object()?.into())
    }

    pub fn check_empty(&mut self) -> Result<(), StreamError> {
        let is_empty = self.object().is_ok_and(|object| object.is_empty());
        if is_empty { Ok(()) } else { Err(StreamError::new(400, 10038, "expected an empty request payload")) }
    }

    pub fn stream(&self, name: &str) -> Result<Arc<Stream>, StreamError> {
        self.broker.catalog().find_stream(name).cloned().ok_or_else(StreamError::no_stream)
    }

    /// Takes the reply to what was last asked, if anything was.
    pub fn reply(&mut self) -> Result<Option<Reply>, StreamError> {
        self.response.take().transpose().map_err(|error| match error {
            CatalogError::Stream(error) => error,
            CatalogError::Revoked => StreamError::forbidden(error),
            other => StreamError::new(500, 10047, other),
        })
    }

    /// Gives the owner's reply to a request, which is made now unless that has been done.
    pub fn ask(&mut self, stream: &Stream, request: StreamRequest) -> Outcome<StreamReply> {
        if let Some(Reply::OfStream(reply)) = self.reply()? {
            return Ok(reply);
        }
        StreamHandle(self.broker).ask(stream, request);
        Err(Unfinished::Asked)
    }

    /// Asks the controller, once the connection's earlier messages have reached their streams.
    pub fn ask_controller<T>(&mut self, request: Request) -> Outcome<T> {
        self.broker.flush()?;
        self.broker.ask_controller(request);
        Err(Unfinished::Asked)
    }
}
