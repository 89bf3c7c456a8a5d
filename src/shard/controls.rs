//! Lets other threads reach the shards. They send a closure, which the shard runs between two turns.

use std::pin::Pin;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Instant;

use quinn_proto::ServerConfig;
use tokio::sync::oneshot;

use super::event_loop::EventLoop;
use super::stats::ShardStats;
use super::tenures::Tenures;
use super::waker::Waker;
use super::{StartError, UdpPort};
use crate::access::Authenticator;
use crate::broker::Admin;
use crate::broker::{Broker, Operator};
use crate::catalog::CONTROLLER;
use crate::catalog::{Request, Response, Tuning};
use crate::placement::ShardId;
use crate::session::Io;
use crate::session::Sessions;
use crate::time::{Clock, Reading, Time};
use crate::transport::tls::Tls;

type Task = Box<dyn FnOnce(&mut EventLoop) + Send>;

/// A shard's end of the [`Controls`], from which it takes the tasks that other threads send.
pub struct ControlReceiver {
    shard: ShardId,
    tasks: Receiver<Task>,
    controls: Controls,
    authenticator: Authenticator,
}

impl ControlReceiver {
    pub fn receive(&self, event_loop: &mut EventLoop) {
        self.tasks.try_iter().for_each(|task| task(event_loop));
    }

    /// Passes the turn's logins to the authenticator, whose answers come as tasks.
    pub fn send_login_requests(&self, broker: &mut Broker) {
        for (id, request) in broker.take_logins() {
            let (shard, controls) = (self.shard, self.controls.clone());
            self.authenticator.submit(request, move |admission| {
                controls.send(shard, move |it| it.sessions().broker.on_login(id, admission));
            });
        }
    }
}

#[derive(Clone)]
pub struct Controls {
    tasks: Arc<[Sender<Task>]>,
    wakers: Arc<[Waker]>,
    /// The shards' clock, which each tenure in a cluster sets anew. The reading changes only with that or when the
    /// system's clock is set, so that one time always gives one timestamp.
    clock: Arc<Mutex<(Clock, Reading)>>,
    /// Only a cluster has these.
    pub(super) tenures: Option<Tenures>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the broker is stopping, or has lost touch with its cluster; see whether the request took effect, and try again"
)]
pub struct Stopped;

/// The result of a task that has been sent already. A shard runs its tasks in the order in which they were sent.
pub struct Pending<T>(oneshot::Receiver<T>);

impl<T> Future for Pending<T> {
    type Output = Result<T, Stopped>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map_err(|_| Stopped)
    }
}

impl Controls {
    pub(super) fn new(
        wakers: &Arc<[Waker]>,
        clock: Clock,
        authenticator: &Authenticator,
        tenures: Option<Tenures>,
    ) -> (Self, Vec<ControlReceiver>) {
        let (senders, receivers): (Vec<_>, Vec<_>) = wakers.iter().map(|_| mpsc::channel()).unzip();
        let controls = Self {
            tasks: senders.into(),
            wakers: wakers.clone(),
            clock: Arc::new((clock, clock.read()).into()),
            tenures,
        };
        let end = |(shard, tasks)| ControlReceiver {
            shard,
            tasks,
            controls: controls.clone(),
            authenticator: authenticator.clone(),
        };
        let ends = controls.shards().zip(receivers).map(end).collect();
        (controls, ends)
    }

    fn clock(&self) -> MutexGuard<'_, (Clock, Reading)> {
        self.clock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn set_clock(&self, clock: Clock) {
        *self.clock() = (clock, clock.read());
    }

    pub fn now(&self) -> Time {
        self.clock().0.time(Instant::now())
    }

    /// Gives the time when the shards started, or in a cluster last began to serve.
    pub fn started_at(&self) -> Time {
        self.clock().0.started_at()
    }

    /// Returns the relation between the shards' time and the system's clock.
    pub fn reading(&self) -> Reading {
        let (clock, known) = &mut *self.clock();
        let new = clock.read();
        if known.disagrees_with(new) {
            *known = new;
        }
        *known
    }

    pub fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.tasks.len()).map(|index| ShardId(index as u8))
    }

    pub(super) fn send(&self, shard: ShardId, task: impl FnOnce(&mut EventLoop) + Send + 'static) {
        if self.tasks[shard.index()].send(Box::new(task)).is_ok() {
            self.wakers[shard.index()].wake();
        }
    }

    pub(super) fn enter<T: Send + 'static, F: FnOnce(&mut EventLoop) -> T + Send + 'static>(
        &self,
        shard: ShardId,
        task: F,
    ) -> Pending<T> {
        let (sender, result) = oneshot::channel();
        self.send(shard, move |it| _ = sender.send(task(it)));
        Pending(result)
    }

    /// Runs `task` on a shard's thread, and gives its result. The shard does nothing else meanwhile, so keep it short.
    pub fn run<T: Send + 'static>(
        &self,
        shard: ShardId,
        task: impl FnOnce(&mut Sessions) -> T + Send + 'static,
    ) -> Pending<T> {
        self.enter(shard, |it| task(it.sessions()))
    }

    /// Runs `task` on a partition's owner. It fails if that is not on this node.
    pub fn run_on_owner<T: Send + 'static>(
        &self,
        partition: ShardId,
        task: impl FnOnce(&mut Sessions) -> T + Send + 'static,
    ) -> Pending<T> {
        let ((sender, result), shard) = (oneshot::channel(), ShardId((partition.index() % self.tasks.len()) as u8));
        self.send(shard, move |it| _ = it.owner(partition).map(|owner| sender.send(task(owner))));
        Pending(result)
    }

    pub fn stats(&self, shard: ShardId) -> Pending<ShardStats> {
        self.enter(shard, |it| it.stats())
    }

    /// Has `start` begin an operator's request on the controller's shard, and gives its response.
    pub fn request(&self, start: impl FnOnce(Admin<'_>, Operator) + Send + 'static) -> Pending<Response> {
        let (sender, response) = oneshot::channel();
        let operator = Box::new(move |response| _ = sender.send(response));
        self.send(CONTROLLER, move |it| start(it.sessions().admin(), operator));
        Pending(response)
    }

    /// Makes a request of the controller. A change is synced, and in force on every shard, once it has its response.
    pub fn ask(&self, request: Request) -> Pending<Response> {
        self.request(|admin, operator| admin.ask_controller(request, operator))
    }

    /// Returns once every shard has the new settings.
    pub async fn retune(&self, tuning: &Tuning, tls: Option<&Tls>) -> Result<(), Stopped> {
        for shard in self.shards() {
            let (tuning, tls) = (tuning.clone(), tls.cloned());
            self.enter(shard, |it| it.retune(tuning, tls)).await?;
        }
        Ok(())
    }

    /// Returns once every shard serves `port`, with these settings for new connections.
    pub async fn serve_udp(
        &self,
        port: &UdpPort,
        config: &Arc<ServerConfig>,
    ) -> Result<Result<(), StartError>, Stopped> {
        for shard in self.shards() {
            let (port, config) = (port.clone(), config.clone());
            if let Err(error) = self.enter(shard, |it| it.serve_udp(port, config)).await? {
                return Ok(Err(StartError::explain(error)));
            }
        }
        Ok(Ok(()))
    }

    /// Starts accepting connections. Until then they wait in the kernel.
    pub fn start_accepting(&self) {
        self.shards().for_each(|shard| self.send(shard, EventLoop::start_accepting));
    }
}
