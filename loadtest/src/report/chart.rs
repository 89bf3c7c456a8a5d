//! The rows of a plan as an SVG chart: bars for rates, and lines for latency by percentile.

use std::fmt::Write;

use super::Comparison;
use super::number::show;
use super::table::ratio;
use crate::measure::{Metric, Unit};

const WIDTH: f64 = 860.0;
const MARGIN: f64 = 24.0;
/// Where the bars start, and the length of a row's longest.
const BARS_LEFT: f64 = 410.0;
const BARS_WIDTH: f64 = 270.0;
const BAR_PITCH: f64 = 19.0;
const PLOT_LEFT: f64 = 90.0;
const PLOT_WIDTH: f64 = 560.0;
const PLOT_HEIGHT: f64 = 190.0;
/// The colours of the sides. They differ for colour-blind readers too, and show on both backgrounds.
const COLOURS: [&str; 6] = ["#2f81f7", "#8b949e", "#e08a00", "#1a9e77", "#cc79a7", "#56b4e9"];

/// The chart brings its own background, since a page's theme need not be the browser's.
const STYLE: &str = "svg{--back:#fff;--ink:#1f2328;--dim:#59636e;--rule:#d8dee4}\
    @media(prefers-color-scheme:dark){svg{--back:#0d1117;--ink:#e6edf3;--dim:#9da7b3;--rule:#30363d}}\
    text{font:13px system-ui,sans-serif;fill:var(--ink)}.head{font-size:16px;font-weight:600}.bold{font-weight:600}\
    .dim{fill:var(--dim)}.end{text-anchor:end}.middle{text-anchor:middle}\
    .card{fill:var(--back);stroke:var(--rule)}.rule{stroke:var(--rule)}.range{stroke:var(--ink)}";

#[derive(Default)]
struct Canvas {
    body: String,
    /// How far down the drawing has got.
    y: f64,
    /// The labels seen so far. A label's index picks its colour, so that it keeps that throughout.
    labels: Vec<String>,
}

pub fn chart(comparisons: &[Comparison]) -> String {
    let mut canvas = Canvas::default();
    let leading = |is_wanted: fn(&Metric) -> bool| {
        comparisons.iter().filter(move |comparison| comparison.metrics.first().is_some_and(is_wanted))
    };
    for (index, comparison) in leading(|metric| metric.unit == Unit::PerSecond).enumerate() {
        if index == 0 {
            canvas.heading("Messages a second", "longer is better; each group has its own scale");
        }
        canvas.bars(comparison);
    }
    leading(is_percentile).for_each(|comparison| canvas.percentiles(comparison));
    canvas.text(
        MARGIN,
        canvas.y + 26.0,
        "dim",
        "Medians; thin lines span all rounds. A ratio is first bar to last. ≥: the load generator was the limit.",
    );

    let (body, height) = (canvas.body, canvas.y + 44.0);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
         role=\"img\">\n<title>Throughput and latency</title>\n<style>{STYLE}</style>\n\
         <rect class=\"card\" x=\".5\" y=\".5\" width=\"{}\" height=\"{}\" rx=\"8\"/>\n{body}</svg>\n",
        WIDTH - 1.0,
        height - 1.0,
    )
}

fn is_percentile(metric: &Metric) -> bool {
    metric.key.starts_with("latency_p")
}

impl Canvas {
    fn heading(&mut self, title: &str, note: &str) {
        self.y += 36.0;
        self.text(MARGIN, self.y, "head", title);
        self.text(WIDTH - MARGIN, self.y, "dim end", note);
        self.y += 12.0;
    }

    fn bars(&mut self, Comparison { title, metrics, sides }: &Comparison) {
        let bars: Vec<_> = sides.iter().filter_map(|side| Some((&side.url, side.summary(metrics[0])?))).collect();
        let most = bars.iter().map(|(_, summary)| summary.max).fold(1.0, f64::max);
        let x = |value: f64| BARS_LEFT + value / most * BARS_WIDTH;
        self.line("rule", (MARGIN, self.y), (WIDTH - MARGIN, self.y));
        self.y += 7.0;
        self.text(MARGIN, self.y + 14.0, "", title);
        if let [(_, first), .., (_, last)] = bars[..] {
            self.text(WIDTH - MARGIN, self.y + 14.0, "bold end", &ratio(first, Some(last)).unwrap_or_default());
        }
        for (label, summary) in bars {
            let (y, colour, width) = (self.y + 3.0, self.colour(label), (x(summary.median) - BARS_LEFT).max(1.0));
            let _ = writeln!(
                self.body,
                r#"<rect x="{BARS_LEFT}" y="{y}" width="{width:.1}" height="13" rx="2" fill="{colour}"/>"#
            );
            self.line("range", (x(summary.min), y + 6.5), (x(summary.max), y + 6.5));
            self.text(BARS_LEFT - 8.0, y + 11.0, "dim end", label);
            let bound = if summary.lower_bound { "≥ " } else { "" };
            self.text(x(summary.max) + 7.0, y + 11.0, "", &format!("{bound}{}", show(summary.median, Unit::PerSecond)));
            self.y += BAR_PITCH;
        }
        self.y += 7.0;
    }

    fn percentiles(&mut self, Comparison { title, sides, .. }: &Comparison) {
        self.heading(title, "lower is better; logarithmic scale");
        let metrics: Vec<_> = sides[0].figures.iter().map(|&(metric, _)| metric).filter(is_percentile).collect();
        let all = || sides.iter().flat_map(|side| metrics.iter().filter_map(|&metric| side.summary(metric)));
        let decade = |nanoseconds: f64| nanoseconds.max(1.0).log10();
        let low = all().map(|summary| decade(summary.min)).fold(f64::MAX, f64::min).floor();
        let high = all().map(|summary| decade(summary.max)).fold(low + 1.0, f64::max).ceil();
        let (top, bottom) = (self.y + 12.0, self.y + 12.0 + PLOT_HEIGHT);
        let y = |value: f64| bottom - (decade(value) - low) / (high - low) * PLOT_HEIGHT;
        let x = |index: usize| PLOT_LEFT + (index as f64 + 0.5) / metrics.len() as f64 * PLOT_WIDTH;

        for value in (low as i32..=high as i32).map(|power| 10f64.powi(power)) {
            self.line("rule", (PLOT_LEFT, y(value)), (PLOT_LEFT + PLOT_WIDTH, y(value)));
            let label = show(value, Unit::Nanoseconds).replace(".00 ", " ").replace(".0 ", " ");
            self.text(PLOT_LEFT - 8.0, y(value) + 4.0, "dim end", &label);
        }
        for (index, metric) in metrics.iter().enumerate() {
            self.text(x(index), bottom + 20.0, "dim middle", metric.label.trim_start_matches("latency "));
        }
        for (side, place) in sides.iter().zip(0..) {
            // Each side is nudged aside, so that the ranges do not hide each other.
            let nudge = 7.0 * (f64::from(place) - (sides.len() - 1) as f64 / 2.0);
            let (colour, mut points) = (self.colour(&side.url), String::new());
            for (index, summary) in metrics.iter().enumerate().filter_map(|(at, &it)| Some((at, side.summary(it)?))) {
                let x = x(index) + nudge;
                self.line("range", (x, y(summary.min)), (x, y(summary.max)));
                self.dot(x, y(summary.median), colour);
                let _ = write!(points, "{x:.1},{:.1} ", y(summary.median));
            }
            let _ =
                writeln!(self.body, r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#);
            let (x, y) = (PLOT_LEFT + PLOT_WIDTH + 28.0, top + 10.0 + 22.0 * f64::from(place));
            self.dot(x, y - 4.0, colour);
            self.text(x + 12.0, y, "", &side.url);
        }
        self.y = bottom + 26.0;
    }

    fn colour(&mut self, label: &str) -> &'static str {
        let index = self.labels.iter().position(|known| known == label).unwrap_or(self.labels.len());
        if index == self.labels.len() {
            self.labels.push(label.into());
        }
        COLOURS[index % COLOURS.len()]
    }

    fn text(&mut self, x: f64, y: f64, class: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ");
        let _ = writeln!(self.body, r#"<text class="{class}" x="{x:.1}" y="{y:.1}">{text}</text>"#);
    }

    fn line(&mut self, class: &str, (x1, y1): (f64, f64), (x2, y2): (f64, f64)) {
        let _ = writeln!(self.body, r#"<path class="{class}" d="M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}"/>"#);
    }

    fn dot(&mut self, x: f64, y: f64, colour: &str) {
        let _ = writeln!(self.body, r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"/>"#);
    }
}
