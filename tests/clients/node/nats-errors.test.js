// What the official Node client makes of the broker's refusals.

import assert from "node:assert/strict";
import { test } from "node:test";

import { connect } from "@nats-io/transport-node";

import { Broker, SHARD_COUNTS } from "./broker.js";

for (const shards of SHARD_COUNTS) {
  test(`a forbidden subscription ends with the error, shards=${shards}`, { timeout: 60_000 }, async () => {
    const broker = new Broker(shards, 'anonymous.read = "quotes"');
    await broker.start();
    try {
      // Until there is an administrator, a client on loopback may do everything.
      const body = JSON.stringify({ name: "admin", password: "admin-secret", admin: true });
      const request = { method: "POST", headers: { "Content-Type": "application/json" }, body };
      assert.ok((await fetch(`http://${broker.addresses.http}/api/users`, request)).ok);

      const client = await connect({ servers: broker.addresses.nats, reconnect: false });
      for (const [subject, queue] of [["orders.>"], ["orders.>", "desk"], ['{"cmd":"sum","by":"o\'neill"}', "desk"]]) {
        const messages = client.subscribe(subject, { queue })[Symbol.asyncIterator]();
        await assert.rejects(messages.next(), { name: "PermissionViolationError", subject, queue });
      }
      await client.close();
    } finally {
      await broker.remove();
    }
  });
}
