use super::super::packs::{MAX_BYTES, MAX_WAIT, PAUSE};
use super::*;
use crate::address::Channel;
use crate::client::{Choices, Headers, Keys};

fn on<'a>(channel: &str, payload: &'a [u8]) -> Draft<'a> {
    Draft::new(channel.parse::<Channel>().unwrap(), payload)
}

impl Rig {
    /// Packs a message, and then runs the timers as the woken driver would.
    fn pack(&mut self, channel: &str, payload: &[u8]) {
        self.engine.pack(&on(channel, payload), None).unwrap();
        self.advance(Duration::ZERO);
    }
}

#[test]
fn each_channels_pack_closes_when_the_publisher_pauses_and_no_sooner() {
    let mut rig = Rig::online(Options::new());
    for channel in ["aaaa", "bbbb", "aaaa", "bbbb"] {
        rig.advance(PAUSE / 2);
        rig.pack(channel, b"x");
        assert!(!rig.engine.has_output());
    }
    assert_eq!(rig.next_deadline(), PAUSE);
    assert_eq!(rig.sent(), ["publish aaaa", "publish bbbb"]);
    assert!(rig.next_deadline() > MAX_WAIT);
}

#[test]
fn a_trickle_without_a_pause_does_not_hold_a_pack_for_long() {
    let mut rig = Rig::online(Options::new());
    let start = rig.now;
    while !rig.engine.has_output() {
        rig.pack("news", b"x");
        rig.advance(PAUSE / 2);
    }
    assert_eq!(rig.now - start, MAX_WAIT);
}

#[test]
fn a_pack_closes_when_the_next_message_does_not_fit() {
    let mut rig = Rig::online(Options::new());
    (0..64).for_each(|_| rig.pack("news", &[0; 1020]));
    assert!(!rig.engine.has_output());
    rig.pack("news", b"");
    assert_eq!(rig.sent(), ["publish news"]);
}

#[test]
fn flush_and_close_send_the_pack() {
    let mut rig = Rig::online(Options::new());
    rig.pack("news", b"x");
    rig.engine.flush(0);
    assert_eq!(rig.sent(), ["publish news", "flush"]);
    rig.pack("news", b"x");
    rig.engine.close();
    assert_eq!(rig.sent(), ["publish news", "flush"]);
    assert_eq!(rig.engine.pack(&on("news", b""), None), Err(Closed::ByApplication.into()));
}

#[test]
fn an_open_pack_waits_for_the_next_connection_and_counts_as_lost_if_none_comes() {
    let mut rig = Rig::online(Options::new());
    rig.pack("news", b"x");
    rig.cut();
    rig.accept();
    rig.advance(Duration::ZERO);
    assert_eq!(rig.sent(), ["publish news"]);

    let mut rig = Rig::online(Options::new());
    rig.pack("news", b"x");
    rig.engine.abort();
    let token = rig.engine.flush(0);
    let lost = FlushError::Abandoned { count: 1, cause: Closed::ByApplication };
    assert_eq!(rig.notices(), [closed(), flush_failed(token, lost)]);
}

#[test]
fn messages_share_a_pack_only_if_all_but_their_payloads_agree() {
    let (keys, others) = (Keys::generate().parse().unwrap(), Keys::generate().parse().unwrap());
    let mut headers = Headers::new();
    headers.append("Lang", "en").unwrap();
    let (plain, none) = (on("news", b"x"), Choices::default());
    for (second, second_keys, packs) in [
        (plain, Some(&keys), 1),
        (plain, Some(&others), 2),
        (plain, None, 2),
        (Draft { headers: headers.as_ref(), ..plain }, Some(&keys), 2),
        (Draft { reply: Subject::new("desk").ok(), ..plain }, Some(&keys), 2),
        (Draft { choices: none.with_ttl(HEARTBEAT), ..plain }, Some(&keys), 2),
    ] {
        let mut rig = Rig::online(Options::new());
        rig.engine.pack(&plain, Some(&keys)).unwrap();
        rig.engine.pack(&second, second_keys).unwrap();
        rig.engine.flush(0);
        assert_eq!(rig.sent().len(), packs + 1, "{second:?}");
    }
}

#[test]
fn open_packs_take_bounded_memory_however_many_channels_there_are() {
    let mut rig = Rig::online(Options::new());
    (0..=MAX_BYTES / 10_000).for_each(|channel| rig.pack(&format!("{channel:04}"), &[0; 10_000]));
    assert!(rig.engine.has_output());
}

#[test]
fn what_no_subscriber_could_unpack_is_refused_here() {
    let mut rig = Rig::online(Options::new());
    let zeros = vec![0; MAX_PAYLOAD - 3];
    let too_large = PublishError::TooLarge { len: MAX_PAYLOAD + 1, max: MAX_PAYLOAD };
    assert_eq!(rig.engine.pack(&on("over", &zeros), None), Err(too_large));
    assert_eq!(rig.engine.pack(&draft("subject", b""), None), Err(PublishError::PackedSubject));
    assert_eq!(rig.engine.pack(&on("fits", &zeros[1..]), None), Ok(()));
    assert_eq!(rig.sent(), ["publish fits"]);
}
