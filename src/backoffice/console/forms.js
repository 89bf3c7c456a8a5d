// Labelled inputs, and forms that say why the broker refused them.

import { h, put } from "./dom.js";
import { reasonOf } from "./format.js";
import { betweenRefreshes } from "./poll.js";
import { callout } from "./widgets.js";

/** @import { Attributes } from "./dom.js" */
/** @import { Child } from "./types.js" */

/** Names and patterns are exact, so the browser must not improve them. */
const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

let lastId = 0;

/** @param {Attributes} [attributes] */
export const input = (attributes) => h("input", { type: "text", ...VERBATIM, ...attributes });

/** @param {Attributes} [attributes] */
export const textArea = (attributes) => h("textarea", { rows: 3, ...VERBATIM, ...attributes });

/** @param {boolean} [checked] */
export const checkbox = (checked) => h("input", { type: "checkbox", checked });

/**
 * @param {Record<string, string>} options the text of each value
 * @param {string | null} [chosen]
 */
export function select(options, chosen) {
  const all = Object.entries(options).map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", {}, all);
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Child} [hint]
 */
export function field(label, control, hint) {
  control.id = `field-${++lastId}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    "div",
    { class: control.matches("[type=checkbox]") ? "field check" : "field" },
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: `${control.id}-hint` }, hint),
  );
}

/** @param {Child[]} fields */
export const fieldRow = (...fields) => h("div", { class: "fields" }, fields);

/**
 * @param {string} legend
 * @param {Child[]} content
 */
export const fieldGroup = (legend, ...content) => h("fieldset", {}, h("legend", {}, legend), content);

/** @param {HTMLInputElement} control */
export const numberIn = (control) => (control.value === "" ? undefined : Number(control.value));

/**
 * @param {() => Promise<unknown>} submit what it throws is shown above the buttons
 * @param {Child} content
 * @param {Child} buttons
 */
export function form(submit, content, buttons) {
  const problem = h("div", { role: "alert" });
  const element = h("form", {}, content, h("footer", {}, problem, h("div", { class: "buttons" }, buttons)));
  element.onsubmit = async (event) => {
    event.preventDefault();
    // Disabling the button instead would take the focus from it.
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    put(problem);
    await betweenRefreshes(submit).catch((error) => put(problem, callout("critical", reasonOf(error))));
    element.ariaBusy = null;
  };
  return element;
}

/**
 * @param {string} text
 * @param {"primary" | "danger"} [kind]
 */
export const submitButton = (text, kind = "primary") => h("button", { type: "submit", class: `solid ${kind}` }, text);
