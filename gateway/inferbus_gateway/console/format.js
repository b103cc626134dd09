// Numbers as people read them.

export const NOTHING = "–";

const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export function number(value) {
  return value >= 100 ? WHOLE.format(value) : SHORT.format(Number(value.toFixed(2)));
}

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function duration(ms) {
  if (!ms) return NOTHING;
  return ms >= 1000 ? `${number(ms / 1000)} s` : ms >= 0.1 ? `${number(ms)} ms` : `${number(ms * 1000)} µs`;
}

/** Percentiles come from bins that double, so more digits would be false. */
export function roughly(ms) {
  return ms ? `≈ ${duration(Number(ms.toPrecision(2)))}` : NOTHING;
}

export function percent(share) {
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(share * 100)}%`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${number(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function moment(secs) {
  return secs ? new Date(secs * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : NOTHING;
}

export function sum(items, valueOf) {
  return items.reduce((total, item) => total + valueOf(item), 0);
}
