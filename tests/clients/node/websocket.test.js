// The official browser client, unchanged, over WebSocket.

import assert from "node:assert/strict";
import { test } from "node:test";

import { headers, wsconnect } from "@nats-io/nats-core";
import { connect } from "@nats-io/transport-node";

import { Broker, SHARD_COUNTS } from "./broker.js";

const ANONYMOUS = 'anonymous = { read = "*", write = "*" }';

async function start(context, shards, config) {
  const broker = new Broker(shards, `websocket = "127.0.0.1:0"\n${config}`);
  await broker.start();
  context.after(() => broker.remove());
  return broker;
}

for (const shards of SHARD_COUNTS) {
  test(`it asks a TCP client at a bare URL, with shards=${shards}`, async (context) => {
    const { addresses } = await start(context, shards, ANONYMOUS);
    const service = await connect({ servers: addresses.nats, reconnect: false });
    const callback = (_, request) => request.respond(request.data, { headers: request.headers });
    service.subscribe("echo", { callback });
    await service.flush();

    const page = await wsconnect({ servers: `ws://${addresses.websocket}`, reconnect: false });
    for (const length of [0, 125, 70_000, 2_000_000]) {
      const [payload, sent] = [Buffer.alloc(length, "abc"), headers()];
      sent.set("Length", `${length}`);
      const answer = await page.request("echo", payload, { headers: sent, timeout: 30_000 });
      assert.ok(payload.equals(answer.data));
      assert.equal(answer.headers.get("Length"), `${length}`);
    }
    await page.drain();
    assert.ifError(await page.closed());
    await service.close();
  });
}

test("it is refused as guest", async (context) => {
  const { addresses } = await start(context, 1, "");
  await assert.rejects(wsconnect({ servers: `ws://${addresses.websocket}`, reconnect: false }), /Authorization/i);
});
