//! The ledger owns the record of each job, from its publish to its last delivery, and checks the guarantees on that.

use crate::client::Message;
use crate::message::Disposition;

/// The subjects of the jobs. Those on `KEPT` are in a stream too, and only `TIMED` has an `ack_timeout`.
pub const LATER: &str = "jobs.later";
pub const FULL: &str = "jobs.full";
pub const KEPT: &str = "jobs.kept";
pub const KEYED: &str = "jobs.keyed";
pub const TIMED: &str = "jobs.timed";
/// The policy's `retry_delays`, in milliseconds.
pub const RETRY_DELAYS: [u64; 2] = [150, 900];
/// No worker finishes a job with this order key until all the other jobs are done.
pub const STUCK: u8 = u8::MAX;

/// The most that the clocks of the jobs' owner may show, in milliseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clocks {
    /// It is the simulator's own time, plus all that a restart or a new owner may have moved the broker's time on by.
    pub time: u64,
    pub wall: u64,
}

/// When a job may be delivered first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Due {
    #[default]
    Now,
    /// This is by [`Clocks::time`].
    After(u64),
    /// This is by [`Clocks::wall`].
    At(u64),
    /// It only cancels the job that has its schedule ID.
    Never,
}

/// What a publisher asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    pub subject: &'static str,
    /// Otherwise the workers' durable keeps it.
    pub is_queue: bool,
    pub due: Due,
    pub schedule_id: Option<u8>,
    pub key: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Required,
    /// It may have been due by the time that it was replaced or cancelled.
    Allowed,
    Forbidden,
}

#[derive(Debug)]
struct Job {
    order: Order,
    fate: Fate,
    /// Once the broker has answered, this says whether it has stored the job.
    answer: Option<bool>,
    has_been_due: bool,
    /// A later job with its key has been delivered before any worker had finished this one.
    is_overtaken: bool,
    is_acked: bool,
    deliveries: Vec<Delivery>,
}

#[derive(Debug)]
struct Delivery {
    message: u64,
    count: u32,
    at: u64,
    /// It has the disposition and its time, if a flush has confirmed that on the connection of the delivery. The worker
    /// has then had the job from the delivery until that time, unless it has timed out.
    confirmed: Option<(Disposition, u64)>,
}

/// It names a delivery by its job's number, and by its place among that job's deliveries.
#[derive(Clone, Copy)]
pub struct Ticket(usize, usize);

#[derive(Default)]
pub struct Ledger {
    jobs: Vec<Job>,
    clocks: Clocks,
}

impl Ledger {
    pub fn clocks(&self) -> Clocks {
        self.clocks
    }

    /// Call it with every reading of the wall clock that the owner has seen, since that clock may go back again.
    pub fn set_clocks(&mut self, clocks: Clocks) {
        self.clocks = clocks;
        for job in &mut self.jobs {
            job.has_been_due |= match job.order.due {
                Due::Now => true,
                Due::After(time) => time <= clocks.time,
                Due::At(wall) => wall <= clocks.wall,
                Due::Never => false,
            };
        }
    }

    /// Gives the job's number, with which its payload must start.
    pub fn add(&mut self, order: Order) -> u32 {
        let fate = if order.due == Due::Never { Fate::Forbidden } else { Fate::Required };
        let (answer, has_been_due, is_overtaken, is_acked, deliveries) = Default::default();
        self.jobs.push(Job { order, fate, answer, has_been_due, is_overtaken, is_acked, deliveries });
        self.jobs.len() as u32 - 1
    }

    pub fn on_answer(&mut self, number: u32, is_stored: bool) {
        let (earlier, job) = self.split_at(number as usize);
        job.answer = Some(is_stored);
        job.check();
        let Some(id) = job.order.schedule_id.filter(|_| is_stored) else { return };
        for replaced in earlier.iter_mut().filter(|it| it.order.schedule_id == Some(id) && it.fate == Fate::Required) {
            replaced.fate = if replaced.has_been_due { Fate::Allowed } else { Fate::Forbidden };
        }
    }

    pub fn on_delivery(&mut self, message: &Message) -> (Ticket, Order) {
        let number = u32::from_le_bytes(message.payload()[..4].try_into().unwrap()) as usize;
        let (id, at) = (message.id().expect("a backlog has kept the job"), self.clocks.time);
        let (earlier, job) = self.split_at(number);
        job.deliveries.push(Delivery { message: id, count: message.deliveries(), at, confirmed: None });
        job.check();
        // An acknowledgement counts whoever gives it, so a key may go on while the job's next worker is still busy.
        let line = |order: Order| order.key.map(|key| (order.subject, order.is_queue, key));
        for ahead in earlier.iter_mut().filter(|it| it.order.key.is_some() && line(it.order) == line(job.order)) {
            ahead.is_overtaken |= !ahead.is_acked;
            ahead.check();
        }
        (Ticket(number, job.deliveries.len() - 1), job.order)
    }

    pub fn on_ack(&mut self, Ticket(number, _): Ticket) {
        self.jobs[number].is_acked = true;
    }

    /// Notes a disposition, which was given at the time `at`, that a flush has confirmed on the delivery's connection.
    pub fn on_confirmed(&mut self, Ticket(number, delivery): Ticket, disposition: Disposition, at: u64) {
        self.jobs[number].deliveries[delivery].confirmed = Some((disposition, at));
        self.jobs[number].check();
    }

    /// Describes a job that still lacks its answer, or that must come and that no worker has finished.
    pub fn missing(&self, with_stuck: bool) -> Option<String> {
        let is_awaited = |job: &Job| job.fate == Fate::Required && (with_stuck || job.order.key != Some(STUCK));
        let is_missing = |job: &&Job| job.answer.is_none_or(|is_stored| is_stored && !job.is_acked && is_awaited(job));
        self.jobs.iter().find(is_missing).map(|job| format!("{job:?}"))
    }

    /// Counts the jobs that the stream must have once all have fired. None of those is ever replaced.
    pub fn count_kept(&self) -> u64 {
        self.jobs.iter().filter(|job| job.order.subject == KEPT && job.answer == Some(true)).count() as u64
    }

    fn split_at(&mut self, number: usize) -> (&mut [Job], &mut Job) {
        let (earlier, rest) = self.jobs.split_at_mut(number);
        (earlier, &mut rest[0])
    }
}

impl Job {
    /// Answers, deliveries and confirmations come in any order, so each of them has all that is known checked again.
    fn check(&self) {
        assert!(!self.is_overtaken || self.answer != Some(true), "a later job with its key has overtaken {self:?}");
        let Some(first) = self.deliveries.first() else { return };
        assert!(self.answer != Some(false), "a refused job has come: {self:?}");
        assert!(self.fate != Fate::Forbidden, "a cancellation, or a job that was called off, has come: {self:?}");
        assert!(self.has_been_due, "a job has fired early: {self:?}");
        assert!(self.deliveries.iter().all(|it| it.message == first.message), "a job has been stored twice: {self:?}");
        if self.order.subject != TIMED {
            (0..self.deliveries.len()).for_each(|index| self.check_deliveries_after(index));
        }
    }

    /// The counts say which deliveries are the later ones, since one on a broken connection may be seen out of turn.
    fn check_deliveries_after(&self, index: usize) {
        let Delivery { count, confirmed: Some((disposition, settled_at)), .. } = self.deliveries[index] else { return };
        let delay = match disposition {
            Disposition::Retry => Some(RETRY_DELAYS[(count as usize).min(RETRY_DELAYS.len()) - 1]),
            Disposition::RetryAfter(millis) => Some(u64::from(millis)),
            _ => None,
        };
        for (other, it) in self.deliveries.iter().enumerate() {
            if it.count > count || other != index && it.count == count && it.confirmed.is_some() {
                assert!(it.at >= settled_at, "two workers have had one job at once: {self:?}");
                let Some(delay) = delay else { panic!("a job has come again after its acknowledgement: {self:?}") };
                assert!(it.at >= settled_at + delay, "a retry has come early: {self:?}");
            }
        }
    }
}
