//! `/api/policies`

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;
use serde_json::json;

use super::Office;
use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::id::{ById, id_of};
use super::json::Body;
use super::page::{Listing, Page, Params};
use crate::broker::{Broker, Request};
use crate::config::Policy;
use crate::store::{Setting, SettingName};

#[derive(Serialize)]
struct View {
    id: String,
    source: Source,
    /// Whether it is stored, and the config file has one for the same.
    overridden: bool,
    scope: String,
    policy: Arc<Policy>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Source {
    Config,
    Stored,
}

pub fn routes() -> Router<Office> {
    Router::new().route("/api/policies", get(list).put(set).delete(remove))
}

impl View {
    fn stored(policy: Arc<Policy>) -> Self {
        let scope = policy.scope.to_string();
        Self { id: id_of(&[scope.as_bytes()]), source: Source::Stored, overridden: false, scope, policy }
    }

    /// The file may have several for one scope.
    fn configured((place, policy): (usize, Policy)) -> Self {
        let view = Self::stored(Arc::new(policy));
        Self { id: id_of(&[view.scope.as_bytes(), &place.to_be_bytes()]), source: Source::Config, ..view }
    }
}

/// The config file's in its order, and then the stored ones by scope.
async fn all(office: &Office) -> Result<Vec<View>, ApiError> {
    let take = |broker: &Broker| {
        let stored = broker.catalog().settings.iter().filter_map(|setting| match setting {
            Setting::Policy(policy) => Some(policy.clone()),
            _ => None,
        });
        (broker.configured().policies.clone(), Vec::from_iter(stored))
    };
    let (configured, stored) = office.look(take).await?;
    let mut views = Vec::from_iter(configured.into_iter().enumerate().map(View::configured));
    let taken: HashSet<_> = views.iter().map(|view| view.scope.clone()).collect();
    views.extend(stored.into_iter().map(View::stored).map(|it| View { overridden: taken.contains(&it.scope), ..it }));
    Ok(views)
}

async fn list(State(office): State<Office>, _: Monitor, page: Page) -> Result<Json<Listing<View>>, ApiError> {
    Ok(Json(page.of(all(&office).await?.into_iter().filter(|view| page.matches(&[&view.scope])))))
}

async fn set(
    State(office): State<Office>,
    by: Administrator,
    Body(policy): Body<Policy>,
) -> Result<Json<View>, ApiError> {
    let set = async move |office: Office, by: Administrator| {
        let view = View::stored(Arc::new(policy));
        if office.settings.borrow().policy_scopes.contains(&view.policy.scope) {
            return Err(in_config_file(&view));
        }
        office.controls.ask(Request::Set(Setting::Policy(view.policy.clone()))).await??;
        by.did(format_args!("set the policy for {}: {}", view.scope, json!(view.policy)));
        Ok(Json(view))
    };
    office.change(by, set).await
}

async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Params(ById { id }): Params<ById>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let view = all(&office).await?.into_iter().find(|view| view.id == id);
        let view = view.ok_or_else(|| {
            ApiError::new(StatusCode::NOT_FOUND, "no policy has that ID; list them with `corecast policy list`")
        })?;
        if view.source == Source::Config {
            return Err(in_config_file(&view));
        }
        office.controls.ask(Request::Unset(SettingName::Policy(view.scope.as_str().into()))).await??;
        by.did(format_args!("removed the policy for {}", view.scope));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}

fn in_config_file(View { scope, .. }: &View) -> ApiError {
    let why = format!("the config file has the policy for {scope}; change it there, and reload with SIGHUP");
    ApiError::new(StatusCode::CONFLICT, why)
}
