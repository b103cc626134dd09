// Asks for a key, when the gateway wants one.

import { key } from "./api.js";
import { h } from "./dom.js";
import { card, withCode } from "./widgets.js";

export function loginForm(refusal, onKey) {
  const input = h("input", { type: "password", required: "", autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  function onsubmit(event) {
    event.preventDefault();
    key.set(input.value.trim());
    onKey();
  }
  const form = h(
    "form",
    { onsubmit },
    refusal && h("p.notice.problem", { role: "alert" }, withCode(refusal)),
    h("label", h("span", "API key or token"), input),
    h("button.primary", "Open the console"),
    h("p.quiet", "It is kept until this tab closes. You will see the models that it is for."),
  );
  return h("div.login", card("This server needs a key", null, form));
}
