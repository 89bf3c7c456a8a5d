//! The cookie that holds a session's token.

use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::HeaderName;
use axum::http::header::{COOKIE, ORIGIN, SET_COOKIE};
use axum::http::request::Parts;

use super::error::ApiError;
use super::guard::host_of;
use super::listener::Peer;
use super::sessions::Key;

/// A browser gives the cookie to every program on the host that it visits, whatever the port. So the console also keeps
/// a secret where only its own origin can read it, and a session that was opened with this header needs it each time.
const SECRET: &str = "x-session-secret";

pub struct Cookie {
    name: String,
    is_secure: bool,
    /// Of the token that the request has.
    pub key: Option<Key>,
    /// It is empty if the request has none.
    pub secret: Vec<u8>,
}

impl Cookie {
    pub fn of(parts: &Parts) -> Self {
        let is_tls = Peer::of(&parts.extensions).is_tls;
        // A browser shares cookies between a host's ports. It is the port in Host that tells two tunnels apart.
        let port = host_of(&parts.headers).and_then(|host| host.port_u16()).unwrap_or(if is_tls { 443 } else { 80 });
        // The prefix keeps plain HTTP and other hosts of the domain from setting it.
        let name = format!("{}corecast-{port}", if is_tls { "__Host-" } else { "" });
        let mut pairs = parts.headers.get_all(COOKIE).iter().flat_map(|all| all.as_bytes().split(|&it| it == b';'));
        let token = pairs.find_map(|pair| pair.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        // A proxy in front may have taken TLS off.
        let is_secure = is_tls || parts.headers.get(ORIGIN).is_some_and(|it| it.as_bytes().starts_with(b"https://"));
        let secret = parts.headers.get(SECRET).map_or_else(Vec::new, |secret| secret.as_bytes().into());
        Self { key: token.map(|token| Key::of(token, &secret)), secret, name, is_secure }
    }

    pub fn set(&self, token: &str, age: Duration) -> [(HeaderName, String); 1] {
        let (name, age, secure) = (&self.name, age.as_secs(), if self.is_secure { "; Secure" } else { "" });
        [(SET_COOKIE, format!("{name}={token}; Path=/; Max-Age={age}; HttpOnly; SameSite=Strict{secure}"))]
    }
}

impl<S: Sync> FromRequestParts<S> for Cookie {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Ok(Self::of(parts))
    }
}
