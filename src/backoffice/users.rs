//! Lists and changes users at `/api/users`. `crate::access` defines their rights, and the catalog stores them.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;
use utoipa::openapi::{AllOfBuilder, ObjectBuilder, Ref, RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::json::Body;
use super::page::{Listing, Page, Segments};
use super::{Office, run_blocking};
use crate::access::{AccessList, Password, Patterns, Topics, User};
use crate::address::quote;
use crate::catalog::Request;
use crate::catalog::{Setting, SettingName};

/// A user. It shows how each list was read, and never the password's hash.
#[derive(Serialize, ToSchema)]
#[schema(as = User)]
struct UserView {
    name: Arc<str>,
    admin: bool,
    monitor: bool,
    /// Whether it may change, purge and delete other users' streams.
    manage_streams: bool,
    disabled: bool,
    has_password: bool,
    #[schema(required, value_type = Option<usize>, minimum = 1)]
    max_connections: Option<NonZeroUsize>,
    read: String,
    read_as: String,
    write: String,
    write_as: String,
    /// The AMQP permissions, by virtual host or under * for all.
    #[schema(value_type = BTreeMap<String, PatternsSchema>)]
    amqp: BTreeMap<String, Arc<Patterns>>,
    /// The topic permissions, by virtual host or under * for all, and then by exchange.
    #[schema(value_type = BTreeMap<String, BTreeMap<String, TopicPatternsSchema>>)]
    topics: BTreeMap<String, Topics>,
    /// Whether this request has made the first administrator.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    guest_ended: bool,
}

/// The fields of a user that a request sets. A field that is left out stays as it is.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct UserFields {
    name: Option<String>,
    #[schema(write_only)]
    password: Option<String>,
    admin: Option<bool>,
    monitor: Option<bool>,
    manage_streams: Option<bool>,
    disabled: Option<bool>,
    /// The most connections that the user may have. A null lifts the limit.
    #[serde(default, deserialize_with = "given")]
    #[schema(value_type = Option<usize>, minimum = 1)]
    max_connections: Option<Option<NonZeroUsize>>,
    #[schema(value_type = Option<String>)]
    read: Option<AccessList>,
    #[schema(value_type = Option<String>)]
    write: Option<AccessList>,
    /// The AMQP permissions, by virtual host or under * for all.
    #[schema(value_type = Option<BTreeMap<String, PatternsChange>>)]
    amqp: Option<BTreeMap<String, Option<Arc<Patterns>>>>,
    /// The topic permissions, by virtual host or under * for all, and then by exchange. A null lifts all those of
    /// that virtual host.
    #[schema(value_type = Option<BTreeMap<String, Option<BTreeMap<String, TopicPatternsSchema>>>>)]
    topics: Option<BTreeMap<String, Option<Topics>>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewPassword {
    password: String,
}

/// Regular expressions for the names of the exchanges and queues that a user has each right to.
#[derive(ToSchema)]
#[schema(as = Patterns)]
#[expect(dead_code, reason = "it only describes `Patterns`, whose module knows nothing of HTTP")]
struct PatternsSchema {
    #[schema(required = false)]
    configure: String,
    #[schema(required = false)]
    write: String,
    #[schema(required = false)]
    read: String,
}

/// A user's new patterns in one virtual host, or null to take that virtual host away.
#[derive(ToSchema)]
#[expect(dead_code, reason = "utoipa needs a named type for a map's values that may be null")]
struct PatternsChange(Option<PatternsSchema>);

/// Regular expressions for the routing keys that a user may publish and bind with on one topic exchange.
#[derive(ToSchema)]
#[schema(as = TopicPatterns)]
#[expect(dead_code, reason = "it only describes `TopicPatterns`, whose module knows nothing of HTTP")]
struct TopicPatternsSchema {
    #[schema(required = false)]
    write: String,
    #[schema(required = false)]
    read: String,
}

/// The body that adds a user: [`UserFields`], of which the name and the password are required.
#[derive(Deserialize)]
#[serde(transparent)]
struct NewUser(UserFields);

impl PartialSchema for NewUser {
    fn schema() -> RefOr<Schema> {
        let required = ObjectBuilder::new().required("name").required("password");
        AllOfBuilder::new().item(Ref::from_schema_name(UserFields::name())).item(required).into()
    }
}

impl ToSchema for NewUser {}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default()
        .routes(routes!(list, create))
        .routes(routes!(show, change, remove))
        .routes(routes!(set_password))
}

fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

impl From<&User> for UserView {
    fn from(user: &User) -> Self {
        Self {
            name: user.name.clone(),
            admin: user.admin,
            monitor: user.monitor,
            manage_streams: user.manage_streams,
            disabled: user.disabled,
            has_password: user.password_hash.is_some(),
            max_connections: user.max_connections,
            read: user.read.as_str().into(),
            read_as: user.read.to_string(),
            write: user.write.as_str().into(),
            write_as: user.write.to_string(),
            amqp: user.amqp.clone(),
            topics: user.topics.clone(),
            guest_ended: false,
        }
    }
}

impl UserFields {
    async fn apply(self, mut user: User) -> Result<User, ApiError> {
        let Self {
            name,
            password,
            admin,
            monitor,
            manage_streams,
            disabled,
            max_connections,
            read,
            write,
            amqp,
            topics,
        } = self;
        if name.is_some_and(|name| name != *user.name) {
            return Err(ApiError::bad_request("a user cannot be renamed; add another, and remove this one"));
        }
        user.change_role(admin.unwrap_or(user.admin), monitor.unwrap_or(user.monitor));
        for (host, patterns) in amqp.unwrap_or_default() {
            match patterns {
                None => user.amqp.remove(&host),
                Some(patterns) if (1..=255).contains(&host.len()) => user.amqp.insert(host, patterns),
                Some(_) => {
                    return Err(ApiError::bad_request("amqp: name a virtual host in 1 to 255 bytes, or write *"));
                }
            };
        }
        for (host, topics) in topics.unwrap_or_default() {
            match topics.filter(|topics| !topics.is_empty()) {
                None => user.topics.remove(&host),
                Some(topics) => user.topics.insert(host, topics),
            };
        }
        if let Some(password) = password {
            let password = Password::new(password.as_bytes()).map_err(ApiError::bad_request)?;
            user.password_hash = Some(run_blocking(move || password.hash()).await?);
        }
        Ok(User {
            manage_streams: manage_streams.unwrap_or(user.manage_streams),
            disabled: disabled.unwrap_or(user.disabled),
            max_connections: max_connections.unwrap_or(user.max_connections),
            read: read.unwrap_or(user.read),
            write: write.unwrap_or(user.write),
            ..user
        })
    }
}

/// List the users, by name.
#[utoipa::path(
    get, path = "/api/users", operation_id = "listUsers", tag = "users",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<UserView>))),
)]
async fn list(State(office): State<Office>, _: Monitor, page: Page) -> Result<Json<Listing<UserView>>, ApiError> {
    let users = office.look(|broker| Vec::from_iter(broker.catalog().settings().users().cloned())).await?;
    let listing = page.of(users.into_iter().filter(|user| page.matches(&[&user.name])));
    Ok(Json(run_blocking(move || listing.map(|user| UserView::from(&*user))).await?))
}

/// Show a user.
#[utoipa::path(
    get, path = "/api/users/{name}", operation_id = "getUser", tag = "users",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(("name" = String, Path)),
    responses((status = 200, description = "The user.", body = UserView)),
)]
async fn show(
    State(office): State<Office>,
    _: Monitor,
    Segments(name): Segments<String>,
) -> Result<Json<UserView>, ApiError> {
    Ok(Json(UserView::from(&*existing(&office, &name).await?)))
}

/// Add a user.
#[utoipa::path(
    post, path = "/api/users", operation_id = "addUser", tag = "users",
    request_body = NewUser,
    responses((status = 201, description = "The new user.", body = UserView)),
)]
async fn create(
    State(office): State<Office>,
    by: Administrator,
    Body(NewUser(fields)): Body<NewUser>,
) -> Result<(StatusCode, Json<UserView>), ApiError> {
    let (Some(name), Some(_)) = (fields.name.clone(), &fields.password) else {
        return Err(ApiError::bad_request("a new user needs a name and a password; give both"));
    };
    User::check_name(&name).map_err(ApiError::bad_request)?;
    let create = async move |office: Office, by: Administrator| {
        if find(&office, &name).await?.is_some() {
            let why = format!("there is a user {name:?} already; change it with `corecast user set`");
            return Err(ApiError::new(StatusCode::CONFLICT, why));
        }
        let mut user = User::with_role(&name, fields.admin == Some(true), fields.monitor == Some(true));
        if fields.amqp.is_some() {
            user.amqp.clear();
        }
        let view = store(&office, fields.apply(user).await?).await?;
        by.audit(format_args!("added user {name:?}: {}", rights(&view)));
        Ok((StatusCode::CREATED, Json(view)))
    };
    office.change(by, create).await
}

/// Change the fields of a user that the body has.
#[utoipa::path(
    patch, path = "/api/users/{name}", operation_id = "changeUser", tag = "users",
    params(("name" = String, Path)),
    request_body = UserFields,
    responses((status = 200, description = "The changed user.", body = UserView)),
)]
async fn change(
    State(office): State<Office>,
    by: Administrator,
    Segments(name): Segments<String>,
    Body(fields): Body<UserFields>,
) -> Result<Json<UserView>, ApiError> {
    let change = async move |office: Office, by: Administrator| {
        let what = if fields.password.is_some() { "the password of user" } else { "user" };
        let user = Arc::unwrap_or_clone(existing(&office, &name).await?);
        let view = store(&office, fields.apply(user).await?).await?;
        by.audit(format_args!("changed {what} {name:?}: {}", rights(&view)));
        Ok(Json(view))
    };
    office.change(by, change).await
}

/// Give a user a new password.
#[utoipa::path(
    put, path = "/api/users/{name}/password", operation_id = "setPassword", tag = "users",
    params(("name" = String, Path)),
    request_body = NewPassword,
    responses((status = 200, description = "The changed user.", body = UserView)),
)]
async fn set_password(
    office: State<Office>,
    by: Administrator,
    name: Segments<String>,
    Body(NewPassword { password }): Body<NewPassword>,
) -> Result<Json<UserView>, ApiError> {
    change(office, by, name, Body(UserFields { password: Some(password), ..UserFields::default() })).await
}

/// Remove a user and its durable subscriptions.
#[utoipa::path(
    delete, path = "/api/users/{name}", operation_id = "deleteUser", tag = "users",
    params(("name" = String, Path)),
    responses((status = 204, description = "The change is made.")),
)]
async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Segments(name): Segments<String>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let user = existing(&office, &name).await?;
        office.controls.ask(Request::Unset(SettingName::User(user.name.clone()))).await??;
        by.audit(format_args!("removed user {name:?}"));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}

async fn find(office: &Office, name: &str) -> Result<Option<Arc<User>>, ApiError> {
    let name = name.to_owned();
    Ok(office.look(move |broker| broker.catalog().users().find(&name).cloned()).await?)
}

async fn existing(office: &Office, name: &str) -> Result<Arc<User>, ApiError> {
    find(office, name).await?.ok_or_else(|| {
        let why = format!("there is no user {}; list them with `corecast user list`", quote(name.as_bytes()));
        ApiError::new(StatusCode::NOT_FOUND, why)
    })
}

async fn store(office: &Office, user: User) -> Result<UserView, ApiError> {
    let guest_ended = user.can_administer() && !office.has_administrator().await?;
    let view = UserView { guest_ended, ..UserView::from(&user) };
    office.controls.ask(Request::Set(Setting::User(Arc::new(user)))).await??;
    Ok(view)
}

/// Describes a user's role and rights for the log.
fn rights(user: &UserView) -> String {
    let UserView { admin, monitor, manage_streams, disabled, max_connections, read, write, amqp, topics, .. } = user;
    let (limit, amqp, streams) = (json!(max_connections), json!(amqp), format!("manage_streams={manage_streams}"));
    let state = format!("admin={admin} monitor={monitor} disabled={disabled}");
    format!(
        "{state} max_connections={limit} read={read:?} write={write:?} amqp={amqp} topics={} {streams}",
        json!(topics)
    )
}
