// The form for a policy. It offers only the keys that the chosen kind of scope takes.

import { send, withQuery } from "../api.js";
import { edit } from "../dialog.js";
import { field, fieldGroup, fieldRow, input, select, textArea } from "../forms.js";

/** @import { Policy, PolicyKeys } from "../types.js" */
/**
 * @typedef {object} Key
 * @property {string} name
 * @property {string} label
 * @property {"flag" | "number" | "rank" | "size" | "text" | "overflow" | "list"} type
 * @property {string[]} scopes the kinds that take it
 * @property {string} [hint]
 */

const KINDS = { subjects: "Subjects", channels: "Channels", queues: "AMQP queues", exchanges: "AMQP exchanges" };
/** @type {Record<string, string>} */
const EXAMPLES = { subjects: "orders.*.eu", channels: "abcd,0x61-0x66", queues: "^orders\\.", exchanges: "^events$" };
const ALL = ["subjects", "channels", "queues"];
export const AMQP = ["queues", "exchanges"];
const QUEUE_TYPES = { "": "Any", classic: "Classic", quorum: "Quorum", stream: "Stream" };
const ADDRESSES = ["subjects", "channels"];
const KEPT = ["subjects", "queues"];

/** @type {Record<string, Key[]>} */
const GROUPS = {
  "Defaults for messages": [
    { name: "queue", label: "Queue", type: "flag", scopes: ["subjects"] },
    { name: "persistent", label: "Persistent", type: "flag", scopes: KEPT },
    { name: "latest", label: "Latest", type: "flag", scopes: ADDRESSES },
    { name: "last_values", label: "Send last values", type: "flag", scopes: ADDRESSES },
    { name: "qos", label: "QoS", type: "number", scopes: ADDRESSES, hint: "0 to 9. Below 9 may be shed." },
    { name: "priority", label: "Priority", type: "number", scopes: ALL, hint: "0 to 9" },
    { name: "ttl", label: "Time to live", type: "text", scopes: ALL, hint: "Such as 30s" },
  ],
  "Rules for backlogs": [
    { name: "max_messages", label: "Most messages", type: "number", scopes: KEPT, hint: "On each shard" },
    { name: "max_bytes", label: "Most bytes", type: "size", scopes: KEPT, hint: "Such as 10 GiB" },
    { name: "overflow", label: "When full", type: "overflow", scopes: KEPT },
    { name: "max_deliveries", label: "Most deliveries", type: "number", scopes: KEPT },
    { name: "ack_timeout", label: "Ack timeout", type: "text", scopes: KEPT, hint: "Such as 5m" },
    {
      name: "retry_delays",
      label: "Retry delays",
      type: "list",
      scopes: KEPT,
      hint: "One on each line, such as 10s. The last repeats.",
    },
    { name: "order_header", label: "Order by header", type: "text", scopes: KEPT, hint: "Its value is the order key." },
    {
      name: "order_word",
      label: "Order by word",
      type: "number",
      scopes: ["subjects"],
      hint: "Of the subject, from 1. For durables and streams.",
    },
    { name: "auto_ack", label: "Auto ack", type: "flag", scopes: ["subjects"], hint: "Yes gives NATS clients jobs." },
    { name: "dead_letter", label: "Dead letters go to", type: "text", scopes: KEPT, hint: "A subject, or an exchange" },
  ],
  AMQP: [
    { name: "rank", label: "Rank", type: "rank", scopes: AMQP, hint: "Of those with one, only the highest applies." },
    { name: "dead_letter_key", label: "Dead letters' routing key", type: "text", scopes: ["queues"] },
    { name: "dead_letter_refused", label: "Refused are dead letters", type: "flag", scopes: ["queues"] },
    { name: "expires", label: "Delete when unused for", type: "text", scopes: ["queues"], hint: "Such as 1d" },
    { name: "max_age", label: "Stream queues keep for", type: "text", scopes: ["queues"], hint: "Such as 7d" },
    { name: "alternate_exchange", label: "Alternate exchange", type: "text", scopes: ["exchanges"] },
  ],
  "What may be published": [
    { name: "disabled", label: "Disabled", type: "flag", scopes: ADDRESSES, hint: "Yes refuses every publish." },
    {
      name: "declared",
      label: "Declared addresses",
      type: "list",
      scopes: ADDRESSES,
      hint: "One on each line. All others are refused.",
    },
  ],
};

/** @param {PolicyKeys} policy */
export const scopeKind = (policy) => Object.keys(KINDS).find((kind) => kind in policy) ?? "subjects";

/**
 * Returns a policy's settings, which are the keys that do not say what it applies to.
 * @param {PolicyKeys} policy
 */
export function settingsOf(policy) {
  return Object.fromEntries(Object.entries(policy).filter(([name]) => !(name in KINDS) && name !== "virtual_host"));
}

/** @param {Key["type"]} type */
function controlFor(type) {
  if (type === "flag") return select({ "": "Not set", true: "Yes", false: "No" });
  if (type === "overflow") return select({ "": "Not set", refuse: "Refuse", "drop-oldest": "Drop the oldest" });
  if (type === "list") return textArea({ rows: 2 });
  if (type === "rank") return input({ type: "number", step: "any" });
  return input(type === "number" ? { type: "number", min: 0 } : {});
}

/**
 * @param {Key["type"]} type
 * @param {string} text not empty
 */
function parse(type, text) {
  if (type === "flag") return text === "true";
  if (type === "list") return text.split(/\s*\n\s*/);
  return type === "number" || type === "rank" || (type === "size" && /^\d+$/.test(text)) ? Number(text) : text;
}

/**
 * @param {Key} key
 * @param {PolicyKeys[string] | undefined} old
 */
function keyEditor(key, old) {
  const control = controlFor(key.type);
  const oldText = Array.isArray(old) ? old.join("\n") : String(old ?? "");
  control.value = oldText;
  /** Returns a field's new value: undefined if it is unchanged, and null if it has been emptied. */
  const change = () => {
    const text = control.value.trim();
    if (text === oldText.trim()) return undefined;
    return text ? parse(key.type, text) : null;
  };
  return { key, change, element: field(key.label, control, key.hint) };
}

/** @param {Policy} [existing] */
export function editPolicy(existing) {
  const old = existing?.policy ?? {};
  const kind = select(KINDS, scopeKind(old));
  const pattern = input({ required: true, value: old[kind.value]?.toString() });
  const host = input({ placeholder: "every one", value: old.virtual_host?.toString() });
  const hostField = field("Virtual host", host);
  const queueType = select(QUEUE_TYPES, old.queue_type?.toString());
  const typeField = field("Queue type", queueType);
  // The scope of an existing policy cannot be edited, since another scope would be another policy.
  kind.disabled = pattern.disabled = host.disabled = queueType.disabled = Boolean(existing);
  const groups = Object.entries(GROUPS).map(([legend, keys]) => {
    const editors = keys.map((key) => keyEditor(key, old[key.name]));
    return { editors, element: fieldGroup(legend, fieldRow(editors.map((it) => it.element))) };
  });

  function offerKeys() {
    pattern.placeholder = EXAMPLES[kind.value];
    hostField.hidden = !AMQP.includes(kind.value);
    typeField.hidden = kind.value !== "queues";
    for (const group of groups) {
      for (const { key, element } of group.editors) element.hidden = !key.scopes.includes(kind.value);
      group.element.hidden = group.editors.every(({ element }) => element.hidden);
    }
  }
  kind.onchange = offerKeys;
  offerKeys();

  async function run() {
    const offered = groups.flatMap((group) => group.editors).filter(({ element }) => !element.hidden);
    const changes = offered.map(({ key, change }) => [key.name, change()]);
    const scope = {
      [kind.value]: pattern.value,
      virtual_host: (!hostField.hidden && host.value) || undefined,
      queue_type: (!typeField.hidden && queueType.value) || undefined,
    };
    // Sending only what was edited keeps the keys that this form lacks, and those that have changed since it opened.
    const saved = await (existing
      ? send("PATCH", withQuery("policies", { id: existing.id }), Object.fromEntries(changes))
      : send("PUT", "policies", { ...scope, ...Object.fromEntries(changes.filter(([, value]) => value !== null)) }));
    return `Saved the policy for ${saved.scope}`;
  }

  const hint = !existing && "Replaces any stored policy for the same.";
  const scopeRow = fieldRow(field("Applies to", kind), field("Pattern", pattern, hint), hostField, typeField);
  const content = [scopeRow, groups.map((group) => group.element)];
  edit({ title: existing ? "Edit policy" : "Add policy", content, verb: "Save policy", run });
}
