// The page of one model.

import { modelPath, tryGet } from "./api.js";
import { batchSizes, sparkline } from "./charts.js";
import { h, show } from "./dom.js";
import { driftPanel } from "./drift.js";
import { NOTHING, count, duration, number, percent, roughly } from "./format.js";
import { ensembleGraph } from "./graph.js";
import { rolloutCard } from "./rollouts.js";
import { HISTORY_POINTS } from "./store.js";
import { tryForm } from "./try.js";
import { badge, bar, card, empty, modelHref, notices, swatch, table, tile } from "./widgets.js";

// Each is given {model, version, activity, config}, and gives a card or nothing, perhaps as a promise.
const PANELS = [stepsPanel, timePanel, driftPanel, rolloutPanel, versionsPanel];

export function modelPage(name, versionText) {
  const [live, form, configuration] = [h("div"), h("div"), h("div")];
  const chosen = /^\d+$/.test(versionText) ? Number(versionText) : null;
  let formIsFor = null;
  return {
    element: h("div", live, form, configuration),
    async update(state) {
      const model = state.models.find((each) => each.name === name);
      if (!model) return show(live, h("h1", name), empty("There is no such model, or your key is not for it."));
      const version = chosen ?? model.main?.version ?? model.default_version;
      const activity = model.activities.find((each) => each.version === version);
      const { value: config } = version == null ? {} : await tryGet(`${modelPath(name, version)}/config`);
      const panels = await Promise.all(PANELS.map((panel) => panel({ model, version, activity, config })));
      const findings = model.findings.filter((finding) => finding.version === version);
      const problems = state.problems.filter((problem) => problem.startsWith(`model '${name}'`));
      const title = h("h1", name, badge(model.state), activity && h("small", `version ${version} · ${activity.platform}`));
      show(live, title, notices(problems, findings, { linked: false }), liveTiles(model), panels.map((each) => h("div", each)));

      const text = config && JSON.stringify(config, null, 2);
      show(configuration, config && h("details.card", h("summary", "Configuration"), h("pre", text)));
      const ports = config && JSON.stringify([config.input, config.max_batch_size, config.model_transaction_policy]);
      if (config && ports !== formIsFor) {
        formIsFor = ports; // what the user has typed stays for as long as it can still be sent
        form.replaceChildren(tryForm(name, chosen, config));
      }
    },
  };
}

function liveTiles({ past, now, queue }) {
  const slots = Math.min(HISTORY_POINTS, Math.max(10, past.points.length));
  const line = (field, kind) => sparkline(past.points.map((point) => point[field]), slots, kind);
  const oldest = queue.waiting > 0 && h("small", ` oldest ${duration(queue.oldest_secs * 1000)}`);
  return h(
    "div.tiles",
    tile("Requests/s", number(now.rate), line("rate")),
    tile("Mean latency", duration(now.ms), line("ms")),
    tile("Waiting or running", [number(now.depth), oldest], line("depth", "waiting")),
  );
}

function stepsPanel({ activity, config }) {
  if (!config?.ensemble_scheduling) return null;
  const legend = [swatch("waiting", "waiting for the step"), swatch("running", "running")];
  return card("Steps", legend, ensembleGraph(config, activity));
}

function timePanel({ activity }) {
  if (!activity) return null;
  if (!activity.answered) return card("Latency", null, empty("It has answered nothing in the last minute."));
  const fact = (title, value) => h("div", h("span.title", title), h("strong", value));
  const { mean_ms, queue_ms, compute_ms, p50_ms, p99_ms, steps } = activity;
  const part = (kind, words, ms) => swatch(kind, `${words} ${duration(ms)} (${percent(Math.min(1, ms / mean_ms))})`);
  const latency = card(
    "Latency",
    `${count(activity.answered, "answer")} in the last ${Math.round(activity.secs)} s`,
    h("div.facts", fact("Mean", duration(mean_ms)), fact("Median", roughly(p50_ms)), fact("p99", roughly(p99_ms))),
    !steps.length && [
      bar(["waiting", queue_ms / mean_ms], ["running", compute_ms / mean_ms]),
      h("p", part("waiting", "in the queue", queue_ms), part("running", "running", compute_ms)),
    ],
  );
  if (steps.length || !activity.batches) return latency;
  const histogram = batchSizes(activity.batches_by_rows, activity.max_batch_size);
  return h("div.pair", latency, card("Batch sizes", `${count(activity.mean_rows, "row")} on average`, histogram));
}

async function rolloutPanel({ model }) {
  const { value: rollouts } = await tryGet("v2/rollouts");
  return rollouts?.filter((rollout) => rollout.model === model.name).map(rolloutCard);
}

function versionsPanel({ model }) {
  const figure = (title, shown) => ({ title, numeric: true, cell: (row) => (row.activity ? shown(row.activity) : NOTHING) });
  const link = ({ version }) => h("a", { href: modelHref(model.name, version) }, version);
  const columns = [
    { title: "Version", cell: (row) => [link(row), row.version === model.default_version && h("span.quiet", " default")] },
    { title: "State", cell: (row) => [badge(row.state.toLowerCase()), h("span.reason", row.reason)] },
    { title: "Workers", numeric: true, cell: (row) => row.loaded_on },
    figure("Answered", (seen) => number(seen.answered)),
    figure("Failed", (seen) => number(seen.failed)),
    figure("From the cache", (seen) => number(seen.cache_hits)),
    figure("Median", (seen) => roughly(seen.p50_ms)),
    figure("p99", (seen) => roughly(seen.p99_ms)),
  ];
  const rows = model.versions.map((row) => ({ ...row, activity: model.activities.find((a) => a.version === row.version) }));
  return rows.length > 0 && card("Versions", "The last minute", table(columns, rows));
}
