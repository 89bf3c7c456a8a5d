"""nats-py closes for good at most errors, so these check that it stays connected, or comes back."""

import asyncio
import json

import nats

from servers import PATIENCE_SECONDS


async def test_a_service_with_a_json_pattern_for_its_subject_answers(broker):
    async def add(request):
        await request.respond(b"%d" % sum(json.loads(request.data)))

    async with await nats.connect(broker.url("nats")) as client:
        for subject in ['{"cmd":"sum","role":"user"}', "100%.#", "x" * 400]:
            await client.subscribe(subject, cb=add)
            assert (await client.request(subject, b"[1, 2]", PATIENCE_SECONDS)).data == b"3"


async def test_a_refused_message_is_reported_and_the_client_stays_connected(broker):
    errors = asyncio.Queue()
    async with await nats.connect(broker.url("nats"), error_cb=errors.put) as client:
        subscription = await client.subscribe("a")
        for subject, headers, cause in [("a..b", None, "empty word"), ("a", {"Corecast-QoS": "high"}, "0 to 9")]:
            await client.publish(subject, headers=headers)
            assert cause in str(await asyncio.wait_for(errors.get(), PATIENCE_SECONDS))
        await client.publish("a", b"still here")
        assert (await subscription.next_msg(PATIENCE_SECONDS)).data == b"still here"
        assert client.stats["reconnects"] == 0
