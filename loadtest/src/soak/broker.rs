//! The broker that a soak starts, stops and kills. Dropping it kills it.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::args::Soak;
use crate::measure::Process;

pub const CERTIFICATE: &str = "broker.pem";
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);
/// The broker's settings. What is bounded is made small, so that it fills early, and what still grows after that is a
/// leak.
const CONFIG: &str = r#"
anonymous = { read = "*", write = "*" }
limits = { outbox = "1 MiB" }
storage = { cache = "1 MiB", segment = "1 MiB", id_window = "10s" }
"#;

pub struct Broker {
    child: Child,
    /// The line of its log that has its addresses.
    ready: String,
    /// How many times it has been restarted.
    pub restarts: u32,
}

/// Writes the settings, and a certificate for TLS and UDP.
pub fn prepare(dir: &Path) -> Result<()> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let (certificate, key) = (dir.join(CERTIFICATE), dir.join("broker.key"));
    fs::write(&certificate, made.cert.pem())?;
    fs::write(&key, made.signing_key.serialize_pem())?;
    Ok(fs::write(
        dir.join("config.toml"),
        format!("{CONFIG}tls = {{ certificate = {certificate:?}, key = {key:?} }}\n"),
    )?)
}

impl Broker {
    pub fn start(args: &Soak, dir: &Path, restarts: u32) -> Result<Self> {
        let log = dir.join(format!("broker-{restarts}.log"));
        let mut serve = Command::new(&args.broker);
        serve.args(["serve", "--log-level", "info", "--shards", &args.shards.to_string()]);
        for listener in ["--listen", "--nats", "--amqp", "--http", "--websocket", "--udp"] {
            serve.args([listener, "127.0.0.1:0"]);
        }
        serve.arg("--config").arg(dir.join("config.toml")).arg("--data-dir").arg(dir.join("data"));
        let child = serve.stderr(File::create(&log)?).spawn();
        let child = child.with_context(|| format!("cannot run {:?}; name the corecast program", args.broker))?;

        let (mut broker, start) = (Self { child, ready: String::new(), restarts }, Instant::now());
        while broker.child.try_wait()?.is_none() && start.elapsed() < PATIENCE {
            let text = fs::read_to_string(&log)?;
            if let Some(line) = text.split_inclusive('\n').find(|line| line.contains("ready") && line.ends_with('\n')) {
                broker.ready = line.into();
                return Ok(broker);
            }
            thread::sleep(PAUSE);
        }
        bail!("the broker did not start")
    }

    pub fn process(&self) -> Result<Process> {
        Process::new(self.child.id() as i32)
    }

    /// The `host:port` of a listener, by its name in the log.
    pub fn address(&self, listener: &str) -> Result<&str> {
        let address = self.ready.split_whitespace().find_map(|word| word.strip_prefix(listener)?.strip_prefix('='));
        address.with_context(|| format!("the broker has no {listener} listener"))
    }

    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        if let Some(status) = self.child.try_wait()? {
            bail!("the broker ended by itself ({status})");
        }
        kill(Pid::from_raw(self.child.id() as i32), signal)?;
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Some(status) = self.child.try_wait()? {
                ensure!(signal == Signal::SIGKILL || status.success(), "the broker failed at {signal} ({status})");
                return Ok(());
            }
            thread::sleep(PAUSE);
        }
        bail!("the broker did not stop at {signal}")
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
