// Turns what is typed into a request. Numbers are passed on as typed, and shown as answered, because JavaScript rounds large ones.

const MOST_ZEROS = 4_000_000;
const STRING = /"[^"\\]*(?:\\.[^"\\]*)*"/.source;
const DATA_OR_STRING = new RegExp(`"data":\\[([^"\\]]*(?:${STRING}[^"\\]]*)*)\\]|${STRING}`, "g");
const STRING_OR_COMMA = new RegExp(`${STRING}|,`, "g");

export function portsOf(config) {
  return config.input.map(({ name, data_type, dims, optional }) => ({
    name,
    optional,
    datatype: data_type === "TYPE_STRING" ? "BYTES" : data_type.replace("TYPE_", ""),
    dims: config.max_batch_size ? [-1, ...dims] : dims,
  }));
}

/** Gives the JSON of the values, and their shape. Nothing typed stands for zeros in the smallest shape. */
export function readTensor(port, typed) {
  const text = typed.trim();
  if (!text) return zeros(port);
  if (port.datatype === "BYTES" && !isList(text)) return readTensor(port, JSON.stringify([typed]));
  const json = text.startsWith("[") ? text : `[${text}]`;
  const values = parsed(json, `${port.name} is not a list of values, such as [1, 2, 3]`);
  const shape = [];
  for (let level = values; Array.isArray(level); level = level[0]) shape.push(level.length);
  if (!hasShape(values, shape)) throw new Error(`${port.name} has lists of unequal length; nest them evenly, or type one list`);
  return { json, shape: shape.length === 1 ? filled(port.dims, shape[0]) : withRank(shape, port.dims.length) };
}

export function parsed(text, complaint) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${complaint}: ${error.message}`);
  }
}

/** `tensors` are ports with their `json` and `shape`. */
export function inferBody(tensors, parameters) {
  const inputs = tensors.map(({ name, datatype, shape, json }) => withField({ name, datatype, shape }, "data", json));
  return `{"inputs":[${inputs.join(",")}]${parameters ? `,"parameters":${parameters}` : ""}}`;
}

export function generateBody(tensors, parameters) {
  const fields = tensors.map(({ name, json }) => `${JSON.stringify(name)}:${json}`);
  return `{${[...fields, ...(parameters ? [`"parameters":${parameters}`] : [])].join(",")}}`;
}

/** Gives an answer's outputs, each with its `values` as the server wrote them, separated by commas. */
export function readOutputs(text) {
  const written = [];
  const rest = text.replace(DATA_OR_STRING, (whole, list) => (list === undefined ? whole : `"data":${written.push(list) - 1}`));
  const spaced = (list) => list.replace(STRING_OR_COMMA, (whole) => (whole === "," ? ", " : whole));
  const { model_version, outputs } = JSON.parse(rest);
  return { version: model_version, outputs: outputs.map((each) => ({ ...each, values: spaced(written[each.data] ?? "") })) };
}

function hasShape(values, [size, ...inner]) {
  if (size === undefined) return !Array.isArray(values);
  return Array.isArray(values) && values.length === size && values.every((each) => hasShape(each, inner));
}

function withField(object, name, json) {
  return `${JSON.stringify(object).slice(0, -1)},"${name}":${json}}`;
}

function isList(text) {
  try {
    return Array.isArray(JSON.parse(text));
  } catch {
    return false;
  }
}

function sizeOf(dims) {
  return dims.reduce((size, dim) => size * Math.abs(dim), 1);
}

function zeros({ name, datatype, dims }) {
  if (sizeOf(dims) > MOST_ZEROS) throw new Error(`${name} is too large to send from here; use inferbus infer`);
  const zero = { BYTES: "", BOOL: false }[datatype] ?? 0;
  return { json: JSON.stringify(Array(sizeOf(dims)).fill(zero)), shape: dims.map(Math.abs) };
}

/** The last open dimension takes what the fixed ones leave. If that cannot work, the server says what it expects. */
function filled(dims, size) {
  const shape = dims.map((dim, axis) => (axis === dims.lastIndexOf(-1) ? size / sizeOf(dims) : Math.abs(dim)));
  return shape.every(Number.isInteger) && sizeOf(shape) === size ? shape : withRank([size], dims.length);
}

function withRank(shape, rank) {
  return [...Array(Math.max(0, rank - shape.length)).fill(1), ...shape];
}
