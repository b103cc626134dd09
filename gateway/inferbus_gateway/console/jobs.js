// The page of the caller's jobs.

import { tryGet } from "./api.js";
import { h, show } from "./dom.js";
import { moment, number } from "./format.js";
import { badge, bar, card, empty, modelLink, table, withCode } from "./widgets.js";

const MOST_JOBS = 1000;

const COLUMNS = [
  { title: "Job", cell: (job) => [h("span.name", job.key), h("div.quiet", job.id)] },
  { title: "Model", cell: (job) => modelLink(job.model) },
  { title: "State", cell: (job) => badge(job.state) },
  { title: "Rows answered", cell: progress },
  { title: "Failed", numeric: true, cell: (job) => h(job.failed ? "span.failing" : "span", number(job.failed)) },
  { title: "Submitted", cell: (job) => moment(job.created_at) },
  { title: "Kept until", cell: (job) => moment(job.expires_at) },
];

export function jobsPage() {
  const element = h("div");
  return {
    element,
    async update() {
      const jobs = [];
      let after = "";
      do {
        const { value: page, refusal } = await tryGet(`v2/jobs?after=${encodeURIComponent(after)}`);
        if (refusal) return show(element, card("Jobs", null, empty(withCode(refusal))));
        jobs.push(...page.jobs);
        after = page.after;
      } while (after && jobs.length < MOST_JOBS);
      jobs.sort((first, second) => second.created_at - first.created_at);
      const none = empty(withCode("There are none. `inferbus jobs` submits rows that are kept until they are answered."));
      const more = after ? withCode("There are more; `inferbus jobs list` has them all") : null;
      show(element, card("Jobs", more, jobs.length ? table(COLUMNS, jobs) : none));
    },
  };
}

function progress({ answered, failed, rows }) {
  return [`${number(answered)} of ${number(rows)}`, bar(["running", (answered - failed) / rows], ["failed", failed / rows])];
}
