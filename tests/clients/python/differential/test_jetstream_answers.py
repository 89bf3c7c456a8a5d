"""Seeded sequences of JetStream's requests get the same answers from corecast and from nats-server.

To run other seeds, set CORECAST_SEEDS to one, such as `17`, or to a range, such as `100-999`.
"""

import json
import os
import random
import re
import socket

import pytest

from servers import HOST, PATIENCE_SECONDS, NatsServer

SUBJECTS = ["s.a", "s.b", "s.c.d"]
FILTERS = [*SUBJECTS, "s.*", "s.>"]
CONSUMERS = ["one", "two"]
# These keys hold times, say what the server itself is, or differ as docs/jetstream.md says.
OWN_KEYS = {"ts", "created", "first_ts", "last_ts", "time", "last_active", "metadata", "cluster", "stream_seq"}
# These lines hold a time, or no header, or the one header that corecast adds.
OWN_HEADERS = re.compile("Nats-Time-Stamp.*|NATS/1.0||Corecast-Trimmed.*")


def seeds():
    first, _, last = os.environ.get("CORECAST_SEEDS", "0-39").partition("-")
    return range(int(first), int(last or first) + 1)


def some(rng, odds, **choices):
    """Gives some of the keys, each with one of its choices."""
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < odds}


def stream_config(rng):
    limits = some(rng, 0.25, max_msgs=[3, 6], max_bytes=[200, 400], max_msgs_per_subject=[1, 2], max_msg_size=[8, 60])
    return {"name": "s", "subjects": ["s.>"], "allow_direct": True, "allow_rollup_hdrs": True, **limits}


def consumer_config(rng, name):
    starts = [{"deliver_policy": policy} for policy in ("all", "last", "new", "last_per_subject")]
    start = rng.choice([*starts, {"deliver_policy": "by_start_sequence", "opt_start_seq": rng.randint(1, 4)}])
    optional = some(rng, 0.5, filter_subject=FILTERS, max_batch=[2])
    return {"durable_name": name, "ack_policy": rng.choice(["explicit", "explicit", "all"]), **start, **optional}


def request(rng, has_consumers):
    """Gives a subject, a body and headers. A stream with consumers is not purged, since nats-server then moves them."""
    number, name, subject = rng.randint(1, 8), rng.choice(CONSUMERS), rng.choice(SUBJECTS)
    if rng.random() < 0.45:
        headers = {
            "Nats-Msg-Id": "123",
            "Nats-Expected-Last-Sequence": "0123",
            "Nats-Expected-Last-Subject-Sequence": "0012",
            "Nats-Expected-Stream": "st",
            "Nats-Rollup": ["other"] if has_consumers else ["sub", "sub", "all", "other"],
        }
        return subject, "x" * rng.randint(0, 12), some(rng, 0.08, **headers)
    lookup = rng.choice([{"seq": number}, {"last_by_subj": subject}, {"seq": number, "next_by_subj": subject}])
    purge = rng.choice([{"seq": 3}, {"keep": 2}, some(rng, 0.8, filter=FILTERS)])
    pull = (f"CONSUMER.MSG.NEXT.s.{name}", {"batch": rng.randint(1, 3), "no_wait": True})
    create = (
        f"CONSUMER.CREATE.s.{name}",
        {"stream_name": "s", "config": consumer_config(rng, name), "action": "create"},
    )
    call, body = rng.choice(
        [
            ("STREAM.INFO.s", some(rng, 0.5, subjects_filter=FILTERS)),
            ("STREAM.MSG.GET.s", lookup),
            ("DIRECT.GET.s", lookup),
            ("STREAM.MSG.DELETE.s", {"seq": number}),
            ("CONSUMER.NAMES.s", {}),
            rng.choice([(f"CONSUMER.DELETE.s.{name}", None), ("STREAM.NAMES", {"subject": rng.choice(["s.a", "t"])})]),
            *([create, pull, pull] * 2 if has_consumers else [("STREAM.PURGE.s", purge)]),
        ]
    )
    return f"$JS.API.{call}", "" if body is None else json.dumps(body), {}


def sequence(seed):
    rng = random.Random(seed)
    config, has_consumers = stream_config(rng) | some(rng, 0.3, storage=["memory"]), rng.random() < 0.6
    config |= {} if "max_bytes" in config else some(rng, 0.4, discard=["new"])
    start = [("$JS.API.STREAM.CREATE.s", json.dumps(config), {}), *((subject, "", {}) for subject in SUBJECTS)]
    return [*start, *(request(rng, has_consumers) for _ in range(40)), ("$JS.API.STREAM.DELETE.s", "", {})]


def comparable(value):
    if not isinstance(value, dict):
        return value
    return {key: comparable(inner) for key, inner in value.items() if key not in OWN_KEYS}


class Client:
    def __init__(self, port):
        self.socket = socket.create_connection((HOST, port), timeout=PATIENCE_SECONDS)
        self.socket.sendall(b'CONNECT {"verbose":false,"headers":true,"no_responders":true}\r\nSUB _INBOX.a 1\r\n')
        self.lines = self.socket.makefile("rb")

    def send(self, subject, body, headers):
        block = "NATS/1.0\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items()) + "\r\n"
        with_headers = f"HPUB {subject} _INBOX.a {len(block)} {len(block + body)}\r\n{block}"
        start = with_headers if headers else f"PUB {subject} _INBOX.a {len(body)}\r\n"
        self.socket.sendall(f"{start}{body}\r\n".encode())

    def receive(self):
        """Gives the next message's subject, reply subject, headers and payload."""
        while not (words := self.lines.readline().decode().split())[0].endswith("MSG"):
            self.socket.sendall(b"PONG\r\n")
        content, reply = self.lines.read(int(words[-1]) + 2)[:-2].decode(), words[3] if "$JS" in words[3] else ""
        split = int(words[-2]) if words[0] == "HMSG" else 0
        headers = sorted(line for line in content[:split].split("\r\n") if not OWN_HEADERS.fullmatch(line))
        return words[1], reply, headers, content[split:]

    def ask(self, subject, body, headers):
        self.send(subject, body, headers)
        if ".NEXT." not in subject:
            *head, payload = self.receive()
            return head, comparable(json.loads(payload)) if payload.startswith("{") else payload
        answers = [self.receive()]
        while answers[-1][1] and len(answers) < json.loads(body)["batch"]:
            answers.append(self.receive())
        for _, reply, _, _ in answers:
            if reply:
                self.ask(reply, "+ACK", {})
        return [(subject, re.sub(r"\d{15,}", "", reply), *rest) for subject, reply, *rest in answers]


def play(requests, port):
    client = Client(port)
    with client.socket, client.lines:
        return [client.ask(*request) for request in requests]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each seed, with nats-server's answers."""
    server = NatsServer("--jetstream", "--store_dir", tmp_path_factory.mktemp("jetstream"))
    try:
        return {seed: play(sequence(seed), server.port) for seed in seeds()}
    finally:
        server.stop()


@pytest.mark.timeout(600)
def test_corecast_answers_as_nats_server_does(cases, broker):
    faults = []
    for seed, expected in cases.items():
        steps = list(zip(sequence(seed), expected, play(sequence(seed), broker.ports["nats"]), strict=True))
        for asked, theirs, ours in [step for step in steps if step[1] != step[2]][:1]:
            faults.append(f"CORECAST_SEEDS={seed}: {asked}\n  nats-server: {theirs}\n  corecast:    {ours}")
    assert not faults, "\n".join(faults)
