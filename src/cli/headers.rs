//! Parses the `--header` flag. The client library checks the names and the values.

use anyhow::Context;

use crate::address::quote;
use crate::client::Headers;

#[derive(clap::Args)]
pub struct HeaderFlags {
    /// A header to send; may be repeated
    #[arg(long = "header", value_name = "NAME:VALUE")]
    headers: Vec<String>,
}

impl HeaderFlags {
    pub fn parse(&self) -> anyhow::Result<Headers> {
        let mut headers = Headers::new();
        for header in &self.headers {
            let no_colon = || format!("header {} has no colon; write --header NAME:VALUE", quote(header.as_bytes()));
            let (name, value) = header.split_once(':').with_context(no_colon)?;
            headers.append(name, value.trim_ascii_start())?;
        }
        Ok(headers)
    }
}
