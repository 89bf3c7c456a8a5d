//! Streams and their durable consumers as a file of definitions has them: their settings, without messages or places.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::access::User;
use crate::backoffice::streams::survey::StreamRow;
use crate::catalog::stream::{ConsumerConfig, StreamConfig};

#[derive(Debug, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StreamEntry {
    /// The user whose stream it is. Without one, it is the administrators'.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<str>>,
    /// Its settings, as JetStream writes them.
    #[schema(value_type = Object)]
    pub config: StreamConfig,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub consumers: Vec<ConsumerEntry>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ConsumerEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<str>>,
    #[schema(value_type = Object)]
    pub config: ConsumerConfig,
}

impl StreamEntry {
    pub fn of(row: &StreamRow) -> Self {
        let user =
            |name: &Arc<str>| Some(name.clone()).filter(|it| !matches!(&**it, User::GUEST | User::ADMINISTRATORS));
        let durables = row.consumers.iter().map(|it| &it.consumer).filter(|it| !it.config.durable_name.is_empty());
        Self {
            user: user(&row.stream.user),
            config: row.stream.config.clone(),
            consumers: durables.map(|it| ConsumerEntry { user: user(&it.user), config: it.config.clone() }).collect(),
        }
    }
}
