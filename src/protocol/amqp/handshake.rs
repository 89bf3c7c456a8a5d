//! Handles the handshake, from the protocol header to connection.open.

use std::mem;
use std::time::Duration;

use super::fault::{Outcome, fault};
use super::shared::Shared;
use crate::access::LoginError;
use crate::message::amqp::{Table, TableBuilder, Value};
use crate::protocol::conversation::{Call, Close, Peer, Stop};
use crate::wire::amqp::methods::{OpenOk, Start, StartOk, Tune, TuneOk};
use crate::wire::amqp::{Long, MIN_FRAME, Method, PREFACE};
use crate::wire::native::CloseReason;

const OFFER: Tune = Tune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 };
/// The release of RabbitMQ that corecast is compatible with. Clients compare `version` with RabbitMQ's releases to
/// decide which features to use.
const RABBITMQ_VERSION: &str = "4.2.5";
const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// What the client is to send next.
#[derive(Default)]
pub enum Stage {
    #[default]
    Preface,
    StartOk,
    /// It holds the name that the client has given the connection.
    TuneOk(Option<String>, Admission),
    ConnectionOpen(Peer, Admission),
    Open(Peer),
}

/// An error says why the connection cannot be served now. It is held back until connection.open, because clients
/// take an earlier refusal for a wrong password, and do not try again.
type Admission = Outcome;

#[derive(Default)]
pub struct Handshake {
    pub stage: Stage,
    /// The most channels, as the two sides have agreed.
    pub channel_max: u16,
}

impl Handshake {
    pub fn read_preface(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop> {
        let start = &bytes[..bytes.len().min(PREFACE.len())];
        // Some clients still announce version 0-9.
        if ![PREFACE, b"AMQP\x01\x01\0\x09"].iter().any(|known| known.starts_with(start)) {
            call.reply(|out| out.extend_from_slice(PREFACE));
            let text = "this port speaks AMQP 0-9-1, and the client something else; check its protocol, port and TLS";
            return Err(Close::new(CloseReason::PROTOCOL_ERROR, text).into());
        }
        if start.len() < PREFACE.len() {
            return Err(Stop::Need(start.len() + 1));
        }
        let capabilities: TableBuilder = CAPABILITIES.iter().map(|name| (name.as_bytes(), Value::TRUE)).collect();
        let properties = TableBuilder::default()
            .with("capabilities", capabilities.as_value())
            .with_text("cluster_name", "corecast")
            .with_text("corecast_version", env!("CARGO_PKG_VERSION"))
            .with_text("platform", "Rust")
            .with_text("product", "corecast")
            .with_text("version", RABBITMQ_VERSION);
        let (mechanisms, locales) = (Long(b"PLAIN AMQPLAIN ANONYMOUS"), Long(b"en_US"));
        let start = Start { major: 0, minor: 9, properties: properties.as_table(), mechanisms, locales };
        call.reply(|out| start.put(0, out));
        self.stage = Stage::StartOk;
        Ok(PREFACE.len())
    }

    pub fn on_method(&mut self, call: &mut Call<'_>, shared: &mut Shared, method: Method<'_>) -> Outcome {
        self.stage = match (mem::replace(&mut self.stage, Stage::StartOk), method) {
            (Stage::StartOk, Method::StartOk(login)) => {
                let admission = Self::log_in(call, shared, login)?;
                call.reply(|out| OFFER.put(0, out));
                Stage::TuneOk(login.properties.get("connection_name").and_then(Value::plain), admission)
            }
            (Stage::TuneOk(name, admission), Method::TuneOk(tuning)) => {
                Stage::ConnectionOpen(self.tune(shared, tuning, name.as_deref())?, admission)
            }
            (Stage::ConnectionOpen(peer, admission), Method::Open(open)) => {
                admission?;
                let name = open.virtual_host;
                let user = call.broker.user();
                if !call.broker.catalog().has_host(name) {
                    return Err(fault!(NotAllowed, "vhost {name} not found"));
                } else if user.patterns(name).is_none() {
                    return Err(fault!(NotAllowed, "access to vhost '{name}' refused for user '{}'", user.name));
                }
                shared.host_name = name.into();
                shared.host = shared.exchanges.0.borrow_mut().host(&shared.host_name);
                call.broker.set_virtual_host(shared.host_name.clone());
                call.reply(|out| OpenOk::default().put(0, out));
                Stage::Open(peer)
            }
            _ => return Err(fault!(CommandInvalid, "the handshake is start-ok, tune-ok and open, in that order")),
        };
        Ok(())
    }

    fn log_in(call: &mut Call<'_>, shared: &Shared, start: StartOk<'_>) -> Outcome<Admission> {
        let StartOk { properties, mechanism, response: Long(response), .. } = start;
        let login = match mechanism {
            "PLAIN" => {
                let mut parts = response.split(|&byte| byte == 0).skip(1);
                parts.next().zip(parts.next())
            }
            "AMQPLAIN" => {
                Table::parse(response).ok().and_then(|it| it.get("LOGIN")?.text().zip(it.get("PASSWORD")?.text()))
            }
            "ANONYMOUS" => Some(Default::default()),
            _ => return Err(fault!(CommandInvalid, "unknown authentication mechanism '{mechanism}'; use PLAIN")),
        };
        match login.map_or(Ok(Err(LoginError::Wrong)), |(user, password)| call.log_in(user, password))? {
            Ok(()) => {}
            Err(error @ (LoginError::Wrong | LoginError::Missing | LoginError::NoGuest)) => {
                let refusal = "Login was refused using authentication mechanism";
                return Err(fault!(AccessRefused, "{refusal} {mechanism}: {error}"));
            }
            Err(error @ LoginError::TooManyConnections(_)) => {
                let user = String::from_utf8_lossy(login.unwrap_or_default().0);
                return Ok(Err(fault!(NotAllowed, "connection refused for user '{user}': {error}")));
            }
            // This code makes clients try their next host.
            Err(LoginError::Unavailable(why)) => return Ok(Err(fault!(ConnectionForced, "unavailable: {why}"))),
            // The name has not been checked, and may be a password in the wrong place, so it stays out of the log.
            Err(error) => return Ok(Err(fault!(NotAllowed, "connection refused: {error}"))),
        }
        let capabilities = properties.get("capabilities").and_then(Value::table).unwrap_or_default();
        let has = |name| capabilities.get(name).and_then(Value::boolean) == Some(true);
        let mut outbound = shared.outbound.borrow_mut();
        (outbound.wants_cancels, outbound.wants_blocked) = (has("consumer_cancel_notify"), has("connection.blocked"));
        Ok(Ok(()))
    }

    /// Settles the connection's limits. A 0 from the client means that it has no limit of its own.
    fn tune(&mut self, shared: &Shared, tuning: TuneOk, name: Option<&str>) -> Outcome<Peer> {
        let (TuneOk { channel_max, frame_max, heartbeat }, most) = (tuning, OFFER.frame_max as usize);
        let frame_max = if frame_max == 0 { most } else { frame_max as usize };
        if !(MIN_FRAME..=most).contains(&frame_max) {
            return Err(fault!(NotAllowed, "negotiated frame_max = {frame_max} is not from {MIN_FRAME} to {most}"));
        }
        shared.outbound.borrow_mut().frame_max = frame_max;
        self.channel_max = if channel_max == 0 { OFFER.channel_max } else { channel_max.min(OFFER.channel_max) };
        // Each side sends two heartbeats in the agreed time, and gives up on the other after twice that time.
        Ok(match heartbeat {
            0 => Peer { patience: u32::MAX, ..Peer::new(name, Duration::from_secs(u16::MAX.into())) },
            seconds => Peer { patience: 4, ..Peer::new(name, Duration::from_secs(seconds.into()) / 2) },
        })
    }
}
