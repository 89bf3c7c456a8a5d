//! Publishes to subjects and to a channel, and receives what matches.
//!
//! With `corecast serve` running: `cargo run --example publish_subscribe [URL]`

use corecast::address::Channel;
use corecast::client::{Client, Headers};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).unwrap_or("corecast://127.0.0.1".into());
    let client = Client::connect(&url).await?;

    let quotes = client.subscribe("quotes.*.ACME").await?;
    let news = client.subscribe_channels("news").await?;

    let mut headers = Headers::new();
    headers.append("Currency", "EUR")?;
    client.publish("quotes.nyse.ACME", "101.5").await?;
    client.publish("quotes.nyse.OTHER", "7.25").await?;
    client.publish("quotes.xetra.ACME", "93.1").headers(&headers).await?;
    client.publish("news".parse::<Channel>()?, "ACME ships anvils").await?;
    client.flush().await?;

    for mut subscription in [quotes, news] {
        // The stream now gives what is on its way, and ends.
        subscription.unsubscribe();
        while let Some(message) = subscription.next().await {
            println!("{}: {} {:?}", message.address(), message.payload().escape_ascii(), message.headers());
        }
    }
    Ok(client.close().await?)
}
