//! The `corecast` command.

mod connection;
mod headers;
mod json;
mod lines;
mod output;
mod publish;
mod request;
mod serve;
mod subscribe;

use std::process::ExitCode;

use clap::Parser;

/// A thread-per-core message broker for high-throughput feeds
#[derive(Parser)]
#[command(name = "corecast", version)]
enum Command {
    /// Run the broker
    Serve(serve::Args),
    /// Publish a message, or each line of stdin
    Pub(publish::Args),
    /// Print the messages that match a pattern
    Sub(subscribe::Args),
    /// Send a request and print the reply
    Request(request::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(args) => serve::run(args),
        Command::Pub(args) => publish::run(args),
        Command::Sub(args) => subscribe::run(args),
        Command::Request(args) => request::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("corecast: {error:#}");
            ExitCode::FAILURE
        }
    }
}
