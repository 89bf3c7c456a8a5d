//! What the server has acknowledged and delivered of a feed of jobs, as all its connections hear it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use corecast::time::Timestamp;

use crate::check::{Checker, Stamp, Turns};
use crate::measure::Latencies;
use crate::net::Listener;
use crate::protocol::{Backlog, Event, Keeping, Native};

/// The counts of one feed of jobs. A job's stamp has the time when it is due by the system's clock, which is what the
/// server goes by.
pub struct Tally {
    pub queue: Backlog,
    pub turns: Turns,
    pub stored: u64,
    /// How long after their times the jobs have come.
    pub lateness: Latencies,
    /// What each connection has yet to acknowledge.
    pub receipts: Vec<Vec<u8>>,
    /// The lane whose message is not acknowledged when it comes.
    pub stuck_lane: Option<u32>,
    /// The connection that has that message, and the receipt for it.
    pub held: Option<(usize, Vec<u8>)>,
}

impl Tally {
    fn listen(&mut self, seat: usize, input: &mut &[u8]) -> Result<()> {
        let (now, receipts) = (Timestamp::now().0, &mut self.receipts[seat]);
        loop {
            let earlier = receipts.len();
            match Native::take_event(input, &self.queue, receipts)? {
                None => return Ok(()),
                Some(Event::Stored { first, count }) => {
                    let expected = self.stored + 1;
                    ensure!(first == expected, "acknowledgement number {first} came when {expected} was next");
                    self.stored += count;
                }
                Some(Event::Delivery(payload)) => {
                    let Stamp { lane, time, .. } = self.turns.check(payload)?;
                    ensure!(now >= time, "a message came {:?} before it was due", Duration::from_nanos(time - now));
                    if time != Stamp::UNTIMED {
                        self.lateness.record(time, now);
                    }
                    if self.stuck_lane == Some(lane) {
                        self.turns.set_held(lane, true);
                        self.held = Some((seat, receipts.split_off(earlier)));
                    }
                }
                Some(Event::Answer { .. } | Event::Located { .. }) => {}
            }
        }
    }
}

pub enum JobListener {
    /// The publisher or a worker, with its place in [`Tally::receipts`].
    Seat(usize, Rc<RefCell<Tally>>),
    /// A client that has nothing to do with the jobs, and times its own messages.
    Probe(Checker),
}

impl Listener<Native> for JobListener {
    fn listen(&mut self, now: u64, input: &mut &[u8], latencies: &mut Latencies, out: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::Seat(seat, tally) => tally.borrow_mut().listen(*seat, input),
            Self::Probe(checker) => Listener::<Native>::listen(checker, now, input, latencies, out),
        }
    }
}
