//! Reads JSON bodies within limits of size and time, and words their errors without quoting a value, which may be a
//! password. What a body means is left to its route.

use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use bytesize::ByteSize;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde_json::error::Category;
use tokio::time::{Instant, timeout_at};

use super::Office;
use super::error::ApiError;

const MAX_BODY_BYTES: usize = 256 * 1024;
/// The slowest rate at which a body may come: each time that this many bytes have come, the rest gets another second.
const BYTES_A_SECOND: usize = 64 * 1024;

/// An extractor that parses a request's JSON body as `T`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Office> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, office: &Office) -> Result<Self, ApiError> {
        parse(&read(office, request, MAX_BODY_BYTES).await?).map(Self).map_err(ApiError::bad_request)
    }
}

/// Reads the bytes of a body whose content type is JSON, up to `limit`.
pub async fn read(office: &Office, request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    // No HTML form can send this content type, so a form on another site cannot reach a route.
    let kind = request.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
    if !kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json")) {
        let why = "the body must be JSON; send it with Content-Type: application/json";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why));
    }
    let (mut body, mut bytes) = (request.into_body(), Vec::new());
    let first_deadline = Instant::now() + office.settings.borrow().client_timeout;
    loop {
        if body.size_hint().lower().saturating_add(bytes.len() as u64) > limit as u64 {
            let why = format!("the body is over the limit of {}; send it in smaller parts", ByteSize(limit as u64));
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        let deadline = first_deadline + Duration::from_secs((bytes.len() / BYTES_A_SECOND) as u64);
        match timeout_at(deadline, body.frame()).await {
            Ok(None) => return Ok(bytes),
            Ok(Some(Ok(frame))) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Ok(Some(Err(_))) => return Err(ApiError::bad_request("the body is cut short or damaged; send it again")),
            Err(_) => {
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly; send it again"));
            }
        }
    }
}

/// Reads an object. An error is one line, which says where the fault is and leaves out any value of the wrong type.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // serde would take an array for a struct's fields in order.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err("this is not a JSON object; give one, in UTF-8".into());
    }
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|it| explain(it.inner(), it.path()))?;
    reader.end().map(|()| value).map_err(|error| explain(&error, ""))
}

fn explain(error: &serde_json::Error, path: impl ToString) -> String {
    let message = error.to_string();
    if error.classify() != Category::Data {
        return format!("this is not valid JSON: {message}; correct it");
    }
    // The path to the field replaces the line and the column, which mean nothing to someone whose tool wrote the JSON.
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message).to_owned();
    let quotes_value = ["invalid type", "invalid value", "unknown variant"].iter().any(|it| message.starts_with(it));
    let message = match message.rsplit_once(", expected ") {
        Some((_, wanted)) if quotes_value => {
            format!("wrong value; write {}", wanted.replace("a nonzero usize", "a whole number above 0"))
        }
        _ if message.starts_with("missing field") => format!("{message}; add it"),
        _ => message,
    };
    let place = Some(path.to_string()).filter(|path| path != ".").map(|path| path + ": ");
    (place.unwrap_or_default() + &message).replace(char::is_control, " ")
}
