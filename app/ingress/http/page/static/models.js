// The list of models. Rows are kept from one poll to the next, so that what is open stays open.

import { address, ask, byId, duration, make, sum, whole, write } from "./text.js";
import { trial } from "./trial.js";

const FILTER_FROM = 8;
// Asking for an example has a model on standby loaded.
const LOAD_SECONDS = 120;
const REPEAT = `import json, math, sys
body = json.loads(sys.argv[1])
for x in body["inputs"]: x["data"] *= math.prod(x["shape"])
print(json.dumps(body))`;

let rows = new Map();

export const hasFailed = (model) => Boolean(model.reason) && model.state !== "unloaded";

const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function command({ path, body, form, repeat, placeholder, saved_as, secured, version }) {
  const curl = [`curl ${quote(address(path))}`];
  if (secured) curl.push('-H "Authorization: Bearer $ORTSERVE_API_KEY"');
  if (version) curl.push(`-H ${quote(`X-Model-Version: ${version}`)}`);
  let source = "";
  if (form) {
    curl.push('-F file=@"$FILE"');
    curl.push(...Object.entries(form).map((field) => `--form-string ${quote(field.join("="))}`));
  } else {
    const parts = (placeholder ? body.split(placeholder) : [body]).map(quote);
    if (repeat) source = `python3 -c ${quote(REPEAT)} \\\n  ${quote(body)} |\n`;
    else if (parts.length > 1) source = `printf %s ${parts.join(' "$(base64 < "$FILE" | tr -d \'\\n\')" ')} |\n`;
    curl.push("-H 'Content-Type: application/json'", `-d ${source ? "@-" : quote(body)}`);
  }
  if (saved_as) curl.push(`-o ${quote(saved_as)}`);
  return source + curl.join(" \\\n  ");
}

async function copy(code, button) {
  getSelection().selectAllChildren(code);
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Over plain HTTP to another machine, browsers offer only the older way.
    copied = document.execCommand("copy");
  }
  write(button, copied ? "Copied" : "Selected");
  setTimeout(() => write(button, "Copy"), 1500);
}

// A form stays, with what was typed into it, for as long as the model takes the same request.
async function showExample(row, model) {
  const tell = (words) => {
    row.shown = null;
    row.example.replaceChildren(make("p", "quiet", words));
  };
  if (!model.task) return;
  if (model.pipeline) return tell(`This is a part of ${model.pipeline}, which alone calls it.`);
  const version = row.versioned ? { version: model.version } : {};
  const example = await ask(`page/example?${new URLSearchParams({ model: model.name, ...version })}`, LOAD_SECONDS).catch(() => null);
  if (!example) return row.shown || tell("The server gave no example. Close this row and open it to ask again.");
  if (row.shown !== (row.shown = JSON.stringify(example))) row.example.replaceChildren(...request({ ...example, ...version }));
}

function request(example) {
  const code = make("pre", "", command(example));
  const button = make("button", "", "Copy");
  button.onclick = () => copy(code, button);
  const note = `${example.note} ${example.secured ? "Set ORTSERVE_API_KEY to the key." : ""}`;
  return [trial(example), make("div", "heading", make("h3", "", "From a shell"), button), code, make("p", "quiet", note)];
}

function findings(model) {
  const lines = model.findings.flatMap(({ question, answer, reason, warning }) => [
    make("dt", "", question),
    make("dd", warning ? "warn" : "", answer, make("small", "", reason)),
  ]);
  const why = model.state === "ready" ? "A pipeline has none of its own: see the models that it calls." : "It has not been loaded.";
  const none = make("p", "quiet", why);
  return make("div", "", make("h3", "", "Findings"), lines.length ? make("dl", "", ...lines) : none);
}

function title(model, versioned) {
  const pill = (text, tone = "") => make("span", `pill ${tone}`, text);
  const failed = hasFailed(model);
  const state = failed && model.state !== "failed" ? `${model.state}, last load failed` : model.state;
  return [
    make("bdi", "name", model.name),
    model.task && pill(model.task),
    (versioned || failed) && model.version && pill(`version ${model.version}`),
    model.traffic !== null && pill(`${+(100 * model.traffic).toFixed(1)}%`),
    model.pinned && pill("pinned"),
    state !== "ready" && pill(state, failed ? "bad" : ""),
    model.findings.some((finding) => finding.warning) && pill("warning", "warn"),
  ].filter(Boolean);
}

function makeRow(model, versioned) {
  const cells = Array.from({ length: 5 }, () => make("span"));
  const [heading, cause, found, example] = [make("span"), make("small", "cause bad toned"), make("div"), make("div")];
  const element = make("details", "", make("summary", "row", heading, ...cells, cause), make("div", "about", example, found));
  const row = { element, heading, cause, found, example, cells, versioned, name: model.name };
  element.ontoggle = () => {
    if (!element.open) return;
    found.replaceChildren(findings(row.last));
    showExample(row, row.last);
  };
  return row;
}

// What a load or an eviction changes. The row stays, and so does whatever was typed into it.
function describe(row, model) {
  const facts = JSON.stringify([model.state, model.reason, model.traffic, model.pinned, model.findings]);
  if (facts === row.facts) return;
  row.facts = facts;
  row.heading.replaceChildren(...title(model, row.versioned));
  write(row.cause, hasFailed(model) ? model.reason : "");
  if (row.element.open) row.found.replaceChildren(findings(model));
}

function update(row, model) {
  const { ok, ...others } = model.requests;
  const since = row.last && ok > row.last.requests.ok ? row.last : null;
  const waited = since && (model.queue_seconds - since.queue_seconds) / (ok - since.requests.ok);
  const counts = [ok, sum(Object.values(others)), model.queue_depth].map(whole);
  [...counts, duration(model.predicted_wait_seconds), duration(waited)].forEach((text, index) =>
    write(row.cells[index], text),
  );
  row.cells[1].title = Object.entries(others).map(([outcome, count]) => `${count} ${outcome}`).join(", ");
  describe(row, model);
  if (row.element.open && row.last && model.load_id !== null && model.load_id !== row.last.load_id) showExample(row, model);
  row.last = model;
}

function applyFilter() {
  const filter = byId("filter");
  const wanted = filter.hidden ? "" : filter.value.trim().toLowerCase();
  for (const row of rows.values()) row.element.hidden = !row.name.toLowerCase().includes(wanted);
  byId("no-models").hidden = [...rows.values()].some((row) => !row.element.hidden);
  write(byId("no-models"), rows.size ? "No model has such a name." : "No model is loaded.");
}

export function showModels(models) {
  const before = rows;
  rows = new Map();
  for (const model of models) {
    const versioned = models.some((other) => other !== model && other.name === model.name);
    const key = JSON.stringify([model.name, model.version, model.task, versioned]);
    rows.set(key, before.get(key) ?? makeRow(model, versioned));
    update(rows.get(key), model);
  }
  if (rows.size !== before.size || [...rows.keys()].some((key) => !before.has(key))) {
    const sorted = [...rows.values()].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    byId("models").replaceChildren(...sorted.map((row) => row.element));
    if (sorted.length === 1) sorted[0].element.open = true;
  }
  const names = new Set(models.map((model) => model.name)).size;
  write(byId("count"), names > 1 ? `${names} models` : "Model");
  byId("filter").hidden = rows.size < FILTER_FROM;
  applyFilter();
}

byId("filter").oninput = applyFilter;
