//! A tap copies some of the messages that pass an owner. It is no subscriber, so it takes nothing and answers nothing.

use std::mem;
use std::time::Duration;

use crate::address::Filter;
use crate::broker::Broker;
use crate::message::{Held, Parcel};
use crate::time::Time;

const MAX_TAPS: usize = 8;
const MAX_MESSAGES: usize = 100;
const MAX_BYTES: usize = 1024 * 1024;
/// How long one lasts without being emptied.
const LIFE: Duration = Duration::from_secs(10);

pub struct Tap {
    id: u64,
    filter: Filter,
    ends: Time,
    catch: Catch,
    bytes: usize,
}

#[derive(Default)]
pub struct Catch {
    pub messages: Vec<(Time, Held)>,
    /// It was full, and let messages pass unseen.
    pub is_partial: bool,
    /// The tap has been made just now.
    pub is_new: bool,
}

impl Broker {
    /// Gives what a tap has caught, and makes it if it is not there. The one that has waited longest makes room.
    pub fn empty_tap(&mut self, id: u64, filter: Filter) -> Catch {
        let old = self.taps.iter().position(|tap| tap.id == id).map(|place| self.taps.remove(place));
        if self.taps.len() == MAX_TAPS {
            self.taps.remove(0);
        }
        let catch = old.filter(|tap| tap.filter == filter).map(|mut tap| mem::take(&mut tap.catch));
        self.taps.push(Tap { id, filter, ends: self.now + LIFE, catch: Catch::default(), bytes: 0 });
        catch.unwrap_or(Catch { is_new: true, ..Catch::default() })
    }

    pub(super) fn feed_taps(&mut self, parcel: &Parcel<'_>) {
        let address = parcel.message.address();
        for tap in self.taps.iter_mut().filter(|tap| !tap.catch.is_partial) {
            if !tap.filter.matches(address) || self.audiences.is_private(address) {
                continue;
            }
            tap.catch.is_partial = tap.catch.messages.len() == MAX_MESSAGES || tap.bytes > MAX_BYTES;
            if !tap.catch.is_partial {
                tap.bytes += parcel.size();
                tap.catch.messages.push((self.now, parcel.hold()));
            }
        }
    }

    #[inline]
    pub(super) fn end_taps(&mut self) {
        self.taps.retain(|tap| self.now < tap.ends);
    }
}
