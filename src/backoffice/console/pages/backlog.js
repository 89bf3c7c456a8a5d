// One backlog: its figures, and its waiting messages.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { bytes, count, moment, rate } from "../format.js";
import { input } from "../forms.js";
import { cursorList } from "../list.js";
import { MESSAGE_COLUMNS, readButton } from "../message.js";
import { refresh } from "../poll.js";
import { href, parameter } from "../route.js";
import { isAdministrator } from "../session.js";
import { actions } from "../table.js";
import { adminButton, button, callout, code, detail, emptyState, figure, link, muted, tile } from "../widgets.js";
import { deleteBacklog, messagesPath, purge, removeMessage, sendBack, sendNow } from "./backlog-actions.js";
import { describeBacklog, fullness, isUnattended, oldestAge } from "./backlogs.js";

/** @import { Backlog, Column, List, View, WaitingMessage } from "../types.js" */

const PAGE_MESSAGES = 20;

/** @type {Column<WaitingMessage>[]} */
const COLUMNS = [
  ...MESSAGE_COLUMNS,
  {
    title: "Deliveries",
    kind: "number",
    cell: (it) => [figure(it.deliveries, count), it.due_at != null && detail(`again at ${moment(it.due_at)}`)],
  },
];

/** @type {Column<WaitingMessage>[]} */
const SCHEDULED_COLUMNS = [
  ...MESSAGE_COLUMNS,
  { title: "Due", kind: "number", cell: (it) => (it.due_at == null ? "now" : moment(it.due_at)) },
  { title: "Schedule ID", cell: (it) => (it.schedule_id ? code(it.schedule_id) : muted("–")) },
  { title: "User", cell: (it) => it.scheduled_by },
];

/** @type {Record<string, [string, string]>} */
const ABSENCES = {
  queue: ["This queue is empty", "It appears here again with its next message."],
  scheduled: ["No messages are scheduled", "They appear here while they wait for their time."],
};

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
function scheduledTiles(it) {
  return [
    tile("Scheduled", figure(it.waiting, count), it.leaving > 0 && `${count(it.leaving)} more are being routed`),
    tile("Size", figure(it.waiting_bytes, bytes)),
    tile("In", figure(it.in_rate, rate)),
    tile("Out", figure(it.out_rate, rate)),
  ];
}

/** @param {Backlog} it */
function tiles(it) {
  if (it.kind === "scheduled") return scheduledTiles(it);
  const limits = [it.max_messages && count(it.max_messages), it.max_bytes && bytes(it.max_bytes)];
  const limit = limits.filter(Boolean).join(" or ");
  const scope = it.kind === "durable" ? " on each shard" : "";
  const lag = it.in_rate > it.out_rate && "less than comes in";
  return [
    tile("Waiting", figure(it.waiting, count), limit ? `limit ${limit}${scope}` : "no limit", fullness(it)),
    tile("Size", figure(it.waiting_bytes, bytes), it.leaving > 0 && `${count(it.leaving)} more on their way out`),
    it.next_due_at !== null && tile("Backing off", figure(it.delayed, count), `next due ${moment(it.next_due_at)}`),
    it.behind_key > 0 && tile("Behind their key", figure(it.behind_key, count)),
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
    it.kind !== "scheduled" && adminButton("Delete", () => deleteBacklog(it), "danger"),
  );
  const title = h("div", {}, h("h1", {}, it.name), describeBacklog(it));
  const advice = "Start its consumer. If none is coming back, delete it, so that it stops taking up the disk.";
  return [
    h("div", { class: "heading", "data-key": "heading" }, title, buttons),
    h("div", { class: "tiles", "data-key": "tiles" }, tiles(it)),
    isUnattended(it) && callout("warning", "Nobody is reading this backlog", advice),
  ];
}

/**
 * Messages may have to come from the disk, so they are read only when the user asks, or while none is shown.
 * @param {Backlog} backlog
 */
function messageList(backlog) {
  /** @type {WaitingMessage[]} */
  let shown = [];
  let pattern = "";
  /** @param {WaitingMessage} message */
  const buttons = (message) => [
    readButton(message),
    message.due_at != null && button("Send now", () => sendNow(backlog, message)),
    message.returns_to && button("Send back", () => sendBack(backlog, message)),
    button("Remove", () => removeMessage(backlog, message), "danger"),
  ];
  const list = cursorList({
    label: "Waiting messages",
    async read(after) {
      const page = await get(messagesPath(backlog), { after, limit: PAGE_MESSAGES, pattern: pattern || null });
      shown = page.items;
      return page;
    },
    columns: [...(backlog.kind === "scheduled" ? SCHEDULED_COLUMNS : COLUMNS), ...actions(buttons)],
    key: (it) => it.id,
    empty: () =>
      pattern
        ? emptyState("Nothing matches on this page", "Try the next page if there is one, or another pattern.")
        : emptyState("No messages wait", "Those that are with a consumer are not listed."),
  });
  const search = input({ type: "search", placeholder: "Subject pattern", "aria-label": "Subject pattern" });
  search.onchange = () => {
    pattern = search.value.trim();
    list.rewind();
    refresh();
  };
  const hasManySubjects = backlog.kind === "scheduled" || backlog.kind === "durable";
  const tools = h("div", { class: "buttons" });
  const title = [h("h2", {}, "Waiting messages"), muted("Oldest first. Reading takes none.")];
  return {
    id: backlog.id,
    element: h(
      "section",
      { class: "card" },
      h("div", { class: "toolbar" }, title, hasManySubjects && search, tools),
      list.content,
    ),
    /**
     * @param {boolean} afresh
     * @param {number} waiting
     */
    async update(afresh, waiting) {
      if (afresh || (!pattern && (shown.length === 0) !== (waiting === 0))) await list.refresh(true);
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
  const [, words] = Object.entries(ABSENCES).find(([kind]) => kind === parameter("kind")) ?? [];
  const [headline, text] = words ?? ["There is no such backlog", "It may have been deleted."];
  const absence = callout("notice", headline, text);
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
