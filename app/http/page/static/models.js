// The list of models. Rows are kept from one poll to the next, so that what is open stays open.

import { address, ask, byId, duration, make, sum, whole, write } from "./text.js";

const FILTER_FROM = 8;
const REPEAT = `import json, math, sys
body = json.loads(sys.argv[1])
for x in body["inputs"]: x["data"] *= math.prod(x["shape"])
print(json.dumps(body))`;

let rows = new Map();

const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function command({ path, body, form, repeat, placeholder, secured }) {
  const curl = [`curl ${quote(address(path))}`];
  if (secured) curl.push('-H "Authorization: Bearer $ORTSERVE_API_KEY"');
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

async function request(model, versioned) {
  if (!model.task) return [];
  if (model.pipeline) return [make("p", "quiet", `Only the pipeline ${model.pipeline} calls this model.`)];
  const query = new URLSearchParams({ model: model.name, ...(versioned && { version: model.version }) });
  let example;
  try {
    example = await ask(`page/example?${query}`);
  } catch {
    return [make("p", "quiet", "The server gave no example. Close this row and open it to ask again.")];
  }
  const code = make("pre", "", command(example));
  const button = make("button", "", "Copy");
  button.onclick = () => copy(code, button);
  const note = `${example.note} ${example.secured ? "Set ORTSERVE_API_KEY to the key." : ""}`;
  return [make("div", "heading", make("h3", "", "A request"), button), code, make("p", "quiet", note)];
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

function makeRow(model, versioned) {
  const title = make("span", "", make("bdi", "name", model.name));
  if (model.task) title.append(make("span", "pill", model.task));
  if (versioned && model.version) title.append(make("span", "pill", `version ${model.version}`));
  if (model.traffic !== null) title.append(make("span", "pill", `${+(100 * model.traffic).toFixed(1)}%`));
  if (model.pinned) title.append(make("span", "pill", "pinned"));
  const state = make("span", model.reason && model.state !== "unloaded" ? "pill warn" : "pill");
  title.append(state);
  if (model.findings.some((finding) => finding.warning)) title.append(make("span", "pill warn", "warning"));
  const cells = Array.from({ length: 5 }, () => make("span"));
  const about = make("div", "about");
  const element = make("details", "", make("summary", "row", title, ...cells), about);
  element.ontoggle = async () => {
    if (!element.open) return;
    const example = make("div");
    about.replaceChildren(findings(model), example);
    if (model.reason) about.prepend(make("p", "warn", model.reason));
    example.append(...(await request(model, versioned)));
  };
  return { element, cells, state, name: model.name };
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
  const state = model.state !== "ready" ? model.state : model.reason ? "reload failed" : "";
  write(row.state, state);
  row.state.hidden = !state;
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
    // A reload that changes any of these makes a new row.
    const { name, version, task, findings, traffic, pinned, reason } = model;
    const key = JSON.stringify([name, version, task, versioned, findings, traffic, pinned, reason]);
    rows.set(key, before.get(key) ?? makeRow(model, versioned));
    update(rows.get(key), model);
  }
  if (rows.size !== before.size || [...rows.keys()].some((key) => !before.has(key))) {
    const sorted = [...rows.values()].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    byId("models").replaceChildren(...sorted.map((row) => row.element));
    if (sorted.length === 1) sorted[0].element.open = true;
  }
  write(byId("count"), rows.size > 1 ? `${rows.size} models` : "Model");
  byId("filter").hidden = rows.size < FILTER_FROM;
  applyFilter();
}

byId("filter").oninput = applyFilter;
