//! How other threads reach the shards: each sends a visit, which the shard takes within a turn.

use std::pin::Pin;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Instant;

use quinn_proto::ServerConfig;
use tokio::sync::oneshot;

use super::bell::Bell;
use super::event_loop::EventLoop;
use super::vitals::Vitals;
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

type Visit = Box<dyn FnOnce(&mut EventLoop) + Send>;

/// A shard's end.
pub struct Desk {
    shard: ShardId,
    visits: Receiver<Visit>,
    controls: Controls,
    authenticator: Authenticator,
}

impl Desk {
    pub fn receive(&self, event_loop: &mut EventLoop) {
        self.visits.try_iter().for_each(|visit| visit(event_loop));
    }

    /// Passes the turn's logins to the authenticator, whose answers come as visits.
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
    visits: Arc<[Sender<Visit>]>,
    bells: Arc<[Bell]>,
    clock: Clock,
    /// It changes only when the system's clock is set, so that one time always gives one timestamp.
    reading: Arc<Mutex<Reading>>,
}

#[derive(Debug, thiserror::Error)]
#[error("the broker is stopping; try again once it has started")]
pub struct Stopped;

/// The result of a visit that has been sent already. One shard takes its visits in order.
pub struct Pending<T>(oneshot::Receiver<T>);

impl<T> Future for Pending<T> {
    type Output = Result<T, Stopped>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map_err(|_| Stopped)
    }
}

impl Controls {
    pub(super) fn new(bells: &Arc<[Bell]>, clock: Clock, authenticator: &Authenticator) -> (Self, Vec<Desk>) {
        let (senders, receivers): (Vec<_>, Vec<_>) = bells.iter().map(|_| mpsc::channel()).unzip();
        let controls =
            Self { visits: senders.into(), bells: bells.clone(), clock, reading: Arc::new(clock.read().into()) };
        let desk =
            |(shard, visits)| Desk { shard, visits, controls: controls.clone(), authenticator: authenticator.clone() };
        let desks = controls.shards().zip(receivers).map(desk).collect();
        (controls, desks)
    }

    pub fn now(&self) -> Time {
        self.clock.time(Instant::now())
    }

    /// How the shards' time stands to the system's clock.
    pub fn reading(&self) -> Reading {
        let (mut known, new) = (self.reading.lock().unwrap_or_else(PoisonError::into_inner), self.clock.read());
        if known.disagrees_with(new) {
            *known = new;
        }
        *known
    }

    pub fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.visits.len()).map(|index| ShardId(index as u8))
    }

    fn send(&self, shard: ShardId, visit: impl FnOnce(&mut EventLoop) + Send + 'static) {
        if self.visits[shard.index()].send(Box::new(visit)).is_ok() {
            self.bells[shard.index()].sound_alarm();
        }
    }

    fn enter<T: Send + 'static, F: FnOnce(&mut EventLoop) -> T + Send + 'static>(
        &self,
        shard: ShardId,
        visit: F,
    ) -> Pending<T> {
        let (sender, result) = oneshot::channel();
        self.send(shard, move |it| _ = sender.send(visit(it)));
        Pending(result)
    }

    /// Runs `visit` on a shard's thread, and gives its result. The shard does nothing else meanwhile, so keep it short.
    pub fn visit<T: Send + 'static>(
        &self,
        shard: ShardId,
        visit: impl FnOnce(&mut Sessions) -> T + Send + 'static,
    ) -> Pending<T> {
        self.enter(shard, |it| visit(it.sessions()))
    }

    pub fn vitals(&self, shard: ShardId) -> Pending<Vitals> {
        self.enter(shard, |it| it.vitals())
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

    /// Until this is called, new connections wait in the kernel.
    pub fn start_accepting(&self) {
        self.shards().for_each(|shard| self.send(shard, EventLoop::start_accepting));
    }
}
