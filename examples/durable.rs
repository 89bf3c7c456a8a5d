//! A durable subscription collects orders while its subscriber is away, and each is handled once.
//!
//! With `corecast serve` running: `cargo run --example durable [URL]`

use corecast::client::Client;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).unwrap_or("corecast://127.0.0.1".into());
    let client = Client::connect(&url).await?;

    // The durable outlasts this subscription, this process and the broker's.
    drop(client.subscribe("example.orders").durable("example-billing").await?);

    for order in ["tea", "cake", "soup"] {
        let stored = client.publish("example.orders.new", order).persistent().await?;
        println!("{order} is on disk, for {} durable(s)", stored.backlogs);
    }

    let mut orders = client.subscribe("example.orders").durable("example-billing").await?;
    for _ in 0..3 {
        let order = orders.next().await.ok_or("the durable was deleted")?;
        println!("billing {}", order.payload().escape_ascii());
        // Only after the work: if this process dies first, the order comes again.
        orders.ack(&order);
    }
    client.flush().await?;

    // Otherwise it would go on collecting.
    client.delete_durable("example-billing").await?;
    Ok(client.close().await?)
}
