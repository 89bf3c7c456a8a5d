"""What nats-py relies on in JetStream beside the answers that the differential test compares."""

import nats
import nats.errors
import nats.js.errors
import pytest

from servers import HOST


@pytest.fixture
async def client(broker):
    client = await nats.connect(f"nats://{HOST}:{broker.ports['nats']}")
    yield client
    await client.close()


async def test_a_pull_for_an_inbox_that_nobody_reads_takes_no_message(client):
    js = client.jetstream()
    await js.add_stream(name="s", subjects=["s"])
    await js.publish("s", b"one")
    consumer = await js.pull_subscribe("s", "c")
    await client.publish("$JS.API.CONSUMER.MSG.NEXT.s.c", b"1", reply="_INBOX.nobody")
    [message] = await consumer.fetch(1)
    assert (message.data, message.metadata.num_delivered) == (b"one", 1)


async def test_an_acknowledgement_of_what_was_never_delivered_is_not_confirmed(client):
    js = client.jetstream()
    await js.add_stream(name="s", subjects=["s"])
    await js.publish("s", b"one")
    await js.add_consumer("s", durable_name="c")
    with pytest.raises(nats.errors.NoRespondersError):
        await client.request("$JS.ACK.s.c.1.1.1.0.0", b"+ACK")


async def test_a_key_with_a_wildcard_purges_all_that_it_matches(client):
    store = await client.jetstream().create_key_value(bucket="b")
    for key in ["a.x", "a.y", "b"]:
        await store.put(key, b"")
    await store.purge("a.*")
    assert await store.keys() == ["b"]


async def test_a_subscriber_sees_requests_and_cannot_answer_them(client):
    watcher = await client.subscribe("$JS.API.>")
    with pytest.raises(nats.js.errors.NotFoundError):
        await client.jetstream().stream_info("s")
    seen = await watcher.next_msg()
    assert (seen.subject, seen.reply) == ("$JS.API.STREAM.INFO.s", "")
