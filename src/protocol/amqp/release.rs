//! Ends the consumers of channels that close, and returns all that they have not acknowledged to the queues.
//!
//! A connection may have as many consumers as `limits.subscriptions` allows, so this takes several turns if need be.

use super::channel::{Channel, Mode, State};
use super::outbound::Role;
use super::shared::Shared;
use crate::connections::PrefetchLimit;
use crate::context::budget::STEP;
use crate::message::Disposition;
use crate::protocol::conversation::{Call, Stop};

/// After a [`Stop`], call it again with the same channels.
pub fn release(call: &mut Call<'_>, shared: &Shared, channels: &mut [&mut Channel]) -> Result<(), Stop> {
    let outbound = || shared.outbound.borrow_mut();
    let mut open = Vec::from_iter(channels.iter_mut().filter(|channel| channel.state == State::Open));
    // No consumer may be left once messages go back, or it would get them and count another delivery for each. So all
    // but a step's worth are cancelled first, and the rest end together.
    let share = STEP / open.len().max(1);
    for channel in &mut open {
        while outbound().channel(channel.number).consumers.len() > share {
            call.yield_if_busy()?;
            let (_, serial) = outbound().channel(channel.number).consumers.pop_last().expect("there is a consumer");
            channel.leave(outbound().queue_of(serial));
            call.broker.unsubscribe(&serial.to_le_bytes());
        }
    }
    for channel in &mut open {
        let consumers = std::mem::take(&mut outbound().channel(channel.number).consumers);
        for serial in consumers.into_values() {
            end(call, shared, channel, serial);
        }
    }
    for channel in open {
        while let Some(serial) = { outbound().channel(channel.number).subscriptions.first().copied() } {
            if outbound().subscriptions.len() > STEP {
                call.yield_if_busy()?;
            }
            end(call, shared, channel, serial);
        }
        outbound().close(channel.number);
        call.broker.set_prefetch(channel.number, PrefetchLimit::Together(None));
        (channel.state, channel.content, channel.mode) = (State::Released, None, Mode::Plain);
    }
    Ok(())
}

fn end(call: &mut Call<'_>, shared: &Shared, channel: &mut Channel, serial: u64) {
    let subscription = shared.outbound.borrow_mut().remove(serial);
    let consumer = subscription.filter(|it| !it.is_ended && matches!(it.role, Role::Consumer(_)));
    channel.leave(consumer.and_then(|it| it.queue));
    call.broker.give_back(&serial.to_le_bytes(), Disposition::Retry);
    call.broker.unsubscribe(&serial.to_le_bytes());
}
