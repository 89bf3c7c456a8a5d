//! Lists, adds and removes AMQP's virtual hosts at `/api/virtual-hosts`. Those of the config file are only listed.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{conflict, not_found, taken};
use crate::backoffice::Office;
use crate::backoffice::auth::{Administrator, Monitor};
use crate::backoffice::definitions::{check_host_name, named};
use crate::backoffice::error::ApiError;
use crate::backoffice::json::Body;
use crate::backoffice::page::{Listing, Page, Params};
use crate::broker::Broker;
use crate::catalog::Request;
use crate::catalog::{Setting, SettingName};

#[derive(Serialize, ToSchema)]
struct VirtualHost {
    name: Arc<str>,
    source: Source,
    /// The number of exchanges, not counting the built-in ones.
    exchanges: usize,
    queues: usize,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[schema(as = VirtualHostSource)]
enum Source {
    BuiltIn,
    Config,
    Stored,
}

#[derive(Deserialize, IntoParams, ToSchema)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct HostName {
    name: Arc<str>,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(list, create, remove))
}

/// Returns all virtual hosts, in the order of their names.
async fn all(office: &Office) -> Result<Vec<VirtualHost>, ApiError> {
    let take = |broker: &Broker| {
        let topology = broker.catalog().topology();
        let contents = (Vec::from_iter(topology.exchanges().cloned()), Vec::from_iter(topology.queues().cloned()));
        (broker.catalog().virtual_hosts(), broker.catalog().configured().virtual_hosts.clone(), contents)
    };
    let (names, configured, (exchanges, queues)) = office.look(take).await?;
    let mut counts = HashMap::<&str, (usize, usize)>::new();
    exchanges.iter().for_each(|exchange| counts.entry(&exchange.resource.host).or_default().0 += 1);
    queues.iter().for_each(|queue| counts.entry(&queue.resource.host).or_default().1 += 1);
    let view = |name: Arc<str>| {
        let source = match &*name {
            "/" => Source::BuiltIn,
            name if configured.iter().any(|it| it == name) => Source::Config,
            _ => Source::Stored,
        };
        let (exchanges, queues) = counts.get(&*name).copied().unwrap_or_default();
        VirtualHost { name, source, exchanges, queues }
    };
    Ok(names.into_iter().map(view).collect())
}

async fn find(office: &Office, name: &Arc<str>) -> Result<Option<VirtualHost>, ApiError> {
    Ok(all(office).await?.into_iter().find(|view| view.name == *name))
}

/// List the virtual hosts.
#[utoipa::path(
    get, path = "/api/virtual-hosts", operation_id = "listVirtualHosts", tag = "amqp",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<VirtualHost>))),
)]
async fn list(State(office): State<Office>, _: Monitor, page: Page) -> Result<Json<Listing<VirtualHost>>, ApiError> {
    Ok(Json(page.of(all(&office).await?.into_iter().filter(|view| page.matches(&[&view.name])))))
}

/// Add a virtual host.
#[utoipa::path(
    post, path = "/api/virtual-hosts", operation_id = "addVirtualHost", tag = "amqp",
    request_body = HostName,
    responses((status = 201, description = "The new virtual host.", body = VirtualHost)),
)]
async fn create(
    State(office): State<Office>,
    by: Administrator,
    Body(HostName { name }): Body<HostName>,
) -> Result<(StatusCode, Json<Option<VirtualHost>>), ApiError> {
    let what = named("virtual host", &name);
    check_host_name(&name).map_err(|why| ApiError::bad_request(why).within(&what))?;
    let create = async move |office: Office, by: Administrator| {
        if find(&office, &name).await?.is_some() {
            return Err(taken(what));
        }
        office.controls.ask(Request::Set(Setting::VirtualHost(name.clone()))).await??;
        by.audit(format_args!("added {what}"));
        // A host that was in the config file before still has its exchanges and queues, so they are counted.
        Ok((StatusCode::CREATED, Json(find(&office, &name).await?)))
    };
    office.change(by, create).await
}

/// Remove a stored virtual host that is empty.
#[utoipa::path(
    delete, path = "/api/virtual-hosts", operation_id = "deleteVirtualHost", tag = "amqp",
    params(HostName),
    responses((status = 204, description = "The change is made.")),
)]
async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Params(HostName { name }): Params<HostName>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let (what, host) = (named("virtual host", &name), name.clone());
        let VirtualHost { source, exchanges, queues, .. } =
            find(&office, &name).await?.ok_or_else(|| not_found(&what))?;
        // Built-in exchanges may be bound to each other.
        let has_bindings = move |it: &Broker| it.catalog().topology().sources().any(|source| source.host == host);
        let obstacle = match source {
            Source::BuiltIn => Some("is built in, and stays; take users' rights to it away instead".into()),
            Source::Config => Some("is in the config file; take it out there, and reload with SIGHUP".into()),
            Source::Stored if exchanges + queues > 0 => {
                Some(format!("still has {exchanges} exchange(s) and {queues} queue(s); delete them first"))
            }
            Source::Stored => office.look(has_bindings).await?.then(|| "still has bindings; delete them first".into()),
        };
        if let Some(obstacle) = obstacle {
            return Err(conflict(format_args!("{what} {obstacle}")));
        }
        office.controls.ask(Request::Unset(SettingName::VirtualHost(name))).await??;
        by.audit(format_args!("removed {what}"));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}
