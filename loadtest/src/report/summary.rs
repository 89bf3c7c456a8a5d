//! One metric of one server, over all rounds.

use serde::Serialize;

use crate::measure::Figure;

#[derive(Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    rounds: Vec<f64>,
    /// Whether the load generator was the limit in at least half of the rounds.
    pub lower_bound: bool,
    /// The median, divided by the last server's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<f64>,
}

impl Summary {
    /// Sums up one metric's figures, of which there must be at least one.
    pub fn of<'a>(figures: impl Iterator<Item = &'a Figure> + Clone) -> Self {
        let rounds: Vec<_> = figures.clone().map(|figure| figure.value).collect();
        let mut sorted = rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        Self {
            median: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            min: sorted[0],
            max: sorted[count - 1],
            rounds,
            lower_bound: 2 * figures.filter(|figure| figure.lower_bound).count() >= count,
            ratio: None,
        }
    }

    /// Half the range, as a share of the median.
    pub fn spread(&self) -> Option<f64> {
        (self.rounds.len() > 1 && self.median > 0.0).then(|| (self.max - self.min) / 2.0 / self.median)
    }

    pub fn ratio_to(&self, base: &Self) -> Option<f64> {
        (self.median >= 0.0 && base.median > 0.0).then(|| self.median / base.median)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::{Metric, Unit};

    fn summary(rounds: &[(f64, bool)]) -> Summary {
        let figure = |&(value, lower_bound)| Figure { metric: Metric::new("", "", Unit::Count), value, lower_bound };
        Summary::of(rounds.iter().map(figure).collect::<Vec<_>>().iter())
    }

    #[test]
    fn one_odd_round_moves_neither_the_median_nor_its_mark() {
        let summary = summary(&[(10.0, false), (1.0, true), (11.0, false)]);
        assert_eq!((summary.median, summary.lower_bound, summary.spread()), (10.0, false, Some(0.5)));
    }

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(summary(&[(4.0, false), (1.0, false), (2.0, false), (9.0, false)]).median, 3.0);
    }

    #[test]
    fn one_round_has_no_spread_and_nothing_has_a_ratio_to_zero() {
        assert_eq!(summary(&[(1.0, false)]).spread(), None);
        assert_eq!(summary(&[(1.0, false)]).ratio_to(&summary(&[(0.0, false)])), None);
    }
}
