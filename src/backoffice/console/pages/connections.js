// The lists of open and of closed connections.

import { remove } from "../api.js";
import { confirm } from "../dialog.js";
import { bytes, clock, count, day, duration, protocolName, rate, sentence } from "../format.js";
import { filter, pagedList } from "../list.js";
import { connectionHref, parameter } from "../route.js";
import { actions } from "../table.js";
import { adminButton, badge, code, detail, emptyState, figure, link, muted } from "../widgets.js";

/** @import { ClosedConnection, Column, Connection, View } from "../types.js" */

/** A receiver is slow once its oldest message has waited this long. Before that, it is only busy. */
const BEHIND_SECONDS = 1;

/** @param {{id: string, name: string | null}} connection */
export const connectionName = ({ id, name }) => name || `connection ${id}`;

/** @param {Connection} connection */
export const isBehind = (connection) => connection.outbox_age_seconds >= BEHIND_SECONDS;

/** @satisfies {Record<string, Column<Connection>>} */
export const CONNECTION_COLUMNS = {
  client: {
    title: "Client",
    sort: "name",
    cell: (it) => [
      link(connectionHref(it.id), connectionName(it)),
      it.blocked && badge("blocked", "warning"),
      detail(it.user, it.address),
    ],
  },
  id: { title: "ID", sort: "id", cell: (it) => [it.id, detail(protocolName(it.protocol))] },
  behind: {
    title: "Behind by",
    kind: "number",
    sort: "slowest",
    cell: (it) =>
      it.outbox_bytes ? figure(it.outbox_age_seconds, duration, isBehind(it) ? "warning" : "plain") : muted("–"),
  },
  outbox: { title: "Outbox", kind: "number", cell: (it) => figure(it.outbox_bytes, bytes) },
  missed: { title: "Missed", kind: "number", sort: "missed", cell: (it) => figure(it.missed, count, "critical") },
  unacknowledged: {
    title: "Unacked",
    kind: "number",
    sort: "unacknowledged",
    cell: (it) => figure(it.unacknowledged, count),
  },
  subscriptions: {
    title: "Subscriptions",
    kind: "number",
    sort: "subscriptions",
    cell: (it) => figure(it.subscriptions, count),
  },
  publishing: { title: "Publishing", kind: "number", sort: "publishing", cell: (it) => figure(it.publish_rate, rate) },
};

/** @type {Column<ClosedConnection>[]} */
const CLOSED_COLUMNS = [
  { title: "Client", cell: (it) => [connectionName(it), detail(it.user, it.address)] },
  { title: "ID", cell: (it) => [it.id, detail(protocolName(it.protocol))] },
  { title: "Closed by", cell: (it) => badge(it.by, it.by === "broker" ? "warning" : "plain") },
  { title: "Reason", kind: "wide", cell: (it) => [sentence(it.text), it.by === "broker" && detail(it.reason)] },
  { title: "Missed", kind: "number", cell: (it) => figure(it.missed, count, "critical") },
  { title: "When", kind: "number", cell: (it) => [clock(it.closed_at), detail(day(it.closed_at))] },
];

/**
 * @param {Connection} connection
 * @param {() => void} [afterwards]
 */
export function closeButton(connection, afterwards) {
  const { id, user, address } = connection;
  const question = {
    title: `Close ${connectionName(connection)}?`,
    content: [
      `This is connection ${id}, of ${user} at ${address}. What waits in its outbox is lost, and what it has not `,
      "acknowledged returns to its backlogs. The client may connect again; to keep it out, disable its user.",
    ],
    verb: "Close connection",
    async run() {
      await remove(`connections/${encodeURIComponent(id)}`);
      afterwards?.();
      return `Closed ${connectionName(connection)}`;
    },
  };
  return adminButton("Close", () => confirm(question), "danger");
}

/** @returns {View} */
export function connectionsPage() {
  return pagedList({
    label: "Connections",
    path: "connections",
    sort: "slowest",
    columns: [...Object.values(CONNECTION_COLUMNS), ...actions(closeButton)],
    key: (it) => it.id,
    empty: () => emptyState("No client is connected", "Connect one with ", code("corecast sub '*'"), "."),
  });
}

/** @returns {View} */
export function closedConnectionsPage() {
  return pagedList({
    label: "Closed connections",
    path: "closed-connections",
    query: () => ({ by: parameter("by") }),
    filters: filter("Closed by", "by", {
      "": "Closed by either side",
      broker: "By the broker",
      client: "By the client",
    }),
    columns: CLOSED_COLUMNS,
    key: (it) => it.id,
    empty: () => emptyState("None has closed lately", "Come here to learn why a client was cut off."),
  });
}
