//! Lists, adds and removes AMQP's exchanges at `/api/exchanges`. The checks that an import also makes are left to
//! `definitions::entries`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{check_host, conflict, not_found, passes, taken};
use crate::backoffice::auth::{Administrator, Monitor};
use crate::backoffice::definitions::arguments::Arguments;
use crate::backoffice::definitions::entries::{ExchangeEntry, default_host, durable};
use crate::backoffice::definitions::named_in;
use crate::backoffice::error::ApiError;
use crate::backoffice::json::Body;
use crate::backoffice::page::{Listing, Page, Params};
use crate::backoffice::{Office, run_blocking};
use crate::broker::Broker;
use crate::catalog::{Definition, Exchange, Resource};
use crate::catalog::{Reply, Request};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewExchange {
    #[serde(default = "default_host")]
    #[schema(default = "/")]
    virtual_host: Arc<str>,
    name: Arc<str>,
    #[serde(rename = "type")]
    #[schema(examples("topic"))]
    kind: String,
    #[serde(default = "durable")]
    #[schema(default = true)]
    durable: bool,
    #[serde(default)]
    #[schema(default = false)]
    auto_delete: bool,
    #[serde(default)]
    #[schema(default = false)]
    internal: bool,
    #[serde(default)]
    arguments: Arguments,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Exchange)]
struct ExchangeView {
    virtual_host: Arc<str>,
    name: Arc<str>,
    #[serde(rename = "type")]
    kind: String,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: Arguments,
    built_in: bool,
    /// The number of bindings that it is the source of.
    bindings: usize,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Keeps only the exchanges in this virtual host.
    #[serde(default)]
    virtual_host: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Name {
    virtual_host: Arc<str>,
    name: Arc<str>,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(list, create, remove))
}

impl ExchangeView {
    fn of(exchange: &Exchange, bindings: usize) -> Self {
        let ExchangeEntry { vhost, name, kind, durable, auto_delete, internal, arguments } =
            ExchangeEntry::of(exchange);
        let built_in = exchange.resource.is_reserved();
        Self { virtual_host: vhost, name, kind, durable, auto_delete, internal, arguments, built_in, bindings }
    }
}

/// List the exchanges.
#[utoipa::path(
    get, path = "/api/exchanges", operation_id = "listExchanges", tag = "amqp",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page, Filter),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<ExchangeView>))),
)]
async fn list(
    State(office): State<Office>,
    _: Monitor,
    page: Page,
    Params(filter): Params<Filter>,
) -> Result<Json<Listing<ExchangeView>>, ApiError> {
    let take =
        |it: &Broker| (it.catalog().virtual_hosts(), Vec::from_iter(it.catalog().topology().exchanges().cloned()));
    let (mut hosts, mut exchanges) = office.look(take).await?;
    let select = move || {
        hosts.retain(|host| passes(&filter.virtual_host, host));
        exchanges.retain(|exchange| hosts.binary_search(&exchange.resource.host).is_ok());
        exchanges.extend(hosts.iter().flat_map(Exchange::built_in));
        exchanges.sort_by(|one, other| one.resource.cmp(&other.resource));
        page.of(exchanges.into_iter().filter(|exchange| page.matches(&[&exchange.resource.name])))
    };
    let listing = run_blocking(select).await?;
    let count =
        |it: &Broker| listing.map(|exchange| (it.catalog().topology().count_from(&exchange.resource), exchange));
    let listing = office.look(count).await?;
    Ok(Json(run_blocking(|| listing.map(|(bindings, exchange)| ExchangeView::of(&exchange, bindings))).await?))
}

/// Add an exchange.
#[utoipa::path(
    post, path = "/api/exchanges", operation_id = "addExchange", tag = "amqp",
    request_body = NewExchange,
    responses((status = 201, description = "The new exchange.", body = ExchangeView)),
)]
async fn create(
    State(office): State<Office>,
    by: Administrator,
    Body(fields): Body<NewExchange>,
) -> Result<(StatusCode, Json<ExchangeView>), ApiError> {
    let NewExchange { virtual_host, name, kind, durable, auto_delete, internal, arguments } = fields;
    let entry = ExchangeEntry { vhost: virtual_host, name, kind, durable, auto_delete, internal, arguments };
    let exchange = Arc::new(entry.read().map_err(ApiError::bad_request)?);
    let create = async move |office: Office, by: Administrator| {
        check_host(&office, &entry.vhost).await?;
        let resource = exchange.resource.clone();
        let is_new = office.look(move |broker| broker.catalog().topology().exchange(&resource).is_none()).await?;
        match office.controls.ask(Request::Define(Definition::Exchange(exchange.clone()))).await?? {
            // If a client has made an exchange of that name meanwhile, the controller answers with that one.
            Reply::Exchange(made) if is_new && made == exchange => {}
            _ => return Err(taken(entry)),
        }
        by.audit(format_args!("added {entry}: {}", json!(entry)));
        Ok((StatusCode::CREATED, Json(ExchangeView::of(&exchange, 0))))
    };
    office.change(by, create).await
}

/// Remove an exchange and its bindings.
#[utoipa::path(
    delete, path = "/api/exchanges", operation_id = "deleteExchange", tag = "amqp",
    params(Name),
    responses((status = 204, description = "The change is made.")),
)]
async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Params(Name { virtual_host, name }): Params<Name>,
) -> Result<StatusCode, ApiError> {
    let (what, resource) = (named_in("exchange", &name, &virtual_host), Resource { host: virtual_host, name });
    let remove = async move |office: Office, by: Administrator| {
        check_host(&office, &resource.host).await?;
        let exchange = office.look(move |broker| broker.catalog().topology().exchange(&resource)).await?;
        let resource = exchange.ok_or_else(|| not_found(&what))?.resource.clone();
        if resource.is_reserved() {
            return Err(conflict(format_args!("{what} is built in, and stays; delete its bindings instead")));
        }
        office.controls.ask(Request::DeleteExchange { resource, if_unused: false }).await??;
        by.audit(format_args!("removed {what}"));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}
