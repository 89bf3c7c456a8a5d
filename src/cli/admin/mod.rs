//! The commands that use the HTTP API.

mod api;
mod columns;
pub mod definitions;
mod password;
pub mod policy;
pub mod user;

const GUEST_ENDED: &str = "guest has ended: now that there is an administrator, clients on the broker's machine must \
                           log in too; put a user and its password in CORECAST_URL and CORECAST_HTTP_URL";
