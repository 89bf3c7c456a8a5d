// What the forms for users and policies change, and what they leave alone.

import assert from "node:assert/strict";

import { ADMIN, scenario } from "./browser.js";

const NO_RIGHTS = { read: "-", write: "-", amqp: {} };

async function rightsOf(scene, name) {
  const { read, write, amqp } = await scene.api("GET", `users/${name}`);
  return { read, write, amqp };
}

async function openEditor(scene, text) {
  await scene.button("Edit", scene.row(text)).click();
  await scene.dialog.waitFor();
}

scenario("a monitor that is added with the form's defaults has no right to any message", async (scene) => {
  await scene.open("users");
  await scene.button("Add user").click();
  await scene.fill({ Name: "watcher", Password: "secret" });
  await scene.field("Role").selectOption("monitor");
  await scene.answer("Save user");
  assert.deepEqual(await rightsOf(scene, "watcher"), NO_RIGHTS);
});

scenario("a user that becomes a monitor has only the rights that were given on purpose", async (scene) => {
  await scene.addAdministrator();
  await scene.api("POST", "users", { name: "boss", password: "secret", admin: true });
  await scene.api("POST", "users", { name: "chief", password: "secret", admin: true });
  await scene.api("POST", "users", { name: "feed", password: "secret", write: "quotes" });
  await scene.open("users");
  await scene.signIn(ADMIN);
  for (const [name, typed, rights] of [
    ["boss", {}, NO_RIGHTS],
    ["chief", { "Read list": "0x01-0xff,*" }, { ...NO_RIGHTS, read: "0x01-0xff,*" }],
    ["feed", {}, { ...NO_RIGHTS, write: "quotes" }],
  ]) {
    await openEditor(scene, name);
    await scene.field("Role").selectOption("monitor");
    assert.equal(await scene.field("Write list").inputValue(), rights.write);
    assert.equal(await scene.field("Virtual host").count(), 0);
    await scene.fill(typed);
    await scene.answer("Save user");
    assert.deepEqual(await rightsOf(scene, name), rights);
  }
});

scenario("saving a user changes only what was edited since the form opened", async (scene) => {
  const everything = { configure: ".*", write: ".*", read: ".*" };
  await scene.api("POST", "users", { name: "feed", password: "secret", read: "news.#", amqp: { shop: everything } });
  await scene.open("users");
  await openEditor(scene, "feed");
  const amqp = { shop: { ...everything, read: "^own$" }, other: everything };
  const meanwhile = await scene.api("PATCH", "users/feed", { disabled: true, monitor: true, read: "-", amqp });
  await scene.fill({ "Most connections": "3", Write: "^feed$" });
  await scene.answer("Save user");
  amqp.shop.write = "^feed$";
  assert.deepEqual(await scene.api("GET", "users/feed"), { ...meanwhile, max_connections: 3, amqp });
});

scenario("saving a policy changes only what was edited, and does not bring back a deleted one", async (scene) => {
  const { id } = await scene.api("PUT", "policies", { subjects: "orders", ttl: "30s", max_messages: 5, qos: 1 });
  await scene.open("policies");
  await openEditor(scene, "orders");
  await scene.api("PATCH", `policies?id=${id}`, { disabled: true, auto_ack: true, qos: null });
  await scene.fill({ "Most messages": "7", "Time to live": "" });
  await scene.answer("Save policy");
  const [{ policy }] = (await scene.api("GET", "policies")).items;
  assert.deepEqual(policy, { subjects: "orders", max_messages: 7, disabled: true, auto_ack: true });

  await openEditor(scene, "orders");
  await scene.api("DELETE", `policies?id=${id}`);
  await scene.button("Save policy", scene.dialog).click();
  await scene.sees(/no policy has that ID/i);
  scene.expectErrors(/404/);
  assert.equal((await scene.api("GET", "policies")).total, 0);
});
