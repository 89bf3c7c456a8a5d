//! Serves the OpenAPI document at `/api/openapi.json`, and adds the parts of it that all routes share.
//!
//! Each route describes itself with `#[utoipa::path]`, from which it is also registered, and the schemas are derived
//! from the types that it reads and writes. `tests/clients/python/test_openapi.py` checks a broker against the document.

use std::sync::LazyLock;

use axum::Json;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Ref};
use utoipa::{OpenApi, ToResponse};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::error::ErrorBody;

/// The top of the document. An operation that names no security of its own is for administrators.
#[derive(OpenApi)]
#[openapi(
    info(description = "A field named *_at is milliseconds since 1970, and *_rate is per second. An administrator may \
        do all that a monitor may. Until there is an administrator, a client on the same machine needs no login."),
    security(("basic" = ["administrator"]), ("session" = ["administrator"])),
    components(schemas(ErrorBody), responses(Refusal)),
)]
struct Root;

/// The request is refused; docs/api.md lists the statuses.
#[derive(ToResponse)]
#[response(content_type = "application/json")]
#[expect(dead_code, reason = "it only describes the reply that an `ApiError` becomes")]
struct Refusal(ErrorBody);

const SESSION_COOKIE: &str = "Signing in sets it. Its name ends in the port, and over HTTPS starts with __Host-. If the \
                              sign-in had an X-Session-Secret header, each request needs the same. Only the node that \
                              has set it knows it, so a load balancer must keep a browser on one node.";

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(show))
}

/// Get this description of the API.
#[utoipa::path(
    get, path = "/api/openapi.json", operation_id = "getDescription", tag = "overview",
    security(),
    responses((status = 200, description = "An OpenAPI 3.1 document, the same for every broker.", body = Object)),
)]
async fn show() -> Json<&'static openapi::OpenApi> {
    static DOCUMENT: LazyLock<openapi::OpenApi> = LazyLock::new(document);
    Json(&DOCUMENT)
}

fn document() -> openapi::OpenApi {
    let mut document = Root::openapi().merge_from(super::api_routes().into_openapi());
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("basic", SecurityScheme::Http(Http::new(HttpAuthScheme::Basic)));
    let cookie = ApiKey::Cookie(ApiKeyValue::with_description("corecast-7480", SESSION_COOKIE));
    components.add_security_scheme("session", SecurityScheme::ApiKey(cookie));
    for path in document.paths.paths.values_mut() {
        let operations = [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), Ref::from_response_name("Refusal").into());
        }
    }
    document
}
