// The list of streams.

import { bytes, clock, count, day } from "../format.js";
import { pagedList } from "../list.js";
import { streamHref } from "../route.js";
import { badge, code, detail, emptyState, figure, link, muted } from "../widgets.js";

/** @import { Column, Stream, View } from "../types.js" */

/** @param {number | null} at milliseconds since 1970 */
export const moment = (at) => (at === null ? muted("–") : `${day(at)} ${clock(at)}`);

/** @param {Stream} stream */
export function describeStream({ config: { subjects = [], mirror, sources = [] } }) {
  const origins = (mirror ? [mirror] : sources).map(({ name }) => `copies ${name}`);
  return detail(...subjects, ...origins);
}

/** @type {Column<Stream>[]} */
const COLUMNS = [
  {
    title: "Stream",
    sort: "name",
    cell: (it) => [
      link(streamHref(it.name), it.name),
      it.gap && badge("gap", "warning"),
      it.damage.length > 0 && badge("damaged", "critical"),
      describeStream(it),
    ],
  },
  { title: "Messages", kind: "number", sort: "messages", cell: (it) => figure(it.messages, count) },
  { title: "Size", kind: "number", sort: "bytes", cell: (it) => figure(it.bytes, bytes) },
  { title: "Oldest", kind: "number", cell: (it) => moment(it.first_at) },
  { title: "Consumers", kind: "number", cell: (it) => figure(it.consumers, count) },
  { title: "Largest lag", kind: "number", sort: "lag", cell: (it) => figure(it.lag, count) },
];

/** @returns {View} */
export function streamsPage() {
  return pagedList({
    label: "Streams",
    path: "streams",
    sort: "name",
    columns: COLUMNS,
    key: (it) => it.name,
    empty: () =>
      emptyState(
        "No streams",
        "Keep a feed's history with ",
        code("corecast stream add ships --subjects ais --max-age 7d"),
        ".",
      ),
  });
}
