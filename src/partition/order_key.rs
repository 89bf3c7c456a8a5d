//! Finds the order key of a message to a subject, for backlogs and for streams' consumers.

use crate::address::Address;
use crate::config::{OrderBy, Rules};
use crate::message::stored::OrderKey;
use crate::message::{Message, ORDER_KEY_HEADER};

/// The message's own key comes before the policy's. That may be a word of the subject only `with_words`.
#[inline]
pub fn order_key_of(rules: &Rules, message: Message<'_>, with_words: bool) -> Option<OrderKey> {
    let in_header = |wanted: &str| {
        let mut named = message.headers().fields().filter(|(name, _)| wanted.as_bytes().eq_ignore_ascii_case(name));
        OrderKey::new(named.next()?.1)
    };
    in_header(ORDER_KEY_HEADER).or_else(|| match (rules.order_by.as_ref()?, message.address()) {
        (OrderBy::Header(name), _) => in_header(name),
        (OrderBy::Word(number), Address::Subject(subject)) if with_words => {
            OrderKey::new(subject.words().nth(number.get() - 1)?)
        }
        (OrderBy::Word(_), _) => None,
    })
}

/// The key of one message in the latest of its backlogs. A message may have thousands of headers and of backlogs, so
/// the headers are searched again only for a backlog whose policy looks elsewhere.
#[derive(Default)]
pub struct LatestKey(Option<(Option<OrderBy>, Option<OrderKey>)>);

impl LatestKey {
    #[inline]
    pub fn get(&mut self, rules: &Rules, find: impl FnOnce() -> Option<OrderKey>) -> Option<OrderKey> {
        self.0.take_if(|(order_by, _)| *order_by != rules.order_by);
        self.0.get_or_insert_with(|| (rules.order_by.clone(), find())).1
    }
}
