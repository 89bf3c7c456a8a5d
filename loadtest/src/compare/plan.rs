//! Reads the file that says what to compare. Its scenarios and servers are checked by the parent module.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Plan {
    row: Vec<Row>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    /// The name by which `--row` chooses it.
    pub name: String,
    pub title: String,
    /// A scenario and its options.
    pub run: String,
    /// The keys of the figures to show. The first decides how the row is charted.
    pub figures: Vec<String>,
    #[serde(default)]
    pub unpinned: bool,
    /// The servers to measure. The first is compared with each of the others.
    pub sides: Vec<Side>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Side {
    pub server: String,
    /// The node of the same cluster that the subscribers connect to. The default is `server`.
    pub subscriber_server: Option<String>,
    /// The side's label in the table and the chart. The default is the server's name.
    pub label: Option<String>,
    /// More options, for this side alone.
    #[serde(default)]
    pub with: String,
}

pub fn read(path: &Path) -> Result<Vec<Row>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read the plan {path:?}"))?;
    let plan: Plan = toml::from_str(&text).map_err(|error| {
        let line = 1 + text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&it| it == b'\n').count();
        anyhow!("{path:?}, line {line}: {}; correct the plan", error.message().replace('\n', " "))
    })?;
    Ok(plan.row)
}
