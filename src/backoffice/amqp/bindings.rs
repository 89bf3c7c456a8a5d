//! Lists, adds and removes AMQP's bindings at `/api/bindings`. The checks that an import also makes are left to
//! `definitions::entries`.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{changed_meanwhile, check_host, conflict, not_found, passes};
use crate::backoffice::auth::{Administrator, Monitor};
use crate::backoffice::definitions::arguments::Arguments;
use crate::backoffice::definitions::entries::{BindingEntry, End, default_host};
use crate::backoffice::definitions::named_in;
use crate::backoffice::error::ApiError;
use crate::backoffice::id::{ById, id_of};
use crate::backoffice::json::Body;
use crate::backoffice::page::{Listing, Page, Params};
use crate::backoffice::{Office, run_blocking};
use crate::broker::Broker;
use crate::catalog::{Binding, Definition, Destination, Queue, Resource};
use crate::catalog::{Reply, Request};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewBinding {
    #[serde(default = "default_host")]
    #[schema(default = "/")]
    virtual_host: Arc<str>,
    source: Arc<str>,
    destination: Arc<str>,
    destination_type: End,
    #[serde(default)]
    #[schema(default = "")]
    routing_key: Box<str>,
    #[serde(default)]
    arguments: Arguments,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Binding)]
struct BindingView {
    id: String,
    virtual_host: Arc<str>,
    source: Arc<str>,
    destination: Arc<str>,
    destination_type: End,
    routing_key: Box<str>,
    arguments: Arguments,
}

#[derive(Clone, Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Keeps only the bindings in this virtual host.
    virtual_host: String,
    /// Keeps only the bindings from this exchange.
    source: String,
    /// Keeps only the bindings to the queue or exchange of this name.
    destination: String,
}

/// A binding, and the name of its destination.
struct Row {
    binding: Arc<Binding>,
    destination: Arc<str>,
}

struct Snapshot {
    bindings: Vec<Arc<Binding>>,
    queues: Vec<Arc<Queue>>,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(list, create, remove))
}

impl Snapshot {
    fn take(broker: &Broker, filter: &Filter) -> Self {
        let topology = broker.catalog().topology();
        let is_wanted = |it: &&Resource| passes(&filter.virtual_host, &it.host) && passes(&filter.source, &it.name);
        let sources = topology.sources().filter(is_wanted).filter(|it| broker.catalog().has_host(&it.host));
        let bindings = sources.flat_map(|source| topology.bindings_from(source)).cloned().collect();
        Self { bindings, queues: topology.queues().cloned().collect() }
    }

    fn rows(self) -> impl Iterator<Item = Row> {
        let names: HashMap<_, _> = self.queues.iter().map(|queue| (queue.id, queue.resource.name.clone())).collect();
        self.bindings.into_iter().filter_map(move |binding| {
            let destination = match &binding.destination {
                Destination::Queue(id) => names.get(id)?.clone(),
                Destination::Exchange(exchange) => exchange.name.clone(),
            };
            Some(Row { binding, destination })
        })
    }
}

impl Row {
    fn id(&self) -> String {
        let Binding { source, destination, key, arguments, .. } = &*self.binding;
        let is_to_queue = [u8::from(matches!(destination, Destination::Queue(_)))];
        let [host, from, to, key] = [&*source.host, &source.name, &self.destination, key].map(str::as_bytes);
        id_of(&[host, from, &is_to_queue, to, key, arguments.as_table().as_bytes()])
    }

    fn entry(&self) -> BindingEntry {
        BindingEntry::of(&self.binding, |_| Some(self.destination.clone())).expect("its queue has a name")
    }

    fn view(self) -> BindingView {
        let BindingEntry { vhost, source, destination, destination_type, routing_key, arguments, .. } = self.entry();
        BindingView {
            id: self.id(),
            virtual_host: vhost,
            source,
            destination,
            destination_type,
            routing_key,
            arguments,
        }
    }

    fn rank(&self) -> (&Resource, &str, &str) {
        (&self.binding.source, &self.destination, &self.binding.key)
    }
}

/// List the bindings.
#[utoipa::path(
    get, path = "/api/bindings", operation_id = "listBindings", tag = "amqp",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page, Filter),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<BindingView>))),
)]
async fn list(
    State(office): State<Office>,
    _: Monitor,
    page: Page,
    Params(filter): Params<Filter>,
) -> Result<Json<Listing<BindingView>>, ApiError> {
    let wanted = filter.destination.clone();
    let snapshot = office.look(move |broker| Snapshot::take(broker, &filter)).await?;
    let select = move || {
        let is_found = |it: &Row| page.matches(&[&it.binding.source.name, &it.destination, &it.binding.key]);
        let mut rows = Vec::from_iter(snapshot.rows().filter(|it| passes(&wanted, &it.destination) && is_found(it)));
        rows.sort_by(|one, other| one.rank().cmp(&other.rank()));
        page.of(rows.into_iter()).map(Row::view)
    };
    Ok(Json(run_blocking(select).await?))
}

/// Add a binding.
#[utoipa::path(
    post, path = "/api/bindings", operation_id = "addBinding", tag = "amqp",
    request_body = NewBinding,
    responses((status = 201, description = "The new binding.", body = BindingView)),
)]
async fn create(
    State(office): State<Office>,
    by: Administrator,
    Body(fields): Body<NewBinding>,
) -> Result<(StatusCode, Json<BindingView>), ApiError> {
    let create = async move |office: Office, by: Administrator| {
        check_host(&office, &fields.virtual_host).await?;
        let user = by.name().clone();
        let row = office.look(move |broker| read(broker, fields, &user)).await??;
        if let Reply::Stale = office.controls.ask(Request::Define(Definition::Binding(row.binding.clone()))).await?? {
            return Err(changed_meanwhile());
        }
        by.audit(format_args!("added {}", row.entry()));
        Ok((StatusCode::CREATED, Json(row.view())))
    };
    office.change(by, create).await
}

/// Returns the binding that `user` asks for, if it is new and both its ends exist.
fn read(broker: &Broker, fields: NewBinding, user: &Arc<str>) -> Result<Row, ApiError> {
    let NewBinding { virtual_host: vhost, source, destination, destination_type, routing_key, arguments } = fields;
    let topology = broker.catalog().topology();
    let [from, to] = [&source, &destination].map(|name| Resource { host: vhost.clone(), name: name.clone() });
    let missing = |kind, end: &Resource| not_found(named_in(kind, &end.name, &end.host));
    topology.exchange(&from).ok_or_else(|| missing("exchange", &from))?;
    match destination_type {
        End::Exchange => _ = topology.exchange(&to).ok_or_else(|| missing("exchange", &to))?,
        End::Queue if topology.find_queue(&to).ok_or_else(|| missing("queue", &to))?.connection.is_some() => {
            return Err(conflict("the queue is exclusive to a connection; bind it from there"));
        }
        End::Queue => {}
    }
    let owner = from.is_bridge().then(|| user.clone());
    let entry = BindingEntry { vhost, source, destination, destination_type, routing_key, arguments, user: owner };
    let binding = entry.read(|name| topology.exchange(name), |name| Some(topology.find_queue(name)?.id));
    let binding = Arc::new(binding.map_err(ApiError::bad_request)?);
    if from.is_bridge() && binding.filter().is_ok_and(|filter| !broker.catalog().users().may_collect(user, &filter)) {
        let why = format!("user {user:?} may not collect all that the key matches; narrow it, or widen the read list");
        return Err(ApiError::forbidden(why));
    }
    if topology.has(&Definition::Binding(binding.clone())) {
        return Err(conflict(format_args!("{entry} is there already; use it, or choose another key")));
    }
    Ok(Row { binding, destination: entry.destination })
}

/// Remove a binding.
#[utoipa::path(
    delete, path = "/api/bindings", operation_id = "deleteBinding", tag = "amqp",
    params(ById),
    responses((status = 204, description = "The change is made.")),
)]
async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Params(ById { id }): Params<ById>,
) -> Result<StatusCode, ApiError> {
    let remove = async move |office: Office, by: Administrator| {
        let snapshot = office.look(|broker| Snapshot::take(broker, &Filter::default())).await?;
        let row = run_blocking(move || snapshot.rows().find(|row| row.id() == id)).await?;
        let row = row.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "no binding has that ID; list them again"))?;
        office.controls.ask(Request::Undefine(Definition::Binding(row.binding.clone()), Reply::Done)).await??;
        by.audit(format_args!("removed {}", row.entry()));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}
