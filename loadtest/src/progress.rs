//! A progress bar on stderr, drawn only if that is a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const STEPS: u64 = 200;
/// Drawing happens on the thread that measures, so it is kept rare.
const DRAWS_PER_SECOND: u8 = 4;

pub struct Progress(ProgressBar);

impl Progress {
    /// Makes a bar, which is erased when it is dropped.
    pub fn new(title: String) -> Self {
        let style = ProgressStyle::with_template("{prefix}  {msg:10} {wide_bar} {percent:>3}%");
        let bar = ProgressBar::with_draw_target(Some(STEPS), ProgressDrawTarget::stderr_with_hz(DRAWS_PER_SECOND));
        let bar = bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear);
        Self(bar.with_prefix(title))
    }

    pub fn hidden() -> Self {
        Self(ProgressBar::hidden())
    }

    pub fn begin(&self, phase: &'static str) {
        self.0.set_position(0);
        self.0.set_message(phase);
    }

    /// Shows what share of the phase is done. It is cheap enough to call in every turn.
    pub fn show(&self, share: f64) {
        let position = (share.min(1.0) * STEPS as f64) as u64;
        if position != self.0.position() {
            self.0.set_position(position);
        }
    }
}
