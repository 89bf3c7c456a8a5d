"""The load: a client for each protocol, which publishes numbered messages and in the end accounts for them.

Most messages are consumed at once, so that segments are freed. Some wait until the end, since the loss of a message
that has been consumed would not show.
"""

import asyncio
import contextlib
import itertools
import json
import signal
import socket
import subprocess
import threading
import time

import nats
import nats.errors
import nats.js.api
import pika
import pika.adapters.select_connection
import pika.adapters.utils.connection_workflow
import pika.exceptions

from cluster.nodes import PATIENCE_SECONDS, print_end, say
from servers import BINARY

# Each client publishes a burst, and then pauses: at most 200 messages a second.
BURST, PAUSE_SECONDS = 4, 0.02
KEEP_EVERY = 8
# At most this many of a client's messages are under way.
WINDOW = 48
# Each client must get this many new messages through to have made progress.
STRIDE = 60
PERSISTENT = pika.BasicProperties(delivery_mode=2)
AMQP_CONNECTION_ERRORS = (
    pika.exceptions.AMQPConnectionError,
    pika.adapters.utils.connection_workflow.AMQPConnectorException,
    OSError,
)


def payload(number):
    """Its length and all its bytes depend on the number, so that a mix of two messages shows."""
    return b"%d " % number * (50 + number % 150)


def number_of(body):
    number = int(body.split(b" ", 1)[0])
    assert body == payload(number), f"message {number} has changed to {body!r}"
    return number


def is_kept(number):
    return number % KEEP_EVERY == 0


def backlog_of(number):
    return "kept" if is_kept(number) else "passing"


def assert_same(what, got, wanted):
    place = next((at for at, pair in enumerate(zip(got, wanted, strict=False)) if pair[0] != pair[1]), None)
    assert place is None, f"{what} has {got[place : place + 10]} where {wanted[place : place + 10]} belong"
    assert len(got) == len(wanted), f"{what} has {len(got)} messages, and not {len(wanted)}"


class Client:
    """`sent` counts the messages that have been begun, and `done` those that have come all the way."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.sent = self.done = 0
        self.last_error = None
        self._is_ending = self._is_closed = False
        self._failure = None
        self._turns = itertools.count()

    def __str__(self):
        return f"{type(self).__name__} (sent {self.sent}, done {self.done}, last error {self.last_error!r})"

    def check(self):
        if self._failure:
            raise AssertionError(f"{self} failed: {self._failure!r}") from self._failure

    def stop_publishing(self):
        self._is_ending = True

    def close(self, failure, *_):
        self._is_ending = self._is_closed = True

    def _nodes_in_turn(self):
        """Each list starts with another node, so that a client's connections are on different ones."""
        nodes = self.cluster.nodes + self.cluster.spares
        first = next(self._turns) % len(nodes)
        return nodes[first:] + nodes[:first]

    def _spawn(self, work, *arguments):
        def run():
            try:
                work(*arguments)
            except BaseException as error:
                self._failure = self._failure or error

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _join(self, thread):
        self.cluster.wait(lambda: thread.is_alive() and f"{self} has not finished")
        self.check()

    def _burst(self):
        """Gives the numbers of the messages to publish now."""
        first = self.sent
        if not self._is_ending:
            self.sent = min(first + BURST, self.done + WINDOW)
        return range(first, self.sent)


class Native(Client):
    """One `pub` and one `sub` live through all the faults, so each message must be seen once and in order."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._children = {}

    def start(self):
        self._run("sub", "native", "--durable", "passing", "--count", "0")
        self._run("sub", "native.kept", "--durable", "kept", "--count", "0")
        sub = self._start("sub", "native", "--durable", "passing", stdout=subprocess.PIPE)
        pub = self._start("pub", "--json", "--persistent", stdin=subprocess.PIPE)
        self._reader, self._writer = self._spawn(self._read, sub.stdout), self._spawn(self._write, pub.stdin)

    def _server(self):
        return ["--server", ",".join(node.address("native") for node in self._nodes_in_turn())]

    def _run(self, *words):
        return subprocess.check_output([BINARY, *words, *self._server()], timeout=2 * PATIENCE_SECONDS)

    def _log(self, command):
        return self.cluster.directory / f"{command}.log"

    def _start(self, command, *words, **pipes):
        with self._log(command).open("w") as log:
            self._children[command] = subprocess.Popen([BINARY, command, *words, *self._server()], stderr=log, **pipes)
        return self._children[command]

    def _write(self, pipe):
        with pipe:
            while not self._is_ending:
                for number in self._burst():
                    message = {"subject": f"native.{backlog_of(number)}", "payload": payload(number).decode()}
                    pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()
                time.sleep(PAUSE_SECONDS)

    def _read(self, pipe):
        with pipe:
            for line in pipe:
                number = number_of(line.removesuffix(b"\n"))
                assert number == self.done, f"`sub` printed message {number} where {self.done} belongs"
                self.done += 1
        assert self._is_ending, "`sub` exited by itself"

    def verify(self):
        pub, sub = self._children["pub"], self._children["sub"]
        self._join(self._writer)
        self.cluster.wait(lambda: pub.poll() is None and "`pub` has not exited")
        assert pub.returncode == 0, "`pub` does not have every message acknowledged"
        self.cluster.wait(lambda: self.done < self.sent and f"{self} lacks acknowledged messages")
        sub.terminate()
        self._join(self._reader)
        assert sub.wait() == 128 + signal.SIGTERM

        wanted = list(filter(is_kept, range(self.sent)))
        limits = ["--count", str(len(wanted)), "--idle-exit", f"{PATIENCE_SECONDS}s"]
        lines = self._run("sub", "native.kept", "--durable", "kept", *limits).splitlines()
        assert_same("the durable", [number_of(line) for line in lines], wanted)
        durables = map(json.loads, self._run("durables", "--json").splitlines())
        assert {it["name"]: it["waiting"] + it["unsettled"] for it in durables} == {"kept": 0, "passing": 0}

    def close(self, failure, *_):
        super().close(failure)
        for command, child in self._children.items():
            child.kill()
            child.wait()
            if failure:
                print_end(self._log(command), 15)


class Anonymous(pika.credentials.ExternalCredentials):
    TYPE = "ANONYMOUS"

    def response_for(self, start):
        return self.TYPE, b""


def amqp_parameters(cluster, node):
    parameters = pika.ConnectionParameters(node.host, node.ports["amqp"], socket_timeout=1, stack_timeout=2)
    if cluster.network.is_anonymous:
        parameters.credentials = Anonymous()
    return parameters


class Amqp(Client):
    """AMQP has nothing that stops repeats, so each confirmed message must be seen at least once."""

    def __init__(self, cluster):
        super().__init__(cluster)
        # Each is a set that remembers the order in which its messages were first seen.
        self._seen = {"passing": {}, "kept": {}}
        self._consumers = []
        self._unconfirmed = set()
        self._is_read = False

    def start(self):
        # The queues are declared only once, since declaring them again would hide their loss.
        self._join(self._spawn(self._with_channel, self._declare))
        self._publisher = self._spawn(self._reconnecting, self._publish)
        self._consumers.append(self._spawn(self._with_channel, self._consume, "passing"))

    def _hosts(self):
        return [amqp_parameters(self.cluster, node) for node in self._nodes_in_turn()]

    def _reconnecting(self, work):
        """Starts the work again whenever the connection is lost."""
        while not self._is_closed:
            try:
                return work()
            except AMQP_CONNECTION_ERRORS as error:
                is_refusal = isinstance(error, pika.exceptions.ConnectionClosedByBroker)
                if is_refusal and error.reply_code != pika.spec.CONNECTION_FORCED:
                    raise
                self.last_error = error
                time.sleep(0.1)

    def _with_channel(self, work, *arguments):
        def connected():
            with pika.BlockingConnection(self._hosts()) as connection:
                work(connection.channel(), *arguments)

        self._reconnecting(connected)

    def _declare(self, channel):
        for queue in self._seen:
            channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "quorum"})

    def _publish(self):
        """Publishes over one connection. A blocking one would have only one message under way when a fault comes."""
        loop, errors = pika.adapters.select_connection.IOLoop(), []
        tags, by_tag = itertools.count(1), {}

        def end(error=None):
            errors.append(error)
            loop.stop()

        def connected(outcome):
            if isinstance(outcome, Exception):
                return end(outcome)
            outcome.add_on_close_callback(lambda _, error: end(error))
            outcome.channel(on_open_callback=opened)

        def opened(channel):
            channel.add_on_close_callback(lambda _, error: end(error))
            channel.add_on_return_callback(lambda _, method, *__: end(AssertionError(f"a queue is gone: {method}")))
            channel.confirm_delivery(answered, lambda _: send(channel, sorted(self._unconfirmed)))

        def send(channel, numbers):
            if not channel.is_open:
                return
            for number in [*numbers, *self._burst()]:
                self._unconfirmed.add(number)
                by_tag[next(tags)] = number
                channel.basic_publish("", backlog_of(number), payload(number), PERSISTENT, mandatory=True)
            if self._is_closed or (self._is_ending and not self._unconfirmed):
                return end()
            loop.call_later(PAUSE_SECONDS, lambda: send(channel, []))

        def answered(frame):
            last = frame.method.delivery_tag
            if isinstance(frame.method, pika.spec.Basic.Nack):
                return end(AssertionError(f"message {by_tag.get(last)} was refused"))
            for tag in [it for it in by_tag if it <= last] if frame.method.multiple else [last]:
                self._unconfirmed.remove(by_tag.pop(tag))

        with contextlib.closing(loop):
            pika.SelectConnection.create_connection(self._hosts(), connected, loop)
            loop.start()
        if errors[0]:
            raise errors[0]

    def _consume(self, channel, queue):
        channel.basic_qos(prefetch_count=100)
        for method, _, body in channel.consume(queue, inactivity_timeout=0.05):
            if self._is_read or self._is_closed:
                return
            if method:
                number = number_of(body)
                self._seen[queue][number] = None
                self.done = max(self.done, number + 1)
                channel.basic_ack(method.delivery_tag)
        raise AssertionError(f"the broker cancelled the consumer of {queue}")

    def verify(self):
        self._join(self._publisher)
        self._consumers.append(self._spawn(self._with_channel, self._consume, "kept"))

        def why_not():
            missing = [it for it in range(self.sent) if it not in self._seen[backlog_of(it)]]
            return missing and f"the queues lack {len(missing)} confirmed messages, from {missing[:10]}"

        self.cluster.wait(why_not, pause=0.1)
        self._is_read = True
        for consumer in self._consumers:
            self._join(consumer)
        for queue, seen in self._seen.items():
            wanted = [it for it in range(self.sent) if backlog_of(it) == queue]
            assert_same(f"the queue {queue}", list(seen), wanted)


class JetStream(Client):
    """It is given one address and must learn the others. With its ID, a message that is sent again is stored once."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._may_read, self._read = threading.Event(), []
        self._sequences = {}

    def start(self):
        self._thread = self._spawn(asyncio.run, self._work(self.cluster.nodes[0].address("nats")))

    async def _work(self, address):
        async def note(error):
            self.last_error = error

        client = await nats.connect(
            f"nats://{address}", error_cb=note, max_reconnect_attempts=-1, reconnect_time_wait=0.1, connect_timeout=1
        )
        try:
            js = client.jetstream(timeout=0.5)
            await self._until_answered(js.add_stream, name="chaos", subjects=["stream"], num_replicas=3)
            async with asyncio.TaskGroup() as tasks:
                while not self._is_ending:
                    for number in self._burst():
                        tasks.create_task(self._publish(js, number))
                    await asyncio.sleep(PAUSE_SECONDS)
            await asyncio.to_thread(self._may_read.wait)
            self._info = await self._until_answered(js.stream_info, "chaos")
            await self._until_answered(self._read_rest, js)
        finally:
            with contextlib.suppress(OSError, nats.errors.Error):
                await client.close()

    async def _publish(self, js, number):
        ack = await self._until_answered(js.publish, "stream", payload(number), headers={"Nats-Msg-Id": str(number)})
        self._sequences[number] = ack.seq
        while self.done in self._sequences:
            self.done += 1

    async def _until_answered(self, request, *arguments, **options):
        while not self._is_closed:
            try:
                return await request(*arguments, **options)
            except TimeoutError as error:
                self.last_error = error
        raise asyncio.CancelledError

    async def _read_rest(self, js):
        config = nats.js.api.ConsumerConfig(
            deliver_policy=nats.js.api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=len(self._read) + 1,
            ack_policy=nats.js.api.AckPolicy.NONE,
        )
        consumer = await js.pull_subscribe("stream", stream="chaos", config=config)
        while (left := self._info.state.messages - len(self._read)) > 0:
            self._read += [number_of(it.data) for it in await consumer.fetch(min(left, 500), timeout=2)]

    def verify(self):
        self._may_read.set()
        self._join(self._thread)
        # Messages that are sent again may overtake each other, so the acknowledgements give the order.
        assert_same("the list of acknowledgements", sorted(self._sequences.values()), list(range(1, self.sent + 1)))
        assert_same("the stream", self._read, sorted(self._sequences, key=self._sequences.get))
        assert (self._info.config.num_replicas, len(self._info.cluster.replicas)) == (3, 2)

    def close(self, failure, *_):
        super().close(failure)
        self._may_read.set()


def expect_progress(cluster, clients):
    """Only messages that are begun from now on count, since the others may have been stored before a fault."""
    goals = [(client, client.sent + STRIDE) for client in clients]
    cluster.wait(lambda: "; ".join(f"{it} has not reached {goal}" for it, goal in goals if it.done < goal))


@contextlib.contextmanager
def load(cluster, clients=None):
    """Gives the running clients. If nothing fails meanwhile, it checks at the end that they have lost nothing."""
    clients = clients or [kind(cluster) for kind in (Native, Amqp, JetStream)]
    with contextlib.ExitStack() as started:
        for client in clients:
            started.push(client.close)
            cluster.watched.append(client)
            client.start()
        expect_progress(cluster, clients)
        yield clients
        for client in clients:
            client.stop_publishing()
        for client in clients:
            client.verify()
            say(f"{type(client).__name__} has all its {client.sent} messages")


def answers_to_newcomers(cluster, node):
    """Gives what the node says to a new client, for each protocol whose client does not move on by itself."""
    answers = {"http": node.health()[1]}
    try:
        with socket.create_connection((node.host, node.ports["nats"]), timeout=1) as it, it.makefile("rb") as lines:
            lines.readline()
            it.sendall(b'CONNECT {"verbose":false}\r\nPING\r\n')
            answers["nats"] = lines.readline().decode()
    except OSError as error:
        answers["nats"] = type(error).__name__
    try:
        pika.BlockingConnection(amqp_parameters(cluster, node)).close()
        answers["amqp"] = "it lets the client in"
    except AMQP_CONNECTION_ERRORS as error:
        answers["amqp"] = repr(error)
    return answers
