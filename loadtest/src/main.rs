//! A load generator for corecast, NATS and AMQP servers. `docs/loadtest.md` is its manual.
//!
//! A [`scenario`] drives a [`feed`], which publishes and receives through [`net`], in some [`protocol`]. Every
//! message that comes back goes through [`check`]. The instruments are in [`measure`], and [`report`] prints what
//! they found. It all runs on one thread, to leave the other cores to the server.

mod args;
mod check;
mod feed;
mod login;
mod measure;
mod net;
mod progress;
mod protocol;
mod report;
mod scenario;
mod server;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::args::Scenario;
use crate::measure::Process;
use crate::progress::Progress;
use crate::report::Report;
use crate::scenario::Run;
use crate::server::Server;

fn main() -> ExitCode {
    match measure(&Scenario::parse()).and_then(|text| print(&text)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Measures every server in every round, and returns the report.
fn measure(scenario: &Scenario) -> Result<String> {
    scenario.check()?;
    let options = scenario.common();
    let generator = &Process::myself()?;

    let mut results = Vec::new();
    for (index, url) in options.servers.iter().enumerate() {
        let server = match url.is_udp() {
            true => Server::find_udp(url, options.pids.get(index).copied(), options),
            false => Server::find(url, options.pids.get(index).copied(), options.ca.as_deref(), options.timeout),
        };
        results.push((server.with_context(|| url.to_string())?, Vec::new()));
    }

    // The servers take turns, so that whatever else the machine does falls on all of them alike.
    for round in 1..=options.rounds {
        for (server, measurements) in &mut results {
            let progress = Progress::new(format!("round {round}/{}  {}", options.rounds, server.url));
            let run = Run { options, server, generator, is_first_round: round == 1, progress };
            measurements.push(run.measure(scenario).with_context(|| server.url.to_string())?);
        }
    }

    let report = Report::new(scenario, results);
    Ok(if options.json { report.to_json() } else { report.to_table() })
}

fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the report"),
    }
}
