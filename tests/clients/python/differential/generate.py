"""Seeded sequences of NATS commands, whose outcome the protocol decides."""

import json
import random
from typing import NamedTuple

from .outcome import matches

# Some break corecast's native rules, and so are escaped or shortened on their way through it.
FIRST_WORDS = ["a", "b", "c", "é", '{"a":1,"b":2}', "L" * 250]
LATER_WORDS = ["x", "y", "x", "y", "#", "x*", "%2A", "long," * 60]
HEADER_BLOCKS = [
    b"NATS/1.0\r\nKey: value\r\n\r\n",
    b"NATS/1.0\r\nTag: one\r\nother: a: b\r\nTag: two\r\n\r\n",
    b"NATS/1.0 408 Request Timeout\r\n\r\n",
    b"NATS/1.0 100\r\nKey: value\r\n\r\n",
]
PAYLOAD_TAILS = [b"", b"", b" text", b"\r\nPING\r\n", b"\x00\xff", b"." * 200]
# Few, so that they are used again, both while they are live and afterwards.
SIDS = ["1", "2", "3", "four", "solo"]
SHARED_GROUPS = ["red", "blue"]


class Turn(NamedTuple):
    """One connection's writes. A PING follows them, and the next turn waits for its PONG."""

    connection: int
    writes: list[bytes]
    closes: bool = False


class Client:
    def __init__(self, number, headers):
        self.number, self.headers = number, headers
        # A member of a shared group has the sid `group:pattern`, so that a delivery shows whether it was due.
        self.member_sids = []
        self.patterns = []


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.turns, self.clients = [], []
        self.opened = self.published = 0
        self.closed_patterns = []
        self.has_member_with_maximum = False

    def sequence(self):
        for _ in range(self.random.randint(2, 4)):
            self.open()
        for _ in range(self.random.randint(4, 14)):
            client = self.random.choice(self.clients)
            if self.chance(0.08):
                self.clients.remove(client)
                self.closed_patterns += client.patterns
                self.turns.append(Turn(client.number, [], closes=True))
                self.open()
            else:
                self.act(client)
        return self.turns

    def open(self):
        options = {key: self.chance(0.6) for key in ["echo", "headers", "verbose", "pedantic"] if self.chance(0.85)}
        client = Client(self.opened, options.get("headers", False))
        if client.headers:
            options["no_responders"] = self.chance(0.7)
        self.opened += 1
        self.clients.append(client)
        commands = [self.line("CONNECT", json.dumps(options))]
        if self.chance(0.6):
            commands.append(self.line("SUB", f"_INBOX.{client.number}.*", "inbox"))
        commands += [self.subscribe(client) for _ in range(self.random.randint(0, 2))]
        self.add_turn(client, commands)

    def act(self, client):
        actions = [self.publish, self.subscribe, self.unsubscribe]
        chosen = self.random.choices(actions, [6, 2, 2], k=self.random.randint(1, 6))
        commands = [action(client) for action in chosen]
        # A group's member counts messages as they arrive, so as docs/nats.md says, only a PING keeps their order.
        for turn in [[command] for command in commands] if self.has_member_with_maximum else [commands]:
            self.add_turn(client, turn)

    def add_turn(self, client, commands):
        data = b"".join(commands)
        cuts = sorted(self.random.sample(range(1, len(data)), self.random.choice([0, 0, 1, 4])))
        writes = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        self.turns.append(Turn(client.number, writes))

    def subscribe(self, client):
        pattern = self.pattern()
        client.patterns.append(pattern)
        if self.chance(0.3):
            group = self.random.choice(SHARED_GROUPS)
            client.member_sids.append(f"{group}:{pattern}")
            return self.line("SUB", pattern, group, client.member_sids[-1])
        sid = self.random.choice(SIDS)
        return self.line("SUB", pattern, f"solo{client.number}" if sid == "solo" else None, sid)

    def unsubscribe(self, client):
        sid = self.random.choice(SIDS + client.member_sids)
        # When a member of a shared group reaches a maximum is a matter of chance.
        if sid in client.member_sids or self.chance(0.4):
            return self.line("UNSUB", sid)
        self.has_member_with_maximum |= sid == "solo"
        return self.line("UNSUB", sid, self.random.randint(0, 4))

    def publish(self, client):
        subject = self.subject()
        reply = self.random.choice([None, None, f"_INBOX.{client.number}.{self.published}", self.subject()])
        if any(matches(pattern, subject) for pattern in self.closed_patterns):
            # No PING can wait for a closed connection to stop counting as a responder.
            reply = None
        self.published += 1
        payload = b"" if self.chance(0.1) else b"%d" % self.published + self.random.choice(PAYLOAD_TAILS)
        if client.headers and self.chance(0.4):
            block = self.random.choice(HEADER_BLOCKS)
            head = self.line("HPUB", subject, reply, len(block), len(block) + len(payload)) + block
        else:
            head = self.line("PUB", subject, reply, len(payload))
        return head + payload + b"\r\n"

    def subject(self):
        later = self.random.choices(LATER_WORDS, k=self.random.choice([0, 1, 1, 2]))
        return ".".join([self.random.choice(FIRST_WORDS), *later])

    def pattern(self):
        words = ["*" if self.chance(0.35) else word for word in self.subject().split(".")]
        if self.chance(0.3):
            words[-1] = ">"
        return ".".join(words)

    def line(self, verb, *arguments):
        text = "".join(self.random.choice([letter, letter.lower()]) for letter in verb) if self.chance(0.3) else verb
        for argument in arguments:
            if argument is not None:
                text += self.random.choice([" ", " ", " ", "\t", "  ", " \t "]) + str(argument)
        return (text + (" " if self.chance(0.1) else "") + "\r\n").encode()

    def chance(self, probability):
        return self.random.random() < probability
