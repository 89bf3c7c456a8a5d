//! JetStream's message schedules. A schedule is a message whose headers have its stream make other messages, once or
//! again and again. It lasts for as long as it is the last message on its subject.
//!
//! This folder reads those headers, and starts and stops schedules. Making the messages is left to `firing`.

mod changes;
mod cron;
mod schedule;
mod times;

pub use changes::{Change, check, end, follow_up, is_last_on, put_off};
pub use schedule::Schedule;
pub use times::format_time;
