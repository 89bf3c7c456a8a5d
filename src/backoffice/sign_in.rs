//! Signs browsers in and out at `/api/session`. `auth` checks the login, and `sessions` keeps the session.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Caller;
use super::cookie::SessionCookie;
use super::error::ApiError;
use super::guard::is_from_console;
use super::listener::Peer;
use super::sessions::{MAX_AGE, SessionUser};
use super::{Office, json};

/// The limit on a sign-in's body, which anyone may send. It has room for the longest name and password with every byte
/// escaped.
const MAX_BODY_BYTES: usize = 8 * 1024;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Login {
    name: String,
    password: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Session)]
struct SessionView {
    name: Arc<str>,
    role: Role,
    /// Whether there is no administrator yet.
    guest: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Role {
    Administrator,
    Monitor,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(show, sign_in, sign_out))
}

async fn view(office: &Office, caller: &Caller) -> Result<SessionView, ApiError> {
    caller.check_monitor()?;
    let role = if caller.user.admin { Role::Administrator } else { Role::Monitor };
    Ok(SessionView { name: caller.user.name.clone(), role, guest: !office.has_administrator().await? })
}

/// Say who the caller is. With X-Requested-With: corecast, the reply is null in place of a 401.
#[utoipa::path(
    get, path = "/api/session", operation_id = "getSession", tag = "session",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    responses((status = 200, description = "The caller.", body = Option<SessionView>)),
)]
async fn show(
    State(office): State<Office>,
    headers: HeaderMap,
    caller: Result<Caller, ApiError>,
) -> Result<Json<Option<SessionView>>, ApiError> {
    match caller {
        // A browser reports every 401 as a fault of the page.
        Err(error) if error.status() == StatusCode::UNAUTHORIZED && is_from_console(&headers) => Ok(Json(None)),
        caller => Ok(Json(Some(view(&office, &caller?).await?))),
    }
}

/// Sign in, and get a cookie.
#[utoipa::path(
    post, path = "/api/session", operation_id = "signIn", tag = "session",
    security(),
    request_body = Login,
    responses((status = 200, description = "The user who has signed in.", body = SessionView)),
)]
async fn sign_in(
    State(office): State<Office>,
    cookie: SessionCookie,
    request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let from = Peer::of(request.extensions()).address;
    let body = json::read(&office, request, MAX_BODY_BYTES).await?;
    let Login { name, password } = json::parse(&body).map_err(ApiError::bad_request)?;
    let caller = Caller::log_in(&office, from, name.into(), password.into()).await?;
    let view = view(&office, &caller).await.inspect_err(|why| warn!(%from, "HTTP login refused: {why}"))?;
    let mut sessions = office.sessions();
    cookie.key.and_then(|old| sessions.close(old));
    let header = match caller.user.password_hash.clone() {
        Some(hash) => cookie.set(
            &sessions.open(Instant::now(), SessionUser { name: view.name.clone(), hash }, &cookie.secret),
            MAX_AGE,
        ),
        // Guest needs no session, and must have none that outlasts it.
        None => cookie.set("", Duration::ZERO),
    };
    info!(by = ?view.name, %from, "signed in as {}", if caller.user.admin { "administrator" } else { "monitor" });
    Ok((header, Json(view)))
}

/// Sign out.
#[utoipa::path(
    delete, path = "/api/session", operation_id = "signOut", tag = "session",
    security(),
    responses((status = 204, description = "The session has ended.")),
)]
async fn sign_out(State(office): State<Office>, cookie: SessionCookie, request: Request) -> impl IntoResponse {
    if let Some(owner) = cookie.key.and_then(|key| office.sessions().close(key)) {
        info!(by = ?owner.name, from = %Peer::of(request.extensions()).address, "signed out");
    }
    (StatusCode::NO_CONTENT, cookie.set("", Duration::ZERO))
}
