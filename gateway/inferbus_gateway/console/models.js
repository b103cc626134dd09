// The first page: the fleet's findings, and a row for each model.

import { sparkline } from "./charts.js";
import { h, show } from "./dom.js";
import { NOTHING, number, roughly, sum } from "./format.js";
import { badge, empty, modelLink, notices, table, tile } from "./widgets.js";

const failed = (model) => sum(model.activities, (each) => each.failed);
const warns = (model) => model.findings.filter((finding) => finding.level === "warning");
const orNothing = (value) => (value ? number(value) : NOTHING);
const figure = (title, value, shown = orNothing) => ({ title, value, numeric: true, cell: (m) => shown(value(m), m) });

const COLUMNS = [
  { title: "Model", value: (model) => model.name, cell: nameCell },
  { title: "State", value: (model) => model.state, cell: (model) => badge(model.state) },
  { title: "Backend", value: (model) => model.main?.platform ?? "", cell: (model) => model.main?.platform ?? NOTHING },
  { title: "Versions", value: (model) => model.versions.length, cell: versionsCell },
  figure("Workers", (model) => model.workers),
  figure("Requests/s", (model) => model.now.rate, rateCell),
  figure("In queue", (model) => model.now.depth),
  figure("Median", (model) => model.main?.p50_ms ?? 0, roughly),
  figure("p99", (model) => model.main?.p99_ms ?? 0, roughly),
  figure("Batch", (model) => (model.main?.steps.length ? 0 : (model.main?.mean_rows ?? 0)), batchCell),
  figure("Failed", failed, (value) => (value ? h("span.failing", number(value)) : NOTHING)),
];

// They outlast a visit to another page.
const order = { column: COLUMNS[0], sign: 1 };
const filter = h("input", { type: "search", placeholder: "Filter by name, state or backend  ( / )", "aria-label": "Filter" });

export function modelsPage() {
  const [top, list] = [h("div"), h("div")];
  let models = [];

  function heading(column) {
    const onclick = () => {
      order.sign = order.column === column ? -order.sign : column.numeric ? -1 : 1;
      order.column = column;
      showList();
    };
    return h("button", { type: "button", onclick }, column.title, order.column === column && (order.sign > 0 ? " ↑" : " ↓"));
  }

  function showList() {
    const rows = models.filter(matches).sort(inOrder);
    const columns = COLUMNS.map((column) => ({ ...column, heading: heading(column) }));
    show(list, rows.length ? table(columns, rows) : empty(models.length ? "No model matches." : "There are no models."));
  }

  filter.oninput = showList;
  const title = h("h2", "Models", h("small", "Latency, batches and failures are of the last minute"), filter);
  return {
    element: h("div", top, h("section.card", { "aria-label": "Models" }, title, list)),
    update(state) {
      models = state.models;
      show(top, totals(state), notices(state.problems, state.findings, { linked: true }));
      showList();
    },
  };
}

function totals({ models, workers }) {
  const ready = models.filter((model) => ["ready", "on demand"].includes(model.state));
  return h(
    "div.tiles",
    tile("Models ready", `${ready.length} of ${models.length}`),
    workers.length > 0 && tile("Workers", workers.length),
    tile("Requests/s, steps included", number(sum(models, (model) => model.now.rate))),
    tile("Waiting or running", number(sum(models, (model) => model.now.depth))),
    tile("Failed in the last minute", number(sum(models, failed))),
  );
}

function matches(model) {
  const text = `${model.name} ${model.state} ${model.main?.platform ?? ""}`.toLowerCase();
  return filter.value.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

const NATURAL = new Intl.Collator("en", { numeric: true });

function inOrder(first, second) {
  const [a, b] = [first, second].map(order.column.value);
  return order.sign * (typeof a === "string" ? NATURAL.compare(a, b) : a - b);
}

function nameCell(model) {
  const title = warns(model).map((finding) => finding.headline).join("\n");
  return h("span.name", modelLink(model.name), title !== "" && h("span.flag", { title }, "!"));
}

function versionsCell({ versions, default_version }) {
  const shown = versions.slice(-4).map(({ version }) => h(version === default_version ? "span" : "span.quiet", version, " "));
  return versions.length ? [versions.length > shown.length && "… ", shown] : NOTHING;
}

function rateCell(rate, { past }) {
  const rates = past.points.map((point) => point.rate);
  return h("span.trend", rates.some(Boolean) && sparkline(rates, 20), h("span", orNothing(rate)));
}

function batchCell(rows, { main }) {
  return rows ? [number(rows), main.max_batch_size > 0 && h("span.quiet", ` / ${main.max_batch_size}`)] : NOTHING;
}
