//! Tests of the engine against a scripted broker, on a clock that jumps.

mod connecting;
mod once;
mod packing;
mod publishing;
mod receiving;
mod requesting;

use std::time::Duration;

use super::*;
use crate::client::{Disconnect, ErrorCode, FlushError, Refused};
use crate::message::{Delivery, Message as Encoded};
use crate::wire::native::{BrokerFrame, FilterKind, Head, PREFACE, Refusal, VERSION, Welcome};

const HEARTBEAT: Duration = Duration::from_secs(10);
const MAX_PAYLOAD: usize = 100_000;

struct Rig {
    engine: Engine,
    now: Instant,
}

impl Rig {
    fn dialing(urls: &str, options: Options) -> Self {
        let now = Instant::now();
        Self { engine: Engine::new(now, urls, options, 7).unwrap(), now }
    }

    fn online(options: Options) -> Self {
        let mut rig = Self::dialing("a:1", options);
        rig.accept();
        rig.notices();
        rig
    }

    /// Lets the next attempt succeed.
    fn accept(&mut self) {
        if self.engine.link() == Link::Idle {
            self.next_deadline();
        }
        self.engine.opened();
        assert_eq!(self.sent(), ["hello"]);
        self.hear(BrokerFrame::Welcome(Welcome {
            nodes: None,
            directory: 1,
            version: VERSION,
            connection: ConnectionId(1),
            max_payload: MAX_PAYLOAD as u32,
            heartbeat_ms: HEARTBEAT.as_millis() as u32,
            server: None,
        }));
    }

    fn cut(&mut self) {
        self.engine.failed(self.now, Disconnect::Ended);
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        self.engine.expire(self.now);
    }

    /// Lets time pass with each timer firing on time. One long `advance` looks like a pause of the process.
    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while self.engine.deadline().is_some_and(|deadline| deadline < end) {
            self.next_deadline();
        }
        self.advance(end - self.now);
    }

    /// Jumps to the next deadline, and says how far that was.
    fn next_deadline(&mut self) -> Duration {
        let wait = self.engine.deadline().unwrap() - self.now;
        self.advance(wait);
        wait
    }

    fn hear(&mut self, frame: BrokerFrame<'_>) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.engine.receive(self.now, &bytes);
    }

    fn hear_message(&mut self, id: SubscriptionId, subject: &str, payload: &[u8]) {
        self.engine.receive(self.now, &message_frame(id, subject, payload));
    }

    fn hear_refusal(&mut self, what: Refusal) -> Refused {
        self.hear(BrokerFrame::Refused { what, code: ErrorCode::LIMIT, text: "no" });
        Refused { code: ErrorCode::LIMIT, text: "no".into() }
    }

    /// Takes the engine's output, and describes each frame in a few words.
    fn sent(&mut self) -> Vec<String> {
        let mut output = Vec::new();
        self.engine.transmit(self.now, &mut output);
        let mut rest = output.strip_prefix(PREFACE).unwrap_or(&output);
        let mut frames = Vec::new();
        while let Some(head) = Head::peek(rest).unwrap() {
            frames.push(describe(ClientFrame::decode(head.kind, head.body(rest).unwrap()).unwrap()));
            rest = &rest[head.size..];
        }
        frames
    }

    fn notices(&mut self) -> Vec<Notice> {
        std::iter::from_fn(|| self.engine.next_notice()).collect()
    }

    fn publish(&mut self, subject: &str) {
        self.engine.publish(&draft(subject, b"")).unwrap();
    }

    /// Subscribes, and has the broker confirm.
    fn subscribe(&mut self, pattern: &str) -> SubscriptionId {
        let id = self.engine.subscribe(interest(pattern)).unwrap();
        self.sent();
        self.hear(BrokerFrame::Subscribed { id: id.0 });
        assert_eq!(self.notices(), [Notice::Subscribed(id, Ok(()))]);
        id
    }

    /// The payloads that a subscription holds.
    fn drain(&mut self, id: SubscriptionId) -> Vec<Vec<u8>> {
        let mut payloads = Vec::new();
        while let Poll::Ready(Some(batch)) = self.engine.read(id) {
            payloads.extend(batch.map(|message| message.payload().to_vec()));
        }
        payloads
    }
}

fn describe(frame: ClientFrame<'_>) -> String {
    match frame {
        ClientFrame::Hello(_) => "hello".into(),
        ClientFrame::Publish(bytes) => {
            let message = Encoded::parse(bytes).unwrap();
            let reply = message.reply().map(|reply| format!(" {reply}"));
            format!("publish {}{}", message.address(), reply.unwrap_or_default())
        }
        ClientFrame::Subscribe(subscribe) => format!("subscribe {}", subscribe.filter.escape_ascii()),
        ClientFrame::Unsubscribe { .. } => "unsubscribe".into(),
        ClientFrame::Flush { .. } => "flush".into(),
        ClientFrame::Gap { .. } => "gap".into(),
        ClientFrame::Heartbeat => "heartbeat".into(),
        ClientFrame::Store { sequence, floor, .. } => format!("store {sequence} from {floor}"),
        ClientFrame::Settle { disposition, messages, .. } => {
            format!("{disposition:?} {:?}", Vec::from_iter(messages.iter().map(|&id| u64::from_le_bytes(id))))
        }
        ClientFrame::ListDurables { .. } | ClientFrame::DeleteDurable { .. } | ClientFrame::Forget { .. } => {
            "request".into()
        }
    }
}

fn draft<'a>(subject: &'a str, payload: &'a [u8]) -> Draft<'a> {
    Draft::new(Subject::new(subject).unwrap(), payload)
}

fn interest(pattern: &str) -> Interest {
    Interest::new(FilterKind::Pattern, pattern, None).unwrap()
}

fn message_frame(id: SubscriptionId, subject: &str, payload: &[u8]) -> Vec<u8> {
    let (mut encoded, mut frame) = (Vec::new(), Vec::new());
    let message = draft(subject, payload).encode(&mut encoded).as_bytes();
    BrokerFrame::Message { id: id.0, publisher: ConnectionId(9), delivery: Delivery::default(), message }
        .encode(&mut frame);
    frame
}

fn connected(server: &str) -> Notice {
    Notice::Event(Event::Connected { server: server.into(), connection: ConnectionId(1) })
}

fn disconnected(reason: Disconnect) -> Notice {
    Notice::Event(Event::Disconnected { reason })
}

fn closed() -> Notice {
    Notice::Event(Event::Closed { cause: Closed::ByApplication })
}

fn flush_failed(token: u32, error: FlushError) -> Notice {
    Notice::Flushed(token, Err(Fault { serial: 1, error }))
}
