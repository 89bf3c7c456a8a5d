// Signing in, users, and what each role and screen is shown.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";

import { ADMIN, scenario } from "./browser.js";

/** Follows every section's link and every tab, runs `look` on each page once it has loaded, and gives their titles. */
async function tour({ page }, look) {
  const titles = [];
  const linksOf = (name) => page.getByRole("navigation", { name }).getByRole("link");
  const visit = async (link) => {
    await link.click();
    await link.and(page.locator("[aria-current]")).waitFor();
    await page.getByText("Loading…").first().waitFor({ state: "detached" });
    assert.equal(await page.locator(".banner").innerText(), "");
    titles.push((await page.title()).replace(" · corecast", ""));
    await look();
  };
  await linksOf("Sections").first().waitFor();
  for (const section of await linksOf("Sections").all()) {
    await visit(section);
    for (const tab of (await linksOf("Pages").all()).slice(1)) await visit(tab);
  }
  return titles.join(", ");
}

scenario("an administrator signs in, adds a user whose list it has tested, and signs out", async (scene) => {
  await scene.addAdministrator();
  await scene.open("users");
  await scene.signIn({ ...ADMIN, password: "wrong" });
  await scene.page.locator("form [role=alert] .callout").waitFor();
  scene.expectErrors(/401/);
  await scene.signIn(ADMIN);

  await scene.button("Add user").click();
  await scene.fill({ Name: "feed", Password: "feed-secret", "Write list": "quotes", "Test an address": "quotes.ACME" });
  await scene.sees(/Reads as: .*quotes/);
  await scene.sees("may write");
  await scene.sees("may not read");
  await scene.answer("Save user");
  await scene.row("feed").waitFor();
  const { read, write, admin, amqp } = await scene.api("GET", "users/feed");
  assert.deepEqual([read, write, admin, Object.keys(amqp)], ["-", "quotes", false, ["/"]]);

  await scene.button("Edit", scene.row("feed")).click();
  await scene.button("Remove", scene.dialog).click();
  await scene.answer("Save user");
  assert.deepEqual((await scene.api("GET", "users/feed")).amqp, {});

  await scene.button("Sign out").click();
  await scene.button("Sign in").waitFor();
  await scene.page.reload();
  await scene.button("Sign in").waitFor();
});

scenario("guest adds the first administrator, and goes on as that", async (scene) => {
  await scene.open("");
  await scene.link("Add an administrator").click();
  await scene.button("Add user").click();
  await scene.fill({ Name: ADMIN.name, Password: ADMIN.password });
  await scene.answer("Save user");
  await scene.button("Sign out").waitFor();
  assert.match(await scene.row(ADMIN.name).innerText(), /administrator/);
});

scenario("a monitor is offered no change and no message, and is refused one", async (scene) => {
  await scene.addAdministrator();
  const monitor = { name: "watcher", password: "watcher-secret" };
  await scene.api("POST", "users", { ...monitor, monitor: true });
  await scene.api("POST", "publish", { subject: "jobs", payload: "confidential", queue: true });
  await scene.api("PUT", "policies", { subjects: "jobs", max_messages: 10 });
  await scene.api("POST", "exchanges", { virtual_host: "/", name: "events", type: "topic" });
  await scene.open("");
  await scene.signIn(monitor);

  // Those in a table's head only sort it.
  const hasNoButtons = async () =>
    assert.deepEqual(await scene.page.locator("main button:not(th *)").allInnerTexts(), []);
  assert.equal(
    await tour(scene, hasNoButtons),
    "Overview, Open, Recently closed, Families, Subscriptions, Policies, Backlogs, Streams, Exchanges, Bindings, " +
      "Virtual hosts, Cluster, Users",
  );
  await scene.link("Backlogs").click();
  await scene.link("jobs").click();
  await scene.sees("Nobody is reading this backlog");
  await hasNoButtons();
  assert.doesNotMatch(await scene.page.content(), /confidential/);
  await scene.open("publish");
  await scene.sees("This page is for administrators");

  const [{ id }] = (await scene.api("GET", "backlogs")).items;
  const secret = await scene.page.evaluate('localStorage.getItem("corecast-session-secret")');
  const status = async (headers) =>
    (await scene.page.request.delete(`${scene.url}api/backlogs/${id}`, { headers })).status();
  assert.equal(await status({ "X-Session-Secret": secret }), 403);
  assert.equal(await status({}), 401, "the cookie alone is no login");
});

scenario("every page opens, and fits a narrow screen", async (scene) => {
  await scene.nats("a-client-with-a-long-name-".repeat(4));
  await scene.api("POST", "publish", { subject: "long".repeat(50), payload: "x", queue: true });
  await scene.page.setViewportSize({ width: 380, height: 700 });
  await scene.open("");
  const fits = async () => assert.equal(await scene.page.evaluate("document.documentElement.scrollWidth"), 380);
  assert.equal(
    await tour(scene, fits),
    "Overview, Open, Recently closed, Families, Subscriptions, Last values, Live tail, Publish, Policies, Backlogs, " +
      "Streams, Exchanges, Bindings, Virtual hosts, Cluster, Users, Definitions",
  );
});

scenario("an export brings back a user that has been removed", async (scene) => {
  await scene.api("POST", "users", { name: "feed", password: "feed-secret", write: "quotes" });
  await scene.open("definitions");
  const [download] = await Promise.all([scene.page.waitForEvent("download"), scene.button("Export").click()]);
  const buffer = await readFile(await download.path());

  await scene.link("Users").click();
  await scene.button("Remove", scene.row("feed")).click();
  await scene.answer("Remove user");
  await scene.sees("No users");

  await scene.link("Definitions").click();
  await scene.field("Definitions file").setInputFiles({ name: "saved.json", mimeType: "application/json", buffer });
  await scene.button("Import").click();
  await scene.answer("Import definitions");
  await scene.sees("Changed users: 1");
  assert.equal((await scene.api("GET", "users/feed")).write, "quotes");
});

scenario("an import that ends the session of guest still shows what it skipped, and the new guest", async (scene) => {
  const buffer = await readFile(new URL("../../end_to_end/backoffice/rabbitmq-4.2.5.json", import.meta.url));
  await scene.open("definitions");
  await scene.field("Definitions file").setInputFiles({ name: "rabbit.json", mimeType: "application/json", buffer });
  await scene.button("Import").click();
  await scene.button("Import definitions", scene.dialog).click();
  await scene.dialog.getByText('the administrator "guest"').waitFor();
  await scene.dialog.getByText("its hash is MD5").waitFor();
  await scene.answer("Done");
  await scene.signIn({ name: "ops", password: "ops-secret" });
  await scene.button("Export").waitFor();
  await scene.sees("its hash is MD5");

  await scene.open("policies");
  await scene.button("Edit", scene.row("^events")).click();
  assert.equal(await scene.field("Alternate exchange").inputValue(), "dead");
  await scene.fill({ Rank: "-1.5" });
  await scene.answer("Save policy");
  await scene.row("^events").filter({ hasText: "-1.5" }).waitFor();
  await scene.link("Users").click();
  await scene.button("Edit", scene.row("ops")).click();
  await scene.dialog.getByText("events in shop: write ^a, read ^a").waitFor();
});

scenario("the theme follows the system until one is chosen, which outlasts a reload", async (scene) => {
  const background = () => scene.page.evaluate("getComputedStyle(document.body).backgroundColor");
  await scene.open("users");
  const light = await background();
  await scene.page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await scene.field("Theme").selectOption("light");
  await scene.page.reload();
  assert.equal(await background(), light);
});
