"""The official Python client, nats-py, against the real broker."""

import asyncio

import nats
import nats.errors
import nats.js.errors
import pytest

from servers import PATIENCE_SECONDS


@pytest.fixture
async def connect(broker):
    clients = []

    async def connect(**options):
        clients.append(await nats.connect(broker.url("nats"), **options))
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()


async def settle(*clients):
    """Waits until all that each client has done has taken effect, in the order given."""
    for client in clients:
        # nats-py writes a PING ahead of the commands that it still has in its buffer, so one is not enough.
        await client.flush()
        await client.flush()


async def received(subscription):
    return [await subscription.next_msg() for _ in range(subscription.pending_msgs)]


async def test_wildcards(connect):
    publisher, subscriber = await connect(), await connect()
    subjects = ["a", "a.b", "a.b.c", "a.c", "z.b"]
    expected = {
        "a": ["a"],
        "a.b": ["a.b"],
        "*": ["a"],
        "a.*": ["a.b", "a.c"],
        "*.b": ["a.b", "z.b"],
        "a.>": ["a.b", "a.b.c", "a.c"],
        ">": subjects,
    }
    subscriptions = {pattern: await subscriber.subscribe(pattern) for pattern in expected}
    await settle(subscriber)
    for subject in subjects:
        await publisher.publish(subject)
    await settle(publisher, subscriber)
    for pattern, subscription in subscriptions.items():
        assert sorted(message.subject for message in await received(subscription)) == expected[pattern], pattern


async def test_a_queue_group_shares_and_others_get_copies(connect):
    publisher, *workers = [await connect() for _ in range(4)]
    members = [await worker.subscribe("jobs.*", queue="workers") for worker in workers]
    others = [await workers[0].subscribe("jobs.*", queue="auditors"), await workers[1].subscribe("jobs.*")]
    await settle(*workers)
    for job in range(90):
        await publisher.publish("jobs.new", b"%d" % job)
    await settle(publisher, *workers)
    shares = [[int(message.data) for message in await received(member)] for member in members]
    assert [len(share) for share in shares] == [30, 30, 30]
    assert sorted(job for share in shares for job in share) == list(range(90))
    for other in others:
        assert [int(message.data) for message in await received(other)] == list(range(90))


@pytest.mark.parametrize("payload", [b"", b"\r\n\x00\xff", bytes(range(256)) * 4096], ids=len)
async def test_headers_and_payload_arrive_unchanged(connect, payload):
    publisher, subscriber = await connect(), await connect()
    subscription = await subscriber.subscribe("news")
    await settle(subscriber)
    headers = {"Trace-Id": "7", "lower-case": "a: b, c"}
    await publisher.publish("news", payload, headers=headers)
    await publisher.publish("news", payload)
    for expected in [headers, None]:
        message = await subscription.next_msg(PATIENCE_SECONDS)
        assert (message.headers, message.data) == (expected, payload)


async def test_each_request_gets_its_own_reply(connect):
    caller, service = await connect(), await connect()

    async def double(request):
        await request.respond(request.data * 2)

    await service.subscribe("double", cb=double)
    await settle(service)
    questions = [b"%d" % number for number in range(100)]
    replies = await asyncio.gather(*(caller.request("double", question, PATIENCE_SECONDS) for question in questions))
    assert [reply.data for reply in replies] == [question * 2 for question in questions]


async def test_a_request_to_nobody_fails_without_a_timeout(connect):
    caller = await connect()
    with pytest.raises(nats.errors.NoRespondersError):
        await caller.request("nobody.home", timeout=PATIENCE_SECONDS)


async def test_a_jetstream_publish_needs_a_stream(connect):
    jetstream = (await connect()).jetstream(timeout=PATIENCE_SECONDS)
    with pytest.raises(nats.js.errors.NoStreamResponseError):
        await jetstream.publish("orders")
    await jetstream.add_stream(name="orders")
    assert (await jetstream.publish("orders")).seq == 1


async def test_auto_unsubscribe(connect):
    publisher, subscriber = await connect(), await connect()
    subscription = await subscriber.subscribe("ticks")
    await subscription.unsubscribe(limit=3)
    await settle(subscriber)
    for tick in range(10):
        await publisher.publish("ticks", b"%d" % tick)
    await settle(publisher, subscriber)
    assert [int(message.data) for message in await received(subscription)] == [0, 1, 2]
    # The client would hide a surplus, so ask the broker whether the subscription is gone.
    with pytest.raises(nats.errors.NoRespondersError):
        await publisher.request("ticks", timeout=PATIENCE_SECONDS)


async def test_drain_hands_over_all_that_was_published(connect):
    publisher, subscriber = await connect(), await connect()
    seen = []

    async def note(message):
        seen.append(int(message.data))

    await subscriber.subscribe("work", cb=note)
    await settle(subscriber)
    for number in range(2000):
        await publisher.publish("work", b"%d" % number)
    await settle(publisher)
    await subscriber.drain()
    assert subscriber.is_closed
    assert seen == list(range(2000))


async def test_subscriptions_come_back_after_a_restart(broker, connect):
    reconnected = asyncio.Event()

    async def on_reconnect():
        reconnected.set()

    subscriber = await connect(reconnected_cb=on_reconnect, reconnect_time_wait=0.05, max_reconnect_attempts=-1)
    subscriptions = [await subscriber.subscribe("news.>"), await subscriber.subscribe("news.*", queue="desk")]
    await settle(subscriber)
    await asyncio.to_thread(broker.stop)
    await asyncio.to_thread(broker.start)
    await reconnected.wait()
    await settle(subscriber)
    publisher = await connect()
    await publisher.publish("news.today", b"back")
    for subscription in subscriptions:
        assert (await subscription.next_msg(PATIENCE_SECONDS)).data == b"back"
