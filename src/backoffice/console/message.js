// Shows a message, as a row of a table and in full. Fetching messages is left to the pages.

import { inform } from "./dialog.js";
import { h } from "./dom.js";
import { bytes, count, exchangeName, hexDump, moment } from "./format.js";
import { input, select } from "./forms.js";
import { parameter, remember } from "./route.js";
import { badge, button, code, detail, facts, muted } from "./widgets.js";

/** @import { Child, Column, Message } from "./types.js" */

const PREVIEW_CHARACTERS = 160;

/** @param {Message} message */
export const addressOf = (message) => message.subject ?? message.channel ?? message.routing_key ?? "";

/** @param {Message} message */
function preview({ payload, payload_hex: hex }) {
  if (hex) return [badge("hex"), " ", code(hex.slice(0, PREVIEW_CHARACTERS).replace(/../g, "$& "))];
  return payload ? code(payload.slice(0, PREVIEW_CHARACTERS).replace(/[\r\n\t]+/g, " ")) : muted("empty");
}

/** @type {Column<Message>[]} */
export const MESSAGE_COLUMNS = [
  {
    title: "Address",
    cell: (it) => [
      code(addressOf(it)),
      detail(
        it.exchange != null && `exchange ${exchangeName(it.exchange)}`,
        it.virtual_host && `in ${it.virtual_host}`,
        it.returns_to && `from ${it.returns_to}`,
      ),
    ],
  },
  { title: "Payload", kind: "wide", cell: (it) => h("div", { class: "preview" }, preview(it)) },
  { title: "Size", kind: "number", cell: (it) => bytes(it.size) },
];

/** @param {Message} message */
function inFull(message) {
  const { payload, payload_hex: hex, headers } = message;
  const text = hex ? hexDump(hex) : payload?.replaceAll("\r\n", "\n");
  return [
    facts([
      ["Subject", message.subject],
      ["Sequence", message.sequence?.toString()],
      ["Channel", message.channel],
      ["Virtual host", message.virtual_host],
      ["Exchange", message.exchange == null ? null : exchangeName(message.exchange)],
      ["Routing key", message.routing_key],
      ["Reply to", message.reply],
      ["Publisher", message.publisher],
      ["Scheduled by", message.scheduled_by],
      ["Schedule ID", message.schedule_id],
      ["Due", message.due_at == null ? null : moment(message.due_at)],
      ["Priority", count(message.priority)],
      ["Persistent", message.persistent ? "yes" : "no"],
      ["Deliveries", message.deliveries?.toString()],
    ]),
    headers.length > 0 && [h("h3", {}, "Headers"), facts(headers)],
    h("h3", {}, `Payload, ${bytes(message.size)}`, message.truncated && muted(" (only its start is shown)")),
    text && h("pre", { class: hex && "hex", tabindex: 0 }, text),
  ];
}

/** @param {Message} message */
export const readButton = (message) => button("Read", () => inform("Message", inFull(message)));

/**
 * A toolbar that chooses a subject pattern or a channel set, and keeps it in the address.
 * @param {Child} buttons
 * @param {() => void} submit
 */
export function patternBar(buttons, submit) {
  const kind = select({ false: "Subjects", true: "Channels" }, parameter("channel"));
  const pattern = input({ required: true, "aria-label": "Pattern", value: parameter("pattern") ?? "*" });
  const read = () => ({ pattern: pattern.value.trim(), channel: kind.value === "true" });
  kind.ariaLabel = "Kind of address";
  const bar = { element: h("form", { class: "toolbar" }, kind, pattern, buttons), chosen: read() };
  bar.element.onsubmit = (event) => {
    event.preventDefault();
    bar.chosen = read();
    remember(bar.chosen);
    submit();
  };
  return bar;
}
