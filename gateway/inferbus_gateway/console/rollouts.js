// The page of rollouts.

import { get } from "./api.js";
import { h, show } from "./dom.js";
import { disagreementNote } from "./drift.js";
import { NOTHING, duration, number, percent } from "./format.js";
import { badge, bar, card, empty, modelLink, table } from "./widgets.js";

export function rolloutsPage() {
  const element = h("div");
  return {
    element,
    async update() {
      const rollouts = await get("v2/rollouts");
      const none = empty("There are none. ", h("code", "inferbus rollout"), " tries a new version on some of the traffic.");
      show(element, rollouts.length ? rollouts.map(rolloutCard) : card("Rollouts", null, none));
    },
  };
}

export function rolloutCard(rollout) {
  const { model, phase, stable, trial, versions } = rollout;
  const failures = ({ answered, failed }) => (failed ? `${number(failed)} (${percent(failed / (answered + failed))})` : 0);
  const columns = [
    { title: "Version", cell: ({ version }) => [version, version === stable && h("span.quiet", " stable")] },
    { title: "Answered since the start", numeric: true, cell: (row) => number(row.answered) },
    { title: "Failed", numeric: true, cell: failures },
    { title: "Mean latency", numeric: true, cell: (row) => (row.mean_ms == null ? NOTHING : duration(row.mean_ms)) },
  ];
  return card(
    "Rollout",
    [modelLink(model), " ", badge(phase)],
    h("p", story(rollout)),
    phase === "trying" && bar(["running", trial.percent / 100]),
    versions.length > 0 && table(columns, versions),
    disagreementNote(rollout),
  );
}

function story({ phase, stable, candidate, trial, reason }) {
  if (phase === "rolled back") return `Version ${stable} answers. Version ${candidate} was rolled back: ${reason}`;
  if (phase !== "trying") return `Version ${stable} answers.`;
  if (trial.shadow) return `Version ${stable} answers. Version ${candidate} gets copies of ${trial.percent}% of the requests.`;
  const split = trial.parameter ? `, chosen by the parameter ${trial.parameter}` : "";
  return `Version ${candidate} answers ${trial.percent}% of the requests${split}, and version ${stable} the rest.`;
}
