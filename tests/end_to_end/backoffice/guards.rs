//! Other origins, foreign hosts, slow clients and TLS.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use crate::certificates::Authority;
use crate::harness::Broker;
use crate::http::{Answer, Api};
use crate::raw::Raw;
use crate::serve::limited;
use crate::tls::{NEVER_PLAIN, Secured};
use crate::tool::Tool;

fn is_closed(mut stream: TcpStream) -> bool {
    stream.read_to_end(&mut Vec::new()).map_or_else(|it| it.kind() == std::io::ErrorKind::ConnectionReset, |_| true)
}

#[test]
fn a_page_of_another_origin_is_refused_and_the_brokers_own_is_not() {
    let broker = Broker::start(1);
    let (api, own) = (Api::of(&broker), format!("http://{}", broker.http));
    let other_port = format!("{}:1", own.rsplit_once(':').unwrap().0);
    for (name, value) in [
        ("Origin", "http://other.example"),
        ("Origin", "null"),
        ("Origin", &other_port),
        ("Sec-Fetch-Site", "cross-site"),
        ("Sec-Fetch-Site", "same-site"),
    ] {
        let page = api.with(name, value);
        page.call("POST", "/api/users", json!({ "name": "a", "password": "p" })).refused(403, "another origin");
        page.get("/api/definitions").refused(403, "another origin");
    }
    let answer = api.with("Origin", &own).with("Sec-Fetch-Site", "same-origin").get("/api/users");
    assert!(answer.head.contains("cache-control: no-store"));
    assert_eq!(answer.ok(), json!({ "items": [], "total": 0 }));
}

#[test]
fn a_foreign_host_is_refused_until_a_reload_lists_it() {
    let mut broker = Broker::with_config(1, "http_hosts = ['Broker.example']");
    let api = Api::of(&broker);
    let get = |host| api.with("Host", host).get("/api/users");
    for host in ["localhost", "LOCALHOST:1", "127.0.0.1", "[::1]:7480", "broker.example:443", "broker.example."] {
        get(host).ok();
    }
    for host in ["new.example", "localhost.other.example", "127.0.0.1.other.example", "a.broker.example"] {
        get(host).refused(403, "add the name to http_hosts");
    }
    for host in ["", "a b", "other.example@localhost"] {
        get(host).refused(400, "Host is missing or bad");
    }
    broker.reconfigure(1, "http_hosts = ['new.example']\ndefinitions = 'later.json'");
    broker.signal(Signal::HUP);
    broker.await_log("definitions has changed, and takes effect only after a restart");
    get("new.example").ok();
    get("broker.example").refused(403, "http_hosts");
}

#[test]
fn clients_that_are_silent_slow_or_idle_are_closed() {
    let broker = Broker::with_config(1, "limits.handshake_timeout = '1s'");
    let api = Api::of(&broker);
    let send = |text: &str| {
        let mut stream = api.connect();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    };
    let kept_open = api.with("Connection", "keep-alive");
    let (silent, slow_head) = (send(""), send("GET /api/users HTTP/1.1\r\nHo"));
    let (idle, slow_body) =
        (send(&kept_open.head("GET", "/api/users", 0)), send(&kept_open.head("POST", "/api/users", 9)));
    assert!(is_closed(silent) && is_closed(slow_head));
    Answer::read(idle).ok();
    Answer::read(slow_body).refused(408, "too slowly");

    assert_eq!(api.with("Padding", &"x".repeat(100_000)).get("/api/users").status, 431);
    Answer::read(send(&api.head("POST", "/api/definitions", 65 << 20))).refused(413, "over the limit of 64");
    let chunked = api.head("POST", "/api/users", 0).replace("Content-Length: 0", "Transfer-Encoding: chunked");
    Answer::read(send(&(chunked + &format!("1000\r\n{}\r\n", " ".repeat(0x1000)).repeat(65)))).refused(413, "limit");
}

#[test]
fn idle_connections_take_neither_the_descriptors_nor_an_administrators_place() {
    let broker = Broker::with_command(2, "limits.handshake_timeout = '1h'", limited("-n 128"));
    let api = Api::of(&broker);
    let mut idle = Vec::from_iter((0..200).map(|_| api.connect()));
    api.add_user(json!({ "name": "a", "password": "p" }));
    let mut clients = Vec::from_iter((0..40).map(|_| Raw::connect(&broker)));
    clients.iter_mut().for_each(Raw::flush);
    idle.truncate(190);
    assert!(idle.into_iter().all(is_closed));
}

#[test]
fn https_shares_the_port_and_gets_a_new_certificate_at_a_reload() {
    let Secured { mut broker, ca, identity } = Secured::start(2, "");
    let list = |broker: &Broker, ca: &Authority| {
        Tool::start(broker, &format!("user list --http https://{} --ca {}", broker.http, ca.file.display()))
    };
    let new_ca = Authority::new();
    list(&broker, &ca).succeeds();
    list(&broker, &new_ca).fails_with("not signed by a trusted CA");
    Api::of(&broker).get("/api/users").ok();

    let renewed = new_ca.issue(broker.http.split(':').next().unwrap());
    fs::copy(renewed.certificate, &identity.certificate).and(fs::copy(renewed.key, &identity.key)).unwrap();
    broker.reconfigure(2, &(identity.config() + NEVER_PLAIN));
    broker.signal(Signal::HUP);
    broker.await_log("reloaded");
    list(&broker, &new_ca).succeeds();
    Api::of(&broker).get("/api/users").refused(403, "requires TLS");

    broker.reconfigure(2, "");
    broker.restart();
    list(&broker, &new_ca).fails_with("the broker has no [tls] settings");
}

#[test]
fn with_a_client_ca_https_takes_only_its_certificates() {
    let (clients, strangers) = (Authority::new(), Authority::new());
    let Secured { broker, ca, .. } = &Secured::start(1, &format!("tls.client_ca = {:?}", clients.file));
    let list = format!("user list --http https://{} --ca {}", broker.http, ca.file.display());
    let signed_by = |ca: &Authority| {
        let identity = ca.issue("operator");
        Tool::start(
            broker,
            &format!("{list} --cert {} --key {}", identity.certificate.display(), identity.key.display()),
        )
    };
    Tool::start(broker, &list).fails_with("requires a client certificate");
    signed_by(&strangers).fails_with("refused the client certificate");
    signed_by(&clients).succeeds();
}
