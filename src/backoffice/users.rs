//! `/api/users`

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;

use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::json::Body;
use super::page::{Listing, Page, Segments};
use super::{Office, aside};
use crate::access::{AccessList, Password, Patterns, Topics, User};
use crate::address::quote;
use crate::broker::{Broker, Request};
use crate::store::{Setting, SettingName};

/// A user as replies show it: with how each list was read, and without the hash.
#[derive(Serialize)]
pub struct View {
    name: Arc<str>,
    admin: bool,
    monitor: bool,
    disabled: bool,
    has_password: bool,
    max_connections: Option<NonZeroUsize>,
    read: String,
    read_as: String,
    write: String,
    write_as: String,
    amqp: BTreeMap<String, Arc<Patterns>>,
    topics: BTreeMap<String, Topics>,
    /// Whether this request has made the first administrator.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    guest_ended: bool,
}

/// What is left out stays as it is.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fields {
    name: Option<String>,
    password: Option<String>,
    admin: Option<bool>,
    monitor: Option<bool>,
    disabled: Option<bool>,
    /// `null` lifts the limit.
    #[serde(deserialize_with = "given")]
    max_connections: Option<Option<NonZeroUsize>>,
    read: Option<AccessList>,
    write: Option<AccessList>,
    /// `null` takes a virtual host away.
    amqp: Option<BTreeMap<String, Option<Arc<Patterns>>>>,
    /// `null` lifts the topic permissions in a virtual host.
    topics: Option<BTreeMap<String, Option<Topics>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewPassword {
    password: String,
}

fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

impl From<&User> for View {
    fn from(user: &User) -> Self {
        Self {
            name: user.name.clone(),
            admin: user.admin,
            monitor: user.monitor,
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

impl Fields {
    async fn apply(self, mut user: User) -> Result<User, ApiError> {
        let Self { name, password, admin, monitor, disabled, max_connections, read, write, amqp, topics } = self;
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
            user.password_hash = Some(aside(move || password.hash()).await?);
        }
        Ok(User {
            disabled: disabled.unwrap_or(user.disabled),
            max_connections: max_connections.unwrap_or(user.max_connections),
            read: read.unwrap_or(user.read),
            write: write.unwrap_or(user.write),
            ..user
        })
    }
}

pub async fn list(State(office): State<Office>, _: Monitor, page: Page) -> Result<Json<Listing<View>>, ApiError> {
    let users = office.look(|broker| Vec::from_iter(broker.catalog().settings.users().cloned())).await?;
    let listing = page.of(users.into_iter().filter(|user| page.matches(&[&user.name])));
    Ok(Json(aside(move || listing.map(|user| View::from(&*user))).await?))
}

pub async fn show(
    State(office): State<Office>,
    _: Monitor,
    Segments(name): Segments<String>,
) -> Result<Json<View>, ApiError> {
    Ok(Json(View::from(&*existing(&office, &name).await?)))
}

pub async fn create(
    State(office): State<Office>,
    by: Administrator,
    Body(fields): Body<Fields>,
) -> Result<(StatusCode, Json<View>), ApiError> {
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
        by.did(format_args!("added user {name:?}: {}", rights(&view)));
        Ok((StatusCode::CREATED, Json(view)))
    };
    office.change(by, create).await
}

pub async fn change(
    State(office): State<Office>,
    by: Administrator,
    Segments(name): Segments<String>,
    Body(fields): Body<Fields>,
) -> Result<Json<View>, ApiError> {
    let change = async move |office: Office, by: Administrator| {
        let what = if fields.password.is_some() { "the password of user" } else { "user" };
        let user = Arc::unwrap_or_clone(existing(&office, &name).await?);
        let view = store(&office, fields.apply(user).await?).await?;
        by.did(format_args!("changed {what} {name:?}: {}", rights(&view)));
        Ok(Json(view))
    };
    office.change(by, change).await
}

pub async fn set_password(
    office: State<Office>,
    by: Administrator,
    name: Segments<String>,
    Body(NewPassword { password }): Body<NewPassword>,
) -> Result<Json<View>, ApiError> {
    change(office, by, name, Body(Fields { password: Some(password), ..Fields::default() })).await
}

pub async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Segments(name): Segments<String>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let user = existing(&office, &name).await?;
        office.controls.ask(Request::Unset(SettingName::User(user.name.clone()))).await??;
        by.did(format_args!("removed user {name:?}"));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}

async fn find(office: &Office, name: &str) -> Result<Option<Arc<User>>, ApiError> {
    let name = name.to_owned();
    Ok(office.look(move |broker| broker.find_user(&name).cloned()).await?)
}

async fn existing(office: &Office, name: &str) -> Result<Arc<User>, ApiError> {
    find(office, name).await?.ok_or_else(|| {
        let why = format!("there is no user {}; list them with `corecast user list`", quote(name.as_bytes()));
        ApiError::new(StatusCode::NOT_FOUND, why)
    })
}

async fn store(office: &Office, user: User) -> Result<View, ApiError> {
    let guest_ended = user.can_administer() && !office.look(Broker::has_administrator).await?;
    let view = View { guest_ended, ..View::from(&user) };
    office.controls.ask(Request::Set(Setting::User(Arc::new(user)))).await??;
    Ok(view)
}

/// For the log.
fn rights(View { admin, monitor, disabled, max_connections, read, write, amqp, topics, .. }: &View) -> String {
    let (limit, amqp) = (json!(max_connections), json!(amqp));
    let state = format!("admin={admin} monitor={monitor} disabled={disabled}");
    format!("{state} max_connections={limit} read={read:?} write={write:?} amqp={amqp} topics={}", json!(topics))
}
