// Export and import of users, policies and AMQP's topology.

import { exchangeText } from "../api.js";
import { confirm, inform } from "../dialog.js";
import { h, put } from "../dom.js";
import { count, plural, sentence } from "../format.js";
import { field, form, submitButton } from "../forms.js";
import { loadSession } from "../session.js";
import { callout, card, facts } from "../widgets.js";

/** @import { ImportReport, View } from "../types.js" */

/** The last import's report outlives the page, so that it survives the sign-in that an import may call for. */
const report = h("div", { class: "stack", role: "status" });

async function download() {
  const file = new Blob([await exchangeText("GET", "definitions")], { type: "application/json" });
  const url = URL.createObjectURL(file);
  h("a", { href: url, download: "corecast-definitions.json" }).click();
  URL.revokeObjectURL(url);
}

/** @param {ImportReport} report */
function outcome({ changed, unchanged, skipped, notices }) {
  const kinds = Object.entries(changed).filter(([, number]) => number > 0);
  const changes = kinds.map(([kind, number]) => `${kind.replace("_", " ")}: ${count(number)}`).join(", ");
  return [
    callout("good", changes ? `Changed ${changes}` : "Nothing changed", `Already as in the file: ${count(unchanged)}`),
    notices.map((notice) => callout("warning", "Needs your attention", sentence(notice))),
    skipped.length > 0 && [
      callout("warning", `Skipped ${plural(skipped.length, "item")}`),
      facts(skipped.map(({ what, why }) => [what, why])),
    ],
  ];
}

/** @returns {View} */
export function definitionsPage() {
  const chooser = h("input", { type: "file", accept: ".json,application/json", required: true });

  async function askToImport() {
    const [file] = chooser.files ?? [];
    confirm({
      title: `Import ${file.name}?`,
      content: "Users and policies that are in the file replace those here, passwords included. Nothing is removed.",
      verb: "Import definitions",
      async run() {
        put(report);
        const result = JSON.parse(await exchangeText("POST", "definitions", await file.text()));
        put(report, outcome(result));
        await loadSession();
        // An import that makes the first administrator ends the session of guest, and with it this page.
        if (!report.isConnected) inform(`Imported ${file.name}`, h("div", { class: "stack" }, outcome(result)));
        return `Imported ${file.name}`;
      },
    });
  }

  const contents = [
    "One JSON file with the users, policies, streams, virtual hosts, and durable exchanges, queues and bindings. ",
    "It has no messages. It does have the password hashes, so keep it private.",
  ];
  const fileField = field("Definitions file", chooser, "An export from corecast, or from RabbitMQ 3 or 4.");
  const content = h(
    "div",
    { class: "pair" },
    card("Export", form(download, h("p", {}, contents), submitButton("Export"))),
    card("Import", form(askToImport, [fileField, report], submitButton("Import"))),
  );
  return { content };
}
