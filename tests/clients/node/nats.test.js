// The official Node client against the real broker.

import assert from "node:assert/strict";
import { afterEach, beforeEach, describe, test } from "node:test";

import { connect, headers } from "@nats-io/transport-node";

import { Broker, SHARD_COUNTS } from "./broker.js";

const PATIENT = { timeout: 10_000 };

const range = (length) => Array.from({ length }, (_, index) => index);
const numbers = (messages) => messages.map((message) => message.json());
const isNoResponders = (error) => error.isNoResponders();

/** Subscribes, and gives the array that the messages will be added to. */
function collect(client, subject, options) {
  const messages = [];
  client.subscribe(subject, { ...options, callback: (error, message) => messages.push(error ?? message) });
  return messages;
}

/** Waits until all that each client has done has taken effect, in the order given. */
async function settle(...clients) {
  for (const client of clients) await client.flush();
}

for (const shards of SHARD_COUNTS) {
  describe(`shards=${shards}`, { timeout: 60_000 }, () => {
    let broker, clients, publisher, subscriber;

    async function join() {
      clients.push(await connect({ servers: broker.addresses.nats, reconnectTimeWait: 50, maxReconnectAttempts: -1 }));
      return clients.at(-1);
    }

    beforeEach(async () => {
      clients = [];
      broker = new Broker(shards);
      await broker.start();
      publisher = await join();
      subscriber = await join();
    });

    afterEach(async () => {
      await Promise.all(clients.map((client) => client.close()));
      await broker.remove();
    });

    test("wildcards", async () => {
      const subjects = ["a", "a.b", "a.b.c", "a.c", "z.b"];
      const expected = {
        a: ["a"],
        "a.b": ["a.b"],
        "*": ["a"],
        "a.*": ["a.b", "a.c"],
        "*.b": ["a.b", "z.b"],
        "a.>": ["a.b", "a.b.c", "a.c"],
        ">": subjects,
      };
      const received = Object.keys(expected).map((pattern) => [pattern, collect(subscriber, pattern)]);
      await settle(subscriber);
      for (const subject of subjects) publisher.publish(subject);
      await settle(publisher, subscriber);
      for (const [pattern, messages] of received) {
        assert.deepEqual(messages.map((message) => message.subject).sort(), expected[pattern], pattern);
      }
    });

    test("a queue group shares, and others get copies", async () => {
      const workers = [subscriber, await join(), await join()];
      const shares = workers.map((worker) => collect(worker, "jobs.*", { queue: "workers" }));
      const others = [collect(workers[0], "jobs.*", { queue: "auditors" }), collect(workers[1], "jobs.*")];
      await settle(...workers);
      for (const job of range(90)) publisher.publish("jobs.new", `${job}`);
      await settle(publisher, ...workers);
      for (const share of shares) assert.equal(share.length, 30);
      assert.deepEqual(new Set(numbers(shares.flat())), new Set(range(90)));
      for (const other of others) assert.deepEqual(numbers(other), range(90));
    });

    test("headers, a status and a binary payload arrive unchanged", async () => {
      const messages = collect(subscriber, "news");
      await settle(subscriber);
      const sent = headers(408, "Request Timeout");
      sent.append("Tag", "one");
      sent.append("Tag", "two");
      sent.append("lower-case", "a: b, c");
      const payload = Uint8Array.of(13, 10, 0, 255);
      publisher.publish("news", payload, { headers: sent });
      publisher.publish("news");
      await settle(publisher, subscriber);
      const [first, second] = messages;
      assert.deepEqual([...first.headers], [...sent]);
      assert.deepEqual([first.headers.code, first.headers.description], [408, "Request Timeout"]);
      assert.deepEqual([...first.data], [...payload]);
      assert.deepEqual([second.headers, second.data.length], [undefined, 0]);
    });

    test("each request gets its own reply", async () => {
      subscriber.subscribe("double", { callback: (_, request) => request.respond(`${request.json() * 2}`) });
      await settle(subscriber);
      const replies = await Promise.all(range(100).map((number) => publisher.request("double", `${number}`, PATIENT)));
      const doubles = range(100).map((number) => number * 2);
      assert.deepEqual(numbers(replies), doubles);
    });

    test("a request to nobody fails without a timeout", async () => {
      await assert.rejects(publisher.request("nobody.home", "", PATIENT), isNoResponders);
    });

    test("auto-unsubscribe", async () => {
      const messages = collect(subscriber, "ticks", { max: 3 });
      await settle(subscriber);
      for (const tick of range(10)) publisher.publish("ticks", `${tick}`);
      await settle(publisher, subscriber);
      assert.deepEqual(numbers(messages), [0, 1, 2]);
      await assert.rejects(publisher.request("ticks", "", PATIENT), isNoResponders);
    });

    test("drain hands over all that was published", async () => {
      const messages = collect(subscriber, "work");
      await settle(subscriber);
      for (const number of range(2000)) publisher.publish("work", `${number}`);
      await publisher.drain();
      await subscriber.drain();
      assert.ok(subscriber.isClosed());
      assert.deepEqual(numbers(messages), range(2000));
    });

    test("subscriptions come back after a restart", async () => {
      const received = [collect(subscriber, "news.>"), collect(subscriber, "news.*", { queue: "desk" })];
      await settle(subscriber);
      const reconnections = clients.map(async (client) => {
        for await (const status of client.status()) if (status.type === "reconnect") return;
      });
      await broker.stop();
      await broker.start();
      await Promise.all(reconnections);
      await settle(subscriber);
      publisher.publish("news.today", "1");
      await settle(publisher, subscriber);
      assert.deepEqual(received.map(numbers), [[1], [1]]);
    });
  });
}
