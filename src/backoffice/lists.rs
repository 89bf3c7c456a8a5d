//! Says how a read or write list would be read, for the console's editor, which asks while one types. It stores
//! nothing, and leaves the parsing to `crate::access`.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Monitor;
use super::error::ApiError;
use super::json::Body;
use super::{Office, run_blocking};
use crate::access::{AccessList, Hint};
use crate::address::{ChannelSet, Filter, Pattern, Subject};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ListCheck {
    /// A read or write list, as a user would have it.
    list: String,
    /// An address or a pattern to try against the list.
    address: Option<String>,
    #[serde(default)]
    /// Whether the address is a channel set.
    #[schema(default = false)]
    channel: bool,
}

#[derive(Default, Serialize, ToSchema)]
struct Reading {
    read_as: String,
    channels: Vec<String>,
    subjects: Vec<String>,
    /// Whether the list allows the address, or null if no valid one was given.
    #[schema(required)]
    allows: Option<bool>,
    /// Why the list or the address cannot be read.
    #[schema(required)]
    error: Option<String>,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(read))
}

/// Say how a read or write list would be read, and try an address against it.
#[utoipa::path(
    post, path = "/api/lists/read", operation_id = "readList", tag = "users",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    request_body = ListCheck,
    responses((status = 200, description = "How the list is read.", body = Reading)),
)]
async fn read(_: Monitor, Body(check): Body<ListCheck>) -> Result<Json<Reading>, ApiError> {
    Ok(Json(run_blocking(|| check.answer()).await?))
}

impl ListCheck {
    fn answer(self) -> Reading {
        let list = match self.list.parse::<AccessList>() {
            Ok(list) => list,
            Err(error) => return Reading { error: Some(error.to_string()), ..Reading::default() },
        };
        let allowed = self.address.filter(|it| !it.is_empty()).map(|address| allows(&list, &address, self.channel));
        Reading {
            read_as: list.to_string(),
            channels: list.channels().iter().map(ToString::to_string).collect(),
            subjects: list.subjects().map(ToString::to_string).collect(),
            allows: allowed.clone().and_then(Result::ok),
            error: allowed.and_then(Result::err),
        }
    }
}

fn allows(list: &AccessList, address: &str, is_channel: bool) -> Result<bool, String> {
    let filter: Filter = match Subject::escaped(address) {
        _ if is_channel => address.parse::<ChannelSet>().map_err(|error| error.to_string())?.into(),
        // A plain subject is checked as a subject, since as a pattern it would stand for all beneath it too.
        Ok(subject) if subject.words().last() != Some(b">") => {
            return Ok(list.allows(subject.into(), &mut Hint::default()));
        }
        _ => Pattern::new(address).map_err(|error| error.to_string())?.into(),
    };
    Ok(list.covers(&filter, &mut 0))
}
