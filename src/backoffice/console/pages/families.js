// The busiest families, and the shards that own them.

import { byteRate, rate, shardName } from "../format.js";
import { pagedList } from "../list.js";
import { href } from "../route.js";
import { actions } from "../table.js";
import { code, emptyState, figure, link } from "../widgets.js";

/** @import { Column, Family, View } from "../types.js" */

/** @type {Column<Family>[]} */
const COLUMNS = [
  { title: "Family", cell: (it) => code(it.name) },
  { title: "Kind", cell: (it) => it.kind },
  { title: "Shard", kind: "number", cell: shardName },
  { title: "Messages", kind: "number", cell: (it) => figure(it.message_rate, rate) },
  { title: "Traffic", kind: "number", cell: (it) => figure(it.byte_rate, byteRate) },
];

/** @param {Family} family */
const tailLink = ({ name, kind }) => link(href("tail", { pattern: name, channel: kind === "channel" }), "Tail");

/** @returns {View} */
export function familiesPage() {
  return pagedList({
    label: "Families",
    path: "families",
    columns: [...COLUMNS, ...actions(tailLink)],
    key: (it) => `${it.kind} ${it.name}`,
    empty: () =>
      emptyState(
        "Nothing is being published",
        "A family is one channel, or the subjects with one first word. The busiest are found by sampling, so send a ",
        ["stream, as with ", code("yes | corecast pub demo"), "."],
      ),
  });
}
