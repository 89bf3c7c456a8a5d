//! Builds the encoding of a message from its parts, which have been checked already.

use super::long_subjects::shorten;
use super::{CHANNEL, CHOICES, Choices, HEADERS, Headers, HeadersRef, Message, REPLY, REPLY_HEADER, SUBJECT_HEADER};
use crate::address::{Address, Subject};

/// The parts of a message that is yet to be encoded.
#[derive(Clone, Copy, Debug)]
pub struct Draft<'a> {
    pub address: Address<'a>,
    pub choices: Choices,
    pub reply: Option<Subject<'a>>,
    pub headers: HeadersRef<'a>,
    pub payload: &'a [u8],
}

impl<'a> Draft<'a> {
    #[inline]
    pub fn new(address: impl Into<Address<'a>>, payload: &'a [u8]) -> Self {
        Self {
            address: address.into(),
            choices: Choices::default(),
            reply: None,
            headers: HeadersRef::default(),
            payload,
        }
    }

    /// Appends the encoding to `out`, and returns it as a message.
    #[inline(always)]
    pub fn encode<'o>(&self, out: &'o mut Vec<u8>) -> Message<'o> {
        if self.has_long_subject() {
            return self.encode_shortened(out);
        }
        let (start, address, headers) = (out.len(), self.address.as_bytes(), self.headers.as_bytes());
        let flag = |flag, set| if set { flag } else { 0 };
        let flags = flag(CHANNEL, matches!(self.address, Address::Channel(_)))
            | flag(CHOICES, !self.choices.is_empty())
            | flag(REPLY, self.reply.is_some())
            | flag(HEADERS, !headers.is_empty());
        out.extend_from_slice(&[flags, address.len() as u8]);
        out.extend_from_slice(address);
        if !self.choices.is_empty() {
            out.extend_from_slice(&self.choices.bits().to_le_bytes());
        }
        if let Some(reply) = self.reply {
            out.push(reply.as_bytes().len() as u8);
            out.extend_from_slice(reply.as_bytes());
        }
        if !headers.is_empty() {
            out.extend_from_slice(&(headers.len() as u16).to_le_bytes());
            out.extend_from_slice(headers);
        }
        out.extend_from_slice(self.payload);
        Message::trusted(&out[start..])
    }

    #[inline(always)]
    fn has_long_subject(&self) -> bool {
        matches!(self.address, Address::Subject(subject) if subject.is_long())
            || self.reply.is_some_and(Subject::is_long)
    }

    /// Encodes a draft with shortened subjects. The headers with the whole subjects come first, and any of the draft's
    /// own headers that no longer fits is left out.
    #[cold]
    #[inline(never)]
    fn encode_shortened<'o>(self, out: &'o mut Vec<u8>) -> Message<'o> {
        let subject = if let Address::Subject(subject) = self.address { Some(subject) } else { None };
        let long = [subject, self.reply].map(|it| it.filter(|it| it.is_long()));
        let wholes = [SUBJECT_HEADER, REPLY_HEADER].into_iter().zip(long);
        let wholes = wholes.filter_map(|(name, whole)| Some((name, whole?.as_bytes())));
        let own = self.headers.iter().filter(|&(name, _)| wholes.clone().all(|(taken, _)| taken != name));
        let mut headers = Headers::new();
        wholes.clone().chain(own).for_each(|(name, value)| _ = headers.append(name, value));

        let short = long.map(|it| it.map(shorten));
        let [subject, reply] = short.each_ref().map(|it| it.as_ref().map(|it| Subject::trusted(it.as_bytes())));
        let (address, reply) = (subject.map_or(self.address, Into::into), reply.or(self.reply));
        Draft { address, reply, headers: headers.as_ref(), ..self }.encode(out)
    }
}

impl<'a> Message<'a> {
    /// Returns the message's parts, so that it can be encoded again with changes.
    #[inline(always)]
    pub fn draft(self) -> Draft<'a> {
        let (address, choices) = (self.address(), self.choices());
        Draft { address, choices, reply: self.reply(), headers: self.headers(), payload: self.payload() }
    }
}
