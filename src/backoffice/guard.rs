//! Refuses, ahead of any route, the requests that a web page of another site can make a browser send. Logins and rights
//! are left to `auth`.

use std::net::{Ipv4Addr, Ipv6Addr};

use axum::extract::{Request, State};
use axum::http::header::{CACHE_CONTROL, HOST, ORIGIN, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;
use super::listener::Peer;
use super::{Office, Settings, console};
use crate::address::quote;

pub async fn guard(State(office): State<Office>, request: Request, next: Next) -> Response {
    let is_from_console = is_from_console(request.headers());
    let checked = check(&office.settings.borrow(), &request);
    let mut response = match checked {
        // A load balancer's probe has a Host of its own and no certificate, and these routes give nothing away.
        Err(error) if !super::health::PATHS.contains(&request.uri().path()) => error.into_response(),
        _ => next.run(request).await,
    };
    // The Basic challenge would bring up the browser's own login dialog over the console.
    if is_from_console {
        response.headers_mut().remove(WWW_AUTHENTICATE);
    }
    response.headers_mut().entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn is_from_console(headers: &HeaderMap) -> bool {
    headers.get("x-requested-with").is_some_and(|sender| sender == "corecast")
}

pub fn check(settings: &Settings, request: &Request) -> Result<(), ApiError> {
    let (peer, headers) = (Peer::of(request.extensions()), request.headers());
    if !peer.is_tls && settings.tls.as_ref().is_some_and(|tls| !tls.allows_plain(peer.address.ip())) {
        return Err(ApiError::forbidden("the broker requires TLS; use https:// with the same port"));
    }
    let host =
        host_of(headers).ok_or_else(|| ApiError::bad_request("the Host is missing or bad; send one host:port"))?;
    if !is_own(host.host(), &settings.hosts) {
        let name = quote(host.host().as_bytes());
        return Err(ApiError::forbidden(format_args!(
            "the Host {name} is not known as this broker's; use its IP address, or add the name to http_hosts"
        )));
    }
    // A proxy in front may have taken TLS off.
    let schemes: &[_] = if peer.is_tls { &["https"] } else { &["http", "https"] };
    let is_same = |origin: &HeaderValue| {
        schemes.iter().any(|scheme| origin.as_bytes().eq_ignore_ascii_case(format!("{scheme}://{host}").as_bytes()))
    };
    // A Sec-Fetch-Site of `none` means that the user has typed the address.
    let is_from_here =
        |site: &HeaderValue| site == "same-origin" || site == "none" || console::is_being_opened(request);
    if !(headers.get_all(ORIGIN).iter().all(is_same) && headers.get_all("sec-fetch-site").iter().all(is_from_here)) {
        return Err(ApiError::forbidden("the request comes from a page of another origin; open the broker directly"));
    }
    Ok(())
}

pub fn host_of(headers: &HeaderMap) -> Option<Authority> {
    let mut all = headers.get_all(HOST).iter();
    let only = all.next().filter(|host| all.next().is_none() && !host.as_bytes().contains(&b'@'))?;
    Authority::try_from(only.as_bytes()).ok()
}

/// Returns whether `host` is an IP address, `localhost` or a configured name. The owner of any other name could point
/// it at this machine, and so give a page of theirs the broker's origin.
fn is_own(host: &str, known: &[String]) -> bool {
    let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_address = host.parse::<Ipv4Addr>().is_ok() || bracketed.is_some_and(|it| it.parse::<Ipv6Addr>().is_ok());
    let is_host = |name: &str| name.trim_end_matches('.').eq_ignore_ascii_case(host.trim_end_matches('.'));
    is_address || is_host("localhost") || known.iter().any(|name| is_host(name))
}
