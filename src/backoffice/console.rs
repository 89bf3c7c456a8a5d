//! Serves the web console's files, which are built into the binary. They hold no data and so need no login; the console
//! gets its data from the API.

use axum::Router;
use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH, REFERRER_POLICY};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use xxhash_rust::xxh3::xxh3_64;

use super::Office;

/// This content security policy lets only the console's own files run, and has the browser refuse to read any string as
/// HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

#[derive(Clone, Copy)]
struct File {
    name: &'static str,
    text: &'static str,
}

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        [$(File { name: concat!("console/", $name), text: include_str!(concat!("console/", $name)) }),*]
    };
}

const PAGE: File = embed!["index.html"][0];

const PARTS: &[File] = &embed![
    "api.js",
    "chart.js",
    "dialog.js",
    "dom.js",
    "favicon.svg",
    "format.js",
    "forms.js",
    "frame.js",
    "list.js",
    "main.js",
    "message.js",
    "pages/amqp-forms.js",
    "pages/amqp.js",
    "pages/backlog-actions.js",
    "pages/backlog.js",
    "pages/backlogs.js",
    "pages/cluster.js",
    "pages/connection.js",
    "pages/connections.js",
    "pages/definitions.js",
    "pages/families.js",
    "pages/last-values.js",
    "pages/overview-charts.js",
    "pages/overview.js",
    "pages/permissions.js",
    "pages/policies.js",
    "pages/policy-editor.js",
    "pages/publish.js",
    "pages/sign-in.js",
    "pages/stream.js",
    "pages/streams.js",
    "pages/subscriptions.js",
    "pages/tail.js",
    "pages/user-editor.js",
    "pages/users.js",
    "poll.js",
    "route.js",
    "sections.js",
    "session.js",
    "style/base.css",
    "style/forms.css",
    "style/frame.css",
    "style/overview.css",
    "style/tables.css",
    "storage.js",
    "table.js",
    "theme.js",
    "widgets.js",
];

pub fn routes() -> Router<Office> {
    let serve = |file: File| get(async move |headers: HeaderMap| file.answer(&headers));
    let page = Router::new().route("/", serve(PAGE));
    PARTS.iter().fold(page, |router, &file| router.route(&format!("/{}", file.name), serve(file)))
}

/// Returns whether a browser is opening the console in a tab, as from a link in an alert. That is allowed from any
/// site, since it changes nothing and tells that site nothing.
pub fn is_being_opened(request: &Request) -> bool {
    let is_for_a_tab = request.headers().get("sec-fetch-dest").is_some_and(|destination| destination == "document");
    request.method() == Method::GET && request.uri().path() == "/" && is_for_a_tab
}

impl File {
    fn answer(self, request: &HeaderMap) -> Response {
        let tag = format!("\"{:016x}\"", xxh3_64(self.text.as_bytes()));
        // A browser may send several tags, and a proxy may have marked ours as weak.
        let is_cached =
            request.get_all(IF_NONE_MATCH).iter().any(|tags| tags.to_str().is_ok_and(|it| it.contains(&tag)));
        let headers = [
            (ETAG, tag.as_str()),
            // The browser asks each time, so an upgrade never mixes old files with new.
            (CACHE_CONTROL, "no-cache"),
            (CONTENT_SECURITY_POLICY, POLICY),
            (REFERRER_POLICY, "same-origin"),
        ];
        if is_cached {
            return (StatusCode::NOT_MODIFIED, headers).into_response();
        }
        (headers, [(CONTENT_TYPE, self.content_type())], self.text).into_response()
    }

    fn content_type(self) -> &'static str {
        match self.name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "application/octet-stream",
        }
    }
}
