// The nodes of a cluster, and the copies of each partition. Any node can give these, also one that does not serve.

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
  waiting: "warning",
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
  { title: "Role", cell: (it) => [stateBadge(it.role), it.is_leaving && [" ", badge("leaving", "notice")]] },
  { title: "Leads", kind: "number", cell: (it) => count(it.leads) },
  { title: "Keeps", kind: "number", cell: (it) => count(it.keeps) },
  { title: "Release", cell: (it) => it.release ?? muted("unknown") },
  {
    title: "Addresses for clients",
    kind: "wide",
    cell: (it) => (it.urls.length ? h("span", { class: "chips" }, it.urls.map(code)) : muted("none")),
  },
];

/** @param {ClusterCopy} copy */
const copyLine = ({ node, state, is_wanted, lag_bytes }) =>
  h("div", { class: "copy" }, code(node), stateBadge(state), figure(lag_bytes, bytes), !is_wanted && muted("going"));

/**
 * Shows a healthy group's copies in one line, so that many groups fit on the page.
 * @param {ClusterGroup} group
 */
function copiesOf({ is_healthy, copies }) {
  if (!copies.length) return muted("unknown without a leader");
  const nodes = copies.map((it) => code(it.node));
  return is_healthy ? h("span", { class: "chips" }, nodes, stateBadge("in_step")) : copies.map(copyLine);
}

/** @param {ClusterGroup} group */
function leaderOf({ leader, is_serving }) {
  if (!leader) return badge("no leader", "critical");
  return [code(leader), !is_serving && [" ", badge("not serving", "warning")]];
}

/** @type {Column<ClusterGroup>[]} */
const GROUP_COLUMNS = [
  { title: "Partition", cell: (it) => `Partition ${it.group}` },
  { title: "Leader", cell: leaderOf },
  { title: "Term", kind: "number", cell: (it) => count(it.term) },
  { title: "Copies and their lag", kind: "wide", cell: copiesOf },
];

/** @param {Cluster} cluster */
function summary({ is_healthy, nodes, groups }) {
  const serving = nodes.filter((it) => it.role === "serving").length;
  if (!serving) return callout("critical", "No node serves", "See that most nodes run, and can reach each other.");
  if (is_healthy) {
    const isBalanced = groups.every((it) => it.leader === it.wanted_leader);
    const advice = !isBalanced && ["To spread the leaders evenly, run ", code("corecast cluster balance"), "."];
    return callout("good", "Every node serves, and every copy is in step", advice);
  }
  const remedy = "Start the nodes that are down, and wait for the copies to catch up.";
  const unserved = groups.filter((it) => !it.is_serving).length;
  if (unserved) return callout("critical", `No node serves ${unserved} of the ${groups.length} partitions`, remedy);
  const whole = groups.filter((it) => it.is_healthy).length;
  const title = `${serving} of ${nodes.length} nodes serve, and ${whole} of ${groups.length} partitions are in step`;
  return callout("warning", title, remedy);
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
      "What it stores is on one disk. A cluster spreads it over its nodes in several copies, and goes on when one ",
      ["fails. ", code("docs/cluster.md"), " says how to found one with this broker's data."],
    ),
  );

/** @returns {View} */
export function clusterPage() {
  const alarms = h("section", { class: "alarms", "aria-label": "Problems" });
  const nodes = table({ label: "Nodes", columns: NODE_COLUMNS, key: (it) => it.address, empty: () => null });
  const groups = table({ label: "Partitions", columns: GROUP_COLUMNS, key: (it) => `${it.group}`, empty: () => null });
  const cards = [card("Nodes", nodes.element), card("Partitions", groups.element)];
  let isSingle = false;

  /** @param {boolean} afresh */
  async function refresh(afresh) {
    if (isSingle) return loadSession();
    try {
      /** @type {Cluster} */
      const cluster = await get("cluster");
      patch(alarms, summary(cluster), cluster.nodes.map(problemsOf));
      nodes.show(cluster.nodes, afresh);
      const troubledFirst = [...cluster.groups].sort((a, b) => Number(a.is_healthy) - Number(b.is_healthy));
      groups.show(troubledFirst, afresh);
    } catch (error) {
      if (!(error instanceof Refused && error.status === 404)) throw error;
      isSingle = true;
      patch(alarms, singleNode());
      for (const element of cards) element.remove();
    }
  }

  return { content: [alarms, cards], refresh };
}
