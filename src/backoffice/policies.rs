//! Lists and changes policies at `/api/policies`. `crate::config` checks a policy, and the shards apply it.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::id::{ById, id_of};
use super::json::{self, Body};
use super::page::{Listing, Page, Params};
use crate::broker::Broker;
use crate::catalog::Request;
use crate::catalog::{Setting, SettingName};
use crate::config::Policy;

#[derive(Serialize, ToSchema)]
struct PolicyEntry {
    id: String,
    source: Source,
    /// Whether it is stored, and the config file has a policy for the same scope, which applies instead.
    overridden: bool,
    scope: String,
    policy: Arc<Policy>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = PolicySource)]
enum Source {
    Config,
    Stored,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Target {
    /// The ID that the list gives. Without it the body is a whole policy, which is added, or merged into the one for
    /// its scope.
    id: Option<String>,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(list, set, change, remove))
}

impl PolicyEntry {
    fn stored(policy: Arc<Policy>) -> Self {
        let scope = policy.scope.to_string();
        Self { id: id_of(&[scope.as_bytes()]), source: Source::Stored, overridden: false, scope, policy }
    }

    /// Makes the entry for a policy of the config file. Its ID includes its position, so that it differs from that of a
    /// stored policy for the same scope.
    fn configured((place, policy): (usize, Policy)) -> Self {
        let view = Self::stored(Arc::new(policy));
        Self { id: id_of(&[view.scope.as_bytes(), &place.to_be_bytes()]), source: Source::Config, ..view }
    }
}

/// Returns the config file's policies in that file's order, and then the stored ones by scope.
async fn all(office: &Office) -> Result<Vec<PolicyEntry>, ApiError> {
    let take = |broker: &Broker| {
        let stored = broker.catalog().settings().iter().filter_map(|setting| match setting {
            Setting::Policy(policy) => Some(policy.clone()),
            _ => None,
        });
        (broker.catalog().configured().policies.clone(), Vec::from_iter(stored))
    };
    let (configured, stored) = office.look(take).await?;
    let mut views = Vec::from_iter(configured.into_iter().enumerate().map(PolicyEntry::configured));
    let taken: HashSet<_> = views.iter().map(|view| view.scope.clone()).collect();
    views.extend(
        stored
            .into_iter()
            .map(PolicyEntry::stored)
            .map(|it| PolicyEntry { overridden: taken.contains(&it.scope), ..it }),
    );
    Ok(views)
}

/// List the config file's policies, and then the stored ones.
#[utoipa::path(
    get, path = "/api/policies", operation_id = "listPolicies", tag = "policies",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<PolicyEntry>))),
)]
async fn list(State(office): State<Office>, _: Monitor, page: Page) -> Result<Json<Listing<PolicyEntry>>, ApiError> {
    Ok(Json(page.of(all(&office).await?.into_iter().filter(|view| page.matches(&[&view.scope])))))
}

/// Store a policy, in place of any with the same scope.
#[utoipa::path(
    put, path = "/api/policies", operation_id = "setPolicy", tag = "policies",
    request_body = Policy,
    responses((status = 200, description = "The policy as it is stored.", body = PolicyEntry)),
)]
async fn set(
    State(office): State<Office>,
    by: Administrator,
    Body(policy): Body<Policy>,
) -> Result<Json<PolicyEntry>, ApiError> {
    office.change(by, async move |office: Office, by: Administrator| store(&office, &by, policy).await).await
}

/// Change some keys of a stored policy, and leave the others.
#[utoipa::path(
    patch, path = "/api/policies", operation_id = "changePolicy", tag = "policies",
    params(Target),
    request_body(content = Object, description = "Keys of a policy. A key that is null is taken out."),
    responses((status = 200, description = "The policy as it is stored.", body = PolicyEntry)),
)]
async fn change(
    State(office): State<Office>,
    by: Administrator,
    Params(Target { id }): Params<Target>,
    Body(changes): Body<Map<String, Value>>,
) -> Result<Json<PolicyEntry>, ApiError> {
    let change = async move |office: Office, by: Administrator| {
        let old = match id {
            Some(id) => stored(&office, &id).await?.policy,
            None => {
                let new = PolicyEntry::stored(Arc::new(read(changes.clone())?));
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

async fn store(office: &Office, by: &Administrator, policy: Policy) -> Result<Json<PolicyEntry>, ApiError> {
    let view = PolicyEntry::stored(Arc::new(policy));
    if office.settings.borrow().policy_scopes.contains(&view.policy.scope) {
        return Err(in_config_file(&view));
    }
    office.controls.ask(Request::Set(Setting::Policy(view.policy.clone()))).await??;
    by.audit(format_args!("set the policy for {}: {}", view.scope, json!(view.policy)));
    Ok(Json(view))
}

async fn stored(office: &Office, id: &str) -> Result<PolicyEntry, ApiError> {
    let view = all(office).await?.into_iter().find(|view| view.id == id).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "no policy has that ID; list them with `corecast policy list`")
    })?;
    if view.source == Source::Config { Err(in_config_file(&view)) } else { Ok(view) }
}

/// Remove a stored policy.
#[utoipa::path(
    delete, path = "/api/policies", operation_id = "deletePolicy", tag = "policies",
    params(ById),
    responses((status = 204, description = "The change is made.")),
)]
async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Params(ById { id }): Params<ById>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let view = stored(&office, &id).await?;
        office.controls.ask(Request::Unset(SettingName::Policy(view.scope.as_str().into()))).await??;
        by.audit(format_args!("removed the policy for {}", view.scope));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}

fn in_config_file(PolicyEntry { scope, .. }: &PolicyEntry) -> ApiError {
    let why = format!("the config file has the policy for {scope}; change it there, and reload with SIGHUP");
    ApiError::new(StatusCode::CONFLICT, why)
}
