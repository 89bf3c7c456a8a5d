//! A load generator for corecast, NATS and AMQP servers. `docs/loadtest.md` is its manual.
//!
//! A [`scenario`] drives a [`feed`], which publishes and receives through [`net`], in some [`protocol`]. Every
//! message that comes back goes through [`check`]. The instruments are in [`measure`], and [`report`] prints what
//! they found. It all runs on one thread, to leave the other cores to the server. [`compare`] and [`soak`] each
//! run many scenarios.

mod args;
mod check;
mod compare;
mod feed;
mod login;
mod measure;
mod net;
mod progress;
mod protocol;
mod relay;
mod report;
mod rounds;
mod scenario;
mod server;
mod soak;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::args::{Command, Scenario};
use crate::report::Report;
use crate::rounds::Candidate;

fn main() -> ExitCode {
    let report = match Command::parse() {
        Command::Scenario(scenario) => measure(&scenario),
        Command::Compare(args) => compare::run(&args),
        Command::Relay(args) => relay::serve(args.listen).map(|never| match never {}),
        Command::Soak(args) => soak::run(&args),
    };
    match report.and_then(|text| print(&text)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Measures every server in every round, and returns the report.
fn measure(scenario: &Scenario) -> Result<String> {
    let options = scenario.common();
    let mut candidates = Candidate::all_of(scenario)?;
    for _ in 0..options.rounds {
        candidates.iter_mut().try_for_each(Candidate::take_turn)?;
    }
    let report = Report::new(scenario, candidates.into_iter().map(|candidate| (candidate.server, candidate.rounds)));
    Ok(if options.json { report.to_json() } else { report.to_table() })
}

fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the report"),
    }
}
