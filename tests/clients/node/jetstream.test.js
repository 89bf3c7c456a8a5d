// The official Node client's JetStream, key-value and object packages against the real broker.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { after, before, describe, test } from "node:test";

import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { Kvm } from "@nats-io/kv";
import { Objm } from "@nats-io/obj";
import { connect } from "@nats-io/transport-node";

import { Broker, SHARD_COUNTS } from "./broker.js";

const PATIENT = { timeout: 10_000 };

const range = (length) => Array.from({ length }, (_, index) => index);

async function take(iterable, count) {
  const items = [];
  for await (const item of iterable) {
    if (items.push(item) === count) break;
  }
  return items;
}

for (const shards of SHARD_COUNTS) {
  describe(`shards=${shards}`, { timeout: 60_000 }, () => {
    let broker, client, js, manager;

    before(async () => {
      broker = new Broker(shards);
      await broker.start();
      client = await connect({ servers: broker.addresses.nats, reconnectTimeWait: 50, maxReconnectAttempts: -1 });
      js = jetstream(client, PATIENT);
      manager = await jetstreamManager(client, PATIENT);
    });

    after(async () => {
      await client.close();
      await broker.remove();
    });

    async function fill(name, count) {
      await manager.streams.add({ name, subjects: [`${name}.*`] });
      await Promise.all(range(count).map((number) => js.publish(`${name}.${number % 2}`, `${number}`)));
    }

    test("a repeat is stored once, and a wrong expectation is refused", async () => {
      await fill("once", 0);
      const send = (options) => js.publish("once.a", "x", options);
      assert.equal((await send({ msgID: "1" })).duplicate, false);
      const repeat = await send({ msgID: "1" });
      assert.deepEqual([repeat.seq, repeat.duplicate], [1, true]);
      await assert.rejects(send({ expect: { lastSequence: 7 } }), /wrong last sequence: 1/);
    });

    test("a pull consumer gets again only what it has not acknowledged", async () => {
      await fill("jobs", 10);
      await manager.consumers.add("jobs", {
        durable_name: "w",
        ack_policy: AckPolicy.Explicit,
        filter_subject: "jobs.0",
      });
      const consumer = await js.consumers.get("jobs", "w");
      const [retried, rejected, ...rest] = await take(await consumer.fetch({ max_messages: 5 }), 5);
      retried.nak();
      rejected.term();
      await Promise.all(rest.map((message) => message.ackAck()));
      const again = await consumer.next();
      assert.deepEqual([again.string(), again.info.deliveryCount], ["0", 2]);
      await again.ackAck();
      const info = await consumer.info();
      assert.deepEqual([info.num_pending, info.num_ack_pending, info.ack_floor.stream_seq], [0, 0, 9]);
    });

    test("an ordered consumer replays in order", async () => {
      await fill("feed", 2000);
      const messages = await take(await (await js.consumers.get("feed")).consume(), 2000);
      assert.deepEqual(
        messages.map((message) => message.json()),
        range(2000),
      );
    });

    test("a key-value store has revisions, history and watchers", async () => {
      const store = await new Kvm(js).create("settings", { history: 2 });
      const first = await store.create("colour", "red");
      await assert.rejects(store.create("colour", "pink"), /wrong last sequence/);
      await store.update("colour", "green", first);
      await store.put("colour", "blue");
      assert.deepEqual(
        (await take(await store.history(), Infinity)).map((entry) => entry.string()),
        ["green", "blue"],
      );
      const watcher = await store.watch();
      await store.delete("colour");
      assert.deepEqual(
        (await take(watcher, 2)).map((entry) => entry.operation),
        ["PUT", "DEL"],
      );
      assert.deepEqual(await take(await store.keys(), Infinity), []);
    });

    test("an object store keeps a large object through a restart, and frees a deleted one", async () => {
      const [store, bytes] = [await new Objm(js).create("files"), randomBytes(6 << 20)];
      await store.putBlob({ name: "big" }, bytes);
      await broker.stop();
      await broker.start();
      for (let isBack = false; !isBack;)
        isBack = await client.flush().then(
          () => true,
          () => false,
        );
      assert.ok(bytes.equals(await store.getBlob("big")));
      await store.delete("big");
      assert.ok((await store.status()).size < 1000);
    });
  });
}
