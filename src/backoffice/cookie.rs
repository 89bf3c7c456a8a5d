//! Reads and writes the cookie that holds a session's token. Whether that token is valid is left to `sessions`.

use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::HeaderName;
use axum::http::header::{COOKIE, ORIGIN, SET_COOKIE};
use axum::http::request::Parts;
use cookie::{Cookie, SameSite};

use super::error::ApiError;
use super::guard::host_of;
use super::listener::Peer;
use super::sessions::Key;

/// A browser gives the cookie to every program on the host that it visits, whatever the port. So the console also keeps
/// a secret where only its own origin can read it, and a session that was opened with this header needs it each time.
const SECRET: &str = "x-session-secret";

pub struct SessionCookie {
    name: String,
    is_secure: bool,
    /// The key of the session that the request's token names, if it has a token.
    pub key: Option<Key>,
    /// The request's session secret, which is empty if it has none.
    pub secret: Vec<u8>,
}

impl SessionCookie {
    pub fn of(parts: &Parts) -> Self {
        let is_tls = Peer::of(&parts.extensions).is_tls;
        // A browser shares cookies between a host's ports. It is the port in Host that tells two tunnels apart.
        let port = host_of(&parts.headers).and_then(|host| host.port_u16()).unwrap_or(if is_tls { 443 } else { 80 });
        // The `__Host-` prefix keeps plain HTTP, and other hosts of the domain, from setting the cookie.
        let name = format!("{}corecast-{port}", if is_tls { "__Host-" } else { "" });
        // The bytes of another program's cookie need not be UTF-8, and must not hide this one.
        let headers = parts.headers.get_all(COOKIE).iter().map(|header| String::from_utf8_lossy(header.as_bytes()));
        let sent = headers.flat_map(Cookie::split_parse).flatten().find(|cookie| cookie.name() == name);
        // A proxy in front may have taken TLS off.
        let is_secure = is_tls || parts.headers.get(ORIGIN).is_some_and(|it| it.as_bytes().starts_with(b"https://"));
        let secret = parts.headers.get(SECRET).map_or_else(Vec::new, |secret| secret.as_bytes().into());
        Self { key: sent.map(|cookie| Key::of(cookie.value().as_bytes(), &secret)), secret, name, is_secure }
    }

    pub fn set(&self, token: &str, age: Duration) -> [(HeaderName, String); 1] {
        let cookie = Cookie::build((&self.name, token))
            .path("/")
            .max_age(age.try_into().expect("a session lasts for hours"))
            .http_only(true)
            .same_site(SameSite::Strict)
            .secure(self.is_secure);
        [(SET_COOKIE, cookie.to_string())]
    }
}

impl<S: Sync> FromRequestParts<S> for SessionCookie {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Ok(Self::of(parts))
    }
}
