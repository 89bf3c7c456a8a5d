//! The broker's log, on stderr.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

/// The target of the lines that scripts wait for. No level hides them.
pub const ALWAYS: &str = "always";
/// Lines that may wait for a slow stderr. More are dropped, since a shard must never wait for it.
const BACKLOG: usize = 8192;

/// Dropping it writes out what is left.
pub struct Log {
    filter: reload::Handle<Targets, Registry>,
    _writer: WorkerGuard,
}

pub fn level(text: &str) -> Result<LevelFilter> {
    text.parse().map_err(|_| anyhow!("log level {text:?} is not known; use error, warn, info, debug or trace"))
}

fn targets(level: LevelFilter) -> Targets {
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_target(ALWAYS, LevelFilter::INFO)
}

impl Log {
    pub fn start(level: LevelFilter) -> Self {
        let (layer, filter) = reload::Layer::new(targets(level));
        let (writer, _writer) = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(io::stderr());
        let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
        tracing_subscriber::registry().with(layer).with(lines.with_ansi(io::stderr().is_terminal())).init();
        Self { filter, _writer }
    }

    pub fn set_level(&self, level: LevelFilter) {
        self.filter.reload(targets(level)).expect("the subscriber lasts as long as the process");
    }
}
