"""Reads content headers. pika's reader drops each field's type letter, which clients in other languages see."""

import struct
from io import BytesIO
from typing import NamedTuple

NUMBERS = dict(zip("tbBsuIilfdT", "?bBhHiIqfdQ", strict=True))
# In the order of their flags. A short string has no letter of its own in RabbitMQ's tables.
PROPERTIES = {
    "content_type": "short",
    "content_encoding": "short",
    "headers": "F",
    "delivery_mode": "B",
    "priority": "B",
    "correlation_id": "short",
    "reply_to": "short",
    "expiration": "short",
    "message_id": "short",
    "timestamp": "T",
    "type": "short",
    "user_id": "short",
    "app_id": "short",
    "cluster_id": "short",
}


class Field(NamedTuple):
    letter: str
    value: object

    def __repr__(self):
        return f"{self.letter}:{self.value!r}"


def read_header(payload):
    """Gives the size of the body, and the properties that are present."""
    source = BytesIO(payload)
    _class, _weight, size, flags = unpack("HHQH", source)
    present = [name for bit, name in enumerate(PROPERTIES) if flags & (0x8000 >> bit)]
    return size, {name: read_value(PROPERTIES[name], source) for name in present}


def read_value(letter, source):
    if letter in NUMBERS:
        return unpack(NUMBERS[letter], source)[0]
    if letter == "V":
        return None
    if letter == "D":
        return unpack("Bi", source)
    data = source.read(unpack("B" if letter == "short" else "I", source)[0])
    if letter not in ("A", "F"):
        return data if letter == "x" else data.decode(errors="backslashreplace")
    inner, items = BytesIO(data), []
    while inner.tell() < len(data):
        items.append((read_value("short", inner), read_field(inner)) if letter == "F" else read_field(inner))
    # The order of a table's fields means nothing.
    return dict(sorted(items, key=lambda item: item[0])) if letter == "F" else items


def read_field(source):
    letter = source.read(1).decode()
    return Field(letter, read_value(letter, source))


def unpack(layout, source):
    return struct.unpack(f">{layout}", source.read(struct.calcsize(f">{layout}")))
