//! The rows of a plan, as a Markdown table.

use anyhow::{Context, Result};

use super::Column;
use super::summary::Summary;
use super::table::{ratio, value};
use crate::measure::{Measurement, Metric};

/// One scenario, in which the first side is compared with each of the others.
pub struct Comparison {
    pub(super) title: String,
    pub(super) metrics: Vec<Metric>,
    /// The results of the sides, each with its label in place of a URL.
    pub(super) sides: Vec<Column>,
}

impl Comparison {
    /// Sums up the rounds of each side. There must be at least one side.
    pub fn new(title: &str, keys: &[String], sides: impl Iterator<Item = (String, Vec<Measurement>)>) -> Result<Self> {
        let sides: Vec<_> = sides.map(|(label, rounds)| Column::new(label, None, rounds)).collect();
        let known = || sides[0].figures.iter().map(|&(metric, _)| metric);
        let metric = |key: &String| {
            known().find(|metric| metric.key == key).with_context(|| {
                let keys: Vec<_> = known().map(|metric| metric.key).collect();
                format!("there is no figure {key:?}; choose from {}", keys.join(", "))
            })
        };
        Ok(Self { title: title.into(), metrics: keys.iter().map(metric).collect::<Result<_>>()?, sides })
    }
}

pub fn markdown(comparisons: &[Comparison]) -> String {
    let mut text = "| scenario | figure | of | median | against | median | ratio |\n".to_owned();
    text += "| --- | --- | --- | ---: | --- | ---: | ---: |\n";
    for Comparison { title, metrics, sides } in comparisons {
        let (mut title, first) = (escape(title), &sides[0]);
        for &metric in metrics {
            let Some(own) = first.summary(metric) else { continue };
            let shown = |summary: &Summary| Vec::from_iter(value(summary, metric.unit).split_whitespace()).join(" ");
            let against = |side: &Column| {
                let other = side.summary(metric)?;
                Some([escape(&side.url), shown(other), ratio(own, Some(other)).unwrap_or_default()])
            };
            let mut others: Vec<_> = sides[1..].iter().filter_map(against).collect();
            others.resize(others.len().max(1), Default::default());
            // What a line shares with the one above is left blank.
            let mut start = [metric.label.to_owned(), escape(&first.url), shown(own)];
            for other in others {
                let (title, start) = (std::mem::take(&mut title), std::mem::take(&mut start));
                text += &format!("| {title} | {} | {} |\n", start.join(" | "), other.join(" | "));
            }
        }
    }
    text
}

fn escape(label: &str) -> String {
    let escape = |letter: char| match letter {
        '\\' | '|' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '&' | '~' | '$' => format!("\\{letter}"),
        _ if letter.is_control() => " ".into(),
        _ => letter.into(),
    };
    label.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::Unit;
    use crate::report::chart;

    fn comparison(title: &str, key: &str) -> Result<Comparison> {
        let round = |rate| {
            let mut measurement = Measurement::default();
            measurement.add(Metric::new("rate", "deliveries", Unit::PerSecond), rate);
            measurement
        };
        let sides = [("a", [5.4e6, 6e6, 6.6e6]), ("b", [2e6; 3]), (title, [12e6; 3])];
        Comparison::new(title, &[key.into()], sides.map(|(it, rates)| (it.into(), rates.map(round).into())).into_iter())
    }

    #[test]
    fn the_first_side_is_compared_with_each_of_the_others() {
        let table = markdown(&[comparison("c", "rate").unwrap()]);
        let lines: Vec<_> = table.lines().skip(2).collect();
        assert_eq!(lines[0], "| c | deliveries | a | 6.00 M/s ±10% | b | 2.00 M/s ±0% | 3.00× |");
        assert_eq!(lines[1..], ["|  |  |  |  | c | 12.0 M/s ±0% | 0.50× |"]);
    }

    #[test]
    fn a_label_stays_text_in_the_table_and_the_chart() {
        let comparisons = [comparison("<b>|&\n", "rate").unwrap()];
        assert_eq!(markdown(&comparisons).matches(r"| \<b\>\|\&  |").count(), 2);
        assert_eq!(chart(&comparisons).matches(">&lt;b&gt;|&amp; <").count(), 2);
    }

    #[test]
    fn an_unknown_figure_is_refused_with_the_known_ones() {
        assert!(comparison("c", "speed").err().unwrap().to_string().ends_with("choose from rate"));
    }
}
