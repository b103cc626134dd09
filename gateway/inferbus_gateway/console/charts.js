// Small charts.

import { h, svg } from "./dom.js";
import { count, number, percent, sum } from "./format.js";

const MOST_BARS = 16;

/** The last `slots` values, newest at the right, on a scale from zero. */
export function sparkline(values, slots, kind = "running") {
  const shown = values.slice(-slots);
  const top = Math.max(...shown) || 1;
  const first = slots - shown.length;
  const points = shown.map((value, index) => `${first + index},${(29 - (27 * value) / top).toFixed(1)}`).join(" ");
  return svg(
    `svg.sparkline.${kind}`,
    { viewBox: `0 0 ${slots - 1} 30`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { points: `${first},30 ${points} ${slots - 1},30` }),
    svg("polyline", { points }),
  );
}

/** Every size that the model allows has a place, so that batches of one look as small as they are. */
export function batchSizes(batchesByRows, limit) {
  const sizes = Object.entries(batchesByRows).map(([rows, batches]) => ({ rows: Number(rows), batches }));
  const largest = Math.max(limit, ...sizes.map((size) => size.rows));
  const width = Math.ceil(largest / MOST_BARS);
  const ends = Array.from({ length: Math.ceil(largest / width) }, (_, index) => Math.min(largest, (index + 1) * width));
  const bounds = [...new Set([1, ...ends])]; // batches of one always have a bar of their own
  const bars = bounds.map((to, index) => {
    const from = (bounds[index - 1] ?? 0) + 1;
    const batches = sum(sizes, (size) => (size.rows >= from && size.rows <= to ? size.batches : 0));
    return { from, to, batches };
  });
  const [all, top] = [sum(bars, (each) => each.batches), Math.max(...bars.map((each) => each.batches))];
  const column = ({ from, to, batches }) =>
    h(
      "div",
      { title: `${from < to ? `${from} to ` : ""}${count(to, "row")}: ${number(batches)} of ${number(all)} batches` },
      h("small", batches ? percent(batches / all) : ""),
      h("span", { style: { height: `${((72 * batches) / top).toFixed(1)}px` } }),
      h("small", from < to ? `≤${to}` : to),
    );
  return h("div.histogram", bars.map(column));
}
