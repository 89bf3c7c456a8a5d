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
            CatalogError::DiskFull | CatalogError::Refused(Refusal::DiskFull) => StatusCode::INSUFFICIENT_STORAGE,
            CatalogError::Refused(Refusal::NotOnChannels) => StatusCode::BAD_REQUEST,
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, error)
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
