// How the broker serves the console's files.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

import { scenario } from "./browser.js";

const SOURCES = join(import.meta.dirname, "../../../src/backoffice/console");
const TYPES = { html: "text/html", css: "text/css", js: "text/javascript", svg: "image/svg+xml" };

scenario("every file is served without a login, under the policy, and is revalidated", async (scene) => {
  await scene.addAdministrator();
  const names = readdirSync(SOURCES, { recursive: true }).filter((name) => name.split(".").at(-1) in TYPES);
  assert.ok(names.includes("index.html"));
  for (const name of names) {
    const url = name === "index.html" ? scene.url : `${scene.url}console/${name}`;
    const response = await fetch(url);
    assert.equal(await response.text(), readFileSync(join(SOURCES, name), "utf8"), `the binary has another ${name}`);
    assert.equal(response.headers.get("Content-Type").split(";")[0], TYPES[name.split(".").at(-1)]);
    assert.match(response.headers.get("Content-Security-Policy"), /^default-src 'none';.*frame-ancestors 'none'/);
    assert.doesNotMatch(response.headers.get("Content-Security-Policy"), /unsafe/);
    const statusWith = async (tag) => (await fetch(url, { headers: { "If-None-Match": tag } })).status;
    assert.deepEqual([await statusWith(response.headers.get("ETag")), await statusWith('"old"')], [304, 200]);
  }
});

scenario("a link from another site opens the console, but not the API", async (scene) => {
  const follow = async (url) => {
    await scene.page.goto(`data:text/html,${encodeURIComponent(`<a href="${url}">alert</a>`)}`);
    const [response] = await Promise.all([scene.page.waitForResponse(url), scene.link("alert").click()]);
    assert.equal(await response.request().headerValue("Sec-Fetch-Site"), "cross-site");
    return response.status();
  };
  assert.equal(await follow(scene.url), 200);
  await scene.sees("Every receiver keeps up");
  assert.equal(await follow(`${scene.url}api/users`), 403);
  // The browser logs the refusal, and may ask for an icon for its page.
  await scene.page.close();
  scene.errors = scene.errors.filter((error) => !/api\/users|favicon\.ico/.test(error));
});
