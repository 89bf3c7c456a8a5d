// The overview's charts, and the samples behind them.

import { get } from "../api.js";
import { chart } from "../chart.js";
import { byteRate, bytes, duration, rate, short } from "../format.js";

/** @import { ChartOptions } from "../chart.js" */
/** @import { Overview, Sample } from "../types.js" */
/** @typedef {(sample: Sample) => number} Reading */
/** @typedef {{at: number, sample: Sample, limits: Overview["limits"], rate: (counter: Reading) => number}} Point */

const KEPT_MS = 16 * 60_000;
/** Rates are over at least this long, so that live points are as smooth as the broker's own, which are 5 s apart. */
const RATE_SPAN_MS = 4000;
/** A longer gap, as after the tab was hidden, is filled from the broker's history. */
const GAP_MS = 10_000;

/**
 * @param {Sample[]} samples
 * @param {Overview["limits"]} limits
 */
function pointsOf(samples, limits) {
  let start = 0;
  const nodes = samples.map((sample) => JSON.stringify(sample.nodes));
  const points = samples.map((sample, index) => {
    // A cluster's counters jump when a node comes, goes or restarts, so no rate is taken across that.
    if (nodes[index] !== nodes[start]) start = index;
    while (sample.at - samples[start + 1]?.at >= RATE_SPAN_MS) start++;
    const before = samples[start];
    const seconds = (sample.at - before.at) / 1000;
    /** @param {Reading} counter */
    const rate = (counter) => (seconds > 0 ? Math.max(counter(sample) - counter(before), 0) / seconds : 0);
    return { at: sample.at, sample, limits, rate };
  });
  // A sample that has no earlier one to take a difference from is left out, unless it is the newest.
  return points.filter((_, index) => index === points.length - 1 || (index > 0 && nodes[index] === nodes[index - 1]));
}

/** Gives a function that adds an overview's sample to those before it. */
export function timeline() {
  /** @type {Sample[]} */
  let samples = [];
  /**
   * @param {Overview} overview
   * @returns {Promise<Point[]>} at least one
   */
  return async ({ now, limits, started_at: startedAt }) => {
    const lastAt = samples.at(-1)?.at ?? 0;
    if (lastAt < startedAt || now.at - lastAt > GAP_MS) samples = (await get("history")).items;
    samples = [...samples.filter(({ at }) => at < now.at && at > now.at - KEPT_MS), now];
    return pointsOf(samples, limits);
  };
}

/**
 * @param {string} name
 * @param {string} colour
 * @param {Reading} read
 */
const counter = (name, colour, read) => ({ name, colour, value: (/** @type {Point} */ it) => it.rate(read) });

/**
 * @param {string} name
 * @param {string} colour
 * @param {Reading} read
 */
const level = (name, colour, read) => ({ name, colour, value: (/** @type {Point} */ it) => read(it.sample) });

/** @param {Point} point */
const syncLatency = ({ rate }) => rate((it) => it.sync_seconds) / (rate((it) => it.syncs) || Infinity);

const IN_MESSAGES = { format: rate, least: 2 };
const IN_BYTES = { format: bytes, least: 1024, isBytes: true };

/** @type {ChartOptions<Point>[]} */
const CHARTS = [
  {
    title: "Messages",
    ...IN_MESSAGES,
    series: [counter("In", "blue", (it) => it.messages_in), counter("Out", "green", (it) => it.messages_out)],
  },
  {
    title: "Dropped",
    ...IN_MESSAGES,
    series: [
      counter("Shed", "red", (it) => it.dropped.shed),
      counter("Expired", "amber", (it) => it.dropped.expired),
      counter("Unroutable, or in a cycle", "violet", (it) => it.dropped.unroutable + it.dropped.cycle),
      counter("Replaced, no loss", "blue", (it) => it.dropped.replaced),
    ],
  },
  {
    title: "Messages in backlogs",
    format: short,
    least: 2,
    series: [level("Waiting", "blue", (it) => it.waiting), level("Unacknowledged", "amber", (it) => it.unacknowledged)],
  },
  {
    title: "Traffic",
    ...IN_BYTES,
    format: byteRate,
    series: [counter("In", "blue", (it) => it.bytes_in), counter("Out", "green", (it) => it.bytes_out)],
  },
  {
    title: "Refused publishes",
    ...IN_MESSAGES,
    series: [
      counter("Backlog full", "amber", (it) => it.refused.backlog_full),
      counter("Disk full", "red", (it) => it.refused.disk_full),
      counter("Forbidden", "violet", (it) => it.refused.forbidden),
      counter("Other", "blue", (it) => it.refused.other),
    ],
  },
  {
    title: "Given up by backlogs",
    ...IN_MESSAGES,
    series: [
      counter("Overflow", "red", (it) => it.dead.overflow),
      counter("Expired", "amber", (it) => it.dead.expired),
      counter("Rejected", "violet", (it) => it.dead.rejected),
      counter("Delivery limit", "blue", (it) => it.dead.max_deliveries),
    ],
  },
  {
    title: "Memory",
    ...IN_BYTES,
    series: [
      level("Used", "blue", (it) => it.memory_bytes),
      { name: "Budget", colour: "limit", isLimit: true, value: (it) => it.limits.memory_bytes },
      level("Whole process", "violet", (it) => it.resident_bytes),
    ],
  },
  { title: "Disk", ...IN_BYTES, series: [level("Used", "blue", (it) => it.disk_bytes)] },
  {
    title: "Sync latency",
    format: duration,
    least: 0.001,
    series: [{ name: "Mean", colour: "blue", value: syncLatency }],
  },
];

export const overviewCharts = () => CHARTS.map(chart);
