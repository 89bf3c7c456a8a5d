//! Prints a list that the API has given.

use std::io::{self, Write};

use serde_json::Value;

/// As a table, or as a JSON object a line.
pub fn print<const N: usize>(
    items: &[Value],
    json: bool,
    heading: [&str; N],
    row: impl Fn(&Value) -> [String; N],
) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    if json {
        return items.iter().try_for_each(|item| writeln!(out, "{item}")).and_then(|()| out.flush());
    }
    let rows = Vec::from_iter([heading.map(String::from)].into_iter().chain(items.iter().map(row)));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for (last, cells) in rows.iter().filter_map(|row| row.split_last()) {
        cells.iter().zip(widths).try_for_each(|(cell, width)| write!(out, "{cell:width$}  "))?;
        writeln!(out, "{last}")?;
    }
    out.flush()
}
