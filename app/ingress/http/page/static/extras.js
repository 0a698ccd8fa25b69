// The cards that only some servers need: errors, GPUs, generation, residency and gRPC.

import { drawBars } from "./charts.js";
import { hasFailed } from "./models.js";
import { byId, duration, make, number, percent, say, size, whole } from "./text.js";

const MOST_LISTED = 5;

let listed = "";

export function showProblems({ recent, models }) {
  const errors = recent.errors.map(({ status, model, count, text }) => (
    [String(status), model ?? "No served model", `${whole(count)} in the last ${Math.ceil(recent.seconds)} s`, text]
  ));
  const failed = models.filter(hasFailed).map(({ name, version, state, reason }) => (
    ["load failed", name, state === "ready" ? `version ${version} still serves` : version && `version ${version}`, reason]
  ));
  const all = [...errors, ...failed];
  byId("problems").hidden = !all.length;
  if (listed === (listed = JSON.stringify(all))) return;
  const lines = all.slice(0, MOST_LISTED).map(([kind, name, detail, text]) => (
    make("li", "", make("span", "pill bad", kind), make("bdi", "name", name), " ", make("span", "quiet", detail ?? ""), make("small", "", text))
  ));
  if (all.length > MOST_LISTED) lines.push(make("li", "quiet", `and ${all.length - MOST_LISTED} more`));
  byId("problem-list").replaceChildren(...lines);
}

function showGpus({ gpus, recent }) {
  const bars = gpus.flatMap(({ index, utilization, memory_used: used, memory_total: total, power_watts: watts }) => [
    utilization !== null && { label: `GPU ${index}`, detail: watts === null ? "" : `${whole(watts)} W`, share: utilization, text: percent(utilization) },
    used !== null && total && { label: `GPU ${index} memory`, detail: `of ${size(total)}`, share: used / total, text: size(used), tone: "second" },
  ]);
  // A MIG slice reports no utilisation, but the workers time what they replay on it.
  if (recent.gpu_busy !== null && gpus.every((gpu) => gpu.utilization === null)) {
    bars.unshift({ label: "computing", share: recent.gpu_busy, text: percent(recent.gpu_busy) });
  }
  byId("gpus").hidden = !bars.some(Boolean);
  drawBars(byId("gpu-bars"), bars.filter(Boolean));
}

function showGeneration(figures) {
  say({
    "token-rate": number(figures.tokens_per_second),
    "first-token": `first token ${duration(figures.first_token_seconds)}`,
    "between-tokens": `between tokens ${duration(figures.between_tokens_seconds)}`,
    tokens: `${whole(figures.tokens)} so far`,
  });
}

function showResidency({ model_memory: limit, loads, load_seconds: seconds, evictions }, { models, workers }) {
  say({
    resident: whole(models.filter((model) => model.workers).length),
    standby: `loaded, ${whole(models.filter((model) => model.state === "standby").length)} on standby`,
    loads: `So far: loads ${whole(loads)}${loads ? `, of ${duration(seconds / loads)} each` : ""}; evictions ${whole(evictions)}`,
  });
  drawBars(byId("memory-bars"), workers.map(({ model_bytes: held }, index) => (
    { label: `worker ${index}`, detail: `of ${size(limit)}`, share: Math.min(1, held / limit), text: size(held) }
  )));
}

function showGrpc({ port, unary_calls_per_second: rate, open_requests: open }) {
  say({ "grpc-rate": number(rate), "grpc-open": `Port ${port}; ${whole(open)} open, streamed ones included` });
}

export function showExtras(status) {
  showGpus(status);
  for (const [id, show] of Object.entries({ generation: showGeneration, residency: showResidency, grpc: showGrpc })) {
    byId(id).hidden = !status[id];
    if (status[id]) show(status[id], status);
  }
}
