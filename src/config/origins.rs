//! Reads `websocket_origins`, the list of the web pages that may connect, and matches an origin against it. Refusing a
//! connection is left to the WebSocket handshake.

use std::sync::Arc;

use serde::Deserialize;

/// The allowed origins. Each is as a browser writes it in the `Origin` header, or `*` for all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Origins(Arc<[String]>);

impl Origins {
    pub fn allows(&self, origin: &[u8]) -> bool {
        self.0.iter().any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin))
    }
}

impl TryFrom<Vec<String>> for Origins {
    type Error = String;

    fn try_from(origins: Vec<String>) -> Result<Self, String> {
        let remedy = r#"write scheme://host[:port] in ASCII with no path, as in "https://app.example", or "*" for all"#;
        let read = |text: &String| normalise(text).ok_or_else(|| format!("{text:?} is not an origin; {remedy}"));
        origins.iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

fn normalise(text: &str) -> Option<String> {
    if text == "*" {
        return Some(text.into());
    }
    let text = text.to_ascii_lowercase();
    let (scheme, authority) = text.strip_suffix('/').unwrap_or(&text).split_once("://")?;
    // A browser leaves out the scheme's own port.
    let authority = match (scheme, authority.rsplit_once(':')) {
        ("http", Some((host, "80"))) | ("https", Some((host, "443"))) => host,
        _ => authority,
    };
    let is_made_of = |part: &str, signs: &str| {
        !part.is_empty() && part.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
    };
    (is_made_of(scheme, "+-.") && is_made_of(authority, "-._:[]")).then(|| format!("{scheme}://{authority}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origins(text: &str) -> Result<Origins, String> {
        vec![text.to_owned()].try_into()
    }

    #[test]
    fn an_origin_matches_only_with_its_scheme_host_and_port() {
        let allowed = origins("HTTPS://App.example:443/").unwrap();
        assert!(allowed.allows(b"https://app.example"));
        for other in ["http://app.example", "https://app.example:8443", "https://app.example.net", "null", ""] {
            assert!(!allowed.allows(other.as_bytes()), "{other}");
            assert!(origins("*").unwrap().allows(other.as_bytes()));
        }
    }

    #[test]
    fn what_no_browser_would_send_is_an_error() {
        for text in ["app.example", "https://app.example/board", "https://*.example", "null", "https://", ""] {
            assert!(origins(text).unwrap_err().contains("write scheme://host"), "{text}");
        }
    }
}
