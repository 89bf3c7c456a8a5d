// One backlog: its figures, and its waiting messages.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { bytes, count, rate } from "../format.js";
import { cursorList } from "../list.js";
import { MESSAGE_COLUMNS, readButton } from "../message.js";
import { refresh } from "../poll.js";
import { href, parameter } from "../route.js";
import { isAdministrator } from "../session.js";
import { actions } from "../table.js";
import { adminButton, button, callout, emptyState, figure, link, muted, tile } from "../widgets.js";
import { deleteBacklog, messagesPath, purge, removeMessage, sendBack } from "./backlog-actions.js";
import { describeBacklog, fullness, oldestAge } from "./backlogs.js";

/** @import { Backlog, Column, List, View, WaitingMessage } from "../types.js" */

const PAGE_MESSAGES = 20;

/** @type {Column<WaitingMessage>[]} */
const COLUMNS = [
  ...MESSAGE_COLUMNS,
  { title: "Deliveries", kind: "number", cell: (it) => figure(it.deliveries, count) },
];

/** Gives a function that looks up the backlog that the address names now. */
function finder() {
  const [kind, name, user, host] = ["kind", "name", "user", "virtual_host"].map(parameter);
  return async () => {
    /** @type {List<Backlog>} */
    const { items } = await get("backlogs", { kind, name: name ?? "", limit: 1000 });
    return items.find((it) => (it.user ?? null) === user && (it.virtual_host ?? null) === host);
  };
}

/** @param {Backlog} it */
function tiles(it) {
  const limits = [it.max_messages && count(it.max_messages), it.max_bytes && bytes(it.max_bytes)];
  const limit = limits.filter(Boolean).join(" or ");
  const scope = it.kind === "durable" ? " on each shard" : "";
  const lag = it.in_rate > it.out_rate && "less than comes in";
  return [
    tile("Waiting", figure(it.waiting, count), limit ? `limit ${limit}${scope}` : "no limit", fullness(it)),
    tile("Size", figure(it.waiting_bytes, bytes), it.leaving > 0 && `${count(it.leaving)} more on their way out`),
    tile("Oldest", oldestAge(it)),
    tile("Consumers", figure(it.consumers, count), `${count(it.unacknowledged)} unacknowledged`),
    tile("In", figure(it.in_rate, rate)),
    tile("Out", figure(it.out_rate, rate), lag),
  ];
}

/** @param {Backlog} it */
function summary(it) {
  const bindings = href("bindings", { virtual_host: it.virtual_host, destination: it.name });
  const buttons = h(
    "div",
    { class: "buttons" },
    it.kind === "amqp" && link(bindings, "Bindings"),
    adminButton("Purge", () => purge(it), "danger"),
    adminButton("Delete", () => deleteBacklog(it), "danger"),
  );
  const title = h("div", {}, h("h1", {}, it.name), describeBacklog(it));
  const advice = "Start its consumer. If none is coming back, delete it, so that it stops taking up the disk.";
  return [
    h("div", { class: "heading", "data-key": "heading" }, title, buttons),
    h("div", { class: "tiles", "data-key": "tiles" }, tiles(it)),
    it.waiting > 0 && it.consumers === 0 && callout("warning", "Nobody is reading this backlog", advice),
  ];
}

/**
 * Messages may have to come from the disk, so they are read only when the user asks, or while none is shown.
 * @param {Backlog} backlog
 */
function messageList(backlog) {
  /** @type {WaitingMessage[]} */
  let shown = [];
  /** @param {WaitingMessage} message */
  const buttons = (message) => [
    readButton(message),
    message.returns_to && button("Send back", () => sendBack(backlog, message)),
    button("Remove", () => removeMessage(backlog, message), "danger"),
  ];
  const list = cursorList({
    label: "Waiting messages",
    async read(after) {
      const page = await get(messagesPath(backlog), { after, limit: PAGE_MESSAGES });
      shown = page.items;
      return page;
    },
    columns: [...COLUMNS, ...actions(buttons)],
    key: (it) => it.id,
    empty: () => emptyState("No messages wait", "Those that are with a consumer are not listed."),
  });
  const tools = h("div", { class: "buttons" });
  const title = [h("h2", {}, "Waiting messages"), muted("Oldest first. Reading takes none.")];
  return {
    id: backlog.id,
    element: h("section", { class: "card" }, h("div", { class: "toolbar" }, title, tools), list.content),
    /**
     * @param {boolean} afresh
     * @param {number} waiting
     */
    async update(afresh, waiting) {
      if (afresh || (shown.length === 0) !== (waiting === 0)) await list.refresh(true);
      const sendAll = shown.some((it) => it.returns_to) && button("Send all back", () => sendBack(backlog));
      const reload = button("Reload", () => refresh());
      patch(tools, sendAll, reload);
    },
  };
}

/** @returns {View} */
export function backlogPage() {
  const find = finder();
  const name = parameter("name");
  const absence =
    parameter("kind") === "queue"
      ? callout("notice", "This queue is empty", "It appears here again with its next message.")
      : callout("notice", "There is no such backlog", "It may have been deleted.");
  const top = h("div", { class: "stack" });
  /** @type {ReturnType<typeof messageList> | undefined} */
  let messages;

  /** @param {boolean} afresh */
  async function update(afresh) {
    const backlog = await find();
    patch(top, backlog ? summary(backlog) : [h("h1", {}, name), absence.cloneNode(true)]);
    const isAnother = backlog?.id !== messages?.id;
    if (isAnother && isAdministrator()) {
      messages?.element.remove();
      messages = backlog && messageList(backlog);
      if (messages) top.after(messages.element);
    }
    if (backlog) await messages?.update(afresh || isAnother, backlog.waiting);
  }

  return { content: top, refresh: update };
}
