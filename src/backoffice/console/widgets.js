// Small elements that many pages show. They hold no state, and leave fetching data to the pages.

import { h, svg } from "./dom.js";
import { isAdministrator } from "./session.js";

/** @import { Child } from "./types.js" */
/** @typedef {"critical" | "warning" | "notice" | "good" | "plain"} Tone */

/** The icons, as SVG strokes on a grid of 20 by 20. */
const ICONS = {
  overview: "M2 10h3.5l2.5-6 4 12 2.5-6h3.5",
  connections: "M7 2v4M13 2v4M4.5 6h11v3a5.5 5.5 0 0 1-11 0zM10 14.5v3.5",
  subjects: "M3 4h14M6 4v12h3M6 10h3M12 10h5M12 16h5",
  backlogs: "M10 3l8 4-8 4-8-4zM2 10.5l8 4 8-4M2 14l8 4 8-4",
  streams: "M2.5 3v4h4M3 7a7.5 7.5 0 1 1-.5 3.5M10 6v4.5l3 1.5",
  amqp: "M2 10h6l4-5h6M8 10l4 5h6M15.5 2.5l2.5 2.5-2.5 2.5M15.5 12.5l2.5 2.5-2.5 2.5",
  cluster: "M7.5 2.5h5v5h-5zM2 12.5h5v5h-5zM13 12.5h5v5h-5zM8.5 7.5l-4 5M11.5 7.5l4 5M7 15h6",
  users: "M10 3a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7M3.5 17.5c.5-6 12.5-6 13 0",
  definitions: "M4.5 2.5h7l4 4v11h-11zM11 2.5v4.5h4.5M7.5 11h5M7.5 14h5",
  critical: "M7 2h6l5 5v6l-5 5h-6l-5-5v-6zM10 6v4.5M10 13.7v.1",
  warning: "M10 2.5l8.5 14.5h-17zM10 8v3.5M10 14.2v.1",
  notice: "M10 2a8 8 0 1 0 0 16 8 8 0 0 0 0-16M10 9.5v4.5M10 6.4v.1",
  good: "M10 2a8 8 0 1 0 0 16 8 8 0 0 0 0-16M6.5 10.3l2.4 2.4 4.6-5",
};

/** @param {keyof typeof ICONS} name */
export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

/**
 * @param {string} target
 * @param {Child} text
 */
export const link = (target, text) => h("a", { href: target }, text);

/** @param {Child} text */
export const code = (text) => h("code", {}, text);

/** @param {Child} text */
export const muted = (text) => h("span", { class: "muted" }, text);

/**
 * A second line, in small print. Each part is isolated, so that a right-to-left name leaves the rest in order.
 * @param {Child[]} parts
 */
export function detail(...parts) {
  const isolated = parts.filter(Boolean).map((part, index) => [index > 0 && " · ", h("bdi", {}, part)]);
  return h("small", {}, isolated);
}

/**
 * @param {string} text
 * @param {Tone} [tone]
 */
export const badge = (text, tone = "plain") => h("span", { class: `badge ${tone}` }, text);

/**
 * A number that is faded if it is zero, and otherwise has the colour that `tone` names.
 * @param {number} value
 * @param {(value: number) => string} format
 * @param {Tone} [tone]
 */
export const figure = (value, format, tone = "plain") =>
  h("span", { class: value ? `figure ${tone}` : "muted" }, format(value));

/**
 * A bar that changes colour as it nears its end.
 * @param {number} share of 1
 */
export function gauge(share) {
  const tone = share >= 0.9 ? "critical" : share >= 0.75 ? "warning" : "notice";
  const width = `${(Math.min(share || 0, 1) * 100).toFixed(1)}%`;
  return svg("svg", { class: `gauge ${tone}`, "aria-hidden": "true" }, svg("rect", { width, height: "100%" }));
}

/**
 * @param {string} text
 * @param {() => unknown} onclick
 * @param {"primary" | "danger"} [kind]
 */
export const button = (text, onclick, kind) =>
  h("button", { type: "button", class: kind, "data-key": text, onclick }, text);

/**
 * A button that only an administrator sees.
 * @param {Parameters<typeof button>} parts
 */
export const adminButton = (...parts) => isAdministrator() && button(...parts);

/**
 * @param {string} title
 * @param {Child[]} content
 */
export const card = (title, ...content) =>
  h("section", { class: "card", "aria-label": title }, h("h2", {}, title), content);

/**
 * @param {Exclude<Tone, "plain">} tone
 * @param {Child} headline
 * @param {Child} [text]
 * @param {Child} [action]
 */
export function callout(tone, headline, text, action) {
  const words = h("div", {}, h("strong", {}, headline), text && h("p", {}, text));
  return h("div", { class: `callout ${tone}` }, icon(tone), words, action);
}

/**
 * @param {string} headline what there is none of
 * @param {Child[]} advice what to do next
 */
export const emptyState = (headline, ...advice) =>
  h("div", { class: "empty" }, h("strong", {}, headline), h("p", {}, advice));

/**
 * One large figure.
 * @param {string} label
 * @param {Child} value
 * @param {Child} [note]
 * @param {number} [share] of its limit
 */
export function tile(label, value, note, share) {
  const bar = share !== undefined && gauge(share);
  return h("div", { class: "tile" }, h("span", {}, label), h("strong", {}, value), h("small", {}, note), bar);
}

/** @param {[string, Child][]} pairs those without a value are left out */
export function facts(pairs) {
  const rows = pairs.map(([name, value]) => value != null && [h("dt", {}, name), h("dd", {}, value)]);
  return h("dl", { class: "facts" }, rows);
}

/** @param {Record<string, unknown>} settings */
export function settingList(settings) {
  const items = Object.entries(settings).map(([name, value]) => code(`${name} = ${JSON.stringify(value)}`));
  return items.length ? h("span", { class: "chips" }, items) : muted("none");
}
