//! Converts a message to and from one line of JSON, which `sub --json` prints and `pub --json` reads. Splitting the
//! input into lines is left to `lines`.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_path_to_error::{Path, Segment};

use super::scheduling::{Scheduling, read_delay, read_time};
use crate::address::{Address, Subject};
use crate::client::{Choices, Headers, HeadersRef, Level};
use crate::message::{
    Draft, MAX_KEY_BYTES, MAX_OVERHEAD, ORDER_KEY_HEADER, REPLY_HEADER, SUBJECT_HEADER, read_subject,
};

const EXAMPLE: &str = r#"{"subject":"a.b","payload":"text"}"#;

/// Returns the longest line that a message can need. JSON spells one byte in at most six.
pub fn longest_line(max_payload: usize) -> usize {
    max_payload.saturating_add(MAX_OVERHEAD).saturating_mul(6)
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Record<'a> {
    /// The message's number in a stream. This and the time are ignored in the input, so that what `sub` and `tail` print
    /// can be published again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
    /// When `tail` saw the message, or a stream stored it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    subject: Option<Text<'a>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    channel: Option<Text<'a>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    reply: Option<Text<'a>>,
    /// The headers are a list, since an object would not keep their order and repeats through other tools.
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    headers: Option<Vec<Header<'a>>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    payload: Option<Text<'a>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    payload_base64: Option<Text<'a>>,
    // The choices are any JSON here, since other tools write 7 as 7.0 or "7", and true as "true".
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    persistent: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    latest: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    qos: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl_ms: Option<Value>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    order_key: Option<Text<'a>>,
    // These three are never printed, since a message has lost its schedule by the time that it arrives.
    #[serde(skip_serializing_if = "Option::is_none")]
    delay: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    at: Option<Value>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    schedule_id: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    redelivered: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_value: Option<Value>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object with a name and a value")]
struct Header<'a> {
    #[serde(borrow)]
    name: Text<'a>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    value: Option<Text<'a>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    value_base64: Option<Text<'a>>,
}

/// A string, borrowed from the line unless it has escapes. Serde does not borrow a bare `Cow` inside an `Option`.
#[derive(Deserialize, Serialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Record<'a> {
    pub fn new(message: &Draft<'a>, is_redelivery: bool, is_last_value: bool) -> Self {
        let header = |(name, value): (&'a str, _)| {
            let (value, value_base64) = encode_bytes(value);
            Header { name: Text(name.into()), value, value_base64 }
        };
        let (subject, channel) = match message.address {
            Address::Subject(subject) => (Some(Text(subject.as_str().into())), None),
            Address::Channel(channel) => (None, Some(Text(channel.to_string().into()))),
        };
        let reply = message.reply.map(|reply| Text(reply.as_str().into()));
        let order_key = sole_order_key(message.headers);
        let others = message.headers.iter().filter(|&(name, _)| order_key.is_none() || !is_order_key(name));
        let headers = Some(Vec::from_iter(others.map(header))).filter(|all| !all.is_empty());
        let (payload, payload_base64) = encode_bytes(message.payload);
        let choices = message.choices;
        let [queue, persistent, latest, redelivered] =
            [choices.is_queue(), choices.is_persistent(), choices.is_latest(), is_redelivery]
                .map(|on| on.then_some(true.into()));
        let priority = Some(choices.priority()).filter(|&level| level != Level::DEFAULT);
        let [qos, priority] = [choices.chosen_qos(), priority].map(|level| level.map(|it| it.get().into()));
        let ttl_ms = choices.ttl().map(|ttl| (ttl.as_millis() as u64).into());
        Self {
            sequence: None,
            time: None,
            subject,
            channel,
            reply,
            headers,
            payload,
            payload_base64,
            queue,
            persistent,
            latest,
            qos,
            priority,
            ttl_ms,
            order_key: order_key.map(|key| Text(key.into())),
            delay: None,
            at: None,
            schedule_id: None,
            redelivered,
            last_value: is_last_value.then_some(true.into()),
        }
    }

    /// Writes the record without a line end.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        Ok(serde_json::to_writer(out, self)?)
    }

    pub fn parse(line: &'a [u8]) -> anyhow::Result<Self> {
        if matches!(line, [b'{', 0, ..] | [0, b'{', ..]) {
            bail!(super::lines::LineError::WideText);
        }
        let line = str::from_utf8(line).ok().context("it is not UTF-8; convert the input, or use payload_base64")?;
        if line.trim_start().starts_with('[') {
            bail!("it starts a JSON array; write one object a line, as `jq -c '.[]'` does with an array");
        }
        serde_json::from_str(line).map_err(|error| explain(line, &error))
    }

    /// Returns the address, in full if the line has it shortened.
    pub fn address(&self) -> anyhow::Result<Address<'_>> {
        match (&self.subject, &self.channel) {
            (Some(Text(subject)), None) => Ok(read_subject(subject.as_bytes(), || self.header(SUBJECT_HEADER))?.into()),
            (None, Some(Text(channel))) => Ok(Address::Channel(channel.parse()?)),
            _ => bail!(r#"it needs "subject" or "channel"; give just one of them"#),
        }
    }

    pub fn choices(&self) -> anyhow::Result<Choices> {
        let switch = |key, value| read_choice(key, value, "true or false", |text| text.to_lowercase().parse().ok());
        let level = |key, value| {
            let read = |text: &str| Level::new(whole_number(text)?.try_into().ok()?).ok();
            read_choice(key, value, "a whole number from 0 to 9", read)
        };
        let ttl = read_choice("ttl_ms", &self.ttl_ms, "a whole number of milliseconds", whole_number)?;
        Ok(Choices::default()
            .maybe(Choices::with_queue, switch("queue", &self.queue)?)
            .maybe(Choices::with_persistent, switch("persistent", &self.persistent)?)
            .maybe(Choices::with_latest, switch("latest", &self.latest)?)
            .maybe(Choices::with_qos, level("qos", &self.qos)?)
            .maybe(Choices::with_priority, level("priority", &self.priority)?)
            .maybe(Choices::with_ttl, ttl.map(Duration::from_millis)))
    }

    pub fn scheduling(&self) -> anyhow::Result<Scheduling<'_>> {
        const DELAY: &str = r#"a time such as "90s" or "10m", of at most 3,650 days"#;
        const TIME: &str = r#"a time with its zone, such as "2030-01-31T09:00:00Z""#;
        if self.delay.is_some() && self.at.is_some() {
            bail!(r#"it has both "delay" and "at"; give just one of them"#);
        }
        Ok(Scheduling {
            delay: read_choice("delay", &self.delay, DELAY, |text| read_delay(text).ok())?,
            at: read_choice("at", &self.at, TIME, |text| read_time(text).ok())?,
            schedule_id: self.schedule_id.as_ref().map(|Text(id)| &**id),
            order_key: self.order_key.as_ref().map(|Text(key)| &**key),
        })
    }

    /// Returns the reply subject, in full if the line has it shortened. Publishing checks it.
    pub fn reply(&self) -> Option<&str> {
        let Text(reply) = self.reply.as_ref()?;
        Some(read_subject(reply.as_bytes(), || self.header(REPLY_HEADER)).map_or(reply, Subject::as_str))
    }

    fn header(&self, name: &str) -> Option<&[u8]> {
        let header = self.headers.iter().flatten().find(|header| header.name.0 == name)?;
        header.value.as_ref().map(|Text(value)| value.as_bytes())
    }

    pub fn append_headers(&self, headers: &mut Headers) -> anyhow::Result<()> {
        for Header { name: Text(name), value, value_base64 } in self.headers.iter().flatten() {
            headers.append(name.as_bytes(), decode_bytes("value", value, value_base64)?)?;
        }
        Ok(())
    }

    pub fn payload(&self) -> anyhow::Result<Cow<'_, [u8]>> {
        decode_bytes("payload", &self.payload, &self.payload_base64)
    }
}

fn is_order_key(name: &str) -> bool {
    name.eq_ignore_ascii_case(ORDER_KEY_HEADER)
}

/// Gives the order key if `order_key` can stand for its header. Any other stays among the headers, and so reads back too.
fn sole_order_key(headers: HeadersRef<'_>) -> Option<&str> {
    let mut keys = headers.iter().filter(|&(name, _)| is_order_key(name));
    let key = str::from_utf8(keys.next()?.1).ok()?;
    ((1..=MAX_KEY_BYTES).contains(&key.len()) && keys.next().is_none()).then_some(key)
}

/// Says why a line is no record. It reads the line again to find the key, which would slow the reading of good lines.
fn explain(line: &str, error: &serde_json::Error) -> anyhow::Error {
    if error.is_eof() {
        return anyhow!("it ends inside its object; write each object on one line, as `jq -c .` does");
    }
    let traced = serde_path_to_error::deserialize::<_, Record<'_>>(&mut serde_json::Deserializer::from_str(line));
    let is_known = |path: &Path| !matches!(path.iter().next_back(), None | Some(Segment::Unknown));
    let key = traced.err().filter(|it| is_known(it.path())).map(|it| format!(r#""{}": "#, it.path()));
    // serde_json counts lines too, and to it each is the first.
    let cause = key.unwrap_or_default() + &error.to_string().replace(" at line 1 column ", " at column ");
    anyhow!("{}; write one object a line, like {EXAMPLE}", one_short_line(&cause))
}

/// Reads a choice from its text, whether or not that is in quotes.
fn read_choice<T>(
    key: &str,
    value: &Option<Value>,
    expected: &str,
    read: impl Fn(&str) -> Option<T>,
) -> anyhow::Result<Option<T>> {
    let Some(value) = value else { return Ok(None) };
    let choice = value.as_str().map_or_else(|| read(&value.to_string()), |text| read(text.trim()));
    choice.map(Some).with_context(|| format!(r#""{key}" is {}; write {expected}"#, one_short_line(&value.to_string())))
}

/// Parses a whole number, which may end in ".0". More zeros could be meant as thousands, as in "1.000".
fn whole_number(text: &str) -> Option<u64> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

/// Encodes bytes for one of a pair of keys: as text if they are UTF-8, and otherwise as base64.
fn encode_bytes(bytes: &[u8]) -> (Option<Text<'_>>, Option<Text<'_>>) {
    match str::from_utf8(bytes) {
        Ok(text) => (Some(Text(text.into())), None),
        Err(_) => (None, Some(Text(BASE64_STANDARD.encode(bytes).into()))),
    }
}

fn decode_bytes<'a>(key: &str, text: &'a Option<Text<'_>>, base64: &Option<Text<'_>>) -> anyhow::Result<Cow<'a, [u8]>> {
    match (text, base64) {
        (Some(Text(text)), None) => Ok(text.as_bytes().into()),
        (None, Some(Text(base64))) => match BASE64_STANDARD.decode(base64.as_bytes()) {
            Ok(bytes) => Ok(bytes.into()),
            Err(_) => bail!(r#""{key}_base64" is not base64; use the standard alphabet, with padding"#),
        },
        _ => bail!(r#"it needs "{key}" or "{key}_base64"; give just one of them"#),
    }
}

/// Shortens an error to one line, since serde quotes keys and values from the input, which may be huge or hold line
/// breaks.
fn one_short_line(text: &str) -> String {
    text.chars().take(240).map(|character| if character.is_control() { ' ' } else { character }).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::address::Channel;

    fn print(message: &Draft<'_>) -> String {
        let mut line = Vec::new();
        Record::new(message, false, false).write(&mut line).unwrap();
        String::from_utf8(line).unwrap()
    }

    fn error(line: impl AsRef<[u8]>) -> String {
        let check = |record: Record<'_>| record.address().and(record.choices()).and(record.payload()).map(drop);
        Record::parse(line.as_ref()).and_then(check).unwrap_err().to_string()
    }

    #[test]
    fn only_the_parts_that_a_message_has_are_printed() {
        let plain = Draft::new(Subject::new("a.b").unwrap(), "電\n".as_bytes());
        assert_eq!(print(&plain), r#"{"subject":"a.b","payload":"電\n"}"#);

        let mut headers = Headers::new();
        headers.append("K", "v").unwrap();
        let full = Draft {
            reply: Subject::new("r").ok(),
            headers: headers.as_ref(),
            ..Draft::new("news".parse::<Channel>().unwrap(), b"\xff")
        };
        let expected = r#"{"channel":"news","reply":"r","headers":[{"name":"K","value":"v"}],"payload_base64":"/w=="}"#;
        assert_eq!(print(&full), expected);
    }

    #[test]
    fn an_order_key_that_is_not_one_piece_of_text_stays_among_the_headers() {
        let printed = |keys: &[&[u8]]| {
            let mut headers = Headers::new();
            keys.iter().for_each(|key| headers.append(ORDER_KEY_HEADER, key).unwrap());
            print(&Draft { headers: headers.as_ref(), ..Draft::new(Subject::new("a").unwrap(), b"") })
        };
        assert_eq!(printed(&[b"k"]), r#"{"subject":"a","payload":"","order_key":"k"}"#);
        for line in [printed(&[b""]), printed(&[b"\xff"]), printed(&[b"k", b"l"])] {
            assert!(line.contains(ORDER_KEY_HEADER) && !line.contains("order_key"), "{line}");
        }
    }

    #[test]
    fn each_fault_is_named() {
        assert!(error("hello").starts_with("expected value at column 1; write one object a line"));
        assert!(error(r#"{"subject":"a","pay\nload":""}"#).contains("unknown field `pay load`"));
        let not_text = r#""payload": invalid type: integer `5`, expected a string at column 26"#;
        assert!(error(r#"{"subject":"a","payload":5}"#).starts_with(not_text));
        assert!(error(r#"{"headers":[{"name":"a","value":1}]}"#).starts_with(r#""headers[0].value": invalid type"#));
        assert!(error(r#"{"subject":"a",}"#).starts_with("trailing comma at column 16"));
        assert!(error(r#"{"payload":""}"#).contains(r#""subject" or "channel""#));
        assert!(error(r#"{"subject":"a","channel":"abcd","payload":""}"#).contains("just one"));
        assert!(error(r#"{"subject":"a"}"#).contains(r#""payload" or "payload_base64""#));
        assert!(error(r#"{"subject":"a","payload_base64":"!"}"#).contains("not base64"));
        assert!(error(r#"{"subject":"a b","payload":""}"#).contains("holds ' '"));
        assert!(error(b"{\"subject\":\"\xe9\"}").contains("not UTF-8"));
        assert!(error(b"{\0\"\0").contains("UTF-16"));
    }

    #[test]
    fn a_choice_reads_the_same_however_its_value_is_spelled() {
        let choices = |keys: &str| Record::parse(format!("{{{keys}}}").as_bytes()).unwrap().choices().unwrap();
        let usual = choices(r#""priority":7,"qos":0,"ttl_ms":1500,"queue":true"#);
        assert_eq!((usual.priority().get(), usual.ttl()), (7, Some(Duration::from_millis(1500))));
        assert_eq!(choices(r#""priority":7.0,"qos":0.0,"ttl_ms":1.5e3,"queue":"True","latest":null"#), usual);
        assert_eq!(choices(r#""priority":"7","qos":" 0","ttl_ms":"1500.0","queue":"true""#), usual);
    }

    #[test]
    fn a_choice_that_cannot_be_read_is_named_with_its_value() {
        for (key, value, expected) in [
            ("priority", "7.5", "a whole number from 0 to 9"),
            ("qos", "256", "a whole number from 0 to 9"),
            ("qos", "-1", "a whole number from 0 to 9"),
            ("ttl_ms", r#""1.000""#, "a whole number of milliseconds"),
            ("persistent", r#""yes""#, "true or false"),
        ] {
            let line = format!(r#"{{"subject":"a","payload":"","{key}":{value}}}"#);
            assert_eq!(error(line), format!(r#""{key}" is {value}; write {expected}"#));
        }
    }

    #[test]
    fn an_array_or_an_indented_object_is_named_with_the_command_that_converts_it() {
        for line in ["[", r#" [{"subject":"a","payload":""}]"#] {
            assert!(error(line).contains("JSON array; write one object a line, as `jq -c '.[]'`"), "{line}");
        }
        assert!(error("{").contains("on one line, as `jq -c .`"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_printed_reads_back_unchanged(
            subject in r#"[a-z電"\\]{1,4}(\.[a-z]{1,4}){0,2}"#,
            channel in proptest::option::of(prop_oneof![any::<[u8; 4]>(), Just(*b"0x12")]),
            reply in proptest::option::of("[a-z]{1,5}"),
            pairs in vec(("[A-B]", vec(0x20..=0xffu8, 0..3)), 0..4),
            payload in prop_oneof![any::<Vec<u8>>(), any::<String>().prop_map(String::into_bytes), vec(0..32u8, 0..9)],
        ) {
            let channel = channel.and_then(|id| Channel::from_bytes(&id).ok());
            let address = channel.map_or(Subject::new(&subject).unwrap().into(), Address::Channel);
            let mut headers = Headers::new();
            pairs.iter().for_each(|(name, value)| headers.append(name, value).unwrap());
            let reply_to = reply.as_ref().map(|reply| Subject::new(reply).unwrap());
            let line = print(&Draft { reply: reply_to, headers: headers.as_ref(), ..Draft::new(address, &payload) });

            let (record, mut read_headers) = (Record::parse(line.as_bytes()).unwrap(), Headers::new());
            record.append_headers(&mut read_headers).unwrap();
            prop_assert!(!line.contains(['\n', '\r']));
            prop_assert_eq!((record.address().unwrap(), record.reply()), (address, reply.as_deref()));
            prop_assert_eq!((read_headers, &*record.payload().unwrap()), (headers, &payload[..]));
        }
    }
}
