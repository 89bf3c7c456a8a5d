//! The `definitions` command, which moves a file to or from the HTTP API. The broker reads and checks the file.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hyper::Method;

use super::GUEST_ENDED;
use super::api::Api;
use crate::backoffice::Report;
use crate::cli::connection::note;
use crate::cli::output::ignore_broken_pipe;

const ROUTE: &str = "/api/definitions";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    api: Api,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write the users, virtual hosts, policies, exchanges, queues, bindings and streams as JSON
    Export {
        /// It holds password hashes, so only its owner may read a new one. - is stdout
        #[arg(default_value = "-")]
        file: PathBuf,
    },
    /// Add what an export of corecast's or of RabbitMQ's has, and list what cannot be carried over
    Import {
        /// - is stdin
        file: PathBuf,
    },
}

pub fn run(Args { action, api }: Args) -> Result<()> {
    match action {
        Action::Export { file } => write(&file, &api.call(Method::GET, ROUTE, Vec::new())?),
        Action::Import { file } => {
            let bytes = read(&file).with_context(|| format!("cannot read {file:?}; check the path"))?;
            let report: Report = api.ask(Method::POST, ROUTE, bytes)?;
            report.skipped.iter().for_each(note);
            report.notices.iter().for_each(note);
            note(&report);
            if report.guest_ended {
                note(GUEST_ENDED);
            }
            Ok(())
        }
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    if path != "-" {
        return fs::read(path);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).map(|_| bytes)
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    if path == "-" {
        return ignore_broken_pipe(io::stdout().write_all(bytes));
    }
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(bytes)).with_context(|| format!("cannot write {path:?}; check the path"))
}
