"""What both servers must agree on: all that they sent, less the documented differences."""

from collections import defaultdict

NO_RESPONDERS = b"NATS/1.0 503\r\n"


def outcome(connections):
    """Gives lists by name. Order counts within a list, and not between lists."""
    ordered, unordered = defaultdict(list), defaultdict(list)
    for number, connection in connections.items():
        ordered[f"connection {number}, answers"] = connection.answers
        for delivery in connection.deliveries:
            group, _, pattern = delivery.sid.partition(":")
            if (delivery.headers or b"").startswith(NO_RESPONDERS):
                # nats-server picks any one of the subscriptions that match the reply subject.
                # Its older versions send the status without a Nats-Subject header.
                unordered[f"connection {number}, no responders"].append(delivery._replace(sid=None, headers=None))
            elif pattern and matches(pattern, delivery.subject):
                # Any member may get it, and one that takes no headers gets it without them.
                unordered[f"group {group}"].append(delivery._replace(sid=None, headers=None))
            else:
                ordered[f"connection {number}, sid {delivery.sid}"].append(delivery)
    return dict(ordered) | {name: sorted(deliveries, key=repr) for name, deliveries in unordered.items()}


def matches(pattern, subject):
    wanted, words = pattern.split("."), subject.split(".")
    fits = len(words) >= len(wanted) if wanted[-1] == ">" else len(words) == len(wanted)
    return fits and all(want in ("*", ">", word) for want, word in zip(wanted, words, strict=False))
