//! A feed of jobs, which are native queue messages that each have a header of their own. All are published before the
//! workers are timed, so each is encoded afresh.

use std::cell::{Ref, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use corecast::address::Subject;
use corecast::message::{Choices, Draft, Headers};
use corecast::wire::native::encode_store;
use humantime::format_duration;

use super::tally::{JobListener, Tally};
use super::{SUBSCRIPTION, Settings, Window};
use crate::check::{Checker, Stamp, Turns};
use crate::measure::Latencies;
use crate::net::{ClientId, Network, TICK};
use crate::protocol::{Backlog, Keeping, Native, Protocol, Request, Template};

/// How many publishes may wait for their acknowledgement, and how many go in one write.
const IN_FLIGHT: u64 = 16_384;
const BATCH: u64 = 512;
const PROBE_EVERY: Duration = Duration::from_millis(1);

pub struct JobFeed {
    /// What the server calls itself.
    pub product: String,
    network: Network<Native, JobListener>,
    settings: Settings,
    tally: Rc<RefCell<Tally>>,
    /// The publisher, and then the workers.
    seats: Vec<ClientId>,
    probe: Option<Probe>,
}

struct Probe {
    id: ClientId,
    template: Template,
    sent: u32,
    next: Instant,
}

impl JobFeed {
    /// Connects the publisher and the workers, which take nothing yet.
    pub fn new(queue: Backlog, lanes: u32, stuck_lane: Option<u32>, settings: Settings) -> Result<Self> {
        let count = 1 + queue.consumers as usize;
        let mut network = Network::new(&settings.target, count + 1, settings.timeout)?;
        let tally = Rc::new(RefCell::new(Tally {
            queue,
            turns: Turns::new(lanes, settings.size),
            stored: 0,
            lateness: Latencies::default(),
            receipts: vec![Vec::new(); count],
            stuck_lane,
            held: None,
        }));
        let mut seats = Vec::new();
        for seat in 0..count {
            let id = network.connect_saying(JobListener::Seat(seat, tally.clone()), Native::introduce)?;
            network.flush_and_wait(&[id])?;
            seats.push(id);
        }
        let product = settings.check_greeting(&network.heard)?;
        Ok(Self { product, network, settings, tally, seats, probe: None })
    }

    pub fn lateness(&self) -> Ref<'_, Latencies> {
        Ref::map(self.tally.borrow(), |tally| &tally.lateness)
    }

    /// Publishes `total` jobs, and returns once all are acknowledged. `job` gives a job's stamp from its number, and
    /// writes the value of its `header`. A job with an empty value has no header.
    pub fn fill(&mut self, total: u64, header: &str, mut job: impl FnMut(u64, &mut String) -> Stamp) -> Result<()> {
        let queue = self.tally.borrow().queue.clone();
        let (subject, choices) = (queue.subject(), Choices::default().with_persistent(queue.is_persistent()));
        let address = Subject::new(&subject).expect("the load generator's subjects are valid");
        let (mut payload, mut value, mut headers) = (vec![0; self.settings.size], String::new(), Headers::new());
        let (mut now, mut out) = (Instant::now(), Vec::new());
        let mut unanswered = Window::new(IN_FLIGHT, payload.len(), now);
        while unanswered.sent() < total || unanswered.in_flight() > 0 {
            let room = if self.network.is_blocked(self.seats[0]) { 0 } else { unanswered.room().min(BATCH) };
            let (count, floor) = (room.min(total - unanswered.sent()), self.tally.borrow().stored + 1);
            out.clear();
            for number in unanswered.sent()..unanswered.sent() + count {
                value.clear();
                headers.clear();
                payload[..Stamp::SIZE].copy_from_slice(&job(number, &mut value).to_bytes());
                if !value.is_empty() {
                    headers.append(header, &value)?;
                }
                let plain = Draft::new(address, &payload);
                let draft = Draft { choices: choices.with_queue(true), headers: headers.as_ref(), ..plain };
                encode_store(number + 1, floor, &draft, &mut out);
            }
            self.network.send(self.seats[0], &out)?;
            unanswered.add_sent(count, now);
            now = self.turn(if count == 0 { now + TICK } else { now })?;
            unanswered.set_arrived(self.tally.borrow().stored, now);
            self.check_progress(&unanswered, now, "been acknowledged")?;
        }
        Ok(())
    }

    /// Has the workers subscribe, and does not wait for the answers.
    pub fn consume(&mut self) -> Result<()> {
        let subscribe = Native::request(Request::Consume, &self.tally.borrow().queue).concat();
        self.seats[1..].iter().try_for_each(|&id| self.network.send(id, &subscribe))
    }

    /// Serves the connections until `end`.
    pub fn wait(&mut self, end: Instant) -> Result<()> {
        while self.turn(end)? < end {}
        Ok(())
    }

    /// Returns once `total` jobs have come in all. None need come before `start`.
    pub fn work(&mut self, total: u64, start: Instant, progress: impl Fn(f64)) -> Result<()> {
        let (mut now, mut awaited) = (Instant::now(), Window::new(total, self.settings.size, start));
        awaited.add_sent(total, start);
        loop {
            let received = self.tally.borrow().turns.received();
            ensure!(received <= total, "more messages came than were published");
            awaited.set_arrived(received, now);
            if received == total {
                return Ok(());
            }
            self.check_progress(&awaited, now, "arrived")?;
            progress(received as f64 / total as f64);
            now = self.turn(now + TICK)?;
        }
    }

    /// Acknowledges the message of the stuck lane, and its later ones as they come.
    pub fn release(&mut self) -> Result<()> {
        let mut tally = self.tally.borrow_mut();
        if let (Some(lane), Some((seat, receipt))) = (tally.stuck_lane.take(), tally.held.take()) {
            tally.turns.set_held(lane, false);
            tally.receipts[seat].extend(receipt);
        }
        drop(tally);
        self.acknowledge()
    }

    /// Reads all that the server still sends, and makes sure that just `total` jobs have come.
    pub fn finish(&mut self, total: u64) -> Result<()> {
        self.network.flush_and_wait(&self.seats)?;
        self.work(total, Instant::now(), |_| {})
    }

    /// Runs `drive` while one more client sends a message to itself each millisecond, and returns their round trips.
    pub fn probed(&mut self, drive: impl FnOnce(&mut Self) -> Result<()>) -> Result<Latencies> {
        let subject = format!("probe.{}", self.tally.borrow().queue.name);
        let id = self.network.connect(JobListener::Probe(Checker::from_start(0..1, Stamp::SIZE)))?;
        self.network.say(id, |out| Native::subscribe(SUBSCRIPTION, &subject, out))?;
        self.network.flush_and_wait(&[id])?;
        let template = Native::publish(&subject, Stamp::SIZE);
        self.probe = Some(Probe { id, template, sent: 0, next: Instant::now() });
        drive(self)?;

        let sent = self.probe.take().map_or(0, |probe| u64::from(probe.sent));
        self.network.flush_and_wait(&[id])?;
        let is_whole = matches!(self.network.listener(id), JobListener::Probe(checker) if checker.received() == sent);
        ensure!(is_whole, "messages were lost: the probe's last one did not come back");
        self.network.close(id);
        let empty = self.network.heard.latencies.sibling();
        Ok(std::mem::replace(&mut self.network.heard.latencies, empty))
    }

    fn turn(&mut self, mut deadline: Instant) -> Result<Instant> {
        if let Some(probe) = &mut self.probe {
            let now = Instant::now();
            if now >= probe.next {
                let stamp = Stamp { lane: 0, sequence: probe.sent, time: self.network.heard.latencies.time(now) };
                probe.template.frame[probe.template.payload_at..].copy_from_slice(&stamp.to_bytes());
                self.network.send(probe.id, &probe.template.frame)?;
                (probe.sent, probe.next) = (probe.sent + 1, now + PROBE_EVERY);
            }
            deadline = deadline.min(probe.next);
        }
        let now = self.network.turn(deadline)?;
        self.acknowledge()?;
        Ok(now)
    }

    fn acknowledge(&mut self) -> Result<()> {
        let mut tally = self.tally.borrow_mut();
        tally.turns.end_turn();
        for (receipts, &id) in tally.receipts.iter_mut().zip(&self.seats).filter(|(it, _)| !it.is_empty()) {
            self.network.say(id, |out| Native::acknowledge(receipts, out))?;
        }
        Ok(())
    }

    fn check_progress(&self, window: &Window, now: Instant, what: &str) -> Result<()> {
        ensure!(
            !window.is_stalled(now, self.settings.timeout),
            "messages were lost or the server stalled: {} of {} had not {what} after {}; see its log",
            window.in_flight(),
            window.sent(),
            format_duration(self.settings.timeout),
        );
        Ok(())
    }
}
