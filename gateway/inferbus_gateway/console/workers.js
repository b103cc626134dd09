// The page of workers and their devices.

import { h, show } from "./dom.js";
import { NOTHING, bytes, count } from "./format.js";
import { badge, bar, card, empty, modelLink, table } from "./widgets.js";

const LISTED_AT_ONCE = 6;

const COLUMNS = [
  { title: "Host", cell: (worker) => [h("b", worker.host), h("div.quiet", worker.id)] },
  { title: "State", cell: (worker) => badge(worker.started ? "started" : "starting") },
  { title: "Labels", cell: ({ labels }) => Object.entries(labels).map((pair) => [h("code", pair.join("=")), " "]) },
  { title: "Devices", cell: (worker) => worker.devices.map(device) },
  { title: "Models' memory", cell: (worker) => memory(worker.memory_bytes, worker.memory_budget_bytes) },
  { title: "Models", cell: models },
];

export function workersPage() {
  const element = h("div");
  return {
    element,
    update({ workers }) {
      const none = "No worker is running, or your key is only for some models and so does not show workers.";
      show(element, card("Workers", null, workers.length ? table(COLUMNS, workers) : empty(none)));
    },
  };
}

function device({ kind, index, name, memory_used_bytes, memory_total_bytes }) {
  return h("div", kind === "cpu" ? name : [`GPU ${index} ${name}`, memory(memory_used_bytes, memory_total_bytes)]);
}

function memory(used, total) {
  return h("div", total ? [`${bytes(used)} of ${bytes(total)}`, bar(["running", used / total])] : bytes(used));
}

function models({ loaded, declined }) {
  const links = h("div.links", loaded.length ? loaded.map((name) => modelLink(name)) : NOTHING);
  const reasons = Object.entries(declined).map(([name, reason]) => h("div.reason", modelLink(name), `: ${reason}`));
  return [
    loaded.length > LISTED_AT_ONCE ? h("details", h("summary", count(loaded.length, "model")), links) : links,
    reasons.length > 0 && h("details", h("summary", `${reasons.length} left to others`), reasons),
  ];
}
