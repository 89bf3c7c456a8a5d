//! What operators are shown of how a client has come, both while it is connected and after it has gone.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::protocol::Protocol;
use crate::time::Time;
use crate::transport::Carrier;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Origin {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub carrier: Carrier,
    pub connected_at: Time,
}
