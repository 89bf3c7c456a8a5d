// The list of queues, durables and AMQP queues, with the scheduled messages as one more backlog.

import { bytes, count, duration, moment, rate } from "../format.js";
import { filter, pagedList } from "../list.js";
import { backlogHref, parameter } from "../route.js";
import { adminButton, badge, code, detail, emptyState, figure, link, muted } from "../widgets.js";
import { addQueue } from "./amqp-forms.js";

/** @import { Backlog, Column, View } from "../types.js" */

const KINDS = {
  "": "Every kind",
  queue: "Point-to-point queues",
  durable: "Durables",
  amqp: "AMQP queues",
  scheduled: "Scheduled messages",
};

/** @param {Backlog} backlog */
export function describeBacklog({ kind, pattern, user, virtual_host: host, durable, next_due_at: due }) {
  if (kind === "scheduled") return detail("messages to be routed later", due !== null && `next due ${moment(due)}`);
  if (kind === "durable") return detail(`durable on ${pattern}`, user);
  return kind === "amqp" ? detail(`AMQP queue in ${host}`, !durable && "transient") : detail("point-to-point queue");
}

/** @param {Backlog} backlog */
export function oldestAge({ oldest_seconds: seconds, oldest_is_before_start: isOlder }) {
  return seconds === null ? muted("–") : `${isOlder ? "≥ " : ""}${duration(seconds)}`;
}

/**
 * Says how many of the waiting messages no consumer may have yet.
 * @param {Backlog} backlog
 */
function held({ kind, delayed, behind_key: behind }) {
  if (kind === "scheduled" || delayed + behind === 0) return false;
  return detail(delayed > 0 && `${count(delayed)} backing off`, behind > 0 && `${count(behind)} behind their key`);
}

/**
 * Delayed messages are meant to wait, so they need no consumer yet.
 * @param {Backlog} backlog
 */
export const isUnattended = ({ waiting, delayed, consumers }) => waiting > delayed && consumers === 0;

/**
 * Returns how full a backlog is by the nearer of its limits, if it has any.
 * @param {Backlog} backlog
 */
export function fullness({ waiting, waiting_bytes: size, max_messages: most, max_bytes: largest }) {
  if (most === null && largest === null) return undefined;
  return Math.max(most ? waiting / most : 0, largest ? size / largest : 0);
}

/**
 * A backlog counts as full a little below its limit on bytes, since payloads seldom add up to that exactly.
 * @param {Backlog} backlog
 */
export const isFull = (backlog) => (fullness(backlog) ?? 0) >= 0.98;

/** @satisfies {Record<string, Column<Backlog>>} */
export const BACKLOG_COLUMNS = {
  name: {
    title: "Backlog",
    sort: "name",
    cell: (it) => [link(backlogHref(it), it.name), isFull(it) && badge("full", "critical"), describeBacklog(it)],
  },
  waiting: { title: "Waiting", kind: "number", sort: "waiting", cell: (it) => [figure(it.waiting, count), held(it)] },
  size: { title: "Size", kind: "number", sort: "bytes", cell: (it) => figure(it.waiting_bytes, bytes) },
  oldest: { title: "Oldest", kind: "number", sort: "oldest", cell: oldestAge },
  unacknowledged: { title: "Unacked", kind: "number", cell: (it) => figure(it.unacknowledged, count) },
  consumers: {
    title: "Consumers",
    kind: "number",
    sort: "consumers",
    cell: (it) => (isUnattended(it) ? badge("none", "warning") : figure(it.consumers, count)),
  },
  in: { title: "In", kind: "number", sort: "in_rate", cell: (it) => figure(it.in_rate, rate) },
  out: { title: "Out", kind: "number", cell: (it) => figure(it.out_rate, rate) },
};

/** @returns {View} */
export function backlogsPage() {
  return pagedList({
    label: "Backlogs",
    path: "backlogs",
    sort: "waiting",
    query: () => ({ kind: parameter("kind") }),
    filters: filter("Kind", "kind", KINDS),
    buttons: adminButton("Add AMQP queue", addQueue),
    columns: Object.values(BACKLOG_COLUMNS),
    key: (it) => it.id,
    empty: () =>
      emptyState(
        "No backlogs",
        ["Make a queue with ", code("corecast pub jobs hello --queue")],
        [", or a durable with ", code("corecast sub orders --durable billing"), "."],
      ),
  });
}
