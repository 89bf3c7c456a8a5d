// Real Chromium on the console of a real broker, which is new for each test.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createConnection } from "node:net";
import { after, before, test } from "node:test";

import { connect } from "@nats-io/transport-node";
import { chromium } from "playwright-core";

import { Broker } from "../node/broker.js";

export const ADMIN = { name: "root", password: "root-secret" };

const PATIENCE_MS = 30_000;
const SHARDS = 2;

let browser;

before(async () => {
  const name = process.env.CHROMIUM_BIN ?? "chromium";
  const executablePath = execFileSync("sh", ["-c", 'command -v "$0"', name], { encoding: "utf8" }).trim();
  browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
});

after(() => browser.close());

class Scene {
  broker = new Broker(SHARDS);
  page;
  /** What the page has logged or thrown, which includes violations of its security policy and refused requests. */
  errors = [];
  #closers = [];

  async start() {
    await this.broker.start();
    this.page = await browser.newPage({ viewport: { width: 1400, height: 900 } });
    this.page.setDefaultTimeout(PATIENCE_MS);
    this.page.on("pageerror", (error) => this.errors.push(error.stack));
    this.page.on("console", (line) => {
      // This is how the console learns that a broker is a single node.
      const isSingleNode = line.location().url.endsWith("/api/cluster") && line.text().includes("404");
      if (line.type() === "error" && !isSingleNode) this.errors.push(`${line.text()} at ${line.location().url}`);
    });
  }

  async end() {
    await this.page?.close();
    for (const close of this.#closers) await close();
    await this.broker.remove();
  }

  get url() {
    return `http://${this.broker.addresses.http}/`;
  }

  /** Calls the API as the administrator, once there is one, and gives the body. */
  async api(method, path, body) {
    const headers = { "Content-Type": "application/json" };
    if (this.hasAdministrator) headers.Authorization = `Basic ${btoa(`${ADMIN.name}:${ADMIN.password}`)}`;
    const response = await fetch(`${this.url}api/${path}`, { method, headers, body: JSON.stringify(body) });
    const text = await response.text();
    assert.ok(response.ok, text);
    return text && JSON.parse(text);
  }

  async addAdministrator() {
    await this.api("POST", "users", { ...ADMIN, admin: true });
    this.hasAdministrator = true;
  }

  /** Connects as guest. */
  async nats(name) {
    const client = await connect({ servers: this.broker.addresses.nats, name, reconnect: false });
    this.#closers.push(() => client.close());
    return client;
  }

  /** Subscribes as guest, and then reads no more. */
  async stalledSubscriber(name, subject) {
    const [host, port] = this.broker.addresses.nats.split(":");
    const socket = createConnection(Number(port), host);
    this.#closers.push(() => socket.destroy());
    socket.write(`CONNECT ${JSON.stringify({ name, verbose: false })}\r\nSUB ${subject} 1\r\nPING\r\n`);
    for (let heard = ""; !heard.includes("PONG");) heard += await once(socket, "data");
    // The broker may reset it.
    socket.pause().on("error", () => {});
  }

  open(route) {
    return this.page.goto(`${this.url}#/${route}`);
  }

  async signIn({ name, password }) {
    await this.fill({ Name: name, Password: password });
    await this.page.keyboard.press("Enter");
  }

  /** Sets the inputs that have these labels. */
  async fill(values) {
    for (const [label, value] of Object.entries(values)) await this.field(label).fill(value);
  }

  field(label) {
    return this.page.getByLabel(label, { exact: true });
  }

  button(name, within = this.page) {
    return within.getByRole("button", { name, exact: true });
  }

  link(name, within = this.page) {
    return within.getByRole("link", { name, exact: true });
  }

  row(text) {
    return this.page.locator("tbody tr").filter({ hasText: text });
  }

  get dialog() {
    return this.page.getByRole("dialog");
  }

  /** Presses a button of the dialog, and waits for that to close. */
  async answer(name) {
    await this.button(name, this.dialog).click();
    await this.dialog.waitFor({ state: "detached" });
  }

  /** Waits until the page shows this. */
  sees(text) {
    return this.page.getByText(text).first().waitFor();
  }

  /** Checks that the page has logged errors, all of them this one, and forgives them. */
  expectErrors(pattern) {
    assert.notDeepEqual(this.errors, []);
    for (const error of this.errors.splice(0)) assert.match(error, pattern);
  }
}

/** A test that also fails on any error in the page. */
export function scenario(name, play) {
  test(name, async (context) => {
    const scene = new Scene();
    context.after(() => scene.end());
    await scene.start();
    await play(scene).catch(async (error) => {
      context.diagnostic([...scene.errors, await scene.page.locator("body").innerText()].join("\n"));
      throw error;
    });
    assert.deepEqual(scene.errors, []);
  });
}
