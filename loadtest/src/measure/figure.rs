//! What one round on one server yields.

use serde::Serialize;

#[derive(Debug, Default)]
pub struct Measurement {
    /// What the server calls itself.
    pub product: String,
    pub figures: Vec<Figure>,
    /// The broker's footprint over time, in a soak.
    pub timeline: Vec<Sample>,
}

impl Measurement {
    pub fn add(&mut self, metric: Metric, value: f64) {
        self.figures.push(Figure { metric, value, lower_bound: false });
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub metric: Metric,
    pub value: f64,
    /// Whether the load generator was the limit, so that the server may do better.
    pub lower_bound: bool,
}

/// A kind of figure: a row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metric {
    /// Its name in JSON, which ends with its unit.
    pub key: &'static str,
    pub label: &'static str,
    pub unit: Unit,
}

impl Metric {
    pub const fn new(key: &'static str, label: &'static str, unit: Unit) -> Self {
        Self { key, label, unit }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Count,
    PerSecond,
    Nanoseconds,
    Bytes,
    /// CPU time divided by elapsed time.
    Cores,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    pub seconds: f64,
    pub resident_bytes: u64,
    pub descriptors: usize,
}
