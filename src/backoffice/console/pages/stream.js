// One stream: its figures, its consumers, and its messages by time or subject.

import { get, remove } from "../api.js";
import { confirm } from "../dialog.js";
import { h, patch } from "../dom.js";
import { bytes, count, duration, plural } from "../format.js";
import { input, submitButton } from "../forms.js";
import { cursorList, pagedList } from "../list.js";
import { MESSAGE_COLUMNS, readButton } from "../message.js";
import { refresh } from "../poll.js";
import { go, href, parameter, remember } from "../route.js";
import { isAdministrator } from "../session.js";
import { actions } from "../table.js";
import { adminButton, badge, button, callout, code, detail, emptyState, figure, tile } from "../widgets.js";
import { describeStream, moment } from "./streams.js";

/** @import { Column, List, StoredMessage, Stream, StreamConsumer, View } from "../types.js" */

const PAGE_MESSAGES = 20;

/** @type {Column<StreamConsumer>[]} */
const CONSUMER_COLUMNS = [
  {
    title: "Consumer",
    cell: (it) => [
      it.name,
      it.durable && !it.active && badge("idle"),
      detail(it.durable && "durable", it.user, ...it.filters),
    ],
  },
  { title: "Lag", kind: "number", cell: (it) => figure(it.lag, count) },
  { title: "Unacked", kind: "number", cell: (it) => figure(it.unacknowledged, count) },
  { title: "Redelivered", kind: "number", cell: (it) => figure(it.redelivered, count, "warning") },
  { title: "At sequence", kind: "number", cell: (it) => figure(it.delivered_sequence, count) },
];

/** @type {Column<StoredMessage>[]} */
const STORED_COLUMNS = [
  { title: "Sequence", cell: (it) => [count(it.sequence), detail(moment(it.at))] },
  ...MESSAGE_COLUMNS,
];

/** @param {string} name */
const pathOf = (name) => `streams/${encodeURIComponent(name)}`;

/** @param {Stream} stream */
function purge({ name, messages }) {
  confirm({
    title: `Purge ${name}?`,
    content: `All its history is deleted for good: ${plural(messages, "message")} just now.`,
    verb: "Purge messages",
    run: async () => `Purged ${plural((await remove(`${pathOf(name)}/messages`)).removed, "message")}`,
  });
}

/** @param {Stream} stream */
function deleteStream({ name, messages, consumers }) {
  confirm({
    title: `Delete ${name}?`,
    content: `It is deleted for good, with ${plural(messages, "message")} and ${plural(consumers, "consumer")}.`,
    verb: "Delete stream",
    async run() {
      await remove(pathOf(name));
      go(href("streams"));
      return `Deleted ${name}`;
    },
  });
}

/**
 * @param {string} stream
 * @param {StreamConsumer} consumer
 */
function deleteConsumer(stream, { name }) {
  confirm({
    title: `Delete ${name}?`,
    content: "Its place in the stream is lost.",
    verb: "Delete consumer",
    run: () => remove(`${pathOf(stream)}/consumers/${encodeURIComponent(name)}`).then(() => `Deleted ${name}`),
  });
}

/** @param {Stream} it */
function summary(it) {
  const { max_msgs: most, max_bytes: largest, max_age: age } = it.config;
  const buttons = [
    adminButton("Purge", () => purge(it), "danger"),
    adminButton("Delete", () => deleteStream(it), "danger"),
  ];
  const title = h("div", {}, h("h1", {}, it.name), describeStream(it));
  const span = it.first_at !== null && it.last_at !== null && (it.last_at - it.first_at) / 1000;
  const tiles = [
    tile(
      "Messages",
      figure(it.messages, count),
      most > 0 ? `limit ${count(most)}` : `on ${plural(it.subjects, "subject")}`,
    ),
    tile("Size", figure(it.bytes, bytes), largest > 0 ? `limit ${bytes(largest)}` : "no limit"),
    tile("History", figure(span || 0, duration), age > 0 ? `limit ${duration(age / 1e9)}` : "no limit"),
    tile("Last sequence", figure(it.last_sequence, count), moment(it.last_at)),
    tile("Consumers", figure(it.consumers, count)),
    tile("Largest lag", figure(it.lag, count)),
  ];
  return [
    h("div", { class: "heading", "data-key": "heading" }, title, h("div", { class: "buttons" }, buttons)),
    h("div", { class: "tiles", "data-key": "tiles" }, tiles),
    it.gap &&
      callout("warning", `There was no room for ${plural(it.gap.messages, "message")}`, [
        `The latest gap is after sequence number ${count(it.gap.after_sequence)}, from `,
        moment(it.gap.at),
        ". Free some space, or give the stream limits that fit the disk.",
      ]),
    it.damage.length > 0 &&
      callout("critical", `Readers stop at ${plural(it.damage.length, "damaged file")}`, [
        it.damage.join("; "),
        ". Restore from a backup, or stop the broker and run corecast repair.",
      ]),
  ];
}

/** @param {string} name */
function consumerList(name) {
  return pagedList({
    label: "Consumers",
    path: `${pathOf(name)}/consumers`,
    columns: [
      ...CONSUMER_COLUMNS,
      ...actions((/** @type {StreamConsumer} */ it) => button("Delete", () => deleteConsumer(name, it), "danger")),
    ],
    key: (it) => it.name,
    empty: () => emptyState("No consumers", "Read it with ", code("corecast sub PATTERN --since 10m"), "."),
  });
}

/**
 * Messages may have to come from the disk, so they are read only when the user asks, or while none is shown.
 * @param {string} name
 */
function messageList(name) {
  const pattern = input({ "aria-label": "Pattern", placeholder: "Every subject", value: parameter("pattern") });
  const since = input({ type: "datetime-local", step: 1, "aria-label": "Since", value: parameter("since") });
  const chosen = () => ({ pattern: pattern.value.trim() || null, since: since.value || null });
  let query = chosen();
  let isEmpty = true;
  const list = cursorList({
    label: "Messages",
    async read(after) {
      const time = query.since && new Date(query.since).toISOString();
      const page = await get(`${pathOf(name)}/messages`, { ...query, since: time, after, limit: PAGE_MESSAGES });
      isEmpty = page.items.length === 0;
      return page;
    },
    columns: [...STORED_COLUMNS, ...actions(readButton)],
    key: (it) => String(it.sequence),
    empty: () => emptyState("No messages", "The stream has none on those subjects from that time on."),
  });
  const bar = h("form", { class: "toolbar" }, h("h2", {}, "Messages"), pattern, since, submitButton("Show"));
  bar.onsubmit = (event) => {
    event.preventDefault();
    remember((query = chosen()));
    list.rewind();
    refresh();
  };
  return {
    content: h("section", { class: "card" }, bar, list.content),
    /**
     * @param {boolean} afresh
     * @param {number} messages
     */
    async update(afresh, messages) {
      const showsAll = !query.pattern && !query.since;
      if (afresh || (showsAll && isEmpty !== (messages === 0))) await list.refresh(true);
    },
  };
}

/** @returns {View} */
export function streamPage() {
  const name = parameter("name") ?? "";
  const top = h("div", { class: "stack" });
  const consumers = consumerList(name);
  const messages = isAdministrator() ? messageList(name) : undefined;
  const lists = h("div", { class: "stack" }, consumers.content, messages?.content);

  /** @param {boolean} afresh */
  async function update(afresh) {
    // A search finds nothing for a stream that has gone, where asking for it by name would be an error.
    /** @type {List<Stream>} */
    const { items } = await get("streams", { search: name, limit: 1000 });
    const stream = items.find((it) => it.name === name);
    if (!stream) {
      lists.remove();
      return patch(top, h("h1", {}, name), callout("notice", "There is no such stream", "It may have been deleted."));
    }
    patch(top, summary(stream));
    const isNew = !lists.isConnected;
    if (isNew) top.after(lists);
    await Promise.all([consumers.refresh(afresh), messages?.update(afresh || isNew, stream.messages)]);
  }

  return { content: top, refresh: update };
}
