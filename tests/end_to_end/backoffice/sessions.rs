//! `/api/session`

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::harness::{Broker, shard_counts};
use crate::http::{ADMIN, Answer, Api};
use crate::tls::Secured;

const PATH: &str = "/api/session";

fn sign_in(api: &Api, name: &str, password: &str) -> Answer {
    api.call("POST", PATH, json!({ "name": name, "password": password }))
}

fn set_cookie(answer: &Answer) -> &str {
    answer.head.lines().find_map(|line| line.strip_prefix("set-cookie: ")).expect("a cookie is set")
}

/// The attributes that follow a cookie's name and value, sorted.
fn attributes(cookie: &str) -> Vec<&str> {
    let mut attributes = Vec::from_iter(cookie.split("; ").skip(1));
    attributes.sort();
    attributes
}

/// A browser that has kept the answer's cookie, among others.
fn browser(api: &Api, answer: &Answer) -> Api {
    api.with("Cookie", &format!("a=é; {}; b=2", set_cookie(answer).split(';').next().unwrap()))
}

#[test]
fn the_cookie_of_a_session_that_was_opened_with_a_secret_is_useless_without_it() {
    let broker = Broker::start(1);
    let nobody = Api::of(&broker);
    nobody.add_administrator();
    let other_port = browser(&nobody, &sign_in(&nobody.with("X-Session-Secret", "own"), ADMIN.0, ADMIN.1));
    other_port.get("/api/users").refused(401, "needs a user");
    other_port.with("X-Session-Secret", "guess").get("/api/users").refused(401, "needs a user");
    other_port.with("X-Session-Secret", "own").get("/api/users").ok();
}

#[test]
fn a_cookie_lets_in_until_sign_out_and_both_are_logged() {
    for shards in shard_counts() {
        let mut broker = Broker::start(shards);
        let nobody = Api::of(&broker);
        nobody.add_administrator();
        let answer = sign_in(&nobody, ADMIN.0, ADMIN.1);
        let (cookie, own) = (set_cookie(&answer).to_owned(), browser(&nobody, &answer));
        let port = broker.http.rsplit_once(':').unwrap().1;
        assert!(cookie.starts_with(&format!("corecast-{port}=")));
        assert_eq!(attributes(&cookie), ["HttpOnly", "Max-Age=43200", "Path=/", "SameSite=Strict"]);
        let expected = json!({ "name": "admin", "role": "administrator", "guest": false });
        assert_eq!((&answer.body, &own.get(PATH).ok()), (&expected, &expected));
        own.add_user(json!({ "name": "a", "password": "p" }));
        own.with("Host", "localhost:1").get(PATH).refused(401, "needs a user");
        own.with("Origin", "http://localhost:1").call("DELETE", "/api/users/a", "").refused(403, "another origin");

        let other = browser(&nobody, &sign_in(&nobody, ADMIN.0, ADMIN.1));
        let renewed = browser(&nobody, &sign_in(&own, ADMIN.0, ADMIN.1));
        own.get(PATH).refused(401, "needs a user");
        let answer = renewed.call("DELETE", PATH, "");
        assert!(answer.status == 204 && attributes(set_cookie(&answer)).contains(&"Max-Age=0"));
        renewed.get("/api/users").refused(401, "needs a user");
        assert_eq!(other.get(PATH).ok(), expected);

        broker.stop();
        let log = Vec::from_iter(broker.rest_of_log());
        let count = |what| log.iter().filter(|it| it.contains(what) && it.contains(r#"by="admin""#)).count();
        assert_eq!(["signed in as administrator", "added user", "signed out"].map(count), [3, 1, 1]);
        let token = cookie.split(['=', ';']).nth(1).unwrap();
        assert!(!log.iter().any(|line| line.contains(token) || line.contains(ADMIN.1)));
    }
}

#[test]
fn a_session_ends_for_good_with_its_users_password_or_role() {
    let broker = Broker::start(2);
    let (nobody, admin) = (Api::of(&broker), Api::of(&broker).add_administrator());
    admin.add_user(json!({ "name": "m", "password": "p", "monitor": true, "admin": true }));
    let definitions = super::export(&admin);
    let own = browser(&nobody, &sign_in(&nobody, "m", "p"));
    admin.change_user("m", json!({ "admin": false }));
    assert_eq!(own.get(PATH).ok()["role"], "monitor");
    own.call("DELETE", "/api/users/m", "").refused(403, "not an administrator");

    for (method, body) in [
        ("PATCH", json!({ "password": "new" })),
        ("PATCH", json!({ "disabled": true })),
        ("PATCH", json!({ "monitor": false, "admin": false })),
        ("DELETE", json!({})),
    ] {
        let own = browser(&nobody, &sign_in(&nobody, "m", "p"));
        own.get(PATH).ok();
        admin.call(method, "/api/users/m", body).ok();
        super::import(&admin, &definitions);
        own.get(PATH).refused(401, "needs a user");
    }
}

#[test]
fn guest_has_no_session_and_the_console_gets_no_challenge() {
    let broker = Broker::start(1);
    let (nobody, console) = (Api::of(&broker), Api::of(&broker).with("X-Requested-With", "corecast"));
    assert_eq!(console.get(PATH).ok(), json!({ "name": "guest", "role": "administrator", "guest": true }));
    let guest = browser(&console, &sign_in(&console, "guest", "guest"));
    nobody.add_administrator().add_user(json!({ "name": "plain", "password": "p" }));
    assert_eq!((guest.get(PATH).ok(), console.get(PATH).status), (Value::Null, 200));
    assert!(nobody.get(PATH).head.contains("www-authenticate: Basic"));

    for (answer, status, cause) in [
        (console.get("/api/users"), 401, "needs a user"),
        (sign_in(&console, ADMIN.0, "wrong"), 401, "the user or the password is wrong"),
        (sign_in(&console, "", ""), 401, "needs a user"),
        (sign_in(&console, "plain", "p"), 403, "not an administrator or a monitor"),
        (sign_in(&console, "a", &"x".repeat(9000)), 413, "over the limit"),
        (console.call("POST", PATH, json!({ "name": "a" })), 400, "missing field `password`"),
    ] {
        assert!(!answer.head.contains("www-authenticate") && !answer.head.contains("set-cookie"), "{answer:?}");
        answer.refused(status, cause);
    }
    broker.await_log("HTTP login refused");
}

#[test]
fn over_tls_the_cookie_is_secure() {
    let secured = Secured::start(1, "");
    let api = Api::of(&secured.broker);
    api.add_administrator();
    let head_over_tls = |request: String| {
        let mut stream = secured.wrap(api.connect());
        stream.write_all(request.as_bytes()).unwrap();
        Vec::from_iter(BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()))
    };
    let body = json!({ "name": ADMIN.0, "password": ADMIN.1 }).to_string();
    let head = head_over_tls(api.head("POST", PATH, body.len()) + &body);
    let cookie = head.iter().find_map(|line| line.strip_prefix("set-cookie: ")).unwrap();
    assert!(cookie.starts_with("__Host-corecast-") && attributes(cookie).contains(&"Secure"), "{cookie}");
    let own = api.with("Cookie", cookie.split(';').next().unwrap());
    assert_eq!(head_over_tls(own.head("GET", PATH, 0))[0], "HTTP/1.1 200 OK");

    let proxied = api.with("Origin", &format!("https://{}", secured.broker.http));
    assert!(attributes(set_cookie(&sign_in(&proxied, ADMIN.0, ADMIN.1))).contains(&"Secure"));
}
