//! Bounds the work of one turn, so that a firehose cannot starve the other connections.

/// An outbox's buffer takes no more once it holds this much, so that is the most that it sends in a turn.
pub const SEND_BYTES: usize = 512 * 1024;

/// Input is cut off at half of what an outbox sends in a turn, so that a receiver that keeps up never falls behind.
const INPUT_BYTES: usize = SEND_BYTES / 2;
const OUTPUT_BYTES: usize = 4 * 1024 * 1024;
/// Each receiver costs a send, so a wide fan-out may do this much more for each before that pays.
const OUTPUT_BYTES_PER_RECEIVER: usize = 8 * 1024;
/// What handling a message costs beside copying it.
const MESSAGE_OVERHEAD: usize = 16;
/// About what the smallest message takes in a queue.
const MIN_DELIVERY: usize = 80;
/// What changing a subscription costs, in bytes of input.
const SUBSCRIPTION_COST: usize = 512;
const MATCHING_STEP_COST: usize = 4;
const STORED_COST: usize = 48;

/// Work that grows with a backlog, the subscriptions or the last values is cut into steps of this many items.
pub const STEP: usize = 1024;

/// The work done since [`Budget::renew`].
#[derive(Default)]
pub struct Budget {
    input: usize,
    output: usize,
    receivers: usize,
    /// How many eighths of each turn's work are left to the other shards on the same core.
    withheld: usize,
    /// Whether this turn has had much input, which reading old messages must then give way to.
    has_live_load: bool,
}

impl Budget {
    pub fn renew(&mut self) {
        (self.input, self.output, self.receivers) =
            (INPUT_BYTES / 8 * self.withheld, OUTPUT_BYTES / 8 * self.withheld, 0);
    }

    /// Call it once the turn's input has been read.
    pub fn end_input(&mut self) {
        self.has_live_load = self.input >= INPUT_BYTES / 8 * (self.withheld + 1);
    }

    /// Adds to the cost of a message from a stream's file, so that a replay leaves a live feed over half of the shard.
    #[inline]
    pub fn spend_on_history(&mut self, bytes: usize) {
        self.input += if self.has_live_load { 4 * bytes } else { 0 };
    }

    /// Shortens the turns of a shard that is one of several on a core, since a message waits for the turns of them all.
    pub fn share_among(&mut self, shards: usize) {
        self.withheld = 8 - 8_usize.div_ceil(shards.min(4));
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.input >= INPUT_BYTES || self.output >= OUTPUT_BYTES + self.receivers * OUTPUT_BYTES_PER_RECEIVER
    }

    #[inline]
    pub fn spend_on_input(&mut self, bytes: usize) {
        self.input += bytes + MESSAGE_OVERHEAD;
    }

    #[inline]
    pub fn spend_on_output(&mut self, bytes: usize) {
        self.output += (bytes + MESSAGE_OVERHEAD).max(MIN_DELIVERY);
    }

    #[inline]
    pub fn spend_on_matching(&mut self, steps: usize) {
        self.input += steps * MATCHING_STEP_COST;
    }

    /// Counts work on stored messages or last values, each of which takes several lookups.
    #[inline]
    pub fn spend_on_stored(&mut self, count: usize) {
        self.input += count * STORED_COST;
    }

    pub fn spend_on_subscription(&mut self, weight: usize) {
        self.input += weight * SUBSCRIPTION_COST;
    }

    pub fn add(&mut self, other: &Self) {
        self.input += other.input;
        self.output += other.output;
        self.receivers += other.receivers;
        self.withheld = other.withheld;
    }

    pub fn add_receiver(&mut self) {
        self.receivers += 1;
    }

    /// How far the next outbox may fill its buffer from its queue.
    pub fn refill(&self) -> usize {
        if self.output < 4 * OUTPUT_BYTES { SEND_BYTES } else { 2 * OUTPUT_BYTES_PER_RECEIVER }
    }
}
