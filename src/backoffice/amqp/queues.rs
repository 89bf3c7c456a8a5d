//! Adds AMQP queues at `/api/queues`. Listing and deleting them is left to `backlogs`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{changed_meanwhile, check_host, taken};
use crate::backoffice::Office;
use crate::backoffice::auth::Administrator;
use crate::backoffice::definitions::arguments::Arguments;
use crate::backoffice::definitions::entries::{QueueEntry, default_host, durable};
use crate::backoffice::error::ApiError;
use crate::backoffice::json::Body;
use crate::broker::Broker;
use crate::catalog::Definition;
use crate::catalog::{Reply, Request};
use crate::protocol::amqp::equivalence::{check_not_reserved, check_same_queue};

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Queue)]
struct QueueFields {
    #[serde(default = "default_host")]
    #[schema(default = "/")]
    virtual_host: Arc<str>,
    name: Arc<str>,
    #[serde(default = "durable")]
    #[schema(default = true)]
    durable: bool,
    #[serde(default)]
    arguments: Arguments,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(create))
}

/// Add a queue, which is then listed and deleted as a backlog.
#[utoipa::path(
    post, path = "/api/queues", operation_id = "addQueue", tag = "amqp",
    request_body = QueueFields,
    responses((status = 201, description = "The new queue.", body = QueueFields)),
)]
async fn create(
    State(office): State<Office>,
    by: Administrator,
    Body(fields): Body<QueueFields>,
) -> Result<(StatusCode, Json<QueueFields>), ApiError> {
    let QueueFields { virtual_host, name, durable, arguments } = fields.clone();
    let entry = QueueEntry { vhost: virtual_host, name, durable, auto_delete: false, arguments };
    let mut queue = entry.read().map_err(ApiError::bad_request)?;
    // An import allows names that the broker has generated, but a queue that is added here may not have one.
    check_not_reserved("queue", &queue.resource).map_err(|fault| ApiError::bad_request(String::from(fault)))?;
    let create = async move |office: Office, by: Administrator| {
        check_host(&office, &entry.vhost).await?;
        let resource = queue.resource.clone();
        if office.look(move |broker| broker.catalog().topology().find_queue(&resource).is_some()).await? {
            return Err(taken(entry));
        }
        let typed = move |broker: &Broker| {
            broker.catalog().give_default_type(&mut queue);
            Arc::new(queue)
        };
        let queue = office.look(typed).await?;
        match office.controls.ask(Request::Define(Definition::Queue(queue.clone()))).await?? {
            Reply::Queue { queue: made, .. } if check_same_queue(&queue, &made).is_ok() => {}
            _ => return Err(changed_meanwhile()),
        }
        by.audit(format_args!("added {entry}: {}", json!(entry)));
        Ok((StatusCode::CREATED, Json(fields)))
    };
    office.change(by, create).await
}
