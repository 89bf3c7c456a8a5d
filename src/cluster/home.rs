//! The cluster's side of a shard's home: its channels, its lease, and what its broker knows of the cluster.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::warn;

use super::channels::{Channels, News};
use super::lease::Lease;
use super::parcel::{End, Kind};
use super::router::Router;
use crate::broker::{Broker, ClusterView};
use crate::catalog::{CONTROLLER, Roster};
use crate::placement::ShardId;
use crate::session::Sessions;
use crate::time::{Clock, Time};

/// A home's clock is moved on once it is this far behind the cluster's.
const MAX_LAG: Duration = Duration::from_millis(250);

pub struct Home {
    pub id: ShardId,
    pub channels: Channels,
    pub lease: Lease,
    /// Whether it has a lease as of the last turn, and whether it has ever had one.
    pub is_leased: bool,
    has_time: bool,
}

fn view_of(broker: &mut Broker) -> &mut ClusterView {
    broker.cluster.as_mut().expect("a home knows its cluster")
}

impl Home {
    pub fn new(id: ShardId, timeout: Duration, mut random: fastrand::Rng) -> Self {
        let lease = Lease::new(timeout, random.u32(..));
        Self { id, channels: Channels::new(id, End::default(), random), lease, is_leased: false, has_time: false }
    }

    pub fn set_roster(broker: &mut Broker, roster: &Arc<Roster>) {
        view_of(broker).set_roster(roster.clone());
    }

    /// Gives the broker what has come, and turns its clients out if the lease has ended. Says whether its clock was set.
    pub fn work(&mut self, now: Instant, sessions: &mut Sessions, router: &mut Router) -> bool {
        self.channels.deliver(&mut sessions.broker, router);
        // A lease that has ended is not made good by a later one, since the controller may have gone on without this home.
        if mem::replace(&mut self.is_leased, self.lease.is_held(now)) && !self.is_leased {
            warn!(shard = %router.shard, "this node cannot reach the cluster's leader, and stops serving; see `corecast cluster status`");
            sessions.turn_clients_out(now);
            return false;
        }
        let mut has_set_clock = false;
        for (peer, news) in mem::take(&mut self.channels.news) {
            let view = view_of(&mut sessions.broker);
            match news {
                News::Opened(node) => {
                    view.places.insert(peer, node);
                    _ = (peer == CONTROLLER).then(|| self.lease.want());
                }
                News::Ended => _ = (view.places.remove(&peer), view.copies.remove(&peer)),
                News::Said(Kind::Copies(copies)) => _ = view.copies.insert(peer, copies),
                News::Said(Kind::Renewed(number, time)) if peer == CONTROLLER => {
                    self.lease.on_renewed(number);
                    has_set_clock |= self.follow_time(now, sessions, time);
                }
                News::Said(_) => {}
            }
            let view = view_of(&mut sessions.broker);
            view.leader = view.places.get(&CONTROLLER).map(|node| node.index());
        }
        self.is_leased = self.lease.is_held(now);
        has_set_clock
    }

    fn follow_time(&mut self, now: Instant, sessions: &mut Sessions, time: Time) -> bool {
        let is_off = !mem::replace(&mut self.has_time, true) || sessions.broker.now() + MAX_LAG < time;
        if is_off {
            sessions.set_clock(Clock::new(now, time), now);
        }
        is_off
    }

    pub fn ask_for_lease(&mut self, now: Instant, router: &mut Router) {
        if self.channels.is_open(CONTROLLER)
            && let Some(number) = self.lease.next_request(now)
        {
            self.channels.say(router, CONTROLLER, 0, Kind::Renew(number));
        }
    }
}
