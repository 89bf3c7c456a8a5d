//! Fills in the defaults of a stream's settings, and checks them by themselves and against their earlier values. How
//! they fit with other streams is left to `relations`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::config::{Discard, PersistMode, Retention, Source, StorageKind, StreamConfig};
use super::error::{StreamError, refuse_first};
use super::filter::{SubjectFilter, is_within, overlap};
use super::transform::Transform;
use super::values::{Limit, Nanos};
use crate::address::{Pattern, Subject, quote};

pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_DESCRIPTION_BYTES: usize = 4096;
pub const MAX_METADATA_BYTES: usize = 128 * 1024;
/// The most subjects or sources of a stream, transforms of a source, and filters of a consumer.
pub const MAX_FILTERS: usize = 256;

const DUPLICATE_WINDOW: Duration = Duration::from_secs(120);
const SHORTEST_AGE: Duration = Duration::from_millis(100);

/// Whether a stream or a consumer may have this name. It must be one word of a subject, and need no escape there.
pub fn is_valid_name(name: &str) -> bool {
    let is_barred = |it: char| it.is_whitespace() || it.is_control() || ".*>,%/\\".contains(it);
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name != "#" && !name.contains(is_barred)
}

/// Says why a name is not valid. `rule` is nats-server's text, which covers only some of the causes.
pub fn bad_name(kind: &str, name: &str, rule: &str) -> StreamError {
    StreamError::invalid(match name {
        _ if name.len() > MAX_NAME_BYTES => format!("{kind} name is too long, maximum allowed is {MAX_NAME_BYTES}"),
        _ if name.is_empty() || name.contains(['.', '*', '>', '/', '\\']) => {
            format!(r"{kind} name {rule} '.', '*', '>', '\', '/'")
        }
        _ => format!("{kind} name can not be '#', or contain ',', '%', blanks or control characters"),
    })
}

pub fn metadata_bytes(metadata: &BTreeMap<String, String>) -> usize {
    metadata.iter().map(|(key, value)| key.len() + value.len()).sum()
}

/// Refuses the settings with the first of these texts whose condition holds.
fn invalid_if<const N: usize>(faults: [(bool, &str); N]) -> Result<(), StreamError> {
    faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, why)| Err(StreamError::invalid(why)))
}

impl StreamConfig {
    /// Fills in the defaults, and checks all that needs no other stream.
    pub fn complete(&mut self, other_copies: usize) -> Result<(), StreamError> {
        if !is_valid_name(&self.name) {
            return Err(bad_name("stream", &self.name, "is required and can not contain"));
        }
        self.fill_in();
        self.check_values(other_copies)?;
        self.check_origins()?;
        self.check_subjects()
    }

    fn limits_mut(&mut self) -> [&mut Limit; 5] {
        let Self { max_consumers, max_msgs, max_bytes, max_msgs_per_subject, max_msg_size, .. } = self;
        [max_consumers, max_msgs, max_bytes, max_msgs_per_subject, max_msg_size]
    }

    fn fill_in(&mut self) {
        self.limits_mut().into_iter().filter(|limit| limit.get().is_none()).for_each(|limit| *limit = Limit::NONE);
        if self.num_replicas == 0 {
            self.num_replicas = 1;
        }
        if self.origins().next().is_none() {
            if self.subjects.is_empty() {
                self.subjects.extend(SubjectFilter::new(&self.name));
            }
            if self.duplicate_window.0 == 0 {
                self.duplicate_window = self.max_age.get().unwrap_or(DUPLICATE_WINDOW).min(DUPLICATE_WINDOW).into();
            }
        }
        let has_markers = self.subject_delete_marker_ttl.get().is_some();
        self.allow_msg_ttl |= has_markers;
        if (has_markers || self.allow_msg_schedules) && !self.allow_rollup_hdrs && !self.sealed {
            (self.allow_rollup_hdrs, self.deny_purge) = (true, false);
        }
        if let Some(republish) = &mut self.republish {
            // A stream that renames all its messages may republish them under their new subjects.
            let renamed = self.subject_transform.as_ref().filter(|it| self.subjects == [it.src.clone()]);
            let (src, dest) = match (republish.transform.src.as_str(), &*republish.transform.dest, renamed) {
                (">", ">", Some(renamed)) => (&*renamed.dest, &*renamed.dest),
                (src, dest, _) => (src, dest),
            };
            if let Ok(transform) = Transform::new(src, dest) {
                republish.transform = transform;
            }
        }
    }

    fn check_values(&self, other_copies: usize) -> Result<(), StreamError> {
        let is_short = |time: Nanos, least| time.get().is_some_and(|time| time < least);
        let (is_async, marker_ttl) = (self.persist_mode == PersistMode::Async, self.subject_delete_marker_ttl);
        invalid_if([
            (self.description.len() > MAX_DESCRIPTION_BYTES, "stream description is too long, maximum allowed is 4096"),
            (
                metadata_bytes(&self.metadata) > MAX_METADATA_BYTES,
                "stream metadata exceeds maximum size of 131072 bytes",
            ),
            (self.num_replicas > 5, "maximum replicas is 5"),
        ])?;
        check_replicas(self.num_replicas, other_copies)?;
        invalid_if([
            (self.max_age.0 < 0, "max age can not be negative"),
            (is_short(self.max_age, SHORTEST_AGE), "max age needs to be >= 100ms"),
            (self.duplicate_window.0 < 0, "duplicates window can not be negative"),
            (
                self.max_age.0 > 0 && self.duplicate_window > self.max_age,
                "duplicates window can not be larger then max age",
            ),
            (is_short(self.duplicate_window, SHORTEST_AGE), "duplicates window needs to be >= 100ms"),
            (self.deny_purge && self.allow_rollup_hdrs, "roll-ups require the purge permission"),
            (
                self.discard_new_per_subject && self.discard != Discard::New,
                "discard new per subject requires discard new policy to be set",
            ),
            (
                self.discard_new_per_subject && self.max_msgs_per_subject.get().is_none(),
                "discard new per subject requires max msgs per subject > 0",
            ),
            (marker_ttl.0 < 0, "subject delete marker TTL must not be negative"),
            (is_short(marker_ttl, Duration::from_secs(1)), "subject delete marker TTL must be at least 1 second"),
            (
                self.allow_msg_schedules && self.discard == Discard::New && !self.sealed,
                "message scheduling cannot use discard new",
            ),
            (is_async && self.storage != StorageKind::File, "async persist mode is only supported on file storage"),
            (is_async && self.allow_atomic, "async persist mode is not supported with atomic batch publish"),
            (self.mirror_direct && self.mirror.is_none(), "stream has no mirror but does have mirror direct"),
            (self.first_seq >= 1 << 54, "first_seq must be below 2^54, to leave room for later messages"),
            (self.subjects.len().max(self.sources.len()) > MAX_FILTERS, "a stream has at most 256 subjects or sources"),
        ])
    }

    fn check_origins(&self) -> Result<(), StreamError> {
        if let Some(mirror) = &self.mirror {
            refuse_first([
                (self.first_seq > 0, 10143, "stream mirrors can not have first sequence configured"),
                (!self.subjects.is_empty(), 10034, "stream mirrors can not contain subjects"),
                (!self.sources.is_empty(), 10031, "stream mirrors can not also contain other sources"),
                (self.allow_atomic, 10198, "stream mirrors can not also use atomic publishing"),
                (self.allow_msg_schedules, 10186, "stream mirrors can not also schedule messages"),
                (!is_valid_name(&mirror.name), 10142, "mirrored stream name is invalid"),
                (
                    mirror.has_both_kinds_of_filter(),
                    10150,
                    "mirror with multiple subject transforms cannot also have a single subject filter",
                ),
            ])?;
            invalid_if([(self.subject_delete_marker_ttl.0 > 0, "subject delete markers forbidden on mirrors")])?;
            refuse_first([(mirror.has_overlap()?, 10152, "mirror subject filters can not overlap")])?;
        }
        for (index, source) in self.sources.iter().enumerate() {
            let is_repeated = self.sources[..index].iter().any(|other| {
                (&other.name, &other.filter_subject, &other.subject_transforms)
                    == (&source.name, &source.filter_subject, &source.subject_transforms)
            });
            refuse_first([
                (self.allow_msg_schedules, 10187, "stream source can not also schedule messages"),
                (!is_valid_name(&source.name), 10141, "sourced stream name is invalid"),
                (is_repeated, 10140, "duplicate source configuration detected"),
                (
                    source.has_both_kinds_of_filter(),
                    10144,
                    "source with multiple subject transforms cannot also have a single subject filter",
                ),
                (source.has_overlap()?, 10147, "source filters can not overlap"),
            ])?;
        }
        Ok(())
    }

    fn check_subjects(&self) -> Result<(), StreamError> {
        let [jetstream, cluster, raft, events, system, accounts] =
            ["$JS", "$JSC", "$NRG", "$JS.EVENT", "$SYS", "$SYS.ACCOUNT"].map(|it| Pattern::trusted(&format!("{it}.>")));
        let never_kept = [Subject::INBOX, "$CH", "$JS.API", "$JS.ACK", "$JS.FC"].map(|it| format!("{it}."));
        for (index, subject) in self.subjects.iter().enumerate() {
            let (text, pattern) = (subject.as_str(), subject.pattern());
            let steals = |space, allowed| !self.no_ack && overlap(pattern, space) && !is_within(pattern, allowed);
            invalid_if([
                (text == ">" && !self.no_ack, "capturing all subjects requires no-ack to be true"),
                (
                    [&jetstream, &cluster, &raft].into_iter().any(|space| steals(space, &events)),
                    "subjects that overlap with jetstream api require no-ack to be true",
                ),
                (steals(&system, &accounts), "subjects that overlap with system api require no-ack to be true"),
                (
                    never_kept.iter().any(|start| text.starts_with(start)),
                    "a stream can not keep inboxes, channels or requests to JetStream; choose other subjects",
                ),
            ])?;
            if let Some(other) = self.subjects[index + 1..].iter().find(|other| overlap(pattern, other.pattern())) {
                let [text, other] = [text, other.as_str()].map(|text| quote(text.as_bytes()));
                return Err(StreamError::invalid(format_args!("subject {text} overlaps with {other}")));
            }
        }
        Ok(())
    }

    /// Checks that a stream with the settings `old` may be given these, and adds what sealing implies.
    pub(super) fn complete_update(&mut self, old: &Self) -> Result<(), StreamError> {
        let is_work_queue = |config: &Self| config.retention == Retention::WorkQueue;
        let changes = [
            (self.storage != old.storage, "change storage type"),
            (is_work_queue(self) != is_work_queue(old), "change retention policy to/from workqueue"),
            (old.sealed && !self.sealed, "unseal a sealed stream"),
            (old.deny_delete && !self.deny_delete, "cancel deny message deletes"),
            (old.deny_purge && !self.deny_purge, "cancel deny purge"),
            (self.persist_mode != old.persist_mode, "change persist mode"),
            (self.first_seq != old.first_seq && self.first_seq > 0, "change first_seq; purge up to it instead"),
        ];
        if let Some((_, what)) = changes.into_iter().find(|(is_so, _)| *is_so) {
            return Err(StreamError::invalid(format_args!("stream configuration update can not {what}")));
        }
        let changes_mirror = self.mirror.is_some() && self.mirror != old.mirror;
        refuse_first([(changes_mirror, 10055, "stream mirror configuration can not be updated")])?;
        invalid_if([
            (old.allow_msg_ttl && !self.allow_msg_ttl, "message TTL status can not be disabled"),
            (old.allow_msg_schedules && !self.allow_msg_schedules, "message schedules can not be disabled"),
        ])?;
        self.first_seq = old.first_seq;
        if self.sealed {
            (self.max_age, self.discard) = (Nanos(0), Discard::New);
            (self.deny_delete, self.deny_purge, self.allow_rollup_hdrs) = (true, true, false);
        }
        Ok(())
    }
}

/// Every stream has a copy on each node, so any count up to that is met.
pub fn check_replicas(count: i64, other_copies: usize) -> Result<(), StreamError> {
    match count {
        ..0 => Err(StreamError::new(400, 10133, "replicas count cannot be negative")),
        _ if count <= 1 + other_copies as i64 => Ok(()),
        _ if other_copies == 0 => Err(StreamError::new(500, 10074, "replicas > 1 not supported in non-clustered mode")),
        _ => Err(StreamError::new(
            400,
            10005,
            "no suitable peers for placement; ask for no more replicas than there are nodes",
        )),
    }
}

impl Source {
    /// Gives the filters that choose the origin's messages. With none, all of them are copied.
    pub fn filters(&self) -> impl Iterator<Item = &SubjectFilter> + Clone {
        self.filter_subject.iter().chain(self.subject_transforms.iter().map(|transform| &transform.src))
    }

    fn has_both_kinds_of_filter(&self) -> bool {
        self.filter_subject.is_some() && !self.subject_transforms.is_empty()
    }

    fn has_overlap(&self) -> Result<bool, StreamError> {
        invalid_if([(self.subject_transforms.len() > MAX_FILTERS, "a source has at most 256 subject transforms")])?;
        Ok(SubjectFilter::any_is_within_another(self.filters()))
    }
}
