//! The instruments that measure time, CPU and memory, and the figures that they give. Summing up and printing the
//! figures is left to `report`.

mod disk;
mod figure;
mod latencies;
mod meter;
mod process;

pub use disk::time_bare_sync;
pub use figure::{Figure, Measurement, Metric, Sample, Unit};
pub use latencies::Latencies;
pub use meter::{Meter, Usage};
pub use process::Process;
