//! Tests of reading files of definitions and of planning an import, which need no broker.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::{Definitions, ranking};
use crate::config::Policy;
use crate::message::amqp::{Table, TableBuilder};

const RABBITMQ: &str = include_str!("../../../tests/end_to_end/backoffice/rabbitmq-4.2.5.json");
const SECRET: &str = "s3cr3t";

fn parse(file: &Value) -> Result<Definitions, String> {
    Definitions::parse(file.to_string().as_bytes())
}

fn own() -> Value {
    json!({
        "corecast_definitions": 1,
        "users": [{ "name": "a", "admin": true, "max_connections": 1, "amqp": { "/": {} } }],
        "virtual_hosts": ["shop"],
        "policies": [{ "subjects": "a", "ttl": "1s", "max_bytes": 9, "overflow": "refuse" }],
        "exchanges": [{ "name": "x", "type": "topic", "arguments": { "alternate-exchange": "y" } }],
        "queues": [{ "name": "q", "arguments": { "x-max-length": 1 } }],
        "bindings": [{ "source": "x", "destination": "q", "destination_type": "queue" }],
    })
}

/// Returns the JSON pointers of a value and of all within it.
fn places(value: &Value, here: String) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, value)| (key.replace('/', "~1"), value));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, value)| (index.to_string(), value));
    let within = Vec::from_iter(fields.chain(items).flat_map(|(step, value)| places(value, format!("{here}/{step}"))));
    [vec![here], within].concat()
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        prop_oneof![any::<i64>(), -1..2i64].prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        "[a-c*#.(\n\0é]{0,4}|x{256}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec(("[a-c\n]{0,2}|name", inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

#[test]
fn a_file_of_the_wrong_kind_is_refused_with_its_remedy() {
    let user = json!({ "name": "a" });
    for (file, cause) in [
        (json!({ "name": "my-package" }), "no definitions in it"),
        (json!({ "corecast_definitions": 2 }), "upgrade it"),
        (json!({ "corecast_definitions": 1, "vhosts": [] }), "unknown field `vhosts`"),
        (json!({ "corecast_definitions": 1, "users": [user, user] }), "twice"),
        (json!({ "corecast_definitions": 1, "users": [{}] }), "users[0]: a user's name"),
        (json!({ "users": [user, user] }), "twice"),
        (json!({ "users": [{ "name": "a", "disabled": true }] }), "add \"corecast_definitions\""),
        (json!({ "virtual_hosts": [] }), "add \"corecast_definitions\""),
        (json!({ "rabbit_version": "3.13.7", "queues": [{ "name": "q" }] }), "add \"original_vhost_name\""),
        (json!({ "original_vhost_name": "a", "queues": [{ "name": "q", "vhost": "b" }] }), "make the two agree"),
        (json!({ "parameters": [{ "component": "operator_policy", "name": "p" }] }), "parameters[0].value: missing"),
        (json!({ "queues": [{}] }), "queues[0]: missing field `name`"),
    ] {
        let error = parse(&file).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_export_that_names_the_default_host_in_every_entry_needs_no_other_name() {
    let read = parse(&json!({ "rabbit_version": "3.13.7", "queues": [{ "name": "q", "vhost": "/" }] })).unwrap();
    assert_eq!(&*read.queues[0].resource.host, "/");
}

fn policy(name: &str, pattern: &str, priority: i8, definition: Value) -> Value {
    json!({ "name": name, "pattern": pattern, "priority": priority, "definition": definition })
}

/// Returns each policy's name, and the keys that it has beside its pattern, host and rank.
fn settings(read: &Definitions) -> Value {
    let entry = |policy| {
        let mut keys = json!(policy).as_object().unwrap().clone();
        keys.retain(|key, _| !["queues", "virtual_host", "rank", "order"].contains(&key.as_str()));
        (keys.remove("name").unwrap().as_str().unwrap().to_owned(), Value::from(keys))
    };
    read.policies.iter().map(entry).collect()
}

#[track_caller]
fn assert_listed(read: &Definitions, expected: &[&str]) {
    let lines = Vec::from_iter(read.skipped.iter().map(ToString::to_string));
    assert!(
        lines.len() == expected.len() && lines.iter().zip(expected).all(|(it, part)| it.contains(part)),
        "{lines:#?}"
    );
}

#[test]
fn rabbitmqs_policies_keep_their_meaning_or_are_listed() {
    let read = parse(&json!({ "policies": [
        policy("a", "^replaced", 0, json!({ "max-length": 1 })),
        policy("outranked", "^b", 0, json!({ "max-length": 1 })),
        policy("b", "^b", 1, json!({ "max-length-bytes": "9", "overflow": "reject-publish-dlx", "expires": 1000.0 })),
        policy("a", "^a", 2, json!({ "delivery-limit": 2, "message-ttl": 0 })),
        policy("all", "", 0, json!({ "overflow": "reject-publish", "max-length": 0, "ha-mode": "all" })),
        policy("unlimited", "^(?!amq)", 3, json!({ "delivery-limit": -1 })),
        policy("neither", "c", -1, json!({ "delivery-limit": 1, "queue-mode": "lazy" })),
        { "name": "streams", "pattern": "s", "priority": -2, "apply-to": "streams", "definition": { "max-age": "1D" } },
    ] }))
    .unwrap();
    let expected = json!({
        "a": { "queue_type": "quorum", "max_deliveries": 3, "ttl": "0s" },
        "all": { "queue_type": "classic", "overflow": "refuse", "max_messages": 0 },
        "b": { "max_bytes": 9, "overflow": "refuse", "dead_letter_refused": true, "expires": "1s" },
        "streams": { "queue_type": "stream", "max_age": "1day" },
        "unlimited": { "queue_type": "quorum" },
    });
    assert_eq!(settings(&read), expected);
    assert_listed(&read, &["the same name", "\"b\" always comes before", "ha-mode", "ignores it too"]);
}

#[test]
fn a_policy_is_left_out_whole_and_so_is_each_that_could_then_drop_its_messages() {
    let operator = json!({ "pattern": "", "definition": [["max-length", 1]] });
    let read = parse(&json!({
        "policies": [
            policy("high", "^h", 9, json!({ "max-length": 1 })),
            policy("plugin", "^p", 8, json!({ "max-length": 1, "x-unknown": 1, "dead-letter-exchange": "d" })),
            policy("negative", "^n", 7, json!({ "max-length": -1, "message-ttl": 1 })),
            policy("unreadable", r"\Qa.b\E", 5, json!({ "max-length": 9 })),
            policy("ttl", ".*", 0, json!({ "message-ttl": 1 })),
            policy("harmless", "^x", 0, json!({ "dead-letter-exchange": "d" })),
            { "vhost": "other", "name": "elsewhere", "pattern": ".*", "definition": { "max-length": 1 } },
        ],
        "parameters": [{ "component": "operator_policy", "name": "cap", "value": operator }],
    }))
    .unwrap();
    let expected = json!({
        "high": { "max_messages": 1 }, "plugin": {}, "negative": {}, "ttl": {}, "cap": { "operator": true },
        "harmless": { "dead_letter": "d" }, "elsewhere": { "max_messages": 1 },
    });
    assert_eq!(settings(&read), expected);
    assert_listed(
        &read,
        &[
            r#""plugin" in "/": its key "x-unknown" is not one"#,
            r#""negative" in "/": its key "max-length" must be a whole number"#,
            "an escape such as",
            r#""ttl" in "/": it could drop messages that policy "unreadable""#,
            r#"operator policy "cap" in "/": it could drop messages that policy "plugin""#,
        ],
    );
}

#[test]
fn a_policy_is_written_twice_only_if_it_has_a_limit_and_does_not_change_alone() {
    let read = |keys: Value| serde_json::from_value::<Policy>(keys).unwrap();
    let limited = |subject: &str, max: u8| read(json!({ "subjects": subject, "max_messages": max }));
    let (old, new, other) = (limited("a", 1), limited("a", 2), limited("b", 1));
    let unlimited = read(json!({ "subjects": "c", "qos": 1 }));
    let writes = |changes: &[ranking::Change<'_>]| ranking::stages(changes).iter().map(Vec::len).sum::<usize>();

    assert_eq!(writes(&[(Some(&old), Some(&new))]), 1);
    assert_eq!(writes(&[(None, Some(&other)), (None, Some(&unlimited))]), 2 + 1);
    assert_eq!(writes(&[(Some(&old), Some(&new)), (None, Some(&other))]), 2 + 2);
}

#[test]
fn a_priority_is_read_however_it_is_written_or_is_refused_in_plain_words() {
    let rank = |priority: Value| {
        let file = json!({ "policies": [{ "name": "p", "pattern": "a", "priority": priority, "definition": {} }] });
        parse(&file).map(|read| json!(read.policies[0])["rank"].to_string())
    };
    for (written, read) in
        [(json!(0.0), "0"), (json!("0"), "0"), (json!(null), "0"), (json!(" -2"), "-2"), (json!(1.5), "1.5")]
    {
        assert_eq!(rank(written).as_deref(), Ok(read));
    }
    assert_eq!(rank(json!("high")).unwrap_err(), "policies[0].priority: wrong value; write a number, such as 0");
}

#[test]
fn a_hash_that_cannot_be_used_is_listed_with_its_cause() {
    const MD5: &str = "1O4+8yuZ5qS6uv+IdKEjHhxCgCY=";
    const SHA256: &str = "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR";
    for (hash, algorithm, cause) in [
        (MD5, json!(null), "is MD5"),
        (MD5, json!("rabbit_password_hashing_md5"), "is MD5"),
        (MD5, json!("rabbit_password_hashing_sha256"), "is MD5"),
        (SHA256, json!("rabbit_password_hashing_sha512"), "not made with its hashing_algorithm"),
        (&SHA256[4..], json!(null), "length of neither"),
        ("$2b$10$", json!(null), "not base64"),
    ] {
        let user = json!({ "name": "a", "password_hash": hash, "hashing_algorithm": algorithm });
        assert_listed(&parse(&json!({ "users": [user] })).unwrap(), &[cause]);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_file_with_any_values_replaced_is_read_or_refused_in_one_line(
        is_own: bool,
        edits in prop::collection::vec((any::<prop::sample::Index>(), any_json()), 1..4),
    ) {
        let mut file = if is_own { own() } else { serde_json::from_str(RABBITMQ).unwrap() };
        for (place, value) in edits {
            let places = places(&file, String::new());
            *file.pointer_mut(place.get::<String>(&places)).unwrap() = value;
        }
        let lines = parse(&file).map_or_else(|it| vec![it], |it| it.skipped.iter().map(ToString::to_string).collect());
        prop_assert!(lines.iter().all(|line| !line.is_empty() && !line.contains(char::is_control)), "{lines:?}");
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused(len in 0..RABBITMQ.trim_end().len()) {
        prop_assert!(Definitions::parse(&RABBITMQ.as_bytes()[..len]).is_err());
    }

    #[test]
    fn a_password_is_not_quoted_whatever_shape_it_has(
        is_own: bool,
        key in "password|password_hash|tags|limits|admin|max_connections",
        shape in 0..4usize,
    ) {
        let secret = [json!(SECRET), json!([[SECRET]]), json!({ "a": [SECRET] }), json!(SECRET.repeat(200))][shape].clone();
        let mut file = json!({ "users": [{ "name": "a", "tags": "administrator", key: secret }] });
        if is_own {
            file["users"][0].as_object_mut().unwrap().retain(|_, value| *value == secret);
            (file["corecast_definitions"], file["users"][0]["name"]) = (json!(1), json!("a"));
        }
        // A tag is no secret, so the lines that quote one are left out.
        let said = parse(&file).map(|it| Vec::from_iter(it.skipped.into_iter().filter(|it| !it.what.contains("the tag"))));
        let said = format!("{said:?}");
        prop_assert!(!said.contains(SECRET), "{said}");
    }

    #[test]
    fn arguments_come_back_from_a_table_as_they_were_written(value in any_json()) {
        let text = json!({ "a": value }).to_string();
        let table = serde_json::from_str::<Arguments>(&text).unwrap().to_table().unwrap();
        prop_assert_eq!(json!(Arguments::from(&table)).to_string(), text);
    }
}

#[test]
fn values_that_json_has_no_type_for_come_back_byte_for_byte() {
    let bytes =
        b"\x01aT\0\0\0\0\0\0\0\x07\x01bx\0\0\0\x01z\x01cS\0\0\0\x01\xff\x01dF\0\0\0\x07\x05$amqpV\x01eD\x02\0\0\0\x01";
    let table = TableBuilder::from(Table::parse(bytes).unwrap());
    assert_eq!(Arguments::from(&table).to_table(), Ok(table));
}
