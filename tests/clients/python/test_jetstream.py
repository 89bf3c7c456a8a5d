"""What nats-py relies on in JetStream beside the answers that the differential test compares."""

import asyncio
import json

import nats
import nats.errors
import nats.js.errors
import pytest

from api import call
from servers import HOST, PATIENCE_SECONDS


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


async def test_a_subscriber_sees_acknowledgements(client):
    js = client.jetstream()
    await js.add_stream(name="s", subjects=["s"])
    await js.publish("s", b"one")
    [message] = await (await js.pull_subscribe("s", "c")).fetch(1)
    watcher = await client.subscribe(message.reply)
    await client.flush()
    await message.in_progress()
    assert (await watcher.next_msg()).data == b"+WPI"


async def test_only_a_jetstream_clients_stream_without_acknowledgements_stands_in_for_a_responder(broker, client):
    await client.jetstream().add_stream(name="theirs", subjects=["theirs"], no_ack=True)
    assert call(broker, "POST", "/api/streams", {"name": "ours"}).status == 201
    with pytest.raises(nats.errors.TimeoutError):
        await client.request("theirs", b"", timeout=0.2)
    with pytest.raises(nats.errors.NoRespondersError):
        await client.request("ours", b"")


async def test_a_reset_consumer_starts_again_and_keeps_its_new_place_through_a_restart(broker, client):
    js = client.jetstream()
    await js.add_stream(name="s", subjects=["s"])
    for number in range(1, 6):
        await js.publish("s", b"%d" % number)
    consumer = await js.pull_subscribe("s", "c")
    first, *_ = await consumer.fetch(4)
    await first.ack_sync()

    async def reset(body):
        answer = json.loads((await client.request("$JS.API.CONSUMER.RESET.s.c", body)).data)
        return answer["reset_seq"], answer["num_pending"], answer["num_ack_pending"]

    assert await reset(b"") == (2, 4, 0)
    assert [(it.data, it.metadata.num_delivered) for it in await consumer.fetch(1)] == [(b"2", 1)]
    assert await reset(b'{"seq": 1}') == (1, 5, 0)
    broker.stop()
    broker.start()
    other = await nats.connect(broker.url("nats"))
    assert (await other.jetstream().consumer_info("s", "c")).num_pending == 5
    await other.close()


async def test_a_stop_ends_waiting_pulls(broker, client):
    js = client.jetstream()
    await js.add_stream(name="s", subjects=["s"])
    await js.add_consumer("s", durable_name="c")
    inbox = await client.subscribe("_INBOX.pull")
    await client.publish("$JS.API.CONSUMER.MSG.NEXT.s.c", b"3", reply=inbox.subject)
    assert (await js.consumer_info("s", "c")).num_waiting == 1
    broker.stop()
    broker.start()
    headers = (await inbox.next_msg()).headers
    assert (headers["Description"], headers["Nats-Pending-Messages"]) == ("Server Shutdown", "3")


async def test_what_a_consumer_gives_up_is_a_dead_letter_that_a_stream_can_keep(broker, client):
    js = client.jetstream()
    assert call(broker, "PUT", "/api/policies", {"subjects": "jobs", "dead_letter": "failed"}).status < 300
    await js.add_stream(name="jobs", subjects=["jobs"], retention="workqueue")
    await js.add_stream(name="failed", subjects=["failed"])
    for payload in [b"terminated", b"retried"]:
        await js.publish("jobs", payload)
    await js.add_consumer("jobs", durable_name="c", max_deliver=1)
    terminated, retried = await (await js.pull_subscribe_bind("c", "jobs")).fetch(2)
    letters = await js.subscribe("failed")
    for settle, message, reason in [
        (terminated.term, terminated, "rejected"),
        (retried.nak, retried, "max-deliveries"),
    ]:
        await settle()
        letter = await letters.next_msg(PATIENCE_SECONDS)
        about = [letter.headers[f"Corecast-Dead-{name}"] for name in ["Subject", "Reason", "Stream", "Consumer"]]
        assert (letter.data, about) == (message.data, ["jobs", reason, "jobs", "c"])
    while (await js.consumer_info("jobs", "c")).num_ack_pending:
        await asyncio.sleep(0.01)
    # As on nats-server, a work queue keeps a message that has only run out of deliveries.
    assert (await js.stream_info("jobs")).state.messages == 1
    [queue] = call(broker, "GET", "/api/backlogs").json()["items"]
    assert queue["waiting"] == 2


async def test_the_account_sums_up_the_streams_of_all_shards(client):
    js, sizes = client.jetstream(), {"memory": 0, "file": 0}
    for number, storage in enumerate(["memory", "file", "file"] * 3):
        name = f"s{number}"
        await js.add_stream(name=name, storage=storage)
        await js.publish(name, b"x" * number)
        await js.add_consumer(name, durable_name="c")
        sizes[storage] += (await js.stream_info(name)).state.bytes
    account = await js.account_info()
    assert (account.memory, account.storage, account.streams, account.consumers) == (*sizes.values(), 9, 9)
