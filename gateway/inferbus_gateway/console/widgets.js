// Pieces that several pages use.

import { h } from "./dom.js";
import { count } from "./format.js";

const TONES = {
  good: ["ready", "started", "promoted", "steady", "done"],
  busy: ["loading", "unloading", "restarting", "starting", "trying", "running", "open", "learning"],
  bad: ["failed", "unplaced", "no worker", "unavailable", "not ready", "rolled back", "no answer", "drifted"],
};
const FINDINGS_SHOWN = 3;

export function badge(state) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state)) ?? "idle";
  return h(`span.badge.${tone}`, state);
}

export function modelHref(name, version) {
  return `#/models/${encodeURIComponent(name)}${version == null ? "" : `/${version}`}`;
}

export function modelLink(name, version) {
  return h("a", { href: modelHref(name, version) }, name);
}

export function card(title, aside, ...content) {
  return h("section.card", { "aria-label": title }, h("h2", title, aside && h("small", aside)), content);
}

export function empty(...words) {
  return h("p.empty", words);
}

/** A column is {title, cell(row), numeric}, with perhaps a `heading` to show in place of its title. */
export function table(columns, rows) {
  const cell = (tag, column, content) => h(column.numeric ? `${tag}.number` : tag, content);
  const head = h("tr", columns.map((column) => cell("th", column, column.heading ?? column.title)));
  const body = rows.map((row) => h("tr", columns.map((column) => cell("td", column, column.cell(row)))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

export function tile(title, value, ...more) {
  return h("div.tile", h("span.title", title), h("strong", value), more);
}

/** A bar of [class, share] parts. */
export function bar(...parts) {
  const width = (share) => `${Math.min(100, 100 * share || 0).toFixed(1)}%`;
  return h("span.bar", parts.map(([kind, share]) => h(`span.${kind}`, { style: { width: width(share) } })));
}

export function swatch(kind, ...words) {
  return h("span.legend", h(`i.${kind}`), words);
}

/** The server puts names of settings between backticks. */
export function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export function notices(problems, findings, { linked }) {
  const rows = [
    ...problems.map((problem) => h("li.notice.problem", withCode(problem))),
    ...findings.map((finding) =>
      h(
        `li.notice.${finding.level}`,
        h("strong", linked && [modelLink(finding.model, finding.version), ": "], finding.headline),
        h("p", h("span.quiet", finding.detail), " ", withCode(finding.advice)),
      ),
    ),
  ];
  const notes = linked ? findings.filter((finding) => finding.level === "note").length : 0; // they come last
  const rest = rows.splice(Math.min(FINDINGS_SHOWN, rows.length - notes));
  const more = rest.length > 0 && h("details", h("summary", count(rest.length, rows.length ? "more finding" : "note")), h("ul", rest));
  return h("section.notices", { "aria-label": "Findings" }, rows.length > 0 && h("ul", rows), more);
}
