//! Gathers the acknowledgements that a client sends in a row to one consumer of a stream, so that they reach the log
//! as one record.

use std::sync::Arc;

use crate::access::User;
use crate::catalog::stream::{Stream, StreamId};
use crate::context::Context;
use crate::mesh::ToPartition;
use crate::mesh::stream::{AckOf, Acks, ToStream};
use crate::placement::ShardId;

#[derive(Default)]
pub struct AckRun(Option<(ShardId, StreamId, ToStream)>);

impl AckRun {
    /// Adds an acknowledgement, and gives the shard that it is for.
    pub fn add(&mut self, cx: &mut Context, by: &Arc<User>, (stream, name): (&Stream, &str), ack: AckOf) -> ShardId {
        cx.budget.spend_on_stored(1);
        if let Some((owner, id, ToStream::Acks(Acks { user, consumer, acks, .. }))) = &mut self.0
            && (*id, &**consumer) == (stream.id, name)
            && Arc::ptr_eq(user, by)
        {
            acks.push(ack);
            return *owner;
        }
        self.send(cx);
        let post = ToStream::Acks(Acks { user: by.clone(), consumer: name.into(), acks: vec![ack], inbox: None });
        self.0.insert((stream.owner(&cx.placement), stream.id, post)).0
    }

    /// Call it before any other post to a stream, and once a turn.
    #[inline]
    pub fn send(&mut self, cx: &mut Context) {
        if let Some((owner, id, post)) = self.0.take() {
            cx.send(owner, ToPartition::Stream(id, Box::new(post)));
        }
    }
}
