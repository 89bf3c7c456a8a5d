//! The commands that administer a running broker through its HTTP API. They hold no state; `api` sends their requests,
//! and `screen` prints the replies.

mod api;
pub mod backlogs;
pub mod backup;
pub mod cluster;
pub mod connections;
pub mod definitions;
mod listing;
pub mod password;
pub mod policy;
pub mod screen;
pub mod status;
pub mod stream;
pub mod user;
pub mod waiting;

const GUEST_ENDED: &str = "guest has ended: now that there is an administrator, clients on the broker's machine must \
                           log in too; put a user and its password in CORECAST_URL and CORECAST_HTTP_URL";
