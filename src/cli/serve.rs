//! `corecast serve`.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::{panic, process};

use anyhow::{Context, Result, anyhow, ensure};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;
use tracing::{info, warn};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use super::data::{Location, random_seed};
use crate::broker::{MAX_SHARDS, Setup};
use crate::config::{Config, Listen};
use crate::data_dir::{self, Files, Layout, Opened};
use crate::log::Disk;
use crate::session::Protocol;
use crate::shard::{Listener, Shards, default_shard_count};
use crate::store::Store;
use crate::transport::tls::Tls;

/// Log lines that may wait for a slow stderr. More are dropped, since a shard must never wait for it.
const LOG_BACKLOG: usize = 8192;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    location: Location,
    /// How many pinned threads to run [default: as the data directory has; in a new one, one for each core]
    #[arg(long, env = "CORECAST_SHARDS", value_name = "N")]
    shards: Option<usize>,
    /// The native protocol's host:port, or off [default: 127.0.0.1:7400]
    #[arg(long, env = "CORECAST_LISTEN", value_name = "ADDR")]
    listen: Option<Listen>,
    /// The NATS protocol's host:port, or off [default: 127.0.0.1:4222]
    #[arg(long, env = "CORECAST_NATS", value_name = "ADDR")]
    nats: Option<Listen>,
    /// AMQP's host:port, or off [default: 127.0.0.1:5672]
    #[arg(long, env = "CORECAST_AMQP", value_name = "ADDR")]
    amqp: Option<Listen>,
    /// error, warn, info, debug or trace [default: info]
    #[arg(long, env = "CORECAST_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<String>,
}

impl Args {
    fn into_config(self) -> Result<Config> {
        let file = self.location.read_config()?;
        Ok(Config {
            shards: self.shards.or(file.shards),
            listen: self.listen.unwrap_or(file.listen),
            nats: self.nats.unwrap_or(file.nats),
            amqp: self.amqp.unwrap_or(file.amqp),
            log_level: self.log_level.unwrap_or(file.log_level),
            ..file
        })
    }
}

pub fn run(args: Args) -> Result<()> {
    let config = args.into_config()?;
    if let Some(count) = config.shards {
        ensure!((1..=MAX_SHARDS).contains(&count), "cannot run {count} shards; use 1 to {MAX_SHARDS}");
    }
    let _log = start_logging(&config.log_level)?;
    abort_on_panic();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).context("cannot catch signals")?;

    let tls = config.tls.as_ref().map(Tls::load).transpose()?;
    let listeners = bind(&config)?;
    let addresses: String = listeners.iter().map(|it| format!(" {}={}", it.protocol, it.address)).collect();
    let disk: Arc<dyn Disk> = Arc::new(Files::create(&config.data_dir)?);
    let layout = Layout { shards: config.shards, default_shards: default_shard_count(), spreads: config.spreads() };
    let Opened { boot, placement, stores } = data_dir::open(&*disk, &layout, &config.storage, random_seed())?;
    if let Some(interval) = config.storage.sync {
        warn!(
            "a power cut may lose what was acknowledged in the last {interval:?}; set storage.sync to \"always\" to lose nothing"
        );
    }
    let (count, messages) = (stores.len(), stores.iter().map(Store::len).sum::<usize>());
    let shards = Shards::start(
        &Setup {
            placement,
            virtual_hosts: config.virtual_hosts(),
            limits: config.limits,
            policies: config.policy,
            boot,
        },
        stores,
        &disk,
        listeners,
        tls,
    )?;
    info!(target: ALWAYS, shards = count, boot, messages, "ready{addresses}");
    notify(NotifyState::Ready);

    for _ in signals.forever().take_while(|&signal| signal == SIGHUP) {
        warn!("SIGHUP is ignored; restart the broker to change its settings");
    }
    info!("stopping");
    notify(NotifyState::Stopping);
    shards.stop();
    Ok(())
}

fn bind(config: &Config) -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (protocol, listen, flag) in [
        (Protocol::Native, &config.listen, "--listen"),
        (Protocol::Nats, &config.nats, "--nats"),
        (Protocol::Amqp, &config.amqp, "--amqp"),
    ] {
        if let Listen::On(address) = listen {
            let listener = Listener::bind(protocol, address, flag)?;
            if !listener.address.ip().is_loopback() && protocol == Protocol::Amqp {
                warn!("AMQP's one user is guest, who may log in only from this machine; listen on loopback");
            } else if !listener.address.ip().is_loopback() {
                warn!("anyone who can reach {address} may publish and subscribe; keep it behind a firewall");
            }
            listeners.push(listener);
        }
    }
    ensure!(!listeners.is_empty(), "every listener is off; give --listen an address");
    Ok(listeners)
}

/// The target of the `ready` line. Scripts wait for it, so no log level hides it.
const ALWAYS: &str = "always";

fn start_logging(level: &str) -> Result<WorkerGuard> {
    use tracing_subscriber::prelude::*;

    let level: LevelFilter = level
        .parse()
        .map_err(|_| anyhow!("log level {level:?} is not known; use error, warn, info, debug or trace"))?;
    let filter = tracing_subscriber::filter::Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target(ALWAYS, LevelFilter::INFO);
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(LOG_BACKLOG).finish(io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    tracing_subscriber::registry().with(lines.with_ansi(io::stderr().is_terminal())).with(filter).init();
    Ok(guard)
}

/// A panic would end one shard's thread, and leave the others waiting for it for ever.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        warn!("cannot notify systemd: {error}; check NOTIFY_SOCKET");
    }
}
