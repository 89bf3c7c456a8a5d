//! Decides which alarms hold, and words each with its remedy. The overview gathers the figures that it judges.

use bytesize::ByteSize;
use serde::Serialize;
use std::collections::BTreeSet;
use std::time::Duration;
use utoipa::ToSchema;

use super::connections::Row;
use super::node_sample::NodeSample;
use super::sample::Sample;
use super::shards::seconds_since;
use super::streams::survey::StreamRow;
use crate::context::Counter;
use crate::partition::{BacklogRow, PassedOver, Title};
use crate::placement::ShardId;
use crate::time::Timestamp;

/// These thresholds say how long a receiver may be behind, how long a message may wait with no consumer, and how little
/// of the disk may be free, before that is worth an alarm.
const SLOW_SECONDS: f64 = 2.0;
const UNATTENDED_SECONDS: f64 = 60.0;
const LOW_DISK_BYTES: u64 = 1 << 30;
/// A stream's gap is reported for at least this long, even if the messages around it have gone.
const GAP_REPORTED: Duration = Duration::from_secs(3600);
const CHECK_NODES: &str = "Run `corecast cluster status`, and start or replace the nodes that are down.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AlarmLevel)]
enum Level {
    Critical,
    Warning,
    Notice,
}

#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AlarmKind)]
enum Kind {
    DiskFull,
    Connections,
    Refusing,
    BacklogMissing,
    StreamGap,
    StreamDamaged,
    PartitionsAbsent,
    CopiesMissing,
    NodesAbsent,
    JobsUnacknowledgeable,
    Memory,
    SlowReceivers,
    Dropping,
    Overflowing,
    DiskLow,
    DiskBehind,
    ShardBusy,
    BacklogUnattended,
    JobsNotAskedFor,
    NoAdministrator,
}

/// A problem that an operator should look at, with what to do about it.
#[derive(Debug, Serialize, ToSchema)]
pub struct Alarm {
    level: Level,
    kind: Kind,
    text: String,
    remedy: &'static str,
}

pub struct AlarmInputs<'a> {
    pub now: &'a Sample,
    /// A sample from a few seconds earlier, to show which counters have risen.
    pub before: &'a Sample,
    /// The connections that are behind, the slowest first.
    pub slow: &'a [Row],
    pub backlogs: &'a [BacklogRow],
    pub streams: &'a [StreamRow],
    /// The present time by the clock that the streams use.
    pub wall: Timestamp,
    pub has_administrator: bool,
    /// The nodes and the partitions of a cluster that `now` lacks.
    pub absent_nodes: &'a [String],
    pub absent_partitions: &'a [ShardId],
}

impl AlarmInputs<'_> {
    /// Returns the alarms that hold, the worst first.
    pub fn alarms(&self) -> Vec<Alarm> {
        use Level::*;
        let all = [
            (
                Critical,
                Kind::DiskFull,
                self.disk_full(),
                "Consume, purge or delete the largest backlogs and streams, or free some space.",
            ),
            (Critical, Kind::PartitionsAbsent, self.partitions_absent(), CHECK_NODES),
            (Critical, Kind::CopiesMissing, self.copies_missing(), CHECK_NODES),
            (
                Critical,
                Kind::Connections,
                self.connections(),
                "Close connections that have leaked, or raise limits.connections and the limit on open files.",
            ),
            (
                Critical,
                Kind::Refusing,
                self.refusing(),
                "Consume from the backlog or purge it, or raise its policy's limit.",
            ),
            (
                Critical,
                Kind::BacklogMissing,
                self.missing(),
                "Consume from it, delete it if nobody needs it, or give it more room in its policy or on the disk.",
            ),
            (
                Critical,
                Kind::StreamDamaged,
                self.stream_damage(),
                "Restore the file from a backup, or stop the broker and run `corecast repair`.",
            ),
            (Warning, Kind::NodesAbsent, self.nodes_absent(), CHECK_NODES),
            (
                Warning,
                Kind::StreamGap,
                self.stream_gap(),
                "Free some space, or give the stream limits that fit the disk. Its replays lack those messages.",
            ),
            (
                Warning,
                Kind::JobsUnacknowledgeable,
                self.passed_over(PassedOver::CannotAcknowledge),
                PassedOver::CannotAcknowledge.remedy(),
            ),
            (Warning, Kind::Memory, self.memory(), "Close the slowest receivers, or raise limits.memory."),
            (Warning, Kind::SlowReceivers, self.slow_receivers(), "Look at that client and its network, or close it."),
            (
                Warning,
                Kind::Dropping,
                self.dropping(),
                "Find the receivers that miss the most. They need to read faster, or a durable subscription.",
            ),
            (Warning, Kind::Overflowing, self.overflowing(), "Consume from the backlog, or raise its limit."),
            (
                Warning,
                Kind::DiskLow,
                self.disk_low(),
                "Consume or purge the largest backlogs and streams, or free some space.",
            ),
            (Warning, Kind::DiskBehind, self.disk_behind(), "Look for other load on the disk, or use a faster one."),
            (
                Warning,
                Kind::ShardBusy,
                self.shard_busy(),
                "Find its busiest family, and spread that or slow its publisher.",
            ),
            (
                Warning,
                Kind::BacklogUnattended,
                self.unattended(),
                "Start its consumer, or delete it if nobody needs it.",
            ),
            (Notice, Kind::JobsNotAskedFor, self.passed_over(PassedOver::NotAsked), PassedOver::NotAsked.remedy()),
            (Notice, Kind::NoAdministrator, self.guest(), "Add an administrator."),
        ];
        all.into_iter()
            .filter_map(|(level, kind, text, remedy)| Some(Alarm { level, kind, text: text?, remedy }))
            .collect()
    }

    fn recent(&self, counter: Counter) -> u64 {
        let count = |node: &NodeSample| node.sum::<u64>(|it| it.counts[counter]);
        self.now.since(self.before).map(|(now, before)| count(now).saturating_sub(count(before))).sum()
    }

    fn seconds(&self) -> f64 {
        seconds_since(self.before.at, self.now.at)
    }

    /// Gives the text for the first node that has one.
    fn on_any_node(&self, text: impl Fn(&NodeSample) -> Option<String>) -> Option<String> {
        self.now.nodes.iter().find_map(text)
    }

    fn partitions_absent(&self) -> Option<String> {
        let (first, count) = (self.absent_partitions.first()?, self.absent_partitions.len());
        let more = others(count, "partition is absent", "partitions are absent");
        Some(format!(
            "Partition {first} has no leader that answers, so its clients wait and these figures lack it.{more}"
        ))
    }

    fn copies_missing(&self) -> Option<String> {
        let nodes = BTreeSet::from_iter(self.now.nodes.iter().flat_map(|it| &it.lagging_nodes).map(String::as_str));
        let nodes = Some(Vec::from_iter(nodes).join(" and ")).filter(|it| !it.is_empty())?;
        Some(format!("The copies on {nodes} are not in step, so one more failure may stop the cluster."))
    }

    fn nodes_absent(&self) -> Option<String> {
        let (first, count) = (self.absent_nodes.first()?, self.absent_nodes.len());
        let more = others(count, "node is absent", "nodes are absent");
        Some(format!("The node {first} does not answer, so these figures lack it.{more}"))
    }

    fn disk_full(&self) -> Option<String> {
        let node = self.now.nodes.iter().find(|node| node.shards.iter().any(|it| it.summary.is_disk_full))?;
        Some(format!(
            "The disk{} is full. Persistent messages are refused, and AMQP publishers are blocked.",
            node.on()
        ))
    }

    /// A small disk that the broker hardly uses is no cause for alarm.
    fn disk_low(&self) -> Option<String> {
        self.on_any_node(|node| {
            let (free, used) = (node.disk_free_bytes, node.sum::<u64>(|it| it.disk_bytes));
            let is_low = free < LOW_DISK_BYTES.min(4 * used).max(used / 9) && self.disk_full().is_none();
            is_low.then(|| format!("Only {} of the disk{} is free.", ByteSize(free), node.on()))
        })
    }

    fn disk_behind(&self) -> Option<String> {
        self.on_any_node(|node| {
            let (shard, on) = (node.shards.iter().position(|it| it.summary.is_disk_behind)?, node.on());
            Some(format!(
                "Persistent messages come to shard {shard}{on} faster than the disk takes them, so publishers wait."
            ))
        })
    }

    fn memory(&self) -> Option<String> {
        self.on_any_node(|node| {
            let (share, on) = (node.memory_shares.iter().find(|it| it.is_short())?, node.on());
            Some(match (share.shard, share.partition) {
                (_, Some(partition)) => format!("Partition {partition}{on} is at its share of the memory budget."),
                (shard, None) => format!(
                    "Shard {shard}{on} is at its share of the memory budget, so slow receivers lose messages or are closed."
                ),
            })
        })
    }

    fn connections(&self) -> Option<String> {
        self.on_any_node(|node| {
            let (count, limit, on) = (node.sum::<usize>(|it| it.connections), node.connection_limit(), node.on());
            let text = || format!("There are {count} connections{on}, and at most {limit} are taken.");
            (count >= limit - limit / 20).then(text)
        })
    }

    fn slow_receivers(&self) -> Option<String> {
        let behind = |(_, row): &Row| row.state.behind_since.map_or(0.0, |since| seconds_since(since, self.now.at));
        let count = self.slow.iter().filter(|row| behind(row) >= SLOW_SECONDS).count();
        let slowest @ (_, row) = self.slow.first().filter(|_| count > 0)?;
        let name = row.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        Some(format!(
            "Connection {}{name}, of user {:?} at {}, is {:.0} s behind.{}",
            row.state.id,
            row.state.user,
            row.origin.address.ip(),
            behind(slowest),
            others(count, "receiver is slow", "receivers are slow"),
        ))
    }

    fn dropping(&self) -> Option<String> {
        let count = self.recent(Counter::Shed) + self.recent(Counter::Expired);
        (count > 0)
            .then(|| format!("Slow receivers have missed {} in the last {:.0} s.", messages(count), self.seconds()))
    }

    fn refusing(&self) -> Option<String> {
        self.at_limit(Counter::RefusedBacklogFull, "refused")
    }

    /// Reports messages that a full backlog has missed. A durable's count is cleared when its subscriber is told. An
    /// AMQP queue has nobody to tell, so it is reported only while its count rises.
    fn missing(&self) -> Option<String> {
        let recent = self.recent(Counter::NoRoomInBacklog);
        let all =
            || self.backlogs.iter().filter(|it| it.missed > 0 && (recent > 0 || matches!(it.title, Title::Durable(_))));
        let Some(worst) = all().max_by_key(|it| it.missed) else {
            let text =
                || format!("Full durables have missed {} in the last {:.0} s.", messages(recent), self.seconds());
            return (recent > 0).then(text);
        };
        let more = others(all().count(), "backlog has missed some", "backlogs have missed some");
        Some(format!(
            "There was no room in {} for {}, which it has missed.{more}",
            worst.title.place(),
            messages(worst.missed)
        ))
    }

    /// Reports a gap for as long as a replay can cross it, which is while the stream has a message from before it.
    fn stream_gap(&self) -> Option<String> {
        let gaps = self.streams.iter().filter_map(|StreamRow { stream, state, .. }| {
            let gap = state.gap?;
            let matters = gap.after_sequence >= state.first_sequence || self.wall.since(gap.at) < GAP_REPORTED;
            matters.then_some((&stream.config.name, gap))
        });
        let (name, gap) = gaps.clone().max_by_key(|(_, gap)| gap.at)?;
        Some(format!(
            "Stream {name:?} had no room for {}, and has a gap after sequence number {}.{}",
            messages(gap.messages),
            gap.after_sequence,
            others(gaps.count(), "stream has a gap", "streams have gaps"),
        ))
    }

    fn stream_damage(&self) -> Option<String> {
        let all = self.streams.iter().flat_map(|it| it.state.damage.iter().map(|what| (&it.stream.config.name, what)));
        let ((name, what), count) = (all.clone().next()?, all.count());
        let more = others(count, "file is damaged", "files are damaged");
        Some(format!("The readers of stream {name:?} stop at a damaged file: {what}.{more}"))
    }

    fn passed_over(&self, why: PassedOver) -> Option<String> {
        let all = || self.backlogs.iter().filter(|it| it.passed_over == Some(why));
        let largest = all().next()?;
        let (place, more) = (largest.title.place(), others(all().count(), "queue waits so", "queues wait so"));
        Some(format!("Nobody takes the {} in {place}, because {}.{more}", messages(largest.waiting), why.cause()))
    }

    fn overflowing(&self) -> Option<String> {
        self.at_limit(Counter::DeadOverflow, "pushed out")
    }

    fn at_limit(&self, counter: Counter, done: &str) -> Option<String> {
        let count = Some(self.recent(counter)).filter(|&count| count > 0).map(messages)?;
        let is_full = |it: &&BacklogRow| {
            it.max_messages.is_some_and(|max| it.waiting >= max)
                || it.max_bytes.is_some_and(|max| it.waiting_bytes > max / 8 * 7)
        };
        // A backlog that refuses messages takes none in, while one that pushes old ones out does, which tells them
        // apart.
        let likeliest = self
            .backlogs
            .iter()
            .filter(is_full)
            .min_by_key(|it| (it.in_rate > 0.0) != (counter == Counter::DeadOverflow));
        let which = likeliest.map_or("a backlog".into(), |it| it.title.place());
        Some(format!("In the last {:.0} s the broker has {done} {count}, because {which} is full.", self.seconds()))
    }

    fn shard_busy(&self) -> Option<String> {
        self.now.since(self.before).find_map(|(node, before)| {
            let mut spent =
                node.shards.iter().zip(&before.shards).map(|(now, before)| now.cpu.saturating_sub(before.cpu));
            let shard = spent.position(|cpu| self.seconds() >= 5.0 && cpu.as_secs_f64() > 0.95 * self.seconds())?;
            Some(format!("Shard {shard}{} uses all of its core.", node.on()))
        })
    }

    /// Reports a growing backlog that has no consumer. One that does not grow, such as a store of old dead letters, is
    /// normal. So is one whose messages are all delayed, and those have no age.
    fn unattended(&self) -> Option<String> {
        let age = |it: &BacklogRow| it.oldest_seconds(self.now.at).unwrap_or(0.0);
        let all =
            || self.backlogs.iter().filter(|it| it.consumers == 0 && it.in_rate > 0.0 && age(it) >= UNATTENDED_SECONDS);
        let largest = all().next()?;
        let more = others(all().count(), "backlog grows so", "backlogs grow so");
        Some(format!(
            "Nobody consumes {}, which has {} and grows.{more}",
            largest.title.place(),
            messages(largest.waiting)
        ))
    }

    fn guest(&self) -> Option<String> {
        (!self.has_administrator)
            .then(|| "There is no administrator, so any program on this machine has every right.".into())
    }
}

fn messages(count: u64) -> String {
    let digits = count.to_string();
    let groups = Vec::from_iter(digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy));
    format!("{} message{}", groups.join(","), if count == 1 { "" } else { "s" })
}

/// Returns a sentence that counts the cases beyond the first, or nothing if `count` is 1.
fn others(count: usize, one: &str, several: &str) -> String {
    match count - 1 {
        0 => String::new(),
        1 => format!(" One more {one}."),
        more => format!(" {more} more {several}."),
    }
}
