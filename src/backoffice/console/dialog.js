// Modal dialogs, and the line that says what came of one.

import { h, put, reveal } from "./dom.js";
import { reasonOf } from "./format.js";
import { form, submitButton } from "./forms.js";
import { button } from "./widgets.js";

/** @import { Child } from "./types.js" */
/**
 * @typedef {object} Question
 * @property {string} title
 * @property {Child} content
 * @property {string} verb the text of the button that goes ahead
 * @property {() => Promise<string>} run makes the change, and says what it has done
 */

const TOAST_MS = 6000;

export const toasts = h("div", { class: "toasts", role: "status" });

/** @param {string} text */
export function toast(text) {
  const line = h("p", {}, text);
  put(toasts, line);
  setTimeout(() => line.remove(), TOAST_MS);
}

/**
 * @param {string} title
 * @param {"small" | "large"} size
 * @param {(close: () => void) => Child} build
 */
function open(title, size, build) {
  const dialog = h("dialog", { class: size, "aria-label": reveal(title) });
  dialog.onclose = () => dialog.remove();
  const content = build(() => dialog.close());
  put(dialog, h("h2", {}, title), content);
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * @param {Question} question
 * @param {boolean} isDestructive
 */
function ask({ title, content, verb, run }, isDestructive) {
  open(title, isDestructive ? "small" : "large", (close) => {
    const submit = async () => {
      try {
        toast(await run());
        close();
      } catch (error) {
        if (cancel.isConnected) throw error;
        // The user has closed the dialog meanwhile, and must still hear of it.
        toast(reasonOf(error));
      }
    };
    const cancel = button("Cancel", close);
    // The focus starts on the button that cancels, so that a stray Enter destroys nothing.
    cancel.autofocus = isDestructive;
    return form(submit, content, [cancel, submitButton(verb, isDestructive ? "danger" : "primary")]);
  });
}

/** @param {Question} question */
export const edit = (question) => ask(question, false);

/** @param {Question} question */
export const confirm = (question) => ask({ ...question, content: h("p", {}, question.content) }, true);

/**
 * @param {string} title
 * @param {Child} content
 */
export function inform(title, content) {
  open(title, "large", (close) => [content, h("footer", { class: "buttons" }, button("Done", close))]);
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
