// A form that sends a model one request.

import { key, modelPath, send, urlOf } from "./api.js";
import { h, show } from "./dom.js";
import { count, duration } from "./format.js";
import { generateBody, inferBody, parsed, portsOf, readOutputs, readTensor } from "./tensors.js";
import { card } from "./widgets.js";

const MOST_CHARACTERS = 20_000; // that are shown of an output, a stream or a command

export function tryForm(name, version, config) {
  const streams = config.model_transaction_policy?.decoupled;
  const path = `${modelPath(name, version)}/${streams ? "generate_stream" : "infer"}`;
  const fields = portsOf(config).map((port) => ({ port, box: textBox(hintFor(port)) }));
  const parameters = textBox('Optional, such as {"priority": 1}', config.sequence_batching ? wholeSequence() : "");
  const [button, answer, command] = [h("button.primary", "Send"), h("div.answer", { "aria-live": "polite" }), h("div")];
  let running = null;

  function body() {
    const given = fields.filter(({ port, box }) => box.value.trim() || !port.optional);
    const tensors = given.map(({ port, box }) => ({ ...port, ...readTensor(port, box.value) }));
    if (parameters.value.trim()) parsed(parameters.value, "The parameters are not JSON");
    return (streams ? generateBody : inferBody)(tensors, parameters.value.trim());
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return running.abort();
    const { signal } = (running = new AbortController());
    addEventListener("hashchange", () => running?.abort(), { signal, once: true });
    show(button, "Stop");
    show(answer, h("p.quiet", "Waiting for the answer…"));
    try {
      const [request, began] = [{ method: "POST", body: body(), signal }, performance.now()];
      show(command, request.body.length <= MOST_CHARACTERS && curl(path, request.body));
      await (streams ? showEvents : showOutputs)(answer, await send(path, request), () => performance.now() - began);
    } catch (error) {
      if (signal.aborted) answer.firstChild.replaceWith(h("p.quiet", "Stopped."));
      else show(answer, h("p.notice.problem", { role: "alert" }, error.message));
    }
    running.abort();
    running = null;
    show(button, "Send");
  }

  function onkeydown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) button.click();
  }

  const labels = fields.map(({ port, box }) => h("label", portTitle(port.name, port.datatype, port.dims), box));
  const form = h("form", { onsubmit, onkeydown }, labels, h("label", h("span", "Parameters"), parameters), button);
  return card("Try it", "A real request, which counts like any other", h("div.pair", form, h("div", answer, command)));
}

/** Its id is random, since starting a sequence that a client has open would wipe that client's state. */
function wholeSequence() {
  const id = 2 ** 30 + Math.floor(Math.random() * 2 ** 30);
  return `{"sequence_id": ${id}, "sequence_start": true, "sequence_end": true}`;
}

function textBox(placeholder, text = "") {
  return h("textarea", { rows: 1, spellcheck: "false", placeholder }, text);
}

function hintFor({ datatype, optional }) {
  const example = { BYTES: 'Text, or ["several", "texts"]', BOOL: "true, false" }[datatype] ?? "1, 2, 3 or [[1, 2], [3, 4]]";
  return optional ? `${example}; optional` : datatype === "BYTES" ? example : `${example}; empty sends zeros`;
}

function portTitle(name, datatype, shape) {
  return h("span", h("b", name), h("span.quiet", ` ${datatype} [${shape.join(", ")}]`));
}

function shortened(text) {
  return text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text;
}

async function showOutputs(place, response, spentMs) {
  const text = await response.text();
  const spent = duration(spentMs());
  let reply;
  try {
    reply = readOutputs(text);
  } catch {
    return show(place, h("p.quiet", `Answered in ${spent}`), h("pre", shortened(text))); // such as millions of strings
  }
  const outputs = reply.outputs.map((each) => [portTitle(each.name, each.datatype, each.shape), h("pre", shortened(each.values))]);
  show(place, h("p.quiet", `Version ${reply.version} answered in ${spent}`), outputs);
}

async function showEvents(place, response, spentMs) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, shown, events] = ["", "", 0];
  for (let done = false; !done; ) {
    const piece = await reader.read();
    const parts = (unfinished + (piece.value ?? "")).split("\n\n");
    [done, unfinished] = [piece.done, parts.pop()];
    events += parts.length;
    shown = (shown + parts.map((part) => `${part.replace("data: ", "")}\n`).join("")).slice(-MOST_CHARACTERS);
    const progress = `${count(events, "response")} ${done ? "in" : "so far, after"} ${duration(spentMs())}`;
    show(place, h("p.quiet", progress), h("pre", shown));
  }
}

function curl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const authorization = key.get() ? ' -H "Authorization: Bearer $INFERBUS_API_KEY"' : "";
  const line = `curl -g ${quoted(urlOf(path))}${authorization} -d ${quoted(body)}`;
  return h("details", h("summary", "As a curl command"), h("pre", line));
}
