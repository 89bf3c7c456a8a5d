//! Declares every AMQP method, including RabbitMQ's extensions, with its class, number and arguments.

use super::codec::{self, Bits, Long, MethodError, Words};
use super::{Frame, METHOD};
use crate::message::Reader;
use crate::message::amqp::Table;

macro_rules! methods {
    ($($class:literal $number:literal $name:ident $(<$life:lifetime>)? { $($argument:ident: $kind:ty),* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Method<'a> {
            $($name($name$(<$life>)?)),*
        }

        impl<'a> Method<'a> {
            /// Reads a method frame's payload.
            #[inline]
            pub fn decode(payload: &'a [u8]) -> Result<Self, MethodError> {
                let (reader, mut bits) = (&mut Reader::new(payload), Bits::NONE);
                let method = match (codec::read(reader, &mut bits)?, codec::read(reader, &mut bits)?) {
                    $(($class, $number) => Self::$name($name { $($argument: codec::read(reader, &mut bits)?),* }),)*
                    (class, number) => return Err(MethodError::Unknown(class, number)),
                };
                if reader.is_empty() { Ok(method) } else { Err(MethodError::TooLong) }
            }

            /// The method's class and number.
            pub fn id(&self) -> (u16, u16) {
                match self {
                    $(Self::$name(_) => ($class, $number)),*
                }
            }

            /// Appends the method's frame.
            pub fn put(&self, channel: u16, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name(method) => method.put(channel, out)),*
                }
            }
        }

        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name$(<$life>)? {
                $(pub $argument: $kind),*
            }

            impl$(<$life>)? $name$(<$life>)? {
                #[inline]
                pub fn put(&self, channel: u16, out: &mut Vec<u8>) {
                    Frame::put(METHOD, channel, out, |out| {
                        let mut bits = Bits::NONE;
                        codec::put(&(($class as u32) << 16 | $number), &mut bits, out);
                        $(codec::put(&self.$argument, &mut bits, out);)*
                    });
                }
            }

            impl<'a> From<$name$(<$life>)?> for Method<'a> {
                fn from(method: $name$(<$life>)?) -> Self {
                    Self::$name(method)
                }
            }
        )*
    };
}

methods! {
    10 10 Start<'a> { major: u8, minor: u8, properties: Table<'a>, mechanisms: Long<'a>, locales: Long<'a> }
    10 11 StartOk<'a> { properties: Table<'a>, mechanism: &'a str, response: Long<'a>, locale: &'a [u8] }
    10 20 Secure<'a> { challenge: Long<'a> }
    10 21 SecureOk<'a> { response: Long<'a> }
    10 30 Tune { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 31 TuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 40 Open<'a> { virtual_host: &'a str, capabilities: &'a [u8], insist: bool }
    10 41 OpenOk<'a> { known_hosts: &'a [u8] }
    10 50 Close<'a> { code: u16, text: Words<'a>, class: u16, method: u16 }
    10 51 CloseOk {}
    10 60 Blocked<'a> { reason: &'a str }
    10 61 Unblocked {}
    10 70 UpdateSecret<'a> { secret: Long<'a>, reason: &'a [u8] }
    10 71 UpdateSecretOk {}

    20 10 ChannelOpen<'a> { out_of_band: &'a [u8] }
    20 11 ChannelOpenOk<'a> { channel_id: Long<'a> }
    20 20 Flow { active: bool }
    20 21 FlowOk { active: bool }
    20 40 ChannelClose<'a> { code: u16, text: Words<'a>, class: u16, method: u16 }
    20 41 ChannelCloseOk {}

    30 10 AccessRequest<'a> { realm: &'a [u8], rights: u8 }
    30 11 AccessRequestOk { ticket: u16 }

    40 10 ExchangeDeclare<'a> {
        ticket: u16, exchange: &'a str, kind: &'a str, passive: bool, durable: bool, auto_delete: bool, internal: bool,
        no_wait: bool, arguments: Table<'a>
    }
    40 11 ExchangeDeclareOk {}
    40 20 ExchangeDelete<'a> { ticket: u16, exchange: &'a str, if_unused: bool, no_wait: bool }
    40 21 ExchangeDeleteOk {}
    40 30 ExchangeBind<'a> {
        ticket: u16, destination: &'a str, source: &'a str, routing_key: &'a str, no_wait: bool, arguments: Table<'a>
    }
    40 31 ExchangeBindOk {}
    40 40 ExchangeUnbind<'a> {
        ticket: u16, destination: &'a str, source: &'a str, routing_key: &'a str, no_wait: bool, arguments: Table<'a>
    }
    40 51 ExchangeUnbindOk {}

    50 10 QueueDeclare<'a> {
        ticket: u16, queue: &'a str, passive: bool, durable: bool, exclusive: bool, auto_delete: bool, no_wait: bool,
        arguments: Table<'a>
    }
    50 11 QueueDeclareOk<'a> { queue: &'a str, messages: u32, consumers: u32 }
    50 20 QueueBind<'a> {
        ticket: u16, queue: &'a str, exchange: &'a str, routing_key: &'a str, no_wait: bool, arguments: Table<'a>
    }
    50 21 QueueBindOk {}
    50 30 QueuePurge<'a> { ticket: u16, queue: &'a str, no_wait: bool }
    50 31 QueuePurgeOk { messages: u32 }
    50 40 QueueDelete<'a> { ticket: u16, queue: &'a str, if_unused: bool, if_empty: bool, no_wait: bool }
    50 41 QueueDeleteOk { messages: u32 }
    50 50 QueueUnbind<'a> { ticket: u16, queue: &'a str, exchange: &'a str, routing_key: &'a str, arguments: Table<'a> }
    50 51 QueueUnbindOk {}

    60 10 Qos { prefetch_size: u32, prefetch_count: u16, global: bool }
    60 11 QosOk {}
    60 20 Consume<'a> {
        ticket: u16, queue: &'a str, consumer_tag: &'a [u8], no_local: bool, no_ack: bool, exclusive: bool,
        no_wait: bool, arguments: Table<'a>
    }
    60 21 ConsumeOk<'a> { consumer_tag: &'a [u8] }
    60 30 Cancel<'a> { consumer_tag: &'a [u8], no_wait: bool }
    60 31 CancelOk<'a> { consumer_tag: &'a [u8] }
    60 40 Publish<'a> { ticket: u16, exchange: &'a [u8], routing_key: &'a [u8], mandatory: bool, immediate: bool }
    60 50 Return<'a> { code: u16, text: &'a str, exchange: &'a [u8], routing_key: &'a [u8] }
    60 60 Deliver<'a> { consumer_tag: &'a [u8], tag: u64, redelivered: bool, exchange: &'a [u8], routing_key: &'a [u8] }
    60 70 Get<'a> { ticket: u16, queue: &'a str, no_ack: bool }
    60 71 GetOk<'a> { tag: u64, redelivered: bool, exchange: &'a [u8], routing_key: &'a [u8], messages: u32 }
    60 72 GetEmpty<'a> { cluster_id: &'a [u8] }
    60 80 Ack { tag: u64, multiple: bool }
    60 90 Reject { tag: u64, requeue: bool }
    60 100 RecoverAsync { requeue: bool }
    60 110 Recover { requeue: bool }
    60 111 RecoverOk {}
    60 120 Nack { tag: u64, multiple: bool, requeue: bool }

    85 10 ConfirmSelect { no_wait: bool }
    85 11 ConfirmSelectOk {}

    90 10 TxSelect {}
    90 11 TxSelectOk {}
    90 20 TxCommit {}
    90 21 TxCommitOk {}
    90 30 TxRollback {}
    90 31 TxRollbackOk {}
}
