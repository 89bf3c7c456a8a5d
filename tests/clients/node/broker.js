// The real broker, on free loopback ports.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

const BINARY = process.env.CORECAST_BIN ?? join(import.meta.dirname, "../../../target/debug/corecast");
const ANY_PORT = "127.0.0.1:0";
const LISTENERS = { native: "--listen", nats: "--nats", amqp: "--amqp", http: "--http" };

// Shards that share a core are preempted mid-step, which shows races.
export const SHARD_COUNTS = [1, Math.max(3, availableParallelism() + 1)];

export class Broker {
  /** The `host:port` of each protocol, by its name in the `ready` line. */
  addresses = {};
  #dir = mkdtempSync(join(tmpdir(), "corecast-"));
  #shards;
  #child;
  #closed;
  #log = "";

  /** `config` is the text of its config file. */
  constructor(shards, config = "") {
    this.#shards = shards;
    writeFileSync(join(this.#dir, "corecast.toml"), config);
  }

  /** After `stop`, starts again on the same ports. */
  async start() {
    const listeners = Object.entries(LISTENERS).flatMap(([name, flag]) => [flag, this.addresses[name] ?? ANY_PORT]);
    const files = ["--config", join(this.#dir, "corecast.toml"), "--data-dir", join(this.#dir, "data")];
    const settings = [...files, "--shards", this.#shards, "--log-level", "info"];
    this.#child = spawn(BINARY, ["serve", ...settings, ...listeners], { stdio: ["ignore", "ignore", "pipe"] });
    this.#closed = once(this.#child, "close");
    const ready = await new Promise((resolve, reject) => {
      createInterface(this.#child.stderr).on("line", (line) => {
        this.#log += `${line}\n`;
        if (/\bready\b/.test(line)) resolve(line);
      });
      this.#closed.then(() => reject(new Error(`the broker did not become ready:\n${this.#log}`)), reject);
    });
    for (const [, name, address] of ready.matchAll(/(\w+)=(127\.0\.0\.1:\d+)/g)) this.addresses[name] = address;
  }

  /** Fails if the broker has panicked, or does not stop cleanly. */
  async stop() {
    this.#child.kill();
    const [status] = await this.#closed;
    assert.equal(status, 0, this.#log);
    assert.doesNotMatch(this.#log, /panicked/);
  }

  async remove() {
    await this.stop().finally(() => rmSync(this.#dir, { recursive: true }));
  }
}
