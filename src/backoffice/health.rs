//! Serves `/healthz` for load balancers, and `/livez` for supervisors. Anyone may ask, so they tell only whether the
//! shards answer and serve, and leave all detail to the overview.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use futures_lite::FutureExt;
use futures_lite::future::Boxed;
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::time::timeout;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::error::ApiError;
use crate::shard::Stopped;

pub const LIVENESS: &str = "/livez";
pub const PATHS: [&str; 2] = ["/healthz", LIVENESS];
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, ToSchema)]
struct Health {
    #[schema(inline)]
    status: Status,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
}

/// The answer that a shard still owes to a health check.
type Ping = Boxed<Result<(), Stopped>>;

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default()
        .routes(routes!(check))
        .routes(routes!(check_life))
        .layer(Extension(Arc::new(Probe::<Ping>(Mutex::default()))))
}

/// Check that the node serves clients, and that every shard answers within 3 s. Otherwise the status is 503.
#[utoipa::path(
    get, path = "/healthz", operation_id = "getHealth", tag = "overview",
    security(),
    responses((status = 200, description = "Every shard has answered, and serves.", body = Health)),
)]
async fn check(office: State<Office>, probe: Extension<Arc<Probe<Ping>>>) -> Result<Json<Health>, ApiError> {
    let (controls, why) =
        (office.controls.clone(), "this node has no lease from its cluster, so it does not serve; use another");
    controls.while_serving(check_life(office, probe)).await.map_err(|Stopped| super::cluster::unavailable(why))?
}

/// Check that every shard answers within 3 s, whether or not the node serves. The status is 503 if one does not.
#[utoipa::path(
    get, path = "/livez", operation_id = "getLiveness", tag = "overview",
    security(),
    responses((status = 200, description = "Every shard has answered.", body = Health)),
)]
async fn check_life(
    State(Office { controls, .. }): State<Office>,
    Extension(probe): Extension<Arc<Probe<Ping>>>,
) -> Result<Json<Health>, ApiError> {
    let ask = || Vec::from_iter(controls.shards().map(|shard| controls.run(shard, |_| ()).boxed()));
    probe.check(TIMEOUT, ask).await.map(|()| Json(Health { status: Status::Ok }))
}

/// Holds the pings that shards have not answered yet. No others are sent meanwhile, or they would pile up at a stuck
/// shard.
struct Probe<F>(Mutex<Vec<F>>);

impl<F: Future<Output = Result<(), Stopped>> + Unpin> Probe<F> {
    async fn check(&self, limit: Duration, ask: impl FnOnce() -> Vec<F>) -> Result<(), ApiError> {
        let round = async {
            let mut open = self.0.lock().await;
            Self::await_all(&mut open).await?;
            *open = ask();
            Self::await_all(&mut open).await
        };
        let why = "a shard does not answer; look at the broker's log and its machine's load, or restart it";
        Ok(timeout(limit, round).await.map_err(|_| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why))??)
    }

    async fn await_all(open: &mut Vec<F>) -> Result<(), Stopped> {
        while let Some(ping) = open.last_mut() {
            let answer = ping.await;
            open.pop();
            answer?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use axum::response::IntoResponse;
    use tokio::sync::oneshot;

    use super::*;

    async fn status(probe: &Probe<Ping>, ask: impl FnOnce() -> Vec<Ping>) -> u16 {
        probe.check(Duration::from_millis(10), ask).await.into_response().status().as_u16()
    }

    #[tokio::test]
    async fn a_stuck_shard_fails_the_check_and_is_asked_no_more_until_it_answers() {
        let (probe, (answer, stuck)) = (Probe(Mutex::default()), oneshot::channel());
        let stuck = async { stuck.await.unwrap() }.boxed();
        assert_eq!(status(&probe, || vec![stuck, ready(Ok(())).boxed()]).await, 503);
        assert_eq!(status(&probe, || panic!("it was asked again")).await, 503);

        answer.send(Ok(())).unwrap();
        assert_eq!(status(&probe, || vec![ready(Err(Stopped)).boxed()]).await, 503);
        assert_eq!(status(&probe, || vec![ready(Ok(())).boxed()]).await, 200);
    }
}
