//! This scenario owns the check that one connection's plain messages reach each subscriber in the order sent.
//!
//! Publishers spread their messages over families that different shards own. The clients speak NATS, whose text shows
//! the order on a connection across all of its subscriptions.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use fastrand::Rng;

use super::calm::CalmRun;
use super::publisher::Stamp;
use crate::protocol::Protocol;

const FAMILIES: usize = 16;
const STEPS: usize = 1200;

/// It says what a subscriber must have got by the end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Due {
    All,
    FirstFamily,
    /// The members of the group must have got each message once between them.
    GroupShare,
    /// It subscribes and unsubscribes throughout, so only the order of what it gets is known.
    Unknown,
}

struct Publisher {
    wire: usize,
    number: u8,
    serial: u32,
    family: usize,
    /// It changes to another family after one in this many messages.
    odds: u8,
}

struct Subscriber {
    wire: usize,
    due: Due,
    /// The families that it has a subscription to, if it changes them.
    families: BTreeSet<usize>,
}

fn connect(run: &mut CalmRun, commands: &str) -> usize {
    let wire = run.server.accept(run.now, Protocol::Nats, &mut run.wires, &mut run.rng);
    write!(run.wires[wire].to_broker, "CONNECT {{\"verbose\":false}}\r\n{commands}").unwrap();
    wire
}

impl Publisher {
    /// Sends a message, and gives its stamp and its family.
    fn publish(&mut self, run: &mut CalmRun) -> (Stamp, usize) {
        if run.rng.u8(..self.odds) == 0 {
            self.family = run.rng.usize(..FAMILIES);
        }
        self.serial += 1;
        // A large message is shared between shards and a small one is copied, so each is held in its own way.
        let padding = if run.rng.u8(..) == 0 { 70_000 } else { run.rng.usize(..40) };
        let payload = format!("= {} {} {}", self.number, self.serial, "x".repeat(padding));
        let (out, subject) = (&mut run.wires[self.wire].to_broker, run.rng.u8(..4));
        write!(out, "PUB f{}.s{subject} {}\r\n{payload}\r\n", self.family, payload.len()).unwrap();
        // A ping waits for what is under way, so the publisher starts anew without sequence numbers.
        if run.rng.u8(..64) == 0 {
            out.extend(b"PING\r\n");
        }
        ((self.number, self.serial), self.family)
    }
}

impl Subscriber {
    fn toggle_a_family(&mut self, run: &mut CalmRun) {
        // Few families are used, so that the connection often goes from one owner to several and back.
        let (family, out) = (run.rng.usize(..3), &mut run.wires[self.wire].to_broker);
        match self.families.remove(&family) {
            true => write!(out, "UNSUB {family}\r\n").unwrap(),
            false => {
                self.families.insert(family);
                write!(out, "SUB f{family}.* {family}\r\n").unwrap();
            }
        }
    }

    /// Gives the stamps of all that it has got, after checking that each publisher's are in order.
    fn received(&self, run: &CalmRun) -> Vec<Stamp> {
        let (text, mut latest) = (str::from_utf8(&run.wires[self.wire].to_client).unwrap(), BTreeMap::new());
        assert!(!text.contains("-ERR"), "the broker has reported an error");
        let stamps = text.lines().filter_map(|line| line.strip_prefix("= ")).map(|payload| {
            let mut words = payload.split(' ');
            let stamp: Stamp = (words.next().unwrap().parse().unwrap(), words.next().unwrap().parse().unwrap());
            let earlier = latest.insert(stamp.0, stamp.1);
            assert!(earlier < Some(stamp.1), "the plain message {stamp:?} was overtaken by {earlier:?}");
            stamp
        });
        stamps.collect()
    }
}

/// Panics if a message is reordered, lost or repeated, or if anything is left once the clients have gone.
pub fn run(seed: u64) -> u64 {
    let mut rng = Rng::with_seed(seed);
    let mut run = CalmRun::new(rng.usize(2..=4), rng);
    let each_family = String::from_iter((0..FAMILIES).map(|family| format!("SUB f{family}.* {family}\r\n")));
    let mut subscribers = [
        ("SUB *.* 1\r\n", Due::All),
        (&each_family, Due::All),
        ("SUB f0.* 1\r\n", Due::FirstFamily),
        ("SUB f0.> 1\r\n", Due::FirstFamily),
        ("SUB *.* workers 1\r\n", Due::GroupShare),
        ("SUB *.* workers 1\r\n", Due::GroupShare),
        ("", Due::Unknown),
        ("", Due::Unknown),
    ]
    .map(|(commands, due)| Subscriber { wire: connect(&mut run, commands), due, families: BTreeSet::new() });
    let mut publishers = [(0, 1), (1, 3), (2, 40)].map(|(number, odds)| Publisher {
        wire: connect(&mut run, ""),
        number,
        serial: 0,
        family: 0,
        odds,
    });
    run.run_until_idle();

    let (mut sent, pace) = (BTreeMap::new(), run.rng.choice([4, 16, 64]).unwrap());
    for _ in 0..STEPS {
        if run.rng.u8(..pace) == 0 {
            let publisher = run.rng.choice(&mut publishers).unwrap();
            sent.extend((0..run.rng.u8(1..6)).map(|_| publisher.publish(&mut run)));
        }
        for subscriber in subscribers.iter_mut().filter(|it| it.due == Due::Unknown) {
            if run.rng.u8(..50) == 0 {
                subscriber.toggle_a_family(&mut run);
            }
        }
        run.step();
    }
    // The messages of a publisher that has gone must still be released.
    run.wires[publishers[0].wire].is_hung_up = true;
    run.run_until_idle();
    check(&sent, &subscribers.each_ref().map(|it| (it.due, it.received(&run))));
    run.check_nothing_leaks();
    run.rng.get_seed()
}

/// `sent` has the family of each message.
fn check(sent: &BTreeMap<Stamp, usize>, received: &[(Due, Vec<Stamp>)]) {
    let of = |due| received.iter().filter(move |it| it.0 == due).map(|(_, stamps)| stamps);
    let sorted = |mut stamps: Vec<Stamp>| {
        stamps.sort_unstable();
        stamps
    };
    let all = Vec::from_iter(sent.keys().copied());
    assert!(of(Due::All).all(|stamps| sorted(stamps.clone()) == all), "a subscriber lacks a message");
    assert!(sorted(of(Due::GroupShare).flatten().copied().collect()) == all, "the group lacks or repeats a message");

    let in_family = Vec::from_iter(all.iter().copied().filter(|stamp| sent[stamp] == 0));
    let first = of(Due::FirstFamily).next().unwrap();
    assert!(sorted(first.clone()) == in_family, "a subscriber of one family lacks a message");
    assert!(of(Due::FirstFamily).all(|stamps| stamps == first), "two subscribers see one family in different orders");
}
