// A line chart over time. The legend gives the latest values, or those under the pointer or the arrow keys.

import { h, patch, svg } from "./dom.js";
import { clock } from "./format.js";

/**
 * @template P
 * @typedef {object} ChartOptions
 * @property {string} title
 * @property {(value: number) => string} format
 * @property {number} least the lowest that the top of the axis goes
 * @property {boolean} [isBytes] whether round numbers are powers of two
 * @property {{name: string, value: (point: P) => number, colour: string, isLimit?: boolean}[]} series
 */

/** The lines are drawn in a square of this side, which is stretched to fit. */
const SIDE = 1000;
const TIME_TICKS = 5;

/**
 * The lowest round number above the peak whose half is round too.
 * @param {number} peak
 * @param {boolean} [isBytes]
 */
function axisTop(peak, isBytes) {
  if (isBytes) return 2 ** Math.ceil(Math.log2(peak));
  const power = 10 ** Math.floor(Math.log10(peak));
  return power * ([1, 2, 3, 4, 6, 8].find((factor) => factor * power >= peak) ?? 10);
}

/**
 * @template {{at: number}} P
 * @param {ChartOptions<P>} options
 */
export function chart({ title, format, least, isBytes, series }) {
  // A distant limit would flatten the rest, so it is drawn only once they come near.
  const measured = series.filter(({ isLimit }) => !isLimit);
  const moment = h("time");
  const legend = h("ul", { class: "legend" });
  const plot = svg("svg", { class: "plot", tabindex: 0, role: "img" });
  plot.ariaLabel = `${title}, over time. The left and right arrows step through its values.`;
  /** @type {P[]} */
  let points = [];
  let span = 1;
  /**
   * Where the cursor is, from 0 at the left to 1 at the right.
   * @type {number | null}
   */
  let cursor = null;

  /** @param {number} at */
  const across = (at) => 1 - (points[points.length - 1].at - at) / span;

  /** @param {number} place */
  function nearest(place) {
    const distances = points.map((point) => Math.abs(across(point.at) - place));
    return distances.indexOf(Math.min(...distances));
  }

  /** @param {number} top */
  function axes(top) {
    const levels = [0, 0.5, 1].map((share) => {
      const y = `${(1 - share) * 100}%`;
      const label = svg("text", { x: -8, y, class: "level" }, share ? format(top * share) : "0");
      return [svg("line", { x2: "100%", y1: y, y2: y }), label];
    });
    const step = span / TIME_TICKS;
    const lastTick = Math.floor(points[points.length - 1].at / step) * step;
    const times = Array.from({ length: TIME_TICKS }, (_, index) => {
      const at = lastTick - index * step;
      const text = clock(at).slice(0, "hh:mm".length);
      return svg("text", { x: `${across(at) * 100}%`, y: "100%", dy: 17, class: "time" }, text);
    });
    return svg("g", { class: "axes" }, levels, times);
  }

  /** @param {number} top */
  function lines(top) {
    const xs = points.map((point) => (across(point.at) * SIDE).toFixed(1));
    const inRange = series.filter(({ value }) => value(points[0]) <= top);
    const drawn = inRange.map(({ value, colour }) => {
      const line = points.map((point, index) => `${xs[index]},${((1 - value(point) / top) * SIDE).toFixed(1)}`);
      const area = svg("polygon", { points: [`${xs[0]},${SIDE}`, ...line, `${SIDE},${SIDE}`].join(" ") });
      const isFlat = points.every((point) => value(point) === 0);
      return svg("g", { class: isFlat ? "flat" : colour }, area, svg("polyline", { points: line.join(" ") }));
    });
    return svg("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" }, drawn.reverse());
  }

  /**
   * @param {P} point
   * @param {number} top
   */
  function marks(point, top) {
    const x = `${across(point.at) * 100}%`;
    const dots = measured.map(({ value, colour }) =>
      svg("circle", { class: colour, cx: x, cy: `${(1 - value(point) / top) * 100}%`, r: 3.5 }),
    );
    return svg("g", { class: "cursor" }, svg("line", { x1: x, x2: x, y2: "100%" }), dots);
  }

  function draw() {
    if (points.length === 0) return;
    const top = axisTop(Math.max(least, ...measured.flatMap(({ value }) => points.map(value))), isBytes);
    const point = points[nearest(cursor ?? 1)];
    const entries = series.map(({ name, value, colour }) =>
      h("li", { class: colour }, `${name} `, h("b", { class: !value(point) && "muted" }, format(value(point)))),
    );
    patch(plot, axes(top), lines(top), cursor !== null && marks(point, top));
    patch(legend, entries);
    patch(moment, cursor !== null && clock(point.at));
  }

  /** @param {number | null} place */
  function moveCursor(place) {
    cursor = place;
    draw();
  }

  plot.onpointermove = plot.onpointerdown = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    moveCursor((event.clientX - left) / width);
  };
  plot.onpointerleave = () => moveCursor(null);
  plot.onblur = () => moveCursor(null);
  plot.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const point = step && points[nearest(cursor ?? 1) + step];
    if (point) moveCursor(across(point.at));
  };

  return {
    element: h("figure", { class: "card chart" }, h("figcaption", {}, title, moment), legend, plot),
    /**
     * @param {P[]} all oldest first
     * @param {number} milliseconds how far back to show
     */
    show(all, milliseconds) {
      span = milliseconds;
      points = all.filter((point) => point.at >= all[all.length - 1].at - span);
      draw();
    },
  };
}
