// The editors for a user's rights.

import { send } from "../api.js";
import { h, put } from "../dom.js";
import { reasonOf, sentence } from "../format.js";
import { field, fieldRow, input, select } from "../forms.js";
import { badge, button, code } from "../widgets.js";

/** @import { ListReading, Patterns } from "../types.js" */

/**
 * An input for a read or write list, which shows beneath it how the broker reads that list.
 * @param {"read" | "write"} right
 * @param {() => {address?: string, channel?: boolean}} probe what to test against it
 */
function listEditor(right, probe) {
  const control = input({ required: true });
  const reading = h("span", { "aria-live": "polite" });
  const verdict = h("span", { "aria-live": "polite" });
  let lastCall = 0;
  let isEdited = false;

  async function explain() {
    const call = ++lastCall;
    /** @type {ListReading} */
    const answer = await send("POST", "lists/read", { list: control.value, ...probe() }).catch((error) => ({
      error: reasonOf(error),
    }));
    if (call !== lastCall) return;
    const { error, allows } = answer;
    put(reading, error ? h("span", { class: "figure critical" }, sentence(error)) : `Reads as: ${answer.read_as}`);
    put(verdict, allows != null && (allows ? badge(`may ${right}`, "good") : badge(`may not ${right}`, "critical")));
  }

  control.oninput = () => {
    isEdited = true;
    explain();
  };
  /** @param {string} list */
  function suggest(list) {
    if (!isEdited) control.value = list;
    explain();
  }
  return { control, verdict, explain, suggest, element: field(sentence(`${right} list`), control, reading) };
}

/** The read and write lists, with an address to try against both. */
export function listsEditor() {
  const address = input({ placeholder: "quotes.ACME" });
  const kind = select({ subject: "Subject or pattern", channel: "Channel" });
  const probe = () => (address.value ? { address: address.value, channel: kind.value === "channel" } : {});
  const [read, write] = [listEditor("read", probe), listEditor("write", probe)];
  address.oninput = kind.onchange = () => Promise.all([read.explain(), write.explain()]);
  const help = [
    ["Commas go between items. ", code("-"), " is nothing, ", code("*"), " every subject, and ", code("ICE.A")],
    [" a tree. Up to 4 characters without a dot are channels, so for those subjects write ", code("ICE.#"), "."],
  ];
  const verdicts = h("span", { class: "chips verdicts" }, read.verdict, write.verdict);
  return {
    content: [
      h("small", {}, help),
      fieldRow(read.element, write.element),
      fieldRow(field("Test an address", address, verdicts), field("Test it as", kind)),
    ],
    /** @param {{read: string, write: string}} lists taken unless the user has typed there */
    suggest(lists) {
      read.suggest(lists.read);
      write.suggest(lists.write);
    },
    value: () => ({ read: read.control.value, write: write.control.value }),
  };
}

/** The three regular expressions of each virtual host. */
export function patternsEditor() {
  /** @type {Set<() => [string, Patterns]>} */
  const readers = new Set();
  let isEdited = false;
  const rows = h("div", { class: "stack", oninput: () => (isEdited = true) });
  const add = button("Add virtual host", () => {
    isEdited = true;
    addRow("", { configure: "", write: "", read: "" }).focus();
  });

  /**
   * @param {string} name
   * @param {Patterns} patterns
   */
  function addRow(name, patterns) {
    const host = input({ required: true, value: name });
    const [configure, write, read] = [patterns.configure, patterns.write, patterns.read].map((value) =>
      input({ value, placeholder: "nothing" }),
    );
    /** @returns {[string, Patterns]} */
    const reader = () => [host.value, { configure: configure.value, write: write.value, read: read.value }];
    const withdraw = button("Remove", () => {
      isEdited = true;
      readers.delete(reader);
      row.remove();
      add.focus();
    });
    const fields = [
      field("Virtual host", host),
      field("Configure", configure),
      field("Write", write),
      field("Read", read),
    ];
    const row = h("div", { class: "patterns" }, fields, withdraw);
    readers.add(reader);
    rows.append(row);
    return host;
  }

  const help = ["Regular expressions for the names of exchanges and queues. The host ", code("*"), " is every one."];
  return {
    content: [h("small", {}, help), rows, h("div", {}, add)],
    /** @param {Record<string, Patterns>} hosts taken unless the user has changed something */
    suggest(hosts) {
      if (isEdited) return;
      readers.clear();
      put(rows);
      for (const [name, patterns] of Object.entries(hosts)) addRow(name, patterns);
    },
    value: () => Object.fromEntries([...readers].map((reader) => reader())),
  };
}
