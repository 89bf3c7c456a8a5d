//! Turns the reason why a request is refused into an HTTP status and a JSON body. The routes word the reasons.

use std::fmt::Display;

use axum::Json;
use axum::http::header::WWW_AUTHENTICATE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::access::LoginError;
use crate::catalog::CatalogError;
use crate::catalog::stream::StreamError;
use crate::message::stored::Refusal;
use crate::shard::Stopped;

/// A refusal, which is sent as `{"error": reason}`. The reason names the cause and the remedy, and never a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct ApiError {
    status: StatusCode,
    reason: String,
}

/// The body of every refusal.
#[derive(Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorBody {
    /// The cause, and after a semicolon the remedy.
    error: String,
}

impl ApiError {
    pub fn new(status: StatusCode, reason: impl Display) -> Self {
        Self { status, reason: reason.to_string() }
    }

    pub fn bad_request(reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// Puts what was being done ahead of the reason.
    pub fn within(self, context: &str) -> Self {
        Self::new(self.status, format_args!("{context}: {}", self.reason))
    }

    pub fn forbidden(reason: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }
}

impl From<Stopped> for ApiError {
    fn from(stopped: Stopped) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, stopped)
    }
}

impl From<LoginError> for ApiError {
    fn from(error: LoginError) -> Self {
        let is_busy = error == LoginError::Busy;
        Self::new(if is_busy { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::UNAUTHORIZED }, error)
    }
}

impl From<CatalogError> for ApiError {
    fn from(error: CatalogError) -> Self {
        let status = match error {
            CatalogError::Stream(error) => return error.into(),
            CatalogError::DiskFull | CatalogError::Refused(Refusal::DiskFull) => StatusCode::INSUFFICIENT_STORAGE,
            CatalogError::Refused(
                Refusal::NotOnChannels
                | Refusal::BadDelay
                | Refusal::BadTime
                | Refusal::TwoTimes
                | Refusal::TooLate
                | Refusal::KeyTooLong,
            ) => StatusCode::BAD_REQUEST,
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, error)
    }
}

/// JetStream's clients fix the numbers and some of the texts, which call a bad setting the server's fault and give no
/// remedy. Here they get this API's statuses, and the common ones a remedy.
impl From<StreamError> for ApiError {
    fn from(StreamError { code, err_code, description }: StreamError) -> Self {
        let (status, remedy) = match (err_code, code) {
            (10058, _) => (StatusCode::CONFLICT, "; change that stream, or choose another name"),
            (10065, _) => (StatusCode::CONFLICT, "; a subject is kept by one stream only, so narrow one of the two"),
            (10014, _) => (StatusCode::NOT_FOUND, "; `corecast stream info` lists those that there are"),
            (10037 | 10043 | 10057, _) => (StatusCode::NOT_FOUND, "; read the list again"),
            (_, 403) => (StatusCode::FORBIDDEN, ""),
            (_, 404) => (StatusCode::NOT_FOUND, ""),
            (_, 503) => (StatusCode::SERVICE_UNAVAILABLE, ""),
            _ => (StatusCode::BAD_REQUEST, ""),
        };
        let remedy = if description.contains("; ") { "" } else { remedy };
        Self::new(status, description.replace(char::is_control, " ") + remedy)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(ErrorBody { error: self.reason })).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static(r#"Basic realm="corecast", charset="UTF-8""#);
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        }
        response
    }
}
