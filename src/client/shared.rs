//! Shares the engine between the application's tasks and the driver. It owns the lock, and wakes the tasks that wait.

use std::hash::Hash;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use tokio::sync::{Notify, oneshot};

use super::engine::{Engine, Fault, Notice};
use super::event::EventLog;
use super::{Durable, Message, RequestError, StoreError, Stored, SubscribeError, SubscriptionId};

/// The state that a client's handles and its driver share.
pub(super) struct Shared {
    state: Mutex<State>,
    /// Tells the driver that the engine wants something new of it.
    pub work: Notify,
}

pub(super) struct State {
    pub engine: Engine,
    pub events: EventLog,
    pub event_readers: WaitList,
    /// The tasks that wait for room in the send buffer.
    pub publishers: WaitList,
    pub readers: HashMap<SubscriptionId, Waker>,
    pub subscribes: Promises<SubscriptionId, Result<(), SubscribeError>>,
    pub flushes: Promises<u32, Result<(), Fault>>,
    pub requests: Promises<u64, Result<Message, RequestError>>,
    pub receipts: Promises<u64, Result<Stored, StoreError>>,
    pub admin_requests: Promises<u32, Result<Vec<Durable>, RequestError>>,
    /// The latest fault that any flush has reported.
    pub reported: u64,
}

impl Shared {
    pub fn new(engine: Engine) -> Self {
        let state = State {
            engine,
            events: EventLog::default(),
            event_readers: WaitList::default(),
            publishers: WaitList::default(),
            readers: HashMap::default(),
            subscribes: Promises(HashMap::default()),
            flushes: Promises(HashMap::default()),
            requests: Promises(HashMap::default()),
            receipts: Promises(HashMap::default()),
            admin_requests: Promises(HashMap::default()),
            reported: 0,
        };
        Self { state: Mutex::new(state), work: Notify::new() }
    }

    /// Locks the state without waking anyone afterwards. Use [`Shared::update`] for a change that a task may wait for.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        // Poisoning is ignored, because destructors lock too and must not turn one panic into an abort.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the engine for the application, and wakes whoever that concerns.
    #[inline]
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let demands = |engine: &Engine| (engine.has_output(), engine.wants_input(), engine.is_closed());
        let mut state = self.lock();
        let before = demands(&state.engine);
        let result = change(&mut state);
        state.wake_tasks();
        if demands(&state.engine) != before {
            drop(state);
            self.work.notify_one();
        }
        result
    }

    /// Makes the change once the send buffer has room.
    #[inline]
    pub fn poll_room<T>(
        &self,
        waiter: &mut Waiter,
        context: &Context<'_>,
        send: impl FnOnce(&mut State) -> T,
    ) -> Poll<T> {
        self.update(|state| {
            if state.engine.has_room() {
                return Poll::Ready(send(state));
            }
            state.publishers.add(waiter, context);
            Poll::Pending
        })
    }

    /// Changes the engine for the driver, which needs no waking.
    pub fn drive<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state.engine);
        state.wake_tasks();
        result
    }
}

impl State {
    #[inline]
    fn wake_tasks(&mut self) {
        while let Some(notice) = self.engine.next_notice() {
            self.pass_on(notice);
        }
        if !self.publishers.wakers.is_empty() && self.engine.has_room() {
            self.publishers.wake_all();
        }
    }

    fn pass_on(&mut self, notice: Notice) {
        match notice {
            Notice::Event(event) => {
                self.events.push(event);
                self.event_readers.wake_all();
            }
            Notice::Readable(id) => self.readers.remove(&id).into_iter().for_each(Waker::wake),
            Notice::Subscribed(id, outcome) => self.subscribes.keep(id, outcome),
            Notice::Flushed(token, outcome) => self.flushes.keep(token, outcome),
            Notice::Answered(number, outcome) => self.requests.keep(number, outcome),
            Notice::Stored(sequence, outcome) => self.receipts.keep(sequence, outcome),
            Notice::Done(token, outcome) => self.admin_requests.keep(token, outcome),
        }
    }
}

/// The results that tasks wait for, by key. The engine gives each in the end, at the latest when it closes.
pub(super) struct Promises<K, T>(HashMap<K, oneshot::Sender<T>>);

impl<K: Eq + Hash, T> Promises<K, T> {
    pub fn make(&mut self, key: K) -> Promise<T> {
        let (sender, receiver) = oneshot::channel();
        self.0.insert(key, sender);
        Promise(receiver)
    }

    pub fn withdraw(&mut self, key: K) {
        self.0.remove(&key);
    }

    fn keep(&mut self, key: K, outcome: T) {
        if let Some(sender) = self.0.remove(&key) {
            // The task may have stopped waiting.
            let _ = sender.send(outcome);
        }
    }
}

#[derive(Debug)]
pub(super) struct Promise<T>(oneshot::Receiver<T>);

impl<T> Future for Promise<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0).poll(context).map(|kept| kept.expect("a promise is withdrawn only by its own task"))
    }
}

/// Tasks that wait for one condition.
#[derive(Default)]
pub(super) struct WaitList {
    wakers: HashMap<u64, Waker>,
    last_key: u64,
}

/// A task's place in a [`WaitList`], once it has had to wait.
#[derive(Debug, Default)]
pub(super) struct Waiter(Option<u64>);

impl Waiter {
    #[inline]
    pub fn has_waited(&self) -> bool {
        self.0.is_some()
    }
}

impl WaitList {
    pub fn add(&mut self, waiter: &mut Waiter, context: &Context<'_>) {
        let key = *waiter.0.get_or_insert_with(|| {
            self.last_key += 1;
            self.last_key
        });
        self.wakers.insert(key, context.waker().clone());
    }

    pub fn remove(&mut self, waiter: &Waiter) {
        if let Some(key) = waiter.0 {
            self.wakers.remove(&key);
        }
    }

    fn wake_all(&mut self) {
        self.wakers.drain().for_each(|(_, waker)| waker.wake());
    }
}
