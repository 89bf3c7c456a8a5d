//! Reloads the settings at SIGHUP, and names those that need a restart. The shards and the HTTP API apply the new
//! values.

use anyhow::Result;
use tracing::{error, info, warn};

use super::logging::{ALWAYS, Log};
use super::udp::Udp;
use super::{Args, Loaded, systemd};
use crate::backoffice::{Office, Settings};
use crate::config::Config;
use crate::shard::Controls;

/// Reloads the settings, and logs the result. `started` has the settings that the broker started with.
pub async fn reload(args: &Args, started: &Loaded, log: &Log, controls: &Controls, office: &Office, udp: Option<&Udp>) {
    systemd::reloading();
    match apply(args, started, log, controls, office, udp).await {
        Ok(()) => info!(target: ALWAYS, "reloaded"),
        Err(error) => error!(target: ALWAYS, "not reloaded, so the old settings stay: {error:#}"),
    }
    systemd::ready();
}

/// Applies the new settings. Nothing changes until all have been read and found good.
async fn apply(
    args: &Args,
    Loaded { config: started, keys: old_keys, .. }: &Loaded,
    log: &Log,
    controls: &Controls,
    office: &Office,
    udp: Option<&Udp>,
) -> Result<()> {
    let Loaded { config, tls, keys } = args.load()?;
    // The shards and the links keep what they started with, and the new limits must suit that.
    let running = Config { cluster: started.cluster.clone(), storage: started.storage.clone(), ..config.clone() };
    running.check_cluster().map_err(|(_, why)| anyhow::anyhow!(why))?;
    if let Some(udp) = udp {
        Udp::new(udp.port.clone(), &started.data_dir, tls.as_ref())?.serve(controls).await?;
    }
    log.set_level(config.log_level.0);
    controls.retune(&(&running).into(), tls.as_ref()).await?;
    office.reload(Settings::new(&started.http, &config, tls.as_ref()), &config);
    for key in needing_restart(started, &config).chain((keys != *old_keys).then_some("the cluster's key file")) {
        warn!(target: ALWAYS, "{key} has changed, and takes effect only after a restart");
    }
    Ok(())
}

fn needing_restart(old: &Config, new: &Config) -> impl Iterator<Item = &'static str> {
    let Config { data_dir, shards, listen, nats, amqp, http, udp, definitions, storage, family, .. } = new;
    let changes = [
        ("data_dir", *data_dir != old.data_dir),
        ("shards", *shards != old.shards),
        ("listen", *listen != old.listen),
        ("nats", *nats != old.nats),
        ("amqp", *amqp != old.amqp),
        ("http", *http != old.http),
        ("websocket", new.websocket != old.websocket),
        ("udp", *udp != old.udp),
        ("definitions", *definitions != old.definitions),
        ("log_format", new.log_format != old.log_format),
        ("[storage]", *storage != old.storage),
        ("[family]", *family != old.family),
        ("[cluster]", new.cluster != old.cluster),
    ];
    changes.into_iter().filter_map(|(key, has_changed)| has_changed.then_some(key))
}
