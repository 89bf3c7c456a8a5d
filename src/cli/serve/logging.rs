//! Writes the broker's log to stderr: as text or JSON, and with priorities if stderr is the journal. Keeping and
//! rotating it is left to whatever reads stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, OnceLock};
use std::{env, fmt};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, warn};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Format, Json, JsonFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, reload};

use crate::cli::admin::screen;
use crate::config::LogFormat;
use crate::shard::FATAL_TARGET;

/// The target of the lines that scripts wait for. No level hides them.
pub const ALWAYS: &str = "always";
/// The most lines that may wait for a slow stderr. More are dropped and counted, since a shard must never wait for it.
const BACKLOG: usize = 8192;

/// The running log. Dropping it writes out what is left, and only lines with [`FATAL_TARGET`] are written after that.
pub struct Log {
    filter: reload::Handle<Targets, Registry>,
    _writer: WorkerGuard,
}

fn targets(level: LevelFilter) -> Targets {
    let always = [(ALWAYS, LevelFilter::INFO), (FATAL_TARGET, LevelFilter::ERROR)];
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_targets(always)
}

impl Log {
    pub fn start(format: LogFormat) -> Self {
        let (layer, filter) = reload::Layer::new(targets(LevelFilter::INFO));
        let dropped = Arc::<OnceLock<ErrorCounter>>::default();
        let stderr = Stderr { dropped: dropped.clone(), reported: 0 };
        let (queue, _writer) = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(stderr);
        dropped.get_or_init(|| queue.error_counter());
        let writer = io::stderr.with_filter(is_fatal).or_else(queue);
        let plain = Format::default().with_target(false);
        let json = plain.clone().json().flatten_event(true);
        let lines = Lines { format, is_journal: is_journal(), text: plain, json };
        let output = tracing_subscriber::fmt::layer().with_writer(writer).with_ansi(false);
        let output = match format {
            LogFormat::Text => output.with_ansi(io::stderr().is_terminal()).event_format(lines).boxed(),
            LogFormat::Json => output.fmt_fields(JsonFields::new()).event_format(lines).boxed(),
        };
        tracing_subscriber::registry().with(layer).with(output).init();
        Self { filter, _writer }
    }

    pub fn set_level(&self, level: LevelFilter) {
        self.filter.reload(targets(level)).expect("the subscriber lasts as long as the process");
    }
}

/// The end of the queue of lines. Once it has caught up, it logs how many there was no room for.
struct Stderr {
    dropped: Arc<OnceLock<ErrorCounter>>,
    reported: usize,
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stderr().write(bytes)
    }

    /// The queue's thread calls this whenever the queue is empty.
    fn flush(&mut self) -> io::Result<()> {
        let dropped = self.dropped.get().map_or(0, ErrorCounter::dropped_lines);
        let count = dropped - std::mem::replace(&mut self.reported, dropped);
        if count > 0 {
            warn!(target: ALWAYS, "{count} lines of this log were dropped; read stderr faster, or lower log_level");
        }
        Ok(())
    }
}

fn is_fatal(about: &Metadata<'_>) -> bool {
    about.target() == FATAL_TARGET
}

/// Returns whether stderr is the journal. JOURNAL_STREAM alone does not tell, since a process inherits it even if its
/// stderr is led elsewhere.
fn is_journal() -> bool {
    let stderr = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stderr.is_ok_and(|stderr| env::var("JOURNAL_STREAM") == Ok(stderr))
}

/// Returns the syslog priority for a level.
fn priority(level: Level) -> u8 {
    match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        _ => 7,
    }
}

struct Lines {
    format: LogFormat,
    is_journal: bool,
    text: Format,
    json: Format<Json>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Lines {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        if self.is_journal {
            // The journal takes this prefix off the line, and adds the time by itself.
            write!(out, "<{}>", priority(*event.metadata().level()))?;
        }
        match self.format {
            LogFormat::Json => self.json.format_event(context, out, event),
            LogFormat::Text if self.is_journal || is_fatal(event.metadata()) => {
                let mut line = String::from(if self.is_journal { "" } else { "corecast: " });
                context.format_fields(Writer::new(&mut line), event)?;
                // A line break in a client's text would let it forge an entry, of any priority.
                writeln!(out, "{}", screen::plain(&line))
            }
            LogFormat::Text => self.text.format_event(context, out, event),
        }
    }
}
