//! Reads a server's URL, and finds the address and the process behind it. Connections for a run are left to `net`.

use std::fmt;
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use corecast::client::Options;
use corecast::client::udp::Trust;
use corecast::wire::native::DEFAULT_PORT;

use crate::args::Common;
use crate::login::{DEFAULT_VHOST, Login};
use crate::measure::Process;
use crate::net::{Connector, Dialer, Target, Upgrade};

/// How long to keep trying a server that may still be starting.
const STARTUP: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Corecast,
    Nats,
    Amqp,
    Relay,
}

/// Each way to start a URL, whether it means TLS, and its default port.
const SCHEMES: [(&str, Scheme, bool, u16); 12] = [
    ("corecast", Scheme::Corecast, false, DEFAULT_PORT),
    ("corecast+tls", Scheme::Corecast, true, DEFAULT_PORT),
    ("corecast+udp", Scheme::Corecast, false, DEFAULT_PORT),
    ("nats", Scheme::Nats, false, 4222),
    ("tls", Scheme::Nats, true, 4222),
    ("amqp", Scheme::Amqp, false, 5672),
    ("amqps", Scheme::Amqp, true, 5671),
    ("corecast+ws", Scheme::Corecast, false, 80),
    ("corecast+wss", Scheme::Corecast, true, 443),
    ("ws", Scheme::Nats, false, 80),
    ("wss", Scheme::Nats, true, 443),
    ("relay", Scheme::Relay, false, 7399),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub scheme: Scheme,
    prefix: &'static str,
    is_tls: bool,
    host: String,
    port: u16,
    login: Login,
}

impl Url {
    pub fn is_udp(&self) -> bool {
        self.prefix == "corecast+udp"
    }

    pub fn has_scheme_of(&self, other: &Self) -> bool {
        self.prefix == other.prefix
    }

    /// The host, without an IPv6 address's brackets.
    pub fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    pub fn is_websocket(&self) -> bool {
        matches!(self.prefix.rsplit('+').next(), Some("ws" | "wss"))
    }

    fn upgrade(&self) -> Option<Upgrade> {
        let path = if self.scheme == Scheme::Nats { "/" } else { "/corecast" };
        self.is_websocket().then(|| Upgrade { authority: format!("{}:{}", self.host, self.port), path })
    }
}

impl FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (start, rest) = text.split_once("://").unwrap_or_default();
        let Some((prefix, scheme, is_tls, default_port)) = SCHEMES.into_iter().find(|known| known.0 == start) else {
            bail!(
                "write corecast://, nats:// or amqp://, for TLS corecast+tls://, tls:// or amqps://, or for \
                 WebSocket corecast+ws://, corecast+wss://, ws:// or wss://, before the host"
            )
        };
        ensure!(!rest.contains("://"), "give each server its own --server");
        let (login, rest) = Login::split_from(rest)?;
        ensure!(
            scheme == Scheme::Amqp || login.vhost == DEFAULT_VHOST,
            "only AMQP has virtual hosts; leave out the path"
        );
        ensure!(!rest.contains(','), "give each server its own --server");
        let (host, port) = match rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) {
            Some((host, port)) => (host, port.parse().map_err(|_| anyhow!("the port must be a number up to 65535"))?),
            None => (rest, default_port),
        };
        ensure!(!host.is_empty(), "name a host, such as 127.0.0.1");
        Ok(Self { scheme, prefix, is_tls, host: host.to_owned(), port, login })
    }
}

/// Leaves out the user and password, since reports get passed around.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}:{}", self.prefix, self.host, self.port)?;
        match self.login.vhost.as_str() {
            DEFAULT_VHOST => Ok(()),
            vhost => write!(f, "/{vhost}"),
        }
    }
}

pub struct Server {
    pub url: Url,
    pub target: Target,
    /// The broker's process, if it is on this machine and known.
    pub process: Option<Process>,
}

impl Server {
    /// Finds an address of the URL that answers, and the process behind it unless `pid` says.
    pub fn find(url: &Url, pid: Option<i32>, ca: Option<&Path>, timeout: Duration) -> Result<Self> {
        let tls = url.is_tls.then(|| Connector::new(url, ca)).transpose()?;
        let probe = connect(url, timeout.min(STARTUP))?;
        let address = probe.peer_addr()?;
        let is_local = address.ip().is_loopback() || address.ip() == probe.local_addr()?.ip();
        let process = match pid {
            Some(pid) => Some(Process::new(pid)?),
            None if is_local => Process::listening_on(address),
            None => None,
        };
        Ok(Self {
            url: url.clone(),
            target: Target { address, login: url.login.clone(), tls, websocket: url.upgrade(), udp: None },
            process,
        })
    }

    /// Finds an address that answers for a `corecast+udp://` URL, and the process behind it unless `pid` says.
    pub fn find_udp(url: &Url, pid: Option<i32>, options: &Common) -> Result<Self> {
        let trust = options.ca.iter().fold(Options::new(), Options::ca_file);
        let trust = Trust::new(&options.fingerprint.into_iter().fold(trust, Options::fingerprint));
        let resolved = (url.bare_host(), url.port).to_socket_addrs();
        let addresses: Vec<_> = resolved.context("cannot resolve the host; check its name")?.collect();
        let (patience, start) = (options.timeout.min(STARTUP), Instant::now());
        for (&address, attempt) in addresses.iter().cycle().zip(1..) {
            let dialer = Dialer { tls: trust.load(address.ip().is_loopback())?, name: url.bare_host().into() };
            let is_local = match dialer.connect(address, patience) {
                Ok(probe) => address.ip().is_loopback() || address.ip() == probe.pipe.socket().local_addr()?.ip(),
                Err(_) if attempt < addresses.len() || start.elapsed() < patience => {
                    std::thread::sleep(RETRY_PAUSE);
                    continue;
                }
                Err(error) => return Err(error).context("cannot connect"),
            };
            let process =
                pid.map(Process::new).transpose()?.or_else(|| is_local.then(|| Process::bound_to(address))?);
            let target = Target { address, login: url.login.clone(), tls: None, websocket: None, udp: Some(dialer) };
            return Ok(Self { url: url.clone(), target, process });
        }
        bail!("the host has no address; check its name")
    }
}

fn connect(url: &Url, patience: Duration) -> Result<TcpStream> {
    let resolved = (url.bare_host(), url.port).to_socket_addrs();
    let addresses: Vec<_> = resolved.context("cannot resolve the host; check its name")?.collect();
    let deadline = Instant::now() + patience;
    for (address, attempt) in addresses.iter().cycle().zip(1..) {
        match TcpStream::connect_timeout(address, patience) {
            Ok(stream) => return Ok(stream),
            Err(_) if attempt < addresses.len() || Instant::now() < deadline => std::thread::sleep(RETRY_PAUSE),
            Err(error) => return Err(error).context("cannot connect; start the server, or correct --server"),
        }
    }
    bail!("the host has no address; check its name")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        text.parse::<Url>().map_or_else(|error| error.to_string(), |url| url.to_string())
    }

    #[test]
    fn a_url_without_a_port_gets_its_protocols_own() {
        assert_eq!(read("corecast://broker"), "corecast://broker:7400");
        assert_eq!(read("nats://[::1]/"), "nats://[::1]:4222");
        assert_eq!(read("nats://[::1]:9"), "nats://[::1]:9");
        assert_eq!(read("amqp://broker/"), "amqp://broker:5672");
        assert_eq!(read("amqps://broker"), "amqps://broker:5671");
        assert_eq!(read("tls://me:secret@broker"), "tls://broker:4222");
    }

    #[test]
    fn a_url_is_shown_with_its_virtual_host_and_without_its_password() {
        assert_eq!(read("amqp://me:secret@broker:9/test"), "amqp://broker:9/test");
    }

    #[test]
    fn a_bad_url_is_refused_with_the_remedy() {
        assert!(read("broker:7400").starts_with("write corecast://"));
        assert!(read("nats://broker:70000").contains("port"));
        assert!(read("nats://:1").contains("name a host"));
        assert!(read("nats://broker/test").contains("leave out the path"));
        assert!(read("nats://a,nats://b").contains("its own --server"));
    }
}
