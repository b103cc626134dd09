// Calls the gateway. The key is kept for this tab only.

const ROOT = new URL("../", import.meta.url);
const KEY = "inferbus.key";
const PATIENCE_MS = 15_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (secret) => sessionStorage.setItem(KEY, secret),
  forget: () => sessionStorage.removeItem(KEY),
};

export function urlOf(path) {
  return new URL(path, ROOT).href;
}

export function modelPath(name, version) {
  return `v2/models/${encodeURIComponent(name)}${version == null ? "" : `/versions/${version}`}`;
}

/** Gives the response if it is a success, and throws the server's own words if not. */
export async function send(path, options) {
  const headers = key.get() ? { Authorization: `Bearer ${key.get()}` } : {};
  const response = await fetch(urlOf(path), { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.error ?? `HTTP ${response.status}`);
}

export async function get(path) {
  return (await send(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** For a part that the page can do without: gives {value} or {refusal}. */
export async function tryGet(path) {
  try {
    return { value: await get(path) };
  } catch (error) {
    if (error instanceof Refusal && error.status !== 401) return { refusal: error.message };
    throw error;
  }
}
