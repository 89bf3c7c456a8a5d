// The page that lists the subscriptions and AMQP consumers.

import { count } from "../format.js";
import { pagedList } from "../list.js";
import { backlogHref, connectionHref } from "../route.js";
import { code, detail, emptyState, figure, link, muted } from "../widgets.js";
import { connectionName } from "./connections.js";

/** @import { Column, Subscription, View } from "../types.js" */

/** @param {Subscription} subscription */
function durableLink({ durable: name, user }) {
  return name === null ? muted("–") : link(backlogHref({ kind: "durable", name, user }), name);
}

/** @type {Column<Subscription>[]} */
const COLUMNS = [
  { title: "Listens to", cell: (it) => [code(it.filter), detail(it.kind === "queue" ? "AMQP queue" : it.kind)] },
  {
    title: "Client",
    cell: ({ connection: id, name, user }) => [link(connectionHref(id), connectionName({ id, name })), detail(user)],
  },
  { title: "Group", cell: (it) => it.group ?? muted("–") },
  { title: "Durable", cell: durableLink },
  { title: "Delivered", kind: "number", cell: (it) => figure(it.delivered, count) },
  { title: "Unacked", kind: "number", cell: (it) => figure(it.unacknowledged, count) },
];

/** @param {string} [connection] the ID of the only one to show */
export function subscriptionList(connection) {
  const advice = connection ? "This client only publishes." : ["Make one with ", code("corecast sub '*'"), "."];
  return pagedList({
    label: "Subscriptions",
    path: "subscriptions",
    query: () => ({ connection }),
    columns: COLUMNS.filter(({ title }) => !connection || title !== "Client"),
    key: (it) => JSON.stringify([it.connection, it.kind, it.filter, it.group, it.durable]),
    empty: () => emptyState("No subscriptions", advice),
  });
}

/** @returns {View} */
export const subscriptionsPage = () => subscriptionList();
