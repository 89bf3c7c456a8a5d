//! `/api/openapi.json`. It is the same for every broker, so it needs no login.
//!
//! `tests/clients/python/test_openapi.py` holds it to the routes and their replies.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use super::Office;

const DESCRIPTION: &str = include_str!("openapi.json");

pub fn routes() -> Router<Office> {
    Router::new().route("/api/openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], DESCRIPTION)))
}
