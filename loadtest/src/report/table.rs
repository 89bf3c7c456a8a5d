//! The report as text: a row for each metric, and a column for each server.

use std::fmt::Write;

use humantime::format_duration;

use super::number::{show, significant};
use super::summary::Summary;
use super::{Column, Report};
use crate::args::{Common, Scenario};
use crate::measure::{Metric, Sample, Unit};

type Row = Vec<String>;

impl Report<'_> {
    pub fn to_table(&self) -> String {
        let mut rows = vec![self.heading(|column| &column.url, "ratio"), self.heading(|column| &column.product, "")];
        // A server whose process is unknown lacks some metrics; no server has one that the fullest lacks.
        let fullest = self.servers.iter().map(|column| &column.figures).max_by_key(|figures| figures.len());
        rows.extend(fullest.into_iter().flatten().map(|&(metric, _)| self.row(metric)));

        let mut text = format!("{}\n\n{}", title(self.settings), align(&rows));
        for column in &self.servers {
            for (samples, round) in column.timelines.iter().zip(1..) {
                let _ = write!(text, "\n{}, round {round}\n{}", column.url, timeline(samples));
            }
        }
        text + "\n" + &self.notes()
    }

    fn heading(&self, name: impl Fn(&Column) -> &String, ratio: &str) -> Row {
        self.cells("", |column| [name(column).clone(), ratio.to_owned()])
    }

    fn row(&self, metric: Metric) -> Row {
        let base = self.servers.last().and_then(|last| last.summary(metric));
        self.cells(metric.label, |column| match column.summary(metric) {
            Some(summary) => [value(summary, metric.unit), summary.ratio.and(ratio(summary, base)).unwrap_or_default()],
            None => ["-".to_owned(), String::new()],
        })
    }

    /// A label, then a value and a ratio for each server; the last has no ratio.
    fn cells(&self, label: &str, cells: impl Fn(&Column) -> [String; 2]) -> Row {
        let mut row: Row = [label.to_owned()].into_iter().chain(self.servers.iter().flat_map(cells)).collect();
        row.pop();
        row
    }

    fn notes(&self) -> String {
        let mut notes = match self.settings {
            Scenario::Backlog(args) if args.fill_only => "Every message was acknowledged; --drain-only checks them.\n",
            Scenario::Scheduled(args) if args.fill_only => {
                "Every message was acknowledged; --drain-only checks them.\n"
            }
            Scenario::Scheduled(_) => "No message was lost, repeated or early.\n",
            Scenario::Slow(_) => "No healthy subscriber had a message lost, repeated or out of order.\n",
            any if any.common().lossy => "Every loss was reported, and no message was repeated or out of order.\n",
            _ => "No message was lost, repeated or out of order.\n",
        }
        .to_owned();
        if self.servers.iter().flat_map(|column| &column.figures).any(|(_, summary)| summary.lower_bound) {
            notes += "≥ marks a lower bound: the load generator was the limit, so the server may do more.\n";
        }
        for Column { url, .. } in self.servers.iter().filter(|column| column.pid.is_none()) {
            let _ = writeln!(notes, "The process behind {url} was not found; if it is on this machine, give --pid.");
        }
        notes
    }
}

pub(super) fn value(summary: &Summary, unit: Unit) -> String {
    let bound = if summary.lower_bound { "≥ " } else { "" };
    let spread = summary.spread().map(|spread| format!(" {:>5}", format!("±{:.0}%", spread * 100.0)));
    format!("{bound}{}{}", show(summary.median, unit), spread.unwrap_or_default())
}

pub(super) fn ratio(summary: &Summary, base: Option<&Summary>) -> Option<String> {
    let bound = match (summary.lower_bound, base?.lower_bound) {
        (false, false) => "",
        (true, false) => "≥ ",
        (false, true) => "≤ ",
        // Two lower bounds say nothing of the ratio.
        (true, true) => return Some("?".to_owned()),
    };
    Some(format!("{bound}{}×", significant(summary.ratio_to(base?)?)))
}

fn timeline(samples: &[Sample]) -> String {
    let row = |sample: &Sample| {
        let memory = show(sample.resident_bytes as f64, Unit::Bytes);
        vec![format!("{:.1} s", sample.seconds), memory, sample.descriptors.to_string()]
    };
    let heading = ["after", "memory", "descriptors"].map(String::from).into();
    align(&[heading].into_iter().chain(samples.iter().map(row)).collect::<Vec<_>>())
}

/// Sets the first column to the left, and the others to the right.
fn align(rows: &[Row]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Row| {
        let pad = |(column, cell): (usize, &String)| match column {
            0 => format!("{cell:<0$}", width(0)),
            _ => format!("   {cell:>0$}", width(column)),
        };
        row.iter().enumerate().map(pad).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Says what was run, so that a pasted table explains itself.
fn title(scenario: &Scenario) -> String {
    let (name, traffic) = match scenario {
        Scenario::OneToOne(args) => ("one-to-one: 1 subscriber".to_owned(), Some(&args.traffic)),
        Scenario::FanOut(args) => (format!("fan-out: {}", count(args.subscribers, "subscriber")), Some(&args.traffic)),
        Scenario::Wildcards(args) => {
            let (subjects, subscribers) = (count(args.subjects, "subject"), count(args.subscribers, "subscriber"));
            let names = args.subscriptions.map(|names| format!(", {}", count(names, "subscription")));
            (format!("wildcards: {subjects}, {subscribers}{}", names.unwrap_or_default()), Some(&args.traffic))
        }
        Scenario::Families(args) => {
            (format!("families: {}, 1 subscriber", count(args.families, "first word")), Some(&args.traffic))
        }
        Scenario::Hops(args) => (format!("hops: {}, window {}", args.hops, args.common.window), None),
        Scenario::Latency(args) => {
            (format!("latency: {}/s, {}", args.rate, count(args.subscribers, "subscriber")), Some(&args.traffic))
        }
        Scenario::Idle(args) => (format!("idle: {}", count(args.connections, "connection")), None),
        Scenario::Churn(args) => {
            let connections = count(args.connections, "connection");
            (format!("churn: {}/s, {connections}, {} replaced a second", args.rate, args.turnover), None)
        }
        Scenario::Persistent(args) => {
            let rate = args.rate.map(|rate| format!("{rate}/s, ")).unwrap_or_default();
            let drain = if args.drain { ", draining" } else { "" };
            (format!("persistent: {rate}{} in flight{drain}", args.in_flight), None)
        }
        Scenario::Queue(args) => {
            let kind = kind(args.persistent);
            (format!("queue: {kind}, {}, {} in flight", count(args.subscribers, "worker"), args.in_flight), None)
        }
        Scenario::Backlog(args) => (format!("backlog: {} in flight, prefetch {}", args.in_flight, args.prefetch), None),
        Scenario::Scheduled(args) => {
            let due = if args.at_once { "all due at once".to_owned() } else { format!("{}/s due", args.rate) };
            let order = if args.shuffle { ", published in random order" } else { "" };
            (format!("scheduled: {}, {due}{order}", kind(args.persistent)), None)
        }
        Scenario::Keyed(args) => {
            let (keys, workers) = (count(args.keys, "key"), count(args.subscribers, "worker"));
            (format!("keyed: {}, {keys}, {workers}, {} stuck", kind(args.persistent), args.stuck), None)
        }
        Scenario::Replay(args) => {
            (format!("replay: {}, pulls of {}", count(args.subjects, "subject"), args.batch), None)
        }
        Scenario::KeyValue(args) => {
            (format!("key-value: {}, {} in flight", count(args.keys, "key"), args.in_flight), None)
        }
        Scenario::Slow(args) => {
            let kind = if args.plain { "plain" } else { "latest" };
            let feed = format!("{}/s {kind}, {}", args.rate, count(args.subjects, "subject"));
            let pace =
                if args.read_rate == 0 { "stalled".to_owned() } else { format!("reading {} B/s", args.read_rate) };
            (format!("slow: {feed}, {} healthy, {} {pace}", args.subscribers, args.slow), None)
        }
        Scenario::LateJoin(args) => (format!("late-join: {}/s, {}", args.rate, count(args.subjects, "subject")), None),
    };
    let Common { size, duration, rounds, .. } = *scenario.common();
    let publishers = traffic.map(|traffic| format!(", {}", count(traffic.publishers, "publisher"))).unwrap_or_default();
    let messages = match scenario {
        Scenario::Replay(args) => Some(args.messages),
        Scenario::KeyValue(args) => Some(args.messages),
        Scenario::Persistent(args) => args.messages,
        Scenario::Queue(args) => args.messages,
        Scenario::Backlog(args) => Some(args.messages),
        Scenario::Scheduled(args) => Some(args.messages.into()),
        Scenario::Keyed(args) => Some(args.messages.into()),
        _ => traffic.and_then(|traffic| traffic.messages),
    };
    let length = messages.map_or(format_duration(duration).to_string(), |messages| count(messages, "message"));
    format!("{name}{publishers}, {size} bytes, {} of {length}", count(rounds, "round"))
}

fn kind(is_persistent: bool) -> &'static str {
    if is_persistent { "persistent" } else { "transient" }
}

fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}
