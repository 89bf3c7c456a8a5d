// Messages that are delivered later, as amqplib and the official NATS client ask for them, against the real broker.

import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { after, before, describe, test } from "node:test";

import { jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";
import amqp from "amqplib";

import { Broker, SHARD_COUNTS } from "./broker.js";

for (const shards of SHARD_COUNTS) {
  describe(`shards=${shards}`, { timeout: 30_000, concurrency: true }, () => {
    let broker;

    before(async () => {
      broker = new Broker(shards);
      await broker.start();
    });

    after(() => broker.remove());

    test("a delayed exchange routes each message when its x-delay is over", async (t) => {
      const connection = await amqp.connect(`amqp://${broker.addresses.amqp}`);
      t.after(() => connection.close());
      const channel = await connection.createConfirmChannel();
      await channel.assertExchange("later", "x-delayed-message", { arguments: { "x-delayed-type": "topic" } });
      await channel.assertQueue("mail");
      await channel.bindQueue("mail", "later", "mail.*");

      const [sent, arrivals] = [Date.now(), []];
      const all = new Promise((resolve) => {
        channel.consume("mail", (message) => {
          channel.ack(message);
          const [delay, waited] = [Number(message.content), Date.now() - sent];
          if (arrivals.push({ delay, waited, key: message.fields.routingKey }) === 3) resolve();
        });
      });
      for (const delay of [1000, 500, 0]) {
        const headers = delay ? { "x-delay": delay } : {};
        channel.publish("later", "mail.send", Buffer.from(`${delay}`), { persistent: true, headers });
      }
      await Promise.all([channel.waitForConfirms(), all]);

      assert.deepEqual(
        arrivals.map(({ delay, waited, key }) => [delay, waited >= delay, key]),
        [0, 500, 1000].map((delay) => [delay, true, "mail.send"]),
      );
    });

    test("a stream's schedule publishes to its target at its time", async (t) => {
      const client = await connect({ servers: broker.addresses.nats });
      t.after(() => client.close());
      const [js, manager] = [jetstream(client), await jetstreamManager(client)];
      await manager.streams.add({ name: "orders", subjects: ["orders.*"], allow_msg_schedules: true });
      const consumer = await js.consumers.get("orders", { filter_subjects: ["orders.due"] });

      const at = new Date(Date.now() + 1000);
      await js.publish("orders.planned", "ship", { schedule: { specification: { at }, target: "orders.due" } });
      const message = await consumer.next({ expires: 10_000 });

      assert.ok(Date.now() >= at.getTime());
      assert.deepEqual([message.string(), message.headers.get("Nats-Scheduler")], ["ship", "orders.planned"]);
    });
  });
}
