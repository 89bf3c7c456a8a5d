// Export and import of users, policies and AMQP's topology.

import { exchangeText } from "../api.js";
import { confirm } from "../dialog.js";
import { h, put } from "../dom.js";
import { count, plural } from "../format.js";
import { field, form, submitButton } from "../forms.js";
import { loadSession } from "../session.js";
import { callout, card, facts } from "../widgets.js";

/** @import { ImportReport, View } from "../types.js" */

async function download() {
  const file = new Blob([await exchangeText("GET", "definitions")], { type: "application/json" });
  const url = URL.createObjectURL(file);
  h("a", { href: url, download: "corecast-definitions.json" }).click();
  URL.revokeObjectURL(url);
}

/** @param {ImportReport} report */
function outcome({ changed, unchanged, skipped }) {
  const kinds = Object.entries(changed).filter(([, number]) => number > 0);
  const changes = kinds.map(([kind, number]) => `${kind.replace("_", " ")}: ${count(number)}`).join(", ");
  return [
    callout("good", changes ? `Changed ${changes}` : "Nothing changed", `Already as in the file: ${count(unchanged)}`),
    skipped.length > 0 && [
      callout("warning", `Skipped ${plural(skipped.length, "item")}`),
      facts(skipped.map(({ what, why }) => [what, why])),
    ],
  ];
}

/** @returns {View} */
export function definitionsPage() {
  const chooser = h("input", { type: "file", accept: ".json,application/json", required: true });
  const report = h("div", { class: "stack", role: "status" });

  async function askToImport() {
    const [file] = chooser.files ?? [];
    confirm({
      title: `Import ${file.name}?`,
      content: "Users and policies that are in the file replace those here, passwords included. Nothing is removed.",
      verb: "Import definitions",
      async run() {
        put(report, outcome(JSON.parse(await exchangeText("POST", "definitions", await file.text()))));
        await loadSession();
        return `Imported ${file.name}`;
      },
    });
  }

  const contents = [
    "One JSON file with the users, policies, virtual hosts, and durable exchanges, queues and bindings. It has no ",
    "messages. It does have the password hashes, so keep it private.",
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
