//! A tap copies some of the messages that pass an owner. It is no subscriber, so it takes nothing and answers nothing.

use std::mem;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::address::Filter;
use crate::message::{MessageRef, SharedMessage};
use crate::time::Time;

const MAX_TAPS: usize = 8;
const MAX_MESSAGES: usize = 100;
const MAX_BYTES: usize = 1024 * 1024;
/// How long a tap lasts without being emptied.
const LIFE: Duration = Duration::from_secs(10);

struct Tap {
    id: u64,
    filter: Filter,
    ends: Time,
    catch: Catch,
    bytes: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Catch {
    pub messages: Vec<(Time, SharedMessage)>,
    /// It was full, and let messages pass unseen.
    pub is_partial: bool,
    /// The tap has been made just now.
    pub is_new: bool,
}

#[derive(Default)]
pub struct Taps(Vec<Tap>);

impl Taps {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives what a tap has caught, and makes it if it is not there. The one that has waited longest makes room.
    pub fn empty(&mut self, now: Time, id: u64, filter: Filter) -> Catch {
        let old = self.0.iter().position(|tap| tap.id == id).map(|place| self.0.remove(place));
        if self.0.len() == MAX_TAPS {
            self.0.remove(0);
        }
        let catch = old.filter(|tap| tap.filter == filter).map(|mut tap| mem::take(&mut tap.catch));
        self.0.push(Tap { id, filter, ends: now + LIFE, catch: Catch::default(), bytes: 0 });
        catch.unwrap_or(Catch { is_new: true, ..Catch::default() })
    }

    #[cold]
    pub fn copy(&mut self, now: Time, message: &MessageRef<'_>) {
        let address = message.address();
        for tap in self.0.iter_mut().filter(|tap| !tap.catch.is_partial) {
            if !tap.filter.matches(address) {
                continue;
            }
            tap.catch.is_partial = tap.catch.messages.len() == MAX_MESSAGES || tap.bytes > MAX_BYTES;
            if !tap.catch.is_partial {
                tap.bytes += message.size();
                tap.catch.messages.push((now, message.share()));
            }
        }
    }

    #[inline]
    pub fn expire(&mut self, now: Time) {
        self.0.retain(|tap| now < tap.ends);
    }
}
