//! A quote board that joins late, reads slowly, and still shows current prices.
//!
//! With `corecast serve` running: `cargo run --example quote_board [URL]`

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Duration;

use corecast::client::{Client, Message, Options};
use tokio::time::sleep;

const SYMBOLS: [&str; 4] = ["ACME", "BOLT", "CRUX", "DYNE"];
const TICKS: u32 = 1000;

/// Publishes a quote for every symbol. A real one has more fields, for which the padding stands.
async fn quote(feed: &Client, tick: u32) -> Result<(), Box<dyn Error>> {
    for (symbol, base) in SYMBOLS.into_iter().zip([100.0, 20.0, 55.0, 7.0]) {
        let price = base + f64::from(tick) / 100.0;
        feed.publish(&format!("board.{symbol}"), &format!("{price:<1000.2}")).latest().await?;
    }
    Ok(feed.flush().await?)
}

fn entry(quote: &Message) -> (String, String) {
    (quote.address().to_string(), String::from_utf8_lossy(quote.payload()).trim_end().into())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).unwrap_or("corecast://127.0.0.1".into());
    let feed = Client::connect(&url).await?;
    quote(&feed, 0).await?;

    // With a small buffer, unread quotes wait in the broker, where newer ones replace them.
    let screen = Options::new().receive_buffer(4096).connect(&url).await?;
    let mut quotes = screen.subscribe("board").last_values().await?;
    let mut board = BTreeMap::new();
    while let Some(quote) = quotes.next_last_value().await {
        board.extend([entry(&quote)]);
    }
    println!("on joining: {board:?}");

    let trade = async {
        for tick in 1..=TICKS {
            quote(&feed, tick).await?;
            sleep(Duration::from_millis(1)).await;
        }
        // It waits behind the final quotes.
        feed.publish("board.close", "").qos(9).await?;
        Ok::<_, Box<dyn Error>>(feed.flush().await?)
    };
    let watch = async {
        let mut drawn = 0;
        while let Some(quote) = quotes.next().await.filter(|quote| quote.choices().is_latest()) {
            board.extend([entry(&quote)]);
            drawn += 1;
            if drawn % 100 == 0 {
                println!("trading:    {board:?}");
            }
            // The slow link.
            sleep(Duration::from_millis(5)).await;
        }
        Ok(drawn)
    };
    let ((), drawn) = tokio::try_join!(trade, watch)?;
    println!("at the end: {board:?}");
    println!("drew {drawn} of {} quotes, and missed {}", TICKS as usize * SYMBOLS.len(), quotes.missed());

    feed.forget("board").await?;
    Ok(feed.close().await?)
}
