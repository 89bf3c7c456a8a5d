// One connection: how far behind it is, and what it subscribes to.

import { get, Refused } from "../api.js";
import { h, patch } from "../dom.js";
import { bytes, clock, count, day, duration, protocolName, rate, shardName } from "../format.js";
import { go, href, parameter } from "../route.js";
import { callout, detail, figure, tile } from "../widgets.js";
import { closeButton, connectionName, isBehind } from "./connections.js";
import { subscriptionList } from "./subscriptions.js";

/** @import { Connection, View } from "../types.js" */

/** @param {Connection} it */
function summary(it) {
  const about = detail(
    `ID ${it.id}`,
    `user ${it.user}`,
    it.address,
    protocolName(it.protocol),
    `shard ${shardName(it)}`,
    `since ${day(it.connected_at)}, ${clock(it.connected_at)}`,
  );
  const close = closeButton(it, () => go(href("connections")));
  const advice = "It slows nobody else. Fix the client or its link, or close it to free its outbox.";
  const blocked = "Its publishes wait until the disk or the shards have caught up.";
  const age = figure(it.outbox_age_seconds, duration, isBehind(it) ? "warning" : "plain");
  return [
    h("div", { class: "heading", "data-key": "heading" }, h("div", {}, h("h1", {}, connectionName(it)), about), close),
    h(
      "div",
      { class: "tiles", "data-key": "tiles" },
      tile("Behind by", age, "its oldest message"),
      tile("Outbox", figure(it.outbox_bytes, bytes), "waiting to be sent"),
      tile("Missed", figure(it.missed, count, "critical"), `and ${count(it.replaced)} replaced`),
      tile("Unacknowledged", figure(it.unacknowledged, count), "from backlogs"),
      tile("Received", figure(it.messages_out, count), "since it connected"),
      tile("Publishing", figure(it.publish_rate, rate), `${count(it.messages_in)} in all`),
    ),
    isBehind(it) && callout("warning", "This client reads more slowly than its messages come", advice),
    it.blocked && callout("warning", "The broker is not reading from this client just now", blocked),
  ];
}

/** @returns {View} */
export function connectionPage() {
  const id = parameter("id") ?? "";
  const top = h("div", { class: "stack" });
  const subscriptions = subscriptionList(id);
  const below = h("div", { class: "stack" }, h("h2", {}, "Subscriptions"), subscriptions.content);

  /** @param {boolean} afresh */
  async function refresh(afresh) {
    // An ID is never used again, so a connection that has gone will not come back.
    if (below.hidden) return;
    try {
      patch(top, summary(await get(`connections/${encodeURIComponent(id)}`)));
      await subscriptions.refresh(afresh);
    } catch (error) {
      if (!(error instanceof Refused && error.status === 404)) throw error;
      const why = h("a", { class: "button", href: href("connections/closed", { search: id }) }, "See why it closed");
      patch(top, h("h1", {}, `Connection ${id}`), callout("notice", "This connection is not open", null, why));
      below.hidden = true;
    }
  }

  return { content: [top, below], refresh };
}
