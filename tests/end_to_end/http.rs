//! Calls the HTTP API, over a bare socket so that a test can send any header.

use std::io::{Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{Broker, PATIENCE};

/// The administrator that [`Api::add_administrator`] makes, and its password.
pub const ADMIN: (&str, &str) = ("admin", "admin-secret");

#[derive(Clone)]
pub struct Api {
    address: String,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    /// Null if there is none.
    pub body: Value,
}

impl Api {
    /// It gives no login, and so is guest until there is an administrator.
    pub fn of(broker: &Broker) -> Self {
        let api = Self { address: broker.http.clone(), headers: Vec::new() };
        api.with("Host", &broker.http).with("Content-Type", "application/json").with("Connection", "close")
    }

    /// Adds a header, or replaces the one of that name.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let others = self.headers.iter().filter(|(other, _)| other != name).cloned();
        Self { address: self.address.clone(), headers: others.chain([(name.into(), value.into())]).collect() }
    }

    pub fn as_user(&self, name: &str, password: &str) -> Self {
        self.with("Authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))))
    }

    /// Adds [`ADMIN`], which ends guest, and gives the API with its login.
    pub fn add_administrator(&self) -> Self {
        self.add_user(json!({ "name": ADMIN.0, "password": ADMIN.1, "admin": true }));
        self.as_user(ADMIN.0, ADMIN.1)
    }

    #[track_caller]
    pub fn add_user(&self, user: Value) -> Value {
        self.call("POST", "/api/users", user).ok()
    }

    #[track_caller]
    pub fn change_user(&self, name: &str, fields: Value) -> Value {
        self.call("PATCH", &format!("/api/users/{name}"), fields).ok()
    }

    pub fn get(&self, path: &str) -> Answer {
        self.call("GET", path, "")
    }

    pub fn call(&self, method: &str, path: &str, body: impl ToString) -> Answer {
        let (mut stream, body) = (self.connect(), body.to_string());
        stream.write_all((self.head(method, path, body.len()) + &body).as_bytes()).unwrap();
        Answer::read(stream)
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// A request without its body.
    pub fn head(&self, method: &str, path: &str, body_len: usize) -> String {
        let headers = self.headers.iter().fold(String::new(), |all, (name, value)| format!("{all}{name}: {value}\r\n"));
        format!("{method} {path} HTTP/1.1\r\n{headers}Content-Length: {body_len}\r\n\r\n")
    }
}

impl Answer {
    /// Reads until the broker closes the connection.
    pub fn read(stream: impl Read) -> Self {
        let text = std::io::read_to_string(stream).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").expect("there is an answer");
        let body = if body.is_empty() { Value::Null } else { serde_json::from_str(body).unwrap() };
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body }
    }

    /// Gives the body, having checked for success.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!((200..300).contains(&self.status), "{self:?}");
        self.body
    }

    /// Gives the reason, having checked the status, and that it holds `cause`.
    #[track_caller]
    pub fn refused(self, status: u16, cause: &str) -> String {
        let reason = self.body["error"].as_str().unwrap_or_default();
        assert!(self.status == status && reason.contains(cause), "{self:?}");
        reason.into()
    }
}
