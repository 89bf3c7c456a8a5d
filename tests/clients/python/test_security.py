"""nats-py and pika, over TLS and with a password."""

import asyncio
import ssl
import subprocess

import nats
import nats.errors
import pika
import pytest
import trustme
from pika.exceptions import ChannelClosedByBroker, ProbableAuthenticationError

from servers import BINARY, HOST, PATIENCE_SECONDS, SHARD_COUNTS, Broker

PASSWORD = "open-sesame"


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def context(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


@pytest.fixture(params=SHARD_COUNTS, ids="shards={}".format)
def broker(request, tmp_path, authority):
    """It has the user `ann`, who may read and write `orders`, and takes no plain connection."""
    both, ca, config = (tmp_path / name for name in ["broker.pem", "ca.pem", "corecast.toml"])
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(both)
    authority.cert_pem.write_to_path(ca)
    config.write_text(f"[tls]\ncertificate = '{both}'\nkey = '{both}'\nplain = 'never'\n")
    broker = Broker(tmp_path / "data", request.param, "--config", config)
    api = ["--http", f"https://{HOST}:{broker.ports['http']}", "--ca", ca, "--password-stdin"]
    for user in [["ann", "--read", "orders", "--write", "orders"], ["root", "--admin"]]:
        subprocess.run([BINARY, "user", "add", *user, *api], input=PASSWORD, text=True, check=True)
    yield broker
    broker.stop()


async def test_nats_py_logs_in_asks_and_keeps_its_connection_through_a_refusal(broker, context):
    errors = asyncio.Queue()
    client = await nats.connect(broker.url("nats"), tls=context, user="ann", password=PASSWORD, error_cb=errors.put)

    async def answer(request):
        await request.respond(request.data.upper())

    await client.subscribe("orders.new", cb=answer)
    await client.publish("prices", b"")
    assert 'permissions violation for publish to "prices"' in str(
        await asyncio.wait_for(errors.get(), PATIENCE_SECONDS)
    )
    assert (await client.request("orders.new", b"tea", timeout=PATIENCE_SECONDS)).data == b"TEA"
    await client.close()


async def test_nats_py_is_told_of_a_wrong_password(broker, context):
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await nats.connect(broker.url("nats"), tls=context, user="ann", password="wrong", allow_reconnect=False)


def connect_pika(broker, context, password):
    credentials, tls = pika.PlainCredentials("ann", password), pika.SSLOptions(context, HOST)
    return pika.BlockingConnection(
        pika.ConnectionParameters(HOST, broker.ports["amqp"], "/", credentials, ssl_options=tls)
    )


def test_pika_logs_in_and_uses_the_bridge_within_its_lists(broker, context):
    with connect_pika(broker, context, PASSWORD) as connection:
        channel = connection.channel()
        queue = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(queue, "amq.subjects", "orders.#")
        channel.basic_publish("amq.subjects", "orders.new", b"tea")
        assert next(channel.consume(queue, auto_ack=True, inactivity_timeout=PATIENCE_SECONDS))[2] == b"tea"
        with pytest.raises(ChannelClosedByBroker, match="403"):
            channel.queue_bind(queue, "amq.subjects", "#")


def test_pika_is_told_of_a_wrong_password(broker, context):
    with pytest.raises(ProbableAuthenticationError, match="403"):
        connect_pika(broker, context, "wrong")
