//! What a session and its protocol can do on behalf of one connection: log in, reply, ask and close.

use std::fmt::Display;
use std::mem;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use super::state::Broker;
use crate::access::{Admission, LoginError, User};
use crate::catalog::{
    CONTROLLER, CatalogError, Definition, Identified, Queue, Reply, Request, Response, Tallies, ToController,
};
use crate::connections::{Encoder, Login, Output, PasswordCheck, Publishers, Slot, UnreportedLosses, Wait};
use crate::context::Context;
use crate::mesh::QueueRequest;
use crate::message::{ClientId, ConnectionId};
use crate::placement::{Placement, ShardId};

/// Gives the partitions that may answer a request to the controller. A queue that exists is counted by its owner.
pub(super) fn owners_of(request: &Request, placement: &Placement) -> [ShardId; 2] {
    match request {
        Request::Define(Definition::Queue(queue)) => [CONTROLLER, queue.resource.owner(placement)],
        _ => [CONTROLLER; 2],
    }
}

/// One connection's access to its shard. It dereferences to the broker, for reading.
pub struct Handle<'a> {
    pub(super) broker: &'a mut Broker,
    pub(super) slot: Slot,
}

impl Deref for Handle<'_> {
    type Target = Broker;

    #[inline(always)]
    fn deref(&self) -> &Broker {
        self.broker
    }
}

impl<'a> Handle<'a> {
    #[inline(always)]
    pub fn new(broker: &'a mut Broker, slot: Slot) -> Self {
        Self { broker, slot }
    }

    #[inline(always)]
    pub fn connection_id(&self) -> ConnectionId {
        self.connections()[self.slot].id
    }

    pub fn directory_id(&self) -> u64 {
        self.directory_id
    }

    pub fn secret(&self) -> [u8; 16] {
        self.secret
    }

    #[inline]
    pub fn user(&self) -> &Arc<User> {
        &self.connections()[self.slot].login.user
    }

    #[inline(always)]
    pub(super) fn login(&mut self) -> &mut Login {
        &mut self.broker.connections.table[self.slot].login
    }

    /// Marks a connection that a web page may have made, which comes from loopback whoever wrote the page.
    pub fn bar_guest(&mut self) {
        self.login().bars_guest = true;
    }

    /// Whether the client must give a password, or may have one to give.
    pub fn wants_password(&self, from: IpAddr) -> bool {
        self.catalog.users().wants_password(from) || self.connections()[self.slot].login.bars_guest
    }

    /// After [`Wait`], call it again with the same arguments.
    pub fn log_in(&mut self, from: IpAddr, name: &[u8], password: &[u8]) -> Result<Result<(), LoginError>, Wait> {
        if let Some(why) = self.cluster.as_ref().and_then(|cluster| cluster.refusal()) {
            return Ok(Err(LoginError::Unavailable(why)));
        }
        let admission = match mem::replace(&mut self.login().check, PasswordCheck::Pending) {
            PasswordCheck::Pending => return Err(self.broker.connections.table.wait(self.slot)),
            PasswordCheck::Done(result) => Some(*result),
            PasswordCheck::None => None,
        };
        self.login().check = PasswordCheck::None;
        let (bars_guest, users) = (self.login().bars_guest, self.broker.catalog.users());
        let identified = if bars_guest {
            users.identify_without_guest(from, name, password)
        } else {
            users.identify(from, name, password)
        };
        *self.login() = match (identified, admission) {
            (_, Some(Err(error))) | (Err(error), _) => return Ok(Err(error)),
            (Ok(Identified::User(user)), _) => Login::new(user, None),
            (Ok(Identified::Unchecked(request)), admission) => match (request.user.clone(), admission) {
                // The user may have changed while the password was being checked.
                (Some(user), Some(Ok(Admission { hash, permit })))
                    if user.password_hash.as_ref() == Some(&hash) && !user.disabled =>
                {
                    Login::new(user, permit)
                }
                _ => {
                    self.broker.cx.budget.spend_on_subscription(1);
                    self.login().check = PasswordCheck::Pending;
                    self.broker.logins.push((self.connection_id(), request));
                    return Err(self.broker.connections.table.wait(self.slot));
                }
            },
        };
        Ok(Ok(()))
    }

    /// Notes that the connection has opened a virtual host, so that it is closed if it loses the right to that.
    pub fn set_virtual_host(&mut self, host: Arc<str>) {
        self.login().virtual_host = Some(host);
    }

    /// Counts input that led to no other call against the turn's share.
    #[inline]
    pub fn count_input(&mut self, bytes: usize) {
        self.broker.count_input(bytes);
    }

    /// Counts steps of matching that the protocol has done itself against the turn's share.
    #[inline]
    pub fn count_matching(&mut self, steps: usize) {
        self.broker.cx.budget.spend_on_matching(steps);
    }

    pub fn context(&self) -> &Context {
        &self.cx
    }

    /// Replaces the connection's encoder, for what is not yet encoded.
    pub fn set_encoder(&mut self, encoder: Box<dyn Encoder>) {
        self.broker.connections.table.outbox_mut(self.slot).encoder = encoder;
    }

    /// Sends the bytes that `write` appends, after all that is already waiting for the connection.
    pub fn reply(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.count_input(0);
        self.broker.connections.table.fill(self.slot).reply(false, write);
    }

    /// Sends the bytes that `write` appends, ahead of all that has not been encoded.
    pub fn reply_first(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.broker.connections.table.fill(self.slot).reply(true, write);
    }

    /// Logs why a command was refused, unless the connection has had a refusal logged already.
    pub fn log_refusal(&mut self, why: &dyn Display) {
        self.broker.connections.table.log_refusal(self.slot, why);
    }

    /// Counts what the session holds of frames that are not yet whole against the memory budget.
    pub fn hold_input(&mut self, bytes: usize) {
        self.broker.connections.table.hold_input(self.slot, bytes);
    }

    /// Notes how many bytes a read has taken from the socket, before the session is given them.
    pub fn note_read(&mut self, len: usize) {
        self.broker.connections.table.note_read(self.slot, len);
    }

    /// Counts a copy of the output that is being sent against the memory budget, until [`Handle::sent`].
    pub fn hold_output(&mut self, bytes: usize) {
        self.broker.connections.table.outbox_mut(self.slot).hold_copy(bytes);
    }

    /// Takes back an output. `is_sent` says whether the socket took all of it, rather than broke.
    pub fn sent(&mut self, output: Output, is_sent: bool) {
        self.broker.home().sent(self.slot, output, is_sent);
        self.broker.drain();
    }

    /// Succeeds once all that the connection has done so far has taken effect on every shard.
    pub fn flush(&mut self) -> Result<(), Wait> {
        Publishers::flush(&mut self.broker.connections.table, &mut self.broker.cx, self.slot)
    }

    /// Gives the response to the connection's request, or `None` if it has made no request.
    pub fn take_response(&mut self) -> Result<Option<Response>, Wait> {
        self.broker.connections.table.take_response(self.slot)
    }

    /// Has the connection woken once its request has a response. That is in a later turn even if it has one already, so
    /// that a long series of requests holds up nobody.
    pub fn await_response(&mut self) -> Wait {
        self.broker.connections.table.await_response(self.slot)
    }

    /// Starts a request to the catalog's controller.
    pub fn ask_controller(&mut self, request: Request) {
        let Broker { connections, cx, .. } = self.broker;
        if matches!(&request, Request::Define(Definition::Queue(queue)) if queue.connection.is_some()) {
            connections.table[self.slot].login.owns_queues = true;
        }
        let requester = connections.table.start_request(cx, self.slot, owners_of(&request, &cx.placement));
        cx.send(CONTROLLER, ToController::Request(Some(requester), request));
        self.broker.drain();
    }

    /// Makes a request about durables, and gives those that it was about. After [`Wait`], call it again.
    pub fn ask_about_durables(&mut self, request: impl Fn() -> Request) -> Result<Result<Tallies, CatalogError>, Wait> {
        loop {
            match self.take_response()? {
                Some(response) => {
                    return Ok(response.map(|it| if let Reply::Durables(all) = it { all } else { Vec::new() }));
                }
                None => self.ask_controller(request()),
            }
        }
    }

    /// Starts a request to a named queue's owner.
    pub fn ask_queue(&mut self, queue: Arc<Queue>, request: QueueRequest) {
        let owner = queue.resource.owner(&self.cx.placement);
        let owners = [owner, if let QueueRequest::Fetch(_) = request { owner } else { CONTROLLER }];
        let requester = self.broker.connections.table.start_request(&mut self.broker.cx, self.slot, owners);
        self.broker.cx.ask_queue(Some(requester), queue, request);
        self.broker.drain();
    }

    /// Starts a request that deletes the connection's exclusive queues, if it may have any. Says whether it did.
    pub fn release_queues(&mut self) -> bool {
        let owns_any = mem::take(&mut self.login().owns_queues);
        if owns_any {
            self.ask_controller(Request::Release(self.connection_id()));
        }
        owns_any
    }

    /// Drops what waits for a client that is being closed. If it has an ID, the counts wait for its next connection.
    pub fn discard_outbox(&mut self, client: Option<ClientId>) {
        UnreportedLosses::discard_outbox(&mut self.broker.connections.table, &mut self.broker.cx, self.slot, client);
        self.broker.drain();
    }

    /// Tells a client what was discarded with its last connection, if anything was.
    pub fn report_earlier_losses(&mut self, client: ClientId) {
        let Broker { connections, cx, .. } = self.broker;
        connections.losses.report(&mut connections.table, cx, self.slot, client);
        self.broker.drain();
    }

    /// Ends all of the connection's subscriptions without notice, and deletes its exclusive queues.
    pub fn close(&mut self) {
        self.release_queues();
        self.broker.home().close(self.slot);
        self.broker.drain();
    }

    /// Forgets the connection, whose socket is gone. What it has published is still delivered.
    pub fn remove(mut self) {
        self.close();
        self.broker.connections.table.remove(self.slot);
    }
}
