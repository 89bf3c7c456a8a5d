// The forms that add to AMQP's topology.

import { send } from "../api.js";
import { edit } from "../dialog.js";
import { checkbox, field, fieldRow, input, select, textArea } from "../forms.js";
import { parameter } from "../route.js";

/** @import { Child } from "../types.js" */

/** @param {string} text */
function parseArguments(text) {
  try {
    return JSON.parse(text.trim() || "{}");
  } catch {
    throw new Error('the arguments are not JSON; write them as {"name": "value"}');
  }
}

/**
 * A form for something that is in a virtual host, and has arguments.
 * @param {"exchange" | "queue" | "binding"} noun
 * @param {string} example of its arguments
 * @param {Child} fields
 * @param {() => object} read
 */
function declare(noun, example, fields, read) {
  const host = input({ required: true, value: parameter("virtual_host") ?? "/" });
  const extras = textArea({ placeholder: example });
  edit({
    title: `Add ${noun}`,
    content: [fields, field("Virtual host", host), field("Arguments", extras, "A JSON object, or nothing.")],
    verb: `Add ${noun}`,
    async run() {
      await send("POST", `${noun}s`, { virtual_host: host.value, arguments: parseArguments(extras.value), ...read() });
      return `Added the ${noun}`;
    },
  });
}

export function addExchange() {
  const name = input({ required: true });
  const type = select({
    direct: "direct",
    fanout: "fanout",
    topic: "topic",
    headers: "headers",
    "x-consistent-hash": "x-consistent-hash",
    "x-delayed-message": "x-delayed-message",
  });
  const [durable, autoDelete, internal] = [checkbox(true), checkbox(), checkbox()];
  const fields = [
    fieldRow(field("Name", name), field("Type", type)),
    fieldRow(
      field("Durable", durable, "Survives a restart."),
      field("Auto-delete", autoDelete, "Goes with its last binding."),
      field("Internal", internal, "Clients cannot publish to it."),
    ),
  ];
  declare("exchange", '{"alternate-exchange": "unrouted"}', fields, () => ({
    name: name.value,
    type: type.value,
    durable: durable.checked,
    auto_delete: autoDelete.checked,
    internal: internal.checked,
  }));
}

export function addQueue() {
  const [name, durable] = [input({ required: true }), checkbox(true)];
  const fields = [field("Name", name), field("Durable", durable, "Survives a restart.")];
  declare("queue", '{"x-max-length": 1000}', fields, () => ({ name: name.value, durable: durable.checked }));
}

export function addBinding() {
  const source = input({ required: true, value: parameter("source") });
  const destination = input({ required: true, value: parameter("destination") });
  const type = select({ queue: "Queue", exchange: "Exchange" });
  const key = input();
  const fields = [
    fieldRow(field("From exchange", source), field("Routing key", key)),
    fieldRow(field("Destination", destination), field("Kind", type)),
  ];
  declare("binding", '{"x-match": "all", "region": "eu"}', fields, () => ({
    source: source.value,
    destination: destination.value,
    destination_type: type.value,
    routing_key: key.value,
  }));
}

export function addVirtualHost() {
  const name = input({ required: true });
  edit({
    title: "Add virtual host",
    content: field("Name", name, "A user may open it once it has patterns for it."),
    verb: "Add virtual host",
    run: () => send("POST", "virtual-hosts", { name: name.value }).then(() => `Added the virtual host ${name.value}`),
  });
}
