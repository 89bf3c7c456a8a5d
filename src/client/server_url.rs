//! Parses server URLs, which are `corecast[+tls|+ws|+wss|+udp]://[user:password@]host[:port]` or a bare `host[:port]`.

use std::fmt;

use percent_encoding::percent_decode_str;
use url::{Host, ParseError, Url};

use crate::wire::native::DEFAULT_PORT;

/// The longest user or password. The limit keeps HELLO within the size of a control frame.
const MAX_CREDENTIAL_BYTES: usize = 1024;

/// One broker's address, and the credentials for it. It is shown as `host:port`, never with the password.
#[derive(Clone, PartialEq, Eq)]
pub struct ServerUrl {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The TCP or UDP port.
    pub port: u16,
    /// Whether the scheme is `corecast+tls` or `corecast+wss`.
    pub is_tls: bool,
    /// Whether the scheme is `corecast+ws` or `corecast+wss`.
    pub is_websocket: bool,
    /// Whether the scheme is `corecast+udp`.
    pub is_udp: bool,
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
}

/// A server URL that cannot be used.
///
/// It gives the URL's place in the list and not its text: in a malformed URL, any part may be the password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} {rule}", place.map_or("the server URL".into(), |place| format!("server URL {place}")))]
pub struct UrlError {
    /// The URL's place in the list, counted from 1, if there are several.
    place: Option<usize>,
    rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Rule {
    #[error("has no host; write corecast://host:port")]
    NoHost,
    #[error("has an unknown scheme; start it with corecast://, or that with +tls, +udp, +ws or +wss")]
    Scheme,
    #[error("has a bad port; use 1 to 65535, put an IPv6 host in [ ], and percent-encode , / ? # in a password")]
    Port,
    #[error("is not corecast://[user:password@]host[:port]; percent-encode any , / ? # in the password")]
    Shape,
    #[error("has a user or password that is not UTF-8 of at most {MAX_CREDENTIAL_BYTES} bytes; check its encoding")]
    Credential,
}

impl ServerUrl {
    /// Reads one or more URLs, separated by commas.
    pub fn parse_list(urls: &str) -> Result<Vec<Self>, UrlError> {
        let several = urls.contains(',');
        let parse = |(url, place)| Self::parse(url).map_err(|rule| UrlError { place: several.then_some(place), rule });
        urls.split(',').map(str::trim).zip(1..).map(parse).collect()
    }

    fn parse(text: &str) -> Result<Self, Rule> {
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) => (scheme.to_ascii_lowercase(), rest),
            // This may be the tail of a password with a comma, whose head would pass for a host and be shown.
            None if text.contains('@') => return Err(Rule::Shape),
            None => ("corecast".into(), text),
        };
        let (is_tls, is_websocket, default_port) = match &*scheme {
            "corecast" | "corecast+udp" => (false, false, DEFAULT_PORT),
            "corecast+tls" => (true, false, DEFAULT_PORT),
            "corecast+ws" => (false, true, 80),
            "corecast+wss" => (true, true, 443),
            _ => return Err(Rule::Scheme),
        };
        let url = Url::parse(&format!("corecast://{rest}")).map_err(|error| match error {
            ParseError::EmptyHost => Rule::NoHost,
            ParseError::InvalidPort => Rule::Port,
            _ => Rule::Shape,
        })?;
        if !matches!(url.path(), "" | "/") || url.query().is_some() || url.fragment().is_some() {
            return Err(Rule::Shape);
        }
        let host = match url.host().ok_or(Rule::NoHost)? {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        let port = Some(url.port().unwrap_or(default_port)).filter(|&port| port != 0).ok_or(Rule::Port)?;
        Ok(Self {
            host,
            port,
            is_tls,
            is_websocket,
            is_udp: scheme == "corecast+udp",
            user: decode(url.username())?,
            password: decode(url.password().unwrap_or(""))?,
        })
    }
}

fn decode(credential: &str) -> Result<Option<String>, Rule> {
    match percent_decode_str(credential).decode_utf8() {
        Ok(text) if text.len() <= MAX_CREDENTIAL_BYTES => Ok((!text.is_empty()).then(|| text.into_owned())),
        _ => Err(Rule::Credential),
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl fmt::Debug for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_scheme_and_the_port_may_be_left_out() {
        let servers = ServerUrl::parse_list("corecast://a:1/, b:2,CORECAST://u:p@c,10.0.0.1,[::1]:5").unwrap();
        assert_eq!(format!("{servers:?}"), "[a:1, b:2, c:7400, 10.0.0.1:7400, [::1]:5]");
        assert_eq!(servers[4].host, "::1");
    }

    #[test]
    fn only_its_scheme_asks_for_tls() {
        let servers = ServerUrl::parse_list("Corecast+TLS://a,corecast://b,c").unwrap();
        assert_eq!(servers.iter().map(|server| server.is_tls).collect::<Vec<_>>(), [true, false, false]);
    }

    #[test]
    fn websocket_has_the_webs_ports() {
        let servers = ServerUrl::parse_list("corecast+ws://a,corecast+wss://a,corecast+ws://a:1").unwrap();
        let read = Vec::from_iter(servers.iter().map(|it| (it.is_websocket, it.is_tls, it.port)));
        assert_eq!(read, [(true, false, 80), (true, true, 443), (true, false, 1)]);
    }

    #[test]
    fn each_broken_rule_is_named() {
        let rule = |text: &str| ServerUrl::parse_list(text).unwrap_err().rule;
        assert_eq!(rule(""), Rule::NoHost);
        assert_eq!(rule("corecast://:7400"), Rule::NoHost);
        assert_eq!(rule("nats://a"), Rule::Scheme);
        assert_eq!(rule("a:70000"), Rule::Port);
        assert_eq!(rule("a:0"), Rule::Port);
        assert_eq!(rule("corecast://a/b"), Rule::Shape);
        assert_eq!(rule("corecast://u:%ff@a"), Rule::Credential);
    }

    #[test]
    fn an_error_says_which_of_several_urls_is_wrong() {
        assert!(ServerUrl::parse_list("a,,b").unwrap_err().to_string().starts_with("server URL 2 has no host"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_encoded_password_reads_back(password in ".{1,20}") {
            let url = format!("corecast://ann:{}@host", utf8_percent_encode(&password, NON_ALPHANUMERIC));
            let server = ServerUrl::parse_list(&url).unwrap().remove(0);
            prop_assert_eq!((server.user.as_deref(), server.password), (Some("ann"), Some(password)));
        }

        #[test]
        fn a_password_is_never_shown_even_if_it_is_not_encoded(password in "4242[,/?#:% ]{0,3}(4242)?") {
            let outcome = ServerUrl::parse_list(&format!("corecast://ann:{password}@host"));
            let shown = format!("{outcome:?} {:?}", outcome.as_ref().map_err(UrlError::to_string));
            prop_assert!(!shown.contains("4242"), "{}", shown);
        }
    }
}
