"""The Python client pika, against the real broker."""

import contextlib
import itertools

import pika
import pytest
from pika.exceptions import AMQPError, ChannelClosedByBroker, ConnectionClosedByBroker

from servers import PATIENCE_SECONDS

PERSISTENT = pika.BasicProperties(delivery_mode=2)
REPLY_TO = "amq.rabbitmq.reply-to"


@pytest.fixture
def connect(broker):
    """Gives a channel on a new connection."""
    connections = []

    def connect():
        connections.append(pika.BlockingConnection(pika.URLParameters(broker.url("amqp"))))
        return connections[-1].channel()

    yield connect
    for connection in connections:
        with contextlib.suppress(AMQPError):
            connection.close()


def listen(channel, queue):
    """Gives a function that waits for a number of messages, each as its properties and its body."""
    received = []
    channel.basic_consume(queue, lambda _channel, _method, *message: received.append(message), auto_ack=True)

    def take(count):
        for _ in range(count):
            if len(received) < count:
                channel.connection.process_data_events(PATIENCE_SECONDS)
        assert len(received) == count
        return received

    return take


def bodies(channel, queue):
    answers = (channel.basic_get(queue, auto_ack=True) for _ in itertools.count())
    return [body for _, _, body in itertools.takewhile(lambda answer: answer[0], answers)]


def test_a_durable_queue_keeps_its_binding_and_unacknowledged_messages_over_a_restart(broker, connect):
    channel = connect()
    channel.confirm_delivery()
    channel.exchange_declare("work", "topic", durable=True)
    channel.queue_declare("jobs", durable=True)
    channel.queue_bind("jobs", "work", "job.*")
    for body in [b"done", b"taken", b"waiting"]:
        channel.basic_publish("work", "job.old", body, PERSISTENT)
    channel.basic_ack(channel.basic_get("jobs")[0].delivery_tag)
    assert channel.basic_get("jobs")[2] == b"taken"

    broker.stop()
    broker.start()

    channel = connect()
    channel.basic_publish("work", "job.new", b"new", PERSISTENT)
    method, _, body = channel.basic_get("jobs", auto_ack=True)
    assert (body, method.redelivered, method.exchange, method.routing_key) == (b"taken", True, "work", "job.old")
    assert bodies(channel, "jobs") == [b"waiting", b"new"]


def test_a_transient_queue_is_gone_after_a_restart(broker, connect):
    connect().queue_declare("scratch")
    broker.stop()
    broker.start()
    with pytest.raises(ChannelClosedByBroker, match="404"):
        connect().queue_declare("scratch", passive=True)


def test_a_broker_that_stops_tells_its_clients(broker, connect):
    channel = connect()
    broker.stop()
    broker.start()
    with pytest.raises(ConnectionClosedByBroker, match=r"320.*CONNECTION_FORCED"):
        channel.connection.process_data_events(PATIENCE_SECONDS)


def test_a_direct_reply_reaches_the_channel_that_asked(connect):
    server, clients = connect(), {b"ann": connect(), b"bob": connect()}
    server.queue_declare("rpc")
    replies = {name: listen(client, REPLY_TO) for name, client in clients.items()}
    for name, client in clients.items():
        client.basic_publish("", "rpc", name, pika.BasicProperties(reply_to=REPLY_TO))

    for properties, name in listen(server, "rpc")(2):
        assert properties.reply_to.startswith(f"{REPLY_TO}.")
        server.basic_publish("", properties.reply_to, b"hello " + name)

    for name, take in replies.items():
        assert [body for _, body in take(1)] == [b"hello " + name]


def test_asking_for_a_direct_reply_needs_a_consumer(connect):
    channel = connect()
    channel.confirm_delivery()
    with pytest.raises(ChannelClosedByBroker, match=r"406.*fast reply consumer does not exist"):
        channel.basic_publish("", "rpc", b"", pika.BasicProperties(reply_to=REPLY_TO))


def test_equal_consumers_take_turns(connect):
    publisher = connect()
    publisher.confirm_delivery()
    publisher.queue_declare("jobs")
    workers = [listen(connect(), "jobs") for _ in range(2)]
    for number in range(6):
        publisher.basic_publish("", "jobs", b"%d" % number)
    assert sorted([int(body) for _, body in take(3)] for take in workers) == [[0, 2, 4], [1, 3, 5]]
