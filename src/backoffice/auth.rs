//! Finds out who makes a request, and whether that user may use the route. Passwords are checked by `crate::access`,
//! and browsers' sessions are kept by `sessions`.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::Office;
use super::cookie::SessionCookie;
use super::error::ApiError;
use super::listener::Peer;
use super::query::{Miss, Query, Target};
use super::sessions::SessionUser;
use crate::access::{LoginError, LoginRequest, PasswordHash, User};
use crate::broker::Broker;
use crate::catalog::Identified;
use crate::placement::ShardId;
use crate::shard::Stopped;

/// A user who has logged in, with any rights or none.
#[derive(Clone)]
pub struct Caller {
    pub user: Arc<User>,
    from: SocketAddr,
}

/// A caller who may look: a monitor or an administrator.
pub struct Monitor {
    pub is_administrator: bool,
}

/// A caller who may change anything.
#[derive(Clone)]
pub struct Administrator(Caller);

impl FromRequestParts<Office> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, office: &Office) -> Result<Self, ApiError> {
        let from = Peer::of(&parts.extensions).address;
        // The session comes first, since a browser cannot be made to forget a Basic login.
        if let Some(owner) = SessionCookie::of(parts).key.and_then(|key| office.sessions().find(Instant::now(), key))
            && let Some(user) = office.look(move |broker| signed_in(broker, &owner)).await?
        {
            return Ok(Self { user, from });
        }
        let (name, password) = credentials(&parts.headers)?;
        Self::log_in(office, from, name, password).await
    }
}

impl FromRequestParts<Office> for Monitor {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, office: &Office) -> Result<Self, ApiError> {
        let caller = Caller::from_request_parts(parts, office).await?;
        caller.check_monitor().map(|()| Self { is_administrator: caller.user.admin })
    }
}

impl Caller {
    pub async fn log_in(office: &Office, from: SocketAddr, name: Vec<u8>, password: Vec<u8>) -> Result<Self, ApiError> {
        let identify = move |broker: &Broker| {
            let knows_users = broker.cluster.as_ref().is_none_or(|cluster| cluster.knows_users);
            knows_users.then(|| broker.catalog().users().identify(from.ip(), &name, &password))
        };
        let why = "this node has yet to get or read its copy of the users, so it can check no login; ask another node";
        let user = match office.look(identify).await?.ok_or_else(|| super::cluster::unavailable(why))?? {
            Identified::User(user) if &*user.name == User::ANONYMOUS => return Err(LoginError::Missing.into()),
            Identified::User(guest) => guest,
            Identified::Unchecked(login) => {
                verify(office, login).await.inspect_err(|why| warn!(%from, "HTTP login refused: {why}"))?
            }
        };
        Ok(Self { user, from })
    }

    pub fn check_monitor(&self) -> Result<(), ApiError> {
        let why = || format!("user {:?} is not an administrator or a monitor; log in as one", self.user.name);
        self.user.may_monitor().then_some(()).ok_or_else(|| ApiError::forbidden(why()))
    }
}

impl FromRequestParts<Office> for Administrator {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, office: &Office) -> Result<Self, ApiError> {
        let caller = Caller::from_request_parts(parts, office).await?;
        if !caller.user.admin {
            let name = &caller.user.name;
            return Err(ApiError::forbidden(format_args!("user {name:?} is not an administrator; log in as one")));
        }
        Ok(Self(caller))
    }
}

impl Administrator {
    /// Checks that the caller is still an administrator, since its rights may have changed after it logged in.
    pub async fn confirm(&self, office: &Office) -> Result<(), ApiError> {
        let user = self.0.user.clone();
        let is_still = move |broker: &Broker| match &user.password_hash {
            Some(hash) => admitted(broker, &user.name, hash).is_some_and(|user| user.admin),
            // Only guest gets in without a password.
            None => !broker.catalog().users().has_administrator(),
        };
        let why = "the caller's rights have changed just now; log in again as an administrator";
        office.look(is_still).await?.then_some(()).ok_or_else(|| ApiError::forbidden(why))
    }

    pub fn user(&self) -> &Arc<User> {
        &self.0.user
    }

    pub fn name(&self) -> &Arc<str> {
        &self.0.user.name
    }

    /// Logs an action of this administrator, with its name and address.
    pub fn audit(&self, action: impl Display) {
        info!(by = ?self.0.user.name, from = %self.0.from, "{action}");
    }
}

/// Ends a node's sessions that no longer let their users in, so that undoing a change does not bring them back.
#[derive(Clone, Serialize, Deserialize)]
pub struct CloseStaleSessions;

impl Query for CloseStaleSessions {
    type Answer = ();

    async fn answer(self, office: &Office, _: Target) -> Result<(), Miss> {
        let mut owners = office.sessions().owners();
        let ended = move |broker: &Broker| {
            owners.retain(|(_, owner)| signed_in(broker, owner).is_none());
            owners
        };
        for (key, _) in office.look(ended).await? {
            office.sessions().close(key);
        }
        Ok(())
    }
}

pub async fn close_stale_sessions(office: &Office) {
    let nodes = Vec::from_iter(office.nodes().into_iter().map(|node| Target::home(node, ShardId(0)).optional()));
    _ = office.on_all(&nodes, CloseStaleSessions).await;
}

fn signed_in(broker: &Broker, owner: &SessionUser) -> Option<Arc<User>> {
    admitted(broker, &owner.name, &owner.hash).filter(|user| user.may_monitor())
}

/// Reads the name and the password of the Basic scheme. Both are empty if the request has no Authorization header.
fn credentials(headers: &HeaderMap) -> Result<(Vec<u8>, Vec<u8>), ApiError> {
    let Some(header) = headers.get(AUTHORIZATION) else { return Ok(Default::default()) };
    let read = || {
        let (_, encoded) = header.to_str().ok()?.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
        let both = BASE64_STANDARD.decode(encoded.trim()).ok()?;
        let colon = memchr::memchr(b':', &both)?;
        Some((both[..colon].to_vec(), both[colon + 1..].to_vec()))
    };
    let why = "the Authorization header cannot be read; send Basic, and the base64 of user:password";
    read().ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, why))
}

async fn verify(office: &Office, request: LoginRequest) -> Result<Arc<User>, ApiError> {
    let (name, (sender, answer)) = (request.name.clone(), oneshot::channel());
    office
        .authenticator
        .submit(LoginRequest { is_connection: false, ..request }, |admission| _ = sender.send(admission));
    let hash = answer.await.map_err(|_| Stopped)??.hash;
    Ok(office.look(move |broker| admitted(broker, &name, &hash)).await?.ok_or(LoginError::Wrong)?)
}

/// Returns the user as it is now, if a password that matched `hash` would still let it in.
fn admitted(broker: &Broker, name: &str, hash: &PasswordHash) -> Option<Arc<User>> {
    broker
        .catalog()
        .users()
        .find(name)
        .filter(|user| user.password_hash.as_ref() == Some(hash) && !user.disabled)
        .cloned()
}
