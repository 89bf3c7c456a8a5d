//! Three workers share jobs: each job goes to one member of the group.
//!
//! With `corecast serve` running: `cargo run --example worker_group [URL]`

use corecast::client::{Client, Options, Subscription};
use tokio::sync::watch;
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).unwrap_or("corecast://127.0.0.1".into());
    let (stop, stopped) = watch::channel(());
    let mut workers = JoinSet::new();
    for name in ["ann", "bob", "cy"] {
        let client = Options::new().name(name).connect(&url).await?;
        let jobs = client.subscribe("jobs.resize").group("resizers").await?;
        workers.spawn(work(name, jobs, stopped.clone()));
    }

    let client = Client::connect(&url).await?;
    for photo in 1..=9 {
        client.publish("jobs.resize", &format!("photo-{photo}.jpg")).await?;
    }
    client.close().await?;

    stop.send(())?;
    workers.join_all().await;
    Ok(())
}

async fn work(name: &str, mut jobs: Subscription, mut stopped: watch::Receiver<()>) {
    loop {
        tokio::select! {
            job = jobs.next() => match job {
                Some(job) => println!("{name} resizes {}", job.payload().escape_ascii()),
                None => return,
            },
            // Leaving this way, rather than by dropping the subscription, loses no job that was on its way.
            Ok(()) = stopped.changed() => jobs.unsubscribe(),
        }
    }
}
