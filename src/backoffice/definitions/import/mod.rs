//! Adds to a broker what a file of definitions has, through requests to the catalog controller. Nothing else is
//! removed, and what is there already costs no write. Reading the file is left to the parent module.

mod policies;
mod streams;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::arguments::Arguments;
use super::entries::BindingEntry;
use super::export::Snapshot;
use super::rabbitmq::Account;
use super::{Definitions, Skipped, named, named_in};
use crate::access::{Password, User};
use crate::backoffice::error::ApiError;
use crate::backoffice::{Office, run_blocking};
use crate::catalog::declared_config;
use crate::catalog::give_default_type;
use crate::catalog::{Binding, Definition, Exchange, Queue, Resource, Setting, SettingName};
use crate::catalog::{CatalogError, Reply, Request, Response};
use crate::config::{Policy, QueueKind};
use crate::protocol::amqp::equivalence::{check_same_exchange, check_same_queue};
use crate::shard::Stopped;

/// How many requests wait at the catalog controller at once. A client's declaration may have to wait behind as many.
const MAX_PENDING_REQUESTS: usize = 64;
const PART_WAY: &str = "the import stopped part way, and can be repeated";
const CHANGED_MEANWHILE: &str = "a client has deleted it or one of its ends meanwhile; import again";

/// What an import has done.
#[derive(Debug, Default, Deserialize, Serialize, ToSchema)]
#[schema(as = ImportReport)]
pub struct Report {
    changed: Counts,
    /// How many definitions were there already.
    unchanged: usize,
    pub skipped: Vec<Skipped>,
    /// What the administrator should know about things that were carried over.
    #[serde(default)]
    #[schema(required)]
    pub notices: Vec<String>,
    /// Whether the import has made the first administrator.
    pub guest_ended: bool,
}

#[derive(Debug, Default, Deserialize, Serialize, ToSchema)]
#[schema(as = ImportCounts)]
struct Counts {
    users: usize,
    virtual_hosts: usize,
    policies: usize,
    exchanges: usize,
    queues: usize,
    bindings: usize,
    /// This and the count of their consumers are left out while they are 0.
    #[serde(default, skip_serializing_if = "is_zero")]
    streams: usize,
    #[serde(default, skip_serializing_if = "is_zero")]
    consumers: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { users, virtual_hosts, policies, exchanges, queues, bindings, streams, consumers } = self.changed;
        let of_streams = match streams + consumers {
            0 => String::new(),
            _ => format!("{streams} stream(s), {consumers} consumer(s), "),
        };
        write!(
            f,
            "added or changed {users} user(s), {virtual_hosts} virtual host(s), {policies} policy(ies), {of_streams}\
             {exchanges} exchange(s), {queues} queue(s) and {bindings} binding(s); {} unchanged, {} not imported",
            self.unchanged,
            self.skipped.len()
        )
    }
}

/// The definitions that the broker has, or that this import has asked it to add.
#[derive(Default)]
struct Known {
    users: HashMap<Arc<str>, Arc<User>>,
    hosts: HashSet<Arc<str>>,
    default_queue_types: BTreeMap<Arc<str>, QueueKind>,
    policies: HashMap<String, Policy>,
    exchanges: HashMap<Resource, Arc<Exchange>>,
    queues: HashMap<Resource, Arc<Queue>>,
    /// The bindings, with their arguments as a file would give them, since clients differ in how wide they make a
    /// number.
    bindings: HashSet<Binding>,
}

struct Import<'o> {
    office: &'o Office,
    known: Known,
    /// The exchanges that lead nowhere because all their bindings were left out.
    dead_ends: HashSet<Resource>,
    lost_queues: HashSet<Resource>,
    report: Report,
}

impl From<Snapshot> for Known {
    fn from(snapshot: Snapshot) -> Self {
        let mut known = Self {
            users: snapshot.users.into_iter().map(|user| (user.name.clone(), user)).collect(),
            hosts: snapshot.virtual_hosts.into_iter().collect(),
            default_queue_types: snapshot.default_queue_types,
            policies: snapshot.policies.into_iter().map(|policy| (policy.scope.to_string(), policy)).collect(),
            ..Self::default()
        };
        for definition in snapshot.topology {
            match definition {
                Definition::Exchange(exchange) => _ = known.exchanges.insert(exchange.resource.clone(), exchange),
                Definition::Queue(queue) => _ = known.queues.insert(queue.resource.clone(), queue),
                Definition::Binding(binding) => {
                    let arguments = Arguments::from(&binding.arguments).to_table().ok();
                    known.bindings.extend(arguments.map(|arguments| Binding { arguments, ..Binding::clone(&binding) }));
                }
            }
        }
        known
    }
}

impl Known {
    fn exchange(&self, resource: &Resource) -> Option<Arc<Exchange>> {
        let built_in = || Exchange::built_in(&resource.host).find(|exchange| exchange.resource == *resource);
        self.exchanges.get(resource).cloned().or_else(built_in).filter(|_| self.hosts.contains(&resource.host))
    }

    fn check_host(&self, Resource { host, .. }: &Resource) -> Result<(), String> {
        let missing = || format!("there is no {}; add it to the file", named("virtual host", host));
        self.hosts.contains(host).then_some(()).ok_or_else(missing)
    }
}

impl Definitions {
    /// Applies the definitions. Only a full disk, the limit on definitions or a stop can end it part way. Importing
    /// again then does the rest.
    pub async fn import(self, office: &Office) -> Result<Report, ApiError> {
        let (snapshot, had_administrator) =
            office.look(|it| (Snapshot::take(it), it.catalog().users().has_administrator())).await?;
        let report = Report { skipped: self.skipped, ..Report::default() };
        let mut import = Import {
            office,
            known: run_blocking(|| snapshot.into()).await?,
            dead_ends: HashSet::new(),
            lost_queues: self.lost_queues,
            report,
        };
        import.virtual_hosts(self.virtual_hosts, self.default_queue_types).await?;
        import.exchanges(self.exchanges).await?;
        import.queues(self.queues, self.queues_take_default_type).await?;
        import.bindings(self.bindings).await?;
        import.note_dead_ends();
        // A policy may make dead letters of waiting messages at once, so their way must be there first.
        import.policies(self.policies).await?;
        // The users come late, so that an import that ends part way leaves its caller able to repeat it.
        import.users(self.users, self.rabbitmq_users).await?;
        // A stream is made with its user's rights, so that user must be there.
        import.streams(self.streams).await?;
        let guest_ended = !had_administrator && office.has_administrator().await?;
        Ok(Report { guest_ended, ..import.report })
    }
}

impl Import<'_> {
    fn skip(&mut self, what: impl Display, why: impl Display) {
        self.report.skipped.push(Skipped::new(what, why));
    }

    fn tally(&mut self, kind: &str, resource: &Resource, sameness: Result<(), String>) {
        match sameness {
            Ok(()) => self.report.unchanged += 1,
            Err(why) => self.skip(named_in(kind, &resource.name, &resource.host), why),
        }
    }

    /// Sends a request for each item, a window at a time, and pairs each item with its result. The catalog controller
    /// takes them in order, and never waits for this thread within a window.
    async fn ask_all<T>(&self, items: Vec<T>, request: fn(&T) -> Request) -> Result<Vec<(T, Response)>, ApiError> {
        let ask = |request| {
            let controls = self.office.controls.clone();
            tokio::spawn(async move { controls.ask(request).await })
        };
        let (requests, mut outcomes) = (Vec::from_iter(items.iter().map(request)), Vec::new());
        for window in requests.chunks(MAX_PENDING_REQUESTS) {
            let (asked, mut failure) = (Vec::from_iter(window.iter().cloned().map(ask)), None);
            for outcome in asked {
                match outcome.await.map_err(|_| Stopped)?? {
                    Err(error @ (CatalogError::DiskFull | CatalogError::TooManyDefinitions)) => failure = Some(error),
                    outcome => outcomes.push(outcome),
                }
            }
            if let Some(error) = failure {
                return Err(ApiError::from(error).within(PART_WAY));
            }
        }
        Ok(items.into_iter().zip(outcomes).collect())
    }

    async fn virtual_hosts(
        &mut self,
        mut hosts: Vec<Arc<str>>,
        types: BTreeMap<Arc<str>, QueueKind>,
    ) -> Result<(), ApiError> {
        let there = Vec::from_iter(hosts.extract_if(.., |host| !self.known.hosts.insert(host.clone())));
        let added = self.ask_all(hosts, |host| Request::Set(Setting::VirtualHost(host.clone()))).await?;
        let mut retyped = Vec::new();
        for (host, kind) in types {
            if !self.known.hosts.contains(&host) {
                self.skip(
                    named("the default queue type of virtual host", &host),
                    "there is no such host; add it to the file",
                );
            } else if self.known.default_queue_types.insert(host.clone(), kind).unwrap_or_default() != kind {
                retyped.push((host, kind));
            }
        }
        let retyped = self.ask_all(retyped, |(host, kind)| match kind {
            QueueKind::Classic => Request::Unset(SettingName::DefaultQueueType(host.clone())),
            _ => Request::Set(Setting::DefaultQueueType(host.clone(), *kind)),
        });
        let retyped = retyped.await?.into_iter().map(|((host, _), _)| host);
        let changed: HashSet<_> = added.into_iter().map(|(host, _)| host).chain(retyped).collect();
        self.report.unchanged += there.iter().filter(|host| !changed.contains(*host)).count();
        self.report.changed.virtual_hosts = changed.len();
        Ok(())
    }

    async fn exchanges(&mut self, exchanges: Vec<Exchange>) -> Result<(), ApiError> {
        let mut new = Vec::new();
        for exchange in exchanges.into_iter().map(Arc::new) {
            match (self.known.check_host(&exchange.resource), self.known.exchange(&exchange.resource)) {
                (Ok(()), None) => {
                    self.known.exchanges.insert(exchange.resource.clone(), exchange.clone());
                    new.push(exchange);
                }
                (Ok(()), Some(it)) => {
                    self.tally("exchange", &it.resource, check_same_exchange(&exchange, &it).map_err(differs))
                }
                (no_host, _) => self.tally("exchange", &exchange.resource, no_host),
            }
        }
        for (wanted, outcome) in self.ask_all(new, |it| Request::Define(Definition::Exchange(it.clone()))).await? {
            // A client may have declared an exchange of that name meanwhile, so the result is compared with the file's.
            let Reply::Exchange(made) = outcome? else { continue };
            match check_same_exchange(&wanted, &made) {
                Ok(()) => self.report.changed.exchanges += 1,
                Err(fault) => self.tally("exchange", &made.resource, Err(differs(fault))),
            }
            self.known.exchanges.insert(made.resource.clone(), made);
        }
        Ok(())
    }

    async fn queues(&mut self, queues: Vec<Queue>, take_default_type: bool) -> Result<(), ApiError> {
        let mut new = Vec::new();
        for mut queue in queues {
            let existing = self.known.queues.get(&queue.resource).cloned();
            if take_default_type && let Some(&kind) = self.known.default_queue_types.get(&queue.resource.host) {
                give_default_type(&mut queue, kind, existing.as_deref());
            }
            let queue = Arc::new(queue);
            match (self.known.check_host(&queue.resource), existing) {
                (Ok(()), None) => {
                    self.known.queues.insert(queue.resource.clone(), queue.clone());
                    new.push(queue);
                }
                (Ok(()), Some(it)) => self.tally("queue", &it.resource, check_same_queue(&queue, &it).map_err(differs)),
                (no_host, _) => self.tally("queue", &queue.resource, no_host),
            }
        }
        for (wanted, outcome) in self.ask_all(new, |it| Request::Define(Definition::Queue(it.clone()))).await? {
            let Reply::Queue { queue: made, .. } = outcome? else {
                self.known.queues.remove(&wanted.resource);
                self.tally("queue", &wanted.resource, Err(CHANGED_MEANWHILE.into()));
                continue;
            };
            match check_same_queue(&wanted, &made) {
                Ok(()) => self.report.changed.queues += 1,
                Err(fault) => self.tally("queue", &made.resource, Err(differs(fault))),
            }
            self.known.queues.insert(made.resource.clone(), made);
        }
        Ok(())
    }

    async fn bindings(&mut self, entries: Vec<BindingEntry>) -> Result<(), ApiError> {
        let mut new = Vec::new();
        for entry in entries {
            let queue = |name: &_| self.known.queues.get(name).filter(|it| it.connection.is_none()).map(|it| it.id);
            match entry.read(|name| self.known.exchange(name), queue) {
                Ok(binding) if self.known.bindings.insert(binding.clone()) => new.push((entry, Arc::new(binding))),
                Ok(_) => self.report.unchanged += 1,
                Err(why) => {
                    self.dead_ends.insert(Resource { host: entry.vhost.clone(), name: entry.source.clone() });
                    self.skip(entry, why);
                }
            }
            // Other requests and signals need this thread too.
            tokio::task::consume_budget().await;
        }
        self.known.bindings.iter().for_each(|binding| _ = self.dead_ends.remove(&binding.source));
        let define = |(_, binding): &(_, Arc<Binding>)| Request::Define(Definition::Binding(binding.clone()));
        for ((entry, _), outcome) in self.ask_all(new, define).await? {
            match outcome? {
                Reply::Stale => self.skip(entry, CHANGED_MEANWHILE),
                _ => self.report.changed.bindings += 1,
            }
        }
        Ok(())
    }

    /// Names the queues and exchanges whose own arguments pass messages to an exchange that now leads nowhere.
    fn note_dead_ends(&mut self) {
        let Known { queues, exchanges, .. } = &self.known;
        let queues = queues.values().map(|it| ("queue", &it.resource, declared_config(it).dead_letter_exchange));
        let exchanges = exchanges
            .values()
            .map(|it| ("exchange", &it.resource, it.alternate().and_then(|name| Some(name.text()?.into()))));
        let mut notices = Vec::from_iter(queues.chain(exchanges).filter_map(|(kind, Resource { host, name }, next)| {
            let next = Resource { host: host.clone(), name: String::from_utf8_lossy(&next?).into() };
            self.dead_ends.contains(&next).then(|| {
                let (what, next) = (named_in(kind, name, host), named("exchange", &next.name));
                format!("what {what} passes on to {next} is dropped, since that exchange's bindings were not imported; correct them before clients publish")
            })
        }));
        notices.sort();
        self.report.notices.extend(notices);
    }

    async fn users(&mut self, mut users: Vec<User>, accounts: Vec<Account>) -> Result<(), ApiError> {
        for account in accounts {
            let (what, old) =
                (named("the permissions of user", &account.name), self.known.users.get(&account.name).cloned());
            match run_blocking(move || account.into_user(old.as_deref())).await? {
                Some(user) => users.push(user),
                None => self.skip(what, "there is no such user; add it to the file"),
            }
        }
        let guest = users.iter().find(|user| &*user.name == User::GUEST && !user.disabled).cloned();
        self.report.notices.extend(run_blocking(move || notice_of_guest(&guest?)).await?);
        let is_there = |user: &mut User| self.known.users.get(&user.name).is_some_and(|old| **old == *user);
        self.report.unchanged += users.extract_if(.., is_there).count();
        // A new administrator must be there before the last of the old ones can be demoted.
        users.sort_by_key(|user| !user.can_administer());
        for (user, outcome) in self.ask_all(users, |user| Request::Set(Setting::User(Arc::new(user.clone())))).await? {
            match outcome {
                Ok(_) => self.report.changed.users += 1,
                Err(why) => self.skip(named("user", &user.name), why),
            }
        }
        Ok(())
    }
}

/// Returns a warning about the user `guest`, which most of RabbitMQ's exports still have. This checks a password, which
/// may be slow.
fn notice_of_guest(guest: &User) -> Option<String> {
    let is_well_known = guest.password_hash.as_ref()?.is_of(&Password::new(User::GUEST.as_bytes()).ok()?);
    let role = if guest.admin { "the administrator" } else { "the user" };
    let password = if is_well_known { "the well-known password \"guest\"" } else { "the password that it had" };
    Some(format!(
        "the file has {role} \"guest\", who can log in from the broker's machine with {password}; change it with \
         `corecast user passwd guest`, or remove the user"
    ))
}

fn differs(how: impl Into<String>) -> String {
    format!("another of its name is there, and stays: {}", how.into())
}
