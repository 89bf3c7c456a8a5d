//! A service that answers in capitals, and a client that asks it.
//!
//! With `corecast serve` running: `cargo run --example request_reply [URL]`

use std::time::Duration;

use corecast::client::{Client, PublishError, RequestError, Subscription};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).unwrap_or("corecast://127.0.0.1".into());
    let service = Client::connect(&url).await?;
    let requests = service.subscribe("text.upper").await?;
    tokio::spawn(serve(service, requests));

    let client = Client::connect(&url).await?;
    for subject in ["text.upper", "text.lower"] {
        match client.request(subject, "Hello").timeout(Duration::from_secs(2)).await {
            Ok(answer) => println!("{subject}: {}", answer.payload().escape_ascii()),
            Err(RequestError::NoResponders) => println!("{subject}: nobody offers that"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

async fn serve(client: Client, mut requests: Subscription) -> Result<(), PublishError> {
    while let Some(request) = requests.next().await {
        if request.reply_to().is_some() {
            client.reply(&request, &request.payload().to_ascii_uppercase()).await?;
        }
    }
    Ok(())
}
