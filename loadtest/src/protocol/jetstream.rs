//! JetStream, over core NATS. A backlog is a stream with one durable consumer of the same name.
//!
//! ```text
//! _LOAD.<name>.n.<hex number>     subscription 2: a publish's acknowledgement
//! _LOAD.<name>.api                subscription 1: the answer to a request
//! _LOAD.<name>.out                subscription 3: deliveries, which arrive under their own subject
//! ```

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::nats::{connect, payload_size, split_line};
use super::{Backlog, Event, Keeping, Kind, Nats, Placement, Request, Template};
use crate::login::Login;

const INBOX: &str = "_LOAD";
/// The hex digits in a publish's number, which are enough for a year at a million a second.
const DIGITS: usize = 12;
/// JetStream's codes for a consumer and a stream that are not there.
const NOT_FOUND: [u64; 2] = [10014, 10059];
/// How long the server waits for an acknowledgement, which is so long that a slow run is not spoilt by redeliveries.
const ACK_WAIT_NANOS: u64 = 3600 * 1_000_000_000;
const NO_JETSTREAM: &str = "nothing answers for JetStream; start nats-server with -js";

/// A pull consumer's client keeps this many pulls in flight, which together ask for its prefetch.
const PULLS: u32 = 4;

#[derive(Default)]
pub struct Receipts {
    /// The frames that acknowledge the deliveries taken so far, and that ask for more.
    frames: Vec<u8>,
    deliveries: u32,
}

impl Keeping for Nats {
    type Receipts = Receipts;

    fn introduce(login: &Login, out: &mut Vec<u8>) {
        connect(login, json!({ "headers": true, "no_responders": true }), out);
    }

    fn request(request: Request, backlog: &Backlog) -> Vec<Vec<u8>> {
        let name = &backlog.name;
        let call = |api: &str, body: &str| {
            let reply = format!("{INBOX}.{name}.api");
            format!("SUB {reply} 1\r\nUNSUB 1 1\r\nPUB $JS.API.{api} {reply} {}\r\n{body}\r\n", body.len())
        };
        // This also updates a consumer that is there, whose prefetch may have been another.
        let consumer = call(&format!("CONSUMER.CREATE.{name}.{name}"), &consumer(backlog).to_string());
        let steps = match request {
            Request::Create => {
                let acknowledgements = format!("SUB {INBOX}.{name}.n.* 2\r\n");
                vec![acknowledgements + &call(&format!("STREAM.CREATE.{name}"), &stream(backlog).to_string()), consumer]
            }
            Request::Locate if backlog.placement.replicas.is_none() => vec![],
            Request::Locate => vec![call(&format!("STREAM.INFO.{name}"), "")],
            Request::HandOver => Vec::from_iter(backlog.placement.leader.iter().map(|leader| {
                let body = json!({ "placement": { "preferred": leader } });
                call(&format!("STREAM.LEADER.STEPDOWN.{name}"), &body.to_string())
            })),
            Request::Consume if backlog.pulls => {
                vec![format!("SUB {INBOX}.{name}.out 3\r\n{consumer}{}", pull(backlog).repeat(PULLS as usize))]
            }
            Request::Consume => vec![format!("SUB {INBOX}.{name}.out workers 3\r\n{consumer}")],
            Request::Leave => vec![],
            Request::Count => vec![call(&format!("CONSUMER.INFO.{name}.{name}"), "")],
            Request::Remove => vec![call(&format!("STREAM.DELETE.{name}"), "")],
        };
        steps.into_iter().map(String::into_bytes).collect()
    }

    fn store(backlog: &Backlog, size: usize) -> Template {
        // The size has a fixed width, which puts the number at a fixed distance from the payload.
        let mut frame =
            format!("PUB {} {INBOX}.{}.n.{:0DIGITS$} {size:09}\r\n", backlog.subject(), backlog.name, 0).into_bytes();
        let payload_at = frame.len();
        frame.resize(payload_at + size, 0);
        frame.extend_from_slice(b"\r\n");
        Template { frame, subject_at: "PUB ".len(), payload_at }
    }

    #[inline]
    fn number(frame: &mut [u8], payload_at: usize, number: u64, _: u64) {
        let digits = frame[..payload_at - " 123456789\r\n".len()].iter_mut().rev().take(DIGITS);
        for (place, digit) in digits.enumerate() {
            *digit = b"0123456789abcdef"[(number >> (4 * place) & 15) as usize];
        }
    }

    #[inline]
    fn take_event<'a>(input: &mut &'a [u8], backlog: &Backlog, receipts: &mut Receipts) -> Result<Option<Event<'a>>> {
        // Only a status has headers here, and the only one that can come is "no responders".
        ensure!(!input.starts_with(b"HMSG"), NO_JETSTREAM);
        let Some((line, rest)) = split_line(input) else { return Ok(None) };
        let Some((payload, rest)) = payload_size(line).and_then(|size| rest.split_at_checked(size)) else {
            return Ok(None);
        };
        let Some(rest) = rest.strip_prefix(b"\r\n") else { return Ok(None) };
        *input = rest;

        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        let subject = fields.next().unwrap_or_default();
        Ok(Some(match fields.next() {
            Some(b"1") => answer(payload, &backlog.placement)?,
            Some(b"2") => stored(subject, payload)?,
            _ => {
                let reply = fields.next().filter(|_| fields.next().is_some());
                let reply = reply.context("a message came that was not from a backlog")?;
                [b"PUB ", reply, b" 0\r\n\r\n"].iter().for_each(|part| receipts.frames.extend_from_slice(part));
                receipts.deliveries += 1;
                if backlog.pulls && receipts.deliveries == backlog.prefetch.div_ceil(PULLS) {
                    receipts.deliveries = 0;
                    receipts.frames.extend(pull(backlog).bytes());
                }
                Event::Delivery(payload)
            }
        }))
    }

    fn acknowledge(receipts: &mut Receipts, out: &mut Vec<u8>) {
        out.append(&mut receipts.frames);
    }
}

fn pull(Backlog { name, prefetch, .. }: &Backlog) -> String {
    let batch = prefetch.div_ceil(PULLS).to_string();
    format!("PUB $JS.API.CONSUMER.MSG.NEXT.{name}.{name} {INBOX}.{name}.out {}\r\n{batch}\r\n", batch.len())
}

fn stream(backlog: &Backlog) -> Value {
    json!({
        "name": backlog.name,
        "num_replicas": backlog.placement.replicas.unwrap_or(1),
        "subjects": [backlog.subject()],
        "storage": if backlog.is_persistent() { "file" } else { "memory" },
        "retention": if backlog.kind == Kind::Durable { "limits" } else { "workqueue" },
    })
}

fn consumer(backlog: &Backlog) -> Value {
    let mut config = json!({
        "durable_name": backlog.name,
        "ack_policy": "explicit",
        "ack_wait": ACK_WAIT_NANOS,
        "max_ack_pending": u64::from(backlog.prefetch) * u64::from(backlog.consumers),
    });
    if !backlog.pulls {
        (config["deliver_subject"], config["deliver_group"]) =
            (format!("{INBOX}.{}.out", backlog.name).into(), "workers".into());
    }
    json!({ "stream_name": backlog.name, "config": config })
}

#[inline]
fn stored(subject: &[u8], json: &[u8]) -> Result<Event<'static>> {
    // A refusal starts with its error.
    if !json.starts_with(b"{\"stream\"") {
        bail!("the server refused a publish: {}", String::from_utf8_lossy(json));
    }
    let digits = subject.last_chunk::<DIGITS>().and_then(|digits| str::from_utf8(digits).ok());
    let number = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    Ok(Event::Stored { first: number.context("the server acknowledged a publish that was never sent")?, count: 1 })
}

fn answer(json: &[u8], placement: &Placement) -> Result<Event<'static>> {
    let answer: Value = serde_json::from_slice(json).context(NO_JETSTREAM)?;
    let error = &answer["error"];
    let is = |wanted| answer["type"].as_str().is_some_and(|kind| kind.ends_with(wanted));
    if is("stream_info_response") {
        return Ok(Event::Located { is_misplaced: !is_placed(&answer["cluster"], placement) });
    }
    let is_absent = is("consumer_info_response") && NOT_FOUND.iter().any(|&code| error["err_code"] == code);
    // A hand-over is refused if the node leads already, or is not yet in step. The stream is located again anyway.
    let is_harmless = is_absent || is("stream_leader_stepdown_response");
    ensure!(error.is_null() || is_harmless, "the server refused a request: {error}");
    let holds = answer["num_pending"].as_u64().zip(answer["num_ack_pending"].as_u64()).map(|(a, b)| a + b);
    Ok(Event::Answer { holds, is_last: true })
}

/// Judges the `cluster` of a stream's description, whose `replicas` leave out the leader.
fn is_placed(cluster: &Value, Placement { replicas, leader }: &Placement) -> bool {
    let followers = cluster["replicas"].as_array().into_iter().flatten().filter(|it| it["current"] == true).count();
    replicas.is_none_or(|wanted| usize::from(wanted) == 1 + followers)
        && leader.as_deref().is_none_or(|wanted| cluster["leader"] == wanted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::QueueType;

    fn backlog() -> Backlog {
        Backlog {
            name: "a".into(),
            kind: Kind::Durable,
            queue_type: QueueType::Quorum,
            consumers: 1,
            prefetch: 1,
            pulls: false,
            placement: Placement::default(),
        }
    }

    fn take<'a>(mut input: &'a [u8], receipts: &mut Receipts) -> Result<Option<Event<'a>>> {
        Nats::take_event(&mut input, &backlog(), receipts)
    }

    #[test]
    fn a_publishs_number_comes_back_in_its_acknowledgement() {
        let Template { mut frame, payload_at, .. } = Nats::store(&backlog(), 16);
        Nats::number(&mut frame, payload_at, 0x1f2, 1);
        assert_eq!(&frame[..payload_at], b"PUB kept.a _LOAD.a.n.0000000001f2 000000016\r\n");
        let answer = b"MSG _LOAD.a.n.0000000001f2 2 14\r\n{\"stream\":\"a\"}\r\n";
        assert_eq!(take(answer, &mut Receipts::default()).unwrap(), Some(Event::Stored { first: 0x1f2, count: 1 }));
    }

    #[test]
    fn a_delivery_is_acknowledged_only_once_it_is_whole() {
        let (bytes, mut receipts) = (b"MSG kept.a 3 $JS.ACK.7 2\r\nhi\r\n", Receipts::default());
        (0..bytes.len()).for_each(|cut| assert_eq!(take(&bytes[..cut], &mut receipts).unwrap(), None));
        assert_eq!(take(bytes, &mut receipts).unwrap(), Some(Event::Delivery(b"hi")));
        assert_eq!(receipts.frames, b"PUB $JS.ACK.7 0\r\n\r\n");
    }

    #[test]
    fn a_stream_is_placed_only_with_its_leader_and_all_its_copies_in_step() {
        let wanted = Placement { replicas: Some(3), leader: Some("a".into()) };
        let cluster = |leader: &str, current: bool| json!({ "leader": leader, "replicas": [{ "current": true }, { "current": current }] });
        assert!(is_placed(&cluster("a", true), &wanted));
        for wrong in [cluster("b", true), cluster("a", false), json!({ "leader": "a" }), Value::Null] {
            assert!(!is_placed(&wrong, &wanted), "{wrong}");
        }
    }

    #[test]
    fn a_refusal_is_an_error_in_the_servers_words() {
        for bytes in [b"MSG a 1 16\r\n{\"error\":\"full\"}\r\n", b"MSG a 2 16\r\n{\"error\":\"full\"}\r\n"] {
            assert!(take(bytes, &mut Receipts::default()).unwrap_err().to_string().contains("full"));
        }
    }
}
