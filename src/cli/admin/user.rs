//! The `user` command, which turns flags into requests to `/api/users`. The broker checks the rights, and `password`
//! gets the passwords.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::GUEST_ENDED;
use super::api::Api;
use super::password::Source;
use super::screen::{self, Column, cell};
use crate::access::AccessList;
use crate::cli::connection::note;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    api: Api,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a user
    Add {
        name: String,
        #[command(flatten)]
        rights: Rights,
        #[command(flatten)]
        password: Source,
    },
    /// List the users
    List {
        /// Print a JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Change a user's rights. What is not named stays as it is
    Set {
        name: String,
        #[command(flatten)]
        rights: Rights,
        /// Make it an administrator no longer. It loses every right that other flags do not give
        #[arg(long, conflicts_with = "admin")]
        no_admin: bool,
        /// Make it a monitor no longer
        #[arg(long, conflicts_with = "monitor")]
        no_monitor: bool,
        /// Take away its right to other users' streams
        #[arg(long, conflicts_with = "manage_streams")]
        no_manage_streams: bool,
        /// Let it log in again
        #[arg(long, conflicts_with = "disable")]
        enable: bool,
        /// Take away its rights in an AMQP virtual host
        #[arg(long, value_name = "VHOST")]
        no_amqp: Vec<String>,
    },
    /// Give a user a new password
    Passwd {
        name: String,
        #[command(flatten)]
        password: Source,
    },
    /// Remove a user, and its durable subscriptions
    Remove { name: String },
}

#[derive(clap::Args)]
struct Rights {
    /// What it may subscribe to: subject patterns and channel sets with commas, * for every subject, - for nothing
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    read: Option<String>,
    /// What it may publish to, likewise
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    write: Option<String>,
    /// Make it an administrator. A new one has every right that other flags do not narrow
    #[arg(long)]
    admin: bool,
    /// Make it a monitor, who may look at the console and the metrics, but not at messages, and may change nothing
    #[arg(long)]
    monitor: bool,
    /// Let it change, purge and delete the streams that other users have made
    #[arg(long)]
    manage_streams: bool,
    /// Its regular expressions for AMQP names in a virtual host, or in * for all. May be repeated
    #[arg(long, num_args = 4, value_names = ["VHOST", "CONFIGURE", "WRITE", "READ"])]
    amqp: Vec<String>,
    /// How many connections it may have, or none for no limit
    #[arg(long, value_name = "N", value_parser = connection_limit)]
    max_connections: Option<Value>,
    /// Keep it from logging in, and close its connections
    #[arg(long)]
    disable: bool,
}

fn connection_limit(text: &str) -> Result<Value, &'static str> {
    match text.parse::<NonZeroUsize>() {
        Ok(limit) => Ok(json!(limit)),
        Err(_) if text == "none" => Ok(Value::Null),
        Err(_) => Err("write a whole number above 0, or none"),
    }
}

impl Rights {
    /// Returns the API's fields for the flags that were given.
    fn fields(self) -> Value {
        let flags = [
            ("read", self.read.map(Value::from)),
            ("write", self.write.map(Value::from)),
            ("admin", self.admin.then_some(json!(true))),
            ("monitor", self.monitor.then_some(json!(true))),
            ("manage_streams", self.manage_streams.then_some(json!(true))),
            ("disabled", self.disable.then_some(json!(true))),
            ("max_connections", self.max_connections),
        ];
        let mut fields = Value::from_iter(flags.into_iter().filter_map(|(key, value)| Some((key, value?))));
        for [host, configure, write, read] in self.amqp.as_chunks().0 {
            fields["amqp"][host] = json!({ "configure": configure, "write": write, "read": read });
        }
        fields
    }
}

pub fn run(Args { action, api }: Args) -> Result<()> {
    let path = |name: &str| format!("/api/users/{}", utf8_percent_encode(name, NON_ALPHANUMERIC));
    let send = |method, path: &str, fields: Value| api.ask::<Value>(method, path, fields.to_string().into());
    match action {
        Action::Add { name, rights, password } => {
            let (mut fields, password) = (rights.fields(), password.get()?);
            (fields["name"], fields["password"]) = (json!(name), json!(password.text));
            describe("added", &send(Method::POST, "/api/users", fields)?);
            password.print_if_generated()
        }
        Action::List { json } => screen::print_items(&COLUMNS, &api.list("/api/users")?, json),
        Action::Set { name, rights, no_admin, no_monitor, no_manage_streams, enable, no_amqp } => {
            let mut fields = rights.fields();
            let switches = [
                ("admin", no_admin),
                ("monitor", no_monitor),
                ("manage_streams", no_manage_streams),
                ("disabled", enable),
            ];
            for (key, _) in switches.into_iter().filter(|(_, is_off)| *is_off) {
                fields[key] = json!(false);
            }
            no_amqp.iter().for_each(|host| fields["amqp"][host] = Value::Null);
            ensure!(fields != json!({}), "nothing to change; give a flag such as --read or --write");
            send(Method::PATCH, &path(&name), fields).map(|user| describe("changed", &user))
        }
        Action::Passwd { name, password } => {
            let password = password.get()?;
            let user = send(Method::PUT, &(path(&name) + "/password"), json!({ "password": password.text }))?;
            note(format_args!("changed the password of user {}", user["name"]));
            if user["guest_ended"] == true {
                note(GUEST_ENDED);
            }
            password.print_if_generated()
        }
        Action::Remove { name } => {
            api.call(Method::DELETE, &path(&name), Vec::new()).map(|_| note(format_args!("removed user {name:?}")))
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn role(user: &Value) -> String {
    let marks = [("disabled", true, ", disabled"), ("has_password", false, ", no password")];
    let roles = [("admin", "administrator"), ("monitor", "monitor")];
    let role = String::from(roles.iter().find(|(key, _)| user[key] == true).map_or("user", |(_, role)| role));
    marks.iter().filter(|(key, value, _)| user[key] == *value).fold(role, |role, (.., mark)| role + mark)
}

/// A short item may be read as channels where subjects were meant, so every change shows how the lists were read.
fn describe(verb: &str, user: &Value) {
    note(format_args!("{verb} {} ({})", user["name"], role(user)));
    note(format_args!("  read:  {}", text(&user["read_as"])));
    note(format_args!("  write: {}", text(&user["write_as"])));
    for (host, patterns) in user["amqp"].as_object().into_iter().flatten() {
        let [configure, write, read] = ["configure", "write", "read"].map(|right| text(&patterns[right]));
        note(format_args!("  AMQP in {host:?}: configure '{configure}', write '{write}', read '{read}'"));
    }
    for (host, topics) in user["topics"].as_object().into_iter().flatten() {
        for (exchange, patterns) in topics.as_object().into_iter().flatten() {
            let [write, read] = ["write", "read"].map(|right| text(&patterns[right]));
            note(format_args!("  routing keys on {exchange:?} in {host:?}: write '{write}', read '{read}'"));
        }
    }
    if let Some(limit) = user["max_connections"].as_u64() {
        note(format_args!("  connections: at most {limit}"));
    }
    for right in ["read", "write"] {
        let list: AccessList = text(&user[right]).parse().unwrap_or_default();
        list.doubts().for_each(|advice| note(format_args!("note: in --{right}, {advice}")));
    }
    if user["guest_ended"] == true {
        note(GUEST_ENDED);
    }
}

const COLUMNS: [Column; 6] = [
    Column::Left("NAME", |user| cell(&user["name"])),
    Column::Left("ROLE", role),
    Column::Left("CONNECTIONS", |user| {
        user["max_connections"].as_u64().map_or("any".into(), |limit| limit.to_string())
    }),
    Column::Left("VHOSTS", |user| {
        let hosts = user["amqp"].as_object().into_iter().flatten().map(|(host, _)| host.clone());
        hosts.reduce(|all, host| all + "," + &host).unwrap_or_else(|| "-".into())
    }),
    Column::Left("READ", |user| cell(&user["read_as"])),
    Column::Left("WRITE", |user| cell(&user["write_as"])),
];
