//! The client, which publishes, subscribes and makes requests on tokio.
//!
//! ```no_run
//! use corecast::client::Client;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::connect("corecast://127.0.0.1:7400").await?;
//! let mut quotes = client.subscribe("quotes").await?;
//!
//! client.publish("quotes.ACME", "101.5").await?;
//!
//! while let Some(quote) = quotes.next().await {
//!     println!("{}: {}", quote.address(), quote.payload().escape_ascii());
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A [`Client`] batches what it sends, reconnects, and subscribes again by itself. [`Client::flush`] says whether
//! messages arrived, and [`Client::events`] tells of all that happens in the background.

mod driver;
#[doc(hidden)]
pub mod engine;
mod error;
mod event;
pub mod files;
mod forget;
mod handle;
mod message;
mod options;
mod persistent;
mod protection;
mod publish;
mod replay;
mod request;
mod scheduling;
mod server_url;
mod shared;
mod subscription;
pub(crate) mod tls;
#[doc(hidden)]
pub mod udp;
mod websocket;

pub use error::{
    Closed, ConnectError, Disconnect, FlushError, PublishError, Refused, RequestError, StoreError, SubscribeError,
};
pub use event::{Event, Events};
pub use forget::Forget;
pub use handle::Client;
pub use message::Message;
pub use options::Options;
pub use persistent::{Persistent, Receipt, Stored};
#[doc(hidden)]
pub use protection::pack;
pub use protection::{KeyError, KeyId, Keys, OpenError, Opened, Unopened};
pub use publish::{IntoAddress, Publish};
#[doc(hidden)]
pub use replay::stamp;
pub use replay::{Replay, ReplayError, StreamMessage, StreamReader};
pub use request::Request;
pub use server_url::UrlError;
pub use subscription::{Durable, Subscribe, Subscription, SubscriptionId};

pub use crate::message::{Choices, ConnectionId, HeaderError, Headers, HeadersRef, Level, LevelError};
pub use crate::transport::pem::TlsError;
pub use crate::transport::pin::{Fingerprint, FingerprintError};
pub use crate::wire::native::{CloseReason, ErrorCode};
