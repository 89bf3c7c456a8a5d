use proptest::prelude::*;
use serde_json::{Value, json};

use super::Definitions;
use super::arguments::Arguments;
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

/// The JSON pointers of a value and of all within it.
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
        (json!({ "queues": [{}] }), "queues[0]: missing field `name`"),
    ] {
        let error = parse(&file).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn rabbitmqs_policies_keep_their_meaning_or_are_listed() {
    let policy = |name: &str, pattern: &str, priority: u8, definition: Value| json!({ "name": name, "pattern": pattern, "priority": priority, "definition": definition });
    let read = parse(&json!({ "policies": [
        policy("outranked", "^a", 0, json!({ "max-length": 1 })),
        policy("a", "^a", 1, json!({ "max-length-bytes": 9, "delivery-limit": 2, "message-ttl": 0 })),
        policy("all", "", 0, json!({ "overflow": "reject-publish", "max-length": 0, "ha-mode": "all" })),
        policy("lookahead", "^(?!amq)", 0, json!({ "max-length": 1 })),
        { "name": "typed", "pattern": "b", "apply-to": "quorum_queues", "definition": { "max-length": 1 } },
    ] }))
    .unwrap();
    let expected = json!([
        { "queues": "^a", "virtual_host": "/", "max_bytes": 9, "max_deliveries": 3, "overflow": "drop-oldest" },
        { "queues": ".*", "virtual_host": "/", "overflow": "refuse" },
    ]);
    assert_eq!(json!(read.policies), expected);
    let listed = ["message-ttl", "outranked", "ha-mode", "max-length", "lookahead", "typed", "priorities"];
    assert_eq!(read.skipped.len(), listed.len());
    assert!(read.skipped.iter().zip(listed).all(|(it, word)| it.what.contains(word)), "{:#?}", read.skipped);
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
        // A tag is no secret.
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
