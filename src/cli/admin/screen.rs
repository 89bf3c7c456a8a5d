//! Prints the API's replies as tables or JSON. Clients choose much of their text, so all of it passes [`escape_unsafe`]
//! on its way out. Each command chooses its own columns.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use crate::cli::output::ignore_broken_pipe;

/// A longer cell does not widen its column, so that one odd name leaves the other rows readable.
const WIDEST: usize = 48;

/// A heading, and how an item fills the cell beneath it.
pub enum Column {
    Left(&'static str, fn(&Value) -> String),
    Right(&'static str, fn(&Value) -> String),
}

/// Replaces what could steer a terminal, end a line, or turn the direction of the text around.
fn escape_unsafe(line: &str, escape: fn(char) -> String) -> String {
    line.chars().fold(String::new(), |mut escaped, it| {
        let is_layout =
            matches!(it, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if it.is_control() || is_layout {
            escaped.push_str(&escape(it))
        } else {
            escaped.push(it)
        }
        escaped
    })
}

pub fn plain(line: &str) -> String {
    escape_unsafe(line, |it| it.escape_default().to_string())
}

/// Formats JSON that is safe on a terminal, and that reads back as the same value.
pub fn json(value: &Value) -> String {
    escape_unsafe(&value.to_string(), |it| format!("\\u{:04x}", u32::from(it)))
}

pub fn print(lines: impl IntoIterator<Item = String>) -> Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    let written = lines.into_iter().try_for_each(|line| writeln!(out, "{}", plain(&line)));
    ignore_broken_pipe(written.and_then(|()| out.flush()))
}

/// Prints items as a table, or as one JSON object a line.
pub fn print_items(columns: &[Column], items: &[Value], as_json: bool) -> Result<()> {
    if as_json { print(items.iter().map(json)) } else { print(table(columns, items)) }
}

pub fn table(columns: &[Column], items: &[Value]) -> Vec<String> {
    let mut lines = vec![String::new(); items.len() + 1];
    for column in columns {
        let (Column::Left(heading, fill) | Column::Right(heading, fill)) = column;
        let cells = Vec::from_iter([heading.to_string()].into_iter().chain(items.iter().map(|it| plain(&fill(it)))));
        let width = cells.iter().map(|cell| cell.width()).filter(|&width| width <= WIDEST).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(cells) {
            let gap = " ".repeat(width.saturating_sub(cell.width()));
            line.extend(if let Column::Left(..) = column { [&cell, &gap, "  "] } else { [&gap, &cell, "  "] });
        }
    }
    lines.iter().map(|line| line.trim_end().into()).collect()
}

/// Formats a string or a number as it is, and an empty value as a dash.
pub fn cell(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::String(_) | Value::Null => "-".into(),
        other => other.to_string(),
    }
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(0.0)
}

pub fn bytes(value: &Value) -> String {
    ByteSize(number(value) as u64).to_string()
}

pub fn rate(value: &Value) -> String {
    match number(value) {
        rate if rate > 0.0 && rate < 10.0 => format!("{rate:.1}"),
        rate => format!("{rate:.0}"),
    }
}

/// Formats milliseconds since 1970 as a time in UTC, and anything else as a dash.
pub fn moment(value: &Value) -> String {
    // RFC 3339 has no way to write a later year.
    const YEAR_10_000: u64 = 253_402_300_800_000;
    let time = value.as_u64().filter(|&at| at < YEAR_10_000).map(|at| UNIX_EPOCH + Duration::from_millis(at));
    time.map_or("-".into(), |time| humantime::format_rfc3339_seconds(time).to_string())
}

/// Formats a duration in its two largest units.
pub fn span(seconds: f64) -> String {
    match seconds as u64 {
        all @ ..60 => format!("{all}s"),
        all @ ..3600 => format!("{}m{:02}s", all / 60, all % 60),
        all @ ..86_400 => format!("{}h{:02}m", all / 3600, all / 60 % 60),
        all => format!("{}d{:02}h", all / 86_400, all / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let columns = [Column::Left("NAME", |it| cell(&it[0])), Column::Right("N", |it| cell(&it[1]))];
        let items = [json!(["帳單", 10]), json!(["\n\u{1b}", null]), json!(["x".repeat(49), 2])];
        let long = format!("{}   2", "x".repeat(49));
        assert_eq!(table(&columns, &items), ["NAME       N", "帳單      10", r"\n\u{1b}   -", &long]);
    }

    #[test]
    fn a_span_has_its_two_largest_units() {
        assert_eq!([-1.0, 59.9, 60.0, 3725.0, 90_000.0].map(span), ["0s", "59s", "1m00s", "1h02m", "1d01h"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nothing_printed_can_steer_a_terminal_and_json_reads_back(text in "[\\x00-\\xa0\u{2028}\u{202e}😀]{0,12}") {
            let (value, is_wild) = (json!({ &text: text }), |it: char| it.is_control() || "\u{2028}\u{202e}".contains(it));
            prop_assert!(!plain(&text).contains(is_wild) && !json(&value).contains(is_wild));
            prop_assert_eq!(serde_json::from_str::<Value>(&plain(&json(&value))).unwrap(), value);
        }
    }
}
