// The lists of AMQP's exchanges, bindings and virtual hosts.

import { remove } from "../api.js";
import { confirm } from "../dialog.js";
import { h } from "../dom.js";
import { count, exchangeName } from "../format.js";
import { pagedList } from "../list.js";
import { backlogHref, currentPath, href, parameter } from "../route.js";
import { actions } from "../table.js";
import { adminButton, badge, button, code, detail, emptyState, link, muted, settingList } from "../widgets.js";
import { addBinding, addExchange, addVirtualHost } from "./amqp-forms.js";

/** @import { Binding, Column, Exchange, Query, View, VirtualHost } from "../types.js" */

/**
 * @param {string} what
 * @param {string} consequence
 * @param {string} path
 * @param {Query} query
 */
function deleteButton(what, consequence, path, query) {
  const run = () => remove(path, query).then(() => `Deleted ${what}`);
  const ask = () => confirm({ title: `Delete ${what}?`, content: consequence, verb: "Delete", run });
  return button("Delete", ask, "danger");
}

/**
 * Shows the filter that a link to the page has asked for, with a way to clear it.
 * @param {string[]} names
 */
function narrowing(...names) {
  const given = names.filter((name) => parameter(name) !== null);
  const query = Object.fromEntries(given.map((name) => [name, parameter(name)]));
  const filters = given.length > 0 && [settingList(query), link(href(currentPath()), "Show all")];
  return { query: () => query, filters };
}

/** @param {Exchange} it */
function features(it) {
  const all = [it.built_in && "built-in", it.durable ? "durable" : "transient", it.auto_delete && "auto-delete"];
  const badges = [...all, it.internal && "internal"].map((text) => text && badge(text));
  return h("span", { class: "chips" }, badges);
}

/** @type {Column<Exchange>[]} */
const EXCHANGE_COLUMNS = [
  { title: "Exchange", cell: (it) => [exchangeName(it.name), detail(`in ${it.virtual_host}`)] },
  { title: "Type", cell: (it) => it.type },
  { title: "Features", cell: features },
  { title: "Arguments", cell: (it) => settingList(it.arguments) },
  {
    title: "Bindings",
    kind: "number",
    cell: (it) => link(href("bindings", { virtual_host: it.virtual_host, source: it.name }), count(it.bindings)),
  },
];

/** @returns {View} */
export function exchangesPage() {
  const consequence = "Its bindings go with it, and publishing to it fails from then on.";
  /** @param {Exchange} exchange */
  const buttons = ({ built_in, virtual_host, name }) =>
    !built_in && deleteButton(`the exchange ${name}`, consequence, "exchanges", { virtual_host, name });
  return pagedList({
    label: "Exchanges",
    path: "exchanges",
    ...narrowing("virtual_host"),
    buttons: adminButton("Add exchange", addExchange, "primary"),
    columns: [...EXCHANGE_COLUMNS, ...actions(buttons)],
    key: (it) => JSON.stringify([it.virtual_host, it.name]),
    empty: () => emptyState("No exchanges", "Check that the virtual host exists."),
  });
}

/** @param {Binding} binding */
function destination({ destination: name, destination_type: type, virtual_host }) {
  const target =
    type === "queue"
      ? backlogHref({ kind: "amqp", name, virtual_host })
      : href("bindings", { virtual_host, source: name });
  return [link(target, name), detail(type)];
}

/** @type {Column<Binding>[]} */
const BINDING_COLUMNS = [
  { title: "From", cell: (it) => [exchangeName(it.source), detail(`in ${it.virtual_host}`)] },
  { title: "Routing key", cell: (it) => (it.routing_key ? code(it.routing_key) : muted("empty")) },
  { title: "To", cell: destination },
  { title: "Arguments", cell: (it) => settingList(it.arguments) },
];

/** @returns {View} */
export function bindingsPage() {
  const consequence = "No more messages take this route. Those that have arrived stay.";
  /** @param {Binding} it */
  const buttons = (it) =>
    deleteButton(`the binding from ${it.source} to ${it.destination}`, consequence, "bindings", { id: it.id });
  return pagedList({
    label: "Bindings",
    path: "bindings",
    ...narrowing("virtual_host", "source", "destination"),
    buttons: adminButton("Add binding", addBinding, "primary"),
    columns: [...BINDING_COLUMNS, ...actions(buttons)],
    key: (it) => it.id,
    empty: () =>
      emptyState("No bindings", "Bind a queue to an exchange, or to ", code("amq.subjects"), " for subjects."),
  });
}

/** @type {Column<VirtualHost>[]} */
const HOST_COLUMNS = [
  { title: "Virtual host", cell: (it) => code(it.name) },
  { title: "Source", cell: (it) => badge(it.source) },
  {
    title: "Exchanges",
    kind: "number",
    cell: (it) => link(href("exchanges", { virtual_host: it.name }), count(it.exchanges)),
  },
  {
    title: "Queues",
    kind: "number",
    cell: (it) => link(href("backlogs", { kind: "amqp", search: it.name }), count(it.queues)),
  },
];

/** @returns {View} */
export function virtualHostsPage() {
  const consequence = "Its connections are closed. Its exchanges and queues must have been deleted first.";
  /** @param {VirtualHost} host */
  const buttons = ({ source, name }) =>
    source === "stored" && deleteButton(`the virtual host ${name}`, consequence, "virtual-hosts", { name });
  return pagedList({
    label: "Virtual hosts",
    path: "virtual-hosts",
    buttons: adminButton("Add virtual host", addVirtualHost, "primary"),
    columns: [...HOST_COLUMNS, ...actions(buttons)],
    key: (it) => it.name,
    empty: () => emptyState("No virtual hosts", "Add one for AMQP clients to open."),
  });
}
