//! Fetches and prints one of the API's lists, with the flags that all such commands share. Each command chooses its
//! route and its columns.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::ValueEnum;
use hyper::Method;
use serde::Deserialize;
use serde_json::Value;

use super::api::Api;
use super::screen::{self, Column};
use crate::backoffice::Page;
use crate::cli::connection::note;

#[derive(clap::Args)]
pub struct Listing {
    #[command(flatten)]
    flags: ListFlags,
    #[command(flatten)]
    api: Api,
}

#[derive(clap::Args)]
pub struct ListFlags {
    /// Only those that hold this text, in any case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// The most to print
    #[arg(long, value_name = "N", default_value = "50")]
    limit: NonZeroUsize,
    /// Print a JSON object for each
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Reply {
    items: Vec<Value>,
    total: usize,
}

/// Builds a path from a route and those of its parameters that have values.
pub fn path(route: &str, parameters: &[(&str, Option<String>)]) -> String {
    let given = parameters.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
    format!("{route}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish())
}

/// Returns a flag's value as the API spells it.
pub fn word(choice: impl ValueEnum) -> Option<String> {
    choice.to_possible_value().map(|value| value.get_name().replace('-', "_"))
}

impl Listing {
    pub fn print(&self, route: &str, parameters: &[(&str, Option<String>)], columns: &[Column]) -> Result<()> {
        self.flags.print(&self.api, route, parameters, columns)
    }
}

impl ListFlags {
    pub fn print(
        &self,
        api: &Api,
        route: &str,
        parameters: &[(&str, Option<String>)],
        columns: &[Column],
    ) -> Result<()> {
        let mut all = Vec::new();
        let total = loop {
            let page = [
                ("search", self.search.clone()),
                ("offset", Some(all.len().to_string())),
                ("limit", Some(Page::MAX_LIMIT.min(self.limit.get() - all.len()).to_string())),
            ];
            let path = path(route, &[parameters, &page].concat());
            let Reply { items, total } = api.ask(Method::GET, &path, Vec::new())?;
            let is_last = items.is_empty() || all.len() + items.len() >= total.min(self.limit.get());
            all.extend(items);
            if is_last {
                break total;
            }
        };
        screen::print_items(columns, &all, self.json)?;
        if total > all.len() {
            note(format_args!("showing {} of {total}; raise --limit, or narrow the list with --search", all.len()));
        }
        Ok(())
    }
}
