// Chooses the page by the address, and keeps it current. A page is {element, update(state)}.

import { Refusal, key } from "./api.js";
import { show } from "./dom.js";
import { jobsPage } from "./jobs.js";
import { loginForm } from "./login.js";
import { modelPage } from "./model.js";
import { modelsPage } from "./models.js";
import { rolloutsPage } from "./rollouts.js";
import { forgetHistory, readState } from "./store.js";
import { badge } from "./widgets.js";
import { workersPage } from "./workers.js";

const REFRESH_MS = 2000;
const PAGES = new Map([
  ["models", (name, version) => (name ? modelPage(name, version) : modelsPage())],
  ["workers", workersPage],
  ["rollouts", rolloutsPage],
  ["jobs", jobsPage],
]);

const [main, health, trouble, pause, forget] = ["main", "#health", "#trouble", "#pause", "#forget"].map((selector) =>
  document.querySelector(selector),
);
let page = null; // none while a key is asked for
let state = null;
let paused = false;
let timer;

function addressParts() {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

function openPage() {
  const [asked, ...rest] = addressParts();
  const section = PAGES.has(asked) ? asked : "models";
  page = PAGES.get(section)(...rest);
  main.replaceChildren(page.element);
  scrollTo(0, 0);
  document.title = `${rest[0] || section} · inferbus`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  forget.hidden = !key.get();
  refresh(state);
}

/** With a `known` state, a new page shows at once. */
async function refresh(known) {
  const shown = page;
  clearTimeout(timer);
  try {
    const fresh = known ?? (await readState());
    if (shown !== page) return;
    state = fresh;
    await shown.update(state);
    if (!known) {
      show(health, badge(state.ready ? "ready" : "not ready"));
      trouble.hidden = true;
    }
  } catch (error) {
    if (shown !== page) return;
    if (error.status === 401) return askForKey(key.get() && error.message);
    const cause = error instanceof Refusal ? error.message : `The gateway does not answer (${error.message})`;
    show(trouble, `${cause}. What is shown may be out of date; trying again.`);
    show(health, badge("no answer"));
    trouble.hidden = false;
  }
  if (shown === page) refreshLater();
}

function refreshLater() {
  clearTimeout(timer);
  timer = setTimeout(() => page && (paused || document.hidden ? refreshLater() : refresh()), REFRESH_MS);
}

function askForKey(refusal) {
  key.forget();
  forgetHistory();
  page = state = null;
  forget.hidden = trouble.hidden = true;
  show(health);
  main.replaceChildren(loginForm(refusal, openPage));
  main.querySelector("input").focus();
}

pause.onclick = () => {
  paused = !paused;
  show(pause, paused ? "Resume" : "Pause");
};
forget.onclick = () => askForKey(null);
addEventListener("hashchange", openPage);
addEventListener("keydown", (event) => {
  const filter = main.querySelector("input[type=search]");
  if (event.key === "/" && filter && event.target !== filter) {
    event.preventDefault();
    filter.select();
  }
});
openPage();
