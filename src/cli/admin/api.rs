//! The client for the broker's HTTP API: its flags, TLS, timeouts and errors. The routes and their fields are left to
//! each command.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::http::response::Parts;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsConnector;
use url::Url;

use crate::backoffice::Page;
use crate::cli::connection::{FIRST_CONNECT_TIMEOUT, block_on, runtime};
use crate::client::tls::explain;
use crate::config::DEFAULT_HTTP_PORT;
use crate::transport::trust;

const RETRY_AFTER: Duration = Duration::from_millis(100);
/// How long to wait for a reply, which is longer than a login may wait for its check.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The extra wait for each byte of a request, since an import syncs the disk for each definition.
const TIMEOUT_PER_BYTE: Duration = Duration::from_micros(500);

#[derive(clap::Args)]
pub struct Api {
    /// The broker's HTTP API, as http[s]://[user:password@]host[:port]
    #[arg(long, global = true, value_name = "URL", env = "CORECAST_HTTP_URL", hide_env_values = true)]
    #[arg(default_value = "http://127.0.0.1:7480")]
    http: String,
    /// For https://, trust the CAs in this PEM file [default: the system's]
    #[arg(long, global = true, value_name = "FILE", env = "CORECAST_CA")]
    ca: Option<PathBuf>,
    /// For https://, a client certificate in PEM
    #[arg(long, global = true, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The private key of --cert, in PEM
    #[arg(long, global = true, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

struct Target {
    is_tls: bool,
    host: String,
    /// The `host:port`, which is all of the URL that may be shown.
    address: String,
    authorization: Option<String>,
}

impl Target {
    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let is_tls = scheme.eq_ignore_ascii_case("https");
        // With its own scheme, the parser would drop a port of 80 or 443.
        let url =
            Url::parse(&format!("api://{rest}")).ok().filter(|_| is_tls || scheme.eq_ignore_ascii_case("http"))?;
        let is_bare = matches!(url.path(), "" | "/") && url.query().is_none() && url.fragment().is_none();
        let host = url.host_str().filter(|_| is_bare)?;
        let login = format!("{}:{}", url.username(), url.password().unwrap_or(""));
        let basic = format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login))));
        Some(Self {
            is_tls,
            host: host.trim_matches(['[', ']']).into(),
            address: format!("{host}:{}", url.port().unwrap_or(DEFAULT_HTTP_PORT)),
            authorization: (login != ":").then_some(basic),
        })
    }

    async fn connect(&self) -> Result<TcpStream> {
        let deadline = Instant::now() + FIRST_CONNECT_TIMEOUT;
        loop {
            match timeout_at(deadline, TcpStream::connect(&self.address)).await.unwrap_or_else(|it| Err(it.into())) {
                Ok(stream) => return Ok(stream),
                Err(_) if Instant::now() + 2 * RETRY_AFTER < deadline => sleep(RETRY_AFTER).await,
                Err(error) => bail!("cannot connect to {}: {error}; start the broker, or check --http", self.address),
            }
        }
    }

    async fn read(&self, body: Incoming) -> Result<Bytes> {
        Ok(body.collect().await.map_err(|it| self.explain(&it))?.to_bytes())
    }

    fn explain(&self, error: &(dyn Error + 'static)) -> anyhow::Error {
        let causes = || std::iter::successors(Some(error), |&error| error.source());
        match causes().find_map(|cause| explain(cause.downcast_ref::<io::Error>()?)) {
            Some(why) => anyhow!("cannot connect to {}: {why}", self.address),
            None => {
                let cause = causes().last().unwrap_or(error);
                anyhow!("no answer from {}: {cause}; check that --http names the broker's HTTP port", self.address)
            }
        }
    }
}

impl Api {
    /// Sends a request, and returns the body of a successful reply.
    pub fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Bytes> {
        let (target, extra_time) =
            (self.target()?, TIMEOUT_PER_BYTE.saturating_mul(body.len().try_into().unwrap_or(u32::MAX)));
        let exchange = async { target.read(self.open(&target, method, path, body).await?).await };
        let late = || format!("no answer from {} in time; see whether the change was made", target.address);
        block_on(async { timeout(TIMEOUT + extra_time, exchange).await.ok().with_context(late)? })
    }

    /// Sends a GET request, and returns the body of a successful reply to be read as it comes.
    pub fn download(&self, path: &str) -> Result<Download> {
        let (target, runtime) = (self.target()?, runtime()?);
        let opened =
            runtime.block_on(async { timeout(TIMEOUT, self.open(&target, Method::GET, path, Vec::new())).await });
        let body = opened.ok().with_context(|| format!("no answer from {} in time; try again", target.address))??;
        Ok(Download { runtime, body, part: Bytes::new(), failure: None })
    }

    fn target(&self) -> Result<Target> {
        Target::parse(&self.http).context(
            "the HTTP URL is not http[s]://[user:password@]host[:port]; percent-encode any / ? # in the password",
        )
    }

    /// Sends a request, and returns the unread body of a successful reply. A refusal becomes an error.
    async fn open(&self, target: &Target, method: Method, path: &str, body: Vec<u8>) -> Result<Incoming> {
        let mut request = Request::builder().method(method).uri(path).header(HOST, &target.address);
        if let Some(authorization) = &target.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request = request.header(CONTENT_TYPE, "application/json").body(Full::from(body))?;
        let (Parts { status, .. }, body) = self.send(target, request).await?.into_parts();
        if status.is_success() {
            return Ok(body);
        }
        match serde_json::from_slice::<Value>(&target.read(body).await?).unwrap_or_default()["error"].as_str() {
            Some(_) if status == StatusCode::UNAUTHORIZED && target.authorization.is_none() => bail!(
                "the broker needs an administrator's login; give it in --http or CORECAST_HTTP_URL, as \
                 http[s]://user:password@{}",
                target.address
            ),
            Some(reason) => bail!("{reason}"),
            None => bail!("{} answers {status}; check that --http names the broker's HTTP port", target.address),
        }
    }

    /// Sends a request, and parses the body of a successful reply as JSON.
    pub fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, body: Vec<u8>) -> Result<T> {
        let reply = serde_json::from_slice(&self.call(method, path, body)?).ok();
        reply.context("the answer is not corecast's; check that --http names the broker's HTTP port")
    }

    /// Fetches every item of a list, page by page. `path` may have a query.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        #[derive(Deserialize)]
        struct Listing {
            items: Vec<Value>,
            total: usize,
        }
        let (mut all, joint) = (Vec::new(), if path.contains('?') { '&' } else { '?' });
        loop {
            let page = format!("{path}{joint}limit={}&offset={}", Page::MAX_LIMIT, all.len());
            let Listing { items, total } = self.ask(Method::GET, &page, Vec::new())?;
            let is_last = items.is_empty() || all.len() + items.len() >= total;
            all.extend(items);
            if is_last {
                return Ok(all);
            }
        }
    }

    async fn send(&self, target: &Target, request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        if !target.is_tls {
            return exchange(target.connect().await?, request).await.map_err(|it| target.explain(&it));
        }
        let config = trust::client_config(self.ca.as_deref(), self.cert.as_deref().zip(self.key.as_deref()))?;
        let name = ServerName::try_from(target.host.clone()).context("check the host in --http")?;
        let stream = TlsConnector::from(config).connect(name, target.connect().await?).await;
        exchange(stream.map_err(|it| target.explain(&it))?, request).await.map_err(|it| target.explain(&it))
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let response = sender.send_request(request);
    let connection = tokio::spawn(connection);
    match response.await {
        Err(error) if error.is_canceled() => Err(connection.await.ok().and_then(Result::err).unwrap_or(error)),
        response => response,
    }
}

/// A reply's body, to be read as it comes.
pub struct Download {
    runtime: Runtime,
    body: Incoming,
    part: Bytes,
    failure: Option<String>,
}

impl Download {
    /// Fails if the reply broke off, so that the caller can tell that from a failure of whatever read it.
    pub fn finish(self) -> Result<()> {
        self.failure.map_or(Ok(()), |why| bail!("the broker's answer broke off ({why}); see its log, and try again"))
    }
}

impl io::Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() {
            let frame = match self.runtime.block_on(async { timeout(TIMEOUT, self.body.frame()).await }) {
                Ok(None) => return Ok(0),
                Ok(Some(frame)) => frame.map_err(|error| error.to_string()),
                Err(late) => Err(late.to_string()),
            };
            self.part = frame
                .map_err(|why| io::Error::other(self.failure.insert(why).clone()))?
                .into_data()
                .unwrap_or_default();
        }
        io::Read::read(&mut (&mut self.part).reader(), buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_address_and_its_decoded_login() {
        let read = |url| Target::parse(url).map(|it| (it.is_tls, it.address, it.authorization));
        assert_eq!(read("broker"), Some((false, "broker:7480".into(), None)));
        assert_eq!(read("HTTPS://a:%2Fb@[::1]:443/"), Some((true, "[::1]:443".into(), Some("Basic YTovYg==".into()))));
        for url in ["", "corecast://broker", "http://a:1/b@broker", "http://a:b#c@broker", "http://broker/api"] {
            assert_eq!(read(url), None, "{url}");
        }
    }
}
