// Real Chromium on examples/board.html.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { connect } from "@nats-io/transport-node";
import { chromium } from "playwright-core";

import { Broker } from "./broker.js";

const PAGE = readFileSync(join(import.meta.dirname, "../../../examples/board.html"));

let browser, site, origin;

before(async () => {
  const name = process.env.CHROMIUM_BIN ?? "chromium";
  const executablePath = execFileSync("sh", ["-c", 'command -v "$0"', name], { encoding: "utf8" }).trim();
  browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  site = createServer((_, response) => response.setHeader("Content-Type", "text/html").end(PAGE));
  await once(site.listen(0, "127.0.0.1"), "listening");
  origin = `http://127.0.0.1:${site.address().port}`;
});

after(async () => {
  await browser.close();
  site.close();
});

/** Starts a broker with these last values, and opens the board on it. */
async function openBoard(context, config, values = {}) {
  const policy = 'policy = [{ subjects = "quotes", latest = true, last_values = true }]';
  const broker = new Broker(2, `websocket = "127.0.0.1:0"\n${policy}\n${config}`);
  await broker.start();
  const [feed, page] = [await connect({ servers: broker.addresses.nats }), await browser.newPage()];
  context.after(async () => {
    await Promise.all([page.close(), feed.close()]);
    await broker.remove();
  });
  for (const [subject, value] of Object.entries(values)) feed.publish(subject, value);
  await feed.flush();
  const surprises = [];
  page.on("pageerror", (error) => surprises.push(error.stack));
  await page.goto(`${origin}/?server=ws://${broker.addresses.websocket}`);
  return { feed, page, surprises };
}

const shows = (page, subject, value) => page.getByTitle(subject).getByText(value, { exact: true }).waitFor();

test("it starts from the last values, follows the feed, and shows markup as text", async (context) => {
  const config = `websocket_origins = ["${origin}"]\nanonymous.read = "quotes"`;
  const { feed, page, surprises } = await openBoard(context, config, { "quotes.BOLT": "20", "quotes.ACME": "101.5" });
  await shows(page, "quotes.ACME", "101.5");
  await shows(page, "quotes.BOLT", "last value");
  await page.getByText("Live", { exact: true }).waitFor();

  for (let tick = 1; tick <= 5000; tick++) feed.publish("quotes.ACME", `${101.5 + tick}`);
  const markup = "<img src=x onerror=fail()>行情";
  feed.publish("quotes.<b>", markup.padEnd(700_000));
  await shows(page, "quotes.ACME", "5101.5");
  await shows(page, "quotes.<b>", markup);
  assert.deepEqual(await page.locator("h2").allInnerTexts(), ["quotes.<b>", "quotes.ACME", "quotes.BOLT"]);
  assert.deepEqual([await page.locator("img, b").count(), surprises], [0, []]);
});

test("from an origin that is not listed, it shows no value and names the setting", async (context) => {
  const { page } = await openBoard(context, 'anonymous.read = "quotes"', { "quotes.ACME": "1" });
  await page.getByText(`${origin} in websocket_origins`).waitFor();
  assert.equal(await page.locator("article").count(), 0);
});

test("without anonymous access it needs a user", async (context) => {
  const { page } = await openBoard(context, `websocket_origins = ["${origin}"]`, { "quotes.ACME": "1" });
  await page.getByText("Give a user and a password").waitFor();
  assert.equal(await page.locator("article").count(), 0);
});
