// An ensemble's steps from left to right, with the time that its requests spend in each.

import { h, svg } from "./dom.js";
import { duration, percent } from "./format.js";
import { bar, modelLink } from "./widgets.js";

const STEP = { width: 204, height: 104 };
const END = { width: 112, height: 36 };
const GAP = { x: 52, y: 22 };

export function ensembleGraph(config, activity) {
  const steps = config.ensemble_scheduling.step.map((step, index) => ({
    ...STEP,
    reads: [...Object.values(step.input_map), ...conditionOf(config, step, index)],
    writes: Object.values(step.output_map),
    content: stepBox(step, activity?.steps[index], activity),
  }));
  const end = (name, reads, writes) => ({ ...END, reads, writes, content: h("div.end", { title: name }, name) });
  const inputs = config.input.map(({ name }) => end(name, [], [name]));
  const outputs = config.output.map(({ name }) => end(name, [name], []));
  const size = arrange([inputs, ...inColumns(steps, inputs), outputs]);
  const nodes = [...inputs, ...steps, ...outputs];
  for (const { content, x, y, width, height } of nodes) {
    Object.assign(content.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
  }
  const edges = nodes.flatMap((from) => nodes.map((to) => edge(from, to, nodes)));
  const style = { width: `${size.width}px`, height: `${size.height}px` };
  return h("div.scroll", h("div.graph", { style }, svg("svg", size, edges), nodes.map((node) => node.content)));
}

function conditionOf(config, step, index) {
  const found = config.parameters[`inferbus.run_if.${index}`] ?? config.parameters[`inferbus.run_if.${step.model_name}`];
  return found ? [found.string_value.trim().replace(/^not\s+/, "")] : [];
}

function stepBox(step, time, activity) {
  const link = modelLink(step.model_name, step.model_version >= 0 ? step.model_version : null);
  link.title = step.model_name;
  if (!time?.calls || !activity.answered) return h("div.step", h("strong", link), h("span.quiet", "Nothing measured"));
  const shareOf = (ms) => (ms * Math.min(1, time.calls / activity.answered)) / activity.mean_ms;
  const [waiting, running] = [shareOf(time.waiting_ms), shareOf(time.running_ms)];
  return h(
    waiting > 0.5 ? "div.step.slowest" : "div.step",
    h("strong", link, h("span", { title: "of the ensemble's latency" }, percent(Math.min(1, waiting + running)))),
    bar(["waiting", waiting], ["running", running]),
    h("dl", h("dt", "waits"), h("dd", duration(time.waiting_ms)), h("dt", "runs"), h("dd", duration(time.running_ms))),
  );
}

/** Each step stands in the first column after all that it reads. */
function inColumns(steps, inputs) {
  const known = new Set(inputs.flatMap((input) => input.writes));
  const columns = [];
  for (let left = steps; left.length; left = left.filter((step) => !columns.at(-1).includes(step))) {
    const ready = left.filter((step) => step.reads.every((name) => known.has(name)));
    columns.push(ready.length ? ready : left);
    ready.forEach((step) => step.writes.forEach((name) => known.add(name)));
  }
  return columns;
}

function arrange(columns) {
  const heightOf = (column) => column.reduce((total, node) => total + node.height + GAP.y, 0);
  const height = Math.max(...columns.map(heightOf)) + GAP.y;
  let x = 0;
  for (const column of columns.filter((each) => each.length)) {
    let y = (height - heightOf(column) + GAP.y) / 2;
    for (const node of column) {
      Object.assign(node, { x, y });
      y += node.height + GAP.y;
    }
    x += column[0].width + GAP.x;
  }
  return { width: x - GAP.x, height };
}

function edge(from, to, nodes) {
  const tensors = from.writes.filter((name) => to.reads.includes(name));
  if (!tensors.length) return null;
  const [x1, y1, x2, y2] = [from.x + from.width, from.y + from.height / 2, to.x, to.y + to.height / 2];
  const bend = (xa, ya, xb, yb) => `C${(xa + xb) / 2},${ya} ${(xa + xb) / 2},${yb} ${xb},${yb}`;
  const between = nodes.filter((node) => node.x > from.x && node.x < to.x);
  const under = Math.max(...between.map((node) => node.y + node.height)) + GAP.y / 2;
  const way = between.length
    ? `${bend(x1, y1, x1 + GAP.x, under)} H${x2 - GAP.x} ${bend(x2 - GAP.x, under, x2 - 6, y2)}`
    : bend(x1, y1, x2 - 6, y2);
  return svg("path", { d: `M${x1},${y1} ${way} H${x2} m-5,-4 l5,4 l-5,4` }, svg("title", tensors.join(", ")));
}
