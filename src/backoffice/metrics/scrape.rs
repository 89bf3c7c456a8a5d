//! Builds and encodes one reply to Prometheus. The shards keep the figures, so there is no registry: each scrape is
//! built afresh.

use prometheus::TextEncoder;
use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};

pub type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Scrape(Vec<MetricFamily>);

impl Scrape {
    pub fn one(&mut self, name: &str, help: &str, value: f64) {
        self.several(name, help, [(Labels::new(), value)]);
    }

    /// Adds a metric with several series. It is a counter if its name ends in `_total`, and otherwise a gauge.
    pub fn several(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let metric = |(labels, value): (Labels, f64)| {
            let mut metric = Metric::from_label(labels.into_iter().map(label).collect());
            match kind {
                MetricType::COUNTER => metric.set_counter(with(|it: &mut Counter| it.set_value(value))),
                _ => metric.set_gauge(with(|it: &mut Gauge| it.set_value(value))),
            }
            metric
        };
        self.add(name, help, kind, series.into_iter().map(metric).collect());
    }

    /// Adds a histogram. `counts` is not cumulative: it has one count for each of `bounds`, and a last one for what is
    /// above them all.
    pub fn histogram(&mut self, name: &str, help: &str, bounds: &[f64], counts: &[u64], sum: f64) {
        let bucket = |(place, &bound): (usize, &f64)| {
            with(|it: &mut Bucket| {
                it.set_upper_bound(bound);
                it.set_cumulative_count(counts[..=place].iter().sum());
            })
        };
        let histogram = with(|it: &mut Histogram| {
            it.set_bucket(bounds.iter().enumerate().map(bucket).collect());
            it.set_sample_count(counts.iter().sum());
            it.set_sample_sum(sum);
        });
        self.add(name, help, MetricType::HISTOGRAM, vec![with(|it: &mut Metric| it.set_histogram(histogram))]);
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if !metrics.is_empty() {
            self.0.push(with(|it: &mut MetricFamily| {
                it.set_name(name.into());
                it.set_help(help.into());
                it.set_field_type(kind);
                it.set_metric(metrics);
            }));
        }
    }

    pub fn encode(&self) -> String {
        TextEncoder::new().encode_to_string(&self.0).expect("every family has a name and a series")
    }
}

fn label((name, value): (&str, String)) -> LabelPair {
    with(|it: &mut LabelPair| {
        it.set_name(name.into());
        it.set_value(value);
    })
}

fn with<T: Default>(fill: impl FnOnce(&mut T)) -> T {
    let mut made = T::default();
    fill(&mut made);
    made
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_escaped_buckets_add_up_and_an_empty_family_is_left_out() {
        let mut scrape = Scrape::default();
        scrape.several("a_total", "A.", [(vec![("name", "é\"\\\n".into())], 1e15)]);
        scrape.several("none", "None.", []);
        scrape.histogram("b", "B.", &[0.5, 1.0], &[1, 2, 4], 20.5);
        let expected = r#"# HELP a_total A.
# TYPE a_total counter
a_total{name="é\"\\\n"} 1000000000000000
# HELP b B.
# TYPE b histogram
b_bucket{le="0.5"} 1
b_bucket{le="1"} 3
b_bucket{le="+Inf"} 7
b_sum 20.5
b_count 7
"#;
        assert_eq!(scrape.encode(), expected);
    }
}
