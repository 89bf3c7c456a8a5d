//! The `serve` command: it loads the settings, opens the data directory, starts the shards and waits for signals.
//! Clients are left to the shards, and HTTP requests to `crate::backoffice`.

mod cluster;
mod first_admin;
mod logging;
mod reload;
mod systemd;
mod udp;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::{fs, panic, process};

use anyhow::{Context, Result, anyhow, ensure};
use logging::{ALWAYS, Log};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};
use udp::Udp;

use super::connection::note;
use super::data::{Location, random_seed};
use super::exit::{Status, WithStatus};
use crate::access::{Authenticator, random_bytes};
use crate::backoffice::{self, Definitions, Office, Report, Settings};
use crate::broker::Setup;
use crate::catalog::CONTROLLER;
use crate::config::{Cluster, Config, Listen, LogFormat, LogLevel, PeerAddress};
use crate::data_dir::{self, Files, Layout, Opened};
use crate::log::Disk;
use crate::peering::{Keys, Peering};
use crate::placement::{MAX_SHARDS, ShardId};
use crate::protocol::Protocol;
use crate::shard::{Controls, Listener, Recovered, Service, Shards, default_shard_count, run_only_when_idle};
use crate::transport::pem::TlsError;
use crate::transport::tls::Tls;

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
    /// The HTTP API's host:port, or off [default: 127.0.0.1:7480]
    #[arg(long, env = "CORECAST_HTTP", value_name = "ADDR")]
    http: Option<Listen>,
    /// The host:port for WebSocket, which carries all three protocols [default: off]
    #[arg(long, env = "CORECAST_WEBSOCKET", value_name = "ADDR")]
    websocket: Option<Listen>,
    /// The host:port of the native protocol over UDP (QUIC), or off [default: off]
    #[arg(long, env = "CORECAST_UDP", value_name = "ADDR")]
    udp: Option<Listen>,
    /// Be a node of a cluster, which the other nodes reach at this host:port
    #[arg(long, env = "CORECAST_CLUSTER", value_name = "ADDR")]
    cluster: Option<PeerAddress>,
    /// The --cluster addresses of all three or more nodes of a new cluster, or of any of one that exists, separated by commas
    #[arg(long, env = "CORECAST_PEERS", value_name = "ADDRS", value_delimiter = ',')]
    peers: Vec<PeerAddress>,
    /// The file from `corecast cluster key`, which is the same on every node
    #[arg(long, env = "CORECAST_CLUSTER_KEY_FILE", value_name = "FILE")]
    cluster_key_file: Option<PathBuf>,
    /// Import this file of definitions, corecast's or RabbitMQ's, before any client gets in
    #[arg(long, env = "CORECAST_DEFINITIONS", value_name = "FILE")]
    definitions: Option<PathBuf>,
    /// error, warn, info, debug or trace [default: info]
    #[arg(long, env = "CORECAST_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// text or json [default: text]
    #[arg(long, env = "CORECAST_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// If there is no administrator, add one named admin with this hash from `corecast hash-password`
    #[arg(long, env = "CORECAST_ADMIN_HASH", hide_env_values = true, value_name = "HASH")]
    admin_hash: Option<String>,
    /// Check the settings and the files that they name, and do not start
    #[arg(long)]
    check: bool,
}

/// The settings, and the files that they name, all found to be good.
struct Loaded {
    config: Config,
    tls: Option<Tls>,
    /// A node of a cluster has these.
    keys: Option<Keys>,
}

impl Args {
    fn load(&self) -> Result<Loaded> {
        let file = self.location.read_config()?;
        let config = Config {
            shards: self.shards.or(file.shards),
            listen: self.listen.clone().unwrap_or(file.listen),
            nats: self.nats.clone().unwrap_or(file.nats),
            amqp: self.amqp.clone().unwrap_or(file.amqp),
            http: self.http.clone().unwrap_or(file.http),
            websocket: self.websocket.clone().unwrap_or(file.websocket),
            udp: self.udp.clone().unwrap_or(file.udp),
            definitions: self.definitions.clone().or(file.definitions),
            log_level: self.log_level.unwrap_or(file.log_level),
            log_format: self.log_format.unwrap_or(file.log_format),
            cluster: Cluster {
                address: self.cluster.clone().or(file.cluster.address),
                peers: if self.peers.is_empty() { file.cluster.peers } else { self.peers.clone() },
                key_file: self.cluster_key_file.clone().or(file.cluster.key_file),
                ..file.cluster
            },
            ..file
        };
        config.check_cluster().map_err(|(key, why)| self.locate_error(key, anyhow!(why)))?;
        config.shards.map(check_shard_count).transpose().map_err(|error| self.locate_error("shards", error))?;
        let is_on = listeners_of(&config).iter().any(|(_, listen, _)| **listen != Listen::Off);
        if !is_on && config.udp == Listen::Off {
            return Err(self.locate_error("listen", anyhow!("every listener is off; give --listen an address")));
        }
        let all = listeners_of(&config).map(|(_, listen, flag)| (listen, key_of(flag)));
        let is_fixed = |listen: &Listen| matches!(listen, Listen::On(address) if !address.ends_with(":0"));
        let fixed = Vec::from_iter(all.into_iter().chain([(&config.http, "http")]).filter(|it| is_fixed(it.0)));
        for (place, &(twice, second)) in fixed.iter().enumerate() {
            if let Some(&(_, first)) = fixed[..place].iter().find(|(other, _)| *other == twice) {
                let why = anyhow!("two listeners have the address {twice}; give each a port of its own");
                return Err(self.locate_error(first, self.locate_error(second, why)));
            }
        }
        let dir = &config.data_dir;
        if dir.exists() && !dir.is_dir() {
            let why = anyhow!("the data directory {dir:?} is not a directory; check --data-dir");
            return Err(self.locate_error("data_dir", why));
        }
        let tls =
            config.tls.as_ref().map(Tls::load).transpose().map_err(|it| self.locate_error(tls_key_of(&it), it))?;
        let keys = config.cluster.key_file.as_deref().map(Keys::load).transpose();
        let keys = keys.map_err(|it| self.locate_error("cluster.key_file", it))?;
        Ok(Loaded { config, tls, keys })
    }

    /// Puts the setting's place in the config file ahead of an error, unless a flag or a variable has replaced that
    /// setting.
    fn locate_error(&self, key: &str, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let given = [
            ("shards", self.shards.is_some()),
            ("listen", self.listen.is_some()),
            ("nats", self.nats.is_some()),
            ("amqp", self.amqp.is_some()),
            ("http", self.http.is_some()),
            ("websocket", self.websocket.is_some()),
            ("udp", self.udp.is_some()),
            ("definitions", self.definitions.is_some()),
            ("cluster.address", self.cluster.is_some()),
            ("cluster.peers", !self.peers.is_empty()),
            ("cluster.key_file", self.cluster_key_file.is_some()),
        ];
        if given.contains(&(key, true)) { error.into() } else { self.location.locate_error(key, error) }
    }
}

/// Returns the key in the config file for a listener's flag.
fn key_of(flag: &str) -> &str {
    flag.trim_start_matches('-')
}

/// Returns the key of the setting that names the file which an error is about.
fn tls_key_of(error: &TlsError) -> &'static str {
    let keys = [("the key ", "tls.key"), ("the CA ", "tls.client_ca")];
    keys.into_iter().find(|(start, _)| error.to_string().starts_with(start)).map_or("tls.certificate", |it| it.1)
}

/// What is put into the catalog before any client gets in.
struct Imports {
    definitions: Option<Definitions>,
    first_admin: Option<Definitions>,
}

impl Imports {
    fn read(args: &Args, config: &Config) -> Result<Self> {
        let definitions = config.definitions.as_deref().map(read_definitions).transpose();
        Ok(Self {
            definitions: definitions.map_err(|error| args.locate_error("definitions", error))?,
            first_admin: args.admin_hash.as_deref().map(first_admin::define).transpose()?,
        })
    }

    async fn apply(self, controls: &Controls, office: &Office) -> Result<()> {
        if let Some(definitions) = self.definitions {
            let report = import(definitions, office).await.context("cannot import the definitions file")?;
            report.skipped.iter().for_each(|skipped| warn!("{skipped}"));
            report.notices.iter().for_each(|notice| warn!("{notice}"));
            info!("imported definitions: {report}");
        }
        match self.first_admin {
            Some(admin) => first_admin::add(admin, controls, office).await,
            None => Ok(()),
        }
    }
}

pub(super) fn check_shard_count(count: usize) -> Result<()> {
    ensure!((1..=MAX_SHARDS).contains(&count), "cannot run {count} shards; use 1 to {MAX_SHARDS}");
    Ok(())
}

pub fn run(args: Args) -> Result<()> {
    let settings = args.load().and_then(|loaded| Ok((Imports::read(&args, &loaded.config)?, loaded)));
    // The log starts even if the settings are bad, so that it says so in its own format.
    let log = Log::start(match &settings {
        Ok((_, loaded)) => loaded.config.log_format,
        Err(_) => args.log_format.or_else(|| Some(args.location.read_config().ok()?.log_format)).unwrap_or_default(),
    });
    let (imports, loaded) = settings.with_status(Status::Settings)?;
    if args.check {
        imports.definitions.iter().flat_map(|it| &it.skipped).for_each(note);
        println!("the settings are valid");
        return Ok(());
    }
    log.set_level(loaded.config.log_level.0);
    abort_on_panic();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot start the control thread; raise the limit on open files with `ulimit -n`")?;
    runtime.block_on(control(&args, &loaded, imports, &log))
}

fn read_definitions(path: &Path) -> Result<Definitions> {
    let bytes = fs::read(path).map_err(|error| {
        anyhow!("the definitions file {path:?} cannot be read: {error}; check the path, and that this user may read it")
    })?;
    Definitions::parse(&bytes).map_err(|why| anyhow!("the definitions file {path:?}: {why}"))
}

/// Runs the control thread, which starts the shards, and then serves signals and the HTTP API.
async fn control(args: &Args, loaded: &Loaded, imports: Imports, log: &Log) -> Result<()> {
    let Loaded { config, tls, keys } = loaded;
    let catch = |kind| signal(kind).context("cannot catch signals");
    let (mut term, mut int) = (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    let mut hup = catch(SignalKind::hangup())?;
    let mut asked_to_stop = pin!(async move {
        tokio::select! { _ = term.recv() => {}, _ = int.recv() => {} }
    });

    let listeners = bind(args, config)?;
    let services = Vec::from_iter(listeners.iter().map(|it| (it.service, it.address)));
    let http = if let Listen::On(address) = &config.http { Some(backoffice::Listener::bind(address)) } else { None };
    let http = http.transpose().map_err(|error| args.locate_error("http", error))?;
    let mut addresses: String = listeners.iter().map(|it| format!(" {}={}", it.service, it.address)).collect();
    addresses.extend(http.iter().map(|it| format!(" http={}", it.address)));
    let is_public =
        listeners.iter().map(|it| it.address).chain(http.iter().map(|it| it.address)).any(|it| !it.ip().is_loopback());
    let disk: Arc<dyn Disk> =
        Arc::new(Files::create(&config.data_dir).map_err(|it| args.locate_error("data_dir", it))?);
    let layout = Layout { shards: config.shards, default_shards: default_shard_count(), spreads: config.spreads() };
    let settings = Settings::new(&config.http, config, tls.as_ref());
    let (recovered, peering) = match keys {
        None => open_alone(config, &*disk, &layout)?,
        Some(keys) => tokio::select! {
            opened = cluster::open(config, keys, &disk, layout, http.as_ref().map(|it| (it, &settings))) => opened?,
            () = &mut asked_to_stop => return Ok(()),
        },
    };
    let (count, boot, messages) = match &recovered {
        Recovered::Alone(setup, stores) => {
            (stores.len(), setup.boot, stores.iter().map(|store| store.backlogs.message_count()).sum())
        }
        Recovered::InCluster(start) => (start.roster.shards, 0, 0),
    };
    let udp = Udp::bind(config, tls.as_ref(), count).map_err(|error| args.locate_error("udp", error))?;
    addresses.extend(udp.iter().map(|it| format!(" udp={}", it.port.address)));

    let authenticator = Authenticator::start(run_only_when_idle)
        .context("cannot start the threads that check logins; raise the limit on threads")?;
    let tuning = config.into();
    let shards = Shards::start(&tuning, recovered, &disk, listeners, &authenticator)?;
    let controls = &shards.controls;
    controls.retune(&tuning, tls.as_ref()).await?;
    let office = Office::new(controls.clone(), authenticator, disk.clone(), settings, peering.clone());
    let is_udp_public = udp.as_ref().is_some_and(|it| !it.port.address.ip().is_loopback());
    let needs_admin = imports.first_admin.is_some();
    let imports = Cell::new(Some(imports));
    let prepare = async || {
        // If a cluster's node stops serving in the middle, it starts over the next time.
        imports.take().map_or_else(|| Imports::read(args, config), Ok)?.apply(controls, &office).await?;
        advise(config, is_public, is_public || is_udp_public, controls).await
    };
    match &peering {
        None => prepare().await?,
        Some(peering) => peering.link(controls.clone(), &cluster::ports(&services, http.as_ref(), udp.as_ref())),
    }
    controls.start_accepting();
    if let Some(udp) = &udp {
        udp.serve(controls).await?;
    }
    if let Some(listener) = http {
        tokio::spawn(office.clone().keep_history());
        tokio::spawn(listener.serve(office.clone()));
    }
    match &config.cluster.address {
        None => info!(target: ALWAYS, shards = count, boot, messages, "ready{addresses}"),
        Some(address) => info!(target: ALWAYS, shards = count, "ready{addresses} cluster={address}"),
    }
    systemd::ready();
    tokio::spawn(systemd::feed_watchdog(Some(controls.clone())));

    let outcome = {
        let mut tenures = pin!(cluster::open_each_tenure(controls, config.cluster.timeout, needs_admin, prepare));
        let mut rosters = pin!(async {
            match &peering {
                Some(peering) => cluster::keep_rosters(peering, &disk).await,
                None => std::future::pending().await,
            }
        });
        loop {
            tokio::select! {
                _ = hup.recv() => reload::reload(args, loaded, log, controls, &office, udp.as_ref()).await,
                error = &mut tenures, if peering.is_some() => break Err(error),
                outcome = &mut rosters => break outcome,
                () = &mut asked_to_stop => break Ok(()),
            }
        }
    };
    info!("stopping");
    systemd::stopping();
    match peering {
        None => shards.stop(),
        // The shards hand over their partitions first, and this thread must go on giving them links for that.
        Some(_) => tokio::task::spawn_blocking(move || shards.stop()).await?,
    }
    outcome
}

/// Recovers the data of a node that is in no cluster.
fn open_alone(config: &Config, disk: &dyn Disk, layout: &Layout) -> Result<(Recovered, Option<Peering>)> {
    let Opened { boot, directory_id, placement, stores } =
        data_dir::open(disk, layout, &config.storage, random_seed())?;
    if let Some(interval) = config.storage.sync {
        warn!(
            "a power cut may lose what was acknowledged in the last {interval:?}; set storage.sync to \"always\" to lose nothing"
        );
    }
    let catalog = stores[CONTROLLER.index()].catalog().clone();
    let setup = Setup {
        role: Default::default(),
        placement,
        tuning: config.into(),
        catalog,
        boot,
        directory_id,
        secret: random_bytes(),
    };
    Ok((Recovered::Alone(Box::new(setup), stores), None))
}

async fn import(definitions: Definitions, office: &Office) -> Result<Report> {
    match definitions.import(office).await {
        Err(refusal) if refusal.status().is_client_error() => Err(refusal.into()).with_status(Status::Settings),
        outcome => Ok(outcome?),
    }
}

/// Returns the setting of each TCP listener for clients, with the flag that sets it.
fn listeners_of(config: &Config) -> [(Service, &Listen, &'static str); 4] {
    [
        (Service::Bare(Protocol::Native), &config.listen, "--listen"),
        (Service::Bare(Protocol::Nats), &config.nats, "--nats"),
        (Service::Bare(Protocol::Amqp), &config.amqp, "--amqp"),
        (Service::WebSocket, &config.websocket, "--websocket"),
    ]
}

fn bind(args: &Args, config: &Config) -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (service, listen, flag) in listeners_of(config) {
        if let Listen::On(address) = listen {
            listeners.push(Listener::bind(service, address, flag).map_err(|it| args.locate_error(key_of(flag), it))?);
        }
    }
    Ok(listeners)
}

/// Returns whether anyone but guest can log in.
async fn has_logins(config: &Config, controls: &Controls) -> Result<bool> {
    let has_users = controls.run(ShardId(0), |it| it.broker.catalog().settings().users().next().is_some()).await?;
    Ok(has_users || config.anonymous.is_some())
}

/// Says what is left to do for a broker that other machines, or browsers, can reach.
async fn advise(config: &Config, is_tcp_public: bool, is_public: bool, controls: &Controls) -> Result<()> {
    let has_logins = has_logins(config, controls).await?;
    if is_public && !has_logins {
        warn!(
            "there are no users, so only clients on this machine get in; here, run `corecast user add NAME --admin`, \
             and then add a user for each application"
        );
    }
    if is_tcp_public && config.tls.is_none() {
        warn!("passwords and messages cross the network in the clear; give the config file a [tls] table");
    }
    if config.websocket != Listen::Off && !has_logins {
        warn!(
            "nobody gets in over WebSocket, which never admits guest; run `corecast user add`, or give the config \
             file an [anonymous] table"
        );
    }
    Ok(())
}

/// Makes any panic abort the process. Otherwise it would end one shard's thread, and leave the others waiting for it
/// for ever.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}
