//! Whether a broker's footprint stays flat over a stretch without a restart.

use anyhow::{Result, ensure};

use crate::measure::{Sample, Unit};
use crate::report::show;

/// Memory may grow by this share, or by this many bytes if that is more.
const MEMORY_SHARE: u64 = 10;
const MEMORY_BYTES: u64 = 2 << 20;
/// How many descriptors the broker may gain under load, where the count swings as clients come and go in waves.
const BUSY_DESCRIPTORS: u64 = 64;
/// How many descriptors the broker may gain with no clients, when only the log's open files vary.
pub const IDLE_DESCRIPTORS: usize = 8;

/// Compares the medians of the second and the last third. In the first, caches and allocators fill.
pub fn judge(samples: &[Sample]) -> Result<String> {
    let third = samples.len() / 3;
    ensure!(third > 0, "there are too few samples; raise --duration");
    let medians = |value: fn(&Sample) -> u64| {
        [&samples[third..2 * third], &samples[2 * third..]].map(|part| {
            let mut values: Vec<_> = part.iter().map(value).collect();
            values.sort_unstable();
            values[values.len() / 2]
        })
    };
    let ([memory, last_memory], [files, last_files]) =
        (medians(|it| it.resident_bytes), medians(|it| it.descriptors as u64));
    let [from, to] = [memory, last_memory].map(|bytes| show(bytes as f64, Unit::Bytes));
    ensure!(last_memory <= memory + MEMORY_BYTES.max(memory / MEMORY_SHARE), "memory grew from {from} to {to}");
    ensure!(last_files <= files + BUSY_DESCRIPTORS, "descriptors grew from {files} to {last_files}");
    Ok(format!("memory under load: {from}, then {to}\ndescriptors under load: {files}, then {last_files}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(megabytes: fn(u64) -> u64, descriptors: fn(u64) -> u64) -> Result<String> {
        let sample =
            |at| Sample { seconds: 0.0, resident_bytes: megabytes(at) << 20, descriptors: descriptors(at) as usize };
        judge(&(0..300).map(sample).collect::<Vec<_>>())
    }

    #[test]
    fn warming_up_and_spikes_pass_and_steady_growth_fails() {
        verdict(|at| if at % 10 == 9 { 500 } else { at.min(90) }, |at| 100 + at % 50).unwrap();
        assert!(verdict(|at| 50 + at / 10, |_| 100).unwrap_err().to_string().starts_with("memory grew"));
        assert!(verdict(|_| 50, |at| at).unwrap_err().to_string().starts_with("descriptors grew"));
    }
}
