//! Shows how far each file transfer is: a bar on a terminal, and elsewhere a line only when something is unusual. The
//! client library reports the progress.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use bytesize::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::admin::screen::plain;
use super::connection::note;
use crate::client::files::{Progress, Stage, TransferId};

const SIZED: &str =
    "{prefix:24!} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const STREAM: &str = "{prefix:24!} {decimal_bytes}, {decimal_bytes_per_sec}";

#[derive(Default)]
pub struct Bars {
    screen: MultiProgress,
    bars: HashMap<TransferId, ProgressBar>,
    has_waited: bool,
}

impl Bars {
    pub fn watcher() -> impl Fn(Progress<'_>) + Send + Sync {
        let bars = Mutex::<Self>::default();
        move |progress| bars.lock().unwrap_or_else(PoisonError::into_inner).show(progress)
    }

    fn show(&mut self, Progress { id, name, bytes, size, stage }: Progress<'_>) {
        match stage {
            Stage::Started => {
                if bytes > 0 {
                    self.screen
                        .suspend(|| note(format_args!("resuming {name:?} at {}", ByteSize(bytes).display().si())));
                }
                let style = ProgressStyle::with_template(if size.is_some() { SIZED } else { STREAM });
                let bar = self.screen.add(size.map_or_else(ProgressBar::no_length, ProgressBar::new));
                let bar =
                    bar.with_style(style.expect("it is a template")).with_prefix(plain(name)).with_position(bytes);
                // What an earlier run has moved says nothing of the rate.
                bar.reset_eta();
                self.bars.insert(id, bar);
            }
            Stage::Moved => self.bars[&id].set_position(bytes),
            Stage::Waiting(refused) if !std::mem::replace(&mut self.has_waited, true) => {
                self.screen.suspend(|| note(format_args!("waiting for a receiver to make room: {refused}")));
            }
            Stage::Waiting(_) => {}
            Stage::Over => {
                if let Some(bar) = self.bars.remove(&id) {
                    bar.finish_and_clear();
                    self.screen.remove(&bar);
                }
            }
        }
    }
}
