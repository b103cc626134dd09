// The fleet's state, with each model's activity and the few minutes of history that this tab has seen.

import { get, tryGet } from "./api.js";
import { sum } from "./format.js";

export const HISTORY_POINTS = 90;

let pasts = new Map(); // by model

export function forgetHistory() {
  pasts = new Map();
}

export async function readState() {
  const [fleet, { value: activity, refusal }] = await Promise.all([get("v2/fleet"), tryGet("v2/activity")]);
  const findings = activity?.findings ?? [];
  const versionsOf = Map.groupBy(activity?.versions ?? [], (version) => version.model);
  const findingsOf = Map.groupBy(findings, (finding) => finding.model);
  const models = fleet.models.map((model) => {
    const activities = versionsOf.get(model.name) ?? [];
    const past = extended(pasts.get(model.name), model, activities, activity?.clock_secs);
    return {
      ...model,
      activities,
      past,
      now: past.points.at(-1),
      main: activities.find((each) => each.version === model.default_version) ?? activities.at(-1),
      findings: findingsOf.get(model.name) ?? [],
    };
  });
  pasts = new Map(models.map((model) => [model.name, model.past]));
  const problems = refusal ? [...fleet.problems, `there are no statistics: ${refusal}`] : fleet.problems;
  return { ...fleet, problems, models, findings };
}

function extended(past, model, activities, clock) {
  const totals = new Map(activities.map((each) => [each.version, each.total]));
  const secs = clock - past?.clock;
  // A first look has nothing to compare with, nor has one that a balancer sent to another gateway's clock.
  const point = secs > 0 && secs < 30 ? since(past.totals, activities, secs) : overWindow(activities);
  // An ensemble's steps may go straight to their worker, and then NATS does not count them.
  const inWorkers = Math.max(model.queue.taken, sum(activities, (each) => each.waiting_in_workers));
  const points = [...(past?.points ?? []), { ...point, depth: model.queue.waiting + inWorkers }];
  return { clock, totals, points: points.slice(-HISTORY_POINTS) };
}

function since(totals, activities, secs) {
  const gained = (field) =>
    sum(activities, (each) => Math.max(0, each.total[field] - (totals.get(each.version) ?? each.total)[field]));
  return { rate: gained("answered") / secs, ms: gained("ms") / Math.max(gained("answered"), 1) };
}

function overWindow(activities) {
  const answered = sum(activities, (each) => each.answered);
  return {
    rate: sum(activities, (each) => each.answered / Math.max(each.secs, 1)),
    ms: sum(activities, (each) => each.mean_ms * each.answered) / Math.max(answered, 1),
  };
}
