//! Decides what a request means for the catalog. Nothing here changes the catalog.

use std::sync::Arc;

use tracing::warn;

use super::amqp::{Binding, Definition, Queue, bindings_to_hand_over, declared_config};
use super::cache::CatalogCache;
use super::durable::{Durable, DurableId, DurableName};
use super::entries::Change;
use super::request::{CatalogError, Reply, Request, Requester, Tallies, Tally};
use super::setting::{Setting, SettingName};
use super::stream::{Action, Stream, StreamConfig, StreamError, StreamId, settle};
use crate::access::User;
use crate::address::{Pattern, quote};
use crate::config::QueueKind;
use crate::time::Timestamp;

const QUORUM_WARNING: &str =
    "a quorum queue is synced to disk but not replicated, since this is a single node; run a cluster, or keep backups";

pub enum Plan {
    Reply(Reply),
    /// The queue is there already, so its owner replies with its counts.
    CountQueue(Arc<Queue>),
    /// The partitions are asked for the counts of these durables.
    Census(Tallies),
    /// The request is planned again after these.
    First(Vec<Request>),
    /// The changes in `logged` are synced, and then every shard is sent `changes`. A full disk refuses them if
    /// `needs_room` is set, but it must not keep an operator from removing or restricting.
    Update {
        logged: Vec<Change>,
        needs_room: bool,
        changes: Arc<[Change]>,
        reply: Reply,
    },
}

/// What planning has to remember from one request to the next.
pub struct Planner {
    /// The boot of a single node, which does not log what is transient. A cluster does, so that it outlasts a controller.
    single_boot: Option<u32>,
    transient_queues: u64,
    has_warned_of_quorum: bool,
}

type Planned = Result<Plan, CatalogError>;

fn commit(change: Change, is_logged: bool, needs_room: bool, reply: Reply) -> Planned {
    let logged = Vec::from_iter(is_logged.then(|| change.clone()));
    Ok(Plan::Update { logged, needs_room, changes: [change].into(), reply })
}

fn uncounted<'d>(durables: impl IntoIterator<Item = &'d Arc<Durable>>) -> Tallies {
    durables.into_iter().map(|durable| (durable.clone(), Tally::default())).collect()
}

fn about(durable: &Arc<Durable>) -> Reply {
    Reply::Durables(uncounted([durable]))
}

impl Planner {
    pub fn alone(boot: u32) -> Self {
        Self { single_boot: Some(boot), ..Self::of_cluster() }
    }

    pub fn of_cluster() -> Self {
        Self { single_boot: None, transient_queues: 0, has_warned_of_quorum: false }
    }

    pub fn plan(&mut self, catalog: &CatalogCache, requester: Option<Requester>, request: Request) -> Planned {
        let topology = catalog.topology();
        let is_gone = |name| catalog.users().holder(name).is_none_or(|it| it.disabled);
        match request {
            Request::Open(name, pattern) => open_durable(catalog, name, pattern),
            Request::Delete(name) => match catalog.find_durable(&name) {
                Some(durable) => commit(Change::Deleted(durable.id), true, false, about(durable)),
                None => Err(CatalogError::NotFound(quote(name.name.as_bytes()))),
            },
            Request::List(user) => Ok(Plan::Census(uncounted(catalog.durables_of(&user)))),
            // Its user was removed while it was on its way, and a later user of that name must not inherit it.
            Request::Define(Definition::Binding(ref binding))
                if binding.user.as_deref().is_some_and(is_gone) && requester.is_some_and(|it| !it.is_operator) =>
            {
                Err(CatalogError::Revoked)
            }
            Request::Define(definition) => self.define(catalog, definition),
            Request::Undefine(Definition::Binding(binding), reply) => {
                self.remove(catalog, topology.bindings_like(&binding).cloned().map(Definition::Binding), reply)
            }
            Request::Undefine(definition, reply) => self.remove(catalog, [definition], reply),
            Request::DeleteExchange { resource, if_unused: true } if topology.is_source(&resource) => {
                Err(CatalogError::InUse)
            }
            Request::DeleteExchange { resource, .. } => {
                self.remove(catalog, topology.exchange(&resource).map(Definition::Exchange), Reply::Done)
            }
            Request::Release(id) => {
                self.remove(catalog, topology.queues_of(id).cloned().map(Definition::Queue), Reply::Done)
            }
            Request::Remove(definitions) => self.remove(catalog, definitions, Reply::Done),
            Request::HandOver(binding) => self.hand_over(catalog, binding),
            Request::Set(setting) => set(catalog, setting.name(), Some(setting)),
            Request::Unset(name) => set(catalog, name, None),
            // Its user was removed while it was on its way, and a later user of that name must not inherit it.
            Request::SetStream { ref user, .. }
                if is_gone(&user.name) && requester.is_some_and(|it| !it.is_operator) =>
            {
                Err(CatalogError::Revoked)
            }
            Request::SetStream { user, config, action, now } => set_stream(catalog, &user, *config, action, now),
            Request::DeleteStream { user, name } => {
                catalog.find_stream(&name).ok_or_else(StreamError::no_stream)?.check_change(&user)?;
                set(catalog, SettingName::Stream(name), None)
            }
            Request::SetRoster(roster)
                if roster.version != catalog.settings().roster().map_or(0, |it| it.version) + 1 =>
            {
                Ok(Plan::Reply(Reply::Stale))
            }
            // Adding a node may be the remedy for a full disk, so no limit refuses this.
            Request::SetRoster(roster) => commit(Change::Set(Setting::Roster(roster)), true, false, Reply::Done),
        }
    }

    fn define(&mut self, catalog: &CatalogCache, mut definition: Definition) -> Planned {
        let topology = catalog.topology();
        let Some(is_logged) = self.is_logged(catalog, &definition) else { return Ok(Plan::Reply(Reply::Stale)) };
        let is_known = topology.has(&definition);
        let reply = match &mut definition {
            Definition::Exchange(exchange) => match topology.exchange(&exchange.resource) {
                Some(known) => return Ok(Plan::Reply(Reply::Exchange(known))),
                None => Reply::Exchange(exchange.clone()),
            },
            Definition::Queue(queue) => {
                if let Some(known) = topology.find_queue(&queue.resource) {
                    return Ok(Plan::CountQueue(known.clone()));
                }
                self.transient_queues += 1;
                Arc::make_mut(queue).id = match self.single_boot.filter(|_| !is_logged) {
                    None => DurableId::of_durable_queue(catalog.last_id() + 1),
                    Some(boot) => DurableId::of_transient_queue(boot, self.transient_queues),
                };
                let is_alone = catalog.configured().other_copies == 0;
                if is_alone && !self.has_warned_of_quorum && declared_config(queue).kind == QueueKind::Quorum {
                    self.has_warned_of_quorum = true;
                    warn!("{QUORUM_WARNING}");
                }
                Reply::Queue { queue: queue.clone(), messages: 0, consumers: 0 }
            }
            Definition::Binding(_) if is_known => return Ok(Plan::Reply(Reply::Done)),
            Definition::Binding(_) => Reply::Done,
        };
        check_room(catalog, definition.weight())?;
        commit(Change::Defined(definition), is_logged, true, reply)
    }

    /// Gives `None` for a binding that lacks an end.
    fn is_logged(&self, catalog: &CatalogCache, definition: &Definition) -> Option<bool> {
        Some(catalog.topology().is_stored(definition)? || self.single_boot.is_none())
    }

    fn remove(
        &self,
        catalog: &CatalogCache,
        definitions: impl IntoIterator<Item = Definition>,
        reply: Reply,
    ) -> Planned {
        let (all, roots) = catalog.topology().removal_of(definitions.into_iter().collect());
        if all.is_empty() {
            return Ok(Plan::Reply(reply));
        }
        let logged = roots.into_iter().filter(|it| self.is_logged(catalog, it) == Some(true));
        let (logged, changes) =
            (logged.map(Change::Undefined).collect(), all.into_iter().map(Change::Undefined).collect());
        Ok(Plan::Update { logged, needs_room: false, changes, reply })
    }

    /// The new binding is in force before the old one goes, so no message passes between the two. The change that needs
    /// the handover is planned again after each, and so asks for both.
    fn hand_over(&self, catalog: &CatalogCache, old: Arc<Binding>) -> Planned {
        let new = Binding { user: Some(User::ADMINISTRATORS.into()), ..Binding::clone(&old) };
        let new = Definition::Binding(Arc::new(new));
        match self.is_logged(catalog, &new).filter(|_| !catalog.topology().has(&new)) {
            Some(is_logged) => commit(Change::Defined(new), is_logged, false, Reply::Done),
            None => self.remove(catalog, [Definition::Binding(old)], Reply::Done),
        }
    }
}

fn check_room(catalog: &CatalogCache, weight: usize) -> Result<(), CatalogError> {
    let total = catalog.topology().weight + catalog.settings().size + weight;
    if total <= catalog.configured().limits.definitions { Ok(()) } else { Err(CatalogError::TooManyDefinitions) }
}

fn open_durable(catalog: &CatalogCache, name: DurableName, pattern: Pattern) -> Planned {
    let limit = catalog.configured().limits.durables;
    match catalog.find_durable(&name) {
        _ if !name.is_valid() => Err(CatalogError::BadName),
        _ if !catalog.users().may_collect(&name.user, &pattern.clone().into()) => Err(CatalogError::Revoked),
        Some(durable) if durable.pattern == pattern => Ok(Plan::Reply(about(durable))),
        Some(other) => {
            let [name, pattern] = [&name.name, other.pattern.as_str()].map(|text| quote(text.as_bytes()));
            Err(CatalogError::OtherPattern(name, pattern))
        }
        None if catalog.durables().len() >= limit => Err(CatalogError::TooMany(limit)),
        None => {
            let durable = Arc::new(Durable { id: DurableId(catalog.last_id() + 1), name, pattern });
            commit(Change::Declared(durable.clone()), true, true, about(&durable))
        }
    }
}

fn set_stream(
    catalog: &CatalogCache,
    user: &User,
    mut config: StreamConfig,
    action: Action,
    now: Timestamp,
) -> Planned {
    let (old, limit) = (
        settle(catalog.stream_index(), user, &mut config, action, catalog.configured().other_copies)?,
        catalog.configured().limits.streams,
    );
    let stream = Arc::new(match old {
        Some(old) => Stream { config, ..old.clone() },
        None if catalog.streams().len() >= limit => {
            return Err(StreamError::new(400, 10027, "maximum number of streams reached").into());
        }
        None => Stream { id: StreamId(catalog.last_id() + 1), user: user.name.clone(), created: now, config },
    });
    if old == Some(&*stream) {
        return Ok(Plan::Reply(Reply::Stream(stream)));
    }
    let setting = Setting::Stream(stream.clone());
    let growth = setting.size().saturating_sub(catalog.settings().get(&setting.name()).map_or(0, Setting::size));
    if growth > 0 {
        check_room(catalog, growth)?;
    }
    // A full disk must not keep anyone from lowering a stream's limits.
    commit(Change::Set(setting), true, old.is_none(), Reply::Stream(stream))
}

fn set(catalog: &CatalogCache, name: SettingName, new: Option<Setting>) -> Planned {
    let old = catalog.settings().get(&name);
    let is_administrator = |it: Option<&Setting>| matches!(it, Some(Setting::User(user)) if user.can_administer());
    if old == new.as_ref() {
        return Ok(Plan::Reply(Reply::Done));
    }
    if is_administrator(old) && !is_administrator(new.as_ref()) && catalog.users().administrators() == 1 {
        return Err(CatalogError::LastAdministrator);
    }
    match (prerequisites(catalog, &name, new.as_ref()), new) {
        (first, _) if !first.is_empty() => Ok(Plan::First(first)),
        (_, Some(setting)) if old.is_none() => {
            check_room(catalog, setting.size())?;
            commit(Change::Set(setting), true, true, Reply::Done)
        }
        (_, new) => commit(new.map_or(Change::Unset(name), Change::Set), true, false, Reply::Done),
    }
}

/// What belongs to a user or a host is dealt with first, so that no crash leaves it to a later one of that name.
fn prerequisites(catalog: &CatalogCache, name: &SettingName, new: Option<&Setting>) -> Vec<Request> {
    match name {
        SettingName::User(name) => {
            let (topology, policies) = (catalog.topology(), &catalog.policies().queues);
            let user = if let Some(Setting::User(user)) = new { Some(&**user) } else { None };
            let old = catalog.users().holder(name);
            let passing = old.map_or(Vec::new(), |old| bindings_to_hand_over(topology, policies, old, user));
            if !passing.is_empty() || new.is_some() {
                return passing.into_iter().map(Request::HandOver).collect();
            }
            let bindings = Vec::from_iter(topology.bindings_of(name).cloned().map(Definition::Binding));
            let durables = catalog.durables_of(name).map(|durable| Request::Delete(durable.name.clone()));
            // A stream's history outlasts its maker, and passes to the administrators.
            let streams = catalog.streams().filter(|stream| stream.user == *name).map(|stream| {
                let stream = Stream { user: User::ADMINISTRATORS.into(), ..Stream::clone(stream) };
                Request::Set(Setting::Stream(Arc::new(stream)))
            });
            durables.chain(streams).chain((!bindings.is_empty()).then_some(Request::Remove(bindings))).collect()
        }
        SettingName::VirtualHost(host) if new.is_none() => {
            let own = Some(SettingName::DefaultQueueType(host.clone()));
            Vec::from_iter(own.filter(|name| catalog.settings().get(name).is_some()).map(Request::Unset))
        }
        _ => Vec::new(),
    }
}
