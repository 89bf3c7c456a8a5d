//! A server to measure: its URL, and where that leads.

use std::fmt;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::login::{DEFAULT_VHOST, Login};
use crate::measure::Process;

/// How long to keep trying a server that may still be starting.
const STARTUP: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Corecast,
    Nats,
    Amqp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub scheme: Scheme,
    host: String,
    port: u16,
    /// Only AMQP uses it.
    pub login: Login,
}

impl FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (scheme, default_port, rest) = match text.split_once("://") {
            Some(("corecast", rest)) => (Scheme::Corecast, corecast::wire::native::DEFAULT_PORT, rest),
            Some(("nats", rest)) => (Scheme::Nats, 4222, rest),
            Some(("amqp", rest)) => (Scheme::Amqp, 5672, rest),
            _ => {
                bail!("write corecast://HOST[:PORT], nats://HOST[:PORT] or amqp://[USER:PASSWORD@]HOST[:PORT][/VHOST]")
            }
        };
        ensure!(!rest.contains("://"), "give each server its own --server");
        let (login, rest) = if scheme == Scheme::Amqp { Login::split_from(rest)? } else { (Login::default(), rest) };
        ensure!(!rest.contains('@'), "the load generator logs in only on amqp://; leave out the user and password");
        ensure!(!rest.contains(','), "give each server its own --server");
        let rest = rest.trim_end_matches('/');
        let (host, port) = match rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) {
            Some((host, port)) => (host, port.parse().map_err(|_| anyhow!("the port must be a number up to 65535"))?),
            None => (rest, default_port),
        };
        ensure!(!host.is_empty(), "name a host, such as 127.0.0.1");
        Ok(Self { scheme, host: host.to_owned(), port, login })
    }
}

/// Leaves out the user and password, since reports get passed around.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.scheme {
            Scheme::Corecast => "corecast",
            Scheme::Nats => "nats",
            Scheme::Amqp => "amqp",
        };
        write!(f, "{scheme}://{}:{}", self.host, self.port)?;
        match self.login.vhost.as_str() {
            DEFAULT_VHOST => Ok(()),
            vhost => write!(f, "/{vhost}"),
        }
    }
}

pub struct Server {
    pub url: Url,
    pub address: SocketAddr,
    /// The broker's process, if it is on this machine and known.
    pub process: Option<Process>,
}

impl Server {
    /// Finds an address of the URL that answers, and the process behind it unless `pid` says.
    pub fn find(url: &Url, pid: Option<i32>, timeout: Duration) -> Result<Self> {
        let probe = connect(url, timeout.min(STARTUP))?;
        let address = probe.peer_addr()?;
        let is_local = address.ip().is_loopback() || address.ip() == probe.local_addr()?.ip();
        let process = match pid {
            Some(pid) => Some(Process::new(pid)?),
            None if is_local => Process::listening_on(address),
            None => None,
        };
        Ok(Self { url: url.clone(), address, process })
    }
}

fn connect(url: &Url, patience: Duration) -> Result<TcpStream> {
    let resolved = (url.host.trim_matches(['[', ']']), url.port).to_socket_addrs();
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
        assert!(read("nats://me:secret@broker").contains("leave out the user"));
        assert!(read("nats://a,nats://b").contains("its own --server"));
    }
}
