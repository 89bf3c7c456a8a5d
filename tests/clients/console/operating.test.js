// Finding what is wrong, and putting it right.

import assert from "node:assert/strict";

import { headers } from "@nats-io/transport-node";

import { scenario } from "./browser.js";

const MARKUP = "<img/src=x/onerror=alert(1)>";
const RIGHT_TO_LEFT = "\u202e";

const waiting = async (scene, name) => (await scene.api("GET", `backlogs?name=${name}`)).items[0]?.waiting ?? 0;

scenario("the overview leads to a stalled subscriber, which is closed", async (scene) => {
  await scene.stalledSubscriber("stuck-board", "quotes.>");
  const feed = await scene.nats("feed");
  // More than the sockets' buffers take.
  for (let sent = 0; sent < 256; sent++) feed.publish("quotes.ACME", new Uint8Array(64 * 1024));
  await feed.flush();

  await scene.open("");
  await scene.link("stuck-board", scene.page.getByRole("table", { name: "Slowest receivers" })).click();
  await scene.row("quotes").waitFor();
  await scene.button("Close").click();
  await scene.answer("Close connection");
  await scene.row("feed").waitFor();
  await scene.link("Recently closed").click();
  await scene.row("stuck-board").filter({ hasText: "broker" }).waitFor();
  const names = (await scene.api("GET", "connections")).items.map(({ name }) => name);
  assert.deepEqual(names, ["feed"]);
});

scenario("a waiting message is read and removed, and the rest are purged", async (scene) => {
  for (const payload of [{ payload: "first" }, { payload: "poison" }, { payload_base64: "AP9B" }]) {
    await scene.api("POST", "publish", { subject: "jobs.resize", queue: true, headers: { Trace: "t-17" }, ...payload });
  }
  await scene.open("backlogs");
  await scene.link("jobs.resize").click();
  await scene.button("Read", scene.row("00 ff 41")).click();
  assert.match(await scene.dialog.innerText(), /Trace\s+t-17[^]*00 ff 41 +\.\.A/);
  await scene.answer("Done");

  await scene.button("Remove", scene.row("poison")).click();
  await scene.page.keyboard.press("Enter");
  await scene.dialog.waitFor({ state: "detached" });
  assert.equal(await waiting(scene, "jobs.resize"), 3, "Enter alone cancels");

  await scene.button("Remove", scene.row("poison")).click();
  await scene.answer("Remove message");
  await scene.row("poison").waitFor({ state: "detached" });
  assert.equal(await waiting(scene, "jobs.resize"), 2);

  await scene.button("Purge").click();
  await scene.answer("Purge messages");
  await scene.sees("This queue is empty");
});

scenario("a policy from the editor makes a dead letter, which is sent back", async (scene) => {
  await scene.open("policies");
  await scene.button("Add policy").click();
  await scene.fill({ Pattern: "jobs", "Most messages": "1", "Dead letters go to": "dead.jobs" });
  await scene.field("When full").selectOption("drop-oldest");
  await scene.answer("Save policy");
  for (const payload of ["old", "new"]) await scene.api("POST", "publish", { subject: "jobs", payload, queue: true });
  await scene.open("backlogs");
  await scene.link("dead.jobs").waitFor();

  await scene.open("policies");
  await scene.button("Edit").click();
  await scene.fill({ "Most messages": "" });
  await scene.answer("Save policy");
  const [{ policy }] = (await scene.api("GET", "policies")).items;
  assert.deepEqual(policy, { subjects: "jobs", overflow: "drop-oldest", dead_letter: "dead.jobs" });

  await scene.open("backlogs/show?kind=queue&name=dead.jobs");
  await scene.button("Send back", scene.row("old")).click();
  await scene.answer("Send back");
  await scene.sees("This queue is empty");
  assert.equal(await waiting(scene, "jobs"), 2);
});

scenario("an AMQP queue that is added and bound collects a test message, and is deleted", async (scene) => {
  await scene.open("backlogs");
  await scene.button("Add AMQP queue").click();
  await scene.fill({ Name: "work", Arguments: '{"x-max-length": 5}' });
  await scene.answer("Add queue");
  await scene.link("work").click();
  await scene.sees("limit 5");
  await scene.link("Bindings").click();
  await scene.button("Add binding").click();
  await scene.fill({ "From exchange": "amq.subjects", "Routing key": "orders.#" });
  await scene.answer("Add binding");
  await scene.row("orders.#").waitFor();

  await scene.open("publish");
  await scene.fill({ Address: "orders.new", Payload: "green tea" });
  await scene.button("Publish").click();
  await scene.sees("Published to orders.new");
  await scene.link("Backlogs").click();
  await scene.link("work").click();
  await scene.row("green tea").waitFor();
  await scene.button("Delete").click();
  await scene.answer("Delete backlog");
  await scene.sees("No backlogs");
});

scenario("markup and direction marks from a client stay text", async (scene) => {
  const client = await scene.nats(MARKUP);
  const subject = `${MARKUP}.${RIGHT_TO_LEFT}gpj`;
  const shown = `${MARKUP}.‹U+202E›gpj`;
  const publish = (choice) => {
    const all = headers();
    all.set(choice, "true");
    all.set("Note", `header ${MARKUP}`);
    client.publish(subject, `payload ${MARKUP}`, { headers: all });
    return client.flush();
  };
  const seesAsText = async (text) => {
    await scene.sees(text);
    assert.equal(await scene.page.locator("img:not(.brand *)").count(), 0);
    assert.ok(!(await scene.page.locator("body").innerText()).includes(RIGHT_TO_LEFT));
  };
  const readsAsText = async () => {
    await scene.button("Read").click();
    for (const text of [shown, `header ${MARKUP}`, `payload ${MARKUP}`]) await seesAsText(text);
    await scene.answer("Done");
  };

  await scene.open("connections");
  await seesAsText(MARKUP);

  await scene.open("tail?pattern=*");
  await scene.sees("Waiting for messages");
  await publish("Corecast-Latest");
  await readsAsText();
  await scene.open("last-values");
  await scene.button("Forget all that match").waitFor();
  await readsAsText();

  await publish("Corecast-Queue");
  await scene.open("");
  await scene.link(shown, scene.page.getByRole("table")).click();
  await readsAsText();
});

scenario("rows and the focus stay put while the keyboard is in a list, which is paged and searched", async (scene) => {
  const add = (subject) => scene.api("POST", "publish", { subject, payload: "x", queue: true });
  for (let index = 10; index < 62; index++) await add(`jobs.${index}`);
  const first = scene.page.locator("tbody a").first();
  await scene.open("backlogs?sort=name");
  await scene.sees("1–50 of 52");
  await scene.page.keyboard.press("Tab");
  await first.focus();

  await add("earlier");
  await scene.sees("1–50 of 53");
  assert.equal(await first.innerText(), "jobs.10");
  assert.equal(await scene.page.locator(":focus").innerText(), "jobs.10");

  await scene.button("Next").focus();
  await scene.link("earlier").waitFor();
  await scene.page.keyboard.press("Enter");
  await scene.sees("51–53 of 53");
  assert.equal(await scene.page.locator(":focus").innerText(), "Next");

  await scene.fill({ "Search backlogs": "jobs.2" });
  await scene.sees("1–10 of 10");
  await scene.page.reload();
  await scene.sees("1–10 of 10");
});

scenario("a banner says that the broker is away, until it is back", async (scene) => {
  await scene.open("");
  await scene.sees("Every receiver keeps up");
  await scene.broker.stop();
  await scene.sees("The broker cannot be reached").finally(() => scene.broker.start());
  await scene.page.getByText("The broker cannot be reached").waitFor({ state: "detached" });
  scene.expectErrors(/net::ERR_|503/);
});

scenario("only the last values that match the typed pattern are forgotten", async (scene) => {
  for (const subject of ["quotes.ACME", "rates.EUR"]) {
    await scene.api("POST", "publish", { subject, payload: "1", latest: true });
  }
  await scene.open("last-values");
  await scene.row("rates.EUR").waitFor();
  await scene.fill({ Pattern: "quotes" });
  await scene.button("Forget all that match").click();
  await scene.answer("Forget values");
  await scene.sees("No last values match");
  assert.deepEqual(
    (await scene.api("GET", "last-values")).items.map(({ subject }) => subject),
    ["rates.EUR"],
  );
});

scenario("a hidden tab asks for nothing, and catches up when it is shown", async (scene) => {
  const { page } = scene;
  // A headless browser hides no tab, so the page is told that it has.
  const setHidden = (value) =>
    page.evaluate(`Object.defineProperty(document, "hidden", { value: ${value}, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"))`);
  await page.clock.install();
  await scene.open("backlogs");
  await scene.sees("No backlogs");
  await setHidden(true);
  await page.evaluate("{ const real = fetch; window.calls = 0; fetch = (...all) => (calls++, real(...all)); } 0");
  await scene.api("POST", "publish", { subject: "jobs", payload: "x", queue: true });
  await page.clock.runFor("01:00");
  assert.equal(await page.evaluate("calls"), 0);
  await setHidden(false);
  await scene.link("jobs").waitFor();
  assert.ok((await page.evaluate("calls")) > 0);
});

scenario("a virtual host and its exchange are added and deleted, and a refusal stays in its dialog", async (scene) => {
  await scene.open("virtual-hosts");
  await scene.button("Add virtual host").click();
  await scene.fill({ Name: "a&b" });
  await scene.answer("Add virtual host");
  await scene.row("a&b").getByRole("link").first().click();
  await scene.button("Add exchange").click();
  await scene.fill({ Name: "events", Arguments: "{" });
  await scene.button("Add exchange", scene.dialog).click();
  await scene.dialog.getByText("The arguments are not JSON").waitFor();
  await scene.fill({ Arguments: "" });
  await scene.answer("Add exchange");

  await scene.button("Delete", scene.row("events").filter({ hasText: "in a&b" })).click();
  await scene.answer("Delete");
  await scene.link("Virtual hosts").click();
  await scene.button("Delete", scene.row("a&b")).click();
  await scene.answer("Delete");
  assert.equal((await scene.api("GET", "virtual-hosts")).total, 1);
});

scenario("a stream shows its size and its consumers' lag, and its messages by subject and by time", async (scene) => {
  const name = "<ships&?#";
  const consumers = [{ config: { durable_name: "audit", ack_policy: "all" } }];
  const streams = [{ config: { name, subjects: ["ais.>"] }, consumers }];
  await scene.api("POST", "definitions", { corecast_definitions: 1, streams });
  for (const subject of ["ais.north", "ais.south", "ais.north"]) {
    await scene.api("POST", "publish", { subject, payload: MARKUP, persistent: true });
  }

  await scene.open("streams");
  await scene.link(name).click();
  await scene.row("audit").locator('[data-title="Lag"]').getByText("3").waitFor();
  await scene.row("ais.south").getByText(MARKUP).waitFor();
  await scene.fill({ Pattern: "ais.north" });
  await scene.button("Show").click();
  await scene.row("ais.south").waitFor({ state: "detached" });
  assert.equal(await scene.row("ais.north").count(), 2);
  await scene.fill({ Since: "2100-01-01T00:00" });
  await scene.button("Show").click();
  await scene.sees("No messages");

  await scene.button("Delete", scene.row("audit")).click();
  await scene.answer("Delete consumer");
  await scene.sees("No consumers");
  await scene.button("Purge").click();
  await scene.answer("Purge messages");
  await scene.sees("Purged 3 messages");
  await scene.button("Delete").click();
  await scene.answer("Delete stream");
  await scene.sees("No streams");
});

scenario("a single node says that it is one, and a node that does not serve shows the cluster", async (scene) => {
  await scene.open("cluster");
  await scene.sees("This broker is a single node");

  // These are such a node's answers. The Python tests hold a real cluster's to the API's description.
  const node = (address, role, problems = []) => ({ address, role, leads: 0, keeps: 2, urls: [], problems });
  const nodes = [node("a:1", "serving"), node("b:1", "waiting"), node("c:1", "down", ["calls itself <b>d</b>"])];
  const copies = [{ node: "c:1", state: "silent", is_wanted: true, lag_bytes: 2048 }];
  const groups = [
    { group: 0, is_healthy: false, leader: "a:1", is_serving: true, term: 7, copies },
    { group: 1, is_healthy: false, leader: null, is_serving: false, term: 8, copies: [] },
  ];
  const error = "unavailable: this node knows of no leader; try another";
  await scene.page.route(/\/api\/(?!session)/, (route) => route.fulfill({ status: 503, json: { error } }));
  await scene.page.route("**/api/cluster", (route) => route.fulfill({ json: { is_healthy: false, nodes, groups } }));
  await scene.link("Overview").click();
  await scene.sees("knows of no leader");
  await scene.link("See the cluster").click();
  await scene.sees("No node serves 1 of the 2 partitions");
  await scene.sees("c:1 calls itself <b>d</b>");
  assert.match(await scene.row("Partition 0").innerText(), /a:1\s+7\s+c:1\s+silent\s+2 KiB/);
  assert.match(await scene.row("Partition 1").innerText(), /no leader/);
  scene.expectErrors(/503/);
});
