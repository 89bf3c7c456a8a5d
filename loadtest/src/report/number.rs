//! Numbers for people: three significant digits, in the nearest unit.

use crate::measure::Unit;

pub fn show(value: f64, unit: Unit) -> String {
    match unit {
        Unit::Count => format!("{value:.0}"),
        Unit::Cores => format!("{}%", significant(value * 100.0)),
        Unit::PerSecond => scaled(value, &["/s", "k/s", "M/s", "G/s"]),
        Unit::Nanoseconds => scaled(value, &["ns", "µs", "ms", "s"]),
        Unit::Bytes => scaled(value, &["B", "kB", "MB", "GB"]),
    }
}

pub fn significant(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

/// Formats a value in the nearest of `units`, each of which is a thousand of the one before.
fn scaled(value: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value.abs() >= 999.5 && !larger.is_empty() => scaled(value / 1000.0, larger),
        _ => format!("{} {}", significant(value), units[0]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_gets_three_digits_and_the_nearest_unit() {
        assert_eq!(show(12_345_678.0, Unit::PerSecond), "12.3 M/s");
        assert_eq!(show(999.7, Unit::Nanoseconds), "1.00 µs");
        assert_eq!(show(3.6e12, Unit::Nanoseconds), "3600 s");
        assert_eq!(show(-204_800.0, Unit::Bytes), "-205 kB");
        assert_eq!(show(0.0, Unit::Bytes), "0 B");
        assert_eq!(show(0.9876, Unit::Cores), "98.8%");
    }
}
