//! Sums up the rounds of one scenario as a table or as JSON, and those of many as Markdown and as a chart. Measuring is
//! left to `scenario`.

mod chart;
mod comparison;
mod number;
mod summary;
mod table;

pub use chart::chart;
pub use comparison::{Comparison, markdown};
pub use number::show;
use serde::{Serialize, Serializer};
use summary::Summary;

use crate::args::Scenario;
use crate::measure::{Measurement, Metric, Sample};
use crate::server::Server;

#[derive(Serialize)]
pub struct Report<'a> {
    settings: &'a Scenario,
    servers: Vec<Column>,
}

/// All that is known of one server.
#[derive(Serialize)]
struct Column {
    url: String,
    product: String,
    pid: Option<i32>,
    #[serde(serialize_with = "by_key")]
    figures: Vec<(Metric, Summary)>,
    /// The broker's footprint over time, for each round.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    timelines: Vec<Vec<Sample>>,
}

impl<'a> Report<'a> {
    /// Takes each server with its measurement from every round.
    pub fn new(settings: &'a Scenario, results: impl IntoIterator<Item = (Server, Vec<Measurement>)>) -> Self {
        let column = |(server, rounds): (Server, _)| {
            Column::new(server.url.to_string(), server.process.map(|process| process.pid()), rounds)
        };
        Self::compare(settings, results.into_iter().map(column).collect())
    }

    fn compare(settings: &'a Scenario, mut servers: Vec<Column>) -> Self {
        if let Some((last, others)) = servers.split_last_mut() {
            for (metric, summary) in others.iter_mut().flat_map(|column| &mut column.figures) {
                summary.ratio = last.summary(*metric).and_then(|base| summary.ratio_to(base));
            }
        }
        Self { settings, servers }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }
}

impl Column {
    fn new(url: String, pid: Option<i32>, rounds: Vec<Measurement>) -> Self {
        let all = || rounds.iter().flat_map(|round| &round.figures);
        let summarise = |metric| (metric, Summary::of(all().filter(|figure| figure.metric == metric)));
        Self {
            url,
            pid,
            product: rounds[0].product.clone(),
            figures: rounds[0].figures.iter().map(|figure| summarise(figure.metric)).collect(),
            timelines: rounds.into_iter().map(|round| round.timeline).filter(|samples| !samples.is_empty()).collect(),
        }
    }

    fn summary(&self, wanted: Metric) -> Option<&Summary> {
        self.figures.iter().find(|(metric, _)| *metric == wanted).map(|(_, summary)| summary)
    }
}

fn by_key<S: Serializer>(figures: &[(Metric, Summary)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(figures.iter().map(|(metric, summary)| (metric.key, summary)))
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::{Value, json};

    use super::*;
    use crate::measure::{Figure, Unit};

    const RATE: Metric = Metric::new("rate", "deliveries", Unit::PerSecond);

    fn report(settings: &Scenario) -> Report<'_> {
        let column = |url: &str, lower_bound, rates: [f64; 3]| {
            let figures = |value| vec![Figure { metric: RATE, value, lower_bound }];
            let round = |rate| Measurement { product: url.to_uppercase(), figures: figures(rate), timeline: vec![] };
            Column::new(url.into(), Some(1), rates.map(round).into())
        };
        Report::compare(settings, vec![column("a", true, [6.6e6, 5.4e6, 6e6]), column("b", false, [2e6; 3])])
    }

    #[test]
    fn the_table_shows_medians_spread_bounds_and_the_ratio_to_the_last_server() {
        let table = report(&Scenario::parse_from(["", "fan-out", "--rounds", "3"])).to_table();
        let rows: Vec<_> = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert!(rows[0].starts_with("fan-out: 100 subscribers"), "{table}");
        assert!(rows.contains(&"deliveries ≥ 6.00 M/s ±10% ≥ 3.00× 2.00 M/s ±0%".into()), "{table}");
        assert!(table.contains("≥ marks a lower bound"), "{table}");
    }

    #[test]
    fn json_has_the_settings_and_every_round() {
        let json: Value = serde_json::from_str(&report(&Scenario::parse_from(["", "fan-out"])).to_json()).unwrap();
        assert_eq!((&json["settings"]["scenario"], &json["settings"]["size"]), (&json!("fan-out"), &json!(128)));
        assert_eq!(
            json["servers"][0]["figures"]["rate"],
            json!({
                "median": 6e6, "min": 5.4e6, "max": 6.6e6, "rounds": [6.6e6, 5.4e6, 6e6],
                "lower_bound": true, "ratio": 3.0,
            }),
        );
    }
}
