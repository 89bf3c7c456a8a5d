// A table whose figures change in place, and whose rows keep still while the user is at them.

import { h, patch } from "./dom.js";
import { isAdministrator } from "./session.js";

/** @import { Child, Column } from "./types.js" */
/**
 * @template T
 * @typedef {object} TableOptions
 * @property {string} label
 * @property {Column<T>[]} columns
 * @property {(item: T) => string} key what stays the same of a row
 * @property {() => Child} empty
 * @property {{current: () => string, choose: (sort: string) => void}} [order]
 */

/**
 * The column of buttons, which a monitor does not get.
 * @template T
 * @param {(item: T) => Child} cell
 * @returns {Column<T>[]}
 */
export const actions = (cell) => (isAdministrator() ? [{ title: "Actions", kind: "actions", cell }] : []);

/**
 * @template T
 * @param {TableOptions<T>} options
 */
export function table({ label, columns, key, empty, order }) {
  const element = h("div", { class: "table", tabindex: -1 }, h("div", { class: "empty" }, "Loading…"));
  /** @type {Map<string, T>} */
  let shown = new Map();

  function isHeld() {
    // After a tap, a touch screen goes on claiming to hover.
    const isPointedAt = matchMedia("(hover: hover)").matches && element.querySelector("tbody:hover");
    return Boolean(isPointedAt || element.querySelector("tbody :focus-visible"));
  }

  /** @param {Column<T>} column */
  function heading({ title, kind, sort }) {
    const direction = sort === "name" || sort === "id" ? "ascending" : "descending";
    const sorter = sort && order && h("button", { type: "button", onclick: () => order.choose(sort) }, title);
    const attributes = { scope: "col", class: kind, "aria-sort": sorter && order.current() === sort && direction };
    return h("th", attributes, sorter || h("span", {}, title));
  }

  /**
   * @param {T[]} items
   * @param {boolean} afresh whether rows may move even under the user
   */
  function show(items, afresh) {
    const latest = byKey(items, key);
    // A held row that has left the list stays, faded, and new rows only fill up the end.
    const length = Math.max(shown.size, latest.size);
    shown = !afresh && isHeld() ? new Map([...new Map([...shown, ...latest])].slice(0, length)) : latest;
    if (shown.size === 0) return patch(element, empty());
    const rows = [...shown].map(([id, item]) => {
      const cells = columns.map(({ title, kind, cell }) => h("td", { class: kind, "data-title": title }, cell(item)));
      return h("tr", { "data-key": id, class: !latest.has(id) && "stale" }, cells);
    });
    const head = h("thead", {}, h("tr", {}, columns.map(heading)));
    patch(element, h("table", { "aria-label": label }, head, h("tbody", {}, rows)));
  }

  return { element, show, isHeld };
}

/**
 * Gives each item a unique key. Items with equal keys are told apart by their order.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => string} key
 */
function byKey(items, key) {
  /** @type {Map<string, T>} */
  const keyed = new Map();
  for (const item of items) {
    let id = key(item);
    while (keyed.has(id)) id += "+";
    keyed.set(id, item);
  }
  return keyed;
}
