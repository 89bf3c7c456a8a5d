// The page that shows messages as they pass, the newest first.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { clock } from "../format.js";
import { submitButton } from "../forms.js";
import { MESSAGE_COLUMNS, patternBar, readButton } from "../message.js";
import { refresh } from "../poll.js";
import { parameter } from "../route.js";
import { actions, table } from "../table.js";
import { badge, button, emptyState } from "../widgets.js";

/** @import { Column, TailedMessage, View } from "../types.js" */
/** @typedef {TailedMessage & {serial: number}} Row */
/** @typedef {{id?: string, isSampled: boolean}} Tail */

const KEPT_ROWS = 100;

/** @type {Column<Row>[]} */
const COLUMNS = [...MESSAGE_COLUMNS, { title: "Time", kind: "number", cell: (it) => clock(it.at) }];

/** @returns {Tail} */
const newTail = () => ({ isSampled: false });

/** @returns {View} */
export function tailPage() {
  let tail = parameter("pattern") === null ? null : newTail();
  /** @type {Row[]} */
  let rows = [];
  let serial = 0;

  const state = h("div", { class: "buttons", tabindex: -1 });
  const bar = patternBar([submitButton("Start"), state], () => {
    [tail, rows] = [newTail(), []];
    refresh();
  });
  const list = table({
    label: "Live tail",
    columns: [...COLUMNS, ...actions(readButton)],
    key: (it) => String(it.serial),
    empty: () =>
      tail
        ? emptyState("Waiting for messages", "What is published from now on appears here.")
        : emptyState("Watch messages as they pass", "Give a pattern, and start. No subscriber loses a message to it."),
  });

  function stop() {
    tail = null;
    refresh();
  }

  /** @param {Tail} mine */
  async function collect(mine) {
    /** @type {{tail: string, items: TailedMessage[], sampled: boolean}} */
    const answer = await get("tail", { ...bar.chosen, tail: mine.id });
    if (mine !== tail) return;
    [mine.id, mine.isSampled] = [answer.tail, answer.sampled];
    const fresh = answer.items.map((it) => ({ ...it, serial: serial++ }));
    rows = [...fresh.reverse(), ...rows].slice(0, KEPT_ROWS);
  }

  /** @param {boolean} afresh */
  async function update(afresh) {
    if (tail) await collect(tail);
    const isHeld = !afresh && list.isHeld();
    if (!isHeld) list.show(rows, true);
    const badges = [
      tail?.isSampled && badge("too fast to show all", "warning"),
      isHeld ? badge("held while you are at the rows") : badge("live", "good"),
    ];
    patch(state, tail && [badges, button("Stop", stop)]);
  }

  return { content: h("section", { class: "card" }, bar.element, list.element), refresh: update };
}
