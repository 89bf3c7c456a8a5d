// The overview page, which shows the alarms and their likely causes, and then the figures.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { byteRate, bytes, count, duration, percent, plural, rate, shardName, short } from "../format.js";
import { filter } from "../list.js";
import { backlogHref, connectionHref, href, parameter } from "../route.js";
import { isAdministrator } from "../session.js";
import { table } from "../table.js";
import { callout, card, emptyState, figure, gauge, tile } from "../widgets.js";
import { BACKLOG_COLUMNS, isFull } from "./backlogs.js";
import { CONNECTION_COLUMNS, connectionName } from "./connections.js";
import { overviewCharts, timeline } from "./overview-charts.js";

/** @import { Alarm, Backlog, Column, Connection, Overview, View } from "../types.js" */
/** @import { Point } from "./overview-charts.js" */
/** @typedef {[target: string, text: string]} Lead */
/** @typedef {{name: string, load: number, routed: number, connections: number, memory: number}} ShardRow */

const SPANS = { "": "Last 5 minutes", "15m": "Last 15 minutes" };

/** @type {Column<ShardRow>[]} */
const SHARD_COLUMNS = [
  { title: "Shard", cell: (it) => `Shard ${it.name}` },
  { title: "Load", kind: "wide", cell: (it) => h("div", { class: "load" }, percent(it.load), gauge(it.load)) },
  { title: "Routed", kind: "number", cell: (it) => figure(it.routed, rate) },
  { title: "Connections", kind: "number", cell: (it) => figure(it.connections, count) },
  { title: "Memory", kind: "number", cell: (it) => figure(it.memory, bytes) },
];

/**
 * @param {Connection | undefined} culprit
 * @param {string} sort the order in which to look for it otherwise
 * @returns {Lead}
 */
function toConnection(culprit, sort) {
  if (!culprit) return [href("connections", { sort }), "See connections"];
  return [connectionHref(culprit.id), `Inspect ${connectionName(culprit)}`];
}

/**
 * @param {Backlog | undefined} culprit
 * @returns {Lead}
 */
function toBacklog(culprit) {
  return culprit ? [backlogHref(culprit), `Inspect ${culprit.name}`] : [href("backlogs"), "See backlogs"];
}

/**
 * Returns the link for an alarm: to its likeliest cause, or else to the list that has that cause.
 * @param {Alarm} alarm
 * @param {Overview} overview
 * @returns {Lead | undefined}
 */
function lead({ kind }, { slowest, largest }) {
  switch (kind) {
    case "slow_receivers":
    case "memory":
      return toConnection(slowest[0], "slowest");
    case "dropping":
      return toConnection(
        slowest.find((it) => it.missed > 0),
        "missed",
      );
    case "backlog_unattended":
      return toBacklog(largest.find((it) => it.consumers === 0 && it.in_rate > 0));
    case "backlog_missing":
      return toBacklog(largest.find((it) => it.missed > 0));
    case "jobs_unacknowledgeable":
    case "jobs_not_asked_for":
      return toBacklog(largest.find((it) => it.kind === "queue" && it.consumers === 0));
    case "overflowing":
      return toBacklog(largest.find((it) => isFull(it) && it.in_rate > 0));
    case "refusing":
      return toBacklog(largest.find(isFull));
    case "disk_full":
    case "disk_low":
      return [href("backlogs", { sort: "bytes" }), "See the largest backlogs"];
    case "stream_gap":
      return [href("streams", { sort: "bytes" }), "See the streams"];
    case "partitions_absent":
    case "copies_missing":
    case "nodes_absent":
      return [href("cluster"), "See the cluster"];
    case "disk_behind":
      return [href("connections", { sort: "publishing" }), "See the busiest publishers"];
    case "connections":
      return [href("connections"), "See connections"];
    case "shard_busy":
      return [href("families"), "See the busiest families"];
    case "no_administrator":
      return isAdministrator() ? [href("users"), "Add an administrator"] : undefined;
  }
}

/** @param {Overview} overview */
function alarmList(overview) {
  const { alarms } = overview;
  const callouts = alarms.map((alarm) => {
    const [target, text] = lead(alarm, overview) ?? [];
    const action = target && h("a", { class: "button", href: target }, text);
    const element = callout(alarm.level, alarm.text, alarm.remedy, action);
    element.dataset.key = alarm.kind;
    return element;
  });
  return [alarms.every(({ level }) => level === "notice") && callout("good", "No alarms"), callouts];
}

/**
 * @param {Overview} overview
 * @param {Point} point
 */
function tiles({ now, limits }, point) {
  const behind = now.congested_connections;
  const memoryShare = now.memory_bytes / limits.memory_bytes;
  const diskShare = now.disk_bytes / (now.disk_bytes + now.disk_free_bytes);
  return [
    tile("Messages in", rate(point.rate((it) => it.messages_in)), byteRate(point.rate((it) => it.bytes_in))),
    tile("Messages out", rate(point.rate((it) => it.messages_out)), byteRate(point.rate((it) => it.bytes_out))),
    tile(
      "Connections",
      count(now.connections),
      behind ? figure(behind, (it) => `${count(it)} behind`, "warning") : plural(now.subscriptions, "subscription"),
    ),
    tile("Waiting", short(now.waiting), [
      `${bytes(now.waiting_bytes)} in ${plural(now.backlogs, "backlog")}`,
      now.scheduled > 0 && `, and ${short(now.scheduled)} scheduled`,
    ]),
    tile("Memory", bytes(now.memory_bytes), `of a ${bytes(limits.memory_bytes)} budget`, memoryShare),
    tile("Disk", bytes(now.disk_bytes), `${bytes(now.disk_free_bytes)} free`, diskShare),
  ];
}

/**
 * @param {Point} point
 * @returns {ShardRow[]}
 */
function shardRows({ sample, rate }) {
  return sample.shards.map((shard, index) => ({
    name: shardName({ shard: index - sample.shards.findIndex((it) => it.node === shard.node), node: shard.node }),
    load: rate((it) => it.shards[index].cpu_seconds),
    routed: rate((it) => it.shards[index].messages_routed),
    connections: shard.connections,
    memory: shard.memory_bytes,
  }));
}

/** @returns {View} */
export function overviewPage() {
  const about = h("p", { class: "about" });
  const alarms = h("section", { class: "alarms", "aria-label": "Alarms" });
  const figures = h("div", { class: "tiles" });
  const slowest = table({
    label: "Slowest receivers",
    columns: [
      CONNECTION_COLUMNS.client,
      CONNECTION_COLUMNS.behind,
      CONNECTION_COLUMNS.outbox,
      CONNECTION_COLUMNS.missed,
    ],
    key: (it) => it.id,
    empty: () => emptyState("Every receiver keeps up", "One that falls behind will be named here."),
  });
  const largest = table({
    label: "Largest backlogs",
    columns: [BACKLOG_COLUMNS.name, BACKLOG_COLUMNS.waiting, BACKLOG_COLUMNS.oldest, BACKLOG_COLUMNS.consumers],
    key: (it) => it.id,
    empty: () => emptyState("No messages wait", "A queue or a durable that fills up will be named here."),
  });
  const shards = table({ label: "Shards", columns: SHARD_COLUMNS, key: (it) => it.name, empty: () => null });
  const charts = overviewCharts();
  const extend = timeline();

  /** @param {boolean} afresh */
  async function refresh(afresh) {
    /** @type {Overview} */
    const overview = await get("overview");
    const points = await extend(overview);
    const latest = points[points.length - 1];
    patch(about, `corecast ${overview.version} · up ${duration((overview.now.at - overview.started_at) / 1000)}`);
    patch(alarms, alarmList(overview));
    patch(figures, tiles(overview, latest));
    slowest.show(overview.slowest, afresh);
    largest.show(overview.largest, afresh);
    shards.show(shardRows(latest), afresh);
    for (const chart of charts) chart.show(points, (parameter("span") === "15m" ? 15 : 5) * 60_000);
  }

  const chartElements = charts.map((chart) => chart.element);
  const content = [
    about,
    alarms,
    figures,
    h("div", { class: "pair" }, card("Slowest receivers", slowest.element), card("Largest backlogs", largest.element)),
    h("div", { class: "heading" }, h("h2", {}, "History"), filter("Time span", "span", SPANS)),
    h("div", { class: "charts" }, chartElements),
    card("Shards", shards.element),
  ];
  return { content, refresh };
}
