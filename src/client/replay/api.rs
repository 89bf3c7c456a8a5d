//! The few requests of JetStream's API that a reader needs, and the parts of their answers that it uses. They travel as
//! ordinary publishes of the native protocol.

use std::time::{Duration, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ReplayError;
use super::place::Start;
use crate::address::Subject;
use crate::address::escape::escape;
use crate::client::{Client, Message, RequestError};
use crate::message::Draft;

const STREAM_NOT_FOUND: u16 = 10059;
const CONSUMER_NOT_FOUND: u16 = 10014;

#[derive(Deserialize)]
pub struct Names {
    pub streams: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct StreamInfo {
    pub created: String,
    pub config: StreamSettings,
    pub state: StreamState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StreamSettings {
    pub subjects: Vec<String>,
    pub consumer_limits: ConsumerLimits,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConsumerLimits {
    pub inactive_threshold: i64,
    pub max_ack_pending: i64,
}

#[derive(Deserialize)]
pub struct StreamState {
    pub first_seq: u64,
    pub last_seq: u64,
}

#[derive(Deserialize)]
pub struct ConsumerInfo {
    pub name: String,
    pub config: ConsumerSettings,
    pub delivered: Position,
    pub ack_floor: Position,
    pub num_pending: u64,
    pub num_ack_pending: u64,
    /// The stream has lost this many messages that were sent to an earlier reader and not acknowledged.
    #[serde(default)]
    pub corecast_trimmed: u64,
}

#[derive(Deserialize)]
pub struct Position {
    pub consumer_seq: u64,
    pub stream_seq: u64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ConsumerSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durable_name: Option<String>,
    pub deliver_policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opt_start_seq: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opt_start_time: Option<String>,
    pub ack_policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ack_wait: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_ack_pending: Option<i64>,
    #[serde(skip_serializing)]
    pub filter_subject: Option<String>,
    pub filter_subjects: Vec<String>,
    #[serde(skip_serializing)]
    pub deliver_subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inactive_threshold: Option<i64>,
    pub mem_storage: bool,
}

impl ConsumerSettings {
    pub fn new(start: Start, filters: &[String], ack_policy: &str) -> Self {
        let text = |nanos| humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(nanos)).to_string();
        let (deliver_policy, opt_start_seq, opt_start_time) = match start {
            Start::First => ("all", None, None),
            Start::Sequence(sequence) => ("by_start_sequence", Some(sequence), None),
            Start::Time(time) => ("by_start_time", None, Some(text(time))),
        };
        Self {
            deliver_policy: deliver_policy.into(),
            opt_start_seq,
            opt_start_time,
            ack_policy: ack_policy.into(),
            filter_subjects: filters.into(),
            ..Self::default()
        }
    }

    /// Returns where the consumer began, unless that is of a kind that [`ConsumerSettings::new`] does not write.
    pub fn start(&self) -> Option<Start> {
        match &*self.deliver_policy {
            "all" => Some(Start::First),
            "by_start_sequence" => self.opt_start_seq.map(Start::Sequence),
            "by_start_time" => {
                Some(Start::Time(super::nanos_of(humantime::parse_rfc3339(self.opt_start_time.as_ref()?).ok()?)))
            }
            _ => None,
        }
    }
}

/// Checks that a name can be one word of a request's subject.
pub fn check_name(name: &str) -> Result<(), ReplayError> {
    let is_odd = |it: char| it.is_whitespace() || it.is_control() || ".*>/\\".contains(it);
    let is_valid = (1..=255).contains(&name.len()) && !name.contains(is_odd);
    is_valid.then_some(()).ok_or_else(|| ReplayError::Name(name.into()))
}

/// Escapes a subject, since a stream's name may hold characters that a native subject may not.
fn escaped(subject: &str) -> Vec<u8> {
    let mut text = Vec::new();
    escape(subject.as_bytes(), &mut text);
    text
}

/// Makes a request, and repeats it after a lost connection or a timeout. All that a reader asks is safe to repeat.
pub async fn request(client: &Client, subject: &str, body: &[u8]) -> Result<Message, ReplayError> {
    let subject = escaped(subject);
    loop {
        match client.request(Subject::escaped(&subject)?, body).await {
            Err(RequestError::Disconnected(_) | RequestError::TimedOut(_)) => {}
            Err(RequestError::NoResponders) => return Err(ReplayError::Unsupported),
            outcome => return outcome.map_err(ReplayError::Request),
        }
    }
}

/// Calls the API, and returns `None` if there is no such stream or consumer.
pub async fn call<T: DeserializeOwned>(client: &Client, name: &str, body: &str) -> Result<Option<T>, ReplayError> {
    #[derive(Deserialize)]
    struct Outcome {
        error: Option<Refusal>,
    }
    #[derive(Deserialize)]
    struct Refusal {
        err_code: u16,
        description: String,
    }
    let answer = request(client, &format!("$JS.API.{name}"), body.as_bytes()).await?;
    match serde_json::from_slice(answer.payload()).map_err(|_| ReplayError::Unsupported)? {
        Outcome { error: Some(Refusal { err_code: STREAM_NOT_FOUND | CONSUMER_NOT_FOUND, .. }) } => Ok(None),
        Outcome { error: Some(refusal) } => Err(ReplayError::Refused(refusal.description)),
        Outcome { error: None } => serde_json::from_slice(answer.payload()).map_err(|_| ReplayError::Unsupported),
    }
}

/// Publishes a short message without waiting for room in the send buffer.
///
/// It fails only if the client has closed, which the reader learns from its subscription.
pub fn post(client: &Client, subject: &str, reply: Option<&str>, body: &str) {
    let subject = escaped(subject);
    if let (Ok(subject), Ok(reply)) = (Subject::escaped(&subject), reply.map(Subject::new).transpose()) {
        let draft = Draft { reply, ..Draft::new(subject, body.as_bytes()) };
        _ = client.shared.update(|state| state.engine.publish(&draft));
    }
}
