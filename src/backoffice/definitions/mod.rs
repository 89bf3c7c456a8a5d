//! Exports and imports users, virtual hosts, policies, exchanges, queues, bindings and streams as one file, at
//! `/api/definitions`. The formats are left to `own` and `rabbitmq`, and changing the broker to `import`.
//!
//! A file is read whole before anything changes. One of the wrong shape is refused; in any other, what corecast cannot
//! have is skipped and listed.

pub(super) mod arguments;
pub(super) mod entries;
mod export;
mod import;
mod own;
mod rabbitmq;
mod ranking;
mod streams;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use entries::{BindingEntry, ExchangeEntry, QueueEntry};
use export::Snapshot;
pub use import::Report;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use streams::StreamEntry;
use utoipa::openapi::schema::AnyOfBuilder;
use utoipa::openapi::{ObjectBuilder, Ref, RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Administrator;
use super::error::ApiError;
use super::streams::survey;
use super::{Office, json, run_blocking};
use crate::access::User;
use crate::address::quote;
use crate::catalog::{Exchange, Queue, Resource};
use crate::config::{Policy, QueueKind};

const MAX_BODY_BYTES: usize = 64 * 1024 * 1024;
/// The most bytes that any of AMQP's names may have.
const MAX_NAME_BYTES: usize = 255;

/// A file that has been read, and checked as far as it can be without a broker.
#[derive(Debug, Default)]
pub struct Definitions {
    users: Vec<User>,
    rabbitmq_users: Vec<rabbitmq::Account>,
    virtual_hosts: Vec<Arc<str>>,
    default_queue_types: BTreeMap<Arc<str>, QueueKind>,
    policies: Vec<Policy>,
    exchanges: Vec<Exchange>,
    queues: Vec<Queue>,
    /// RabbitMQ imports a queue as a client would declare it, while our own export has each queue's type as it is.
    queues_take_default_type: bool,
    /// The queues that are left out, which a policy may need for its dead letters.
    lost_queues: HashSet<Resource>,
    bindings: Vec<BindingEntry>,
    streams: Vec<StreamEntry>,
    pub skipped: Vec<Skipped>,
}

/// Something in a file that is not carried over.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Skipped {
    what: String,
    why: String,
}

impl Skipped {
    fn new(what: impl Display, why: impl Display) -> Self {
        let one_line = |text: String| text.replace(char::is_control, " ");
        Self { what: one_line(what.to_string()), why: one_line(why.to_string()) }
    }
}

impl Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "not imported: {}: {}", self.what, self.why)
    }
}

/// Formats a kind of thing and its quoted name, for [`Skipped`], errors and the log.
pub(super) fn named(kind: &str, name: &str) -> String {
    format!("{kind} {}", quote(name.as_bytes()))
}

pub(super) fn named_in(kind: &str, name: &str, host: &str) -> String {
    named(&format!("{} in", named(kind, name)), host)
}

pub(super) fn check_host_name(name: &str) -> Result<(), &'static str> {
    match name {
        User::EVERY_HOST => Err("in rights, * stands for every host; rename it"),
        _ if (1..=MAX_NAME_BYTES).contains(&name.len()) => Ok(()),
        _ => Err("its name must have 1 to 255 bytes; rename it"),
    }
}

impl Definitions {
    /// Reads corecast's format or RabbitMQ's. An error is one line, with no secret in it.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Mark {
            corecast_definitions: Option<u64>,
            #[serde(rename = "virtual_hosts")]
            own_key: Option<IgnoredAny>,
        }
        match json::parse(bytes)? {
            Mark { corecast_definitions: Some(own::VERSION), .. } => json::parse::<own::File>(bytes)?.read(),
            Mark { corecast_definitions: Some(version), .. } => {
                Err(format!("the definitions are in format {version}, which this release cannot read; upgrade it"))
            }
            Mark { own_key: Some(_), .. } => Err(own::UNMARKED.into()),
            _ => rabbitmq::read(bytes),
        }
    }

    fn skip(&mut self, what: impl Display, why: impl Display) {
        self.skipped.push(Skipped::new(what, why));
    }

    fn add_virtual_host(&mut self, name: &str) {
        match check_host_name(name) {
            Ok(()) => self.virtual_hosts.push(name.into()),
            Err(why) => self.skip(named("virtual host", name), why),
        }
    }

    fn add_topology(&mut self, exchanges: Vec<ExchangeEntry>, queues: Vec<QueueEntry>, bindings: Vec<BindingEntry>) {
        for entry in exchanges {
            match entry.read() {
                Ok(exchange) => self.exchanges.push(exchange),
                Err(why) => self.skip(entry, why),
            }
        }
        for entry in queues {
            match entry.read() {
                Ok(queue) => self.queues.push(queue),
                Err(why) => {
                    self.lost_queues.insert(Resource { host: entry.vhost.clone(), name: entry.name.clone() });
                    self.skip(entry, why);
                }
            }
        }
        self.bindings = bindings;
    }
}

impl PartialSchema for Definitions {
    fn schema() -> RefOr<Schema> {
        let rabbitmq = ObjectBuilder::new().description(Some("RabbitMQ's definitions.json."));
        Schema::AnyOf(AnyOfBuilder::new().item(Ref::from_schema_name(own::File::name())).item(rabbitmq).build()).into()
    }
}

impl ToSchema for Definitions {
    fn name() -> Cow<'static, str> {
        "DefinitionsToImport".into()
    }
}

pub(super) fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(export, import))
}

/// Export the users, the policies, the streams and AMQP's topology.
#[utoipa::path(
    get, path = "/api/definitions", operation_id = "exportDefinitions", tag = "definitions",
    responses((status = 200, description = "The definitions.", body = own::File)),
)]
async fn export(State(office): State<Office>, by: Administrator) -> Result<impl IntoResponse, ApiError> {
    let _lock = office.definitions_lock.lock().await;
    let snapshot = office.look(Snapshot::take).await?;
    let streams = survey::all(&office).await?.iter().map(StreamEntry::of).collect();
    let write = move || serde_json::to_string_pretty(&snapshot.into_file(streams)).expect("it is JSON") + "\n";
    let text = run_blocking(write).await?;
    by.audit("exported the definitions");
    Ok(([(CONTENT_TYPE, "application/json")], text))
}

/// Import a file of definitions, corecast's or RabbitMQ's.
#[utoipa::path(
    post, path = "/api/definitions", operation_id = "importDefinitions", tag = "definitions",
    request_body = Definitions,
    responses((status = 200, description = "What was imported, and what was not.", body = Report)),
)]
async fn import(State(office): State<Office>, by: Administrator, request: Request) -> Result<Json<Report>, ApiError> {
    let lock = office.definitions_lock.clone().lock_owned().await;
    let bytes = json::read(&office, request, MAX_BODY_BYTES).await?;
    let (definitions, lock) = run_blocking(move || (Definitions::parse(&bytes), lock)).await?;
    let definitions = definitions.map_err(ApiError::bad_request)?;
    let import = async move |office: Office, by: Administrator| {
        let (outcome, _lock) = (definitions.import(&office).await, lock);
        match &outcome {
            Ok(report) => by.audit(format_args!("imported definitions: {report}")),
            Err(error) => by.audit(format_args!("imported definitions in part: {error}")),
        }
        outcome.map(Json)
    };
    office.change(by, import).await
}
