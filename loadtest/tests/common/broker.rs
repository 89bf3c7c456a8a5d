//! The real broker, on ports of its own. Dropping it kills it.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::common::LOADTEST;

/// The path of the broker, which is built here if need be: `cargo test --workspace` builds it, but a narrower command
/// may not have.
static CORECAST: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = Path::new(LOADTEST).with_file_name("corecast");
    if !path.exists() {
        let directory = path.parent().unwrap();
        let profile = directory.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--package", "corecast", "--bin", "corecast", "--profile"]).arg(profile);
        assert!(cargo.arg("--target-dir").arg(directory.parent().unwrap()).status().unwrap().success());
    }
    path
});

pub struct Broker {
    pub process: Child,
    pub url: String,
    pub nats_url: String,
    pub amqp_url: String,
    #[allow(dead_code, reason = "only some of the test programs ask it")]
    pub http: String,
    /// The `host:port` for WebSocket, if the broker's config turns that on.
    #[allow(dead_code, reason = "only some of the test programs ask it")]
    pub websocket: Option<String>,
    /// The `host:port` for UDP, if the broker's config turns that on.
    #[allow(dead_code, reason = "not every test file asks for it")]
    pub udp: Option<String>,
    _data: Option<TempDir>,
}

impl Broker {
    pub fn start(shards: u32) -> Self {
        let data = TempDir::new().unwrap();
        let mut broker = Self::start_in(data.path(), shards, "");
        broker._data = Some(data);
        broker
    }

    /// Starts a broker that keeps its data and its `config` in `dir`.
    pub fn start_in(dir: &Path, shards: u32, config: &str) -> Self {
        std::fs::write(dir.join("config.toml"), config).unwrap();
        let mut serve = Command::new(&*CORECAST);
        serve.args(["serve", "--listen", "127.0.0.1:0", "--nats", "127.0.0.1:0", "--amqp", "127.0.0.1:0"]);
        serve.args(["--http", "127.0.0.1:0"]);
        serve.args(["--shards", &shards.to_string()]);
        serve.arg("--config").arg(dir.join("config.toml")).arg("--data-dir").arg(dir.join("data"));
        let mut process = serve.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap());
        let [url, nats_url, amqp_url, http] = Default::default();
        let mut broker = Self { process, url, nats_url, amqp_url, http, websocket: None, udp: None, _data: None };

        let mut lines = (&mut log).lines().map(Result::unwrap).inspect(|line| eprintln!("{line}"));
        let ready = lines.find(|line| line.contains("ready")).expect("the broker starts");
        let address = |key| ready.split_whitespace().find_map(|word| word.strip_prefix(key)).unwrap();
        broker.url = format!("corecast://{}", address("native="));
        broker.nats_url = format!("nats://{}", address("nats="));
        broker.amqp_url = format!("amqp://{}", address("amqp="));
        broker.http = address("http=").into();
        broker.udp = ready.contains("udp=").then(|| address("udp=").into());
        broker.websocket = ready.contains("websocket=").then(|| address("websocket=").into());
        // A full pipe would stop the broker.
        std::thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        broker
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
