// Polls /status and shows it. The history lives in this tab alone.

import { drawBars, drawBatches, drawLines } from "./charts.js";
import { showExtras, showProblems } from "./extras.js";
import { authorization, hasKey, keepKey } from "./key.js";
import { hasFailed, showModels } from "./models.js";
import { address, ask, byId, duration, number, percent, say, sum, whole } from "./text.js";

const POLL_MS = 1000;
const HISTORY_SECONDS = 120;
const STRAINED = 0.85;
const CALM = { idle: "No bottleneck: idle", "too few clients": "No bottleneck: room for more", "burst over": "No bottleneck now" };

let history = [];
let lastHeard = null;

function showVerdict(tone, bottleneck, explanation, advice) {
  byId("verdict").className = `card ${tone}`;
  say({ bottleneck, explanation, advice });
}

function showState(tone, state) {
  byId("state").className = `pill ${tone}`;
  document.body.classList.toggle("stale", tone === "bad");
  say({ state });
}

function showSummary({ ready, problem, bottleneck, load, models, recent, uptime_seconds: uptime }) {
  showState(ready ? "good" : "warn", ready ? "Ready" : "Not ready");
  const { name, explanation } = bottleneck;
  const advice = bottleneck.advice.replaceAll("`", "");
  const flawed = recent.errors.length || models.some(hasFailed);
  if (!ready) showVerdict("warn", "Not ready", `${problem[0].toUpperCase()}${problem.slice(1)}.`, "");
  else if (name === "errors") showVerdict("bad", "Errors", explanation, bottleneck.advice);
  else if (name in CALM) showVerdict(flawed ? "warn" : "good", CALM[name], explanation, advice);
  else showVerdict(load > 1 ? "bad" : "warn", `Bottleneck: ${name}`, explanation, advice);
  say({ load: load.toFixed(2), uptime: `up for ${duration(Math.ceil(uptime))}` });
  byId("load-meter").style.width = percent(Math.min(1, load));
}

function record({ recent, models }) {
  const rate = recent.per_second;
  const sample = {
    time: performance.now() / 1e3,
    answered: rate.ok,
    shed: rate.refused + rate.expired,
    errors: rate.invalid + rate.failed,
    ...recent.latency_seconds,
    actual: rate.ok ? recent.stage_seconds.queue : null,
    predicted: Math.max(0, ...models.map((model) => model.predicted_wait_seconds)),
  };
  history = [...history.filter((old) => sample.time - old.time <= HISTORY_SECONDS), sample];
  return sample;
}

function showTraffic(status) {
  const now = record(status);
  const limit = status.deadline_seconds;
  say({
    answered: number(now.answered),
    shed: `refused or late ${number(now.shed)}/s`,
    errors: now.errors ? `errors ${number(now.errors)}/s` : "",
    p99: duration(now.p99),
    p50: `median ${duration(now.p50)}`,
    deadline: `deadline ${duration(limit)}`,
    depth: whole(sum(status.models.map((model) => model.queue_depth))),
    actual: `actual wait ${duration(now.actual)}`,
    predicted: `predicted ${duration(now.predicted)}`,
  });
  const rates = { format: (value) => `${number(value)}/s`, least: 0.9 };
  const times = { format: duration, least: 0.0009 };
  drawLines(byId("throughput-chart"), history, { ...rates, series: { errors: "second", shed: "bad", answered: "first" } });
  drawLines(byId("latency-chart"), history, { ...times, limit, series: { p50: "second", p99: "first" } });
  drawLines(byId("wait-chart"), history, { ...times, series: { predicted: "second", actual: "first" } });
}

function showWork({ recent, workers, ingresses }) {
  const batches = sum(recent.batch_rows.counts);
  say({
    rows: batches ? number(recent.batch_rows.mean) : "–",
    padding: `${number(batches / recent.seconds)} batches/s, ${percent(recent.padding_ratio)} padding`,
  });
  drawBatches(byId("batches"), recent.batch_rows);
  const total = sum(Object.values(recent.stage_seconds));
  const stages = Object.entries(recent.stage_seconds).map(([label, seconds]) => (
    { label, share: total && seconds / total, text: duration(total ? seconds : null) }
  ));
  drawBars(byId("stages"), stages);
  const used = (share) => ({ share, text: percent(share), tone: share > STRAINED ? "warn" : "first" });
  drawBars(byId("processes"), [
    ...workers.map(({ device, ready, busy, restarts }, index) => ({
      label: `worker ${index}`,
      detail: restarts ? `${device}, restarted ${restarts}×` : device,
      ...(ready ? used(busy) : { share: 1, text: "down", tone: "bad" }),
    })),
    ...ingresses.map(({ cpu }, index) => ({ label: `ingress ${index}`, ...used(cpu) })),
    { label: "scheduler", ...used(recent.scheduler_cpu) },
  ]);
}

function showLock(locked) {
  const before = !byId("lock").hidden;
  byId("lock").hidden = !locked;
  document.body.classList.toggle("locked", locked);
  if (locked && !before) byId("key").focus();
  // The API's page sends its visitors here for the key.
  if (!locked && location.hash === "#docs") location.replace("docs");
}

function showAbsence(error) {
  if (error.status === 401) {
    showState("bad", "Locked");
    showLock(true);
    say({ "wrong-key": hasKey() ? "The server does not take that key." : "" });
    return;
  }
  const age = lastHeard ? `The figures below are from ${lastHeard.toLocaleTimeString()}. ` : "";
  byId("lock").hidden = true;
  document.body.classList.remove("locked");
  showState("bad", "No answer");
  showVerdict("bad", "No answer", "The server does not answer.", `${age}This page keeps trying.`);
}

async function poll() {
  const status = await ask("status").catch(showAbsence);
  if (!status) return;
  lastHeard = new Date();
  showLock(false);
  showSummary(status);
  showProblems(status);
  showTraffic(status);
  showWork(status);
  showExtras(status);
  showModels(status.models);
}

async function keepPolling() {
  try {
    if (!document.hidden) await poll();
  } finally {
    setTimeout(keepPolling, POLL_MS);
  }
}

byId("lock").onsubmit = (event) => {
  event.preventDefault();
  keepKey(byId("key").value);
  byId("key").value = "";
  say({ "wrong-key": "" });
  poll();
};
// A link cannot carry the key, so the page fetches what it names.
for (const path of ["metrics", "status"]) {
  document.querySelector(`nav [href=${path}]`).onclick = async (event) => {
    if (!hasKey()) return;
    event.preventDefault();
    const reply = await fetch(address(path), { headers: authorization() });
    location.assign(URL.createObjectURL(new Blob([await reply.text()], { type: "text/plain; charset=utf-8" })));
  };
}
keepPolling();
