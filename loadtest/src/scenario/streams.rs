//! Replaying a stream, and putting and getting keys, through JetStream's API.

use std::fmt::Write;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Run;
use super::exchange::Exchange;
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
    run.call::<P>(&format!("STREAM.CREATE.{name}"), &config)?;
    let measured = match scenario {
        Scenario::KeyValue(args) => put_and_get::<P>(run, &name, args),
        Scenario::Replay(args) => replay::<P>(run, &name, args),
        _ => unreachable!("the scenario is one with a stream"),
    };
    let removed = run.call::<P>(&format!("STREAM.DELETE.{name}"), &Value::Null);
    measured.and_then(|measurement| removed.map(|()| measurement))
}

/// Publishes messages that are numbered from 0 to each of the subjects in turn, and waits for their acknowledgements.
fn fill<P: Requesting>(
    run: &Run,
    name: &str,
    (messages, subjects): (u64, u32),
    in_flight: u64,
) -> Result<(Usage, String)> {
    let write = |number: u64, subject: &mut String, payload: &mut Vec<u8>| {
        _ = write!(subject, "{name}.{}", number % u64::from(subjects));
        payload.extend_from_slice(&Stamp { lane: 0, sequence: number as u32, time: Stamp::UNTIMED }.to_bytes());
        payload.resize(run.options.size, 0);
    };
    let check = |reply: &[u8]| {
        ensure!(reply.starts_with(b"{\"stream\""), "the server refused a publish: {}", String::from_utf8_lossy(reply));
        Ok(())
    };
    run.exchange::<P>("filling", Exchange { replies: messages, replies_each: 1, in_flight, write, check })
}

fn replay<P: Requesting>(run: &Run, name: &str, args: &Replay) -> Result<Measurement> {
    let &Replay { messages, subjects, batch, .. } = args;
    let (usage, product) = fill::<P>(run, name, (messages, subjects), FILL_IN_FLIGHT)?;
    let mut measurement = Measurement { product, ..Measurement::default() };
    usage.report_rate(FILL, messages, &mut measurement);

    let config = json!({ "name": "replay", "ack_policy": "none", "mem_storage": true });
    run.call::<P>(&format!("CONSUMER.CREATE.{name}.replay"), &json!({ "stream_name": name, "config": config }))?;
    let write = |_, subject: &mut String, payload: &mut Vec<u8>| {
        *subject = format!("$JS.API.CONSUMER.MSG.NEXT.{name}.replay");
        *payload = json!({ "batch": batch }).to_string().into();
    };
    let mut checker = Checker::from_start(0..1, run.options.size);
    let check = |payload: &[u8]| Ok(checker.check(payload).map(drop)?);
    let exchange = Exchange { replies: messages, replies_each: batch, in_flight: PULLS_IN_FLIGHT, write, check };
    let (usage, _) = run.exchange::<P>("replaying", exchange)?;
    usage.report_deliveries(messages, &mut measurement);
    usage.report_cpu(messages, &mut measurement);
    Ok(measurement)
}

fn put_and_get<P: Requesting>(run: &Run, name: &str, args: &KeyValue) -> Result<Measurement> {
    let (messages, keys, in_flight) = (args.messages, u64::from(args.keys).min(args.messages), args.in_flight);
    let (usage, product) = fill::<P>(run, name, (messages, args.keys), in_flight)?;
    let mut measurement = Measurement { product, ..Measurement::default() };
    usage.report_rate(PUTS, messages, &mut measurement);
    usage.report_broker_cost(PUT_COST, messages, &mut measurement);

    let write = |number, subject: &mut String, _: &mut Vec<u8>| {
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
        run.exchange::<P>("getting", Exchange { replies: messages, replies_each: 1, in_flight, write, check })?;
    usage.report_rate(GETS, messages, &mut measurement);
    usage.report_broker_cost(GET_COST, messages, &mut measurement);
    Ok(measurement)
}
