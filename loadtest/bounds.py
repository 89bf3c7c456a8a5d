#!/usr/bin/env python3
"""Measures how much memory, and how long a delay for other clients, some heavy clients cause.

    loadtest/bounds.py CORECAST [ROW...]

Each row starts a broker of its own on core 0. The delay is the most CPU time that the whole broker used within one
round trip of a light client, from its publish to its own subscription. That client runs on core 1, with real-time
priority if it may, since any time for which it is not running counts against the broker.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import re
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event
from pathlib import Path

MIB = 1 << 20


class Broker:
    """A running broker, and what the kernel says of it."""

    def __init__(self, program: str, directory: Path, shards: int, config: str) -> None:
        self.program, self.directory = program, directory
        (directory / "config.toml").write_text(config)
        command = ["taskset", "-c", "0", program, "serve", "--shards", str(shards)]
        command += ["--config", str(directory / "config.toml"), "--data-dir", str(directory / "data")]
        for listener in ("listen", "nats", "amqp", "http"):
            command += [f"--{listener}", "127.0.0.1:0"]
        with (directory / "log").open("w") as log:
            self.process = subprocess.Popen(command, stderr=log)
        while not (ready := re.search(r" ready .*\n", (directory / "log").read_text())):
            if self.process.poll() is not None:
                sys.exit(f"the broker did not start: {(directory / 'log').read_text()}")
            time.sleep(0.05)
        self.ports = {name: int(port) for name, port in re.findall(r"(\w+)=127\.0\.0\.1:(\d+)", ready[0])}
        self.idle_mib = self.memory_mib("VmRSS")

    def memory_mib(self, field: str) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def cpu_ms(self) -> float:
        # This is how Linux numbers the CPU clock of another process.
        return time.clock_gettime_ns(~self.process.pid << 3 | 2) / 1e6

    def connect(self, protocol: str) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.ports[protocol]), timeout=120)

    def budget_mib(self) -> float:
        """Gives what the broker counts against limits.memory."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.ports['http']}/metrics") as page:
            shards = re.findall(r"^corecast_shard_memory_bytes\S* (\S+)", page.read().decode(), re.M)
        return sum(map(float, shards)) / MIB

    def set_memory(self, mib: int) -> None:
        file = self.directory / "config.toml"
        file.write_text(re.sub(r"memory = \d+", f"memory = {mib * MIB}", file.read_text()))
        self.process.send_signal(signal.SIGHUP)
        time.sleep(0.5)

    def run(self, *arguments: str) -> None:
        urls = {
            "CORECAST_URL": f"corecast://127.0.0.1:{self.ports['native']}",
            "CORECAST_HTTP_URL": f"http://127.0.0.1:{self.ports['http']}",
        }
        subprocess.run([self.program, *arguments], env=urls, check=True, capture_output=True)


@contextlib.contextmanager
def serve(program: str, shards: int, memory_mib: int, config: str = "") -> Iterator[Broker]:
    with tempfile.TemporaryDirectory() as directory:
        broker = Broker(program, Path(directory), shards, f"{config}\n[limits]\nmemory = {memory_mib * MIB}\n")
        try:
            yield broker
            growth = broker.memory_mib("VmHWM") - broker.idle_mib
            print(f"  memory grew by {growth:.0f} MiB, {growth / memory_mib:.2f} times limits.memory", flush=True)
        finally:
            broker.process.kill()
            broker.process.wait()


def read_until(connection: socket.socket, end: bytes) -> bytes:
    received = bytearray()
    while end not in received[-MIB - len(end) :]:
        received += connection.recv(MIB) or sys.exit(f"the broker closed a connection after {received[-200:]!r}")
    return bytes(received)


def nats(broker: Broker, commands: bytes = b"") -> socket.socket:
    connection = broker.connect("nats")
    connection.sendall(b'CONNECT {"verbose":false}\r\n' + commands + b"PING\r\n")
    read_until(connection, b"PONG\r\n")
    return connection


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def short(text: str) -> bytes:
    return bytes([len(text)]) + text.encode()


def method(channel: int, kind: tuple[int, int], fields: bytes) -> bytes:
    return frame(1, channel, struct.pack(">HH", *kind) + fields)


def call(connection: socket.socket, kind: tuple[int, int], fields: bytes) -> bytes:
    """Sends an AMQP method on channel 1, and waits for its answer, which has the next number."""
    connection.sendall(method(1, kind, fields))
    return read_until(connection, struct.pack(">HH", kind[0], kind[1] + 1))


def amqp(broker: Broker) -> socket.socket:
    connection = broker.connect("amqp")
    login = bytes(4) + short("PLAIN") + struct.pack(">I", 12) + b"\0guest\0guest" + short("en_US")
    connection.sendall(b"AMQP\0\0\x09\x01" + method(0, (10, 11), login))
    read_until(connection, struct.pack(">HH", 10, 30))
    connection.sendall(method(0, (10, 31), struct.pack(">HIH", 0, 131072, 0)) + method(0, (10, 40), b"\x01/\0\0"))
    call(connection, (20, 10), b"\0")
    return connection


def declare(connection: socket.socket, queue: str, arguments: bytes = b"") -> int:
    """Declares a durable queue, and gives the count of its messages."""
    fields = bytes(2) + short(queue) + b"\x02" + struct.pack(">I", len(arguments)) + arguments
    return int.from_bytes(call(connection, (50, 10), fields)[-9:-5])


def consume(broker: Broker, queue: str) -> socket.socket:
    connection = amqp(broker)
    connection.sendall(method(1, (60, 20), bytes(2) + short(queue) + short("c") + b"\x08" + bytes(4)))
    return connection


def amqp_publish(exchange: str, key: str, body: bytes, delivery_mode: int = 1) -> bytes:
    start = method(1, (60, 40), bytes(2) + short(exchange) + short(key) + b"\0")
    header = frame(2, 1, struct.pack(">HHQHB", 60, 0, len(body), 0x1000, delivery_mode))
    return start + header + b"".join(frame(3, 1, body[at : at + 65536]) for at in range(0, len(body), 65536))


def probe(broker: Broker, connections: list[socket.socket], worst: "Synchronized[float]", end: Event) -> None:
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    for n, connection in itertools.cycle(enumerate(connections)):
        before = broker.cpu_ms()
        connection.sendall(b"PUB probe%d 1\r\n!\r\n" % n)
        read_until(connection, b"!\r\n")
        worst.value = max(worst.value, broker.cpu_ms() - before)
        if end.wait(0.0005):
            return


@contextlib.contextmanager
def delay_of(broker: Broker, what: str, then_seconds: float = 2) -> Iterator[None]:
    # There are enough connections and families for every shard to have some.
    connections = [nats(broker, b"SUB probe%d 1\r\n" % n) for n in range(8)]
    worst, end = multiprocessing.Value("d", 0.0), multiprocessing.Event()
    process = multiprocessing.Process(target=probe, args=(broker, connections, worst, end), daemon=True)
    process.start()
    time.sleep(0.1)
    yield
    time.sleep(then_seconds)
    end.set()
    process.join()
    if process.exitcode:
        sys.exit("the light client was closed")
    print(f"  {what}: a delay of {worst.value:.1f} ms", flush=True)


def flood(
    connect: Callable[[], socket.socket], count: int, message: bytes, reconnects: bool = False
) -> Callable[[], None]:
    """Connects publishers, and gives a function that has them all send as fast as they can for 10 s."""
    data, selector = memoryview(message * (MIB // 4 // len(message))), selectors.DefaultSelector()

    def add() -> None:
        connection = connect()
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 * 1024)
        selector.register(connection, selectors.EVENT_WRITE, (connection, 0))

    def run() -> None:
        end = time.monotonic() + 10
        while time.monotonic() < end:
            for key, _ in selector.select(0.1):
                connection, at = key.data
                at += connection.send(data[at:])
                selector.modify(connection, selectors.EVENT_WRITE, (connection, at % len(data)))
                if reconnects and at == len(data):
                    selector.unregister(connection)
                    connection.shutdown(socket.SHUT_WR)
                    connection.close()
                    add()

    for _ in range(count):
        add()
    return run


def publishers(program: str) -> None:
    message = b"PUB feed.a 128\r\n" + bytes(128) + b"\r\n"
    for what, count, reconnects in [("2,000 NATS publishers", 2000, False), ("200 that reconnect", 200, True)]:
        with serve(program, 4, 32) as broker:
            run = flood(lambda: nats(broker), count, message, reconnects)
            with delay_of(broker, what):
                run()
    with serve(program, 4, 32) as broker:
        run = flood(lambda: amqp(broker), 1000, amqp_publish("amq.subjects", "feed.a", bytes(128)))
        with delay_of(broker, "1,000 AMQP publishers"):
            run()


def subscribe_many(connection: socket.socket, family: str) -> int:
    """Asks for 250,000 subscriptions, and gives how many were refused."""
    refused = 0
    for first in range(0, 250_000, 1000):
        lines = "".join(f"SUB {family}.{n} {n}\r\n" for n in range(first, first + 1000))
        connection.sendall(lines.encode() + b"PING\r\n")
        refused += read_until(connection, b"PONG\r\n").count(b"-ERR")
    return refused


def subscriptions(program: str) -> None:
    with serve(program, 2, 64) as broker, delay_of(broker, "8 connections ask for 250,000 subscriptions each"):
        connections = [nats(broker) for _ in range(8)]
        print(f"  {sum(subscribe_many(it, f'f{n}') for n, it in enumerate(connections)):,} were refused")


def closing(program: str) -> None:
    with serve(program, 2, 2048) as broker:
        connection = nats(broker)
        with delay_of(broker, "250,000 subscriptions are made"):
            print(f"  {subscribe_many(connection, 'f'):,} were refused")
        with delay_of(broker, "their connection closes"):
            connection.shutdown(socket.SHUT_RDWR)


def fill(broker: Broker, count: int) -> socket.socket:
    connection = amqp(broker)
    declare(connection, "q")
    for _ in range(count // 10_000):
        connection.sendall(amqp_publish("", "q", b"job") * 10_000)
    while declare(connection, "q") < count:
        time.sleep(0.1)
    return connection


def unacknowledged(program: str) -> None:
    with serve(program, 2, 1024) as broker:
        publisher = fill(broker, 1_000_000)
        with consume(broker, "q") as consumer:
            read_until(consumer, short("c") + struct.pack(">Q", 1_000_000))
            with delay_of(broker, "a consumer with a million unacknowledged messages leaves"):
                consumer.shutdown(socket.SHUT_RDWR)
        print(f"  {declare(publisher, 'q'):,} wait again")


def deletion(program: str) -> None:
    with serve(program, 2, 1024) as broker:
        connection = fill(broker, 5_000_000)
        with delay_of(broker, "a queue of 5 million messages is deleted", then_seconds=4):
            call(connection, (50, 40), bytes(2) + short("q") + b"\0")


def last_values(program: str) -> None:
    def publish(broker: Broker) -> None:
        with nats(broker) as connection:
            for first in range(0, 1_250_000, 10_000):
                lines = "".join(f"PUB v.{n} 1\r\n1\r\n" for n in range(first, first + 10_000))
                connection.sendall(lines.encode() + b"PING\r\n")
                read_until(connection, b"PONG\r\n")

    policy = 'policy = [{ subjects = "v", latest = true }]'
    with serve(program, 1, 2048, policy) as broker:
        publish(broker)
        with delay_of(broker, "1.25 million last values are forgotten"):
            broker.run("forget", "v")
    with serve(program, 1, 256, policy) as broker, delay_of(broker, "new last values past their limit"):
        publish(broker)


def large(program: str) -> None:
    with serve(program, 2, 128) as broker:
        publisher, selector, got = amqp(broker), selectors.DefaultSelector(), [0] * 200
        for n in range(200):
            declare(publisher, f"q{n}")
            call(publisher, (50, 20), bytes(2) + short(f"q{n}") + short("amq.fanout") + bytes(6))
            consumer = consume(broker, f"q{n}")
            selector.register(consumer, selectors.EVENT_READ, (consumer, n))
        with delay_of(broker, "a persistent message of 16 MiB goes to 200 consumers"):
            publisher.sendall(amqp_publish("amq.fanout", "", bytes(16 * MIB), delivery_mode=2))
            while ready := selector.select(3):
                for consumer, n in (key.data for key, _ in ready):
                    count = len(consumer.recv(MIB))
                    got[n] += count
                    if not count:
                        selector.unregister(consumer)
        print(f"  {sum(count > 16 * MIB for count in got)} got it, and {200 - len(selector.get_map())} were closed")


def reloading(program: str) -> None:
    with serve(program, 1, 256) as broker:
        connection = amqp(broker)

        def cached_mib() -> float:
            connection.sendall(amqp_publish("", "q", bytes(1000)) * 20_000)
            declare(connection, "q")
            return broker.budget_mib()

        declare(connection, "q")
        sizes = [cached_mib()]
        with delay_of(broker, "limits.memory goes down to 16 MiB, and up again"):
            for mib in (16, 256):
                broker.set_memory(mib)
                sizes.append(cached_mib())
        print(f"  the caches held {sizes[0]:.1f} MiB, then {sizes[1]:.1f}, and then {sizes[2]:.1f}")


def checkpoint(program: str) -> None:
    with serve(program, 1, 1024) as broker:
        connection, note = amqp(broker), short("note") + b"S" + struct.pack(">I", 3000) + bytes(3000)
        for n in range(10_000):
            declare(connection, f"q{n}", note)
        # The catalog is written anew before the segment with its first records can go.
        first = min((broker.directory / "data").rglob("*.segment"))
        with delay_of(broker, "a catalog of 30 MB is written anew"):
            for _ in range(500):
                connection.sendall(amqp_publish("", "q0", bytes(8000), delivery_mode=2) * 100)
                call(connection, (50, 30), bytes(2) + short("q0") + b"\0")
        if first.exists():
            sys.exit("no checkpoint was written")


def quic(program: str) -> None:
    with serve(program, 2, 64, 'udp = "127.0.0.1:0"') as broker, contextlib.ExitStack() as stack:
        command = [program, "sub", "feed", "--server", f"corecast+udp://127.0.0.1:{broker.ports['udp']}"]
        for _ in range(50):
            # Nothing reads what it prints, so it soon stops reading.
            subscriber = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            stack.callback(subscriber.wait)
            stack.callback(subscriber.kill)
        time.sleep(2)
        run = flood(lambda: nats(broker), 1, b"PUB feed.a 4000\r\n" + bytes(4000) + b"\r\n")
        with delay_of(broker, "50 subscribers over UDP stop reading a flood"):
            run()


def policies(program: str) -> None:
    def cost(count: int) -> float:
        with serve(program, 2, 64) as broker:
            file = broker.directory / "definitions.json"
            file.write_text(
                json.dumps(
                    {"corecast_definitions": 1, "policies": [{"subjects": f"p{n}", "ttl": "30s"} for n in range(count)]}
                )
            )
            before = broker.cpu_ms()
            broker.run("definitions", "import", str(file))
            return broker.cpu_ms() - before

    few, many = cost(200), cost(2000)
    print(f"  importing 2,000 policies takes {many:.0f} ms of CPU, {many / few:.1f} times as much as 200")


def main() -> None:
    rows = [publishers, subscriptions, unacknowledged, last_values, closing, deletion, large]
    rows += [reloading, policies, checkpoint, quic]
    by_name = {row.__name__: row for row in rows}
    if len(sys.argv) < 2 or not by_name.keys() >= set(sys.argv[2:]):
        sys.exit(f"{__doc__}\nThe rows are: {', '.join(by_name)}")
    os.sched_setaffinity(0, {1})
    for name in sys.argv[2:] or by_name:
        print(name, flush=True)
        by_name[name](sys.argv[1])


if __name__ == "__main__":
    main()
