// Tables that the broker searches, sorts and cuts into pages.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { count } from "./format.js";
import { input, select } from "./forms.js";
import { refresh } from "./poll.js";
import { parameter, remember } from "./route.js";
import { table } from "./table.js";
import { emptyState } from "./widgets.js";

/** @import { TableOptions } from "./table.js" */
/** @import { Child, List, Query, View } from "./types.js" */
/**
 * @typedef {object} Source
 * @property {string} path
 * @property {() => Query} [query]
 * @property {string} [sort] the order until the user chooses another
 * @property {Child} [filters]
 * @property {Child} [buttons]
 */

const PAGE_ROWS = 50;
const TYPING_PAUSE_MS = 200;

/**
 * @param {string} text
 * @param {(() => void) | false} turn false at the end
 */
function pageButton(text, turn) {
  const onclick = () => {
    if (!turn) return;
    turn();
    refresh();
  };
  // The button only looks disabled, since one that really was would lose the focus on the last page.
  return h("button", { type: "button", "aria-disabled": String(!turn), onclick }, text);
}

/**
 * @param {string} summary
 * @param {(() => void) | false} back
 * @param {(() => void) | false} forward
 */
function pager(summary, back, forward) {
  return [h("span", {}, summary), (back || forward) && [pageButton("Previous", back), pageButton("Next", forward)]];
}

/** @param {Query} changes */
function startOver(changes) {
  remember({ ...changes, offset: null });
  refresh();
}

/**
 * A choice that is kept in the address as `name`.
 * @param {string} label
 * @param {string} name
 * @param {Record<string, string>} options
 */
export function filter(label, name, options) {
  const control = select(options, parameter(name));
  control.ariaLabel = label;
  control.onchange = () => startOver({ [name]: control.value || null });
  return control;
}

/** @param {string} label */
function searchBox(label) {
  const box = input({ type: "search", placeholder: "Search", "aria-label": label, value: parameter("search") });
  let timer = 0;
  box.oninput = () => {
    remember({ search: box.value || null, offset: null });
    clearTimeout(timer);
    timer = setTimeout(() => refresh(), TYPING_PAUSE_MS);
  };
  return box;
}

/**
 * A list that is paged by offset. Its state is in the address, so a page has only one.
 * @template T
 * @param {TableOptions<T> & Source} options
 * @returns {Required<View>}
 */
export function pagedList(options) {
  const { label, path, query, filters, buttons } = options;
  const sort = () => parameter("sort") ?? options.sort;
  const rows = table({
    ...options,
    order: { current: () => sort() ?? "", choose: (sort) => startOver({ sort }) },
    empty: () =>
      parameter("search") ? emptyState("Nothing matches", "Shorten or clear the search.") : options.empty(),
  });
  const footer = h("div", { class: "pager" });
  const toolbar = h("div", { class: "toolbar" }, searchBox(`Search ${label.toLowerCase()}`), filters);
  toolbar.append(h("div", { class: "buttons" }, buttons));
  let lastCall = 0;

  /** @param {boolean} afresh */
  async function load(afresh) {
    const call = ++lastCall;
    const offset = Number(parameter("offset")) || 0;
    /** @type {List<T>} */
    const list = await get(path, { ...query?.(), search: parameter("search"), sort: sort(), offset, limit: PAGE_ROWS });
    if (call !== lastCall || !footer.isConnected) return;
    // The list has shrunk, and now ends before this page.
    if (offset > 0 && list.items.length === 0) return startOver({});
    rows.show(list.items, afresh);
    const end = offset + list.items.length;
    const back = offset > 0 && (() => remember({ offset: Math.max(offset - PAGE_ROWS, 0) || null }));
    const forward = end < list.total && (() => remember({ offset: end }));
    patch(footer, end > 0 && pager(`${count(offset + 1)}–${count(end)} of ${count(list.total)}`, back, forward));
  }

  return {
    content: h("section", { class: "card", "aria-label": label }, toolbar, rows.element, footer),
    refresh: load,
  };
}

/**
 * A list that has no total, where each page names what the next one comes after.
 * @template T
 * @param {TableOptions<T> & {read: (after: string | undefined) => Promise<{items: T[], next: string | null}>}} options
 */
export function cursorList(options) {
  const rows = table(options);
  const footer = h("div", { class: "pager" });
  /** @type {string[]} */
  const trail = [];
  let lastCall = 0;

  /**
   * @param {boolean} afresh
   * @returns {Promise<void>}
   */
  async function load(afresh) {
    const call = ++lastCall;
    const { items, next } = await options.read(trail.at(-1));
    if (call !== lastCall) return;
    if (items.length === 0 && next === null && trail.pop() !== undefined) return load(afresh);
    rows.show(items, afresh);
    const back = trail.length > 0 && (() => trail.pop());
    const forward = next !== null && (() => trail.at(-1) !== next && trail.push(next));
    patch(footer, (back || forward) && pager(`Page ${trail.length + 1}`, back, forward));
  }

  return { content: [rows.element, footer], refresh: load, rewind: () => trail.splice(0) };
}
