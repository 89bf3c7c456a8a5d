//! The routes for AMQP's virtual hosts, exchanges, queues and bindings. The catalog stores them, and what is made here
//! passes the same checks as an import.
//!
//! A list takes only `Arc`s from the shard, and is filtered and sorted on another thread.

mod bindings;
mod exchanges;
mod hosts;
mod queues;

use std::fmt::Display;
use std::sync::Arc;

use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;

use super::Office;
use super::definitions::named;
use super::error::ApiError;

pub fn routes() -> OpenApiRouter<Office> {
    hosts::routes().merge(exchanges::routes()).merge(queues::routes()).merge(bindings::routes())
}

/// Returns whether `name` passes a query's filter. An empty filter lets every name pass.
fn passes(filter: &str, name: &str) -> bool {
    filter.is_empty() || filter == name
}

fn not_found(what: impl Display) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format_args!("there is no {what}; check the name"))
}

fn conflict(why: impl Display) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, why)
}

fn taken(what: impl Display) -> ApiError {
    conflict(format_args!("{what} is there already; use it, or choose another name"))
}

fn changed_meanwhile() -> ApiError {
    conflict("a client has changed the same just now; try again")
}

async fn check_host(office: &Office, host: &Arc<str>) -> Result<(), ApiError> {
    let name = host.clone();
    let is_open = office.look(move |broker| broker.catalog().has_host(&name)).await?;
    is_open.then_some(()).ok_or_else(|| not_found(named("virtual host", host)))
}
