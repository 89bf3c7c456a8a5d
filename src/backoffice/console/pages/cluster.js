// The nodes of a cluster, and the copies of each shard's log. Any node can give these, also a standby.

import { get, Refused } from "../api.js";
import { h, patch } from "../dom.js";
import { bytes, count } from "../format.js";
import { loadSession } from "../session.js";
import { table } from "../table.js";
import { badge, callout, card, code, emptyState, figure, muted } from "../widgets.js";

/** @import { Cluster, ClusterCopy, ClusterGroup, ClusterNode, Column, View } from "../types.js" */
/** @import { Tone } from "../widgets.js" */

/** @type {Record<ClusterNode["role"] | ClusterCopy["state"], Tone>} */
const TONES = {
  serving: "good",
  standby: "plain",
  starting: "notice",
  down: "critical",
  in_step: "good",
  behind: "warning",
  filling: "notice",
  full: "critical",
  silent: "critical",
};

/** @param {keyof typeof TONES} state */
const stateBadge = (state) => badge(state.replace("_", " "), TONES[state]);

/** @type {Column<ClusterNode>[]} */
const NODE_COLUMNS = [
  { title: "Node", cell: (it) => code(it.address) },
  { title: "Role", cell: (it) => stateBadge(it.role) },
  { title: "Release", cell: (it) => it.release ?? muted("unknown") },
  {
    title: "Addresses for clients",
    kind: "wide",
    cell: (it) => (it.urls.length ? h("span", { class: "chips" }, it.urls.map(code)) : muted("none")),
  },
];

/** @param {ClusterCopy} copy */
const copyLine = ({ node, state, lag_bytes }) =>
  h("div", { class: "copy" }, code(node), stateBadge(state), figure(lag_bytes, bytes));

/** @type {Column<ClusterGroup>[]} */
const GROUP_COLUMNS = [
  { title: "Group", cell: (it) => `Shard ${it.group}` },
  { title: "Leader", cell: (it) => (it.leader ? code(it.leader) : badge("no leader", "critical")) },
  { title: "Term", kind: "number", cell: (it) => count(it.term) },
  {
    title: "Copies and their lag",
    kind: "wide",
    cell: (it) => (it.copies.length ? it.copies.map(copyLine) : muted("unknown without a leader")),
  },
];

/** @param {Cluster} cluster */
function summary({ is_healthy, nodes }) {
  const serving = nodes.find((it) => it.role === "serving")?.address;
  if (!serving) return callout("critical", "No node serves", "See that most nodes run, and can reach each other.");
  if (is_healthy) return callout("good", [code(serving), " serves, and every copy is in step"]);
  const remedy = "Start the nodes that are down, and wait for the copies to catch up.";
  return callout("warning", [code(serving), " serves, but not every copy is in step"], remedy);
}

/** @param {ClusterNode} node */
const problemsOf = ({ address, role, problems }) =>
  problems.map((text) => callout(role === "down" ? "critical" : "warning", [code(address), ` ${text}`]));

const singleNode = () =>
  h(
    "div",
    { class: "card" },
    emptyState(
      "This broker is a single node",
      "What it stores is on one disk. A cluster keeps a copy on each of three or five nodes, and goes on when one ",
      ["fails. ", code("docs/cluster.md"), " says how to found one with this broker's data."],
    ),
  );

/** @returns {View} */
export function clusterPage() {
  const alarms = h("section", { class: "alarms", "aria-label": "Problems" });
  const nodes = table({ label: "Nodes", columns: NODE_COLUMNS, key: (it) => it.address, empty: () => null });
  const groups = table({ label: "Groups", columns: GROUP_COLUMNS, key: (it) => String(it.group), empty: () => null });
  const cards = [card("Nodes", nodes.element), card("Groups", groups.element)];
  let isSingle = false;

  /** @param {boolean} afresh */
  async function refresh(afresh) {
    if (isSingle) return loadSession();
    try {
      /** @type {Cluster} */
      const cluster = await get("cluster");
      patch(alarms, summary(cluster), cluster.nodes.map(problemsOf));
      nodes.show(cluster.nodes, afresh);
      groups.show(cluster.groups, afresh);
    } catch (error) {
      if (!(error instanceof Refused && error.status === 404)) throw error;
      isSingle = true;
      patch(alarms, singleNode());
      for (const element of cards) element.remove();
    }
  }

  return { content: [alarms, cards], refresh };
}
