//! Shortens a subject that is longer than a message's field for it. Only a NATS client can publish such a subject.
//!
//! The field holds the subject's start, `%~` and a hash, and a header holds the whole subject. Matching, rights and
//! backlogs use the whole subject. Only native and AMQP subscribers see the shortened form.

use xxhash_rust::xxh3::xxh3_64;

use crate::address::{Subject, SubjectError};

/// The header in which a message has the whole of its shortened subject.
pub const SUBJECT_HEADER: &str = "Corecast-Subject";
/// The header in which a message has the whole of its shortened reply address.
pub const REPLY_HEADER: &str = "Corecast-Reply-To";

/// The mark that precedes the hash. No escape starts like this, so no other subject looks shortened.
const MARK: &str = "%~";
const END_BYTES: usize = MARK.len() + 16;
/// The least length of a shortened subject. The cut never splits a character or an escape, which drops at most 3 more
/// bytes.
const SHORTEST: usize = Subject::MAX_BYTES - 3;

pub(super) fn shorten(whole: Subject<'_>) -> String {
    let text = whole.as_str();
    let head = &text[..text.floor_char_boundary(Subject::MAX_BYTES - END_BYTES)];
    let cut = head.rfind('%').filter(|percent| percent + 3 > head.len()).unwrap_or(head.len());
    format!("{}{MARK}{:016x}", &head[..cut], xxh3_64(whole.as_bytes()))
}

#[inline(always)]
pub(super) fn is_shortened(field: &[u8]) -> bool {
    field.len() >= SHORTEST && field[field.len() - END_BYTES..].starts_with(MARK.as_bytes())
}

/// Checks a subject as a subscriber gets it, which may be escaped or shortened, and returns the whole subject.
///
/// `header` gives the value of [`SUBJECT_HEADER`], or for a reply address that of [`REPLY_HEADER`].
pub fn read_subject<'a>(
    field: &'a [u8],
    header: impl FnOnce() -> Option<&'a [u8]>,
) -> Result<Subject<'a>, SubjectError> {
    if !is_shortened(field) {
        return Subject::escaped(field);
    }
    let whole = header().and_then(|whole| Subject::escaped(whole).ok());
    whole.filter(|&it| it.is_long() && shorten(it).as_bytes() == field).ok_or_else(|| SubjectError::shortened(field))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::{Draft, Headers, Message};

    fn with_header(field: &str, header: Option<&str>) -> Result<String, String> {
        let (mut headers, mut bytes) = (Headers::new(), Vec::new());
        header.into_iter().for_each(|whole| headers.append(SUBJECT_HEADER, whole).unwrap());
        Draft { headers: headers.as_ref(), ..Draft::new(Subject::trusted(field.as_bytes()), b"") }.encode(&mut bytes);
        Message::parse(&bytes).map(|it| it.address().to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_header_counts_only_if_the_subject_is_its_shortened_form() {
        let [open, secret] = ["open", "secret"].map(|word| format!("{word}.{}", "x".repeat(400)));
        let short = shorten(Subject::escaped(&open).unwrap());
        assert_eq!(with_header(&short, Some(&open)), Ok(open));
        assert_eq!(with_header("open", Some(&secret)), Ok("open".into()));
        for header in [Some(&*secret), Some(&short), Some("open"), None] {
            assert!(with_header(&short, header).unwrap_err().contains("is shortened"), "{header:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn subjects_of_any_length_read_back_and_their_fields_fit(
            subject in "a{225,240}(%2C|%25|電|𝄞|a|\\.b){0,40}",
            reply in "r{225,240}(%2C|電|r){0,40}",
        ) {
            let [subject, reply] = [&subject, &reply].map(|text| Subject::escaped(text).unwrap());
            let (mut headers, mut bytes, mut again) = (Headers::new(), Vec::new(), Vec::new());
            headers.append(SUBJECT_HEADER, "forged").unwrap();
            headers.append("Own", "1").unwrap();
            Draft { reply: Some(reply), headers: headers.as_ref(), ..Draft::new(subject, b"x") }.encode(&mut bytes);

            let message = Message::parse(&bytes).unwrap();
            prop_assert_eq!((message.address(), message.reply()), (subject.into(), Some(reply)));
            prop_assert_eq!((message.headers().get("Own"), message.payload()), (Some(&b"1"[..]), &b"x"[..]));
            prop_assert_eq!(message.short_address() == message.address(), subject.as_bytes().len() <= 255);
            prop_assert_eq!(message.short_reply() == message.reply(), reply.as_bytes().len() <= 255);
            prop_assert_eq!(message.draft().encode(&mut again), message);
        }
    }
}
