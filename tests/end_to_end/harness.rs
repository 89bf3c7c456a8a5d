//! Starts and stops the broker's binary.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{fs, thread};

use corecast::client::Options;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::carriers::{Carrier, TCP};
use crate::certificates::Authority;

/// How long a test waits for something that must happen. It only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The exit statuses after which a restart would not help.
pub const BAD_DATA: i32 = 65;
pub const BAD_SETTINGS: i32 = 78;

/// One shard, and more shards than cores.
pub fn shard_counts() -> [usize; 2] {
    [1, thread::available_parallelism().unwrap().get() + 1]
}

/// The binary, deaf to the `CORECAST_…` variables of whoever runs the tests.
pub fn corecast() -> Command {
    without_settings(Command::new(env!("CARGO_BIN_EXE_corecast")))
}

pub fn without_settings(mut command: Command) -> Command {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CORECAST_")) {
        command.env_remove(name);
    }
    command
}

/// A running broker, with a port and a directory of its own. Dropping it kills it.
pub struct Broker {
    process: Child,
    log: Receiver<String>,
    dir: TempDir,
    shards: usize,
    /// The native listener's `host:port`.
    pub address: String,
    pub nats: String,
    pub amqp: String,
    pub http: String,
    carrier: Carrier,
    /// The `host:port` in its URL.
    pub endpoint: String,
    /// What signed its certificate, if the carrier needs one.
    pub ca: Option<Arc<Authority>>,
    /// The carrier's part of the config file.
    carrier_config: String,
}

impl Broker {
    pub fn start(shards: usize) -> Self {
        Self::with_config(shards, "")
    }

    pub fn with_config(shards: usize, config: &str) -> Self {
        Self::with_command(shards, config, corecast())
    }

    /// `command` runs the binary with the arguments that are added to it.
    pub fn with_command(shards: usize, config: &str, command: Command) -> Self {
        Self::launch(TCP, None, shards, config, command)
    }

    /// One whose [`Broker::url`] and [`Broker::options`] lead over `carrier`.
    pub fn over(carrier: Carrier, shards: usize, config: &str) -> Self {
        Self::launch(carrier, carrier.is_secure.then(|| Arc::new(Authority::new())), shards, config, corecast())
    }

    /// Another, which a client with the same options can reach.
    pub fn sibling(&self) -> Self {
        Self::launch(self.carrier, self.ca.clone(), 1, "", corecast())
    }

    fn launch(carrier: Carrier, ca: Option<Arc<Authority>>, shards: usize, config: &str, command: Command) -> Self {
        let (dir, host) = (TempDir::new().unwrap(), private_host());
        let carrier_config = ca.as_ref().map(|ca| ca.issue(&host).config()).unwrap_or_default() + carrier.config;
        fs::write(dir.path().join("corecast.toml"), carrier_config.clone() + config).unwrap();
        let address = format!("{host}:0");
        let (process, log) = spawn(command, &dir, shards, [&address; 4], carrier.listener.zip(Some(&address)));
        let [address, nats, amqp, http, endpoint] = Default::default();
        let mut broker =
            Self { process, log, dir, shards, address, nats, amqp, http, carrier, endpoint, ca, carrier_config };
        broker.await_ready();
        broker
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.carrier.scheme, self.endpoint)
    }

    pub fn options(&self) -> Options {
        self.ca.iter().fold(Options::new(), |options, ca| options.ca_file(&ca.file))
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// Where its clients keep what they know of their transfers.
    pub fn state_dir(&self) -> PathBuf {
        self.dir.path().join("state")
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    /// Skips to the next line of the log that holds `text`.
    pub fn await_log(&self, text: &str) -> String {
        let mut skipped = Vec::new();
        loop {
            match self.log.recv_timeout(PATIENCE) {
                Ok(line) if line.contains(text) => return line,
                Ok(line) => skipped.push(line),
                Err(_) => panic!("the broker did not log {text:?}, but {skipped:#?}"),
            }
        }
    }

    /// The lines of the log that are still unread. It ends once the broker has.
    pub fn rest_of_log(&self) -> impl Iterator<Item = String> {
        self.log.iter()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    /// Like `kill -9`.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.wait();
    }

    /// Kills the broker if it is running, and starts it again on the same address and directory.
    pub fn restart(&mut self) {
        self.restart_with(corecast());
    }

    pub fn restart_with(&mut self, command: Command) {
        self.respawn_with(command);
        self.await_ready();
    }

    /// The same, without waiting until it is ready.
    pub fn respawn(&mut self) {
        self.respawn_with(corecast());
    }

    fn respawn_with(&mut self, command: Command) {
        self.kill();
        let addresses = [&self.address, &self.nats, &self.amqp, &self.http].map(String::as_str);
        let extra = self.carrier.listener.zip(Some(&*self.endpoint));
        (self.process, self.log) = spawn(command, &self.dir, self.shards, addresses, extra);
    }

    /// Stops it cleanly.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success());
    }

    /// Changes the settings of the next start.
    pub fn reconfigure(&mut self, shards: usize, config: &str) {
        self.shards = shards;
        fs::write(self.dir.path().join("corecast.toml"), self.carrier_config.clone() + config).unwrap();
    }

    /// Starts it again, expects it to refuse with this exit status, and gives its reason.
    pub fn refusal(&mut self, status: i32) -> String {
        self.respawn();
        let line = self.await_log("corecast: ");
        assert_eq!(self.wait().code(), Some(status));
        line
    }

    /// Every file in the data directory and its length, in the order of their names.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        let mut files = files_in(&self.data_dir());
        files.sort();
        files
    }

    fn await_ready(&mut self) {
        let line = self.await_log("ready");
        let address = |key: &str| line.split(' ').find_map(|word| word.strip_prefix(key)).unwrap().into();
        [self.address, self.nats, self.amqp, self.http] = ["native=", "nats=", "amqp=", "http="].map(address);
        self.endpoint = address(&format!("{}=", self.carrier.listener.unwrap_or("native")));
    }
}

/// A file that a running broker removes meanwhile is left out.
pub fn files_in(dir: &Path) -> Vec<(PathBuf, u64)> {
    let entries = fs::read_dir(dir).unwrap().filter_map(|entry| {
        let entry = entry.ok()?;
        Some((entry.path(), entry.metadata().ok()?))
    });
    entries.flat_map(|(path, about)| if about.is_dir() { files_in(&path) } else { vec![(path, about.len())] }).collect()
}

/// A loopback address that no other test uses, so that nobody takes a broker's port while it restarts.
fn private_host() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

fn spawn(
    mut command: Command,
    dir: &TempDir,
    shards: usize,
    [native, nats, amqp, http]: [&str; 4],
    extra: Option<(&str, &str)>,
) -> (Child, Receiver<String>) {
    command.current_dir(dir).args(["serve", "--config", "corecast.toml", "--data-dir", "data"]);
    command.args(["--listen", native, "--nats", nats, "--amqp", amqp, "--http", http]);
    command.args(extra.map(|(listener, address)| format!("--{listener}={address}")));
    let mut process = command.args(["--shards", &shards.to_string()]).stderr(Stdio::piped()).spawn().unwrap();
    let (lines, log) = mpsc::channel();
    let stderr = BufReader::new(process.stderr.take().unwrap());
    thread::spawn(move || stderr.lines().map_while(Result::ok).try_for_each(|line| lines.send(line)));
    (process, log)
}

impl Drop for Broker {
    fn drop(&mut self) {
        let crashed = self.process.try_wait().unwrap().is_some_and(|status| {
            std::os::unix::process::ExitStatusExt::signal(&status).is_some_and(|signal| signal != Signal::KILL.as_raw())
        });
        self.kill();
        if crashed || thread::panicking() {
            self.log.iter().for_each(|line| eprintln!("broker: {line}"));
        }
        assert!(!crashed || thread::panicking(), "the broker crashed");
    }
}
