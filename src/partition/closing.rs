//! Has the controller remove the named queues that a partition has closed from the catalog.
//!
//! In a cluster the controller answers the owner, which passes the answer on. So the owner can ask again when it has
//! lost the controller, and the requester still gets exactly one answer.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::catalog::{CONTROLLER, Definition, Queue, Reply, Request, Requester, Response, ToController};
use crate::context::{Context, Role};
use crate::mesh::handover::Carried;
use crate::message::ConnectionId;
use crate::placement::ShardId;

pub struct Closing {
    unanswered: BTreeMap<ConnectionId, Closed>,
    last_id: ConnectionId,
}

struct Closed {
    requester: Option<Requester>,
    queue: Arc<Queue>,
    reply: Reply,
}

impl Closed {
    fn ask(&self, cx: &mut Context, requester: Option<Requester>) {
        let request = Request::Undefine(Definition::Queue(self.queue.clone()), self.reply.clone());
        cx.send(CONTROLLER, ToController::Request(requester, request));
    }

    fn ask_as_owner(&self, cx: &mut Context, id: ConnectionId) {
        self.ask(cx, Some(Requester { home: cx.shard, id, is_operator: true }));
    }
}

impl Closing {
    pub fn new(boot: u32) -> Self {
        // The lower half of the serial numbers is left to operators' requests.
        let last_id = ConnectionId((2 * u64::from(boot) + 1) << (ConnectionId::SERIAL_BITS - 1));
        Self { unanswered: BTreeMap::new(), last_id }
    }

    /// Has a queue removed from the catalog. The requester gets `reply` once no shard knows of the queue any more.
    pub fn undefine(&mut self, cx: &mut Context, requester: Option<Requester>, queue: &Arc<Queue>, reply: Reply) {
        let closed = Closed { requester, queue: queue.clone(), reply };
        if cx.role != Role::Owner {
            return closed.ask(cx, requester);
        }
        self.last_id.0 += 1;
        closed.ask_as_owner(cx, self.last_id);
        self.unanswered.insert(self.last_id, closed);
    }

    pub fn on_response(&mut self, cx: &mut Context, id: ConnectionId, response: Response) {
        cx.mesh.respond(self.unanswered.remove(&id).and_then(|it| it.requester), response);
    }

    /// Takes the requests that have no answer, for the next owner to make again. Each has its requester's home.
    pub fn carry(&mut self) -> impl Iterator<Item = (Option<ShardId>, Carried)> + use<> {
        let all = std::mem::take(&mut self.unanswered).into_values();
        all.map(|it| (it.requester.map(|it| it.home), Carried::Closed(it.requester, it.queue, it.reply)))
    }

    /// Takes note that the channel to a peer has ended.
    pub fn forget(&mut self, cx: &mut Context, peer: ShardId) {
        for (&id, closed) in &mut self.unanswered {
            closed.requester.take_if(|it| it.home == peer);
            if peer == CONTROLLER {
                closed.ask_as_owner(cx, id);
            }
        }
    }
}
