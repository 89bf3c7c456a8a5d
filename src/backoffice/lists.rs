//! `/api/lists/read`: how a read or write list would be read, for an editor that asks while one types.

use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};

use super::auth::Monitor;
use super::error::ApiError;
use super::json::Body;
use super::{Office, aside};
use crate::access::{AccessList, Hint};
use crate::address::{ChannelSet, Filter, Pattern, Subject};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    list: String,
    address: Option<String>,
    #[serde(default)]
    channel: bool,
}

#[derive(Default, Serialize)]
struct Reading {
    read_as: String,
    channels: Vec<String>,
    subjects: Vec<String>,
    allows: Option<bool>,
    error: Option<String>,
}

pub fn routes() -> Router<Office> {
    Router::new().route("/api/lists/read", post(read))
}

async fn read(_: Monitor, Body(question): Body<Question>) -> Result<Json<Reading>, ApiError> {
    Ok(Json(aside(|| question.answer()).await?))
}

impl Question {
    fn answer(self) -> Reading {
        let list = match self.list.parse::<AccessList>() {
            Ok(list) => list,
            Err(error) => return Reading { error: Some(error.to_string()), ..Reading::default() },
        };
        let verdict = self.address.filter(|it| !it.is_empty()).map(|address| allows(&list, &address, self.channel));
        Reading {
            read_as: list.to_string(),
            channels: list.channels().iter().map(ToString::to_string).collect(),
            subjects: list.subjects().map(ToString::to_string).collect(),
            allows: verdict.clone().and_then(Result::ok),
            error: verdict.and_then(Result::err),
        }
    }
}

fn allows(list: &AccessList, address: &str, is_channel: bool) -> Result<bool, String> {
    let filter: Filter = match Subject::escaped(address) {
        _ if is_channel => address.parse::<ChannelSet>().map_err(|error| error.to_string())?.into(),
        // As a pattern it would stand for all beneath it too.
        Ok(subject) if subject.words().last() != Some(b">") => {
            return Ok(list.allows(subject.into(), &mut Hint::default()));
        }
        _ => Pattern::new(address).map_err(|error| error.to_string())?.into(),
    };
    Ok(list.covers(&filter, &mut 0))
}
