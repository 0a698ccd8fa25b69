import { make, percent, sum } from "./text.js";

const LEAST_SECONDS = 10;
// Samples further apart than this are not joined: the server was away, or the tab was hidden.
const GAP_SECONDS = 4;

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

function stretches(history, key) {
  const found = [];
  history.forEach((sample, index) => {
    if (sample[key] == null) return;
    const last = history[index - 1];
    if (last?.[key] == null || sample.time - last.time > GAP_SECONDS) found.push([]);
    found.at(-1).push(sample);
  });
  return found;
}

// `series` maps keys of the samples to tones; the last is drawn on top, and filled.
export function drawLines(target, history, { series, format, least, limit }) {
  const keys = Object.keys(series);
  const highest = Math.max(least, ...history.flatMap((sample) => keys.map((key) => sample[key] ?? 0)));
  // A far limit would flatten every line, so it is left to the legend.
  const near = limit < highest * 8;
  const top = roundUp(Math.max(highest, near ? limit : 0) * 1.05);
  const now = history.at(-1).time;
  // The axis widens as the history grows, so that a page just opened is not mostly blank.
  const span = Math.max(LEAST_SECONDS, now - history[0].time);
  const x = (sample) => 100 - (100 * (now - sample.time)) / span;
  const y = (value) => 100 - (100 * value) / top;
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  svg.append(shape("path", { class: "rule", d: "M0 0H100M0 50H100M0 100H100" }));
  if (near) svg.append(shape("path", { class: "limit bad", d: `M0 ${y(limit)}H100` }));
  for (const key of keys) {
    const main = key === keys.at(-1);
    if (!main && !history.some((sample) => sample[key])) continue;
    for (const samples of stretches(history, key)) {
      const d = `M${samples.map((sample) => `${x(sample)} ${y(sample[key])}`).join("L")}h0`;
      if (main) svg.append(shape("path", { class: `area ${series[key]}`, d: `${d}V100H${x(samples[0])}Z` }));
      svg.append(shape("path", { class: series[key], d }));
    }
  }
  const times = make("p", "", make("span", "", `${Math.round(span)} s ago`), make("span", "", "now"));
  target.replaceChildren(make("p", "", format(top)), svg, times);
}

export function drawBatches(target, { up_to: bounds, counts }) {
  const short = (rows) => (rows < 1024 ? String(rows) : `${rows / 1024}k`);
  const columns = counts.map((count, index) => {
    const bar = make("i", count ? "" : "none");
    bar.style.height = percent(count / Math.max(1, ...counts));
    const bound = bounds[index];
    const column = make("div", "", bar, bound ? short(bound) : `>${short(bounds.at(-1))}`);
    const rows = bound ? `up to ${bound}` : `over ${bounds.at(-1)}`;
    column.title = `${count} of ${sum(counts)} batches had ${rows} rows`;
    return column;
  });
  target.replaceChildren(...columns);
}

export function drawBars(target, bars) {
  const cells = bars.flatMap(({ label, detail = "", share, text, tone = "first" }) => {
    const fill = make("i", tone);
    fill.style.width = percent(share);
    const name = make("span", "", `${label} `, make("small", "", detail));
    return [name, make("div", "meter", fill), make("span", "", text)];
  });
  target.replaceChildren(...cells);
}
