//! Adds the administrator of `--admin-hash`, so that a new broker is never open to guest. Storing the user is left to
//! an import of definitions.

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use tracing::info;

use super::import;
use crate::access::User;
use crate::backoffice::{Definitions, Office};
use crate::placement::ShardId;
use crate::shard::Controls;

const NAME: &str = "admin";

pub fn define(hash: &str) -> Result<Definitions> {
    let mut user = json!(User::administrator(NAME));
    user["password_hash"] = json!(hash.trim());
    let file = json!({ "corecast_definitions": 1, "users": [user] });
    Definitions::parse(file.to_string().as_bytes()).map_err(|_| {
        anyhow!("--admin-hash is not a password's hash; give it what `corecast hash-password` prints, in single quotes")
    })
}

/// Adds the administrator unless there is one already, so that a later password is never undone.
pub async fn add(admin: Definitions, controls: &Controls, office: &Office) -> Result<()> {
    let is_there = controls.run(ShardId(0), |it| it.broker.catalog().settings().users().any(|user| user.admin));
    if !is_there.await? {
        import(admin, office).await.context("cannot add the first administrator")?;
        info!("added the administrator {NAME:?}, since there was none");
    }
    Ok(())
}
