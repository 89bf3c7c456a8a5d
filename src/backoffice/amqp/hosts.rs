//! `/api/virtual-hosts`

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};

use super::{conflict, not_found, taken};
use crate::backoffice::Office;
use crate::backoffice::auth::{Administrator, Monitor};
use crate::backoffice::definitions::{check_host_name, named};
use crate::backoffice::error::ApiError;
use crate::backoffice::json::Body;
use crate::backoffice::page::{Listing, Page, Params};
use crate::broker::{Broker, Request};
use crate::store::{Setting, SettingName};

#[derive(Serialize)]
struct View {
    name: Arc<str>,
    source: Source,
    /// Beside the built-in ones.
    exchanges: usize,
    queues: usize,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Source {
    BuiltIn,
    Config,
    Stored,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Name {
    name: Arc<str>,
}

pub fn routes() -> Router<Office> {
    Router::new().route("/api/virtual-hosts", get(list).post(create).delete(remove))
}

/// In the order of their names.
async fn all(office: &Office) -> Result<Vec<View>, ApiError> {
    let take = |broker: &Broker| {
        let topology = &broker.catalog().topology;
        let contents = (Vec::from_iter(topology.exchanges().cloned()), Vec::from_iter(topology.queues().cloned()));
        (broker.virtual_hosts(), broker.configured().virtual_hosts.clone(), contents)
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
        View { name, source, exchanges, queues }
    };
    Ok(names.into_iter().map(view).collect())
}

async fn find(office: &Office, name: &Arc<str>) -> Result<Option<View>, ApiError> {
    Ok(all(office).await?.into_iter().find(|view| view.name == *name))
}

async fn list(State(office): State<Office>, _: Monitor, page: Page) -> Result<Json<Listing<View>>, ApiError> {
    Ok(Json(page.of(all(&office).await?.into_iter().filter(|view| page.matches(&[&view.name])))))
}

async fn create(
    State(office): State<Office>,
    by: Administrator,
    Body(Name { name }): Body<Name>,
) -> Result<(StatusCode, Json<Option<View>>), ApiError> {
    let what = named("virtual host", &name);
    check_host_name(&name).map_err(|why| ApiError::bad_request(why).within(&what))?;
    let create = async move |office: Office, by: Administrator| {
        if find(&office, &name).await?.is_some() {
            return Err(taken(what));
        }
        office.controls.ask(Request::Set(Setting::VirtualHost(name.clone()))).await??;
        by.did(format_args!("added {what}"));
        // One that was in the config file before has kept what it had.
        Ok((StatusCode::CREATED, Json(find(&office, &name).await?)))
    };
    office.change(by, create).await
}

async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Params(Name { name }): Params<Name>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let (what, host) = (named("virtual host", &name), name.clone());
        let View { source, exchanges, queues, .. } = find(&office, &name).await?.ok_or_else(|| not_found(&what))?;
        // Built-in exchanges may be bound to each other.
        let has_bindings = move |it: &Broker| it.catalog().topology.sources().any(|source| source.host == host);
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
        by.did(format_args!("removed {what}"));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}
