//! The `corecast` command.

mod serve;

use std::process::ExitCode;

use clap::Parser;

/// A thread-per-core message broker for high-throughput feeds
#[derive(Parser)]
#[command(name = "corecast", version)]
enum Command {
    /// Run the broker
    Serve(serve::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(args) => serve::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("corecast: {error:#}");
            ExitCode::FAILURE
        }
    }
}
