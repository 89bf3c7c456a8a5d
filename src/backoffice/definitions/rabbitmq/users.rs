//! Translates RabbitMQ's users and their permissions into corecast's users. Storing them is left to the import.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::values::{pattern, whole_number};
use crate::access::{Password, PasswordHash, Patterns, RabbitAlgorithm, TopicPatterns, Topics, User};
use crate::backoffice::definitions::arguments::Arguments;
use crate::backoffice::definitions::entries::default_host;
use crate::backoffice::definitions::{Definitions, check_host_name, named, named_in, own};

#[derive(Deserialize)]
pub struct Entry {
    name: Arc<str>,
    password: Option<String>,
    password_hash: Option<String>,
    hashing_algorithm: Option<String>,
    tags: Option<Tags>,
    #[serde(default)]
    limits: Arguments,
    /// These keys belong to corecast's format. They are detected, since ignoring one would give the user other rights
    /// than were meant.
    admin: Option<IgnoredAny>,
    monitor: Option<IgnoredAny>,
    disabled: Option<IgnoredAny>,
    read: Option<IgnoredAny>,
    write: Option<IgnoredAny>,
    amqp: Option<IgnoredAny>,
    topics: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "wrong value; write a list of strings")]
enum Tags {
    List(Vec<String>),
    /// One string with commas, as older releases of RabbitMQ write the tags.
    WithCommas(String),
}

#[derive(Deserialize)]
pub struct Permission {
    user: Arc<str>,
    #[serde(default = "default_host")]
    pub vhost: Arc<str>,
    configure: String,
    write: String,
    read: String,
}

#[derive(Deserialize)]
pub struct TopicPermission {
    user: Arc<str>,
    #[serde(default = "default_host")]
    pub vhost: Arc<str>,
    exchange: String,
    write: String,
    read: String,
}

/// What a file says of a user. RabbitMQ knows nothing of read and write lists, so a user that exists keeps its own.
#[derive(Debug)]
pub struct Account {
    pub name: Arc<str>,
    /// The user's password, role and limit, or `None` if the file has only permissions for it.
    profile: Option<Profile>,
    amqp: BTreeMap<String, Arc<Patterns>>,
    topics: BTreeMap<String, Topics>,
}

#[derive(Debug)]
struct Profile {
    secret: Secret,
    admin: bool,
    monitor: bool,
    max_connections: Option<usize>,
}

#[derive(Debug)]
enum Secret {
    None,
    /// The password cannot be carried over, so one that has been set since stays.
    Unusable,
    Hash(PasswordHash),
    Plain(Password),
}

pub fn read(
    users: Vec<Entry>,
    permissions: Vec<Permission>,
    topics: Vec<TopicPermission>,
    all: &mut Definitions,
) -> Result<(), String> {
    let mut accounts = BTreeMap::new();
    let account = |name: &Arc<str>, profile| Account {
        name: name.clone(),
        profile,
        amqp: BTreeMap::new(),
        topics: BTreeMap::new(),
    };
    for user in users {
        if [user.admin, user.monitor, user.disabled, user.read, user.write, user.amqp, user.topics]
            .iter()
            .any(Option::is_some)
        {
            return Err(own::UNMARKED.into());
        }
        if let Err(why) = User::check_name(&user.name) {
            all.skip(named("user", &user.name), why);
        } else if accounts.insert(user.name.clone(), account(&user.name, Some(user.profile(all)))).is_some() {
            return Err(format!("{} is there twice; merge the two", named("user", &user.name)));
        }
    }
    // Rights that cannot be read are stored as none, or the user would keep the wider ones that it may have.
    for Permission { user, vhost, configure, write, read } in permissions {
        let what = named_in("the permissions of user", &user, &vhost);
        if check_host_name(&vhost).is_err() {
            all.skip(what, "no virtual host can have that name");
            continue;
        }
        let read_all =
            || Ok(Patterns { configure: pattern(&configure)?, write: pattern(&write)?, read: pattern(&read)? });
        let patterns = read_all().unwrap_or_else(|why: String| {
            all.skip(what, format_args!("{why}; the user has no right there until you correct it"));
            Patterns::default()
        });
        let account = accounts.entry(user.clone()).or_insert_with(|| account(&user, None));
        account.amqp.insert(vhost.to_string(), Arc::new(patterns));
    }
    for TopicPermission { user, vhost, exchange, write, read } in topics {
        let what = format!("{} {}", named("the topic permission of", &user), named_in("on", &exchange, &vhost));
        if check_host_name(&vhost).is_err() {
            all.skip(what, "no virtual host can have that name");
            continue;
        }
        let read_both = || Ok(TopicPatterns { write: pattern(&write)?, read: pattern(&read)? });
        let patterns = read_both().unwrap_or_else(|why: String| {
            all.skip(what, format_args!("{why}; the user may use no routing key there until you correct it"));
            TopicPatterns::closed()
        });
        let account = accounts.entry(user.clone()).or_insert_with(|| account(&user, None));
        account.topics.entry(vhost.to_string()).or_default().insert(exchange, patterns);
    }
    all.rabbitmq_users = accounts.into_values().collect();
    Ok(())
}

impl Entry {
    fn profile(&self, all: &mut Definitions) -> Profile {
        let mut skip = |part: String, why: &str| all.skip(named(&format!("{part} of user"), &self.name), why);
        let secret = self.secret().unwrap_or_else(|why| {
            skip("the password".into(), &format!("{why}; set one with `corecast user passwd`"));
            Secret::Unusable
        });
        let tags = match &self.tags {
            Some(Tags::List(tags)) => tags.iter().map(String::as_str).collect(),
            Some(Tags::WithCommas(tags)) => tags.split(',').map(str::trim).collect(),
            None => Vec::new(),
        };
        let (admin, monitor) = (tags.contains(&"administrator"), tags.contains(&"monitoring"));
        // In RabbitMQ, monitoring includes management.
        let is_covered = |tag: &str| admin || tag.is_empty() || monitor && ["monitoring", "management"].contains(&tag);
        for tag in tags.iter().filter(|tag| !is_covered(tag)) {
            skip(named("the tag", tag), "only administrator and monitoring mean something here");
        }
        let mut max_connections = None;
        for (name, limit) in &self.limits.0 {
            match (name.as_str(), whole_number(limit)) {
                // A negative limit means that there is none.
                ("max-connections", Some(limit)) => max_connections = usize::try_from(limit).ok(),
                _ => skip(named("the limit", name), "only a whole number of max-connections means something here"),
            }
        }
        Profile { secret, admin, monitor, max_connections }
    }

    fn secret(&self) -> Result<Secret, &'static str> {
        let hash = match (self.password_hash.as_deref().unwrap_or(""), self.password.as_deref().unwrap_or("")) {
            ("", "") => return Ok(Secret::None),
            ("", plain) => {
                return Password::new(plain.as_bytes()).map(Secret::Plain).or(Err("it is too long, or has a NUL"));
            }
            (hash, _) => hash,
        };
        // A hash is 4 bytes of salt and a digest, so its length tells the algorithm where the file does not.
        let (name, algorithm) = match BASE64_STANDARD.decode(hash).or(Err("its hash is not base64"))?.len() {
            20 => return Err("its hash is MD5, which is too weak"),
            36 => ("sha256", RabbitAlgorithm::Sha256),
            68 => ("sha512", RabbitAlgorithm::Sha512),
            _ => return Err("its hash has the length of neither SHA-256 nor SHA-512"),
        };
        if self.hashing_algorithm.as_ref().is_some_and(|named| !named.to_ascii_lowercase().ends_with(name)) {
            return Err("its hash was not made with its hashing_algorithm, or that is not SHA-256 or SHA-512");
        }
        PasswordHash::of_rabbitmq(algorithm, hash).map(Secret::Hash).or(Err("its hash is damaged"))
    }
}

impl Account {
    /// Merges the account into the `old` user of its name, or returns `None` if it has only permissions and there is no
    /// such user. It may hash a password, which is slow.
    pub fn into_user(self, old: Option<&User>) -> Option<User> {
        let mut user = match (old, &self.profile) {
            (Some(old), _) => old.clone(),
            (None, Some(Profile { admin: true, .. })) => {
                User { amqp: BTreeMap::new(), ..User::administrator(&self.name) }
            }
            (None, Some(_)) => User { name: self.name, ..User::default() },
            (None, None) => return None,
        };
        if let Some(Profile { admin, monitor, .. }) = self.profile {
            let is_demoted = user.admin && !admin;
            user.change_role(admin, monitor);
            // RabbitMQ gives a user no patterns but those in the file, not even for server-named queues.
            if is_demoted {
                user.amqp.clear();
            }
        }
        user.amqp.extend(self.amqp);
        for (host, topics) in self.topics {
            user.topics.entry(host).or_default().extend(topics);
        }
        let Some(Profile { secret, max_connections, .. }) = self.profile else { return Some(user) };
        match max_connections.map(NonZeroUsize::new) {
            Some(None) => user.disabled = true,
            limit => user.max_connections = limit.unwrap_or(user.max_connections),
        }
        user.password_hash = match secret {
            Secret::None => None,
            Secret::Unusable => user.password_hash,
            Secret::Hash(hash) => Some(hash),
            // A new salt would make every import a change.
            Secret::Plain(plain) => user.password_hash.filter(|hash| hash.is_of(&plain)).or_else(|| Some(plain.hash())),
        };
        Some(user)
    }
}
