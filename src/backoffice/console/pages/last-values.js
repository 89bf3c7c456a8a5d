// The page that shows the last value that is kept for each address.

import { get, remove } from "../api.js";
import { confirm } from "../dialog.js";
import { h } from "../dom.js";
import { submitButton } from "../forms.js";
import { cursorList } from "../list.js";
import { addressOf, MESSAGE_COLUMNS, patternBar, readButton } from "../message.js";
import { refresh } from "../poll.js";
import { actions } from "../table.js";
import { button, code, emptyState } from "../widgets.js";

/** @import { View } from "../types.js" */

/** @param {{pattern: string, channel: boolean}} chosen */
function forget(chosen) {
  confirm({
    title: "Forget these last values?",
    content: [
      [`The value of every ${chosen.channel ? "channel" : "subject"} that matches `, code(chosen.pattern)],
      " is deleted, on this page and on any other. New subscribers get none until the next is published.",
    ],
    verb: "Forget values",
    run: () => remove("last-values", chosen).then(() => `Forgot the last values of ${chosen.pattern}`),
  });
}

/** @returns {View} */
export function lastValuesPage() {
  function forgetTyped() {
    // The typed pattern is applied first, or the wider one that is still shown would have its values deleted.
    bar.element.requestSubmit();
    if (bar.element.checkValidity()) forget(bar.chosen);
  }

  const forgetButton = button("Forget all that match", forgetTyped, "danger");
  const bar = patternBar([submitButton("Show"), h("div", { class: "buttons" }, forgetButton)], () => {
    list.rewind();
    refresh();
  });
  const list = cursorList({
    label: "Last values",
    read: (after) => get("last-values", { ...bar.chosen, after }),
    columns: [...MESSAGE_COLUMNS, ...actions(readButton)],
    key: addressOf,
    empty: () =>
      emptyState("No last values match", "Make one with ", code("corecast pub quotes.ACME 101 --latest"), "."),
  });
  return { content: h("section", { class: "card" }, bar.element, list.content), refresh: list.refresh };
}
