"""Clients that never reconnect, and so fail if they notice that another node has stopped."""

import collections
import socket
import time

import pika

from cluster.clients import PAUSE_SECONDS, PERSISTENT, Client, amqp_parameters, number_of, payload
from cluster.nodes import PATIENCE_SECONDS

# This many families or queues give every partition some.
LANES = 24


class Bystander(Client):
    """It publishes on one node and receives on another. `longest_wait` is the most seconds that a message has taken."""

    def __init__(self, cluster, publishing_node, receiving_node):
        super().__init__(cluster)
        self._publishing_node, self._receiving_node = publishing_node, receiving_node
        self._sent_at, self.longest_wait = {}, 0

    def _timed_burst(self):
        numbers = self._burst()
        self._sent_at.update(dict.fromkeys(numbers, time.monotonic()))
        return numbers

    def _note_arrival(self, number):
        assert number in self._sent_at, f"message {number} has come twice"
        self.longest_wait = max(self.longest_wait, time.monotonic() - self._sent_at.pop(number))
        self.done += 1


class Plain(Bystander):
    """A plain feed over the NATS protocol, which must keep its order across the families."""

    def start(self):
        publisher = self._connect(self._publishing_node, b"")
        subscriber = self._connect(self._receiving_node, b"SUB *.plain 1\r\n")
        self._threads = [self._spawn(self._publish, publisher), self._spawn(self._receive, subscriber)]

    def _connect(self, node, commands):
        with socket.create_connection((node.host, node.ports["nats"]), timeout=PATIENCE_SECONDS) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The connection stays open for as long as its stream is kept.
            stream = connection.makefile("rwb")
        assert stream.readline().startswith(b"INFO ")
        self._send(stream, b'CONNECT {"verbose":false}\r\n' + commands + b"PING\r\n")
        assert self._read_line(stream) == b"PONG"
        return stream

    def _send(self, stream, data):
        stream.write(data)
        stream.flush()

    def _read_line(self, stream):
        while (line := stream.readline()).startswith((b"INFO ", b"PING")):
            self._send(stream, b"PONG\r\n" if line.startswith(b"PING") else b"")
        assert line[:4] not in (b"", b"-ERR"), f"the connection has ended with {line!r}"
        return line.removesuffix(b"\r\n")

    def _publish(self, stream):
        while not self._is_ending:
            for number in self._timed_burst():
                stream.write(b"PUB lane%d.plain %d\r\n%s\r\n" % (number % LANES, len(payload(number)), payload(number)))
            stream.flush()
            time.sleep(PAUSE_SECONDS)
        self._send(stream, b"PUB end.plain 0\r\n\r\nPING\r\n")
        assert self._read_line(stream) == b"PONG"

    def _receive(self, stream):
        while not self._read_line(stream).startswith(b"MSG end."):
            number = number_of(self._read_line(stream))
            assert number == self.done, f"message {number} has come where {self.done} belongs"
            self._note_arrival(number)

    def verify(self):
        for thread in self._threads:
            self._join(thread)
        assert self.done == self.sent, f"{self} lacks its last messages"


class Worker(Bystander):
    """Confirmed persistent AMQP messages, to a worker that always holds one of each queue unsettled."""

    QUEUES = tuple(f"work-{lane}" for lane in range(LANES))

    def start(self):
        publisher, worker = [
            pika.BlockingConnection(amqp_parameters(self.cluster, node)).channel()
            for node in (self._publishing_node, self._receiving_node)
        ]
        publisher.confirm_delivery()
        for queue in self.QUEUES:
            publisher.queue_declare(queue, durable=True)
            worker.basic_consume(queue, self._take)
        self._unsettled, self._next_numbers = collections.deque(), list(range(LANES))
        self._publisher = self._spawn(self._publish, publisher)
        self._worker = self._spawn(self._work, worker)

    def _publish(self, channel):
        with channel.connection:
            while not self._is_ending:
                for number in self._timed_burst():
                    channel.basic_publish("", self.QUEUES[number % LANES], payload(number), PERSISTENT, mandatory=True)
                time.sleep(PAUSE_SECONDS)

    def _take(self, channel, method, _, body):
        number = number_of(body)
        assert not method.redelivered, f"message {number} has been delivered again"
        assert number == self._next_numbers[number % LANES], f"message {number} is out of order in its queue"
        self._next_numbers[number % LANES] += LANES
        self._note_arrival(number)
        self._unsettled.append(method.delivery_tag)
        if len(self._unsettled) > LANES:
            channel.basic_ack(self._unsettled.popleft())

    def _work(self, channel):
        with channel.connection as connection:
            while not self._is_closed and (self._publisher.is_alive() or self.done < self.sent):
                connection.process_data_events(0.05)
            # If one of these were lost, the next worker would get that message again.
            for tag in self._unsettled:
                channel.basic_ack(tag)

    def verify(self):
        self._join(self._publisher)
        self._join(self._worker)
