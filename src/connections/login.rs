//! Who a connection is, and whether it may publish a message.
//!
//! Anyone who is given a message may answer to its reply address, although that is in another user's inbox.

use std::hash::BuildHasher;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};

use super::meter::{Charge, Meter};
use crate::access::{Admission, ConnectionPermit, Hint, LoginError, User};
use crate::address::{Address, Subject};
use crate::catalog::Forbidden;
use crate::message::{Message, schedule};
use crate::routing::inbox_of;

/// A connection may answer at least this many of the last reply addresses that it was given, and at most twice as many.
const REMEMBERED: usize = 28_000;

/// Until it has logged in, a connection is a user with no name and no rights.
#[derive(Default)]
pub struct Login {
    pub user: Arc<User>,
    /// The virtual host that the connection has opened, if its protocol has those.
    pub virtual_host: Option<Arc<str>>,
    /// A web page may have made the connection, so it cannot be guest.
    pub bars_guest: bool,
    pub check: PasswordCheck,
    /// A refusal has been logged. Only the first is, since a client can cause one with every message.
    pub has_logged_refusal: bool,
    /// The connection may have exclusive queues, which must be deleted when it closes.
    pub owns_queues: bool,
    hint: Hint,
    inboxes: Option<Box<Inboxes>>,
    _permit: Option<ConnectionPermit>,
}

/// How far the authenticator is with the connection's password.
#[derive(Default)]
pub enum PasswordCheck {
    #[default]
    None,
    Pending,
    Done(Box<Result<Admission, LoginError>>),
}

struct Inboxes {
    /// The connection's own inboxes, each with the count of its subscriptions there.
    own: HashMap<Box<[u8]>, usize>,
    /// Hashes of the reply addresses that it has been given, in a newer and an older set.
    asked: [HashSet<u64>; 2],
    hasher: RandomState,
    memory: Charge,
}

impl Inboxes {
    fn was_asked(&self, address: Address<'_>) -> bool {
        self.asked.iter().any(|set| set.contains(&self.hasher.hash_one(address)))
    }
}

impl Login {
    pub fn new(user: Arc<User>, permit: Option<ConnectionPermit>) -> Self {
        Self { user, _permit: permit, ..Self::default() }
    }

    pub(super) fn set_user(&mut self, user: Arc<User>) {
        (self.user, self.hint) = (user, Hint::default());
    }

    /// Whether a message is plainly allowed. If not, [`Login::check_publish`] decides.
    #[inline(always)]
    pub fn allows_quickly(&mut self, message: Message<'_>) -> bool {
        self.user.write.allows(message.address(), &mut self.hint) && message.reply().is_none()
    }

    pub fn check_publish(&mut self, message: Message<'_>) -> Result<(), Box<Forbidden>> {
        let (Self { user, hint, inboxes, .. }, address, choices) = (&mut *self, message.address(), message.choices());
        let was_asked = |address| inboxes.as_ref().is_some_and(|it| it.was_asked(address));
        // The right to answer is no right to have something stored.
        let is_scheduled = || message.headers().fields().any(|(name, _)| schedule::is_header(name));
        let is_answer = || was_asked(address) && !choices.is_queue() && !choices.is_latest() && !is_scheduled();
        if !user.write.allows(address, hint) && !is_answer() {
            let subject = matches!(address, Address::Subject(_)).then(|| address.as_bytes());
            let why = format!("it may write {}", user.write.summary_for(subject));
            return Err(Forbidden::new(user, "publish to", address, &why));
        }
        // Without this check a publisher could have any inbox written to, by itself or by a responder.
        message.reply().filter(|reply| reply.inbox().is_some()).map_or(Ok(()), |inbox| self.check_answer_to(inbox))
    }

    /// Succeeds if the connection listens on this inbox, or may write to the subject itself.
    pub fn check_answer_to(&self, reply: Subject<'_>) -> Result<(), Box<Forbidden>> {
        let is_known =
            |it: &Inboxes| reply.inbox().is_some_and(|word| it.own.contains_key(word)) || it.was_asked(reply.into());
        if self.inboxes.as_deref().is_some_and(is_known) || self.user.write.allows(reply.into(), &mut Hint::default()) {
            return Ok(());
        }
        Err(Forbidden::new(
            &self.user,
            "ask for an answer on",
            reply,
            "subscribe to that inbox on this connection first",
        ))
    }

    /// Counts a subscription to an inbox that has started, or one that has ended.
    pub(super) fn count_listener(&mut self, word: &[u8], has_started: bool, meter: &Rc<Meter>) {
        let own = &mut self.inboxes(meter).own;
        let (word, count) = own.remove_entry(word).unwrap_or_else(|| (word.into(), 0));
        let count = if has_started { count + 1 } else { count - 1 };
        own.extend((count > 0).then_some((word, count)));
    }

    /// Lets the connection answer a message that it is given.
    pub(super) fn note_reply(&mut self, reply: Subject<'_>, meter: &Rc<Meter>) {
        let reply = Address::from(reply);
        if inbox_of(reply).is_none() || self.user.write.allows(reply, &mut Hint::default()) {
            return;
        }
        let Inboxes { asked: [newer, older], hasher, memory, .. } = self.inboxes(meter);
        if newer.len() == REMEMBERED {
            mem::swap(newer, older);
            newer.clear();
        }
        newer.insert(hasher.hash_one(reply));
        memory.set(10 * (newer.capacity() + older.capacity()));
    }

    /// What it counts for against the memory budget.
    pub(super) fn held_bytes(&self) -> usize {
        self.inboxes.as_ref().map_or(0, |inboxes| inboxes.memory.bytes())
    }

    fn inboxes(&mut self, meter: &Rc<Meter>) -> &mut Inboxes {
        self.inboxes.get_or_insert_with(|| {
            let (own, asked, hasher) = Default::default();
            Box::new(Inboxes { own, asked, hasher, memory: meter.charge() })
        })
    }
}
