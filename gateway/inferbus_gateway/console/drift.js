// How far a model's tensors are from their baseline, and how a shadow version disagrees with the live one.

import { tryGet } from "./api.js";
import { h } from "./dom.js";
import { NOTHING, count, moment, number, percent } from "./format.js";
import { badge, bar, card, empty, table } from "./widgets.js";

const MEDIAN = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

export async function driftPanel({ model, version, config }) {
  if (!config?.parameters?.["inferbus.drift"]) return null;
  const { value } = await tryGet("v2/drift");
  const drift = value?.find((each) => each.model === model.name && each.version === version);
  if (!drift) return null;
  if (drift.state === "learning") {
    const progress = drift.window ? `It has ${number(drift.baseline_samples)} of ${count(drift.window, "sample")}.` : "";
    return card("Drift", badge(drift.state), empty(`The baseline is learnt from the first traffic. ${progress}`));
  }
  const median = (value) => (value == null ? NOTHING : value > 3e38 ? "not a number" : MEDIAN.format(value));
  const moved = (shown) => (row) => (row.score > 0 ? shown(row) : NOTHING);
  const columns = [
    { title: "Tensor", cell: (row) => [row.tensor, h("span.quiet", ` ${row.side}`)] },
    { title: "Score", numeric: true, cell: (row) => row.score.toFixed(2) },
    { title: "Distance from the baseline", cell: (row) => bar(["waiting", row.score]) },
    { title: "Moved most", cell: moved((row) => row.feature) },
    { title: "Its median before", numeric: true, cell: moved((row) => median(row.baseline)) },
    { title: "Now", numeric: true, cell: moved((row) => median(row.recent)) },
  ];
  const basis = `The last ${count(drift.recent_samples, "sample")}, until ${moment(drift.updated_ms / 1000)}`;
  return card("Drift", [basis, " ", badge(drift.state)], table(columns, drift.tensors));
}

export function disagreementNote({ versions }) {
  const found = versions.find((each) => each.disagreement)?.disagreement;
  if (!found) return null;
  const [differed, top] = [found.differed, found.top_class_differed].map((n) => percent(n / found.compared));
  const words = `${differed} differed from the live one, ${top} in their top class`;
  return h("p", `Of ${count(found.compared, "shadow answer")} compared, ${words}. The mean gap is ${percent(found.mean_gap)}.`);
}
