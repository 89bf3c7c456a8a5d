//! Tests of a transport against rustls's own client, with no socket between them, and of the files that set one up.

#[path = "../../tests/end_to_end/certificates.rs"]
mod certificates;
mod quic;

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use certificates::{Authority, Identity};
use proptest::prelude::*;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, SupportedProtocolVersion};

use super::tls::Tls;
use super::{End, Scratch, Transport, pem};
use crate::config::{self, Config, Plain};

const FAR: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

fn settings(identity: &Identity) -> config::Tls {
    Config::parse(identity.config().as_bytes()).unwrap().tls.unwrap()
}

fn tls_with(plain: Plain) -> Tls {
    Tls::load(&config::Tls { plain, ..settings(&Authority::new().issue("broker")) }).unwrap()
}

struct Pair {
    client: ClientConnection,
    server: Transport,
    /// How many bytes the server gets at a time.
    step: usize,
}

impl Pair {
    fn new(version: &'static SupportedProtocolVersion, step: usize) -> Self {
        let ca = Authority::new();
        let config = ClientConfig::builder_with_provider(pem::provider()).with_protocol_versions(&[version]).unwrap();
        let config = config.with_root_certificates(pem::authorities(&ca.file).unwrap()).with_no_client_auth();
        let mut client = ClientConnection::new(config.into(), "broker".try_into().unwrap()).unwrap();
        client.set_buffer_limit(None);
        Self { client, server: Transport::new(&Tls::load(&settings(&ca.issue("broker"))).unwrap(), FAR), step }
    }

    fn connected(version: &'static SupportedProtocolVersion, step: usize) -> Self {
        let mut pair = Self::new(version, step);
        for _ in 0..2 {
            assert_eq!(pair.send_up(b""), (vec![], None));
            assert_eq!(pair.send_down(b""), b"");
        }
        assert!(!pair.client.is_handshaking());
        pair
    }

    fn client_records(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut records = Vec::new();
        self.client.writer().write_all(bytes).unwrap();
        while self.client.wants_write() {
            self.client.write_tls(&mut records).unwrap();
        }
        records
    }

    fn send_up(&mut self, bytes: &[u8]) -> (Vec<u8>, Option<End>) {
        let records = self.client_records(bytes);
        feed(&mut self.server, &records, self.step)
    }

    fn send_down(&mut self, bytes: &[u8]) -> Vec<u8> {
        let (mut records, mut plain) = (Vec::new(), Vec::new());
        self.server.take_own_bytes(&mut records);
        assert!(bytes.is_empty() || self.server.wrap(bytes, &mut records));
        let mut unread = &records[..];
        while !unread.is_empty() {
            self.client.read_tls(&mut unread).unwrap();
            let len = self.client.process_new_packets().unwrap().plaintext_bytes_to_read();
            self.client.reader().take(len as u64).read_to_end(&mut plain).unwrap();
        }
        plain
    }
}

fn feed(transport: &mut Transport, bytes: &[u8], step: usize) -> (Vec<u8>, Option<End>) {
    let (mut plain, mut last) = (Vec::new(), None);
    for part in bytes.chunks(step) {
        let scratch = &mut Scratch::default();
        let (more, end) = transport.receive(part, scratch);
        plain.extend_from_slice(more);
        assert!(last.is_none() || end.is_none(), "an end is reported once");
        last = last.or(end);
    }
    (plain, last)
}

#[test]
fn bytes_pass_both_ways_however_they_are_split_and_nothing_is_kept() {
    let bytes = Vec::from_iter((0..40_000).map(|n| (n % 251) as u8));
    for version in [&TLS12, &TLS13] {
        for step in [1, 7, 5000, usize::MAX] {
            let mut pair = Pair::connected(version, step);
            assert!(pair.send_up(&bytes) == (bytes.clone(), None));
            assert!(pair.send_down(&bytes) == bytes);
            assert_eq!(pair.server.held_bytes(), 0);
        }
    }
}

#[test]
fn output_goes_on_while_half_a_record_waits() {
    let mut pair = Pair::connected(&TLS13, 1);
    let records = pair.client_records(b"up");
    assert_eq!(feed(&mut pair.server, &records[..9], 1), (vec![], None));
    assert_eq!((pair.send_down(b"down"), pair.server.held_bytes()), (b"down".into(), 9));
    assert_eq!(feed(&mut pair.server, &records[9..], 1), (b"up".into(), None));
}

#[test]
fn a_client_may_change_the_keys() {
    let mut pair = Pair::connected(&TLS13, 3);
    for _ in 0..3 {
        pair.client.refresh_traffic_keys().unwrap();
        assert_eq!(pair.send_up(b"up"), (b"up".into(), None));
        assert_eq!(pair.send_down(b"down"), b"down");
    }
}

#[test]
fn a_client_that_has_closed_still_gets_its_answers_and_then_close_notify() {
    let mut pair = Pair::connected(&TLS13, usize::MAX);
    pair.client.writer().write_all(b"last").unwrap();
    pair.client.send_close_notify();
    assert_eq!(pair.send_up(b""), (b"last".into(), Some(End::Closed)));
    assert_eq!(pair.send_down(b"answer"), b"answer");
    pair.server.close();
    pair.send_down(b"");
    assert!(pair.client.process_new_packets().unwrap().peer_has_closed());
    assert!(!pair.server.wrap(b"late", &mut Vec::new()));
}

#[test]
fn an_altered_record_ends_the_connection_with_an_alert() {
    let mut pair = Pair::connected(&TLS13, usize::MAX);
    let mut records = pair.client_records(b"payload");
    records[7] ^= 1;
    assert!(matches!(feed(&mut pair.server, &records, 4), (plain, Some(End::Failed(_))) if plain.is_empty()));
    assert!(pair.server.has_own_bytes());
    assert!(!pair.server.wrap(b"more", &mut Vec::new()));
}

#[test]
fn nothing_is_sent_in_the_clear_during_a_handshake() {
    let (mut pair, mut out) = (Pair::new(&TLS13, usize::MAX), Vec::new());
    let hello = pair.client_records(b"");
    feed(&mut pair.server, &hello[..20], 20);
    assert!(!pair.server.wrap(b"secret", &mut out) && out.is_empty());
    pair.server.close();
    assert_eq!(pair.server.held_bytes(), 0);
}

#[test]
fn a_handshake_in_endless_small_records_is_cut_off() {
    let mut transport = Transport::new(&tls_with(Plain::Never), FAR);
    let records = [vec![0x16, 3, 1, 0, 4, 1, 0, 0xff, 0xf0], [0x16, 3, 1, 0, 1, 0].repeat(20_000)].concat();
    assert!(matches!(feed(&mut transport, &records, 16 * 1024).1, Some(End::Failed(_))));
    assert!(transport.held_bytes() < 100);
}

#[test]
fn plain_is_for_those_that_the_setting_names() {
    let peers = ["127.0.0.9", "::1", "::ffff:127.0.0.1", "192.0.2.1", "0.0.0.0"].map(|it| it.parse().unwrap());
    let allowed = |tls: Tls| peers.map(|peer| tls.allows_plain(peer));
    assert_eq!(allowed(tls_with(Plain::default())), [true, true, true, false, false]);
    assert_eq!(allowed(tls_with(Plain::Never)), [false; 5]);
    assert_eq!(allowed(tls_with(Plain::Always)), [true; 5]);

    let (tls, bytes) = (tls_with(Plain::Loopback), b"PING\x16\r\n");
    let (mut near, mut far) = (Transport::new(&tls, peers[0]), Transport::new(&tls, FAR));
    assert_eq!((feed(&mut near, bytes, 1), near.is_plain()), ((bytes.into(), None), true));
    assert_eq!((feed(&mut far, bytes, 1), far.is_plain()), ((vec![], Some(End::PlainRefused)), false));
}

#[test]
fn files_from_windows_read_as_clean_ones() {
    let ca = Authority::new();
    let identity = ca.issue("broker");
    let windows = |path: &Path| format!("\u{feff}{}", fs::read_to_string(path).unwrap().replace('\n', "\r\n"));
    fs::write(&identity.certificate, windows(&identity.certificate) + &windows(&ca.file)).unwrap();
    fs::write(&identity.key, windows(&identity.key)).unwrap();
    assert_eq!(Tls::load(&settings(&identity)).err(), None);
}

#[test]
fn a_bad_file_is_named_with_its_cause_and_none_of_its_content() {
    let ca = Authority::new();
    let (good, other) = (ca.issue("broker"), ca.issue("other"));
    let (key, bad) = (fs::read_to_string(&good.key).unwrap(), good.key.with_file_name("bad.pem"));
    let check = |config: config::Tls, cause: &str| {
        let error = Tls::load(&config).err().unwrap().to_string();
        assert!(error.contains(cause) && error.lines().count() == 1, "{error}");
        assert!(key.lines().filter(|line| line.len() > 40).all(|line| !error.contains(&line[..20])), "{error}");
    };
    let with_key = |path: &Path| config::Tls { key: path.into(), ..settings(&good) };
    let with_certificate = || config::Tls { certificate: bad.clone(), ..settings(&good) };
    let with_ca = || config::Tls { client_ca: Some(bad.clone()), ..settings(&good) };
    let pem = |label: &str| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");

    check(with_key(&bad), "bad.pem\" cannot be read: No such file");
    check(with_key(&other.key), "other.key\" does not match the first certificate");
    check(with_key(&good.certificate), "broker.pem\" holds no private key");
    check(with_key(key.as_ref()), "is given as PEM text");
    for (text, config, cause) in [
        (key[..120].into(), with_key(&bad), "is damaged or cut short"),
        (key.replace('\n', " "), with_key(&bad), "is damaged or cut short"),
        (pem("ENCRYPTED PRIVATE KEY"), with_key(&bad), "is encrypted"),
        (pem("PRIVATE KEY"), with_key(&bad), "holds a damaged or unsupported key"),
        (key.clone(), with_certificate(), "holds no certificate"),
        (pem("CERTIFICATE"), with_certificate(), "does not start with a valid X.509"),
        (String::new(), with_ca(), "holds no certificate"),
        (pem("CERTIFICATE"), with_ca(), "holds a certificate that is not valid"),
    ] {
        fs::write(&bad, text).unwrap();
        check(config, &format!("bad.pem\" {cause}"));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_hello_yields_no_input(at: prop::sample::Index, byte: u8, tail: Vec<u8>, step in 1..300_usize) {
        let mut pair = Pair::new(&TLS13, step);
        let mut hello = pair.client_records(b"");
        *at.get_mut(&mut hello) = byte;
        prop_assert_eq!(feed(&mut pair.server, &[hello, tail].concat(), step).0, b"");
        pair.server.close();
        prop_assert!(pair.server.held_bytes() < 4096);
    }
}
