//! Makes a broker have what a file has. Nothing is removed, and what is there already costs no write.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arguments::Arguments;
use super::entries::BindingEntry;
use super::export::Snapshot;
use super::rabbitmq::Account;
use super::{Definitions, Skipped, named, named_in};
use crate::access::User;
use crate::backoffice::error::ApiError;
use crate::backoffice::{Office, aside};
use crate::broker::{Broker, CatalogError, Outcome, Reply, Request};
use crate::config::Policy;
use crate::session::declaration::{check_same_exchange, check_same_queue};
use crate::shard::Stopped;
use crate::store::{Binding, Definition, Exchange, Queue, Resource, Setting};

/// How many requests wait at the clerk at once. A client's declaration may have to wait behind as many.
const WINDOW: usize = 64;
const CHANGED_MEANWHILE: &str = "a client has deleted it or one of its ends meanwhile; import again";

/// What an import has done.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Report {
    changed: Counts,
    /// How many definitions were there already.
    unchanged: usize,
    pub skipped: Vec<Skipped>,
    /// Whether it has made the first administrator.
    pub guest_ended: bool,
}

#[derive(Debug, Default, Deserialize, Serialize)]
struct Counts {
    users: usize,
    virtual_hosts: usize,
    policies: usize,
    exchanges: usize,
    queues: usize,
    bindings: usize,
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { users, virtual_hosts, policies, exchanges, queues, bindings } = self.changed;
        write!(
            f,
            "added or changed {users} user(s), {virtual_hosts} virtual host(s), {policies} policy(ies), {exchanges} \
             exchange(s), {queues} queue(s) and {bindings} binding(s); {} unchanged, {} not imported",
            self.unchanged,
            self.skipped.len()
        )
    }
}

/// What the broker has, or has been asked for.
#[derive(Default)]
struct Known {
    users: HashMap<Arc<str>, Arc<User>>,
    hosts: HashSet<Arc<str>>,
    policies: HashMap<String, Policy>,
    exchanges: HashMap<Resource, Arc<Exchange>>,
    queues: HashMap<Resource, Arc<Queue>>,
    /// With their arguments as a file would give them, since clients differ in how wide they make a number.
    bindings: HashSet<Binding>,
}

struct Import<'o> {
    office: &'o Office,
    known: Known,
    report: Report,
}

impl From<Snapshot> for Known {
    fn from(snapshot: Snapshot) -> Self {
        let mut known = Self {
            users: snapshot.users.into_iter().map(|user| (user.name.clone(), user)).collect(),
            hosts: snapshot.virtual_hosts.into_iter().collect(),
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
    /// Only a full disk, the limit on definitions or a stop can end it part way. Importing again then does the rest.
    pub async fn import(self, office: &Office) -> Result<Report, ApiError> {
        let (snapshot, had_administrator) = office.look(|it| (Snapshot::take(it), it.has_administrator())).await?;
        let report = Report { skipped: self.skipped, ..Report::default() };
        let mut import = Import { office, known: aside(|| snapshot.into()).await?, report };
        import.virtual_hosts(self.virtual_hosts).await?;
        import.policies(self.policies).await?;
        import.exchanges(self.exchanges).await?;
        import.queues(self.queues).await?;
        import.bindings(self.bindings).await?;
        // These come last, so that an import that ends part way leaves its caller able to repeat it.
        import.users(self.users, self.rabbitmq_users).await?;
        let guest_ended = !had_administrator && office.look(Broker::has_administrator).await?;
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

    /// The clerk takes them in order, and never waits for this thread within a window.
    async fn ask_all<T>(&self, items: Vec<T>, request: fn(&T) -> Request) -> Result<Vec<(T, Outcome)>, ApiError> {
        let ask = |request| {
            let controls = self.office.controls.clone();
            tokio::spawn(async move { controls.ask(request).await })
        };
        let (requests, mut outcomes) = (Vec::from_iter(items.iter().map(request)), Vec::new());
        for window in requests.chunks(WINDOW) {
            let (asked, mut failure) = (Vec::from_iter(window.iter().cloned().map(ask)), None);
            for outcome in asked {
                match outcome.await.map_err(|_| Stopped)?? {
                    Err(error @ (CatalogError::DiskFull | CatalogError::TooManyDefinitions)) => failure = Some(error),
                    outcome => outcomes.push(outcome),
                }
            }
            if let Some(error) = failure {
                return Err(ApiError::from(error).within("the import stopped part way, and can be repeated"));
            }
        }
        Ok(items.into_iter().zip(outcomes).collect())
    }

    async fn virtual_hosts(&mut self, mut hosts: Vec<Arc<str>>) -> Result<(), ApiError> {
        self.report.unchanged += hosts.extract_if(.., |host| !self.known.hosts.insert(host.clone())).count();
        let set = self.ask_all(hosts, |host| Request::Set(Setting::VirtualHost(host.clone()))).await?;
        self.report.changed.virtual_hosts = set.len();
        Ok(())
    }

    async fn policies(&mut self, mut policies: Vec<Policy>) -> Result<(), ApiError> {
        let is_in_force = |policy: &mut Policy| self.known.policies.get(&policy.scope.to_string()) == Some(policy);
        self.report.unchanged += policies.extract_if(.., is_in_force).count();
        let configured = self.office.settings.borrow().policy_scopes.clone();
        for policy in policies.extract_if(.., |policy| configured.contains(&policy.scope)) {
            self.skip(format_args!("policy for {}", policy.scope), "the config file has another; take that out");
        }
        let set = self.ask_all(policies, |policy| Request::Set(Setting::Policy(Arc::new(policy.clone())))).await?;
        self.report.changed.policies = set.len();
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
            // A client may have been quicker.
            let Reply::Exchange(made) = outcome? else { continue };
            match check_same_exchange(&wanted, &made) {
                Ok(()) => self.report.changed.exchanges += 1,
                Err(fault) => self.tally("exchange", &made.resource, Err(differs(fault))),
            }
            self.known.exchanges.insert(made.resource.clone(), made);
        }
        Ok(())
    }

    async fn queues(&mut self, queues: Vec<Queue>) -> Result<(), ApiError> {
        let mut new = Vec::new();
        for queue in queues.into_iter().map(Arc::new) {
            match (self.known.check_host(&queue.resource), self.known.queues.get(&queue.resource).cloned()) {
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
                Err(why) => self.skip(entry, why),
            }
            // Other requests and signals need this thread too.
            tokio::task::consume_budget().await;
        }
        let define = |(_, binding): &(_, Arc<Binding>)| Request::Define(Definition::Binding(binding.clone()));
        for ((entry, _), outcome) in self.ask_all(new, define).await? {
            match outcome? {
                Reply::Stale => self.skip(entry, CHANGED_MEANWHILE),
                _ => self.report.changed.bindings += 1,
            }
        }
        Ok(())
    }

    async fn users(&mut self, mut users: Vec<User>, accounts: Vec<Account>) -> Result<(), ApiError> {
        for account in accounts {
            let (what, old) =
                (named("the permissions of user", &account.name), self.known.users.get(&account.name).cloned());
            match aside(move || account.into_user(old.as_deref())).await? {
                Some(user) => users.push(user),
                None => self.skip(what, "there is no such user; add it to the file"),
            }
        }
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

fn differs(how: impl Into<String>) -> String {
    format!("another of its name is there, and stays: {}", how.into())
}
