// The list of policies.

import { remove } from "../api.js";
import { confirm } from "../dialog.js";
import { bytes } from "../format.js";
import { pagedList } from "../list.js";
import { actions } from "../table.js";
import { adminButton, badge, button, code, detail, emptyState, muted, settingList } from "../widgets.js";
import { AMQP, editPolicy, scopeKind, settingsOf } from "./policy-editor.js";

/** @import { Column, Policy, View } from "../types.js" */

/** @param {Policy} item */
function scope({ policy }) {
  const kind = scopeKind(policy);
  const about = detail(AMQP.includes(kind) ? `AMQP ${kind}` : kind, policy.virtual_host?.toString());
  return [code(String(policy[kind])), policy.disabled === true && badge("disabled", "critical"), about];
}

/** @param {Policy} item */
function settings({ policy }) {
  const size = typeof policy.max_bytes === "number" && { max_bytes: bytes(policy.max_bytes) };
  return settingList({ ...settingsOf(policy), ...size });
}

/** @type {Column<Policy>[]} */
const COLUMNS = [
  { title: "Applies to", cell: scope },
  { title: "Settings", kind: "wide", cell: settings },
  {
    title: "Source",
    cell: (it) => (it.overridden ? badge("overridden by the config file", "warning") : badge(it.source)),
  },
];

/** @param {Policy} item */
function buttons(item) {
  if (item.source === "config") return muted("edit the file");
  const question = {
    title: `Delete the policy for ${item.scope}?`,
    content: "Its defaults and limits end at once. Other policies that match go on.",
    verb: "Delete policy",
    run: () => remove("policies", { id: item.id }).then(() => `Deleted the policy for ${item.scope}`),
  };
  return [
    !item.overridden && button("Edit", () => editPolicy(item)),
    button("Delete", () => confirm(question), "danger"),
  ];
}

/** @returns {View} */
export function policiesPage() {
  return pagedList({
    label: "Policies",
    path: "policies",
    buttons: adminButton("Add policy", () => editPolicy(), "primary"),
    columns: [...COLUMNS, ...actions(buttons)],
    key: (it) => `${it.source} ${it.id}`,
    empty: () =>
      emptyState("No policies", "Add one to limit backlogs, give messages defaults, or close a tree of subjects."),
  });
}
