//! The HTTP API and the web console. This module owns the routes and their shared state, and runs on the control
//! thread. The broker's state stays with the shards, which it reaches only through [`Controls`], and on other
//! nodes by a [query].
//!
//! A request passes the [listener], the [guard] and a route. A route names who may use it by an extractor from [auth].

mod alarms;
mod amqp;
mod auth;
mod backlogs;
mod backup;
mod calls;
mod cluster;
mod connections;
mod console;
mod cookie;
mod definitions;
mod error;
mod guard;
mod health;
mod holds;
mod id;
mod json;
mod listener;
mod lists;
mod message;
mod metrics;
mod node_sample;
mod openapi;
mod overview;
mod page;
mod policies;
mod publish;
mod queries;
mod query;
mod sample;
mod sessions;
mod shards;
mod sign_in;
mod streams;
mod subjects;
mod turns;
mod users;
mod waiting;

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use auth::Administrator;
use axum::http::StatusCode;
use axum::{Router, middleware};
pub use backlogs::{Kind as BacklogKind, Sort as BacklogOrder};
pub use cluster::founding_router;
pub use connections::Sort as ConnectionOrder;
pub use definitions::{Definitions, Report};
use error::ApiError;
pub use listener::Listener;
pub use page::Page;
pub use streams::Sort as StreamOrder;
use tokio::sync::{Mutex, watch};
use utoipa_axum::router::OpenApiRouter;

use crate::access::Authenticator;
use crate::broker::Broker;
use crate::config::{Config, Listen, Scope};
use crate::log::Disk;
use crate::peering::Peering;
use crate::placement::ShardId;
use crate::shard::{Controls, Stopped};
use crate::time::Timestamp;
use crate::transport::tls::Tls;

/// The state that all HTTP requests share. A clone is cheap, and refers to the same state.
#[derive(Clone)]
pub struct Office {
    controls: Controls,
    authenticator: Authenticator,
    settings: watch::Sender<Settings>,
    /// This lock is held from reading the catalog to writing it, so that no change undoes another.
    change_lock: Arc<Mutex<()>>,
    /// It does the same among the nodes of a cluster.
    turn: turns::Turn,
    disk: Arc<dyn Disk>,
    /// A node of a cluster has this.
    peering: Option<Peering>,
    started_at: Timestamp,
    peaks: node_sample::Peaks,
    history: watch::Sender<sample::History>,
    /// This lock is held while a file of definitions is made or read, which takes much memory.
    definitions_lock: Arc<Mutex<()>>,
    holds: holds::Holds,
    sessions: Arc<std::sync::Mutex<sessions::Sessions>>,
}

/// The API's settings, which a reload of the config file may change.
#[derive(Clone)]
pub struct Settings {
    /// The names that a request's Host may have, beside `localhost` and IP addresses.
    hosts: Vec<String>,
    /// How long a client may keep the broker waiting.
    client_timeout: Duration,
    cluster_timeout: Duration,
    tls: Option<Tls>,
    /// The scopes of the config file's policies. A stored policy for one of them would have no effect.
    policy_scopes: Arc<[Scope]>,
}

impl Settings {
    /// Takes the API's settings from `config`. `listen` is the address that the listener was opened with, which no
    /// reload changes.
    pub fn new(listen: &Listen, config: &Config, tls: Option<&Tls>) -> Self {
        let own = listen.to_string().rsplit_once(':').map(|(host, _)| host.to_owned());
        let hosts = config.http_hosts.iter().cloned().chain(own).collect();
        let policy_scopes = config.policy.iter().map(|policy| policy.scope.clone()).collect();
        Self {
            hosts,
            policy_scopes,
            client_timeout: config.limits.handshake_timeout,
            cluster_timeout: config.cluster.timeout,
            tls: tls.cloned(),
        }
    }
}

impl Office {
    /// Makes the state. In a cluster it answers the other nodes' queries from now on, also if it serves no HTTP.
    pub fn new(
        controls: Controls,
        authenticator: Authenticator,
        disk: Arc<dyn Disk>,
        settings: Settings,
        peering: Option<Peering>,
    ) -> Self {
        let office = Self {
            controls,
            authenticator,
            settings: watch::Sender::new(settings),
            change_lock: Arc::default(),
            turn: turns::Turn::default(),
            disk,
            peering,
            started_at: Timestamp::now(),
            peaks: node_sample::Peaks::default(),
            history: watch::Sender::default(),
            definitions_lock: Arc::default(),
            holds: holds::Holds::default(),
            sessions: Arc::default(),
        };
        office.peering.iter().for_each(|peering| calls::answer_from_now_on(peering, office.clone()));
        office
    }

    pub fn reload(&self, settings: Settings, config: &Config) {
        self.peering.iter().for_each(|peering| peering.reload(config));
        self.settings.send_replace(settings);
    }

    fn sessions(&self) -> MutexGuard<'_, sessions::Sessions> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn router(&self) -> Router {
        let no_route = ApiError::new(StatusCode::NOT_FOUND, "there is no such route; docs/api.md lists them");
        let no_method = "this route does not take that method; use one that the Allow header names";
        Router::from(api_routes())
            .merge(console::routes())
            .fallback(async || no_route)
            .method_not_allowed_fallback(async move || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, no_method))
            .layer(middleware::from_fn_with_state(self.clone(), cluster::only_while_serving))
            .layer(middleware::from_fn_with_state(self.clone(), guard::guard))
            .with_state(self.clone())
    }

    /// Runs `look` on this node's first shard, which has the catalog or a copy of it, and does nothing else meanwhile.
    async fn look<T: Send + 'static>(&self, look: impl FnOnce(&Broker) -> T + Send + 'static) -> Result<T, Stopped> {
        self.controls.run(ShardId(0), |it| look(&it.broker)).await
    }

    async fn has_administrator(&self) -> Result<bool, Stopped> {
        self.look(|it| it.catalog().users().has_administrator()).await
    }

    /// Makes a change with no other under way. Once begun, it is finished and logged even if its client goes away.
    async fn change<T: Send + 'static, F: Future<Output = Result<T, ApiError>> + Send + 'static>(
        &self,
        by: Administrator,
        change: impl FnOnce(Self, Administrator) -> F,
    ) -> Result<T, ApiError> {
        let change_lock = self.change_lock.clone().lock_owned().await;
        let (change, office) = (change(self.clone(), by.clone()), self.clone());
        let task = tokio::spawn(async move {
            let _change_lock = change_lock;
            let change = async {
                // The request's body, or the changes ahead of it, may have outlasted the caller's rights.
                by.confirm(&office).await?;
                let outcome = change.await;
                auth::close_stale_sessions(&office).await;
                outcome
            };
            office.controls.while_serving(turns::in_turn(&office, change)).await?
        });
        task.await.map_err(|_| Stopped)?
    }
}

/// Every route of the API with its description. The router and the OpenAPI document are both made from this.
fn api_routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default()
        .merge(sign_in::routes())
        .merge(lists::routes())
        .merge(policies::routes())
        .merge(amqp::routes())
        .merge(users::routes())
        .merge(definitions::routes())
        .merge(backup::routes())
        .merge(overview::routes())
        .merge(metrics::routes())
        .merge(health::routes())
        .merge(cluster::routes())
        .merge(openapi::routes())
        .merge(connections::routes())
        .merge(subjects::routes())
        .merge(publish::routes())
        .merge(backlogs::routes())
        .merge(waiting::routes())
        .merge(streams::routes())
}

/// Runs blocking or slow work on another thread, so that the control thread goes on serving.
async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Stopped> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Stopped)
}
