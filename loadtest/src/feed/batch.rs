//! Makes publishers' bytes by patching frames that were encoded once.

use super::Plan;
use crate::check::Stamp;
use crate::protocol::Template;

/// The most bytes that go in one write, unless a single message is larger.
const BATCH_BYTES: usize = 128 * 1024;

pub struct Batcher {
    template: Template,
    /// Copies of the template, shared by all publishers.
    frames: Vec<u8>,
    /// The plan's subjects end to end, and their lanes. They are packed, since every message reads the next.
    subjects: Vec<u8>,
    lanes: Vec<u32>,
    /// The index of each publisher's next subject.
    next_subject: Vec<usize>,
    /// Each lane's next sequence number.
    next_sequence: Vec<u32>,
}

impl Batcher {
    /// Makes a batcher whose batches have at most `most` messages. `template` publishes to the plan's first subject.
    pub fn new(plan: &Plan, template: Template, most: u64) -> Self {
        let count = (BATCH_BYTES / template.frame.len()).min(most as usize).max(1);
        Self {
            frames: template.frame.repeat(count),
            template,
            subjects: plan.subjects.iter().flat_map(|route| route.subject.bytes()).collect(),
            lanes: plan.subjects.iter().map(|route| route.lane).collect(),
            next_subject: vec![0; plan.publishers as usize],
            next_sequence: vec![0; plan.lane_count()],
        }
    }

    /// The most messages in a batch.
    pub fn capacity(&self) -> u64 {
        (self.frames.len() / self.template.frame.len()) as u64
    }

    /// Returns the frames of a publisher's next `count` messages. `time` gives each one's time from its place in the
    /// batch.
    pub fn fill(&mut self, publisher: usize, count: u64, time: impl Fn(u64) -> u64) -> &mut [u8] {
        let Template { ref frame, subject_at, payload_at } = self.template;
        let subject_len = self.subjects.len() / self.lanes.len();
        let batch = &mut self.frames[..count as usize * frame.len()];
        let mut subject = self.next_subject[publisher];

        for (frame, place) in batch.chunks_exact_mut(frame.len()).zip(0..) {
            let lane = self.lanes[subject] + publisher as u32;
            let sequence = &mut self.next_sequence[lane as usize];
            let stamp = Stamp { lane, sequence: *sequence, time: time(place) };
            frame[payload_at..][..Stamp::SIZE].copy_from_slice(&stamp.to_bytes());
            *sequence = sequence.wrapping_add(1);

            if self.lanes.len() > 1 {
                let name = &self.subjects[subject * subject_len..][..subject_len];
                frame[subject_at..][..subject_len].copy_from_slice(name);
                subject = if subject + 1 == self.lanes.len() { 0 } else { subject + 1 };
            }
        }
        self.next_subject[publisher] = subject;
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Amqp, Native, Nats, Protocol};

    fn patched_frames_equal_encoded_ones<P: Protocol>() {
        let plan = Plan::partitioned(2, 3, 3);
        let mut batcher = Batcher::new(&plan, P::publish(&plan.subjects[0].subject, 20), 10);
        let encoded = |publisher: u32, subject: usize, sequence, time| {
            let route = &plan.subjects[subject];
            let Template { mut frame, payload_at, .. } = P::publish(&route.subject, 20);
            let stamp = Stamp { lane: route.lane + publisher, sequence, time };
            frame[payload_at..][..Stamp::SIZE].copy_from_slice(&stamp.to_bytes());
            frame
        };

        assert_eq!(batcher.fill(0, 2, |place| 7 + place), [encoded(0, 0, 0, 7), encoded(0, 1, 0, 8)].concat());
        assert_eq!(batcher.fill(1, 1, |_| 0), encoded(1, 0, 0, 0));
        assert_eq!(batcher.fill(0, 2, |_| 0), [encoded(0, 2, 0, 0), encoded(0, 0, 1, 0)].concat());
    }

    #[test]
    fn each_publisher_goes_round_the_subjects_and_numbers_its_own_lanes() {
        patched_frames_equal_encoded_ones::<Native>();
        patched_frames_equal_encoded_ones::<Nats>();
        patched_frames_equal_encoded_ones::<Amqp>();
    }

    #[test]
    fn a_message_larger_than_a_batch_goes_alone() {
        let plan = Plan::broadcast(1, 1);
        assert_eq!(Batcher::new(&plan, Nats::publish("a", 2 * BATCH_BYTES), 10).capacity(), 1);
    }
}
