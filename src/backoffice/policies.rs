//! `/api/policies`

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Office;
use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::id::{ById, id_of};
use super::json::{self, Body};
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

/// The policy to change. Without an ID the body is a whole policy, which is added or merged into the one for its scope.
#[derive(Deserialize)]
struct Target {
    id: Option<String>,
}

pub fn routes() -> Router<Office> {
    Router::new().route("/api/policies", get(list).put(set).patch(change).delete(remove))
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
    office.change(by, async move |office: Office, by: Administrator| store(&office, &by, policy).await).await
}

/// Changes the keys that are given, and takes out those that are `null`. The others stay as they are now.
async fn change(
    State(office): State<Office>,
    by: Administrator,
    Params(Target { id }): Params<Target>,
    Body(changes): Body<Map<String, Value>>,
) -> Result<Json<View>, ApiError> {
    let change = async move |office: Office, by: Administrator| {
        let old = match id {
            Some(id) => stored(&office, &id).await?.policy,
            None => {
                let new = View::stored(Arc::new(read(changes.clone())?));
                all(&office).await?.into_iter().find(|view| view.id == new.id).unwrap_or(new).policy
            }
        };
        let mut keys = json!(old).as_object().cloned().unwrap_or_default();
        keys.extend(changes);
        let policy = read(keys)?;
        if policy.scope.to_string() != old.scope.to_string() {
            return Err(ApiError::bad_request("a policy's scope cannot be changed; add another, and remove this one"));
        }
        store(&office, &by, policy).await
    };
    office.change(by, change).await
}

fn read(mut keys: Map<String, Value>) -> Result<Policy, ApiError> {
    keys.retain(|_, value| !value.is_null());
    json::parse(Value::from(keys).to_string().as_bytes()).map_err(ApiError::bad_request)
}

async fn store(office: &Office, by: &Administrator, policy: Policy) -> Result<Json<View>, ApiError> {
    let view = View::stored(Arc::new(policy));
    if office.settings.borrow().policy_scopes.contains(&view.policy.scope) {
        return Err(in_config_file(&view));
    }
    office.controls.ask(Request::Set(Setting::Policy(view.policy.clone()))).await??;
    by.did(format_args!("set the policy for {}: {}", view.scope, json!(view.policy)));
    Ok(Json(view))
}

async fn stored(office: &Office, id: &str) -> Result<View, ApiError> {
    let view = all(office).await?.into_iter().find(|view| view.id == id).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "no policy has that ID; list them with `corecast policy list`")
    })?;
    if view.source == Source::Config { Err(in_config_file(&view)) } else { Ok(view) }
}

async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Params(ById { id }): Params<ById>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let view = stored(&office, &id).await?;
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
