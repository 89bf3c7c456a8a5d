//! Instruments, and the figures that they give.

mod figure;
mod latencies;
mod meter;
mod process;

pub use figure::{Figure, Measurement, Metric, Sample, Unit};
pub use latencies::Latencies;
pub use meter::{Meter, Usage};
pub use process::Process;
