//! Replaying a stream, and putting and getting keys, through JetStream's API.

use std::fmt::Write;

use anyhow::{Result, ensure};
use corecast::address::Subject;
use corecast::message::Draft;
use corecast::wire::native::encode_publish;
use serde_json::{Value, json};

use super::Run;
use super::exchange::{Exchange, Request, call, exchange};
use super::kept::random_name;
use crate::args::{KeyValue, Replay, Scenario};
use crate::check::{Checker, Stamp};
use crate::measure::{Measurement, Metric, Unit, Usage};
use crate::protocol::Requesting;

const PUTS: Metric = Metric::new("puts_per_second", "puts", Unit::PerSecond);
const GETS: Metric = Metric::new("gets_per_second", "gets", Unit::PerSecond);
const PUT_COST: Metric = Metric::new("broker_cpu_per_put_ns", "broker CPU per put", Unit::Nanoseconds);
const GET_COST: Metric = Metric::new("broker_cpu_per_get_ns", "broker CPU per get", Unit::Nanoseconds);
const FILL: Metric = Metric::new("fill_per_second", "fill", Unit::PerSecond);
const FILL_IN_FLIGHT: u64 = 4096;
const PULLS_IN_FLIGHT: u64 = 4;

pub fn measure<P: Requesting>(run: &Run, scenario: &Scenario) -> Result<Measurement> {
    let name = random_name();
    let mut config = json!({ "name": name, "subjects": [format!("{name}.*")] });
    if let Scenario::KeyValue(_) = scenario {
        // These are the settings that NATS's clients give a bucket with a history of one.
        (config["max_msgs_per_subject"], config["discard"]) = (1.into(), "new".into());
        ["allow_direct", "allow_rollup_hdrs", "deny_delete"].into_iter().for_each(|key| config[key] = true.into());
    }
    call::<P>(run, &format!("STREAM.CREATE.{name}"), &config)?;
    let measured = match scenario {
        Scenario::KeyValue(args) => put_and_get::<P>(run, &name, args),
        Scenario::Replay(args) => replay::<P>(run, &name, args),
        _ => unreachable!("the scenario is one with a stream"),
    };
    let removed = call::<P>(run, &format!("STREAM.DELETE.{name}"), &Value::Null);
    measured.and_then(|measurement| removed.map(|()| measurement))
}

/// Publishes messages that are numbered from 0 to each of the subjects in turn, and waits until the stream has them.
fn fill<P: Requesting>(
    run: &Run,
    name: &str,
    (messages, subjects): (u64, u32),
    in_flight: u64,
) -> Result<(Usage, String)> {
    let write_message = |number: u64, Request { subject, payload }: &mut Request| {
        _ = write!(subject, "{name}.{}", number % u64::from(subjects));
        payload.extend_from_slice(&Stamp { lane: 0, sequence: number as u32, time: Stamp::UNTIMED }.to_bytes());
        payload.resize(run.options.size, 0);
    };
    // Native messages get no acknowledgement, so each batch ends with a request that the stream answers once it has them.
    let batch = if P::IS_ACKNOWLEDGED { 1 } else { in_flight };
    let write = |number: u64, request: &mut Request, out: &mut Vec<u8>| {
        if P::IS_ACKNOWLEDGED {
            return write_message(number, request);
        }
        for number in number * batch..messages.min((number + 1) * batch) {
            write_message(number, request);
            let subject = Subject::new(&request.subject).expect("the load generator's subjects are valid");
            encode_publish(&Draft::new(subject, &request.payload), out);
            request.subject.clear();
            request.payload.clear();
        }
        _ = write!(request.subject, "$JS.API.STREAM.INFO.{name}");
    };
    let check = |reply: &[u8]| {
        let start: &[u8] = if P::IS_ACKNOWLEDGED { b"{\"stream\"" } else { b"{\"config\"" };
        ensure!(reply.starts_with(start), "the server refused a publish: {}", String::from_utf8_lossy(reply));
        Ok(())
    };
    let (replies, in_flight) = (messages.div_ceil(batch), if P::IS_ACKNOWLEDGED { in_flight } else { 8 });
    exchange::<P>(run, "filling", Exchange { replies, replies_each: 1, in_flight, write, check })
}

fn replay<P: Requesting>(run: &Run, name: &str, args: &Replay) -> Result<Measurement> {
    let &Replay { messages, subjects, batch, .. } = args;
    let (usage, product) = fill::<P>(run, name, (messages, subjects), FILL_IN_FLIGHT)?;
    let mut measurement = Measurement { product, ..Measurement::default() };
    usage.report_rate(FILL, messages, &mut measurement);

    let config = json!({ "name": "replay", "ack_policy": "none", "mem_storage": true });
    call::<P>(run, &format!("CONSUMER.CREATE.{name}.replay"), &json!({ "stream_name": name, "config": config }))?;
    let write = |_, Request { subject, payload }: &mut Request, _: &mut Vec<u8>| {
        *subject = format!("$JS.API.CONSUMER.MSG.NEXT.{name}.replay");
        *payload = json!({ "batch": batch }).to_string().into();
    };
    let mut checker = Checker::from_start(0..1, run.options.size);
    let check = |payload: &[u8]| Ok(checker.check(payload).map(drop)?);
    let pulls = Exchange { replies: messages, replies_each: batch, in_flight: PULLS_IN_FLIGHT, write, check };
    let (usage, _) = exchange::<P>(run, "replaying", pulls)?;
    usage.report_deliveries(messages, &mut measurement);
    usage.report_cpu(messages, &mut measurement);
    Ok(measurement)
}

fn put_and_get<P: Requesting>(run: &Run, name: &str, args: &KeyValue) -> Result<Measurement> {
    ensure!(P::IS_ACKNOWLEDGED, "key-value needs JetStream's acknowledgements; give a nats:// server");
    let (messages, keys, in_flight) = (args.messages, u64::from(args.keys).min(args.messages), args.in_flight);
    let (usage, product) = fill::<P>(run, name, (messages, args.keys), in_flight)?;
    let mut measurement = Measurement { product, ..Measurement::default() };
    usage.report_rate(PUTS, messages, &mut measurement);
    usage.report_broker_cost(PUT_COST, messages, &mut measurement);

    let write = |number, Request { subject, .. }: &mut Request, _: &mut Vec<u8>| {
        _ = write!(subject, "$JS.API.DIRECT.GET.{name}.{name}.{}", number % keys);
    };
    // A server may answer gets in any order, so a value is only checked to be the latest of some key.
    let check = |value: &[u8]| {
        let stamp = value.first_chunk().filter(|_| value.len() == run.options.size).copied().map(Stamp::from_bytes);
        let is_latest = stamp.is_some_and(|it| u64::from((messages as u32).wrapping_sub(it.sequence)) <= keys);
        ensure!(is_latest, "a get was answered with a value that is not its key's latest");
        Ok(())
    };
    let (usage, _) =
        exchange::<P>(run, "getting", Exchange { replies: messages, replies_each: 1, in_flight, write, check })?;
    usage.report_rate(GETS, messages, &mut measurement);
    usage.report_broker_cost(GET_COST, messages, &mut measurement);
    Ok(measurement)
}
